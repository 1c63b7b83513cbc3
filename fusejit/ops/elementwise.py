"""The elementwise table: one row an op, with its cost and its gradient rule.

A rule takes the result's gradient `g`, the result `y` and the inputs. It gives None for a gradient that is
zero, and `only(mask, ...)` where the result does not depend on the input outside the mask.
"""

from __future__ import annotations

import math

import numpy as np

from fusejit.ir import Array, Cotangent, Namespace, Value, apply
from fusejit.ops import ufuncs
from fusejit.ops.pointwise import (
    DIVISION,
    SPECIAL,
    TRANSCENDENTAL,
    ConstantPower,
    Elementwise,
    Rule,
    is_float,
    is_small_exponent,
    special,
)
from fusejit.ops.sources import constant_of

LN2, LN10 = math.log(2), math.log(10)


def only(mask: Value, gradient: Value) -> Cotangent:
    return Cotangent(gradient, mask, False)


def flat(*_: Value) -> None:
    return None


def same(g: Value, *_: Value) -> Value:
    return g


def scaled(factor: float) -> Rule:
    return lambda g, y, x: g * factor


def extremum(position: int) -> Rule:
    """A tie shares the gradient equally; a NaN result hands it to the NaN operand."""

    def rule(g: Value, y: Value, *operands: Value) -> Cotangent:
        x = operands[position]
        return only(
            ufuncs.equal(x, y) | (ufuncs.isnan(x) & ufuncs.isnan(y)),
            WHERE(ufuncs.equal(*operands), g * 0.5, g),
        )

    return rule


def times_one(a: Value, b: Value) -> Value | None:
    return a if constant_of(b) == 1 else b if constant_of(a) == 1 else None


def by_power_of_two(a: Value, b: Value) -> Value | None:
    """Such a division is exactly a multiplication, if the reciprocal is a normal number too."""
    divisor = constant_of(b)
    if divisor is None or abs(math.frexp(divisor)[0]) != 0.5 or not 2**-13 <= abs(divisor) <= 2**13:
        return None
    return MULTIPLY(a, 1 / float(divisor))


def constant_exponent(base: Value, exponent: Value) -> Value | None:
    known = constant_of(exponent)
    if known is None or not is_float(base.dtype) or not is_small_exponent(float(known)):
        return None
    return apply(ConstantPower(float(known)), base)


def known_choice(condition: Value, a: Value, b: Value) -> Value | None:
    known = constant_of(condition)
    return None if known is None else a if known else b


def power_base(g: Value, y: Value, a: Value, b: Value) -> Value:
    # x**0 is flat everywhere, at 0 too, where b * a**(b - 1) would be 0 * inf.
    return g * (b * a ** WHERE(ufuncs.equal(b, 0) & ufuncs.equal(a, 0), 1, b - 1))


def power_exponent(g: Value, y: Value, a: Value, b: Value) -> Value:
    return g * y * ufuncs.log(WHERE(ufuncs.equal(a, 0), 1, a))


def over_nonzero(numerator: Value, denominator: Value, flat_where: Value) -> Value:
    return numerator / WHERE(ufuncs.equal(flat_where, 0), 1, denominator)


def normal_density(x: Value) -> Value:
    return ufuncs.exp(-0.5 * (x * x)) * (1 / math.sqrt(2 * math.pi))


def inverse_mills_ratio(g: Value, y: Value, x: Value) -> Value:
    # In the far tail the exponent below is a difference of huge numbers; a continued fraction takes over.
    far = x < -5
    tail = -WHERE(far, x, -5)
    fraction = tail
    for k in range(26, 0, -1):
        fraction = tail + k / fraction
    return g * WHERE(far, fraction, ufuncs.exp(-0.5 * (x * x) - y) * (1 / math.sqrt(2 * math.pi)))


def share(a: Value, b: Value, scale: float) -> Value:
    """The part of exp(a) + exp(b) that is exp(a); half where both are the same infinity."""
    difference = WHERE(ufuncs.equal(a, b) & ufuncs.isinf(a), 0, a - b) * scale
    small = ufuncs.exp(WHERE(difference > 0, -difference, difference))
    return WHERE(difference > 0, 1, small) / (1 + small)


def _polygamma(xp: Namespace, n: Array, x: Array) -> Array:
    return special(xp).polygamma(n.astype(int), x)


WHERE = Elementwise(
    "where",
    vjp=[flat, lambda g, y, c, a, b: only(c, g), lambda g, y, c, a, b: only(~c, g)],
    reference=lambda xp, c, a, b: xp.where(c, a, b),
    identity=known_choice,
)

# fmt: off
ADD = Elementwise(np.add, vjp=[same, same])
Elementwise(np.subtract, vjp=[same, lambda g, y, a, b: -g])
MULTIPLY = Elementwise(np.multiply, vjp=[lambda g, y, a, b: g * b, lambda g, y, a, b: g * a], identity=times_one)
Elementwise(np.divide, cost=DIVISION, vjp=[lambda g, y, a, b: g / b, lambda g, y, a, b: -(g / b) * y], identity=by_power_of_two)
Elementwise(np.floor_divide, cost=SPECIAL, vjp=[flat, flat])
Elementwise(np.remainder, cost=SPECIAL, vjp=[same, lambda g, y, a, b: -g * (a // b)])
Elementwise(np.fmod, cost=SPECIAL, vjp=[same, lambda g, y, a, b: -g * np.rint((a - y) / b)])
Elementwise(np.power, cost=SPECIAL, vjp=[power_base, power_exponent], identity=constant_exponent)
Elementwise(np.negative, vjp=lambda g, y, x: -g)
Elementwise(np.positive, vjp=same, identity=lambda x: x)
Elementwise(np.conjugate, vjp=same, identity=lambda x: x)
Elementwise(np.absolute, vjp=lambda g, y, x: g * np.sign(x))
Elementwise(np.fabs, vjp=lambda g, y, x: g * np.sign(x))
Elementwise(np.sign, vjp=flat)
Elementwise(np.copysign, vjp=[lambda g, y, a, b: g * np.sign(a) * np.sign(y), flat])
Elementwise(np.heaviside, vjp=[flat, lambda g, y, a, b: only(np.equal(a, 0), g)])
Elementwise(np.reciprocal, cost=DIVISION, vjp=lambda g, y, x: -g * y * y)
Elementwise(np.square, vjp=lambda g, y, x: g * (2 * x))
Elementwise(np.sqrt, cost=DIVISION, vjp=lambda g, y, x: 0.5 * g / y)
Elementwise(np.cbrt, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / (3 * y * y))
Elementwise(np.hypot, cost=TRANSCENDENTAL, vjp=[lambda g, y, a, b: g * over_nonzero(a, y, y), lambda g, y, a, b: g * over_nonzero(b, y, y)])
Elementwise(np.nextafter, cost=DIVISION, vjp=[same, flat])
Elementwise(np.ldexp, cost=DIVISION, vjp=[lambda g, y, x, n: np.ldexp(g, n), flat])
FREXP_EXPONENT = Elementwise("frexp_exponent", cost=DIVISION, result=np.int32, reference=lambda xp, x: xp.frexp(x)[1])
FREXP_MANTISSA = Elementwise("frexp_mantissa", cost=DIVISION, reference=lambda xp, x: xp.frexp(x)[0], vjp=lambda g, y, x: ufuncs.ldexp(g, -FREXP_EXPONENT(x)))

Elementwise(np.exp, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * y)
Elementwise(np.exp2, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * y * LN2)
Elementwise(np.expm1, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * np.exp(x))
Elementwise(np.log, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / x)
Elementwise(np.log2, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / (x * LN2))
Elementwise(np.log10, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / (x * LN10))
Elementwise(np.log1p, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / (1 + x))
Elementwise(np.logaddexp, cost=SPECIAL, vjp=[lambda g, y, a, b: g * share(a, b, 1), lambda g, y, a, b: g * share(b, a, 1)])
Elementwise(np.logaddexp2, cost=SPECIAL, vjp=[lambda g, y, a, b: g * share(a, b, LN2), lambda g, y, a, b: g * share(b, a, LN2)])

Elementwise(np.sin, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * np.cos(x))
Elementwise(np.cos, cost=TRANSCENDENTAL, vjp=lambda g, y, x: -g * np.sin(x))
Elementwise(np.tan, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * (1 + y * y))
Elementwise(np.arcsin, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / np.sqrt((1 - x) * (1 + x)))
Elementwise(np.arccos, cost=TRANSCENDENTAL, vjp=lambda g, y, x: -g / np.sqrt((1 - x) * (1 + x)))
Elementwise(np.arctan, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / (1 + x * x))
Elementwise(np.arctan2, cost=SPECIAL, vjp=[lambda g, y, a, b: g * (b / np.hypot(a, b)) / np.hypot(a, b), lambda g, y, a, b: -g * (a / np.hypot(a, b)) / np.hypot(a, b)])
Elementwise(np.sinh, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * np.cosh(x))
Elementwise(np.cosh, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * np.sinh(x))
Elementwise(np.tanh, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * (1 - y * y))
Elementwise(np.arcsinh, cost=SPECIAL, vjp=lambda g, y, x: g / np.hypot(x, 1))
Elementwise(np.arccosh, cost=SPECIAL, vjp=lambda g, y, x: g / (np.sqrt(x - 1) * np.sqrt(x + 1)))
Elementwise(np.arctanh, cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / ((1 - x) * (1 + x)))

Elementwise("erf", cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * np.exp(-(x * x)) * (2 / math.sqrt(math.pi)))
Elementwise("erfc", cost=SPECIAL, vjp=lambda g, y, x: g * np.exp(-(x * x)) * (-2 / math.sqrt(math.pi)))
Elementwise("ndtr", cost=SPECIAL, vjp=lambda g, y, x: g * normal_density(x))
Elementwise("log_ndtr", cost=SPECIAL, vjp=inverse_mills_ratio)
EXPIT: Elementwise = Elementwise("expit", cost=TRANSCENDENTAL, vjp=lambda g, y, x: g * y * EXPIT(-x))
Elementwise("logit", cost=TRANSCENDENTAL, vjp=lambda g, y, x: g / (x * (1 - x)))
Elementwise("log_expit", cost=SPECIAL, vjp=lambda g, y, x: g * EXPIT(-x))
Elementwise("xlogy", cost=TRANSCENDENTAL, vjp=[lambda g, y, a, b: g * np.log(b), lambda g, y, a, b: g * over_nonzero(a, b, abs(a) + abs(b))])
Elementwise("xlog1py", cost=TRANSCENDENTAL, vjp=[lambda g, y, a, b: g * np.log1p(b), lambda g, y, a, b: g * over_nonzero(a, 1 + b, abs(a) + abs(1 + b))])
Elementwise("entr", cost=TRANSCENDENTAL, vjp=lambda g, y, x: -g * (np.log(x) + 1))
POLYGAMMA: Elementwise = Elementwise("polygamma", cost=SPECIAL, reference=_polygamma, vjp=[flat, lambda g, y, n, x: g * POLYGAMMA(n + 1, x)])
PSI = Elementwise("psi", cost=SPECIAL, vjp=lambda g, y, x: g * POLYGAMMA(1, x))
Elementwise("gammaln", cost=SPECIAL, vjp=lambda g, y, x: g * PSI(x))
# fmt: on

_ufunc: np.ufunc
for _ufunc in (np.maximum, np.minimum, np.fmax, np.fmin):
    Elementwise(_ufunc, vjp=[extremum(0), extremum(1)])
for _ufunc in (np.rint, np.floor, np.ceil, np.trunc, np.spacing):
    Elementwise(_ufunc, vjp=flat)
for _ufunc in (np.deg2rad, np.radians):
    Elementwise(_ufunc, vjp=scaled(math.pi / 180))
for _ufunc in (np.rad2deg, np.degrees):
    Elementwise(_ufunc, vjp=scaled(180 / math.pi))
for _ufunc in (
    *(np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal),
    *(np.logical_and, np.logical_or, np.logical_xor, np.logical_not),
    *(np.isnan, np.isinf, np.isfinite, np.signbit),
):
    Elementwise(_ufunc, result=bool)
for _ufunc in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.left_shift, np.right_shift):
    Elementwise(_ufunc)
for _ufunc in (np.gcd, np.lcm):
    Elementwise(_ufunc, cost=SPECIAL)
Elementwise(np.bitwise_count, cost=DIVISION, result=np.uint8)
