"""`custom_vjp`: a function with a gradient rule of the user's."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit import ops, tree
from fusejit.capture import handover
from fusejit.capture.environment import Environment
from fusejit.errors import TraceError
from fusejit.introspection import signature_of
from fusejit.ir import Graph, Value, apply_many, enclose, mark
from fusejit.regions.region import values_read
from fusejit.regions.rules import CustomVjp, Renamed
from fusejit.regions.untraced import Untraceable
from fusejit.tracing.conversion import asarray, value_of
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.reals import real_tree
from fusejit.tracing.scopes import all_of
from fusejit.tracing.trace import Trace, current_trace, operation, refuse
from fusejit.tracing.tracer import Tracer, wrap
from fusejit.transforms.control import untraced
from fusejit.transforms.control.leaves import Typed, problem, type_of
from fusejit.transforms.control.markers import (
    Wrapper,
    each,
    has_gradient,
    is_computed,
    is_on_tape,
    like,
    replaced,
)
from fusejit.transforms.control.returned_gradients import check_shape, matched
from fusejit.transforms.dispatch import Compiled


class custom_vjp(Wrapper):
    """`f`, differentiated by the rule given to `defvjp` instead of through its code."""

    rules = ("fwd", "bwd")
    _original: custom_vjp | None = None  # of a stand-in

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f)
        self.name = name_of(f)
        self.fwd: Any = None
        self.bwd: Any = None
        self._untraced: tuple[str, ...] = ()  # which of "function", "fwd" and "bwd" run as host calls
        self._compiled = Compiled(self, strict=True)

    def defvjp(self, fwd: Callable[..., tuple[Any, Any]], bwd: Callable[[Any, Any], Sequence[Any]]) -> None:
        """`fwd(*args)` returns `(result, saved)`. `bwd(saved, cotangent)` returns a gradient an argument.

        None in the place of a gradient means that it is zero.
        """
        if not (callable(fwd) and callable(bwd)):
            raise TypeError(f"{self.name}.defvjp takes two functions")
        self.fwd, self.bwd, self._untraced = fwd, bwd, ()

    def _stand_in(self, read: Callable[[Any, str], Any]) -> Wrapper:
        return StandIn(self, read)

    @operation
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current_trace()
        is_real = trace is None or trace.is_eager
        if is_real and any(
            map(is_on_tape, tree.leaves_of(real_tree((args, kwargs)) if trace else (args, kwargs)))
        ):
            return self._compiled(*args, **kwargs)  # PyTorch would differentiate the code, not the rule
        if trace is None or trace.is_eager:
            return self.function(*args, **kwargs)
        if not (trace.scopes.order or is_in_rule(trace)):
            return self._run(trace, "function", args, kwargs)[0]
        args = replaced(self._positional(args, kwargs), has_gradient, each(Renamed()))
        arguments = [value_of(leaf) for leaf in tree.leaves_of(args) if has_gradient(leaf)]
        args = replaced(args, has_gradient, each(Renamed()))
        inner = [value_of(leaf) for leaf in tree.leaves_of(args) if has_gradient(leaf)]
        trace.scopes.shielded.update(inner)
        if trace.scopes.order and self.fwd is None:
            raise refuse(
                f"{self.name} has no gradient rule yet.", f"Call {self.name}.defvjp(fwd, bwd) first."
            )

        has_rule = trace.scopes.order > 0
        with lower_order(trace), trace.region(f"{RULE} of {self.name}") as region:
            returned, is_traced = self._run(trace, "fwd" if has_rule else "function", args, {})
        result, saved = self._pair(returned) if has_rule else (returned, None)
        if not is_traced:
            marker = Untraceable(self._label("fwd"))
            saved = replaced(saved, has_gradient, lambda xs: [apply_many(marker, x, *inner)[0] for x in xs])
        outputs = Typed.of(result, f"the result of {self.name}")
        results = [value_of(leaf) for leaf in outputs.leaves]
        closed_over = region.enclose(inner, results)[1]
        backward, reached, kept = self._backward(trace, args, outputs, saved) if has_rule else (None, (), [])
        op = CustomVjp(self.name, len(results), len(arguments), len(closed_over), backward, reached)
        values = apply_many(op, *results, *arguments, *closed_over, *kept)
        return outputs.structure.unflatten(
            like(leaf, value) if isinstance(leaf, Tracer | Guest) else wrap(value, kind)
            for leaf, value, (_, _, kind) in zip(outputs.leaves, values, outputs.types, strict=True)
        )

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """Every argument by position, defaults included, as the rule counts them."""
        try:
            signature = signature_of(self.function)
        except ValueError:  # a built-in
            signature = None
        if signature is not None and not isinstance(self.function, np.ufunc):
            bound = signature.bind(*args, **kwargs)
            given = bound.kwargs
            bound.apply_defaults()
            args, kwargs = bound.args, {name: given[name] for name in bound.kwargs if name in given}
        if kwargs:
            raise problem(TypeError, f"the rule of {self.name} cannot take {', '.join(kwargs)} by position.")
        return args

    def _label(self, role: str) -> str:
        return self.name if role == "function" else f"the {DIRECTIONS[role]} rule of {self.name}"

    def _give_up(self, *roles: str) -> None:
        """From now on these are not traced. A stand-in reads this, so older plans are not used again."""
        if self._original is not None:
            self._original._untraced = tuple(sorted({*self._original._untraced, *roles}))

    def _run(
        self, trace: Trace, role: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Any, bool]:
        """What the function or the forward rule returns, and whether gradients can follow how it did so."""
        environment = environment_of(trace)
        is_plain = not any(isinstance(leaf, Guest) for leaf in tree.leaves_of((args, kwargs)))
        may_call = self._original is not None and is_plain and not untraced.has_pending_writes(environment)
        if not (may_call and role in self._untraced):
            attempt = untraced.Attempt(environment, (args, kwargs))
            try:
                returned = getattr(self, role)(*args, **kwargs)
            except TraceError:
                if not (may_call and attempt.undo()):
                    raise
                self._give_up(role)
            else:
                has_leaked = attempt.has_leaked()
                is_unknown = role == "function" and attempt.has_committed() and holds_only_arrays(returned)
                if (has_leaked or is_unknown) and not attempt.has_written():
                    self._give_up(role)
                return returned, not has_leaked
        return untraced.call_forward(
            environment, self._original, role, self._label(role), args, kwargs
        ), False

    def _pair(self, pair: object) -> tuple[Any, Any]:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise problem(
                TypeError,
                f"{name_of(self.fwd)}, the forward rule of {self.name}, must return a pair (result, saved), "
                f"not {tree.flatten(pair)[1]}.",
            )
        return pair[0], pair[1]

    def _backward(
        self, trace: Trace, args: tuple[Any, ...], outputs: Typed, saved: Any
    ) -> tuple[Graph, tuple[int, ...], list[Value]]:
        """The rule as a graph, which arguments it reaches, and the forward values that it reads."""
        environment, rule = environment_of(trace), f"{name_of(self.bwd)}, the backward rule of {self.name},"
        if "bwd" not in self._untraced and type(saved) is not untraced.SavedObjects:
            attempt = untraced.Attempt(environment, ())
            try:
                return self._traced_backward(trace, rule, args, outputs, saved)
            except TraceError:
                if not attempt.undo():
                    raise
            has_objects = not holds_only_arrays(saved) and not untraced.has_pending_writes(environment)
            self._give_up("bwd", *["fwd"] * has_objects)
        owner, label = self._original, self._label("bwd")
        if owner is None:  # it was defined under the trace, and may close over traced values
            owner = handover.hand_over(environment, self.bwd, label, loses_gradient=trace.scopes.order > 1)
        elif untraced.has_pending_writes(environment):
            handover.hand_over(environment, (), label)
        since, cotangents = mark(), cotangents_of(outputs)
        seeds = [value for value in cotangents if value.node is None]
        cotangent = outputs.structure.unflatten(map(wrap, cotangents))
        found = untraced.call_backward(environment, owner, label, saved, cotangent, args)
        graph, kept = enclose(seeds, found, since)
        return with_seeds_last(graph, len(seeds)), tuple(range(len(found))), kept

    def _traced_backward(
        self, trace: Trace, rule: str, args: tuple[Any, ...], outputs: Typed, saved: Any
    ) -> tuple[Graph, tuple[int, ...], list[Value]]:
        environment, leaks = environment_of(trace), trace.scopes.shielded_leaks
        with lower_order(trace), trace.region(f"{RULE} of {self.name}", conditional=True) as region:
            region.entry = all_of([])
            cotangents = cotangents_of(outputs)
            own_copies = replaced(saved, is_computed, list)
            environment.repeated.append(rule)  # unknown code must not run now, and again with the gradient
            try:
                returned = self.bwd(own_copies, outputs.structure.unflatten(map(wrap, cotangents)))
            finally:
                environment.repeated.pop()
            gradients = list(gradients_of_arguments(rule, returned, args))
        if trace.failure or trace.scopes.shielded_leaks > leaks:
            raise trace.failure or refuse(f"{rule} gives its saved values to code that cannot be traced.")
        seeds = [value for value in cotangents if value.node is None]
        if region.has_effects:  # they are made whenever the gradients are computed
            done = all_of([check.ok for check in region.checks if check.make_error is None])
            gradients = [None if g is None else ops.where(done, g, ops.full_like(g, 0)) for g in gradients]
        for ok, make_error in region.checks:
            if make_error is None:
                continue
            if not values_read([ok]).keys().isdisjoint(seeds):
                raise refuse(f"{rule} can fail on the values of its cotangent, which cannot be compiled.")
            trace.require(ok, make_error)
        graph, kept = region.enclose(seeds, [gradient for gradient in gradients if gradient is not None])
        reached = tuple(k for k, gradient in enumerate(gradients) if gradient is not None)
        return with_seeds_last(graph, len(seeds)), reached, kept


class StandIn(custom_vjp):
    """A `custom_vjp` as a trace sees it. Its rules are read when needed, for they may refer back to it."""

    def __init__(self, original: custom_vjp, read: Callable[[Any, str], Any]) -> None:
        self._original, self._read, self.name = original, read, original.name

    def __getattr__(self, name: str) -> Any:
        return self._read(self._original, name)


RULE = "the custom rule"
DIRECTIONS = {"fwd": "forward", "bwd": "backward"}


def environment_of(trace: Trace) -> Environment:
    assert isinstance(trace.environment, Environment)
    return trace.environment


def holds_only_arrays(nest: object) -> bool:
    return all(type_of(leaf) is not None for leaf in tree.leaves_of(nest))


def cotangents_of(outputs: Typed) -> list[Value]:
    return [
        Value(shape, dtype) if ops.is_differentiable(dtype) else ops.const(0, dtype, shape)
        for shape, dtype, _ in outputs.types
    ]


def with_seeds_last(graph: Graph, count: int) -> Graph:
    return Graph([*graph.inputs[count:], *graph.inputs[:count]], graph.outputs)


def name_of(function: Any) -> str:
    return str(getattr(function, "__name__", None) or repr(function))


def is_in_rule(trace: Trace) -> bool:
    return any(region.name.startswith(RULE) for region in trace.scopes.open)


@contextmanager
def lower_order(trace: Trace) -> Iterator[None]:
    """A rule is differentiated once less than its function, so one that calls that function ends."""
    order = trace.scopes.order
    trace.scopes.order = max(order - 1, 0)
    try:
        yield
    finally:
        trace.scopes.order = order


def gradients_of_arguments(rule: str, returned: Any, args: tuple[Any, ...]) -> Iterator[Value | None]:
    """What a backward rule gives for each leaf of `args` that has a gradient."""
    for path, leaf, part in matched(rule, returned, args):
        value = None if part is None else asarray(part).value
        if value is not None:
            check_shape(rule, path, leaf, value.shape)
        if has_gradient(leaf):
            yield None if value is None else ops.cast(value, as_array(leaf).dtype)
