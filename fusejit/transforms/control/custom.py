"""`custom_vjp`: a function with a gradient rule of the user's."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit import ops, tree
from fusejit.ir import Graph, Value, apply_many
from fusejit.regions.region import values_read
from fusejit.regions.rules import CustomVjp
from fusejit.tracing.conversion import asarray, value_of
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.reals import real_tree
from fusejit.tracing.scopes import Renamed, all_of
from fusejit.tracing.trace import Trace, current_trace, operation, refuse
from fusejit.tracing.tracer import Tracer, wrap
from fusejit.transforms.control.leaves import Typed, problem
from fusejit.transforms.control.markers import (
    Wrapper,
    each,
    has_gradient,
    is_computed,
    is_on_tape,
    like,
    replaced,
)
from fusejit.transforms.dispatch import Compiled


class custom_vjp(Wrapper):
    """`f`, differentiated by the rule given to `defvjp` instead of through its code."""

    rules = ("fwd", "bwd")

    def __init__(self, f: Callable[..., Any]) -> None:
        super().__init__(f)
        self.name = name_of(f)
        self.fwd: Any = None
        self.bwd: Any = None
        self._compiled = Compiled(self, strict=True)

    def defvjp(self, fwd: Callable[..., tuple[Any, Any]], bwd: Callable[[Any, Any], Sequence[Any]]) -> None:
        """`fwd(*args)` returns `(result, saved)`. `bwd(saved, cotangent)` returns a gradient an argument.

        None in the place of a gradient means that it is zero.
        """
        if not (callable(fwd) and callable(bwd)):
            raise TypeError(f"{self.name}.defvjp takes two functions")
        self.fwd, self.bwd = fwd, bwd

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
        if trace is None or not (trace.scopes.order or is_in_rule(trace)):
            return self.function(*args, **kwargs)
        args = replaced(self._positional(args, kwargs), has_gradient, each(Renamed()))
        arguments = [value_of(leaf) for leaf in tree.leaves_of(args) if has_gradient(leaf)]
        if trace.scopes.order and self.fwd is None:
            raise refuse(
                f"{self.name} has no gradient rule yet.", f"Call {self.name}.defvjp(fwd, bwd) first."
            )

        has_rule = trace.scopes.order > 0
        with lower_order(trace), trace.region(f"{RULE} of {self.name}") as region:
            result, saved = self._forward(args) if has_rule else (self.function(*args), None)
        outputs = Typed.of(result, f"the result of {self.name}")
        results = [value_of(leaf) for leaf in outputs.leaves]
        closed_over = region.enclose(arguments, results)[1]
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
            signature = inspect.signature(self.function)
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

    def _forward(self, args: tuple[Any, ...]) -> tuple[Any, Any]:
        pair = self.fwd(*args)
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
        rule = f"{name_of(self.bwd)}, the backward rule of {self.name},"
        with lower_order(trace), trace.region(f"{RULE} of {self.name}", conditional=True) as region:
            region.entry = all_of([])
            cotangents = [
                Value(shape, dtype) if ops.is_differentiable(dtype) else ops.const(0, dtype, shape)
                for shape, dtype, _ in outputs.types
            ]
            own_copies = replaced(saved, is_computed, list)
            returned = self.bwd(own_copies, outputs.structure.unflatten(map(wrap, cotangents)))
            gradients = list(gradients_of_arguments(rule, returned, args))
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
        reordered = Graph([*graph.inputs[len(seeds) :], *graph.inputs[: len(seeds)]], graph.outputs)
        return reordered, tuple(k for k, gradient in enumerate(gradients) if gradient is not None), kept


class StandIn(custom_vjp):
    """A `custom_vjp` as a trace sees it. Its rules are read when needed, for they may refer back to it."""

    def __init__(self, original: custom_vjp, read: Callable[[Any, str], Any]) -> None:
        self._original, self._read, self.name = original, read, original.name

    def __getattr__(self, name: str) -> Any:
        return self._read(self._original, name)


RULE = "the custom rule"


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
    if not isinstance(returned, tuple | list) or len(returned) != len(args):
        given = f"{len(returned)} gradients" if isinstance(returned, tuple | list) else "no tuple"
        raise problem(
            TypeError,
            f"{rule} returns {given} for {len(args)} arguments.",
            "Return a tuple with one entry for each argument; None stands for zero.",
        )
    for position, (gradient, argument) in enumerate(zip(returned, args, strict=True)):
        for path, leaf, part in paired(rule, f"argument {position}", argument, gradient):
            value = None if part is None else asarray(part).value
            if value is not None and hasattr(leaf, "shape") and value.shape != leaf.shape:
                cause = f"{rule} returns shape {value.shape} for {path}, which has shape {leaf.shape}."
                raise problem(ValueError, cause)
            if has_gradient(leaf):
                yield None if value is None else ops.cast(value, as_array(leaf).dtype)


def paired(rule: str, path: str, argument: Any, gradient: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of `argument` with its gradient. One None may stand for a whole container."""
    parts, structure = tree.flatten(argument, lambda part: part is not argument)
    if structure.is_leaf:
        yield path, argument, gradient
        return
    paths = structure.paths(path)
    given, found = tree.flatten(gradient, lambda part: part is not gradient)
    by_path = dict.fromkeys(paths) if gradient is None else dict(zip(found.paths(path), given, strict=True))
    if parts and by_path.keys() != set(paths):
        cause = (
            f"{rule} returns {tree.flatten(gradient)[1]} for {path}, which is {tree.flatten(argument)[1]}."
        )
        raise problem(TypeError, cause)
    for inner, part in zip(paths, parts, strict=True):
        yield from paired(rule, inner, part, by_path[inner])
