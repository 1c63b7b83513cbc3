"""The solution of an ODE as an op, differentiated by forward sensitivities or by the adjoint equation."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.compile_thread import imported
from fusejit.compiler.differentiate import differentiate
from fusejit.ir import Array, Cotangent, Graph, Node, Terms, Type, Value, apply, apply_many, inline
from fusejit.ops.library import OnHost
from fusejit.ops.matmul import matmul, swapped
from fusejit.passes.batch import Batch, Batched
from fusejit.passes.forward import push_forward
from fusejit.passes.jacobians import dense_or_zeros
from fusejit.tracing.conversion import FLOAT64
from fusejit.transforms.solvers.callbacks import Callback, jacobian_at, joined, split_like
from fusejit.transforms.solvers.jumps import jump_watcher, switches_of

# Past these, one adjoint solve is cheaper than a sensitivity for each parameter.
MOST_STATES, MOST_COLUMNS, MOST_IMPLICIT_UNKNOWNS = 32, 64, 256
EXPLICIT = ("RK23", "RK45", "DOP853")
ODEINT_TOLERANCE = 1.49012e-8
ODEINT_SUCCESS = "Integration successful."


@dataclass(frozen=True)
class Integrator:
    """The user's solver and its pickled options, for the equations of a derivative."""

    label: str
    options: bytes

    @property
    def is_explicit(self) -> bool:
        method = pickle.loads(self.options).get("method", "RK45")
        return self.label.endswith("solve_ivp") and getattr(method, "__name__", method) in EXPLICIT

    def _options(self, size: int) -> dict[str, Any]:
        options: dict[str, Any] = pickle.loads(self.options)
        for name in ("atol", "rtol"):
            if np.ndim(options.get(name, 0)):
                options[name] = np.resize(options[name], size)
        return options

    def _failure(self, message: str) -> RuntimeError:
        return RuntimeError(f"{self.label} did not converge on a derivative: {message}")

    def states(self, slope: Callable[..., Array], start: Array, times: Array) -> Array:
        """At each of `times`, which lie in any order on one side of the first."""
        _, firsts, places = np.unique(abs(times - times[0]), return_index=True, return_inverse=True)
        if len(firsts) == 1:
            return np.tile(start, (len(times), 1))
        grid = times[firsts]
        if self.label.endswith("solve_ivp"):
            return np.asarray(self.solution(slope, start, grid[0], grid[-1], t_eval=grid).y.T[places])
        odeint, options = imported("scipy.integrate").odeint, self._options(start.size)
        states, report = odeint(slope, start, grid, tfirst=True, full_output=True, **options)
        if report["message"] != ODEINT_SUCCESS:
            raise self._failure(report["message"])
        return np.asarray(states[places])

    def solution(
        self, slope: Callable[..., Array], start: Array, begin: float, end: float, **more: object
    ) -> Any:
        options = self._options(start.size)
        if self.label.endswith("odeint"):  # only solve_ivp gives dense output
            tolerances = {
                name: ODEINT_TOLERANCE if options.get(name) is None else options[name]
                for name in ("rtol", "atol")
            }
            options = {"method": "LSODA", "max_step": options.get("hmax") or np.inf, **tolerances}
        if not np.isfinite(slope(begin, start)).all():  # SciPy would shrink its first step for ever
            raise self._failure("its equation is not finite at the start.")
        result = imported("scipy.integrate").solve_ivp(slope, (begin, end), start, **options, **more)
        if not result.success:
            raise self._failure(result.message)
        return result


@dataclass(frozen=True)
class Flow(OnHost):
    """`(start, times, *captures)`: a row for each time, of the state that is `start` at the first."""

    integrator: Integrator
    slope: Callback
    switches: Callback | None = None

    @property
    def name(self) -> str:
        return "sensitivities"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((inputs[1].size, inputs[0].size), FLOAT64)]

    def watched_slope(self, captures: Sequence[Array]) -> Callable[..., Array]:
        slope = self.slope.closed(captures)
        if self.switches is None:
            return slope
        watch = jump_watcher(self.switches, captures[: self.switches.captures], self.integrator.label)
        size = self.switches.graph.inputs[1].size
        return lambda t, state: (watch(t, state[:size]), slope(t, state))[1]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        start, times, *captures = arrays
        return [self.integrator.states(self.watched_slope(captures), start, times)]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        start, times, *captures = node.inputs
        moving, weights = tuple(k for k in range(len(captures)) if wanted[2 + k]), ops.dense(g)
        has_start, size = wanted[0] or wanted[1], start.size
        columns = size * has_start + sum(captures[k].size for k in moving)
        watched = Flow(self.integrator, self.slope, switches_of(self.slope, [False, True, *wanted[2:]]))
        fits = self.integrator.is_explicit or size * (1 + columns) <= MOST_IMPLICIT_UNKNOWNS
        if fits and size <= MOST_STATES and columns <= MOST_COLUMNS:
            flat = watched.by_sensitivities(node.inputs, weights, moving, has_start)
        else:
            has_start, flat = True, apply(Adjoint.of(watched, moving), weights, *node.inputs)
        places = [*[0] * has_start, *[2 + k for k in moving]]
        found = dict(zip(places, split_like(flat, [node.inputs[k] for k in places]), strict=True))
        if wanted[1]:
            arguments = [Batched(times), Batched(node.output), *[Batched(x, False) for x in captures]]
            batch = Batch(times.size)
            slopes = batch.spread(batch.apply(self.slope.graph, arguments)[0])
            # To start later is to start from where the state would have been earlier.
            earlier = ops.pad(ops.reshape(found[0], (1, size)), (range(1), range(size)), slopes.shape)
            found[1] = ops.reduce(np.add, (weights - earlier) * slopes, [1])
        return [Cotangent(found[k]) if is_wanted else None for k, is_wanted in enumerate(wanted)]

    def by_sensitivities(
        self, inputs: Sequence[Value], weights: Value, moving: Sequence[int], has_start: bool
    ) -> Value:
        """Solves for the state and, below it, its derivative in each element of the start and captures."""
        (start, times, *captures), graph = inputs, self.slope.graph
        size, count = start.size, sum(captures[k].size for k in moving)
        rows = 1 + size * has_start + count
        time, whole, held = (
            Value((), FLOAT64),
            Value((rows * size,), FLOAT64),
            [x.placeholder() for x in captures],
        )
        arguments = [time, ops.take_span(whole, 0, range(size)), *held]
        jacobian = swapped(jacobian_at(graph, arguments, [1, *[2 + k for k in moving]]))
        below = ops.take_span(ops.reshape(whole, (rows, size)), 0, range(1, rows))
        rates = matmul(below, ops.take_span(jacobian, 0, range(size)))
        if count:
            direct = ops.take_span(jacobian, 0, range(size, size + count))
            rates += ops.pad(direct, (range(rows - 1 - count, rows - 1), range(size)), rates.shape)
        slope = self.slope.with_graph([time, whole, *held], [joined([*inline(graph, arguments), rates])], 2)
        initial = joined([start, ops.table(np.eye(rows - 1, size) * has_start)])
        states = apply(Flow(self.integrator, slope, self.switches), initial, times, *captures)
        sensitivities = ops.take_span(ops.reshape(states, (times.size, rows, size)), 1, range(1, rows))
        return ops.reduce(np.add, sensitivities * ops.reshape(weights, (times.size, 1, size)), [0, 2])


@dataclass(frozen=True)
class Adjoint(OnHost):
    """`(weights, start, times, *captures)`: the flat gradient in the start and the `moving` captures."""

    flow: Flow
    moving: tuple[int, ...]
    backward: Callback  # of the time, the state and the adjoint state

    @staticmethod
    def of(flow: Flow, moving: tuple[int, ...]) -> Adjoint:
        time, state, *held = arguments = [x.placeholder() for x in flow.slope.graph.inputs]
        places, adjoint = [1, *[2 + k for k in moving]], state.placeholder()
        wanted = [k in places for k in range(len(arguments))]
        _, found = differentiate(flow.slope.graph, arguments, [Cotangent(-adjoint)], wanted)
        rates = joined([dense_or_zeros(found[k], arguments[k]) for k in places])
        return Adjoint(flow, moving, flow.slope.with_graph([time, state, adjoint, *held], [rates], 3))

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.backward.graph.outputs[0].shape, FLOAT64)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        weights, start, times, *captures = arrays
        integrator, size = self.flow.integrator, start.size
        total, scale = np.zeros(self.backward.graph.outputs[0].size), abs(weights).max()
        if not 0 < scale < np.inf:
            return [total * scale]
        order = np.argsort(-abs(times - times[0]), kind="stable")
        now, slope, backward = (
            times[order[0]],
            self.flow.watched_slope(captures),
            self.backward.closed(captures),
        )
        state_at = now != times[0] and integrator.solution(slope, start, times[0], now, dense_output=True).sol
        rates = lambda t, adjoint: backward(t, state_at(t), adjoint[:size])
        for k in order:
            if times[k] != now and total.any() and (weights[k].any() or times[k] == times[0]):
                total = integrator.solution(rates, total, now, times[k], t_eval=[times[k]]).y[:, 0]
                now = times[k]
            now = now if total.any() else times[k]
            total[:size] += weights[k] / scale  # so that the absolute tolerance means something
        return [total * scale]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        """Along `g`, the gradient is the weighted sum of a tangent of the flow."""
        weights, start, times, *captures = inputs = [x.placeholder() for x in node.inputs]
        direction, function, size = g.value.placeholder(), self.flow.slope, start.size
        time, both = Value((), FLOAT64), Value((2 * size,), FLOAT64)
        held = [x.placeholder() for x in (*captures, direction)]
        state, change = split_like(both, [start, start])
        parts = split_like(held[-1], [start, *[captures[k] for k in self.moving]])[1:]
        seeds = {2 + k: part for k, part in zip(self.moving, parts, strict=True)} | {1: change}
        tangents = [Cotangent(seeds[k]) if k in seeds else None for k in range(2 + len(captures))]
        (rate,), (moved,) = push_forward(function.graph, [time, state, *held[:-1]], tangents)
        slope = function.with_graph([time, both, *held], [joined([rate, dense_or_zeros(moved, rate)])], 2)
        initial = joined([start, ops.take_span(direction, 0, range(size))])
        flow = Flow(self.flow.integrator, slope, self.flow.switches)
        (states,) = apply_many(flow, initial, times, *captures, direction)
        total = ops.reduce(np.add, weights * ops.take_span(states, 1, range(size, 2 * size)))
        graph, one = Graph([*inputs, direction], [total]), Cotangent(ops.full_like(total, 1))
        return differentiate(graph, [*node.inputs, ops.dense(g)], [one], [*wanted, False])[1][:-1]
