"""What a graph's kernels save against NumPy, estimated from counts. The unit is about a nanosecond."""

from __future__ import annotations

from fusejit import ops
from fusejit.ir import Graph, Node
from fusejit.nests.independence import work_of
from fusejit.nests.nest import LoopNest
from fusejit.ops.pointwise import Pointwise
from fusejit.regions.loop import Loop

PER_OPERATION = 300  # NumPy's dispatch. Each element saves one unit more, a trip through memory.
PER_TRACED_VALUE = 1_000_000  # what a trace spends on a value that Python needs from the kernels
PER_FORCED_VALUE = 10_000 + PER_TRACED_VALUE // 25  # what a warm call spends on it, and its share of that
UNKNOWN_TRIPS = 1000
WORK_PER_OPERATION = 16  # a nest's instructions, for what one of NumPy's calls costs


def saving_of(graph: Graph) -> int:
    return sum(map(_saving_of_node, graph.nodes))


def _saving_of_node(node: Node) -> int:
    op = node.op
    if isinstance(op, LoopNest):
        return PER_OPERATION * work_of(op.routine.body) // WORK_PER_OPERATION
    if op.graphs:
        trips = getattr(op, "length", UNKNOWN_TRIPS) if isinstance(op, Loop) else 1
        return trips * sum(map(saving_of, op.graphs))
    if isinstance(op, Pointwise | ops.Reduce):
        return PER_OPERATION + max(value.size for value in node.inputs)
    return 0
