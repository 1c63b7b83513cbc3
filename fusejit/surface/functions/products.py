"""Matrix and tensor products."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops import matmul as matrices
from fusejit.surface.functions.support import (
    deliver,
    new_array,
    one_axis,
    order_of,
    reject,
    small_like,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Ints
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.tracer import Tracer, wrap


def _broadcastable(*shapes: tuple[int, ...]) -> bool:
    return all(len(set(extents) - {1}) <= 1 for extents in zip(*map(reversed, shapes), strict=False))


@implements(np.matmul, np.linalg.matmul)
def matmul(
    x1: ArrayLike, x2: ArrayLike, /, out: Tracer | None = None, *, dtype: DTypeLike | None = None
) -> Tracer:
    a, b = traced(x1), traced(x2)
    if not (
        a.ndim and b.ndim and a.shape[-1] == b.shape[-2:][0] and _broadcastable(a.shape[:-2], b.shape[:-2])
    ):
        reject(np.matmul, a, b)
    sample = np.matmul(small_like(a), small_like(b), dtype=dtype)
    left, right = (ops.cast(x.value, sample.dtype) for x in (a, b))
    product = matrices.matmul(
        left if a.ndim > 1 else ops.reshape(left, (1, a.size)),
        right if b.ndim > 1 else ops.reshape(right, (b.size, 1)),
    )
    shape = (*product.shape[:-2], *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ()))
    return deliver(wrap(ops.reshape(product, shape), order=order_of(sample)), out, "same_kind")


def _contracted(a: Tracer, b: Tracer, of_a: tuple[int, ...], of_b: tuple[int, ...]) -> Value:
    dtype = np.dot(np.zeros(1, a.dtype), np.zeros(1, b.dtype)).dtype
    free_a, free_b = ([k for k in range(x.ndim) if k not in axes] for x, axes in ((a, of_a), (b, of_b)))
    rows, columns = [a.shape[k] for k in free_a], [b.shape[k] for k in free_b]
    inner = math.prod(a.shape[k] for k in of_a)
    left = ops.reshape(ops.transpose(ops.cast(a.value, dtype), [*free_a, *of_a]), (math.prod(rows), inner))
    right = ops.reshape(
        ops.transpose(ops.cast(b.value, dtype), [*of_b, *free_b]), (inner, math.prod(columns))
    )
    return ops.reshape(matrices.matmul(left, right), (*rows, *columns))


@implements(np.dot, method="dot")
def dot(a: ArrayLike, b: ArrayLike, out: Tracer | None = None) -> Tracer:
    a, b = traced(a), traced(b)
    if not (a.ndim and b.ndim):
        return deliver(wrap((a * b).value, order=order_of(np.dot(small_like(a), small_like(b)))), out, "no")
    if a.shape[-1] != b.shape[-2:][0]:
        reject(np.dot, a, b)
    return deliver(wrap(_contracted(a, b, (a.ndim - 1,), (max(b.ndim - 2, 0),))), out, "no")


@implements(np.inner)
def inner(a: ArrayLike, b: ArrayLike, /) -> Tracer:
    a, b = traced(a), traced(b)
    if not (a.ndim and b.ndim):
        return dot(a, b)
    if a.shape[-1] != b.shape[-1]:
        reject(np.inner, a, b)
    return wrap(_contracted(a, b, (a.ndim - 1,), (b.ndim - 1,)))


@implements(np.tensordot, np.linalg.tensordot)
def tensordot(a: ArrayLike, b: ArrayLike, axes: int | tuple[Ints, Ints] = 2) -> Tracer:
    a, b, axes = traced(a), traced(b), static(axes)
    pairs: Any = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    of_a, of_b = some_axes(pairs[0], a.ndim), some_axes(pairs[1], b.ndim)
    if [a.shape[k] for k in of_a] != [b.shape[k] for k in of_b]:
        reject(np.tensordot, a, b, axes)
    return new_array(_contracted(a, b, of_a, of_b))


def _conjugate(x: Tracer) -> Tracer:
    return tnp.conjugate(x) if x.dtype.kind == "c" else x


@implements(np.vdot)
def vdot(a: ArrayLike, b: ArrayLike, /) -> Tracer:
    a, b = tnp.ravel(traced(a)), tnp.ravel(traced(b))
    return dot(_conjugate(a), b.reshape(a.size))


@implements(np.vecdot, np.linalg.vecdot)
def vecdot(
    x1: ArrayLike, x2: ArrayLike, /, out: Tracer | None = None, *, axis: int = -1, keepdims: bool = False
) -> Tracer:
    a, b = (tnp.moveaxis(traced(x), static(axis), -1) for x in (x1, x2))
    if a.shape[-1] != b.shape[-1]:
        reject(np.vecdot, a, b)
    result = matmul(_conjugate(a)[..., None, :], b[..., None])[..., 0, 0]
    return deliver(tnp.expand_dims(result, axis) if static(keepdims) else result[()], out, "same_kind")


def matvec(x1: Tracer, x2: ArrayLike, /, out: Tracer | None = None) -> Tracer:
    return deliver(matmul(x1, traced(x2)[..., :, None])[..., 0], out, "same_kind")


def vecmat(x1: ArrayLike, x2: Tracer, /, out: Tracer | None = None) -> Tracer:
    return deliver(matmul(_conjugate(traced(x1))[..., None, :], x2)[..., 0, :], out, "same_kind")


for _function in (matvec, vecmat):
    if hasattr(np, _function.__name__):  # since NumPy 2.2
        implements(getattr(np, _function.__name__))(_function)


@implements(np.linalg.outer)
def outer_of_vectors(x1: ArrayLike, x2: ArrayLike, /) -> Tracer:
    if np.ndim(x1) != 1 or np.ndim(x2) != 1:
        reject(np.linalg.outer, traced(x1), traced(x2))
    return outer(x1, x2)


@implements(np.outer)
def outer(a: ArrayLike, b: ArrayLike, out: Tracer | None = None) -> Tracer:
    return deliver(tnp.ravel(traced(a))[:, None] * tnp.ravel(traced(b)), out, "same_kind")


@implements(np.kron)
def kron(a: ArrayLike, b: ArrayLike) -> Tracer:
    a, b = traced(a), traced(b)
    ndim = max(a.ndim, b.ndim)
    of_a, of_b = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    spread_a = a.reshape([k for extent in of_a for k in (extent, 1)])
    spread_b = b.reshape([k for extent in of_b for k in (1, extent)])
    return wrap(ops.reshape((spread_a * spread_b).value, [m * n for m, n in zip(of_a, of_b, strict=True)]))


@implements(np.cross, np.linalg.cross)
def cross(
    a: ArrayLike, b: ArrayLike, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Tracer:
    if axis is not None:
        axisa = axisb = axisc = axis
    a, b = tnp.moveaxis(traced(a), static(axisa), -1), tnp.moveaxis(traced(b), static(axisb), -1)
    # NumPy decides whether vectors of length two are still allowed.
    np.cross(np.zeros(a.shape[-1], a.dtype), np.zeros(b.shape[-1], b.dtype))
    u, v = ([x[..., k] if k < x.shape[-1] else 0 for k in range(3)] for x in (a, b))
    components = [u[i] * v[j] - u[j] * v[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    if a.shape[-1] == b.shape[-1] == 2:
        return new_array(traced(components[2]).value)
    result = new_array(traced(tnp.stack(components, axis=-1)).value)
    return tnp.moveaxis(result, -1, one_axis(axisc, result.ndim))


@implements(np.linalg.multi_dot)
def multi_dot(arrays: Iterable[ArrayLike], *, out: Tracer | None = None) -> Tracer:
    factors = [traced(x) for x in arrays]
    if len(factors) == 2:
        return dot(factors[0], factors[1], out)
    if len(factors) < 2 or any(x.ndim != 2 for x in factors[1:-1]) or {x.ndim for x in factors} - {1, 2}:
        reject(np.linalg.multi_dot, factors)
    first, last = factors[0].shape, factors[-1].shape
    splits = _cheapest_splits(
        [math.prod(first[:-1]), *[x.shape[-1] for x in factors[:-1]], math.prod(last[1:])]
    )
    return deliver(_chained(factors, splits, 0, len(factors)), out, "no")


def _chained(factors: Sequence[Tracer], splits: dict[tuple[int, int], int], start: int, stop: int) -> Tracer:
    if stop - start == 1:
        return factors[start]
    split = splits[start, stop]
    return dot(_chained(factors, splits, start, split), _chained(factors, splits, split, stop))


def _cheapest_splits(extents: Sequence[int]) -> dict[tuple[int, int], int]:
    """Where to divide each run of a chain of matrices. Ties go as in NumPy, so that both overflow alike."""
    count = len(extents) - 1
    costs, splits = {(k, k + 1): 0 for k in range(count)}, {}
    for length in range(2, count + 1):
        for start, stop in enumerate(range(length, count + 1)):
            costs[start, stop], splits[start, stop] = min(
                (costs[start, k] + costs[k, stop] + extents[start] * extents[k] * extents[stop], k)
                for k in range(start + 1, stop)
            )
    return splits
