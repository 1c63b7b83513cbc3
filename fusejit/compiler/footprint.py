"""An estimate of the memory that a compiled graph holds, by which caches bound themselves."""

from __future__ import annotations

from fusejit import ops
from fusejit.ir import Graph

NODE_BYTES = 1 << 10  # a node, its values, and its share of what the compiler derives from it


def graph_bytes(graph: Graph) -> int:
    arrays = sum(node.output.nbytes for node in graph.nodes if isinstance(node.op, ops.Table))
    inner = sum(graph_bytes(nested) for node in graph.nodes for nested in node.op.graphs)
    return NODE_BYTES * len(graph.nodes) + arrays + inner
