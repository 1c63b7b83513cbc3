"""The f-strings among the arguments of `print` or a logger, which are filled in anew in every call.

Anywhere else the text of a traced value is real, and the plan is guarded on that value.
"""

from __future__ import annotations

from types import CodeType, FrameType
from typing import NamedTuple

from fusejit.tracing.locations import user_frame

_MARK = "\0fusejit\0"


class CallSpan(NamedTuple):
    """The instructions that compute the arguments of one call."""

    code: CodeType
    offsets: range
    fields: frozenset[int]  # of those that format a value, and whose text goes nowhere but into that call


class Template(NamedTuple):
    pieces: list[str | tuple[object, str]]  # literal text, or a value and its format


class Texts:
    def __init__(self) -> None:
        self.spans: dict[int, CallSpan] = {}  # by the id of the frame that is about to make the call
        self._fields: dict[str, tuple[object, str]] = {}
        self._count = 0

    def _span(self, frame: FrameType | None) -> CallSpan | None:
        span = self.spans.get(id(frame))
        return (
            span if frame and span and span.code is frame.f_code and frame.f_lasti in span.offsets else None
        )

    def is_in_message(self) -> bool:
        return bool(self.spans) and self._span(user_frame()) is not None

    def is_field(self, frame: FrameType) -> bool:
        span = self._span(frame)
        return span is not None and frame.f_lasti in span.fields

    def field(self, value: object, spec: str) -> str:
        """A token that only `template` will see."""
        self._count += 1
        self._fields[str(self._count)] = value, spec
        return f"{_MARK}{self._count}{_MARK}"

    def template(self, argument: object) -> object:
        if type(argument) is not str or _MARK not in argument or not self._fields:
            return argument
        pieces = argument.split(_MARK)
        return Template([self._fields.pop(piece) if k % 2 else piece for k, piece in enumerate(pieces)])


def filled_in(argument: object) -> object:
    if type(argument) is not Template:
        return argument
    return "".join(piece if isinstance(piece, str) else format(*piece) for piece in argument.pieces)
