"""Kernels whose rows are a few vectors long."""

from __future__ import annotations

from dataclasses import replace

from fusejit.backends.cpu.along import AlongRows
from fusejit.backends.cpu.control import count
from fusejit.backends.cpu.nest import Span
from fusejit.backends.cpu.schedule import BATCH, SHORT_ROW
from fusejit.backends.cpu.scope import ScalarScope, ScratchArray, VectorScope
from fusejit.ir import DType
from fusejit.lanes import apply_function
from fusejit.lanes.language import Lane
from fusejit.lowering.arithmetic import lane_dtype
from fusejit.lowering.kernel import Code

ARITHMETIC = (Code.CALL, Code.POWER, Code.CAST)


class ShortRows(AlongRows):
    """As many rows at a time as a vector has lanes.

    Each sweep runs over all of them, so none waits for the last. Between sweeps the lanes run across the
    rows: their totals are folded together, and what each row computes from them is one vector's work.
    """

    def fold_of(self, reduction: int) -> tuple[str, DType]:
        """So few terms need no wider total."""
        instruction = self.kernel.code[reduction]
        return instruction.detail, lane_dtype(instruction.dtype)

    def all_rows(self, uniform: ScalarScope) -> None:
        kernel, down = self.kernel, self.outer_rows[-1]
        self.start_task(BATCH * SHORT_ROW)
        turned = replace(self.frame, kernel=replace(kernel, vector=down))
        with self.batches(self.narrow.width) as batch:
            corner = self.placed(uniform, self.outer_rows, batch.start)
            first = corner.known.pop(down)
            corner.hoist(self.wanted, kernel.row_axes & ~(1 << down), 0)
            real = self.first_lanes(batch.stop - batch.start)
            across = VectorScope(
                ScalarScope(turned, self.scalars, corner.known), self.narrow, first, real, False
            )
            for number in range(len(kernel.sweeps)):
                self.sweep_batch(corner, across, batch, number)
            across.compute_all(number for store in kernel.row_stores for number in store.reads)
            across.write(kernel.row_stores)

    def sweep_batch(self, corner: ScalarScope, across: VectorScope, batch: Span, number: int) -> None:
        kernel, side = self.kernel, self.narrow.width
        sweep = kernel.sweeps[number]
        wanted = kernel.sweep_reads(sweep)
        row_values = [
            k
            for k in kernel.cone(wanted, corner.known)
            if kernel.code[k].code in (*ARITHMETIC, Code.REDUCE)
            and not kernel.dependence[k] & kernel.swept_axes
        ]
        across.compute_all(row_values)
        # Those that no row reads cost nothing: LLVM drops a stack slot that is only written.
        handed = {k: ScratchArray(self.scalars, kernel.code[k].dtype, side) for k in row_values}
        for k, scratch in handed.items():
            scratch.put(self.narrow, across.value(k))
        totals = {r: ScratchArray(self.scalars, kernel.code[r].dtype, side * side) for r in sweep.reductions}
        with count(self.scalars, self.zero, batch.stop - batch.start) as slot:
            scope = corner.nested()
            scope.known[self.outer_rows[-1]] = across.position + slot
            scope.known |= {k: scratch.get(self.scalars, slot) for k, scratch in handed.items()}
            scope.hoist(wanted, kernel.row_axes, number)
            self.kept_start = slot * SHORT_ROW
            self.frame.across_started = self.rows.start < batch.start + slot
            for reduction, total in self.sweep(scope, number).items():
                totals[reduction].put(self.narrow, total, slot * side)
        assert across.active is not None
        for reduction, scratch in totals.items():
            rows = [scratch.get(self.narrow, k * side) for k in range(side)]
            total = self.fold_each(kernel.code[reduction].detail, rows)
            across.known[reduction] = across.active.select(total, total.like(0))

    def fold_each(self, kind: str, vectors: list[Lane]) -> Lane:
        """Lane k of the result folds vector k."""
        lanes = self.narrow
        while len(vectors) > 1:
            vectors = [
                apply_function(kind, [lanes.shuffle(range(k, 2 * lanes.width, 2), *pair) for k in (0, 1)])
                for pair in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]

    def prefetch(self, step: VectorScope, sweep: int) -> None:
        if sweep == len(self.kernel.sweeps) // 2:
            step.prefetch_rows(self.outer_rows[-1], 2 * BATCH)
