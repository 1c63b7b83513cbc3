"""What loops and branches share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from fusejit import ops
from fusejit.ir import Array, Cotangent, Graph, Host, Op, Value
from fusejit.ir.graph import nodes_behind


class Pruned(NamedTuple):
    """An op that takes and gives only these positions of the original's inputs and outputs."""

    op: Op
    inputs: list[int]
    outputs: list[int]


class Region(Op):
    """Control flow: an op that decides at run time how often its inner graphs run."""

    def pruned(self, used: Sequence[bool]) -> Pruned:
        """Without the work that only the unused outputs need."""
        raise NotImplementedError


def values_read(
    results: Sequence[Value], is_boundary: Callable[[Value], bool] = lambda value: False
) -> dict[Value, None]:
    """`results` and all that they depend on, as an ordered set."""
    operands = [value for node in nodes_behind(results, is_boundary) for value in node.inputs]
    return dict.fromkeys([*operands, *results])


def is_elementwise(graph: Graph) -> bool:
    """Whether each result can be computed alone, element by element."""
    kinds = ops.Pointwise, ops.View, ops.Gather, ops.Const, ops.Iota, ops.Table
    return all(isinstance(node.op, kinds) for node in graph.nodes)


def spelled_out(cotangent: Cotangent | None, like: Value) -> tuple[Value, Value]:
    """A gradient and its mask, for a place that needs both whichever way the control flow goes."""
    if cotangent is None:
        return ops.full_like(like, 0), ops.const(False, bool, like.shape)
    return ops.dense(cotangent), ops.mask_of(cotangent)


def contiguous(host: Host, arrays: Sequence[Array]) -> list[Array]:
    """As `Host.compile` wants them."""
    return [host.xp.asarray(array, order="C") for array in arrays]
