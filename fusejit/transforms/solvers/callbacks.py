"""The function that a solver calls, as a graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusejit import ops
from fusejit.compiler.program import Options, Program
from fusejit.errors import TraceError
from fusejit.forks import cached_property
from fusejit.ir import Array, Graph, Shape, Value, inline, rewrite
from fusejit.ir.affine import row_major_strides
from fusejit.passes.jacobians import jacobians
from fusejit.passes.simplify import simplify
from fusejit.plans.steps import Segment
from fusejit.tracing.conversion import FLOAT64, asarray
from fusejit.tracing.trace import Function, Trace, refuse
from fusejit.tracing.tracer import Kind, wrap
from fusejit.transforms.differentiation import Floats
from fusejit.transforms.paths import Divergent, Paths, merged


@dataclass(frozen=True)
class Callback:
    """`graph` maps its float64 parameters and then the captures to results, and then a verdict an error."""

    graph: Graph
    parameters: int
    backend: str
    errors: tuple[tuple[type[Exception], str], ...] = ()

    @cached_property
    def program(self) -> Program:
        strides = [row_major_strides(value.shape) for value in self.graph.inputs]
        return Segment(self.graph, strides, Options(self.backend), {}).program

    @property
    def captures(self) -> int:
        return len(self.graph.inputs) - self.parameters

    def with_graph(self, inputs: Sequence[Value], outputs: Sequence[Value], parameters: int) -> Callback:
        return Callback(simplify(Graph(inputs, outputs), keep_rules=True), parameters, self.backend)

    def first_result(self) -> Callback:
        """Flat, in float64 and unchecked, as derivatives take it."""
        result = self.graph.outputs[0]
        flat = ops.reshape(ops.cast(result, FLOAT64), (result.size,))
        return self.with_graph(self.graph.inputs, [flat], self.parameters)

    def closed(self, captures: Sequence[Array]) -> Callable[..., Array]:
        """As a function of its parameters. Several results make a tuple."""
        program, asarray = self.program, np.asarray
        held = [asarray(x, order="C") for x in captures]
        shapes = [value.shape for value in self.graph.inputs[: self.parameters]]
        count = len(self.graph.outputs) - len(self.errors)

        def call(*given: Array) -> Any:
            arrays = [asarray(x, FLOAT64, "C") for x in given]
            if [x.shape for x in arrays] != shapes:  # kernels do not check
                raise TraceError("the solver calls its function with arrays of another shape than expected.")
            results = program.run(*arrays, *held)
            if self.errors and not all(results[count:]):
                kind, message = self.errors[int(np.argmin(results[count:]))]
                raise kind(message)
            return results[0][()] if count == 1 else tuple(result[()] for result in results[:count])

        return call


class Closure(NamedTuple):
    callback: Callback
    captures: list[Value]


def traced_callback(
    trace: Trace, solver: str, function: Function, parameters: Sequence[tuple[Shape, Kind]], is_tuple: bool
) -> Closure:
    """Every way through Python's branches on the parameters is traced, and the results are merged."""
    sources = [Value(shape, FLOAT64) for shape, _ in parameters]

    def run() -> Floats:
        given = [wrap(source, kind) for source, (_, kind) in zip(sources, parameters, strict=True)]
        result = function(*given)
        if any(x.value is not source for x, source in zip(given, sources, strict=True)):
            raise refuse(
                f"the function given to {solver} writes to the solver's own array.", "Copy it first."
            )
        parts = result if is_tuple and isinstance(result, tuple | list) else [result]
        return Floats.of_result([asarray(part) for part in parts])

    def give_up(conditions: list[Value]) -> Sequence[bool]:
        raise Divergent(f"the function given to {solver} branches too often, or raises in a branch.")

    deeper = bool(trace.scopes.order)  # forward mode needs custom rules traced one order deeper
    trace.scopes.order += deeper
    try:
        with trace.region(f"the function given to {solver}", conditional=True) as region:
            results = merged(Paths(trace, region, sources, run).explore(give_up))
    finally:
        trace.scopes.order -= deeper
    if any(result.dtype.kind == "c" for result in results):
        raise refuse(f"{solver} is compiled only for real functions.")
    errors = [check.make_error() for check in region.checks if check.make_error]
    graph, captures = region.enclose(sources, [*results, *[check.ok for check in region.checks]])
    backend = "numpy" if trace.options.backend == "numpy" else "cpu"
    described = tuple((type(error), str(error)) for error in errors)
    return Closure(Callback(simplify(graph, keep_rules=True), len(sources), backend, described), captures)


def jacobian_at(graph: Graph, arguments: Sequence[Value], positions: Sequence[int]) -> Value:
    """Of a graph with one flat output: a column for each element of the inputs at `positions`."""
    if any(graph.inputs[k].dtype.kind == "c" for k in positions):
        raise TraceError("a solver's result has no gradient in a complex parameter.\nPass its two parts.")
    order = [*positions, *[k for k in range(len(arguments)) if k not in positions]]
    reordered = rewrite(Graph([graph.inputs[k] for k in order], graph.outputs))
    blocks = inline(jacobians(reordered, len(positions)), [arguments[k] for k in order])
    rows = graph.outputs[0].size
    return ops.concatenate(
        [
            ops.reshape(ops.cast(block, FLOAT64), (rows, arguments[k].size))
            for block, k in zip(blocks, positions, strict=True)
        ],
        1,
    )


def joined(parts: Sequence[Value]) -> Value:
    return ops.concatenate([ops.reshape(ops.cast(part, FLOAT64), (part.size,)) for part in parts], 0)


def split_like(flat: Value, likes: Sequence[Value]) -> list[Value]:
    ends = itertools.accumulate(like.size for like in likes)
    return [
        ops.cast(ops.reshape(ops.take_span(flat, 0, range(end - like.size, end)), like.shape), like.dtype)
        for like, end in zip(likes, ends, strict=True)
    ]
