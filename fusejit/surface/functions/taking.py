"""Functions that are indexing under another name."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir.affine import row_major_strides
from fusejit.surface.functions import indexing
from fusejit.surface.functions.support import (
    along,
    deliver,
    one_axis,
    reject,
    require,
    small_like,
    static,
    traced,
    written,
)
from fusejit.surface.option_types import ClipMode, Ints
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.tracer import Tracer, wrap


def _by_mode(index: Tracer, extent: int, mode: ClipMode) -> Tracer:
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    index = traced(index).astype(np.intp, casting="same_kind" if index.size else "unsafe")
    return (
        index
        if mode == "raise"
        else index % max(extent, 1)
        if mode == "wrap"
        else tnp.clip(index, 0, extent - 1)
    )


@implements(np.take, method="take")
def take(
    a: ArrayLike,
    indices: ArrayLike,
    axis: int | None = None,
    out: Tracer | None = None,
    mode: ClipMode = "raise",
) -> Tracer:
    x = traced(a)
    x, axis = (tnp.ravel(x), 0) if axis is None else (x, one_axis(axis, x.ndim))
    taken = indexing.get_item(x, along(axis, _by_mode(traced(indices), x.shape[axis], mode)))
    return deliver(wrap(taken.value), out, "safe")


def _along_axis_key(x: Tracer, indices: ArrayLike, axis: int) -> tuple[ArrayLike, ...]:
    index = traced(indices)
    if index.ndim != x.ndim or index.dtype.kind not in "iu":
        reject(np.take_along_axis, x, index, axis)
    return tuple(index if k == axis else grid for k, grid in enumerate(np.indices(x.shape, sparse=True)))


@implements(np.take_along_axis)
def take_along_axis(arr: ArrayLike, indices: ArrayLike, axis: int | None = -1) -> Tracer:
    x = traced(arr)
    x, axis = (tnp.ravel(x), 0) if axis is None else (x, one_axis(axis, x.ndim))
    return indexing.get_item(x, _along_axis_key(x, indices, axis))


@implements(np.put_along_axis)
def put_along_axis(arr: Tracer, indices: ArrayLike, values: ArrayLike, axis: int | None) -> None:
    x = written(arr)
    if axis is None:
        put(x, indices, tnp.broadcast_to(traced(values), traced(indices).shape))
    else:
        indexing.set_item(x, _along_axis_key(x, indices, one_axis(axis, x.ndim)), values)


@implements(np.put, method="put")
def put(a: Tracer, ind: ArrayLike, v: ArrayLike, mode: ClipMode = "raise") -> None:
    flat, index = written(a).flatten(), tnp.ravel(_by_mode(traced(ind), a.size, mode))
    if traced(v).size:
        indexing.set_item(flat, index, tnp.resize(traced(v), index.shape))
        a[...] = flat.reshape(a.shape)


@implements(np.putmask)
def putmask(a: Tracer, /, mask: ArrayLike, values: ArrayLike) -> None:
    x, chosen = written(a), traced(mask)
    if chosen.size != x.size:
        raise ValueError("putmask: mask and data must be the same size")
    new = tnp.resize(
        traced(values).astype(x.dtype, casting="safe" if isinstance(values, np.ndarray) else "unsafe"),
        x.shape,
    )
    x[...] = tnp.where(chosen.reshape(x.shape), new, x)


@implements(np.place)
def place(arr: Tracer, mask: ArrayLike, vals: ArrayLike) -> None:
    x, chosen = written(arr), traced(mask).ravel() != 0
    if chosen.size != x.size:
        raise ValueError("place: mask and data must be the same size")
    new = traced(vals).astype(x.dtype, casting="safe" if isinstance(vals, np.ndarray) else "unsafe").ravel()
    if not new.size:
        return require(~chosen, ValueError, "Cannot insert from an empty array!")
    x[...] = tnp.where(chosen, new[(tnp.cumsum(chosen) - 1) % new.size], x.ravel()).reshape(x.shape)


@implements(np.choose, method="choose")
def choose(
    a: ArrayLike, choices: Sequence[ArrayLike], out: Tracer | None = None, mode: ClipMode = "raise"
) -> Tracer:
    index = _by_mode(traced(a), len(choices), mode)
    require((index >= 0) & (index < len(choices)), ValueError, "invalid entry in choice array")
    return deliver(tnp.select([index == k for k in range(len(choices))], list(choices), False)[()], out)


@implements(np.compress)
def compress(condition: ArrayLike, a: ArrayLike, axis: int | None = None) -> Tracer:
    return take(a, nonzero(condition)[0], axis)


@implements(method="compress")
def compress_method(a: ArrayLike, condition: ArrayLike, axis: int | None = None) -> Tracer:
    return compress(condition, a, axis)


@implements(np.nonzero, method="nonzero")
def nonzero(a: ArrayLike) -> tuple[Tracer, ...]:
    np.nonzero(small_like(traced(a)))
    return indexing.nonzero(tnp.atleast_1d(traced(a)))


@implements(np.flatnonzero)
def flatnonzero(a: ArrayLike) -> Tracer:
    return nonzero(tnp.ravel(traced(a)))[0]


@implements(np.argwhere)
def argwhere(a: ArrayLike) -> Tracer:
    x = traced(a)
    return tnp.stack(nonzero(tnp.atleast_1d(x)))[: x.ndim].T


@implements(np.unravel_index)
def unravel_index(indices: ArrayLike, shape: Ints, order: Literal["C", "F"] = "C") -> tuple[Tracer, ...]:
    index, shape = traced(indices), tuple(np.atleast_1d(static(shape)).tolist())
    np.unravel_index(small_like(index), shape, order)
    flat, turn = ops.cast(index.value, np.intp), 1 if order == "C" else -1
    require((flat >= 0) & (flat < np.prod(shape)), ValueError, f"an index is out of bounds for shape {shape}")
    strides = row_major_strides(shape[::turn])[::turn]
    return tuple(wrap(flat // stride % extent) for stride, extent in zip(strides, shape, strict=True))


@implements(np.ravel_multi_index)
def ravel_multi_index(
    multi_index: Iterable[ArrayLike], dims: Ints, mode: ClipMode = "raise", order: Literal["C", "F"] = "C"
) -> Tracer:
    indices, dims = [traced(index) for index in multi_index], tuple(np.atleast_1d(static(dims)).tolist())
    np.ravel_multi_index([np.zeros(1, index.dtype) for index in indices], dims, mode, order)
    turn, flat = 1 if order == "C" else -1, traced(0, np.intp)
    modes = [mode] * len(dims) if isinstance(mode, str) else mode
    for index, extent, way in list(zip(indices, dims, modes, strict=True))[::turn]:
        index = _by_mode(index, extent, way)
        require((index >= 0) & (index < extent), ValueError, "invalid entry in coordinates array")
        flat = flat * extent + index
    return flat


@implements(np.ix_)
def open_mesh(*args: ArrayLike) -> tuple[Tracer, ...]:
    vectors = [traced(x) for x in args]
    if any(x.ndim != 1 for x in vectors):
        raise ValueError("Cross index must be 1 dimensional")
    vectors = [nonzero(x)[0] if x.dtype == bool else x if x.size else x.astype(np.intp) for x in vectors]
    return tuple(
        x.reshape([x.size if j == k else 1 for j in range(len(args))]) for k, x in enumerate(vectors)
    )


@implements(np.extract)
def extract(condition: ArrayLike, arr: ArrayLike) -> Tracer:
    return compress(traced(condition).ravel(), arr)
