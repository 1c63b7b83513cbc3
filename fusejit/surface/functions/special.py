"""The functions of `scipy.special` that are not ufuncs."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import apply
from fusejit.regions.rules import StopGradient
from fusejit.surface.functions.elementwise import operand
from fusejit.surface.functions.support import (
    Traced,
    converted,
    like,
    new_array,
    require,
    some_axes,
    static,
    traced,
)
from fusejit.surface.registry import implements
from fusejit.tracing.conversion import result_type
from fusejit.tracing.tracer import wrap


def _peak(x: Traced, axis: Any) -> Traced:
    """A shift that keeps `exp` in range. It cancels from the result, so it needs no gradient."""
    peak = np.max(x, axis=static(axis), keepdims=True)
    return like(apply(StopGradient(), peak.value), peak)


@implements("scipy.special.softmax")
def softmax(x: Traced, axis: Any = None) -> Traced:
    x = traced(x)
    weights = np.exp(x - _peak(x, axis))
    return weights / np.sum(weights, axis=axis, keepdims=True)


@implements("scipy.special.log_softmax")
def log_softmax(x: Traced, axis: Any = None) -> Traced:
    x = traced(x)
    peak = _peak(x, axis)
    shifted = x - np.where(np.isfinite(peak), peak, 0)
    return shifted - np.log(np.sum(np.exp(shifted), axis=axis, keepdims=True))


@implements("scipy.special.logsumexp")
def logsumexp(
    a: Traced, axis: Any = None, b: Any = None, keepdims: Any = False, return_sign: Any = False
) -> Traced:
    dtype = result_type(*[operand(x) for x in (a, b) if x is not None], 0.0)
    x = np.atleast_1d(converted(traced(a), dtype))
    if b is not None:
        x, b = np.broadcast_arrays(x, converted(traced(b), dtype))
    axes = some_axes(axis, x.ndim)
    counted = x.real if b is None else np.where(b == 0, -math.inf, x.real)
    peak = _peak(counted, axes) if x.size else np.sum(counted, axes, keepdims=True)
    shift = np.where(np.isfinite(peak), peak, 0)
    terms = np.exp(x - shift)
    if b is None and dtype.kind != "c" and not static(return_sign):
        # Leaving the leading one out of the sum keeps the digits of a result that the others barely move.
        leading = counted == shift
        rest = np.sum(terms - leading, axes, keepdims=True) + (
            np.sum(leading, axes, dtype, keepdims=True) - 1
        )
        results = [np.log1p(rest) + shift]
    else:
        # A zero weight removes its term even if that is infinite.
        terms = terms if b is None else b * np.where((b == 0) & ~np.isfinite(terms), 0, terms)
        total = np.sum(terms, axes, keepdims=True)
        results = (
            [np.log(abs(total)) + shift, np.sign(total)] if static(return_sign) else [np.log(total) + shift]
        )
    results = [y if static(keepdims) else np.squeeze(y, axes)[()] for y in results]
    return tuple(results) if static(return_sign) else results[0]


@implements("scipy.special.softplus")
def softplus(x: Traced) -> Traced:
    return np.logaddexp(0, x)


@implements("scipy.special.polygamma")
def polygamma(n: Any, x: Traced) -> Traced:
    order, x = converted(traced(n), np.float64), converted(traced(x), np.float64)
    digamma, higher = ops.ELEMENTWISE["psi"](x.value), ops.ELEMENTWISE["polygamma"](order.value, x.value)
    return new_array(ops.where(ops.ufuncs.equal(order.value, 0), digamma, higher))


@implements("scipy.special.multigammaln")
def multigammaln(a: Traced, d: Any) -> Traced:
    x, d = converted(traced(a), np.float64), static(d)
    if d != int(d):
        raise ValueError("d should be a positive integer (dimension)")
    require(~(x <= 0.5 * (d - 1)), ValueError, "condition a > 0.5 * (d-1) not met")
    start = ops.full_like(x.value, d * (d - 1) * 0.25 * math.log(math.pi))
    return wrap(sum((ops.ELEMENTWISE["gammaln"](x.value - j / 2) for j in range(int(d))), start))
