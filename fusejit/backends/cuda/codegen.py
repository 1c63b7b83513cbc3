"""A kernel and its geometry as numba.cuda source."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numpy as np

from fusejit.backends.cuda.compiler import ENTRY, Capability, CudaSource, KernelParameter
from fusejit.backends.cuda.emitter import type_name
from fusejit.backends.cuda.geometry import TILE_THREADS, Geometry
from fusejit.backends.cuda.thread import Thread, ThreadScope, both
from fusejit.errors import TraceError
from fusejit.lanes import apply_function
from fusejit.lanes.language import Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, neutral, to_memory
from fusejit.lowering.kernel import Code, Kernel, Param, Store, Sweep

PARAMETER_BYTES = 4096
PREAMBLE = "# A value is a scalar, or a tuple with one lane for each of the thread's elements.\n"


def generate(kernel: Kernel, geometry: Geometry, capability: Capability) -> CudaSource:
    block = ThreadBlock(kernel, geometry, has_nan_extrema=capability >= (8, 0))
    (block.recurrence if kernel.steps else block.rows if kernel.swept else block.elementwise)()
    parameters = [
        KernelParameter(f"buffer{k}", memory_dtype(buffer.dtype), not buffer.host_scalar)
        for k, buffer in enumerate(kernel.buffers)
    ]
    if geometry.split:
        parameters.append(KernelParameter("workspace", np.dtype(np.uint64), True))
    parameters += block.arguments.values()
    return kernel_source(parameters, block.out.lines, geometry.threads)


def kernel_source(parameters: Sequence[KernelParameter], lines: Sequence[str], threads: int) -> CudaSource:
    if sum(8 if p.is_pointer else max(p.dtype.itemsize, 4) for p in parameters) + 4 > PARAMETER_BYTES:
        raise TraceError("a kernel needs more arguments than CUDA allows. Split it with fusejit.barrier.")
    names = "\n".join(textwrap.wrap(", ".join(p.name for p in parameters), 100, subsequent_indent=" " * 11))
    return CudaSource("\n".join([f"{PREAMBLE}def {ENTRY}({names}):", *lines, ""]), tuple(parameters), threads)


class ThreadBlock(Thread):
    """How the threads of a block divide the work and combine their results."""

    def __init__(self, kernel: Kernel, geometry: Geometry, has_nan_extrema: bool) -> None:
        super().__init__(kernel, geometry, has_nan_extrema)
        self.thread, self.block = self.builtin("threadIdx"), self.builtin("blockIdx")
        self.wanted = [number for store in kernel.stores for number in store.reads]
        self.wanted += [arg for i in kernel.code if i.code in (Code.REDUCE, Code.CARRY) for arg in i.args]
        self.wanted += [after for _, after in kernel.steps]
        # How many lanes hold a thread's values for one row each.
        self.row_width = 1 if kernel.lanes_in_row else geometry.run

    def locate_rows(self, scope: ThreadScope, flat: Lane) -> None:
        axes = range(self.kernel.parallel)
        scope.in_rows = self.locate(scope, axes, flat, self.argument("row_items"), self.row_width)

    def write(self, scope: ThreadScope, stores: Sequence[Store], wanted: Lane | None) -> None:
        self.compute(scope, [number for store in stores for number in store.reads])
        for store in stores:
            self.store(scope, store, wanted)

    def elementwise(self) -> None:
        geometry, scope = self.geometry, ThreadScope()
        if geometry.tile_axis is None:
            first = self.offset(self.block, geometry.threads * geometry.unroll, self.thread)
            self.locate_rows(scope, self.out.fan(first, geometry.unroll, geometry.threads))
        else:
            self.locate_tile(scope, geometry.tile_axis)
        self.write(scope, self.kernel.stores, scope.in_rows)

    def locate_tile(self, scope: ThreadScope, down: int) -> None:
        kernel, geometry, out = self.kernel, self.geometry, self.out
        across = kernel.parallel - 1
        others = [axis for axis in range(across) if axis != down]
        *outer, tile_down, tile_across = self.digits(
            self.block, [*(f"size{k}" for k in others), "tiles_down", "tiles_across"]
        )
        scope.known |= dict(zip(others, outer, strict=True))
        column, row = self.split_thread(TILE_THREADS)
        left = self.offset(tile_across, TILE_THREADS, column) * geometry.run
        rows_a_pass = geometry.threads // TILE_THREADS
        if geometry.run > 1:
            rows = out.fan(self.offset(tile_down, rows_a_pass, row) * geometry.unroll, geometry.unroll, 1)
        else:  # one element an access: a warp's 8 x 4 threads cover adjacent ones, and the next warp the rest
            rows = out.fan(
                self.offset(tile_down, rows_a_pass * geometry.unroll, row), geometry.unroll, rows_a_pass
            )
        scope.known[across], scope.known[down] = out.fan(left, geometry.run, 1), out.fan(rows, geometry.run)
        scope.in_rows = (scope.known[across] < self.size(Param(across))) & (
            scope.known[down] < self.size(Param(down))
        )

    def split_thread(self, inner: int) -> tuple[Lane, Lane]:
        """The thread's number as (fast, slow) digits."""
        if inner == self.geometry.threads:
            return self.thread, self.thread.like(0)
        return self.thread & (inner - 1), self.thread >> (inner.bit_length() - 1)

    @contextmanager
    def count(self, start: Lane, stop: Lane, step: Lane | int, also: Lane | None = None) -> Iterator[Lane]:
        counter = self.out.variable(start, 1)
        with self.out.block(
            f"while {counter.text} < {stop.text}" + ("" if also is None else f" and {also.text}")
        ):
            yield counter
            self.out.assign([counter], [counter + step])

    def recurrence(self) -> None:
        kernel, out, scope = self.kernel, self.out, ThreadScope()
        row = self.offset(self.block, self.geometry.threads, self.thread)
        self.locate_rows(scope, row)
        self.compute(scope, self.wanted, kernel.row_axes, 0)
        carries = {
            carry: out.variable(scope.known[kernel.code[carry].args[0]], 1) for carry, _ in kernel.steps
        }
        is_first = row.equals(0)

        def write(scope: ThreadScope, stores: Sequence[Store]) -> None:
            for store in stores:
                is_own = kernel.axes_of(term for term, _ in store.address.terms) & kernel.row_axes
                self.store(scope, store, scope.in_rows if is_own else is_first)

        running = None if kernel.running is None else carries[kernel.running]
        with self.count(row.like(0), self.size(Param(kernel.parallel)), 1, running) as time:
            step = scope.nested()
            step.known |= carries | {kernel.parallel: time}
            self.compute(step, kernel.sweep_reads(kernel.sweeps[0]))
            write(step, kernel.swept_stores)
            out.assign(list(carries.values()), [step.known[after] for _, after in kernel.steps])
        scope.known |= {k: carries[i.args[0]] for k, i in enumerate(kernel.code) if i.code is Code.FINAL}
        write(scope, kernel.row_stores)

    def rows(self) -> None:
        kernel, geometry, out, scope = self.kernel, self.geometry, self.out, ThreadScope()
        if kernel.lanes_in_row:
            self.sweep_thread, self.row_thread = self.split_thread(geometry.sweep_threads)
        else:
            self.row_thread, self.sweep_thread = self.split_thread(geometry.row_threads)
        self.is_leader = self.sweep_thread.equals(0)
        slots = self.warps * geometry.row_threads * self.row_width
        self.shared = {
            reduction: out.bind(
                dtype,
                f"cuda.shared.array({slots}, {type_name(dtype)})",
            )
            for reduction in (kernel.reductions if self.warps > 1 else ())
            for dtype in [memory_dtype(kernel.code[reduction].dtype)]
        }
        self.compute(scope, self.wanted, 0, 0)
        in_row = self.locate_resident(scope)
        if not kernel.sums_across:
            row_block = self.block
            if geometry.split:
                row_block, self.split = self.digits(self.block, ["", "parts"])
            self.row(scope, row_block, in_row, {})
            return
        # A block stays for many rows, and each thread sums its own columns in registers.
        width = geometry.run * geometry.unroll
        across = [store for store in kernel.stores if store.mode == "across"]
        sums = {
            store: out.variable(out.literal(0, kernel.code[store.value].dtype), width) for store in across
        }
        with self.count(self.block, self.argument("row_blocks"), self.builtin("gridDim")) as row_block:
            self.row(scope.nested(), row_block, in_row, sums)
            if self.shared and sum(bool(sweep.reductions) for sweep in kernel.sweeps) == 1:
                out.line("cuda.syncthreads()")  # the next row reuses the shared array
        length = self.size(Param(kernel.parallel))
        for axis in range(kernel.parallel + 1, kernel.rank):
            length *= self.size(Param(axis))
        for store, total in sums.items():
            self.store(
                scope,
                store,
                in_row,
                total,
                self.offset(self.block, geometry.row_threads, self.row_thread) * length,
            )

    def locate_resident(self, scope: ThreadScope) -> Lane | None:
        if not self.geometry.resident:
            return None
        in_row = self.locate_in_row(scope, self.sweep_thread, self.argument("sweep_items"))
        return None if self.geometry.snug else in_row

    def locate_in_row(self, scope: ThreadScope, first: Lane, stop: Lane) -> Lane:
        kernel, geometry = self.kernel, self.geometry
        flat = self.out.fan(first, geometry.unroll, geometry.sweep_threads)
        return self.locate(scope, range(kernel.parallel, kernel.rank), flat, stop, geometry.run)

    def row(self, scope: ThreadScope, row_block: Lane, in_row: Lane | None, sums: dict[Store, Lane]) -> None:
        kernel, geometry = self.kernel, self.geometry
        self.flat_row = self.offset(row_block, geometry.row_threads, self.row_thread)
        if kernel.parallel:
            self.locate_rows(scope, self.flat_row)
        if kernel.lanes_in_row and geometry.row_threads == 1:  # no block reaches past the last row
            scope.in_rows = None
        scope.in_row, scope.in_both = in_row, both(scope.in_rows, in_row) if geometry.resident else None
        if geometry.resident:
            # All of the row's own data is asked for at once.
            own = [
                k
                for k, i in enumerate(kernel.code)
                if i.code is Code.LOAD and kernel.dependence[k] & kernel.row_axes
            ]
            self.compute(scope, own, stage=0)
            if sums:
                self.prefetch_row(scope, row_block + self.builtin("gridDim"), own)
        for number, sweep in enumerate(kernel.sweeps):
            self.compute(scope, self.wanted, kernel.row_axes, number)
            totals = (
                self.step(scope, sweep, sums) if geometry.resident else self.sweep_in_passes(scope, number)
            )
            scope.known |= self.combine(totals)
            if geometry.split and totals:
                with self.in_phase(number):
                    for reduction in totals:
                        raw = self.as_word(to_memory(scope.known[reduction], kernel.code[reduction].dtype))
                        wanted = both(scope.in_rows, self.is_leader)
                        assert wanted is not None
                        at = self.partial(scope, reduction, self.split)
                        self.out.line(f"store(workspace, {at.text}, {raw.text}, {wanted.text}, 1)")
        with self.in_phase(len(kernel.sweeps)):
            self.write(scope, kernel.row_stores, both(scope.in_rows, self.is_leader))

    def prefetch_row(self, scope: ThreadScope, row_block: Lane, loads: Sequence[int]) -> None:
        """Column sums leave room for few blocks, too few to keep memory busy while they compute."""
        kernel, ahead = self.kernel, scope.nested()
        self.locate_rows(ahead, self.offset(row_block, self.geometry.row_threads, self.row_thread))
        ahead.in_row, ahead.in_both = scope.in_row, both(ahead.in_rows, scope.in_row)
        for number in loads:
            _, _, guards, buffer, address = kernel.code[number]
            if address and not guards and all(term < kernel.rank for term, _ in address.terms):
                at, wanted = self.position(ahead, address), self.loading_lanes(ahead, number)
                if kernel.dependence[number] & kernel.vector_axes:
                    at, wanted = (self.runs(x, self.geometry.lanes) for x in (at, wanted))
                    self.out.line(f"prefetch(buffer{buffer}, {at.text}, {wanted.text})")

    def in_phase(self, number: int) -> AbstractContextManager[None]:
        return (
            self.out.block(f"if {self.argument('phase').text} == {number}")
            if self.geometry.split
            else nullcontext()
        )

    def step(self, scope: ThreadScope, sweep: Sweep, sums: dict[Store, Lane]) -> dict[int, Lane]:
        """Do a sweep's work on the thread's lanes. Returns its share of each reduction."""
        kernel, real = self.kernel, scope.in_both

        def padded(lanes: Lane, mask: Lane | None, filling: Lane | int) -> Lane:
            kept = lanes if mask is None else mask.select(lanes, filling)
            return self.out.tiled(kept, self.geometry.lanes)

        self.compute(scope, kernel.sweep_reads(sweep))
        for store in sweep.stores:
            if store in sums:
                self.out.assign([sums[store]], [sums[store] + padded(scope.known[store.value], real, 0)])
            else:
                self.store(scope, store, real)
        totals = {}
        for reduction in sweep.reductions:
            _, dtype, (term,), kind, _ = kernel.code[reduction]
            totals[reduction] = self.fold(
                kind, padded(scope.known[term], scope.in_row, neutral(self.out, kind, dtype))
            )
        return totals

    def fold(self, kind: str, lanes: Lane) -> Lane:
        while (half := self.out.width(lanes) // 2) >= self.row_width:
            lanes = apply_function(kind, [self.out.pick(lanes, 0, half), self.out.pick(lanes, half, half)])
        return lanes

    def sweep_in_passes(self, scope: ThreadScope, number: int) -> dict[int, Lane]:
        kernel, geometry, out = self.kernel, self.geometry, self.out
        sweep = kernel.sweeps[number]
        totals = {
            r: out.variable(neutral(out, kernel.code[r].detail, kernel.code[r].dtype), self.row_width)
            for r in sweep.reductions
        }

        def fold_in(term: Callable[[int], Lane]) -> None:
            for reduction, total in totals.items():
                out.assign([total], [apply_function(kernel.code[reduction].detail, [total, term(reduction)])])

        start, stop = self.sweep_thread, self.argument("sweep_items")
        with self.in_phase(number):
            if geometry.split:
                begin = self.split * self.argument("share")
                start, stop = begin + start, apply_function("minimum", [begin + self.argument("share"), stop])
            with self.count(start, stop, geometry.sweep_threads * geometry.unroll) as first:
                inner = scope.nested()
                inner.in_row = self.locate_in_row(inner, first, stop)
                inner.in_both = both(inner.in_rows, inner.in_row)
                fold_in(self.step(inner, sweep, {}).__getitem__)
        if geometry.split and totals:
            with (
                out.block(f"if phase > {number}"),
                self.count(self.sweep_thread, self.argument("splits"), geometry.sweep_threads) as split,
            ):
                fold_in(lambda reduction: self.load_partial(scope, reduction, split))
        return totals

    def partial(self, scope: ThreadScope, reduction: int, split: Lane) -> Lane:
        """A slot of the workspace for each reduction, split and lane of a row."""
        slot = self.offset(self.argument("splits"), self.kernel.reductions.index(reduction), split)
        return self.out.fan(
            self.offset(slot, self.argument("row_items"), self.flat_row) * self.row_width, self.row_width, 1
        )

    def as_word(self, lanes: Lane) -> Lane:
        return lanes.bitcast(f"u{lanes.dtype.itemsize}").convert(np.uint64)

    def load_partial(self, scope: ThreadScope, reduction: int, split: Lane) -> Lane:
        dtype = self.kernel.code[reduction].dtype
        wanted = "True" if scope.in_rows is None else scope.in_rows.text
        at = self.partial(scope, reduction, split)
        words = self.out.bind(
            np.dtype(np.uint64), f"load_written(workspace, {at.text}, {wanted}, 1)", self.row_width
        )
        return from_memory(words.convert(f"u{dtype.itemsize}").bitcast(memory_dtype(dtype)), dtype)

    @property
    def warp_offsets(self) -> list[int]:
        """The bits of a thread's number within its warp that tell apart threads of one row."""
        spacing = 1 if self.kernel.lanes_in_row else self.geometry.row_threads
        return [
            offset for offset in (16, 8, 4, 2, 1) if spacing <= offset < spacing * self.geometry.sweep_threads
        ]

    @property
    def warps(self) -> int:
        """That share one row."""
        return self.geometry.sweep_threads >> len(self.warp_offsets)

    def combine(self, totals: dict[int, Lane]) -> dict[int, Lane]:
        """Give every thread of a row the row's totals: shuffles within warps, shared memory between them."""
        kernel, out = self.kernel, self.out
        for offset in self.warp_offsets:
            for reduction, total in totals.items():
                other = out.bind(total.dtype, f"shuffle_xor({offset}, {total.text})", self.row_width)
                totals[reduction] = apply_function(kernel.code[reduction].detail, [total, other])
        if self.warps == 1 or not totals:
            return totals
        in_warp, slots = len(self.warp_offsets), self.geometry.row_threads * self.row_width
        own = self.row_thread * self.row_width
        with out.block(f"if {(self.sweep_thread & (2**in_warp - 1)).equals(0).text}"):
            at = out.fan(self.offset(self.sweep_thread >> in_warp, slots, own), self.row_width, 1)
            for reduction, total in totals.items():
                raw = to_memory(total, total.dtype)
                out.line(f"store_shared({self.shared[reduction].text}, {at.text}, {raw.text})")
        out.line("cuda.syncthreads()")
        at = out.fan(out.fan(own, self.warps, slots), self.row_width, 1)
        for reduction, total in totals.items():
            shared = self.shared[reduction]
            lanes = out.bind(shared.dtype, f"load_shared({shared.text}, {at.text})", out.width(at))
            totals[reduction] = self.fold(kernel.code[reduction].detail, from_memory(lanes, total.dtype))
        return totals
