"""Bytes read and written when a graph runs one op at a time, as NumPy runs it."""

from __future__ import annotations

from fusejit import ops
from fusejit.fusion.accesses import FREE
from fusejit.ir import Graph, Node, Value
from fusejit.regions.scan import Scan
from fusejit.regions.tiled import Tiled


def unfused_bytes(graph: Graph) -> int:
    return sum(map(node_bytes, graph.nodes))


def node_bytes(node: Node) -> int:
    op = node.op
    if isinstance(op, (*FREE, ops.Table)):
        return 0
    if op.graphs:
        return repeats(node) * max(map(unfused_bytes, op.graphs))
    if isinstance(op, ops.Update | ops.Scatter):  # in place: the rest of the base is not touched
        return sum(map(stored_bytes, node.inputs[1:])) + node.inputs[1].nbytes
    if isinstance(op, ops.Gather):
        return sum(map(stored_bytes, node.inputs[1:])) + 2 * node.output.nbytes
    return sum(map(stored_bytes, set(node.inputs))) + sum(value.nbytes for value in node.outputs)


def repeats(node: Node) -> int:
    """How often an op runs its inner graph. A `while_loop`, whose count depends on the data, counts once."""
    if isinstance(node.op, Tiled):
        return node.op.blocks
    return node.op.length if isinstance(node.op, Scan) else 1


def stored_bytes(value: Value) -> int:
    """A broadcast operand is read at its own size, and a constant not at all."""
    least = value.nbytes
    while isinstance(value.op, ops.View):
        value = value.operands[0]
        least = min(least, value.nbytes)
    return 0 if isinstance(value.op, ops.Const) else least
