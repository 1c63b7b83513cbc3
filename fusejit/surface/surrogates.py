"""A result whose value comes from one computation, and whose derivative from another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusejit import ops
from fusejit.ir import Cotangent, Node, Terms, Value, apply, apply_many
from fusejit.regions.rules import Identity, StopGradient


@dataclass(frozen=True)
class StraightThrough(Identity):
    """`(value, surrogate)`: the gradient of the first result goes to the second input."""

    @property
    def name(self) -> str:
        return "straight_through"

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return [None, cotangents[0]]


def detached(x: Value) -> Value:
    return apply(StopGradient(), x) if ops.is_differentiable(x.dtype) else x


def with_derivative_of(surrogate: Value, value: Value) -> Value:
    """`value`, of the same type. The surrogate is computed only as far as a derivative needs it."""
    return apply_many(StraightThrough(), detached(value), surrogate)[0]
