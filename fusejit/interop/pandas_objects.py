"""Series and DataFrames. Compiled where every index is the same, so that pandas would align nothing."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from fusejit.interop.elementwise import OPERATORS, name_of
from fusejit.interop.labelled import BY_ELEMENT, REDUCTIONS, Labelled, require_agreement
from fusejit.plans.recording import Slot
from fusejit.tracing.conversion import asarray, is_python_number
from fusejit.tracing.inputs import admit as admit_input
from fusejit.tracing.trace import Trace
from fusejit.tracing.tracer import Tracer

SeriesOrFrame: TypeAlias = pd.Series | pd.DataFrame

KINDS = (pd.Series, pd.DataFrame)
# pandas gives infinity or NaN for an integer divided by zero, and reads numbers as truth values.
DIVISIONS = (operator.floordiv, operator.mod, np.floor_divide, np.remainder)
LOGICAL = (operator.and_, operator.or_, operator.xor, np.bitwise_and, np.bitwise_or, np.bitwise_xor)

# pandas hands operators on more elements than this to numexpr, in which a Python number widens 32 bits to 64.
NUMEXPR_FROM = 1_000_000


def admit(trace: Trace, slot: Slot, name: str) -> PandasObject | None:
    if type(slot.content) not in KINDS:
        return None
    require_agreement(trace, slot, name, KINDS, same_index)
    return PandasObject(trace, trace.recording.call(without_rows, slot), [slot])


def same_index(a: SeriesOrFrame, b: SeriesOrFrame) -> bool:
    return same_labels(a.index, b.index)


def same_columns(a: pd.DataFrame, b: pd.DataFrame) -> bool:
    return same_labels(a.columns, b.columns)


def same_labels(a: pd.Index, b: pd.Index) -> bool:
    return bool(a.identical(b) and a.dtype == b.dtype)


def uses_numexpr() -> bool:
    return "numexpr" in sys.modules and bool(pd.get_option("compute.use_numexpr"))


def without_rows(original: SeriesOrFrame) -> SeriesOrFrame:
    return original.iloc[:0]


def has_column(frame: pd.DataFrame, key: str) -> bool:
    return bool(frame.columns.nlevels == 1 and frame.columns.is_unique and key in frame.columns)


def columns_of(frame: pd.DataFrame, keys: tuple[str, ...]) -> pd.DataFrame:
    return frame[list(keys)]


def as_matrix(frame: pd.DataFrame) -> NDArray[np.generic] | None:
    return (
        frame.to_numpy() if all(isinstance(d, np.dtype) and d.kind in "iuf" for d in frame.dtypes) else None
    )


def _clip(values: Tracer, lower: Any = None, upper: Any = None) -> object:
    """pandas puts two numbers in order, and ignores a bound that is NaN."""
    low, high = (
        asarray(end if x is None else x, values.dtype) for x, end in ((lower, -np.inf), (upper, np.inf))
    )
    if low.ndim or high.ndim:
        raise TypeError
    least, most = np.where(low > high, high, low), np.where(low > high, low, high)
    return np.where(values < least, least, np.where(values > most, most, values))


class PandasObject(Labelled):
    """A Series or a DataFrame."""

    _by_elements: ClassVar = {**BY_ELEMENT, "abs": abs, "clip": _clip}

    @staticmethod
    def _numbers(original: SeriesOrFrame) -> NDArray[np.generic] | None:
        dtypes = {original.dtype} if original.ndim == 1 else set(original.dtypes)
        is_numeric = len(dtypes) == 1 and all(isinstance(d, np.dtype) and d.kind in "biuf" for d in dtypes)
        return original.to_numpy() if is_numeric else None

    @staticmethod
    def _relabel(
        values: NDArray[np.generic], sample: SeriesOrFrame, *sources: SeriesOrFrame
    ) -> SeriesOrFrame:
        columns = {"columns": sample.columns} if sample.ndim == 2 else {"name": sample.name}
        return type(sample)(values, index=sources[0].index, copy=False, **columns).__finalize__(sample)

    def _check_meaning(self, function: Callable[..., object], operands: Sequence[Any]) -> None:
        typed = [x._values if isinstance(x, PandasObject) else x for x in operands if not is_python_number(x)]
        are_truths = all(x.dtype.kind == "b" for x in typed) and len(typed) == len(operands)
        if function in DIVISIONS or (function in LOGICAL and not are_truths):
            raise self._refusal(name_of(function))
        # pandas reads some NumPy scalars as Python numbers, which do not widen an array.
        weak = [x.dtype if x.ndim else x.dtype.type(1).item() for x in typed]
        if np.result_type(*weak) != np.result_type(*[x.dtype for x in typed]):
            raise self._refusal(f"{name_of(function)} with a wider NumPy scalar")
        may_widen = function in OPERATORS and len(typed) < len(operands) and typed[0].dtype.itemsize == 4
        if may_widen and self.size > NUMEXPR_FROM and self._trace.recording.guard(uses_numexpr):
            raise self._refusal(f"{name_of(function)} through numexpr (the option compute.use_numexpr)")
        frames = [x._sample for x in operands if isinstance(x, PandasObject) and x._kind is pd.DataFrame]
        if not all(self._trace.recording.guard(same_columns, frames[0], other) for other in frames[1:]):
            raise self._refusal("aligning columns")

    def _reduce(self, name: str, *args: object, **options: object) -> object:
        """Like pandas, these skip NaN, and `std` and `var` divide by n - 1."""
        defaults = {"ddof": 1} if name in ("std", "var") else {}
        if self._kind is pd.DataFrame or args or not options.keys() <= defaults.keys() or self.size < 2:
            raise self._refusal(f"this .{name}")
        dtype = self._values.dtype
        if dtype not in (np.float32, np.float64, np.int64) and not (
            dtype.kind == "b" and name in ("sum", "mean")
        ):
            raise self._refusal(f".{name} of {dtype}")
        return REDUCTIONS[name](self._values, **(defaults | options))

    def _has_column(self, key: object) -> bool:
        is_given_frame = self._kind is pd.DataFrame and self._original is not None
        return (
            is_given_frame
            and type(key) is str
            and self._trace.recording.guard(has_column, self._original, key)
        )

    def _special(self, function: Callable[..., object], *args: object) -> object:
        return self._column(*args) if function is operator.getitem else super()._special(function, *args)

    def _column(self, key: object) -> PandasObject:
        recording = self._trace.recording
        if type(key) is list and key and all(map(self._has_column, key)):
            frame = recording.call(columns_of, self._original, tuple(key))
            return PandasObject(self._trace, recording.call(without_rows, frame), [frame])
        if not self._has_column(key):
            raise self._refusal("this indexing")
        column = recording.call(operator.getitem, self._original, key)
        if recording.guard(type, column) is not pd.Series:
            raise self._refusal("this indexing")
        return PandasObject(self._trace, recording.call(without_rows, column), [column])

    def _attribute(self, name: str) -> object:
        if name == "values" and self._kind is pd.DataFrame and self._loaded is None:
            # Columns of several dtypes have no common meaning in arithmetic, but do make one matrix.
            matrix = admit_input(
                self._trace, self._trace.recording.call(as_matrix, self._original), "a DataFrame"
            )
            if isinstance(matrix, Tracer):
                return np.broadcast_to(matrix, matrix.shape)
        if name == "values":
            # pandas hands out its data read-only.
            return np.broadcast_to(self._values, self._values.shape)
        if name == "dtype" and self._kind is pd.Series:
            return self._values.dtype
        if not name.startswith("_") and not hasattr(self._kind, name) and self._has_column(name):
            return self._column(name)
        return super()._attribute(name)
