"""A total over all pairs for a GPU, a row at a time, so that a row's own operands stay in registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusejit import ops
from fusejit.fusion.accesses import FUSIBLE
from fusejit.ir import Graph, Node, Value, apply, rewrite
from fusejit.regions.rules import Barrier

PAIRS_A_POINT = 32
# Enough rows to fill a GPU with a block for each, and enough in a row to pay for the block's total.
FEWEST_ROWS = SHORTEST_ROW = 512


class RowsEnd(Barrier):
    """Keeps the rows and their total in two kernels."""


def fused_by_rows(graph: Graph, fuse: Callable[[Graph], Graph]) -> Graph:
    totals = _totals_over_pairs(graph)

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if not (isinstance(op := node.op, ops.Reduce) and node in totals):
            return node.on(inputs)
        rows = apply(RowsEnd(), apply(ops.Reduce(op.kind, op.axes[1:]), *inputs))
        return [apply(ops.Reduce(op.kind, op.axes[:1]), rows)]

    if not totals:
        return fuse(graph)
    fused = fuse(rewrite(graph, copy))
    return rewrite(fused, lambda node, inputs: inputs if isinstance(node.op, RowsEnd) else node.on(inputs))


def _totals_over_pairs(graph: Graph) -> set[Node]:
    """Empty if the pairs have any other use than by rows. The fuser's own kernels then share more."""
    largest_read = {value: value.size for value in graph.inputs}
    totals: set[Node] = set()
    after_totals: set[Value] = set()

    def is_pairs(x: Value) -> bool:
        return x.size >= max(FEWEST_ROWS * SHORTEST_ROW, PAIRS_A_POINT * largest_read[x])

    for node in graph.nodes:
        op, read = node.op, max((largest_read[x] for x in node.inputs), default=0)
        largest_read |= {y: read if isinstance(op, FUSIBLE) else y.size for y in node.outputs}
        if not after_totals.isdisjoint(node.inputs):
            after_totals.update(node.outputs)
        if not any(map(is_pairs, node.inputs)) or isinstance(op, ops.Pointwise | ops.Broadcast | ops.Reshape):
            continue
        if not isinstance(op, ops.Reduce) or node.output in after_totals:
            return set()
        (x,) = node.inputs
        if 0 in op.axes:
            if node.output.size > 1 or op.kind == "multiply":
                return set()
            if x.shape[0] >= FEWEST_ROWS and x.size >= x.shape[0] * SHORTEST_ROW:
                totals.add(node)
                after_totals.add(node.output)
    return set() if any(map(is_pairs, graph.outputs)) else totals
