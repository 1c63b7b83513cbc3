"""Logarithms and the inverse hyperbolic functions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

from fusejit.lanes import coefficients as fitted
from fusejit.lanes.exponential import LN2, LOG2_E, precise_exp
from fusejit.lanes.floats import bits_of, format_of, isfinite
from fusejit.lanes.language import Lane
from fusejit.lanes.numerics import (
    Pair,
    exact_product,
    exact_sum,
    for_width,
    fused,
    mul_add,
    ordered_sum,
    polynomial,
)
from fusejit.lanes.table import call, define

# Above this, 1 + x**2 rounds to x**2 in both precisions.
_LARGE = 2.0**28
Finish: TypeAlias = Callable[[Lane, Lane], Lane]  # of a mantissa and a shift


def _split_normal(x: Lane) -> Pair:
    form = format_of(x)
    quarter = 1 << (form.fraction_bits - 1)  # The distance from 0.75 to 1, in bits.
    moved = x.bitcast(form.unsigned) + quarter
    mantissa = ((moved & (2 * quarter - 1)) + ((2 * form.bias - 1) * quarter)).bitcast(x.dtype)
    # An integer in the low bits of this float reads as a float, with no conversion instruction.
    carrier = x.like(2.0**form.fraction_bits)
    exponent = ((moved >> form.fraction_bits) | carrier.bitcast(form.unsigned)).bitcast(x.dtype)
    return mantissa, (carrier + form.bias) - exponent


def split(x: Lane) -> Pair:
    """`x * 2**shift` in [0.75, 1.5), and the float `shift`: `-log(x)` where that is not finite."""
    emitter, form = x.emitter, format_of(x)
    mantissa = emitter.native("mantissa_near_one", x)
    if mantissa is not None:
        after, before = (emitter.native("binary_exponent", value) for value in (mantissa, x))
        assert after is not None and before is not None
        return mantissa, after - before
    small = x < form.tiny
    mantissa, shift = _split_normal(small.select(x * 2.0**form.width, x))
    shift = (x > form.largest).select(-math.inf, small.select(shift + form.width, shift))
    return mantissa, x.equals(0).select(math.inf, (x >= 0).select(shift, math.nan))


def _from_split(x: Lane, finish: Finish, finish_normal: Finish | None = None) -> Lane:
    """`finish(*split(x))`, with the portable split's many selects kept off the usual path."""
    if x.emitter.has_lookup:
        return finish(*split(x))
    form = format_of(x)
    normal = (x >= form.tiny) & (x <= 1 / form.tiny)
    return x.emitter.when(~normal, lambda: finish(*split(x)), (finish_normal or finish)(*_split_normal(x)))


def _log1p_near_zero(f: Lane) -> Lane:
    # log(1 + f) = 2 artanh(s / 2). As s = f - s f / 2, the division's error enters at second order only.
    half = f * 0.5
    s = f / (half + 1)
    square = s * s
    return mul_add(s, mul_add(square, polynomial(square, fitted.LOG), -half), f)


@define("log")
def log(x: Lane) -> Lane:
    return _from_split(x, lambda mantissa, shift: mul_add(shift, -LN2, _log1p_near_zero(mantissa - 1)))


@define("log2")
def log2(x: Lane) -> Lane:
    return _from_split(x, lambda mantissa, shift: mul_add(_log1p_near_zero(mantissa - 1), LOG2_E, -shift))


@define("log1p")
def log1p(x: Lane) -> Lane:
    total = x + 1

    def times_scale(factor: float, mantissa: Lane) -> Lane:
        return (bits_of(mantissa) - bits_of(total) + bits_of(x.like(factor))).bitcast(x.dtype)

    def excess(scale: Lane) -> Lane:
        # mantissa - 1, with the bits that x + 1 lost. The negation keeps the sign of a zero.
        return mul_add(x, scale, -(1 - scale))

    def finish(mantissa: Lane, shift: Lane) -> Lane:
        scale = x.emitter.native("scale", x.like(1), shift)
        # Four times the scale is always a normal number.
        f = excess(times_scale(4, mantissa) * 0.25 if scale is None else scale)
        # Where the shift is not finite it is the answer, and f must not spoil it.
        f = ((f if x.emitter.has_lookup else abs(f)) < 1).select(f, 1)
        return mul_add(shift, -LN2, _log1p_near_zero(f))

    def finish_normal(mantissa: Lane, shift: Lane) -> Lane:
        return mul_add(shift, -LN2, _log1p_near_zero(excess(times_scale(1, mantissa))))

    return _from_split(total, finish, finish_normal)


def precise_log(x: Lane) -> Pair:
    """log(x) with about ten more bits, which a power needs. Only for positive, finite x."""
    mantissa, shift = split(x)
    f = mantissa - 1
    divisor, divisor_low = ordered_sum(x.like(1), f * 0.5)
    inverse = 1 / divisor
    s = f * inverse
    s_low = mul_add(-s, divisor_low, fused(-s, divisor, f)) * inverse

    square, square_low = exact_product(s, s)
    cube, cube_low = exact_product(square, s)
    twelfth, twelfth_low = for_width(x, fitted.TWELFTH)
    series = mul_add(square, polynomial(square, fitted.LOG_PRECISE), twelfth_low)
    series, series_low = ordered_sum(x.like(twelfth), series)
    tail, low = exact_product(cube, series)
    low = mul_add(cube, series_low, mul_add(mul_add(square_low, s, cube_low), series, low))
    slope = mul_add(square, mul_add(square, 1 / 16, 1 / 4), 1)
    low = mul_add(s_low, slope, low)

    ln2, ln2_low = for_width(x, fitted.LN2)
    whole, whole_low = exact_product(shift, -ln2)
    high, first_loss = ordered_sum(whole, s)
    high, second_loss = ordered_sum(high, tail)
    return high, (mul_add(shift, -ln2_low, whole_low) + low) + (first_loss + second_loss)


@define("log10")
def log10(x: Lane) -> Lane:
    # Nearly always the nearest float, so that powers of ten give whole numbers.
    high, low = precise_log(x)
    factor, factor_low = for_width(x, fitted.LOG10_E)
    product, lost = exact_product(high, factor)
    result = product + mul_add(low, factor, mul_add(high, factor_low, lost))
    shift = split(x)[1]
    return isfinite(shift).select(result, -shift)


def _precise_log1p(x: Lane) -> Pair:
    total, lost = ordered_sum(x.like(1), x)
    high, low = precise_log(total)
    return high, low + lost / total


def _larger_and_gap(a: Lane, b: Lane) -> tuple[Lane, Lane, Lane]:
    """The gap is a pair, because the exponential magnifies its rounding."""
    larger = call("maximum", a, b)
    return larger, *exact_sum(call("minimum", a, b), -larger)


@define("logaddexp")
def logaddexp(a: Lane, b: Lane) -> Lane:
    larger, gap, lost = _larger_and_gap(a, b)
    ratio = a.equals(b).select(1, precise_exp(gap, lost))

    def cancelling() -> Lane:
        high, low = _precise_log1p(ratio)
        return (larger + high) + low

    return a.emitter.when((larger < 0) & (larger > -1), cancelling, larger + call("log1p", ratio))


@define("logaddexp2")
def logaddexp2(a: Lane, b: Lane) -> Lane:
    larger, gap, lost = _larger_and_gap(a, b)
    ln2, ln2_low = for_width(a, fitted.LN2)
    high, low = exact_product(gap, ln2)
    ratio = precise_exp(high, mul_add(lost, ln2, mul_add(gap, ln2_low, low)))
    high, low = _precise_log1p(a.equals(b).select(1, ratio))
    excess = high / ln2
    residual = fused(excess, -ln2, high) + mul_add(excess, -ln2_low, low)
    return mul_add(residual, LOG2_E, larger + excess)


def _log1p_or_log_of_twice(large: Lane, x: Lane, moderate: Lane) -> Lane:
    return call("log1p", large.select(x - 1, moderate)) + large.select(x.like(LN2), 0)


@define("arcsinh")
def arcsinh(x: Lane) -> Lane:
    size = abs(x)
    moderate = mul_add(size, size / (1 + mul_add(size, size, 1).apply("sqrt")), size)
    return call("copysign", _log1p_or_log_of_twice(size > _LARGE, size, moderate), x)


@define("arccosh")
def arccosh(x: Lane) -> Lane:
    excess = x - 1
    moderate = excess + mul_add(excess, excess, excess + excess).apply("sqrt")
    return (x < 1).select(math.nan, _log1p_or_log_of_twice(x > _LARGE, x, moderate))


@define("arctanh")
def arctanh(x: Lane) -> Lane:
    size = abs(x)
    twice = size + size
    # 2 x / (1 - x), arranged so that the rounding of 1 - x enters at second order.
    ratio = mul_add(twice, size / (1 - size), twice)
    ratio = (size > 1).select(math.nan, ratio)
    return call("copysign", 0.5 * call("log1p", ratio), x)
