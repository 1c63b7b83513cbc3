"""Python's integers in hashes and generators, which pass 64 bits and are then masked.

A nest computes the low 64 bits and checks that they are the whole number. Sums, products and bitwise
operations get their own low bits right regardless, so they only pass such checks on, and a mask ends them.
A check that no other use has asked for is dropped when the nest closes.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.nests.statements import Assert
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder, flag
from fusejit.surface.arithmetic import COMPARISONS, TOO_LARGE
from fusejit.tracing.conversion import value_of
from fusejit.tracing.scalars import Number, on_host, pinned
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

WORD = np.dtype(np.uint64)
SIGN, MODULUS = 1 << 63, 1 << 64
SMALLEST_PINNED = 1 << 31  # a smaller power of two may be a count, which is to compile nothing new
BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
MODULAR = (*BITWISE, np.add, np.subtract, np.multiply, np.negative, np.invert, np.left_shift)
ON_WORDS = (np.bitwise_or, np.bitwise_xor, *COMPARISONS, np.right_shift, np.floor_divide, np.remainder)


def _known(item: Any) -> Any:
    return item.known if type(item) is Number else item


def _needs_top_bit(number: int) -> bool:
    return SIGN <= number < MODULUS


def is_unsigned(nest: NestBuilder, item: Any) -> bool:
    """Whether it is known to lie below 2**64, though it may not fit in 63 bits."""
    if type(item) is Tracer:
        return item.storage in nest.low_bits.unsigned
    return type(_known(item)) is int and bool(on_host(_needs_top_bit, item))


def _is_wide(nest: NestBuilder, item: Any) -> bool:
    return item.storage in nest.low_bits.checks if type(item) is Tracer else not -SIGN <= _known(item) < SIGN


def _is_natural(nest: NestBuilder, item: Any) -> bool:
    if _is_wide(nest, item):
        return False
    return nest.ranges.of(value_of(item, INDEX))[0] >= 0 if type(item) is Tracer else bool(item >= 0)


def _owing(nest: NestBuilder, make: Callable[[], Tracer], operands: Iterable[Any] = ()) -> Tracer:
    """The checks that `make` emits, and those of the operands, wait for a use of the whole number."""
    block, low_bits = nest.here.block, nest.low_bits
    start, number = len(block), make()
    own = [each for each in block[start:] if isinstance(each, Assert)]
    low_bits.unneeded.update(own)
    inherited = [low_bits.checks.get(x.storage, ()) for x in operands if type(x) is Tracer]
    if checks := frozenset(own).union(*inherited):
        low_bits.checks[number.storage] = checks
    return number


def _doubted(nest: NestBuilder, bits: Value, ok: Value) -> Tracer:
    def make() -> Tracer:
        nest.doubt(ok, TOO_LARGE)
        return wrap(bits, Kind.PYTHON)

    return _owing(nest, make)


def from_word(nest: NestBuilder, word: Value) -> Tracer:
    bits = ops.cast(word, INDEX)
    number = _doubted(nest, bits, bits >= 0)
    if _is_wide(nest, number):
        nest.low_bits.unsigned.add(number.storage)
    return number


def as_word(nest: NestBuilder, item: Any) -> Value:
    cause = "a negative or larger integer meets one of 64 unsigned bits."
    if type(item) is not Tracer and not 0 <= item < MODULUS:
        raise refuse(cause)
    if type(item) is not Tracer or is_unsigned(nest, item):
        return value_of(item, WORD)
    nest.doubt(item.value >= 0, cause)
    return ops.cast(item.value, WORD)


def exported_word(word: Value) -> Number:
    """After the nest it is a number on the host, where Python's own rules hold."""
    trace = active_trace()
    if not trace.scopes.can_force:
        raise refuse("an integer of 64 unsigned bits cannot leave a loop inside a compiled loop or branch.")
    (slot,) = trace.evaluator.evaluate([word])
    return Number(trace, trace.recording.call(int, slot))


def _traced(nest: NestBuilder, item: Any) -> Any:
    if type(item) is Tracer or not _is_wide(nest, item):
        return item
    return _doubted(nest, ops.const((pinned(item) + SIGN) % MODULUS - SIGN, INDEX), flag(False))


def _bits(nest: NestBuilder, item: Any) -> Value:
    item = _traced(nest, item)
    return item.storage.value if _is_wide(nest, item) else value_of(item, INDEX)


def _masked(nest: NestBuilder, item: Any, mask: Any) -> Tracer:
    if is_unsigned(nest, mask):
        return from_word(nest, ops.cast(_bits(nest, item), WORD) & as_word(nest, mask))
    return wrap(_bits(nest, item) & _bits(nest, mask), Kind.PYTHON)


def _of_words(nest: NestBuilder, ufunc: np.ufunc, a: Any, b: Any) -> Tracer:
    words = as_word(nest, a), as_word(nest, b)
    if ufunc in (np.floor_divide, np.remainder):
        nest.require(ops.ufuncs.not_equal(words[1], 0), lambda: ZeroDivisionError("division by zero"))
    result = ops.call(ufunc, *words)
    if ufunc in COMPARISONS:
        return wrap(result, Kind.PYTHON)
    if ufunc is np.remainder and not is_unsigned(nest, b):
        return wrap(ops.cast(result, INDEX), Kind.PYTHON)
    return from_word(nest, result)


def _acts_as_mask(item: Any) -> bool:
    known, least = _known(item), SMALLEST_PINNED if type(item) is Number else 1
    return type(known) is int and least <= known <= MODULUS and known.bit_count() == 1


def compute(
    nest: NestBuilder, ufunc: np.ufunc, operands: Sequence[Any], checked: Callable[[Sequence[Any]], Tracer]
) -> Tracer:
    """An operator on Python's integers. `checked` is the same operator, which insists on 64 signed bits."""
    a, b = operands[0], operands[-1]
    is_wide = any(_is_wide(nest, each) for each in operands)
    if not is_wide and ufunc not in (np.multiply, np.left_shift):
        return checked(operands)
    if ufunc is np.remainder and _acts_as_mask(b):
        return _masked(nest, a, operator.index(b) - 1)
    if ufunc is np.bitwise_and:
        for is_mask, (item, mask) in itertools.product((_is_natural, is_unsigned), ((a, b), (b, a))):
            if is_mask(nest, mask):
                return _masked(nest, item, mask)
    are_words = all(is_unsigned(nest, each) or not _is_wide(nest, each) for each in operands)
    if ufunc in ON_WORDS and are_words:
        return _of_words(nest, ufunc, a, b)
    if ufunc not in MODULAR:
        return checked(operands)
    if ufunc is np.left_shift:  # the count is needed whole
        nest.require(value_of(b, INDEX) >= 0, lambda: ValueError("negative shift count"))
    given = [_traced(nest, each) for each in operands]
    low = [wrap(_bits(nest, each), Kind.PYTHON) if _is_wide(nest, each) else each for each in given]
    return _owing(nest, lambda: checked(low), given)
