"""`scipy.linalg` for single matrices, and `scipy.spatial.distance`.

The `overwrite_*` options permit writes that they do not require, and none happens.
"""

from __future__ import annotations

import math
import sys
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.compile_thread import imported
from fusejit.ir import apply
from fusejit.ops.linalg import Expm, Solve, SolveTriangular
from fusejit.ops.scipy_solvers import ProductDet, StructuredInv, StructuredSolve
from fusejit.surface.functions import linalg
from fusejit.surface.functions.axes import sliding_window_view
from fusejit.surface.functions.statistics import range_checked, root
from fusejit.surface.functions.support import (
    converted,
    inexact,
    new_array,
    only_defaults,
    require,
    static,
    traced,
)
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Tracer, wrap


def finite(a: ArrayLike, check_finite: bool) -> Tracer:
    x = traced(a)
    if x.ndim > 2 or x.dtype.itemsize < 4:
        raise refuse(
            "scipy.linalg is compiled only for single matrices of 32 bits or more.", "Use np.linalg."
        )
    if static(check_finite):
        require(tnp.isfinite(x), ValueError, "array must not contain infs or NaNs")
    return inexact(x)


def square(a: ArrayLike, check_finite: bool) -> Tracer:
    x = finite(a, check_finite)
    if x.ndim != 2 or x.shape[0] != x.shape[1]:
        raise ValueError(f"expected a square matrix, not an array of shape {x.shape}")
    return x


def from_triangle(x: Tracer, lower: bool, *, is_hermitian: bool) -> Tracer:
    """The symmetric or Hermitian matrix that LAPACK reads in one triangle."""
    strict = tnp.tril(x, -1) if lower else tnp.triu(x, 1)
    diagonal = tnp.diag(tnp.diagonal(x).real if is_hermitian else tnp.diagonal(x))
    return traced(strict + (strict.conj() if is_hermitian else strict).T + diagonal)


def _laid_out(x: Tracer, function: str, *sample: object) -> Tracer:
    """In the memory order that this version of SciPy gives."""
    result = getattr(sys.modules["scipy.linalg"], function)(*sample)
    return x.copy("C" if result.flags.c_contiguous else "F")


@implements("scipy.linalg.cholesky")
def cholesky(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Tracer:
    factor = linalg.cholesky(square(a, check_finite), upper=not static(lower))
    return _laid_out(factor, "cholesky", np.eye(2))


@implements("scipy.linalg.cho_factor")
def cho_factor(
    a: ArrayLike, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Tracer, bool]:
    """The other triangle, which SciPy leaves unspecified, is the input's."""
    factor, lower = cholesky(a, lower, check_finite=check_finite), static(lower)
    rest = tnp.triu(traced(a), 1) if lower else tnp.tril(traced(a), -1)
    return _laid_out(factor + rest.astype(factor.dtype), "cholesky", np.eye(2)), lower


@implements("scipy.linalg.solve_triangular")
def solve_triangular(
    a: ArrayLike,
    b: ArrayLike,
    trans: int | str = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Tracer:
    x, trans, lower = square(a, check_finite), static(trans), bool(static(lower))
    if trans not in (0, 1, 2, "N", "T", "C"):
        raise ValueError(f"trans must be 0, 1, 2, 'N', 'T' or 'C', not {trans!r}")
    if trans not in (0, "N"):
        x, lower = (x if trans in (1, "T") else tnp.conjugate(x)).T, not lower
    if static(unit_diagonal):
        x = x.copy()
        tnp.fill_diagonal(x, 1)
    result = new_array(linalg.solved(SolveTriangular(lower), x, finite(b, check_finite)))
    return _laid_out(result, "solve_triangular", np.eye(2), np.eye(2))


@implements("scipy.linalg.cho_solve")
def cho_solve(
    c_and_lower: tuple[ArrayLike, bool], b: ArrayLike, overwrite_b: bool = False, check_finite: bool = True
) -> Tracer:
    factor, lower = c_and_lower
    first, second = ("N", "C") if static(lower) else ("C", "N")
    halfway = solve_triangular(factor, b, first, lower, check_finite=check_finite)
    result = solve_triangular(factor, halfway, second, lower, check_finite=False)
    return _laid_out(result, "cho_solve", (np.eye(2), True), np.eye(2))


@implements("scipy.linalg.solve")
def solve(
    a: ArrayLike,
    b: ArrayLike,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
) -> Tracer:
    if assume_a in ("pos", "positive definite"):
        return cho_solve(
            (cholesky(a, lower, check_finite=check_finite), lower), b, check_finite=check_finite
        ).copy()
    if assume_a in ("sym", "symmetric", "her", "hermitian"):
        whole = from_triangle(square(a, check_finite), static(lower), is_hermitian=assume_a.startswith("h"))
        return solve(whole, b, check_finite=check_finite, assume_a="gen")
    only_defaults("scipy.linalg.solve", assume_a=assume_a not in (None, "gen", "general"))
    op = Solve() if assume_a else StructuredSolve()
    return new_array(linalg.solved(op, square(a, check_finite), finite(b, check_finite)))


@implements("scipy.linalg.inv")
def inv(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    return new_array(linalg.checked(StructuredInv(), "Singular matrix", square(a, check_finite).value)[0])


@implements("scipy.linalg.det")
def det(a: ArrayLike, overwrite_a: bool = False, check_finite: bool = True) -> Tracer:
    x = square(a, check_finite)
    wide = apply(ProductDet(), ops.cast(x.value, np.result_type(x.dtype, np.float64)))
    # From SciPy 1.18 the product of single-precision pivots has their range.
    if x.dtype.char in "fF" and np.isinf(imported("scipy.linalg").det(np.eye(2, dtype=np.float32) * 1e30)):
        wide = ops.cast(ops.cast(wide, x.dtype), wide.dtype)
    return wrap(wide)


@implements("scipy.linalg.expm")
def expm(A: ArrayLike) -> Tracer:
    x = finite(A, check_finite=False)
    if x.ndim != 2 or x.shape[0] != x.shape[1]:
        raise refuse("scipy.linalg.expm is compiled only for a square matrix.")
    return new_array(apply(Expm(), x.value))


@implements("scipy.linalg.block_diag")
def block_diag(*arrs: ArrayLike) -> Tracer:
    blocks = [tnp.atleast_2d(traced(x)) for x in arrs]
    if any(x.ndim > 2 for x in blocks):
        raise refuse("scipy.linalg.block_diag is compiled only for single matrices.")
    corners = np.cumsum([(0, 0), *[x.shape for x in blocks]], axis=0).tolist()
    result = new_array(ops.const(0, np.result_type(*[x.dtype for x in blocks]), tuple(corners[-1])))
    for x, ((top, left), (bottom, right)) in zip(blocks, pairwise(corners), strict=True):
        result[top:bottom, left:right] = x
    return result


@implements("scipy.linalg.toeplitz")
def toeplitz(c: ArrayLike, r: ArrayLike | None = None) -> Tracer:
    column = traced(c)
    row = column.conj() if r is None else traced(r)
    if column.ndim != 1 or row.ndim != 1 or not (column.size and row.size):
        raise refuse("scipy.linalg.toeplitz is compiled only for vectors.")
    diagonals = tnp.concatenate([column[::-1], row[1:]])
    return sliding_window_view(diagonals, row.size)[::-1].copy()


def _distances(differences: Tracer, metric: str) -> Tracer:
    only_defaults(
        "cdist or pdist", metric=metric not in ("euclidean", "sqeuclidean", "cityblock", "chebyshev")
    )
    if metric == "cityblock":
        return abs(differences).sum(-1)
    if metric == "chebyshev":
        return tnp.nanmax(abs(differences), -1, initial=0)
    squares = (differences * differences).sum(-1)
    return range_checked(root(squares), squares, differences, -1) if metric == "euclidean" else squares


def _points(x: ArrayLike) -> Tracer:
    if traced(x).ndim != 2:
        raise ValueError("the points must be given as a 2-dimensional array.")
    if traced(x).dtype.kind == "c":
        raise refuse("scipy.spatial.distance is compiled only for real points.")
    return converted(traced(x), np.float64)


@implements("scipy.spatial.distance.cdist")
def cdist(XA: ArrayLike, XB: ArrayLike, metric: str = "euclidean") -> Tracer:
    a, b = _points(XA), _points(XB)
    if a.shape[1] != b.shape[1]:
        raise ValueError("XA and XB must have the same number of columns (i.e. feature dimension.)")
    return _distances(a[:, None] - b, metric).copy()


@implements("scipy.spatial.distance.squareform")
def squareform(X: ArrayLike) -> Tracer:
    x = traced(X)
    if x.ndim == 2 and len(x) == x.shape[1]:
        is_valid = (x == x.T).all() & (tnp.diagonal(x) == 0).all()
        require(is_valid, ValueError, "a distance matrix must be symmetric, with a zero diagonal.")
        return x[np.triu_indices(len(x), 1)]
    side = math.isqrt(2 * x.size) + 1
    if x.ndim != 1 or side * (side - 1) != 2 * x.size:
        raise ValueError(f"an array of shape {x.shape} is neither a distance matrix nor its condensed form.")
    places = np.zeros((side, side), np.intp)
    places[np.triu_indices(side, 1)] = np.arange(1, x.size + 1)
    return tnp.pad(x, (1, 0))[places + places.T]


@implements("scipy.spatial.distance.pdist")
def pdist(X: ArrayLike, metric: str = "euclidean") -> Tracer:
    x = _points(X)
    first, second = np.triu_indices(len(x), 1)
    return _distances(x[first] - x[second], metric)
