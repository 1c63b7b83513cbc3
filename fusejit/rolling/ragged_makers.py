"""New arrays whose length changes from step to step, such as `np.zeros(i)`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.expansion.windows import Extent, Length, capacity_of, shape_for
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder, open_nest
from fusejit.rolling.mixed import number_type
from fusejit.rolling.ragged import extents_of, new_ragged
from fusejit.rolling.tables import is_moving_index
from fusejit.tracing.conversion import asarray, parts_of, value_of
from fusejit.tracing.host import Request
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, wrap

LARGEST_NEW = 1 << 24  # elements that such an array may come to have


def counting(extent: Extent) -> Any:
    return new_ragged(ops.positions(shape_for([extent]), 0), [extent])


def _extent(length: Any) -> Extent:
    if not is_moving_index(length):
        return operator.index(length)
    nest, count = open_nest(), value_of(length, INDEX)
    nest.require(count >= 0, lambda: ValueError("negative dimensions are not allowed"))
    return Length(count, max(nest.ranges.of(count)[1], 1))


def _filled(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    extents = [_extent(length) for length in (shape if type(shape) in (tuple, list) else [shape])]
    if math.prod(map(capacity_of, extents)) > LARGEST_NEW or not number_type(fill_value):
        raise refuse("an array is made with a size that changes from step to step, and has no known bound.")
    fill = asarray(fill_value, None if dtype is None else np.dtype(dtype)).value
    return new_ragged(ops.broadcast(fill, shape_for(extents)), extents)


def arange(start: Any, stop: Any = None) -> Any:
    start, stop = (0, start) if stop is None else (start, stop)
    if not all((own := number_type(end)) and own[1] == INDEX for end in (start, stop)):
        raise refuse("only a range of integers can change its length from step to step.")
    count = wrap(ops.ufuncs.maximum(value_of(stop - start, INDEX), 0), Kind.PYTHON)
    return counting(extents_of(_filled(count, 0))[0]) + start


MAKERS: dict[object, Callable[..., Any]] = {
    np.zeros: lambda shape, dtype=float: _filled(shape, 0.0, dtype),
    np.empty: lambda shape, dtype=float: _filled(shape, 0.0, dtype),
    np.ones: lambda shape, dtype=float: _filled(shape, 1.0, dtype),
    np.full: _filled,
    np.arange: arange,
}


def made(nest: NestBuilder, request: Request) -> object:
    make = next((make for known, make in MAKERS.items() if known is request.function), None)
    sizes = request.args[: 2 if make is arange else 1]
    if make is None or not nest.is_innermost or not any(map(is_moving_index, parts_of(sizes))):
        return NotImplemented
    return make(*request.args, **request.kwargs)
