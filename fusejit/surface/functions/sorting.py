"""Sorting, searching and counting."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import apply
from fusejit.ops.sorting import Argsort, Partition, Sort, search_sorted
from fusejit.surface.functions.support import (
    Traced,
    like,
    new_array,
    one_axis,
    only_defaults,
    reject,
    require,
    small_like,
    static,
    traced,
    written,
)
from fusejit.surface.registry import implements
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import wrap


@implements(np.sort)
def sort(a: Traced, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Traced:
    x, axis = (traced(a).ravel(), 0) if axis is None else (traced(a), static(axis))
    np.sort(small_like(x), axis, kind, order, stable=stable)
    return like(apply(Sort(one_axis(axis, x.ndim), "stable" if stable else kind or "quicksort"), x.value), x)


def sort_in_place(
    a: Traced, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None
) -> None:
    written(a).write(sort(a, one_axis(axis, a.ndim), kind, order, stable=stable).value)


implements(method="sort")(sort_in_place)


@implements(np.argsort, method="argsort")
def argsort(a: Traced, axis: Any = -1, kind: Any = None, order: Any = None, *, stable: Any = None) -> Traced:
    x = traced(a)
    x, axis = (x.ravel(), 0) if axis is None or not x.ndim else (x, static(axis))
    np.argsort(small_like(x), axis, kind, order, stable=stable)
    return new_array(
        apply(Argsort(one_axis(axis, x.ndim), "stable" if stable else kind or "quicksort"), x.value)
    )


def _partitioned(a: Traced, kth: Any, axis: Any, values: bool) -> Traced:
    x = traced(a)
    x, axis = (x.ravel(), 0) if axis is None else (x, one_axis(axis, x.ndim))
    np.partition(np.zeros(x.shape[axis], bool), static(kth))
    result = apply(Partition(axis, tuple(np.atleast_1d(static(kth)).tolist()), values), x.value)
    return like(result, x) if values else new_array(result)


@implements(np.partition)
def partition(a: Traced, kth: Any, axis: Any = -1) -> Traced:
    return _partitioned(a, kth, axis, values=True)


@implements(np.argpartition, method="argpartition")
def argpartition(a: Traced, kth: Any, axis: Any = -1) -> Traced:
    return _partitioned(a, kth, axis, values=False)


@implements(np.lexsort)
def lexsort(keys: Any, axis: Any = -1) -> Traced:
    first, *others = map(traced, keys)
    if any(key.shape != first.shape for key in others):
        raise ValueError("all keys need to be the same shape")
    order = argsort(first, axis, "stable")
    for key in others:
        order = np.take_along_axis(order, argsort(np.take_along_axis(key, order, axis), axis, "stable"), axis)
    return order.copy()


@implements(np.searchsorted, method="searchsorted")
def searchsorted(a: Traced, v: Traced, side: Any = "left", sorter: Any = None) -> Traced:
    table, values = traced(a), traced(v)
    np.searchsorted(small_like(table), small_like(values), side)
    table = table if sorter is None else table[traced(sorter)]
    dtype = np.result_type(table.dtype, values.dtype)
    return wrap(search_sorted(ops.cast(table.value, dtype), ops.cast(values.value, dtype), side))


@implements(np.digitize)
def digitize(x: Traced, bins: Traced, right: Any = False) -> Traced:
    edges, side = traced(bins), "left" if static(right) else "right"
    if edges.ndim != 1 or traced(x).dtype.kind == "c":
        reject(np.digitize, traced(x), edges)
    rising, falling = np.all(edges[1:] >= edges[:-1]), np.all(edges[1:] <= edges[:-1])
    require(rising | falling, ValueError, "bins must be monotonically increasing or decreasing")
    places = searchsorted(np.where(rising, edges, edges[::-1]), x, side)
    return np.where(rising, places, edges.size - places)[()]


@implements(np.bincount)
def bincount(x: Traced, /, weights: Any = None, minlength: Any = 0) -> Traced:
    x, minlength = traced(x), static(minlength)
    amounts = None if weights is None else traced(weights)
    if amounts is not None and amounts.shape != x.shape:
        reject(np.bincount, x, amounts)
    dtype = np.bincount(
        small_like(x), None if amounts is None else small_like(amounts), min(minlength, 1)
    ).dtype
    index = ops.cast(x.value, np.int64)
    require(index >= 0, ValueError, "'list' argument must have no negative elements")
    # The plan is guarded on the length, which stays the same as long as `minlength` covers the data.
    length = int(active_trace().force(ops.ufuncs.maximum(ops.reduce(np.maximum, index) + 1, minlength)))
    added = ops.const(1, dtype) if amounts is None else ops.cast(amounts.value, dtype)
    counts = ops.const(0, dtype, (length,))
    return new_array(ops.scatter_add(counts, [ops.clamp_index(index, length)], added) if length else counts)


@implements(np.histogram)
def histogram(
    a: Traced, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> Traced:
    x = traced(a).ravel()
    only_defaults("histogram", bins=isinstance(bins, str))
    if np.ndim(bins) == 0 and range is None and x.size:
        dtype = np.histogram_bin_edges(small_like(x), static(bins)).dtype
        low, high = x.min(), x.max()
        require(np.isfinite(low) & np.isfinite(high), ValueError, "the range of the data is not finite")
        margin = np.where(low == high, 0.5, 0).astype(dtype)
        edges = traced(np.linspace(low - margin, high + margin, static(bins) + 1, dtype=dtype))
    elif np.ndim(bins) == 0:
        edges = traced(np.histogram_bin_edges(small_like(x), static(bins), static(range))).copy()
    else:
        edges = traced(bins)
        require(edges[:-1] <= edges[1:], ValueError, "`bins` must increase monotonically, when an array")
    if weights is not None and np.shape(weights) != np.shape(a):
        raise ValueError("weights should have the same shape as a.")
    amounts = traced(np.ones_like(x, np.intp) if weights is None else weights).ravel()
    count = edges.size - 1
    place = ops.clamp_index((searchsorted(edges, x, "right") - 1).value, count)
    inside = (x >= edges[0]) & (x <= edges[-1])
    totals = new_array(
        ops.scatter_add(ops.const(0, amounts.dtype, (count,)), [place], amounts.value, inside.value)
    )
    return (totals / np.diff(edges).astype(float) / totals.sum() if static(density) else totals), edges
