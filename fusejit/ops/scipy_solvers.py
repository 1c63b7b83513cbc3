"""The routines of `scipy.linalg` that keep digits which NumPy's lose. Stacks and CuPy take NumPy's."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.compile_thread import imported
from fusejit.ir import Array, Namespace
from fusejit.ops.linalg import Det, Inv, Solve


def _call(name: str, *arrays: Array) -> Array:
    routine = getattr(imported("scipy.linalg"), name)
    return np.asarray(routine(*arrays, check_finite=False), arrays[0].dtype)


def _suits_scipy(xp: Namespace, a: Array) -> bool:
    return xp is np and a.ndim == 2


@dataclass(frozen=True)
class StructuredSolve(Solve):
    """SciPy looks for structure: pivoting can ruin a triangular system that substitution solves."""

    @property
    def name(self) -> str:
        return "solve"

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        return [_call("solve", *arrays)] if _suits_scipy(xp, arrays[0]) else super().compute(xp, *arrays)


@dataclass(frozen=True)
class StructuredInv(Inv):
    @property
    def name(self) -> str:
        return "inv"

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        return [_call("inv", *arrays)] if _suits_scipy(xp, arrays[0]) else super().compute(xp, *arrays)


@dataclass(frozen=True)
class ProductDet(Det):
    """The product of the pivots, where NumPy goes through their logarithms."""

    @property
    def name(self) -> str:
        return "det"

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return _call("det", *arrays) if _suits_scipy(xp, arrays[0]) else super().evaluate(xp, *arrays)
