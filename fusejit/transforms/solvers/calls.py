"""A call of a solver, with holes for its arrays: a host call, or an op where there is no host to call."""

from __future__ import annotations

import functools
import inspect
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops, tree
from fusejit.capture.closures import contents_behind
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import real_of
from fusejit.errors import TraceError
from fusejit.introspection import module_name
from fusejit.ir import Array, Shape, Type, Value, apply, apply_many
from fusejit.ops.library import OnHost
from fusejit.plans.steps import Constant
from fusejit.surface.functions.support import static
from fusejit.surface.registry import SOLVERS
from fusejit.surface.surrogates import detached, with_derivative_of
from fusejit.tracing.atoms import identical_items, is_atom
from fusejit.tracing.conversion import FLOAT64, asarray, is_python_number
from fusejit.tracing.host import Request, host_call
from fusejit.tracing.trace import Function, operation, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.solvers.callbacks import Callback, Closure, traced_callback

# Whatever a solver returns, to the arrays that an op gives.
Reader: TypeAlias = Callable[[Any], Sequence[ArrayLike]]


class Event(NamedTuple):
    """A function with the attributes that `solve_ivp` reads."""

    callback: Callback
    terminal: int
    direction: float


Hole: TypeAlias = Constant | Kind | Callback | tuple[Event, ...]


@dataclass(frozen=True)
class SolverCall:
    """It takes an array for each `Kind` among its arguments, and the captures of each function."""

    function: Function
    arguments: tuple[tuple[str, Hole], ...]

    def __call__(self, *arrays: Array) -> object:
        remaining = iter(arrays)
        return self.function(**{name: _filled(hole, remaining) for name, hole in self.arguments})


def _filled(hole: Hole | Event, arrays: Iterator[Array]) -> Any:
    if isinstance(hole, Constant):
        return pickle.loads(hole.key)  # type: ignore[arg-type]  # a copy, for SciPy writes to some options
    if isinstance(hole, Kind):
        array = next(arrays)
        return array.copy() if hole is Kind.ARRAY else array[()] if hole is Kind.SCALAR else array.item()
    if isinstance(hole, Callback):
        return hole.closed([next(arrays) for _ in range(hole.captures)])
    if not isinstance(hole, Event):
        return [_filled(event, arrays) for event in hole]
    function = _filled(hole.callback, arrays)
    function.terminal, function.direction = hole.terminal, hole.direction
    return function


def setting(value: object) -> Constant:
    return Constant(value, pickle.dumps(value))


@dataclass(frozen=True)
class Solver(OnHost):
    label: str
    call: Function
    read: Reader
    types: tuple[Type, ...]

    @property
    def name(self) -> str:
        return self.label.rpartition(".")[2]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.types

    def compute(self, *arrays: Array) -> Sequence[Array]:
        results = self.read(self.call(*arrays))
        return [np.reshape(result, shape) for result, (shape, _) in zip(results, self.types, strict=True)]


@dataclass(frozen=True)
class Converged(OnHost):
    """One if its input is true, and else an error. Only a derivative reads it."""

    message: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((), FLOAT64)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        if not arrays[0]:
            raise RuntimeError(self.message)
        return [np.ones(())]


class Problem:
    """The arguments of one call. Reading one as an array or a function makes it a hole."""

    def __init__(
        self, environment: Environment, label: str, function: Function, given: dict[str, Any]
    ) -> None:
        self.trace, self.label, self.function, self.given = environment.trace, label, function, given
        self.holes: dict[str, tuple[Hole, list[Value]]] = {}
        extra = given.pop("args", None)
        is_spread = isinstance(extra, tuple) or label.endswith(("solve_ivp", "newton", "fixed_point"))
        self.args = () if extra is None else tuple(extra) if is_spread else (extra,)

    def option(self, name: str, default: object = None) -> Any:
        def plain(leaf: object) -> object:
            leaf = real_of(static(leaf))
            if not (is_atom(leaf) or type(leaf) is np.ndarray or module_name(leaf).startswith("scipy.")):
                raise refuse(f"{self.label} cannot be compiled with this {name}=.")
            return leaf

        return tree.map_leaves(plain, self.given.get(name, default))

    def array(self, name: str) -> Value:
        given = self.given[name]
        x = asarray(given)
        if x.dtype != FLOAT64 and x.dtype.kind not in "iu":
            raise refuse(f"{self.label} is compiled only for float64, but {name} is {x.dtype}.")
        kind = Kind.PYTHON if is_python_number(given) else Kind.SCALAR if np.isscalar(given) else Kind.ARRAY
        self.holes[name] = kind, [x.value]
        return ops.cast(x.value, FLOAT64)

    def closure(self, function: Function, *parameters: tuple[Shape, Kind], is_tuple: bool = False) -> Closure:
        with_args = lambda *given: function(*given, *self.args)
        return traced_callback(self.trace, self.label, with_args, parameters, is_tuple)

    def callback(self, name: str, *parameters: tuple[Shape, Kind], is_tuple: bool = False) -> Closure:
        closure = self.closure(self.given[name], *parameters, is_tuple=is_tuple)
        self.holes[name] = closure
        return closure

    def helpers(self, names: Sequence[str], *parameters: tuple[Shape, Kind]) -> None:
        """Functions such as a Jacobian, which only help the solver along."""
        for name in names:
            if callable(self.given.get(name)):
                self.callback(name, *parameters)

    @property
    def inputs(self) -> list[Value]:
        return [value for _, values in self.holes.values() for value in values]

    @property
    def is_constant(self) -> bool:
        return all(isinstance(value.op, ops.Const | ops.Table) for value in self.inputs)

    @property
    def needs_op(self) -> bool:
        """Otherwise a host call gives SciPy's own result, whatever the options."""
        scopes = self.trace.scopes
        return scopes.conditional is not None or any(map(scopes.is_differentiated, self.inputs))

    def call(self, **changed: object) -> SolverCall:
        settings = {name: self.option(name) for name in self.given if name not in self.holes} | changed
        holes = [(name, hole) for name, (hole, _) in self.holes.items()]
        return SolverCall(self.function, (*holes, *[(name, setting(x)) for name, x in settings.items()]))

    def on_host(self, **changed: object) -> Any:
        call, arrays = self.call(**changed), [wrap(detached(value), Kind.ARRAY) for value in self.inputs]
        return host_call(self.trace, Request(Constant(call, call), arrays, {}, self.label))

    def solved(self, read: Reader, *types: Type, **changed: object) -> tuple[Value, ...]:
        op = Solver(self.label, self.call(**changed), read, types)
        return apply_many(op, *map(detached, self.inputs))

    def differentiable(self, value: Value, surrogate: Value, ok: Value) -> Value:
        """`value`, with the derivative of `surrogate` if the solver has succeeded."""
        check = apply(Converged(f"{self.label} did not converge, so its result has no derivative."), ok)
        return with_derivative_of(ops.reshape(surrogate, value.shape) * check, value)


Rule: TypeAlias = Callable[[Problem], Callable[[], object]]


def solver(*labels: str) -> Callable[[Rule], Rule]:
    """Register a rule. It reads the problem, and gives what builds the result from ops."""

    def register(rule: Rule) -> Rule:
        SOLVERS.update({label: functools.partial(_solve, rule, label) for label in labels})
        return rule

    return register


@operation
def _solve(
    rule: Rule,
    label: str,
    environment: Environment,
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """NotImplemented if SciPy is to call the function itself."""
    trace, given = environment.trace, inspect.signature(function).bind(*args, **kwargs).arguments
    if trace.on_device:
        return NotImplemented
    if label.endswith("solve_ivp"):
        given |= given.pop("options", {})

    def state() -> list[object]:
        written = [operand for write in environment.writes() for operand in write.operands[-1:]]
        return [*contents_behind(environment, (args, kwargs)), *written]

    before, failure = state(), trace.failure
    problem = Problem(environment, label, function, given)
    try:
        build = rule(problem)
        problem.call()
        if not identical_items(before, state()):
            raise refuse(
                f"the function given to {label} changes an object outside it, but is traced only once.",
                "Compute that from the solver's result.",
            )
    except TraceError:
        tracers = [part.value for part in before if isinstance(part, Tracer) and part.concrete is None]
        if any(map(trace.scopes.is_differentiated, tracers)) or not identical_items(before, state()):
            raise
        trace.failure = failure
        return NotImplemented
    if problem.is_constant:
        return NotImplemented
    return build() if problem.needs_op else problem.on_host()
