"""Polynomials."""

from __future__ import annotations

import warnings

import numpy as np
from numpy.typing import ArrayLike

from fusejit.surface.functions.elementwise import operand
from fusejit.surface.functions.linalg import lstsq
from fusejit.surface.functions.support import inexact, reject, static, traced
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Tracer


@implements(np.polyval)
def polyval(p: ArrayLike, x: ArrayLike) -> Tracer:
    x = traced(x)
    total = tnp.zeros_like(x)
    for coefficient in traced(p):
        total = total * x + coefficient
    return total


@implements(np.polyder)
def polyder(p: ArrayLike, m: int = 1) -> Tracer:
    p, m = traced(p), int(static(m))
    if m < 0:
        reject(np.polyder, p, m)
    for _ in range(m):
        p = p[:-1] * np.arange(len(p) - 1, 0, -1)
    return p


def _series(x: ArrayLike, c: ArrayLike, tensor: bool) -> tuple[Tracer | complex, list[Tracer]]:
    """The points, and the coefficients from the lowest degree up."""
    x, c = operand(x), inexact(tnp.atleast_1d(traced(c)))
    return x, list(c[(..., *[None] * np.ndim(x))] if static(tensor) else c)


@implements("numpy.polynomial.polynomial.polyval")
def power_series(x: ArrayLike, c: ArrayLike, tensor: bool = True) -> Tracer:
    x, coefficients = _series(x, c, tensor)
    total = coefficients.pop() + x * 0
    for coefficient in reversed(coefficients):
        total = coefficient + total * x
    return total


@implements("numpy.polynomial.chebyshev.chebval")
def chebyshev_series(x: ArrayLike, c: ArrayLike, tensor: bool = True) -> Tracer:
    """By Clenshaw's recurrence, which folds the top coefficient into the two below it."""
    x, terms = _series(x, c, tensor)
    while len(terms) > 2:
        top = terms.pop()
        terms[-2:] = terms[-2] - top, terms[-1] + top * (2 * x)
    return terms[0] + (terms[1] if len(terms) > 1 else 0) * x


@implements("numpy.polynomial.legendre.legval")
def legendre_series(x: ArrayLike, c: ArrayLike, tensor: bool = True) -> Tracer:
    x, terms = _series(x, c, tensor)
    while len(terms) > 2:
        top, n = terms.pop(), len(terms)
        terms[-2:] = terms[-2] - top * ((n - 1) / n), terms[-1] + top * x * ((2 * n - 1) / n)
    return terms[0] + (terms[1] if len(terms) > 1 else 0) * x


@implements(np.polyfit)
def polyfit(
    x: ArrayLike, y: ArrayLike, deg: int, rcond: float | None = None, *, w: ArrayLike | None = None
) -> Tracer:
    x, y, deg = traced(traced(x) + 0.0), traced(y) + 0.0, int(static(deg))
    if deg < 0 or x.ndim != 1 or not x.size or y.ndim not in (1, 2) or len(x) != len(y):
        reject(np.polyfit, x, y, deg)
    powers = tnp.vander(x, deg + 1)
    if w is not None:
        powers, y = powers * traced(w)[:, None], (y.T * traced(w)).T
    scale = tnp.sqrt((powers * powers).sum(axis=0))
    cutoff = float(len(x) * np.finfo(x.dtype).eps) if rcond is None else rcond
    scaled, _, rank, _ = lstsq(powers / scale, y, cutoff)
    if len(x) <= deg or rank <= deg:
        warn = active_trace().environment.substitute(warnings.warn)
        warn("Polyfit may be poorly conditioned", np.exceptions.RankWarning)
    return (scaled.T / scale).T
