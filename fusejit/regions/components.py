"""Small state vectors as one carry a component.

A body that unpacks its state and stacks the results moves values along the state's short axis. With that
axis written out it is elementwise, and can run inside a kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeVar

import numpy as np

from fusejit import ops
from fusejit.ir import Graph, Node, Shape, Value, apply, sourced
from fusejit.ops.boxes import Box
from fusejit.regions.loop import Loop
from fusejit.regions.region import values_read

MOST_COMPONENTS = 16

L = TypeVar("L", bound=Loop)


class Components(NamedTuple):
    """An array as its slices along `axis`, each without that axis."""

    axis: int
    items: list[Value]


def without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def unstack(value: Value, axis: int) -> list[Value]:
    if isinstance(value.op, ops.Broadcast):
        # Slicing the broadcast instead would put a sum into the gradient.
        items = [ops.broadcast(item, without(value.shape, axis)) for item in unstack(value.operands[0], axis)]
        return items * (value.shape[axis] // len(items))
    slices = [ops.take_span(value, axis, range(k, k + 1)) for k in range(value.shape[axis])]
    return [ops.reshape(item, without(value.shape, axis)) for item in slices]


def stack(items: Sequence[Value], axis: int) -> Value:
    shape = (*items[0].shape[:axis], 1, *items[0].shape[axis:])
    return ops.concatenate([ops.reshape(item, shape) for item in items], axis)


def short_axis(box: Box, shape: Shape) -> int | None:
    """The only axis that `box` cuts, if it is short."""
    cut = [axis for axis, span in enumerate(box) if span != range(shape[axis])]
    return cut[0] if len(cut) == 1 and shape[cut[0]] <= MOST_COMPONENTS else None


class Splitter:
    """One walk over a body, with the inputs at `axes` given as components."""

    def __init__(self, body: Graph, axes: dict[int, int]) -> None:
        self.values: dict[Value, Value | Components] = {}
        # The axis along which each whole value was first taken apart.
        self.demands: dict[Value, int] = {}
        self.inputs: list[Value] = []
        for k, value in enumerate(body.inputs):
            if k in axes:
                shape = without(value.shape, axes[k])
                items = [Value(shape, value.dtype) for _ in range(value.shape[axes[k]])]
                self.values[value] = Components(axes[k], items)
                self.inputs += items
            else:
                self.inputs.append(value.placeholder())
                self.values[value] = self.inputs[-1]
        for node in body.nodes:
            with sourced(node.source):
                split = self.split(node)
                results = node.on([*map(self.whole, node.inputs)]) if split is None else [split]
            self.values.update(zip(node.outputs, results, strict=True))

    def axis_of(self, value: Value) -> int | None:
        found = self.values[value]
        return found.axis if isinstance(found, Components) else None

    def whole(self, value: Value) -> Value:
        found = self.values[value]
        return stack(found.items, found.axis) if isinstance(found, Components) else found

    def items(self, value: Value, axis: int) -> list[Value]:
        found = self.values[value]
        if isinstance(found, Components) and found.axis == axis:
            return list(found.items)
        self.demands.setdefault(value, axis)
        return unstack(self.whole(value), axis)

    def split(self, node: Node) -> Components | None:
        op, x = node.op, node.inputs[0] if node.inputs else node.outputs[0]
        if isinstance(op, ops.Slice | ops.Update) and (axis := short_axis(op.box, x.shape)) is not None:
            items = self.items(x, axis)
            if isinstance(op, ops.Slice):
                return Components(axis, [items[k] for k in op.box[axis]])
            for k, item in zip(op.box[axis], self.items(node.inputs[1], axis), strict=True):
                items[k] = item
            return Components(axis, items)
        axes = [axis for axis in map(self.axis_of, node.inputs) if axis is not None]
        if not axes:
            return None
        axis = axes[0]
        if isinstance(op, ops.Pointwise):
            columns = [self.items(value, axis) for value in node.inputs]
            return Components(axis, [apply(op, *row) for row in zip(*columns, strict=True)])
        if isinstance(op, ops.Transpose):
            order = [k - (k > axis) for k in op.axes if k != axis]
            return Components(op.axes.index(axis), [ops.transpose(v, order) for v in self.items(x, axis)])
        if isinstance(op, ops.Broadcast):
            items = [ops.broadcast(item, without(op.shape, axis)) for item in self.items(x, axis)]
            return Components(axis, items * (op.shape[axis] // len(items)))
        # Folding a maximum pair by pair would share a tie's gradient unequally.
        if isinstance(op, ops.Reduce) and axis in op.axes and op.kind not in ops.reductions.EXTREMA:
            ufunc = getattr(np, op.kind)
            total = functools.reduce(ufunc, self.items(x, axis))
            others = [k - (k > axis) for k in op.axes if k != axis]
            return Components(axis, [ops.reduce(ufunc, total, others, keepdims=True)])
        return None


def split_state(loop: L, inputs: Sequence[Value]) -> tuple[L, list[Value], dict[int, int]] | None:
    """An elementwise loop over components, its inputs, and the axis along which each output was split."""
    body = loop.body
    axes: dict[int, int] = {}
    while True:
        walk = Splitter(body, axes)
        asked = {k: walk.demands.get(value) for k, value in enumerate(body.inputs)}
        asked |= {k: axis for k in range(loop.carries) if (axis := walk.axis_of(body.outputs[k])) is not None}
        new = {k: axis for k, axis in asked.items() if axis is not None and k not in axes}
        new = {k: axis for k, axis in new.items() if k < loop.first_capture}
        if not new:
            break
        axes |= new
    output_axes = {k: axis for k, axis in axes.items() if k < loop.carries}
    for k in range(loop.carries, len(body.outputs)):
        if (axis := walk.axis_of(body.outputs[k])) is not None:
            output_axes[k] = axis
    outputs = [
        item
        for k, value in enumerate(body.outputs)
        for item in (walk.items(value, output_axes[k]) if k in output_axes else [walk.whole(value)])
    ]
    if not (axes or output_axes) or still_rearranges(outputs):
        return None
    operands = [
        unstack(value, axes[k] + (k >= loop.carries)) if k in axes else [value]
        for k, value in enumerate(inputs)
    ]
    split = replace(
        loop,
        body=Graph(walk.inputs, outputs),
        carries=sum(map(len, operands[: loop.carries])),
        sequences=sum(map(len, operands[loop.carries : loop.first_capture])),
    )
    return split, [item for items in operands for item in items], output_axes


def still_rearranges(outputs: Sequence[Value]) -> bool:
    """If components must be put together again at every step, splitting them only adds work."""
    return any(isinstance(value.op, ops.Update) for value in values_read(outputs))


def applied_to_components(
    loop: L, inputs: Sequence[Value], run: Callable[[L, Sequence[Value]], list[Value]]
) -> list[Value]:
    """`run(loop, inputs)`, with small state vectors split where that makes the body elementwise."""
    # Hoisting first leaves only the slices and updates that every step repeats.
    loop, inputs = loop.hoisted(inputs, inside=(ops.Broadcast,))
    found = split_state(loop, inputs)
    if found is None:
        return run(loop, inputs)
    split, operands, axes = found
    results = iter(run(split, operands))
    return [
        stack([next(results) for _ in range(value.shape[axes[k]])], axes[k] + (k >= loop.carries))
        if k in axes
        else next(results)
        for k, value in enumerate(loop.body.outputs)
    ]
