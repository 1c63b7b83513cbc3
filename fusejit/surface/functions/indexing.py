"""Indexing with integer arrays and masks: reading, writing and `ufunc.at`."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import EllipsisType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import Shape, Value, apply
from fusejit.ir.affine import row_major_strides
from fusejit.ops.sorting import Argsort, indices_along
from fusejit.ops.sources import INDEX
from fusejit.surface import subscripts
from fusejit.surface.arithmetic import call_ufunc
from fusejit.surface.functions.selection import (
    Selection,
    count_of,
    is_lazy,
    lying_along,
    rank_of,
    true_positions,
    whole_of,
)
from fusejit.surface.functions.support import (
    new_array,
    order_of,
    require,
    small_like,
    traced,
    written,
)
from fusejit.surface.registry import hook
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing import conversion
from fusejit.tracing.conversion import value_of
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap, wrap_concrete

EVERYTHING = slice(None)

Entry: TypeAlias = Tracer | slice | EllipsisType | None


def nonzero(mask: Tracer) -> tuple[Tracer, ...]:
    if mask.concrete is not None:
        return tuple(wrap_concrete(index.copy()) for index in np.nonzero(mask.concrete))
    flat = true_positions(ops.reshape(ops.cast(mask.value, bool), (mask.size,)))
    places = zip(row_major_strides(mask.shape), mask.shape, strict=True)
    return tuple(new_array(flat // stride % extent if mask.ndim > 1 else flat) for stride, extent in places)


def in_range(index: Tracer, extent: int, axis: int, active: Value | None = None) -> Value:
    """As positions from zero. One that is out of range raises IndexError, or on the device wraps."""
    bounds = f"is out of bounds for axis {axis} with size {extent}"
    if (known := index.concrete) is not None and not active_trace().on_device:
        known = known.astype(INDEX)
        if (outside := known[(known < -extent) | (known >= extent)]).size:
            raise IndexError(f"index {outside[0]} {bounds}")
        if known.size > 1 and np.array_equal(known.ravel(), np.arange(known.size)):
            return ops.reshape(ops.positions((known.size,), 0), known.shape)
        return ops.table(np.where(known < 0, known + extent, known))
    value = ops.cast(index.value, INDEX)
    if not extent and value.size:
        raise IndexError(f"an index {bounds}")
    if active_trace().on_device:
        return value % extent
    valid = (value >= -extent) & (value < extent)
    require(valid if active is None else valid | ~active, IndexError, f"an index {bounds}")
    return ops.clamp_index(value, extent)


@dataclass
class Subscript:
    """A key taken apart: the view that its basic entries give, and the arrays that index that view."""

    view: Tracer
    arrays: dict[int, Tracer]  # by the first axis of the view that each applies to
    place: int  # how many of the sliced axes come before those of the arrays in the result

    @staticmethod
    def of(x: Tracer, key: object) -> Subscript:
        entries = [_entry(entry) for entry in (key if isinstance(key, tuple) else (key,))]
        used = sum(map(_axes_used, entries))
        if used > x.ndim:
            raise IndexError(
                f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed"
            )
        basic: list[Entry] = []
        advanced: list[int] = []
        arrays, place, axis = {}, 0, 0
        for k, entry in enumerate(entries):
            if not isinstance(entry, Tracer):
                basic.append(entry)
                axis += x.ndim - used if entry is Ellipsis else 1
                continue
            place, advanced = place if advanced else axis, [*advanced, k]
            if not entry.ndim and entry.dtype != bool:
                basic.append(entry[()])
                continue
            arrays[axis] = entry if entry.ndim else entry[None]
            basic += [EVERYTHING] * _axes_used(entry) if entry.ndim else [None]
            axis += max(_axes_used(entry), 1)
        view = x[tuple(basic if any(entry is Ellipsis for entry in basic) else [*basic, ...])]
        for axis, array in arrays.items():
            if array.dtype == bool and array.shape != (extents := view.shape[axis : axis + array.ndim]):
                raise IndexError(
                    f"boolean index did not match indexed array: its shape is {array.shape}, not {extents}"
                )
        return Subscript(
            view, arrays, place if advanced and advanced[-1] - advanced[0] < len(advanced) else 0
        )

    @property
    def lone_mask(self) -> Tracer | None:
        (array, *others) = self.arrays.values()
        return array if array.dtype == bool and not others else None

    def _flattening(self) -> tuple[Shape, list[int]]:
        """The view's shape with the mask's axes as one, and the order that moves that axis to its place."""
        ((axis, mask),) = self.arrays.items()
        shape = (*self.view.shape[:axis], mask.size, *self.view.shape[axis + mask.ndim :])
        order = [k for k in range(len(shape)) if k != axis]
        return shape, [*order[: self.place], axis, *order[self.place :]]

    def selection(self) -> Selection:
        shape, order = self._flattening()
        whole = self.view.reshape(shape).transpose(order)
        (mask,) = self.arrays.values()
        flat = ops.reshape(mask.value, (mask.size,))
        return Selection(new_array(whole.value, order_of(whole)), flat, self.place)

    def write_whole(self, whole: Value) -> None:
        """Undo `selection`."""
        order = ops.views.inverse(self._flattening()[1])
        self.view.write(ops.reshape(ops.transpose(whole, order), self.view.shape))


def _entry(entry: Any) -> Entry:
    if entry is None or isinstance(entry, EllipsisType | slice):
        return entry
    array = traced(entry)
    if isinstance(entry, list | tuple) and not array.size:
        return array.astype(INDEX)
    if array.dtype.kind not in "biu":
        raise IndexError("arrays used as indices must be of integer (or boolean) type")
    return array


def _axes_used(entry: Entry) -> int:
    if not isinstance(entry, Tracer):
        return int(isinstance(entry, slice))
    return entry.ndim if entry.dtype == bool else 1


class Positions:
    """Where in a subscript's view each element of its result lies."""

    def __init__(self, subscript: Subscript) -> None:
        view, place = subscript.view, subscript.place
        self.arrays: dict[int, Tracer] = {}
        for axis, array in subscript.arrays.items():
            self.arrays.update(enumerate(nonzero(array) if array.dtype == bool else [array], axis))

        # Index arrays that are selections under one mask stay whole, and the mask goes on to the result.
        chosen = next(filter(is_lazy, self.arrays.values()), None)
        if chosen is not None and view.size and all(map(chosen.lines_up_with, self.arrays.values())):
            self.arrays = {axis: whole_of(array) for axis, array in self.arrays.items()}
        else:
            chosen = None
        try:
            common = np.broadcast_shapes(*[array.shape for array in self.arrays.values()])
        except ValueError:
            shapes = " ".join(str(array.shape) for array in self.arrays.values())
            raise IndexError(
                f"shape mismatch: indexing arrays could not be broadcast together with shapes {shapes}"
            ) from None
        sliced = [axis for axis in range(view.ndim) if axis not in self.arrays]
        extents = [view.shape[axis] for axis in sliced]
        self.shape = (*extents[:place], *common, *extents[place:])
        self.active: Value | None = None
        if chosen is not None:
            self.mask, self.mask_axis = chosen.mask, place + len(common) - chosen.ndim + chosen.axis
            self.active = ops.broadcast(lying_along(self.mask, self.mask_axis, len(self.shape)), self.shape)

        self.indices: list[Value] = []
        for axis, extent in enumerate(view.shape):
            if axis in sliced:
                k = sliced.index(axis)
                self.indices.append(ops.positions(self.shape, k if k < place else k + len(common)))
            elif math.prod(common):
                active = None if chosen is None else chosen.spread_mask.value
                index = in_range(self.arrays[axis], extent, axis, active)
                index = ops.reshape(index, (*index.shape, *[1] * (len(sliced) - place)))
                self.indices.append(ops.broadcast(index, self.shape))
            else:
                self.indices.append(ops.const(0, INDEX, self.shape))

    def are_distinct(self, view: Tracer) -> bool:
        known = [real for array in self.arrays.values() if (real := array.concrete) is not None]
        if len(known) < len(self.arrays):
            return False
        flat = np.ravel_multi_index(
            [array.astype(INDEX) for array in known], [view.shape[axis] for axis in self.arrays], "wrap"
        )
        return np.unique(flat).size == np.size(flat)


def _result_order(subscript: Subscript, positions: Positions) -> tuple[int, ...]:
    """NumPy's, from small samples. A separate leading index moves the arrays' axes to the front."""
    view, arrays = subscript.view, positions.arrays
    key = tuple(small_like(arrays[axis]) if axis in arrays else EVERYTHING for axis in range(view.ndim))
    sample = small_like(view)[key] if subscript.place else small_like(view)[None, None][(0, EVERYTHING, *key)]
    return order_of(sample if subscript.place else sample.squeeze(sample.ndim - 1 - view.ndim + len(arrays)))


@hook("get_item")
def get_item(x: ArrayLike, key: object) -> Tracer:
    subscript = Subscript.of(traced(x), key)
    if not subscript.arrays:  # its index arrays have no axes, so the result is a copy of a basic index's
        return wrap(subscript.view.value, order=order_of(subscript.view))
    if (mask := subscript.lone_mask) is not None and mask.concrete is None:
        return subscript.selection()
    positions = Positions(subscript)
    value = ops.gather(subscript.view.value, positions.indices)
    if positions.active is not None:
        return Selection(new_array(value), positions.mask, positions.mask_axis)
    return new_array(value, _result_order(subscript, positions) if value.size else None)


def _assigned(value: ArrayLike, shape: Shape, like: Tracer) -> Value:
    return subscripts.assigned_value(value, shape, like.dtype)


def _assign_under_mask(subscript: Subscript, value: ArrayLike) -> None:
    old = subscript.selection()
    shape, axis = old.whole.shape, old.axis
    if is_lazy(value) and not old.lines_up_with(value):
        value = new_array(value.value)
    if old.lines_up_with(value):
        new = _assigned(whole_of(value), shape, old)
    else:
        count = conversion.shape_of(value)[axis - len(shape)]
        message = f"cannot assign {count} input values to the output values where the mask is true"
        require(ops.ufuncs.equal(count_of(old.mask), count), ValueError, message)
        values = _assigned(value, (*shape[:axis], count, *shape[axis + 1 :]), old)
        if not count:
            return
        rank = ops.broadcast(lying_along(ops.clamp_index(rank_of(old.mask), count), axis, len(shape)), shape)
        new = ops.gather(values, indices_along(rank, axis))
    subscript.write_whole(ops.where(old.spread_mask.value, new, old.whole.value))


def _positions_for(x: Tracer, key: object, value: ArrayLike) -> tuple[Subscript, Positions, ArrayLike]:
    """For a write. Index arrays stay lazy selections only if the value lines up with them."""
    subscript = Subscript.of(x, key)
    positions = Positions(subscript)
    if positions.active is None:
        return subscript, positions, value
    if Selection(new_array(positions.active), positions.mask, positions.mask_axis).lines_up_with(value):
        return subscript, positions, whole_of(value)
    subscript.arrays = {axis: new_array(array.value) for axis, array in subscript.arrays.items()}
    return subscript, Positions(subscript), value


def _in_writing_order(positions: Positions, place: int, value: object) -> Callable[[Value], Value]:
    """NumPy walks the index arrays as they lie in memory, which decides the write that stays."""
    arrays, shape = list(positions.arrays.values()), positions.shape
    count = max(array.ndim for array in arrays)
    axes = range(place, place + count)
    # For one vector, and where an index stands for a whole slice, it goes in row-major order.
    if len(arrays) == count == 1 or math.prod(shape[k] for k in axes) < math.prod(shape):
        return lambda x: x
    if isinstance(value, Tracer | np.ndarray):
        spread = tnp.broadcast_to(traced(value)[(*[0] * (value.ndim - len(shape)), ...)], shape)
        arrays.append(spread[tuple(EVERYTHING if k in axes else 0 for k in range(len(shape)))])
    samples = [np.flip(small_like(x), tuple(np.flatnonzero(np.less(x.strides, 0)))) for x in arrays]
    walk = np.nditer(samples, ["multi_index"])
    visited = np.array([walk.multi_index for _ in walk])
    order = place + np.argsort(-(visited != visited[0]).argmax(axis=0), kind="stable")
    steps = [-1 if k in axes and visited[0, k - place] else 1 for k in range(len(shape))]
    key = tuple(slice(None, None, step) for step in steps)
    turned = [*range(place), *order.tolist(), *range(axes.stop, len(shape))]
    return lambda x: new_array(x)[key].transpose(turned).value


@hook("set_item")
def set_item(x: Tracer, key: object, value: ArrayLike) -> None:
    written(x).check_writeable()
    subscript = Subscript.of(x, key)
    view, ndim = subscript.view, value.ndim if is_lazy(value) else len(conversion.shape_of(value))
    if not subscript.arrays:
        view[...] = value
    elif (mask := subscript.lone_mask) is not None and (mask.concrete is None or ndim == 0):
        if mask.ndim == x.ndim == view.ndim and ndim > 1:
            raise TypeError("NumPy boolean array indexing assignment requires a 0 or 1-dimensional input")
        _assign_under_mask(subscript, value)
    else:
        subscript, positions, value = _positions_for(x, key, value)
        new = _assigned(value, positions.shape, x)
        if new.size and positions.are_distinct(view):
            view.write(ops.scatter("set", view.value, positions.indices, new, positions.active))
        elif new.size:
            in_turn = _in_writing_order(positions, subscript.place, value)
            active = None if positions.active is None else in_turn(positions.active)
            view.write(ops.assign(view.value, list(map(in_turn, positions.indices)), in_turn(new), active))


def _extreme_at(ufunc: np.ufunc, base: Value, positions: Positions, values: Value) -> Value:
    """Sorted, the value that wins at each position is the last written. NaN sorts last."""
    flat = ops.reshape(values, (values.size,))
    keys = flat if ufunc is np.maximum else -flat if ops.is_float(flat.dtype) else ~flat
    order = [apply(Argsort(0, "stable"), keys)]

    def in_order(x: Value) -> Value:
        return ops.gather(ops.reshape(x, flat.shape), order)

    active = None if positions.active is None else in_order(positions.active)
    winners = ops.assign(base, [in_order(index) for index in positions.indices], in_order(values), active)
    return ops.call(ufunc, base, winners)  # type: ignore[no-any-return]


@hook("at")
def at(ufunc: np.ufunc, a: Tracer, indices: object, b: ArrayLike | None = None, /) -> None:
    x = written(a)
    if x.dtype == bool and ufunc in (np.logical_or, np.logical_and) and b is not None:
        ufunc, b = np.maximum if ufunc is np.logical_or else np.minimum, traced(b).astype(bool)
    if ufunc not in (np.add, np.subtract, np.maximum, np.minimum) or b is None or x.kind is not Kind.ARRAY:
        raise refuse(
            f"np.{ufunc.__name__}.at cannot be compiled; only add, subtract, maximum and minimum can."
        )
    x.check_writeable()
    subscript = Subscript.of(x, indices)
    if not subscript.arrays:
        call_ufunc(ufunc, subscript.view, traced(b), out=subscript.view, casting="unsafe")
        return
    subscript, positions, b = _positions_for(x, indices, b)
    view, amounts = subscript.view, traced(tnp.broadcast_to(traced(b), positions.shape))
    dtype = ufunc.resolve_dtypes((x.dtype, amounts.dtype, None))[0]
    if not np.can_cast(dtype, x.dtype, "same_kind") and not (dtype.kind in "iu" and x.dtype.kind in "iu"):
        raise refuse(
            f"np.{ufunc.__name__}.at would round each {dtype} step to {x.dtype}, which cannot be compiled."
        )
    if not amounts.size:
        return
    if ufunc in (np.maximum, np.minimum):
        view.write(_extreme_at(ufunc, ops.cast(view.value, dtype), positions, value_of(amounts, dtype)))
    else:
        values = value_of(amounts, x.dtype)
        view.write(
            ops.scatter_add(
                view.value, positions.indices, values if ufunc is np.add else -values, positions.active
            )
        )
