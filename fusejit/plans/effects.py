"""An effect inside a loop or a branch, which is made as often as that part of the graph runs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.ir import Array, Graph, Host, Node, Op, Type, Value, rewrite
from fusejit.nests.nest import LoopNest
from fusejit.plans.journal import Journal, running_journal


@dataclass(frozen=True)
class HostEffect(Op):
    """`(gate, *arrays)`: calls `effect(*arrays)` if the gate is true, and passes the gate on.

    The gate says that no earlier check has failed. Effects that share one keep their order.
    """

    effect: Callable[..., object]
    label: str

    @property
    def name(self) -> str:
        return self.label

    @property
    def has_effects(self) -> bool:
        return True

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((), np.dtype(bool))]

    def bind(self, host: Host) -> Callable[..., Array]:
        def run(gate: Array, *arrays: Array) -> Array:
            if gate:
                # Loops reuse their buffers, and the caller expects its own kind of array.
                own = [host.xp.asnumpy(x) if host.oracle is not host.xp else x.copy() for x in arrays]
                running_journal.get(Journal()).perform(self.effect, *own)
            return gate

        return run


def without_effects(node: Node, inputs: Sequence[Value]) -> Sequence[Value]:
    """A copy of `node` that computes the same, for a gradient that may run it again."""
    op = node.op
    if isinstance(op, HostEffect):
        return inputs[:1]
    if isinstance(op, LoopNest):
        op = op.without_effects()
    elif dataclasses.is_dataclass(op) and op.has_effects:
        graphs = {name: part for name, part in vars(op).items() if isinstance(part, Graph)}
        op = dataclasses.replace(op, **{name: rewrite(g, without_effects) for name, g in graphs.items()})
    return Node(op, inputs, [(value.shape, value.dtype) for value in node.outputs], node.source).outputs
