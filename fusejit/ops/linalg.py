"""Solvers and factorisations, on stacks of matrices.

None of them raises. One that can fail has a last output, a flag for each matrix that is false if it did; the
front end turns that into NumPy's LinAlgError. A gradient is taken of the function as it is computed: a
routine that reads one triangle has no gradient in the other.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.compile_thread import imported
from fusejit.errors import TraceError
from fusejit.ir import Array, DType, Namespace, Node, Type, Value, apply, apply_many
from fusejit.ops import ufuncs
from fusejit.ops.elementwise import FREXP_EXPONENT
from fusejit.ops.library import Stacked, conjugate
from fusejit.ops.matmul import adjoint, matmul
from fusejit.ops.pointwise import BOOL, parts
from fusejit.ops.promotion import where
from fusejit.ops.reductions import reduce
from fusejit.ops.sources import const, full_like
from fusejit.ops.views import concatenate, positions, reshape, take_box


def real_dtype(value: Value) -> DType:
    return np.finfo(value.dtype).dtype


def _scipy_linalg(xp: Namespace) -> Namespace:
    return imported("scipy.linalg" if xp is np else "cupyx.scipy.linalg")


def above_diagonal(x: Value) -> Value:
    """How far each element lies above the diagonal."""
    return positions(x.shape, x.ndim - 1) - positions(x.shape, x.ndim - 2)


def _triangle(x: Value, lower: bool) -> Value:
    return where(above_diagonal(x) <= 0 if lower else above_diagonal(x) >= 0, x, 0)


def _halved_diagonal(x: Value) -> Value:
    return where(ufuncs.equal(above_diagonal(x), 0), 0.5 * x, x)


def folded(gradient: Value, lower: bool) -> Value:
    """The gradient of a Hermitian matrix, moved to the triangle that it was read from."""
    return _triangle(_halved_diagonal(gradient + adjoint(gradient)), lower)


def as_row(vector: Value) -> Value:
    return reshape(vector, (*vector.shape[:-1], 1, vector.shape[-1]))


def as_column(vector: Value) -> Value:
    return reshape(vector, (*vector.shape, 1))


def per_matrix(scalars: Value) -> Value:
    return reshape(scalars, (*scalars.shape, 1, 1))


def given(incoming: Sequence[Value | None]) -> Value:
    """The gradient of the only result that has one."""
    assert incoming[0] is not None
    return incoming[0]


def largest(x: Value) -> Value:
    """The largest magnitude in each matrix."""
    return reduce(np.maximum, abs(x), [x.ndim - 2, x.ndim - 1], keepdims=True)


class Fallible(Stacked):
    def result_types(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[-1].shape, inputs[-1].dtype)]

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        raise NotImplementedError

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [*self.result_types(*inputs), (inputs[0].shape[:-2], BOOL)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> tuple[Array, ...]:
        stack = arrays[0].shape[:-2]
        try:
            return (*self.compute(xp, *arrays), xp.ones(stack, bool))
        except np.linalg.LinAlgError:
            pass
        if stack and len(arrays[0]) > 1:
            # The other matrices keep their results: under vmap, the one that failed may never be used.
            middle = len(arrays[0]) // 2
            halves = [
                self.evaluate(xp, *[x[part] for x in arrays]) for part in (slice(middle), slice(middle, None))
            ]
            return tuple(xp.concatenate(pair) for pair in zip(*halves, strict=True))
        if stack:
            return tuple(y[None] for y in self.evaluate(xp, *[x[0] for x in arrays]))
        types = self.result_types(*[Value(x.shape, x.dtype) for x in arrays])
        return (*[xp.full(shape, np.nan, dtype) for shape, dtype in types], xp.zeros((), bool))

    def __call__(self, *inputs: Value) -> Value:
        """The first result, whether or not the call succeeds."""
        return apply_many(self, *inputs)[0]


@dataclass(frozen=True)
class Solve(Fallible):
    """`(a, b)` with the same stack axes."""

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        return [xp.linalg.solve(*arrays)]

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        of_b = self(adjoint(node.inputs[0]), given(incoming))
        return [-matmul(of_b, adjoint(node.outputs[0])), of_b]


@dataclass(frozen=True)
class SolveTriangular(Fallible):
    """`(a, b)` with the same stack axes. Reads one triangle of `a`."""

    lower: bool

    @property
    def name(self) -> str:
        return "solve_triangular"

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        a, b = arrays
        if a.ndim > 2 or (xp is np and not importlib.util.find_spec("scipy")):
            return [xp.linalg.solve(xp.tril(a) if self.lower else xp.triu(a), b)]
        return [_scipy_linalg(xp).solve_triangular(a, b, lower=self.lower, check_finite=False)]

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        of_b = SolveTriangular(not self.lower)(adjoint(node.inputs[0]), given(incoming))
        return [_triangle(-matmul(of_b, adjoint(node.outputs[0])), self.lower), of_b]


@dataclass(frozen=True)
class Inv(Fallible):
    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        return [xp.linalg.inv(*arrays)]

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        turned = adjoint(node.outputs[0])
        return [-matmul(matmul(turned, given(incoming)), turned)]


@dataclass(frozen=True)
class Cholesky(Fallible):
    """The lower factor, from the lower triangle."""

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        return [xp.linalg.cholesky(hermitian(xp, arrays[0], lower=True))]

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        upper, solve = adjoint(node.outputs[0]), SolveTriangular(lower=False)
        inner = _halved_diagonal(_triangle(matmul(upper, _triangle(given(incoming), True)), True))
        return [folded(solve(upper, adjoint(solve(upper, inner))), lower=True)]


def hermitian(xp: Namespace, a: Array, lower: bool) -> Array:
    """For CuPy, which does not promise to read the triangle that NumPy reads."""
    if xp is np:
        return a
    below = xp.tri(a.shape[-1], dtype=bool)
    return xp.where(below if lower else below.T, a, a.swapaxes(-1, -2).conj())


@dataclass(frozen=True)
class Det(Stacked):
    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape[:-2], inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.asarray(xp.linalg.det(*arrays))

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        return [per_matrix(given(incoming)) * adjoint(apply(Adjugate(), node.inputs[0]))]


@dataclass(frozen=True)
class Adjugate(Stacked):
    """`det(a) * inv(a)`, which exists for a singular matrix too."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        (a,) = arrays
        if xp is np:
            determinant = np.linalg.det(a)
            if (determinant != 0).all():
                return np.asarray(determinant[..., None, None] * np.linalg.inv(a))
        finite = xp.isfinite(a).all(axis=(-2, -1), keepdims=True)
        u, s, vh = xp.linalg.svd(xp.where(finite, a, 0))
        others = xp.where(xp.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(axis=-1)
        phase = (xp.linalg.det(u) * xp.linalg.det(vh))[..., None, None]
        return xp.where(finite, phase * ((u * others[..., None, :]) @ vh).conj().swapaxes(-1, -2), np.nan)

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        return [apply(AdjugateSlope(), adjoint(node.inputs[0]), given(incoming))]


@dataclass(frozen=True)
class AdjugateSlope(Stacked):
    """`(a, e)`: the derivative of the adjugate along `e`. It divides by nothing, so `a` may be singular."""

    @property
    def name(self) -> str:
        return "adjugate_slope"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        a, e = arrays
        a = a[tuple(slice(None) if stride else slice(1) for stride in a.strides[:-2])]  # a Hessian repeats it
        finite, diagonal = xp.isfinite(a).all(axis=(-2, -1), keepdims=True), xp.eye(a.shape[-1], dtype=bool)
        u, s, vh = xp.linalg.svd(xp.where(finite, a, 0))
        # At (i, j), the product of the singular values other than those two.
        factors = xp.where(diagonal, 1, s[..., None, :])
        others = xp.where(diagonal, 0, xp.ones_like(factors))
        others[..., 1:] *= xp.cumprod(factors[..., :-1], axis=-1)
        others[..., :-1] *= xp.cumprod(factors[..., :0:-1], axis=-1)[..., ::-1]
        uh, v = u.conj().swapaxes(-1, -2), vh.conj().swapaxes(-1, -2)
        x = uh @ e @ v
        inner = xp.where(diagonal, others @ x.diagonal(0, -2, -1)[..., None], -others * x)
        phase = (xp.linalg.det(u) * xp.linalg.det(vh))[..., None, None]
        return xp.where(finite, phase * (v @ inner @ uh), np.nan)

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        (a, e), g = map(adjoint, node.inputs), given(incoming)
        x = Inv()(a)
        p, q = matmul(x, e), matmul(x, g)
        both = matmul(p, q) + matmul(q, p)
        mixed = both - _trace(p) * q - _trace(q) * p
        scale = _trace(p) * _trace(q) - _trace(both) / 2
        of_a = per_matrix(apply(Det(), a)) * (scale * x + matmul(mixed, x))
        # These terms cancel, and lose the square of the condition number.
        is_accurate = largest(a) * largest(x) < float(np.finfo(a.dtype).eps) ** -0.25
        return [of_a * where(is_accurate, full_like(largest(a), 1), np.nan), apply(self, a, g)]


def _trace(x: Value) -> Value:
    diagonal = where(ufuncs.equal(above_diagonal(x), 0), x, 0)
    return reduce(np.add, diagonal, [x.ndim - 2, x.ndim - 1], keepdims=True)


@dataclass(frozen=True)
class Slogdet(Stacked):
    def infer(self, *inputs: Value) -> Sequence[Type]:
        (a,) = inputs
        return [(a.shape[:-2], a.dtype), (a.shape[:-2], real_dtype(a))]

    def evaluate(self, xp: Namespace, *arrays: Array) -> tuple[Array, ...]:
        return tuple(map(xp.asarray, xp.linalg.slogdet(*arrays)))

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        (a,), (sign, magnitude), (of_sign, of_magnitude) = node.inputs, node.outputs, incoming
        g = full_like(magnitude, 0) if of_magnitude is None else of_magnitude
        if of_sign is not None and a.dtype.kind == "c":
            g = g + 1j * parts(of_sign * conjugate(sign))[1]
        return [per_matrix(g) * adjoint(Inv()(a))]


@dataclass(frozen=True)
class Qr(Stacked):
    """The reduced factorisation."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (a,) = inputs
        *stack, m, n = a.shape
        return [((*stack, m, min(m, n)), a.dtype), ((*stack, min(m, n), n), a.dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> tuple[Array, ...]:
        return tuple(xp.linalg.qr(*arrays))

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        (a,), (q, r) = node.inputs, node.outputs
        if a.shape[-2] < a.shape[-1]:
            raise TraceError(f"{node.source}: qr has no gradient rule for more columns than rows.")
        of_q, of_r = (
            const(0, a.dtype, y.shape) if g is None else g for g, y in zip(incoming, (q, r), strict=True)
        )
        inner = _halved_diagonal(
            _triangle(matmul(r, adjoint(_triangle(of_r, False))) - matmul(adjoint(of_q), q), True)
        )
        left = of_q + matmul(q, inner + adjoint(inner))
        return [adjoint(SolveTriangular(lower=False)(r, adjoint(left)))]


@dataclass(frozen=True)
class Expm(Stacked):
    """The exponential of one matrix."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return _scipy_linalg(xp).expm(arrays[0]).astype(arrays[0].dtype, copy=False)

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        # The exponential of [[a, e], [0, a]] has the derivative along `e` in its upper right block.
        turned, n = adjoint(node.inputs[0]), node.output.shape[0]
        # A large `e` would cost the digits of `a`, so it is brought near one by a power of two.
        largest = reduce(np.maximum, abs(given(incoming)))
        scale = ufuncs.ldexp(full_like(largest, 1), FREXP_EXPONENT(largest) - 1)
        rows = [
            concatenate(pair, 1)
            for pair in ((turned, given(incoming) / scale), (full_like(turned, 0), turned))
        ]
        return [scale * take_box(apply(self, concatenate(rows, 0)), (range(n), range(n, 2 * n)))]
