"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from fusejit import ops
from fusejit.ir import Value
from fusejit.surface.functions.support import (
    deliver,
    like,
    new_array,
    reject,
    static,
    traced,
)
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import result_order, result_type, value_of
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import PYTHON_NUMBERS
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

# What happens to a Python int that does not fit the array's dtype.
WHERE_WRAPS_INTS = np.lib.NumpyVersion(np.__version__) < "2.5.0"
CLIP_TAKES_ANY_INT = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def operand(x: ArrayLike) -> Tracer | complex:
    """As a tracer, except that a Python number stays weak."""
    return cast("Tracer | complex", x) if isinstance(x, Operand) or type(x) in PYTHON_NUMBERS else traced(x)


@implements(np.where)
def where(condition: ArrayLike, *choices: ArrayLike) -> Tracer | tuple[Tracer, ...]:
    if not choices:
        return tuple(tnp.nonzero(condition))
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    mask, operands = traced(condition), [*map(operand, choices)]
    dtype = result_type(*operands)
    wraps = dtype.kind in "iu" and WHERE_WRAPS_INTS
    a, b = (ops.cast(value_of(x), dtype) if wraps else value_of(x, dtype) for x in operands)
    return new_array(ops.where(mask.value, a, b), result_order(mask, *operands))


@implements(np.clip, method="clip")
def clip(
    a: ArrayLike,
    a_min: ArrayLike | None = None,
    a_max: ArrayLike | None = None,
    out: Tracer | None = None,
    *,
    min: ArrayLike | None = None,
    max: ArrayLike | None = None,
    dtype: DTypeLike | None = None,
) -> Tracer:
    x = traced(a)
    low, high = (
        operand(b) if b is not None else None
        for b in (min if a_min is None else a_min, max if a_max is None else a_max)
    )
    if x.dtype.kind in "iu" and CLIP_TAKES_ANY_INT:
        limits = np.iinfo(x.dtype)
        low = None if isinstance(low, int) and low <= limits.min else low
        high = None if isinstance(high, int) and high >= limits.max else high
    dtype = result_type(x, *[bound for bound in (low, high) if bound is not None]) if dtype is None else dtype
    if low is None and high is None:
        x = tnp.positive(x, dtype=dtype)
    x = x if low is None else tnp.maximum(x, low, dtype=dtype)
    x = x if high is None else tnp.minimum(x, high, dtype=dtype)
    return x if out is None else deliver(tnp.broadcast_to(x, out.shape), out, "same_kind")


@implements(np.round, np.around, method="round")
def round_(a: ArrayLike, decimals: int = 0, out: Tracer | None = None) -> Tracer:
    x, decimals = traced(a), static(decimals)
    sample = np.round(given := np.zeros(1, x.dtype), decimals)
    if sample is given and out is None:  # older NumPy gives integers back as they are
        return x if x.ndim else x[()]
    # Step by step, as NumPy does: beyond 1e22 that is not the nearest float to the power.
    dtype, scale = sample.dtype, math.prod([10.0] * min(abs(decimals), 309))

    def rounded(part: Value) -> Value:
        if decimals == 0:
            return ops.ufuncs.rint(part)
        return (
            ops.ufuncs.rint(part * scale) / scale if decimals > 0 else ops.ufuncs.rint(part / scale) * scale
        )

    exact = x.dtype.kind in "iu" and decimals >= 0
    return deliver(like(x.value if exact else ops.cast(ops.partwise(rounded, x.value), dtype), x), out)


@implements(np.fix)
def fix(x: ArrayLike, out: Tracer | None = None) -> Tracer:
    return deliver(tnp.trunc(x), out, "same_kind")


@implements(np.isclose)
def isclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tracer:
    a, b = operand(a), operand(b)
    b = b * 1.0
    close: Tracer = (tnp.abs(a - b) <= atol + rtol * tnp.abs(b)) & tnp.isfinite(b) | (a == b)
    return close | tnp.isnan(a) & tnp.isnan(b) if static(equal_nan) else close


@implements(np.allclose)
def allclose(
    a: ArrayLike, b: ArrayLike, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> object:
    return _python_bool(tnp.all(isclose(a, b, rtol, atol, equal_nan)))


def _python_bool(truth: ArrayLike) -> object:
    """Inside a loop it stays traced."""
    return bool(truth) if active_trace().memory.nest is None else wrap(value_of(truth), Kind.PYTHON)


@implements(np.array_equal)
def array_equal(a1: ArrayLike, a2: ArrayLike, equal_nan: bool = False) -> object:
    a, b = traced(a1), traced(a2)
    if a.shape != b.shape:
        return False
    return _python_bool(np.all((a == b) | tnp.isnan(a) & tnp.isnan(b) if static(equal_nan) else a == b))


@implements(np.isposinf)
def isposinf(x: ArrayLike, out: Tracer | None = None) -> Tracer:
    return deliver(tnp.isinf(x) & ~tnp.signbit(x), out)


@implements(np.isneginf)
def isneginf(x: ArrayLike, out: Tracer | None = None) -> Tracer:
    return deliver(tnp.isinf(x) & tnp.signbit(x), out)


@implements(np.isreal)
def isreal(x: ArrayLike) -> Tracer:
    return tnp.imag(x) == 0


@implements(np.iscomplex)
def iscomplex(x: ArrayLike) -> Tracer:
    return tnp.imag(x) != 0


@implements(np.nan_to_num)
def nan_to_num(
    x: ArrayLike,
    copy: bool = True,
    nan: float = 0.0,
    posinf: float | None = None,
    neginf: float | None = None,
) -> Tracer:
    x = traced(x)

    def finite(part: Value) -> Value:
        limits = np.finfo(part.dtype)
        high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        nan_value, top, bottom = (value_of(fill, part.dtype) for fill in (nan, high, low))
        bounded = ops.where(ops.ufuncs.isinf(part), ops.where(part > 0, top, bottom), part)
        return ops.where(ops.ufuncs.isnan(part), nan_value, bounded)

    result = like(ops.partwise(finite, x.value) if x.dtype.kind in "fc" else x.value, x)
    return result if static(copy) or not x.ndim else deliver(result, x)


@implements(np.select)
def select(condlist: Sequence[ArrayLike], choicelist: Sequence[ArrayLike], default: ArrayLike = 0) -> Tracer:
    conditions, choices = [traced(c) for c in condlist], [operand(c) for c in choicelist]
    if not 0 < len(conditions) == len(choices) or any(c.dtype != bool for c in conditions):
        reject(np.select, conditions, choices)
    dtype = result_type(*choices, operand(default))
    result = value_of(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = ops.where(condition.value, value_of(choice, dtype), result)
    return new_array(result)


@implements(np.piecewise)
def piecewise(
    x: ArrayLike,
    condlist: ArrayLike,
    funclist: Sequence[Callable[..., ArrayLike] | complex],
    *args: object,
    **kw: object,
) -> Tracer:
    x = traced(x)
    if not isinstance(condlist, list | tuple):
        condlist = list(traced(condlist)) if np.ndim(condlist) > x.ndim else [traced(condlist)]
    conditions = [traced(c).astype(bool) for c in condlist]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~tnp.any(tnp.stack(conditions), axis=0))
    if len(funclist) != len(conditions):
        reject(np.piecewise, x, conditions, [0] * len(funclist))
    result = tnp.zeros_like(x)
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition], *args, **kw) if callable(piece) else piece
    return result


@implements(np.angle)
def angle(z: ArrayLike, deg: bool = False) -> Tracer:
    z = traced(z)
    radians = tnp.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / np.pi) if static(deg) else radians


@implements(np.sinc)
def sinc(x: ArrayLike) -> Tracer:
    y = np.pi * traced(x)
    # The quotient's derivative cancels to noise near zero, and is undefined at it.
    square = y * y
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110))))
    return tnp.where(abs(y) < 0.2, series, tnp.sin(y) / y)[()]


@implements(np.isin)
def isin(
    element: ArrayLike, test_elements: ArrayLike, assume_unique: bool = False, invert: bool = False
) -> Tracer:
    x, table = traced(element), tnp.sort(traced(test_elements), axis=None)
    if table.size <= 16:
        found = tnp.any(x[..., None] == table, axis=-1)
    elif {x.dtype.kind, table.dtype.kind} == {"i", "u"}:
        # Their common dtype may be a float, in which neighbours are equal.
        keys = tnp.sort(table.astype(np.uint64))
        found = (
            tnp.take(keys, tnp.searchsorted(keys, x.astype(np.uint64)), mode="clip").astype(table.dtype) == x
        )
    else:
        found = tnp.take(table, tnp.searchsorted(table, x), mode="clip") == x
    return new_array(traced(found ^ bool(static(invert))).value)
