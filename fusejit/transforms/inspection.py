"""What a call would run, found without changing its arguments and without a GPU."""

from __future__ import annotations

import types
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

from fusejit.capture.calls import Arguments, TracedCall
from fusejit.compiler.program import Options
from fusejit.errors import TraceError
from fusejit.plans.journal import Journal
from fusejit.plans.steps import Run, Segment, Step
from fusejit.transforms.dispatch import Compiled, check_backend
from fusejit.transforms.failures import grows_cautious
from fusejit.transforms.pullbacks import Pullback


@dataclass
class Inspection:
    """`segments` run in order, with a guard between each and the next; each has `.graph` and `.program`."""

    name: str
    backend: str
    segments: list[Segment] = field(default_factory=list)
    saved: tuple[Any, ...] = ()  # the arrays that a pullback holds
    fallback: str | None = None
    retrace_reason: str | None = None
    steps: list[Step] = field(default_factory=list)  # the host's, whose first slots hold the arguments
    unrolled: list[str] = field(default_factory=list)  # why each loop that could not be rolled was not


def inspect_call(
    function: Any, args: tuple[object, ...], kwargs: dict[str, object], backend: str | None = None
) -> Inspection:
    """`function` is plain, jitted, a gradient or a pullback."""
    check_backend(backend)
    saved: tuple[Any, ...] = ()
    if isinstance(function, types.MethodType) and isinstance(function.__func__, Compiled):
        function, args = function.__func__, (function.__self__, *args)
    if isinstance(function, Pullback):
        saved = function.saved
        function, args, kwargs = function.backward, function.backward_arguments(*args, **kwargs), {}
    compiled = function if isinstance(function, Compiled) else Compiled(function)
    arguments, backend = Arguments(args, kwargs), backend or compiled.backend

    return _rehearsed(compiled, arguments, backend, saved, compiled.history(arguments).hosted_calls)


def _rehearsed(
    compiled: Compiled,
    arguments: Arguments,
    backend: str | None,
    saved: tuple[object, ...],
    hosted_calls: frozenset[Hashable],
) -> Inspection:
    # Values that Python forces are computed wherever the arrays are.
    call = TracedCall(
        "numpy" if backend == "numpy" else None, compiled.fastmath, Journal(), compiled.definition
    )
    trace = call.trace
    trace.is_rehearsal = call.environment.generators.is_kept = True
    call.environment.hosted_calls = hosted_calls
    trace.rolling.caution = compiled.history(arguments).caution
    trace.rolling.planned_backend = backend
    trace.may_give_up = compiled.has_plain_form and not compiled.strict
    try:
        with call.current():
            call.ending(call.call(compiled.function, compiled.transform, arguments)).rehearse()
    except Exception as error:
        if grows_cautious(error, trace, trace.rolling.caution, compiled.has_plain_form):
            call.environment.generators.rewind()
            return _rehearsed(compiled, arguments, backend, saved, hosted_calls)
        if (given_up := call.environment.given_up) is not None:
            call.environment.generators.rewind()
            return _rehearsed(compiled, arguments, backend, saved, hosted_calls | {given_up[0]})
        refusal = trace.failure or (error if isinstance(error, TraceError) else None)
        # Any other error is the function's own, unless a call has shown that the plain function runs.
        cause = str(refusal) if refusal else compiled.history(arguments).fallback
        if cause is None or not compiled.has_plain_form:
            raise
        return Inspection(compiled.label, backend or "cpu", fallback=cause)
    finally:
        call.environment.generators.rewind()
        call.close()
    backend = backend or trace.options.backend
    # The emulator's programs hold the kernels that a GPU would run, and ask for no device.
    planned = "cuda-emulator" if backend == "cuda" and not trace.on_device else backend
    options = Options(planned, trace.on_device, compiled.fastmath)
    traced = [step.segment for step in trace.recording.steps if isinstance(step, Run)]
    segments = [Segment(each.graph, each.strides, options, each.overwrite) for each in traced]
    reason = trace.retrace_reason or compiled.history(arguments).retrace_reason
    return Inspection(
        compiled.label,
        backend,
        segments,
        saved,
        retrace_reason=reason,
        steps=trace.recording.steps,
        unrolled=list((trace.rolling.caution.unrolled | trace.rolling.refusals).values()),
    )
