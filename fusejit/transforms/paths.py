"""Python's `if` and `while` on a value that has no single truth, such as one example of a batch.

The function is traced once for each way through it, and the results are merged with `where`. The first ways
are tried whether or not the data takes them, so a function with a few branches has one plan for all data.
Past that, the data says which of the ways still open are worth following.
"""

from __future__ import annotations

import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.ir import Value, mark
from fusejit.ir.graph import nodes_behind
from fusejit.passes.batch import is_harmless
from fusejit.regions.region import values_read
from fusejit.regions.rules import Renamed
from fusejit.tracing.conversion import is_python_number, result_type, shape_of, value_of
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.scopes import Check, Leak, Stretch
from fusejit.tracing.trace import Trace, active_trace
from fusejit.tracing.tracer import Tracer, wrap
from fusejit.transforms.differentiation import Floats, Function, named_like

FIRST_ROUND, MOST_RUNS = 16, 256
MOST_OPEN, MOST_OPEN_IN_A_LOOP = 64, 4
MOST_OPERATIONS = 120_000


class Divergent(TraceError):
    """The ways through the function are too many, or too unlike, to merge."""

    def __init__(self, cause: str) -> None:
        super().__init__(describe_problem(user_line(), cause))


class Abandoned(BaseException):
    """Ends a run. No `except` of the user's is meant for it."""


@contextmanager
def rewinding(trace: Trace) -> Iterator[None]:
    """A refusal inside is dropped, so that the caller can go on another way, unless it has had an effect."""
    failure, operations, writes = trace.failure, trace.operations, trace.environment.pending_writes()
    effects, was_committed = trace.recording.journal.position, trace.is_committed
    leaks = [region.leak for region in trace.scopes.open]
    try:
        yield
    except TraceError as error:
        is_clean = (effects, was_committed) == (trace.recording.journal.position, trace.is_committed)
        if (
            not is_clean
            or error is trace.evaluator.failed_check
            or writes != trace.environment.pending_writes()
        ):
            raise
        trace.failure, trace.operations = failure, operations
        _restore_leaks(trace, leaks)


def _restore_leaks(trace: Trace, leaks: Sequence[Leak | None]) -> None:
    """No number comes back from a run that is dropped."""
    for region, leak in zip(trace.scopes.open, leaks, strict=True):
        region.leak = leak


class Way(NamedTuple):
    choices: tuple[bool, ...]
    taken: Value  # one bool
    error: Exception | None = None  # what the function raises there


class Finished(NamedTuple):
    taken: Value
    outcome: Floats


class Paths:
    """All the ways through `run` that branch on `sources`, which were made inside `region`."""

    def __init__(
        self, trace: Trace, region: Stretch, sources: Sequence[Value], run: Callable[[], Floats]
    ) -> None:
        self.trace, self.region, self.run = trace, region, run
        self.varies = dict.fromkeys(sources, True)
        self.open = deque([Way((), ops.const(True, bool))])
        self.stopped: list[Way] = []
        self.finished: list[Finished] = []
        self.checks: list[Check] = []
        self.limit = FIRST_ROUND  # on the runs so far, and on the choices in one
        # Of the current run: the choices planned, those made, and when the first was made.
        self.planned: tuple[bool, ...] = ()
        self.divergence: Divergent | None = None
        self.way, self.parted = self.open[0], math.inf
        region.decide = self._decide

    def explore(
        self, are_taken: Callable[[list[Value]], Sequence[bool]], most_runs: int = MOST_RUNS
    ) -> list[Finished]:
        """`are_taken` says, for each of some conditions, whether the data meets it."""
        start, runs = self.trace.operations, 0
        while True:
            while self.open and runs < self.limit:
                self._follow(self.open.popleft())
                runs += 1
                if self.trace.operations - start > MOST_OPERATIONS:
                    raise Divergent("the function branches too often.")
            pending, self.stopped = [*self.open, *self.stopped], []
            if most_runs == FIRST_ROUND and any(way.error is None for way in pending):
                raise Divergent("the function branches too often.")
            flags = are_taken([way.taken for way in pending]) if pending else []
            self.open = deque(way for way, is_taken in zip(pending, flags, strict=True) if is_taken)
            for way in self.open:
                if way.error is not None:
                    raise way.error
            if not self.open and not self.finished:
                raise Divergent("no way through the function can be traced.")
            if not self.open:
                self.region.checks[:] = self.checks
                return self._alike(are_taken)
            # Branches inside a loop multiply the ways at every step.
            is_looping = any(len(way.choices) >= self.limit for way in pending)
            if self.limit >= most_runs or len(self.open) > (MOST_OPEN_IN_A_LOOP if is_looping else MOST_OPEN):
                raise Divergent("the function branches too often.")
            self.limit *= 2

    def _alike(self, are_taken: Callable[[list[Value]], Sequence[bool]]) -> list[Finished]:
        """A way that no example takes must not decide the type of the result."""
        ways = self.finished
        is_typed = lambda leaf: not is_python_number(leaf)
        columns = zip(*[way.outcome.floats for way in ways], strict=True)
        if _can_merge(ways) and all(
            len({*map(result_type, filter(is_typed, alike))}) < 2 for alike in columns
        ):
            return ways
        return list(itertools.compress(ways, are_taken([way.taken for way in ways]))) or ways[:1]

    def _follow(self, way: Way) -> None:
        """What goes wrong past a branch counts only if the data takes that way."""
        trace, region = self.trace, self.region
        self.planned, self.way, self.parted = way.choices, Way((), ops.const(True, bool)), math.inf
        failure, first_check, leaks = trace.failure, len(region.checks), [r.leak for r in trace.scopes.open]
        self.divergence, region.has_effects = None, False
        outcome, error = None, None
        with trace.environment.without_effects(region.name):
            try:
                outcome = self.run()
            except Abandoned:
                pass
            except Exception as raised:
                if not self.way.choices or raised in (
                    trace.evaluator.failed_check,
                    trace.evaluator.run_error,
                ):
                    raise
                error = raised
        taken, parted = self.way.taken, self.parted
        # Every example goes every way, and must come to no harm on those that it does not take.
        if not _are_harmless([taken], parted):
            raise Divergent("a branch of the function depends on a loop that may not end.")
        results = [] if outcome is None else list(map(value_of, outcome.floats))
        if region.has_effects or not _are_harmless(results, parted):
            error = Divergent("the function has an effect, or a branch with a loop that may not end.")
        error = self.divergence or error
        if outcome is None or error is not None:
            self.stopped.append(self.way._replace(error=error))
            trace.failure, region.has_effects = failure, False
            _restore_leaks(trace, leaks)
        else:
            self.finished.append(Finished(taken, outcome))
        checks = [check for check in region.checks[first_check:] if check.make_error is not None]
        if not isinstance(error, Divergent):
            self.checks += [check._replace(ok=check.ok | ~taken) for check in checks]

    def _depends(self, value: Value) -> bool:
        for node in nodes_behind([value], lambda v: v in self.varies or v.serial < self.region.since):
            self.varies.update(dict.fromkeys(node.outputs, any(map(self.varies.get, node.inputs))))
        return self.varies.get(value, False)

    def _decide(self, value: Value) -> NDArray[np.bool_] | None:
        inner = self.trace.scopes.open[self.trace.scopes.open.index(self.region) + 1 :]
        if not self._depends(value) or any(r.conditional and r.decide is None for r in inner):
            return None
        if value.size != 1 or value.dtype != bool:
            self.divergence = Divergent("Python needs the value of an array that differs between examples.")
            raise Abandoned
        self.parted = min(self.parted, mark())
        (choices, taken, _), truth = self.way, ops.reshape(value, ())
        if len(choices) < len(self.planned):
            choice = self.planned[len(choices)]
        elif len(choices) >= self.limit:
            raise Abandoned
        else:
            choice = True
            self.open.append(Way((*choices, False), taken & ~truth))
        self.way = Way((*choices, choice), taken & (truth if choice else ~truth))
        return np.full(value.shape, choice)


def _are_harmless(values: Sequence[Value], since: float) -> bool:
    nodes = nodes_behind(values, lambda value: value.serial < since)
    return all(isinstance(node.op, Renamed) or is_harmless(node) for node in nodes)


def _can_merge(ways: Sequence[Finished]) -> bool:
    layouts = [(way.outcome.emptied(), [*map(shape_of, way.outcome.floats)]) for way in ways]
    return all(layout == layouts[0] for layout in layouts[1:])


def merged(ways: Sequence[Finished]) -> list[Value]:
    """The numbers of the result, each from the way that is taken."""
    first = ways[0].outcome
    if len(ways) == 1:
        return [value_of(leaf) for leaf in first.floats]
    if not _can_merge(ways):
        raise Divergent("the branches of the function return unlike results.")
    results = []
    for alike in zip(*[way.outcome.floats for way in ways], strict=True):
        *others, result = (value_of(leaf, result_type(*alike)) for leaf in alike)
        for way, value in zip(ways, others, strict=False):
            result = ops.where(way.taken, value, result)
        results.append(result)
    return results


def through_all_branches(function: Function, positions: Sequence[int]) -> Function:
    """`function`, with all its branches on the arguments at `positions` merged, if they are few."""

    def evaluate(*args: object, **kwargs: object) -> object:
        trace, given = active_trace(), Floats.of([args[k] for k in positions])
        sources, outer = [value_of(leaf) for leaf in given.floats], trace.scopes.open[-1]

        def run() -> Floats:
            copies = given.rebuilt(map(_copy, given.floats, sources))
            assert isinstance(copies, list)
            arguments = dict(enumerate(args)) | dict(zip(positions, copies, strict=True))
            return Floats.of_result(function(*arguments.values(), **kwargs))

        effects = trace.recording.journal.position

        def stop_at_a_branch(value: Value) -> None:
            if trace.is_committed or trace.recording.journal.position != effects:  # it cannot start again
                return
            if value.dtype == bool and value.size == 1 and not set(sources).isdisjoint(values_read([value])):
                raise Abandoned

        def are_taken(conditions: list[Value]) -> list[bool]:
            region.decide = None
            return [bool(trace.force(condition, fate=None)) for condition in conditions]

        outer.decide = stop_at_a_branch
        try:
            with suppress(Abandoned):
                return function(*args, **kwargs)
        finally:
            outer.decide = None
        with rewinding(trace):
            with trace.region("a function with a sparse derivative", conditional=True) as region:
                ways = Paths(trace, region, sources, run).explore(are_taken, FIRST_ROUND)
            values = merged(ways)
            trace.pass_on([region], [check.ok for check in region.checks], ())
            return ways[0].outcome.rebuilt(map(wrap, values))
        return function(*args, **kwargs)

    return named_like(function, evaluate)


def _copy(leaf: object, value: Value) -> object:
    return wrap(value, leaf.kind) if isinstance(leaf, Tracer) else leaf
