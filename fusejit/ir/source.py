"""Which of the user's lines the nodes being made come from."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Source(NamedTuple):
    """The user's line that an op came from."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class GradientSource(Source):
    """The line whose gradient an op computes. It equals that line, so only reports tell the two apart."""


current_source: ContextVar[Source | None] = ContextVar("current_source", default=None)


@contextmanager
def sourced(source: Source | None) -> Iterator[None]:
    """Attribute the nodes made inside to `source`."""
    token = current_source.set(source)
    try:
        yield
    finally:
        current_source.reset(token)
