"""Arguments that share memory."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.ir import Array, Value


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0] if isinstance(array, np.ndarray) else array.data.ptr)


def byte_range(array: Array) -> tuple[int, int]:
    reach = [(extent - 1) * stride for extent, stride in zip(array.shape, array.strides, strict=True)]
    start = address(array)
    return start + sum(k for k in reach if k < 0), start + sum(k for k in reach if k > 0) + array.itemsize


def overlap_pattern(*arrays: Array) -> Hashable:
    """With the arrays' shapes and strides, this fixes which of their elements coincide."""
    owners = {id(array if array.base is None else array.base) for array in arrays if _has_plain_owner(array)}
    if len(owners) == len(arrays):
        return ()
    pattern, reach, origin, first = [], 0, 0, 0
    for (low, high), position in sorted((byte_range(a), k) for k, a in enumerate(arrays) if a.size):
        if low < reach:
            pattern.append((first, position, low - origin))
        else:
            origin, first = low, position
        reach = max(reach, high)
    return tuple(sorted(pattern))


def _has_plain_owner(array: Array) -> bool:
    base = array.base
    return type(array) is np.ndarray and (base is None or (type(base) is np.ndarray and base.base is None))


def may_overlap(first: Array, second: Array) -> bool:
    if isinstance(first, np.ndarray):
        return bool(np.may_share_memory(first, second) and np.shares_memory(first, second))
    (low, high), (other_low, other_high) = byte_range(first), byte_range(second)
    return bool(first.size and second.size) and low < other_high and other_low < high


def addresses(array: Array) -> Array:
    """Of each element, in row-major order."""
    grids: tuple[Array, ...] = np.indices(array.shape, sparse=True)
    offsets = sum((grid * stride for grid, stride in zip(grids, array.strides, strict=True)), np.int64(0))
    return np.ravel(offsets + address(array))


def overlaps_itself(array: Array) -> bool:
    reach = array.itemsize
    for stride, extent in sorted((abs(s), n) for s, n in zip(array.strides, array.shape, strict=True)):
        if extent > 1 and stride < reach:
            return bool(array.size and (np.diff(np.sort(addresses(array))) < array.itemsize).any())
        reach += stride * (extent - 1)
    return False


class Overlap:
    """How the elements of `target` follow writes to `source`."""

    def __init__(self, source: Array, target: Array) -> None:
        if source.dtype != target.dtype:
            raise TraceError(
                "two arguments share memory under different dtypes, and one of them is written to."
            )
        theirs, ours = addresses(source), addresses(target)
        if ((np.concatenate([theirs, ours]) - theirs[0]) % source.itemsize).any():
            raise TraceError("two arguments share parts of elements, and one of them is written to.")
        order = np.argsort(theirs)
        nearest = order[np.searchsorted(theirs[order], ours).clip(max=len(theirs) - 1)]
        self.shared = ops.table((theirs[nearest] == ours).reshape(target.shape))
        self.positions = ops.table(nearest.astype(np.int64).reshape(target.shape))

    def follow(self, source: Value, target: Value) -> Value:
        moved = ops.gather(ops.reshape(source, (source.size,)), [self.positions])
        return ops.where(self.shared, moved, target)
