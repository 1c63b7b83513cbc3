"""Views, and the slice update that is their write: index arithmetic, never copies."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

from fusejit.ir import (
    Array,
    Cotangent,
    Namespace,
    Node,
    Number,
    Op,
    Shape,
    SparseCotangent,
    Term,
    Terms,
    Type,
    Value,
    apply,
    apply_many,
)
from fusejit.ir.affine import ZERO, Index, dot, row_major_strides, unravel
from fusejit.ir.verifier import require
from fusejit.ops import boxes
from fusejit.ops.boxes import Box
from fusejit.ops.sources import Const, Iota, const, masked, unset

# How many updates back a slice looks for the piece that it reads, and how often; bounds keep tracing linear.
LOOKBACK = 16
MOST_VIEWS = 12  # in a row, that each of many readers may look through
CHEAP_COPY = 1 << 16  # elements


class View(Op):
    """Each element of the result is one element of the input."""

    def result_shape(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def source_index(self, index: Index, shape: Shape) -> Index:
        """Where the result's element at `index` lies in an input of `shape`."""
        raise NotImplementedError

    def adjoint(self, g: Cotangent, shape: Shape) -> Term:
        raise NotImplementedError

    def is_identity(self, shape: Shape) -> bool:
        return self.result_shape(shape) == shape

    def merged(self, x: Value) -> Value | None:
        """This view and the op that made `x`, as fewer ops."""
        return apply(self, x.operands[0]) if type(x.op) is type(self) else None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (x,) = inputs
        return [(self.result_shape(x.shape), x.dtype)]

    def simplified(self, *inputs: Value) -> Value | None:
        (x,) = inputs
        if self.is_identity(x.shape):
            return x
        shape = self.result_shape(x.shape)
        if 0 in shape:
            return const(0, x.dtype, shape)
        return x.op.over(shape) if isinstance(x.op, Const) else self.merged(x)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        return [self.adjoint(g, node.inputs[0].shape)]


@dataclass(frozen=True)
class Broadcast(View):
    """Stretches axes of length one. The rank stays."""

    shape: Shape

    def result_shape(self, shape: Shape) -> Shape:
        fits = len(shape) == len(self.shape) and all(
            a in (1, b) for a, b in zip(shape, self.shape, strict=True)
        )
        require(fits, "broadcast keeps the rank and stretches only axes of length one")
        return self.shape

    def source_index(self, index: Index, shape: Shape) -> Index:
        return tuple(ZERO if extent == 1 else part for part, extent in zip(index, shape, strict=True))

    def adjoint(self, g: Cotangent, shape: Shape) -> Term:
        return g  # a total sums each of its terms over the stretched axes

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.broadcast_to(arrays[0], self.shape)


@dataclass(frozen=True)
class Reshape(View):
    """In row-major order."""

    shape: Shape

    def result_shape(self, shape: Shape) -> Shape:
        require(math.prod(shape) == math.prod(self.shape), "reshape keeps the size")
        return self.shape

    def source_index(self, index: Index, shape: Shape) -> Index:
        # Only axes that are really split or joined go through a flat position; the others keep their index.
        result = [ZERO] * len(shape)
        new = [axis for axis, extent in enumerate(self.shape) if extent != 1]
        run_old: list[int] = []
        run_new: list[int] = []
        for axis in (axis for axis, extent in enumerate(shape) if extent != 1):
            run_old.append(axis)
            extents = tuple(shape[k] for k in run_old)
            while math.prod(self.shape[k] for k in run_new) < math.prod(extents):
                run_new.append(new.pop(0))
            joined = tuple(self.shape[k] for k in run_new)
            if math.prod(joined) == math.prod(extents):
                flat = dot(tuple(index[k] for k in run_new), row_major_strides(joined))
                for k, part in zip(run_old, unravel(flat, extents), strict=True):
                    result[k] = part
                run_old, run_new = [], []
        return tuple(result)

    def adjoint(self, g: Cotangent, shape: Shape) -> Term:
        return g.moved(lambda part: reshape(part, shape))

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0].reshape(self.shape)


@dataclass(frozen=True)
class Transpose(View):
    axes: tuple[int, ...]

    def result_shape(self, shape: Shape) -> Shape:
        require(sorted(self.axes) == list(range(len(shape))), "transpose names each axis once")
        return tuple(shape[axis] for axis in self.axes)

    def is_identity(self, shape: Shape) -> bool:
        return self.axes == tuple(range(len(shape)))

    def merged(self, x: Value) -> Value | None:
        if isinstance(x.op, Transpose):
            return transpose(x.operands[0], [x.op.axes[axis] for axis in self.axes])
        return None

    def source_index(self, index: Index, shape: Shape) -> Index:
        return tuple(index[axis] for axis in inverse(self.axes))

    def adjoint(self, g: Cotangent, shape: Shape) -> Term:
        return g.moved(lambda part: transpose(part, inverse(self.axes)))

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0].transpose(self.axes)


@dataclass(frozen=True)
class Slice(View):
    """Keeps the rank."""

    box: Box

    def result_shape(self, shape: Shape) -> Shape:
        require(len(shape) == len(self.box), "slice has one range for each axis")
        return boxes.shape_of(self.box)

    def is_identity(self, shape: Shape) -> bool:
        return self.box == boxes.whole(shape)

    def merged(self, x: Value) -> Value | None:
        array, box = x, self.box
        for _ in range(LOOKBACK):
            if (earlier := held_earlier(array, box)) is None:
                break
            array, box = earlier
            if box == boxes.whole(array.shape):
                return array
            if isinstance(array.op, Const):
                return array.op.over(boxes.shape_of(box))
        return None if array is x else apply_many(Slice(box), array)[0]

    def source_index(self, index: Index, shape: Shape) -> Index:
        return tuple(part * span.step + span.start for part, span in zip(index, self.box, strict=True))

    def adjoint(self, g: Cotangent, shape: Shape) -> Term:
        return SparseCotangent(g, self.box)

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0][boxes.as_slices(self.box)]


@dataclass(frozen=True)
class Update(Op):
    """`(base, piece)`: the base with the piece in a box. On a constant base it pads or concatenates."""

    box: Box

    def infer(self, *inputs: Value) -> Sequence[Type]:
        base, piece = inputs
        require(
            (piece.shape, piece.dtype) == (boxes.shape_of(self.box), base.dtype), "the piece fits its box"
        )
        return [(base.shape, base.dtype)]

    def piece_index(self, index: Index) -> Index:
        """Meaningful only inside the box."""
        return tuple(
            ZERO if len(span) == 1 else (part - span.start) * (1 if span.step > 0 else -1) // abs(span.step)
            for part, span in zip(index, self.box, strict=True)
        )

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        result = xp.array(arrays[0], order="C")
        result[boxes.as_slices(self.box)] = arrays[1]
        return result

    def simplified(self, *inputs: Value) -> Value | None:
        base, piece = inputs
        if piece.size == 0 or (piece.op == Slice(self.box) and piece.operands[0] is base):
            return base
        if piece.size == base.size:
            return take_box(piece, boxes.relative(self.box, boxes.whole(base.shape)) or ())
        if isinstance(base.op, Update) and base.op.box == self.box:
            return update(base.operands[0], piece, self.box)
        return None

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        def without_box(part: Value) -> Value:
            return update(part, const(0, part.dtype, node.inputs[1].shape), self.box)

        # The read comes first, so that the write can be in place.
        of_piece = g.moved(lambda part: take_box(part, self.box)) if wanted[1] else None
        return [masked(g).moved(without_box) if wanted[0] else None, of_piece]


def held_earlier(x: Value, box: Box) -> tuple[Value, Box] | None:
    """An array behind `x` that is a better place to read this box from, and the box there."""
    if isinstance(x.op, Slice):
        return x.operands[0], boxes.compose(x.op.box, box)
    if not isinstance(x.op, Update):
        return None
    original, touched, only_fills = summarise_updates(x)
    # Reading past the updates lets them share a kernel, but keeps the original alive: one copy of it.
    # Fills are the zeros that a gradient leaves behind, which then seldom need writing at all.
    pays = only_fills or is_cheap_to_copy(original, boxes.size_of(box))
    if pays and all(boxes.disjoint(other, box) for other in touched):
        return original, box
    for base, written, piece in itertools.islice(updates_behind(x), LOOKBACK):
        if (inside := boxes.relative(written, box)) is not None:
            return piece, inside
        if not boxes.disjoint(written, box):
            break
        if isinstance(base.op, Const):
            return base, box
    return None


def is_cheap_to_copy(array: Value, slice_size: int) -> bool:
    return isinstance(array.op, Const) or array.size <= max(CHEAP_COPY, 32 * slice_size)


def ends_long_chain(value: Value) -> bool:
    """Whether `value` is the last of so many views that it is better stored than looked through."""
    for _ in range(MOST_VIEWS):
        if not isinstance(value.op, View):
            return False
        (value,) = value.operands
    return True


def updates_behind(value: Value) -> Iterator[tuple[Value, Box, Value]]:
    """The chain of updates that made `value`, newest first, as (base, box, piece)."""
    while isinstance(value.op, Update):
        base, piece = value.operands
        yield base, value.op.box, piece
        value = base


class Summary(NamedTuple):
    """Of a chain of updates."""

    original: Value  # the array before them
    touched: tuple[Box, ...]  # these hold all of them
    only_fills: bool  # every piece is a constant


_summaries: WeakKeyDictionary[Value, Summary] = WeakKeyDictionary()


def summarise_updates(value: Value) -> Summary:
    """Each link is walked once."""
    links = []
    for base, box, piece in updates_behind(value):
        if value in _summaries:
            break
        links.append((value, box, piece))
        value = base
    summary = _summaries.get(value) or Summary(value, (), True)
    for link, box, piece in reversed(links):
        only_fills = summary.only_fills and isinstance(piece.op, Const)
        summary = _summaries[link] = Summary(summary.original, boxes.cover(summary.touched, box), only_fills)
    return summary


def inverse(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


def reshape(x: Value, shape: Sequence[int]) -> Value:
    return apply(Reshape(tuple(shape)), x)


def transpose(x: Value, axes: Sequence[int]) -> Value:
    return apply(Transpose(tuple(axes)), x)


def broadcast(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    return apply(Broadcast(shape), reshape(x, (1,) * (len(shape) - x.ndim) + x.shape))


def take_box(x: Value, box: Box) -> Value:
    return apply(Slice(box), x)


def take_span(x: Value, axis: int, span: range) -> Value:
    return take_box(x, boxes.along(x.shape, axis, span))


def update(base: Value, piece: Value, box: Box) -> Value:
    return apply(Update(box), base, piece)


def pad(x: Value, box: Box, shape: Shape, fill: Number = 0) -> Value:
    """The adjoint of a slice: `x` in a box of a larger array."""
    return update(const(fill, x.dtype, shape), x, box)


def concatenate(parts: Sequence[Value], axis: int) -> Value:
    first = parts[0]
    shape = (*first.shape[:axis], sum(part.shape[axis] for part in parts), *first.shape[axis + 1 :])
    result, start = unset(shape, first.dtype), 0
    for part in parts:
        result = update(result, part, boxes.along(shape, axis, range(start, start + part.shape[axis])))
        start += part.shape[axis]
    return result


def positions(shape: Shape, axis: int) -> Value:
    """Each element's own index along `axis`."""
    alone = [extent if k == axis else 1 for k, extent in enumerate(shape)]
    return broadcast(reshape(apply(Iota(shape[axis])), alone), shape)
