"""Special functions that SciPy computes between kernels: of complex numbers, or of three operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fusejit.compile_thread import imported
from fusejit.ir import Array, Namespace, Type, Value, apply
from fusejit.ops import ufunc_calls, ufuncs
from fusejit.ops.elementwise import PSI
from fusejit.ops.library import OnHost
from fusejit.ops.pointwise import ELEMENTWISE, Rule, cast, make_complex, parts
from fusejit.ops.promotion import where
from fusejit.ops.ufunc_calls import HALF_ROOT_PI, UfuncCall

ROOT_PI = math.sqrt(math.pi)
FAR = 50  # from here the derivatives of wofz cancel, and five terms of their series are exact
SERIES = (1, 1 / 2, 3 / 4, 15 / 8, 105 / 16, 945 / 32)


@dataclass(frozen=True)
class SpecialCall(UfuncCall):
    branch: int = 0  # of lambertw

    @property
    def slopes(self) -> Sequence[Rule | None]:
        return (REAL | COMPLEX)[self.function]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        hosted = arrays if xp is np else [xp.asnumpy(array) for array in arrays]
        if self.function in ("yn", "kn"):  # SciPy would warn that it truncates the order
            hosted = [hosted[0].astype(np.int64), hosted[1]]
        options = {"k": self.branch} if self.branch else {}
        result = getattr(imported("scipy.special"), self.function)(*hosted, **options)
        return xp.asarray(result, arrays[0].dtype)


def call(function: str, *operands: Value) -> Value:
    return apply(SpecialCall(function), *operands)


def _faddeeva_slope(w: Value, z: Value, order: int = 1) -> Value:
    near = 2j / ROOT_PI - 2 * z * w
    near = near if order == 1 else -2 * (w + z * near)
    is_far = (abs(z) > FAR) & (parts(z)[1] >= 0)
    inverse = 1 / where(is_far, z, FAR)
    total, square = 0 * inverse, inverse * inverse
    for k, term in reversed(list(enumerate(SERIES))):
        total = total * square + term * (-(2 * k + 1) if order == 1 else (2 * k + 1) * (2 * k + 2))
    return where(is_far, (1j / ROOT_PI) * total * (square if order == 1 else square * inverse), near)


def _voigt_slope(position: int, y: Value, x: Value, sigma: Value, gamma: Value) -> Value:
    x, sigma, gamma = (cast(part, np.float64) for part in (x, sigma, gamma))
    z = make_complex(x, gamma) / (math.sqrt(2) * sigma)
    real, imaginary = parts(_faddeeva_slope(call("wofz", z), z, 2 if position == 1 else 1))
    # The profile solves the heat equation in half its variance.
    return cast((real, real / math.sqrt(2), -imaginary)[position] / (2 * ROOT_PI * sigma * sigma), y.dtype)


def _rgamma_slope(y: Value, x: Value) -> Value:
    """By reflection on the left, where `psi` has poles at the zeros of `y`."""
    is_left = x < 0.5
    mirrored = where(is_left, 1 - x, x)
    left = ufunc_calls.call("gamma", where(is_left, mirrored, 1)) * np.cos(math.pi * (x % 2))
    return where(is_left, left, 0) - y * PSI(mirrored)


def _beta_density(y: Value, a: Value, b: Value, x: Value) -> Value:
    powers = ELEMENTWISE["xlogy"](a - 1, x) + ELEMENTWISE["xlog1py"](b - 1, -x)
    return ufuncs.exp(powers - ufunc_calls.call("betaln", a, b))


@dataclass(frozen=True)
class BetaSlope(OnHost):
    """`(a, b, x)`: the derivative of `betainc` in `a`, by a complex step through its continued fraction."""

    @property
    def name(self) -> str:
        return "the derivative of betainc in a parameter"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        special, (a, b, x) = imported("scipy.special"), (array.astype(np.float64) for array in arrays)
        is_near, step = x < (a + 1) / (a + b + 2), 1e-40
        p, q = np.where(is_near, a + step * 1j, b), np.where(is_near, b, a + step * 1j)
        fraction = _beta_fraction(p, q, np.where(is_near, x, 1 - x)) / p
        growth = np.log(x) - special.psi(a) + special.psi(a + b) + fraction.imag / fraction.real / step
        tail = np.where(is_near, special.betainc(a, b, x), -special.betainc(b, a, 1 - x))
        return [np.where(tail == 0, 0, tail * growth)]


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """By Lentz's method. The imaginary parts must settle too; NaN where they do not."""
    upper, lower = np.ones_like(a), 1 / (1 - (a + b) * x / (a + 1))
    value = lower
    for m in range(1, 20_000):
        before = value
        for numerator, start in ((m * (b - m), a + 2 * m - 1), (-(a + m) * (a + b + m), a + 2 * m)):
            term = numerator * x / (start * (start + 1))
            upper, lower = 1 + term / upper, 1 / (1 + term * lower)
            value = value * upper * lower
        change = value / before
        is_moving = (abs(change.real - 1) > 1e-14) | (
            abs(change.imag) > 1e-14 * abs(value.imag / value.real) + 1e-56
        )
        if not is_moving.any():
            break
    return np.where(is_moving, np.nan, value)


def _neighbours(name: str, sign: int, order: Value, x: Value) -> Value:
    order = ufuncs.trunc(order) if name in ("yn", "kn") else order
    return (call(name, order - 1, x) + sign * call(name, order + 1, x)) / 2


REAL: dict[str, Sequence[Rule | None]] = {
    "voigt_profile": [partial(_voigt_slope, position) for position in range(3)],
    "betainc": [
        lambda y, a, b, x: apply(BetaSlope(), a, b, x),
        lambda y, a, b, x: -apply(BetaSlope(), b, a, 1 - x),
        _beta_density,
    ],
    "rgamma": [_rgamma_slope],
    "ive": [None, lambda y, v, x: _neighbours("ive", 1, v, x) - np.sign(x) * y],
    "kve": [None, lambda y, v, x: y - _neighbours("kve", 1, v, x)],
    "yn": [None, lambda y, n, x: _neighbours("yn", -1, n, x)],
    "kn": [None, lambda y, n, x: -_neighbours("kn", 1, n, x)],
    "erfi": [lambda y, z: np.exp(z * z) / HALF_ROOT_PI],
}
COMPLEX: dict[str, Sequence[Rule | None]] = {
    "wofz": [_faddeeva_slope],
    "erf": [lambda y, z: np.exp(-z * z) / HALF_ROOT_PI],
    "erfc": [lambda y, z: np.exp(-z * z) / -HALF_ROOT_PI],
    "erfcx": [lambda y, z: 1j * _faddeeva_slope(y, 1j * z)],
    "erfi": REAL["erfi"],
    "lambertw": [lambda y, z: np.exp(-y) / (1 + y)],
}


def form_of(name: str, is_complex: bool) -> Callable[..., Value] | None:
    return partial(call, name) if name in (COMPLEX if is_complex else REAL) else None
