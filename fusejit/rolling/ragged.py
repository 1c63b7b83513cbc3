"""Arrays whose length changes from step to step, such as `a[i, :j]`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.expansion.windows import RAGGED, Extent, Length, Window, capacity_of, count_of, shape_for
from fusejit.ir import DType, Value
from fusejit.nests.ranges import LinearSum
from fusejit.nests.scalars import Offset, integer, plus, times
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder, Windowed, open_nest
from fusejit.rolling.mixed import as_one_type, number_type
from fusejit.tracing.conversion import asarray, value_of, varies
from fusejit.tracing.nesting import ClippedSlice
from fusejit.tracing.operand import Operand
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

METHODS: dict[str, Callable[..., object]] = {}
LARGEST_STATED_BOUND = 1 << 40  # beyond it, a bound says only that nothing is known


class Ragged(Operand):
    """All of a storage, or a window on its variable."""

    __slots__ = ("_trace", "dtype", "extents", "frozen", "storage", "window")

    def __init__(
        self, storage: Storage, extents: Sequence[Extent], dtype: DType, window: Window | None = None
    ) -> None:
        self._trace, self.storage, self.window = active_trace(), storage, window
        self.extents, self.dtype, self.frozen = tuple(extents), dtype, False

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray

    @property
    def value(self) -> Value:
        nest = open_nest()
        nest.note_read(self.storage)
        if self.window is None and nest.is_from_this_step(self.storage):
            return self.storage.value
        return nest.load(window_of(self))

    @property
    def shape(self) -> tuple[object, ...]:
        return tuple(x if isinstance(x, int) else wrap(x.value, Kind.PYTHON) for x in self.extents)

    @property
    def ndim(self) -> int:
        return len(self.extents)

    @property
    def size(self) -> object:
        return functools.reduce(operator.mul, self.shape)

    @property
    def T(self) -> object:
        window = window_of(self)
        return view(self, window._replace(extents=window.extents[::-1], strides=window.strides[::-1]))

    def __getattr__(self, name: str) -> object:
        if name in METHODS:
            return functools.partial(METHODS[name], self)
        if name.startswith("_"):
            raise AttributeError(name)
        raise refuse(f".{name} cannot be compiled for a slice whose length changes.")

    def __getitem__(self, key: object) -> object:
        return self._trace.surface.special_method(self._trace, operator.getitem, self, key)

    def __setitem__(self, key: object, value: object) -> None:
        self._trace.surface.special_method(self._trace, operator.setitem, self, key, value)

    def _refuse(self, *args: object) -> Any:
        raise refuse("Python needs the length or the contents of a slice whose length changes.")

    __len__ = __iter__ = __bool__ = __array__ = __str__ = __float__ = __contains__ = _refuse


Sliceable = Ragged | Tracer


def new_ragged(value: Value, extents: Sequence[Extent]) -> Any:
    if RAGGED not in value.shape:
        return wrap(value)
    storage = active_trace().memory.new(value)
    open_nest().extents[storage] = tuple(extents)
    return Ragged(storage, extents, value.dtype)


def extents_of(item: Any) -> tuple[Extent, ...]:
    return item.extents if type(item) is Ragged else () if number_type(item) else tuple(asarray(item).shape)


def window_of(array: Sliceable) -> Window:
    nest = open_nest()
    if not nest.is_innermost:
        raise refuse(f"{nest.trace.scopes.open[-1].name} takes a slice whose length changes.")
    if type(array) is Ragged:
        return array.window or nest.home(array.storage)
    assert isinstance(array, Tracer)
    window, lenses = nest.window_of(array)
    if lenses:
        raise refuse("this view cannot be sliced at a place that changes from step to step.")
    return window


def view(array: Sliceable, window: Window) -> Any:
    if RAGGED in window.shape:
        result = Ragged(array.storage, window.extents, window.dtype, window)
        result.frozen = array.frozen
        return result
    strides = tuple(stride * window.dtype.itemsize for stride in window.strides if isinstance(stride, int))
    if len(strides) < len(window.strides):
        raise refuse("a part of fixed length cannot be taken from a slice whose step changes.")
    return Tracer(
        array.storage, (Windowed(window),), window.shape, strides, window.dtype, frozen=array.frozen
    )


def matched(a: Extent, b: Extent) -> Extent:
    """The extent of two axes that an operation pairs. A length of 1 that would be broadcast is a doubt."""
    if a == 1 or b == 1 or a == b:
        return b if a == 1 else a
    if isinstance(a, int) and isinstance(b, int):
        raise ValueError(f"operands could not be broadcast together with lengths {a} and {b}")
    same_length = ops.ufuncs.equal(integer(count_of(a)), integer(count_of(b)))
    open_nest().doubt(same_length, "two slices differ in length.")
    return a if isinstance(a, int) or (isinstance(b, Length) and a.capacity <= b.capacity) else b


def conformed(item: Any, extents: Sequence[Extent]) -> Any:
    """An operand that the ordinary rules can take: its ragged axes are those of `extents`."""
    if type(item) is not Ragged:
        return item
    theirs = extents[len(extents) - item.ndim :]
    own = [a if a == 1 else b for a, b in zip(item.extents, theirs, strict=True)]
    if shape_for(own) == shape_for(item.extents):
        return wrap(item.value, Kind.ARRAY)
    open_nest().note_read(item.storage)
    return wrap(open_nest().load(window_of(item)._replace(extents=tuple(own))), Kind.ARRAY)


def common_extents(operands: Sequence[object]) -> list[Extent]:
    listed = [extents_of(operand) for operand in operands]
    ndim = max(map(len, listed))
    return [
        functools.reduce(matched, alike)
        for alike in zip(*[(1,) * (ndim - len(x)) + x for x in listed], strict=True)
    ]


def assign(target: Any, source: Any) -> None:
    nest, extents = open_nest(), extents_of(target)
    common = common_extents([target, source])
    if len(common) > len(extents) or any(a == 1 != b for a, b in zip(extents, common, strict=True)):
        raise refuse("a slice whose length changes is assigned to a smaller one.")
    if type(target) is not Ragged:
        target[...] = conformed(source, common)
        return
    storage = target.storage
    if (
        target.frozen
        or storage.is_on_loan()
        or (storage.input and not nest.trace.memory.is_writeable(storage.input))
    ):
        raise refuse("the loop writes to an array that is read-only.")
    value = ops.broadcast(value_of(conformed(source, common), target.dtype), shape_for(common))
    nest.note_write(storage)
    nest.store(window_of(target)._replace(extents=tuple(common)), value)


def _index_value(item: Any) -> Value:
    own = number_type(item)
    if own is None or own[1].kind not in "iu":
        raise TypeError("slice indices must be integers or None")
    return value_of(item, INDEX)


def _clipped(nest: NestBuilder, end: Value, extent: Value, low: int) -> Value:
    """An end of a slice, counted from the start. `low` is -1 for one that runs backwards."""

    def decided(test: Value, yes: Callable[[], Value], no: Value) -> Value:
        truth = nest.ranges.truth(test)
        return no if truth is False else yes() if truth else ops.where(test, yes(), no)

    last = integer(plus(extent, low))
    within = end if nest.ranges.truth(end <= last) else ops.ufuncs.minimum(end, last)
    return decided(end < 0, lambda: ops.ufuncs.maximum(end + extent, low), within)


def _span(nest: NestBuilder, key: slice, extent: Extent) -> tuple[Offset, Extent, Offset]:
    """Where a slice starts, its length and its step."""
    if type(key.step) is Tracer and varies(key.step):
        stride = _index_value(key.step)
        nest.doubt(stride > 0, "a slice's step changes, and is not positive.")
        first, whole, _ = _span(nest, slice(key.start, key.stop), extent)
        count = ops.ufuncs.maximum((integer(count_of(whole)) - 1) // stride + 1, 0)
        nest.ranges.known[count] = 0, capacity_of(whole)
        return first, Length(count, max(capacity_of(whole), 1)), stride
    step = 1 if key.step is None else operator.index(key.step)
    if isinstance(extent, int) and not (varies(key.start) or varies(key.stop)):
        span = range(extent)[key]
        return span.start if span else 0, len(span), step
    range(0, 1, step)
    size, low = integer(count_of(extent)), -int(step < 0)
    ends = [None if end is None else _index_value(end) for end in (key.start, key.stop)]
    if (
        step > 0
        and ends[0] is not None
        and ends[1] is not None
        and not nest.trace.rolling.caution.clips_slices
    ):
        gap, least, most = (
            LinearSum.of(ends[1]).plus(LinearSum.of(ends[0]), -1),
            nest.ranges.of(ends[0])[0],
            nest.ranges.of(ends[1])[1],
        )
        may_clip = -LARGEST_STATED_BOUND < least < 0 or capacity_of(extent) < most < LARGEST_STATED_BOUND
        if not gap.terms and 0 < gap.constant <= capacity_of(extent) and not may_clip:
            for ok in (ends[0] >= 0, ends[0] <= size - gap.constant):
                nest.doubt(ok, "a slice runs past the end of its array.", ClippedSlice)
            return ends[0], len(range(0, gap.constant, step)), step
    defaults = (integer(0), size) if step > 0 else (size - 1, integer(-1))
    start, stop = (
        d if end is None else _clipped(nest, end, size, low) for end, d in zip(ends, defaults, strict=True)
    )
    width = stop - start if step > 0 else start - stop
    count = ops.ufuncs.maximum(width if abs(step) == 1 else (width + abs(step) - 1) // abs(step), 0)
    capacity = min(nest.ranges.of(count)[1], -(-capacity_of(extent) // abs(step)))
    nest.ranges.known[count] = 0, capacity
    return start, Length(count, max(capacity, 1)), step


def is_basic(item: Any) -> bool:
    own = number_type(item)
    return item is None or item is ... or type(item) is slice or (own is not None and own[1].kind in "iu")


def spelled_out(array: Sliceable, key: object) -> list[Any]:
    items = list(key) if type(key) is tuple else [key]
    at = next((k for k, item in enumerate(items) if item is ...), len(items))
    missing = array.ndim - sum(item is not None and item is not ... for item in items)
    if missing < 0:
        raise IndexError("too many indices for array")
    return [*items[:at], *[slice(None)] * missing, *items[at + 1 :]]


def sliced(array: Sliceable, items: Sequence[Any]) -> Any:
    nest, window = open_nest(), window_of(array)
    axes = enumerate(zip(window.extents, window.strides, strict=True))
    offset, kept = window.offset, list[tuple[Extent, Offset]]()
    for item in items:
        if item is None:
            kept.append((1, 0))
            continue
        axis, (extent, stride) = next(axes)
        if type(item) is slice:
            start, length, step = _span(nest, item, extent)
            kept.append((length, times(stride, step)))
        else:
            message = f"an index is out of bounds for axis {axis}"
            start = nest.position(value_of(item, INDEX), integer(count_of(extent)), message, is_signed=True)
        offset = plus(offset, times(start, stride))
    extents, strides = tuple(extent for extent, _ in kept), tuple(stride for _, stride in kept)
    return view(array, window._replace(extents=extents, strides=strides, offset=offset))


def has_moving_slice(key: object) -> bool:
    items = key if type(key) is tuple else (key,)
    ends = [end for item in items if type(item) is slice for end in (item.start, item.stop, item.step)]
    return any(type(end) is Tracer and varies(end) for end in ends)


def get_item(array: Sliceable, key: object) -> object:
    items = spelled_out(array, as_one_type(key))
    found = sliced(array, items)
    has_ellipsis = any(item is ... for item in (key if type(key) is tuple else (key,)))
    return found if found.ndim or has_ellipsis else found[()]


def set_item(array: Sliceable, key: object, value: Any) -> None:
    items = spelled_out(array, as_one_type(key))
    target = sliced(array, items)
    is_second_half = getattr(value, "storage", None) is target.storage and _same_view(value, target)
    if not is_second_half:  # of `x[key] += y`
        assign(target, value)


def _same_view(a: Sliceable, b: Sliceable) -> bool:
    first, second = ([x.offset, *map(count_of, x.extents), *x.strides] for x in (window_of(a), window_of(b)))
    return len(first) == len(second) and all(map(_are_equal, map(integer, first), map(integer, second)))


def _are_equal(a: Value, b: Value, depth: int = 24) -> bool:
    if a is b or a.op is None or a.op != b.op or not depth:
        return a is b
    return all(_are_equal(x, y, depth - 1) for x, y in zip(a.operands, b.operands, strict=True))
