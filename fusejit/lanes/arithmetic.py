"""Arithmetic, comparisons and logic: the functions that give NumPy's result bit for bit."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from fusejit.lanes.casts import cast, truth
from fusejit.lanes.floats import format_of, is_float, isnan
from fusejit.lanes.language import BOOL, Lane
from fusejit.lanes.table import FUNCTIONS, call, define


def _is_signed(x: Lane) -> bool:
    return x.dtype.kind == "i"


def _unsigned(x: Lane) -> Lane:
    return x.convert(f"u{x.dtype.itemsize}")


def _rounding(name: str) -> Callable[[Lane], Lane]:
    return lambda x: x.apply(name) if is_float(x) else x


FUNCTIONS.update({name: _rounding(name) for name in ("floor", "ceil", "trunc", "rint")})
FUNCTIONS.update(
    add=lambda a, b: a | b if a.dtype == BOOL else a + b,
    multiply=lambda a, b: a & b if a.dtype == BOOL else a * b,
    square=lambda x: call("multiply", x, x),
    subtract=operator.sub,
    divide=operator.truediv,
    negative=operator.neg,
    positive=lambda x: x,
    conjugate=lambda x: x,
    sqrt=lambda x: x.apply("sqrt"),
    bitwise_and=operator.and_,
    bitwise_or=operator.or_,
    bitwise_xor=operator.xor,
    invert=operator.invert,
    logical_and=lambda a, b: truth(a) & truth(b),
    logical_or=lambda a, b: truth(a) | truth(b),
    logical_xor=lambda a, b: truth(a) ^ truth(b),
    logical_not=lambda x: ~truth(x),
    where=lambda condition, a, b: truth(condition).select(a, b),
    greater=lambda a, b: call("less", b, a),
    greater_equal=lambda a, b: call("less_equal", b, a),
)


@define("absolute", "fabs")
def absolute(x: Lane) -> Lane:
    if is_float(x):
        return abs(x)
    return (x < 0).select(-x, x) if _is_signed(x) else x


@define("sign")
def sign(x: Lane) -> Lane:
    if x.dtype.kind == "u":
        return x.equals(0).select(x, 1)
    return (x > 0).select(1, (x < 0).select(-1, absolute(x)))


@define("heaviside")
def heaviside(x: Lane, at_zero: Lane) -> Lane:
    return (x > 0).select(1, (x < 0).select(0, x.equals(0).select(at_zero, x)))


@define("reciprocal")
def reciprocal(x: Lane) -> Lane:
    return 1 / x if is_float(x) else cast(1 / x.convert(np.float64), x.dtype)


@define("deg2rad", "radians")
def deg2rad(x: Lane) -> Lane:
    return x * float(x.dtype.type(math.pi) / x.dtype.type(180))


@define("rad2deg", "degrees")
def rad2deg(x: Lane) -> Lane:
    return x * float(x.dtype.type(180) / x.dtype.type(math.pi))


@define("less")
def less(a: Lane, b: Lane) -> Lane:
    if a.dtype == b.dtype:
        return ~a & b if a.dtype == BOOL else a < b
    below = _unsigned(a) < _unsigned(b)
    return (a < 0) | below if _is_signed(a) else (b >= 0) & below


@define("less_equal")
def less_equal(a: Lane, b: Lane) -> Lane:
    return a <= b if is_float(a) else ~less(b, a)


@define("equal")
def equal(a: Lane, b: Lane) -> Lane:
    if a.dtype == b.dtype:
        return ~(a ^ b) if a.dtype == BOOL else a.equals(b)
    return ((a if _is_signed(a) else b) >= 0) & _unsigned(a).equals(_unsigned(b))


@define("not_equal")
def not_equal(a: Lane, b: Lane) -> Lane:
    return a.differs(b) if is_float(a) else ~equal(a, b)


def _extreme(larger: bool, keeps_nan: bool) -> Callable[[Lane, Lane], Lane]:
    def extreme(a: Lane, b: Lane) -> Lane:
        if a.dtype == BOOL:
            return a | b if larger else a & b
        # This is one x86 instruction, and gives a if either is NaN.
        chosen = (a < b if larger else b < a).select(b, a)
        return isnan(b if keeps_nan else a).select(b, chosen) if is_float(a) else chosen

    return extreme


FUNCTIONS.update(
    maximum=_extreme(larger=True, keeps_nan=True),
    minimum=_extreme(larger=False, keeps_nan=True),
    fmax=_extreme(larger=True, keeps_nan=False),
    fmin=_extreme(larger=False, keeps_nan=False),
)


@define("left_shift")
def left_shift(x: Lane, count: Lane) -> Lane:
    width = 8 * x.dtype.itemsize
    return (_unsigned(count) < width).select(x << (count & (width - 1)), 0)


@define("right_shift")
def right_shift(x: Lane, count: Lane) -> Lane:
    width = 8 * x.dtype.itemsize
    fits = _unsigned(count) < width
    shifted = x >> fits.select(count, width - 1)
    return shifted if _is_signed(x) else fits.select(shifted, 0)


@define("bitwise_count")
def bitwise_count(x: Lane) -> Lane:
    bits = cast(x, np.dtype(np.uint8)) if x.dtype == BOOL else _unsigned(absolute(x))
    width = 8 * bits.dtype.itemsize
    ones = (1 << width) - 1
    pairs = bits - ((bits >> 1) & (ones // 3))
    nibbles = (pairs & (ones // 5)) + ((pairs >> 2) & (ones // 5))
    octets = (nibbles + (nibbles >> 4)) & (ones // 17)
    return ((octets * (ones // 255)) >> (width - 8)).convert(np.uint8)


def _truncated_division(a: Lane, b: Lane) -> tuple[Lane, Lane]:
    """C's quotient and remainder of integers, with NumPy's answers where C's would trap."""
    zero = b.equals(0)
    divisor = (zero | b.equals(-1) if _is_signed(b) else zero).select(1, b)
    quotient = a / divisor
    rest = a - quotient * divisor
    if _is_signed(b):
        quotient = b.equals(-1).select(-a, quotient)
    return zero.select(0, quotient), rest


def _overshoots(rest: Lane, b: Lane) -> Lane:
    """Whether truncation rounded the quotient up, which leaves a remainder of the wrong sign."""
    return rest.differs(0) & ((rest < 0) ^ (b < 0))


@define("fmod")
def fmod(a: Lane, b: Lane) -> Lane:
    if not is_float(a):
        return _truncated_division(a, b)[1]
    if not a.emitter.has_fma:
        return a.emitter.libm("fmod", a, b)
    # The rounded quotient is right or one too large, and either way the fused remainder is exact.
    quotient = (abs(a) / abs(b)).apply("trunc")
    rest = (-quotient).apply("fma", abs(b), abs(a))
    rest = (rest < 0).select(rest + abs(b), rest)
    settled = (quotient < 2.0 ** format_of(a).fraction_bits) & (rest < abs(b))
    return a.emitter.when(~settled, lambda: a.emitter.libm("fmod", a, b), call("copysign", rest, a))


@define("remainder")
def remainder(a: Lane, b: Lane) -> Lane:
    rest = call("fmod", a, b)
    if a.dtype.kind == "u":
        return rest
    rest = _overshoots(rest, b).select(rest + b, rest)
    return call("copysign", rest, b) if is_float(a) else rest


@define("floor_divide")
def floor_divide(a: Lane, b: Lane) -> Lane:
    if not is_float(a):
        quotient, rest = _truncated_division(a, b)
        return _overshoots(rest, b).select(quotient - 1, quotient) if _is_signed(a) else quotient
    rest = call("fmod", a, b)
    quotient = (a - rest) / b
    quotient = _overshoots(rest, b).select(quotient - 1, quotient)
    whole = quotient.apply("floor")
    whole = (quotient - whole > 0.5).select(whole + 1, whole)
    plain = a / b
    return b.equals(0).select(plain, quotient.equals(0).select(call("copysign", a.like(0), plain), whole))


def _unsigned_gcd(a: Lane, b: Lane) -> Lane:
    def step(pair: Sequence[Lane]) -> Sequence[Lane]:
        return pair[1], _truncated_division(*pair)[1]

    return a.emitter.repeat(lambda pair: pair[1].differs(0), step, (a, b))[0]


@define("gcd")
def gcd(a: Lane, b: Lane) -> Lane:
    return _unsigned_gcd(_unsigned(absolute(a)), _unsigned(absolute(b))).convert(a.dtype)


@define("lcm")
def lcm(a: Lane, b: Lane) -> Lane:
    first, second = _unsigned(absolute(a)), _unsigned(absolute(b))
    return (_truncated_division(first, _unsigned_gcd(first, second))[0] * second).convert(a.dtype)


def integer_power(base: Lane, exponent: Lane) -> Lane:
    """Wraps. A negative exponent counts as unsigned, so the loop ends on any bits."""

    def step(state: Sequence[Lane]) -> Sequence[Lane]:
        product, square, rest = state
        return (rest & 1).differs(0).select(product * square, product), square * square, rest >> 1

    start = (base.like(1), base, _unsigned(exponent))
    return base.emitter.repeat(lambda state: state[2].differs(0), step, start)[0]
