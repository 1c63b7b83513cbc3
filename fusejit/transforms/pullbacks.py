"""`vjp`: a forward pass that returns what its backward pass needs, and that backward pass."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from fusejit import ops
from fusejit.compiler.differentiate import forward_and_backward
from fusejit.ir import Graph, Shape, inline
from fusejit.passes.simplify import simplify
from fusejit.tracing.conversion import result_type, shape_of, value_of
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.differentiation import GradientLayout, Linearisation, is_numeric
from fusejit.transforms.dispatch import Compiled
from fusejit.tree import Structure, flatten


class BackwardPass(Compiled):
    """Maps the saved values and the cotangents, all flat, to the gradients' leaves."""

    __slots__ = ("arguments", "graph", "layouts", "output_shapes", "outputs")

    has_plain_form = False
    is_plan_constant = True  # a forward plan returns this one object from every call

    def __init__(
        self,
        graph: Graph,
        outputs: Structure,
        output_shapes: Sequence[Shape | None],
        arguments: Structure,
        layouts: Sequence[GradientLayout],
        backend: str | None,
    ) -> None:
        """An output without a shape takes no cotangent."""
        super().__init__(inline, backend, strict=True)
        self.__qualname__ = "pullback"
        self.graph = graph
        self.outputs = outputs
        self.output_shapes = tuple(output_shapes)
        self.arguments = arguments
        self.layouts = tuple(layouts)

    def __eq__(self, other: object) -> bool:
        """Two traces of one forward pass are the same only if their backward passes are."""
        if not isinstance(other, BackwardPass) or self._trees() != other._trees():
            return False
        return self.graph == other.graph or simplify(self.graph) == simplify(other.graph)

    def __hash__(self) -> int:
        return hash(self.output_shapes)

    def __reduce__(self) -> str | tuple[Any, ...]:
        raise TypeError("a pullback cannot be pickled; pickle the function and call vjp on the other side")

    def _trees(self) -> tuple[Any, ...]:
        return self.outputs, self.output_shapes, self.arguments, self.layouts

    def transform(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self._apply

    def _apply(self, *leaves: Any) -> Any:
        pairs = list(zip(leaves, self.graph.inputs, strict=True))
        if any(result_type(leaf).kind == "c" and like.dtype.kind != "c" for leaf, like in pairs):
            raise TypeError("the cotangent of a real output must be real, not complex")
        values = [value_of(leaf, like.dtype) for leaf, like in pairs]
        gradients = zip(self.layouts, inline(self.graph, values), strict=True)
        return self.arguments.unflatten([layout.wrap(gradient) for layout, gradient in gradients])


class Pullback:
    """`pullback(cotangent)` gives a tuple with a gradient for each argument. It owns its saved arrays."""

    def __init__(self, backward: BackwardPass, saved: Sequence[Any]) -> None:
        self.backward = backward
        self.saved = tuple(saved)

    def __call__(self, cotangent: Any) -> Any:
        return self.backward(*self.backward_arguments(cotangent))

    def backward_arguments(self, cotangent: Any) -> tuple[Any, ...]:
        expected, shapes = self.backward.outputs, self.backward.output_shapes
        leaves = _matched(cotangent, expected, "cotangent")
        for position, (leaf, shape) in enumerate(zip(leaves, shapes, strict=True)):
            found = getattr(leaf, "shape", None) or shape_of(leaf)
            if shape is not None and (leaf is None or found != shape):
                name = expected.paths("cotangent")[position]
                raise ValueError(
                    f"{name} must have the output's shape {shape}, not {leaf is not None and found}"
                )
        return (*self.saved, *[leaf for leaf, shape in zip(leaves, shapes, strict=True) if shape is not None])


def _matched(tree: Any, structure: Structure, name: str) -> list[Any]:
    """The leaves of `tree` in the order of `structure`. A dict's keys may come in any order."""
    if structure.is_leaf:
        return [tree]
    level = flatten(tree, lambda part: part is not tree)
    parts, found = level
    sequences = all(
        kind is not None and issubclass(kind, tuple | list) for kind in (found.kind, structure.kind)
    )
    same_kind = sequences or found.kind is structure.kind
    if not same_kind or len(parts) != len(structure.children) or set(found.keys) != set(structure.keys):
        raise ValueError(f"{name} must have the output's structure {structure}, not {flatten(tree)[1]}")
    if structure.keys:
        parts = [parts[found.keys.index(key)] for key in structure.keys]
    pairs = zip(parts, structure.children, strict=True)
    return [leaf for part, child in pairs for leaf in _matched(part, child, name)]


class ForwardPass(Compiled):
    """Returns `(out, backward, saved)`. Like any result, the saved arrays share memory with nothing."""

    __slots__ = ()

    has_plain_form = False

    def __init__(self, function: Any, backend: str | None = None) -> None:
        super().__init__(function, backend, strict=True)

    def settings(self) -> tuple[Any, ...]:
        return (self.backend,)

    def transform(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._evaluate, function)

    def _evaluate(
        self, function: Callable[..., Any], /, *args: Any
    ) -> tuple[Any, BackwardPass, list[Tracer]]:
        traced = Linearisation(function, range(len(args)), args, {})
        leaves, structure = flatten(traced.result)
        values = {k: value_of(leaf) for k, leaf in enumerate(leaves) if is_numeric(leaf)}
        values = {k: value for k, value in values.items() if ops.is_differentiable(value.dtype)}
        graph, arguments, wanted = traced.enclose(list(values.values()))
        forward, backward_graph, reached = forward_and_backward(graph, wanted)
        traced.report_unreached(reached)
        results = inline(forward, arguments)
        for k, value in zip(values, results, strict=False):
            if isinstance(leaves[k], Tracer):
                leaves[k] = wrap(value, leaves[k].kind)
        backward = BackwardPass(
            backward_graph,
            structure,
            [values[k].shape if k in values else None for k in range(len(leaves))],
            Structure(tuple, (), tuple(traced.structures.values())),
            [target.layout for target in traced.targets],
            self.backend,
        )
        return structure.unflatten(leaves), backward, [wrap(v, Kind.ARRAY) for v in results[len(values) :]]
