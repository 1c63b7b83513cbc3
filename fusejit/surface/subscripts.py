"""Basic indexing: integers, slices, new axes. Index arrays and masks go to the registry's hooks."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import DType, Shape, Value
from fusejit.ops import boxes, ufuncs
from fusejit.ops.sources import INDEX
from fusejit.surface import registry
from fusejit.tracing.conversion import asarray, is_concrete, require_fit, run_concrete, unwrapped, value_of
from fusejit.tracing.lenses import Picked, Sliced
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import Number, on_host
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap


def get_item(x: Tracer, key: Any) -> Any:
    if x.kind is Kind.PYTHON:
        return x.example()[key]
    if _is_element(x, key) and x.concrete is not None:
        return x.concrete[key]
    x = asarray(x)
    items = _basic_items(x, key)
    if items is None:
        return _advanced("get_item", operator.getitem, x, key)
    view = _select(x, items)
    if view.shape or any(item is ... for item in items):
        return view
    return wrap(view.value) if view.concrete is None else view.concrete[()]


def set_item(x: Tracer, key: Any, value: Any) -> None:
    if x.kind is not Kind.ARRAY:
        x.example()[key] = value
    x.check_writeable()
    if _is_element(x, key) and x.concrete is not None and is_concrete(value, numbers=False):
        x.concrete[key] = unwrapped(value)
        x.storage.touch()
        return
    items = _basic_items(x, key)
    if items is None:
        _advanced("set_item", operator.setitem, x, key, value)
        return
    view = _select(x, items)
    if isinstance(value, Tracer) and value.storage is view.storage and value.lenses == view.lenses:
        return  # the second half of `x[key] += y`
    if view.concrete is not None and is_concrete(value, numbers=False):
        view.concrete[...] = unwrapped(value)
        x.storage.touch()
    else:
        view.write(assigned_value(value, view.shape, view.dtype))


def _is_element(x: Tracer, key: Any) -> bool:
    """The commonest key in a Python loop."""
    items = key if type(key) is tuple else (key,)
    return len(items) == x.ndim and all(type(item) is int for item in items)


def assigned_value(value: Any, shape: Shape, dtype: DType) -> Value:
    """The right-hand side of an assignment, converted and broadcast as NumPy does."""
    if isinstance(value, np.generic) and not isinstance(value, Operand):
        cell = np.empty((), dtype)
        cell[...] = value
        value = cell
    if isinstance(value, Tracer) and value.kind is Kind.SCALAR and dtype.kind == "i":
        require_fit(value.value, dtype)  # as for Python's numbers. An unsigned type wraps.
    converted = value_of(value, dtype)
    given = converted.shape
    if issubclass(type(value), list | tuple) and len(given) > len(shape):
        raise ValueError("setting an array element with a sequence.")
    trimmed = given
    while len(trimmed) > len(shape) and trimmed[0] == 1:
        trimmed = trimmed[1:]
    pairs = zip(reversed(trimmed), reversed(shape), strict=False)
    if len(trimmed) > len(shape) or any(have not in (1, want) for have, want in pairs):
        source, target = (str(each).replace(" ", "") for each in (given, shape))
        raise ValueError(f"could not broadcast input array from shape {source} into shape {target}")
    return ops.broadcast(ops.reshape(converted, trimmed), shape)


def _advanced(name: str, plain: Any, *arguments: Any) -> Any:
    if is_concrete(arguments[:2]) and is_concrete(arguments[2:], numbers=False):
        return run_concrete(plain, arguments, {})
    if name not in registry.HOOKS:
        raise refuse("this kind of index cannot be compiled.")
    return registry.HOOKS[name](*arguments)


def _basic_items(x: Tracer, key: Any) -> list[Any] | None:
    """The key's items, with plain integers wherever they are known. None if it is not a basic index."""
    given = key if issubclass(type(key), tuple) else (key,)
    if not all(item is None or item is ... or type(item) is slice or _is_integer(item) for item in given):
        return None
    items = []
    for item in given:
        if type(item) is slice:
            ends = (item.start, item.stop, item.step)
            item = slice(*[_slice_end(end) for end in ends])
        elif not (item is None or item is ... or _varies(item, x)):
            item = operator.index(item)
        items.append(item)
    x.example()[tuple(0 if isinstance(item, Operand) else item for item in items)]
    return items


def _slice_end(end: Any) -> Any:
    return operator.index(end) if isinstance(end, Tracer | Number) else end


def _is_integer(item: Any) -> bool:
    if isinstance(item, Tracer):
        return item.kind is not Kind.ARRAY and item.dtype.kind in "iu"
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _varies(item: Any, x: Tracer) -> bool:
    return isinstance(item, Tracer) or (type(item) is Number and not item.is_pinned and x.concrete is None)


def _select(x: Tracer, items: Sequence[Any]) -> Tracer:
    skipped = x.ndim - sum(item is not None and item is not ... for item in items)
    box = list(boxes.whole(x.shape))
    axes: list[int | None] = []
    strides: list[int] = []
    axis = 0
    for item in items if any(item is ... for item in items) else [*items, ...]:
        if item is None:
            axes.append(None)
            strides.append(0)
        elif item is ...:
            axes.extend(range(axis, axis + skipped))
            strides.extend(x.strides[axis : axis + skipped])
            axis += skipped
        else:
            if type(item) is slice:
                box[axis] = box[axis][item] or range(0)
                axes.append(axis)
                strides.append(x.strides[axis] * box[axis].step)
            else:
                if type(item) is not int:
                    x, item = _pick(x, axis, item), 0
                start = box[axis][item]
                box[axis] = range(start, start + 1)
            axis += 1
    window = Sliced(tuple(box), tuple(axes))
    return x.through(window, window.shape, tuple(strides))


def _pick(x: Tracer, axis: int, index: Any) -> Tracer:
    """A traced integer selects a position without being forced."""
    extent, trace = x.shape[axis], active_trace()
    message = f"an index is out of bounds for axis {axis} with size {extent}"
    if type(index) is Number and trace.memory.nest is not None:  # the branch may never be taken
        index = wrap(value_of(index, INDEX), Kind.PYTHON)
    if type(index) is Number:
        position = value_of(on_host(_position, index, axis, extent), INDEX)
    elif trace.on_device and (trace.memory.nest is None or index.kind is not Kind.PYTHON):
        position = value_of(index, INDEX) % extent
    elif (nest := trace.memory.nest) is not None:
        position = nest.position(value_of(index, INDEX), extent, message, is_signed=index.dtype.kind != "u")
    else:
        signed = value_of(index, INDEX)
        least = 0 if index.dtype.kind == "u" else -extent
        trace.require(ufuncs.logical_and(signed >= least, signed < extent), lambda: IndexError(message))
        position = ops.clamp_index(signed, extent)
    return x.through(Picked(axis, position, index), (*x.shape[:axis], 1, *x.shape[axis + 1 :]), x.strides)


def _position(index: int, axis: int, extent: int) -> int:
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
    return index % extent
