"""Whether tracing a function pays. It is decided from counts, so every run decides alike.

Costs and savings are in the unit of `plans/savings.py`.
"""

from __future__ import annotations

from fusejit.plans.savings import PER_OPERATION
from fusejit.transforms.history import NEW_SIGNATURE, Account, History

PER_TRACE = 500_000
PER_TRACED_OPERATION = 100_000
NEW_PROGRAM_FACTOR = 4  # a graph of new shapes goes through the compiler's passes too

# How many losing traces are evidence: if most calls make one, and at any rate.
ENOUGH_TRACES, ENOUGH_RARE_TRACES = 32, 256
LONG_TRACE, MOST_WEIGHT = 100_000_000, 4  # a trace counts once more for each LONG_TRACE that it costs
FIRST_RETRY, RETRY_FACTOR = 16, 8  # in plain calls of one signature
MOST_UNSEEN_CALLS = 15


class Ledger:
    """A function's traces since they last paid."""

    __slots__ = ("calls", "cost", "evidence", "is_losing", "last", "saving", "streak", "traces", "unseen")

    def __init__(self) -> None:
        self.calls = self.traces = self.evidence = self.cost = self.saving = 0
        self.last = Account(0, 0, 0, "")
        self.is_losing = False
        self.streak = 0  # of calls that have run plain
        self.unseen = 0  # the next calls, which run plain without a look at their arguments

    def enter(self, history: History, operations: int, saving: int, size: int, cause: str) -> None:
        """Take in a trace that has ended."""
        cost = PER_TRACE + PER_TRACED_OPERATION * operations
        cost *= NEW_PROGRAM_FACTOR if history.account is None else 1
        history.account = account = Account(cost, saving, size, history.retrace_reason or cause)
        if self.is_losing:
            return
        self.last = account
        self.traces += 1
        self.cost += cost
        self.saving += saving
        # A trace that leaves no plan is no investment.
        weight = min(1 + cost // LONG_TRACE, MOST_WEIGHT) * (1 if history.plans else 2)
        self.evidence += weight
        warm_calls = max(self.calls - self.traces, 0)
        if self.saving * (self.traces + warm_calls) >= self.cost * self.traces:
            self.calls = self.traces = self.evidence = self.cost = self.saving = 0
        else:
            self.is_losing = self.evidence >= (
                ENOUGH_TRACES if warm_calls < self.traces else ENOUGH_RARE_TRACES
            )

    def is_worth_tracing(self, history: History, size: int) -> bool:
        """Of a call that no plan fits, once tracing is losing. One that keeps coming gets another chance."""
        known = history.account or self.last
        saving = known.saving * (PER_OPERATION + size) // (PER_OPERATION + known.size)
        if saving >= known.cost or history.traces_allowed:
            history.traces_allowed = max(history.traces_allowed - 1, 0)
            return True
        self.unseen = min(self.streak // 4, MOST_UNSEEN_CALLS)
        self.streak += 1
        history.plain_calls += 1
        if history.plain_calls >= FIRST_RETRY * RETRY_FACTOR**history.retries:
            history.retries += 1
            history.traces_allowed = 2  # a plan needs two that agree
            self.streak = self.unseen = 0
        return False

    def complaint(self, label: str) -> tuple[str, str]:
        """The cause, and the way out."""
        cause = self.last.cause
        if cause == NEW_SIGNATURE:
            advice = "Pad the arrays to a few sizes, or pass them joined with an index of their groups."
        elif "path" in cause:
            advice = "Use np.where or fusejit.cond in place of `if`, and fixed sizes."
        else:
            advice = "Do that outside the function, and pass the values in as arrays or floats."
        return (
            f"{label} was traced in {self.traces} of its last {max(self.calls, self.traces)} calls, "
            f"which costs more than its kernels save. The cause: {cause}.",
            advice,
        )
