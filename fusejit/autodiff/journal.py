"""The graphs that a differentiation passes through, kept only while a report asks for them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fusejit.ir import Graph

_entries: ContextVar[list[tuple[str, Graph]] | None] = ContextVar("journal", default=None)


def is_kept() -> bool:
    return _entries.get() is not None


def note(stage: str, graph: Graph) -> None:
    if (entries := _entries.get()) is not None:
        entries.append((stage, graph))


@contextmanager
def keeping() -> Iterator[list[tuple[str, Graph]]]:
    entries: list[tuple[str, Graph]] = []
    token = _entries.set(entries)
    try:
        yield entries
    finally:
        _entries.reset(token)
