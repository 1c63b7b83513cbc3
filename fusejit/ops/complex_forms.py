"""Ufuncs of complex numbers, written on the two real parts so that they fuse."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fusejit.ir import Value
from fusejit.ops import ufunc_calls, ufuncs
from fusejit.ops.elementwise import WHERE
from fusejit.ops.pointwise import BOOL, cast, make_complex, parts, partwise
from fusejit.ops.promotion import where
from fusejit.ops.sources import constant_of, full_like

# NumPy multiplies out whole exponents below this.
MULTIPLIED_OUT = 100


def multiply(z: Value, w: Value) -> Value:
    (a, b), (c, d) = parts(z), parts(w)
    return make_complex(a * c - b * d, a * d + b * c)


def divide(z: Value, w: Value) -> Value:
    """Smith's method: dividing by the larger part of `w` first keeps its square from overflowing."""
    (a, b), (c, d) = parts(z), parts(w)
    level = abs(c) >= abs(d)
    large, small = WHERE(level, c, d), WHERE(level, d, c)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    re = WHERE(level, a + b * ratio, a * ratio + b) * scale
    im = WHERE(level, b - a * ratio, b * ratio - a) * scale
    by_zero = level & ufuncs.equal(c, 0)
    return make_complex(WHERE(by_zero, a / abs(c), re), WHERE(by_zero, b / abs(d), im))


def reciprocal(z: Value) -> Value:
    c, d = parts(z)
    level = abs(c) >= abs(d)
    large, small = WHERE(level, c, d), WHERE(level, d, c)
    ratio = small / large
    denominator = large + small * ratio
    return make_complex(WHERE(level, 1, ratio) / denominator, -WHERE(level, ratio, 1) / denominator)


def _reciprocal_ufunc(z: Value) -> Value:
    """From NumPy 2.6 that of zero has an infinite real part. That of a negative power stays NaN."""
    with np.errstate(all="ignore"):
        at_zero = np.reciprocal(0j).real
    re, im = parts(reciprocal(z))
    return make_complex(re if np.isnan(at_zero) else WHERE(ufuncs.equal(z, 0), at_zero, re), im)


def sign(z: Value) -> Value:
    (a, b), modulus = parts(z), abs(z)

    def direction(own: Value, other: Value) -> Value:
        towards_infinity = WHERE(ufuncs.isinf(own), ufuncs.sign(own), 0)
        return WHERE(
            ufuncs.isinf(modulus), towards_infinity, WHERE(ufuncs.equal(modulus, 0), 0, own / modulus)
        )

    both_infinite = ufuncs.isinf(a) & ufuncs.isinf(b)
    return make_complex(*[WHERE(both_infinite, math.nan, direction(*pair)) for pair in ((a, b), (b, a))])


def exp(z: Value) -> Value:
    a, b = parts(z)
    # exp(a) may overflow where exp(a) * cos(b) does not, so a large one is applied in two halves.
    large = a > math.log(np.finfo(a.dtype).max) - 1
    first = ufuncs.exp(WHERE(large, 0.5 * a, a))
    second = WHERE(large, first, 1)
    re, im = first * ufuncs.cos(b) * second, first * ufuncs.sin(b) * second
    no_angle = ufuncs.isinf(a) & ~ufuncs.isfinite(b)
    im = WHERE(ufuncs.equal(b, 0) & ~ufuncs.isfinite(first), b, WHERE(no_angle & (a < 0), 0, im))
    return make_complex(WHERE(no_angle, first, re), im)


def power(z: Value, w: Value) -> Value:
    known = constant_of(w)
    if known is None or known.imag != 0 or not abs(known.real) < MULTIPLIED_OUT or known.real % 1:
        return ufunc_calls.call("power", z, w)
    remaining, result = abs(int(known.real)), None
    while remaining:
        if remaining % 2:
            result = z if result is None else multiply(result, z)
        z, remaining = multiply(z, z), remaining // 2
    if result is None:
        return full_like(z, 1)
    return reciprocal(result) if known.real < 0 else result


def either_part(test: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda z: test(parts(z)[0]) | test(parts(z)[1])


def equal(z: Value, w: Value) -> Value:
    (a, b), (c, d) = parts(z), parts(w)
    return ufuncs.equal(a, c) & ufuncs.equal(b, d)


def precedes(by_imaginary_part: Callable[..., Value], z: Value, w: Value) -> Value:
    """NumPy orders complex numbers by their real parts first."""
    (a, b), (c, d) = parts(z), parts(w)
    return ((a < c) & ~ufuncs.isnan(b) & ~ufuncs.isnan(d)) | (ufuncs.equal(a, c) & by_imaginary_part(b, d))


def on_truth(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: ufunc(*[cast(z, BOOL) for z in operands])


FORMS: dict[str, Callable[..., Any]] = {
    **{name: partial(ufunc_calls.call, name) for name in ufunc_calls.COMPLEX_SLOPES},
    **{f.__name__: partial(partwise, f) for f in (np.add, np.subtract, np.negative, np.positive, np.rint)},
    **{f.__name__: on_truth(f) for f in (np.logical_and, np.logical_or, np.logical_xor, np.logical_not)},
    "conjugate": lambda z: make_complex(parts(z)[0], -parts(z)[1]),
    "multiply": multiply,
    "square": lambda z: multiply(z, z),
    "divide": divide,
    "reciprocal": _reciprocal_ufunc,
    "absolute": lambda z: ufuncs.hypot(*parts(z)),
    "sign": sign,
    "exp": exp,
    "power": power,
    "float_power": power,
    "isnan": either_part(ufuncs.isnan),
    "isinf": either_part(ufuncs.isinf),
    "isfinite": lambda z: ufuncs.isfinite(parts(z)[0]) & ufuncs.isfinite(parts(z)[1]),
    "equal": equal,
    "not_equal": lambda z, w: ~equal(z, w),
    "less": partial(precedes, ufuncs.less),
    "less_equal": partial(precedes, ufuncs.less_equal),
    "greater": lambda z, w: w < z,
    "greater_equal": lambda z, w: w <= z,
    "maximum": lambda z, w: where(ufuncs.isnan(z) | (z >= w), z, w),
    "minimum": lambda z, w: where(ufuncs.isnan(z) | (z <= w), z, w),
    "fmax": lambda z, w: where(ufuncs.isnan(w) | (z >= w), z, w),
    "fmin": lambda z, w: where(ufuncs.isnan(w) | (z <= w), z, w),
}
