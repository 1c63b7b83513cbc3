"""A result whose value comes from one computation, and whose derivative from another."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit import ops
from fusejit.ir import Cotangent, Node, Terms, Value, apply, apply_many
from fusejit.regions.rules import FirstInput, Identity, NoDerivative, StopGradient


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


@dataclass(frozen=True)
class Linearised(FirstInput):
    """`(value, slopes, vector)`: the value, whose Jacobian in the vector is given. There is no second one."""

    message: str

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        value, slopes, vector = node.inputs
        column = g.moved(lambda part: ops.broadcast(ops.reshape(part, (*value.shape, 1)), slopes.shape))
        terms = ops.cast(column.value, slopes.dtype) * apply(NoDerivative(self.message), slopes, vector)
        return [
            None,
            None,
            Cotangent(ops.reduce(np.add, ops.dense(column._replace(value=terms)), range(value.ndim))),
        ]


def detached(x: Value) -> Value:
    return apply(StopGradient(), x) if ops.is_differentiable(x.dtype) else x


def with_derivative_of(surrogate: Value, value: Value) -> Value:
    """`value`, of the same type. The surrogate is computed only as far as a derivative needs it."""
    return apply_many(StraightThrough(), detached(value), surrogate)[0]
