"""One task of a product of a matrix and a vector, as LLVM text. Its buffers are those of any product."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from fusejit.backends.cpu.control import StackVariable, branch, count, least
from fusejit.backends.cpu.gemm import MatrixText, ProductLoops
from fusejit.backends.cpu.nest import Span
from fusejit.backends.cpu.target import CpuTarget
from fusejit.ir import DType
from fusejit.lanes.language import Lane
from fusejit.lowering.product import ProductLaunch
from fusejit.ops.sources import INDEX

LINES = 8  # of the matrix, read side by side
STRIP = 2048  # elements of the result whose sums stay in the first-level cache


class VectorShape(NamedTuple):
    """What changes the machine code."""

    dtype: DType
    vector: int  # which factor it is
    is_dot: bool  # the terms of each sum are adjacent in the matrix


def vector_shape(launch: ProductLaunch) -> VectorShape:
    vector = int(launch.columns == 1)
    return VectorShape(launch.dtype, vector, launch.strides[1 - vector][vector] == 1)


def vector_numbers(launch: ProductLaunch, share: int) -> list[int]:
    """`share` is the length of a task's part of the result."""
    _, vector, is_dot = vector_shape(launch)
    matrix, _, out, addend = (launch.strides[k] for k in (1 - vector, vector, 2, 3))
    between_lines = matrix[1 - vector if is_dot else vector]
    extents = [launch.rows * launch.columns, launch.inner, launch.adds, share]
    return [*extents, between_lines, out[1 - vector], addend[1 - vector]]


class VectorText(ProductLoops):
    def __init__(self, shape: VectorShape, target: CpuTarget) -> None:
        super().__init__(shape.dtype, target)
        self.shape, self.sums = shape, self.scratch(1, STRIP + self.lanes.width)

    def text(self) -> str:
        scalars, shape = self.scalars, self.shape
        length, self.inner, adds, share, between_lines, out_stride, addend_stride = self.numbers(7)
        matrix = MatrixText(scalars, self.dtype, self.buffer(1 - shape.vector), between_lines, 1)
        self.vector = MatrixText(scalars, self.dtype, self.buffer(shape.vector), self.zero, 1)
        out = MatrixText(scalars, self.dtype, self.buffer(2), out_stride, 1)
        addend = MatrixText(scalars, self.dtype, self.buffer(3), addend_stride, 1)
        first = Lane(scalars, INDEX, "%task") * share
        with self.steps(Span(first, least(first + share, length)), STRIP) as (start, extent):
            if shape.is_dot:
                self.dots(matrix.moved(start, self.zero), extent)
            else:
                self.scaled_lines(matrix.moved(self.zero, start), extent)
            with count(scalars, self.zero, extent) as k:
                before = scalars.load(addend.at(start + k, 0), self.dtype, adds.differs(0))
                scalars.store(out.at(start + k, 0), before + scalars.load(self.sums.at(0, k), self.dtype))
        return self.module()

    def along(self, extent: Lane, body: Callable[[Lane, Lane | None], None]) -> None:
        """Whole vectors, and then a masked one."""
        whole = extent & -self.lanes.width
        with self.steps(Span(self.zero, whole), self.lanes.width) as (k, _):
            body(k, None)
        with branch(self.scalars, whole < extent):
            body(whole, self.below(extent - whole))

    def dots(self, matrix: MatrixText, extent: Lane) -> None:
        lanes = self.lanes
        with self.steps(Span(self.zero, extent), LINES) as (row, height):
            lines = [matrix.moved(row + least(self.zero + i, height - 1), self.zero) for i in range(LINES)]
            totals = [StackVariable(lanes.literal(0, self.dtype)) for _ in lines]

            def add_terms(k: Lane, inside: Lane | None) -> None:
                factor = lanes.load(self.vector.at(0, k), self.dtype, inside)
                for line, total in zip(lines, totals, strict=True):
                    lanes.prefetch(line.at(LINES, k), self.dtype)
                    total.set(self.added(total.get(), lanes.load(line.at(0, k), self.dtype, inside), factor))

            self.along(self.inner, add_terms)
            # Each round adds neighbouring lanes, and so halves the lanes that a line's sum is spread over.
            vectors = [total.get() for total in totals]
            for _ in range(lanes.width.bit_length() - 1):
                pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
                halves = [
                    [lanes.shuffle(range(k, 2 * lanes.width, 2), *pair) for k in (0, 1)] for pair in pairs
                ]
                vectors = [even + odd for even, odd in halves]
            for k, vector in enumerate(vectors):
                lanes.store(self.sums.at(0, row + k * lanes.width), vector)

    def scaled_lines(self, matrix: MatrixText, extent: Lane) -> None:
        lanes, scalars = self.lanes, self.scalars

        def add_lines(first: Lane, number: int) -> None:
            factors = [
                lanes.splat(scalars.load(self.vector.at(0, first + i), self.dtype)) for i in range(number)
            ]

            def add_terms(k: Lane, inside: Lane | None) -> None:
                total = lanes.literal(0, self.dtype)
                for i, factor in enumerate(factors):
                    total = self.added(total, lanes.load(matrix.at(first + i, k), self.dtype, inside), factor)
                lanes.store(self.sums.at(0, k), lanes.load(self.sums.at(0, k), self.dtype) + total)

            self.along(extent, add_terms)

        with self.steps(Span(self.zero, extent), lanes.width) as (k, _):
            lanes.store(self.sums.at(0, k), lanes.literal(0, self.dtype))
        whole = self.inner & -LINES
        with self.steps(Span(self.zero, whole), LINES) as (first, _):
            add_lines(first, LINES)
        with count(scalars, whole, self.inner) as first:
            add_lines(first, 1)
