"""What runs in place of a class, such as `float` or `np.float32`, where traced code calls it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import numpy as np

from fusejit.capture import cupy_names
from fusejit.capture.atoms import NUMPY_SCALARS
from fusejit.capture.bytecode import is_loading_callee
from fusejit.capture.foreign import Trust, is_foreign
from fusejit.capture.library import is_traced, objects_in, varies
from fusejit.tracing.conversion import asarray, python_float
from fusejit.tracing.scalars import Number, on_host
from fusejit.tracing.trace import operation, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

NUMERIC_SCALARS = frozenset(kind for kind in NUMPY_SCALARS if np.dtype(kind).kind in "biufc")


def for_frame(environment: Environment, value: Any, frame: FrameType) -> Any:
    """What to give a frame that is loading `value` by name."""
    converter = _converter(environment, value) if issubclass(type(value), type) else None
    return converter if converter is not None and is_loading_callee(frame) else value


def _converter(environment: Environment, kind: type) -> Callable[..., Any] | None:
    if kind is float or kind is int or kind is complex:
        return partial(_python_number, kind)
    if kind is type or kind is map:
        return partial(_type if kind is type else _map, environment)
    if kind is np.ndarray or cupy_names.is_array_class(kind):
        return partial(_ndarray, environment)
    if kind is np.errstate:
        return _errstate
    if type(kind) is type and kind in NUMERIC_SCALARS:
        return partial(_numpy_scalar, environment, kind)
    return None


@operation
def _python_number(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    if kwargs or not any(map(is_traced, args)):
        return kind(*args, **kwargs)
    if all(type(part) is Number or not is_traced(part) for part in args):
        return on_host(kind, *args)
    if kind is float and len(args) == 1:
        return python_float(args[0])
    if kind is complex and all(np.ndim(part) == 0 for part in args) and len(args) == 1:
        return wrap(asarray(args[0], np.dtype(complex)).value, Kind.PYTHON)
    return kind(*args)


def _errstate(**settings: Any) -> np.errstate:
    if {"raise", "call"} & set(map(str, settings.values())):
        raise refuse(
            "compiled code cannot raise on floating-point errors.", "Test the result with np.isfinite."
        )
    return np.errstate(**settings)


def _type(environment: Environment, /, *args: Any, **kwargs: Any) -> Any:
    if len(args) == 1 and (is_traced(args[0]) or is_foreign(args[0])):
        return environment.substitute(args[0].__class__)
    return type(*args, **kwargs)


def _map(environment: Environment, function: Any, /, *iterables: Any, **options: Any) -> Any:
    converter = _converter(environment, function) if issubclass(type(function), type) else None
    return map(converter or function, *iterables, **options)


def _ndarray(environment: Environment, /, shape: Any, dtype: Any = float, *args: Any, **kwargs: Any) -> Any:
    # With no buffer the contents are arbitrary, and zeros cost nothing to keep in a plan.
    make = np.ndarray if args or set(kwargs) - {"order"} else np.zeros
    return environment.library.proxy(make, Trust.PURE, "np.ndarray")(shape, dtype, *args, **kwargs)


@operation
def _numpy_scalar(environment: Environment, kind: type, /, *args: Any) -> Any:
    if len(args) != 1 or not any(map(varies, objects_in(args[0]))):
        return environment.library.proxy(kind, Trust.PURE, kind.__name__)(*args)
    array: Tracer = asarray(args[0], np.dtype(kind))
    return array if array.ndim else array[()]
