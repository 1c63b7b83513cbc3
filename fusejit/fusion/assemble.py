"""From planned groups to a graph of `Fused` nodes and library calls."""

from __future__ import annotations

from collections.abc import Iterable

from fusejit import ops
from fusejit.fusion.accesses import FUSIBLE
from fusejit.fusion.groups import Group
from fusejit.ir import Graph, Value, apply_many, rewrite, sourced
from fusejit.ir.graph import nodes_behind
from fusejit.ops.views import ends_long_chain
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
    if ends_long_chain(value):
        return without_reshapes(value)
    while isinstance(value.op, ops.Reshape | ops.Transpose) or (
        isinstance(value.op, ops.Slice) and not isinstance(value.operands[0].op, FUSIBLE)
    ):
        value = value.operands[0]
    return value


def assemble(graph: Graph, groups: Iterable[Group]) -> Graph:
    """`groups` come in running order."""
    placeholders = [value.placeholder() for value in graph.inputs]
    memory = dict(zip(graph.inputs, placeholders, strict=True))

    def viewed(value: Value, array: Value) -> Value:
        result = memory[array]
        for view in nodes_behind([value], lambda other: other is array):
            (result,) = view.on([result])
        return result

    for group in groups:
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
