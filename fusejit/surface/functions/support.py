"""What the NumPy functions share.

Dtypes, memory order and errors follow rules that differ between NumPy's versions, so where it is cheap the
functions ask NumPy itself, on stand-ins for the arrays.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike, NDArray

from fusejit import ops
from fusejit.ir import Value
from fusejit.surface.option_types import Casting, Ints, PlainArray
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import asarray, result_order
from fusejit.tracing.layout import copy_order, dummy
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

T = TypeVar("T")


def traced(x: ArrayLike, dtype: DTypeLike | None = None) -> Tracer:
    return asarray(x, dtype)


def static(option: T) -> T:
    """An argument that decides the shape of the graph, as plain data. The plan is guarded on its value."""
    return cast("T", _plain(option))  # what is traced is annotated with the type that it stands for


def _plain(option: object) -> object:
    if isinstance(option, Number):
        return option.pin()
    if isinstance(option, Tracer):
        return option.forced()
    return type(option)(map(_plain, option)) if type(option) is tuple or type(option) is list else option


def one_axis(axis: int, ndim: int) -> int:
    return int(normalize_axis_index(static(axis), ndim))


def some_axes(axis: Ints | None, ndim: int) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(static(axis), ndim)


def along(axis: int, index: object) -> tuple[object, ...]:
    """The key that applies `index` to one axis."""
    return (*[slice(None)] * axis, index)


def dummy_like(x: Tracer | Value) -> NDArray[Any]:
    """Zeros of the same shape and dtype that take no memory."""
    zeros: NDArray[Any] = dummy(x.shape, x.dtype)
    return zeros


def small_like(x: Tracer) -> NDArray[Any]:
    """Zeros with the dtype and memory order of `x`, and no axis longer than two."""
    shape = [min(extent, 2) for extent in x.shape]
    strides, step = [0] * x.ndim, x.dtype.itemsize
    for axis in sorted(range(x.ndim), key=lambda axis: (abs(x.strides[axis]), -axis)):
        if x.strides[axis]:
            strides[axis], step = step, step * max(shape[axis], 1)
    return np.ndarray(shape, x.dtype, np.zeros(step, np.uint8), strides=strides)


def order_of(array: Tracer | PlainArray) -> tuple[int, ...]:
    """Its axes, slowest first."""
    return copy_order(array.shape, array.strides)


def reject(function: Callable[..., object], *args: object, **options: object) -> NoReturn:
    """Raise NumPy's own error for arguments that are known to be bad."""

    def emptied(x: object) -> object:
        if type(x) is tuple or type(x) is list:
            return type(x)(map(emptied, x))
        return dummy_like(x) if isinstance(x, Tracer) else static(x)

    function(*map(emptied, args), **options)
    raise refuse(f"{function.__name__} cannot be compiled with these arguments.")


def new_array(value: Value, order: Sequence[int] | None = None) -> Tracer:
    """An array even if it has no axes."""
    return wrap(value, Kind.ARRAY, order)


def like(value: Value, *operands: Tracer) -> Tracer:
    """A new array in the memory order that a ufunc of `operands` would give."""
    return wrap(value, order=result_order(*operands))


def converted(x: Tracer, dtype: DTypeLike) -> Tracer:
    return x if x.dtype == dtype else like(ops.cast(x.value, dtype), x)


def inexact(x: ArrayLike) -> Tracer:
    x = traced(x)
    return x if ops.is_differentiable(x.dtype) else converted(x, np.float64)


def deliver(result: Tracer, out: Tracer | tuple[Tracer] | None, casting: Casting = "unsafe") -> Tracer:
    """Honour an `out` argument."""
    if isinstance(out, tuple):
        (out,) = out
    if out is None:
        return result
    if written(out).shape != result.shape:
        raise ValueError(f"the output array has shape {out.shape}, but the result has shape {result.shape}")
    tnp.copyto(out, result, casting=casting)
    return out


def require(condition: ArrayLike | Value, error: type[Exception], message: str) -> None:
    """On every call, raise unless `condition` holds everywhere."""
    value = condition if isinstance(condition, Value) else traced(condition).value
    active_trace().require(value, lambda: error(message))


def needs_rule(*values: Value) -> bool:
    """Whether a host call will not do: in a loop's body, or under a gradient."""
    scopes = active_trace().scopes
    return not scopes.can_force or any(map(scopes.is_differentiated, values))


def only_defaults(function: str, **given: bool) -> None:
    """Refuse each named option that is true."""
    for option, is_given in given.items():
        if is_given:
            raise refuse(f"{function} cannot be compiled with this {option}=.")


def written(target: object) -> Tracer:
    """An array that a function is about to write to."""
    if not isinstance(target, Tracer):
        raise refuse("a traced value is written to an array that the function neither created nor received.")
    return target
