"""The loops of one task of a CPU kernel.

    void kernel(ptr buffers, ptr numbers, i64 phase, i64 task, ptr scratch, ptr watch)

`numbers` holds the launch's sizes, the schedule's cuts and the constants, eight bytes each. A split
kernel's workspace follows its buffers. `scratch` is the thread's own, `@scratch_bytes` long, and `watch` is
what a long task polls (see runtime.ll).
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

import numpy as np

from fusejit.backends.cpu.control import StackVariable, branch, count, greatest, least, loop_while
from fusejit.backends.cpu.memory import Lanes
from fusejit.backends.cpu.schedule import STRETCH_WORK, Cuts, Variant
from fusejit.backends.cpu.scope import KernelFrame, ScalarScope, VectorScope
from fusejit.backends.cpu.target import CpuTarget
from fusejit.backends.cpu.text import FunctionText
from fusejit.ir import DType
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import from_memory, lane_dtype, memory_dtype
from fusejit.lowering.kernel import Code, Instruction, Kernel, Param
from fusejit.ops import ELEMENTWISE
from fusejit.ops.sources import INDEX

HEADER = (
    "define void @kernel(ptr noalias %buffers, ptr noalias %numbers, i64 %phase, i64 %task,"
    " ptr noalias align 64 %scratch, ptr %watch)"
)

# Steps of the interior loop between folds into the totals, which keeps a sum as accurate as a pairwise one.
BLOCK = 32
HEAVY = 400  # work on one element, in the op table's units


class Span(NamedTuple):
    start: Lane
    stop: Lane


def lane_numbers(kernel: Kernel) -> list[Instruction]:
    varying = [i for k, i in enumerate(kernel.code) if kernel.dependence[k] & kernel.vector_axes]
    return [i for i in varying if i.code not in (Code.AXIS, Code.WITHIN, Code.QUOTIENT)]


def work_of(code: Sequence[Instruction]) -> int:
    return sum(ELEMENTWISE[i.detail].cost if i.code is Code.CALL else 1 for i in code)


def lane_work(kernel: Kernel) -> int:
    return work_of(lane_numbers(kernel))


def widths(kernel: Kernel, target: CpuTarget) -> tuple[int, int]:
    """Lanes in one hardware vector, and in one step of the interior loop."""
    if kernel.vector is None:
        return 1, 1
    numbers = lane_numbers(kernel)
    itemsize = max(
        [
            4,
            *[i.dtype.itemsize for i in numbers],
            *[
                kernel.buffers[s.buffer].dtype.itemsize
                for s in kernel.stores
                if s in kernel.swept_stores or not kernel.swept
            ],
        ]
    )
    narrow = target.vector_bytes // itemsize
    # Several vectors in flight hide latency, until their registers spill and the code grows slow to compile.
    work = lane_work(kernel)
    gathers = any(i.linear and isinstance(i.linear.stride(kernel.vector), Param) for i in numbers)
    return narrow, narrow * (1 if work > HEAVY or gathers else 2 if work > 120 else 4)


def total_dtype(kind: str, dtype: DType) -> DType:
    return np.dtype(np.float64) if kind == "add" and dtype.kind == "f" else dtype


class TaskNest:
    """Reads the arguments and finds the task's share. Subclasses lay out the sweeps."""

    def __init__(self, kernel: Kernel, variant: Variant, target: CpuTarget) -> None:
        self.kernel, self.variant = kernel, variant
        self.scalars = scalars = Lanes(FunctionText(), target, 1)
        self.narrow, self.wide = map(scalars.resized, widths(kernel, target))
        self.zero = scalars.literal(0, INDEX)
        self.phase = Lane(scalars, INDEX, "%phase")

        dtypes = [INDEX] * (kernel.size_count + len(Cuts._fields)) + list(kernel.constants)
        numbers = [
            from_memory(scalars.load(scalars.advance("%numbers", INDEX, k), memory_dtype(dtype)), dtype)
            for k, dtype in enumerate(dtypes)
        ]
        *pointers, self.workspace = [
            scalars.code.emit(f"load ptr, ptr {scalars.advance('%buffers', INDEX, k)}")
            for k in range(len(kernel.buffers) + 1)
        ]
        sizes, cuts_end = numbers[: kernel.size_count], kernel.size_count + len(Cuts._fields)
        self.frame = KernelFrame(kernel, scalars, pointers, sizes, numbers[cuts_end:])
        if variant.streaming:
            read = {instruction.detail for instruction in kernel.code if instruction.code is Code.LOAD}
            self.frame.streamed = {store.buffer for store in kernel.stores} - read
        self.outer_rows = [axis for axis in range(kernel.parallel) if axis != kernel.vector]
        self.outer_swept = [axis for axis in range(kernel.parallel, kernel.rank) if axis != kernel.vector]
        self.find_share(*numbers[kernel.size_count : cuts_end])

    def find_share(
        self, row_chunk: Lane, sweep_chunk: Lane, lane_chunk: Lane, sweeps: Lane, lanes: Lane
    ) -> None:
        kernel, task = self.kernel, Lane(self.scalars, INDEX, "%task")
        one = self.zero + 1
        if not self.variant.split:
            sweeps, lanes = one, one if kernel.lanes_in_row else lanes
        self.splits = sweeps * lanes if kernel.lanes_in_row else sweeps
        if self.variant.split:
            # The last phase only stores each row's results: it has one task where the others have `splits`.
            is_last = self.phase.equals(len(kernel.sweeps))
            sweeps, lanes = (
                is_last.select(1, sweeps),
                is_last.select(1, lanes) if kernel.lanes_in_row else lanes,
            )
        rest = task / lanes
        self.row_block = rest / sweeps
        lane_block, sweep_block = task - rest * lanes, rest - self.row_block * sweeps
        self.split = sweep_block * lanes + lane_block if kernel.lanes_in_row else sweep_block

        def share(block: Lane, chunk: Lane, axes: Sequence[int]) -> Span:
            return Span(block * chunk, least(block * chunk + chunk, self.extent(axes)))

        self.rows = share(self.row_block, row_chunk, self.outer_rows)
        self.steps = share(sweep_block, sweep_chunk, self.outer_swept)
        self.lanes = share(lane_block, lane_chunk, [] if kernel.vector is None else [kernel.vector])

    def extent(self, axes: Sequence[int]) -> Lane:
        return math.prod([self.frame.sizes[axis] for axis in axes], start=self.zero + 1)

    def text(self) -> str:
        kernel = self.kernel
        self.wanted = [number for store in kernel.stores for number in store.reads]
        self.wanted += [arg for i in kernel.code if i.code in (Code.REDUCE, Code.CARRY) for arg in i.args]
        self.wanted += [after for _, after in kernel.steps]
        uniform = ScalarScope(self.frame, self.scalars)
        uniform.hoist(self.wanted, 0, 0)
        self.all_rows(uniform)
        if self.variant.streaming:
            self.scalars.code.line("fence seq_cst")  # other threads see streamed stores only after one
        code = self.scalars.code
        code.line("ret void")
        code.declare(f"@scratch_bytes = constant i64 {code.scratch_bytes}")
        return code.module(HEADER)

    def all_rows(self, uniform: ScalarScope) -> None:
        raise NotImplementedError

    @contextmanager
    def stretches(
        self,
        position: StackVariable,
        span: Span,
        inner: Sequence[Span],
        also: Callable[[], Lane] | None = None,
    ) -> Iterator[Lane]:
        """Polls around a loop, so that the loop itself stays as it is. Yields where it has to pause.

        Each of its steps runs through the `inner` spans.
        """
        if not self.variant.polls:
            yield span.stop
            return
        scalars, code = self.scalars, self.scalars.code
        length = self.zero + STRETCH_WORK // work_of(self.kernel.code)
        for start, stop in inner:
            length /= greatest(stop - start, self.zero + 1)

        def goes_on() -> Lane:
            return (position.get() < span.stop) & also() if also else position.get() < span.stop

        with loop_while(scalars, goes_on):
            yield least(span.stop, position.get() + length + 1)
            with branch(scalars, goes_on()):
                poll = code.emit("load ptr, ptr %watch")
                with branch(scalars, scalars.emit(BOOL, f"call i1 {poll}(ptr %watch)")):
                    code.line("ret void")
                    code.begin(code.label())

    def inside(self, axes: Sequence[int]) -> list[Span]:
        """The spans that one step along these outer axes runs through."""
        return [self.steps, self.lanes] if axes[0] < self.kernel.parallel else [self.lanes]

    @contextmanager
    def batches(self, most: int) -> Iterator[Span]:
        """The task's rows, a few at a time. Those of one batch differ only along the last outer axis."""
        start, height = StackVariable(self.rows.start), self.frame.sizes[self.outer_rows[-1]]
        with (
            self.stretches(start, self.rows, self.inside(self.outer_rows)) as pause,
            loop_while(self.scalars, lambda: start.get() < pause),
        ):
            first = start.get()
            stop = least(first + most, self.rows.stop)
            batch = Span(first, least(stop, (first / height + 1) * height) if self.outer_rows[1:] else stop)
            yield batch
            start.set(batch.stop)

    def placed(self, outer: ScalarScope, axes: Sequence[int], flat: Lane) -> ScalarScope:
        """A scope that knows each of these axes, at a flat position among them."""
        scope = outer.nested()
        for axis in reversed(axes[1:]):
            above = flat / self.frame.sizes[axis]
            scope.known[axis], flat = flat - above * self.frame.sizes[axis], above
        scope.known[axes[0]] = flat
        return scope

    @contextmanager
    def over(
        self, outer: ScalarScope, axes: Sequence[int], span: Span, also: Callable[[], Lane] | None = None
    ) -> Iterator[tuple[ScalarScope, Lane]]:
        """One loop over several axes. It yields a scope that knows each of them, and the flat position."""
        if not axes:
            yield outer.nested(), self.zero
            return
        position = StackVariable(span.start)
        with (
            self.stretches(position, span, self.inside(axes), also) as pause,
            count(self.scalars, position.get(), pause, also) as flat,
        ):
            yield self.placed(outer, axes, flat), flat
            position.set(flat + 1)

    def in_phase(self, number: int) -> AbstractContextManager[None]:
        return branch(self.scalars, self.phase.equals(number)) if self.variant.split else nullcontext()

    def partial(self, reduction: int, split: Lane, row: Lane, dtype: DType) -> str:
        """Where a task leaves its part of a reduction. Rows are adjacent."""
        rows = self.extent(range(self.kernel.parallel))
        start = self.scalars.advance(
            self.workspace, INDEX, self.splits * rows * self.kernel.reductions.index(reduction)
        )
        return self.scalars.advance(start, dtype, split * rows + row)

    def fold_of(self, reduction: int) -> tuple[str, DType]:
        instruction = self.kernel.code[reduction]
        return instruction.detail, total_dtype(instruction.detail, lane_dtype(instruction.dtype))

    def first_lanes(self, number: Lane) -> Lane:
        """A mask for one hardware vector."""
        used = least(number, self.zero + self.narrow.width).convert(np.int32)
        return self.narrow.counting(used.dtype) < self.narrow.splat(used)

    def vector_loop(
        self,
        outer: ScalarScope,
        body: Callable[[VectorScope], None],
        block: Callable[[], AbstractContextManager[None]] | None = None,
        *,
        brief: bool = False,
    ) -> None:
        """Run `body` over the task's lanes: unrolled and unmasked in the interior, masked at the edges.

        `block` wraps each run of interior steps. A `brief` loop is not worth an interior.
        """
        scalars, narrow, wide, (start, stop) = self.scalars, self.narrow, self.wide, self.lanes
        if self.kernel.vector is None:
            body(VectorScope(outer, narrow, self.zero, None, False))
            return
        # Beside so much arithmetic a mask costs nothing, and one copy of the loop compiles in half the time.
        brief |= lane_work(self.kernel) > HEAVY and not (
            block or self.kernel.interior or self.variant.streaming
        )
        low, high = map(self.frame.size, self.kernel.interior) if self.kernel.interior else (start, stop)
        last_whole = least(high, stop) - wide.width
        position = StackVariable(start)
        with (
            self.stretches(position, self.lanes, ()) as pause,
            loop_while(scalars, lambda: position.get() < pause),
        ):
            here = position.get()
            is_inside = (low <= here) & (here <= last_whole)
            if not brief:
                limit = least(last_whole, here + (BLOCK - 1) * wide.width) if block else last_whole
                limit = least(limit, pause) if self.variant.polls and not block else limit
                with (
                    branch(scalars, is_inside),
                    block() if block else nullcontext(),
                    loop_while(scalars, lambda: position.get() <= limit),
                ):
                    body(VectorScope(outer, wide, position.get(), None, True))
                    position.set(position.get() + wide.width)
            with nullcontext() if brief else branch(scalars, ~is_inside):
                body(VectorScope(outer, narrow, here, self.first_lanes(stop - here), False))
                position.set(here + narrow.width)
