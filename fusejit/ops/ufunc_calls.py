"""Ufuncs that kernels do not spell: rarer complex and special functions, run by NumPy, SciPy or CuPy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.errors import TraceError
from fusejit.ir import Array, Cotangent, Host, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.ops import ufuncs
from fusejit.ops.elementwise import LN2, LN10, PSI, normal_density
from fusejit.ops.pointwise import ELEMENTWISE, Rule, special
from fusejit.ops.promotion import where
from fusejit.ops.sources import full_like

HALF_ROOT_PI = math.sqrt(math.pi) / 2


@dataclass(frozen=True)
class UfuncCall(Op):
    """Operands and result have one shape and one dtype."""

    function: str

    @property
    def name(self) -> str:
        return self.function

    @property
    def slopes(self) -> Sequence[Rule | None]:
        return (COMPLEX_SLOPES | SPECIAL_SLOPES)[self.function]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        module = xp if self.function in COMPLEX_SLOPES else special(xp)
        if not hasattr(module, self.function):
            raise TraceError(f"{module.__name__} has no {self.function}.")
        return xp.asarray(getattr(module, self.function)(*arrays), arrays[0].dtype)

    def bind(self, host: Host) -> Callable[..., Any]:
        # CuPy lacks some of these, and differs from NumPy at infinities and on branch cuts.
        return self.bind_oracle(host)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        gradients: list[Cotangent | None] = []
        for rule, is_wanted in zip(self.slopes, wanted, strict=True):
            if not is_wanted:
                gradients.append(None)
            elif rule is None:
                place = f"{node.source}: " if node.source else ""
                raise TraceError(
                    f"{place}scipy.special.{self.function} has no gradient rule for its argument "
                    f"{len(gradients)}.\nGive that call its derivative with fusejit.custom_vjp."
                )
            else:
                gradients.append(g.derived(g.value * np.conjugate(rule(node.output, *node.inputs))))
        return gradients


def call(function: str, *operands: Value) -> Value:
    return apply(UfuncCall(function), *operands)


def _nonzero(x: Value) -> Value:
    return where(ufuncs.equal(x, 0), 1, x)


def _over_x(y: Value, x: Value) -> Value:
    """For the Bessel functions of order one, where the quotient tends to a half."""
    return where(ufuncs.equal(x, 0), 0.5, y / _nonzero(x))


# A slope takes the result `y` and the inputs. None: there is no gradient rule for that input.
COMPLEX_SLOPES: dict[str, Sequence[Rule | None]] = {
    "sqrt": [lambda y, z: 0.5 / y],
    "power": [
        lambda y, a, b: b * a ** where(np.equal(a, 0) & np.equal(b, 0), 1, b - 1),
        lambda y, a, b: y * call("log", _nonzero(a)),
    ],
    "exp2": [lambda y, z: y * LN2],
    "expm1": [lambda y, z: np.exp(z)],
    "log": [lambda y, z: 1 / z],
    "log2": [lambda y, z: 1 / (z * LN2)],
    "log10": [lambda y, z: 1 / (z * LN10)],
    "log1p": [lambda y, z: 1 / (1 + z)],
    "sin": [lambda y, z: np.cos(z)],
    "cos": [lambda y, z: -np.sin(z)],
    "tan": [lambda y, z: 1 + y * y],
    "sinh": [lambda y, z: np.cosh(z)],
    "cosh": [lambda y, z: np.sinh(z)],
    "tanh": [lambda y, z: 1 - y * y],
    "arcsin": [lambda y, z: 1 / np.cos(y)],
    "arccos": [lambda y, z: -1 / np.sin(y)],
    "arctan": [lambda y, z: 1 / (1 + z * z)],
    "arcsinh": [lambda y, z: 1 / np.cosh(y)],
    "arccosh": [lambda y, z: 1 / np.sinh(y)],
    "arctanh": [lambda y, z: 1 / ((1 - z) * (1 + z))],
}

SPECIAL_SLOPES: dict[str, Sequence[Rule | None]] = {
    "gamma": [lambda y, x: y * PSI(x)],
    "beta": [lambda y, a, b: y * (PSI(a) - PSI(a + b)), lambda y, a, b: y * (PSI(b) - PSI(a + b))],
    "betaln": [lambda y, a, b: PSI(a) - PSI(a + b), lambda y, a, b: PSI(b) - PSI(a + b)],
    "gammainc": [None, lambda y, a, x: _gamma_density(a, x)],
    "gammaincc": [None, lambda y, a, x: -_gamma_density(a, x)],
    "gammaincinv": [None, lambda y, a, p: 1 / _gamma_density(a, y)],
    "gammainccinv": [None, lambda y, a, p: -1 / _gamma_density(a, y)],
    "chdtr": [None, lambda y, df, x: _gamma_density(df / 2, x / 2) / 2],
    "chdtrc": [None, lambda y, df, x: -_gamma_density(df / 2, x / 2) / 2],
    "chdtri": [None, lambda y, df, p: -2 / _gamma_density(df / 2, y / 2)],
    "stdtr": [None, lambda y, df, t: _student_density(df, t)],
    "stdtrit": [None, lambda y, df, p: 1 / _student_density(df, y)],
    "exprel": [lambda y, x: _exprel_slope(x)],
    "boxcox": [lambda y, x, power: x ** (power - 1), lambda y, x, power: _boxcox_slope(np.log(x), power)],
    "boxcox1p": [
        lambda y, x, power: (1 + x) ** (power - 1),
        lambda y, x, power: _boxcox_slope(np.log1p(x), power),
    ],
    "erfcx": [lambda y, x: 2 * x * y - 1 / HALF_ROOT_PI],
    "erfinv": [lambda y, x: HALF_ROOT_PI * np.exp(y * y)],
    "erfcinv": [lambda y, x: -HALF_ROOT_PI * np.exp(y * y)],
    "ndtri": [lambda y, x: 1 / normal_density(y)],
    "i0": [lambda y, x: call("i1", x)],
    "i1": [lambda y, x: call("i0", x) - _over_x(y, x)],
    "i0e": [lambda y, x: call("i1e", x) - np.sign(x) * y],
    "i1e": [lambda y, x: call("i0e", x) - np.sign(x) * y - _over_x(y, x)],
    "j0": [lambda y, x: -call("j1", x)],
    "j1": [lambda y, x: call("j0", x) - _over_x(y, x)],
    "k0": [lambda y, x: -call("k1", x)],
    "k1": [lambda y, x: -call("k0", x) - y / x],
    "y0": [lambda y, x: -call("y1", x)],
    "y1": [lambda y, x: call("y0", x) - y / x],
    "jv": [None, lambda y, v, x: (call("jv", v - 1, x) - call("jv", v + 1, x)) / 2],
    "yv": [None, lambda y, v, x: (call("yv", v - 1, x) - call("yv", v + 1, x)) / 2],
    "iv": [None, lambda y, v, x: (call("iv", v - 1, x) + call("iv", v + 1, x)) / 2],
    "kv": [None, lambda y, v, x: (call("kv", v - 1, x) + call("kv", v + 1, x)) / -2],
    "loggamma": [lambda y, x: PSI(x)],
    "exp1": [lambda y, x: -np.exp(-x) / x],
    "expi": [lambda y, x: np.exp(x) / x],
    "dawsn": [lambda y, x: 1 - 2 * x * y],
    "pseudo_huber": [
        lambda y, delta, r: y * y / (delta * delta * np.hypot(delta, r)),
        lambda y, delta, r: delta * r / np.hypot(delta, r),
    ],
    "rel_entr": [lambda y, a, b: np.log(a / b) + 1, lambda y, a, b: -a / _nonzero(b)],
    "kl_div": [lambda y, a, b: np.log(a / b), lambda y, a, b: 1 - a / _nonzero(b)],
}


def _gamma_density(a: Value, x: Value) -> Value:
    return ufuncs.exp(ELEMENTWISE["xlogy"](a - 1, x) - x - ELEMENTWISE["gammaln"](a))


def _student_density(df: Value, t: Value) -> Value:
    logs = -(df + 1) / 2 * ufuncs.log1p(t * t / df) - call("betaln", df / 2, full_like(df, 0.5))
    return ufuncs.exp(logs - ufuncs.log(df) / 2)


def _exprel_slope(x: Value) -> Value:
    """Near zero the difference cancels, so there it is the series."""
    series = full_like(x, 0)
    for k in reversed(range(14)):
        series = series * x + (k + 1) / math.factorial(k + 2)
    return where(abs(x) < 0.25, series, (ufuncs.exp(x) - call("exprel", x)) / _nonzero(x))


def _boxcox_slope(log: Value, power: Value) -> Value:
    return log * log * _exprel_slope(power * log)
