"""NumPy's promotion and broadcasting, made explicit as casts and views."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fusejit.errors import TraceError
from fusejit.ir import DType, Value, apply
from fusejit.ops.elementwise import WHERE
from fusejit.ops.pointwise import ELEMENTWISE, cast, partwise
from fusejit.ops.sources import const
from fusejit.ops.views import broadcast

# Ufuncs written with other ops, by name. They take operands of the loop's dtypes and of one shape.
COMPOSITES: dict[str, Callable[..., Any]] = {"float_power": ELEMENTWISE["power"]}
COMPLEX_FORMS: dict[str, Callable[..., Any]] = {"add": lambda a, b: partwise(np.add, a, b)}


@lru_cache(maxsize=4096)
def loop_dtypes(ufunc: np.ufunc, operands: tuple[Any, ...]) -> tuple[DType, ...]:
    """The dtypes of the loop that NumPy runs. A Python number is named by its type, and is weak."""
    return ufunc.resolve_dtypes(operands + (None,) * ufunc.nout)


def kind_of(operand: Any) -> Any:
    return np.dtype(bool) if type(operand) is bool else getattr(operand, "dtype", type(operand))


def conform(operand: Any, dtype: DType, shape: tuple[int, ...]) -> Value:
    return (
        broadcast(cast(operand, dtype), shape) if isinstance(operand, Value) else const(operand, dtype, shape)
    )


def common_shape(operands: tuple[Any, ...]) -> tuple[int, ...]:
    shapes = {operand.shape for operand in operands if isinstance(operand, Value)}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def call(ufunc: np.ufunc, *operands: Any) -> Any:
    """A NumPy or SciPy ufunc on values and numbers."""
    dtypes, shape = loop_dtypes(ufunc, tuple(map(kind_of, operands))), common_shape(operands)
    values = [conform(operand, dtype, shape) for operand, dtype in zip(operands, dtypes, strict=False)]
    name = ufunc.__name__
    if any(value.dtype.kind == "c" for value in values):
        if name not in COMPLEX_FORMS:
            raise TraceError(f"{name} of complex numbers cannot be compiled.")
        return COMPLEX_FORMS[name](*values)
    if name in COMPOSITES:
        return COMPOSITES[name](*values)
    if name not in ELEMENTWISE:
        raise TraceError(f"the ufunc {name} cannot be compiled.")
    return apply(ELEMENTWISE[name], *values)


def where(condition: Value, a: Any, b: Any) -> Value:
    """A Python number beside a value is weak."""
    dtype = np.result_type(*[getattr(operand, "dtype", operand) for operand in (a, b)])
    shape = common_shape((condition, a, b))
    chosen = conform(condition, np.dtype(bool), shape)
    return partwise(
        lambda x, y: apply(WHERE, chosen, x, y), conform(a, dtype, shape), conform(b, dtype, shape)
    )


Value.call_ufunc = call
