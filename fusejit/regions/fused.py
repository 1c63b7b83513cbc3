"""The fused op: one kernel's worth of graph, and its gradient."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any, NamedTuple

from fusejit.autodiff import journal
from fusejit.autodiff.reverse import backward_pass
from fusejit.autodiff.saving import values_to_save
from fusejit.ir import Cotangent, Graph, Host, Node, Op, Term, Terms, Type, Value, apply_many, inline
from fusejit.ir.affine import Axis, Index


class WriteKind(Enum):
    """How a kernel produces an output, and what the root's index runs over."""

    STORE = auto()  # the output itself
    UPDATE = auto()  # the piece of each link of an update chain, written into the base
    SCATTER = auto()  # the scattered values, written into the base
    ACROSS = auto()  # the input of a sum across rows, which is complete only after the kernel


class Root(NamedTuple):
    write: WriteKind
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

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(value.shape, value.dtype) for value in self.graph.outputs]

    def bind(self, host: Host) -> Callable[..., Any]:
        return host.compile(self.graph)

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        return inline(self.graph, inputs)

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        """Derive the gradient on the inner graph, and expand it into the outer one as ordinary ops."""
        gradient = inner_gradient(self.graph, cotangents, wanted)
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
        copies = dict(zip(gradient.graph.outputs, results, strict=True))
        return [[term.moved(copies.__getitem__) for term in terms] for terms in gradient.terms]


@dataclass(frozen=True)
class InnerGradient:
    """`graph` maps the `saved` forward values and the incoming cotangents to the parts of `terms`."""

    graph: Graph
    saved: list[Value]
    terms: list[list[Term]]  # for each input


def inner_gradient(
    forward: Graph, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
) -> InnerGradient:
    placeholders = [value.placeholder() for value in values_of(cotangents)]
    totals = backward_pass(forward, with_values(cotangents, placeholders), wanted)
    terms = [total.for_outer_total() for total in totals]
    parts = [part for own in terms for term in own for part in term.parts]
    saved = values_to_save(forward, parts)
    return InnerGradient(Graph([*saved, *placeholders], parts), saved, terms)


def values_of(cotangents: Sequence[Cotangent | None]) -> list[Value]:
    """Gradients and masks in one flat list, to pass through a graph's inputs or outputs."""
    return [part for c in cotangents if c is not None for part in c.parts]


def with_values(pattern: Sequence[Cotangent | None], values: Sequence[Value]) -> list[Cotangent | None]:
    """Undo `values_of`."""
    rest = iter(values)
    return [
        None if c is None else Cotangent(next(rest), None if c.selected is None else next(rest), c.zeroed)
        for c in pattern
    ]
