"""Kernels whose lanes run along a row."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusejit.backends.cpu.control import StackVariable, branch, count
from fusejit.backends.cpu.memory import Lanes
from fusejit.backends.cpu.nest import TaskNest
from fusejit.backends.cpu.schedule import kept_row_length
from fusejit.backends.cpu.scope import ScalarScope, ScratchArray, VectorScope
from fusejit.lanes import apply_function
from fusejit.lanes.language import Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, neutral, to_memory


def fold_to(width: int, kind: str, lane: Lane) -> Lane:
    while isinstance(lanes := lane.emitter, Lanes) and lanes.width > width:
        lane = apply_function(kind, lanes.halves(lane))
    return lane


class AlongRows(TaskNest):
    """One row at a time. Its reductions end as scalars, and dear values are kept between sweeps."""

    def all_rows(self, uniform: ScalarScope) -> None:
        kernel = self.kernel
        self.start_task(kept_row_length(kernel, self.variant.kept) + self.wide.width)
        with self.over(uniform, self.outer_rows, self.rows) as (scope, row):
            for number in range(len(kernel.sweeps) + 1):
                self.stage(scope, row, number)

    def start_task(self, kept_length: int) -> None:
        kernel = self.kernel
        self.kept = {
            k: ScratchArray(self.scalars, kernel.code[k].dtype, kept_length) for k in self.variant.kept
        }
        self.filled: set[int] = set()
        self.kept_start = self.zero
        self.frame.across_offset = self.row_block * self.extent(range(kernel.parallel, kernel.rank))

    def stage(self, scope: ScalarScope, row: Lane, number: int) -> None:
        """One sweep of a row, or after the last sweep the stores of its own values."""
        kernel = self.kernel
        if number == len(kernel.sweeps):
            with self.in_phase(number):
                scope.hoist(self.wanted, kernel.row_axes, number)
                scope.write(kernel.row_stores)
            return
        scope.hoist(self.wanted, kernel.row_axes, number)
        self.frame.across_started = self.rows.start < row
        results = {
            r: StackVariable(neutral(self.scalars, *self.fold_of(r)))
            for r in kernel.sweeps[number].reductions
        }
        with self.in_phase(number):
            for reduction, lanes in self.sweep(scope, number).items():
                total = fold_to(1, kernel.code[reduction].detail, lanes)
                results[reduction].set(total)
                if self.variant.split:
                    raw = to_memory(total, total.dtype)
                    self.scalars.store(self.partial(reduction, self.split, row, raw.dtype), raw)
        if self.variant.split and results:
            with branch(self.scalars, self.phase > number):
                self.fold_partials(results, row)
        scope.known |= {r: total.get().convert(kernel.code[r].dtype) for r, total in results.items()}

    def fold_partials(self, results: dict[int, StackVariable], row: Lane) -> None:
        with count(self.scalars, self.zero, self.splits) as split:
            for reduction, total in results.items():
                kind, dtype = self.fold_of(reduction)
                raw = self.scalars.load(
                    self.partial(reduction, split, row, memory_dtype(dtype)), memory_dtype(dtype)
                )
                total.set(apply_function(kind, [total.get(), from_memory(raw, dtype)]))

    def prefetch(self, step: VectorScope, sweep: int) -> None:
        if sweep == 1 and step.interior and self.outer_rows and not self.variant.split:
            step.prefetch_rows(self.outer_rows[-1], 1)

    def sweep(self, scope: ScalarScope, number: int) -> dict[int, Lane]:
        """Gives each reduction as a vector, whose lanes are yet to be folded."""
        kernel = self.kernel
        sweep = kernel.sweeps[number]
        wanted = kernel.sweep_reads(sweep)
        totals = {r: StackVariable(neutral(self.narrow, *self.fold_of(r))) for r in sweep.reductions}
        running: dict[int, StackVariable] = {}

        def fold_in(totals: dict[int, StackVariable], reduction: int, term: Lane) -> None:
            total = totals[reduction].get()
            term = Lane(total.emitter, term.dtype, term.text).convert(total.dtype)
            totals[reduction].set(apply_function(kernel.code[reduction].detail, [total, term]))

        @contextmanager
        def block() -> Iterator[None]:
            running.update(
                {
                    r: StackVariable(neutral(self.wide, kernel.code[r].detail, kernel.code[r].dtype))
                    for r in totals
                }
            )
            yield
            for reduction, total in running.items():
                fold_in(
                    totals, reduction, fold_to(self.narrow.width, kernel.code[reduction].detail, total.get())
                )

        def body(step: VectorScope) -> None:
            slot = self.kept_start + step.position
            step.known |= {k: self.kept[k].get(step.lanes, slot) for k in self.filled}
            self.prefetch(step, number)
            step.compute_all(wanted)
            for k in fresh:
                self.kept[k].put(step.lanes, step.known[k], slot)
            for reduction in sweep.reductions:
                term = step.value(kernel.code[reduction].args[0])
                if step.active is not None:
                    term = step.active.select(
                        term, neutral(step.lanes, kernel.code[reduction].detail, term.dtype)
                    )
                fold_in(running if step.interior else totals, reduction, term)
            step.write(sweep.stores)

        fresh = [k for k in kernel.cone(wanted, self.filled) if k in self.kept]
        with self.over(scope, self.outer_swept, self.steps) as (inner, _):
            inner.hoist(wanted, ~kernel.vector_axes, number)
            self.vector_loop(inner, body, block if totals else None, brief=self.variant.short)
        self.filled.update(fresh)
        return {r: total.get() for r, total in totals.items()}
