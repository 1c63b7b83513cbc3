"""A list that a loop changes: rows of an array, and their count."""

from __future__ import annotations

import copy
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.nests.statements import For
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder, open_nest
from fusejit.rolling.holders import (
    ArrayForm,
    Form,
    Holder,
    NumberForm,
    PackForm,
    form_of,
    joined,
    key_of,
    numbers_in,
)
from fusejit.rolling.list_rows import arrayed, exactly, form_of_items, listed, pieces, row_type
from fusejit.rolling.mixed import TAG, Mixed, as_one_type, narrowed, number_type
from fusejit.rolling.tables import MOST_CHOICES, is_moving_index, item_of
from fusejit.tracing.conversion import asarray, is_traced, value_of, varies
from fusejit.tracing.scalars import Number
from fusejit.tracing.storage import SHARED
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, wrap

# Where no count bounds a list. Memory that is never touched costs nothing.
UNBOUNDED_BYTES = 64 << 20
LARGEST_BYTES = 2 << 30
OUTGROWN = "a list outgrows the room that was made for it."
LONGEST_TRACED = 256  # a longer list leaves the function as one object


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
        self.birth = nest.here if isinstance(nest, NestBuilder) else None
        self.depth = len(self.birth.loops) if self.birth else 0
        self.items = items
        self.is_exposed = False  # other code has been given `items`
        self.rows: Any = None
        self.tags: Any = None  # the type of each number, if they differ
        self.head: Any = None  # the rows that earlier nests have left
        self.count: Any = 0
        self.form: Form = ()
        self.more = 0  # the appends that there is room for
        self.demand = Demand()

    def _rolling(self) -> NestBuilder | None:
        nest = active_trace().memory.nest
        return nest if isinstance(nest, NestBuilder) and len(nest.here.loops) > self.depth else None

    @property
    def length(self) -> Any:
        return len(self.items) if self.rows is None else self.count

    @property
    def item_form(self) -> Form:
        return form_of_items(self.items) if self.rows is None else self.form

    def _need_rows(self, form: Form, more: int = 0) -> None:
        """Rows that this nest may change, for items of `form`, with room for `more` than it began with."""
        nest, form = active_trace().memory.nest, joined([self.form, form])
        is_ours = self.rows is not None and (nest is None or self.rows is not self.head)
        if is_ours and form == self.form and more <= self.more:
            return
        if self.is_exposed:
            raise refuse("the loop changes a list that other code may hold.")
        if self._rolling():
            raise Regrow(self, form, max(more, 2 * self.more) if more > self.more else self.more)
        if nest is not None and open_nest().here is not self.birth:
            raise refuse("a branch changes the type of a list's items.")
        self.grow_into(form, max(more, self.more))

    def append(self, item: Any) -> None:
        self.settle()
        if self._rolling() is None and (self.rows is None or active_trace().memory.nest is None):
            self.as_list(is_exposing=False).append(item)
            return
        nest = open_nest()
        more = (
            self.demand.add(nest, self.depth)
            if self._rolling()
            else (self.more + 1) * (nest.here is self.birth)
        )
        self._need_rows(form_of(item), more)
        nest.doubt(value_of(self.count, INDEX) < len(self.rows), OUTGROWN)
        self._put(self.count, item)
        self.count = wrap(value_of(self.count, INDEX) + 1, Kind.PYTHON)

    def _put(self, index: Any, item: Any) -> None:
        if isinstance(self.form[0], PackForm):
            self.rows[index] = asarray(item)
        elif isinstance(self.form[0], ArrayForm):
            self.rows[index] = item
            if open_nest().repeats(item.storage, open_nest().last_write):
                raise refuse(SHARED)
            self.rows.storage.add_twin(item.storage, is_mutual=False)
        elif type(item) is Mixed:
            (*tag, (_, payload)) = Holder(self.form).moves(open_nest(), item, {})
            self.rows[index] = wrap(payload)
            for _, value in tag:
                self.tags[index] = wrap(value)
        else:
            (option,) = numbers_in(form_of(item))
            self.rows[index] = exactly(wrap(value_of(item, option.dtype)), self.rows.dtype)
            if self.tags is not None:
                self.tags[index] = key_of(self.form, option)

    def grow_into(self, form: Form, more: int) -> None:
        """Before the loop."""
        old, form = copy.copy(self), joined([form, self.item_form])
        shape, dtype = row_type(form)
        row_bytes = max(math.prod(shape) * dtype.itemsize, 1)
        room = old.length if type(old.length) is int else len(old.rows)
        room += max(UNBOUNDED_BYTES // row_bytes, 64) if more * row_bytes > LARGEST_BYTES else more
        self.form, self.more, self.items = form, more, []
        self.rows = wrap(ops.unset((room, *shape), dtype), Kind.ARRAY)
        self.tags = wrap(ops.unset((room,), TAG), Kind.ARRAY) if len(form) > 1 else None
        for array in (self.rows, self.tags):
            if array is not None and active_trace().memory.nest is not None:
                open_nest().home(array.storage)
        self._fill(old)

    def _fill(self, source: GrowingList) -> None:
        count = self.count = source.length
        if source.rows is None:
            for span, item, tags in pieces(source.items, self.form):
                if tags is None:
                    self._put(span, item)
                    continue
                self.rows[span] = item
                if self.tags is not None:
                    self.tags[span] = tags
            return
        self.rows[:count] = exactly(source.rows[:count], self.rows.dtype)
        if isinstance(self.form[0], ArrayForm):
            self.rows.storage.add_twin(source.rows.storage, is_mutual=False)
        if self.tags is not None:
            keys: Any = key_of(self.form, source.form[0])
            for own, option in list(enumerate(source.form))[1:]:
                keys = np.where(source.tags[:count] == own, key_of(self.form, option), keys)
            self.tags[:count] = keys

    def copy(self) -> GrowingList:
        self.settle()
        if self.rows is None or isinstance(self.form[0], ArrayForm):
            return GrowingList(self.as_list(is_exposing=False)[:])
        twin = GrowingList([])
        twin.form, twin.rows, twin.tags, twin.count = self.form, self.rows, self.tags, self.count
        twin.grow_into(self.form, 0)
        return twin

    def given_up(self) -> GrowingList:
        """For another variable. The one that held it may yet have new items put in this very object."""
        if self.is_exposed and self._rolling():
            raise refuse("the loop passes on a list that other code may hold.")
        return self.copy() if self._rolling() else self

    def replaced_by(self, new: GrowingList) -> GrowingList:
        """What the variable that held this list is to hold. In a loop it must remain one object."""
        if (nest := self._rolling()) is None:
            return new
        form = new.item_form
        if new.is_exposed or any(isinstance(option, ArrayForm) for option in joined([self.form, form])):
            raise refuse("a variable holds one of several lists, which cannot be compiled.")
        if not (form or self.item_form):
            return self
        longest = new.length if type(new.length) is int else min(len(new.rows), UNBOUNDED_BYTES // 8)
        is_roomy = self.rows is not None and longest <= len(self.rows)
        self._need_rows(form, 0 if is_roomy else max(longest, self.more + 1))
        nest.doubt(value_of(new.length, INDEX) <= len(self.rows), OUTGROWN)
        self._fill(new)
        return self

    @property
    def is_unsettled(self) -> bool:
        return self.rows is not None and self.rows is not self.head and active_trace().memory.nest is None

    def settle(self) -> None:
        """After a nest the list has one length, on which the plan is guarded once something needs it."""
        if self.is_unsettled:
            self.count = operator.index(self.count)
            self.rows = self.head = self.rows[: self.count]
            self.tags = None if self.tags is None else self.tags[: self.count]
            self.more = 0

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
        if self.rows is None and is_moving_index(index):
            if (
                not self.is_exposed
                and self._rolling()
                and len(self.items) > MOST_CHOICES
                and self._has_varying_numbers
            ):
                self._need_rows(())
            return item_of(self.items, index)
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
        part.tags = None if self.tags is None else self.tags[span]
        return part

    def reverse(self) -> None:
        self.settle()
        if self.rows is None or active_trace().memory.nest is not None:
            self.as_list(is_exposing=False).reverse()
        else:
            vars(self).update(vars(self._part(slice(None, None, -1))))

    @property
    def _has_varying_numbers(self) -> bool:
        kinds = {type(item): item for item in self.items}
        return all(map(_is_number, kinds.values())) and (
            len(kinds) > 1 or any(map(is_traced, kinds.values()))
        )

    def __setitem__(self, index: Any, item: Any) -> None:
        self.settle()
        is_nested = active_trace().memory.nest is not None
        has_numbers = (
            type(index) is not slice and _is_number(item) and len(numbers_in(self.form)) == len(self.form)
        )
        if not has_numbers or (self.rows is None and not is_moving_index(index)):
            self.as_list(is_exposing=False)[index] = item
            return
        self._need_rows(form_of(item))
        self._put(self._index(index) if is_nested else range(self.count)[index], item)

    def pop(self, index: Any = -1) -> Any:
        if self._rolling() is not None and (self.rows is not None or self.items):
            self._need_rows(())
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
        position = 0
        if active_trace().memory.nest is None:
            self.as_list(is_exposing=False)
        while position < self.length:
            yield self[position]
            position += 1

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
            if is_exposing and self.count > LONGEST_TRACED and (whole := self.on_host(listed)) is not None:
                self.items = whole
            else:
                if self.tags is not None:
                    self.tags = np.array(trace.force(self.tags.value, is_lasting=True))
                self.items = [self[k] for k in range(self.count)]
            self.rows = self.tags = self.head = None
            self.form = ()
        self.is_exposed |= is_exposing
        return self.items

    def handed_back(self, *, as_array: bool) -> Any:
        """As the call's result it needs no guard on its length. None if it cannot go that way."""
        whole = self.on_host(arrayed if as_array else listed) if self.is_unsettled else None
        if whole is not None and not as_array:
            self.items, self.rows, self.tags, self.head, self.form = whole, None, None, None, ()
            self.is_exposed = True
        return whole

    def on_host(self, convert: Callable[..., object], *constants: object) -> Any:
        trace = active_trace()
        arrays = [value_of(self.count, INDEX), *[x.value for x in (self.rows, self.tags) if x is not None]]
        if not isinstance(self.form[0], NumberForm | ArrayForm) or trace.scopes.open:
            return None
        types = tuple(
            (option.kind is Kind.PYTHON, option.dtype)
            for option in self.form
            if isinstance(option, NumberForm)
        )
        slot = trace.recording.call(convert, *constants, types, *trace.evaluator.evaluate(arrays))
        return trace.environment.hosted(slot, "a list", False)


def _is_number(item: Any) -> bool:
    return item.is_number if type(item) is Mixed else number_type(item) is not None
