"""Floats as a mantissa and a power of two, in which long products neither overflow nor underflow."""

from __future__ import annotations

import numpy as np

from fusejit.ir import Value
from fusejit.ops import ufuncs
from fusejit.ops.elementwise import FREXP_EXPONENT, FREXP_MANTISSA
from fusejit.ops.pointwise import cast, parts, partwise

# Each level of a tree doubles the factors. A product of 16 mantissas is well inside even float32's range.
LEVELS_BETWEEN_SCALINGS = 4


def normalised(x: Value) -> tuple[Value, Value]:
    """The exponent is an int64, and zero for zeros, infinities and NaN. Complex parts share one."""
    if x.dtype.kind != "c":
        return FREXP_MANTISSA(x), cast(FREXP_EXPONENT(x), np.int64)
    exponent = cast(FREXP_EXPONENT(ufuncs.maximum(*map(ufuncs.absolute, parts(x)))), np.int64)
    return scaled(x, -exponent), exponent


def scaled(x: Value, exponent: Value) -> Value:
    return partwise(lambda part: ufuncs.ldexp(part, exponent), x)
