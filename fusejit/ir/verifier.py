"""Checks that a graph is well formed."""

from __future__ import annotations

from fusejit.ir.graph import Graph


class MalformedGraph(AssertionError):
    """A bug in fusejit: a pass or a rule built a graph that breaks the IR's rules."""


def verify(graph: Graph) -> None:
    defined = set(graph.inputs)
    if len(defined) != len(graph.inputs):
        raise MalformedGraph("an input is listed twice")
    for node in graph.nodes:
        if not defined.issuperset(node.inputs):
            raise MalformedGraph(f"{node.op.name} reads a placeholder that is not an input of its graph")
        inferred, declared = list(node.op.infer(*node.inputs)), list(node.types)
        if inferred != declared:
            raise MalformedGraph(f"{node.op.name} gives {inferred}, but its node says {declared}")
        for inner in node.op.graphs:
            verify(inner)
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise MalformedGraph("an output is a placeholder that is not an input of its graph")


def require(condition: bool, rule: str) -> None:
    """For `Op.infer`: operands that the front end should have made conform."""
    if not condition:
        raise MalformedGraph(rule)
