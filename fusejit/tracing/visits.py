"""A stay in a library's own Python, and how long it is worth going on with."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from fusejit.ir import Value, mark

# Past these, the source is an algorithm that loops in Python, and a host call serves better.
MOST_OPERATIONS = 1000
MOST_DECISIONS = 16


@dataclass
class Visit:
    """It begins at the user's call of a library function. Giving it up makes that call a host call."""

    name: str
    key: Hashable
    is_needed: bool  # a host call would lose a gradient, or cannot be made here
    is_in_rule: bool  # a rule has made the call, and its own operation falls to the host instead
    is_revocable: bool
    first_operation: int
    recurs: Callable[[Value], bool]  # whether a value is likely to be the same in the next call
    decisions: int = 0
    since: int = field(default_factory=mark)

    @property
    def is_choosy(self) -> bool:
        """Whether only a source that becomes kernels is worth it."""
        return self.is_in_rule or not self.is_needed

    def objection_to_forcing(self, value: Value) -> str | None:
        self.decisions += 1
        if self.decisions > MOST_DECISIONS:
            return "it branches on many values"
        is_decision = value.size == 1 and value.dtype == bool
        return None if is_decision or self.recurs(value) else "it needs the numbers in an array"

    def is_overlong(self, operations: int) -> bool:
        return operations - self.first_operation > MOST_OPERATIONS
