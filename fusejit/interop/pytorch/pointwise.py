"""The values and gradients of PyTorch's elementwise operations, written in NumPy's."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fusejit import ops
from fusejit.interop.pytorch.probes import Probe
from fusejit.ir import DType, Value, apply
from fusejit.regions.rules import StopGradient
from fusejit.surface.functions.selection import Selection, is_lazy
from fusejit.tracing.conversion import asarray, is_python_number, value_of
from fusejit.tracing.layout import copy_order
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

# A tensor is a tracer of kind ARRAY. Any other operand counts as a Python number, as it does for PyTorch.
TensorOrNumber: TypeAlias = Tracer | Number | np.generic | complex
Rule: TypeAlias = Callable[..., object]  # of a probe, and then the call's arguments

FLOAT32 = np.dtype(np.float32)


def call(function: Callable[..., object], *args: object, **options: object) -> Tracer:
    """A NumPy function on tracers, of which its stubs know nothing."""
    return asarray(function(*args, **options))


def each(x: Tracer, function: Callable[[Value], Value]) -> Tracer:
    """An elementwise function of graph values. A selection by a mask stays lazy."""
    if isinstance(x, Selection) and is_lazy(x):
        return Selection(each(x.whole, function), x.mask, x.axis)
    return wrap(function(x.value), x.kind, copy_order(x.shape, x.strides))


def stopped(x: Tracer) -> Tracer:
    return each(x, functools.partial(apply, StopGradient())) if ops.is_differentiable(x.dtype) else x


def converted(x: TensorOrNumber, dtype: DType) -> Tracer:
    """Unlike NumPy, PyTorch wraps a Python integer that the dtype cannot hold."""
    if isinstance(x, Tracer):
        x = x if x.kind is Kind.ARRAY else wrap(x.value, Kind.ARRAY)
        return x if x.dtype == dtype else each(x, lambda value: ops.cast(value, dtype))
    return wrap(ops.cast(value_of(x), dtype), Kind.ARRAY)


def working_dtype(dtype: DType) -> DType:
    """An operation on 16-bit floats is rounded once."""
    return FLOAT32 if ops.is_float(dtype) and dtype.itemsize == 2 else dtype


def widened(x: TensorOrNumber, dtype: DType) -> Tracer:
    return converted(converted(x, dtype), working_dtype(dtype))


def promoting(function: Callable[..., object], count: int) -> Rule:
    """`function` of `count` operands, in the dtype of the result."""

    def unary(probe: Probe, x: Tracer) -> object:
        return function(widened(x, probe.dtype))

    def binary(probe: Probe, x: TensorOrNumber, other: TensorOrNumber) -> object:
        return function(widened(x, probe.dtype), widened(other, probe.dtype))

    return unary if count == 1 else binary


def comparing(function: Callable[..., object]) -> Rule:
    return lambda probe, x, other: function(converted(x, probe.promoted), converted(other, probe.promoted))


def as_given(function: Callable[..., object], count: int = 1) -> Rule:
    return (lambda probe, x: function(x)) if count == 1 else (lambda probe, x, other: function(x, other))


def _is_number(x: TensorOrNumber) -> bool:
    return not (isinstance(x, Tracer) and x.kind is Kind.ARRAY)


def _factor(x: TensorOrNumber, dtype: DType) -> Tracer:
    """A single number is not rounded to 16 bits first."""
    return converted(x, working_dtype(dtype)) if _is_number(x) or not np.ndim(x) else widened(x, dtype)


def _multiply(probe: Probe, x: TensorOrNumber, other: TensorOrNumber) -> Tracer:
    x, other = (other, x) if _is_number(x) else (x, other)
    return widened(x, probe.dtype) * _factor(other, probe.dtype)


def _divide(probe: Probe, x: TensorOrNumber, other: TensorOrNumber) -> Tracer:
    if _is_number(x):
        reciprocal = probe._replace(result=probe.args[1].reciprocal()).dtype  # type: ignore[attr-defined]
        return _multiply(probe, converted(1 / widened(other, reciprocal), reciprocal), x)
    return widened(x, probe.dtype) / _factor(other, probe.dtype)


def _checked(divisor: Tracer) -> Tracer:
    if divisor.dtype.kind in "iu":
        active_trace().require((divisor != 0).value, lambda: RuntimeError("ZeroDivisionError"))
    return divisor


def _floor_divide(probe: Probe, x: TensorOrNumber, other: TensorOrNumber) -> Tracer:
    return widened(x, probe.dtype) // _checked(_factor(other, probe.dtype))


def _remainder(x: Tracer, other: Tracer) -> Tracer:
    """A zero keeps the sign of `x`, where NumPy's takes that of `other`."""
    if not ops.is_float(x.dtype):
        return x % _checked(other)
    rest = call(np.fmod, x, other)
    return call(np.where, (rest != 0) & ((rest < 0) != (other < 0)), rest + other, rest)


def _tied_to(x: Tracer, result: Tracer) -> Tracer:
    """A constant such as `x ** 0` still has a gradient, which is zero."""
    if is_lazy(result) or not isinstance(result.value.op, ops.Const):
        return result
    return call(np.where, (x == x) | (x != x), result, x)


def _power(probe: Probe, x: TensorOrNumber, exponent: TensorOrNumber) -> Tracer:
    base, dtype = widened(x, probe.dtype), probe.dtype
    if is_python_number(exponent) and working_dtype(dtype) == dtype and dtype.kind in "fc":
        return _tied_to(base, base**exponent)  # as a number, a square or a root takes the short way
    power = widened(exponent, dtype)
    if dtype.kind != "i" or _is_number(exponent):
        return _tied_to(base, base**power)
    # The reciprocal of an integer is rounded towards zero.
    is_negative = power < 0
    whole = base ** call(np.where, is_negative, power & 1, power)
    return call(np.where, is_negative & (base != 1) & (base != -1), 0, whole)


def _clamp(
    probe: Probe, x: Tracer, min: TensorOrNumber | None = None, max: TensorOrNumber | None = None
) -> Tracer:
    """An element that lies on a bound keeps its whole gradient."""
    x = widened(x, probe.dtype)
    if isinstance(min, Tracer) and isinstance(max, Tracer):
        min = call(np.where, min < max, min, stopped(min))
    for bound, is_inside, pick in ((min, operator.ge, np.maximum), (max, operator.le, np.minimum)):
        if bound is not None:
            limit = widened(bound, probe.dtype)
            x = call(np.where, is_inside(x, limit), x, call(pick, stopped(x), limit))
    return x


def _where(probe: Probe, x: Tracer, condition: Tracer, other: TensorOrNumber) -> Tracer:
    return call(np.where, condition, converted(x, probe.dtype), converted(other, probe.dtype))


def _masked_fill(probe: Probe, x: Tracer, mask: Tracer, value: TensorOrNumber) -> Tracer:
    return call(np.where, mask, converted(value, probe.dtype), x)


def _sigmoid(x: Tracer) -> Tracer:
    return 1 / (1 + call(np.exp, -x)) if x.dtype.kind == "c" else _primitive("expit", x)


def _primitive(name: str, x: Tracer) -> Tracer:
    """For the special functions, which SciPy need not be installed to name."""
    return each(x, functools.partial(apply, ops.ELEMENTWISE[name]))


def _sign(x: Tracer) -> Tracer:
    return x.copy("K") if x.dtype == bool else call(np.where, x != x, 0, call(np.sign, x))


def _rounding(ufunc: np.ufunc) -> Rule:
    return promoting(lambda x: call(ufunc, x) if ops.is_float(x.dtype) else x.astype(x.dtype), 1)


def _round(probe: Probe, x: Tracer, *, decimals: int = 0) -> Tracer:
    return (
        call(np.round, widened(x, probe.dtype), decimals) if x.dtype.kind not in "iu" else x.astype(x.dtype)
    )


_UNARY = "exp exp2 expm1 log log2 log10 log1p sqrt square sin cos tan sinh cosh tanh negative"
_INVERSE = "sin cos tan sinh cosh tanh"
_BINARY = "add subtract maximum minimum hypot logaddexp arctan2 bitwise_and bitwise_or bitwise_xor"
_COMPARISONS = {"eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal"}
_COMPARISONS |= {"gt": "greater", "ge": "greater_equal"}

POINTWISE: dict[str, Rule] = {
    **{name: promoting(getattr(np, name), 1) for name in _UNARY.split()},
    **{f"a{name}": promoting(getattr(np, f"arc{name}"), 1) for name in _INVERSE.split()},
    **{name: promoting(getattr(np, name), 2) for name in _BINARY.split()},
    **{name: comparing(getattr(np, ufunc)) for name, ufunc in _COMPARISONS.items()},
    **{name: as_given(getattr(np, name)) for name in ("abs", "isnan", "isinf", "isfinite", "logical_not")},
    **{f"logical_{name}": as_given(getattr(np, f"logical_{name}"), 2) for name in ("and", "or", "xor")},
    **{name: _rounding(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    **{name: promoting(functools.partial(_primitive, name), 1) for name in ("erf", "erfc")},
    "bitwise_not": promoting(np.invert, 1),
    "bitwise_left_shift": promoting(np.left_shift, 2),
    "bitwise_right_shift": promoting(np.right_shift, 2),
    "reciprocal": promoting(lambda x: 1 / x, 1),
    "rsqrt": promoting(lambda x: 1 / call(np.sqrt, x), 1),
    "relu": promoting(lambda x: call(np.where, x <= 0, 0, x), 1),
    "sigmoid": promoting(_sigmoid, 1),
    "sign": promoting(_sign, 1),
    "round": _round,
    "mul": _multiply,
    "div": _divide,
    "floor_divide": _floor_divide,
    "remainder": promoting(_remainder, 2),
    "fmod": promoting(lambda x, other: call(np.fmod, x, _checked(other)), 2),
    "pow": _power,
    "clamp": _clamp,
    "clamp_min": lambda probe, x, min: _clamp(probe, x, min=min),
    "clamp_max": lambda probe, x, max: _clamp(probe, x, max=max),
    "where": _where,
    "masked_fill": _masked_fill,
}
_SYNONYMS = {"absolute": "abs", "neg": "negative", "sub": "subtract", "multiply": "mul", "clip": "clamp"}
_SYNONYMS |= {"divide": "div", "true_divide": "div", "atan2": "arctan2"}
_SYNONYMS |= {f"arc{name}": f"a{name}" for name in _INVERSE.split()}
# For complex numbers NumPy lacks these, or takes the other side of a branch cut.
REAL_ONLY = ("asin", "arcsin", "acos", "arccos", "logaddexp", "logsumexp")
POINTWISE |= {name: POINTWISE[same] for name, same in _SYNONYMS.items()}
