"""Arrays shaped like others; diagonals and triangles."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusejit import ops
from fusejit.ir import Value
from fusejit.surface.functions.support import (
    dummy_like,
    new_array,
    order_of,
    reject,
    small_like,
    static,
    traced,
    written,
)
from fusejit.surface.option_types import Ints, OrderLetter
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import run_concrete
from fusejit.tracing.tracer import Tracer


def _filled_like(fill: int) -> Callable[..., Tracer]:
    def filled_like(
        a: ArrayLike,
        dtype: DTypeLike | None = None,
        order: OrderLetter = "K",
        subok: bool = True,
        shape: Ints | None = None,
        *,
        device: Literal["cpu"] | None = None,
    ) -> Tracer:
        x = traced(a)
        shape = x.shape if shape is None else np.broadcast_to(0, static(shape)).shape
        sample = np.empty_like(
            small_like(x), dtype, order, shape=np.minimum(shape, 2).astype(int), device=device
        )
        return new_array(ops.const(fill, sample.dtype, shape), order_of(sample))

    return filled_like


zeros_like = _filled_like(0)
implements(np.zeros_like, np.empty_like)(zeros_like)
implements(np.ones_like)(_filled_like(1))


@implements(np.full_like)
def full_like(
    a: ArrayLike,
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    order: OrderLetter = "K",
    subok: bool = True,
    shape: Ints | None = None,
    *,
    device: Literal["cpu"] | None = None,
) -> Tracer:
    result = zeros_like(a, dtype, order, subok, shape, device=device)
    tnp.copyto(result, fill_value, casting="unsafe")
    return result


def _of_shape_only(function: Callable[..., object]) -> Callable[..., object]:
    def indices(arr: ArrayLike, *args: object, **options: object) -> object:
        return run_concrete(function, (dummy_like(traced(arr)), *args), options)

    return indices


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    implements(_function)(_of_shape_only(_function))


def _triangle(keep: Callable[[Value, Value], Value]) -> Callable[..., Tracer]:
    def triangle(m: ArrayLike, k: int = 0) -> Tracer:
        x = traced(m)
        if not x.ndim:
            reject(np.tril, x)
        shape = (x.shape[-2:][0], x.shape[-1])
        kept = new_array(keep(ops.positions(shape, 1) - ops.positions(shape, 0), traced(k).value))
        return tnp.where(kept, x, np.zeros((), x.dtype))

    return triangle


implements(np.tril)(_triangle(operator.le))
implements(np.triu)(_triangle(operator.ge))


@implements(np.diag)
def diag(v: ArrayLike, k: int = 0) -> Tracer:
    x, k = traced(v), static(k)
    if x.ndim == 2:
        return tnp.diagonal(x, k)
    if x.ndim != 1:
        reject(np.diag, x)
    shape = (x.size + abs(k),) * 2
    padded = ops.pad(x.value, (range(max(k, 0), max(k, 0) + x.size),), shape[:1])
    on_diagonal = ops.ufuncs.equal(ops.positions(shape, 1) - ops.positions(shape, 0), k)
    return new_array(ops.where(on_diagonal, padded, ops.const(0, x.dtype)))


@implements(np.diagflat)
def diagflat(v: ArrayLike, k: int = 0) -> Tracer:
    return diag(tnp.ravel(traced(v)), k)


@implements(np.trace, method="trace")
def trace(
    a: ArrayLike,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DTypeLike | None = None,
    out: Tracer | None = None,
) -> Tracer:
    return tnp.sum(tnp.diagonal(traced(a), offset, axis1, axis2), -1, dtype, out)


@implements(np.linalg.trace)
def trace_of_stack(x: ArrayLike, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> Tracer:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.diagonal)
def diagonal_of_stack(x: ArrayLike, /, *, offset: int = 0) -> Tracer:
    return tnp.diagonal(traced(x), offset, -2, -1)


@implements(np.fill_diagonal)
def fill_diagonal(a: Tracer, val: ArrayLike, wrap: bool = False) -> None:
    x = written(a)
    if x.ndim < 2 or (x.ndim > 2 and len(set(x.shape)) > 1):
        reject(np.fill_diagonal, x, 0)
    values = traced(val).ravel()
    if not values.size:
        return
    if x.ndim == 2 and values.size == 1 and not static(wrap):
        # A choice fuses with the work before and after it, where a scatter would need a kernel of its own.
        on_diagonal = ops.ufuncs.equal(ops.positions(x.shape, 0), ops.positions(x.shape, 1))
        x.write(ops.where(on_diagonal, ops.cast(values.value, x.dtype), x.value))
        return
    marks = np.zeros(x.shape, bool)
    np.fill_diagonal(marks, True, static(wrap))
    x[marks.nonzero()] = tnp.resize(values, int(marks.sum()))


@implements(np.vander)
def vander(x: ArrayLike, N: int | None = None, increasing: bool = False) -> Tracer:
    x = traced(x)
    if x.ndim != 1:
        reject(np.vander, x)
    count = x.size if N is None else static(N)
    powers = [tnp.ones_like(x, np.promote_types(x.dtype, int))]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return tnp.stack(powers if static(increasing) else powers[::-1], axis=1)[:, :count]
