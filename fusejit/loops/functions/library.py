"""Functions that the C library computes lane by lane."""

from __future__ import annotations

import math
from collections.abc import Callable

from fusejit.loops.functions.arithmetic import integer_power
from fusejit.loops.functions.floats import is_float
from fusejit.loops.functions.table import FUNCTIONS, call, define
from fusejit.loops.lanes import Lane


def _from_libm(name: str) -> Callable[..., Lane]:
    return lambda *operands: operands[0].emitter.libm(name, *operands)


_NAMES = (
    "cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan arctan2 hypot "
    "sinh cosh tanh arcsinh arccosh arctanh erf erfc"
)
FUNCTIONS.update({name: _from_libm(name.replace("arc", "a")) for name in _NAMES.split()})
FUNCTIONS.update(
    gammaln=_from_libm("lgamma"),
    ndtr=lambda x: 0.5 * call("erfc", x * -math.sqrt(0.5)),
    expit=lambda x: 1 / (1 + call("exp", -x)),
    logit=lambda x: call("log", x / (1 - x)),
    log_expit=lambda x: -call("logaddexp", x.like(0), -x),
    xlogy=lambda x, y: (x.equals(0) & y.equals(y)).select(0, x * call("log", y)),
    xlog1py=lambda x, y: (x.equals(0) & y.equals(y)).select(0, x * call("log1p", y)),
    entr=lambda x: (x < 0).select(-math.inf, x.equals(0).select(0, -x * call("log", x))),
)


@define("logaddexp")
def logaddexp(a: Lane, b: Lane) -> Lane:
    return call("maximum", a, b) + call("log1p", call("exp", a.equals(b).select(0, -abs(a - b))))


@define("logaddexp2")
def logaddexp2(a: Lane, b: Lane) -> Lane:
    excess = call("log1p", call("exp2", a.equals(b).select(0, -abs(a - b))))
    return call("maximum", a, b) + excess * math.log2(math.e)


@define("power", "float_power")
def power(x: Lane, y: Lane) -> Lane:
    return x.emitter.libm("pow", x, y) if is_float(x) else integer_power(x, y)


def constant_power(x: Lane, exponent: float) -> Lane:
    """`x ** exponent` for an exponent that is known while compiling."""
    if exponent == 0:
        return x.like(1)
    shortcuts = {2: "square", 1: "positive"} | ({0.5: "sqrt", -1: "reciprocal"} if is_float(x) else {})
    return call(shortcuts[exponent], x) if exponent in shortcuts else call("power", x, x.like(exponent))
