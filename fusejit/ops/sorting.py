"""Sorting and searching."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.ir import Array, Cotangent, Node, Op, Type, Value, apply
from fusejit.ops.cotangents import moved
from fusejit.ops.indexing import scatter
from fusejit.ops.sources import INDEX, unset
from fusejit.ops.views import positions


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

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.argsort(arrays[0], self.axis, kind=self.kind if xp is np else None)


@dataclass(frozen=True)
class Sort(Op):
    """Several times faster than gathering by `Argsort`, which only the gradient needs."""

    axis: int
    kind: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.sort(arrays[0], self.axis, kind=self.kind if xp is np else None)

    def vjp(
        self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
    ) -> Sequence[Cotangent | None]:
        (incoming,) = cotangents
        assert incoming is not None
        origins = indices_along(apply(Argsort(self.axis, "stable"), node.inputs[0]), self.axis)
        return [moved(incoming, lambda part: scatter("set", unset(part.shape, part.dtype), origins, part))]


@dataclass(frozen=True)
class Searchsorted(Op):
    """`(sorted vector, values)` of one dtype."""

    side: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[1].shape, INDEX)]

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return xp.asarray(xp.searchsorted(*arrays, side=self.side))
