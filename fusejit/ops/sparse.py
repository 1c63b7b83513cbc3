"""Products and solves with a sparse matrix, whose arrays are ordinary values. SciPy does the work."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fusejit.compile_thread import imported
from fusejit.ir import Array, Cotangent, Node, Terms, Type, Value, apply
from fusejit.ops.cotangents import dense
from fusejit.ops.indexing import gather
from fusejit.ops.library import OnHost, conjugate
from fusejit.ops.pointwise import BOOL, cast
from fusejit.ops.reductions import reduce
from fusejit.ops.views import broadcast, positions, reshape

FLIPPED = {"csr": "csc", "csc": "csr", "coo": "coo"}
KEPT_FACTORS, KEPT_FACTOR_ENTRIES = 8, 1 << 24


@dataclass(frozen=True)
class Compression:
    """How `(data, first, second)` make a matrix: with indices and pointers, or for "coo" rows and columns."""

    format: str
    shape: tuple[int, int]

    def matrix(self, data: Array, first: Array, second: Array) -> Any:
        """Without SciPy's checks, which would take longer than a small product."""
        kind, fields = _empty(self)
        made: Any = object.__new__(kind)
        vars(made).update(fields)
        made.data = data
        if self.format != "coo":
            made.indices, made.indptr = first, second
        elif "coords" in fields:
            made.coords = first, second
        else:
            made.row, made.col = first, second
        return made

    def transposed(self, first: Value, second: Value) -> tuple[Compression, Value, Value]:
        flipped = Compression(FLIPPED[self.format], (self.shape[1], self.shape[0]))
        return (flipped, second, first) if self.format == "coo" else (flipped, first, second)

    def coordinates(self, first: Value, second: Value) -> tuple[Value, Value]:
        if self.format == "coo":
            return first, second
        major = apply(Uncompress(first.size), second)
        return (major, first) if self.format == "csr" else (first, major)


@lru_cache(maxsize=64)
def _empty(compression: Compression) -> tuple[type, dict[str, object]]:
    empty = getattr(imported("scipy.sparse"), f"{compression.format}_array")(compression.shape)
    fields = {name: part for name, part in vars(empty).items() if not name.startswith("_has_")}
    return type(empty), fields | {"has_canonical_format": False} if compression.format == "coo" else fields


@dataclass(frozen=True)
class Uncompress(OnHost):
    """The row of each of `count` entries, from the pointers to the rows."""

    count: int

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((self.count,), np.dtype(np.intp))]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return [np.repeat(np.arange(arrays[0].size - 1), np.diff(arrays[0]))]


def at_entries(compression: Compression, first: Value, second: Value, left: Value, right: Value) -> Value:
    """`left @ right.T` at the stored entries. Vectors count as columns."""
    rows, columns = (cast(index, np.intp) for index in compression.coordinates(first, second))
    if left.ndim == 1:
        return gather(left, [rows]) * gather(right, [columns])
    shape = (rows.size, left.shape[1])
    a, b = (
        gather(x, [broadcast(reshape(index, (rows.size, 1)), shape), positions(shape, 1)])
        for x, index in ((left, rows), (right, columns))
    )
    return reduce(np.add, a * b, [1])


@dataclass(frozen=True)
class SparseProduct(OnHost):
    """`(data, first, second, x)`, where `x` is a vector or a matrix of the data's dtype."""

    compression: Compression

    @property
    def name(self) -> str:
        return "sparse_product"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((self.compression.shape[0], *inputs[3].shape[1:]), inputs[3].dtype)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        product = self.compression.matrix(*arrays[:3]) @ arrays[3]
        return [np.reshape(product, (self.compression.shape[0], *arrays[3].shape[1:]))]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        (data, first, second, x), incoming = node.inputs, dense(g)
        flipped, *structure = self.compression.transposed(first, second)
        of_data = at_entries(self.compression, first, second, incoming, conjugate(x))
        of_x = apply(SparseProduct(flipped), conjugate(data), *structure, incoming)
        return [Cotangent(of_data), None, None, Cotangent(of_x)]


class Factors(NamedTuple):
    key: object
    arrays: list[Array]
    lu: Any  # None if the matrix is singular


_recent: list[Factors] = []


def _factors(
    compression: Compression, options: tuple[tuple[str, object], ...], arrays: Sequence[Array]
) -> Any:
    """The latest are kept, so that the steps of a loop and their adjoints share one factorisation."""
    global _recent
    key = compression, options, arrays[0].dtype
    for found in _recent:
        if found.key == key and all(map(np.array_equal, found.arrays, arrays)):
            return found.lu
    copies = [np.array(array) for array in arrays]
    try:
        matrix = compression.matrix(*copies).tocsc(copy=True)
        lu = imported("scipy.sparse.linalg").splu(matrix, **dict(options))
    except RuntimeError:
        lu = None
    kept = [Factors(key, copies, lu), *_recent[: KEPT_FACTORS - 1]]
    while len(kept) > 1 and sum(each.lu.nnz for each in kept if each.lu) > KEPT_FACTOR_ENTRIES:
        kept.pop()
    _recent = kept
    return lu


@dataclass(frozen=True)
class SparseFactorise(OnHost):
    """`(data, first, second)`: whether the matrix is regular."""

    compression: Compression
    options: tuple[tuple[str, object], ...] = ()

    @property
    def name(self) -> str:
        return "splu"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((), BOOL)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return [np.array(_factors(self.compression, self.options, arrays) is not None)]


@dataclass(frozen=True)
class SparseSolve(OnHost):
    """`(data, first, second, b)`, with the matrix or its transpose. A singular one gives NaN."""

    compression: Compression
    options: tuple[tuple[str, object], ...] = ()
    is_transposed: bool = False
    warns: bool = False

    @property
    def name(self) -> str:
        return "sparse_solve"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[3].shape, inputs[3].dtype)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        if (lu := _factors(self.compression, self.options, arrays[:3])) is not None:
            return [lu.solve(arrays[3], "T" if self.is_transposed else "N")]
        if self.warns:
            category = imported("scipy.sparse.linalg").MatrixRankWarning
            warnings.warn("Matrix is exactly singular", category, stacklevel=1)
        return [np.full_like(arrays[3], np.nan)]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        data, first, second, _ = node.inputs
        other = replace(self, is_transposed=not self.is_transposed, warns=False)
        adjoint = apply(other, data, first, second, conjugate(dense(g)))
        pair = (node.output, adjoint) if self.is_transposed else (adjoint, node.output)
        of_data = -conjugate(at_entries(self.compression, first, second, *pair))
        return [Cotangent(of_data), None, None, Cotangent(conjugate(adjoint))]


@dataclass(frozen=True)
class FactoredSolve(OnHost):
    """`(b,)`, with factors that were made outside and never change."""

    lu: Any = field(repr=False)
    is_transposed: bool = False

    @property
    def name(self) -> str:
        return "sparse_solve"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return [self.lu.solve(arrays[0], "T" if self.is_transposed else "N")]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        other = replace(self, is_transposed=not self.is_transposed)
        return [Cotangent(conjugate(apply(other, conjugate(dense(g)))))]
