"""The ways in which each op can be computed a block at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.ir import Node, Shape, Value, apply
from fusejit.ops.matmul import Matmul
from fusejit.ops.views import summarise_updates
from fusejit.regions.tiled import resized


class Cut(NamedTuple):
    """The axis along which each input is cut, or None for one that every block reads whole.

    Without an `output` axis the blocks' results are partial, and have to be folded together.
    """

    inputs: tuple[int | None, ...]
    output: int | None


def cuts(node: Node) -> Iterator[Cut]:
    op, count = node.op, len(node.inputs)
    if isinstance(op, Matmul):
        yield from _product_cuts(node, op)
        return
    if not isinstance(op, ops.Pointwise | ops.View | ops.Const | ops.Update | ops.Reduce | ops.Gather):
        if isinstance(op, ops.Scatter) and isinstance(
            node.inputs[0].op, ops.Const | ops.Pointwise | ops.Scatter
        ):
            yield from _own_row_cuts(node.inputs[3:], node.inputs[0], count, is_write=True)
        return
    shape = node.output.shape
    if isinstance(op, ops.Reduce):
        for axis in _long_axes(node.inputs[0].shape):
            if axis not in op.axes or op.kind != "multiply":  # a partial product may leave the range
                yield Cut((axis,), None if axis in op.axes else axis)
        return
    if isinstance(op, ops.Gather):
        yield from _own_row_cuts(node.inputs[1:], node.inputs[0], count, is_write=False)
    # Cutting an update of any other array would copy what can stay in place.
    if isinstance(op, ops.Update) and not isinstance(summarise_updates(node.output).original.op, ops.Const):
        return
    for axis in _long_axes(shape):
        source = node.inputs[0].shape if count else ()
        if isinstance(op, ops.Broadcast):
            yield Cut((axis if source[axis] > 1 else None,), axis)
        elif isinstance(op, ops.Transpose):
            yield Cut((op.axes[axis],), axis)
        elif isinstance(op, ops.Reshape):
            before = math.prod(shape[:axis])
            yield from (Cut((k,), axis) for k in _long_axes(source) if math.prod(source[:k]) == before)
        elif isinstance(op, ops.Gather):
            yield Cut((None, *[axis] * (count - 1)), axis)
        elif not isinstance(op, ops.Slice | ops.Update) or op.box[axis] == range(source[axis]):
            yield Cut((axis,) * count, axis)


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, extent in enumerate(shape) if extent > 1]


def _product_cuts(node: Node, op: Matmul) -> Iterator[Cut]:
    if node.output.dtype.char not in "fd":
        return
    row = node.output.ndim - 2
    pairs: list[tuple[int | None, int | None, int | None]] = [
        (k if node.inputs[0].shape[k] > 1 else None, k if node.inputs[1].shape[k] > 1 else None, k)
        for k in range(row)
    ]
    a, b = (row + 1 if turn else row for turn in op.turned)
    pairs += [(a, None, row), (2 * row + 1 - a, b, None), (None, 2 * row + 1 - b, row + 1)]
    for *factors, output in pairs:
        if any(k is not None and x.shape[k] > 1 for x, k in zip(node.inputs, factors, strict=False)):
            yield Cut((*factors, *([] if op.masked is None else [factors[op.masked]])), output)


def counted_axis(index: Value) -> int | None:
    """The axis along which an index array counts 0, 1, 2 and so on, if that is all that it does."""
    views = []
    while isinstance(index.op, ops.Broadcast | ops.Reshape | ops.Transpose) and index.node:
        views.append(index.node)
        (index,) = index.operands
    if isinstance(index.op, ops.Table):
        if index.ndim != 1 or not np.array_equal(index.op.array, np.arange(index.size)):
            return None
    elif not isinstance(index.op, ops.Iota):
        return None
    axis: int | None = 0
    for view in reversed(views):
        found = (cut.output for cut in cuts(view) if cut.inputs == (axis,) and cut.output is not None)
        if (axis := next((k for k in found if view.output.shape[k] == index.size), None)) is None:
            return None
    return axis


def _own_row_cuts(indices: Sequence[Value], array: Value, count: int, is_write: bool) -> Iterator[Cut]:
    """As in `x[np.arange(n), labels]`: each row of the indices stays within its row of the array."""
    for axis, index in enumerate(indices):
        along = counted_axis(index)
        if along is not None and index.shape[along] == array.shape[axis]:
            yield Cut((axis, *[along] * (count - 1)), axis if is_write else along)


def on_block(node: Node, cut: Cut, extent: int, inputs: Sequence[Value]) -> Value:
    """The node on blocks of its inputs. `extent` is that of the result's block, if the result is cut."""
    op, axis = node.op, cut.output
    if isinstance(op, Matmul):
        return apply(op, *inputs)
    if isinstance(op, ops.Reduce):
        return ops.reduce(getattr(np, op.kind), inputs[0], op.axes, keepdims=True)
    assert axis is not None
    if isinstance(op, ops.Gather | ops.Scatter) and (row := cut.inputs[0]) is not None:
        at, along = len(inputs) - inputs[0].ndim + row, cut.inputs[1]
        assert along is not None
        inputs = [*inputs[:at], ops.positions(inputs[at].shape, along), *inputs[at + 1 :]]
    elif isinstance(op, ops.Const | ops.Broadcast | ops.Reshape):
        op = replace(op, shape=resized(op.shape, axis, extent))
    elif isinstance(op, ops.Slice | ops.Update):
        op = replace(op, box=(*op.box[:axis], range(extent), *op.box[axis + 1 :]))
    return apply(op, *inputs)
