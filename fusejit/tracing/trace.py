"""The state of one trace: its line in the user's code, its checks, and forcing a value."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from fusejit import ops
from fusejit.compiler.program import Options
from fusejit.errors import TraceError
from fusejit.ir import Array, Source, Value, current_source
from fusejit.ir.affine import row_major_strides
from fusejit.plans.recording import Recording, Slot, Unbound
from fusejit.tracing.scopes import Check, Region

if TYPE_CHECKING:
    from fusejit.tracing.storage import Storage

P = ParamSpec("P")
T = TypeVar("T")

MAX_OPERATIONS = 250_000
# A forced value of more bytes than this is unlikely to come again, so it is not worth a guard.
LARGEST_GUARD = 4096

_PACKAGES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(np.__file__))
_LIBRARIES = (*[folder + os.sep for folder in _PACKAGES], "<fusejit", contextlib.__file__, functools.__file__)

current: ContextVar[Trace | None] = ContextVar("current_trace", default=None)


class Trace:
    def __init__(self, backend: str | None, fastmath: bool) -> None:
        import fusejit.surface.functions

        self.backend = backend
        self.fastmath = fastmath
        self.recording = Recording()
        self.inputs = fusejit.tracing.inputs.Inputs(self)
        self.environment: Any = None
        self.regions: list[Region] = []
        self.checks: list[Check] = []
        self.live: WeakValueDictionary[int, Storage] = WeakValueDictionary()
        self.operations = 0
        self.order = 0  # how many differentiations enclose the code being traced
        self.is_open = True
        self.raises_early = False  # a LinAlgError comes at its own line, where the function can catch it
        self.is_rehearsal = False  # for a report: nothing is delivered
        self.blamed: Source | None = None
        self.failure: TraceError | None = None  # kept even if the user's code catches it
        self.failed_check: Exception | None = None
        self.run_error: Exception | None = None
        self.retrace_reason: str | None = None
        self.unreached: list[str] = []  # differentiated arguments that their loss does not depend on

    @property
    def on_device(self) -> bool:
        return self.inputs.device is not None

    @property
    def options(self) -> Options:
        backend = self.backend or ("cuda" if self.on_device else "cpu")
        return Options(backend, self.on_device, self.fastmath, self.inputs.device or 0)

    def raise_if_failed(self) -> None:
        """These come from tracing, or from an earlier line: no `except` of the user's is meant for them."""
        if error := self.failure or self.failed_check or self.run_error:
            raise error

    @property
    def can_force(self) -> bool:
        """Whether every value has contents in this call, unlike those of a loop body."""
        return all(region.differentiated for region in self.regions)

    def count_operation(self) -> None:
        self.operations += 1
        if self.operations > MAX_OPERATIONS:
            raise refuse(
                f"the function runs over {MAX_OPERATIONS:,} array operations, and tracing unrolls loops.",
                "Write the long loop with fusejit.scan or fusejit.while_loop.",
            )

    def substitute(self, item: Any) -> Any:
        """The stand-in for a function or an object, through which all that it reads is guarded."""
        return self.environment.substitute(item)

    def retrace_always(self, reason: str) -> None:
        self.retrace_reason = self.retrace_reason or reason

    def require(self, ok: Value, make_error: Callable[[], Exception]) -> None:
        """The call fails unless all of `ok` is true. Skipped on the device, where it would synchronise."""
        if self.on_device or ok.size == 0 or ops.constant_of(ok):
            return
        if self.raises_early and self.can_force and isinstance(error := make_error(), np.linalg.LinAlgError):
            if not self.force(ops.reduce(np.bitwise_and, ok)):
                raise error
            return
        conditional = [region for region in self.regions if region.conditional]
        checks = conditional[-1].checks if conditional else self.checks
        checks.append(Check(ops.reduce(np.bitwise_and, ok), make_error))

    @contextlib.contextmanager
    def region(
        self, name: str, *, conditional: bool = False, differentiated: bool = False
    ) -> Iterator[Region]:
        """Trace part of the function for a nested graph. See `Region`."""
        region = Region(name, conditional, differentiated)
        self.regions.append(region)
        self.order += differentiated
        try:
            yield region
        finally:
            self.order -= differentiated
            self.regions.pop()

    @contextlib.contextmanager
    def blaming(self, source: Source | None) -> Iterator[None]:
        """Refusals inside name `source`: no line of the function is running."""
        self.blamed = source
        try:
            yield
        finally:
            self.blamed = None

    def is_differentiated(self, value: Value) -> bool:
        """Whether a gradient that is being taken flows through `value`."""
        return any(region.differentiated and region.reaches(value) for region in self.regions)

    def force(self, value: Value, *, keep_gradient: bool = True, is_lasting: bool = False) -> Array:
        """Compute `value` now, as a NumPy array. The plan goes on only in calls with the same outcome."""
        if keep_gradient and self.is_differentiated(value):
            raise refuse(
                "a value that is being differentiated is turned into a plain number, which has no gradient.",
                "Keep it an array, or wrap it in fusejit.stop_gradient to treat it as a constant.",
            )
        if isinstance(value.op, ops.Const | ops.Table):
            return np.array(value.op.evaluate(np))
        for region in reversed(self.regions):
            if region.decide is not None and (answer := region.decide(value)) is not None:
                return answer
        slot = self._compute(value)
        if self.on_device:
            slot = self.recording.call(_on_host, slot)
        if value.nbytes > LARGEST_GUARD and not is_lasting:
            self.retrace_always(f"{user_line()}: Python needs the contents of a large array")
        else:
            self.recording.guard(np.ndarray.tobytes, slot)
        return np.array(slot.content)

    def _compute(self, value: Value) -> Slot:
        computed = self.recording.computed
        if value in computed and not self.checks:
            return computed[value][0]
        # What the function still holds is computed too, or every later segment would start from the inputs.
        held = [storage for storage in self.live.values() if storage.is_pending()] if self.can_force else []
        outputs = list(dict.fromkeys([value, *[storage.value for storage in held]]))
        try:
            slots = dict(zip(outputs, self.run(outputs), strict=True))
        except Unbound:
            raise refuse(
                f"Python needs the value of an array that differs between runs of {self._innermost()}.",
                "Use np.where or fusejit.cond in place of `if`, and fixed sizes.",
            ) from None
        except Exception as error:
            self.run_error = error
            raise
        for output, slot in slots.items():
            computed.setdefault(output, (slot, row_major_strides(output.shape)))
        if not self.regions:
            # Cutting the graph here frees earlier segments' arrays. A gradient needs the whole of it.
            fresh = {output: self.recording.bind(*computed[output]) for output in outputs}
            for storage in held:
                storage.replace(fresh[storage.value])
        return slots[value]

    def _innermost(self) -> str:
        return self.regions[-1].name if self.regions else "a loop that has ended"

    def run(self, outputs: Sequence[Value], *, dry: bool = False) -> list[Slot]:
        """Compute `outputs`, and make the checks that are due."""
        self.inputs.guard_overlap()
        checks, self.checks = self.checks, []
        if not checks:
            return self.recording.run(outputs, self.options, dry=dry) if outputs else []
        verdicts = ops.concatenate([ops.reshape(check.ok, (1,)) for check in checks], 0)
        all_ok = ops.reduce(np.bitwise_and, verdicts)
        try:
            *slots, passed = self.recording.run([*outputs, all_ok], self.options, dry=dry)
        except Unbound:
            self.checks = checks
            raise
        if not dry and not self.recording.guard(bool, passed):
            (each,) = self.recording.run([verdicts], self.options)
            self.failed_check = checks[int(np.argmin(each.content))].make_error()
            raise self.failed_check
        return slots

    def close(self) -> None:
        self.is_open = False
        self.recording.release()


def _on_host(array: Array) -> Array:
    return array if isinstance(array, np.ndarray) else array.get()


def current_trace() -> Trace | None:
    return current.get()


def active_trace() -> Trace:
    trace = current.get()
    if trace is None:
        raise escaped(None)
    return trace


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


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARIES)


def user_line() -> Source | None:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return None if frame is None else Source(frame.f_code.co_filename, frame.f_lineno)


def describe_problem(source: Source | None, cause: str, advice: str = "") -> str:
    if source is None:
        return f"{cause}\n{advice}".strip()
    text = linecache.getline(source.file, source.line).strip()
    return "\n".join(filter(None, [f"{source}: {cause}", text and f"    {text}", advice]))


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
