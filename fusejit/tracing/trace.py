"""One trace: its parts, how far it has committed itself, and how it fails."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, ParamSpec, Protocol, TypeVar

import numpy as np

from fusejit import ops
from fusejit.compiler.program import Options
from fusejit.errors import TraceError
from fusejit.ir import Array, Source, Value, current_source
from fusejit.plans.journal import Journal
from fusejit.plans.recording import Recording, Slot
from fusejit.plans.savings import PER_FORCED_VALUE, PER_TRACED_VALUE
from fusejit.tracing import caches
from fusejit.tracing.evaluator import Evaluator
from fusejit.tracing.identities import Identities
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.memory import Memory
from fusejit.tracing.nesting import Rolling
from fusejit.tracing.scopes import Check, Scopes, Stretch, all_of
from fusejit.tracing.texts import Texts
from fusejit.tracing.visits import Visit
from fusejit.tree import Structure

P = ParamSpec("P")
T = TypeVar("T")
Function = Callable[..., object]

MAX_OPERATIONS = 250_000
MOST_FORCED = 256
# A forced value of more bytes than this is unlikely to come again, so it is not worth a guard.
LARGEST_GUARD = 4096
PLAIN_NUMBER = "is turned into a plain number, which has no gradient"

current: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class Surface(Protocol):
    """What the operators and methods of a stand-in mean. That is written in terms of stand-ins."""

    def attempt(
        self, trace: Trace, traced: Callable[[], T], plain: Function, args: Sequence[object]
    ) -> T: ...
    def operate(self, trace: Trace, ufunc: np.ufunc, function: Function, *operands: object) -> object: ...
    def special_method(self, trace: Trace, plain: Function, *operands: object) -> object: ...
    def text(self, trace: Trace, function: Function, *operands: object) -> str: ...
    def call_ufunc(
        self,
        trace: Trace,
        ufunc: np.ufunc,
        method: str,
        inputs: Sequence[object],
        options: Mapping[str, object],
    ) -> object: ...
    def call_function(
        self,
        trace: Trace,
        function: Function,
        types: Sequence[type],
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object: ...


class Surroundings(Protocol):
    """All that the function reaches besides its arguments."""

    def substitute(self, real: T) -> T:
        """The stand-in for a function or an object, through which all that it reads is guarded."""

    def structure(self, structure: Structure) -> Structure:
        """With stand-ins for its classes and keys."""

    def call_unknown(
        self, function: Function, args: Sequence[object], kwargs: Mapping[str, object], label: str
    ) -> object:
        """Call code that may read or change anything."""

    def hosted(self, slot: Slot, label: str, is_effect: bool) -> object:
        """The stand-in for an object that a host call makes anew in every call."""

    def require(self, condition: Callable[[], bool]) -> None:
        """Use the plan only in calls that start with `condition` true."""

    def undoing_on_refusal(self) -> contextlib.AbstractContextManager[None]:
        """If the block is refused, its writes are undone, and its effects are to be replayed."""

    def pending_writes(self) -> object:
        """Equal at two times only if nothing outside was written to in between."""

    def without_effects(self, what: str) -> contextlib.AbstractContextManager[None]:
        """Refuse draws and outside writes in code that runs as often as its graph does."""


class LibrarySession(Protocol):
    """The part in a trace of a library that differentiates the whole call, as PyTorch does."""

    stretch: Stretch

    def before_commit(self) -> None:
        """The writes so far are about to be made."""

    def release(self, cause: str | None) -> None:
        """Give each of its stand-ins a real object, for the trace is going eager."""

    def lift(
        self, evaluate: Function, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        """`evaluate(function, *args, **kwargs)`, a transformation that knows only NumPy's arrays."""


class Trace:
    environment: Surroundings

    def __init__(self, backend: str | None, fastmath: bool, surface: Surface, journal: Journal) -> None:
        self.surface = surface
        self.recording = Recording(journal)
        self.scopes = Scopes()
        self.memory = Memory(self.recording, self.scopes)
        self.evaluator = Evaluator(self.memory, backend, fastmath)
        self.texts = Texts()
        self.identities = Identities()
        self.rolling = Rolling()
        self.session: LibrarySession | None = None
        self.visit: Visit | None = None
        self.operations = self.elements = self.forced = self.saved = 0
        self.depth = 0  # of the user's operation in fusejit's own
        self.is_open = True
        self.is_rehearsal = False  # for a report: nothing is delivered
        self.is_committed = False  # unknown code has run, so the call cannot start again
        self.is_eager = False  # operations run on real arrays
        self.may_go_eager = self.may_give_up = self.is_losing = False
        self.eager_cause: str | None = None
        # Errors that come at their own line, where the function can catch them, and not at the next guard.
        self.early_errors: tuple[type[Exception], ...] = ()
        self.warning_scopes: list[bool] = []  # each `catch_warnings` that it is in, and whether that records
        self.sets_filters = False
        self.blamed: Source | None = None
        self.failure: TraceError | None = None  # kept even if the user's code catches it
        self.retrace_reason: str | None = None
        self.unreached: list[str] = []  # differentiated arguments that their loss does not depend on

    @property
    def on_device(self) -> bool:
        return self.memory.device is not None

    @property
    def options(self) -> Options:
        return self.evaluator.options

    @property
    def has_nests(self) -> bool:
        """Whether a loop may become a `LoopNest` here."""
        is_allowed = not (self.rolling.suspensions or self.rolling.caution.never_rolls)
        return is_allowed and self.options.backend != "numpy"

    @property
    def is_for_gpu(self) -> bool:
        return (self.rolling.planned_backend or self.options.backend).startswith("cuda")

    @property
    def error(self) -> Exception | None:
        """What has ended the trace, even if the user's code has caught it."""
        return self.failure or self.evaluator.failed_check or self.evaluator.run_error

    def raise_if_failed(self) -> None:
        if self.error:
            raise self.error

    def count_operation(self) -> None:
        self.operations += 1
        if self.visit is not None and self.visit.is_overlong(self.operations):
            self.leave_library("it runs very many operations")
        # Only a whole operation can be made again on real arrays.
        if self.operations > MAX_OPERATIONS and (self.depth or not self.is_committed) and not self.is_eager:
            raise refuse(
                f"the function runs over {MAX_OPERATIONS:,} array operations outside of native loops.",
                next(reversed(self.rolling.refusals.values()), "Loop over a range, or use fusejit.scan."),
            )

    def leave_library(self, cause: str, *, even_if_needed: bool = False) -> None:
        """Give up the library source that is being traced, if any, for a host call."""
        visit = self.visit
        if visit is not None and visit.is_revocable and (even_if_needed or visit.is_choosy):
            raise refuse(cause)

    def before_message(self) -> None:
        """A host call in place of the source that is being traced would repeat this effect."""
        self.leave_library("it has an effect")
        if self.visit is not None:
            self.visit.is_revocable = False

    def substitute(self, item: T) -> T:
        return self.environment.substitute(item)

    def retrace_always(self, reason: str) -> None:
        self.retrace_reason = self.retrace_reason or reason

    def before_effect(self) -> None:
        """An effect must not be made if the plain function would have raised by now."""
        if not self.is_committed:
            self.raise_if_failed()
        self.evaluator.evaluate([])

    def commit(self, reason: str) -> None:
        """Code is about to run that cannot be undone, and whose behaviour cannot be guarded."""
        self.leave_library(reason, even_if_needed=True)
        for storage in self.memory.live.values():
            storage.check_is_original()  # it could change what a host call's view is of
        self.before_effect()
        if self.session is not None and not self.is_eager:
            self.session.before_commit()
        self.retrace_always(reason)
        self.is_committed, self.early_errors = True, (Exception,)
        if not self.is_rehearsal:
            self.recording.forget()
            self.identities.forget()

    def require(self, ok: Value, make_error: Callable[[], Exception]) -> None:
        """The call fails unless all of `ok` is true. On the device only a native loop waits for that."""
        if (self.on_device and self.memory.nest is None) or ok.size == 0 or ops.constant_of(ok):
            return
        ok = ops.reduce(np.bitwise_and, ok)
        stretch = self.scopes.conditional
        if stretch is None and self.early_errors and isinstance(error := make_error(), self.early_errors):
            if not self.force(ok):
                raise error
        else:
            (self.evaluator if stretch is None else stretch).checks.append(Check(ok, make_error))

    def pass_on(
        self, stretches: Sequence[Stretch], verdicts: Sequence[Value], results: Sequence[Value]
    ) -> None:
        """Take over the checks and effects of a loop or a branch. `results` come from the same nodes."""
        if any(stretch.has_effects for stretch in stretches):
            if (outer := self.scopes.conditional) is None:
                self.before_effect()
                self.evaluator.evaluate([*verdicts, *results])
            else:
                outer.checks.append(Check(all_of(verdicts), None))
                outer.has_effects = True
        checks = [check for stretch in stretches for check in stretch.checks]
        for check, verdict in zip(checks, verdicts, strict=True):
            if check.make_error is not None:
                self.require(verdict, check.make_error)

    def region(
        self, name: str, *, conditional: bool = False, differentiated: bool = False
    ) -> contextlib.AbstractContextManager[Stretch]:
        """Trace part of the function for a nested graph."""
        return self.scopes.enter(Stretch(name, conditional, differentiated))

    @contextlib.contextmanager
    def blaming(self, source: Source | None) -> Iterator[None]:
        """Refusals inside name `source`: no line of the function is running."""
        self.blamed = source
        try:
            yield
        except TraceError as error:
            raise located(error) from error.__cause__
        finally:
            self.blamed = None

    def force(self, value: Value, fate: str | None = PLAIN_NUMBER, *, is_lasting: bool = False) -> Array:
        """Compute `value` now, as a NumPy array. The plan goes on only in calls with the same outcome.

        `fate` says where a gradient would be lost. It is None for a step function of `value`.
        """
        if fate is not None and not self.texts.is_in_message():
            self.scopes.leak([value], fate)
        if isinstance(value.op, ops.Const | ops.Table):
            return np.array(value.op.evaluate(np))
        for stretch in reversed(self.scopes.open):
            if stretch.differentiated and self.visit is None and not self.depth:
                stretch.decisions.append(value)
            if stretch.decide is not None and (answer := stretch.decide(value)) is not None:
                return answer
        if self.visit is not None and (objection := self.visit.objection_to_forcing(value)):
            self.leave_library(objection)
        self.count_forced()
        matches = list(caches.matches_behind(value, self.scopes, self.recording.computed))
        try:
            slots = self.evaluator.evaluate([value, *[match.ok for match in matches]])
        except TraceError as error:
            raise located(error) from None
        slot, *outcomes = [self.recording.call(_on_host, each) if self.on_device else each for each in slots]
        for match, outcome in zip(matches, outcomes, strict=True):
            if self.recording.guard(bool, outcome):
                self.scopes.leak([match.key], caches.FATE)
        if value.nbytes > LARGEST_GUARD and not is_lasting:
            self.retrace_always(f"{user_line()}: Python needs the contents of a large array")
        else:
            self.recording.guard(np.ndarray.tobytes, slot)
        return np.array(slot.content)

    def count_forced(self) -> None:
        """Each forced value ends a stretch of kernels, and a new outcome means a new trace."""
        self.forced += 1
        if self.forced > MOST_FORCED and self.forced % MOST_FORCED == 1:
            earlier, self.saved = self.saved, self.recording.saving
            # What a long loop has saved before these values is no reason to trace them without end.
            is_paid_for = earlier >= self.forced * PER_TRACED_VALUE
            self.is_losing = self.saved - earlier < MOST_FORCED * PER_FORCED_VALUE and not is_paid_for
        if self.is_losing and self.may_give_up and not self.is_committed:
            raise refuse(
                f"Python has needed {MOST_FORCED} values, with too little work between them to pay.",
                next(reversed(self.rolling.refusals.values()), "Use np.where in place of `if`."),
            )

    def close(self) -> None:
        if not self.is_eager:  # else stand-ins for real arrays may live on
            self.recording.release()
            self.memory.close()
            del self.environment
        self.failure = self.evaluator.failed_check = self.evaluator.run_error = None
        self.identities.forget()
        self.evaluator.checks.clear()


def _on_host(array: Any) -> Array:
    return np.asarray(array if isinstance(array, np.ndarray) else array.get())


def current_trace() -> Trace | None:
    return current.get()


def active_trace() -> Trace:
    trace = current.get()
    if trace is None:
        raise escaped(None)
    return trace


def lifted(evaluate: Function, function: Function, /, *args: object, **kwargs: object) -> object:
    """A transformation of `function`, through which a session's arrays keep their own meaning."""
    session = active_trace().session
    return (
        evaluate(function, *args, **kwargs)
        if session is None
        else session.lift(evaluate, function, args, kwargs)
    )


def escaped(owner: Trace | None) -> TraceError:
    """The error for a traced value that is used where its trace is not the current one."""
    if owner is not None and owner.is_open:
        error = refuse("a traced value is used in another thread, which cannot be traced.")
        owner.failure = owner.failure or error
        return error
    return refuse(
        "this traced value has escaped from the call that made it, and holds no data.",
        "Return it from the function instead of storing it.",
    )


def refuse(cause: str, advice: str = "", source: Source | None = None) -> TraceError:
    """The error to raise for what cannot be traced. The trace fails even if the user's code catches it."""
    trace = current.get()
    error = TraceError(describe_problem(source or (trace and trace.blamed) or user_line(), cause, advice))
    if trace is not None:
        trace.failure = trace.failure or error
    return error


def located(error: TraceError) -> TraceError:
    """`error` as `refuse` would have made it."""
    trace = current.get()
    cause, _, advice = str(error).partition("\n")
    place = cause.partition(": ")[0]
    if not place.rpartition(":")[2].isdecimal():
        return refuse(cause, advice).with_traceback(error.__traceback__)
    if trace is not None:
        trace.failure = trace.failure or error
    return error


def operation(function: Callable[P, T]) -> Callable[P, T]:
    """Mark a way in from the user's code: its nodes and its refusals get the user's line."""

    @functools.wraps(function)
    def enter(*args: P.args, **kwargs: P.kwargs) -> T:
        token = current_source.set(user_line())
        try:
            return function(*args, **kwargs)
        except TraceError as error:
            raise located(error) from error.__cause__
        finally:
            current_source.reset(token)

    return enter
