"""Telling the calls that work element by element."""

from __future__ import annotations

import operator

import numpy as np

from fusejit.tracing.scalars import PYTHON_NUMBERS, Number
from fusejit.tracing.tracer import Tracer

_OPERATORS = (
    "abs add and_ eq floordiv ge gt invert le lshift lt mod mul ne neg or_ pos pow rshift sub truediv xor"
)
OPERATORS = frozenset(getattr(operator, name) for name in _OPERATORS.split())


def is_elementwise(function: object) -> bool:
    """Whether `function` is an operator or a ufunc that gives one result for each element."""
    return function in OPERATORS or (
        type(function) is np.ufunc and not function.signature and function.nout == 1
    )


def is_plain(operand: object) -> bool:
    """Whether `operand` is a number or a NumPy array, traced or not."""
    return type(operand) in (*PYTHON_NUMBERS, Number, Tracer, np.ndarray) or issubclass(
        type(operand), np.number | np.bool
    )


def name_of(function: object) -> str:
    return str(getattr(function, "__name__", "this call"))
