"""The attributes and methods of arrays, on tracers."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import numpy as np

from fusejit.surface import registry, shaping
from fusejit.surface.operations import perform
from fusejit.tracing import conversion
from fusejit.tracing.host import Request
from fusejit.tracing.trace import Function, refuse
from fusejit.tracing.tracer import Kind, Tracer

T = TypeVar("T")

WRITE_FILES = ("dump", "tofile")
CHANGE_THE_OBJECT = ("resize", "setflags")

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


def _attempt(traced: Callable[[], T], plain: Function, array: Tracer, *others: object) -> T:
    return perform(array._trace, traced, Request(plain, (array, *others), {}, "an operation"), is_pure=False)


class Flags:
    """`x.flags`, as far as a tracer knows them."""

    __slots__ = ("_array",)
    _array: Tracer

    def __init__(self, array: Tracer) -> None:
        object.__setattr__(self, "_array", array)

    def __getattr__(self, name: str) -> bool:
        def known() -> bool:
            if name not in _FLAGS:
                raise refuse(f"the flag {name} of a traced array is not known.")
            return _FLAGS[name](self._array)

        return _attempt(known, lambda x: getattr(x.flags, name), self._array)

    def __getitem__(self, name: str) -> bool:
        return self.__getattr__(name.lower())

    def __setattr__(self, name: str, value: object) -> None:
        _attempt(partial(self._set, name, value), lambda x: setattr(x.flags, name, value), self._array)

    def _set(self, name: str, value: object) -> None:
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

    def __iter__(self) -> Iterator[Tracer]:
        return (self._array[index] for index in np.ndindex(self._array.shape))

    def __getitem__(self, key: object) -> object:
        return _attempt(
            lambda: copy.copy(shaping.ravel(self._array)[key]), lambda x, k: x.flat[k], self._array, key
        )

    def __setitem__(self, key: object, value: object) -> None:
        _attempt(
            partial(self._set, key, value),
            lambda x, *pair: x.flat.__setitem__(*pair),
            self._array,
            key,
            value,
        )

    def _set(self, key: object, value: Any) -> None:
        flat = shaping.ravel(self._array)
        shape = flat[key].shape
        if given := conversion.shape_of(value):
            if math.prod(given) not in (1, math.prod(shape)):
                raise refuse("an assignment through .flat that repeats or drops values cannot be compiled.")
            value = shaping.reshape(value, shape if math.prod(given) > 1 else ())
        flat[key] = value
        if flat.storage is not self._array.storage:
            self._array[...] = shaping.reshape(flat, self._array.shape)


def _set_flags(x: Any, write: object) -> None:
    Flags(x).writeable = write


def _transpose(x: Tracer) -> Tracer:
    return shaping.transpose(x)


def _matrix_transpose(x: Tracer) -> Tracer:
    if x.ndim < 2:
        raise ValueError("matrix transpose with ndim < 2 is undefined")
    return shaping.transpose(x, (*range(x.ndim - 2), -1, -2))


def _device(x: Tracer) -> str:
    if x._trace.on_device:
        raise refuse("the attribute .device of a traced CuPy array cannot be compiled.")
    return "cpu"


_PROPERTIES: dict[str, Callable[[Tracer], object]] = {
    "real": shaping.real,
    "imag": shaping.imag,
    "T": _transpose,
    "mT": _matrix_transpose,
    "flags": Flags,
    "flat": Flat,
    "device": _device,
}


def set_attribute(x: Tracer, name: str, shape: Any) -> None:
    """Only `.shape` can be set."""
    view = shaping.reshape(x, shape)
    if view.storage is not x.storage or x.storage.input is not None:
        raise refuse("this assignment to .shape cannot be compiled.", "Use reshape.")
    x.become(view)


def get_attribute(x: Tracer, name: str) -> object:
    if name in _PROPERTIES:
        return _PROPERTIES[name](x)
    if callable(getattr(x.python_type, name)):
        return lambda *args, **kwargs: _call_method(x, name, args, kwargs)
    if x.kind is not Kind.ARRAY:
        return getattr(x.forced(), name)
    if x.concrete is None:
        raise refuse(f"the attribute .{name} of a traced array cannot be compiled.")
    return getattr(x.storage.lend(x.concrete), name)


def _call_method(x: Tracer, name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
    if x.kind is not Kind.ARRAY and not hasattr(np.ndarray, name):
        return getattr(x.forced(), name)(*args, **kwargs)
    plain, label, args = getattr(x.python_type, name), f"the array method .{name}()", (x, *args)
    if name in WRITE_FILES:
        return x._trace.environment.call_unknown(plain, args, kwargs, label)
    if name == "setflags":  # on a real array it would mark that one view, and not the tracer
        traced: Callable[[], object] = partial(_set_flags, *args, **kwargs)
    else:
        rule = registry.METHODS.get(name)
        traced = partial(registry.call_implementation, rule, getattr(np.ndarray, name), label, args, kwargs)
    return perform(
        x._trace, traced, Request(plain, args, kwargs, label), is_pure=name not in CHANGE_THE_OBJECT
    )
