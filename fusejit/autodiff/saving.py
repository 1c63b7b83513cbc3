"""Save or recompute: what a backward pass takes from its forward pass."""

from __future__ import annotations

from collections.abc import Sequence

from fusejit import ops
from fusejit.ir import Graph, Value
from fusejit.ir.graph import nodes_behind

RECOMPUTED = (ops.Pointwise, ops.View, ops.Update, ops.Gather, ops.Const, ops.Iota, ops.Table)


def values_to_save(forward: Graph, gradients: Sequence[Value]) -> list[Value]:
    """The forward values that `gradients` read: inputs, outputs, and results of reductions and library calls.

    Elementwise work and views are recomputed from those.
    """
    kept = {*forward.inputs, *(value for value in forward.outputs if value.operands)}
    kept.update(
        value for node in forward.nodes if not isinstance(node.op, RECOMPUTED) for value in node.outputs
    )
    read = [value for node in nodes_behind(gradients, kept.__contains__) for value in node.inputs]
    return [value for value in dict.fromkeys([*read, *gradients]) if value in kept]
