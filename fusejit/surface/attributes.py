"""The attributes and methods of arrays, on tracers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusejit.surface import registry, shaping
from fusejit.tracing import conversion
from fusejit.tracing.trace import operation, refuse
from fusejit.tracing.tracer import Kind, Tracer

_FLAGS: dict[str, Callable[[Tracer], bool]] = {
    "c_contiguous": shaping.is_c_contiguous,
    "contiguous": shaping.is_c_contiguous,
    "c": shaping.is_c_contiguous,
    "f_contiguous": shaping.is_f_contiguous,
    "fortran": shaping.is_f_contiguous,
    "f": shaping.is_f_contiguous,
    "writeable": lambda x: x.writeable,
    "w": lambda x: x.writeable,
}


class Flags:
    """`x.flags`, as far as a tracer knows them."""

    __slots__ = ("_array",)
    _array: Tracer

    def __init__(self, array: Tracer) -> None:
        object.__setattr__(self, "_array", array)

    def __getattr__(self, name: str) -> bool:
        if name not in _FLAGS:
            raise refuse(f"the flag {name} of a traced array is not known.")
        return _FLAGS[name](self._array)

    def __getitem__(self, name: str) -> bool:
        return self.__getattr__(name.lower())

    def __setattr__(self, name: str, value: Any) -> None:
        array = self._array
        if _FLAGS.get(name) is not _FLAGS["writeable"] or value or array.storage.input is not None:
            raise refuse(f"setting the flag {name} of this array cannot be compiled.")
        array.frozen = True


class Flat:
    """`x.flat`, for indexing and for one pass of iteration."""

    def __init__(self, array: Tracer) -> None:
        self._array = array

    def __len__(self) -> int:
        return self._array.size

    def __iter__(self) -> Iterator[Any]:
        return (self._array[index] for index in np.ndindex(self._array.shape))

    def __getitem__(self, key: Any) -> Any:
        return copy.copy(shaping.ravel(self._array)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        flat = shaping.ravel(self._array)
        shape = flat[key].shape
        if given := conversion.shape_of(value):
            if math.prod(given) not in (1, math.prod(shape)):
                raise refuse("an assignment through .flat that repeats or drops values cannot be compiled.")
            value = shaping.reshape(value, shape if math.prod(given) > 1 else ())
        flat[key] = value
        if flat.storage is not self._array.storage:
            self._array[...] = shaping.reshape(flat, self._array.shape)


def _set_flags(x: Tracer, write: bool) -> None:
    Flags(x).writeable = write


def _transpose(x: Tracer) -> Tracer:
    return shaping.transpose(x)


def _matrix_transpose(x: Tracer) -> Tracer:
    if x.ndim < 2:
        raise ValueError("matrix transpose with ndim < 2 is undefined")
    return shaping.transpose(x, (*range(x.ndim - 2), -1, -2))


def _device(x: Tracer) -> str:
    if x.storage.trace.on_device:
        raise refuse("the attribute .device of a traced CuPy array cannot be compiled.")
    return "cpu"


_PROPERTIES: dict[str, Callable[[Tracer], Any]] = {
    "T": _transpose,
    "mT": _matrix_transpose,
    "flags": Flags,
    "flat": Flat,
    "device": _device,
}


def get_attribute(x: Tracer, name: str) -> Any:
    # NumPy probes for protocols such as __array_interface__, which a tracer must not seem to have.
    if name.startswith("_") or not hasattr(x.python_type, name):
        raise AttributeError(f"'{x.python_type.__name__}' object has no attribute '{name}'")
    if name in _PROPERTIES:
        return _PROPERTIES[name](x)
    if callable(getattr(x.python_type, name)):
        return lambda *args, **kwargs: _call_method(x, name, args, kwargs)
    if x.kind is not Kind.ARRAY:
        return getattr(x.forced(), name)
    if x.concrete is None:
        raise refuse(f"the attribute .{name} of a traced array cannot be compiled.")
    return getattr(x.storage.lend(x.concrete), name)


@operation
def _call_method(x: Tracer, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if x.kind is not Kind.ARRAY and not hasattr(np.ndarray, name):
        return getattr(x.forced(), name)(*args, **kwargs)
    if name == "setflags":  # on a real array it would mark that one view, and not the tracer
        return _set_flags(x, *args, **kwargs)
    plain = getattr(np.ndarray, name)
    return registry.call_implementation(
        registry.METHODS.get(name), plain, f"the array method .{name}()", (x, *args), kwargs
    )
