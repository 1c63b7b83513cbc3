"""One task of a matrix product, as LLVM text, with the signature of any other kernel.

A panel of the second factor is packed into scratch memory, where the first-level cache keeps it. The first
factor is read where it lies, one element to all lanes, into a tile of sums that stays in registers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from fusejit.backends.cpu.control import StackVariable, branch, count, least, loop_while
from fusejit.backends.cpu.gemm_schedule import Packing, ProductCuts, TileShape, deepest_panel
from fusejit.backends.cpu.memory import Lanes
from fusejit.backends.cpu.nest import HEADER, Span
from fusejit.backends.cpu.target import CpuTarget
from fusejit.backends.cpu.text import FunctionText
from fusejit.ir import DType
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.product import ProductLaunch
from fusejit.ops.sources import INDEX

BYTE = np.dtype(np.uint8)
BUFFERS = 5


def product_numbers(launch: ProductLaunch, cuts: ProductCuts) -> list[int]:
    extents = [launch.rows, launch.inner, launch.columns, launch.adds, *cuts, *launch.stack]
    return [*extents, *[stride for strides in launch.strides for stride in strides]]


class MatrixText(NamedTuple):
    scalars: Lanes
    dtype: DType
    start: str
    down: Lane
    along: Lane | int

    def at(self, row: Lane | int, column: Lane | int) -> str:
        line = self.scalars.advance(self.start, self.dtype, self.down * row)
        return self.scalars.advance(line, self.dtype, self.along * column)

    def moved(self, row: Lane, column: Lane) -> MatrixText:
        return self._replace(start=self.at(row, column))


class ProductLoops:
    """What the kernels of products share."""

    def __init__(self, dtype: DType, target: CpuTarget) -> None:
        self.dtype, self.scalars = dtype, Lanes(FunctionText(), target, 1)
        self.lanes = self.scalars.resized(target.vector_bytes // dtype.itemsize)
        self.zero, self.numbers_read = self.scalars.literal(0, INDEX), 0

    def numbers(self, number: int) -> list[Lane]:
        """The next few."""
        first, self.numbers_read = self.numbers_read, self.numbers_read + number
        places = [self.scalars.advance("%numbers", INDEX, k) for k in range(first, self.numbers_read)]
        return [self.scalars.load(place, INDEX) for place in places]

    def buffer(self, position: int) -> str:
        return self.scalars.code.emit(f"load ptr, ptr {self.scalars.advance('%buffers', INDEX, position)}")

    def scratch(self, rows: int, columns: int) -> MatrixText:
        start = self.scalars.code.array(rows * columns * self.dtype.itemsize)
        return MatrixText(self.scalars, self.dtype, start, self.zero + columns, 1)

    @contextmanager
    def steps(self, span: Span, step: Lane | int) -> Iterator[tuple[Lane, Lane]]:
        """Yields the start and the length of each piece."""
        position = StackVariable(span.start)
        with loop_while(self.scalars, lambda: position.get() < span.stop):
            start = position.get()
            yield start, least(span.stop - start, self.zero + step)
            position.set(start + step)

    def below(self, limit: Lane) -> Lane:
        """A mask of the first lanes. The limit is small."""
        number = limit.convert(np.dtype(f"i{self.dtype.itemsize}"))
        return self.lanes.counting(number.dtype) < self.lanes.splat(number)

    def added(self, total: Lane, a: Lane, b: Lane) -> Lane:
        return a.apply("fma", b, total) if self.lanes.has_fma else a * b + total

    def module(self) -> str:
        code = self.scalars.code
        code.line("ret void")
        code.declare(f"@scratch_bytes = constant i64 {code.scratch_bytes}")
        return code.module(HEADER)


class ProductText(ProductLoops):
    def __init__(self, shape: TileShape, target: CpuTarget) -> None:
        super().__init__(shape.dtype, target)
        self.shape, self.span = shape, shape.vectors * self.lanes.width
        self.panel = self.scratch(deepest_panel(shape, target) + self.lanes.width, self.span)
        self.spilled = self.scratch(shape.height, self.span)

    def text(self) -> str:
        scalars, rank, code = self.scalars, self.shape.stack_rank, self.scalars.code
        rows, inner, columns, adds, items, row_cut, column_cut, depth = self.numbers(8)
        stack = self.numbers(rank)
        strides = [self.numbers(rank + 2) for _ in range(BUFFERS)]
        rest, shares = Lane(scalars, INDEX, "%task"), []
        for extent, cut in (
            (columns, column_cut),
            (rows, row_cut),
            (math.prod(stack, start=self.zero + 1), items),
        ):
            parts = (extent + cut - 1) / cut
            above = rest / parts
            first, rest = (rest - above * parts) * cut, above
            shares.append(Span(first, least(first + cut, extent)))
        with count(scalars, *shares[2]) as item:
            a, b, out, addend, mask = self.matrices(item, stack, strides)
            with self.steps(Span(self.zero, inner), depth) as (k, self.depth):
                # Later panels add to the result, and a first one without an addend adds zeros.
                is_first = k.equals(0)
                self.has_earlier = ~is_first | adds.differs(0)
                start = code.emit(f"select i1 {is_first.text}, ptr {addend.start}, ptr {out.start}")
                earlier = out._replace(start=start, down=is_first.select(addend.down, out.down))
                with self.steps(shares[0], self.span) as (column, self.width):
                    self.pack(b.moved(k, column))
                    for span, is_taken in self.tile_widths():
                        with (
                            branch(scalars, is_taken),
                            self.steps(shares[1], self.shape.height) as (row, self.height),
                        ):
                            corner = mask.moved(k, column) if self.shape.masked else mask.moved(row, k)
                            sums = out.moved(row, column), earlier.moved(row, column)
                            self.tile(a.moved(row, k), *sums, corner, span)
        return self.module()

    def tile_widths(self) -> list[tuple[int, Lane]]:
        last = self.shape.last_vectors * self.lanes.width
        if last == self.span:
            return [(last, self.zero.equals(0))]
        return [(self.span, self.width > last), (last, self.width <= last)]

    def matrices(
        self, item: Lane, stack: Sequence[Lane], strides: Sequence[Sequence[Lane]]
    ) -> list[MatrixText]:
        scalars, index = self.scalars, list[Lane]()
        for extent in reversed(stack[1:]):
            above = item / extent
            index, item = [item - above * extent, *index], above
        found = []
        for buffer, (*outer, down, along) in enumerate(strides):
            dtype = BYTE if buffer == BUFFERS - 1 else self.dtype
            offset = sum((k * stride for k, stride in zip([item, *index], outer, strict=False)), self.zero)
            start = self.buffer(buffer)
            is_packed = buffer in (2, 3)
            found.append(
                MatrixText(
                    scalars, dtype, scalars.advance(start, dtype, offset), down, 1 if is_packed else along
                )
            )
        return found

    def pack(self, b: MatrixText) -> None:
        lanes, scalars, step = self.lanes, self.scalars, self.lanes.width
        if self.shape.packing is Packing.COLUMNS:
            with (
                self.steps(Span(self.zero, self.zero + self.span), step) as (column, _),
                self.steps(Span(self.zero, self.depth), step) as (k, length),
            ):
                inside = self.below(length)
                square = [
                    lanes.load(b.at(k, least(column + j, self.width - 1)), self.dtype, inside)
                    for j in range(step)
                ]
                for j, line in enumerate(lanes.transpose(square)):
                    lanes.store(self.panel.at(k + j, column), line)
            return
        is_whole = self.width.equals(self.span)
        if self.shape.packing is Packing.ROWS:
            with branch(scalars, is_whole), count(scalars, self.zero, self.depth) as k:
                for j in range(0, self.span, step):
                    lanes.store(self.panel.at(k, j), lanes.load(b._replace(along=1).at(k, j), self.dtype))
        else:
            is_whole = is_whole.like(False)
        with branch(scalars, ~is_whole), count(scalars, self.zero, self.depth) as k:
            for j in range(0, self.span, step):
                lanes.store(self.panel.at(k, j), self.row_of(b, k, j, self.shape.packing is Packing.ROWS))

    def row_of(self, matrix: MatrixText, row: Lane, column: int, is_packed: bool) -> Lane:
        lanes, inside, start = self.lanes, self.below(self.width - column), matrix.at(row, column)
        if is_packed:
            return lanes.load(start, matrix.dtype, inside)
        offsets = lanes.counting(INDEX) * lanes.splat(self.zero + matrix.along)
        return lanes.gather(lanes.advance(start, matrix.dtype, offsets), matrix.dtype, inside)

    def tile(self, a: MatrixText, out: MatrixText, earlier: MatrixText, mask: MatrixText, span: int) -> None:
        lanes, scalars, shape = self.lanes, self.scalars, self.shape
        columns, nothing = range(0, span, lanes.width), lanes.literal(0, self.dtype)
        sums = {(i, j): StackVariable(nothing) for i in range(shape.height) for j in columns}
        # Past the last row, the last row again: its sums are dropped.
        lines = [a.at(least(self.zero + i, self.height - 1), 0) for i in range(shape.height)]
        with count(scalars, self.zero, self.depth) as k:
            if shape.prefetches:
                ahead = a.at((k & shape.height - 1) + shape.height, k & -shape.height)
                scalars.prefetch(ahead, self.dtype)
            right = {j: lanes.load(self.panel.at(k, j), self.dtype) for j in columns}
            for i, line in enumerate(lines):
                left = lanes.splat(scalars.load(scalars.advance(line, self.dtype, k * a.along), self.dtype))
                for j in columns:
                    sums[i, j].set(self.added(sums[i, j].get(), left, right[j]))

        is_finite = self.zero.equals(0)
        if shape.masked is not None:
            every = [total.get() for total in sums.values()]
            while len(every) > 1:
                every = [*every[2:], every[0] + every[1]]
            is_finite = ~Lane(scalars, BOOL, lanes.any((every[0] - every[0]).differs(0)))
        is_plain = is_finite & self.height.equals(shape.height) & (self.width > columns[-1])
        if not shape.is_ragged:
            is_plain &= self.width.equals(span)
        earlier = earlier._replace(
            start=lanes.either(self.has_earlier, earlier.start), down=self.has_earlier.select(earlier.down, 0)
        )
        with branch(scalars, is_plain):
            last = self.below(self.width - columns[-1]) if shape.is_ragged else None
            for (i, j), total in sums.items():
                inside = last if j == columns[-1] else None
                lanes.store(
                    out.at(i, j), lanes.load(earlier.at(i, j), self.dtype, inside) + total.get(), inside
                )
        with branch(scalars, ~is_plain):
            for (i, j), total in sums.items():
                lanes.store(self.spilled.at(i, j), total.get())
            if shape.masked is not None:
                with branch(scalars, ~is_finite):
                    self.selected_terms(a, mask)
            with (
                count(scalars, self.zero, self.height) as row,
                self.steps(Span(self.zero, self.width), lanes.width) as (column, length),
            ):
                inside = self.below(length)
                before = lanes.load(earlier.at(row, column), self.dtype, inside)
                lanes.store(
                    out.at(row, column), before + lanes.load(self.spilled.at(row, column), self.dtype), inside
                )

    def selected_terms(self, a: MatrixText, mask: MatrixText) -> None:
        """The tile again, without the terms that the loss does not depend on: they may be NaN."""
        lanes, scalars = self.lanes, self.scalars
        with (
            count(scalars, self.zero, self.height) as row,
            self.steps(Span(self.zero, self.width), lanes.width) as (column, length),
        ):
            total, inside = StackVariable(lanes.literal(0, self.dtype)), self.below(length)
            with count(scalars, self.zero, self.depth) as k:
                left = lanes.splat(scalars.load(a.at(row, k), self.dtype))
                if self.shape.masked:
                    flags = lanes.load(mask.at(k, column), BYTE, inside)
                else:
                    flags = lanes.splat(scalars.load(mask.at(row, k), BYTE))
                larger = self.added(total.get(), left, lanes.load(self.panel.at(k, column), self.dtype))
                total.set(flags.differs(0).select(larger, total.get()))
            lanes.store(self.spilled.at(row, column), total.get())
