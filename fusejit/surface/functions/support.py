"""What the NumPy functions share.

Dtypes, memory order and errors follow rules that differ between NumPy's versions, so where it is cheap the
functions ask NumPy itself, on stand-ins for the arrays.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fusejit import ops
from fusejit.ir import Value
from fusejit.tracing.conversion import asarray, result_order
from fusejit.tracing.layout import copy_order, dummy
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

# A tracer, or whatever converts to one. NumPy's stubs know nothing of tracers, so it cannot be narrower.
Traced: TypeAlias = Any


def traced(x: Any, dtype: Any = None) -> Traced:
    return asarray(x, dtype)


def static(option: Any) -> Any:
    """An argument that decides the shape of the graph, as plain data. The plan is guarded on its value."""
    if isinstance(option, Number):
        return option.pin()
    if isinstance(option, Tracer):
        return option.forced()
    return type(option)(map(static, option)) if type(option) in (tuple, list) else option


def one_axis(axis: Any, ndim: int) -> int:
    return int(normalize_axis_index(static(axis), ndim))


def some_axes(axis: Any, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(static(axis), ndim)


def along(axis: int, index: Any) -> tuple[Any, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def dummy_like(x: Traced) -> Any:
    """Zeros of the same shape and dtype that take no memory."""
    return dummy(x.shape, x.dtype)


def small_like(x: Traced) -> Any:
    """Zeros with the dtype and memory order of `x`, and no axis longer than two."""
    shape = [min(extent, 2) for extent in x.shape]
    strides, step = [0] * x.ndim, x.dtype.itemsize
    for axis in sorted(range(x.ndim), key=lambda axis: (abs(x.strides[axis]), -axis)):
        if x.strides[axis]:
            strides[axis], step = step, step * max(shape[axis], 1)
    return np.ndarray(shape, x.dtype, np.zeros(step, np.uint8), strides=strides)


def order_of(array: Any) -> tuple[int, ...]:
    """Its axes, slowest first."""
    return copy_order(array.shape, array.strides)


def reject(function: Callable[..., Any], *args: Any, **options: Any) -> NoReturn:
    """Raise NumPy's own error for arguments that are known to be bad."""

    def emptied(x: Any) -> Any:
        if type(x) in (tuple, list):
            return type(x)(map(emptied, x))
        return dummy_like(x) if isinstance(x, Tracer) else static(x)

    function(*emptied(args), **options)
    raise refuse(f"{function.__name__} cannot be compiled with these arguments.")


def new_array(value: Value, order: Any = None) -> Traced:
    """An array even if it has no axes."""
    return wrap(value, Kind.ARRAY, order)


def like(value: Value, *operands: Traced) -> Traced:
    """A new array in the memory order that a ufunc of `operands` would give."""
    return wrap(value, order=result_order(*operands))


def converted(x: Traced, dtype: Any) -> Traced:
    return x if x.dtype == dtype else like(ops.cast(x.value, dtype), x)


def inexact(x: Any) -> Traced:
    x = traced(x)
    return x if ops.is_differentiable(x.dtype) else converted(x, np.float64)


def deliver(result: Traced, out: Any, casting: Any = "unsafe") -> Traced:
    """Honour an `out` argument."""
    if type(out) is tuple:
        (out,) = out
    if out is None:
        return result
    if written(out).shape != result.shape:
        raise ValueError(f"the output array has shape {out.shape}, but the result has shape {result.shape}")
    np.copyto(out, result, casting=casting)  # type: ignore[arg-type, unused-ignore]
    return out


def require(condition: Traced, error: type[Exception], message: str) -> None:
    """On every call, raise unless `condition` holds everywhere."""
    value = condition if isinstance(condition, Value) else traced(condition).value
    active_trace().require(value, lambda: error(message))


def only_defaults(function: str, **given: bool) -> None:
    """Refuse each named option that is true."""
    for option, is_given in given.items():
        if is_given:
            raise refuse(f"{function} cannot be compiled with this {option}=.")


def written(target: Any) -> Traced:
    """An array that a function is about to write to."""
    if not isinstance(target, Tracer):
        raise refuse("a traced value is written to an array that the function neither created nor received.")
    return target
