"""The ops that only loop nests use, and short ways to write statements."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from fusejit import ops
from fusejit.ir import Cotangent, DType, Node, Terms, Value, apply
from fusejit.nests.statements import UNKNOWN_TRIPS, Assign, Block, For, Load, Variable
from fusejit.ops.elementwise import ADD, MULTIPLY, WHERE, same
from fusejit.ops.pointwise import Rule
from fusejit.ops.sources import INDEX
from fusejit.regions.rules import Identity

Offset: TypeAlias = Value | int
FLOAT64 = np.dtype(np.float64)
UNREACHED = -0.0  # in memory, a derivative that nothing contributes to. Adding to it leaves no trace of it.


@dataclass(frozen=True)
class Accumulate(ops.Pointwise):
    """An addition that may be regrouped with others of its kind, as in a sum."""

    def derivative(self, position: int) -> Rule:
        return same

    def identity(self, *inputs: Value) -> Value | None:
        for one, other in (inputs, inputs[::-1]):
            if (known := ops.constant_of(one)) is not None and known == 0 and np.signbit(known):
                return other
        return None

    def simplified(self, *inputs: Value) -> Value | None:
        return self.identity(*inputs)


@dataclass(frozen=True)
class Narrowed(ops.Cast):
    """A cast of a number that is known to fit, so that casting it back gives it again."""

    @property
    def name(self) -> str:
        return "cast"


@dataclass(frozen=True)
class Surrogate(Identity):
    """`(value, carrier)`: the value's gradient goes to the carrier, which is otherwise never computed."""

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return [None, cotangents[0]]


@functools.lru_cache(maxsize=4096)
def _integer(number: int) -> Value:
    return ops.const(number, INDEX)


def integer(number: Offset) -> Value:
    return number if isinstance(number, Value) else _integer(number)


def folded(number: Offset) -> Offset:
    known = ops.constant_of(number) if isinstance(number, Value) else None
    return number if known is None else int(known)


def plus(a: Offset, b: Offset) -> Offset:
    a, b = folded(a), folded(b)
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return b if a == 0 else a if b == 0 else apply(ADD, integer(a), integer(b))


def times(a: Offset, factor: Offset) -> Offset:
    a = folded(a)
    if isinstance(factor, Value):
        return times(factor, a) if isinstance(a, int) else apply(MULTIPLY, a, factor)
    if isinstance(a, int) or factor == 0:
        return a * factor if isinstance(a, int) else 0
    return a if factor == 1 else apply(MULTIPLY, a, integer(factor))


def accumulated(total: Value, term: Value) -> Value:
    return apply(Accumulate() if ops.is_float(total.dtype) else ADD, total, term)


def added_terms(total: Value, readers: Mapping[Value, int]) -> tuple[Value, list[Value]]:
    """What `total` starts from, and the terms. There are none if something else reads a partial sum."""
    terms = []
    while isinstance(total.op, Accumulate) and readers[total] == 1:
        total, last = total.operands
        terms.append(last)
    return total, terms * (readers[total] == 1)


def decoded(stored: Value, dtype: DType) -> Cotangent:
    """A derivative from memory, with its mask."""
    bits = apply(ops.Bitcast(INDEX), stored)
    return Cotangent(ops.cast(stored, dtype), ops.ufuncs.not_equal(bits, np.iinfo(INDEX).min))


def encoded(derivative: Cotangent | None) -> Value:
    if derivative is None:
        return ops.const(UNREACHED, FLOAT64, ())
    value, mask = ops.cast(derivative.value, FLOAT64), derivative.selected
    bits = mask.operands[0] if mask is not None and mask.operands else None
    if bits is not None and isinstance(bits.op, ops.Bitcast) and bits.operands == (value,):
        return value  # as it was decoded
    reached = ADD(value, 0.0)  # never -0.0
    return reached if mask is None else WHERE(mask, reached, UNREACHED)


class BlockWriter:
    """Appends statements to a block."""

    def __init__(self, block: Block | None = None) -> None:
        self.block: Block = [] if block is None else block

    def load(self, variable: Variable, index: Offset = 0) -> Value:
        result = Value((), variable.dtype)
        self.block.append(Load(result, variable, integer(index)))
        return result

    def assign(self, variable: Variable, index: Offset, value: Value) -> None:
        assert value.dtype == variable.dtype and not value.shape
        self.block.append(Assign(variable, integer(index), value))

    def add_to(self, variable: Variable, index: Offset, term: Value) -> None:
        self.assign(variable, index, accumulated(self.load(variable, index), term))

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        try:
            yield
        finally:
            self.block = outer

    @contextmanager
    def each(
        self, count: Offset, trips: int = UNKNOWN_TRIPS, *, is_unordered: bool = True
    ) -> Iterator[Offset]:
        count = folded(count)
        if count == 1:
            yield 0
            return
        trips = count if isinstance(count, int) else trips
        loop = For(Value((), INDEX), integer(count), [], trips, is_unordered=is_unordered)
        self.block.append(loop)
        with self.inside(loop.body):
            yield loop.index

    def set_all(self, variable: Variable, element: Callable[[Offset], Value]) -> None:
        with self.each(variable.size) as k:
            self.assign(variable, k, element(k))

    def fill(self, variable: Variable, number: float) -> None:
        self.set_all(variable, lambda _: ops.const(number, variable.dtype))

    def copy(self, target: Variable, source: Variable) -> None:
        self.set_all(target, lambda k: ops.cast(self.load(source, k), target.dtype))
