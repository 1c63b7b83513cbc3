"""A small function, written out number by number.

Slices, stacks and little products then move nothing, and over a batch all of it is one elementwise kernel.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from fusejit import ops
from fusejit.autodiff.saving import RECOMPUTED
from fusejit.ir import Graph, Node, Value, apply, sourced
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.reductions import EXTREMA
from fusejit.passes import small_linalg
from fusejit.passes.scalarise import SOURCES, Elements, each, elements_of, folded
from fusejit.passes.simplify import simplify
from fusejit.regions.rules import CustomVjp, Identity

LARGEST_VALUE = 128  # elements
MOST_OPERANDS = 96
MOST_OPERATIONS = 1500
# Between library calls, elements would only have to be put together again.
FUSING = (*RECOMPUTED, ops.Reduce, ops.Scatter, Cumulative, Identity, CustomVjp)


def is_small(graph: Graph) -> bool:
    """Whether a simplified graph is small, and moves elements about in a way that no lanes could follow."""
    values = [*graph.inputs, *[value for node in graph.nodes for value in node.outputs]]
    if not all(0 < value.size <= LARGEST_VALUE for value in values):
        return False
    computing = [node for node in graph.nodes if isinstance(node.op, ops.Pointwise | ops.Gather | ops.Reduce)]
    return (
        sum(value.size for value in (*graph.inputs, *graph.outputs)) <= MOST_OPERANDS
        and sum(node.inputs[-1].size for node in computing) <= MOST_OPERATIONS
        and all(isinstance(node.op, FUSING) or _is_small_routine(node) for node in graph.nodes)
        and any(map(_moves_elements, graph.nodes))
    )


def _moves_elements(node: Node) -> bool:
    if isinstance(node.op, ops.Slice | ops.Update | ops.Gather | ops.Scatter):
        return True
    if isinstance(node.op, ops.Reduce):
        return node.output.size > 1
    return _is_small_routine(node)


def _is_small_routine(node: Node) -> bool:
    return bool(node.inputs) and small_linalg.can_write_out(node.op, node.inputs[0])


def written_out(graph: Graph) -> Graph:
    """The same function, with the same derivatives."""
    inputs = [value.placeholder() for value in graph.inputs]
    walk = ElementWalk(dict(zip(graph.inputs, inputs, strict=True)))
    for node in graph.nodes:
        with sourced(node.source):
            walk.add(node)
    return simplify(Graph(inputs, map(walk.whole, graph.outputs)), keep_rules=True)


class ElementWalk:
    """Each value is held whole, or as its elements, until it is needed the other way.

    An element keeps one axis: fusion takes a reshaped piece for a free one, and would not write it in place.
    """

    def __init__(self, wholes: dict[Value, Value]) -> None:
        self.wholes = wholes
        self.parts: dict[Value, Elements] = {}

    def elements(self, value: Value) -> Elements:
        if value not in self.parts:
            self.parts[value] = each(lambda x: ops.reshape(x, (1,)), elements_of(self.wholes[value]))
        return self.parts[value]

    def whole(self, value: Value) -> Value:
        if value not in self.wholes:
            self.wholes[value] = ops.reshape(ops.concatenate(list(self.parts[value].flat), 0), value.shape)
        return self.wholes[value]

    def known(self, values: Sequence[Value]) -> list[Elements] | None:
        arrays = [each(ops.constant_of, self.elements(value)) for value in values]
        if any(item is None for array in arrays for item in array.flat):
            return None
        return [array.astype(value.dtype) for array, value in zip(arrays, values, strict=True)]

    def add(self, node: Node) -> None:
        if _is_small_routine(node):
            self.parts.update(zip(node.outputs, self.factorised(node), strict=True))
        elif (elements := self.split(node)) is not None:
            self.parts[node.output] = elements
        else:
            self.wholes.update(zip(node.outputs, node.on([*map(self.whole, node.inputs)]), strict=True))

    def split(self, node: Node) -> Elements | None:
        op, inputs = node.op, node.inputs
        if isinstance(op, SOURCES):
            return each(lambda number: ops.const(number, node.output.dtype, (1,)), op.evaluate(np))
        if isinstance(op, ops.View | ops.Update):
            return np.asarray(op.evaluate(np, *map(self.elements, inputs)))
        if isinstance(op, ops.Pointwise):
            return each(functools.partial(apply, op), *map(self.elements, inputs))
        # Folding a maximum pair by pair would share a tie's gradient unequally.
        if isinstance(op, ops.Reduce) and not (op.kind in EXTREMA and ops.is_float(node.output.dtype)):
            return folded(op, self.elements(inputs[0]), node.output)
        if isinstance(op, Cumulative) and op.kind in ("add", "multiply") and not op.reverse:
            running = np.frompyfunc(functools.partial(ops.call, getattr(np, op.kind)), 2, 1)
            return np.asarray(running.accumulate(self.elements(inputs[0]), op.axis))
        if isinstance(op, ops.Gather) and (indices := self.known(inputs[1:])) is not None:
            source = self.elements(inputs[0])
            return each(lambda *index: source[index], *indices)
        if isinstance(op, ops.Scatter) and op.mode != "maximum" and (indices := self.known(inputs[3:])):
            result, (values, active) = self.elements(inputs[0]).copy(), map(self.elements, inputs[1:3])
            for value, is_active, *at in zip(
                values.flat, active.flat, *[k.flat for k in indices], strict=True
            ):
                old = result[tuple(at)]
                result[tuple(at)] = ops.where(is_active, old + value if op.mode == "add" else value, old)
            return result
        return None

    def factorised(self, node: Node) -> list[Elements]:
        results = [np.empty(value.shape, object) for value in node.outputs]
        for item in np.ndindex(node.inputs[0].shape[:-2]):
            matrices = [self.elements(value)[item].tolist() for value in node.inputs]
            for result, part in zip(results, small_linalg.written_out(node.op, *matrices), strict=True):
                result[item] = part
        return results
