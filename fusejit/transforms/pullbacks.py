"""`vjp`: a forward pass that returns what its backward pass needs, and that backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from fusejit.compiler.differentiate import forward_and_backward
from fusejit.ir import Graph, Shape, inline
from fusejit.passes.simplify import simplify
from fusejit.tracing.conversion import result_type, shape_of, value_of
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.differentiation import Floats, Function, GradientLayout, Linearisation
from fusejit.transforms.dispatch import Compiled
from fusejit.transforms.nans import trap_nans
from fusejit.transforms.per_function import Applying
from fusejit.tree import Structure, aligned, flatten


class BackwardPass(Compiled):
    """Maps the saved values and the cotangents, all flat, to the gradients' leaves."""

    __slots__ = ("graph", "layouts", "output_shapes")

    has_plain_form = False
    is_plan_constant = True  # a forward plan returns this one object from every call

    def __init__(
        self,
        graph: Graph,
        output_shapes: Sequence[Shape | None],
        layouts: Sequence[GradientLayout | None],
        backend: str | None,
    ) -> None:
        """An output without a shape takes no cotangent. An argument without a layout is a setting."""
        super().__init__(inline, backend, strict=True)
        self.__qualname__ = "pullback"
        self.graph = graph
        self.output_shapes = tuple(output_shapes)
        self.layouts = tuple(layouts)

    def __eq__(self, other: object) -> bool:
        """Two traces of one forward pass are the same only if their backward passes are."""
        if not isinstance(other, BackwardPass):
            return False
        if (self.output_shapes, self.layouts) != (other.output_shapes, other.layouts):
            return False
        return self.graph == other.graph or simplify(self.graph) == simplify(other.graph)

    def __hash__(self) -> int:
        return hash(self.output_shapes)

    def __reduce__(self) -> NoReturn:
        raise TypeError("a pullback cannot be pickled; pickle the function and call vjp on the other side")

    def transform(self, function: Function) -> Function:
        return self._apply

    def _apply(self, *leaves: object) -> list[Tracer]:
        pairs = list(zip(leaves, self.graph.inputs, strict=True))
        if any(result_type(leaf).kind == "c" and like.dtype.kind != "c" for leaf, like in pairs):
            raise TypeError("the cotangent of a real output must be real, not complex")
        values = [value_of(leaf, like.dtype) for leaf, like in pairs]
        results = inline(self.graph, values)
        trap_nans(active_trace(), results)
        gradients = zip(filter(None, self.layouts), results, strict=True)
        return [layout.wrap(gradient) for layout, gradient in gradients]


@dataclass(frozen=True, eq=False)
class Pullback:
    """`pullback(cotangent)` gives a tuple with a gradient for each argument. It owns its saved arrays."""

    backward: BackwardPass
    saved: tuple[object, ...] = field(repr=False)
    outputs: Structure = field(repr=False)
    arguments: Floats = field(repr=False)  # without the floats themselves

    @staticmethod
    def of(backward: BackwardPass, saved: Sequence[object], out: object, args: object) -> Pullback:
        leaves, structure = flatten(args)
        places = tuple(k for k, layout in enumerate(backward.layouts) if layout)
        return Pullback(backward, tuple(saved), flatten(out)[1], Floats(structure, leaves, places).emptied())

    def __call__(self, cotangent: object) -> object:
        return self.arguments.rebuilt(self.backward(*self.backward_arguments(cotangent)))

    def backward_arguments(self, cotangent: object) -> tuple[object, ...]:
        expected, shapes = self.outputs, self.backward.output_shapes
        if (leaves := aligned(cotangent, expected)) is None:
            given = flatten(cotangent)[1]
            raise ValueError(f"cotangent must have the output's structure {expected}, not {given}")
        for position, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
            found = getattr(leaf, "shape", None) or shape_of(leaf)
            if shape is not None and (leaf is None or found != shape):
                name = expected.paths("cotangent")[position]
                raise ValueError(
                    f"{name} must have the output's shape {shape}, not {leaf is not None and found}"
                )
        return (*self.saved, *[leaf for leaf, shape in zip(leaves, shapes, strict=True) if shape is not None])


class ForwardPass(Applying):
    """Returns `(out, backward, saved)`. Like any result, the saved arrays share memory with nothing."""

    __slots__ = ()

    def evaluate(self, function: Function, /, *args: object) -> object:
        traced = Linearisation(function, range(len(args)), args, {})
        result = Floats.of(traced.result)
        values = [value_of(leaf) for leaf in result.floats]
        graph, arguments, wanted = traced.enclose(values)
        forward, backward_graph, reached = forward_and_backward(graph, wanted)
        traced.report_unreached(reached)
        results = inline(forward, arguments)
        shapes = [value.shape for value in values]
        layouts = (target.layout for target in traced.targets)
        backward = BackwardPass(
            backward_graph,
            result.spread(shapes),
            [layout for floats in traced.arguments.values() for layout in floats.spread(layouts)],
            self.backend,
        )
        return result.with_values(results), backward, [wrap(v, Kind.ARRAY) for v in results[len(values) :]]
