"""Exponentials and the hyperbolic functions. Each splits off a power of two and approximates the rest."""

from __future__ import annotations

import math

from fusejit.lanes import coefficients as fitted
from fusejit.lanes.floats import at_least, at_most, format_of
from fusejit.lanes.language import Lane, Operand
from fusejit.lanes.numerics import (
    for_width,
    from_exponent_field,
    fused,
    mul_add,
    odd_polynomial,
    ordered_sum,
    polynomial,
    round_product,
    signed_odd_polynomial,
)
from fusejit.lanes.table import call, define

LN2 = math.log(2)
LOG2_E = 1 / LN2


def _reach(x: Lane) -> float:
    """Well past overflow and underflow, yet a power of two that two normal floats can make."""
    return 1.3 * format_of(x).bias


def _round_for_scaling(x: Lane, factor: float) -> tuple[Lane, Lane]:
    return round_product(x, factor, offset=2 * format_of(x).bias)


def _scale(x: Lane, power: Lane, field: Lane) -> Lane:
    """`x * 2**power`, given both results of `_round_for_scaling`."""
    native = x.emitter.native("scale", x, power)
    if native is not None:
        return native
    half = (field.bitcast(format_of(x).unsigned) >> 1).bitcast(field.dtype)
    return x * from_exponent_field(half, x) * from_exponent_field(field - half, x)


def _minus_multiple_of_ln2(x: Lane, multiple: Lane) -> Lane:
    high, low = for_width(x, fitted.LN2_SHORT)
    return mul_add(multiple, -low, mul_add(multiple, -high, x))


def _exponential(x: Lane, base_two: bool) -> Lane:
    factor = 1 if base_two else LOG2_E
    x = at_least(x, -_reach(x))
    table = for_width(x, fitted.EXP_TABLE)
    if x.emitter.has_lookup:
        # No upper clamp: a polynomial of even degree is positive whatever the reduction leaves.
        power, bits = round_product(x, factor, fraction_bits=len(table).bit_length() - 1)
    else:
        x = at_most(x, _reach(x))
        power, bits = _round_for_scaling(x, factor)
    rest = (x - power) * LN2 if base_two else _minus_multiple_of_ln2(x, power)
    if x.emitter.has_lookup:
        entry = x.emitter.lookup(table, bits)
        return _scale(mul_add(polynomial(rest, fitted.EXP_BETWEEN_ENTRIES), rest * entry, entry), power, bits)
    return _scale(mul_add(polynomial(rest, fitted.EXP), rest, 1), power, bits)


@define("exp")
def exp(x: Lane) -> Lane:
    return _exponential(x, base_two=False)


@define("exp2")
def exp2(x: Lane) -> Lane:
    return _exponential(x, base_two=True)


def precise_exp(high: Lane, low: Lane | None = None, factor: Operand | None = None) -> Lane:
    """`factor * exp(high + low)`, with the exponential good to 0.7 ulp and no early overflow."""
    reach = _reach(high)
    clamped = at_most(at_least(high, -reach), reach)
    power, field = _round_for_scaling(clamped, LOG2_E)
    ln2_high, ln2_low = for_width(high, fitted.LN2_SHORT)
    rest_high = mul_add(power, -ln2_high, clamped)
    rest_low = mul_add(power, -ln2_low, 0 if low is None else clamped.equals(high).select(low, 0))
    rest = rest_high + rest_low
    head, lost = ordered_sum(high.like(1), rest_high)
    tail = mul_add(rest * rest, polynomial(rest, fitted.EXPM1), rest_low) + lost
    return _scale(head + tail if factor is None else mul_add(head, factor, tail * factor), power, field)


def scaled_expm1(x: Lane, exponent: int = 0) -> Lane:
    """`2**exponent * expm1(x)`, where `2**exponent * exp(x)` is about a normal number."""
    power, field = round_product(x, LOG2_E, offset=format_of(x).bias + exponent)
    rest = _minus_multiple_of_ln2(x, power)
    scale = from_exponent_field(field, x)
    return mul_add(scale, mul_add(rest * rest, polynomial(rest, fitted.EXPM1), rest), scale - 2.0**exponent)


@define("expm1")
def expm1(x: Lane) -> Lane:
    clamped = at_most(at_least(x, -40), (format_of(x).bias + 1.25) * LN2)
    return (abs(x) < 2.0**-60).select(x, 2 * scaled_expm1(clamped, exponent=-1))


@define("tanh")
def tanh(x: Lane) -> Lane:
    # The addition formula, for x = a + rest with exp(2 a) a power of two, so tanh(a) = below / above.
    x = at_most(at_least(x, -20), 20)
    power, field = round_product(x, 2 * LOG2_E, offset=format_of(x).bias)
    rest = fused(power, -LN2 / 2, x)
    small = signed_odd_polynomial(rest, rest * rest, fitted.TANH)
    scale = from_exponent_field(field, x)
    # Negated so as to be -0.0, which keeps the sign of a zero.
    below, above = -(1 - scale), scale + 1
    return mul_add(above, small, below) / mul_add(below, small, above)


@define("sinh")
def sinh(x: Lane) -> Lane:
    size = abs(x)
    half = precise_exp(size, factor=0.5)
    near_zero = odd_polynomial(size, size * size, fitted.SINH)
    return call("copysign", (size < 1).select(near_zero, half - 0.25 / half), x)


@define("cosh")
def cosh(x: Lane) -> Lane:
    half = precise_exp(abs(x), factor=0.5)
    return half + 0.25 / half
