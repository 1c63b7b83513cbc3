"""The circular functions and their inverses."""

from __future__ import annotations

import math

from fusejit.lanes import coefficients as fitted
from fusejit.lanes.floats import bits_of, format_of, signbit
from fusejit.lanes.language import Lane
from fusejit.lanes.numerics import (
    Pair,
    flip_sign,
    for_width,
    fused,
    mul_add,
    odd_polynomial,
    polynomial,
    round_product,
    signed_odd_polynomial,
)
from fusejit.lanes.table import call, define

# Up to here, three parts of pi / 2 reduce an angle to full precision.
_LARGEST_ANGLE = {32: 2.0**17, 64: 2.0**39}


def _reduce(x: Lane) -> Pair:
    """The angle from the nearest multiple of pi / 2, and that multiple in an integer's low bits."""
    multiple, quadrant = round_product(x, 2 / math.pi)
    for part in for_width(x, fitted.HALF_PI):
        x = fused(multiple, -part, x)
    return x, quadrant


def _unless_huge(name: str, x: Lane, usual: Lane) -> Lane:
    return x.emitter.when(abs(x) > for_width(x, _LARGEST_ANGLE), lambda: x.emitter.libm(name, x), usual)


def _sine(rest: Lane, quadrant: Lane) -> Lane:
    # One polynomial over half a turn would be shorter, but would miss 1 at the peaks, or pass it.
    # A sine and a cosine of one angle, as in a gradient, share both of these.
    square = rest * rest
    sine = signed_odd_polynomial(rest, square, fitted.SIN)
    cosine = mul_add(square, polynomial(square, fitted.COS), 1)
    return flip_sign((quadrant & 1).equals(0).select(sine, cosine), quadrant << (format_of(rest).width - 2))


@define("sin")
def sin(x: Lane) -> Lane:
    return _unless_huge("sin", x, _sine(*_reduce(x)))


@define("cos")
def cos(x: Lane) -> Lane:
    rest, quadrant = _reduce(x)
    return _unless_huge("cos", x, _sine(rest, quadrant + 1))


@define("tan")
def tan(x: Lane) -> Lane:
    rest, quadrant = _reduce(x)
    tangent = odd_polynomial(rest, rest * rest, fitted.TAN)
    return _unless_huge("tan", x, (quadrant & 1).equals(0).select(tangent, -1 / tangent))


def _folded_arcsin(size: Lane) -> Pair:
    """arcsin(size) up to 1/2, and arccos(size) / 2 above it; and which lanes are above."""
    above = size > 0.5
    square = above.select(mul_add(size, -0.5, 0.5), size * size)
    return odd_polynomial(above.select(square.apply("sqrt"), size), square, fitted.ARCSIN), above


@define("arcsin")
def arcsin(x: Lane) -> Lane:
    angle, above = _folded_arcsin(abs(x))
    return flip_sign(above.select(mul_add(angle, -2, math.pi / 2), angle), bits_of(x))


@define("arccos")
def arccos(x: Lane) -> Lane:
    angle, above = _folded_arcsin(abs(x))
    angle = flip_sign(angle, bits_of(x))
    return above.select(mul_add(angle, 2, (x < 0).select(x.like(math.pi), 0)), math.pi / 2 - angle)


def _first_quadrant_angle(rise: Lane, run: Lane) -> Lane:
    steep = rise > run
    slope = steep.select(run, rise) / steep.select(rise, run)
    angle = odd_polynomial(slope, slope * slope, fitted.ARCTAN)
    diagonal = run.equals(0).select(run, math.pi / 4)
    return rise.equals(run).select(diagonal, steep.select(math.pi / 2 - angle, angle))


@define("arctan")
def arctan(x: Lane) -> Lane:
    return call("copysign", _first_quadrant_angle(abs(x), x.like(1)), x)


@define("arctan2")
def arctan2(y: Lane, x: Lane) -> Lane:
    angle = _first_quadrant_angle(abs(y), abs(x))
    return call("copysign", signbit(x).select(math.pi - angle, angle), y)
