"""Computing values in the middle of a trace, with the checks that are due by then."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusejit import ops
from fusejit.compiler.program import Options
from fusejit.errors import TraceError
from fusejit.ir import Value
from fusejit.ir.affine import row_major_strides
from fusejit.plans.recording import Recording, Slot, Unbound
from fusejit.tracing.memory import Memory
from fusejit.tracing.scopes import Check, Scopes, all_of


class Evaluator:
    def __init__(self, memory: Memory, backend: str | None, fastmath: bool) -> None:
        self.memory, self.backend, self.fastmath = memory, backend, fastmath
        self.recording: Recording = memory.recording
        self.scopes: Scopes = memory.scopes
        self.checks: list[Check] = []
        # A native loop runs for its checks alone, so its results are computed with whatever comes first.
        self.loop_results: list[Value] = []
        # These come from an earlier line than the running one, so no `except` there is meant for them.
        self.failed_check: Exception | None = None
        self.run_error: Exception | None = None

    @property
    def options(self) -> Options:
        device = self.memory.device
        backend = self.backend or ("cpu" if device is None else "cuda")
        return Options(backend, device is not None, self.fastmath, device or 0)

    def gate(self) -> Value:
        """Whether every check so far has passed, as the code being traced sees it."""
        checks: list[Check] = []
        for stretch in reversed(self.scopes.open):
            checks += stretch.checks
            if stretch.entry is not None:
                return all_of([stretch.entry, *[check.ok for check in checks]])
        return all_of([check.ok for check in (*checks, *self.checks)])

    def evaluate(self, values: Sequence[Value], *, with_held: bool | None = None) -> list[Slot]:
        """Compute `values` now. The arrays must not be written to."""
        computed = self.recording.computed
        missing = [value for value in values if value not in computed]
        # What the function still holds is computed too, or every later segment would start from the inputs.
        if with_held is None:
            with_held = bool(missing) and self.scopes.can_force
        held = self.memory.pending() if with_held else []
        due = [value for value in self.loop_results if value not in computed and (missing or self.checks)]
        outputs = list(dict.fromkeys([*missing, *[storage.value for storage in held], *due]))
        try:
            slots = self.run(outputs)
        except Unbound:
            innermost = self.scopes.open[-1].name if self.scopes.open else "a loop that has ended"
            raise TraceError(
                f"Python needs the value of an array that differs between runs of {innermost}.\n"
                "Use np.where or fusejit.cond in place of `if`, and fixed sizes."
            ) from None
        except Exception as error:
            self.run_error = error
            raise
        for output, slot in zip(outputs, slots, strict=True):
            computed[output] = slot, row_major_strides(output.shape)
        if due:
            self.loop_results = []
        if not self.scopes.open:
            # Cutting the graph here frees earlier segments' arrays. A gradient needs the whole of it.
            fresh = {output: self.recording.bind(*computed[output]) for output in outputs}
            for storage in held:
                storage.replace(fresh[storage.value])
        return [computed[value][0] for value in values]

    def run(self, outputs: Sequence[Value], *, dry: bool = False) -> list[Slot]:
        """Compute `outputs` as new arrays, and make the checks that are due."""
        self.memory.guard_overlap()
        checks, self.checks = self.checks, []
        if not checks:
            return self.recording.run(outputs, self.options, dry=dry) if outputs else []
        verdicts = ops.concatenate([ops.reshape(check.ok, (1,)) for check in checks], 0)
        try:
            *slots, each = self.recording.run([*outputs, verdicts], self.options, dry=dry)
        except Unbound:
            self.checks = checks
            raise
        if not dry and not self.recording.guard(_all_true, each):
            make_error = checks[int(np.argmin(each.content))].make_error
            assert make_error is not None  # effects are made where they are met
            self.failed_check = make_error()
            raise self.failed_check
        return slots

    def publish(self) -> None:
        """Bring outside memory up to date, for code that the trace cannot see into."""
        changed = [storage.value for storage in self.memory.changed()]
        self.evaluate(changed, with_held=not self.scopes.open)
        del changed  # old contents are copied only if something refers to them
        self.memory.write_back()


def _all_true(flags: np.ndarray) -> bool:
    return b"\0" not in flags.tobytes()
