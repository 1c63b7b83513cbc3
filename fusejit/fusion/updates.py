"""Arranging writes and the reads around them, just before fusion: simplifying would undo it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.fusion.accesses import FREE, FUSIBLE
from fusejit.ir import Graph, Node, Value, apply_many, rewrite
from fusejit.ops.indexing import last_writes
from fusejit.passes.loops import optimise_loops
from fusejit.passes.simplify import simplify
from fusejit.regions.loop import Loop

SMALLEST_GRID = 1024  # elements
MOST_EARLY_READS = 16  # each may take a kernel; beyond this, one copy of the array costs less


def arrange_updates(graph: Graph, in_order: bool) -> Graph:
    """`in_order`: the device makes a scatter's writes one after another."""
    if not in_order and assigns(graph):
        # A gradient asks which writes last too, and in a loop the answer may be the same at every step.
        graph = optimise_loops(simplify(rewrite(graph, assign_in_any_order)))
    return read_before_writing(read_pieces_in_place(graph))


def assigns(graph: Graph) -> bool:
    return any(node.op == ops.Scatter("last") or any(map(assigns, node.op.graphs)) for node in graph.nodes)


def assign_in_any_order(node: Node, inputs: list[Value]) -> Sequence[Value]:
    """Find the last write to each position first, and make only those."""
    if node.op == ops.Scatter("last"):
        base, values, active, *indices = inputs
        return [ops.scatter("set", base, indices, values, last_writes(base.shape, indices, active))]
    if isinstance(node.op, Loop):
        return apply_many(replace(node.op, body=rewrite(node.op.body, assign_in_any_order)), *inputs)
    return node.on(inputs)


def read_before_writing(graph: Graph) -> Graph:
    """Move the slices of an array ahead of its update, which can then be in place."""
    writers: dict[Value, Node] = {}
    late: dict[Node, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(node.op, ops.Update | ops.Scatter) and not isinstance(node.inputs[0].op, ops.Const):
            writers.setdefault(node.inputs[0], node)
        elif isinstance(node.op, ops.Slice) and node.inputs[0] in writers:
            late[writers[node.inputs[0]]].append(node)
    moved: dict[Node, Sequence[Value]] = {}

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if len(reads := late.get(node, ())) <= MOST_EARLY_READS:
            moved.update({read: read.on(inputs[:1]) for read in reads})
        return moved.get(node) or node.on(inputs)

    return rewrite(graph, copy) if late else graph


def read_pieces_in_place(graph: Graph) -> Graph:
    """Make each step of a stencil one pass over one array.

    After `u[1:-1] = piece`, simplifying hands `piece` itself to whatever reads `u[1:-1]`. If `u[2:]` and
    `u[:-2]` are read too, the piece and the array would both be kept in memory.
    """
    slices = Counter(node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Slice))
    steps = {value.node for value, count in slices.items() if count > 1 and fills_grid(value)}
    homes: dict[Value, Value] = {}

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        results = node.on([homes.get(value, value) for value in inputs])
        if node in steps and isinstance(node.op, ops.Update):
            homes.setdefault(inputs[1], apply_many(ops.Slice(node.op.box), *results)[0])
        return results

    return rewrite(graph, copy) if steps else graph


def fills_grid(value: Value) -> bool:
    if not isinstance(value.op, ops.Update):
        return False
    piece = value.operands[1]
    is_computed = isinstance(piece.op, FUSIBLE) and not isinstance(piece.op, FREE)
    return is_computed and SMALLEST_GRID <= value.size < 2 * piece.size
