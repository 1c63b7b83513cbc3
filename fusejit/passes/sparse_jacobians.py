"""A sparse Jacobian's entries, read from one batched pass over the colours of its pattern."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.autodiff.reverse import active_values
from fusejit.errors import TraceError
from fusejit.ir import (
    Array,
    Cotangent,
    Graph,
    Namespace,
    Node,
    Op,
    SparseCotangent,
    Terms,
    Type,
    Value,
    apply,
)
from fusejit.ir.graph import nodes_behind
from fusejit.ops.sources import INDEX
from fusejit.passes.colouring import column_colours, reverse_rows, star_colours
from fusejit.passes.forward import push_forward, undefined
from fusejit.passes.jacobians import LinearMap, computed_from, dense_or_zeros, forward_map, reverse_map
from fusejit.passes.loops import share_loops
from fusejit.passes.simplify import simplify
from fusejit.passes.sparsity import Integers, Pattern, patterns


class SparseBlock(NamedTuple):
    """`entries` maps the function's inputs to the numbers at the positions of `pattern`."""

    pattern: Pattern
    entries: Graph


@dataclass(frozen=True)
class Take(Op):
    """`(vector, positions)`. A gather would fuse with the pass before it, and scatter that pass's loads."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[1].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0].take(arrays[1])

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        return [SparseCotangent(g, indices=node.inputs[1:]), None]


def deciding_indices(graph: Graph, wanted: int) -> list[Value]:
    """The integers that pick among differentiated elements, and that other data alone decides."""
    moving = computed_from(graph, graph.inputs[:wanted])
    active = active_values(graph, [k < wanted for k in range(len(graph.inputs))])
    indices = [
        value
        for node in graph.nodes
        if (isinstance(node.op, ops.Gather | ops.Scatter) or node.op.graphs)
        and not active.isdisjoint(node.inputs)
        for value in node.inputs
        if _is_integer(value) and value not in moving
    ]
    given = computed_from(graph, graph.inputs)
    integers = computed_from(graph, [x for x in graph.inputs if _is_integer(x)])

    def is_origin(value: Value) -> bool:
        from_data = [x for x in value.operands if x in given]
        return (
            _is_integer(value)
            and value in given
            and not (from_data and all(x in integers for x in from_data))
        )

    read = [value for node in nodes_behind(indices, is_origin) for value in node.inputs]
    return [value for value in dict.fromkeys([*read, *indices]) if is_origin(value)]


def _is_integer(value: Value) -> bool:
    return value.dtype.kind in "iu"


def sparse_block(graph: Graph, position: int, is_symmetric: bool) -> SparseBlock:
    """The Jacobian of a graph's one output with respect to the input at `position`."""
    graph = simplify(graph, keep_rules=True)
    x, (y,) = graph.inputs[position], graph.outputs
    dtype, seed = np.result_type(x.dtype, y.dtype), x.placeholder()
    _, (tangent,) = push_forward(
        graph, graph.inputs, [Cotangent(seed) if v is x else None for v in graph.inputs]
    )
    results = [dense_or_zeros(tangent, y)]
    if message := undefined(results):
        raise TraceError(message)
    linear = share_loops(simplify(Graph([seed, *graph.inputs], results), keep_rules=True))
    (pattern,) = patterns(linear, linear.inputs[0])
    rows, columns = pattern.rows, pattern.columns
    if not len(columns):
        return SparseBlock(pattern, Graph(graph.inputs, [ops.const(0, dtype, (0,))]))
    if is_symmetric:
        pattern = Pattern.of(np.append(rows, columns), np.append(columns, rows), x.size, x.size)
        rows, columns, colours = pattern.rows, pattern.columns, star_colours(pattern)
        is_direct = colours[columns] <= colours[rows]
        seeded, read = np.where(is_direct, columns, rows), np.where(is_direct, rows, columns)
        entries = _read(forward_map(graph, position), colours, seeded, read)
        return SparseBlock(pattern, Graph(graph.inputs, [ops.cast(entries, dtype)]))

    is_reverse = reverse_rows(pattern)[rows] & (y.dtype.kind != "c")
    entries = ops.unset((len(rows),), dtype)
    if not is_reverse.all():
        colours = column_colours(Pattern.of(rows[~is_reverse], columns[~is_reverse], y.size, x.size))
        entries = ops.cast(_read(forward_map(graph, position), colours, columns, rows), dtype)
    if is_reverse.any():
        rows, columns = rows[is_reverse], columns[is_reverse]
        colours = column_colours(Pattern.of(columns, rows, x.size, y.size))
        found = ops.cast(_read(reverse_map(graph, 0, [position]), colours, rows, columns), dtype)
        entries = (
            found
            if is_reverse.all()
            else ops.scatter("set", entries, [_table(np.flatnonzero(is_reverse))], found)
        )
    return SparseBlock(pattern, Graph(graph.inputs, [entries]))


def _table(integers: Integers) -> Value:
    """In the fewest bytes, as every call reads all of it."""
    return ops.cast(ops.table(integers.astype(np.min_scalar_type(-int(integers.max()) - 1))), INDEX)


def _read(linear: LinearMap, colours: Integers, seeded: Integers, read: Integers) -> Value:
    """For each entry, the result's element `read` along the colour of the seed's element `seeded`."""
    count = int(colours.max()) + 1
    (sums,), batch = linear.along(ops.reshape(_table(colours), linear.graph.inputs[0].shape), count)
    chosen = np.maximum(colours[seeded], 0)
    places = read * count + chosen if batch.last else chosen * (sums.size // count) + read
    return apply(Take(), ops.reshape(sums, (sums.size,)), ops.table(places.astype(INDEX)))
