"""The steps from an array's memory to a view of it. Each can be read, written, and taken of a real array."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Array, DType, Shape, Value, apply
from fusejit.ops import boxes
from fusejit.ops.boxes import Box
from fusejit.ops.sources import INDEX
from fusejit.ops.views import inverse
from fusejit.tracing.layout import is_identity


class Lens:
    def read(self, parent: Value) -> Value:
        raise NotImplementedError

    def write(self, parent: Value, new: Value) -> Value:
        """The parent, with `new` in the place of what `read` gives."""
        raise NotImplementedError

    def on_array(self, parent: Array) -> Array:
        raise NotImplementedError


@dataclass(frozen=True)
class Sliced(Lens):
    """Any mix of slicing, transposing, and adding or dropping axes of length one.

    `axes` names the parent's axis behind each of the view's; None is a new one.
    """

    box: Box
    axes: tuple[int | None, ...]

    @property
    def shape(self) -> Shape:
        return tuple([1 if axis is None else len(self.box[axis]) for axis in self.axes])

    def _turn(self) -> tuple[Shape, tuple[int, ...]]:
        """The shape of the kept axes in the parent's order, and the transposition into the view's."""
        kept = [axis for axis in self.axes if axis is not None]
        ordered = sorted(kept)
        return tuple([len(self.box[axis]) for axis in ordered]), tuple(map(ordered.index, kept))

    def read(self, parent: Value) -> Value:
        part, (kept, turn) = ops.take_box(parent, self.box), self._turn()
        if not is_identity(turn):
            part = ops.transpose(ops.reshape(part, kept), turn)
        return ops.reshape(part, self.shape)

    def write(self, parent: Value, new: Value) -> Value:
        kept, turn = self._turn()
        if not is_identity(turn):
            new = ops.transpose(ops.reshape(new, [kept[axis] for axis in turn]), inverse(turn))
        return ops.update(parent, ops.reshape(new, boxes.shape_of(self.box)), self.box)

    def on_array(self, parent: Array) -> Array:
        kept, turn = self._turn()
        key: tuple[slice | EllipsisType, ...] = (*boxes.as_slices(self.box), ...)
        return parent[key].reshape(kept).transpose(turn).reshape(self.shape)

    def then(self, inner: Sliced) -> Sliced | None:
        """Both as one, so that a write to `a[i][j]` is as small as one to `a[i, j]`."""
        box = list(self.box)
        for axis, part in zip(self.axes, boxes.as_slices(inner.box), strict=True):
            if axis is not None:
                box[axis] = box[axis][part]
            elif not range(1)[part]:
                return None
        return Sliced(tuple(box), tuple([None if axis is None else self.axes[axis] for axis in inner.axes]))


@dataclass(frozen=True)
class Reshaped(Lens):
    shape: Shape

    def read(self, parent: Value) -> Value:
        return ops.reshape(parent, self.shape)

    def write(self, parent: Value, new: Value) -> Value:
        return ops.reshape(new, parent.shape)

    def on_array(self, parent: Array) -> Array:
        return parent.reshape(self.shape)


@dataclass(frozen=True)
class Stretched(Lens):
    """A broadcast, which is never writeable."""

    shape: Shape

    def read(self, parent: Value) -> Value:
        return ops.broadcast(parent, self.shape)

    def on_array(self, parent: Array) -> Array:
        return np.broadcast_to(parent, self.shape)


@dataclass(frozen=True)
class Reinterpreted(Lens):
    """The same bits as another real dtype of the same width."""

    dtype: DType

    def read(self, parent: Value) -> Value:
        return _reinterpret(parent, self.dtype)

    def write(self, parent: Value, new: Value) -> Value:
        return _reinterpret(new, parent.dtype)

    def on_array(self, parent: Array) -> Array:
        return parent.view(self.dtype)


def _reinterpret(x: Value, dtype: DType) -> Value:
    return ops.cast(x, dtype) if "b" in (x.dtype.kind, dtype.kind) else apply(ops.Bitcast(dtype), x)


@dataclass(frozen=True)
class ComplexPart(Lens):
    which: int

    def read(self, parent: Value) -> Value:
        return ops.parts(parent)[self.which]

    def write(self, parent: Value, new: Value) -> Value:
        real, imaginary = ops.parts(parent)
        return ops.make_complex(real, new) if self.which else ops.make_complex(new, imaginary)

    def on_array(self, parent: Array) -> Array:
        return parent.imag if self.which else parent.real


class Indexed(Lens):
    """A view that takes index arrays to express."""

    def indices(self, parent: Shape) -> list[Value]:
        raise NotImplementedError

    def read(self, parent: Value) -> Value:
        return ops.gather(parent, self.indices(parent.shape))

    def write(self, parent: Value, new: Value) -> Value:
        return ops.scatter("set", parent, self.indices(parent.shape), new)


@dataclass(frozen=True)
class Diagonal(Indexed):
    """Of the last two axes, which are equally long."""

    def indices(self, parent: Shape) -> list[Value]:
        along = [ops.positions(parent[:-1], axis) for axis in range(len(parent) - 1)]
        return [*along, along[-1]]

    def on_array(self, parent: Array) -> Array:
        if isinstance(parent, np.ndarray):
            return np.asarray(np.einsum("...ii->...i", parent))  # writeable, unlike `diagonal`
        return parent.diagonal(0, -2, -1)


@dataclass(frozen=True, eq=False)
class Picked(Indexed):
    """One position along an axis, known only at run time. The axis stays, with length one."""

    axis: int
    position: Value
    index: Any  # the traced integer that `position` was made from

    def indices(self, parent: Shape) -> list[Value]:
        shape = (*parent[: self.axis], 1, *parent[self.axis + 1 :])
        return [
            ops.broadcast(self.position, shape) if axis == self.axis else ops.positions(shape, axis)
            for axis in range(len(shape))
        ]

    def settled(self) -> PickedAt:
        return PickedAt(self.axis, operator.index(self.index))


@dataclass(frozen=True)
class PickedAt(Lens):
    """`Picked` once its index is known, to take of a real array."""

    axis: int
    index: int

    def on_array(self, parent: Array) -> Array:
        start = self.index % parent.shape[self.axis]
        return parent[(slice(None),) * self.axis + (slice(start, start + 1),)]


@dataclass(frozen=True)
class Strided(Indexed):
    """Any view of a flat, contiguous parent. Counted in elements."""

    offset: int
    shape: Shape
    strides: tuple[int, ...]

    def indices(self, parent: Shape) -> list[Value]:
        steps = [ops.positions(self.shape, axis) * stride for axis, stride in enumerate(self.strides)]
        return [sum(steps, ops.const(self.offset, INDEX, self.shape))]

    def write(self, parent: Value, new: Value) -> Value:
        return ops.assign(parent, self.indices(parent.shape), new)

    def on_array(self, parent: Array) -> Array:
        strides = [stride * parent.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(parent[self.offset :], self.shape, strides)


def extended(lenses: tuple[Lens, ...], lens: Lens) -> tuple[Lens, ...]:
    last = lenses[-1] if lenses else None
    if isinstance(last, Sliced) and isinstance(lens, Sliced) and (both := last.then(lens)):
        return (*lenses[:-1], both)
    if isinstance(last, Reshaped) and isinstance(lens, Reshaped):
        return (*lenses[:-1], lens)
    return (*lenses, lens)


def written(whole: Value, lenses: Sequence[Lens], value: Value) -> Value:
    """`whole`, with `value` in the place of what the lenses show."""
    parents = [whole]
    for lens in lenses[:-1]:
        parents.append(lens.read(parents[-1]))
    for lens, parent in reversed(list(zip(lenses, parents, strict=False))):
        value = lens.write(parent, value)
    return value


def view_of(array: Array, lenses: Sequence[Lens]) -> Array:
    for lens in lenses:
        array = lens.on_array(array)
    return array
