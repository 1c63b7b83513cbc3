"""Index arrays that meet lengths which change from step to step. Each use is a small loop of its own."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.expansion.windows import Extent, Length, capacity_of, count_of, shape_for
from fusejit.ir import DType, Value
from fusejit.nests.scalars import integer
from fusejit.nests.statements import For
from fusejit.ops.sources import INDEX
from fusejit.rolling import ragged
from fusejit.rolling.builder import open_nest
from fusejit.rolling.mixed import as_one_type, number_type
from fusejit.rolling.ragged import Ragged, Sliceable, extents_of, new_ragged
from fusejit.rolling.ragged_makers import LARGEST_NEW
from fusejit.tracing.conversion import asarray, example_of
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap


@contextmanager
def _each(extent: Extent) -> Iterator[Tracer]:
    nest, count = open_nest(), integer(count_of(extent))
    outside, loop = nest.here, For(Value((), INDEX), count, [], min(capacity_of(extent), 256))
    nest.emit(loop)
    nest.enter(loop, loop.body, outside)
    nest.ranges.count(loop.index, count)
    try:
        yield wrap(loop.index, Kind.PYTHON)
    finally:
        nest.move(outside)


def _blank(extents: Sequence[Extent], dtype: DType) -> Any:
    return new_ragged(ops.const(0, dtype, shape_for(extents)), extents)


def true_positions(mask: Sliceable) -> Ragged:
    (extent,) = extents_of(mask)
    room = max(capacity_of(extent), 1)
    found, count, is_true = wrap(ops.unset((room,), INDEX)), _blank([1], INDEX), mask != 0
    with _each(extent) as k:
        found[count[0]] = k
        count[0] += is_true[k]
    length = count[0].value
    open_nest().ranges.known[length] = 0, room
    positions: Ragged = ragged.view(found, ragged.window_of(found)._replace(extents=(Length(length, room),)))
    return positions


def running_sum(x: Ragged) -> Any:
    if x.ndim != 1:
        raise refuse("np.cumsum takes only a vector if its length changes.")
    sums = _blank(x.extents, np.cumsum(np.zeros(1, x.dtype)).dtype)
    sums[...], rest = x, sums[1:]
    with _each(rest.extents[0]) as k:
        rest[k] = sums[k] + rest[k]
    return sums


class Picking:
    """`array[key]`, where one item of the key is a vector of integers or a mask, and the others are basic."""

    def __init__(self, array: Sliceable, key: object) -> None:
        self.array, self.items = array, ragged.spelled_out(array, as_one_type(key))
        self.place, *others = [k for k, item in enumerate(self.items) if not ragged.is_basic(item)]
        given = self.items[self.place]
        index = (
            given
            if type(given) is Ragged
            else asarray(as_one_type(tuple(given)) if type(given) is list else given)
        )
        if index.dtype.kind == "b" and index.ndim == 1:
            index = self._selected(index)
        advanced = [k for k, item in enumerate(self.items) if k == self.place or number_type(item)]
        has_ellipsis = type(key) is tuple and any(item is ... for item in key)
        if others or index.ndim != 1 or index.dtype.kind not in "iu" or (has_ellipsis and advanced[1:]):
            raise refuse("this index cannot be compiled for a slice whose length changes.")
        self.index, (self.length,) = _copy(index), extents_of(index)
        self.extents = list(extents_of(ragged.sliced(array, self._key(slice(None)))))
        axis = sum(k not in advanced for k in range(self.place))
        del self.extents[axis]
        # NumPy puts the new axis first if a slice parts the vector from an integer.
        self.axis = axis if advanced[-1] - advanced[0] < len(advanced) else 0
        self.extents.insert(self.axis, self.length)
        room = [
            math.prod(map(capacity_of, each)) for each in (self.extents, extents_of(array), [self.length])
        ]
        if room[0] > max(LARGEST_NEW, *room[1:]):
            raise refuse("the number of these indices changes from step to step, and has no useful bound.")

    def _selected(self, mask: Sliceable) -> Ragged:
        axis = sum(item is not None for item in self.items[: self.place])
        lengths = [
            integer(count_of(extent)) for extent in (extents_of(mask)[0], extents_of(self.array)[axis])
        ]
        open_nest().require(ops.ufuncs.equal(*lengths), lambda: IndexError("a mask has the wrong length"))
        return true_positions(mask)

    def _key(self, item: object) -> tuple[object, ...]:
        return (*self.items[: self.place], item, *self.items[self.place + 1 :])

    def read(self) -> Any:
        result = _blank(self.extents, self.array.dtype)
        with _each(self.length) as k:
            result[(*[slice(None)] * self.axis, k)] = self.array[self._key(self.index[k])]
        return result

    def write(self, value: object) -> None:
        with self._pieces(value) as (key, piece):
            self.array[key] = piece

    def add(self, value: Any) -> None:
        """As `np.add.at`."""
        if (
            np.result_type(self.array.dtype, value.dtype if type(value) is Ragged else example_of(value))
            != self.array.dtype
        ):
            raise refuse("np.add.at cannot change the type of a slice whose length changes.")
        with self._pieces(value) as (key, piece):
            self.array[key] = piece + self.array[key]

    @contextmanager
    def _pieces(self, value: object) -> Iterator[tuple[object, Tracer]]:
        source = _blank(self.extents, self.array.dtype)
        source[...] = value
        with _each(self.length) as k:
            yield self._key(self.index[k]), source[(*[slice(None)] * self.axis, k)]


def _copy(index: Any) -> Any:
    """The write may be to the array that holds the index."""
    return new_ragged(index.value, extents_of(index))
