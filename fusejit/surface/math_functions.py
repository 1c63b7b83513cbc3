"""The `math` module on traced numbers: Python floats out, and Python's exceptions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.surface.registry import implements
from fusejit.tracing.conversion import python_float, value_of
from fusejit.tracing.scalars import on_host
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

SAME_NAME = (
    "sqrt cbrt exp exp2 expm1 log2 log10 log1p sin cos tan sinh cosh tanh fabs degrees radians copysign fmod"
)
PRIMITIVES = {
    **{name: name for name in SAME_NAME.split()},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"pow": "power", "erf": "erf", "erfc": "erfc", "lgamma": "gammaln"},
}
# An infinite result of finite operands is an overflow in these, and a pole in the rest.
OVERFLOWING = ("exp", "exp2", "expm1", "sinh", "cosh", "pow")
NEVER_RAISING = (
    "cbrt",
    "tanh",
    "fabs",
    "degrees",
    "radians",
    "copysign",
    "asinh",
    "atan",
    "atan2",
    "erf",
    "erfc",
)


def _register(name: str, on_values: Callable[..., Any]) -> None:
    real = getattr(math, name)

    def implementation(*numbers: Any) -> Any:
        if not any(type(number) is Tracer for number in numbers):
            return on_host(real, *numbers)
        real(*[0.5 + (name == "acosh")] * len(numbers))  # Python's own error for the wrong number of them
        return on_values(*map(_double, numbers))

    implements(real)(implementation)


def _double(number: Any) -> Tracer:
    converted = python_float(number) if type(number) is Tracer else number
    result: Tracer = wrap(value_of(converted, np.dtype(float)))
    return result


def _primitive(name: str, *operands: Any) -> Tracer:
    op, values = PRIMITIVES.get(name, name), [operand.value for operand in operands]
    result: Any = getattr(np, op)(*operands) if hasattr(np, op) else wrap(ops.ELEMENTWISE[op](*values))
    if name not in NEVER_RAISING:
        _require_in_range(name, result, operands)
    return _python(result)


def _require_in_range(name: str, result: Any, operands: tuple[Any, ...]) -> None:
    """CPython's rule: NaN from no NaN, or infinity from finite operands, is an error."""
    any_nan = functools.reduce(np.logical_or, map(np.isnan, operands))
    all_finite = functools.reduce(np.logical_and, map(np.isfinite, operands))
    blows_up = np.isinf(result) & all_finite
    outside = np.isnan(result) & ~any_nan
    trace = active_trace()
    if name in OVERFLOWING:
        trace.require((~blows_up).value, lambda: OverflowError("math range error"))
    else:
        outside = outside | blows_up
    trace.require((~outside).value, lambda: ValueError("math domain error"))


def _python(number: Any) -> Tracer:
    value: Value = number.value
    return wrap(value, Kind.PYTHON)


def _test(ufunc: np.ufunc, x: Any) -> Tracer:
    return _python(ufunc(x))


def _log(x: Any, base: Any = None) -> Any:
    return _primitive("log", x) if base is None else _primitive("log", x) / _primitive("log", base)


def _hypot(*coordinates: Any) -> Tracer:
    return _python(functools.reduce(np.hypot, coordinates[1:], abs(coordinates[0])))


for _name in PRIMITIVES:
    _register(_name, functools.partial(_primitive, _name))
for _name in ("isnan", "isinf", "isfinite"):
    _register(_name, functools.partial(_test, getattr(np, _name)))
_register("log", _log)
_register("hypot", _hypot)


@implements(math.dist)
def dist(p: Iterable[Any], q: Iterable[Any], /) -> Any:
    first, second = list(p), list(q)
    if len(first) != len(second):
        raise ValueError("both points must have the same number of dimensions")
    return _hypot(*[_double(a) - _double(b) for a, b in zip(first, second, strict=True)]) if first else 0.0


@implements(math.isclose)
def isclose(a: Any, b: Any, *, rel_tol: Any = 1e-9, abs_tol: Any = 0.0) -> Tracer:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    x, y = _double(a), _double(b)
    near = abs(x - y) <= np.maximum(rel_tol * np.maximum(abs(x), abs(y)), abs_tol)
    return _python((x == y) | (near & np.isfinite(x) & np.isfinite(y)))


@implements(math.fsum)
def fsum(numbers: Iterable[Any], /) -> Tracer:
    """Not exactly rounded, but summed as if in twice the precision."""
    total = lost = _double(0.0)
    for number in map(_double, numbers):
        new = total + number
        share = new - total
        lost = lost + ((total - (new - share)) + (number - share))
        total = new
    return _python(np.where(np.isfinite(total), total + lost, total))


# These ask their argument's own methods, which is all that a traced number needs.
for _function in (math.floor, math.ceil, math.trunc, math.prod, np.iterable):
    implements(_function)(_function)
