"""The branch. Only the side taken runs, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.ir import Array, Cotangent, Graph, Host, Node, Terms, Type, Value, apply_many, inline, rewrite
from fusejit.ir.verifier import require
from fusejit.regions.fused import values_of, with_values
from fusejit.regions.region import Pruned, Region, contiguous, spelled_out, values_read


@dataclass(frozen=True)
class Cond(Region):
    """`(predicate, *operands)`. Both branches take all the operands."""

    if_true: Graph
    if_false: Graph

    @property
    def graphs(self) -> Sequence[Graph]:
        return self.if_true, self.if_false

    def infer(self, *inputs: Value) -> Sequence[Type]:
        first, second = ([(v.shape, v.dtype) for v in branch.outputs] for branch in self.graphs)
        require(first == second, "both branches give the same types")
        return first

    def pruned(self, used: Sequence[bool]) -> Pruned:
        outputs = [k for k, is_used in enumerate(used) if is_used]
        read = values_read([branch.outputs[k] for branch in self.graphs for k in outputs])
        operands = [
            k for k in range(len(self.if_true.inputs)) if any(b.inputs[k] in read for b in self.graphs)
        ]
        op = Cond(
            *[Graph([b.inputs[k] for k in operands], [b.outputs[k] for k in outputs]) for b in self.graphs]
        )
        return Pruned(op, [0, *[k + 1 for k in operands]], outputs)

    def selected(self, predicate: Value, *operands: Value) -> list[Value]:
        """Both branches and a choice between their results: the same answer, in a form that fuses."""
        results = [inline(branch, operands) for branch in self.graphs]
        return [ops.where(predicate, a, b) for a, b in zip(*results, strict=True)]

    def bind(self, host: Host) -> Callable[..., Any]:
        if_true, if_false = map(host.compile, self.graphs)

        def run(predicate: Array, *operands: Array) -> tuple[Array, ...]:
            return tuple((if_true if predicate else if_false)(*contiguous(host, operands)))

        return run

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        seeds = [value.placeholder() for value in values_of(cotangents)]
        found = [backpropagate(branch, with_values(cotangents, seeds), wanted[1:]) for branch in self.graphs]
        reached = [k for k, pair in enumerate(zip(*found, strict=True)) if pair != (None, None)]
        gradients: list[Cotangent | None] = [None] * len(node.inputs)
        if not reached:
            return gradients
        # An operand that the branch taken does not read gets a false mask, so no NaN leaks from its past.
        needs_mask = {
            k: any(c is None or c.selected is not None for c in (found[0][k], found[1][k])) for k in reached
        }
        branches = [
            Graph(
                [*branch.inputs, *seeds],
                [
                    part
                    for k in reached
                    for part in spelled_out(side[k], branch.inputs[k])[: 1 + needs_mask[k]]
                ],
            )
            for branch, side in zip(self.graphs, found, strict=True)
        ]
        parts = iter(apply_many(Cond(*map(rewrite, branches)), *node.inputs, *values_of(cotangents)))
        for k in reached:
            gradients[k + 1] = Cotangent(next(parts), next(parts) if needs_mask[k] else None)
        return gradients
