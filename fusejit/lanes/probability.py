"""The error function, the normal distribution, and the logistic and entropy functions of SciPy."""

from __future__ import annotations

import math

import numpy as np

from fusejit.lanes import coefficients as fitted
from fusejit.lanes.exponential import precise_exp, scaled_expm1
from fusejit.lanes.floats import at_most, format_of, isnan
from fusejit.lanes.language import Lane
from fusejit.lanes.numerics import (
    exact_product,
    for_width,
    fused,
    horner,
    mul_add,
    polynomial,
    round_product,
)
from fusejit.lanes.table import call, define


@define("erf")
def erf(x: Lane) -> Lane:
    if x.emitter.has_lookup:
        step, rows = for_width(x, fitted.ERF_STEP), for_width(x, fitted.ERF_PIECES)
        size = at_most(abs(x), step * (len(rows[0]) - 1))
        centre, piece = round_product(size, 1 / step)
        result = horner(mul_add(centre, -step, size), [x.emitter.lookup(row, piece) for row in rows])
    else:
        size = at_most(abs(x), for_width(x, fitted.ERF_LIMIT))
        result = scaled_expm1(-mul_add(size, polynomial(size, fitted.ERF), size))
    return call("copysign", result, x)


def _erfcx(x: Lane) -> Lane:
    """`exp(x**2) * erfc(x)` for x >= 0. A huge x is clamped, as its exponential hides this factor."""
    x = at_most(x, 2.0**40)
    centre = for_width(x, fitted.ERFCX_CENTRE)
    # Both quotients are corrected by their residuals, which also undoes the rounding of their divisors.
    inverse = 1 / (x + centre)
    mapped = (x - centre) * inverse
    mapped = mul_add(fused(-mapped, x, mul_add(mapped + 1, -centre, x)), inverse, mapped)
    excess = polynomial(mapped, fitted.ERFCX)
    inverse = 1 / mul_add(x, 2, 1)
    quotient = mul_add(excess, inverse, inverse)
    return mul_add(fused(quotient, -2 * x, 1) + (excess - quotient), inverse, quotient)


@define("erfc")
def erfc(x: Lane) -> Lane:
    tail = precise_exp(*exact_product(x, -x), factor=_erfcx(abs(x)))
    return (x < 0).select(2 - tail, x.equals(0).select(1, tail))


def _scaled_normal_tail(x: Lane) -> Lane:
    return 0.5 * _erfcx(abs(x) * math.sqrt(0.5))


def _normal_tail(x: Lane, scaled: Lane) -> Lane:
    # The exponent comes from x itself: that of the rounded x / sqrt(2) would be hundreds of ulp off.
    return x.equals(0).select(0.5, precise_exp(*exact_product(x, -0.5 * x), factor=scaled))


@define("ndtr")
def ndtr(x: Lane) -> Lane:
    tail = _normal_tail(x, _scaled_normal_tail(x))
    return (x > 0).select(1 - tail, tail)


@define("log_ndtr")
def log_ndtr(argument: Lane) -> Lane:
    x = argument.convert(np.float64)  # In float32 the steps add up to more than 4 ulp.
    scaled = _scaled_normal_tail(x)
    upper, lower = call("log1p", -_normal_tail(x, scaled)), mul_add(x, -0.5 * x, call("log", scaled))
    return (x > 0).select(upper, lower).convert(argument.dtype)


@define("expit")
def expit(x: Lane) -> Lane:
    small = call("exp", -abs(x))
    return (x < 0).select(small, 1) / (1 + small)


@define("log_expit")
def log_expit(x: Lane) -> Lane:
    return (x < 0).select(x, -0.0) - call("log1p", call("exp", -abs(x)))


@define("logit")
def logit(x: Lane) -> Lane:
    centred = mul_add(x, 2, -1)
    odds_less_one = abs(centred) / (x < 0.5).select(abs(x), 1 - x)
    usual = (x < 0).select(math.nan, call("copysign", call("log1p", odds_less_one), centred))
    # The odds of a subnormal overflow.
    return x.emitter.when((x > 0) & (x < format_of(x).tiny), lambda: call("log", x), usual)


@define("xlogy")
def xlogy(x: Lane, y: Lane) -> Lane:
    return (x.equals(0) & ~isnan(y)).select(0, x * call("log", y))


@define("xlog1py")
def xlog1py(x: Lane, y: Lane) -> Lane:
    return (x.equals(0) & ~isnan(y)).select(0, x * call("log1p", y))


@define("entr")
def entr(x: Lane) -> Lane:
    return (x < 0).select(-math.inf, x.equals(0).select(0, -x * call("log", x)))
