"""The truth of a stand-in, left undecided."""

from __future__ import annotations

from typing import Any

from fusejit import ops
from fusejit.ir import Value
from fusejit.rolling.builder import NestBuilder
from fusejit.rolling.lists import GrowingList
from fusejit.rolling.mixed import Mixed, for_each_type
from fusejit.tracing.tracer import Kind, Tracer, wrap


def truth_value(nest: NestBuilder | None, test: Any) -> Value | bool:
    if type(test) is GrowingList and test.rows is not None:
        return truth_value(nest, test.count)
    if type(test) is Mixed:
        return truth_value(nest, for_each_type(lambda option: _as_number(truth_value(nest, option)), test))
    if type(test) is not Tracer or test.size != 1 or test.concrete is not None:
        return bool(test)
    value = ops.reshape(ops.cast(test.value, bool), ())
    known = ops.constant_of(value) if nest is None else nest.ranges.truth(value)
    return value if known is None else bool(known)


def _as_number(truth: Value | bool) -> object:
    return truth if isinstance(truth, bool) else wrap(truth, Kind.PYTHON)
