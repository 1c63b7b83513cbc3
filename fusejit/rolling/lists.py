"""A list that a loop appends to: rows of an array, and their count."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Array
from fusejit.nests.statements import For
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder, open_nest
from fusejit.rolling.holders import ArrayForm, Form, Holder, NumberForm, PackForm, form_of, joined, numbers_in
from fusejit.rolling.mixed import TAG, Mixed, as_one_type, narrowed
from fusejit.tracing.conversion import asarray, value_of, varies
from fusejit.tracing.scalars import Number
from fusejit.tracing.storage import SHARED
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, wrap

# Where no count bounds a list. Memory that is never touched costs nothing.
UNBOUNDED_BYTES = 64 << 20
LARGEST_BYTES = 2 << 30
LONGEST_TRACED = 256  # a longer list leaves the function as one object
NumberTypes = tuple[tuple[bool, np.dtype], ...]  # for each, whether it is Python's own


class Regrow(BaseException):
    """The loop must be traced again, once the list has rows for items of `form`, and room for `more`."""

    def __init__(self, list: GrowingList, form: Form, more: int) -> None:
        self.list, self.form, self.more = list, form, more


class Demand:
    """How many appends the steps of a loop may come to."""

    def __init__(self) -> None:
        self.loop: object = None
        self.total = 0

    def add(self, nest: NestBuilder, depth: int) -> int:
        loops = [spot.owner for spot in nest.here.loops[: -depth or None] if isinstance(spot.owner, For)]
        if loops[-1] is not self.loop:
            self.loop, self.total = loops[-1], 0
        counts = [
            nest.counts[loop].pin() if type(nest.counts[loop]) is Number else nest.ranges.of(loop.count)[1]
            for loop in loops
        ]
        self.total += math.prod(max(count, 0) for count in counts)
        return self.total


class GrowingList:
    """While `rows` is None it is `items`. Rewritten code lets no other code see it."""

    def __init__(self, items: list[Any]) -> None:
        nest = active_trace().memory.nest
        self.depth = (
            len(nest.here.loops) if isinstance(nest, NestBuilder) else 0
        )  # of the loops around its birth
        self.items = items
        self.is_exposed = False  # other code has been given `items`
        self.rows: Any = None
        self.tags: Any = None  # the type of each number, if they differ
        self.head: Any = None  # the rows that earlier nests have left
        self.head_tags: Any = None
        self.count: Any = 0
        self.form: Form = ()
        self.more = 0  # the appends that there is room for
        self.demand = Demand()

    def _rolling(self) -> NestBuilder | None:
        nest = active_trace().memory.nest
        return nest if isinstance(nest, NestBuilder) and len(nest.here.loops) > self.depth else None

    def append(self, item: Any) -> None:
        self.settle()
        nest = self._rolling()
        if nest is None and (self.rows is None or active_trace().memory.nest is None):
            self.as_list(is_exposing=False).append(item)
            return
        nest = open_nest()
        form = joined([self.form, form_of(item)])
        needed = self.demand.add(nest, self.depth) if self._rolling() else 0
        if self.rows is None or self.rows is self.head or form != self.form or needed > self.more:
            if self.is_exposed or self._rolling() is None:
                raise refuse("the loop appends to a list that other code may hold.")
            raise Regrow(self, form, max(needed, 2 * self.more))
        nest.doubt(
            value_of(self.count, INDEX) < len(self.rows), "a list outgrows the room that was made for it."
        )
        self._put(self.count, item)
        self.count = wrap(value_of(self.count, INDEX) + 1, Kind.PYTHON)

    def _put(self, index: Any, item: Any) -> None:
        nest = open_nest()
        if isinstance(self.form[0], PackForm):
            self.rows[index] = asarray(item)
        elif isinstance(self.form[0], ArrayForm):
            self.rows[index] = item
            if nest.repeats(item.storage, nest.last_write):
                raise refuse(SHARED)
            self.rows.storage.add_twin(item.storage, is_mutual=False)
        else:
            (*tag, (_, payload)) = Holder(self.form).moves(nest, item, {})
            self.rows[index] = wrap(payload)
            for _, value in tag:
                self.tags[index] = wrap(value)

    def grow_into(self, form: Form, more: int) -> None:
        """Before the loop."""
        old = self.items
        if self.rows is not None and self.rows is not self.head and type(self.count) is not int:
            raise refuse("two loops inside another append to one list.")
        form = joined([form, *[form_of(item) for item in old]])
        shape, dtype = _row_type(form)
        row_bytes = max(math.prod(shape) * dtype.itemsize, 1)
        before = len(old) if self.head is None else len(self.head)
        room = before + (max(UNBOUNDED_BYTES // row_bytes, 64) if more * row_bytes > LARGEST_BYTES else more)
        if self.head is not None and form != self.form:
            raise refuse("the loop appends items of another type to a list.")
        self.form, self.count, self.more = form, before, more
        self.rows = wrap(ops.unset((room, *shape), dtype), Kind.ARRAY)
        self.tags = wrap(ops.unset((room,), TAG), Kind.ARRAY) if len(form) > 1 else None
        for array in filter(lambda x: x is not None, (self.rows, self.tags)):
            open_nest().home(array.storage)
        if self.head is not None:
            self.rows[:before] = self.head
            if self.tags is not None:
                self.tags[:before] = self.head_tags
        for k, item in enumerate(old if self.head is None else ()):
            self._put(k, item)

    @property
    def is_unsettled(self) -> bool:
        return self.rows is not None and self.rows is not self.head and active_trace().memory.nest is None

    def settle(self) -> None:
        """After a nest the list has one length, on which the plan is guarded once something needs it."""
        if self.is_unsettled:
            self.count = operator.index(self.count)
            self.rows = self.head = self.rows[: self.count]
            self.tags = self.head_tags = None if self.tags is None else self.tags[: self.count]
            self.items, self.more = [], 0

    def _index(self, index: Any) -> Any:
        nest, count = open_nest(), value_of(self.count, INDEX)
        position = nest.position(
            value_of(as_one_type(index), INDEX), count, "list index out of range", is_signed=True
        )
        return wrap(position, Kind.PYTHON)

    def __getitem__(self, index: Any) -> Any:
        self.settle()
        if type(index) is slice and self.rows is not None and active_trace().memory.nest is None:
            return self._part(index)
        if self.rows is None or type(index) is slice:
            return self.as_list(is_exposing=False)[index]
        is_nested = active_trace().memory.nest is not None
        index = self._index(index) if is_nested else range(self.count)[index]
        option, row = self.form[0], self.rows[index]
        if isinstance(option, PackForm):
            return option.kind(
                wrap(row[k].value, numbers_in(part)[0].kind) for k, part in enumerate(option.parts)
            )
        if isinstance(option, ArrayForm):
            row.frozen = row.frozen or is_nested
            return row
        numbers = numbers_in(self.form)
        if self.tags is None or not is_nested:
            kind, dtype = numbers[0 if self.tags is None else int(self.tags[index])]
            return wrap(ops.cast(value_of(row), dtype), kind)
        options = {key: narrowed(row.value, *number) for key, number in enumerate(numbers)}
        return Mixed(options, self.tags[index].value, row.value)

    def _part(self, span: slice) -> GrowingList:
        part = GrowingList([])
        part.form, part.rows = self.form, self.rows[span]
        part.head, part.count = part.rows, len(part.rows)
        part.tags = part.head_tags = None if self.tags is None else self.tags[span]
        return part

    def reverse(self) -> None:
        self.settle()
        if self.rows is None or active_trace().memory.nest is not None:
            self.as_list(is_exposing=False).reverse()
        else:
            vars(self).update(vars(self._part(slice(None, None, -1))))

    def __setitem__(self, index: Any, item: Any) -> None:
        if self.rows is None or active_trace().memory.nest is None:
            self.as_list(is_exposing=False)[index] = item
        elif joined([self.form, form_of(item)]) != self.form or not isinstance(self.form[0], NumberForm):
            raise refuse("the loop puts an item of another type in a list.")
        else:
            self._put(self._index(index), item)

    def pop(self, index: Any = -1) -> Any:
        if self.rows is None and self._rolling() is not None and self.items:
            raise Regrow(self, (), 0)
        if self.rows is None or active_trace().memory.nest is None:
            return self.as_list(is_exposing=False).pop(index)
        if varies(index) or index != -1:
            raise refuse("a loop can pop only the last item of a list.")
        item = self[-1]
        self.count = wrap(value_of(self.count, INDEX) - 1, Kind.PYTHON)
        return item.copy() if isinstance(self.form[0], ArrayForm) else item

    def __bool__(self) -> bool:
        return bool(self.items if self.rows is None else self.count)

    def __iter__(self) -> Iterator[object]:
        yield from self.as_list()

    @property
    def has_python_floats(self) -> bool:
        return NumberForm(Kind.PYTHON, np.dtype(float)) in self.form

    def stacked(self) -> Any:
        """As `np.array` would make it. None if it takes the items to tell."""
        self.settle()
        if active_trace().memory.nest is not None:
            is_uniform = self.tags is None or len({x.dtype for x in numbers_in(self.form)}) == 1
            if varies(self.count):
                open_nest().doubt(value_of(self.count, INDEX) > 0, "an empty list has another dtype.")
            return self.rows[: self.count].copy() if is_uniform else None
        if not self.count:
            return None
        dtypes = [x.dtype for x in numbers_in(self.form)] if self.tags is not None else [self.rows.dtype]
        if len(set(dtypes)) > 1:
            dtypes = [dtype for key, dtype in enumerate(dtypes) if np.any(self.tags == key)]
        return self.rows.astype(np.result_type(*dtypes))

    def as_list(self, *, is_exposing: bool = True) -> Any:
        trace = active_trace()
        self.settle()
        if self.rows is not None:
            if trace.memory.nest is not None:
                raise refuse("Python needs the items of a list whose length changes.")
            if is_exposing and self.count > LONGEST_TRACED and (whole := self._on_host(_listed)) is not None:
                self.items = whole
            else:
                if self.tags is not None:
                    self.tags = np.array(trace.force(self.tags.value, is_lasting=True))
                self.items = [self[k] for k in range(self.count)]
            self.rows = self.tags = self.head = self.head_tags = None
            self.form = ()
        self.is_exposed |= is_exposing
        return self.items

    def handed_back(self, *, as_array: bool) -> Any:
        """As the call's result it needs no guard on its length. None if it cannot go that way."""
        whole = self._on_host(_arrayed if as_array else _listed) if self.is_unsettled else None
        if whole is not None and not as_array:
            self.items, self.rows, self.tags, self.head, self.head_tags = whole, None, None, None, None
        return whole

    def _on_host(self, convert: Callable[..., object]) -> Any:
        trace = active_trace()
        arrays = [value_of(self.count, INDEX), *[x.value for x in (self.rows, self.tags) if x is not None]]
        if not isinstance(self.form[0], NumberForm | ArrayForm) or trace.scopes.open:
            return None
        types = tuple(
            (option.kind is Kind.PYTHON, option.dtype)
            for option in self.form
            if isinstance(option, NumberForm)
        )
        slot = trace.recording.call(convert, types, *trace.evaluator.evaluate(arrays))
        return trace.environment.hosted(slot, "a list", False)


def _arrayed(types: NumberTypes, count: Array, rows: Array, tags: Array | None = None) -> Array:
    return rows[:count].copy() if count and tags is None else np.array(_listed(types, count, rows, tags))


def _listed(types: NumberTypes, count: Array, rows: Array, tags: Array | None = None) -> list[object]:
    rows, tags = rows[:count], None if tags is None else tags[:count]
    if not types:
        return list(rows.copy())
    with np.errstate(all="ignore"):
        typed = [(rows if dtype.kind == "c" else rows.real).astype(dtype) for _, dtype in types]
    columns = [x.tolist() if is_python else list(x) for x, (is_python, _) in zip(typed, types, strict=True)]
    return columns[0] if tags is None else [columns[tag][k] for k, tag in enumerate(tags.tolist())]


def _row_type(form: Form) -> tuple[tuple[int, ...], np.dtype]:
    first = form[0]
    if len(numbers_in(form)) == len(form):
        return (), np.result_type(*[option.dtype for option in numbers_in(form)])
    if len(form) == 1 and isinstance(first, ArrayForm) and not any(first.varying):
        return first.room, first.dtype
    if len(form) == 1 and isinstance(first, PackForm) and first.kind is tuple:
        numbers = [part[0] for part in first.parts if len(part) == 1 and isinstance(part[0], NumberForm)]
        if len(numbers) == len(first.parts) and len({each.dtype for each in numbers}) == 1:
            return (len(numbers),), numbers[0].dtype
    raise refuse("a loop can append only numbers, tuples of like numbers, or arrays of one shape.")
