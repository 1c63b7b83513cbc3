"""The entries of a sparse matrix as traced values, and the arithmetic on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from fusejit import ops
from fusejit.ir import DType, Value, apply
from fusejit.ops.sparse import Compression, SparseProduct
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import asarray
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

Indices = NDArray[np.intp]
MOST_FUSED_DIAGONALS = 16


def known(indices: object) -> NDArray[Any]:
    """The plan goes on only in calls with the same indices."""
    if not isinstance(indices, Tracer):
        return np.asarray(indices) if not isinstance(indices, list | tuple) else known(asarray(indices))
    found = indices.concrete
    return np.asarray(active_trace().force(indices.value, is_lasting=True) if found is None else found)


class Triplets(NamedTuple):
    """Entries at places that are known while tracing. Those at one place add up."""

    rows: Indices
    columns: Indices
    values: Tracer

    def taken(self, positions: Indices) -> Tracer:
        if positions.size == self.values.size and (positions == np.arange(positions.size)).all():
            return self.values
        return asarray(self.values[positions])

    def canonical(self, shape: tuple[int, int]) -> Triplets:
        """Sorted by row, and each place once."""
        places, targets = np.unique(self.rows.astype(np.int64) * shape[1] + self.columns, return_inverse=True)
        rows, columns = np.divmod(places, max(shape[1], 1))
        if places.size == targets.size:
            return Triplets(rows, columns, self.taken(np.argsort(targets)))
        values = self.values.value
        total = ops.scatter_add(ops.const(0, values.dtype, places.shape), [ops.table(targets)], values)
        return Triplets(rows, columns, wrap(total, Kind.ARRAY))


class Entries(NamedTuple):
    """As SciPy stores them. `first` is the known offsets for "dia", and else see `Compression`."""

    format: str
    shape: tuple[int, int]
    data: Tracer
    first: Tracer
    second: Tracer

    @staticmethod
    def of(triplets: Triplets, shape: tuple[int, int]) -> Entries:
        rows, columns, values = triplets.canonical(shape)
        index = np.int32 if max(*shape, rows.size) < 2**31 else np.int64
        pointers = np.searchsorted(rows, np.arange(shape[0] + 1))
        return Entries("csr", shape, values, asarray(columns.astype(index)), asarray(pointers.astype(index)))

    def triplets(self) -> Triplets:
        first = known(self.first).astype(np.intp)
        if self.format == "dia":
            columns = np.broadcast_to(np.arange(self.data.shape[1]), self.data.shape)
            rows = columns - first[:, None]
            inside = (rows >= 0) & (rows < self.shape[0]) & (columns < self.shape[1])
            return Triplets(rows[inside], columns[inside], asarray(self.data.ravel()[np.flatnonzero(inside)]))
        second = known(self.second).astype(np.intp)
        if self.format == "coo":
            return Triplets(first, second, self.data)
        major = np.repeat(np.arange(second.size - 1), np.diff(second))
        return (
            Triplets(major, first, self.data) if self.format == "csr" else Triplets(first, major, self.data)
        )

    def transposed(self) -> Entries:
        shape = self.shape[1], self.shape[0]
        if self.format == "dia":
            rows, columns, values = self.triplets()
            return Entries.of(Triplets(columns, rows, values), shape)
        if self.format == "coo":
            return Entries("coo", shape, self.data, self.second, self.first)
        return self._replace(format="csr" if self.format == "csc" else "csc", shape=shape)

    def operands(self, dtype: DType) -> tuple[Compression, list[Value]]:
        """As the ops take it."""
        if self.format == "dia":
            return Entries.of(self.triplets(), self.shape).operands(dtype)
        values = [ops.cast(self.data.value, dtype), self.first.value, self.second.value]
        return Compression(self.format, self.shape), values

    def times(self, x: Tracer) -> Tracer:
        if x.shape[0] != self.shape[1]:
            raise ValueError(f"matmul: dimension mismatch between shapes {self.shape} and {x.shape}")
        dtype = np.result_type(self.data.dtype, x.dtype)
        if self.format == "dia" and len(self.data) <= MOST_FUSED_DIAGONALS:
            return self._stencil(asarray(x, dtype))
        compression, values = self.operands(dtype)
        return wrap(apply(SparseProduct(compression), *values, ops.cast(x.value, dtype)), Kind.ARRAY)

    def _stencil(self, x: Tracer) -> Tracer:
        """A few diagonals are shifted slices, which fuse with their neighbours."""
        total = ops.const(0, x.dtype, (self.shape[0], *x.shape[1:]))
        for k, offset in enumerate(known(self.first).tolist()):
            start, stop = max(offset, 0), min(self.shape[0] + offset, self.shape[1], self.data.shape[1])
            if start < stop:
                term = self.data[k, start:stop].reshape(-1, *[1] * (x.ndim - 1)) * x[start:stop]
                box = (range(start - offset, stop - offset), *map(range, x.shape[1:]))
                total = total + ops.pad(term.value, box, total.shape)
        return wrap(total, Kind.ARRAY)

    def dense(self) -> Tracer:
        compression, (data, *structure) = self.operands(self.data.dtype)
        places = [ops.cast(index, np.intp) for index in compression.coordinates(*structure)]
        return wrap(ops.scatter_add(ops.const(0, data.dtype, self.shape), places, data), Kind.ARRAY)


def joined(parts: Sequence[Triplets]) -> Triplets:
    rows, columns, values = zip(*parts, strict=True)
    return Triplets(np.concatenate(rows), np.concatenate(columns), asarray(tnp.concatenate(values)))


def pairs_by_key(left: Indices, right: Indices) -> tuple[Indices, Indices]:
    """The positions of every pair of equal keys."""
    order = np.argsort(right, kind="stable")
    starts, stops = (np.searchsorted(right[order], left, side) for side in ("left", "right"))
    counts = stops - starts
    of_left = np.repeat(np.arange(left.size), counts)
    return of_left, order[np.arange(of_left.size) + np.repeat(stops - np.cumsum(counts), counts)]


def product(a: Triplets, b: Triplets) -> Triplets:
    i, j = pairs_by_key(a.columns, b.rows)
    return Triplets(a.rows[i], b.columns[j], a.taken(i) * b.taken(j))


def hadamard(a: Triplets, b: Triplets, width: int) -> Triplets:
    i, j = pairs_by_key(a.rows * width + a.columns, b.rows * width + b.columns)
    return Triplets(a.rows[i], a.columns[i], a.taken(i) * b.taken(j))


def kronecker(a: Triplets, b: Triplets, shape: tuple[int, int]) -> Triplets:
    """`shape` is that of `b`."""
    rows, columns = (np.add.outer(x * n, y).ravel() for x, y, n in zip(a[:2], b[:2], shape, strict=True))
    return Triplets(rows, columns, asarray((a.values[:, None] * b.values).ravel()))
