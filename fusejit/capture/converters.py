"""What runs in place of a class, such as `float` or `np.float32`, where traced code calls it."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

import numpy as np

from fusejit.capture import cupy_names
from fusejit.capture.bytecode import is_loading_callee
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Trust, is_foreign
from fusejit.capture.messages import Message
from fusejit.rolling import numbers as rolling_numbers
from fusejit.rolling.letters import Letter
from fusejit.rolling.mixed import for_each_type, number_type
from fusejit.tracing.atoms import NUMPY_SCALARS
from fusejit.tracing.conversion import asarray, is_traced, objects_in, python_float, varies
from fusejit.tracing.scalars import Number, on_host
from fusejit.tracing.trace import active_trace, operation
from fusejit.tracing.tracer import Kind, Tracer, wrap

NUMERIC_SCALARS = frozenset(kind for kind in NUMPY_SCALARS if np.dtype(kind).kind in "biufc")


def for_frame(environment: Environment, value: Any, frame: FrameType) -> object:
    """What to give a frame that is loading `value` by name."""
    if type(value) is Message:
        value.expect_call(frame)
    converter = _converter(environment, value) if issubclass(type(value), type) else None
    if converter is None or not is_loading_callee(frame):
        return value
    return converter if environment.trace.memory.nest is None else partial(for_each_type, converter)


def _converter(environment: Environment, kind: type) -> Callable[..., object] | None:
    if kind is float or kind is int or kind is complex or (kind is bool and environment.trace.memory.nest):
        return partial(_python_number, kind)
    if kind is type or kind is map:
        return partial(_type if kind is type else _map, environment)
    if kind is np.ndarray or cupy_names.is_array_class(kind):
        return partial(_ndarray, environment)
    if kind is bytes or kind is bytearray or kind is memoryview:
        return partial(_buffer, environment, kind)
    if type(kind) is type and (kind in NUMERIC_SCALARS or kind is np.datetime64):
        return partial(_numpy_scalar, environment, kind)
    return None


@operation
def _python_number(kind: type, /, *args: Any, **kwargs: object) -> object:
    if kwargs or not any(map(varies, args)):
        return kind(*args, **kwargs)
    if all(type(part) is Number or not is_traced(part) for part in args):
        return on_host(kind, *args)
    is_rolled = active_trace().memory.nest is not None and all(map(number_type, args))
    if is_rolled and (number := rolling_numbers.converted(kind, args)) is not None:
        return number
    if kind is float and len(args) == 1:
        return python_float(args[0])
    if kind is complex and all(np.ndim(part) == 0 for part in args) and len(args) == 1:
        return wrap(asarray(args[0], np.dtype(complex)).value, Kind.PYTHON)
    return kind(*args)


def _buffer(environment: Environment, kind: type, /, *args: object, **kwargs: object) -> object:
    """Only a real array has memory to show."""
    if any(is_traced(part) and type(part) is not Number for part in args) or any(map(is_foreign, args)):
        return environment.call_unknown(kind, args, kwargs, kind.__name__)
    return kind(*args, **kwargs)


def _type(environment: Environment, /, *args: Any, **kwargs: object) -> object:
    if len(args) == 1 and (is_traced(args[0]) or is_foreign(args[0]) or type(args[0]) is Letter):
        return environment.substitute(args[0].__class__)
    return type(*args, **kwargs)


def _map(environment: Environment, function: Any, /, *iterables: Any, **options: Any) -> object:
    converter = _converter(environment, function) if issubclass(type(function), type) else None
    return map(converter or function, *iterables, **options)


def _ndarray(
    environment: Environment, /, shape: object, dtype: object = float, *args: object, **kwargs: object
) -> object:
    # With no buffer the contents are arbitrary, and zeros cost nothing to keep in a plan.
    make = np.ndarray if args or set(kwargs) - {"order"} else np.zeros
    return environment.proxy(make, Trust.PURE, "np.ndarray")(shape, dtype, *args, **kwargs)


@operation
def _numpy_scalar(environment: Environment, kind: type, /, *args: object) -> object:
    if len(args) != 1 or kind is np.datetime64 or not any(map(varies, objects_in(args[0]))):
        return environment.proxy(kind, Trust.PURE, kind.__name__)(*args)
    array: Tracer = asarray(args[0], np.dtype(kind))
    return array if array.ndim else array[()]
