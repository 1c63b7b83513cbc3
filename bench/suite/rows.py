"""What is timed: the gallery's functions and their gradients, and the arguments for them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gallery
import models
import numpy as np
from recurrences import RECURRENCES

SETS = ("main", "other", "loops", "models", "other-models")
GARCH_STEPS = 100_000
# A prime, so that repeated draws line up with no row, block or vector.
DRAW_PERIOD = 1_048_573


@dataclass(frozen=True)
class Row:
    set: str
    workload: str
    argnums: tuple[int, ...] | None = None

    @property
    def name(self) -> str:
        return self.workload if self.argnums is None else f"{self.workload}_grad"

    @property
    def is_loop(self) -> bool:
        """A loop's gradient row gives the value too, as an optimiser needs it."""
        return self.set == "loops"

    @property
    def is_model(self) -> bool:
        return self.set.endswith("models")

    def function(self, xp: Any, erf: Any, scan: Any) -> Callable[..., Any]:
        """The function to time, or for a gradient row the loss to differentiate."""
        if self.is_loop:
            return RECURRENCES[self.workload][0](xp, scan)
        function = _workloads(self.set, xp, erf)[self.workload][0]
        return function if self.argnums is None else gallery.weighted_sum(xp, function)

    def arguments(self, size: int, xp: Any, upload: Callable[[np.ndarray], Any]) -> list[Any]:
        """The same values in every process, as arrays of `xp`."""
        if self.is_loop:
            steps = size if self.workload == "garch" else max(2, size // 200)
            return [upload(array) for array in RECURRENCES[self.workload][1](steps)]
        draws = RepeatedDraws(xp, upload)
        args = _workloads(self.set, draws=draws)[self.workload][1](size)
        if self.argnums is not None:
            position, shape, dtype = self._result_type()
            args.append(draws.normal(shape if position is None else tuple(args[position].shape), dtype))
        return args

    def _result_type(self) -> tuple[int | None, tuple[int, ...], np.dtype]:
        """Which argument has the result's shape, or None if that shape is fixed; the shape; the dtype."""
        function, make, _ = _workloads(self.set, erf=np.tanh)[self.workload]  # only the shape matters
        args = make(2**10)
        result = function(*args)
        is_fixed = self.is_model or not result.ndim
        return (
            None if is_fixed else [arg.shape for arg in args].index(result.shape),
            result.shape,
            result.dtype,
        )


@dataclass(frozen=True)
class Case:
    row: Row
    size: int


class RepeatedDraws(gallery.Draws):
    """Draws about a million values on the host, and repeats them wherever `xp` keeps its arrays."""

    def __init__(self, xp: Any, upload: Callable[[np.ndarray], Any]) -> None:
        super().__init__()
        self.xp, self.upload = xp, upload

    def normal(self, shape: Any, dtype: Any) -> Any:
        return self._fill(shape, super().normal(min(_count(shape), DRAW_PERIOD), dtype))

    def between(self, low: float, high: float, shape: Any, dtype: Any) -> Any:
        return self._fill(shape, super().between(low, high, min(_count(shape), DRAW_PERIOD), dtype))

    def _fill(self, shape: Any, values: np.ndarray) -> Any:
        if values.size == _count(shape):
            return self.upload(values.reshape(shape))
        repeats, rest = divmod(_count(shape), values.size)
        return self.xp.concatenate([self.upload(values)] * repeats + [self.upload(values[:rest])]).reshape(
            shape
        )


def _count(shape: int | tuple[int, ...]) -> int:
    return shape if isinstance(shape, int) else math.prod(shape)


def _workloads(name: str, xp: Any = np, erf: Any = None, draws: Any = None) -> dict[str, Any]:
    if name == "main":
        return gallery.workloads(xp, erf, draws)
    tables = {
        "other": gallery.other_workloads,
        "models": models.workloads,
        "other-models": models.other_workloads,
    }
    return tables[name](xp, draws)


def rows_of(name: str) -> list[Row]:
    if name == "loops":
        return [Row(name, workload, argnums) for workload in RECURRENCES for argnums in (None, (0,))]
    table = _workloads(name)
    forward = [Row(name, workload) for workload in table]
    return forward + [Row(name, workload, argnums) for workload, (_, _, argnums) in table.items() if argnums]
