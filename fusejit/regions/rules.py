"""Ops that leave values as they are, and change only their gradient or where a kernel ends."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.errors import TraceError
from fusejit.ir import (
    Array,
    Cotangent,
    Graph,
    Host,
    Namespace,
    Node,
    Op,
    Terms,
    Type,
    Value,
    apply_many,
    inline,
)
from fusejit.regions.fused import values_of, with_values
from fusejit.regions.region import contiguous, values_read


class Identity(Op):
    """Gives its inputs back."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(value.shape, value.dtype) for value in inputs]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Any:
        return arrays


class FirstInput(Op):
    """Gives its first input back. The others matter only to its gradient."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0]

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs[:1]


@dataclass(frozen=True)
class Renamed(FirstInput):
    """Its input under a new name. No other op looks through it, so a nested graph can start here."""

    def simplified(self, *inputs: Value) -> Value | None:
        return inputs[0]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        return [g]


@dataclass(frozen=True)
class StopGradient(Identity):
    @property
    def name(self) -> str:
        return "stop_gradient"

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return [None] * len(node.inputs)


@dataclass(frozen=True)
class Magnitude(Identity):
    """`(size, alarm)`: a norm. Its gradient also goes to `alarm`, which makes NaN where the norm is lost."""

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return [cotangents[0], cotangents[0]]


@dataclass(frozen=True)
class Barrier(Identity):
    """Runs between kernels, so nothing fuses across it and nothing is merged across it."""

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return [c and c._replace(value=apply_many(self, c.value)[0]) for c in cotangents]


@dataclass(frozen=True)
class Checkpoint(Op):
    """Its gradient computes `graph` again from the inputs, so nothing inside it is kept."""

    graph: Graph

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.graph,)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(value.shape, value.dtype) for value in self.graph.outputs]

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inline(self.graph, inputs)

    def bind(self, host: Host) -> Callable[..., Any]:
        run = host.compile(self.graph)
        return lambda *arrays: run(*contiguous(host, arrays))

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        seeds = [value.placeholder() for value in values_of(cotangents)]
        gradients = backpropagate(self.graph, with_values(cotangents, seeds), wanted)
        outer = dict(zip([*self.graph.inputs, *seeds], [*node.inputs, *values_of(cotangents)], strict=True))
        read = [value for value in values_read(values_of(gradients)) if value in outer]
        # Past the barrier the second computation equals no earlier one, and cannot start before its turn.
        arguments = apply_many(Barrier(), *[outer[value] for value in read])
        return with_values(gradients, inline(Graph(read, values_of(gradients)), arguments))


@dataclass(frozen=True)
class Undefined(Identity):
    """A gradient that does not exist. It is an error only if something that runs depends on it."""

    message: str = field(repr=False)

    def bind(self, host: Host) -> Callable[..., Any]:
        raise TraceError(self.message)


@dataclass(frozen=True)
class NoDerivative(FirstInput):
    """Its first input, which a host call has computed from the others. No gradient may come this way."""

    message: str = field(repr=False)

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        raise TraceError(self.message)


@dataclass(frozen=True)
class CustomVjp(Op):
    """`(results, arguments, closed over, saved)`: gives the results; their gradient goes to the arguments.

    `backward` maps the saved values, then a cotangent for each float result, to the gradients of the
    arguments at `reached`. It is None where no gradient of this order was expected when it was traced.
    """

    function: str
    results: int = field(repr=False)
    arguments: int = field(repr=False)
    closed_over: int = field(repr=False)
    backward: Graph | None = field(repr=False)
    reached: tuple[int, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return "custom_vjp"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(value.shape, value.dtype) for value in inputs[: self.results]]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Any:
        return arrays[: self.results]

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs[: self.results]

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        first_closed = self.results + self.arguments
        first_saved = first_closed + self.closed_over
        gradients: list[Cotangent | None] = [None] * len(node.inputs)

        def forbid(places: range, cause: str) -> None:
            message = f"{node.source}: {cause}" if node.source else cause
            for k in places:
                gradients[k] = Cotangent(apply_many(Undefined(message), node.inputs[k])[0])

        forbid(
            range(first_closed, first_saved),
            f"{self.function} reads a value that is being differentiated from an enclosing scope, and its "
            "custom rule gives gradients only for its arguments.\nPass that value as an argument.",
        )
        if self.backward is None:
            forbid(
                range(self.results, first_closed),
                f"the custom rule of {self.function} was not traced for a gradient of this order.\n"
                "Take the gradients with fusejit.grad.",
            )
            return gradients
        seeds = [
            ops.full_like(result, 0) if cotangent is None else ops.dense(cotangent)
            for result, cotangent in zip(node.outputs, cotangents, strict=True)
            if ops.is_differentiable(result.dtype)
        ]
        for k, value in zip(
            self.reached, inline(self.backward, [*node.inputs[first_saved:], *seeds]), strict=True
        ):
            gradients[self.results + k] = Cotangent(value)
        return gradients
