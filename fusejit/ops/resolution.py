"""From a call of a ufunc to the ops that compute it."""

from __future__ import annotations

import sys
from functools import lru_cache
from typing import Any

import numpy as np

from fusejit.errors import TraceError
from fusejit.ir import DType, Value, apply
from fusejit.ops import complex_forms, composites, special_calls
from fusejit.ops.pointwise import ELEMENTWISE, cast
from fusejit.ops.promotion import common_shape, conform, where
from fusejit.ops.sources import const
from fusejit.ops.views import broadcast

COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")


@lru_cache(maxsize=1024)
def name_of(ufunc: np.ufunc) -> str:
    """Ops are found by name, so another library's ufunc must not pass for its namesake."""
    name = ufunc.__name__
    if not any(getattr(module, name, None) is ufunc for module in (np, sys.modules.get("scipy.special"))):
        raise TraceError(f"the ufunc {name} is neither NumPy's nor SciPy's, so it cannot be compiled.")
    return name


@lru_cache(maxsize=4096)
def loop_dtypes(ufunc: np.ufunc, operands: tuple[Any, ...]) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy runs. A Python number is named by its type, and is weak."""
    return ufunc.resolve_dtypes(operands + (None,) * ufunc.nout)


def kind_of(operand: Any) -> Any:
    return np.dtype(bool) if type(operand) is bool else getattr(operand, "dtype", type(operand))


def call(ufunc: np.ufunc, *operands: Any) -> Any:
    """A NumPy or SciPy ufunc on values and numbers."""
    name = name_of(ufunc)
    dtypes, shape = loop_dtypes(ufunc, tuple(map(kind_of, operands))), common_shape(operands)
    if (
        name in COMPARISONS
        and dtypes[0].kind in "iu"
        and (result := compare_unlike(ufunc, operands, dtypes)) is not None
    ):
        return broadcast(result, shape)
    values = [conform(operand, dtype, shape) for operand, dtype in zip(operands, dtypes, strict=False)]
    is_complex = any(value.dtype.kind == "c" for value in values)
    if (form := special_calls.form_of(name, is_complex)) is not None:
        return form(*[cast(value, dtypes[-1]) for value in values])
    if is_complex:
        if name not in complex_forms.FORMS:
            raise TraceError(f"{name} of complex numbers cannot be compiled.")
        return complex_forms.FORMS[name](*values)
    if name in composites.FORMS:
        return composites.FORMS[name](*values)
    if name not in ELEMENTWISE:
        raise TraceError(f"the ufunc {name} cannot be compiled.")
    return apply(ELEMENTWISE[name], *values)


def compare_unlike(ufunc: np.ufunc, operands: tuple[Any, ...], dtypes: tuple[DType, ...]) -> Value | None:
    """Compare integers that no dtype holds together: int64 with uint64, or a Python int out of range."""
    for k, operand in enumerate(operands):
        limits = np.iinfo(dtypes[k])
        if type(operand) is int and not limits.min <= operand <= limits.max:
            side = 1 if operand > 0 else -1
            return const(ufunc(0, side) if k else ufunc(side, 0), bool)
    if dtypes[0] == dtypes[1]:
        return None
    shape = common_shape(operands)
    a, b = (conform(operand, dtype, shape) for operand, dtype in zip(operands, dtypes, strict=False))
    signed, if_negative = (a, ufunc(-1, 0)) if a.dtype.kind == "i" else (b, ufunc(0, -1))
    return where(signed < 0, bool(if_negative), call(ufunc, cast(a, np.uint64), cast(b, np.uint64)))


Value.call_ufunc = call
