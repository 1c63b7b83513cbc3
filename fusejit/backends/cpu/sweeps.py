"""The two ways to run a kernel's sweeps: lanes along a row, or lanes across rows."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from fusejit.backends.cpu.control import Variable, branch, count
from fusejit.backends.cpu.memory import Lanes
from fusejit.backends.cpu.nest import Nest
from fusejit.backends.cpu.schedule import Variant, kept_row_length, tile_length
from fusejit.backends.cpu.scope import Scope, Scratch, VectorScope
from fusejit.backends.cpu.target import Target
from fusejit.ir import DType
from fusejit.loops.arithmetic import from_memory, memory_dtype, neutral, to_memory
from fusejit.loops.functions import apply_function
from fusejit.loops.kernel import Code, Kernel
from fusejit.loops.lanes import Lane


def generate(kernel: Kernel, variant: Variant, target: Target) -> str:
    return (AlongRows if kernel.lanes_in_row else AcrossRows)(kernel, variant, target).text()


def fold_to(width: int, kind: str, lane: Lane) -> Lane:
    while isinstance(lanes := lane.emitter, Lanes) and lanes.width > width:
        lane = apply_function(kind, lanes.halves(lane))
    return lane


class AlongRows(Nest):
    """One row at a time. Its reductions end as scalars, and dear values wait on the stack between sweeps."""

    def row(self, scope: Scope, row: Lane) -> None:
        kernel, kept = self.kernel, self.variant.kept
        self.frame.across_offset = self.row_block * self.extent(range(kernel.parallel, kernel.rank))
        self.frame.across_started = self.rows.start < row
        length = kept_row_length(kernel, kept) + self.wide.width
        self.kept = {number: Scratch(self.scalars, kernel.code[number].dtype, length) for number in kept}
        self.filled: set[int] = set()
        for number, sweep in enumerate(kernel.sweeps):
            scope.hoist(self.wanted, kernel.row_axes, number)
            results = {r: Variable(neutral(self.scalars, *self.fold_of(r))) for r in sweep.reductions}
            with self.in_phase(number):
                for reduction, total in self.sweep(scope, number).items():
                    results[reduction].set(total)
                    if self.variant.split:
                        raw = to_memory(total, total.dtype)
                        self.scalars.store(self.partial(reduction, self.split, row, raw.dtype), raw)
            if self.variant.split and results:
                with branch(self.scalars, self.phase > number):
                    self.fold_partials(results, row)
            scope.known |= {r: total.get().convert(kernel.code[r].dtype) for r, total in results.items()}
        with self.in_phase(len(kernel.sweeps)):
            scope.hoist(self.wanted, kernel.row_axes, len(kernel.sweeps))
            scope.write(kernel.row_stores)

    def fold_partials(self, results: dict[int, Variable], row: Lane) -> None:
        with count(self.scalars, self.zero, self.splits) as split:
            for reduction, total in results.items():
                kind, dtype = self.fold_of(reduction)
                raw = self.scalars.load(
                    self.partial(reduction, split, row, memory_dtype(dtype)), memory_dtype(dtype)
                )
                total.set(apply_function(kind, [total.get(), from_memory(raw, dtype)]))

    def sweep(self, scope: Scope, number: int) -> dict[int, Lane]:
        kernel = self.kernel
        sweep = kernel.sweeps[number]
        wanted = kernel.sweep_reads(sweep)
        totals = {r: Variable(neutral(self.narrow, *self.fold_of(r))) for r in sweep.reductions}
        running: dict[int, Variable] = {}

        def fold_in(totals: dict[int, Variable], reduction: int, term: Lane) -> None:
            total = totals[reduction].get()
            term = Lane(total.emitter, term.dtype, term.text).convert(total.dtype)
            totals[reduction].set(apply_function(kernel.code[reduction].detail, [total, term]))

        @contextmanager
        def block() -> Iterator[None]:
            running.update(
                {r: Variable(neutral(self.wide, kernel.code[r].detail, kernel.code[r].dtype)) for r in totals}
            )
            yield
            for reduction, total in running.items():
                fold_in(
                    totals, reduction, fold_to(self.narrow.width, kernel.code[reduction].detail, total.get())
                )

        def body(step: VectorScope) -> None:
            step.known |= {k: self.kept[k].get(step.lanes, step.position) for k in self.filled}
            step.compute_all(wanted)
            for k in fresh:
                self.kept[k].put(step.lanes, step.known[k], step.position)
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
            self.vector_loop(inner, body, block if totals else None)
        self.filled.update(fresh)
        return {r: fold_to(1, kernel.code[r].detail, total.get()) for r, total in totals.items()}


class AcrossRows(Nest):
    """A tile of rows at a time, so that memory is read in order. Each row's running values are on the stack.

    This is also the whole of an elementwise kernel, which has no sweeps, and of a recurrence.
    """

    def row(self, scope: Scope, row: Lane) -> None:
        kernel = self.kernel
        self.scalar_axes = kernel.row_axes & ~kernel.vector_axes
        self.first_row = row * self.extent([] if kernel.vector is None else [kernel.vector])
        self.stacked: dict[int, Scratch] = {}
        scope.hoist(self.wanted, self.scalar_axes, 0)
        for number in range(len(kernel.sweeps)):
            self.sweep(scope, number)
        uniform = [store for store in kernel.row_stores if kernel.steps and not kernel.axes_of(store.reads)]
        stores = [store for store in kernel.row_stores if store not in uniform]

        def body(step: VectorScope) -> None:
            self.unstack(step)
            step.compute_all(number for store in stores for number in store.reads)
            step.write(stores)

        with self.in_phase(len(kernel.sweeps)):
            scope.write(uniform)
            if stores:
                self.vector_loop(scope, body, brief=bool(kernel.swept))

    def scratch(self, dtype: DType) -> Scratch:
        return Scratch(self.scalars, dtype, tile_length(self.kernel) + self.wide.width)

    def offset(self, step: VectorScope) -> Lane:
        return step.position - self.lanes.start

    def unstack(self, step: VectorScope) -> None:
        for number, scratch in self.stacked.items():
            lane = scratch.get(step.lanes, self.offset(step))
            is_total = self.kernel.code[number].code is Code.REDUCE
            step.known[number] = lane.convert(self.kernel.code[number].dtype) if is_total else lane

    def row_values(self, wanted: list[int]) -> list[int]:
        """What a sweep reads that varies across lanes, stays the same along it, and is more than a load."""
        kernel = self.kernel
        swept = [k for k in kernel.cone(wanted, self.stacked) if kernel.dependence[k] & kernel.swept_axes]
        read = dict.fromkeys(
            [
                *wanted,
                *(arg for k in swept if kernel.code[k].code is not Code.CARRY for arg in kernel.code[k].args),
            ]
        )
        return [
            k
            for k in read
            if kernel.dependence[k] & (kernel.vector_axes | kernel.swept_axes) == kernel.vector_axes != 0
            and kernel.code[k].code in (Code.CALL, Code.POWER)
            and k not in self.stacked
        ]

    def sweep(self, scope: Scope, number: int) -> None:
        kernel = self.kernel
        sweep = kernel.sweeps[number]
        wanted = kernel.sweep_reads(sweep)
        totals = {r: self.scratch(self.fold_of(r)[1]) for r in sweep.reductions}
        carries = {
            carry: self.scratch(kernel.code[carry].dtype)
            for carry, _ in kernel.steps
            if kernel.dependence[carry] & kernel.row_axes
        }
        shared = {
            c: Variable(scope.value(kernel.code[c].args[0])) for c, _ in kernel.steps if c not in carries
        }
        invariants = {k: self.scratch(kernel.code[k].dtype) for k in self.row_values(wanted)}
        # Every task of a recurrence computes what all rows share. They store equal values.
        uniform = [s for s in sweep.stores if kernel.steps and not kernel.axes_of(s.reads) & kernel.row_axes]

        def begin(step: VectorScope) -> None:
            self.unstack(step)
            starts = {k: k for k in invariants} | {carry: kernel.code[carry].args[0] for carry in carries}
            step.compute_all(starts.values())
            for k, scratch in (invariants | carries).items():
                scratch.put(step.lanes, step.value(starts[k]), self.offset(step))
            for reduction, total in totals.items():
                total.put(step.lanes, neutral(step.lanes, *self.fold_of(reduction)), self.offset(step))

        def body(step: VectorScope) -> None:
            self.unstack(step)
            step.compute_all(wanted)
            for reduction in totals:
                self.fold_in(step, reduction, totals[reduction], step.value(kernel.code[reduction].args[0]))
            for carry, after in kernel.steps:
                if carry in carries:
                    carries[carry].put(step.lanes, step.value(after), self.offset(step))
            step.write([store for store in sweep.stores if store not in uniform])

        if totals or carries or invariants:
            self.vector_loop(scope, begin, brief=True)
        self.stacked |= invariants | carries
        running = None if kernel.running is None else shared[kernel.running].get
        with self.in_phase(number):
            with self.over(scope, self.outer_swept, self.steps, running) as (inner, _):
                inner.known |= {carry: variable.get() for carry, variable in shared.items()}
                inner.hoist(wanted, ~kernel.vector_axes, number)
                if len(uniform) < len(sweep.stores) or totals or carries:
                    self.vector_loop(inner, body)
                inner.write(uniform)
                for carry, after in kernel.steps:
                    if carry in shared:
                        shared[carry].set(inner.value(after))
            if self.variant.split and totals:
                self.vector_loop(scope, lambda step: self.leave_partials(step, totals), brief=True)
        if self.variant.split and totals:
            with (
                branch(self.scalars, self.phase > number),
                count(self.scalars, self.zero, self.splits) as split,
            ):
                self.vector_loop(scope, lambda step: self.fold_partials(step, totals, split), brief=True)
        self.stacked |= totals
        for final, instruction in enumerate(kernel.code):
            if instruction.code is Code.FINAL and instruction.args[0] in shared:
                scope.known[final] = shared[instruction.args[0]].get()
            elif instruction.code is Code.FINAL:
                self.stacked[final] = carries[instruction.args[0]]

    def fold_in(self, step: VectorScope, reduction: int, total: Scratch, term: Lane) -> None:
        terms = [total.get(step.lanes, self.offset(step)), term.convert(total.dtype)]
        total.put(step.lanes, apply_function(self.kernel.code[reduction].detail, terms), self.offset(step))

    def leave_partials(self, step: VectorScope, totals: dict[int, Scratch]) -> None:
        for reduction, total in totals.items():
            pointer = self.partial(reduction, self.split, self.first_row + step.position, total.stored)
            step.lanes.store(
                pointer, to_memory(total.get(step.lanes, self.offset(step)), total.dtype), step.active
            )

    def fold_partials(self, step: VectorScope, totals: dict[int, Scratch], split: Lane) -> None:
        for reduction, total in totals.items():
            pointer = self.partial(reduction, split, self.first_row + step.position, total.stored)
            term = from_memory(step.lanes.load(pointer, total.stored, step.active), total.dtype)
            self.fold_in(step, reduction, total, term)
