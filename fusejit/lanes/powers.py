"""Powers and roots."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TypeVar

from fusejit.lanes import coefficients as fitted
from fusejit.lanes.arithmetic import integer_power
from fusejit.lanes.exponential import precise_exp
from fusejit.lanes.floats import format_of, is_float, isfinite, isinf, signbit
from fusejit.lanes.language import Lane
from fusejit.lanes.logarithm import precise_log, split
from fusejit.lanes.numerics import (
    Pair,
    exact_product,
    from_exponent_field,
    fused,
    mul_add,
    polynomial,
    round_product,
)
from fusejit.lanes.table import call, define, strict_arithmetic

Factor = TypeVar("Factor")

# The last rounding costs half an ulp and each of the others at most one.
_MOST_ROUNDINGS = 4
_LARGEST_MULTIPLIED_OUT = 64


@define("power", "float_power")
def power(x: Lane, y: Lane) -> Lane:
    if not is_float(x):
        return integer_power(x, y)
    size = abs(x)
    log_high, log_low = precise_log(size)
    high, low = exact_product(log_high, y)
    usual = precise_exp(high, mul_add(log_low, y, low))

    def irregular() -> Lane:
        regular = (size > 0) & isfinite(size)
        limit = ((size > 1) ^ (y < 0)).select(x.like(math.inf), 0)
        result = (regular & isfinite(y)).select(usual, size.equals(1).select(1, limit))
        whole = y.apply("floor").equals(y)
        odd = whole & (y * 0.5).apply("floor").differs(y * 0.5)
        result = (signbit(x) & odd).select(-result, result)
        undefined = (regular & (x < 0) & ~whole) | x.differs(x) | y.differs(y)
        return (x.equals(1) | y.equals(0)).select(1, undefined.select(math.nan, result))

    return x.emitter.when(~((x > 0) & isfinite(high)), irregular, usual)


def _by_squaring(base: Factor, count: int, multiply: Callable[[Factor, Factor], Factor]) -> Factor:
    result = base
    for bit in bin(count)[3:]:
        result = multiply(result, result)
        if bit == "1":
            result = multiply(result, base)
    return result


def _multiply_pairs(a: Pair, b: Pair) -> Pair:
    high, low = exact_product(a[0], b[0])
    return high, mul_add(a[0], b[1], mul_add(a[1], b[0], low))


def _short_power(x: Lane, exponent: float) -> Lane:
    """A whole or half exponent, as a product of two factors that overflow only if the result does."""
    count = int(abs(exponent))
    if exponent % 1:
        # Unlike sqrt, power treats -0.0 and -inf as positive.
        x = x.equals(-math.inf).select(math.inf, x + 0.0)
        first = x.apply("sqrt")
        if exponent == -0.5:
            return 1 / first
    else:
        first = _by_squaring(x, count // 2, operator.mul)
        count -= count // 2
    second = _by_squaring(x, count, operator.mul)
    if exponent > 0:
        return first * second
    # The product can leave the normal range where its reciprocal does not, so it is scaled toward 1.
    scale = (x * x > 1).select(x.like(2.0**-60), 2.0**30)
    return scale / (first * scale * second)


def _long_power(x: Lane, exponent: int) -> Lane:
    """A whole exponent, multiplied out in twice the precision."""
    form = format_of(x)
    high, low = _by_squaring((x, x.like(0)), abs(exponent), _multiply_pairs)
    product = call("copysign", high + low, high)
    in_range = (abs(high) > form.tiny * 2.0**form.width) & (abs(high) < 2.0**form.bias)
    return x.emitter.when(
        ~(in_range | x.equals(0)),
        lambda: call("power", x, x.like(exponent)),
        product if exponent > 0 else 1 / product,
    )


def constant_power(x: Lane, exponent: float) -> Lane:
    """`x ** exponent` for an exponent that is known while compiling."""
    if exponent == 0:
        return x.like(1)
    if not is_float(x):
        if exponent < 0 or exponent % 1:
            raise ValueError(f"integers cannot be raised to the power {exponent}")
        return _by_squaring(x, int(exponent), lambda a, b: call("multiply", a, b))
    shortcut = {2: "square", 1: "positive", 0.5: "sqrt", -1: "reciprocal"}.get(exponent)
    if shortcut:
        return call(shortcut, x)
    if abs(exponent) <= _LARGEST_MULTIPLIED_OUT and exponent % 0.5 == 0:
        roundings = math.ceil(abs(exponent)) - (exponent % 1 == 0) + (exponent < 0)
        with strict_arithmetic(x.emitter):
            if roundings <= _MOST_ROUNDINGS:
                return _short_power(x, exponent)
            if exponent % 1 == 0:
                return _long_power(x, int(exponent))
    return call("power", x, x.like(exponent))


@define("cbrt")
def cbrt(x: Lane) -> Lane:
    mantissa, shift = split(abs(x))
    third, field = round_product(shift, -1 / 3, offset=format_of(x).bias)
    left_over = mul_add(third, -3, -shift)
    reduced = mantissa * (left_over < 0).select(0.5, left_over + 1)
    root = polynomial(reduced, fitted.CBRT)
    cube = root * root * root
    root = root * mul_add(reduced, 2, cube) / mul_add(cube, 2, reduced)  # Halley's step.
    # Newton's step with an exact residual, so that a perfect cube has an exact root.
    square, square_low = exact_product(root, root)
    root = root - mul_add(square_low, root, fused(square, root, -reduced)) / (3 * square)
    return isfinite(shift).select(call("copysign", root * from_exponent_field(field, x), x), x)


@define("hypot")
def hypot(a: Lane, b: Lane) -> Lane:
    bias = format_of(a).bias
    total, edge, step = abs(a) + abs(b), 2.0 ** (bias // 3), 2.0 ** (3 * bias // 4)
    large, small = total > edge, total < 1 / edge
    scale = large.select(1 / step, small.select(a.like(step), 1))
    first, second = a * scale, b * scale
    root = mul_add(first, first, second * second).apply("sqrt")
    return (isinf(a) | isinf(b)).select(
        math.inf, root * large.select(step, small.select(a.like(1 / step), 1))
    )
