"""What a plan assumes of each input, short of its values."""

from __future__ import annotations

import sys
from collections.abc import Hashable
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from fusejit.ir import DType, Shape

NUMBERS = (float, int, complex)
# A bound method is new at each access, but equal for the same function and the very same object.
_COMPARED_BY_VALUE = (bool, str, bytes, type(None), type(...), MethodType)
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


class Exactly(NamedTuple):
    kind: type
    value: Any


@dataclass(frozen=True, eq=False)
class Identical:
    value: Any

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identical) and self.value is other.value

    def __hash__(self) -> int:
        return id(self.value)


def describe(item: Any) -> Hashable:
    kind = type(item)
    if kind is np.ndarray:
        return ArrayType(kind, item.dtype, item.shape, item.strides, item.flags.aligned, None)
    if kind in NUMBERS or (issubclass(kind, np.generic) and kind is not np.str_):
        return OfType(kind)
    if kind in _COMPARED_BY_VALUE or issubclass(kind, np.dtype | np.str_):
        return Exactly(kind, item)
    if kind in (range, slice) and all(type(part) in (int, type(None)) for part in _bounds(item)):
        return Exactly(kind, _bounds(item))
    if is_device_array(item):
        return ArrayType(kind, item.dtype, item.shape, item.strides, True, item.device.id)
    return OfType(kind) if is_foreign_array(item) else Identical(item)


def _bounds(span: range | slice) -> tuple[Any, ...]:
    return span.start, span.stop, span.step


def is_device_array(item: Any) -> bool:
    return type(item) is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_foreign_array(item: Any) -> bool:
    """An array with rules of its own: masked, labelled, lazy, or another library's."""
    kind = type(item)
    if kind is np.ndarray or issubclass(kind, np.generic) or is_device_array(item):
        return False
    return any(getattr(kind, name, None) is not None for name in _ARRAY_PROTOCOLS)
