"""Least squares and the pseudo-inverse, on stacks of matrices.

Their rules, after Golub and Pereyra, hold at equal singular values, where those of the factors fail. They
take each singular value under the cutoff for zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.ir import Array, Namespace, Node, Type, Value
from fusejit.ops.linalg import Fallible
from fusejit.ops.matmul import adjoint, matmul
from fusejit.ops.sources import full_like


@dataclass(frozen=True)
class Pinv(Fallible):
    """`(a, cutoff)`, with one cutoff for each matrix, relative to its largest singular value."""

    def result_types(self, *inputs: Value) -> Sequence[Type]:
        *stack, m, n = inputs[0].shape
        return [((*stack, n, m), inputs[0].dtype)]

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        return [xp.linalg.pinv(*arrays)]

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        (a, cutoff), inverse, g = node.inputs, node.outputs[0], incoming[0]
        assert g is not None
        if a.shape[-2] >= a.shape[-1]:
            return [_through_inverse(a, inverse, g), full_like(cutoff, 0)]
        return [adjoint(_through_inverse(*map(adjoint, (a, inverse, g)))), full_like(cutoff, 0)]


def _through_inverse(a: Value, inverse: Value, g: Value) -> Value:
    """For a tall `a`, in an order that makes no product larger than it."""
    turned = adjoint(inverse)
    left, right = matmul(adjoint(g), matmul(inverse, turned)), matmul(turned, matmul(inverse, adjoint(g)))
    beyond_columns = left - matmul(a, matmul(inverse, left))
    beyond_rows = right - matmul(right, matmul(inverse, a))
    return beyond_columns + beyond_rows - matmul(turned, matmul(g, turned))


@dataclass(frozen=True)
class Lstsq(Fallible):
    """`(a, b, cutoff)` to the solution, the squared residuals, the rank and the singular values.

    Only the solution has a gradient. The residuals mean nothing unless `a` is tall and of full rank.
    """

    def result_types(self, *inputs: Value) -> Sequence[Type]:
        a, b, cutoff = inputs
        (*stack, m, n), k = a.shape, b.shape[-1]
        return [
            ((*stack, n, k), a.dtype),
            ((*stack, k), cutoff.dtype),
            (cutoff.shape, np.dtype(np.intc)),
            ((*stack, min(m, n)), cutoff.dtype),
        ]

    def compute(self, xp: Namespace, *arrays: Array) -> Sequence[Array]:
        a, b, cutoff = arrays
        if xp is np and not np.isfinite(a).all():  # LAPACK may never come back from an infinity
            raise np.linalg.LinAlgError
        if xp is np and a.ndim == 2:
            x, residuals, rank, s = np.linalg.lstsq(a, b, float(cutoff))
            return x, residuals if residuals.size else np.zeros(b.shape[1]), np.array(rank, np.intc), s
        u, s, vh = xp.linalg.svd(a, full_matrices=False)
        large = s > cutoff[..., None] * s[..., :1]
        # `b` meets the factors one by one: their product is too large to leave a small residual.
        weights = (u.conj().swapaxes(-1, -2) @ b) / xp.where(large, s, np.inf)[..., None]
        x = vh.conj().swapaxes(-1, -2) @ weights
        return x, (abs(b - a @ x) ** 2).sum(axis=-2), xp.asarray(large.sum(axis=-1), np.intc), s

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        (a, b, cutoff), x, g = node.inputs, node.outputs[0], incoming[0]
        assert g is not None
        inverse = Pinv()(a, cutoff)
        of_b = matmul(adjoint(inverse), g)
        beyond_columns = matmul(b - matmul(a, x), adjoint(matmul(inverse, of_b)))
        beyond_rows = matmul(matmul(adjoint(inverse), x), adjoint(g - matmul(adjoint(a), of_b)))
        return [beyond_columns + beyond_rows - matmul(of_b, adjoint(x)), of_b, full_like(cutoff, 0)]
