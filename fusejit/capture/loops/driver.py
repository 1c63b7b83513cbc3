"""Running one loop: rolled if that pays and is possible, and else step by step."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import Any

from fusejit.capture.environment import Environment
from fusejit.capture.loops import draws
from fusejit.capture.loops.attempts import LoopSite, Rewind, RolledLoop
from fusejit.capture.loops.iterations import iteration_of
from fusejit.capture.loops.junctions import Junction, settle
from fusejit.capture.loops.state import State
from fusejit.capture.loops.steps import DeadEnd, Jump, Turn
from fusejit.errors import TraceError
from fusejit.expansion.placement import is_small
from fusejit.expansion.windows import RAGGED, WindowRead
from fusejit.ir import current_source
from fusejit.nests.independence import work_of
from fusejit.nests.statements import For, If, has_calls, walk
from fusejit.plans.interrupts import is_interrupt
from fusejit.plans.savings import PER_OPERATION
from fusejit.rolling.builder import NestBuilder
from fusejit.rolling.closing import Closed
from fusejit.rolling.operations import TracedNest
from fusejit.tracing.conversion import varies
from fusejit.tracing.locations import describe_problem
from fusejit.tracing.storage import SHARED
from fusejit.tracing.trace import MAX_OPERATIONS, Trace, refuse
from fusejit.tracing.tracer import Tracer


class Limits:
    """Unrolled steps fuse with one another, so a short loop is better left that way."""

    steps = 4
    operations = 300  # in all the steps of a loop without branches
    launched_operations = 2000  # the same on a GPU, if a native step would be many launches
    peeled_steps = 2  # a loop that will not roll is tried again after this many steps, and each one before
    # Unrolling more operations than this, on arrays smaller than that, takes hundreds of calls to pay.
    light_operations, elements = 20_000, 2000
    entries = 64  # of one loop in a trace, each of which is a new nest
    work = 3_000_000  # that an entry should save for its compiling to pay in some 30 calls


class NotRolled(Exception):
    """`cause` is None if the loop could roll, and is too short to gain by it."""

    def __init__(self, cause: str | None, operations: int = 0) -> None:
        self.cause, self.operations = cause, operations


def can_roll(trace: Trace | None) -> bool:
    if trace is None or trace.is_eager or trace.depth or trace.session is not None:
        return False
    return trace.has_nests and (trace.memory.nest is None or trace.memory.nest.is_innermost)


def plain_turns(items: Iterator[object]) -> Iterator[Turn]:
    for item in items:
        yield (turn := Turn(item))
        if (jump := turn.take_ending()) is not None and isinstance(jump, Jump) and jump.is_break:
            return


def while_true(probe: Any, name: str) -> Iterator[None]:
    cell = probe.__closure__[probe.__code__.co_freevars.index(name)]
    while cell.cell_contents:
        yield None


class LoopDriver:
    def __init__(self, trace: Trace, iterable: object, site: LoopSite, probe: Any) -> None:
        self.trace, self.iterable, self.site, self.probe = trace, iterable, site, probe
        self.environment: Environment = trace.environment  # type: ignore[assignment]
        self.iteration = None if site.test else iteration_of(iterable)
        self.outer: NestBuilder | None = trace.memory.nest  # type: ignore[assignment]
        self.count = None if self.iteration is None else self.iteration.count
        self.marks: list[int] = []  # the trace's operations at each refusal
        self.elements = 0  # and its elements at the last
        self.is_closed = False  # the nest has run, so there is no going back

    def state(self) -> State:
        return State(
            self.environment, self.probe, self.site.live, *(self.iteration.sources if self.iteration else ())
        )

    def test(self) -> object:
        return self.probe.__closure__[self.probe.__code__.co_freevars.index(self.site.test)].cell_contents

    @property
    def must_roll(self) -> bool:
        """Inside a nest, Python cannot learn how many steps there are."""
        return self.outer is not None and (
            type(self.count) is Tracer or (self.site.test is not None and varies(self.test()))
        )

    def has_more_than(self, steps: int) -> bool:
        return self.count is None or type(self.count) is Tracer or bool(self.count > steps)

    def turns(self) -> Iterator[Turn]:
        site, rolling = self.site, self.trace.rolling
        cause = rolling.caution.unrolled.get(site.source)
        is_rollable = (site.test is not None or self.iteration is not None) and cause is None
        next_try = 0 if is_rollable and self.has_more_than(Limits.steps) else None
        items = iter(()) if site.test else None
        exit = None if self.outer is None else Junction(self.outer, self.state())
        for done in itertools.count():
            if site.test is not None and self.test() is False:
                break
            if done == next_try or self.must_roll:
                try:
                    yield from self.rolled(done)
                    rolling.refusals.pop(site.source, None)
                    break
                except NotRolled as failure:
                    next_try = self.plan_again(failure, done)
            if items is None:
                items = iter(self.iterable)  # type: ignore[call-overload]
            if site.test is not None and not self.test():
                break
            item = None if site.test else next(items, self)
            if item is self or not (yield from self.step(item, exit)):
                if item is not self and exit is not None:
                    exit.close()
                    return
                break
        if exit is not None:
            exit.arrive()
            exit.close()

    def plan_again(self, failure: NotRolled, done: int) -> int | None:
        site, trace = self.site, self.trace
        if failure.cause is None:
            return None if self.count is not None else done + max(Limits.operations // failure.operations, 1)
        trace.rolling.refusals[site.source] = failure.cause
        if self.must_roll:
            raise _raised(trace, failure.cause)
        self.marks.append(trace.operations)
        elements, self.elements = trace.elements - self.elements, trace.elements
        if len(self.marks) <= Limits.peeled_steps and self.has_more_than(done + 1):
            return done + 1
        steps, count = (
            [b - a for a, b in itertools.pairwise(self.marks)],
            getattr(self.count, "known", self.count),
        )
        # Steps that shrink, as a triangle's rows do, come to half as much.
        each = 0 if not steps else steps[-1] if steps[-1] >= steps[0] else steps[-1] // 2
        is_light = trace.may_give_up and elements < each * Limits.elements
        most = Limits.light_operations if is_light else MAX_OPERATIONS
        if type(count) is int and each * (count - done) > most and not trace.is_committed:
            outcome = f"would be unrolled, to over {most:,} operations"
            raise _raised(trace, f"{failure.cause}\nSo the loop at {site.source} {outcome}.")
        return None

    def step(self, item: object, exit: Junction | None) -> Generator[Turn, None, bool]:
        """One step as Python makes it. False if it ends the loop."""
        if self.outer is None or exit is None:
            yield (turn := Turn(item))
            jump = turn.take_ending()
            return not (isinstance(jump, Jump) and jump.is_break)
        turn, junction = Turn(item, catches=True), Junction(self.outer, exit.state)
        turn.junctions = junction, exit
        yield turn
        ending = turn.take_ending()
        if isinstance(ending, Exception) and not (junction.edges or exit.edges):
            raise ending
        settle(self.outer, ending, junction)
        if not junction.edges:
            return False
        junction.close()
        return True

    def rolled(self, done: int) -> Iterator[Turn]:
        trace, outer = self.trace, self.outer
        failure, operations, elements, state = trace.failure, trace.operations, trace.elements, None
        leaks = [(stretch, stretch.leak) for stretch in trace.scopes.open]
        rewind, loop = outer and Rewind(outer), None
        try:
            state = self.state()
            before = state.snapshot()
            if outer is None:
                yield from self.outermost(state, done)
            else:
                loop = RolledLoop(outer, self.site, state, self.iteration, done)
                yield from loop.turns()
                self.judge(loop, done)
                runs = self.runs_at_least_once(done)
                loop.leave(
                    {entry: x.load(outer, loop.possible(entry, runs)) for entry, x in loop.holders.items()}
                )
            return
        except (Exception, DeadEnd) as error:
            is_final = trace.evaluator.failed_check or trace.evaluator.run_error or self.is_closed
            if is_final or isinstance(error, MemoryError) or is_interrupt(error):
                raise
            refusal = error if isinstance(error, NotRolled) else NotRolled(self.describe(error))
        if state is not None and state.has_lost_track:
            trace.rolling.spoiler = self.site.source, str(refusal.cause)
            raise _raised(trace, str(refusal.cause))
        if rewind:
            rewind()
        if state is not None:
            state.restore(before)
        trace.failure, trace.operations, trace.elements = failure, operations, elements
        for stretch, leak in leaks:
            stretch.leak = leak
        raise NotRolled(refusal.cause, refusal.operations)

    def describe(self, error: BaseException) -> str:
        if isinstance(refusal := self.trace.failure or error, TraceError):
            return str(refusal)
        return describe_problem(
            self.site.source, f"tracing a step of this loop raised {type(error).__name__}: {error}"
        )

    def runs_at_least_once(self, done: int) -> bool:
        return self.count is not None and type(self.count) is not Tracer and self.has_more_than(done)

    def judge(self, loop: RolledLoop, done: int) -> None:
        if self.trace.error is not None:
            raise self.trace.error
        statements = list(walk(loop.loop.body))
        if type(self.count) is Tracer or any(isinstance(each, If | For) for each in statements):
            return
        reads = [each.result for each in statements if isinstance(each, WindowRead)]
        if any(RAGGED in x.shape or (self.outer is not None and not is_small(x)) for x in reads):
            return  # each step would need code of its own
        most = Limits.operations // max(loop.operations, 1)
        if self.site.test is not None:
            is_short = (
                done == 0
                and most > 0
                and not varies(loop.state.value(loop.entry, loop.state.variables[self.site.test]))
            )
            is_short = is_short and loop.loop.stop is not None and not loop.is_data_bound()
        else:
            is_short = not self.has_more_than(most)
        if is_short:
            raise NotRolled(None, max(loop.operations, 1))

    def outermost(self, state: State, done: int) -> Iterator[Turn]:
        trace, environment = self.trace, self.environment
        gate = trace.evaluator.gate()
        nest = TracedNest(trace)
        environment.rewrite_all()
        with self.opened(nest):
            nest.require(gate, lambda: TraceError("an earlier check has failed."))
            loop = RolledLoop(nest, self.site, state, self.iteration, done)
            yield from loop.turns()
            self.judge(loop, done)
            if nest.has_letters and environment.catches_errors:  # it might catch what only a stand-in raises
                raise refuse(
                    "a function that catches errors reads a string's letters.", source=self.site.source
                )
            if not nest.unchanging.isdisjoint(nest.last_write):
                raise refuse(
                    "Python needs a value from an array that the loop changes.", source=self.site.source
                )
            swapped = loop.permutation.arrays()
            if any(storage not in swapped for storage in nest.conflicts):
                raise refuse(SHARED, source=self.site.source)
            nest.spoiled = [storage for storage in nest.spoiled if storage not in swapped]
            windows = [window for holder in loop.lasting().values() for window in holder.windows()]
            doubtful = loop.maybe_inputs()
            windows += [holder.is_input for holder in doubtful]
            stream = draws.Stream(environment, nest)
            closed = Closed(nest, [*windows, *loop.permutation.windows(), *stream.windows], stream.start())
        if trace.is_for_gpu and self.is_better_fused(loop, closed):
            raise NotRolled(None, loop.operations)
        self.count_entry(loop, closed)
        if not closed.run():
            raise refuse("a check fails in one of the loop's steps.", source=self.site.source)
        self.is_closed = True
        closed.commit()
        closed.check()
        stream.finish(closed.results)
        runs = self.runs_at_least_once(done)
        values = {
            entry: holder.export(closed.results, loop.possible(entry, runs))
            for entry, holder in loop.lasting().items()
        }
        loop.leave(values)
        for holder in doubtful:
            holder.settle(closed.results)
        loop.permutation.restore(closed.results, values)

    def is_better_fused(self, loop: RolledLoop, closed: Closed) -> bool:
        """Nothing fuses across a call in a native step."""
        if type(self.count) is not int or any(isinstance(each, If | For) for each in walk(loop.loop.body)):
            return False
        return (
            has_calls(closed.op.routine.body) and self.count * loop.operations <= Limits.launched_operations
        )

    def count_entry(self, loop: RolledLoop, closed: Closed) -> None:
        """Code that does not roll, such as a recursion, has this loop compiled anew each time."""
        trace, steps = self.trace, getattr(self.count, "known", self.count)
        if not trace.may_give_up or trace.is_committed:
            return
        inner = max(
            [each.trips for each in walk(loop.loop.body) if isinstance(each, For) and each.source], default=1
        )
        operations = loop.operations * inner * (steps if type(steps) is int else loop.loop.trips)
        entries, work = trace.rolling.entries.get(self.site.source, (0, 0))
        entries, work = entries + 1, work + operations * PER_OPERATION + work_of(closed.op.routine.body) // 4
        trace.rolling.entries[self.site.source] = entries, work
        if entries > Limits.entries and work < entries * Limits.work:
            self.is_closed = True
            raise refuse(
                f"code that is not compiled has begun this loop {Limits.entries} times, for little work.",
                next(iter(trace.rolling.refusals.values()), "Put it inside a loop that compiles."),
                self.site.source,
            )

    @contextlib.contextmanager
    def opened(self, nest: TracedNest) -> Iterator[None]:
        trace, token = self.trace, current_source.set(self.site.source)
        trace.memory.nest = nest
        self.environment.repeated.append("a loop")
        try:
            with trace.scopes.enter(nest.stretch):
                yield
        finally:
            self.environment.repeated.pop()
            trace.memory.nest = None
            current_source.reset(token)


def _raised(trace: Trace, message: str) -> TraceError:
    trace.failure = trace.failure or TraceError(message)
    return trace.failure
