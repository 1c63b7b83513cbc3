"""Finding the user's line among the frames that are running."""

from __future__ import annotations

import contextlib
import functools
import linecache
import os
import sys
from contextvars import ContextVar
from types import FrameType

import numpy as np

from fusejit.ir import Source

_PACKAGES = (os.path.dirname(os.path.dirname(__file__)), os.path.dirname(np.__file__))
_LIBRARIES = (*[folder + os.sep for folder in _PACKAGES], "<fusejit", contextlib.__file__, functools.__file__)
_NUMERIC = ("scipy.", "skimage.", "sklearn.", "statsmodels.", "statistics.")

# The user's line that has called the library whose source is being traced.
entered_from: ContextVar[Source | None] = ContextVar("entered_from", default=None)


def is_library_file(path: str) -> bool:
    return path.startswith(_LIBRARIES)


def user_frame(frame: FrameType | None = None) -> FrameType | None:
    """The innermost one, from `frame` or else from the caller outwards."""
    frame = frame or sys._getframe(1)
    while frame is not None and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def is_users(frame: FrameType) -> bool:
    """Whether its line is one to show in a message."""
    name = frame.f_globals.get("__name__")
    return not (
        is_library_file(frame.f_code.co_filename) or (type(name) is str and f"{name}.".startswith(_NUMERIC))
    )


def user_line() -> Source | None:
    if (line := entered_from.get()) is not None:
        return line
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and not is_users(frame):
        frame = frame.f_back
    return None if frame is None else Source(frame.f_code.co_filename, frame.f_lineno)


def describe_problem(source: Source | None, cause: str, advice: str = "") -> str:
    if source is None:
        return f"{cause}\n{advice}".strip()
    text = linecache.getline(source.file, source.line).strip()
    return "\n".join(filter(None, [f"{source}: {cause}", text and f"    {text}", advice]))
