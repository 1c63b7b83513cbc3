"""Means, spreads and quantiles, computed in the steps that NumPy takes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusejit import ops
from fusejit.ir import apply, apply_many
from fusejit.ops.reductions import accumulator
from fusejit.ops.sorting import Sort
from fusejit.regions.rules import Magnitude
from fusejit.surface.functions.reductions import reduce
from fusejit.surface.functions.support import (
    converted,
    deliver,
    inexact,
    like,
    only_defaults,
    reject,
    require,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Axes, PlainArray
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Tracer, wrap

QUANTILE_CASTS_ITS_LEVEL = np.lib.NumpyVersion(np.__version__) < "2.4.0"
COV_TURNS_A_SINGLE_ROW = np.lib.NumpyVersion(np.__version__) >= "2.2.0"
# Selecting a few ranks of a long row is quicker than sorting it.
MOST_SELECTED, SHORTEST_SELECTED = 8, 256


def _count(x: Tracer, axis: Axes, keepdims: bool, where: ArrayLike) -> Tracer | int:
    if where is True:
        return math.prod(x.shape[k] for k in some_axes(axis, x.ndim))
    return reduce(np.add, tnp.broadcast_to(traced(where), x.shape), axis, np.intp, keepdims=keepdims)


def _divided(total: Tracer, count: ArrayLike) -> Tracer:
    """In the dtype of `total`, even where that cannot hold the count."""
    wide = accumulator(total.dtype) if ops.is_differentiable(total.dtype) else np.dtype(np.float64)
    return converted(converted(total, wide) / traced(count).astype(wide), total.dtype)


def _present(x: Tracer, where: ArrayLike) -> Tracer:
    return ~tnp.isnan(x) if where is True else ~tnp.isnan(x) & where


def squared_modulus(x: Tracer) -> Tracer:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x


def root(x: Tracer) -> Tracer:
    """The square root of a sum of squares: a cone, whose gradient at the tip is zero."""
    return like(ops.where(ops.ufuncs.equal(x.value, 0), 0, ops.ufuncs.sqrt(x.value)), x)


def range_checked(size: Tracer, total: Tracer, x: Tracer, axis: Axes, where: ArrayLike = True) -> Tracer:
    """`size`, a root of the `total` of powers of `x`, with a gradient of NaN where that total left its range.

    The plain call gives 0 or infinity there, and the chain rule would give a wrong slope of 0.
    """
    if not (active_trace().scopes.order and ops.is_float(total.dtype) and size.concrete is None):
        return size
    step = np.spacing(np.ones((), total.dtype))
    half_of_the_digits = np.spacing(np.zeros((), total.dtype)) / np.sqrt(step)
    factor = tnp.where((total < half_of_the_digits) | tnp.isinf(total), np.nan, 0).astype(size.dtype)
    terms = x.real + x.imag if x.dtype.kind == "c" else x
    reached = reduce(np.add, terms, axis, size.dtype, where=(x != 0) & where)
    alarm = traced(factor * reached.reshape(size.shape))
    return like(apply_many(Magnitude(), size.value, alarm.value)[0], size)


@implements(np.mean, method="mean")
def mean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tracer | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tracer:
    x = inexact(a) if dtype is None else traced(a)
    count = _count(x, axis, keepdims, where)
    total = reduce(
        np.add, x, axis, accumulator(x.dtype) if dtype is None else dtype, None, keepdims, where=where
    )
    return deliver(converted(_divided(total, count), x.dtype if dtype is None else dtype), out)


@implements(np.nanmean)
def nanmean(
    a: ArrayLike,
    axis: Axes = None,
    dtype: DTypeLike | None = None,
    out: Tracer | None = None,
    keepdims: bool = False,
    *,
    where: ArrayLike = True,
) -> Tracer:
    return mean(a, axis, dtype, out, keepdims, where=_present(traced(a), where))


def _spread(take_root: bool, skip_nan: bool) -> Callable[..., Tracer]:
    def spread(
        a: ArrayLike,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Tracer | None = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: ArrayLike = True,
        mean: ArrayLike | None = None,
        correction: float | None = None,
    ) -> Tracer:
        if correction is not None:
            if static(ddof) != 0:
                raise ValueError("ddof and correction can't be provided simultaneously.")
            ddof = correction
        x = inexact(a)
        skips = skip_nan and ops.is_differentiable(traced(a).dtype)
        where = _present(x, where) if skips else where
        if mean is None:
            mean = _divided(
                reduce(np.add, x, axis, dtype, None, True, where=where), _count(x, axis, True, where)
            )
        deviations = x - mean
        total = reduce(np.add, squared_modulus(deviations), axis, dtype, None, keepdims, where=where)
        freedom = tnp.maximum(traced(_count(x, axis, keepdims, where) - ddof), 0)
        variance = _divided(total, tnp.where(freedom > 0, freedom, np.nan) if skips else freedom)
        if not take_root:
            return deliver(variance, out)
        size = converted(root(variance), variance.dtype)
        return deliver(range_checked(size, variance, deviations, axis, where), out)

    return spread


implements(np.var, method="var")(_spread(take_root=False, skip_nan=False))
implements(np.std, method="std")(_spread(take_root=True, skip_nan=False))
implements(np.nanvar)(_spread(take_root=False, skip_nan=True))
implements(np.nanstd)(_spread(take_root=True, skip_nan=True))


@implements(np.average)
def average(
    a: ArrayLike,
    axis: Axes = None,
    weights: ArrayLike | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tracer | tuple[Tracer, ...]:
    x = traced(a)
    if weights is None:
        result = mean(x, axis, keepdims=keepdims)
        scale = traced(_count(x, axis, keepdims, True)).astype(result.dtype)
    else:
        w = traced(weights)
        if w.shape != x.shape:
            axes = some_axes(axis, x.ndim)
            if axis is None or w.shape != tuple(x.shape[k] for k in axes):
                reject(np.average, x, axis, w)
            w = w.transpose(np.argsort(axes).tolist()).reshape(
                [n if k in axes else 1 for k, n in enumerate(x.shape)]
            )
        dtype = np.result_type(x.dtype, w.dtype, np.float64 if x.dtype.kind in "biu" else x.dtype)
        scale = reduce(np.add, w, axis, dtype, keepdims=keepdims)
        require(scale != 0, ZeroDivisionError, "Weights sum to zero, can't be normalized")
        result = reduce(np.add, tnp.multiply(x, w, dtype=dtype), axis, keepdims=keepdims) / scale
    return (result, wrap(ops.broadcast(scale.value, result.shape))) if static(returned) else result


def _sorted_rows(
    a: ArrayLike, axis: Axes, keepdims: bool, shares: PlainArray | float | None = None
) -> tuple[Tracer, list[int]]:
    """The reduced axes as one, last and sorted; and the shape of the reduction.

    With `shares` of a row's length, only its end and the elements around those places need be right.
    """
    x = traced(a)
    axes = some_axes(axis, x.ndim)
    kept = [k for k in range(x.ndim) if k not in axes]
    rows = x.transpose([*kept, *axes]).reshape(
        [*[x.shape[k] for k in kept], math.prod(x.shape[k] for k in axes)]
    )
    shape = [1 if k in axes else n for k, n in enumerate(x.shape) if k in kept or static(keepdims)]
    last = rows.shape[-1] - 1
    if shares is None or np.size(shares) > MOST_SELECTED or last < SHORTEST_SELECTED:
        return tnp.sort(rows), shape
    nearby = np.floor(np.nan_to_num(np.ravel(shares)) * last)[:, None] + np.arange(2)
    ranks = sorted({last, *nearby.clip(0, last).astype(int).ravel().tolist()})
    return wrap(apply(Sort(rows.ndim - 1, "quicksort", tuple(ranks)), rows.value)), shape


def _nan_if_any(rows: Tracer, result: Tracer) -> Tracer:
    return (
        tnp.where(tnp.isnan(rows[..., -1]), np.nan, result) if ops.is_differentiable(rows.dtype) else result
    )


@implements(np.median)
def median(
    a: ArrayLike,
    axis: Axes = None,
    out: Tracer | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tracer:
    """`overwrite_input` permits a write that it does not require."""
    rows, shape = _sorted_rows(a, axis, keepdims, 0.5)
    n = rows.shape[-1]
    middle = mean(rows[..., (n - 1) // 2 : n // 2 + 1], -1)
    return deliver(wrap(ops.reshape(traced(_nan_if_any(rows, middle) if n else middle).value, shape)), out)


@implements(np.nanmedian)
def nanmedian(
    a: ArrayLike,
    axis: Axes = None,
    out: Tracer | None = None,
    overwrite_input: bool = False,
    keepdims: bool = False,
) -> Tracer:
    rows, shape = _sorted_rows(a, axis, keepdims)
    if not rows.shape[-1]:
        return deliver(wrap(ops.reshape(mean(rows, -1).value, shape)), out)
    n = tnp.sum(~tnp.isnan(rows), -1, keepdims=True)
    pair = tnp.take_along_axis(rows, tnp.concatenate([(n - 1) // 2, n // 2], -1), -1)
    # Twice the middle element could overflow.
    middle = tnp.where(n[..., 0] % 2 == 1, pair[..., 0], mean(pair, -1))
    return deliver(wrap(ops.reshape(middle.value, shape)), out)


def _quantiles(function: Callable[..., PlainArray], whole: int) -> Callable[..., Tracer]:
    def quantiles(
        a: ArrayLike,
        q: ArrayLike,
        axis: Axes = None,
        out: Tracer | None = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tracer:
        only_defaults(function.__name__, method=method != "linear")
        levels = traced(q)
        known = levels.concrete if levels.dtype.kind in "iu" or levels.dtype == np.float64 else None
        rows, shape = _sorted_rows(a, axis, keepdims, None if known is None else known / whole)
        is_weak = isinstance(q, int | float) and not isinstance(q, np.generic)
        dtype = function(
            np.zeros(min(rows.shape[-1], 2), rows.dtype),
            0.5 if is_weak else np.zeros(levels.shape, levels.dtype),
        ).dtype
        name = f"{function.__name__.capitalize()}s"
        require((levels >= 0) & (levels <= whole), ValueError, f"{name} must be in the range [0, {whole}]")
        last = rows.shape[-1] - 1
        place = (levels / whole * last).reshape(-1)
        below = tnp.clip(tnp.floor(place), 0, last).astype(np.intp)
        low, high = (
            tnp.moveaxis(tnp.take(rows, i, -1), -1, 0) for i in (below, tnp.minimum(below + 1, last))
        )
        t = (place - below).reshape(-1, *[1] * (rows.ndim - 1))
        between = tnp.where(t >= 0.5, high - (high - low) * (1 - t), low + (high - low) * t)
        is_cast = QUANTILE_CASTS_ITS_LEVEL and is_weak and rows.dtype.kind == "f"
        if whole == 1 and levels.dtype.kind in "biu" and not is_cast:  # NumPy takes the element itself
            between, dtype = low, rows.dtype
        result = converted(_nan_if_any(rows, between), dtype)
        return deliver(wrap(ops.reshape(result.value, [*levels.shape, *shape])), out)

    return quantiles


implements(np.quantile)(_quantiles(np.quantile, 1))
implements(np.percentile)(_quantiles(np.percentile, 100))


@implements(np.cov)
def cov(
    m: ArrayLike,
    y: ArrayLike | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: float | None = None,
    fweights: ArrayLike | None = None,
    aweights: ArrayLike | None = None,
    *,
    dtype: DTypeLike | None = None,
) -> Tracer:
    only_defaults("cov", fweights=fweights is not None)
    given = [traced(x) for x in (m, y) if x is not None]
    if any(x.ndim > 2 for x in given):
        reject(np.cov, *given)
    dtype = dtype or np.result_type(*[x.dtype for x in given], np.float64)
    blocks = [tnp.atleast_2d(x).astype(dtype) for x in given]
    for k, x in enumerate(given):
        if not static(rowvar) and x.ndim == 2 and (len(x) != 1 or (k == 0 and COV_TURNS_A_SINGLE_ROW)):
            blocks[k] = blocks[k].T
    rows = tnp.concatenate(blocks)
    ddof = int(not static(bias)) if ddof is None else ddof
    w = None if aweights is None else traced(aweights, np.float64)
    if w is not None:
        require(w >= 0, ValueError, "aweights cannot be negative")
    centred = rows - tnp.average(rows, 1, w)[:, None]
    freedom = rows.shape[1] - ddof if w is None else w.sum() - ddof * (w * w).sum() / w.sum()
    products = centred @ tnp.conjugate(centred if w is None else centred * w).T
    return tnp.squeeze(converted(products * (1 / tnp.maximum(traced(freedom), 0)), products.dtype))


@implements(np.corrcoef)
def corrcoef(
    x: ArrayLike, y: ArrayLike | None = None, rowvar: bool = True, *, dtype: DTypeLike | None = None
) -> Tracer:
    c = cov(x, y, rowvar, dtype=dtype)
    if c.ndim == 0:
        return c / c
    deviation = tnp.sqrt(tnp.diagonal(c).real)
    ratios = (c / deviation[:, None] / deviation).value
    # Only rounding can pass the bounds, and a correlation of exactly one must keep its whole gradient.
    return wrap(ops.partwise(lambda r: ops.where(abs(r) > 1, ops.ufuncs.sign(r), r), ratios))
