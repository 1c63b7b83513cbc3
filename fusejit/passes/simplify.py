"""Exact simplification: no result changes by a bit."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from fusejit import ops
from fusejit.ir import Graph, Node, Value, inline, rewrite
from fusejit.ops import boxes
from fusejit.ops.views import LOOKBACK, updates_behind
from fusejit.regions.fused import Fused


def simplify(graph: Graph, *, keep_rules: bool = False) -> Graph:
    """Open fused ops, fold constants and views, and compute equal things once.

    With `keep_rules`, ops that matter only to differentiation stay closed.
    """
    # Rules that fire build nodes of their own, which only the second round can share.
    for _ in range(2):
        graph = rewrite(graph, Simplifier(keep_rules).copy)
    return graph if keep_rules else rewrite(graph, skip_covered_fill)


class Simplifier:
    def __init__(self, keep_rules: bool) -> None:
        self.keep_rules = keep_rules
        self.known: dict[Hashable, Sequence[Value]] = {}

    def copy(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        key = (node.op, *inputs)
        if (results := self.known.get(key)) is None:
            results = self.known[key] = self.simplest(node, inputs)
        return results

    def simplest(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        if all(0 in shape for shape, _ in node.types):
            return [ops.const(0, dtype, shape) for shape, dtype in node.types]
        if isinstance(node.op, Fused):
            return inline(node.op.graph, inputs, self.copy)
        # Most nodes are pointwise or views, which never expand.
        if not self.keep_rules and not isinstance(node.op, ops.Pointwise | ops.View):
            placeholders = [value.placeholder() for value in inputs]
            if placeholders and (plain := node.op.expanded(*placeholders)) is not None:
                return inline(Graph(placeholders, plain), inputs, self.copy)
        simpler = node.op.simplified(*inputs)
        return node.on(inputs) if simpler is None else [simpler]


def skip_covered_fill(node: Node, inputs: list[Value]) -> Sequence[Value]:
    """A constant that a few updates cover entirely need not be written first."""
    results = node.on(inputs)
    if not isinstance(node.op, ops.Update):
        return results
    (result,) = results
    pieces: list[tuple[boxes.Box, Value]] = []
    for base, box, piece in updates_behind(result):
        if len(pieces) == LOOKBACK or not all(boxes.disjoint(box, other) for other, _ in pieces):
            break
        pieces.append((box, piece))
        if sum(piece.size for _, piece in pieces) == base.size:
            result = ops.unset(base.shape, base.dtype)
            for box, piece in reversed(pieces):
                result = ops.update(result, piece, box)
            break
    return [result]
