"""The factorisations and matrix equations of `scipy.linalg`, for single matrices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.linalg import LinAlgError
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.ir import Value, apply_many
from fusejit.ops import routines
from fusejit.ops.linalg import SolveTriangular
from fusejit.ops.matmul import adjoint, swapped
from fusejit.ops.spectra import Eig
from fusejit.surface.functions import linalg
from fusejit.surface.functions.scipy_linalg import finite, from_triangle, square
from fusejit.surface.functions.support import needs_rule, new_array, only_defaults, require, static, traced
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached, with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Tracer


def _alike(*arrays: Tracer) -> list[Value]:
    if not all(x.size for x in arrays):
        raise refuse("scipy.linalg is not compiled for empty arrays.")
    dtype = np.result_type(*[x.dtype for x in arrays])
    return [ops.cast(x.value, dtype) for x in arrays]


def _by_columns(x: Value | Tracer) -> Tracer:
    return new_array(traced(x).value if isinstance(x, Tracer) else x, range(x.ndim)[::-1])


def _columns(b: Value, rows: int) -> Value:
    if not b.ndim or b.shape[0] != rows:
        raise ValueError(f"a right-hand side of shape {b.shape} does not fit a matrix of {rows} rows")
    return ops.reshape(b, (rows, b.size // rows))


def _solution(op: routines.Equation, *inputs: Value) -> Value:
    solution, ok = apply_many(op, *inputs)
    require(ok, LinAlgError, "singular matrix")
    return solution


@implements("scipy.linalg.lu_factor")
def lu_factor(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tracer, Tracer]:
    x = finite(a, check_finite)
    only_defaults("lu_factor", shape=x.ndim != 2 or x.shape[0] != x.shape[1])
    lu, pivots = apply_many(routines.LuFactor(), *_alike(x))
    return _by_columns(lu), new_array(pivots)


@implements("scipy.linalg.lu_solve")
def lu_solve(
    lu_and_piv: tuple[ArrayLike, ArrayLike],
    b: ArrayLike,
    trans: int = 0,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    (lu, right), trans = _alike(square(lu_and_piv[0], False), finite(b, check_finite)), static(trans)
    pivots, columns = traced(lu_and_piv[1]).value, _columns(right, lu.shape[0])
    only_defaults("lu_solve", trans=trans not in (0, 1, 2), piv=pivots.shape != lu.shape[:1])
    (order, undone), (lower, upper) = apply_many(routines.PivotOrder(), pivots), routines.triangles(lu)
    forwards, backwards = SolveTriangular(lower=True), SolveTriangular(lower=False)
    if trans:
        turn = swapped if trans == 1 else adjoint
        solved = routines.rows_of(backwards(turn(lower), forwards(turn(upper), columns)), undone)
    else:
        solved = backwards(upper, forwards(lower, routines.rows_of(columns, order)))
    options = (("trans", trans), ("check_finite", False))
    op = routines.PlainRoutine("linalg.lu_solve", ((right.shape, right.dtype),), options)
    (value,) = apply_many(op, detached(lu), pivots, detached(right))
    return _by_columns(with_derivative_of(ops.reshape(solved, right.shape), value))


@implements("scipy.linalg.solve_banded")
def solve_banded(
    l_and_u: tuple[int, int],
    ab: ArrayLike,
    b: ArrayLike,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    (below, above), (bands, right) = (
        static(l_and_u),
        _alike(finite(ab, check_finite), finite(b, check_finite)),
    )
    if bands.ndim != 2 or bands.shape[0] != below + above + 1:
        raise ValueError(f"bands of shape {bands.shape} do not hold {below} + {above} + 1 diagonals")
    solved = _solution(routines.SolveBanded(int(below), int(above)), bands, _columns(right, bands.shape[1]))
    return _by_columns(ops.reshape(solved, right.shape))


@implements("scipy.linalg.solve_sylvester")
def solve_sylvester(a: ArrayLike, b: ArrayLike, q: ArrayLike) -> Tracer:
    left, right, given = _alike(square(a, True), square(b, True), finite(q, False))
    if given.shape != (left.shape[0], right.shape[0]):
        raise ValueError(f"q has shape {given.shape}, but a and b have {left.shape} and {right.shape}")
    return new_array(_solution(routines.Sylvester(), left, right, given))


@implements("scipy.linalg.solve_continuous_lyapunov")
def solve_continuous_lyapunov(a: ArrayLike, q: ArrayLike) -> Tracer:
    return solve_sylvester(a, tnp.conjugate(traced(a)).T, finite(q, True))


@implements("scipy.linalg.sqrtm")
def sqrtm(A: ArrayLike) -> Tracer:
    (x,) = _alike(square(A, False))
    if x.dtype.kind != "c" and not needs_rule(x):
        raise refuse("whether sqrtm is real depends on the data.")
    root, ok = apply_many(routines.Sqrtm(), x)
    require(ok, TraceError, "sqrtm of this real matrix is complex.\nConvert the matrix to complex first.")
    return new_array(root)


@implements("scipy.linalg.eigh")
def eigh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
) -> Tracer | tuple[Tracer, Tracer]:
    lower, vectors, subset = bool(static(lower)), not static(eigvals_only), static(subset_by_index)
    matrices = _alike(*[square(x, check_finite) for x in (a, b) if x is not None])
    first, last = (0, matrices[0].shape[0] - 1) if subset is None else map(int, subset)
    is_simple = b is None and (subset is None or not vectors)
    only_defaults("eigh", subset_by_index=not 0 <= first <= last < matrices[0].shape[0])
    if is_simple:
        op = routines.ScipyEigh(lower, vectors)
        results = list(map(new_array, linalg.checked(op, "Eigenvalues did not converge", *matrices)))
    elif needs_rule(*matrices):
        results = _general_eigh(list(map(new_array, matrices)), lower, vectors)
    else:
        raise refuse("eigh has no kernel.")
    results = [x[..., first : last + 1] for x in results]
    if not is_simple:
        options = (
            ("lower", lower),
            ("eigvals_only", not vectors),
            ("subset_by_index", subset and (first, last)),
        )
        plain = routines.PlainRoutine("linalg.eigh", tuple((x.shape, x.dtype) for x in results), options)
        values = [new_array(detached(y)) for y in apply_many(plain, *map(detached, matrices))]
        if vectors:  # each vector has the sign or the phase that SciPy has chosen
            ours = new_array(detached(results[1].value)).conj()
            results[1] = results[1] * ((ours * values[1]).sum(0) / (ours * ours.conj()).sum(0))
        results = [
            new_array(with_derivative_of(x.value, y.value)) for x, y in zip(results, values, strict=True)
        ]
    return (results[0].copy(), _by_columns(results[1])) if vectors else results[0].copy()


def _general_eigh(matrices: Sequence[Tracer], lower: bool, vectors: bool) -> list[Tracer]:
    a, *others = (from_triangle(x, lower, is_hermitian=True) for x in matrices)
    whitening = linalg.inv(linalg.cholesky(others[0])) if others else None
    reduced = a if whitening is None else whitening @ a @ whitening.conj().T
    if not vectors:
        return [linalg.eigvalsh(reduced)]
    values, basis = linalg.eigh(reduced)
    return [values, basis if whitening is None else whitening.conj().T @ basis]


@implements("scipy.linalg.eigvalsh")
def eigvalsh(
    a: ArrayLike,
    b: ArrayLike | None = None,
    *,
    lower: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    subset_by_index: Sequence[int] | None = None,
) -> object:
    return eigh(
        a, b, lower=lower, eigvals_only=True, check_finite=check_finite, subset_by_index=subset_by_index
    )


@implements("scipy.linalg.eigvals")
def eigvals(a: ArrayLike, b: None = None, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    only_defaults("eigvals", b=b is not None)
    return new_array(linalg.checked(Eig(False), "eig did not converge", *_alike(square(a, check_finite)))[0])


@implements("scipy.linalg.eig")
def eig(a: ArrayLike, *, overwrite_a: bool = False, check_finite: bool = True) -> tuple[Tracer, Tracer]:
    x = square(a, check_finite)
    values, vectors = map(new_array, linalg.checked(Eig(True), "eig did not converge", *_alike(x)))
    is_real = x.dtype.kind != "c" and bool((values.imag == 0).all())
    return values, _by_columns(vectors.real if is_real else vectors)


def _matrix(a: ArrayLike, check_finite: bool) -> Tracer:
    x = finite(a, check_finite)
    if x.ndim != 2 or not x.size:
        raise refuse("scipy.linalg is compiled only for matrices that are not empty.")
    return x


@implements("scipy.linalg.svd")
def svd(
    a: ArrayLike,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> object:
    only_defaults("svd", lapack_driver=lapack_driver != "gesdd")
    results = linalg.svd(_matrix(a, check_finite), full_matrices, compute_uv)
    return tuple(map(_by_columns, results)) if isinstance(results, tuple) else results


@implements("scipy.linalg.svdvals")
def svdvals(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    return linalg.svdvals(_matrix(a, check_finite))


@implements("scipy.linalg.qr")
def qr(
    a: ArrayLike,
    overwrite_a: bool = False,
    lwork: int | None = None,
    mode: str = "full",
    pivoting: bool = False,
    check_finite: bool = True,
) -> tuple[Tracer, ...]:
    x = _matrix(a, check_finite)
    is_reduced = mode == "economic" or (mode in ("full", "r") and x.shape[0] <= x.shape[1])
    only_defaults("qr", mode=not is_reduced, pivoting=static(pivoting))
    q, r = linalg.qr(x)
    return (r,) if mode == "r" else (_by_columns(q), r)


@implements("scipy.linalg.pinv")
def pinv(a: ArrayLike, *, rtol: float | None = None, check_finite: bool = True) -> Tracer:
    x = _matrix(a, check_finite)
    return linalg.pinv(x, max(x.shape) * float(np.finfo(x.dtype).eps) if rtol is None else rtol)


@implements("scipy.linalg.lstsq")
def lstsq(
    a: ArrayLike,
    b: ArrayLike,
    cond: float | None = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> tuple[Tracer, Tracer, int, Tracer]:
    left, right = _matrix(a, check_finite), finite(b, check_finite)
    if not needs_rule(*_alike(left, right)):
        raise refuse("lstsq has no kernel.")
    cutoff = float(np.finfo(np.result_type(left, right)).eps) if cond is None else cond
    x, residuals, rank, s = linalg.lstsq(left, right, cutoff)
    return x, residuals[0] if right.ndim == 1 and residuals.size else residuals, int(rank), s
