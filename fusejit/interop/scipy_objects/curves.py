"""Piecewise polynomials, B-splines and linear interpolation, as code that fuses."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from fusejit.surface.functions.support import require
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import asarray
from fusejit.tracing.tracer import Tracer


def _interval(knots: Tracer, x: Tracer, first: int, last: int, side: str = "right") -> Tracer:
    return tnp.clip(tnp.searchsorted(knots, x, side) - 1, first, last)


def _spread(x: Tracer, like: Tracer) -> Tracer:
    """With axes for those of the values at a point."""
    return asarray(x).reshape(*x.shape, *[1] * (like.ndim - x.ndim))


def placed(values: Tracer, points: int, axis: int) -> Tracer:
    """The first `points` axes, moved to where the interpolated axis was."""
    return asarray(tnp.moveaxis(asarray(values), range(points), range(axis, axis + points)))


def _wrapped(x: Tracer, low: Tracer, high: Tracer, extrapolate: object) -> Tracer:
    return low + (x - low) % (high - low) if extrapolate == "periodic" else x


def _bounded(values: Tracer, x: Tracer, low: Tracer, high: Tracer, extrapolate: object) -> Tracer:
    is_defined = ~tnp.isnan(x) if extrapolate else (x >= low) & (x <= high)
    return tnp.where(_spread(is_defined, values), values, np.nan)


def piecewise(knots: Tracer, c: Tracer, x: Tracer, order: int, extrapolate: object) -> Tracer:
    """The derivative of this `order`, summed from the lowest power as SciPy does."""
    x = _wrapped(x, knots[0], knots[-1], extrapolate)
    cell = _interval(knots, x, 0, len(knots) - 2)
    total = tnp.zeros_like(asarray(c[0][cell]))
    offset = _spread(x - knots[cell], total)
    power: Tracer | float = 1.0
    for degree in range(order, len(c)):
        total, power = total + c[-1 - degree][cell] * power * math.perm(degree, order), power * offset
    return _bounded(total, x, knots[0], knots[-1], extrapolate)


def b_spline(t: Tracer, c: Tracer, degree: int, x: Tracer, order: int, extrapolate: object) -> Tracer:
    """By de Boor's recurrence, whose last `order` rounds take differences."""
    count = len(t) - degree - 1
    x = _wrapped(x, t[degree], t[count], extrapolate)
    cell = _interval(t, x, degree, count - 1)
    basis: list[Tracer | float] = [float(order <= degree)]
    for j in range(1, degree + 1):
        earlier, basis = basis, [0.0]
        for n, weight in enumerate(earlier, 1):
            right, left = t[cell + n], t[cell + n - j]
            share = tnp.where(right == left, 0, weight / tnp.where(right == left, 1, right - left))
            down, up = (right - x, x - left) if j <= degree - order else (-j, j)
            basis[-1:] = basis[-1] + share * down, share * up
    terms = [asarray(c[cell + k - degree]) for k in range(degree + 1)]
    total = sum(
        term * _spread(tnp.broadcast_to(asarray(b), x.shape), term)
        for term, b in zip(terms, basis, strict=True)
    )
    return _bounded(asarray(total), x, t[degree], t[count], extrapolate)


def linear(knots: Tracer, y: Tracer, x: Tracer) -> Tracer:
    cell = _interval(knots, x, 0, len(knots) - 2, "left")
    low, high = asarray(y[cell]), asarray(y[cell + 1])
    slope = (high - low) / _spread(knots[cell + 1] - knots[cell], low)
    return asarray(slope * _spread(x - knots[cell], low) + low)


def filled(values: Tracer, x: Tracer, knots: Tracer, fills: Sequence[Tracer] | None) -> Tracer:
    """Outside the knots: the values for below and above, or else an error."""
    is_below, is_above = x < knots[0], x > knots[-1]
    if fills is None:
        require(~(is_below | is_above), ValueError, "A value in x_new is outside the interpolation range.")
        return values
    below, above = (asarray(fill, values.dtype) for fill in fills)
    return tnp.where(_spread(is_below, values), below, tnp.where(_spread(is_above, values), above, values))


def multilinear(grid: Sequence[Tracer], values: Tracer, points: Sequence[Tracer]) -> Tracer:
    ends = []
    for knots, x in zip(grid, points, strict=True):
        cell = _interval(knots, x, 0, len(knots) - 2)
        fraction = (x - knots[cell]) / (knots[cell + 1] - knots[cell])
        ends.append([(cell, 1 - fraction), (cell + 1, fraction)])
    total = asarray(0.0)
    for corner in itertools.product(*ends):
        sample = asarray(values[tuple(cell for cell, _ in corner)])
        total = total + sample * _spread(asarray(math.prod(weight for _, weight in corner)), sample)
    return total


def on_grid(
    grid: Sequence[Tracer], values: Tracer, xi: Tracer, bounds_error: bool, fill: Tracer | None
) -> Tracer:
    points = [asarray(xi[..., k]) for k in range(len(grid))]
    result = multilinear(grid, values, points)
    is_outside = tnp.any(tnp.stack([(x < g[0]) | (x > g[-1]) for g, x in zip(grid, points, strict=True)]), 0)
    is_nan = tnp.isnan(xi).any(-1)
    if bounds_error:
        require(~(is_outside | is_nan), ValueError, "One of the requested xi is out of bounds")
    elif fill is not None:
        result = tnp.where(_spread(is_outside & ~is_nan, result), fill, result)
    return result
