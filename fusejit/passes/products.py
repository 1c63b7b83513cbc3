"""Sums of products that a batch has turned into matrix products.

A vector times a small matrix is traced as a multiply and a sum. A batch reuses the matrix, as BLAS does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusejit import ops
from fusejit.ir import Value, apply
from fusejit.ops.elementwise import ADD, MULTIPLY, WHERE
from fusejit.ops.matmul import TINY_EXTENT, Matmul, swapped
from fusejit.ops.views import inverse
from fusejit.passes.constants import unstretched

FEWEST_MULTIPLICATIONS = 1 << 14  # in one matrix of a stack
MOST_TERMS = 4


def as_products(x: Value, axes: Sequence[int], terms: int = MOST_TERMS) -> Value | None:
    """The sum of `x` over `axes`, which stay with length one, if library products compute it faster."""
    if x.dtype not in (np.float32, np.float64):
        return None
    if x.op == ADD and terms > 1:
        first, second = (as_products(term, axes, terms // 2) for term in x.operands)
        return None if first is None or second is None else first + second
    mask = None
    if x.op == WHERE and ops.constant_of(x.operands[2]) == 0:
        mask, x = unstretched(x.operands[0]), x.operands[1]
    if x.op != MULTIPLY:
        return None
    a, b = map(unstretched, x.operands)
    if mask is not None and np.broadcast_shapes(mask.shape, a.shape) != a.shape:
        a, b = b, a
    if mask is not None and np.broadcast_shapes(mask.shape, a.shape) != a.shape:
        return None
    if (
        any(a.shape[axis] != b.shape[axis] for axis in axes)
        or np.broadcast_shapes(a.shape, b.shape) != x.shape
    ):
        return None
    rows, columns = ([k for k in range(x.ndim) if p.shape[k] > q.shape[k]] for p, q in ((a, b), (b, a)))
    m, n, inner = (math.prod(x.shape[k] for k in group) for group in (rows, columns, axes))
    if min(m, n, inner) <= TINY_EXTENT or m * n * inner < FEWEST_MULTIPLICATIONS:
        return None
    if mask is None:
        return contract(a, b, axes)
    return contract(ops.where(mask, a, 0), b, axes, ops.broadcast(mask, a.shape))


def contract(a: Value, b: Value, axes: Sequence[int], mask: Value | None = None) -> Value:
    """The sum of `a * b` over `axes`, which stay with length one. `a` is zero outside its `mask`."""
    shape = [1 if k in axes else n for k, n in enumerate(np.broadcast_shapes(a.shape, b.shape))]
    rows, columns = ([k for k in range(a.ndim) if p.shape[k] != q.shape[k] == 1] for p, q in ((a, b), (b, a)))
    stack = [k for k in range(a.ndim) if k not in (*rows, *columns, *axes)]
    stacked = [n] if (n := math.prod(shape[k] for k in stack)) != 1 else []

    def matrix(x: Value, first: Sequence[int], second: Sequence[int]) -> Value:
        order = [*stack, *first, *second]
        extents = [math.prod(x.shape[k] for k in group) for group in (first, second)]
        turned = ops.transpose(x, order + [k for k in range(x.ndim) if k not in order])
        return ops.reshape(turned, [*stacked, *extents])

    def operand(x: Value, first: Sequence[int], second: Sequence[int], is_masked: bool) -> Value:
        """In the order that it is stored in, where the product can read it transposed."""
        long_first, long_second = ([k for k in group if x.shape[k] > 1] for group in (first, second))
        if is_masked or not long_first or not long_second or long_first[0] < long_second[0]:
            return matrix(x, first, second)
        return swapped(matrix(x, second, first))

    has_mask = mask is not None
    if rows and columns and columns[0] < rows[0]:
        masks = [] if mask is None else [matrix(mask, axes, rows)]
        operands = operand(b, columns, axes, False), operand(a, axes, rows, has_mask)
        product, order = apply(Matmul(masked=1 if has_mask else None), *operands, *masks), [*columns, *rows]
    else:
        masks = [] if mask is None else [matrix(mask, rows, axes)]
        operands = operand(a, rows, axes, has_mask), operand(b, axes, columns, False)
        product, order = apply(Matmul(masked=0 if has_mask else None), *operands, *masks), [*rows, *columns]
    order = [*stack, *order, *axes]
    return ops.transpose(ops.reshape(product, [shape[k] for k in order]), inverse(order))
