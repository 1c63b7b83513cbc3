"""What is known of a nest's integers: their bounds, and how they depend on one another."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from fusejit import ops
from fusejit.ir import DType, Value
from fusejit.ir.graph import nodes_behind
from fusejit.nests.scalars import Offset, plus, times
from fusejit.ops.sources import INDEX

Bounds: TypeAlias = tuple[int, int]  # both included
MOST_STEPS = 1 << 50  # no loop runs for longer: it would take weeks


def limits(dtype: DType) -> Bounds:
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def _hull(numbers: Iterable[int]) -> Bounds:
    listed = list(numbers)
    return min(listed), max(listed)


def _below(a: Bounds, b: Bounds) -> Bounds:
    return int(a[1] < b[0]), int(a[0] < b[1])


def _negated(truth: Bounds) -> Bounds:
    return 1 - truth[1], 1 - truth[0]


def exact_bounds(name: str, *operands: Bounds) -> Bounds | None:
    """Of an operation on Python's integers, which do not wrap."""
    a, b = operands[0], operands[-1]
    match name:
        case "add":
            return a[0] + b[0], a[1] + b[1]
        case "subtract":
            return a[0] - b[1], a[1] - b[0]
        case "multiply":
            return _hull(x * y for x in a for y in b)
        case "negative":
            return -a[1], -a[0]
        case "absolute":
            return max(a[0], -a[1], 0), max(map(abs, a))
        case "maximum" | "minimum":
            pick = max if name == "maximum" else min
            return pick(a[0], b[0]), pick(a[1], b[1])
        case "floor_divide" if b[0] > 0:
            return _hull(x // y for x in a for y in b)
        case "remainder" if b[0] >= 0:
            return 0, max(b[1] - 1, 0)
        case "right_shift" if b[0] >= 0:
            return _hull(x >> min(y, 64) for x in a for y in b)
        case "left_shift" if b[0] >= 0 and b[1] < 64:
            return _hull(x << y for x in a for y in b)
        case "bitwise_and" | "logical_and" if max(a[0], b[0]) >= 0:
            are_true = a == b == (1, 1)
            return int(are_true), min(each[1] for each in (a, b) if each[0] >= 0)
        case "bitwise_or" | "bitwise_xor" | "logical_or" if min(a[0], b[0]) >= 0:
            return 0 if name == "bitwise_xor" else max(a[0], b[0]), (1 << max(a[1], b[1]).bit_length()) - 1
        case "less" | "greater_equal":
            return _below(a, b) if name == "less" else _negated(_below(a, b))
        case "greater" | "less_equal":
            return _below(b, a) if name == "greater" else _negated(_below(b, a))
        case "equal" | "not_equal" if a[1] < b[0] or b[1] < a[0]:
            return (0, 0) if name == "equal" else (1, 1)
        case "where":
            return operands[2 - a[0]] if a[0] == a[1] else _hull([*operands[1], *b])
        case "cast" | "reshape" | "broadcast":
            return a
    return None


class Ranges:
    def __init__(self) -> None:
        self.known: dict[Value, Bounds] = {}

    def of(self, value: Value) -> Bounds:
        """For an integer or a bool."""
        if value not in self.known:
            for node in nodes_behind([value], lambda x: x in self.known or x.dtype.kind not in "biu"):
                self.known.update({y: self._derived(y) for y in node.outputs if y.dtype.kind in "biu"})
        return self.known.setdefault(value, limits(value.dtype))

    def _derived(self, value: Value) -> Bounds:
        op, operands, widest = value.op, value.operands, limits(value.dtype)
        assert op is not None
        if isinstance(op, ops.Const):
            return int(op.value), int(op.value)
        if isinstance(op, ops.Iota):
            return 0, op.length - 1
        if not operands or any(x.dtype.kind not in "biu" for x in operands):
            return widest
        given = [self.known.get(x) or limits(x.dtype) for x in operands]
        if op.name in ("invert", "logical_not") and operands[0].dtype.kind == "b":
            return _negated(given[0])
        found = exact_bounds(op.name, *given) if isinstance(op, ops.Pointwise | ops.View) else None
        return found if found and widest[0] <= found[0] and found[1] <= widest[1] else widest

    def truth(self, flag: Value) -> bool | None:
        least, greatest = self.of(flag)
        return bool(least) if least == greatest else None

    def count(self, index: Value, count: Value) -> None:
        """`index` is that of a loop."""
        self.known[index] = 0, max(min(self.of(count)[1], MOST_STEPS) - 1, 0)


class LinearSum(NamedTuple):
    """A sum of whole multiples of values."""

    terms: dict[Value, int]
    constant: int = 0

    @staticmethod
    def of(value: Value, depth: int = 64) -> LinearSum:
        if (known := ops.constant_of(value)) is not None:
            return LinearSum({}, int(known))
        name = value.op.name if value.op and value.dtype == INDEX and depth else ""
        if name not in ("add", "subtract", "multiply", "negative"):
            return LinearSum({value: 1})
        a, *rest = [
            LinearSum.of(operand, depth // 2 if name == "multiply" else depth - 4)
            for operand in value.operands
        ]
        if name == "negative":
            return a.scaled(-1)
        (b,) = rest
        if name != "multiply":
            return a.plus(b, 1 if name == "add" else -1)
        return (
            LinearSum({value: 1})
            if a.terms and b.terms
            else a.scaled(b.constant)
            if a.terms
            else b.scaled(a.constant)
        )

    def scaled(self, factor: int) -> LinearSum:
        return LinearSum({}).plus(self, factor)

    def plus(self, other: LinearSum, factor: int = 1) -> LinearSum:
        terms = {x: self.terms.get(x, 0) + factor * other.terms.get(x, 0) for x in self.terms | other.terms}
        return LinearSum({x: k for x, k in terms.items() if k}, self.constant + factor * other.constant)

    def bounds(self, ranges: Ranges) -> Bounds:
        ends = [sorted(end * k for end in ranges.of(x)) for x, k in self.terms.items()]
        return self.constant + sum(low for low, _ in ends), self.constant + sum(high for _, high in ends)

    def value(self) -> Offset:
        total: Offset = 0
        for x, k in self.terms.items():
            total = plus(total, times(x, k))
        return plus(total, self.constant)

    @property
    def fits(self) -> bool:
        return all(math.fabs(k) < 2**62 for k in (self.constant, *self.terms.values()))
