"""Arrays shaped like others; diagonals and triangles."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.surface.functions.support import (
    Traced,
    dummy_like,
    new_array,
    order_of,
    reject,
    small_like,
    static,
    traced,
    written,
)
from fusejit.surface.registry import implements
from fusejit.tracing.conversion import run_concrete


def _filled_like(fill: int) -> Callable[..., Traced]:
    def filled_like(
        a: Traced,
        dtype: Any = None,
        order: Any = "K",
        subok: Any = True,
        shape: Any = None,
        *,
        device: Any = None,
    ) -> Traced:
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
    a: Traced,
    fill_value: Any,
    dtype: Any = None,
    order: Any = "K",
    subok: Any = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Traced:
    result = zeros_like(a, dtype, order, subok, shape, device=device)
    np.copyto(result, fill_value, casting="unsafe")
    return result


def _of_shape_only(function: Callable[..., Any]) -> Callable[..., Any]:
    def indices(arr: Traced, *args: Any, **options: Any) -> Any:
        return run_concrete(function, (dummy_like(traced(arr)), *args), options)

    return indices


for _function in (np.diag_indices_from, np.tril_indices_from, np.triu_indices_from):
    implements(_function)(_of_shape_only(_function))


def _triangle(keep: Callable[[Any, Any], Any]) -> Callable[..., Traced]:
    def triangle(m: Traced, k: Any = 0) -> Traced:
        x = traced(m)
        if not x.ndim:
            reject(np.tril, x)
        shape = (x.shape[-2:][0], x.shape[-1])
        kept = new_array(keep(ops.positions(shape, 1) - ops.positions(shape, 0), traced(k).value))
        return np.where(kept, x, np.zeros((), x.dtype))

    return triangle


implements(np.tril)(_triangle(np.less_equal))
implements(np.triu)(_triangle(np.greater_equal))


@implements(np.diag)
def diag(v: Traced, k: Any = 0) -> Traced:
    x, k = traced(v), static(k)
    if x.ndim == 2:
        return np.diagonal(x, k)
    if x.ndim != 1:
        reject(np.diag, x)
    shape = (x.size + abs(k),) * 2
    padded = ops.pad(x.value, (range(max(k, 0), max(k, 0) + x.size),), shape[:1])
    on_diagonal = ops.ufuncs.equal(ops.positions(shape, 1) - ops.positions(shape, 0), k)
    return new_array(ops.where(on_diagonal, padded, ops.const(0, x.dtype)))


@implements(np.diagflat)
def diagflat(v: Traced, k: Any = 0) -> Traced:
    return diag(np.ravel(traced(v)), k)


@implements(np.trace, method="trace")
def trace(
    a: Traced, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None, out: Any = None
) -> Traced:
    return np.sum(np.diagonal(traced(a), offset, axis1, axis2), -1, dtype, out)


@implements(np.linalg.trace)
def trace_of_stack(x: Traced, /, *, offset: Any = 0, dtype: Any = None) -> Traced:
    return trace(x, offset, -2, -1, dtype)


@implements(np.linalg.diagonal)
def diagonal_of_stack(x: Traced, /, *, offset: Any = 0) -> Traced:
    return np.diagonal(traced(x), offset, -2, -1)


@implements(np.fill_diagonal)
def fill_diagonal(a: Traced, val: Any, wrap: Any = False) -> None:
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
    x[marks.nonzero()] = np.resize(values, int(marks.sum()))


@implements(np.vander)
def vander(x: Traced, N: Any = None, increasing: Any = False) -> Traced:
    x = traced(x)
    if x.ndim != 1:
        reject(np.vander, x)
    count = x.size if N is None else static(N)
    powers = [np.ones_like(x, np.promote_types(x.dtype, int))]
    while len(powers) < count:
        powers.append(powers[-1] * x)
    return np.stack(powers if static(increasing) else powers[::-1], axis=1)[:, :count]
