"""Sorting, searching and counting."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import Value, apply
from fusejit.ops.cumulative import cumulative
from fusejit.ops.sorting import Argsort, Partition, Sort, search_sorted
from fusejit.surface.functions.support import (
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
from fusejit.surface.option_types import Ints, Side, SortKind
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import active_trace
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


@implements(np.bincount)
def bincount(x: ArrayLike, /, weights: ArrayLike | None = None, minlength: int = 0) -> Tracer:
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


def _even_bin(x: Tracer, edges: Tracer) -> Value:
    """As NumPy finds it: by proportion, which may round wrongly, and then by the edges on either side."""
    last, number = edges.size - 2, ops.cast(x.value, edges.dtype)
    low, high = (ops.take_span(edges.value, 0, range(k, k + 1)) for k in (0, last + 1))
    share = (number - low) / (high - low) * (last + 1)
    guess = ops.cast(ops.where(share > 0, ops.where(share < last, share, last), 0), np.int64)
    below, above = (ops.gather(edges.value, [guess + k]) for k in (0, 1))
    return (
        guess
        - ops.cast((number < below) & (guess > 0), np.int64)
        + ops.cast((number >= above) & (guess < last), np.int64)
    )


@implements(np.histogram)
def histogram(
    a: ArrayLike,
    bins: ArrayLike = 10,
    range: tuple[float, float] | None = None,
    density: bool | None = None,
    weights: ArrayLike | None = None,
) -> tuple[Tracer, Tracer]:
    x = traced(a).ravel()
    only_defaults("histogram", bins=isinstance(bins, str), a=x.dtype.kind == "c")
    if np.ndim(bins) == 0 and range is None and x.size:
        dtype = np.histogram_bin_edges(small_like(x), static(bins)).dtype
        low, high = x.min(), x.max()
        require(tnp.isfinite(low) & tnp.isfinite(high), ValueError, "the range of the data is not finite")
        margin = tnp.where(low == high, 0.5, 0).astype(dtype)
        edges = traced(tnp.linspace(low - margin, high + margin, np.add(static(bins), 1), dtype=dtype))
        require(edges[:-1] < edges[1:], ValueError, "Too many bins for data range.")
    elif np.ndim(bins) == 0:
        edges = traced(np.histogram_bin_edges(small_like(x), static(bins), static(range))).copy()
    else:
        edges = traced(bins)
        require(edges[:-1] <= edges[1:], ValueError, "`bins` must increase monotonically, when an array")
    if weights is not None and np.shape(weights) != np.shape(a):
        raise ValueError("weights should have the same shape as a.")
    amounts = traced(tnp.ones_like(x, np.intp) if weights is None else weights).ravel()
    count = edges.size - 1
    is_even = np.ndim(bins) == 0 and ops.is_float(edges.dtype) and edges.dtype.itemsize >= 4
    place = (
        _even_bin(x, edges)
        if is_even
        else ops.clamp_index((searchsorted(edges, x, "right") - 1).value, count)
    )
    inside = (x >= edges[0]) & (x <= edges[-1])
    # One by one in single precision, a bin would stop growing once it dwarfs its weights.
    wide = (
        np.result_type(amounts.dtype, np.float64) if ops.is_differentiable(amounts.dtype) else amounts.dtype
    )
    sums = ops.scatter_add(ops.const(0, wide, (count,)), [place], amounts.value, inside.value)
    if np.ndim(bins) and count and ops.is_differentiable(wide):
        # Here NumPy takes differences of a running sum, which keeps any NaN or infinity from further left.
        below = amounts.sum(dtype=wide, where=x < edges[0], keepdims=True)
        earlier = detached(tnp.concatenate([below, new_array(sums)[:-1]]).value)
        sums = sums + cumulative(np.add, earlier - earlier, 0)
    totals = new_array(ops.cast(sums, amounts.dtype))
    return (totals / tnp.diff(edges).astype(float) / totals.sum() if static(density) else totals), edges
