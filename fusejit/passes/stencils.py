"""Making each step of a stencil one pass over one array.

After `u[1:-1] = piece`, simplifying hands `piece` itself to whatever reads `u[1:-1]`. If its neighbours
`u[2:]` and `u[:-2]` are read too, the piece and the array would both be kept in memory.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from fusejit import ops
from fusejit.ir import Graph, Node, Value, apply_many, rewrite
from fusejit.passes.accesses import FREE, FUSIBLE

SMALLEST_GRID = 1024  # elements


def read_pieces_in_place(graph: Graph) -> Graph:
    """For a graph that is about to be fused: simplifying would undo this."""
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
