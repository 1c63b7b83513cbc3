"""The reverse walk."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusejit import ops
from fusejit.autodiff.totals import Total
from fusejit.ir import Cotangent, GradientSource, Graph, Terms, Value, sourced


def active_values(graph: Graph, wanted: Sequence[bool]) -> set[Value]:
    """The values that vary smoothly with a wanted input."""
    active = {value for value, is_wanted in zip(graph.inputs, wanted, strict=True) if is_wanted}
    for node in graph.nodes:
        if not active.isdisjoint(node.inputs):
            active.update(value for value in node.outputs if ops.is_differentiable(value.dtype))
    return active


def backpropagate(
    graph: Graph, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
) -> list[Cotangent | None]:
    """Cotangents of the inputs, built on the graph's own values. None where the outputs do not reach."""
    return [total.sum for total in backward_pass(graph, cotangents, wanted)]


def backward_pass(
    graph: Graph, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
) -> list[Total]:
    active = active_values(graph, wanted)
    totals = {value: Total(value.shape) for value in (*graph.inputs, *active)}

    def contribute(values: Iterable[Value], contributions: Terms) -> None:
        for value, terms in zip(values, contributions, strict=True):
            if terms is not None and value in active:
                for term in terms if isinstance(terms, list) else [terms]:
                    totals[value].add(term)

    contribute(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        incoming = [totals.pop(value).sum if value in totals else None for value in node.outputs]
        if any(incoming):
            with sourced(node.source and GradientSource(*node.source)):
                contribute(node.inputs, node.op.vjp(node, incoming, [x in active for x in node.inputs]))
    return [totals.get(value) or Total(value.shape) for value in graph.inputs]
