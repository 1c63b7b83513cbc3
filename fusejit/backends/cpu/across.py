"""Kernels whose lanes run across rows: elementwise ones, column reductions and recurrences."""

from __future__ import annotations

from fusejit.backends.cpu.control import StackVariable, branch, count, least
from fusejit.backends.cpu.nest import TaskNest
from fusejit.backends.cpu.schedule import (
    BATCH,
    KEPT_BYTES,
    TRANSPOSED_TILE,
    TURNED_ROWS,
    tile_length,
)
from fusejit.backends.cpu.scope import ScalarScope, ScratchArray, VectorScope
from fusejit.ir import DType
from fusejit.lanes import apply_function
from fusejit.lanes.language import Lane
from fusejit.lowering.arithmetic import from_memory, neutral, to_memory
from fusejit.lowering.kernel import Code


class AcrossRows(TaskNest):
    """A tile of rows at a time, so that memory is read in order. Its running values are in scratch memory.

    This is also the whole of an elementwise kernel, which has no sweeps, and of a recurrence.
    """

    def all_rows(self, uniform: ScalarScope) -> None:
        if self.variant.turned:
            self.turned_rows(uniform)
            return
        with self.over(uniform, self.outer_rows, self.rows) as (scope, row):
            self.row(scope, row)

    def turned_rows(self, uniform: ScalarScope) -> None:
        """An elementwise kernel whose transposed operands are turned, a square at a time, into a tile."""
        kernel = self.kernel
        dtypes = {k: kernel.code[k].dtype for k in self.variant.turned}
        fits = TURNED_ROWS * TRANSPOSED_TILE * sum(dtype.itemsize for dtype in dtypes.values()) <= KEPT_BYTES
        height = TURNED_ROWS if fits else TURNED_ROWS // 2
        tiles = {
            k: ScratchArray(self.scalars, dtype, height * TRANSPOSED_TILE) for k, dtype in dtypes.items()
        }
        with self.batches(height) as batch:
            self.turn(self.placed(uniform, self.outer_rows, batch.start), batch.stop - batch.start, tiles)
            with self.over(uniform, self.outer_rows, batch) as (scope, row):
                scope.hoist(self.wanted, ~kernel.vector_axes, 0)
                row_start = (row - batch.start) * TRANSPOSED_TILE

                def body(step: VectorScope) -> None:
                    step.known |= {
                        k: tile.get(step.lanes, row_start + self.offset(step)) for k, tile in tiles.items()
                    }
                    step.compute_all(self.wanted)
                    step.write(kernel.stores)

                self.vector_loop(scope, body)

    def turn(self, corner: ScalarScope, height: Lane, tiles: dict[int, ScratchArray]) -> None:
        """Down a few columns at a time, since that is how they lie in memory."""
        narrow, side, down = self.narrow, self.narrow.width, self.outer_rows[-1]
        with (
            count(self.scalars, self.zero, (self.lanes.stop - self.lanes.start + side - 1) / side) as across,
            count(self.scalars, self.zero, (height + side - 1) / side) as below,
        ):
            square, real = corner.nested(), self.first_lanes(height - below * side)
            square.known[down] = corner.known[down] + below * side
            for number, tile in tiles.items():
                dtype = self.kernel.code[number].dtype
                with count(self.scalars, (across + 1) * side, (across + 2) * side) as ahead:
                    narrow.prefetch(self.column(square, number, ahead), dtype)
                columns = [
                    narrow.load(self.column(square, number, across * side + k), dtype, real)
                    for k in range(side)
                ]
                for k, lane in enumerate(narrow.transpose(columns)):
                    tile.put(narrow, lane, across * side + (below * side + k) * TRANSPOSED_TILE)

    def column(self, corner: ScalarScope, load: int, offset: Lane) -> str:
        _, dtype, _, buffer, address = self.kernel.code[load]
        assert self.kernel.vector is not None and address is not None
        scope = corner.nested()
        scope.known[self.kernel.vector] = least(self.lanes.start + offset, self.lanes.stop - 1)
        return scope.pointer(buffer, address, dtype)

    def row(self, scope: ScalarScope, row: Lane) -> None:
        kernel = self.kernel
        self.scalar_axes = kernel.row_axes & ~kernel.vector_axes
        self.first_row = row * self.extent([] if kernel.vector is None else [kernel.vector])
        self.stacked: dict[int, ScratchArray] = {}
        scope.hoist(self.wanted, self.scalar_axes, 0)
        for number in range(len(kernel.sweeps)):
            self.sweep(scope, number)
        uniform = [store for store in kernel.row_stores if kernel.steps and not kernel.axes_of(store.reads)]
        stores = [store for store in kernel.row_stores if store not in uniform]

        def body(step: VectorScope) -> None:
            if self.variant.short:
                step.prefetch_rows(self.outer_rows[-1], 2 * BATCH)
            self.unstack(step)
            step.compute_all(number for store in stores for number in store.reads)
            step.write(stores)

        with self.in_phase(len(kernel.sweeps)):
            scope.write(uniform)
            if stores:
                self.vector_loop(scope, body, brief=bool(kernel.swept) or self.variant.short)

    def scratch(self, dtype: DType) -> ScratchArray:
        return ScratchArray(self.scalars, dtype, tile_length(self.kernel) + self.wide.width)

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

    def sweep(self, scope: ScalarScope, number: int) -> None:
        kernel = self.kernel
        sweep = kernel.sweeps[number]
        wanted = kernel.sweep_reads(sweep)
        totals = {r: self.scratch(self.fold_of(r)[1]) for r in sweep.reductions}
        carries = {
            carry: self.scratch(kernel.code[carry].dtype)
            for carry, _ in kernel.steps
            if kernel.dependence[carry] & kernel.vector_axes
        }
        shared = {
            c: StackVariable(scope.value(kernel.code[c].args[0])) for c, _ in kernel.steps if c not in carries
        }
        invariants = {k: self.scratch(kernel.code[k].dtype) for k in self.row_values(wanted)}
        # Every task of a recurrence computes what all rows share. They store equal values.
        uniform = [
            s for s in sweep.stores if kernel.steps and not kernel.axes_of(s.reads) & kernel.vector_axes
        ]

        def begin(step: VectorScope) -> None:
            self.unstack(step)
            starts = {k: k for k in invariants} | {carry: kernel.code[carry].args[0] for carry in carries}
            step.compute_all(starts.values())
            for k, scratch in (invariants | carries).items():
                scratch.put(step.lanes, step.value(starts[k]), self.offset(step))
            for reduction, total in totals.items():
                total.put(step.lanes, neutral(step.lanes, *self.fold_of(reduction)), self.offset(step))

        def body(step: VectorScope) -> None:
            if not step.interior and not kernel.steps:
                step.prefetch_rows(self.outer_swept[-1], 2 * BATCH)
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

    def fold_in(self, step: VectorScope, reduction: int, total: ScratchArray, term: Lane) -> None:
        terms = [total.get(step.lanes, self.offset(step)), term.convert(total.dtype)]
        total.put(step.lanes, apply_function(self.kernel.code[reduction].detail, terms), self.offset(step))

    def leave_partials(self, step: VectorScope, totals: dict[int, ScratchArray]) -> None:
        for reduction, total in totals.items():
            pointer = self.partial(reduction, self.split, self.first_row + step.position, total.stored)
            step.lanes.store(
                pointer, to_memory(total.get(step.lanes, self.offset(step)), total.dtype), step.active
            )

    def fold_partials(self, step: VectorScope, totals: dict[int, ScratchArray], split: Lane) -> None:
        for reduction, total in totals.items():
            pointer = self.partial(reduction, split, self.first_row + step.position, total.stored)
            term = from_memory(step.lanes.load(pointer, total.stored, step.active), total.dtype)
            self.fold_in(step, reduction, total, term)
