"""NumPy's promotion and broadcasting, made explicit as casts and views."""

from __future__ import annotations

from typing import Any

import numpy as np

from fusejit.ir import DType, Number, Value, apply
from fusejit.ops.elementwise import WHERE
from fusejit.ops.pointwise import cast, partwise
from fusejit.ops.sources import const
from fusejit.ops.views import broadcast


def conform(operand: Value | Number, dtype: DType, shape: tuple[int, ...]) -> Value:
    return (
        broadcast(cast(operand, dtype), shape) if isinstance(operand, Value) else const(operand, dtype, shape)
    )


def common_shape(operands: tuple[Value | Number, ...]) -> tuple[int, ...]:
    shapes = {operand.shape for operand in operands if isinstance(operand, Value)}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def where(condition: Value, a: Any, b: Any) -> Value:
    """A Python number beside a value is weak."""
    dtype = np.result_type(*[getattr(operand, "dtype", operand) for operand in (a, b)])
    shape = common_shape((condition, a, b))
    chosen = conform(condition, np.dtype(bool), shape)
    return partwise(
        lambda x, y: apply(WHERE, chosen, x, y), conform(a, dtype, shape), conform(b, dtype, shape)
    )
