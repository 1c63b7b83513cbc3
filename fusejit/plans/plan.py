"""A plan: the traces of one signature, merged into a tree that branches at guards."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusejit.plans.codegen import Branch, Generated, generate
from fusejit.plans.steps import Constant, Expect, Holds, Run, Step

MAX_PATHS = 40


class Plan:
    """It runs only once a second trace has agreed with the first, which shows up most impure functions."""

    def __init__(self, steps: Sequence[Step], holds: Holds, input_count: int) -> None:
        self.root = Branch(steps, holds)
        self.input_count = input_count
        self.paths = 1
        self.is_confirmed = False
        self.is_crowded = False  # it had too many paths, and waits for one that comes twice in a row
        self._run: Generated | None = None

    @property
    def run(self) -> Generated:
        run = self._run
        if run is None:
            run = self._run = generate(self.root, self.input_count)
        return run

    @property
    def constant_bytes(self) -> int:
        """Of the arrays that were made while tracing."""
        steps = list(self.root.all_steps())
        constants = [
            part for step in steps for part in getattr(step, "arguments", ()) if type(part) is Constant
        ]
        arrays = {id(each.value): each.value.nbytes for each in constants if type(each.value) is np.ndarray}
        return sum(arrays.values()) + sum(step.segment.table_bytes for step in steps if isinstance(step, Run))

    def absorb(self, steps: Sequence[Step], holds: Holds, inputs: Sequence[object]) -> bool:
        """Add a trace. False if it departs from an earlier one anywhere but at a guard."""
        branch, position = self.root, 0
        for index, step in enumerate(steps):
            known = branch.steps[position]
            if step != known:
                if not (isinstance(step, Expect) and isinstance(known, Expect) and step.slot == known.slot):
                    return False
                forks = branch.forks.setdefault(position, [])
                forks[:] = [fork for fork in forks if fork.steps[0] != step or fork.holds(inputs) is not None]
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
