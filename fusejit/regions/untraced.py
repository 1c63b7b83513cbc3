"""A call of the user's own code from inside a graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from fusejit.ir import Array, Cotangent, Host, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.regions.rules import Identity, Undefined


@dataclass(frozen=True)
class UntracedCall(Op):
    """`call` takes the caller's kind of array, and gives arrays of these `types`."""

    label: str
    call: Callable[..., Sequence[Array]] = field(repr=False)
    types: tuple[Type, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.label

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.types

    def evaluate(self, xp: Namespace, *arrays: Array) -> tuple[Array, ...]:
        return tuple(self.call(*arrays))

    def bind(self, host: Host) -> Callable[..., Sequence[Array]]:
        if host.oracle is host.xp:
            return lambda *arrays: tuple(self.call(*arrays))
        return lambda *arrays: tuple(map(host.xp.asarray, self.call(*map(host.xp.asnumpy, arrays))))

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return no_gradients(node, self.label)


@dataclass(frozen=True)
class Untraceable(Identity):
    """`(value, *sources)`: untraced code may have computed the first from the others."""

    label: str

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inputs

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return no_gradients(node, self.label)


def no_gradients(node: Node, label: str) -> Terms:
    message = (
        f"{f'{node.source}: ' if node.source else ''}{label} calls code that cannot be traced, so it serves "
        "only for first derivatives in reverse mode.\nGive that code a custom_vjp of its own, and call that."
    )
    return [Cotangent(apply(Undefined(message), value)) for value in node.inputs]
