"""A loop over a few numbers, written out number by number so that it runs inside one kernel.

Filters and small systems mix the elements of their state, through sums and little matrix products. No lanes
can follow that, but registers can.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from fusejit import ops
from fusejit.ir import Graph, Node, Value, apply, sourced
from fusejit.passes.simplify import simplify
from fusejit.regions.components import stack
from fusejit.regions.loop import Loop
from fusejit.regions.region import is_elementwise

# Both are within what the kernel of a loop takes.
MOST_OPERATIONS = 1200
MOST_OPERANDS = 140

SOURCES = (ops.Const, ops.Iota, ops.Table)

Elements: TypeAlias = np.ndarray[Any, Any]  # of values without axes


def scalarised(loop: Loop, inputs: Sequence[Value]) -> list[Value] | None:
    """The results of `loop` from a loop with only scalar state, if it needs that and is small enough."""
    body = loop.body
    if not (mixes_elements(loop) and is_small(loop)):
        return None
    parameters = [value.placeholder() for value in body.inputs]
    walk = ScalarBody(dict(zip(body.inputs[loop.carries :], parameters[loop.carries :], strict=True)))
    for value in body.inputs[: loop.carries]:
        walk.parts[value] = each(Value.placeholder, elements_of(value))
    if not all(walk.add(node) for node in body.nodes):
        return None
    carries = [part for value in body.inputs[: loop.carries] for part in walk.parts[value].flat]
    outputs = [part for value in body.outputs for part in walk.elements(value).flat]
    scalar = replace(
        loop, body=simplify(Graph([*carries, *parameters[loop.carries :]], outputs)), carries=len(carries)
    )
    initial = [part for value in inputs[: loop.carries] for part in elements_of(value).flat]
    results = iter(scalar.applied([*initial, *inputs[loop.carries :]], inside=(ops.View,)))
    joined = []
    for value in body.outputs:
        parts = [next(results) for _ in range(value.size)]
        joined.append(ops.reshape(stack(parts, parts[0].ndim), (*parts[0].shape, *value.shape)))
    return joined


def mixes_elements(loop: Loop) -> bool:
    body = loop.body
    state = loop.computed_from(body.inputs[: loop.carries])
    moves = (ops.Slice, ops.Transpose)
    return (
        not is_elementwise(body)
        or len({value.shape for value in body.outputs if value.size > 1}) > 1
        or any(isinstance(value.op, moves) for value in state)
    )


def is_small(loop: Loop) -> bool:
    body = loop.body
    values = [*body.inputs[: loop.carries], *body.outputs]
    operands = sum(value.size for value in values) + len(body.inputs) - loop.carries
    computing = [node for node in body.nodes if isinstance(node.op, ops.Pointwise | ops.Gather | ops.Reduce)]
    operations = sum(node.inputs[-1].size for node in computing)
    sizes = [value.size for value in (*values, *[v for node in body.nodes for v in node.outputs])]
    return (
        operands <= MOST_OPERANDS
        and operations <= MOST_OPERATIONS
        and 0 < min(sizes) <= max(sizes) <= MOST_OPERATIONS
    )


def each(function: Any, *arrays: Elements) -> Elements:
    result = np.empty(arrays[0].shape, object)
    for index in np.ndindex(result.shape):
        result[index] = function(*[array[index] for array in arrays])
    return result


def elements_of(value: Value) -> Elements:
    result = np.empty(value.shape, object)
    for index in np.ndindex(value.shape):
        result[index] = ops.reshape(ops.take_box(value, tuple(range(k, k + 1) for k in index)), ())
    return result


class ScalarBody:
    """Sequences, captures and views of them stay whole: a kernel reads single elements of those."""

    def __init__(self, whole: dict[Value, Value]) -> None:
        self.whole = whole
        self.parts: dict[Value, Elements] = {}

    def elements(self, value: Value) -> Elements:
        if value not in self.parts:
            self.parts[value] = elements_of(self.whole[value])
        return self.parts[value]

    def add(self, node: Node) -> bool:
        """False for an op that cannot be written out."""
        op = node.op
        with sourced(node.source):
            if isinstance(op, (ops.View, *SOURCES)) and all(value in self.whole for value in node.inputs):
                (self.whole[node.output],) = node.on([self.whole[value] for value in node.inputs])
            elif isinstance(op, ops.View | ops.Update):
                self.parts[node.output] = op.evaluate(np, *map(self.elements, node.inputs))
            elif isinstance(op, ops.Pointwise):
                self.parts[node.output] = each(functools.partial(apply, op), *map(self.elements, node.inputs))
            elif isinstance(op, ops.Gather) and node.inputs[0] in self.whole:
                read = functools.partial(apply, op, self.whole[node.inputs[0]])
                self.parts[node.output] = each(read, *map(self.elements, node.inputs[1:]))
            elif isinstance(op, ops.Reduce):
                self.parts[node.output] = folded(op, self.elements(node.inputs[0]), node.output)
            else:
                return False
        return True


def folded(op: ops.Reduce, elements: Elements, result: Value) -> Elements:
    rows = np.moveaxis(elements, op.axes, range(-len(op.axes), 0)).reshape(result.size, -1)
    totals = np.empty(result.size, object)
    for k, row in enumerate(rows):
        totals[k] = functools.reduce(getattr(np, op.kind), row)
    return totals.reshape(result.shape)
