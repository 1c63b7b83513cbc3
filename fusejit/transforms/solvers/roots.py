"""Roots and fixed points, differentiated by the implicit function theorem."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.autodiff.reverse import active_values
from fusejit.compiler.differentiate import differentiate
from fusejit.ir import Cotangent, Graph, Node, Terms, Type, Value, apply, inline
from fusejit.ops.linalg import Solve
from fusejit.ops.matmul import swapped
from fusejit.ops.pointwise import BOOL
from fusejit.ops.sources import INDEX
from fusejit.ops.ufunc_calls import UfuncCall
from fusejit.passes.jacobians import dense_or_zeros
from fusejit.regions.rules import FirstInput
from fusejit.surface.surrogates import detached
from fusejit.tracing.conversion import FLOAT64
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.solvers.callbacks import Closure, jacobian_at
from fusejit.transforms.solvers.calls import Problem, solver
from fusejit.transforms.solvers.solutions import LazyText, Solution

FLAG: Type = (), BOOL
# A point that Newton's method would move by more than this share is no root, whatever the solver says.
LONGEST_STEP = 1e-3
TOLERANCES = ("tol", "xtol", "rtol")


def _is_elementwise(residual: Graph) -> bool:
    """Whether each residual depends on its own unknown alone."""
    active = active_values(residual, [k == 0 for k in range(len(residual.inputs))])
    return all(
        isinstance(node.op, ops.Pointwise | ops.Reshape | UfuncCall)
        for node in residual.nodes
        if not active.isdisjoint(node.outputs)
    )


def _over_slope(residual: Graph, arguments: Sequence[Value], right: Value, *, transposed: bool) -> Value:
    """Solve a linear system with the residual's Jacobian in its first argument."""
    if right.size == 1 or _is_elementwise(residual):
        wanted = [k == 0 for k in range(len(arguments))]
        _, (slope, *_) = differentiate(residual, arguments, [Cotangent(ops.full_like(right, 1))], wanted)
        return right / ops.reshape(dense_or_zeros(slope, arguments[0]), right.shape)
    matrix = jacobian_at(residual, arguments, [0])
    column = Solve()(swapped(matrix) if transposed else matrix, ops.reshape(right, (right.size, 1)))
    return ops.reshape(column, right.shape)


@dataclass(frozen=True)
class ImplicitRoot(FirstInput):
    """`(x, *captures)`: gives `x`, which moves with the captures so that `residual` stays zero."""

    residual: Graph

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        arguments, flat = [node.output, *node.inputs[1:]], ops.reshape(ops.dense(g), (g.value.size,))
        weights = _over_slope(self.residual, arguments, -flat, transposed=True)
        is_masked = g.selected is not None and _is_elementwise(self.residual)
        seed = Cotangent(
            weights, ops.reshape(ops.mask_of(g), flat.shape) if is_masked else None, not is_masked
        )
        terms = differentiate(self.residual, arguments, [seed], [False, *wanted[1:]])[1]
        if any(terms):
            return terms
        # The check that this is a root, and not a jump, comes with `g`.
        zero = 0 * ops.reduce(np.add, flat)
        likes = [x if k and wanted[k] else None for k, x in enumerate(node.inputs)]
        return [
            None if x is None else Cotangent(ops.broadcast(ops.cast(zero, x.dtype), x.shape)) for x in likes
        ]


def implicit_root(
    problem: Problem, function: Closure, found: Value, ok: Value, *, is_fixed: bool = False
) -> Value:
    graph = function.callback.first_result().graph
    unknown, (result,) = graph.inputs[0], graph.outputs
    if result.size != unknown.size:
        raise refuse(f"{problem.label} has a derivative only with as many equations as unknowns.")
    residual = Graph(graph.inputs, [result - ops.reshape(unknown, result.shape)]) if is_fixed else graph
    x = ops.reshape(found, unknown.shape)
    # A bracket also closes on a jump, and least squares stop at a minimum.
    fixed = [x, *map(detached, function.captures)]
    step = _over_slope(residual, fixed, inline(residual, fixed)[0], transposed=False)
    limit = max(LONGEST_STEP, *[10 * (problem.option(name) or 0) for name in TOLERANCES])
    is_far = ops.reduce(np.maximum, abs(step) > limit * (1 + ops.reduce(np.maximum, abs(x))))
    return problem.differentiable(found, apply(ImplicitRoot(residual), x, *function.captures), ok & ~is_far)


def _of_pair(result: Any) -> Sequence[ArrayLike]:
    return _of_scalar_result(result[1])


def _of_scalar_result(result: Any) -> Sequence[ArrayLike]:
    return result.root, result.converged


def _of_arrays(result: Any) -> Sequence[ArrayLike]:
    return result.root, np.all(result.converged)


def _of_system(result: Any) -> Sequence[ArrayLike]:
    return result.x, result.success, result.fun


def _of_fsolve(result: Any) -> Sequence[ArrayLike]:
    return result[0], result[2], result[1]["fvec"]


def _of_fsolve_with_warning(result: Any) -> Sequence[ArrayLike]:
    if result[2] != 1:
        warnings.warn(result[3], RuntimeWarning, stacklevel=1)
    return _of_fsolve(result)


def _alone(result: Any) -> Sequence[ArrayLike]:
    return [result]


def _scalar_solution(problem: Problem, x: Tracer, ok: Value, plain: Callable[[], object]) -> Solution:
    return Solution(problem.label, plain, root=lambda: x, converged=lambda: wrap(ok, Kind.PYTHON))


def _scalar_root(problem: Problem, function: Closure, kind: Kind) -> object:
    found, ok = problem.solved(_of_pair, ((), FLOAT64), FLAG, full_output=True)
    x = wrap(implicit_root(problem, function, found, ok), kind)
    if not problem.option("full_output"):
        return x
    return x, _scalar_solution(problem, x, ok, lambda: problem.on_host()[1])


@solver(*[f"scipy.optimize.{name}" for name in ("brentq", "brenth", "ridder", "bisect", "toms748")])
def bracketed(problem: Problem) -> Callable[[], object]:
    problem.array("a"), problem.array("b")
    kind = Kind.SCALAR if problem.label.endswith("toms748") else Kind.PYTHON
    function = problem.callback("f", ((), kind))
    return lambda: _scalar_root(problem, function, kind)


@solver("scipy.optimize.newton")
def newton(problem: Problem) -> Callable[[], object]:
    start = problem.array("x0")
    if problem.given.get("x1") is not None:
        problem.array("x1")
    parameter = start.shape, Kind.ARRAY if start.shape else Kind.SCALAR
    function = problem.callback("func", parameter)
    problem.helpers(["fprime", "fprime2"], parameter)
    if start.size == 1 and (start.shape or function.callback.graph.outputs[0].shape):
        raise refuse("scipy.optimize.newton is not compiled for an array of one element.", "Pass a number.")

    def several() -> object:
        if problem.option("full_output"):
            raise refuse("scipy.optimize.newton of an array has no derivative with full_output.")
        found, ok = problem.solved(_of_arrays, (start.shape, FLOAT64), FLAG, full_output=True)
        return wrap(implicit_root(problem, function, found, ok))

    return several if start.shape else lambda: _scalar_root(problem, function, Kind.SCALAR)


@solver("scipy.optimize.root_scalar")
def root_scalar(problem: Problem) -> Callable[[], object]:
    for name in ("bracket", "x0", "x1"):
        if problem.given.get(name) is not None:
            problem.array(name)
    is_tuple = any(problem.given.get(name) is True for name in ("fprime", "fprime2"))
    function = problem.callback("f", ((), Kind.SCALAR), is_tuple=is_tuple)
    problem.helpers(["fprime", "fprime2"], ((), Kind.SCALAR))

    def build() -> object:
        found, ok = problem.solved(_of_scalar_result, ((), FLOAT64), FLAG)
        return _scalar_solution(
            problem, wrap(implicit_root(problem, function, found, ok)), ok, problem.on_host
        )

    return build


@solver("scipy.optimize.root")
def root(problem: Problem) -> Callable[[], object]:
    start, is_flat = problem.array("x0"), str(problem.option("method", "hybr")).lower() in ("hybr", "lm")
    shape = (start.size,) if is_flat else start.shape
    function = problem.callback("fun", (shape, Kind.ARRAY), is_tuple=problem.given.get("jac") is True)
    problem.helpers(["jac"], (shape, Kind.ARRAY))

    def build() -> object:
        types = (shape, FLOAT64), FLAG, ((function.callback.graph.outputs[0].size,), FLOAT64)
        found, ok, rest = problem.solved(_of_system, *types)
        return Solution(
            problem.label,
            problem.on_host,
            x=lambda: wrap(implicit_root(problem, function, found, ok), Kind.ARRAY),
            success=lambda: wrap(ok, Kind.PYTHON),
            fun=lambda: wrap(problem.differentiable(rest, _unmoved(function, rest), ok)),
        )

    return build


def _unmoved(function: Closure, like: Value) -> Value:
    """Depends on the captures with a slope of zero, as the residual at a root does."""
    moving = [ops.reduce(np.add, x) for x in function.captures if ops.is_float(x.dtype)]
    return sum((0 * x for x in moving), ops.full_like(like, 0))


@solver("scipy.optimize.fsolve")
def fsolve(problem: Problem) -> Callable[[], object]:
    shape = (problem.array("x0").size,)
    function = problem.callback("func", (shape, Kind.ARRAY))
    problem.helpers(["fprime"], (shape, Kind.ARRAY))

    def build() -> object:
        is_full = problem.option("full_output")
        read = _of_fsolve if is_full else _of_fsolve_with_warning
        types = (shape, FLOAT64), ((), INDEX), (shape, FLOAT64)
        found, status, rest = problem.solved(read, *types, full_output=True)
        ok = ops.ufuncs.equal(status, 1)
        x = wrap(implicit_root(problem, function, found, ok))
        if not is_full:
            return x
        residual = lambda: wrap(problem.differentiable(rest, _unmoved(function, rest), ok))
        details = Solution(problem.label, lambda: problem.on_host()[1], fvec=residual)
        return x, details, wrap(status, Kind.PYTHON), LazyText(lambda: problem.on_host()[3])

    return build


@solver("scipy.optimize.fixed_point")
def fixed_point(problem: Problem) -> Callable[[], object]:
    shape = problem.array("x0").shape
    function = problem.callback("func", (shape, Kind.ARRAY if shape else Kind.SCALAR))
    if function.callback.graph.outputs[0].shape != shape:
        raise refuse("scipy.optimize.fixed_point is compiled only if x0 has the shape of the result.")

    def build() -> object:
        (found,) = problem.solved(_alone, (shape, FLOAT64))
        x = implicit_root(problem, function, found, ops.const(True, bool), is_fixed=True)
        return wrap(x, Kind.ARRAY if problem.option("method", "del2") == "del2" else None)

    return build
