"""What the calls of one function have shown: their plans, or why they have none."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from fusejit.plans.plan import MAX_PATHS, Plan
from fusejit.plans.steps import Holds, Step
from fusejit.tracing.nesting import Caution

PLANS_PER_SIGNATURE = 4  # for as many states of the globals and attributes that the function reads
FORGIVEN_DISAGREEMENTS = 1  # between two traces: a first call may fill a cache that later ones find
# Of arrays that were made while tracing. Past this, only the latest signatures keep their plans.
MOST_CONSTANT_BYTES = 16 << 20
SIGNATURES_ALWAYS_KEPT = 2
NEW_SIGNATURE = "new types or shapes of arguments"


class Account(NamedTuple):
    """What one trace has cost, and what its kernels save in a call."""

    cost: int
    saving: int
    size: int  # of the arguments, in elements
    cause: str


@dataclass(eq=False)
class History:
    """Of the calls with one signature."""

    plans: list[Plan] = field(default_factory=list)
    fallback: str | None = None
    definitions: Holds | None = None  # whether the code that fell back is still the same
    retrace_reason: str | None = None
    disagreements: int = 0
    early_errors: tuple[type[Exception], ...] = ()
    hosted_calls: frozenset[Hashable] = frozenset()  # of libraries whose source does not trace
    caution: Caution = field(default_factory=Caution)
    claim: Callable[..., object] | None = None
    flatten: Callable[[Sequence[object]], Sequence[object]] | None = None
    account: Account | None = None  # of the latest trace
    # Since tracing the function stopped paying.
    plain_calls: int = 0
    retries: int = 0
    traces_allowed: int = 0

    def current_plan(self, inputs: Sequence[object]) -> Plan | None:
        return next((plan for plan in self.plans if plan.root.holds(inputs) is not None), None)

    def still_falls_back(self, inputs: Sequence[object]) -> bool:
        if self.definitions is not None and self.definitions(inputs) is None:
            self.fallback = self.definitions = None
        return self.fallback is not None

    def why_trace(self, plan: Plan | None) -> str:
        """`plan` is the current one."""
        if self.retrace_reason is not None:
            return self.retrace_reason
        if not self.plans:
            return NEW_SIGNATURE
        if plan is None:
            return "something that it reads from outside has changed"
        return "a new path" if plan.is_confirmed else "checking that the second call agrees"

    @property
    def keeps_plans(self) -> bool:
        return self.disagreements <= FORGIVEN_DISAGREEMENTS

    def add(self, plan: Plan | None, steps: Sequence[Step], holds: Holds, inputs: Sequence[object]) -> None:
        """Take in a trace. `plan` was the current one when it began."""
        self.retrace_reason = None
        if plan is None:
            if self.plans and not self.plans[0].is_confirmed:
                self.retrace_reason = "something that it reads from outside changes between calls"
            # Counted apart, so that states which alternate get confirmed and passing ones evict no good plan.
            waiting = [each for each in self.plans if not each.is_confirmed]
            confirmed = [each for each in self.plans if each.is_confirmed]
            kept = PLANS_PER_SIGNATURE - 1
            self.plans = [Plan(steps, holds, len(inputs)), *waiting[:kept], *confirmed[:kept]]
        elif not plan.absorb(steps, holds, inputs):
            self.plans = []
            self.disagreements += 1
            self.retrace_reason = "two calls with the same inputs traced differently"
        elif plan.is_crowded:
            self.retrace_reason = f"Python's branches and sizes took over {MAX_PATHS} different paths"


def within_budget(sizes: Sequence[tuple[History, int]], latest: History) -> list[tuple[History, int]]:
    """Drop the plans that hold too many constants. `sizes` is what this gave last time, newest first."""
    nbytes = sum(plan.constant_bytes for plan in latest.plans)
    kept, total = [(latest, nbytes)] * bool(nbytes), nbytes
    for history, size in sizes:
        if history is not latest:
            total += size
            if total <= MOST_CONSTANT_BYTES or len(kept) < SIGNATURES_ALWAYS_KEPT:
                kept.append((history, size))
            else:
                history.plans = []
    return kept
