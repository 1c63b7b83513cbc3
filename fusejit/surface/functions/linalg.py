"""`np.linalg`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Literal, TypeAlias

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import Value, apply, apply_many
from fusejit.ops import linalg
from fusejit.ops.least_squares import Lstsq, Pinv
from fusejit.ops.matmul import adjoint, matmul
from fusejit.ops.reductions import accumulator
from fusejit.ops.spectra import Eig, Eigh, Svd
from fusejit.surface.functions.statistics import range_checked, root, squared_modulus
from fusejit.surface.functions.support import (
    converted,
    inexact,
    new_array,
    only_defaults,
    reject,
    require,
    small_like,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Axes
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached, with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import value_of
from fusejit.tracing.tracer import Tracer, wrap

NormOrder: TypeAlias = Literal["fro", "nuc"] | float | None

PINV_CUTOFF = 1e-15

# NumPy exports the classes of its named results only by returning them.
RESULTS: dict[str, Callable[..., tuple[Tracer, ...]]] = {
    name: type(getattr(np.linalg, name)(np.eye(1))) for name in ("slogdet", "eig", "eigh", "svd", "qr")
}


def _matrices(a: ArrayLike, square: bool = True) -> Value:
    x = inexact(a)
    if x.ndim < 2 or x.dtype.itemsize == 2 or (square and x.shape[-1] != x.shape[-2]):
        reject(np.linalg.inv, x)
    return x.value


def checked(op: linalg.Fallible, message: str, *inputs: Value) -> list[Value]:
    *results, ok = apply_many(op, *inputs)
    require(ok, LinAlgError, message)
    return results


def solved(op: linalg.Fallible, a: ArrayLike, b: ArrayLike) -> Value:
    """A solver's result, for a right-hand side that is a vector or a stack of matrices."""
    left, right = _matrices(a), inexact(b).value
    if not right.ndim or right.shape[-2:][0] != left.shape[-1] or right.dtype.itemsize == 2:
        reject(np.linalg.solve, wrap(left), wrap(right))
    columns = right if right.ndim > 1 else ops.reshape(right, (right.size, 1))
    dtype, stack = (
        np.result_type(left.dtype, right.dtype),
        np.broadcast_shapes(left.shape[:-2], columns.shape[:-2]),
    )
    operands = [ops.broadcast(ops.cast(x, dtype), stack + x.shape[-2:]) for x in (left, columns)]
    (result,) = checked(op, "Singular matrix", *operands)
    return result if right.ndim > 1 else ops.reshape(result, result.shape[:-1])


@implements(
    np.linalg.solve, *[f"scipy.{x}.array_api_compat.numpy.linalg.solve" for x in ("_lib", "_external")]
)
def solve(a: ArrayLike, b: ArrayLike) -> Tracer:
    return new_array(solved(linalg.Solve(), a, b))


@implements(np.linalg.inv)
def inv(a: ArrayLike) -> Tracer:
    return new_array(checked(linalg.Inv(), "Singular matrix", _matrices(a))[0])


@implements(np.linalg.cholesky)
def cholesky(a: ArrayLike, /, *, upper: bool = False) -> Tracer:
    x = adjoint(_matrices(a)) if static(upper) else _matrices(a)
    (factor,) = checked(linalg.Cholesky(), "Matrix is not positive definite", x)
    return new_array(adjoint(factor) if static(upper) else factor)


@implements(np.linalg.det)
def det(a: ArrayLike) -> Tracer:
    return wrap(apply(linalg.Det(), _matrices(a)))


@implements(np.linalg.slogdet)
def slogdet(a: ArrayLike) -> tuple[Tracer, ...]:
    return RESULTS["slogdet"](*map(wrap, apply_many(linalg.Slogdet(), _matrices(a))))


def _spectrum(a: ArrayLike, side: str, vectors: bool) -> list[Tracer]:
    if side.upper() not in ("L", "U"):
        reject(np.linalg.eigh, traced(a), side)
    op = Eigh(side.upper() == "L", vectors)
    return [new_array(result) for result in checked(op, "Eigenvalues did not converge", _matrices(a))]


@implements(np.linalg.eigh)
def eigh(a: ArrayLike, UPLO: str = "L") -> tuple[Tracer, ...]:
    return RESULTS["eigh"](*_spectrum(a, UPLO, vectors=True))


@implements(np.linalg.eigvalsh)
def eigvalsh(a: ArrayLike, UPLO: str = "L") -> Tracer:
    return _spectrum(a, UPLO, vectors=False)[0]


def _general_spectrum(a: ArrayLike, vectors: bool) -> list[Tracer]:
    x = _matrices(a)
    require(ops.ufuncs.isfinite(x), LinAlgError, "Array must not contain infs or NaNs")
    results = checked(Eig(vectors), "Eigenvalues did not converge", x)
    # Older NumPy gives real results if it can, so there the data decides the dtype.
    can_be_real = x.dtype.kind != "c" and np.linalg.eigvals(np.eye(1)).dtype.kind != "c"
    if can_be_real and wrap(ops.reduce(np.minimum, ops.ufuncs.equal(ops.parts(results[0])[1], 0))):
        results = [ops.parts(result)[0] for result in results]
    return list(map(new_array, results))


@implements(np.linalg.eig)
def eig(a: ArrayLike) -> tuple[Tracer, ...]:
    return RESULTS["eig"](*_general_spectrum(a, vectors=True))


@implements(np.linalg.eigvals)
def eigvals(a: ArrayLike) -> Tracer:
    return _general_spectrum(a, vectors=False)[0]


def _factors(a: ArrayLike, vectors: bool, full: bool = False) -> list[Tracer]:
    """The singular values, then `u` and `vh` if `vectors`."""
    results = checked(Svd(vectors, full), "SVD did not converge", _matrices(a, square=False))
    return [new_array(result) for result in results]


@implements(np.linalg.svd)
def svd(
    a: ArrayLike, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Tracer | tuple[Tracer, ...]:
    only_defaults("svd", hermitian=static(hermitian))
    s, *factors = _factors(a, bool(static(compute_uv)), bool(static(full_matrices)))
    return RESULTS["svd"](factors[0], s, factors[1]) if factors else s


@implements(np.linalg.svdvals)
def svdvals(x: ArrayLike, /) -> Tracer:
    return _factors(x, vectors=False)[0]


@implements(np.linalg.qr)
def qr(a: ArrayLike, mode: str = "reduced") -> Tracer | tuple[Tracer, ...]:
    only_defaults("qr", mode=mode not in ("reduced", "r"))
    q, r = map(new_array, apply_many(linalg.Qr(), _matrices(a, square=False)))
    return r if mode == "r" else RESULTS["qr"](q, r)


def _rounding_noise(a: Value) -> float:
    """The share of the largest singular value under which the others mean nothing."""
    return float(np.finfo(a.dtype).eps) * max(a.shape[-2:])


def _inverted(result: Value, cutoff: ArrayLike, op: Pinv | Lstsq, *inputs: Value) -> Value:
    """`result` is the first of `op`. Where the cutoff drops more than noise, the op's rule does not hold."""
    *operands, cutoffs = inputs
    noise = _rounding_noise(operands[0])
    if type(cutoff) is float and cutoff <= max(noise, PINV_CUTOFF):
        return result
    s = Svd(False)(detached(operands[0]))
    largest = ops.reduce(np.maximum, s, [s.ndim - 1], keepdims=True)
    limit = ops.reshape(cutoffs, largest.shape) * largest
    truncates = ops.reduce(np.maximum, (s <= limit) & (s > noise * largest), [s.ndim - 1])
    truncates = ops.reshape(truncates, (*truncates.shape, 1, 1))
    # Each matrix takes its gradient from one of the two, whatever the other gives it.
    by_rule = op(*[ops.where(truncates, detached(x), x) for x in operands], cutoffs)
    a, *b = (ops.where(truncates, x, detached(x)) for x in operands)
    s, u, vh, _ = apply_many(Svd(True), a)
    weights = ops.reshape(ops.where(s > limit, 1 / s, 0), (*s.shape, 1))
    by_factors = matmul(adjoint(vh), weights * (matmul(adjoint(u), b[0]) if b else adjoint(u)))
    return with_derivative_of(by_rule + by_factors, result)


@implements(np.linalg.pinv)
def pinv(a: ArrayLike, rcond: ArrayLike | None = None) -> Tracer:
    x, cutoff = _matrices(a, square=False), PINV_CUTOFF if rcond is None else rcond
    inputs = x, detached(ops.broadcast(value_of(cutoff, np.float64), x.shape[:-2]))
    (inverse,) = checked(Pinv(), "SVD did not converge", *inputs)
    return new_array(_inverted(inverse, cutoff, Pinv(), *inputs))


@implements(np.linalg.lstsq)
def lstsq(a: ArrayLike, b: ArrayLike, rcond: float | None = None) -> tuple[Tracer, Tracer, Tracer, Tracer]:
    a, b = inexact(a), inexact(b)
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b) or 2 in (a.itemsize, b.itemsize):
        reject(np.linalg.lstsq, a, b)
    dtype, (m, n) = np.result_type(a.dtype, b.dtype), a.shape
    wide, real = np.result_type(dtype, np.float64), np.finfo(dtype).dtype
    left, right = ops.cast(a.value, wide), ops.reshape(ops.cast(b.value, wide), (m, math.prod(b.shape[1:])))
    # LAPACK takes a cutoff outside (0, 1) for the unit roundoff.
    cutoff = _rounding_noise(left) if rcond is None else rcond if 0 < rcond < 1 else 2.0**-53
    inputs = left, right, detached(value_of(cutoff, np.float64))
    x, residuals, rank, s = checked(Lstsq(), "SVD did not converge in Linear Least Squares", *inputs)
    x = _inverted(x, cutoff, Lstsq(), *inputs)
    misfit = traced(squared_modulus(wrap(right - matmul(left, x))).sum(axis=0))
    residuals = with_derivative_of(misfit.value, residuals)
    s = with_derivative_of(Svd(False)(left), s)
    return (
        new_array(ops.reshape(ops.cast(x, dtype), (n, *b.shape[1:]))),
        new_array(ops.cast(residuals, real) if m > n and wrap(rank) == n else ops.const(0, real, (0,))),
        wrap(rank),
        new_array(ops.cast(s, real)),
    )


@implements(np.linalg.matrix_rank)
def matrix_rank(A: ArrayLike, tol: ArrayLike | None = None) -> Tracer | int:
    x = traced(A)
    if x.ndim < 2:
        return int(tnp.any(x != 0))
    s = svdvals(x)
    if tol is None:
        tol = s.max(axis=-1, initial=0) * (max(x.shape[-2:]) * np.finfo(s.dtype).eps)
    return tnp.count_nonzero(s > traced(tol)[..., None], axis=-1)


@implements(np.linalg.matrix_power)
def matrix_power(a: ArrayLike, n: int) -> Tracer:
    x, n = traced(a), static(n)
    if x.ndim < 2 or x.shape[-1] != x.shape[-2] or not isinstance(n, int | np.integer):
        reject(np.linalg.matrix_power, x, n)
    if n == 0:
        return tnp.full_like(x, np.eye(x.shape[-1], dtype=x.dtype))
    if abs(n) == 3:  # in the order that NumPy takes
        base = inv(x) if n < 0 else x
        return base @ base @ base
    square, remaining, factors = inv(x) if n < 0 else x, abs(int(n)), []
    while remaining:
        if remaining % 2:
            factors.append(square)
        square, remaining = square @ square, remaining // 2
    return functools.reduce(operator.matmul, factors)


def _vector_norm(x: Tracer, order: float | None, axes: tuple[int, ...]) -> Tracer:
    if order is None or order == 2:
        # NumPy takes a dot product, in which the squares of 16-bit floats do not underflow.
        total = squared_modulus(converted(x, accumulator(x.dtype))).sum(axes, keepdims=True)
        total = converted(total, x.real.dtype)
        return range_checked(root(total), total, x, axes)
    if order in (np.inf, -np.inf):
        return abs(x).max(axes, keepdims=True, initial=0) if order > 0 else abs(x).min(axes, keepdims=True)
    if order == 0:
        return (x != 0).sum(axes, x.real.dtype, keepdims=True)
    total = (abs(x) ** order).sum(axes, keepdims=True)
    size = converted(
        tnp.where(total == 0, 0, total ** (1 / order)) if order > 0 else total ** (1 / order), total.dtype
    )
    return range_checked(size, total, x, axes) if order > 1 else size


def _matrix_norm(x: Tracer, order: NormOrder, rows: int, columns: int) -> Tracer:
    if order is None or (isinstance(order, str) and order != "nuc"):
        return _vector_norm(x, 2, (rows, columns))
    if isinstance(order, str) or order in (2, -2):
        s = svdvals(tnp.moveaxis(x, (rows, columns), (-2, -1)))
        return tnp.expand_dims(
            _vector_norm(s, 1 if isinstance(order, str) else order * np.inf, (s.ndim - 1,))[..., 0],
            (rows, columns),
        )
    summed, compared = (rows, columns) if abs(order) == 1 else (columns, rows)
    return _vector_norm(abs(x).sum(summed, keepdims=True), order * np.inf, (compared,))


def _finished(result: Tracer, axes: tuple[int, ...], keepdims: bool) -> Tracer:
    return result[()] if static(keepdims) else tnp.squeeze(result, axes)[()]


@implements(np.linalg.norm)
def norm(x: ArrayLike, ord: NormOrder = None, axis: Axes = None, keepdims: bool = False) -> Tracer:
    x, order = inexact(x), static(ord)
    with np.errstate(all="ignore"):
        np.linalg.norm(small_like(x), order, static(axis))
    axes = some_axes(axis, x.ndim)
    if len(axes) == 2:
        return _finished(_matrix_norm(x, order, axes[0], axes[1]), axes, keepdims)
    assert not isinstance(order, str)
    return _finished(_vector_norm(x, order, axes), axes, keepdims)


@implements(np.linalg.cond)
def cond(x: ArrayLike, p: NormOrder = None) -> Tracer:
    only_defaults("cond", p=static(p) not in (None, 2))
    s = svdvals(x)
    return tnp.where(s[..., 0] == 0, np.inf, s[..., 0] / s[..., -1])[()]


@implements(np.linalg.vector_norm)
def vector_norm(
    x: ArrayLike, /, *, axis: Axes = None, keepdims: bool = False, ord: float | None = 2
) -> Tracer:
    x = inexact(x)
    axes = some_axes(axis, x.ndim)
    return _finished(_vector_norm(x, static(ord), axes), axes, keepdims)


@implements(np.linalg.matrix_norm)
def matrix_norm(x: ArrayLike, /, *, keepdims: bool = False, ord: NormOrder = "fro") -> Tracer:
    return norm(x, ord, (-2, -1), keepdims)
