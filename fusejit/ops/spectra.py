"""Eigenvalues and singular values, on stacks of matrices.

Where two are equal their vectors have no derivative, but a vector beside them has, and so has a symmetric
function of the values. The rules divide by a gap only where the result needs it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.errors import TraceError
from fusejit.ir import Array, Cotangent, Namespace, Node, Terms, Type, Value, apply, apply_many
from fusejit.ops import ufuncs
from fusejit.ops.cotangents import dense
from fusejit.ops.library import Stacked, conjugate
from fusejit.ops.linalg import (
    Fallible,
    Inv,
    above_diagonal,
    as_column,
    as_row,
    folded,
    hermitian,
    largest,
    real_dtype,
)
from fusejit.ops.matmul import adjoint, matmul, swapped
from fusejit.ops.pointwise import cast, parts
from fusejit.ops.promotion import where
from fusejit.ops.reductions import reduce
from fusejit.ops.sources import full_like, mask_of
from fusejit.ops.views import positions

ROUNDING = 8  # in units of the last place of the largest value: a smaller gap is a tie


def _epsilon(x: Value) -> float:
    return float(np.finfo(x.dtype).eps)


def _gaps(values: Value) -> Value:
    """`values[j] - values[i]` at (i, j)."""
    return as_row(values) - as_column(values)


def _is_tie(values: Value) -> Value:
    return abs(_gaps(values)) <= ROUNDING * _epsilon(values) * largest(as_row(values))


def _is_diagonal(x: Value) -> Value:
    return ufuncs.equal(above_diagonal(x), 0)


def _diagonal(x: Value) -> Value:
    return reduce(np.add, where(_is_diagonal(x), x, 0), [x.ndim - 2])


def _used_columns(g: Cotangent) -> Value:
    return reduce(np.maximum, mask_of(g), [g.value.ndim - 2], keepdims=True)


def _over_gaps(x: Value, values: Value, used: Value) -> Value:
    """`x` over the gaps where it is `used`, off the diagonal. A tie gives NaN, even if rounding split it."""
    used = used & ~_is_diagonal(x)
    return where(used, x / where(used, where(_is_tie(values), np.nan, _gaps(values)), 1), 0)


@dataclass(frozen=True)
class Recomposed(Stacked):
    """`(a, values, u, vh, g)`: `u @ diag(g) @ vh`, the gradient of a function of the values of `a`.

    Its own rule goes straight to `a`, not through the vectors. At a tie it needs a sixth input: how fast `g`
    changes as each value grows at the rate of its position. `lower` is None for singular values.
    """

    lower: bool | None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def expanded(self, *inputs: Value) -> Sequence[Value]:
        u, vh, g = inputs[2:5]
        return [matmul(u * as_row(g), vh)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        u, vh, g = arrays[2:5]
        return xp.matmul(u * g[..., None, :], vh)

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        (incoming,), (_, values, u, vh, g, *rates) = map(dense, filter(None, cotangents)), node.inputs
        within = matmul(matmul(adjoint(u), incoming), adjoint(vh))
        quotients = _divided_differences(g, values, *rates)
        if self.lower is not None:
            of_a = folded(matmul(matmul(u, quotients * within), vh), self.lower)
        else:
            turning = (as_row(g) + as_column(g)) / (as_row(values) + as_column(values))
            turning = turning if u.dtype.kind == "c" else where(_is_diagonal(within), 0, turning)
            inner = (quotients * (within + adjoint(within)) + turning * (within - adjoint(within))) / 2
            of_a = matmul(matmul(u, inner), vh)
            if u.shape[-2] > u.shape[-1]:
                of_a += matmul((matmul(incoming, adjoint(vh)) - matmul(u, within)) * as_row(g / values), vh)
            if vh.shape[-1] > vh.shape[-2]:
                of_a += matmul(u * as_row(g / values), matmul(adjoint(u), incoming) - matmul(within, vh))
        first, last = self.masked_by_item(node, cotangents, [of_a, parts(_diagonal(within))[0]])
        return [first, None, None, None, last, *[None] * len(rates)]


def _divided_differences(g: Value, values: Value, rates: Value | None = None) -> Value:
    """Of `g` over `values`, zero on the diagonal. Near a tie the quotient has no digits, but a limit."""
    gaps, changes, root = _gaps(values), _gaps(g), _epsilon(values) ** 0.5
    is_near = _is_tie(values) | (abs(gaps) <= root * abs(as_row(values)))
    if rates is None:
        limit, is_smooth = full_like(gaps, np.nan), is_near
    else:
        limit = _gaps(rates) / cast(above_diagonal(gaps), rates.dtype)
        is_smooth = is_near & ~(abs(changes - limit * gaps) > root * largest(as_row(g)))
    return where(_is_diagonal(gaps), 0, where(is_smooth, limit, changes / gaps))


def ranks(values: Value) -> Value:
    """The direction along which `Recomposed` needs the change of `g`."""
    return cast(positions(values.shape, values.ndim - 1), values.dtype)


@dataclass(frozen=True)
class Eigh(Fallible):
    """Eigenvalues, and eigenvectors if `vectors`, from one triangle."""

    lower: bool
    vectors: bool

    def result_types(self, *inputs: Value) -> Sequence[Type]:
        (a,) = inputs
        return [(a.shape[:-1], real_dtype(a)), (a.shape, a.dtype)][: 1 + self.vectors]

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        a, side = hermitian(xp, arrays[0], self.lower), "L" if self.lower else "U"
        return tuple(xp.linalg.eigh(a, side)) if self.vectors else [xp.linalg.eigvalsh(a, side)]

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        (a,), values, (of_values, of_vectors) = node.inputs, node.outputs[0], cotangents[:2]
        v = (node.outputs if self.vectors else apply_many(Eigh(self.lower, True), a))[1]
        terms = []
        if of_values is not None:
            terms.append(apply(Recomposed(self.lower), a, values, v, adjoint(v), dense(of_values)))
        if of_vectors is not None:
            mixing = _over_gaps(matmul(adjoint(v), dense(of_vectors)), values, _used_columns(of_vectors))
            terms.append(matmul(matmul(v, mixing), adjoint(v)))
        return self.masked_by_item(node, cotangents, [folded(sum(terms[1:], terms[0]), self.lower)])


@dataclass(frozen=True)
class Eig(Fallible):
    """Eigenvalues, and right eigenvectors of length one if `vectors`. Both are complex."""

    vectors: bool

    def result_types(self, *inputs: Value) -> Sequence[Type]:
        (a,) = inputs
        dtype = np.result_type(a.dtype, np.complex64)
        return [(a.shape[:-1], dtype), (a.shape, dtype)][: 1 + self.vectors]

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        (a,) = arrays
        if xp is not np:  # few versions of CuPy have it
            return [xp.asarray(result) for result in self.compute(np, xp.asnumpy(a))]
        results = np.linalg.eig(a) if self.vectors else [np.linalg.eigvals(a)]
        return [result.astype(np.result_type(a.dtype, np.complex64)) for result in results]

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        (a,), (of_values, of_vectors) = node.inputs, cotangents[:2]
        # LAPACK may order the values otherwise when it finds the vectors too.
        values, v, _ = node.outputs if self.vectors else apply_many(Eig(True), a)
        inner = full_like(v, 0)
        if of_values is not None:
            g = dense(of_values) if self.vectors else _reordered(dense(of_values), node.outputs[0], values)
            inner = where(_is_diagonal(v), as_row(g), inner)
        if of_vectors is not None:
            within = matmul(adjoint(v), dense(of_vectors))
            turning = within - matmul(adjoint(v), v) * as_row(parts(_diagonal(within))[0])
            inner += _over_gaps(turning, conjugate(values), _used_columns(of_vectors))
        left = Inv()(v)
        # Where vectors coincide, their inverse is rounding error.
        trust = where(largest(left) < 0.01 / _epsilon(v) ** 0.5, full_like(largest(left), 1), np.nan)
        gradient = matmul(matmul(adjoint(left), inner), adjoint(v)) * trust
        return self.masked_by_item(node, cotangents, [cast(gradient, a.dtype)])


def _reordered(g: Value, values: Value, wanted: Value) -> Value:
    """`g` belongs to `values`. Each of `wanted` takes the mean over those nearest to it."""
    distances, axes = abs(as_column(values) - as_row(wanted)), [g.ndim - 1]
    is_nearest = distances <= reduce(np.minimum, distances, axes, keepdims=True)
    count = reduce(np.add, cast(is_nearest, distances.dtype), axes)
    return reduce(np.add, where(is_nearest, as_column(g), 0), axes) / count


@dataclass(frozen=True)
class Svd(Fallible):
    """Singular values, then `u` and `vh` if `vectors`."""

    vectors: bool
    full: bool = False

    def result_types(self, *inputs: Value) -> Sequence[Type]:
        (a,) = inputs
        *stack, m, n = a.shape
        k = min(m, n)
        factors = [(*stack, m, m if self.full else k), (*stack, n if self.full else k, n)]
        return [((*stack, k), real_dtype(a)), *[(shape, a.dtype) for shape in factors if self.vectors]]

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        if not self.vectors:
            return [xp.linalg.svd(arrays[0], compute_uv=False)]
        u, s, vh = xp.linalg.svd(arrays[0], full_matrices=self.full)
        return s, u, vh

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        (a,), s, (of_s, of_u, of_vh) = node.inputs, node.outputs[0], (*cotangents, None)[:3]
        thin = self.vectors and (not self.full or a.shape[-1] == a.shape[-2])
        _, u, vh, _ = node.outputs if thin else apply_many(Svd(True), a)
        if (of_u or of_vh) and not thin:
            raise TraceError(f"{node.source}: the gradient of singular vectors needs full_matrices=False.")
        terms = [] if of_s is None else [apply(Recomposed(None), a, s, u, vh, dense(of_s))]
        if of_u is not None:
            terms.append(_through_left_vectors(of_u, u, s, vh))
        if of_vh is not None:
            terms.append(adjoint(_through_left_vectors(of_vh.moved(adjoint), adjoint(vh), s, adjoint(u))))
        return self.masked_by_item(node, cotangents, [sum(terms[1:], terms[0])])


def _through_left_vectors(incoming: Cotangent, u: Value, s: Value, vh: Value) -> Value:
    g, used = dense(incoming), _used_columns(incoming)
    within, either = matmul(adjoint(u), g), used | swapped(used)
    skew, scale = within - adjoint(within), where(used, as_row(s), 1)
    sums = where(either & ~_is_diagonal(skew), as_row(s) + as_column(s), 1)
    mixing = _over_gaps(skew, s, either) * (as_row(s) / sums)
    if u.dtype.kind == "c":
        # Only the phase of `u` against that of `v` is defined, and each of them takes half of its change.
        mixing += where(_is_diagonal(skew), skew / (4 * scale), 0)
    left = matmul(u, mixing)
    if u.shape[-2] > u.shape[-1]:
        left += (g - matmul(u, within)) / scale
    return matmul(left, vh)
