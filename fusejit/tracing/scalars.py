"""Python numbers as inputs of a plan. Their arithmetic runs on the host, by Python's own rules."""

from __future__ import annotations

import math
import operator
import sys
from typing import Any

import numpy as np

from fusejit.ir import Array, DType, Value
from fusejit.plans.recording import Slot
from fusejit.tracing.locations import user_line
from fusejit.tracing.operand import Operand
from fusejit.tracing.trace import Function, Trace, active_trace, current

PYTHON_NUMBERS = (float, int, bool, complex)


class Number(Operand):
    """Stands for an `int`, `float` or `complex` that may differ in the next call."""

    __slots__ = ("_casts", "_trace", "is_pinned", "known", "slot")

    def __init__(self, trace: Trace, slot: Slot) -> None:
        self._trace = trace
        self.slot = slot
        self.known = slot.content  # in this call; relying on it takes `pin`
        self.is_pinned = False
        self._casts: dict[DType, Value] = {}

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.known)

    @property
    def is_mutable(self) -> bool:
        return False

    def pin(self) -> Any:
        """The plain number. The plan goes on only in calls with this very value."""
        self._check_current()
        if not (self.is_pinned or self._trace.is_eager):
            if not isinstance(self.known, int):
                self._trace.leave_library("it needs the value of a float")
            recording = self._trace.recording
            recording.expect(self.slot if isinstance(self.known, int) else recording.call(repr, self.slot))
            self.is_pinned = True
        return self.known

    def as_value(self, dtype: DType) -> Value:
        """Converted on the host, as NumPy would: an integer that does not fit raises OverflowError."""
        self._check_current()
        if dtype not in self._casts:
            converted = _call(self._trace, np.asarray, self, dtype)
            self._casts[dtype] = self._trace.recording.bind(converted, None)
        return self._casts[dtype]

    def __bool__(self) -> bool:
        return bool(on_host(bool, self))

    def __index__(self) -> int:
        operator.index(self.known)
        return int(self.pin())

    def __int__(self) -> int:
        return int(pinned(on_host(int, self)))

    def __float__(self) -> float:
        return float(self.pin())

    def __complex__(self) -> complex:
        return complex(self.pin())

    def __pow__(self, exponent: Any, modulus: int | None = None) -> object:
        if modulus is None:
            return Operand.__pow__(self, exponent)
        return pow(self.pin(), operator.index(exponent), operator.index(modulus))

    def __round__(self, digits: int | None = None) -> object:
        return on_host(round, self, digits)

    def __floor__(self) -> object:
        return on_host(math.floor, self)

    def __ceil__(self) -> object:
        return on_host(math.ceil, self)

    def __trunc__(self) -> object:
        return on_host(math.trunc, self)

    def __hash__(self) -> int:
        return hash(self.pin())

    def __format__(self, spec: str) -> str:
        if self.is_pinned or not self._trace.texts.is_field(sys._getframe(1)):
            return format(self.pin(), spec)
        format(self.known, spec)
        return self._trace.texts.field(self, spec)

    def __repr__(self) -> str:
        return (
            repr(self.pin())
            if self._trace is current.get() or self._trace.is_eager
            else f"<traced {type(self.known).__name__}>"
        )

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> Array:
        return np.array(self.pin(), dtype)

    def __copy__(self) -> Number:
        return self

    def __deepcopy__(self, memo: object) -> Number:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[type, tuple[object]]:
        return type(self.known), (self.pin(),)

    def __getattr__(self, name: str) -> object:
        getattr(self.known, name)
        return on_host(getattr, self, name) if name in ("real", "imag") else getattr(self.pin(), name)


def pinned(item: Any) -> Any:
    return item.pin() if type(item) is Number else item


def _call(trace: Trace, function: Function, *items: object) -> Slot:
    try:
        return trace.recording.call(function, *[i.slot if type(i) is Number else i for i in items])
    except Exception:
        # The user's code may catch this. A plan has no guard for it, so such a call is always traced.
        trace.retrace_always(f"{user_line()}: it catches an error from arithmetic on its arguments")
        raise


# The types of their operands fix the type of their result.
_TYPE_STABLE = {
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.floordiv, operator.mod),
    *(operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne),
    *(operator.neg, operator.abs, bool, int, float),
}


def on_host(function: Function, *items: object) -> Any:
    """A pure function of Python numbers, run again in every call. It must be one object in all traces."""
    numbers = [item for item in items if type(item) is Number]
    for number in numbers:
        number._check_current()
    if all(number.is_pinned or number._trace.is_eager for number in numbers):
        return function(*map(pinned, items))
    trace = active_trace()
    trace.count_operation()
    result = _call(trace, function, *items)
    if function not in _TYPE_STABLE:
        trace.recording.guard(type, result)
    if type(result.content) is bool:
        return trace.recording.expect(result)  # nearly always for a branch, and `is True` needs the real one
    if type(result.content) in PYTHON_NUMBERS:
        return Number(trace, result)
    if type(result.content) is tuple:
        pair = range(trace.recording.guard(len, result))
        return tuple(on_host(operator.getitem, Number(trace, result), k) for k in pair)
    for number in numbers:
        number.pin()
    return result.content
