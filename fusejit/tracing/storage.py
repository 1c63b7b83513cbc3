"""The memory that an array and its views share, while tracing."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from fusejit import ops
from fusejit.ir import Array, Value, mark
from fusejit.ops.views import inverse
from fusejit.tracing.layout import copy_order, is_supported
from fusejit.tracing.trace import Trace, current, escaped, refuse

if TYPE_CHECKING:
    from fusejit.tracing.inputs import Input


class Storage:
    """Holds a real array until a traced value is written to it, and a graph value from then on.

    Either has its axes in memory order, so that work on Fortran-ordered arrays is contiguous too.
    """

    __slots__ = ("__weakref__", "_value", "born", "concrete", "input", "loans", "trace", "version")

    def __init__(self, trace: Trace, value: Value | None, concrete: Array | None = None) -> None:
        self.trace = trace
        self._value = value
        self.concrete = concrete
        self.input: Input | None = None
        self.born = mark()
        self.version = 0
        # Plain arrays over the same memory, which a traced write would leave behind.
        self.loans: tuple[weakref.ref[Array], ...] = ()
        trace.live[self.born] = self

    @property
    def value(self) -> Value:
        return snapshot(self.concrete) if self._value is None else self._value

    def check_current(self) -> None:
        if self.trace is not current.get():
            raise escaped(self.trace)

    def is_pending(self) -> bool:
        value = self._value
        return value is not None and bool(value.operands) and value not in self.trace.recording.computed

    def is_on_loan(self) -> bool:
        return any(loan() is not None for loan in self.loans)

    def lend(self, array: Array) -> Array:
        """`array`, a view of this memory, for code that tracing cannot see into."""
        # Views of this one keep it alive, where views of an ordinary view keep only the owner.
        loan = np.lib.stride_tricks.as_strided(array)
        self.loans = (*[ref for ref in self.loans if ref() is not None], weakref.ref(loan))
        return loan

    def sealing_region(self) -> str | None:
        """The region, if any, in which this memory must not change."""
        for region in self.trace.regions:
            if self.born < region.since and not region.differentiated:
                return region.name
        return None

    def check_unsealed(self) -> None:
        if region := self.sealing_region():
            raise refuse(
                f"{region} writes to an array that was made outside it.",
                "Pass the array in and return the new one, or write to a copy.",
            )

    def replace(self, value: Value) -> None:
        self._value, self.concrete = value, None
        self.version += 1

    def assign(self, value: Value) -> None:
        """A write by the user's code."""
        if self.is_on_loan():
            raise refuse(
                "a traced value is written to an array that untraced code also holds.",
                "Write to a copy of the array.",
            )
        self.trace.count_operation()
        self.replace(value)
        if self.input is not None:
            self.trace.inputs.written_to(self.input)


def snapshot(array: Any) -> Value:
    """A real array as a constant, no larger than its memory and in its order."""
    if not is_supported(array.dtype):
        raise refuse(f"an array of dtype {array.dtype} cannot be compiled.")
    if array.flags.c_contiguous:
        return ops.table(array)
    compact = array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]
    order = copy_order(compact.shape, compact.strides)
    return ops.broadcast(ops.transpose(ops.table(compact.transpose(order)), inverse(order)), array.shape)
