"""`quad`, differentiated under the integral sign and in its limits."""

from __future__ import annotations

import functools
import pickle
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.compile_thread import imported
from fusejit.errors import TraceError
from fusejit.ir import Array, Cotangent, Node, Terms, Type, Value, apply, inline
from fusejit.ops.library import OnHost
from fusejit.ops.pointwise import BOOL
from fusejit.tracing.conversion import FLOAT64
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, wrap
from fusejit.transforms.solvers.callbacks import Callback, jacobian_at, joined, split_like
from fusejit.transforms.solvers.calls import Problem, solver
from fusejit.transforms.solvers.jumps import jump_watcher, switches_of
from fusejit.transforms.solvers.solutions import Solution

QUAD = "scipy.integrate.quad"
OPTIONS = ("epsabs", "epsrel", "limit", "weight", "wvar", "maxp1", "limlst")
# A derivative's integral that falls short of the tolerance is still taken if it has this many digits.
LARGEST_ERROR = 1e-6


@dataclass(frozen=True)
class Integral(OnHost):
    """`(a, b, points, *captures)`: the integral of each element of a vector."""

    integrand: Callback
    options: bytes
    switches: Callback | None = None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.integrand.graph.outputs[0].shape, FLOAT64)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        a, b, points, *captures = arrays
        function = self.integrand.closed(captures)
        watch = self.switches and jump_watcher(self.switches, captures, QUAD)

        @functools.lru_cache(maxsize=4096)  # the elements share most of their nodes
        def at(x: float) -> Array:
            if watch:
                watch(x)
            return function(x)

        quad = functools.partial(imported("scipy.integrate").quad, **pickle.loads(self.options))
        totals = np.empty(self.integrand.graph.outputs[0].size)
        for k in range(totals.size):
            totals[k], error, _, *complaint = quad(
                lambda x, k: at(x)[k], a, b, (k,), full_output=True, points=points if points.size else None
            )
            if complaint and error > LARGEST_ERROR * abs(totals[k]):
                raise RuntimeError(f"{QUAD} did not converge on a derivative: {complaint[0]}")
        return [totals]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        function, captures, weights = self.integrand, node.inputs[3:], ops.dense(g)
        graph, terms = function.graph, list[Cotangent | None]([None] * len(node.inputs))
        for k, sign in enumerate((-1, 1)):
            if not wanted[k]:
                continue
            if pickle.loads(self.options).get("weight"):
                raise TraceError(f"{node.source}: {QUAD} with a weight has no derivative in its limits.")
            (height,) = inline(graph, [node.inputs[k], *captures])
            terms[k] = Cotangent(
                sign * ops.reduce(np.add, weights * height), ops.ufuncs.isfinite(node.inputs[k]), False
            )
        if moving := [k for k in range(len(captures)) if wanted[3 + k]]:
            slopes = jacobian_at(graph, graph.inputs, [1 + k for k in moving])
            switches = switches_of(function, [False, *wanted[3:]])
            op = Integral(function.with_graph(graph.inputs, [joined([slopes])], 1), self.options, switches)
            matrix = ops.reshape(apply(op, *node.inputs), slopes.shape)
            flat = ops.reduce(np.add, ops.reshape(weights, (weights.size, 1)) * matrix, [0])
            for k, part in zip(moving, split_like(flat, [captures[k] for k in moving]), strict=True):
                terms[3 + k] = Cotangent(part)
        return terms


def _read(result: Any) -> Sequence[ArrayLike]:
    return result[0], result[1], len(result) == 3


def _read_with_warning(result: Any) -> Sequence[ArrayLike]:
    if len(result) > 3:
        warnings.warn(result[3], imported("scipy.integrate").IntegrationWarning, stacklevel=1)
    return _read(result)


@solver(QUAD)
def quad(problem: Problem) -> Callable[[], object]:
    a, b = problem.array("a"), problem.array("b")
    has_points = problem.given.get("points") is not None
    points = problem.array("points") if has_points else ops.const(0, FLOAT64, (0,))
    if problem.option("complex_func") or a.shape or b.shape:
        raise refuse(f"{QUAD} is compiled only for a real function between two numbers.")
    function = problem.callback("func", ((), Kind.PYTHON))

    def build() -> object:
        is_full, number = problem.option("full_output"), ((), FLOAT64)
        read = _read if is_full else _read_with_warning
        total, error, ok = problem.solved(read, number, number, ((), BOOL), full_output=True)
        options = pickle.dumps({name: problem.option(name) for name in OPTIONS if name in problem.given})
        surrogate = apply(
            Integral(function.callback.first_result(), options), a, b, points, *function.captures
        )
        pair = wrap(problem.differentiable(total, surrogate, ok), Kind.PYTHON), wrap(error, Kind.PYTHON)
        if not is_full:
            return pair
        details = Solution(QUAD, lambda: problem.on_host()[2])
        return (*pair, details, *(() if wrap(ok) else problem.on_host()[3:]))

    return build
