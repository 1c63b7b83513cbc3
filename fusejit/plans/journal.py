"""The effects that one call has made, so that none is made twice.

A plan makes its effects in order, and a later guard may still fail. The call is then traced, and
that trace finds the first effects here, with their results.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeVar, cast

from fusejit.ir import Array

T = TypeVar("T")


class Raised(NamedTuple):
    error: Exception


class Journal:
    __slots__ = ("outcomes", "position")

    def __init__(self) -> None:
        self.outcomes: list[object] = []
        self.position = 0

    @property
    def is_replaying(self) -> bool:
        return self.position < len(self.outcomes)

    def perform(self, effect: Callable[..., T], *arguments: object) -> T:
        if not self.is_replaying:
            try:
                self.outcomes.append(effect(*arguments))
            except Exception as error:
                self.outcomes.append(Raised(error))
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
