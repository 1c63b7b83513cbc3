"""The callable that `jit` and `grad` return: find a plan, or trace, or fall back."""

from __future__ import annotations

import functools
import inspect
import os
import sys
import traceback
import types
import warnings
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusejit import config
from fusejit.capture.calls import Arguments, trace_call, tracing
from fusejit.compiler.program import BACKENDS
from fusejit.counters import count
from fusejit.errors import FallbackWarning, TraceError
from fusejit.ir import Source
from fusejit.lru import RecentlyUsed
from fusejit.plans.codegen import MISS, generate_flattening
from fusejit.plans.plan import MAX_PATHS, Plan
from fusejit.plans.signature import describe, is_foreign_array
from fusejit.tracing.inputs import MisplacedArray
from fusejit.tracing.libraries import claim_on
from fusejit.tracing.results import Ending
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Trace, current, describe_problem, escaped, is_library_file
from fusejit.tracing.tracer import Tracer

MAX_SIGNATURES = 128
PLANS_PER_SIGNATURE = 4  # for as many states of the globals and attributes that the function reads
FORGIVEN_DISAGREEMENTS = 1  # between two traces: a first call may fill a cache that later ones find

_COMPILER_FOLDERS = tuple(
    os.path.join(os.path.dirname(config.__file__), folder, "")
    for folder in ("passes", "fusion", "lanes", "lowering", "backends", "compiler")
)

_current_trace = current.get


class Reroute(TraceError):
    """The trace met outside data of another library. Such calls go to `claim`."""

    def __init__(self, cause: str, claim: Callable[..., Any]) -> None:
        super().__init__(cause)
        self.claim = claim


@dataclass
class History:
    """What the calls with one signature have shown."""

    plans: list[Plan] = field(default_factory=list)
    fallback: str | None = None
    is_redefined: Callable[[], bool] | None = None  # whether the code that fell back has been replaced
    retrace_reason: str | None = None
    disagreements: int = 0
    raises_early: bool = False
    claim: Callable[..., Any] | None = None
    flatten: Callable[[Any], Any] | None = None

    def current_plan(self) -> Plan | None:
        return next((plan for plan in self.plans if plan.root.holds()), None)

    def still_falls_back(self) -> bool:
        if self.is_redefined is not None and self.is_redefined():
            self.fallback = self.is_redefined = None
        return self.fallback is not None


def _no_plan(leaves: Sequence[Any]) -> Any:
    return MISS


class Compiled:
    """A jitted function. Subclasses change what is traced, through `transform`."""

    # Slots keep these apart from __dict__, which holds the function's own attributes.
    __slots__ = (
        *("__dict__", "__weakref__", "_histories", "_latest", "_latest_nested", "_warned"),
        *("backend", "fastmath", "function", "strict", "variants"),
    )

    has_plain_form = True

    def __init__(
        self, function: Any, backend: str | None = None, strict: bool = False, fastmath: bool = False
    ) -> None:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        check_backend(backend)
        functools.update_wrapper(self, function, updated=("__dict__",) * inspect.isfunction(function))
        self.function = function
        self.backend = backend
        self.strict = strict
        self.fastmath = fastmath
        self._histories: RecentlyUsed[History] = RecentlyUsed(MAX_SIGNATURES)
        # The plans that the last warm calls took: without keywords or containers, and with them.
        self._latest: Callable[[Sequence[Any]], Any] = _no_plan
        self._latest_nested: tuple[Callable[[Any], Any], Callable[[Any], Any]] = (_no_plan, _no_plan)
        self._warned: set[Hashable] = set()
        self.variants: RecentlyUsed[Compiled] = RecentlyUsed(MAX_SIGNATURES)  # for other libraries' arrays

    def transform(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """What a call means inside a trace, given the stand-in for `self.function`."""
        return function

    def conclude(self, trace: Trace, result: Any, deliver: Callable[[Any], Any] | None) -> Ending:
        """How a traced call ends."""
        return Ending(trace, result, deliver)

    def settings(self) -> tuple[Any, ...]:
        """The constructor's arguments after the function."""
        return self.backend, self.strict, self.fastmath

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not kwargs and _current_trace() is None:
            result = self._latest(args)
            if result is not MISS:
                return result
        return self._dispatch(args, kwargs)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __repr__(self) -> str:
        return f"<compiled {self.label}>"

    def __reduce__(self) -> str | tuple[Any, ...]:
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

    def _dispatch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (trace := current.get()) is not None:
            return self.transform(trace.substitute(self.function))(*args, **kwargs)
        flatten, run = self._latest_nested
        if (result := run(flatten((args, kwargs)))) is not MISS:
            return result
        if self.has_plain_form and config.disabled():
            return self.function(*args, **kwargs)
        try:
            arguments = Arguments(args, kwargs)
        except RecursionError:
            return self._refuse_cycle(args, kwargs)
        for leaf in arguments.leaves:
            if isinstance(leaf, Tracer | Number):
                raise escaped(leaf.storage.trace if isinstance(leaf, Tracer) else leaf.trace)
        if claim := claim_on(filter(is_foreign_array, arguments.leaves)):
            return claim(self, args, kwargs)
        history = self.history(arguments)
        for plan in history.plans:
            if plan.is_confirmed and (result := plan.run(arguments.inputs)) is not MISS:
                if arguments.structure is None:
                    self._latest = plan.run
                else:
                    history.flatten = history.flatten or generate_flattening(arguments.structure)
                    self._latest_nested = history.flatten, plan.run
                return result
        if history.claim is not None:
            return history.claim(self, args, kwargs)
        if history.still_falls_back():
            count("fallback", f"{self.label}: {history.fallback}")
            return self.function(*args, **kwargs)
        return self._trace(arguments, history)

    def _trace(self, arguments: Arguments, history: History) -> Any:
        count("trace", f"{self.label}: {_why_trace(history)}")
        trace = Trace("numpy" if config.disabled() else self.backend, self.fastmath)
        trace.raises_early = history.raises_early
        plan = history.current_plan()
        try:
            with tracing(trace):
                ending = trace_call(
                    trace, self.function, self.transform, arguments, self.definition, self.conclude
                )
                result = ending.run()
        except Exception as error:
            if isinstance(trace.failure, Reroute):
                history.claim = trace.failure.claim
                return history.claim(self, arguments.args, arguments.kwargs)
            is_final = isinstance(error, MemoryError | MisplacedArray) or trace.recording.is_committed
            if not is_final and trace.retrace_reason is None and _adapt(error, trace, history):
                return self._trace(arguments, history)
            if is_final or not self.has_plain_form:
                raise
            problem = error
        else:
            self._remember(trace, plan, history, len(arguments.inputs))
            result = result if ending.deliver is None else ending.deliver(result)
            for message in trace.unreached:
                self._warn_once(message, UserWarning, message)
            return result
        return self._recover(problem, trace, arguments, history)

    def _remember(self, trace: Trace, plan: Plan | None, history: History, input_count: int) -> None:
        if history.disagreements > FORGIVEN_DISAGREEMENTS:
            return
        history.retrace_reason = trace.retrace_reason
        if trace.retrace_reason is not None:
            return
        steps, holds = trace.recording.steps, trace.environment.guards()
        self._latest, self._latest_nested = _no_plan, (_no_plan, _no_plan)
        if plan is None:
            if history.plans and not history.plans[0].is_confirmed:
                history.retrace_reason = "something that it reads from outside changes between calls"
            # Counted apart, so that states which alternate get confirmed and passing ones evict no good plan.
            waiting = [each for each in history.plans if not each.is_confirmed]
            confirmed = [each for each in history.plans if each.is_confirmed]
            kept = PLANS_PER_SIGNATURE - 1
            history.plans = [Plan(steps, holds, input_count), *waiting[:kept], *confirmed[:kept]]
        elif not plan.absorb(steps, holds):
            history.plans = []
            history.disagreements += 1
            history.retrace_reason = "two calls with the same inputs traced differently"
        elif plan.is_crowded:
            history.retrace_reason = f"Python's branches and sizes took over {MAX_PATHS} different paths"

    def _recover(self, error: Exception, trace: Trace, arguments: Arguments, history: History) -> Any:
        """The trace raised. The plain function gives NumPy's own error, or else the answer."""
        history.is_redefined = trace.environment.redefinition_check()
        refusal = trace.failure or (error if isinstance(error, TraceError) else None)
        if refusal is not None:
            if self.strict:
                raise refusal
            self._fall_back(str(refusal), History() if refusal is trace.failed_check else history)
            return self.function(*arguments.args, **arguments.kwargs)
        result = self.function(*arguments.args, **arguments.kwargs)
        message = self.describe_failure(error)
        if self.strict:
            raise TraceError(message) from error
        # A failed check that the function catches says nothing about the next call.
        self._fall_back(message, History() if error is trace.failed_check else history)
        return result

    def describe_failure(self, error: Exception) -> str:
        """The message for an error that the traced call raised and the plain function does not."""
        lines = [Source(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
        origin = next((line for line in reversed(lines) if not is_library_file(line.file)), self.definition)
        raised = f"{type(error).__name__}: {error}"
        inside = [line for line in lines if line.file.startswith(_COMPILER_FOLDERS)]
        if not inside:
            return describe_problem(origin, f"tracing raised {raised}")
        return describe_problem(
            origin,
            f"internal error in fusejit, at {inside[-1]}: {raised}",
            "This is a fault in fusejit, not in the function. Please report it.",
        )

    def _refuse_cycle(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        message = describe_problem(self.definition, "a list, dict or dataclass argument contains itself.")
        if self.strict:
            raise TraceError(message) from None
        self._fall_back(message, History())
        return self.function(*args, **kwargs)

    def _fall_back(self, cause: str, history: History) -> None:
        count("fallback", f"{self.label}: {cause}")
        note = (
            f"{self.label} runs as plain NumPy. In this call only, side effects such as print happen twice."
        )
        self._warn_once(cause.partition(": ")[0], FallbackWarning, f"{cause}\n{note}")
        history.fallback = cause

    def _warn_once(self, key: Hashable, category: type[Warning], message: str) -> None:
        if key not in self._warned:
            warnings.warn(message, category, stacklevel=_caller_level())
            self._warned.add(key)


def check_backend(backend: str | None) -> None:
    if backend is not None and backend not in BACKENDS:
        raise ValueError(f"backend must be None or one of {', '.join(map(repr, BACKENDS))}, not {backend!r}")


def _adapt(error: Exception, trace: Trace, history: History) -> bool:
    """Give up an economy that may have caused `error`. False if another trace would fare no better."""
    environment = trace.environment
    is_catchable = isinstance(trace.failed_check, np.linalg.LinAlgError) and environment.catches_errors
    if is_catchable and not history.raises_early:
        history.raises_early, history.plans = True, []
        return True
    # What compiled with an outside number as a constant must not fail once that number varies.
    return isinstance(error, TraceError | TypeError) and bool(environment.freeze_numbers())


def _why_trace(history: History) -> str:
    if history.retrace_reason is not None:
        return history.retrace_reason
    if not history.plans:
        return "new types or shapes of arguments"
    if (plan := history.current_plan()) is None:
        return "something that it reads from outside has changed"
    return "a new path" if plan.is_confirmed else "checking that the second call agrees"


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
