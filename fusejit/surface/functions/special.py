"""The functions of `scipy.special` that are not ufuncs."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import apply
from fusejit.ops.special_calls import SpecialCall
from fusejit.surface.functions.axes import broadcast_arrays
from fusejit.surface.functions.elementwise import operand
from fusejit.surface.functions.support import (
    converted,
    like,
    new_array,
    only_defaults,
    require,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Axes
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import result_type
from fusejit.tracing.tracer import Tracer, wrap


def _peak(x: Tracer, axis: Axes) -> Tracer:
    """A shift that keeps `exp` in range. It cancels from the result, so it needs no gradient."""
    peak = tnp.max(x, axis=static(axis), keepdims=True)
    return like(detached(peak.value), peak)


@implements("scipy.special.softmax")
def softmax(x: ArrayLike, axis: Axes = None) -> Tracer:
    x = traced(x)
    weights = tnp.exp(x - _peak(x, axis))
    return weights / tnp.sum(weights, axis=axis, keepdims=True)


@implements("scipy.special.log_softmax")
def log_softmax(x: ArrayLike, axis: Axes = None) -> Tracer:
    x = traced(x)
    peak = _peak(x, axis)
    shifted = x - tnp.where(tnp.isfinite(peak), peak, 0)
    return shifted - tnp.log(tnp.sum(tnp.exp(shifted), axis=axis, keepdims=True))


def _log_of_weighted(
    weights: Tracer | None, terms: Tracer, leading: Tracer, axes: tuple[int, ...], of_modulus: bool
) -> tuple[Tracer, Tracer]:
    """The logarithm and the sign of the weighted sum of `terms`, which are one where `leading`."""
    total = tnp.sum(terms if weights is None else weights * terms, axes, keepdims=True)
    size = tnp.log(abs(total) if of_modulus else total)
    if terms.dtype.kind == "c":
        return size, tnp.sign(total)
    lead = tnp.sum(tnp.where(leading, weights, 0), axes, keepdims=True)
    share = tnp.sum(weights * (terms - leading), axes, keepdims=True) / lead
    precise = tnp.log(abs(lead) if of_modulus else lead) + tnp.log1p(share)
    return tnp.where(abs(share) < 0.5, precise, size), tnp.sign(total)


@implements("scipy.special.logsumexp")
def logsumexp(
    a: ArrayLike,
    axis: Axes = None,
    b: ArrayLike | None = None,
    keepdims: bool = False,
    return_sign: bool = False,
) -> Tracer | tuple[Tracer, ...]:
    dtype = result_type(*[operand(x) for x in (a, b) if x is not None], 0.0)
    x = tnp.atleast_1d(converted(traced(a), dtype))
    if b is not None:
        x, b = broadcast_arrays(x, converted(traced(b), dtype))
    axes = some_axes(axis, x.ndim)
    counted = x.real if b is None else tnp.where(b == 0, -math.inf, x.real)
    peak = _peak(counted, axes) if x.size else tnp.sum(counted, axes, keepdims=True)
    shift = tnp.where(tnp.isfinite(peak), peak, 0)
    terms = tnp.exp(x - shift)
    leading = counted == shift
    if b is None and dtype.kind != "c":
        # Leaving the leading one out of the sum keeps the digits of a result that the others barely move.
        ties = tnp.sum(leading, axes, dtype, keepdims=True)
        rest = tnp.sum(terms - leading, axes, keepdims=True) + (ties - 1)
        size, sign = tnp.log1p(rest), tnp.sign(1 + rest)
    else:
        # A zero weight removes its term even if that is infinite.
        terms = terms if b is None else tnp.where((b == 0) & ~tnp.isfinite(terms), 0, terms)
        size, sign = _log_of_weighted(b, terms, leading, axes, static(return_sign))
    results = [size + shift, sign] if static(return_sign) else [size + shift]
    results = [y if static(keepdims) else tnp.squeeze(y, axes)[()] for y in results]
    return tuple(results) if static(return_sign) else results[0]


@implements("scipy.special.softplus")
def softplus(x: ArrayLike) -> Tracer:
    return tnp.logaddexp(0, x)


@implements("scipy.special.polygamma")
def polygamma(n: ArrayLike, x: ArrayLike) -> Tracer:
    order, x = converted(traced(n), np.float64), converted(traced(x), np.float64)
    digamma, higher = ops.ELEMENTWISE["psi"](x.value), ops.ELEMENTWISE["polygamma"](order.value, x.value)
    return new_array(ops.where(ops.ufuncs.equal(order.value, 0), digamma, higher))


@implements("scipy.special.multigammaln")
def multigammaln(a: ArrayLike, d: int) -> Tracer:
    x, d = converted(traced(a), np.float64), static(d)
    if d != int(d):
        raise ValueError("d should be a positive integer (dimension)")
    require(~(x <= 0.5 * (d - 1)), ValueError, "condition a > 0.5 * (d-1) not met")
    start = ops.full_like(x.value, d * (d - 1) * 0.25 * math.log(math.pi))
    return wrap(sum((ops.ELEMENTWISE["gammaln"](x.value - j / 2) for j in range(int(d))), start))


@implements("scipy.special.lambertw")
def lambertw(z: ArrayLike, k: int = 0) -> Tracer:
    only_defaults("lambertw", k=np.ndim(k) > 0, z=traced(z).dtype.char in "efF")
    x = converted(traced(z), np.complex128)
    return like(apply(SpecialCall("lambertw", int(static(k))), x.value), x)
