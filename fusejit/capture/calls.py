"""One traced call, from its arguments to its result."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import cast

import numpy as np

from fusejit.capture.containers import copy_of
from fusejit.capture.guards import Link, Place
from fusejit.capture.handover import hand_over
from fusejit.capture.reading import Capture
from fusejit.capture.recursion import own_frames_free
from fusejit.capture.results import finish
from fusejit.errors import TraceError
from fusejit.ir import Source, current_source
from fusejit.plans.interrupts import is_interrupt
from fusejit.plans.journal import Journal
from fusejit.plans.signature import is_device_array
from fusejit.plans.steps import Deliver
from fusejit.surface import methods
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.inputs import admit
from fusejit.tracing.reals import can_go_eager, go_eager
from fusejit.tracing.results import Ending
from fusejit.tracing.trace import Function, Trace, current, refuse
from fusejit.tracing.traps import error_state, traps_in
from fusejit.tree import LEAF, flatten

MAX_LEAVES = 10_000  # each is an input of its own, checked in every call
ALLOCATIONS_PER_COLLECTION = 200_000

Conclude = Callable[[Trace, object, Deliver | None], Ending]


class Arguments:
    """A call's arguments as leaves. Without keywords or containers, `structure` is None."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.args = args
        self.kwargs = kwargs
        leaves, structure = flatten((args, kwargs), _is_none)
        is_flat = not kwargs and all(child is LEAF for child in structure.children[0].children)
        self.leaves: Sequence[object] = leaves
        # What a plan is given. Where there are containers, it may have to change or return them.
        self.inputs: Sequence[object] = leaves if is_flat else [*leaves, (args, kwargs)]
        self.tree = structure
        self.structure = None if is_flat else structure

    @property
    def size(self) -> int:
        """The elements of its arrays."""
        arrays = [leaf for leaf in self.leaves if type(leaf) is np.ndarray or is_device_array(leaf)]
        return sum(array.size for array in cast("list[np.ndarray]", arrays))

    def names(self) -> list[str]:
        positional, named = self.tree.children
        roots = [*(f"argument {k}" for k in range(len(self.args))), *(f"argument {k}" for k in self.kwargs)]
        children = (*positional.children, *named.children)
        return [path for root, child in zip(roots, children, strict=True) for path in child.paths(root)]


def _is_none(item: object) -> bool:
    return item is None


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """At its usual pace, the cycle collector spends as long walking a large graph as fusejit does."""
    usual = gc.get_threshold()
    rare = (ALLOCATIONS_PER_COLLECTION, *usual[1:])
    if not 0 < usual[0] < rare[0]:  # turned off, or another trace has seen to it
        yield
        return
    try:
        gc.set_threshold(*rare)
        yield
    finally:
        if gc.get_threshold() == rare:
            gc.set_threshold(*usual)


class TracedCall:
    """Make the call inside `with`, and `close` it once its guards or its failure have been read."""

    def __init__(
        self, backend: str | None, fastmath: bool, journal: Journal, definition: Source | None
    ) -> None:
        self.trace = Trace(backend, fastmath, methods, journal)
        self.environment = self.trace.environment = Capture(self.trace)
        self.definition = definition

    @contextmanager
    def current(self) -> Iterator[None]:
        token, line_token = current.set(self.trace), current_source.set(None)
        try:
            with collecting_rarely():
                yield
        except Exception as error:
            if self.trace.is_committed and not self.trace.is_rehearsal and not is_interrupt(error):
                self._leave_with(error)
            raise
        finally:
            current_source.reset(line_token)
            current.reset(token)
            self.trace.is_open = False

    def _leave_with(self, error: Exception) -> None:
        """The plain function would have made the writes before its error."""
        trace, failure = self.trace, self.trace.failure
        trace.evaluator.checks.clear()
        go_eager(trace)
        error.args = hand_over(self.environment, error.args, "an exception")
        trace.failure = failure

    def call(
        self, function: Function, transform: Callable[[Function], Function], arguments: Arguments
    ) -> object:
        """Run `transform(function)` on stand-ins."""
        trace, guards, state = self.trace, self.environment.conditions, error_state()
        guards.require("{0}() is {1} or {2}({0}()) == {3}", error_state, state, traps_in, traps_in(state))
        with trace.blaming(self.definition):
            args, kwargs = self._stand_ins(arguments)
        traced = transform(self.environment.substitute(function))
        settings = np.geterr()
        try:
            with own_frames_free():
                result = traced(*args, **kwargs)
            trace.raise_if_failed()
            if self.environment.reads_error_settings:
                guards.require("{}() == {}", np.geterr, settings)
                if np.geterr() != settings:
                    self.environment.commit("it changes NumPy's floating-point settings")
        except Exception:
            if self.environment.reads_error_settings and not trace.is_committed:  # the call is made again
                np.seterr(**settings)
            raise
        return result

    def _stand_ins(self, arguments: Arguments) -> tuple[list[object], dict[str, object]]:
        trace, environment = self.trace, self.environment
        slots = [trace.recording.slot(item) for item in arguments.inputs]
        if len(arguments.leaves) > MAX_LEAVES:
            raise refuse(
                f"the arguments hold over {MAX_LEAVES:,} separate values.", "Pass long lists as arrays."
            )
        admitted = [admit(trace, slot, name) for slot, name in zip(slots, arguments.names(), strict=False)]
        stand_ins = []
        for position, (real, stand_in) in enumerate(zip(arguments.leaves, admitted, strict=True)):
            place = Place(f"inputs[{position}]", "an argument", id(real))
            if type(real) is float and stand_in is not real:
                environment.numbers.setdefault(id(real), Link(real, stand_in, place))
            is_object = stand_in is real and not is_atom(real)
            stand_ins.append(
                environment.read(real, place._replace(label=type(real).__name__)) if is_object else stand_in
            )
        leaves, (positional, named) = iter(stand_ins), arguments.tree.children

        def copy(group: int, key: object, real: object, structure: object) -> object:
            place = environment.conditions.item(
                Place(f"inputs[-1][{group}]", "", group), key, f"argument {key}"
            )
            return copy_of(environment, real, structure, place, leaves)  # type: ignore[arg-type]

        args = [
            copy(0, k, *pair) for k, pair in enumerate(zip(arguments.args, positional.children, strict=True))
        ]
        pairs = zip(arguments.kwargs.items(), named.children, strict=True)
        return args, {name: copy(1, name, real, child) for (name, real), child in pairs}

    def ending(self, result: object, conclude: Conclude = Ending) -> Ending:
        with self.trace.blaming(self.definition):
            return conclude(self.trace, *finish(self.environment, result))

    def deliver(self, result: object, conclude: Conclude) -> Callable[[], object]:
        """Compute the result. What this gives makes the outside writes, and gives the answer."""
        trace = self.trace
        if self.environment.lent_iterators and can_go_eager(
            trace
        ):  # some outside object still draws on the trace
            go_eager(trace)
        if not trace.is_eager:
            try:
                ending = self.ending(result, conclude)
                computed, deliver = ending.run(), ending.deliver
                return lambda: computed if deliver is None else deliver(computed)
            except TraceError as error:
                if trace.recording.has_written or not can_go_eager(trace):
                    raise
                go_eager(trace, str(error))
        answer = hand_over(self.environment, result, "the caller")
        return lambda: answer

    def close(self) -> None:
        self.environment.close()
        self.trace.close()
