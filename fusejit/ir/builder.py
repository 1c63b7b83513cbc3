"""Making nodes, and copying graphs in and out of one another."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fusejit.ir.graph import Graph, Node, Op, Value, nodes_behind, serials
from fusejit.ir.source import current_source


def apply_many(op: Op, *inputs: Value) -> tuple[Value, ...]:
    return Node(op, inputs, op.infer(*inputs), current_source.get()).outputs


def apply(op: Op, *inputs: Value) -> Value:
    """Apply an op that has one result, in its simplest form."""
    simpler = op.simplified(*inputs)
    return apply_many(op, *inputs)[0] if simpler is None else simpler


def inline(
    graph: Graph,
    arguments: Sequence[Value],
    copy: Callable[[Node, list[Value]], Sequence[Value]] = Node.on,
) -> list[Value]:
    """Splice `graph` onto `arguments`. `copy` gives each node's results from its new inputs."""
    copies = dict(zip(graph.inputs, arguments, strict=True))
    token = current_source.set(None)
    try:
        for node in graph.nodes:
            current_source.set(node.source)
            for old, new in zip(node.outputs, copy(node, [copies[v] for v in node.inputs]), strict=True):
                copies.setdefault(old, new)
    finally:
        current_source.reset(token)
    return [copies[value] for value in graph.outputs]


def rewrite(graph: Graph, copy: Callable[[Node, list[Value]], Sequence[Value]] = Node.on) -> Graph:
    """A copy of `graph` over new placeholders."""
    placeholders = [value.placeholder() for value in graph.inputs]
    return Graph(placeholders, inline(graph, placeholders, copy))


def mark() -> int:
    """A point in time for `enclose`."""
    return next(serials)


def enclose(parameters: Sequence[Value], outputs: Sequence[Value], since: int) -> tuple[Graph, list[Value]]:
    """Make a nested graph of what was built after the mark `since`.

    Returns the graph and the outer values that it captures. Its inputs are the parameters, then those.
    """
    own = set(parameters)

    def is_outer(value: Value) -> bool:
        # A value without operands is a constant: copying it keeps it known inside.
        return value.node is None or (value.serial < since and bool(value.operands))

    nodes = nodes_behind(outputs, lambda value: value in own or is_outer(value))
    used = dict.fromkeys([value for node in nodes for value in node.inputs] + list(outputs))
    captures = [value for value in used if value not in own and is_outer(value)]
    return rewrite(Graph([*parameters, *captures], outputs)), captures
