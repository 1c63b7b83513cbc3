"""What a plan assumes of each input, short of its values."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Hashable
from types import BuiltinMethodType, MethodType
from typing import Any, NamedTuple

import numpy as np

from fusejit.introspection import module_name
from fusejit.ir import DType, Shape

NUMBERS = (float, int, complex)
_COMPARED_BY_VALUE = (bool, str, bytes, type(None), type(...))
_ARRAY_PROTOCOLS = (
    "__array_ufunc__",
    "__array_function__",
    "__array__",
    "__dlpack__",
    "__cuda_array_interface__",
)


class ArrayType(NamedTuple):
    kind: type
    dtype: DType
    shape: Shape
    strides: tuple[int, ...]
    aligned: bool
    device: int | None  # None for NumPy


class OfType(NamedTuple):
    """Only the type counts: of a Python number, a NumPy scalar or a foreign array."""

    kind: type


class AnyInstance(OfType):
    """An object that a plan uses afresh in every call, so that another of its type will do."""


class Exactly(NamedTuple):
    kind: type
    value: object


class Identical:
    """One object, which this does not keep alive.

    Without a weak reference, another object may come to have its id. The guards then read that one.
    """

    __slots__ = ("id", "kind", "reference")

    def __init__(self, value: object) -> None:
        self.id, self.kind = id(value), type(value)
        self.reference = weakref.ref(value) if self.kind.__weakrefoffset__ else None

    @property
    def value(self) -> object:
        return self.reference and self.reference()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Identical):
            return False
        return self.id == other.id and self.kind is other.kind and self.value is other.value

    def __hash__(self) -> int:
        return self.id


class Bound(NamedTuple):
    """A bound method, which is a new object at each access."""

    function: Identical | str
    owner: Identical


def describe(item: Any) -> Hashable:
    kind = type(item)
    if kind is np.ndarray:
        return ArrayType(kind, item.dtype, item.shape, item.strides, item.flags.aligned, None)
    if kind in NUMBERS or (issubclass(kind, np.generic) and kind is not np.str_):
        return OfType(kind)
    if kind in _COMPARED_BY_VALUE or issubclass(kind, np.dtype | np.str_):
        return Exactly(kind, item)
    if kind is MethodType or kind is BuiltinMethodType:
        return Bound(
            Identical(item.__func__) if kind is MethodType else item.__name__, Identical(item.__self__)
        )
    if kind in (range, slice) and all(type(part) in (int, type(None)) for part in _bounds(item)):
        return Exactly(kind, _bounds(item))
    if is_device_array(item):
        return ArrayType(kind, item.dtype, item.shape, item.strides, True, item.device.id)
    is_generator = kind is np.random.Generator or kind is np.random.RandomState
    if is_generator or is_scipy_object(kind) or module_name(kind).startswith("cupy.random."):
        return AnyInstance(kind)
    return OfType(kind) if is_foreign_array(item) else Identical(item)


def is_scipy_object(kind: type) -> bool:
    """Whether this is a class of sparse matrices, factors or interpolants. `SuperLU` names no module."""
    if kind.__name__ == "SuperLU":
        return kind is getattr(sys.modules.get("scipy.sparse.linalg"), "SuperLU", None)
    return module_name(kind).startswith(("scipy.sparse.", "scipy.interpolate.", "cupyx.scipy.sparse."))


def _bounds(span: range | slice) -> tuple[object, ...]:
    return span.start, span.stop, span.step


def is_device_array(item: object) -> bool:
    return type(item) is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_foreign_array(item: object) -> bool:
    """An array with rules of its own: masked, labelled, lazy, or another library's."""
    kind = type(item)
    if kind is np.ndarray or issubclass(kind, np.generic) or is_device_array(item):
        return False
    return any(getattr(kind, name, None) is not None for name in _ARRAY_PROTOCOLS)
