"""Counting into bins."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import DType, Value, apply
from fusejit.ops.cumulative import cumulative
from fusejit.surface.functions.sorting import searchsorted
from fusejit.surface.functions.support import (
    new_array,
    only_defaults,
    reject,
    require,
    small_like,
    static,
    traced,
)
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Tracer

BLOCK = 8192  # elements that are counted into bins of their own, so that blocks can go to threads
PER_BIN = 16  # the fewest elements of a block for each bin


def _sums_by_blocks(count: int, dtype: DType, place: Value, amounts: Value, inside: Value) -> Value:
    block = max(BLOCK, PER_BIN * count)
    blocks, sums, done = place.size // block, ops.const(0, dtype, (count,)), 0
    parts = [ops.broadcast(part, place.shape) for part in (place, amounts, inside)]
    if blocks > 1:
        done, shape = blocks * block, (blocks, block)
        at, *added = (ops.reshape(ops.take_span(part, 0, range(done)), shape) for part in parts)
        row = ops.broadcast(ops.reshape(apply(ops.Iota(blocks)), (blocks, 1)), shape)
        rows = ops.scatter_add(ops.const(0, dtype, (blocks, count)), [row, at], *added)
        sums = new_array(rows).sum(axis=0, dtype=dtype).value
    at, *added = (ops.take_span(part, 0, range(done, place.size)) for part in parts)
    return ops.scatter_add(sums, [at], *added)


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
    counts = ops.const(0, dtype, (length,))
    if not length:
        return new_array(counts)
    place = ops.clamp_index(index, length)
    if amounts is None:
        return new_array(_sums_by_blocks(length, dtype, place, ops.const(1, dtype), ops.const(True, bool)))
    # NumPy adds these weights one by one.
    return new_array(ops.scatter_add(counts, [place], ops.cast(amounts.value, dtype)))


def _even_bin(x: Tracer, edges: Tracer, are_steps: bool) -> Value:
    """As NumPy finds it: by proportion, which may round wrongly, and then by the edges on either side.

    Edges that `are_steps` of one size from the first cost less to compute than to look up.
    """
    last, number = edges.size - 2, ops.cast(x.value, edges.dtype)
    low, high = (ops.take_span(edges.value, 0, range(k, k + 1)) for k in (0, last + 1))
    share = (number - low) / (high - low) * (last + 1)
    guess = ops.cast(ops.where(share > 0, ops.where(share < last, share, last), 0), np.int64)
    below, above = (
        ops.cast(at, edges.dtype) * ((high - low) / (last + 1)) + low
        if are_steps
        else ops.gather(edges.value, [at])
        for at in (guess, guess + 1)
    )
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
    are_steps = x.dtype == np.float64
    if np.ndim(bins) == 0 and range is None and x.size:
        dtype = np.histogram_bin_edges(small_like(x), static(bins)).dtype
        low, high = x.min(), x.max()
        require(tnp.isfinite(low) & tnp.isfinite(high), ValueError, "the range of the data is not finite")
        margin = tnp.where(low == high, 0.5, 0).astype(dtype)
        edges = traced(tnp.linspace(low - margin, high + margin, np.add(static(bins), 1), dtype=dtype))
        require(edges[:-1] < edges[1:], ValueError, "Too many bins for data range.")
    elif np.ndim(bins) == 0:
        known = np.histogram_bin_edges(small_like(x), static(bins), static(range))
        starts, step = known[:-1], (known[-1] - known[0]) / (known.size - 1)
        are_steps = np.array_equal(starts, np.arange(starts.size, dtype=known.dtype) * step + known[0])
        edges = traced(known).copy()
    else:
        edges = traced(bins)
        require(edges[:-1] <= edges[1:], ValueError, "`bins` must increase monotonically, when an array")
    if weights is not None and np.shape(weights) != np.shape(a):
        raise ValueError("weights should have the same shape as a.")
    amounts = traced(tnp.ones_like(x, np.intp) if weights is None else weights).ravel()
    count = edges.size - 1
    is_even = np.ndim(bins) == 0 and ops.is_float(edges.dtype) and edges.dtype.itemsize >= 4
    place = (
        _even_bin(x, edges, are_steps)
        if is_even
        else ops.clamp_index((searchsorted(edges, x, "right") - 1).value, count)
    )
    inside = (x >= edges[0]) & (x <= edges[-1])
    # One by one in single precision, a bin would stop growing once it dwarfs its weights.
    wide = (
        np.result_type(amounts.dtype, np.float64) if ops.is_differentiable(amounts.dtype) else amounts.dtype
    )
    sums = _sums_by_blocks(count, wide, place, amounts.value, inside.value)
    if np.ndim(bins) and count and ops.is_differentiable(wide):
        # Here NumPy takes differences of a running sum, which keeps any NaN or infinity from further left.
        below = amounts.sum(dtype=wide, where=x < edges[0], keepdims=True)
        earlier = detached(tnp.concatenate([below, new_array(sums)[:-1]]).value)
        sums = sums + cumulative(np.add, earlier - earlier, 0)
    totals = new_array(ops.cast(sums, amounts.dtype))
    return (totals / tnp.diff(edges).astype(float) / totals.sum() if static(density) else totals), edges
