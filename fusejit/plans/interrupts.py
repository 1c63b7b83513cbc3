"""Telling an exception that a signal handler raised from one of the code that was running."""

from __future__ import annotations

import signal
import traceback
from itertools import pairwise
from types import FrameType


def is_interrupt(error: BaseException) -> bool:
    """Such an exception says nothing about the function, and would not come again in a second attempt."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    installed = [getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()]
    return any(
        callee.f_code in installed or _is_called_as_handler(callee, caller)
        for caller, callee in pairwise(frames)
    )


def _is_called_as_handler(callee: FrameType, caller: FrameType) -> bool:
    """With a signal's number and the interrupted frame. The handler may have been uninstalled since."""
    code = callee.f_code
    given = [callee.f_locals.get(name) for name in code.co_varnames[: code.co_argcount + 1]]
    given += [part for rest in given if type(rest) is tuple for part in rest[-2:]]
    return any(type(number) is int and frame is caller for number, frame in pairwise(given))
