"""The reverse walk."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from fusejit import ops
from fusejit.ir import Cotangent, Graph, Value, sourced
from fusejit.ir.graph import GradientSource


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
    active = active_values(graph, wanted)
    totals: dict[Value, Cotangent] = {}
    latest: dict[Value, tuple[Cotangent | None, Cotangent]] = {}  # each total's last term, and the rest

    def contribute(values: Iterable[Value], contributions: Iterable[Cotangent | None]) -> None:
        for value, more in zip(values, contributions, strict=True):
            if more is None or value not in active:
                continue
            rest = totals.get(value)
            if rest is not None and (whole := ops.joined(latest[value][1], more)) is not None:
                rest, more = latest[value][0], whole
            latest[value] = rest, more
            totals[value] = more if rest is None else ops.accumulate(rest, more)

    contribute(graph.outputs, cotangents)
    for node in reversed(graph.nodes):
        incoming = [totals.pop(value, None) for value in node.outputs]
        if any(cotangent is not None for cotangent in incoming):
            incoming += [totals.pop(node.inputs[k], None) for k in node.op.read_in_parts]
            with sourced(node.source and GradientSource(*node.source)):
                contribute(
                    node.inputs, node.op.vjp(node, incoming, [value in active for value in node.inputs])
                )
    return [totals.get(value) for value in graph.inputs]
