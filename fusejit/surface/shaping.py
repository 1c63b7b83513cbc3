"""Views and copies of tracers, with NumPy's aliasing and memory order."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from fusejit import ops
from fusejit.ir import Shape
from fusejit.ops import boxes
from fusejit.surface.option_types import Casting, Ints
from fusejit.surface.registry import implements
from fusejit.surface.subscripts import assigned_value
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing import conversion
from fusejit.tracing.conversion import asarray, checked_dtype, python_float, shape_of, value_of
from fusejit.tracing.layout import (
    Order,
    copy_order,
    elementwise_order,
    is_contiguous,
    permuted,
    reshaped_strides,
)
from fusejit.tracing.lenses import ComplexPart, Diagonal, Reinterpreted, Reshaped, Sliced, Stretched
from fusejit.tracing.scalars import Number, pinned
from fusejit.tracing.trace import operation, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap, wrap_concrete


def _sizes(sizes: Any) -> Any:
    """Plain integers for a shape or for axes, which may be traced."""
    if sizes is None or (not isinstance(sizes, tuple | list | range) and np.ndim(sizes) == 0):
        return None if sizes is None else operator.index(sizes)
    return tuple(map(operator.index, sizes))


def _is_scalar(x: object) -> bool:
    return type(x) is Number or (isinstance(x, Tracer) and x.kind is not Kind.ARRAY)


def _like(x: object, result: Tracer) -> Tracer:
    """NumPy's scalar methods give scalars back."""
    return wrap(result.value) if _is_scalar(x) and not result.shape else result


def is_c_contiguous(x: Tracer) -> bool:
    return is_contiguous(x.shape, x.strides, x.itemsize)


def is_f_contiguous(x: Tracer) -> bool:
    return is_contiguous(x.shape[::-1], x.strides[::-1], x.itemsize)


def _letter(x: Tracer, order: str | None, default: str) -> str:
    letter = default if order is None else order.upper()
    if letter not in ("C", "F", "A", "K"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter == "A":
        return "F" if is_f_contiguous(x) and not is_c_contiguous(x) else "C"
    return letter


def _order(x: Tracer, order: str | None, default: str) -> Order:
    letter = _letter(x, order, default)
    if letter == "K":
        return copy_order(x.shape, x.strides)
    return tuple(range(x.ndim))[:: -1 if letter == "F" else 1]


@implements(np.transpose)
def transpose(a: ArrayLike, axes: Ints | None = None) -> Tracer:
    x, axes = asarray(a), _sizes(axes)
    x.example().transpose(axes)
    order = tuple(reversed(range(x.ndim))) if axes is None else normalize_axis_tuple(axes, x.ndim)
    window = Sliced(boxes.whole(x.shape), order)
    return _like(a, x.through(window, window.shape, permuted(x.strides, order)))


@implements(method="transpose")
def _transpose_method(x: Tracer, *axes: Any) -> Tracer:
    return transpose(x, axes[0] if len(axes) == 1 else axes or None)


@implements(np.reshape)
def reshape(
    a: ArrayLike,
    shape: Ints | None = None,
    order: str | None = "C",
    *,
    newshape: Ints | None = None,
    copy: bool | None = None,
) -> Tracer:
    x = asarray(a)
    letter = _letter(x, order, "C")
    target = x.example().reshape(_sizes(newshape if shape is None else shape), order=letter).shape
    if letter == "F":
        return transpose(reshape(transpose(x), target[::-1], copy=copy))
    strides = reshaped_strides(x.shape, x.strides, target, x.itemsize)
    if strides is None and copy is False:
        raise ValueError("Unable to avoid creating a copy while reshaping.")
    if strides is None or copy:
        return reshape(_copied(x, tuple(range(x.ndim))), target)
    return _like(a, x.through(_unit_axes(x.shape, target) or Reshaped(target), target, strides))


def _unit_axes(shape: Shape, target: Shape) -> Sliced | None:
    """A reshape that only adds and drops axes of length one, as a window: those merge with slices."""
    long = [axis for axis, extent in enumerate(shape) if extent != 1]
    if permuted(shape, long) != tuple(extent for extent in target if extent != 1):
        return None
    return Sliced(boxes.whole(shape), tuple(None if extent == 1 else long.pop(0) for extent in target))


@implements(method="reshape")
def _reshape_method(x: Tracer, *shape: Any, order: str | None = "C", copy: bool | None = None) -> Tracer:
    return reshape(x, shape[0] if len(shape) == 1 else shape, order, copy=copy)


@implements(np.ravel, method="ravel")
def ravel(a: ArrayLike, order: str | None = "C") -> Tracer:
    x = asarray(a)
    # Unlike a copy, "K" here follows the iterator, for which a broadcast axis has no place in memory.
    is_kept = _letter(x, order, "C") == "K" and x.ndim > 1
    turned = transpose(x, elementwise_order(((x.shape, x.strides),)) if is_kept else _order(x, order, "C"))
    return reshape(turned, x.size, copy=None if is_c_contiguous(turned) else True)


@implements(method="flatten")
def _flatten(x: Tracer, order: str | None = "C") -> Tracer:
    return copy(ravel(x, order))


@implements(np.broadcast_to)
def broadcast_to(array: ArrayLike, shape: Ints, subok: bool = False) -> Tracer:
    x = asarray(array)
    target = np.broadcast_to(x.example(), _sizes(shape)).shape
    own = [0 if extent == 1 else stride for extent, stride in zip(x.shape, x.strides, strict=True)]
    return x.through(Stretched(target), target, (0,) * (len(target) - x.ndim) + tuple(own), frozen=True)


def diagonal(
    a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1, writeable: bool = False
) -> Tracer:
    x = asarray(a)
    offset, axis1, axis2 = _sizes((offset, axis1, axis2))
    shape = x.example().diagonal(offset, axis1, axis2).shape
    pair = [normalize_axis_index(axis, x.ndim) for axis in (axis1, axis2)]
    turned = transpose(x, [axis for axis in range(x.ndim) if axis not in pair] + pair)
    row, column, length = max(-offset, 0), max(offset, 0), shape[-1]
    square = turned[..., row : row + length, column : column + length]
    strides = (*square.strides[:-2], sum(square.strides[-2:]))
    return square.through(Diagonal(), shape, strides, frozen=not writeable)


@implements(np.diagonal, method="diagonal")
def _diagonal(a: ArrayLike, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    return diagonal(a, offset, axis1, axis2)


def _copied(x: Tracer, order: Order, dtype: DTypeLike | None = None) -> Tracer:
    if x.concrete is None:
        return wrap(value_of(x, dtype), Kind.ARRAY, order)
    memory = np.array(x.concrete.transpose(order), dtype, order="C")
    return wrap_concrete(memory.transpose(np.argsort(order)))


@implements(np.copy)
def copy(a: ArrayLike, order: str | None = "K", subok: bool = False) -> Tracer:
    x = asarray(a)
    return _copied(x, _order(x, order, "K"))


@implements(method="copy")
def _copy_method(x: Tracer, order: str | None = "C") -> Tracer:
    return _like(x, copy(x, order or "C"))


@implements(method="astype")
def astype(
    x: ArrayLike,
    dtype: DTypeLike,
    order: str | None = "K",
    casting: Any = "unsafe",
    subok: bool = True,
    copy: bool = True,
) -> Tracer:
    array, chosen = asarray(x), checked_dtype(dtype)
    if chosen != np.dtype(dtype) or casting == "same_value":
        raise refuse(f"astype({np.dtype(dtype).str!r}, casting={casting!r}) cannot be compiled.")
    np.empty(0, array.dtype).astype(chosen, casting=casting)
    letter = _letter(array, order, "K")
    in_order = letter == "K" or (is_c_contiguous if letter == "C" else is_f_contiguous)(array)
    if not copy and in_order and chosen == array.dtype:
        return _like(x, array)
    return _like(x, _copied(array, _order(array, order, "K"), chosen))


@implements(np.astype)
def _astype_function(x: ArrayLike, dtype: DTypeLike, /, *, copy: bool = True) -> Tracer:
    return astype(x, dtype, copy=copy)


@implements(method="view")
def view(x: Tracer, dtype: DTypeLike | None = None) -> Tracer:
    array = asarray(x)
    if dtype is None or dtype is np.ndarray:
        return _like(x, array[...])
    source, chosen = array.storage.input, np.dtype(dtype)
    is_swapped = not chosen.isnative or (source is not None and not source.original.content.dtype.isnative)
    if chosen == array.dtype and not is_swapped:
        return _like(x, array[...])
    if is_swapped or checked_dtype(chosen).itemsize != array.itemsize or "c" in (chosen.kind, x.dtype.kind):
        raise refuse(f"a view of {array.dtype} as {chosen} cannot be compiled.")
    return _like(x, array.through(Reinterpreted(chosen), array.shape, array.strides, chosen))


def _part(x: Tracer, which: int) -> Tracer:
    if x.kind is not Kind.ARRAY:
        return wrap(ops.parts(x.value)[which], x.kind)
    if x.dtype.kind == "c":
        return x.through(ComplexPart(which), x.shape, x.strides, np.finfo(x.dtype).dtype)
    zeros = wrap(ops.const(0, x.dtype, x.shape), Kind.ARRAY, copy_order(x.shape, x.strides))
    zeros.frozen = True
    return zeros


@implements(np.real)
@operation
def real(val: ArrayLike) -> Any:
    if type(val) is Number:
        return val.real
    x = val if isinstance(val, Tracer) else asarray(val)
    return _part(x, 0) if x.dtype.kind == "c" else x


@implements(np.imag)
@operation
def imag(val: ArrayLike) -> Any:
    return val.imag if type(val) is Number else _part(val if isinstance(val, Tracer) else asarray(val), 1)


@implements(method="conj")
@implements(method="conjugate")
def _conjugate(x: Tracer) -> Tracer:
    return tnp.conjugate(x) if x.dtype.kind == "c" else x


@implements(method="fill")
def _fill(x: Tracer, value: ArrayLike) -> None:
    if math.prod(shape_of(value)) != 1:
        raise ValueError("setting an array element with a sequence.")
    x[...] = value


@implements(np.copyto)
def _copyto(dst: object, src: ArrayLike, casting: Casting = "same_kind", where: ArrayLike = True) -> None:
    if not isinstance(dst, Tracer):
        raise refuse("a traced value is written to an array that untraced code made.")
    example = conversion.example_of(src)
    sample = example if conversion.is_python_number(src) else np.empty(0, np.asarray(example).dtype)
    np.copyto(np.empty(0, dst.dtype), sample, casting)
    dst.check_writeable()
    new = assigned_value(src, dst.shape, dst.dtype)
    dst.write(
        new if where is True else ops.where(assigned_value(where, dst.shape, np.dtype(bool)), new, dst.value)
    )


@implements(method="item")
def _item(x: Tracer, *index: Any) -> object:
    position = _sizes(index[0] if len(index) == 1 else index)
    x.example().item(*([position] if index else []))
    array = asarray(x)
    element = array[position] if isinstance(position, tuple) and index else ravel(array)[position or 0]
    return _as_python(element)


@implements(method="tolist")
def _tolist(x: Tracer) -> object:
    return [_tolist(row) for row in x] if x.shape else _as_python(x)


def _as_python(element: Tracer) -> object:
    """Floats stay traced. An integer is forced, because Python's do not overflow."""
    if ops.is_float(element.dtype):
        return python_float(element)
    if element.dtype.kind == "c":
        return wrap(ops.cast(element.value, complex), Kind.PYTHON)
    return element.forced().item()


implements(np.shape)(lambda a: shape_of(a))
implements(np.ndim)(lambda a: len(shape_of(a)))
implements(np.result_type)(conversion.result_type)
implements(np.iscomplexobj)(lambda x: conversion.result_type(x).kind == "c")
implements(np.isrealobj)(lambda x: conversion.result_type(x).kind != "c")


@implements(np.size)
def _size(a: ArrayLike, axis: int | Sequence[int] | None = None) -> int:
    return int(np.size(conversion.example_of(a), pinned(axis)))
