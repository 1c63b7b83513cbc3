"""The fused op: one kernel's worth of graph, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from fusejit import ops
from fusejit.autodiff import journal
from fusejit.autodiff.reverse import backpropagate
from fusejit.autodiff.saving import values_to_save
from fusejit.ir import Cotangent, Graph, Host, Node, Op, Type, Value, apply_many, inline
from fusejit.ir.affine import Axis, Index


class Write(Enum):
    """How a kernel produces an output, and what the root's index runs over."""

    STORE = auto()  # the output itself
    UPDATE = auto()  # the piece of each link of an update chain, written into the base
    SCATTER = auto()  # the scattered values, written into the base
    ACROSS = auto()  # the input of a sum across rows, which is complete only after the kernel


class Root(NamedTuple):
    write: Write
    position: Index


@dataclass(frozen=True)
class Domain:
    """The loops of a kernel: rows along `parallel`, each swept along `swept`. One root an output."""

    parallel: tuple[Axis, ...]
    swept: tuple[Axis, ...]
    roots: tuple[Root, ...]


@dataclass(frozen=True)
class Fused(Op):
    graph: Graph
    domain: Domain | None = field(default=None, compare=False, repr=False)
    # Why work that feeds this kernel is not in it.
    refusals: tuple[str, ...] = field(default=(), compare=False, repr=False)

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.graph,)

    @property
    def read_in_parts(self) -> Sequence[int]:
        """Each kernel of a long loop would otherwise make a gradient of the whole array."""
        whole = {
            value
            for node in self.graph.nodes
            for value in node.inputs
            if not isinstance(node.op, ops.Slice | ops.Gather) or 2 * node.output.size > value.size
        }
        return [k for k, value in enumerate(self.graph.inputs) if value not in whole]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(value.shape, value.dtype) for value in self.graph.outputs]

    def bind(self, host: Host) -> Callable[..., Any]:
        return host.compile(self.graph)

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inline(self.graph, inputs)

    def vjp(
        self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
    ) -> Sequence[Cotangent | None]:
        """Derive the gradient on the inner graph, and expand it into the outer one as ordinary ops."""
        inputs = self.graph.inputs
        forward = Graph(inputs, [*self.graph.outputs, *[inputs[k] for k in self.read_in_parts]])
        gradient = inner_gradient(forward, cotangents, wanted)
        journal.note("inner gradient", gradient.graph)
        outer = dict(
            zip((*self.graph.outputs, *self.graph.inputs), (*node.outputs, *node.inputs), strict=True)
        )
        if hidden := [value for value in gradient.saved if value not in outer]:
            # The forward op hands out its reductions too. Simplifying merges it with the original.
            outer.update(
                zip(hidden, apply_many(Fused(Graph(self.graph.inputs, hidden)), *node.inputs), strict=True)
            )
        results = inline(gradient.graph, [outer[value] for value in gradient.saved] + values_of(cotangents))
        return with_values(gradient.pattern, results)


@dataclass(frozen=True)
class InnerGradient:
    """`graph` maps the `saved` forward values and the incoming cotangents to the parts of `pattern`."""

    graph: Graph
    saved: list[Value]
    pattern: Sequence[Cotangent | None]


def inner_gradient(
    forward: Graph, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
) -> InnerGradient:
    placeholders = [value.placeholder() for value in values_of(cotangents)]
    gradients = backpropagate(forward, with_values(cotangents, placeholders), wanted)
    saved = values_to_save(forward, values_of(gradients))
    return InnerGradient(Graph([*saved, *placeholders], values_of(gradients)), saved, gradients)


def values_of(cotangents: Sequence[Cotangent | None]) -> list[Value]:
    """Gradients and masks in one flat list, to pass through a graph's inputs or outputs."""
    return [part for c in cotangents if c is not None for part in (c.value, c.selected) if part is not None]


def with_values(pattern: Sequence[Cotangent | None], values: Sequence[Value]) -> list[Cotangent | None]:
    """Undo `values_of`."""
    rest = iter(values)
    return [
        None if c is None else Cotangent(next(rest), None if c.selected is None else next(rest), c.zeroed)
        for c in pattern
    ]
