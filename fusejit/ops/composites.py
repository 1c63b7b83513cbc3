"""Ufuncs of real numbers that are written with other ops."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from fusejit.ir import Value
from fusejit.ops import ufunc_calls, ufuncs
from fusejit.ops.elementwise import FREXP_EXPONENT, FREXP_MANTISSA, WHERE
from fusejit.ops.pointwise import ELEMENTWISE


def modf(x: Value) -> tuple[Value, Value]:
    whole = ufuncs.trunc(x)
    fraction = ufuncs.copysign(WHERE(ufuncs.isinf(x), 0, x - whole), x)
    return WHERE(ufuncs.equal(whole, 0), x, fraction), whole


def huber(delta: Value, r: Value) -> Value:
    loss = WHERE(abs(r) <= delta, 0.5 * r * r, delta * (abs(r) - 0.5 * delta))
    return WHERE(delta < 0, float("inf"), loss)


FORMS: dict[str, Callable[..., Any]] = {
    **{name: partial(ufunc_calls.call, name) for name in ufunc_calls.SPECIAL_SLOPES},
    "float_power": ELEMENTWISE["power"],
    "divmod": lambda a, b: (a // b, a % b),
    "modf": modf,
    "frexp": lambda x: (FREXP_MANTISSA(x), FREXP_EXPONENT(x)),
    "huber": huber,
}
