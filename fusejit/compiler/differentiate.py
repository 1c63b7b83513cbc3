"""Gradients of whole graphs: fuse, differentiate each fused op on its inner graph, expand."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from fusejit import ops
from fusejit.autodiff import journal
from fusejit.autodiff.reverse import backpropagate
from fusejit.autodiff.saving import values_to_save
from fusejit.compiler.footprint import graph_bytes
from fusejit.fusion.fuse import fuse
from fusejit.ir import Cotangent, Graph, Value, inline, rewrite
from fusejit.lru import RecentlyUsed
from fusejit.passes.loops import share_loops
from fusejit.passes.simplify import simplify
from fusejit.regions.fused import values_of, with_values

LARGEST_KEPT_TABLE = 1 << 16  # bytes

# Every function is traced twice, and some on every call.
_derived: RecentlyUsed[tuple[Graph, list[Cotangent | None]]] = RecentlyUsed(
    8, 32 << 20, lambda derived: graph_bytes(derived[0])
)


def fused_for_gradient(graph: Graph) -> Graph:
    return fuse(simplify(graph, keep_rules=True))


def differentiate(
    graph: Graph, arguments: Sequence[Value], cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
) -> tuple[list[Value], list[Cotangent | None]]:
    """Apply `graph` to `arguments` and pull `cotangents` back: its outputs, and a cotangent an argument."""
    seeds = values_of(cotangents)
    derive = functools.partial(with_gradients, graph, cotangents, wanted)
    # A random draw never comes again, and would only be kept alive.
    has_table = any(isinstance(n.op, ops.Table) and n.output.nbytes > LARGEST_KEPT_TABLE for n in graph.nodes)
    if has_table or journal.is_kept():
        joint, gradients = derive()
    else:
        masks = tuple(c and (c.selected is None, c.zeroed) for c in cotangents)
        lines = tuple(node.source for node in graph.nodes)
        joint, gradients = _derived.get((graph, lines, masks, tuple(wanted)), derive)
    results = inline(joint, [*arguments, *seeds])
    count = len(graph.outputs)
    return results[:count], with_values(gradients, results[count:])


def with_gradients(
    graph: Graph, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
) -> tuple[Graph, list[Cotangent | None]]:
    """A graph from the inputs and the cotangents' values to the outputs and the gradients' values."""
    fused = fused_for_gradient(graph)
    journal.note("traced", graph)
    journal.note("fused", fused)
    # The walk runs on placeholders, so that it cannot leak into whatever made the arguments.
    seeds = [value.placeholder() for value in values_of(cotangents)]
    gradients = backpropagate(fused, with_values(cotangents, seeds), wanted)
    joint = Graph([*fused.inputs, *seeds], [*fused.outputs, *values_of(gradients)])
    journal.note("expanded", joint)
    return joint, gradients


def forward_and_backward(graph: Graph, wanted: Sequence[bool]) -> tuple[Graph, Graph, list[bool]]:
    """Split a graph's gradient into two graphs that run at different times.

    The forward graph returns the outputs, then the values to save. The backward graph maps those and a
    cotangent for each float or complex output to a gradient for each wanted input. The list says which of
    those inputs the outputs reach; the others get zeros.
    """
    seeds = {
        k: value.placeholder() for k, value in enumerate(graph.outputs) if ops.is_differentiable(value.dtype)
    }
    cotangents = [Cotangent(seeds[k]) if k in seeds else None for k in range(len(graph.outputs))]
    inputs = [value.placeholder() for value in graph.inputs]
    outputs, found = differentiate(graph, inputs, cotangents, wanted)
    pairs = [(x, gradient) for x, gradient, is_wanted in zip(inputs, found, wanted, strict=True) if is_wanted]
    gradients = [ops.full_like(x, 0) if gradient is None else ops.dense(gradient) for x, gradient in pairs]
    joint = share_loops(simplify(Graph([*inputs, *seeds.values()], [*outputs, *gradients]), keep_rules=True))

    inputs, seed_inputs = list(joint.inputs[: len(inputs)]), joint.inputs[len(inputs) :]
    outputs, gradients = list(joint.outputs[: len(outputs)]), list(joint.outputs[len(outputs) :])
    saved = values_to_save(Graph(inputs, outputs), gradients)
    return (
        rewrite(Graph(inputs, [*outputs, *saved])),
        rewrite(Graph([*saved, *seed_inputs], gradients)),
        [gradient is not None for _, gradient in pairs],
    )
