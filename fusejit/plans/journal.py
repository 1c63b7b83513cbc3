"""The effects that one call has made, so that none is made twice.

A plan makes its effects in order, and a later guard may still fail. The call is then traced, and
that trace finds the first effects here, with their results.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple, TypeVar, cast

from fusejit.backends.cpu.generators import same_state
from fusejit.ir import Array

T = TypeVar("T")


class Raised(NamedTuple):
    error: Exception


@dataclass
class StreamMark:
    """The state of a generator before or after a rolled loop. Another try at the call may unroll it."""

    state: Array
    is_end: bool
    is_void: bool = False  # another thread has drawn meanwhile, so the loop's draws do not count


class Journal:
    __slots__ = ("is_inserting", "outcomes", "position", "stretches")

    def __init__(self) -> None:
        self.outcomes: list[object] = []
        self.position = 0
        self.is_inserting = False
        self.stretches: tuple[list[Array], ...] = ()  # from one state to another, of draws to make again

    @property
    def is_at_mark(self) -> bool:
        while self.position < len(self.outcomes) and type(mark := self.outcomes[self.position]) is StreamMark:
            if not mark.is_void:
                return True
            del self.outcomes[self.position]
        return False

    @property
    def is_replaying(self) -> bool:
        """Whether the next effect has been made, supposing that it is not a rolled loop's."""
        while self.is_at_mark:
            start = cast(StreamMark, self.outcomes.pop(self.position))
            later = [
                (k, x) for k, x in enumerate(self.outcomes) if k >= self.position and type(x) is StreamMark
            ]
            if later and later[0][1].is_end:
                self.stretches += ([start.state, cast(StreamMark, self.outcomes.pop(later[0][0])).state],)
        return self.position < len(self.outcomes) and not self.is_inserting

    def drawn_already(self) -> list[Array] | None:
        """The states between which the next draw lies, if a rolled loop has made it."""
        _ = self.is_replaying
        self.stretches = tuple(each for each in self.stretches if not same_state(*each))
        return self.stretches[0] if self.stretches else None

    @contextmanager
    def inserting(self) -> Iterator[None]:
        self.is_inserting = True
        try:
            yield
        finally:
            self.is_inserting = False

    def perform(self, effect: Callable[..., T], *arguments: object) -> T:
        if not ((hasattr(effect, "makes_marks") and self.is_at_mark) or self.is_replaying):
            try:
                self.outcomes.insert(self.position, effect(*arguments))
            except Exception as error:
                self.outcomes.insert(self.position, Raised(error))
        outcome = self.outcomes[self.position]
        self.position += 1
        if type(outcome) is Raised:
            raise outcome.error
        return cast(T, outcome)

    def running(self, program: Callable[..., Sequence[Array]], *arrays: Array) -> Sequence[Array]:
        """Run a program whose loops or branches have effects."""
        token = running_journal.set(self)
        try:
            return program(*arrays)
        finally:
            running_journal.reset(token)

    def forget(self) -> None:
        """The call can no longer start again."""
        del self.outcomes[: self.position]
        self.position = 0


running_journal: ContextVar[Journal] = ContextVar("running_journal")


class Diverged(BaseException):
    """A plan met a call that it does not cover, after it had made an effect."""

    def __init__(self, journal: Journal) -> None:
        self.journal = journal
