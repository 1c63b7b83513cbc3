"""Elementwise functions that are not ufuncs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.surface.functions.support import (
    Traced,
    deliver,
    like,
    new_array,
    reject,
    static,
    traced,
)
from fusejit.surface.registry import implements
from fusejit.tracing.conversion import result_order, result_type, value_of
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import Number

# What happens to a Python int that does not fit the array's dtype.
WHERE_WRAPS_INTS = np.lib.NumpyVersion(np.__version__) < "2.5.0"
CLIP_TAKES_ANY_INT = np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def operand(x: Any) -> Any:
    """As a tracer, except that a Python number stays weak."""
    return x if isinstance(x, Operand | Number) or type(x) in (bool, int, float, complex) else traced(x)


@implements(np.where)
def where(condition: Traced, *choices: Any) -> Traced:
    if not choices:
        return np.nonzero(condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    operands = [traced(condition), *map(operand, choices)]
    dtype = result_type(*operands[1:])
    wraps = dtype.kind in "iu" and WHERE_WRAPS_INTS
    a, b = (ops.cast(value_of(x), dtype) if wraps else value_of(x, dtype) for x in operands[1:])
    return new_array(ops.where(operands[0].value, a, b), result_order(*operands))


@implements(np.clip, method="clip")
def clip(
    a: Traced,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
    dtype: Any = None,
) -> Traced:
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
        x = np.positive(x, dtype=dtype)
    x = x if low is None else np.maximum(x, low, dtype=dtype)
    x = x if high is None else np.minimum(x, high, dtype=dtype)
    return x if out is None else deliver(np.broadcast_to(x, out.shape), out, "same_kind")


@implements(np.round, np.around, method="round")
def round_(a: Traced, decimals: Any = 0, out: Any = None) -> Traced:
    x, decimals = traced(a), static(decimals)
    sample = np.round(given := np.zeros(1, x.dtype), decimals)
    if sample is given and out is None:  # older NumPy gives integers back as they are
        return x if x.ndim else x[()]
    dtype, scale = sample.dtype, 10.0 ** abs(decimals)

    def rounded(part: Any) -> Any:
        if decimals == 0:
            return np.rint(part)
        return np.rint(part * scale) / scale if decimals > 0 else np.rint(part / scale) * scale

    exact = x.dtype.kind in "iu" and decimals >= 0
    return deliver(like(x.value if exact else ops.cast(ops.partwise(rounded, x.value), dtype), x), out)


@implements(np.fix)
def fix(x: Traced, out: Any = None) -> Traced:
    return deliver(np.trunc(x), out, "same_kind")


@implements(np.isclose)
def isclose(a: Traced, b: Traced, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> Traced:
    a, b = operand(a), operand(b)
    b = b * 1.0
    close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return close | np.isnan(a) & np.isnan(b) if static(equal_nan) else close


@implements(np.allclose)
def allclose(a: Traced, b: Traced, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: Any = False) -> bool:
    return bool(np.all(isclose(a, b, rtol, atol, equal_nan)))


@implements(np.array_equal)
def array_equal(a1: Traced, a2: Traced, equal_nan: Any = False) -> bool:
    a, b = traced(a1), traced(a2)
    if a.shape != b.shape:
        return False
    return bool(np.all((a == b) | np.isnan(a) & np.isnan(b) if static(equal_nan) else a == b))


@implements(np.isposinf)
def isposinf(x: Traced, out: Any = None) -> Traced:
    return deliver(np.isinf(x) & ~np.signbit(x), out)


@implements(np.isneginf)
def isneginf(x: Traced, out: Any = None) -> Traced:
    return deliver(np.isinf(x) & np.signbit(x), out)


@implements(np.isreal)
def isreal(x: Traced) -> Traced:
    return np.imag(x) == 0


@implements(np.iscomplex)
def iscomplex(x: Traced) -> Traced:
    return np.imag(x) != 0


@implements(np.nan_to_num)
def nan_to_num(x: Traced, copy: Any = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Traced:
    x = traced(x)

    def finite(part: Any) -> Any:
        limits = np.finfo(part.dtype)
        high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf
        nan_value, high, low = (value_of(fill, part.dtype) for fill in (nan, high, low))
        return ops.where(
            np.isnan(part), nan_value, ops.where(np.isinf(part), ops.where(part > 0, high, low), part)
        )

    result = like(ops.partwise(finite, x.value) if x.dtype.kind in "fc" else x.value, x)
    return result if static(copy) or not x.ndim else deliver(result, x)


@implements(np.select)
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Traced:
    conditions, choices = [traced(c) for c in condlist], [operand(c) for c in choicelist]
    if not 0 < len(conditions) == len(choices) or any(c.dtype != bool for c in conditions):
        reject(np.select, conditions, choices)
    dtype = result_type(*choices, operand(default))
    result = value_of(default, dtype)
    for condition, choice in zip(conditions[::-1], choices[::-1], strict=True):
        result = ops.where(condition.value, value_of(choice, dtype), result)
    return new_array(result)


@implements(np.piecewise)
def piecewise(x: Traced, condlist: Any, funclist: Any, *args: Any, **kw: Any) -> Traced:
    x = traced(x)
    listed = type(condlist) in (list, tuple) or traced(condlist).ndim > x.ndim
    conditions = [traced(c).astype(bool) for c in (condlist if listed else [condlist])]
    if len(funclist) == len(conditions) + 1:
        conditions.append(~np.any(np.stack(conditions), axis=0))
    if len(funclist) != len(conditions):
        reject(np.piecewise, x, conditions, [0] * len(funclist))
    result = np.zeros_like(x)
    piece: Callable[..., Any] | float
    for condition, piece in zip(conditions, funclist, strict=True):
        result[condition] = piece(x[condition], *args, **kw) if callable(piece) else piece
    return result


@implements(np.angle)
def angle(z: Traced, deg: Any = False) -> Traced:
    z = traced(z)
    radians = np.arctan2(z.imag if z.dtype.kind == "c" else 0, z.real)
    return radians * (180 / np.pi) if static(deg) else radians


@implements(np.sinc)
def sinc(x: Traced) -> Traced:
    y = np.pi * traced(x)
    # The quotient's derivative cancels to noise near zero, and is undefined at it.
    square = y * y
    series = 1 - square / 6 * (1 - square / 20 * (1 - square / 42 * (1 - square / 72 * (1 - square / 110))))
    return np.where(abs(y) < 0.2, series, np.sin(y) / y)[()]


@implements(np.isin)
def isin(element: Traced, test_elements: Traced, assume_unique: Any = False, invert: Any = False) -> Traced:
    x, table = traced(element), np.sort(traced(test_elements), axis=None)
    if table.size <= 16:
        found = np.any(x[..., None] == table, axis=-1)
    else:
        found = np.take(table, np.searchsorted(table, x), mode="clip") == x
    return new_array(traced(found ^ bool(static(invert))).value)
