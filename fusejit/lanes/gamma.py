"""The logarithm of the gamma function, and its derivatives. Their recurrences need float64 throughout."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusejit.lanes import coefficients as fitted
from fusejit.lanes.floats import at_most, isinf
from fusejit.lanes.language import Lane
from fusejit.lanes.numerics import mul_add, polynomial
from fusejit.lanes.table import call, define

# How far the recurrence may have to step down to reach 2.
_STEPS = range(1, int(fitted.GAMMA_SERIES_START) - 1)
_STIRLING_CONSTANT = (math.log(2 * math.pi) - 1) / 2
_ZETA_TERMS = 10
_FIRST_INFINITE_FACTORIAL = 171


def _positive_gammaln(x: Lane) -> Lane:
    nearest = x.apply("rint")
    offset = x - nearest
    # gamma(x) / gamma(2 + offset), or its reciprocal below 2.
    ratio = nearest.equals(0).select(mul_add(x, x, x), nearest.equals(1).select(x, 1))
    for step in _STEPS:
        ratio = (nearest > step + 1).select(ratio * (x - step), ratio)
    large = x > fitted.GAMMA_SERIES_START
    logarithm = call("log", large.select(x, ratio))
    near = mul_add(offset, polynomial(offset, fitted.GAMMALN), (nearest < 2).select(-logarithm, logarithm))
    inverse = 1 / x
    series = mul_add(inverse, polynomial(inverse * inverse, fitted.GAMMALN_SERIES), _STIRLING_CONSTANT)
    return large.select(mul_add(x - 0.5, logarithm - 1, series), near + 0.0)


@define("gammaln")
def gammaln(argument: Lane) -> Lane:
    x = argument.convert(np.float64)
    positive = _positive_gammaln(abs(x))

    def reflected() -> Lane:
        sine = call("sin", math.pi * (x - x.apply("rint")))
        return isinf(x).select(
            x, sine.equals(0).select(math.inf, -call("log", abs(x * sine) / math.pi) - positive)
        )

    # Nearer to zero the function is even to the last bit, and the reflection would underflow.
    return x.emitter.when(x < -(2.0**-60), reflected, positive).convert(argument.dtype)


def _positive_psi(x: Lane) -> Lane:
    nearest = x.apply("rint")
    # The recurrence's sum of reciprocals, as one fraction.
    numerator = nearest.equals(0).select(mul_add(x, -2, -1), nearest.equals(1).select(x.like(-1), 0))
    denominator = nearest.equals(0).select(mul_add(x, x, x), nearest.equals(1).select(x, 1))
    for step in _STEPS:
        needed = nearest > step + 1
        numerator = needed.select(mul_add(numerator, x - step, denominator), numerator)
        denominator = needed.select(denominator * (x - step), denominator)
    near = polynomial(x - nearest, fitted.PSI) + numerator / denominator
    inverse = 1 / x
    series = mul_add(inverse, polynomial(inverse * inverse, fitted.PSI_SERIES), -0.5)
    return (x > fitted.GAMMA_SERIES_START).select(mul_add(inverse, series, call("log", x)), near)


@define("psi")
def psi(argument: Lane) -> Lane:
    x = argument.convert(np.float64)
    negative = x < -0.5
    positive = _positive_psi(negative.select(1 - x, x))

    def reflected() -> Lane:
        offset = x - x.apply("rint")
        # psi(1 - x) - pi cot(pi x), with the cotangent's pole apart from its smooth rest.
        smooth = mul_add(-offset, polynomial(offset * offset, fitted.COTANGENT), positive)
        return offset.equals(0).select(math.nan, smooth - 1 / offset)

    result = x.emitter.when(negative, reflected, positive)
    return x.equals(0).select(-1 / x, result).convert(argument.dtype)


def _zeta(s: Lane, x: Lane) -> Lane:
    """The sum of `(x + k)**-s` over k >= 0, for x >= 0: some terms, then Euler and Maclaurin's tail."""
    start = x + _ZETA_TERMS
    inverse_square = 1 / (start * start)
    series = x.like(0)
    for k, coefficient in reversed(list(enumerate(fitted.EULER_MACLAURIN))):
        series = mul_add(series, (s + (2 * k + 1)) * (s + (2 * k + 2)) * inverse_square, coefficient)
    leading = call("power", start, 1 - s)
    tail = leading * (1 / (s - 1) + mul_add(series * s, inverse_square, 0.5 / start))
    tail = leading.equals(0).select(0, tail)  # The series overflows for a huge s.

    def add_term(state: Sequence[Lane]) -> Sequence[Lane]:
        total, k = state
        return total + call("power", x + k, -s), k - 1

    return x.emitter.repeat(lambda state: state[1] >= 0, add_term, (tail, x.like(_ZETA_TERMS - 1)))[0]


@define("polygamma")
def polygamma(order: Lane, argument: Lane) -> Lane:
    n, x = order.convert(np.float64), argument.convert(np.float64)
    s = n + 1
    even = (n * 0.5).apply("floor").equals(n * 0.5)
    negative = x < 0
    positive = _zeta(s, negative.select(x - x.apply("floor"), abs(x)))

    def reflected() -> Lane:
        # The terms below zero are the difference of two sums that run the other way.
        below = _zeta(s, x.apply("ceil") - x) - _zeta(s, 1 - x)
        return x.apply("floor").equals(x).select(math.inf, positive + even.select(-below, below))

    zeta = x.emitter.when(negative, reflected, positive)
    factorial, _ = x.emitter.repeat(
        lambda state: state[1] > 1,
        lambda state: (state[0] * state[1], state[1] - 1),
        (x.like(1), at_most(n, _FIRST_INFINITE_FACTORIAL)),
    )
    return (even.select(-factorial, factorial) * zeta).convert(argument.dtype)
