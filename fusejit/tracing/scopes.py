"""Parts of a trace that become nested graphs: a differentiated function, a loop body, a custom rule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from fusejit import ops
from fusejit.ir import Array, Cotangent, Graph, Node, Op, Type, Value, apply_many, enclose, mark


class Check(NamedTuple):
    ok: Value  # one bool
    make_error: Callable[[], Exception]


@dataclass(frozen=True)
class Parameter(Op):
    """Its input under a new name. No other op looks through it, so a nested graph can start here."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0]

    def simplified(self, *inputs: Value) -> Value | None:
        return inputs[0]

    def vjp(
        self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
    ) -> Sequence[Cotangent | None]:
        return cotangents


class Region:
    """A stretch of tracing.

    A `conditional` one may run any number of times, so its checks collect in `checks` for its owner to pass
    on. Only a `differentiated` one, which runs exactly once and in place, may write to older arrays.
    """

    def __init__(self, name: str, conditional: bool, differentiated: bool) -> None:
        self.name = name
        self.conditional = conditional
        self.differentiated = differentiated
        self.since = mark()
        self.checks: list[Check] = []
        self.parameters: set[Value] = set()
        # Picks an outcome for a forced value that has several here. None leaves it to the trace.
        self.decide: Callable[[Value], Array | None] | None = None

    def parameter(self, outer: Value) -> Value:
        """A parameter that equals `outer`. Unlike a placeholder, it lets values be forced."""
        (value,) = apply_many(Parameter(), outer)
        self.parameters.add(value)
        return value

    def enclose(self, parameters: Sequence[Value], outputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
        """The nested graph and the outer values that it captures, which follow its parameters as inputs."""
        return enclose(parameters, outputs, self.since)

    def reaches(self, value: Value) -> bool:
        """Whether `value` varies smoothly with a parameter."""
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if value in self.parameters:
                return True
            stopped = value.op is None or value.op.name == "stop_gradient"
            if not stopped and value.serial > self.since and ops.is_differentiable(value.dtype):
                pending.extend(operand for operand in value.operands if operand not in seen)
                seen.update(value.operands)
        return False
