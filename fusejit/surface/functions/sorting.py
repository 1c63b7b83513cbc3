"""Sorting and searching."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import apply
from fusejit.ops.sorting import Argsort, Partition, Sort, search_sorted
from fusejit.surface.functions.support import (
    like,
    new_array,
    one_axis,
    reject,
    require,
    small_like,
    static,
    traced,
    written,
)
from fusejit.surface.option_types import Ints, Side, SortKind
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.tracer import Tracer, wrap


@implements(np.sort)
def sort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: SortKind | None = None,
    order: str | None = None,
    *,
    stable: bool | None = None,
) -> Tracer:
    x, axis = (traced(a).ravel(), 0) if axis is None else (traced(a), static(axis))
    np.sort(small_like(x), axis, kind, order, stable=stable)
    return like(apply(Sort(one_axis(axis, x.ndim), "stable" if stable else kind or "quicksort"), x.value), x)


def sort_in_place(
    a: Tracer,
    axis: int = -1,
    kind: SortKind | None = None,
    order: str | None = None,
    *,
    stable: bool | None = None,
) -> None:
    written(a).write(sort(a, one_axis(axis, a.ndim), kind, order, stable=stable).value)


implements(method="sort")(sort_in_place)


@implements(np.argsort, method="argsort")
def argsort(
    a: ArrayLike,
    axis: int | None = -1,
    kind: SortKind | None = None,
    order: str | None = None,
    *,
    stable: bool | None = None,
) -> Tracer:
    x = traced(a)
    x, axis = (x.ravel(), 0) if axis is None or not x.ndim else (x, static(axis))
    np.argsort(small_like(x), axis, kind, order, stable=stable)
    return new_array(
        apply(Argsort(one_axis(axis, x.ndim), "stable" if stable else kind or "quicksort"), x.value)
    )


def _partitioned(a: ArrayLike, kth: Ints, axis: int | None, values: bool) -> Tracer:
    x = traced(a)
    x, axis = (x.ravel(), 0) if axis is None else (x, one_axis(axis, x.ndim))
    np.partition(np.zeros(x.shape[axis], bool), static(kth))
    result = apply(Partition(axis, tuple(np.atleast_1d(static(kth)).tolist()), values), x.value)
    return like(result, x) if values else new_array(result)


@implements(np.partition)
def partition(a: ArrayLike, kth: Ints, axis: int | None = -1) -> Tracer:
    return _partitioned(a, kth, axis, values=True)


@implements(np.argpartition, method="argpartition")
def argpartition(a: ArrayLike, kth: Ints, axis: int | None = -1) -> Tracer:
    return _partitioned(a, kth, axis, values=False)


@implements(np.lexsort)
def lexsort(keys: Iterable[ArrayLike], axis: int | None = -1) -> Tracer:
    first, *others = map(traced, keys)
    if any(key.shape != first.shape for key in others):
        raise ValueError("all keys need to be the same shape")
    order = argsort(first, axis, "stable")
    for key in others:
        order = tnp.take_along_axis(
            order, argsort(tnp.take_along_axis(key, order, axis), axis, "stable"), axis
        )
    return order.copy()


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: ArrayLike, v: ArrayLike, side: Side = "left", sorter: ArrayLike | None = None) -> Tracer:
    table, values = traced(a), traced(v)
    np.searchsorted(small_like(table), small_like(values), side)
    table = table if sorter is None else table[traced(sorter)]
    dtype = np.result_type(table.dtype, values.dtype)
    return wrap(search_sorted(ops.cast(table.value, dtype), ops.cast(values.value, dtype), side))


@implements(np.digitize)
def digitize(x: ArrayLike, bins: ArrayLike, right: bool = False) -> Tracer:
    edges = traced(bins)
    side: Side = "left" if static(right) else "right"
    if edges.ndim != 1 or traced(x).dtype.kind == "c":
        reject(np.digitize, traced(x), edges)
    rising, falling = tnp.all(edges[1:] >= edges[:-1]), tnp.all(edges[1:] <= edges[:-1])
    require(rising | falling, ValueError, "bins must be monotonically increasing or decreasing")
    places = searchsorted(tnp.where(rising, edges, edges[::-1]), x, side)
    return tnp.where(rising, places, edges.size - places)[()]
