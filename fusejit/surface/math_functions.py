"""The `math` module on traced numbers: Python floats out, and Python's exceptions."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import SupportsFloat

import numpy as np

from fusejit import ops
from fusejit.ir import apply_many
from fusejit.ops.exact_sum import ExactSum, SumStatus
from fusejit.ops.sources import INDEX
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import example_of, python_float, value_of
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
# An infinite result of finite operands is an overflow where these hold of the first, and else a pole.
OVERFLOWS: dict[str, Callable[[Tracer], Tracer | bool]] = {
    **dict.fromkeys(("exp", "exp2", "expm1", "sinh", "cosh"), lambda x: True),
    "pow": lambda x: x != 0,
    "lgamma": lambda x: x > 0,
}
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
FSUM_ERRORS: dict[SumStatus, Callable[[], Exception]] = {
    SumStatus.OVERFLOW: lambda: OverflowError("intermediate overflow in fsum"),
    SumStatus.OPPOSITE_INFINITIES: lambda: ValueError("-inf + inf in fsum"),
}


def _register(name: str, on_values: Callable[..., Tracer]) -> None:
    real = getattr(math, name)

    def implementation(*numbers: SupportsFloat) -> object:
        if not any(type(number) is Tracer for number in numbers):
            return on_host(real, *numbers)
        real(*[0.5 + (name == "acosh")] * len(numbers))  # Python's own error for the wrong number of them
        return on_values(*map(_double, numbers))

    implements(real)(implementation)


def _double(number: SupportsFloat) -> Tracer:
    converted = python_float(number) if type(number) is Tracer else number
    return wrap(value_of(converted, np.dtype(float)))


def _primitive(name: str, *operands: Tracer) -> Tracer:
    op, values = PRIMITIVES.get(name, name), [operand.value for operand in operands]
    result: Tracer = getattr(np, op)(*operands) if hasattr(np, op) else wrap(ops.ELEMENTWISE[op](*values))
    if name not in NEVER_RAISING:
        _require_in_range(name, result, operands)
    return _python(tnp.where(tnp.isinf(operands[0]), math.inf, result) if name == "lgamma" else result)


def _require_in_range(name: str, result: Tracer, operands: Sequence[Tracer]) -> None:
    """CPython's rule: NaN from no NaN, or infinity from finite operands, is an error."""
    any_nan = functools.reduce(operator.or_, [tnp.isnan(x) for x in operands])
    all_finite = functools.reduce(operator.and_, [tnp.isfinite(x) for x in operands])
    blows_up = tnp.isinf(result) & all_finite
    trace = active_trace()
    if name in OVERFLOWS:
        overflows = blows_up & OVERFLOWS[name](operands[0])
        trace.require((~overflows).value, lambda: OverflowError("math range error"))
    outside = blows_up | tnp.isnan(result) & ~any_nan
    trace.require((~outside).value, lambda: ValueError("math domain error"))


def _python(number: Tracer) -> Tracer:
    return wrap(number.value, Kind.PYTHON)


def _test(ufunc: np.ufunc, x: Tracer) -> Tracer:
    return _python(ufunc(x))


def _log(x: Tracer, base: Tracer | None = None) -> Tracer:
    return _primitive("log", x) if base is None else _primitive("log", x) / _primitive("log", base)


def _hypot(*coordinates: Tracer) -> Tracer:
    """In halves, so that the error grows with the logarithm of their number."""
    half = len(coordinates) // 2
    if not half:
        return _python(abs(coordinates[0]))
    return _python(tnp.hypot(_hypot(*coordinates[:half]), _hypot(*coordinates[half:])))


for _name in PRIMITIVES:
    _register(_name, functools.partial(_primitive, _name))
for _name in ("isnan", "isinf", "isfinite"):
    _register(_name, functools.partial(_test, getattr(np, _name)))
_register("log", _log)
_register("hypot", _hypot)


@implements(math.dist)
def dist(p: Iterable[SupportsFloat], q: Iterable[SupportsFloat], /) -> Tracer | float:
    first, second = list(p), list(q)
    if len(first) != len(second):
        raise ValueError("both points must have the same number of dimensions")
    return _hypot(*[_double(a) - _double(b) for a, b in zip(first, second, strict=True)]) if first else 0.0


@implements(math.isclose)
def isclose(a: SupportsFloat, b: SupportsFloat, *, rel_tol: float = 1e-9, abs_tol: float = 0.0) -> Tracer:
    if rel_tol < 0 or abs_tol < 0:
        raise ValueError("tolerances must be non-negative")
    x, y = _double(a), _double(b)
    near = abs(x - y) <= tnp.maximum(rel_tol * tnp.maximum(abs(x), abs(y)), abs_tol)
    return _python((x == y) | (near & tnp.isfinite(x) & tnp.isfinite(y)))


@implements(math.fsum)
def fsum(numbers: Iterable[SupportsFloat], /) -> Tracer:
    is_vector = isinstance(numbers, Tracer) and numbers.ndim == 1
    terms = value_of(numbers if is_vector else [*map(_double, numbers)], np.float64)
    total, status = apply_many(ExactSum(), terms)
    for fault, make_error in FSUM_ERRORS.items():
        active_trace().require(ops.ufuncs.not_equal(status, int(fault)), make_error)
    return wrap(total, Kind.PYTHON)


def _integer(number: object) -> Tracer:
    operator.index(example_of(number))
    return wrap(value_of(number._whole(np.trunc) if type(number) is Tracer else number, INDEX), Kind.PYTHON)


def _on_integers(real: Callable[..., int], traced: Callable[..., Tracer]) -> None:
    """Outside a loop their values are at hand, and may be of any size."""

    def implementation(*numbers: object) -> object:
        if not any(type(number) is Tracer for number in numbers):
            return on_host(real, *numbers)
        if active_trace().memory.nest is None:
            return real(*numbers)
        return _python(traced(*map(_integer, numbers)))

    implements(real)(implementation)


def _square_root(number: Tracer) -> Tracer:
    active_trace().require(value_of(number) >= 0, lambda: ValueError("isqrt() argument must be nonnegative"))
    root = tnp.sqrt(number).astype(np.uint64)  # of a rounded number, so it may be one too large
    return (root - (root * root > wrap(value_of(number, np.uint64)))).astype(INDEX)


_on_integers(math.gcd, lambda *numbers: functools.reduce(tnp.gcd, map(abs, numbers)))
_on_integers(math.isqrt, _square_root)

# These ask their argument's own methods, which is all that a traced number needs.
for _function in (math.floor, math.ceil, math.trunc, math.prod, np.iterable):
    implements(_function)(_function)
