"""From planned groups to a graph of `Fused` nodes and library calls."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence

from fusejit import ops
from fusejit.fusion.accesses import FUSIBLE
from fusejit.fusion.groups import Group
from fusejit.ir import Graph, Value, apply_many, rewrite, sourced
from fusejit.ir.graph import nodes_behind
from fusejit.regions.fused import Fused

SMALL_ARRAY = 8192  # elements


def without_reshapes(value: Value) -> Value:
    while isinstance(value.op, ops.Reshape):
        value = value.operands[0]
    return value


def is_small_constant(value: Value) -> bool:
    """A library call gets such an operand from the program, which keeps it between calls."""
    return isinstance(value.op, ops.Const) and value.size <= SMALL_ARRAY


def viewed_array(value: Value) -> Value:
    """What must be in memory for a library call to read `value`, through views that cost it nothing."""
    while isinstance(value.op, ops.Reshape | ops.Transpose) or (
        isinstance(value.op, ops.Slice) and not isinstance(value.operands[0].op, FUSIBLE)
    ):
        value = value.operands[0]
    return value


def running_order(groups: Sequence[Group]) -> Iterator[Group]:
    """As near to the program's own order as the dependencies allow, so that arrays die when they would."""
    waiting = {group: len(group.earlier) for group in groups}
    ready = [-group.number for group in groups if not group.earlier]
    heapq.heapify(ready)
    while ready:
        group = groups[-heapq.heappop(ready)]
        yield group
        for reader in group.later:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, -reader.number)


def assemble(graph: Graph, groups: Sequence[Group]) -> Graph:
    placeholders = [value.placeholder() for value in graph.inputs]
    memory = dict(zip(graph.inputs, placeholders, strict=True))

    def viewed(value: Value, array: Value) -> Value:
        result = memory[array]
        for view in nodes_behind([value], lambda other: other is array):
            (result,) = view.on([result])
        return result

    for group in running_order(groups):
        node = group.first
        if group.library:
            results = node.on(
                [v if is_small_constant(v) else viewed(v, viewed_array(v)) for v in node.inputs]
            )
            memory.update(zip(node.outputs, results, strict=True))
            continue
        members = sorted(group.members, key=lambda member: member.serial)
        loaded = dict.fromkeys(v for m in members for v in m.inputs if v.node not in group.members)
        inner = rewrite(Graph(loaded, group.roots))
        inputs = [viewed(value, without_reshapes(value)) for value in loaded]
        with sourced(node.source):
            results = apply_many(Fused(inner, group.domain(), tuple(group.refusals)), *inputs)
        memory.update(zip(group.roots, results, strict=True))
    return Graph(placeholders, [viewed(value, without_reshapes(value)) for value in graph.outputs])
