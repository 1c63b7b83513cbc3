"""Sorting and searching."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.ir import Array, Cotangent, Host, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.ops import ufuncs
from fusejit.ops.indexing import gather, scatter
from fusejit.ops.pointwise import is_float
from fusejit.ops.promotion import where
from fusejit.ops.sources import INDEX, const, unset
from fusejit.ops.views import positions

FEWEST_BISECTED, LONGEST_BISECTED = 2048, 1 << 16


def indices_along(index: Value, axis: int) -> list[Value]:
    """For a gather or scatter that moves elements along one axis only."""
    return [index if k == axis else positions(index.shape, k) for k in range(index.ndim)]


@dataclass(frozen=True)
class Argsort(Op):
    """NumPy's `kind` decides the order of equal elements. CuPy's sort is always stable."""

    axis: int
    kind: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, INDEX)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.argsort(arrays[0], self.axis, kind=self.kind if xp is np else None)


@dataclass(frozen=True)
class Sort(Op):
    """Several times faster than gathering by `Argsort`, which only the gradient needs."""

    axis: int
    kind: str
    ranks: tuple[int, ...] = ()  # if any, the only positions that are read

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        if self.ranks and xp is np:
            return np.partition(arrays[0], self.ranks, self.axis)
        return xp.sort(arrays[0], self.axis, kind=self.kind if xp is np else None)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        origins = _by_rank(node.inputs[0], self.axis)
        return [g.moved(lambda part: _put_back(part, origins))]


@dataclass(frozen=True)
class Partition(Op):
    """`np.argpartition`, or `np.partition` if `values`. NumPy's two need not leave the same order."""

    axis: int
    kth: tuple[int, ...]
    values: bool

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype if self.values else INDEX)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return (xp.partition if self.values else xp.argpartition)(arrays[0], list(self.kth), self.axis)

    def bind(self, host: Host) -> Callable[..., Any]:
        if host.oracle is host.xp:
            return super().bind(host)
        # CuPy's partition of a long row does not put NaN last, as NumPy's does. Its sort does.
        return (Sort if self.values else Argsort)(self.axis, "stable").bind(host)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        # Elements of equal rank in the input and in the result are the same element.
        origins, places = (_by_rank(x, self.axis) for x in (node.inputs[0], node.output))
        return [g.moved(lambda part: _put_back(gather(part, places), origins))]


def _by_rank(x: Value, axis: int) -> list[Value]:
    return indices_along(apply(Argsort(axis, "stable"), x), axis)


def _put_back(ranked: Value, origins: list[Value]) -> Value:
    return scatter("set", unset(ranked.shape, ranked.dtype), origins, ranked)


@dataclass(frozen=True)
class Searchsorted(Op):
    """`(sorted vector, values)` of one dtype."""

    side: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[1].shape, INDEX)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.asarray(xp.searchsorted(*arrays, side=self.side))


def search_sorted(table: Value, values: Value, side: str) -> Value:
    """Many values are bisected side by side, which fuses and has no branch to mispredict."""
    count = table.size
    if values.size < FEWEST_BISECTED or not 0 < count <= LONGEST_BISECTED or table.dtype.kind == "c":
        return apply(Searchsorted(side), table, values)
    return bisected(table, values, side)


def bisected(table: Value, values: Value, side: str) -> Value:
    # Every entry before `low` belongs before the value, and the answer is at most `low + length`.
    low, length = const(0, INDEX, values.shape), table.size
    while length:
        step = max(length // 2, 1)
        entry = gather(table, [low + (step - 1)])
        passes = _precedes(entry, values) if side == "left" else ~_precedes(values, entry)
        low, length = where(passes, low + step, low), length - step
    return low


def in_order(numbers: Sequence[Value]) -> list[Value]:
    """A stable sort of a few numbers, with no branch."""
    row = list(numbers)
    for sweep in range(len(row)):
        for k in range(sweep % 2, len(row) - 1, 2):
            a, b = row[k : k + 2]
            swaps = _precedes(b, a)
            row[k : k + 2] = where(swaps, b, a), where(swaps, a, b)
    return row


def _precedes(a: Value, b: Value) -> Value:
    """In sorted order, which ends with NaN."""
    return (a < b) | (ufuncs.isnan(b) & ~ufuncs.isnan(a)) if is_float(a.dtype) else a < b
