"""The ufuncs' `reduce`, `accumulate` and `outer`, and the functions that are names for them."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusejit import ops
from fusejit.ir import DType, Value
from fusejit.ops.cumulative import cumulative
from fusejit.ops.reductions import KINDS, accumulator
from fusejit.ops.views import inverse
from fusejit.surface.functions.support import (
    along,
    deliver,
    like,
    one_axis,
    order_of,
    reject,
    require,
    small_like,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Axes
from fusejit.surface.registry import hook, implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import is_python_number, result_order, value_of
from fusejit.tracing.tracer import Kind, Tracer, wrap

ON_BOOLS: dict[np.ufunc, np.ufunc] = {
    np.logical_and: np.minimum,
    np.logical_or: np.maximum,
    np.logical_xor: np.bitwise_xor,
}
ASSOCIATIVE = {*KINDS, "logaddexp", "logaddexp2", "hypot", "gcd", "lcm"}
MOST_UNROLLED_FACTORS = 8


def _loop_dtype(
    ufunc: np.ufunc, x: Tracer, dtype: DTypeLike | None, out: Tracer | tuple[Tracer] | None
) -> DTypeLike | None:
    target = out[0] if isinstance(out, tuple) else out
    if dtype is not None or target is None:
        return dtype
    return ufunc.resolve_dtypes((target.dtype, x.dtype, None), reduction=True, casting="unsafe")[0]


def _kernels_reduce(ufunc: np.ufunc, dtype: DType) -> bool:
    return ufunc is np.add or (ufunc.__name__ in KINDS and dtype.kind != "c")


def _fold_in_halves(ufunc: np.ufunc, rows: Value) -> Value:
    while (length := rows.shape[0]) > 1:
        half = length // 2
        joined = ops.call(ufunc, *[ops.take_span(rows, 0, range(k, k + half)) for k in (0, half)])
        rows = ops.concatenate([joined, ops.take_span(rows, 0, range(2 * half, length))], 0)
    return rows


def _fold_in_order(ufunc: np.ufunc, rows: Value, total: Value | None, mask: Value | None) -> list[Value]:
    """The total after each row."""
    totals = []
    for k in range(rows.shape[0]):
        row = ops.take_span(rows, 0, range(k, k + 1))
        step = row if total is None else ops.cast(traced(ufunc(wrap(total), wrap(row))).value, rows.dtype)
        total = step if mask is None else ops.where(ops.take_span(mask, 0, range(k, k + 1)), step, total)
        totals.append(total)
    return totals


def _product(x: Value, axes: list[int], start: Value) -> Value:
    """`start` meets the first factor, as in NumPy: the product of the factors alone may be out of range."""
    wide = ops.cast(x, accumulator(x.dtype))
    is_first = functools.reduce(operator.add, [ops.positions(x.shape, axis) for axis in axes]) < 1
    factors = ops.where(is_first, ops.cast(start, wide.dtype) * wide, wide)
    return ops.cast(ops.reduce(np.multiply, factors, axes, keepdims=True), x.dtype)


def _fold(ufunc: np.ufunc, x: Value, axes: list[int], start: Value | None, mask: Value | None) -> Value:
    """Keeps the folded axes. `start` has no axes, and is None only where NumPy needs none."""
    if _kernels_reduce(ufunc, x.dtype):
        if mask is not None:
            x = ops.where(mask, x, ops.const(ops.neutral_element(ufunc.__name__, x.dtype), x.dtype))
        if ufunc is np.multiply and start is not None and x.size and axes:
            return _product(x, axes, start)
        total = ops.reduce(ufunc, x, axes, keepdims=True)
        return total if start is None else ops.call(ufunc, start, total)

    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))

    def as_rows(value: Value) -> Value:
        turned = ops.transpose(value, [*axes, *[axis for axis in range(x.ndim) if axis not in axes]])
        return ops.reshape(turned, (math.prod(x.shape[axis] for axis in axes), math.prod(shape)))

    if x.size == 0:
        return ops.const(0, x.dtype, shape) if start is None else ops.broadcast(start, shape)
    if ufunc.__name__ not in ASSOCIATIVE:
        totals = _fold_in_order(ufunc, as_rows(x), start, None if mask is None else as_rows(mask))
        return ops.reshape(totals[-1], shape)
    if mask is not None:
        # Without an identity the op is an extreme or lcm, which `start` may enter any number of times.
        x = ops.where(mask, x, start if ufunc.identity is None else ops.const(ufunc.identity, x.dtype))
    if ufunc is np.multiply:  # of complex numbers
        assert start is not None
        if math.prod(x.shape[axis] for axis in axes) > MOST_UNROLLED_FACTORS:
            return _product(x, axes, start)
        return ops.reshape(_fold_in_order(ufunc, as_rows(x), start, None)[-1], shape)
    rows = as_rows(x)
    if ufunc is np.lcm:  # once it wraps, the order matters
        rows = ops.take_span(cumulative(ufunc, rows, 0), 0, range(rows.shape[0] - 1, rows.shape[0]))
    total = ops.reshape(_fold_in_halves(ufunc, rows), shape)
    return total if start is None else ops.call(ufunc, start, total)


@hook("reduce")
def reduce(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: Axes = 0,
    dtype: DTypeLike | None = None,
    out: Tracer | tuple[Tracer] | None = None,
    keepdims: bool = False,
    initial: ArrayLike | None = None,
    where: ArrayLike = True,
) -> Tracer:
    x, axis = traced(array), static(axis)
    mask = None if where is True else traced(tnp.broadcast_to(traced(where), x.shape))
    options: dict[str, Any] = {} if initial is None else {"initial": 0}
    with np.errstate(all="ignore"):
        sample = ufunc.reduce(
            small_like(x),
            axis,
            _loop_dtype(ufunc, x, dtype, out),
            keepdims=True,
            where=mask is None or small_like(mask),
            **options,
        )
    dtype, axes = sample.dtype, some_axes(axis, x.ndim) if x.ndim else ()
    ufunc = ON_BOOLS.get(ufunc, ufunc)
    if initial is None and not _kernels_reduce(ufunc, dtype):
        initial = ufunc.identity

    # Reducing in memory order lets the kernel sweep along contiguous elements.
    order = result_order(x) or tuple(range(x.ndim))
    total = _fold(
        ufunc,
        ops.transpose(ops.cast(x.value, dtype), order),
        sorted(order.index(axis) for axis in axes),
        None if initial is None else value_of(initial, dtype),
        None if mask is None else ops.transpose(mask.value, order),
    )
    total = ops.transpose(total, inverse(order))
    kept = [axis for axis in range(x.ndim) if static(keepdims) or axis not in axes]
    total = ops.reshape(total, [total.shape[axis] for axis in kept])
    return deliver(wrap(total, order=tuple(kept.index(k) for k in order_of(sample) if k in kept)), out)


@hook("accumulate")
def accumulate(
    ufunc: np.ufunc,
    array: ArrayLike,
    axis: int = 0,
    dtype: DTypeLike | None = None,
    out: Tracer | tuple[Tracer] | None = None,
) -> Tracer:
    x = traced(array)
    with np.errstate(all="ignore"):
        sample = ufunc.accumulate(small_like(x), static(axis), _loop_dtype(ufunc, x, dtype, out))
    value, axis = ops.cast(x.value, sample.dtype), one_axis(axis or 0, x.ndim)
    ufunc = ON_BOOLS.get(ufunc, ufunc)
    if ufunc.__name__ in ASSOCIATIVE and (value.dtype.kind != "c" or ufunc in (np.add, np.multiply)):
        value = cumulative(ufunc, value, axis)
    elif value.size:
        order = [axis, *[k for k in range(x.ndim) if k != axis]]
        totals = _fold_in_order(ufunc, ops.transpose(value, order), None, None)
        value = ops.transpose(ops.concatenate(totals, 0), inverse(order))
    return deliver(wrap(value, order=order_of(sample)), out)


@hook("reduceat")
def reduceat(
    ufunc: np.ufunc,
    array: ArrayLike,
    indices: ArrayLike,
    axis: int = 0,
    dtype: DTypeLike | None = None,
    out: Tracer | tuple[Tracer] | None = None,
) -> Tracer:
    x, starts = traced(array), np.asarray(static(indices)).tolist()
    axis = one_axis(axis, x.ndim)
    if not starts or not all(0 <= start < x.shape[axis] for start in starts):
        reject(ufunc.reduceat, x, starts, axis)
    spans = [slice(a, max(b, a + 1)) for a, b in zip(starts, [*starts[1:], x.shape[axis]], strict=True)]
    totals = [reduce(ufunc, x[along(axis, span)], axis, dtype, keepdims=True) for span in spans]
    return deliver(tnp.concatenate(totals, axis), out)


@hook("outer")
def outer(ufunc: np.ufunc, a: ArrayLike, b: ArrayLike, **options: Any) -> Tracer:
    # From NumPy 2.6 a Python number stays weak here.
    if not (any(map(is_python_number, (a, b))) and np.add.outer(np.float32(0), 0.0).dtype == np.float32):
        a, b = traced(a)[(..., *[None] * traced(b).ndim)], traced(b)
    table: Tracer = ufunc(a, b, **options)
    return table


def _total(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def total(
        a: ArrayLike,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        out: Tracer | None = None,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike = True,
    ) -> Tracer:
        return reduce(ufunc, a, axis, dtype, out, keepdims, initial, where)

    return total


def _extreme(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def extreme(
        a: ArrayLike,
        axis: Axes = None,
        out: Tracer | None = None,
        keepdims: bool = False,
        initial: ArrayLike | None = None,
        where: ArrayLike = True,
    ) -> Tracer:
        return reduce(ufunc, a, axis, None, out, keepdims, initial, where)

    return extreme


def _truth(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def truth(
        a: ArrayLike,
        axis: Axes = None,
        out: Tracer | None = None,
        keepdims: bool = False,
        *,
        where: ArrayLike = True,
    ) -> Tracer:
        return reduce(ufunc, a, axis, bool, out, keepdims, where=where)

    return truth


def without_nan(a: ArrayLike, fill: float) -> Tracer:
    x = traced(a)
    if not ops.is_differentiable(x.dtype):
        return x
    return like(ops.where(ops.ufuncs.isnan(x.value), fill, x.value), x)


def _skipping_nan(function: Callable[..., Tracer], fill: float) -> Callable[..., Tracer]:
    def skipping(a: ArrayLike, *args: object, **options: object) -> Tracer:
        return function(without_nan(a, fill), *args, **options)

    return skipping


def _position(ufunc: np.ufunc, nan_fill: float | None = None) -> Callable[..., Tracer]:
    def position(
        a: ArrayLike, axis: int | None = None, out: Tracer | None = None, *, keepdims: bool = False
    ) -> Tracer:
        x = traced(a)
        axes = range(x.ndim) if axis is None or not x.ndim else [one_axis(axis, x.ndim)]
        if any(x.shape[k] == 0 for k in axes):
            raise ValueError(f"attempt to get arg{ufunc.__name__[:3]} of an empty sequence")
        if nan_fill is not None:
            require(tnp.any(~tnp.isnan(x), tuple(axes)), ValueError, "All-NaN slice encountered")
            x = without_nan(x, nan_fill)
        found = x == reduce(ufunc, x, tuple(axes), keepdims=True)
        if ops.is_differentiable(x.dtype):
            found = found | tnp.isnan(x)
        index = ops.const(0, np.int64, x.shape)
        for k in axes:
            index = (
                ops.positions(x.shape, k) if k == axes[0] else index * x.shape[k] + ops.positions(x.shape, k)
            )
        return deliver(wrap(ops.first_position(found.value, index, axes, keepdims=static(keepdims))), out)

    return position


def _running(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def running(
        a: ArrayLike, axis: int | None = None, dtype: DTypeLike | None = None, out: Tracer | None = None
    ) -> Tracer:
        x = traced(a)
        return accumulate(ufunc, tnp.ravel(x) if axis is None or not x.ndim else x, axis or 0, dtype, out)

    return running


implements(np.sum, method="sum")(_total(np.add))
implements(np.prod, method="prod")(_total(np.multiply))
implements(np.nansum)(_skipping_nan(_total(np.add), 0))
implements(np.nanprod)(_skipping_nan(_total(np.multiply), 1))
implements(np.max, np.amax, method="max")(_extreme(np.maximum))
implements(np.min, np.amin, method="min")(_extreme(np.minimum))
implements(np.nanmax)(_extreme(np.fmax))
implements(np.nanmin)(_extreme(np.fmin))
implements(np.any, method="any")(_truth(np.logical_or))
implements(np.all, method="all")(_truth(np.logical_and))
implements(np.argmax, method="argmax")(_position(np.maximum))
implements(np.argmin, method="argmin")(_position(np.minimum))
implements(np.nanargmax)(_position(np.maximum, -math.inf))
implements(np.nanargmin)(_position(np.minimum, math.inf))
implements(np.cumsum, method="cumsum")(_running(np.add))
implements(np.cumprod, method="cumprod")(_running(np.multiply))
implements(np.nancumsum)(_skipping_nan(_running(np.add), 0))
implements(np.nancumprod)(_skipping_nan(_running(np.multiply), 1))


def _running_with_start(ufunc: np.ufunc) -> Callable[..., Tracer]:
    def running(
        x: ArrayLike,
        /,
        *,
        axis: int | None = None,
        dtype: DTypeLike | None = None,
        out: Tracer | None = None,
        include_initial: bool = False,
    ) -> Tracer:
        x = tnp.atleast_1d(traced(x))
        if axis is None and x.ndim > 1:
            raise ValueError("For arrays which have more than one dimension ``axis`` argument is required.")
        totals, axis = accumulate(ufunc, x, axis or 0, dtype), one_axis(axis or 0, x.ndim)
        if static(include_initial):
            totals = tnp.pad(
                totals, [(int(k == axis), 0) for k in range(x.ndim)], constant_values=ufunc.identity
            )
        return deliver(totals, out)

    return running


if hasattr(np, "cumulative_sum"):  # since NumPy 2.1
    implements(vars(np)["cumulative_sum"])(_running_with_start(np.add))
    implements(vars(np)["cumulative_prod"])(_running_with_start(np.multiply))


@implements(np.count_nonzero)
def count_nonzero(a: ArrayLike, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    count = reduce(np.add, traced(a).astype(bool), axis, np.intp, keepdims=keepdims)
    is_python_int = (
        type(np.count_nonzero(small_like(traced(a)), static(axis), keepdims=static(keepdims))) is int
    )
    return wrap(count.value, Kind.PYTHON) if is_python_int else count


@implements(np.ptp)
def ptp(a: ArrayLike, axis: Axes = None, out: Tracer | None = None, keepdims: bool = False) -> Tracer:
    high, low = (reduce(ufunc, a, axis, keepdims=keepdims) for ufunc in (np.maximum, np.minimum))
    return deliver(high - low, out)
