"""The strides that NumPy would give an array. They decide what aliases, and the order of results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

import numpy as np

from fusejit.ir import Array, DType, Shape

Strides: TypeAlias = tuple[int, ...]  # in bytes
Order: TypeAlias = tuple[int, ...]  # axes, slowest first
Layout: TypeAlias = tuple[Shape, Strides]

_ZEROS = bytes(16)


def dummy(shape: Shape, dtype: DType) -> Array:
    """Read-only zeros that take no memory, on which NumPy checks arguments and raises its own errors."""
    return np.ndarray(shape, dtype, _ZEROS, strides=(0,) * len(shape))


def is_supported(dtype: DType) -> bool:
    return (dtype.kind in "biufc" and dtype.char not in "gG") or dtype.name == "bfloat16"


def dense_strides(shape: Shape, itemsize: int, order: Order | None = None) -> Strides:
    strides = [0] * len(shape)
    for axis in reversed(order or range(len(shape))):
        strides[axis] = itemsize
        itemsize *= shape[axis] or 1
    return tuple(strides)


def is_contiguous(shape: Shape, strides: Strides, itemsize: int) -> bool:
    """In row-major order."""
    dense = dense_strides(shape, itemsize)
    return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, dense, strict=True))


def copy_order(shape: Shape, strides: Strides) -> Order:
    """The order of `x.copy("K")`. Axes of length one keep their places."""
    long = iter(sorted((k for k, n in enumerate(shape) if n > 1), key=lambda k: -abs(strides[k])))
    return tuple(next(long) if n > 1 else k for k, n in enumerate(shape))


@lru_cache(maxsize=1024)
def elementwise_order(layouts: tuple[Layout, ...]) -> Order:
    """The order of a ufunc's result, asked of NumPy's iterator on small samples of the operands."""
    samples = []
    for shape, strides in layouts:
        sizes = sorted({0, *map(abs, strides)})
        ranks = tuple(sizes.index(abs(stride)) for stride in strides)
        small = tuple(2 if n > 1 else 1 for n in shape)
        samples.append(np.ndarray(small, np.uint8, bytes(sum(ranks) + 1), strides=ranks))
    result = np.nditer([*samples[:31], None]).operands[-1]
    return copy_order(result.shape, result.strides)


def reshaped_strides(shape: Shape, strides: Strides, target: Shape, itemsize: int) -> Strides | None:
    """The strides of a row-major reshape that copies nothing, or None if it must copy."""
    if is_contiguous(shape, strides, itemsize):
        return dense_strides(target, itemsize)
    # Axes that follow one another in memory form a run, which can be divided freely. Fastest first.
    runs: list[list[int]] = []
    for extent, stride in zip(reversed(shape), reversed(strides), strict=True):
        if runs and stride == runs[-1][0] * runs[-1][1]:
            runs[-1][0] *= extent
        elif extent > 1:
            runs.append([extent, stride])
    result, left, stride = [], 1, itemsize
    for extent in reversed(target):
        if extent > 1 and left == 1:
            left, stride = runs.pop(0)
        if left % extent:
            return None
        result.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(result))


def permuted(items: Sequence[int], order: Sequence[int]) -> tuple[int, ...]:
    return tuple([items[axis] for axis in order])


def is_identity(order: Sequence[int | None]) -> bool:
    return all(axis == k for k, axis in enumerate(order))
