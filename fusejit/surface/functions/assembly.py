"""Functions that build a new array from pieces of others."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.sorting import indices_along
from fusejit.surface.functions.axes import expand_dims
from fusejit.surface.functions.elementwise import operand
from fusejit.surface.functions.support import (
    deliver,
    like,
    new_array,
    one_axis,
    order_of,
    reject,
    small_like,
    static,
    traced,
)
from fusejit.surface.option_types import Casting, Ints
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import result_type
from fusejit.tracing.tracer import Tracer

Nested: TypeAlias = "ArrayLike | list[Nested]"


def resized(shape: tuple[int, ...], axis: int, extent: int) -> tuple[int, ...]:
    return (*shape[:axis], extent, *shape[axis + 1 :])


def take_known(x: Value, index: NDArray[np.integer], axis: int) -> Value:
    """`x.take(index, axis)` for a known vector of valid positions: a view where they are evenly spaced."""
    shape, steps = resized(x.shape, axis, len(index)), np.unique(np.diff(index)).tolist() or [1]
    if len(index) == 0:
        return ops.const(0, x.dtype, shape)
    if len(steps) > 1:
        column = ops.reshape(ops.table(index.astype(np.int64)), resized((1,) * x.ndim, axis, len(index)))
        return ops.gather(x, indices_along(ops.broadcast(column, shape), axis))
    first, (step,) = int(index[0]), steps
    span = range(first, first + step * len(index), step) if step else range(first, first + 1)
    return ops.broadcast(ops.take_span(x, axis, span), shape)


@implements(np.concatenate)
def concatenate(
    arrays: Iterable[ArrayLike],
    /,
    axis: int | None = 0,
    out: Tracer | None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tracer:
    if axis is None:
        given = [operand(x) for x in arrays]
        dtype = result_type(*given) if dtype is None and out is None else dtype
        pieces, axis = [traced(x).ravel() for x in given], 0
    else:
        pieces = [traced(x) for x in arrays]
    if len({x.ndim for x in pieces}) != 1 or not pieces[0].ndim:
        reject(np.concatenate, pieces, axis)
    axis = one_axis(axis, pieces[0].ndim)
    if len({resized(x.shape, axis, 0) for x in pieces}) > 1:
        reject(np.concatenate, pieces, axis)
    target = out.dtype if out is not None and dtype is None else dtype
    sample = np.concatenate([small_like(x) for x in pieces], axis, dtype=target, casting=casting)
    joined = ops.concatenate([ops.cast(x.value, sample.dtype) for x in pieces], axis)
    return deliver(new_array(joined, order_of(sample)), out)


@implements(np.stack)
def stack(
    arrays: Iterable[ArrayLike],
    axis: int = 0,
    out: Tracer | None = None,
    *,
    dtype: DTypeLike | None = None,
    casting: Casting = "same_kind",
) -> Tracer:
    pieces = [traced(x) for x in arrays]
    if len({x.shape for x in pieces}) != 1:
        reject(np.stack, pieces)
    return concatenate([expand_dims(x, axis) for x in pieces], axis, out, dtype=dtype, casting=casting)


@implements(np.hstack)
def hstack(
    tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> Tracer:
    pieces = [tnp.atleast_1d(traced(x)) for x in tup]
    return concatenate(pieces, int(pieces[0].ndim > 1), dtype=dtype, casting=casting)


@implements(np.vstack)
def vstack(
    tup: Iterable[ArrayLike], *, dtype: DTypeLike | None = None, casting: Casting = "same_kind"
) -> Tracer:
    return concatenate([tnp.atleast_2d(traced(x)) for x in tup], 0, dtype=dtype, casting=casting)


@implements(np.dstack)
def dstack(tup: Iterable[ArrayLike]) -> Tracer:
    return concatenate([tnp.atleast_3d(traced(x)) for x in tup], 2)


@implements(np.column_stack)
def column_stack(tup: Iterable[ArrayLike]) -> Tracer:
    return concatenate([tnp.atleast_2d(x).T if x.ndim < 2 else x for x in map(traced, tup)], 1)


@implements(np.block)
def block(arrays: Nested) -> Tracer:
    def outline(nested: Nested) -> Any:
        return (
            [outline(part) for part in nested]
            if isinstance(nested, list)
            else np.zeros((1,) * traced(nested).ndim)
        )

    def joined(nested: Nested) -> tuple[Tracer, int]:
        """The array, and the depth of the lists that made it."""
        if not isinstance(nested, list):
            x = traced(nested)
            return x.reshape((1,) * (ndim - x.ndim) + x.shape), 0
        pieces, depths = zip(*map(joined, nested), strict=True)
        return concatenate(pieces, -1 - depths[0]), depths[0] + 1

    ndim = np.block(outline(arrays)).ndim
    return joined(arrays)[0].copy("K")


@implements(np.append)
def append(arr: ArrayLike, values: ArrayLike, axis: int | None = None) -> Tracer:
    return concatenate([traced(arr), traced(values)], axis)


def _with_axis(arr: ArrayLike, axis: int | None) -> tuple[Tracer, int]:
    x = traced(arr)
    return (tnp.ravel(x), 0) if axis is None else (x, one_axis(axis, x.ndim))


def fortran_if_input_is(value: Value, x: Tracer) -> Tracer:
    is_fortran = x.flags.f_contiguous and not x.flags.c_contiguous
    return new_array(value, tuple(reversed(range(x.ndim))) if is_fortran else None)


@implements(np.delete)
def delete(arr: ArrayLike, obj: Ints | slice, axis: int | None = None) -> Tracer:
    x, axis = _with_axis(arr, axis)
    kept = np.delete(np.arange(x.shape[axis]), static(obj))
    runs = np.split(kept, np.flatnonzero(np.diff(kept) != 1)[:1] + 1)
    return fortran_if_input_is(ops.concatenate([take_known(x.value, run, axis) for run in runs], axis), x)


@implements(np.insert)
def insert(arr: ArrayLike, obj: Ints | slice, values: ArrayLike, axis: int | None = None) -> Tracer:
    (x, axis), obj = _with_axis(arr, axis), static(obj)
    new, count = (
        traced(values).astype(x.dtype),
        np.size(np.arange(x.shape[axis])[obj] if isinstance(obj, slice) else obj),
    )
    if count == 1:
        new = new.reshape((1,) * (x.ndim - new.ndim) + new.shape)
        new = tnp.moveaxis(new, 0, axis) if not isinstance(obj, slice) and np.ndim(obj) == 0 else new
        count = new.shape[axis]
    origins = np.insert(np.arange(x.shape[axis]), obj, np.arange(count) + x.shape[axis])
    both = ops.concatenate(
        [x.value, traced(tnp.broadcast_to(new, resized(x.shape, axis, count))).value], axis
    )
    return fortran_if_input_is(take_known(both, origins, axis), x)


@implements(np.roll)
def roll(a: ArrayLike, shift: Ints, axis: Ints | None = None) -> Tracer:
    x = traced(a)
    if axis is None:
        return roll(tnp.ravel(x), shift, 0).reshape(x.shape)
    value = x.value
    for step, k in np.broadcast(static(shift), static(axis)):
        k = one_axis(int(k), x.ndim)
        extent = x.shape[k]
        if cut := -int(step) % max(extent, 1):
            value = ops.concatenate(
                [ops.take_span(value, k, span) for span in (range(cut, extent), range(cut))], k
            )
    return like(value, x)


@implements(np.tile)
def tile(A: ArrayLike, reps: Ints) -> Tracer:
    x, counts = traced(A), np.atleast_1d(static(reps)).tolist()
    if min(counts, default=0) < 0:
        reject(np.tile, x, counts)
    extents, counts = [1] * (len(counts) - x.ndim) + list(x.shape), [1] * (x.ndim - len(counts)) + counts
    spread = ops.reshape(x.value, [k for extent in extents for k in (1, extent)])
    pairs = list(zip(counts, extents, strict=True))
    value = ops.reshape(ops.broadcast(spread, sum(pairs, ())), [math.prod(pair) for pair in pairs])
    return new_array(value, order_of(np.tile(small_like(x), np.minimum(counts, 2))))


@implements(np.repeat, method="repeat")
def repeat(a: ArrayLike, repeats: Ints, axis: int | None = None) -> Tracer:
    (x, axis), repeats = _with_axis(a, axis), static(repeats)
    if np.size(repeats) != 1 or tnp.min(repeats) < 0:
        return new_array(take_known(x.value, np.repeat(np.arange(x.shape[axis]), repeats), axis))
    count, before, after = int(tnp.ravel(repeats)[0]), x.shape[: axis + 1], x.shape[axis + 1 :]
    spread = ops.broadcast(ops.reshape(x.value, (*before, 1, *after)), (*before, count, *after))
    return new_array(ops.reshape(spread, resized(x.shape, axis, x.shape[axis] * count)))


@implements(np.resize)
def resize(a: ArrayLike, new_shape: Ints) -> Tracer:
    x, shape = tnp.ravel(traced(a)), np.resize(0, static(new_shape)).shape
    size = math.prod(shape)
    return (tile(x, -(-size // x.size))[:size] if x.size else tnp.zeros_like(x, shape=size)).reshape(shape)


@implements(np.apply_along_axis)
def apply_along_axis(
    func1d: Callable[..., ArrayLike], axis: int, arr: ArrayLike, *args: object, **kwargs: object
) -> Tracer:
    x = traced(arr)
    axis = one_axis(axis, x.ndim)
    rows = tnp.moveaxis(x, axis, -1)
    results = [traced(func1d(rows[index], *args, **kwargs)) for index in np.ndindex(rows.shape[:-1])]
    stacked = stack(results, dtype=results[0].dtype, casting="unsafe").reshape(
        rows.shape[:-1] + results[0].shape
    )
    added = range(x.ndim - 1, stacked.ndim)
    return tnp.moveaxis(stacked, list(added), list(range(axis, axis + len(added))))
