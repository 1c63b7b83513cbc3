"""Differences, integrals, interpolation and convolution of sampled functions."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.surface import shaping
from fusejit.surface.functions.elementwise import operand
from fusejit.surface.functions.support import (
    along,
    converted,
    dummy_like,
    inexact,
    like,
    new_array,
    one_axis,
    order_of,
    reject,
    small_like,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import SlideMode
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.tracer import Tracer, wrap

# A filter up to this long is a sum of shifted copies; a longer one is a reduction over windows.
UNROLLED_TAPS = 16


@implements(np.diff)
def diff(
    a: ArrayLike,
    n: int = 1,
    axis: int = -1,
    prepend: ArrayLike | None = None,
    append: ArrayLike | None = None,
) -> ArrayLike:
    x, n = traced(a), static(n)
    if n == 0:
        return a
    if n < 0 or not x.ndim:
        reject(np.diff, x, n)
    axis = one_axis(axis, x.ndim)
    edge = tuple(1 if k == axis else extent for k, extent in enumerate(x.shape))
    pieces = [traced(piece) for piece in (prepend, x, append) if piece is not None]
    if len(pieces) > 1:
        x = tnp.concatenate(
            [piece if piece.ndim else tnp.broadcast_to(piece, edge) for piece in pieces], axis
        )
    for _ in range(n):
        later, earlier = x[along(axis, slice(1, None))], x[along(axis, slice(-1))]
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def _slopes(f: Tracer, spacing: Tracer | complex, edge_order: int) -> Tracer:
    """Along the first axis. `spacing` is a number, or the coordinates."""
    if np.ndim(spacing) == 0:
        return _even_slopes(f, spacing, edge_order)
    steps = traced(tnp.diff(inexact(spacing)))
    # As in NumPy, equal steps take the plain difference, in which an offset of `f` cancels exactly.
    is_even, even = tnp.all(steps == steps[0]), _even_slopes(f, steps[0], edge_order)
    if steps.concrete is not None:
        return even if is_even else _uneven_slopes(f, steps, edge_order)
    uneven = _uneven_slopes(f, steps, edge_order).value
    return like(with_derivative_of(uneven, ops.where(is_even.value, even.value, uneven)), even)


def _even_slopes(f: Tracer, step: Tracer | complex, edge_order: int) -> Tracer:
    result = traced(tnp.empty_like(f))
    result[1:-1] = (f[2:] - f[:-2]) / (2.0 * step)
    if edge_order == 1:
        result[0], result[-1] = (f[1] - f[0]) / step, (f[-1] - f[-2]) / step
    else:
        result[0] = -1.5 / step * f[0] + 2.0 / step * f[1] - 0.5 / step * f[2]
        result[-1] = 0.5 / step * f[-3] - 2.0 / step * f[-2] + 1.5 / step * f[-1]
    return result


def _uneven_slopes(f: Tracer, steps: Tracer, edge_order: int) -> Tracer:
    """Those of the parabola through each point and its two nearest."""
    result = traced(tnp.empty_like(f))
    behind, ahead = (part.reshape(len(part), *[1] * (f.ndim - 1)) for part in (steps[:-1], steps[1:]))
    across = behind + ahead
    result[1:-1] = (
        -ahead / (behind * across) * f[:-2]
        + (ahead - behind) / (behind * ahead) * f[1:-1]
        + behind / (ahead * across) * f[2:]
    )
    if edge_order == 1:
        result[0], result[-1] = (f[1] - f[0]) / steps[0], (f[-1] - f[-2]) / steps[-1]
    else:
        at, near, far = _end_weights(steps[0], steps[1])
        result[0] = at * f[0] + near * f[1] + far * f[2]
        at, near, far = _end_weights(steps[-1], steps[-2])
        result[-1] = -far * f[-3] - near * f[-2] - at * f[-1]
    return result


def _end_weights(step: Tracer, next_step: Tracer) -> tuple[Tracer, Tracer, Tracer]:
    across = step + next_step
    return (
        -(2.0 * step + next_step) / (step * across),
        across / (step * next_step),
        -step / (next_step * across),
    )


@implements(np.gradient)
def gradient(
    f: ArrayLike, *varargs: ArrayLike, axis: int | None = None, edge_order: int = 1
) -> Tracer | tuple[Tracer, ...]:
    x, edge_order = inexact(f), static(edge_order)
    axes, spacings = some_axes(axis, x.ndim), [operand(s) for s in varargs] or [1.0]
    if len(spacings) == 1 and np.ndim(spacings[0]) == 0:
        spacings *= len(axes)
    if (
        len(spacings) != len(axes)
        or edge_order not in (1, 2)
        or any(
            x.shape[k] <= edge_order or np.shape(s) not in ((), (x.shape[k],))
            for k, s in zip(axes, spacings, strict=True)
        )
    ):
        reject(np.gradient, x, *map(traced, varargs), axis=axes, edge_order=edge_order)
    results = tuple(
        _slopes(x.swapaxes(0, k), s, edge_order).swapaxes(0, k) for k, s in zip(axes, spacings, strict=True)
    )
    return results[0] if len(results) == 1 else results


def _trapezoids(y: Tracer, x: ArrayLike | None, dx: ArrayLike, axis: int) -> Tracer:
    if x is not None:
        x = traced(x)
        dx = tnp.diff(x, axis=axis) if x.ndim > 1 else tnp.diff(x)[(..., *[None] * (y.ndim - 1 - axis))]
    return operand(dx) * (y[along(axis, slice(1, None))] + y[along(axis, slice(-1))]) / 2.0


@implements(np.trapezoid, "scipy.integrate.trapezoid")
def trapezoid(y: ArrayLike, x: ArrayLike | None = None, dx: ArrayLike = 1.0, axis: int = -1) -> Tracer:
    y = traced(y)
    axis = one_axis(axis, y.ndim)
    return _trapezoids(y, x, dx, axis).sum(axis)


@implements("scipy.integrate.cumulative_trapezoid")
def cumulative_trapezoid(
    y: ArrayLike,
    x: ArrayLike | None = None,
    dx: ArrayLike = 1.0,
    axis: int = -1,
    initial: ArrayLike | None = None,
) -> Tracer:
    y = traced(y)
    axis = one_axis(axis, y.ndim)
    if static(initial) not in (None, 0):
        raise ValueError("`initial` must be `None` or `0`.")
    totals = _trapezoids(y, x, dx, axis).cumsum(axis)
    return totals if initial is None else tnp.pad(totals, [(int(k == axis), 0) for k in range(y.ndim)])


@implements(np.interp)
def interp(
    x: ArrayLike,
    xp: ArrayLike,
    fp: ArrayLike,
    left: ArrayLike | None = None,
    right: ArrayLike | None = None,
    period: float | None = None,
) -> Tracer:
    x, knots, heights = converted(traced(x), np.float64), converted(traced(xp), np.float64), traced(fp)
    if knots.ndim != 1 or knots.shape != heights.shape or not knots.size:
        reject(np.interp, x, knots, heights)
    heights = converted(heights, np.result_type(heights.dtype, np.float64))
    if heights.dtype.kind == "c":  # apart, so that an infinity in one part leaves the other alone
        parts = []
        for part in (shaping.real, shaping.imag):
            before, after = (None if y is None else part(y) for y in (left, right))
            parts.append(interp(x, knots, part(heights), before, after, period).value)
        return wrap(ops.make_complex(*parts))
    if period is not None:
        if period == 0:
            raise ValueError("period must be a non-zero value")
        period, left, right = abs(period), None, None
        x, order = x % period, tnp.argsort(knots % period)
        knots, heights = (knots % period)[order], heights[order]
        knots = tnp.concatenate([knots[-1:] - period, knots, knots[:1] + period])
        heights = tnp.concatenate([heights[-1:], heights, heights[:1]])
    below = tnp.clip(tnp.searchsorted(knots, x, "right") - 1, 0, max(knots.size - 2, 0))
    x0, x1, y0, y1 = (tnp.take(table, below + k, mode="clip") for table in (knots, heights) for k in (0, 1))
    slope = (y1 - y0) / (x1 - x0)
    # The last knot is reached from its own side, so that every knot gives its height exactly.
    at_end = x == x1
    inside = slope * (x - tnp.where(at_end, x1, x0)) + tnp.where(at_end, y1, y0)
    # Beside an infinite height or a repeated knot the slope is useless.
    rescue = tnp.where(at_end | (y0 == y1), y1, tnp.where(x == x0, y0, slope * (x - x1) + y1))
    inside = tnp.where(tnp.isnan(inside) & (~tnp.isnan(x) | (knots.size == 1)), rescue, inside)
    inside = tnp.where(x > knots[-1], heights[-1] if right is None else right, inside)
    return wrap(traced(tnp.where(x < knots[0], heights[0] if left is None else left, inside)).value)


def _slide(signal: Tracer, taps: Tracer, mode: SlideMode) -> Tracer:
    """Sums of products of `taps` with each window of the longer `signal`."""
    count, dtype = taps.size, np.result_type(signal.dtype, taps.dtype)
    margin = np.correlate(dummy_like(taps), dummy_like(taps), mode).size - 1
    wide = ops.reductions.accumulator(dtype)
    before, taps = (margin + 1) // 2, converted(taps, wide)
    padded = tnp.pad(converted(signal, wide), (before, margin - before))
    length = padded.size - count + 1
    # Outside the signal there is no term at all, so an infinite tap must not meet the padding's zeros.
    position = wrap(ops.positions(padded.shape, 0))
    real = (position >= before) & (position < before + signal.size)
    nothing = np.zeros((), wide)
    if count <= UNROLLED_TAPS:
        terms = [
            tnp.where(real[k : k + length], padded[k : k + length] * taps[k], nothing) for k in range(count)
        ]
        return converted(sum(terms[1:], terms[0]), dtype)
    windows = functools.partial(np.lib.stride_tricks.sliding_window_view, window_shape=count)
    # Only the windows that hang over an end need the padding and the test.
    inner = (windows(converted(signal, wide)) * taps).sum(axis=1, dtype=wide)
    head, tail = (
        tnp.where(windows(real)[part], windows(padded)[part] * taps, nothing).sum(axis=1, dtype=wide)
        for part in (slice(before), slice(before + inner.size, None))
    )
    return converted(tnp.concatenate([head, inner, tail]), dtype)


@implements(np.correlate)
def correlate(a: ArrayLike, v: ArrayLike, mode: SlideMode = "valid") -> Tracer:
    a, v = traced(a), traced(v)
    if a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        reject(np.correlate, a, v)
    v = tnp.conjugate(v) if v.dtype.kind == "c" else v
    return _slide(a, v, mode) if a.size >= v.size else _slide(v, a, mode)[::-1].copy()


@implements(np.convolve)
def convolve(a: ArrayLike, v: ArrayLike, mode: SlideMode = "full") -> Tracer:
    a, v = tnp.atleast_1d(traced(a)), tnp.atleast_1d(traced(v))
    if a.ndim != 1 or v.ndim != 1 or not (a.size and v.size):
        reject(np.convolve, a, v)
    return _slide(a, v[::-1], mode) if a.size >= v.size else _slide(v, a[::-1], mode)


@implements(np.unwrap)
def unwrap(
    p: ArrayLike, discont: float | None = None, axis: int = -1, *, period: float = 2 * np.pi
) -> Tracer:
    x = traced(p)
    axis, steps = one_axis(axis, x.ndim), tnp.diff(x, axis=axis)
    half = period / 2 if np.result_type(steps, period).kind == "f" else period // 2
    wrapped = (steps + half) % period - half
    wrapped = tnp.where((wrapped == -half) & (steps > 0) & (2 * half == period), half, wrapped)
    jumps = tnp.where(abs(steps) < (period / 2 if discont is None else discont), 0, wrapped - steps)
    result = x.astype(jumps.dtype)
    result[along(axis, slice(1, None))] += jumps.cumsum(axis)
    return new_array(result.value, order_of(np.unwrap(small_like(x), axis=axis)))


@implements(np.ediff1d)
def ediff1d(ary: ArrayLike, to_end: ArrayLike | None = None, to_begin: ArrayLike | None = None) -> Tracer:
    x = traced(ary).ravel()
    pieces = [traced(piece).ravel() for piece in (to_begin, x[1:] - x[:-1], to_end) if piece is not None]
    return tnp.concatenate(pieces, dtype=x.dtype)
