"""Compiled routines of SciPy's that are linear in one operand, or solve an equation that is."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fusejit.compile_thread import imported
from fusejit.ir import Array, Cotangent, Namespace, Node, Terms, Type, Value, apply, apply_many
from fusejit.ops.cotangents import dense
from fusejit.ops.indexing import gather
from fusejit.ops.library import OnHost, conjugate
from fusejit.ops.linalg import SolveTriangular, above_diagonal
from fusejit.ops.matmul import adjoint, matmul
from fusejit.ops.pointwise import BOOL
from fusejit.ops.promotion import where
from fusejit.ops.reductions import reduce
from fusejit.ops.sources import table
from fusejit.ops.spectra import Eigh
from fusejit.ops.views import broadcast, positions, reshape, take_box

INDEX = np.dtype(np.intp)
TRANSPOSED_TYPE = {1: 1, 2: 3, 3: 2, 4: 4}


def routine(name: str) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(imported(f"scipy.{module}"), function)


@dataclass(frozen=True)
class PlainRoutine(OnHost):
    """SciPy's own values, for a rule that takes its derivative from elsewhere."""

    function: str
    types: tuple[Type, ...]
    options: tuple[tuple[str, object], ...] = ()
    keywords: tuple[str, ...] = ()  # the names of the last arrays

    @property
    def name(self) -> str:
        return self.function.rpartition(".")[2]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return self.types

    def compute(self, *arrays: Array) -> Sequence[Array]:
        count = len(arrays) - len(self.keywords)
        named = dict(zip(self.keywords, (x[()] for x in arrays[count:]), strict=True))
        given = ((arrays[0], arrays[1].copy()), arrays[2]) if self.name == "lu_solve" else arrays[:count]
        results = routine(self.function)(*given, **named, **dict(self.options))
        return results if isinstance(results, tuple) else [results]


class Equation(OnHost):
    """Its results are a solution like its last input, and whether there is one."""

    def solve(self, *arrays: Array) -> Array:
        raise NotImplementedError

    def gradients(self, inputs: Sequence[Value], solution: Value, g: Value) -> Sequence[Value]:
        raise NotImplementedError

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[-1].shape, inputs[-1].dtype), ((), BOOL)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        try:
            return [self.solve(*arrays), np.ones((), bool)]
        except np.linalg.LinAlgError:
            return [np.full_like(arrays[-1], np.nan), np.zeros((), bool)]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        return list(map(Cotangent, self.gradients(node.inputs, node.outputs[0], dense(g))))

    def __call__(self, *inputs: Value) -> Value:
        return apply_many(self, *inputs)[0]


def shifted(x: Value, index: Sequence[Value], axis: int) -> tuple[Value, Value]:
    """`x[index]`, where the index of one axis may be out of range, and whether it is in range."""
    inside = (index[axis] >= 0) & (index[axis] < x.shape[axis])
    safe = [where(inside, part, 0) if k == axis else part for k, part in enumerate(index)]
    return gather(x, safe), inside


@dataclass(frozen=True)
class SolveBanded(Equation):
    """`(bands, b)`, with `b` a matrix."""

    below: int
    above: int

    @property
    def name(self) -> str:
        return "solve_banded"

    def solve(self, *arrays: Array) -> Array:
        return np.asarray(
            routine("linalg.solve_banded")((self.below, self.above), *arrays, check_finite=False)
        )

    def gradients(self, inputs: Sequence[Value], solution: Value, g: Value) -> Sequence[Value]:
        bands = inputs[0]
        band, column = positions(bands.shape, 0), positions(bands.shape, 1)
        turned, inside = shifted(bands, [self.below + self.above - band, column + band - self.below], 1)
        of_b = SolveBanded(self.above, self.below)(where(inside, conjugate(turned), 0), g)
        band, column, side = (positions((*bands.shape, g.shape[1]), axis) for axis in range(3))
        at_rows, inside = shifted(of_b, [column + band - self.above, side], 0)
        return [-reduce(np.add, where(inside, at_rows * conjugate(solution), 0), [2]), of_b]


@dataclass(frozen=True)
class Sylvester(Equation):
    """`(a, b, q)`: the `x` with `a @ x + x @ b == q`."""

    def solve(self, *arrays: Array) -> Array:
        if not all(np.isfinite(array).all() for array in arrays[:2]):
            raise np.linalg.LinAlgError
        return np.asarray(routine("linalg.solve_sylvester")(*arrays))

    def gradients(self, inputs: Sequence[Value], solution: Value, g: Value) -> Sequence[Value]:
        of_q = self(adjoint(inputs[0]), adjoint(inputs[1]), g)
        return [-matmul(of_q, adjoint(solution)), -matmul(adjoint(solution), of_q), of_q]


@dataclass(frozen=True)
class Sqrtm(Equation):
    """It fails if the root of a real matrix is not real."""

    def solve(self, *arrays: Array) -> Array:
        root = routine("linalg.sqrtm")(*arrays)
        if root.dtype.kind == "c" and arrays[0].dtype.kind != "c":
            raise np.linalg.LinAlgError
        return np.asarray(root)

    def gradients(self, inputs: Sequence[Value], solution: Value, g: Value) -> Sequence[Value]:
        return [Sylvester()(adjoint(solution), adjoint(solution), g)]


@dataclass(frozen=True)
class PivotOrder(OnHost):
    """The order of the rows after LAPACK's swaps, and its inverse."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, INDEX)] * 2

    def compute(self, *arrays: Array) -> Sequence[Array]:
        order = list(range(len(arrays[0])))
        for row, other in enumerate(arrays[0].tolist()):
            order[row], order[other] = order[other], order[row]
        return [np.array(order, INDEX), np.argsort(order)]


def rows_of(x: Value, order: Value) -> Value:
    return gather(x, [broadcast(reshape(order, (order.size, 1)), x.shape), positions(x.shape, 1)])


def triangles(lu: Value) -> tuple[Value, Value]:
    height = above_diagonal(lu)
    return where(height < 0, lu, 0) + (abs(height) < 1), where(height >= 0, lu, 0)


@dataclass(frozen=True)
class LuFactor(OnHost):
    @property
    def name(self) -> str:
        return "lu_factor"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype), (inputs[0].shape[:1], np.dtype(np.int32))]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return routine("linalg.lu_factor")(*arrays, check_finite=False)  # type: ignore[no-any-return]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        (lu, pivots), incoming = node.outputs, dense(g)
        (lower, upper), is_below = triangles(lu), above_diagonal(lu) < 0
        inner = where(is_below, matmul(adjoint(lower), incoming), matmul(incoming, adjoint(upper)))
        solve = SolveTriangular(lower=False)
        permuted = adjoint(solve(upper, adjoint(solve(adjoint(lower), inner))))
        return [Cotangent(rows_of(permuted, apply_many(PivotOrder(), pivots)[1]))]


@dataclass(frozen=True)
class ScipyEigh(Eigh):
    """SciPy's driver gives the vectors other signs than NumPy's."""

    @property
    def name(self) -> str:
        return "eigh"

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        (a,) = arrays
        if xp is not np:
            return [xp.asarray(result) for result in self.compute(np, xp.asnumpy(a))]
        if a.ndim > 2:
            return [np.stack(parts) for parts in zip(*[self.compute(np, each) for each in a], strict=True)]
        results = routine("linalg.eigh")(
            a, lower=self.lower, eigvals_only=not self.vectors, check_finite=False
        )
        return results if self.vectors else [results]


def flipped(x: Value, axes: Sequence[int]) -> Value:
    return take_box(x, tuple(range(n)[:: -1 if k in axes else 1] for k, n in enumerate(x.shape)))


@dataclass(frozen=True)
class LinearFilter(OnHost):
    """`(b, a, x)`: `lfilter` along the rows of a matrix, from rest."""

    @property
    def name(self) -> str:
        return "lfilter"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[2].shape, inputs[2].dtype)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return [routine("signal.lfilter")(*arrays)]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        (b, a, x), backwards = node.inputs, flipped(dense(g), [1])

        def through(top: Value) -> Value:
            return flipped(apply(self, conjugate(top), conjugate(a), backwards), [1])

        residual = through(table(np.ones(1, b.dtype)))

        def at_lags(signal: Value, count: int) -> Value:
            lag, row, time = (positions((count, *signal.shape), axis) for axis in range(3))
            earlier, inside = shifted(signal, [row, time - lag], 1)
            return reduce(np.add, where(inside, residual * conjugate(earlier), 0), [1, 2])

        return list(map(Cotangent, (at_lags(x, b.size), -at_lags(node.output, a.size), through(b))))


@dataclass(frozen=True)
class Convolution(OnHost):
    """The full one of two arrays, or its valid part if the first is the larger."""

    is_full: bool
    method: str = "auto"

    @property
    def name(self) -> str:
        return "convolve"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        a, b = inputs
        return [
            (
                tuple(
                    m + n - 1 if self.is_full else m - n + 1 for m, n in zip(a.shape, b.shape, strict=True)
                ),
                a.dtype,
            )
        ]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return [routine("signal.convolve")(*arrays, "full" if self.is_full else "valid", self.method)]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        incoming, axes = dense(g), range(node.output.ndim)
        a, b = (conjugate(flipped(x, axes)) for x in node.inputs)
        valid, full = Convolution(False, self.method), Convolution(True, self.method)
        if self.is_full:
            return [Cotangent(apply(valid, incoming, b)), Cotangent(apply(valid, incoming, a))]
        return [Cotangent(apply(full, incoming, b)), Cotangent(apply(valid, a, incoming))]


@dataclass(frozen=True)
class TrigTransform(OnHost):
    """`dct` or `dst` along one axis."""

    function: str
    type: int
    axis: int
    norm: str

    @property
    def name(self) -> str:
        return self.function

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def compute(self, *arrays: Array) -> Sequence[Array]:
        return [routine(f"fft.{self.function}")(arrays[0], self.type, axis=self.axis, norm=self.norm)]

    def _weights(self, like: Value) -> Value:
        """Unless it is orthogonal, the transform counts some of its end points half."""
        weights = np.ones(like.shape[self.axis], np.finfo(like.dtype).dtype)
        ends = {("dct", 1): [0, -1], ("dct", 3): [0], ("dst", 3): [-1]}.get((self.function, self.type), [])
        weights[ends] = 1 if self.norm == "ortho" else 0.5
        return table(weights.reshape(-1, *[1] * (like.ndim - 1 - self.axis)))

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        other, incoming = replace(self, type=TRANSPOSED_TYPE[self.type]), dense(g)
        return [Cotangent(self._weights(incoming) * apply(other, incoming / other._weights(incoming)))]
