"""What to make of a trace that has raised."""

from __future__ import annotations

import os
import re
import traceback
from typing import NamedTuple

import numpy as np

from fusejit import config
from fusejit.capture.calls import TracedCall
from fusejit.errors import TraceError
from fusejit.ir import Source
from fusejit.tracing.locations import describe_problem, is_users
from fusejit.tracing.nesting import Caution, ClippedSlice, Doubt, RaisedInLoop
from fusejit.tracing.operand import Operand
from fusejit.tracing.storage import SHARED
from fusejit.tracing.trace import Trace
from fusejit.tracing.traps import Suspicion
from fusejit.transforms.history import History

_COMPILER_FOLDERS = tuple(
    os.path.join(os.path.dirname(config.__file__), folder, "")
    for folder in ("passes", "fusion", "lanes", "lowering", "backends", "compiler")
)
DRAW_IN_SCAN = re.compile("the body of scan is traced once .* draws random numbers")


class Failure(NamedTuple):
    """It holds no exception, whose traceback would keep the call's arguments alive."""

    cause: str | None  # why the plain function is run, should that return. None if it is run only to raise.
    is_refusal: bool
    is_passing: bool  # it says nothing about the next call


def failure_of(error: Exception, call: TracedCall) -> Failure:
    trace = call.trace
    refusal = trace.failure or (error if isinstance(error, TraceError) else None)
    failed_check = trace.evaluator.failed_check
    if (isinstance(failed_check, Suspicion) and refusal is None) or isinstance(failed_check, RaisedInLoop):
        return Failure(None, False, True)
    cause = describe_failure(error, call.definition) if refusal is None else str(refusal)
    return Failure(cause, refusal is not None, (refusal or error) is failed_check)


def describe_failure(error: Exception, definition: Source | None) -> str:
    """The message for an error that the traced call raised and the plain function does not."""
    lines = [Source(frame.f_code.co_filename, n) for frame, n in traceback.walk_tb(error.__traceback__)]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own = [line for line, frame in zip(lines, frames, strict=True) if is_users(frame)]
    origin = own[-1] if own else definition
    raised = f"{type(error).__name__}: {error}"
    inside = [line for line in lines if line.file.startswith(_COMPILER_FOLDERS)]
    if not inside and is_about_a_stand_in(error):
        return describe_problem(
            origin,
            "a traced value is handed to code that takes only real numbers and arrays.",
            "Make that call outside the function. For a gradient, wrap it in fusejit.custom_vjp.",
        )
    if not inside:
        return describe_problem(origin, f"tracing raised {raised}")
    return describe_problem(
        origin,
        f"internal error in fusejit, at {inside[-1]}: {raised}",
        "This is a fault in fusejit, not in the function. Please report it.",
    )


def is_about_a_stand_in(error: Exception) -> bool:
    """Whether its text has the name of a class that the user has never seen, or C code has lost its way."""
    kinds, words = [Operand], set(re.findall(r"\w+", str(error)))
    for kind in kinds:
        kinds.extend(kind.__subclasses__())
    is_named = any(kind.__name__ in words for kind in kinds if kind.__name__ not in ("Number", "Named"))
    return isinstance(error, SystemError) or (isinstance(error, TypeError | AttributeError) and is_named)


def grows_cautious(error: Exception, trace: Trace, caution: Caution, may_run_plain: bool) -> bool:
    """Whether a rolled loop may be to blame, and there is a more careful way to trace it."""
    rolling, failed = trace.rolling, trace.evaluator.failed_check
    if rolling.spoiler is not None and rolling.spoiler[0] not in caution.unrolled:
        caution.unrolled.update([rolling.spoiler])
    elif not caution.steps_scans and DRAW_IN_SCAN.search(str(trace.failure or error)):
        caution.steps_scans = True
    elif not rolling.has_rolled or caution.never_rolls:
        return False
    elif isinstance(failed, ClippedSlice) and not caution.clips_slices:
        caution.clips_slices = True
    elif failed is not None:
        is_real = isinstance(failed, RaisedInLoop) or not isinstance(failed, Doubt)
        if caution.checks_at_once or (is_real and may_run_plain):
            return False
        caution.checks_at_once = True
    elif isinstance(error, TraceError) and SHARED in str(error):
        caution.never_rolls = True
    else:
        return False
    return True


def adapt(error: Exception, call: TracedCall, history: History, has_plain_form: bool) -> bool:
    """Give up an economy that may have caused `error`. False if another trace would fare no better."""
    environment, failed_check = call.environment, call.trace.evaluator.failed_check
    if grows_cautious(error, call.trace, history.caution, has_plain_form and not environment.catches_errors):
        history.plans = []
        return True
    if isinstance(failed_check, Suspicion):
        is_early = not has_plain_form  # else the plain function shows what NumPy does
    else:
        is_expected = isinstance(failed_check, np.linalg.LinAlgError) or not has_plain_form
        is_early = is_expected and environment.catches_errors and not isinstance(failed_check, TraceError)
    if failed_check is not None and is_early and not isinstance(failed_check, history.early_errors):
        history.early_errors, history.plans = (*history.early_errors, type(failed_check)), []
        return True
    # What compiled with an outside number as a constant must not fail once that number varies.
    return isinstance(error, TraceError | TypeError) and environment.freeze_numbers()
