"""Solvers and factorisations of one small real matrix, on its elements. They have no branch, so they fuse."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import TypeAlias

from fusejit import ops
from fusejit.ir import Op, Value
from fusejit.ops import linalg, ufuncs

Matrix: TypeAlias = list[list[Value]]

LARGEST_ORDER = 4
LARGEST_DETERMINANT = 3


def can_write_out(op: Op, matrix: Value) -> bool:
    if isinstance(op, linalg.Det | linalg.Adjugate):
        return ops.is_float(matrix.dtype) and matrix.shape[-1] <= LARGEST_DETERMINANT
    solvers = linalg.Solve, linalg.SolveTriangular, linalg.Inv, linalg.Cholesky
    return isinstance(op, solvers) and ops.is_float(matrix.dtype) and matrix.shape[-1] <= LARGEST_ORDER


def written_out(op: Op, a: Matrix, *rest: Matrix) -> Sequence[Matrix | Value]:
    """The outputs of `op`."""
    if isinstance(op, linalg.Det):
        return [_determinant(a)]
    if isinstance(op, linalg.Adjugate):
        return [[[_cofactor(a, j, i) for j in range(len(a))] for i in range(len(a))]]
    if isinstance(op, linalg.Cholesky):
        return _cholesky(a)
    if isinstance(op, linalg.SolveTriangular) and op.lower:
        x, ok = _substituted([row[::-1] for row in a[::-1]], rest[0][::-1])
        return x[::-1], ok
    if isinstance(op, linalg.SolveTriangular):
        return _substituted(a, *rest)
    n = len(a)
    b = rest[0] if rest else [[ops.full_like(a[0][0], i == j) for j in range(n)] for i in range(n)]
    rows = [[*left, *right] for left, right in zip(a, b, strict=True)]
    for k in range(n - 1):
        _eliminate(rows, k)
    return _substituted(rows, [row[n:] for row in rows])


def _eliminate(rows: Matrix, k: int) -> Value:
    """Clear column `k` below its largest element, in place. Says whether the swaps were odd in number."""
    is_odd = ops.const(False, bool)
    for i in range(k + 1, len(rows)):
        swaps = abs(rows[i][k]) > abs(rows[k][k])
        is_odd ^= swaps
        for j in range(k, len(rows[k])):
            upper, lower = rows[k][j], rows[i][j]
            rows[k][j], rows[i][j] = ops.where(swaps, lower, upper), ops.where(swaps, upper, lower)
    for row in rows[k + 1 :]:
        factor = row[k] / rows[k][k]
        for j in range(k + 1, len(row)):
            row[j] -= factor * rows[k][j]
    return is_odd


def _substituted(upper: Matrix, b: Matrix) -> tuple[Matrix, Value]:
    x = [list(row) for row in b]
    for i in reversed(range(len(x))):
        for j in range(i + 1, len(x)):
            x[i] = [total - upper[i][j] * known for total, known in zip(x[i], x[j], strict=True)]
        x[i] = [total / upper[i][i] for total in x[i]]
    return x, functools.reduce(operator.and_, [ufuncs.not_equal(upper[i][i], 0) for i in range(len(x))])


def _cholesky(a: Matrix) -> tuple[Matrix, Value]:
    factor, ok = [[ops.full_like(x, 0) for x in row] for row in a], ops.const(True, bool)
    for i, row in enumerate(a):
        for j, rest in enumerate(row[: i + 1]):
            for k in range(j):
                rest -= factor[i][k] * factor[j][k]
            factor[i][j] = ufuncs.sqrt(rest) if i == j else rest / factor[j][j]
        ok &= ~(rest <= 0)
    return factor, ok


def _cofactor(a: Matrix, i: int, j: int) -> Value:
    minor = [row[:j] + row[j + 1 :] for row in a[:i] + a[i + 1 :]]
    value = _expanded(minor) if minor else ops.full_like(a[0][0], 1)
    return -value if (i + j) % 2 else value


def _expanded(a: Matrix) -> Value:
    first, *rest = (row[0] * _cofactor(a, i, 0) for i, row in enumerate(a))
    return sum(rest, first)


def _determinant(a: Matrix) -> Value:
    """Elimination is the more accurate. Without a pivot, the expansion keeps the derivatives right."""
    if len(a) < LARGEST_DETERMINANT:
        return _expanded(a)
    rows = [list(row) for row in a]
    is_odd, pivot = _eliminate(rows, 0), rows[0][0]
    product = ops.where(is_odd, -pivot, pivot) * _expanded([row[1:] for row in rows[1:]])
    return ops.where(ufuncs.equal(pivot, 0), _expanded(a), product)
