"""Under `np.errstate(invalid="raise")`, a derivative names the line that made its first NaN."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusejit import ops
from fusejit.backends.reference import Reference
from fusejit.compiler.info import op_name
from fusejit.ir import Array, GradientSource, Graph, Node, Value
from fusejit.ir.graph import nodes_behind
from fusejit.passes.simplify import simplify
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.scopes import all_of
from fusejit.tracing.trace import Trace


def trap_nans(trace: Trace, derivatives: Sequence[Value]) -> None:
    if np.geterr()["invalid"] != "raise" or trace.on_device:
        return
    ok = all_of([ops.reduce(np.bitwise_and, ~ops.ufuncs.isnan(value)) for value in derivatives if value.size])
    if trace.scopes.conditional is not None:
        message = describe_problem(user_line(), "invalid value encountered in a derivative.")
        trace.require(ok, lambda: FloatingPointError(message))
    elif not trace.force(ok):
        trace.retrace_always("a derivative holds NaN, and that is trapped")
        if (node := _origin(trace, derivatives)) is not None:
            place = "the derivative of this line" if isinstance(node.source, GradientSource) else "this line"
            raise FloatingPointError(
                describe_problem(node.source, f"invalid value encountered in {op_name(node)}, in {place}.")
            )


def _origin(trace: Trace, derivatives: Sequence[Value]) -> Node | None:
    """The node that makes a NaN of numbers, and whose NaN reaches a derivative. None if an input held it."""
    read = [value for node in nodes_behind(derivatives, lambda _: False) for value in node.inputs]
    inputs = [value for value in dict.fromkeys([*read, *derivatives]) if value.node is None]
    graph = simplify(Graph(inputs, derivatives))
    made = [value for node in graph.nodes for value in node.outputs]
    arrays = [trace.recording.computed[value][0].content for value in inputs]
    known = dict(
        zip(
            [*graph.inputs, *made],
            [*arrays, *Reference().compile(Graph(graph.inputs, made))(*arrays)],
            strict=True,
        )
    )
    value = next(output for output in graph.outputs if _nans(known[output]).any())
    at: Array | bool = True  # the elements that matter
    while (node := value.node) is not None:
        at = at & _nans(known[value]) if isinstance(node.op, ops.Pointwise) else True
        masks = [at & _nans(known[operand]) for operand in node.inputs]
        if node.op.name == "where":  # the side that is not chosen does no harm
            chosen = known[node.inputs[0]]
            masks = [masks[0], masks[1] & chosen, masks[2] & ~chosen]
        sources = [(operand, mask) for operand, mask in zip(node.inputs, masks, strict=True) if mask.any()]
        if not sources:
            return node if node.inputs else None
        value, at = sources[0]
    return None


def _nans(array: Array) -> Array:
    return np.asarray(array != array)
