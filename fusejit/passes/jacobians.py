"""Whole Jacobians: a derivative along each of many seeds.

A seed is a one-hot mask, not an array of zeros, so a NaN stays in its own entry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.autodiff.saving import RECOMPUTED
from fusejit.ir import Cotangent, Graph, Shape, Value, apply, apply_many, rewrite
from fusejit.ops.boxes import Box
from fusejit.ops.pointwise import BOOL
from fusejit.ops.sources import INDEX
from fusejit.passes import small
from fusejit.passes.batch import Batch, Batched
from fusejit.passes.forward import push_forward, undefined
from fusejit.passes.simplify import simplify
from fusejit.regions.blocks import InBlocks
from fusejit.regions.components import stack
from fusejit.regions.region import values_read

# A few seeds each get code of their own, in which what they do not reach is not computed.
FEW_SEEDS, FEW_SEEDS_ON_LONG_ARRAYS, LONG_ARRAY = 16, 64, 1 << 12
MOST_UNROLLED_NODES = 8000
# In bytes of the largest temporary: up to the first there is one block, and past it blocks of the second.
LARGEST_WHOLE_BATCH, BLOCK_BYTES = 1 << 24, 1 << 21
SHORTEST_BLOCK = 8
SHORT_ROW = 32


class LinearMap(NamedTuple):
    """`graph` takes a seed's mask and then `captures`, the values that all seeds share."""

    graph: Graph
    captures: list[Value]

    @staticmethod
    def of(mask: Value, results: Sequence[Value]) -> LinearMap:
        moving = computed_from(Graph([], results), [mask])

        def is_shared(value: Value) -> bool:
            # A view costs a kernel nothing, whereas handing it over would copy it.
            return value not in moving and not isinstance(value.op, ops.View | ops.Const | ops.Iota)

        captures = [value for value in values_read(results, is_shared) if is_shared(value)]
        return LinearMap(rewrite(Graph([mask, *captures], results)), captures)

    def along(self, labels: Value, count: int) -> tuple[list[Value], Batch]:
        """The results, over a batch of `count` seeds of which the k-th is where `labels` is k."""
        mask, *shared = self.graph.inputs
        stored = [value for value in computed_from(self.graph, [mask]) if not isinstance(value.op, ops.View)]
        largest = max(stored, key=lambda value: value.nbytes)
        nbytes = max(largest.nbytes, 8 * mask.size, *[y.nbytes for y in self.graph.outputs])
        size = count
        if nbytes * count > LARGEST_WHOLE_BATCH:
            size = max(BLOCK_BYTES // nbytes, min(SHORTEST_BLOCK, LARGEST_WHOLE_BATCH // nbytes), 1)
        row = next((extent for extent in reversed(largest.shape) if extent > 1), 1)
        batch = Batch(size, last=row < min(size, SHORT_ROW))

        def block(start: Value, labels: Value, *captures: Value) -> list[Value]:
            seeds = ops.positions(batch.shape(labels.shape), batch.axis % (labels.ndim + 1))
            chosen = ops.call(np.equal, batch.spread(Batched(labels - start, False)), seeds)
            results = batch.apply(self.graph, [Batched(chosen), *[Batched(x, False) for x in captures]])
            return list(map(batch.spread, results))

        if size == count:
            return block(ops.const(0, INDEX), labels, *self.captures), batch
        parameters = [Value((), INDEX), labels.placeholder(), *[value.placeholder() for value in shared]]
        op = InBlocks(Graph(parameters, block(*parameters)), count, batch.axis)
        return list(apply_many(op, labels, *self.captures)), batch


def computed_from(graph: Graph, sources: Sequence[Value]) -> dict[Value, None]:
    """`sources` and all that depends on them, as an ordered set."""
    found = dict.fromkeys(sources)
    for node in graph.nodes:
        if not found.keys().isdisjoint(node.inputs):
            found.update(dict.fromkeys(node.outputs))
    return found


def dense_or_zeros(found: Cotangent | None, like: Value) -> Value:
    return ops.full_like(like, 0) if found is None else ops.dense(found)


def _seed(like: Value, mask: Value) -> Cotangent:
    return Cotangent(ops.cast(mask, like.dtype), mask)


def forward_map(graph: Graph, position: int) -> LinearMap:
    """From a set of elements of one input to the sum of their columns, for each output."""
    x = graph.inputs[position]
    mask = Value(x.shape, BOOL)
    return LinearMap.of(mask, _columns(graph, position, _seed(x, mask)))


def reverse_map(graph: Graph, position: int, wanted: Sequence[int]) -> LinearMap:
    """From a set of elements of one output to the sum of their rows, for each `wanted` input."""
    y = graph.outputs[position]
    mask = Value(y.shape, BOOL)
    return LinearMap.of(mask, _rows(graph, y, _seed(y, mask), wanted))


def _columns(graph: Graph, position: int, seed: Cotangent) -> list[Value]:
    seeds = [seed if k == position else None for k in range(len(graph.inputs))]
    outputs, tangents = push_forward(graph, graph.inputs, seeds)
    return list(map(dense_or_zeros, tangents, outputs))


def _rows(graph: Graph, y: Value, seed: Cotangent, wanted: Sequence[int]) -> list[Value]:
    flags = [k in wanted for k in range(len(graph.inputs))]
    gradients = backpropagate(Graph(graph.inputs, [y]), [seed], flags)
    return [dense_or_zeros(gradients[k], graph.inputs[k]) for k in wanted]


def _elements(shape: Shape) -> list[Box]:
    return [tuple(range(k, k + 1) for k in index) for index in np.ndindex(shape)]


def _unrolls(graph: Graph, seeds: int) -> bool:
    if seeds <= 1:
        return True
    fusible = all(isinstance(node.op, (*RECOMPUTED, ops.Reduce, ops.Scatter)) for node in graph.nodes)
    is_long = any(value.size >= LONG_ARRAY for node in graph.nodes for value in node.outputs)
    few = FEW_SEEDS_ON_LONG_ARRAYS if is_long else FEW_SEEDS
    return fusible and seeds <= few and seeds * len(graph.nodes) <= MOST_UNROLLED_NODES


def _stacked(
    like: Value, unrolls: bool, one: Callable[[Box], list[Value]], many: Callable[[], LinearMap]
) -> list[Value]:
    """For each result, its values along all the elements of `like`, whose axes come first."""
    if unrolls:
        stacks = [stack(alike, 0) for alike in zip(*map(one, _elements(like.shape)), strict=True)]
        return [ops.reshape(y, (*like.shape, *y.shape[1:])) for y in stacks]
    stacks, batch = many().along(ops.reshape(apply(ops.Iota(like.size)), like.shape), like.size)
    if not batch.last:
        return [ops.reshape(y, (*like.shape, *y.shape[1:])) for y in stacks]
    return [_rotated(ops.reshape(y, (*y.shape[:-1], *like.shape)), y.ndim - 1) for y in stacks]


def _rotated(x: Value, count: int) -> Value:
    """With its first `count` axes last."""
    return ops.transpose(x, [*range(count, x.ndim), *range(count)])


def _by_columns(graph: Graph, wanted: int) -> list[list[Value]]:
    unrolls = _unrolls(graph, sum(x.size for x in graph.inputs[:wanted]))

    def of_input(position: int, x: Value) -> list[Value]:
        def one(box: Box) -> list[Value]:
            mask = ops.pad(ops.const(True, bool, (1,) * x.ndim), box, x.shape)
            value = ops.pad(ops.const(1, x.dtype, (1,) * x.ndim), box, x.shape)
            return _columns(graph, position, Cotangent(value, mask if x.size > 1 else None))

        if not x.size:
            return [ops.const(0, y.dtype, (*y.shape, *x.shape)) for y in graph.outputs]
        return [_rotated(y, x.ndim) for y in _stacked(x, unrolls, one, lambda: forward_map(graph, position))]

    columns = [of_input(position, x) for position, x in enumerate(graph.inputs[:wanted])]
    return [[column[k] for column in columns] for k in range(len(graph.outputs))]


def _by_rows(graph: Graph, wanted: int) -> list[list[Value]]:
    unrolls = _unrolls(graph, sum(y.size for y in graph.outputs))

    def of_output(position: int, y: Value) -> list[Value]:
        def one(box: Box) -> list[Value]:
            element = ops.take_box(y, box)
            return _rows(graph, element, Cotangent(ops.full_like(element, 1)), range(wanted))

        if not y.size:
            return [ops.const(0, x.dtype, (*y.shape, *x.shape)) for x in graph.inputs[:wanted]]
        return _stacked(y, unrolls, one, lambda: reverse_map(graph, position, range(wanted)))

    return [of_output(position, y) for position, y in enumerate(graph.outputs)]


def jacobians(graph: Graph, wanted: int) -> Graph:
    """For each output in turn, its Jacobian in each of the first `wanted` inputs, which are real."""
    graph = simplify(graph, keep_rules=True)
    columns, rows = sum(x.size for x in graph.inputs[:wanted]), sum(y.size for y in graph.outputs)
    scalar = small.written_out(graph) if small.is_small(graph) else None
    if scalar is not None and _unrolls(scalar, min(columns, rows)):
        graph = scalar
    is_complex = any(y.dtype.kind == "c" for y in graph.outputs)
    # For one number either mode will do. Forward stores no steps of a loop; reverse knows tied eigenvalues.
    is_forward = columns <= rows and (rows != 1 or any(node.op.graphs for node in graph.nodes))
    blocks = _by_columns(graph, wanted) if is_forward or is_complex else None
    if blocks is None or (undefined([block for row in blocks for block in row]) and not is_complex):
        blocks = _by_rows(graph, wanted)
    outputs = [
        ops.cast(block, np.result_type(y.dtype, x.dtype))
        for row, y in zip(blocks, graph.outputs, strict=True)
        for block, x in zip(row, graph.inputs, strict=False)
    ]
    result = Graph(graph.inputs, outputs)
    return small.written_out(result) if graph is scalar and columns * rows <= small.LARGEST_VALUE else result
