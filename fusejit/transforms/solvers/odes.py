"""`solve_ivp` and `odeint`."""

from __future__ import annotations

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
from fusejit.ir import Array, Graph, Value, apply, apply_many, inline, rewrite
from fusejit.ops.matmul import swapped
from fusejit.ops.pointwise import BOOL
from fusejit.ops.sources import INDEX
from fusejit.surface.functions.support import static
from fusejit.surface.surrogates import detached
from fusejit.tracing.conversion import FLOAT64, value_of
from fusejit.tracing.trace import operation, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.solvers.callbacks import Callback, Closure, joined, split_like
from fusejit.transforms.solvers.calls import Event, Problem, Solver, SolverCall, solver
from fusejit.transforms.solvers.flows import ODEINT_SUCCESS, Flow, Integrator
from fusejit.transforms.solvers.roots import ImplicitRoot
from fusejit.transforms.solvers.solutions import AdaptiveSteps, Solution

# These suit the equations of a derivative too, unlike a Jacobian or its bands.
KEPT_OPTIONS = ("method", "rtol", "atol", "max_step", "min_step", "tcrit", "hmax", "hmin", "mxstep")


def _flow(problem: Problem, slope: Callback) -> Flow:
    options = {name: problem.option(name) for name in KEPT_OPTIONS if name in problem.given}
    graph = slope.first_result().graph
    rates = ops.broadcast(graph.outputs[0], graph.inputs[1].shape)
    return Flow(Integrator(problem.label, pickle.dumps(options)), slope.with_graph(graph.inputs, [rates], 2))


def _checked_slope(
    problem: Problem, name: str, size: int, *parameters: tuple[tuple[int, ...], Kind]
) -> Closure:
    function = problem.callback(name, *parameters)
    if function.callback.graph.outputs[0].size not in (1, size):
        raise refuse(f"the function given to {problem.label} must return one number for each of the state's.")
    return function


def _of_odeint(result: Any) -> Sequence[ArrayLike]:
    states, report = result
    if report["message"] not in (ODEINT_SUCCESS, "Nothing was done; the integration time was 0."):
        warnings.warn(report["message"], imported("scipy.integrate").ODEintWarning, stacklevel=1)
        return states, False
    return states, True


@solver("scipy.integrate.odeint")
def odeint(problem: Problem) -> Callable[[], object]:
    start, times = joined([problem.array("y0")]), joined([problem.array("t")])
    step = 1 if problem.option("tfirst") else -1
    parameters = [((), Kind.PYTHON), (start.shape, Kind.ARRAY)][::step]
    callback, captures = _checked_slope(problem, "func", start.size, *parameters)
    problem.helpers(["Dfun"], *parameters)

    def build() -> object:
        states, ok = problem.solved(
            _of_odeint, ((times.size, start.size), FLOAT64), ((), BOOL), full_output=True
        )
        inputs = callback.graph.inputs
        slope = callback.with_graph([*inputs[:2][::step], *inputs[2:]], callback.graph.outputs[:1], 2)
        result = wrap(
            problem.differentiable(states, apply(_flow(problem, slope), start, times, *captures), ok)
        )
        if not problem.option("full_output"):
            return result
        return result, Solution(problem.label, lambda: problem.on_host()[1])

    return build


@solver("scipy.integrate.solve_ivp")
def solve_ivp(problem: Problem) -> Callable[[], object]:
    start, span = problem.array("y0"), problem.array("t_span")
    times = None if problem.given.get("t_eval") is None else problem.array("t_eval")
    if problem.option("vectorized") or start.ndim != 1 or span.shape != (2,):
        raise refuse(
            "scipy.integrate.solve_ivp is compiled only for a vector y0, two times, and not vectorized."
        )
    parameters = ((), Kind.SCALAR), (start.shape, Kind.ARRAY)
    function = _checked_slope(problem, "fun", start.size, *parameters)
    problem.helpers(["jac"], *parameters)
    given = problem.given.get("events")
    events: list[tuple[Event, list[Value]]] = []
    for event in () if given is None else [given] if callable(given) else given:
        callback, captures = problem.closure(event, *parameters)
        terminal, direction = (static(getattr(event, name, 0)) for name in ("terminal", "direction"))
        events.append((Event(callback, terminal, direction), captures))
    if given is not None:
        problem.holes["events"] = tuple(e for e, _ in events), [x for _, held in events for x in held]
    return lambda: Trajectory(problem, function, start, span, times, events).solution()


@dataclass(frozen=True)
class ReadTrajectory:
    """The status, the counts of times and events, the times, the states, and those of the first events."""

    size: int
    times: int | None  # None for only the two ends
    events: tuple[int, ...]

    def __call__(self, result: Any) -> Sequence[ArrayLike]:
        reached = len(result.t)
        t, y = (result.t, result.y) if reached else (np.full(1, np.nan), np.full((self.size, 1), np.nan))
        picked = [0, -1] if self.times is None else np.minimum(np.arange(self.times), len(t) - 1)
        found = list(zip(result.t_events or (), result.y_events or (), self.events, strict=True))
        firsts = [
            np.resize(part, (count, width))
            for when, where, count in found
            for part, width in ((when, 1), (where, len(y)))
        ]
        return result.status, reached, [len(when) for when, _, _ in found], t[picked], y.T[picked], *firsts


@dataclass(frozen=True)
class DenseCall:
    """Takes the times first."""

    call: SolverCall

    def __call__(self, times: Array, *arrays: Array) -> Sequence[Array]:
        result: Any = self.call(*arrays)
        is_inside = (result.sol.t_min <= times) & (times <= result.sol.t_max)
        return result.sol(times).T, result.success and is_inside.all()


# Enough for most problems. Where more are read, the equation is solved again.
KEPT_EVENTS = 16


class Trajectory:
    """The fields of a result of `solve_ivp`."""

    def __init__(
        self,
        problem: Problem,
        function: Closure,
        start: Value,
        span: Value,
        times: Value | None,
        events: Sequence[tuple[Event, list[Value]]],
    ) -> None:
        self.problem, self.captures, self.start, self.span = problem, function.captures, start, span
        self.times, self.events, self.flow = times, events, _flow(problem, function.callback)
        self.begin = ops.take_span(span, 0, range(1))
        self.outputs = self._solved((KEPT_EVENTS,) * len(events))
        self.ok = self.outputs[0] >= 0

    def _solved(self, capacities: tuple[int, ...]) -> tuple[Value, ...]:
        count, size = 2 if self.times is None else self.times.size, self.start.size
        counts = [(shape, INDEX) for shape in ((), (), (len(capacities),))]
        shapes = [(count,), (count, size), *[shape for n in capacities for shape in ((n,), (n, size))]]
        read = ReadTrajectory(size, None if self.times is None else count, capacities)
        return self.problem.solved(read, *counts, *[(shape, FLOAT64) for shape in shapes])

    def solution(self) -> Solution:
        has_events = self.problem.given.get("events") is not None
        return Solution(
            self.problem.label,
            self.problem.on_host,
            t=lambda: self._along_time(0),
            y=lambda: self._along_time(1),
            success=lambda: wrap(self.ok, Kind.PYTHON),
            status=lambda: wrap(self.outputs[0], Kind.PYTHON),
            sol=lambda: self._dense if self.problem.option("dense_output") else None,
            t_events=lambda: [wrap(t) for t, _ in self._all_events()] if has_events else None,
            y_events=lambda: [wrap(y) for _, y in self._all_events()] if has_events else None,
        )

    def _states_at(self, times: Value, values: Value, ok: Value) -> Value:
        states = apply(self.flow, self.start, joined([self.begin, times]), *self.captures)
        return self.problem.differentiable(values, ops.take_span(states, 0, range(1, 1 + times.size)), ok)

    def _along_time(self, field: int) -> object:
        _, reached, _, found, states = self.outputs[:5]
        times, trace = self.times, self.problem.trace
        can_stop = any(event.terminal for event, _ in self.events)
        if times is None:
            times = self._ends() if can_stop else self.span
        elif can_stop:
            kept = range(int(trace.force(reached)))
            times, found, states = (ops.take_span(x, 0, kept) for x in (times, found, states))
        else:
            message = f"{self.problem.label} did not converge, and stopped short of t_eval."
            trace.require(self.ok, lambda: RuntimeError(message))
        if field:
            result = wrap(swapped(self._states_at(times, states, self.ok)))
        else:
            result = wrap(self.problem.differentiable(found, times, self.ok))
        return result if self.times is not None else AdaptiveSteps(result, field)

    def _ends(self) -> Value:
        """The last time is that of the event, if one has stopped the solver."""
        status, _, counts, found = self.outputs[:4]
        last, end = ops.take_span(found, 0, range(1, 2)), ops.take_span(self.span, 0, range(1, 2))
        for k, (event, _) in enumerate(self.events):
            has_stopped = ops.ufuncs.equal(status, 1) & (
                ops.take_span(counts, 0, range(k, k + 1)) >= event.terminal
            )
            if event.terminal:
                end = ops.where(has_stopped, self._event_times(k, last), end)
        return joined([self.begin, end])

    def _event_times(self, k: int, found: Value) -> Value:
        """Each is a root of the event's function along the solution."""
        event, held = self.events[k]
        outer = [found, self.start, self.begin, *self.captures, *held]
        times, start, begin, *rest = inputs = [x.placeholder() for x in outer]
        states = apply(self.flow, start, joined([begin, times]), *rest[: len(self.captures)])
        graph, time, state = event.callback.first_result().graph, Value((), FLOAT64), start
        points = zip(
            split_like(times, [time] * found.size),
            split_like(joined([states]), [state] * (1 + found.size))[1:],
            strict=True,
        )
        residual = joined([inline(graph, [*point, *rest[len(self.captures) :]])[0] for point in points])
        return apply(ImplicitRoot(rewrite(Graph(inputs, [residual]))), *outer)

    def _all_events(self) -> list[tuple[Value, Value]]:
        counts = tuple(self.problem.trace.force(self.outputs[2]).tolist())
        found = (self.outputs if max(counts, default=0) <= KEPT_EVENTS else self._solved(counts))[5:]
        pairs = []
        for k, count in enumerate(counts):
            times, states = (ops.take_span(x, 0, range(count)) for x in found[2 * k : 2 * k + 2])
            if count:
                times = self.problem.differentiable(times, self._event_times(k, times), self.ok)
                states = self._states_at(times, states, self.ok)
            pairs.append((times, states if count else times))
        return pairs

    @operation
    def _dense(self, t: ArrayLike) -> Tracer:
        given = value_of(t, FLOAT64)
        if given.ndim > 1:
            raise TraceError("the dense output of scipy.integrate.solve_ivp takes a number or a vector.")
        times, size = joined([given]), self.start.size
        types = ((times.size, size), FLOAT64), ((), BOOL)
        op = Solver(self.problem.label, DenseCall(self.problem.call()), tuple, types)
        values, ok = apply_many(op, *map(detached, [times, *self.problem.inputs]))
        return wrap(ops.reshape(swapped(self._states_at(times, values, ok)), (size, *given.shape)))
