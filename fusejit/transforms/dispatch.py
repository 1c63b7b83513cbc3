"""The callable that `jit` and `grad` return: find a plan, or trace, or fall back."""

from __future__ import annotations

import functools
import inspect
import sys
import types
import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any

from fusejit import config
from fusejit.capture.calls import Arguments, TracedCall
from fusejit.capture.recursion import own_frames_free
from fusejit.compiler.program import BACKENDS
from fusejit.counters import count, logger
from fusejit.errors import FallbackWarning, TraceError
from fusejit.ir import Source
from fusejit.lru import RecentlyUsed
from fusejit.plans.codegen import MISS, Generated, generate_flattening
from fusejit.plans.interrupts import is_interrupt
from fusejit.plans.journal import Diverged, Journal
from fusejit.plans.plan import Plan
from fusejit.plans.signature import describe, is_foreign_array
from fusejit.plans.steps import Deliver
from fusejit.tracing.libraries import claim_on
from fusejit.tracing.locations import describe_problem, is_library_file
from fusejit.tracing.memory import MisplacedArray
from fusejit.tracing.operand import Operand
from fusejit.tracing.reals import compiled_again, real_tree
from fusejit.tracing.results import Ending
from fusejit.tracing.trace import Function, Trace, current, escaped
from fusejit.transforms.failures import Failure, adapt, failure_of, is_about_a_stand_in
from fusejit.transforms.history import History, within_budget
from fusejit.transforms.ledger import Ledger

MAX_SIGNATURES = 128

_current_trace = current.get
# Functions whose trace has just failed. If they recurse, a trace at every level would fail the same way.
_recovering: ContextVar[tuple[Compiled, ...]] = ContextVar("recovering", default=())


class Reroute(TraceError):
    """The trace met outside data of another library. Such calls go to `claim`."""

    def __init__(self, cause: str, claim: Function) -> None:
        super().__init__(cause)
        self.claim = claim


def _call(function: Function, /, *args: object, **kwargs: object) -> object:
    return function(*args, **kwargs)


def _no_plan(leaves: Sequence[object]) -> Any:
    return MISS


class Compiled:
    """A jitted function. Subclasses change what is traced, through `transform`."""

    # Slots keep these apart from __dict__, which holds the function's own attributes.
    __slots__ = (
        *("__dict__", "__weakref__", "_constant_bytes", "_histories", "_latest", "_latest_nested", "_warned"),
        *("_ledger", "_made_in", "backend", "fastmath", "function", "strict", "variants"),
    )

    has_plain_form = True
    is_variant = False  # another library has claimed its calls already

    def __init__(
        self, function: Any, backend: str | None = None, strict: bool = False, fastmath: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        check_backend(backend)
        functools.update_wrapper(self, function, updated=("__dict__",) * inspect.isfunction(function))
        self.function = function
        self._made_in = None if (trace := current.get()) is None else weakref.ref(trace)
        self.backend = backend
        self.strict = strict
        self.fastmath = fastmath
        self._histories: RecentlyUsed[History] = RecentlyUsed(MAX_SIGNATURES)
        # The plans that the last warm calls took: without keywords or containers, and with them.
        self._latest: Generated = _no_plan
        self._latest_nested: tuple[Callable[[Sequence[object]], Sequence[object]], Generated] = (
            _no_plan,
            _no_plan,
        )
        self._constant_bytes: list[tuple[History, int]] = []
        self._ledger = Ledger()
        self._warned: set[Hashable] = set()
        self.variants: RecentlyUsed[Compiled] = RecentlyUsed(MAX_SIGNATURES)  # for other libraries' arrays

    def begin(self, trace: Trace) -> None:
        """Before the arguments are admitted."""

    def stand_in(self, trace: Trace) -> Function:
        """For `self.function`. What traced code has handed over is one already, and dies with the trace."""
        is_inside = self._made_in is not None and self._made_in() is trace
        function: Function = self.function if is_inside else trace.substitute(self.function)
        return function

    def transform(self, function: Function) -> Function:
        """What a call means inside a trace, given the stand-in for `self.function`."""
        return function

    def conclude(self, trace: Trace, result: object, deliver: Deliver | None) -> Ending:
        """How a traced call ends."""
        return Ending(trace, result, deliver)

    def settings(self) -> tuple[Any, ...]:
        """The constructor's arguments after the function."""
        return self.backend, self.strict, self.fastmath

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        self._ledger.calls += 1
        try:
            if not kwargs and _current_trace() is None:
                result = self._latest(args)
                if result is not MISS:
                    return result
            return self._dispatch(args, kwargs)
        except Diverged as diverged:
            journal = diverged.journal
        arguments = Arguments(args, kwargs)
        return self._trace_if_it_pays(arguments, self.history(arguments), journal)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.label}>"

    def __reduce__(self) -> str | tuple[object, ...]:
        # A decorated function is found under its own name, and the function inside it is not.
        name, module = self.__dict__.get("__qualname__", ""), sys.modules.get(self.__module__)
        found: object = functools.reduce(
            lambda owner, part: getattr(owner, part, None), name.split("."), module
        )
        if found is self and not _is_pickled_by_value(self.__module__):
            return str(name)
        return type(self), (self.function, *self.settings())

    @property
    def label(self) -> str:
        return str(self.__dict__.get("__qualname__") or type(self.function).__name__)

    @property
    def definition(self) -> Source | None:
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        return None if code is None else Source(code.co_filename, code.co_firstlineno)

    def history(self, arguments: Arguments) -> History:
        key = (arguments.structure, config.disabled(), *map(describe, arguments.leaves))
        return self._histories.get(key, History)

    def _dispatch(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if (trace := current.get()) is not None:
            if (
                trace.is_eager and trace.session is not None
            ):  # only a call of its own joins real tensors' tape
                return trace.environment.call_unknown(_call, (self, *args), kwargs, self.label)
            function = self.transform(self.stand_in(trace))
            if not self.has_plain_form:
                function = compiled_again(trace, function)
            with own_frames_free():
                return function(*args, **kwargs)
        flatten, run = self._latest_nested
        if (result := run(flatten((args, kwargs)))) is not MISS:
            return result
        if (ledger := self._ledger).unseen > 0:
            ledger.unseen -= 1
            count("fallback", f"{self.label}: tracing does not pay")
            return self._run_plain(args, kwargs)
        if self.has_plain_form and (config.disabled() or self in _recovering.get()):
            return self._run_plain(args, kwargs)
        try:
            arguments = Arguments(args, kwargs)
        except RecursionError:
            return self._refuse_cycle(args, kwargs)
        for leaf in arguments.leaves:
            if isinstance(leaf, Operand):
                if not leaf._trace.is_eager:
                    raise escaped(leaf._trace)
                return self._dispatch(*real_tree((args, kwargs)))
        if not self.is_variant and (claim := claim_on(filter(is_foreign_array, arguments.leaves))):
            ledger.calls -= 1  # the claim makes calls of its own
            return claim(self, args, kwargs)
        history = self.history(arguments)
        # These have just missed, and may have made host calls on the way.
        tried = self._latest if arguments.structure is None else run if flatten is history.flatten else None
        for plan in history.plans:
            if (
                plan.is_confirmed
                and plan.run is not tried
                and (result := plan.run(arguments.inputs)) is not MISS
            ):
                if arguments.structure is None:
                    self._latest = plan.run
                else:
                    history.flatten = history.flatten or generate_flattening(arguments.structure)
                    self._latest_nested = history.flatten, plan.run
                ledger.streak = 0
                return result
        if history.claim is not None:
            return history.claim(self, args, kwargs)
        if history.still_falls_back(arguments.inputs):
            count("fallback", f"{self.label}: {history.fallback}")
            return self._run_plain(args, kwargs)
        return self._trace_if_it_pays(arguments, history, Journal())

    def _trace_if_it_pays(self, arguments: Arguments, history: History, journal: Journal) -> object:
        ledger = self._ledger
        if not ledger.is_losing:
            return self._trace(arguments, history, journal)
        must_trace = self.strict or not self.has_plain_form
        if Ledger not in self._warned:
            outcome = "goes on being traced" if must_trace else "runs as plain NumPy where it has no plan"
            message = describe_problem(self.definition, *ledger.complaint(self.label))
            self._warn_once(Ledger, FallbackWarning, f"{message}\n{self.label} {outcome}.")
        if must_trace or ledger.is_worth_tracing(history, arguments.size):
            return self._trace(arguments, history, journal)
        count("fallback", f"{self.label}: tracing does not pay")
        if journal.outcomes:  # a plan that fails after an effect leaves no cheap way on
            history.plans, self._latest, self._latest_nested = [], _no_plan, (_no_plan, _no_plan)
        journal.position = 0
        return self._run_recovering(journal, arguments)

    def _run_plain(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        with own_frames_free():
            return self.function(*args, **kwargs)

    def _trace(
        self,
        arguments: Arguments,
        history: History,
        journal: Journal,
        given_up: Sequence[tuple[Hashable, str]] = (),
    ) -> object:
        """`given_up` has the calls of libraries whose source has not traced in this call, with the causes."""
        plan = history.current_plan(arguments.inputs)
        cause = history.why_trace(plan)
        if given_up:  # the same trace, starting again
            logger.info("host call: %s: %s", self.label, given_up[-1][1])
        else:
            count("trace", f"{self.label}: {cause}")
        call = TracedCall(
            "numpy" if config.disabled() else self.backend, self.fastmath, journal, self.definition
        )
        trace = call.trace
        trace.early_errors, trace.may_go_eager = history.early_errors, self.has_plain_form and not self.strict
        trace.may_give_up = trace.may_go_eager
        call.environment.hosted_calls = history.hosted_calls.union(key for key, _ in given_up)
        trace.rolling.caution = history.caution
        self.begin(trace)
        try:
            with call.current():
                answer = call.deliver(call.call(self.function, self.transform, arguments), self.conclude)
        except Exception as error:
            is_misplaced = isinstance(error, MisplacedArray) and not self.is_variant
            is_final = is_misplaced or isinstance(error, MemoryError) or is_interrupt(error)
            if is_final or trace.recording.has_written:
                raise
            if call.environment.given_up is not None and not trace.is_committed:
                failure, given_up = None, [*given_up, call.environment.given_up]
            else:
                failure = self._on_failure(error, call, history)
        else:
            # An error that the function catches must not cost later calls their gradient.
            if given_up and (self.has_plain_form or trace.retrace_reason is None):
                history.hosted_calls, history.plans, plan = call.environment.hosted_calls, [], None
            self._remember(call, plan, history, arguments)
            self._ledger.enter(history, trace.operations, trace.recording.saving, arguments.size, cause)
            result = answer()
            for message in trace.unreached:
                self._warn_once(message, UserWarning, message)
            return result
        finally:
            call.close()
        journal.position = 0
        if history.claim is not None:
            return history.claim(self, arguments.args, arguments.kwargs, journal)
        if failure is None:
            return self._trace(arguments, history, journal, given_up)
        if failure.cause is not None and (failure.is_refusal or not failure.is_passing) and not self.strict:
            self._ledger.enter(history, trace.operations, 0, arguments.size, cause)
            if self._ledger.is_losing:  # the warning of the fallback says enough
                self._warned.add(Ledger)
        return self.recover(failure, arguments, history, journal)

    def _on_failure(self, error: Exception, call: TracedCall, history: History) -> Failure | None:
        """None if the call is to be made again. Raises if it cannot be."""
        trace = call.trace
        if isinstance(trace.failure, Reroute):
            history.claim = trace.failure.claim
        elif not trace.is_committed and adapt(error, call, history, self.has_plain_form):
            return None
        failure = failure_of(error, call)
        history.definitions = call.environment.conditions.check_of_definitions()
        if trace.is_committed and failure.is_refusal and trace.may_go_eager:
            history.fallback = failure.cause
        is_fatal = not self.has_plain_form or (self.strict and failure.is_refusal)
        if trace.is_committed or (is_fatal and history.claim is None):
            if trace.failure is None and not failure.is_refusal and is_about_a_stand_in(error):
                raise TraceError(failure.cause) from error
            if trace.failure is None or trace.failure is error:
                raise
            raise trace.failure from error
        return failure

    def _remember(self, call: TracedCall, plan: Plan | None, history: History, arguments: Arguments) -> None:
        trace = call.trace
        if trace.eager_cause is not None:
            history.definitions = call.environment.conditions.check_of_definitions()
            self.fall_back(trace.eager_cause, history)
        elif history.keeps_plans and trace.retrace_reason is not None:
            history.retrace_reason = trace.retrace_reason
        elif history.keeps_plans:
            self._latest, self._latest_nested = _no_plan, (_no_plan, _no_plan)
            history.add(plan, trace.recording.steps, call.environment.guards(), arguments.inputs)
            self._constant_bytes = within_budget(self._constant_bytes, history)

    def recover(self, failure: Failure, arguments: Arguments, history: History, journal: Journal) -> object:
        """The trace raised. The plain function gives NumPy's own error, or else the answer."""
        history = History() if failure.is_passing else history
        if failure.is_refusal and failure.cause is not None:
            self.fall_back(failure.cause, history)
        result = self._run_recovering(journal, arguments)
        if not failure.is_refusal and failure.cause is not None:
            if self.strict:
                raise TraceError(failure.cause)
            self.fall_back(failure.cause, history)
        return result

    def _run_recovering(self, journal: Journal, arguments: Arguments) -> object:
        token = _recovering.set((*_recovering.get(), self))
        try:
            return self.run_after(journal, arguments)
        finally:
            _recovering.reset(token)

    def run_after(self, journal: Journal, arguments: Arguments) -> object:
        """The plain function, without the effects that this call has made already."""
        if not journal.outcomes:
            return self._run_plain(arguments.args, arguments.kwargs)
        call = TracedCall(self.backend, self.fastmath, journal, self.definition)
        call.environment.commit("it runs as plain NumPy")
        call.trace.is_eager = call.trace.may_go_eager = True
        self.begin(call.trace)
        try:
            with call.current():
                return call.deliver(call.call(self.function, self.transform, arguments), Ending)()
        finally:
            call.close()

    def _refuse_cycle(self, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        message = describe_problem(self.definition, "a list, dict or dataclass argument contains itself.")
        if self.strict:
            raise TraceError(message) from None
        self.fall_back(message, History())
        return self.function(*args, **kwargs)

    def fall_back(self, cause: str, history: History) -> None:
        count("fallback", f"{self.label}: {cause}")
        self._warn_once(
            cause.partition(": ")[0], FallbackWarning, f"{cause}\n{self.label} runs as plain NumPy."
        )
        history.fallback = cause

    def _warn_once(self, key: Hashable, category: type[Warning], message: str) -> None:
        if key not in self._warned:
            warnings.warn(message, category, stacklevel=_caller_level())
            self._warned.add(key)


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def _caller_level() -> int:
    level, frame = 1, sys._getframe(1)
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        level, frame = level + 1, frame.f_back
    return level


def _is_pickled_by_value(module: str) -> bool:
    """Whether cloudpickle is asking, for code that the receiving process cannot import."""
    cloudpickle = sys.modules.get("cloudpickle")
    if cloudpickle is None or module not in ("__main__", *cloudpickle.list_registry_pickle_by_value()):
        return False
    return "cloudpickle" in sys._getframe(2).f_globals.get("__name__", "")
