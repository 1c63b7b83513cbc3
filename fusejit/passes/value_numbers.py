"""Value numbering of single elements, at run time.

A tie between two copies of one number, or between two constants, lasts when the inputs move. It is no kink.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.ir import Op, Value, apply
from fusejit.ops import ufuncs
from fusejit.ops.elementwise import WHERE
from fusejit.ops.reductions import EXTREMA
from fusejit.ops.sources import INDEX

STILL = 0  # the number of an element that no input moves
MIXER = 0x5851F42D4C957F2D


class Numbered(NamedTuple):
    """Equal elements with equal numbers are the same function of the inputs, near this point."""

    numbers: Value
    are_distinct: bool = False  # all move, and no two are alike; what is computed from them needs no hash


class ValueNumbers:
    def __init__(self) -> None:
        self.known: dict[Value, Numbered] = {}
        self.issued = 1

    def of(self, value: Value) -> Numbered:
        if value not in self.known:
            is_still = isinstance(value.op, ops.Const | ops.Table) or not ops.is_differentiable(value.dtype)
            self.known[value] = _still(value) if is_still else self._fresh(value)
        return self.known[value]

    def moves(self, value: Value) -> Value:
        numbers, are_distinct = self.of(value)
        return ops.const(True, bool, value.shape) if are_distinct else ufuncs.not_equal(numbers, STILL)

    def can_part(self, a: Value, b: Value) -> Value:
        """Where a tie between `a` and `b` may end."""
        first, second = self.of(a), self.of(b)
        is_either_still = any(ops.constant_of(x.numbers) == STILL for x in (first, second))
        if is_either_still and (first.are_distinct or second.are_distinct):
            return ops.const(True, bool, a.shape)
        return ufuncs.not_equal(first.numbers, second.numbers)

    def add(self, y: Value) -> None:
        """Number a result from its operands. One that is never added is taken to be like no other."""
        if y.op is None or not y.operands or not ops.is_float(y.dtype):
            return
        if (found := self._derived(y.op, y.operands, y)) is not None:
            self.known[y] = found

    def _fresh(self, value: Value) -> Numbered:
        start, self.issued = self.issued, self.issued + value.size
        return Numbered(ops.reshape(apply(ops.Iota(value.size)) + start, value.shape), True)

    def _derived(self, op: Op, operands: Sequence[Value], y: Value) -> Numbered | None:
        given = [self.of(x) for x in operands]
        numbers = [x.numbers for x in given]
        if all(ops.constant_of(x) == STILL for x in numbers):
            return _still(y)
        if isinstance(op, ops.View):
            return Numbered(apply(op, numbers[0]), given[0].are_distinct and y.size <= operands[0].size)
        if isinstance(op, ops.Gather):
            return Numbered(apply(op, numbers[0], *operands[1:]))
        if isinstance(op, ops.Update) or (isinstance(op, ops.Scatter) and op.mode != "add"):
            return Numbered(apply(op, *numbers[:2], *operands[2:]))
        if op == WHERE:
            return Numbered(apply(op, operands[0], *numbers[1:]))
        if isinstance(op, ops.Pointwise):
            return self._pointwise(op, operands, y)
        if isinstance(op, ops.Reduce) and not given[0].are_distinct:
            moves = ops.reduce(np.maximum, self.moves(operands[0]), op.axes, keepdims=True)
            return Numbered(ops.where(moves, self._fresh(y).numbers, STILL))
        return None

    def _pointwise(self, op: ops.Pointwise, operands: Sequence[Value], y: Value) -> Numbered | None:
        given = [self.of(x) for x in operands]
        if op.name in EXTREMA:
            return Numbered(ops.where(ufuncs.equal(y, operands[0]), given[0].numbers, given[1].numbers))
        moves = functools.reduce(operator.or_, map(self.moves, operands))
        factors = [x for x in operands if op.name == "multiply" and not ops.constant_of(x)]
        factors = [x for x in factors if not self.of(x).are_distinct]
        for x in factors:
            moves &= self.moves(x) | ufuncs.not_equal(x, 0)
        if any(x.are_distinct for x in given) or any(x.dtype.kind == "c" for x in operands):
            has_mask = any(ops.constant_of(self.of(x).numbers) == STILL for x in factors)
            return Numbered(ops.where(moves, self._fresh(y).numbers, STILL)) if has_mask else None
        if op.name == "subtract":
            moves &= self.can_part(*operands)
        start, self.issued = self.issued, self.issued + 1
        hashed = ops.const(start, INDEX, y.shape)
        for x, (numbers, _) in zip(operands, given, strict=True):
            bits = apply(ops.Bitcast(INDEX), ops.cast(x, np.float64))
            hashed = _mixed(_mixed(hashed, numbers), bits)
        # Negative, so unlike every number that is issued.
        return Numbered(ops.where(moves, hashed | np.iinfo(INDEX).min, STILL))


def _still(value: Value) -> Numbered:
    return Numbered(ops.const(STILL, INDEX, value.shape))


def _mixed(hashed: Value, more: Value) -> Value:
    product = (hashed + more) * MIXER
    high: Value = ops.call(np.right_shift, product, 29)
    return product ^ (high & (1 << 35) - 1)
