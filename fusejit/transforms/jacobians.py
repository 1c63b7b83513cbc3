"""`jvp`, `jacobian` and `hessian`."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import numpy as np

from fusejit import ops, system
from fusejit.ir import Cotangent, Graph, Value, inline
from fusejit.ops.views import inverse
from fusejit.passes.forward import push_forward
from fusejit.passes.jacobians import dense_or_zeros, jacobians
from fusejit.passes.simplify import simplify
from fusejit.tracing.conversion import result_type, shape_of, value_of
from fusejit.tracing.layout import copy_order
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.differentiation import (
    Derivative,
    DifferentiatedLeaf,
    Floats,
    Function,
    Linearisation,
    is_numeric,
)
from fusejit.transforms.per_function import Applying
from fusejit.tree import aligned, flatten

Matrices: TypeAlias = Callable[[Graph, Sequence[Value], Sequence[DifferentiatedLeaf]], Sequence[object]]


@contextmanager
def transposing_rules() -> Iterator[None]:
    """Forward mode differentiates a custom rule in its cotangent, so rules are traced one order deeper."""
    trace = active_trace()
    trace.scopes.order += 1
    try:
        yield
    finally:
        trace.scopes.order -= 1


def wrap_as_stored(value: Value) -> Tracer:
    """A new array in the memory order that it is computed in."""
    return wrap(value, order=inverse(value.op.axes) if isinstance(value.op, ops.Transpose) else None)


class TangentPass(Applying):
    """From `(primals, tangents)` to `(out, tangent)`."""

    __slots__ = ()

    def evaluate(self, function: Function, /, *args: object) -> object:
        primals, tangents = args
        if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
            found = ", ".join(arg.__class__.__name__ for arg in args)
            raise TypeError(
                f"primals and tangents must be tuples with an entry for each argument, not {found}"
            )
        structure = flatten(tuple(primals))[1]
        if (leaves := aligned(tangents, structure)) is None:
            raise ValueError(
                f"tangents must have the primals' structure {structure}, not {flatten(tangents)[1]}"
            )
        floats = Floats.of(tuple(primals))
        # Before the function runs: it may write to an array that is also a tangent.
        seeds = [
            _seed(leaves[k], floats.leaves[k], name)
            for k, name in zip(floats.places, floats.names("tangents"), strict=True)
        ]
        with transposing_rules():
            traced = Linearisation(function, range(len(primals)), primals, {})
        result = Floats.of_result(traced.result)
        graph, arguments, _ = traced.enclose([value_of(leaf) for leaf in result.floats])
        given = [
            None if seed is None else Cotangent(ops.transpose(seed, target.order))
            for seed, target in zip(seeds, traced.targets, strict=True)
        ]
        given += [None] * (len(arguments) - len(given))
        outputs, moved = push_forward(simplify(graph, keep_rules=True), arguments, given)
        changes = map(_like, result.floats, map(dense_or_zeros, moved, outputs))
        return result.with_values(outputs), result.rebuilt(changes)


def _seed(tangent: object, primal: object, name: str) -> Value | None:
    if tangent is None:
        return None
    if not is_numeric(tangent):
        raise TypeError(f"{name} must be an array or a number, not {tangent.__class__.__name__}")
    if shape_of(tangent) != shape_of(primal):
        raise ValueError(f"{name} must have the primal's shape {shape_of(primal)}, not {shape_of(tangent)}")
    if result_type(tangent).kind == "c" and result_type(primal).kind != "c":
        raise TypeError(f"{name} must be real like its primal, not complex")
    return value_of(tangent, result_type(primal))


def _like(leaf: object, value: Value) -> Tracer:
    if not isinstance(leaf, np.ndarray):
        return wrap(value)
    return wrap(value, Kind.ARRAY, copy_order(leaf.shape, leaf.strides))


class Jacobian(Derivative):
    """Of this `order`: 2 is the Hessian."""

    __slots__ = ("order",)

    def __init__(
        self, function: Function, argnums: int | Sequence[int], has_aux: bool, order: int, backend: str | None
    ) -> None:
        super().__init__(function, argnums, has_aux, backend)
        self.order = order

    def settings(self) -> tuple[object, ...]:
        return self.argnums, self.has_aux, self.order, self.backend

    def evaluate(self, function: Function, /, *args: object, **kwargs: object) -> object:
        if self.order == 2:
            function = Jacobian(function, self.argnums, self.has_aux, 1, self.backend).transform(function)
        return self.assembled(function, args, kwargs, self.matrices)

    def assembled(
        self, function: Function, args: Sequence[object], kwargs: dict[str, object], matrices: Matrices
    ) -> object:
        """The containers of the arguments inside those of the result, with a matrix at each leaf."""
        positions = self.positions(len(args))
        with transposing_rules(), active_trace().rolling.in_batch():
            traced = Linearisation(function, positions, args, kwargs)
        out, aux = self.split(traced.result)
        result = Floats.of_result(out)
        if not result.places and result.leaves:
            found = out.__class__.__name__
            raise TypeError(f"a Jacobian needs a numeric result, but {self.label} returns a {found}.")
        values = [value_of(leaf) for leaf in result.floats]
        graph, arguments, _ = traced.enclose(
            [y if ops.is_differentiable(y.dtype) else ops.const(0, np.float64, y.shape) for y in values]
        )
        for target in traced.targets:
            if target.outer.dtype.kind == "c":
                raise TypeError(
                    f"a Jacobian needs real values, but {target.name} is complex. "
                    "Pass its two parts, or use fusejit.jvp or fusejit.vjp."
                )
        blocks = iter(matrices(graph, arguments, traced.targets))
        jacobian = result.rebuilt(self.chosen(traced.by_argument(blocks), positions) for _ in values)
        return (jacobian, aux) if self.has_aux else jacobian

    def matrices(
        self, graph: Graph, arguments: Sequence[Value], targets: Sequence[DifferentiatedLeaf]
    ) -> Sequence[object]:
        """For each output in turn, a matrix for each target."""
        pairs = [(y, target) for y in graph.outputs for target in targets]
        for y, target in pairs:
            _check_fits(y, target)
        blocks = inline(jacobians(graph, len(targets)), arguments)
        return [
            wrap_as_stored(
                ops.transpose(block, [*range(y.ndim), *[y.ndim + k for k in inverse(target.order)]])
            )
            for block, (y, target) in zip(blocks, pairs, strict=True)
        ]


def _check_fits(y: Value, target: DifferentiatedLeaf) -> None:
    nbytes = y.size * target.outer.size * max(y.dtype.itemsize, target.outer.dtype.itemsize)
    if nbytes > (memory := system.memory_bytes()) and not active_trace().on_device:
        raise MemoryError(
            f"the derivative with respect to {target.name} has shape {(*y.shape, *target.shape)}, which "
            f"takes {nbytes / 1e9:,.0f} GB of the {memory / 1e9:,.0f} GB of memory. If most of it "
            "is zero, pass sparse=True; otherwise take products with fusejit.jvp or fusejit.vjp."
        )
