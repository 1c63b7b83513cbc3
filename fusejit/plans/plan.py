"""A plan: the traces of one signature, merged into a tree that branches at guards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fusejit.plans.codegen import Branch, generate
from fusejit.plans.steps import Expect, Step

MAX_PATHS = 40


class Plan:
    """It runs only once a second trace has agreed with the first, which shows up most impure functions."""

    def __init__(self, steps: Sequence[Step], holds: Callable[[], bool], input_count: int) -> None:
        self.root = Branch(steps, holds)
        self.input_count = input_count
        self.paths = 1
        self.is_confirmed = False
        self.is_crowded = False  # it had too many paths, and waits for one that comes twice in a row
        self._run: Callable[[Sequence[Any]], Any] | None = None

    @property
    def run(self) -> Callable[[Sequence[Any]], Any]:
        run = self._run
        if run is None:
            run = self._run = generate(self.root, self.input_count)
        return run

    def absorb(self, steps: Sequence[Step], holds: Callable[[], bool]) -> bool:
        """Add a trace. False if it departs from an earlier one anywhere but at a guard."""
        branch, position = self.root, 0
        for index, step in enumerate(steps):
            known = branch.steps[position]
            if step != known:
                if not (isinstance(step, Expect) and isinstance(known, Expect) and step.slot == known.slot):
                    return False
                forks = branch.forks.setdefault(position, [])
                forks[:] = [fork for fork in forks if fork.steps[0] != step or fork.holds()]
                taken = next((fork for fork in forks if fork.steps[0] == step), None)
                if taken is None:
                    self._graft(forks, Branch(steps[index:], holds), steps)
                    return True
                branch, position = taken, 0
            position += 1
        self.is_confirmed, self.is_crowded, self._run = True, False, None
        return True

    def _graft(self, forks: list[Branch], fork: Branch, whole: Sequence[Step]) -> None:
        self._run = None
        if self.is_crowded or self.paths >= MAX_PATHS:
            self.root, self.paths = Branch(whole, fork.holds), 1
            self.is_confirmed, self.is_crowded = False, True
        else:
            forks.append(fork)
            self.paths += 1
            self.is_confirmed = True
