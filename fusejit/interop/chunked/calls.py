"""The calls on Dask arrays that a task can make on its own chunks, and how their axes correspond."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

# For an operand's axes: the result's axis, a negative number if it is summed, or None if it is read whole.
AxisMap: TypeAlias = tuple[int | None, ...]


def as_type(x: Any, dtype: np.dtype[np.generic]) -> object:
    return x.astype(dtype)


def reduced(x: Any, name: str, axes: tuple[int, ...], keepdims: bool) -> object:
    return getattr(np, name)(x, axis=axes, keepdims=keepdims)


def broadcast_axes(ndims: Sequence[int]) -> list[AxisMap]:
    return [tuple(range(max(ndims) - ndim, max(ndims))) for ndim in ndims]


def reduction_axes(ndim: int, axes: Sequence[int], keepdims: bool) -> AxisMap:
    kept = [k for k in range(ndim) if keepdims or k not in axes]
    return tuple(-1 - k if k in axes else kept.index(k) for k in range(ndim))


def product_axes(left: int, right: int) -> list[AxisMap]:
    """For a stack of rows times a vector or a matrix, given their numbers of axes."""
    return [(*range(left - 1), None), (None, left - 1)[:right]]


def index_axes(key: Sequence[object], ndim: int) -> tuple[AxisMap, int]:
    """For a key of integers, slices, None and an ellipsis. Also the result's number of axes."""
    entries = list(key) if ... in key else [*key, ...]
    place = entries.index(...)
    entries[place : place + 1] = [slice(None)] * (ndim - sum(x is not None and x is not ... for x in key))
    axes: list[int | None] = []
    position = 0
    for entry in entries:
        if entry is not None:
            axes.append(position if entry == slice(None) else None)
        position += type(entry) is not int
    return tuple(axes), position
