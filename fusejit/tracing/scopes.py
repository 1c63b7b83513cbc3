"""Parts of a trace that become nested graphs: a differentiated function, a loop body, a custom rule."""

from __future__ import annotations

import contextlib
import functools
import operator
import weakref
from collections.abc import Callable, Container, Iterator, Sequence
from typing import NamedTuple

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.ir import (
    Array,
    Graph,
    Value,
    apply_many,
    enclose,
    mark,
)
from fusejit.regions.rules import Renamed
from fusejit.tracing.locations import describe_problem, user_line


class Check(NamedTuple):
    ok: Value  # one bool
    make_error: Callable[[], Exception] | None  # None for an effect


class Leak(NamedTuple):
    """When a differentiated value first reached code that no gradient follows, and the error that says so."""

    since: int
    message: str


def all_of(flags: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, flags) if flags else ops.const(True, bool)


class Stretch:
    """A stretch of tracing.

    A `conditional` one may run any number of times, so its checks and effects collect in `checks` for its
    owner to pass on. Only a `differentiated` one, which runs exactly once and in place, may write to older
    arrays.
    """

    def __init__(self, name: str, conditional: bool, differentiated: bool) -> None:
        self.name = name
        self.conditional = conditional
        self.differentiated = differentiated
        self.seals = not differentiated  # whether older arrays must not change
        self.since = mark()
        self.checks: list[Check] = []
        self.parameters: set[Value] = set()
        # Picks an outcome for a forced value that has several here. None leaves it to the trace.
        self.decide: Callable[[Value], Array | None] | None = None
        self.leak: Leak | None = None
        # In a loop's body: whether every check of the earlier steps has passed.
        self.entry: Value | None = None
        self.has_effects = False
        self.decisions: list[Value] = []  # what the user's Python has branched on

    def parameter(self, outer: Value) -> Value:
        """A parameter that equals `outer`. Unlike a placeholder, it lets values be forced."""
        (value,) = apply_many(Renamed(), outer)
        self.parameters.add(value)
        return value

    def enclose(self, parameters: Sequence[Value], outputs: Sequence[Value]) -> tuple[Graph, list[Value]]:
        """The nested graph and the outer values that it captures, which follow its parameters as inputs."""
        # What was computed before a leak cannot hold a number that came back from it.
        if self.leak and not all(value.serial < self.leak.since and self.reaches(value) for value in outputs):
            raise TraceError(self.leak.message)
        return enclose(parameters, outputs, self.since)

    def reaches(self, value: Value, shielded: Container[Value] = ()) -> bool:
        """Whether `value` varies smoothly with a parameter, other than through a `shielded` value."""
        pending, seen = [value], {value}
        while pending:
            value = pending.pop()
            if value in self.parameters:
                return True
            stopped = value.op is None or value.op.name == "stop_gradient" or value in shielded
            if not stopped and value.serial > self.since and ops.is_differentiable(value.dtype):
                pending.extend(operand for operand in value.operands if operand not in seen)
                seen.update(value.operands)
        return False


class Scopes:
    """The stretches that enclose the code being traced, outermost first."""

    def __init__(self) -> None:
        self.open: list[Stretch] = []
        self.order = 0  # how many differentiations enclose the code being traced
        # The arguments of custom rules. Untraced code may have these, since the rule gives their gradient.
        self.shielded: weakref.WeakSet[Value] = weakref.WeakSet()
        self.shielded_leaks = 0

    @contextlib.contextmanager
    def enter(self, stretch: Stretch) -> Iterator[Stretch]:
        self.open.append(stretch)
        self.order += stretch.differentiated
        try:
            yield stretch
        finally:
            self.order -= stretch.differentiated
            self.open.pop()

    @property
    def can_force(self) -> bool:
        """Whether every value has contents in this call, unlike those of a loop body."""
        return all(stretch.differentiated for stretch in self.open)

    @property
    def conditional(self) -> Stretch | None:
        """The innermost one."""
        return next((stretch for stretch in reversed(self.open) if stretch.conditional), None)

    def is_differentiated(self, value: Value) -> bool:
        """Whether a gradient that is being taken flows through `value`."""
        shielded = () if self.order else self.shielded
        return any(stretch.differentiated and stretch.reaches(value, shielded) for stretch in self.open)

    def leak(self, values: Sequence[Value], fate: str, exempt: Stretch | None = None) -> None:
        """No gradient follows these values from here on. One that would need to is refused."""
        for stretch in self.open:
            is_watched = stretch.differentiated and stretch is not exempt
            if is_watched and stretch.leak is None and any(map(stretch.reaches, values)):
                if self.shielded and not any(stretch.reaches(value, self.shielded) for value in values):
                    self.shielded_leaks += 1
                    continue
                stretch.leak = Leak(mark(), describe_leak(fate))


def describe_leak(fate: str) -> str:
    """Stopping the gradient at a call would drop a term, so that is no advice to give there."""
    advice = (
        "Give that call its derivative with fusejit.custom_vjp."
        if fate.startswith(("is given to", "is handed to", "is within reach"))
        else "Keep it a NumPy value, or give this step its derivative with fusejit.custom_vjp. "
        "If no gradient should pass here, say so with fusejit.stop_gradient."
    )
    return describe_problem(user_line(), f"a value that is being differentiated {fate}.", advice)
