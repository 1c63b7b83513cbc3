"""A list of lists of numbers that a loop writes to, as in `table[i][j] = x`."""

from __future__ import annotations

import itertools
from typing import Any, NamedTuple

from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import open_nest
from fusejit.rolling.list_rows import listed
from fusejit.rolling.lists import LONGEST_TRACED, GrowingList
from fusejit.rolling.mixed import as_one_type, number_type
from fusejit.rolling.tables import is_moving_index
from fusejit.tracing.conversion import value_of
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, wrap


class NestedList:
    """One long list, row after row, until something other than one of its numbers is needed."""

    def __init__(self, rows: list[list[object]]) -> None:
        self.height, self.width = len(rows), len(rows[0])
        self.cells = GrowingList(list(itertools.chain.from_iterable(rows)))
        self.rows: Any = None

    @staticmethod
    def fits(rows: list[Any]) -> bool:
        return {*map(type, rows)} == {list} and len({*map(len, rows)}) == 1 and len(rows[0]) > 0

    def row(self, index: Any) -> Any:
        if self.rows is None and (start := _position(index, self.height)) is not None:
            return RowOfList(self, start)
        return self.as_list()[index]

    def as_list(self) -> Any:
        if self.rows is None:
            if active_trace().memory.nest is not None:
                raise refuse("a loop can use a list of lists only one number at a time, as `table[i][j]`.")
            cells = self.cells
            cells.settle()
            is_long = cells.rows is not None and cells.count > LONGEST_TRACED
            whole = cells.on_host(_listed_rows, self.width) if is_long else None
            self.rows = _cut(self.width, cells.as_list()) if whole is None else whole
        return self.rows


class RowOfList(NamedTuple):
    """It lasts only until the second index has been applied."""

    owner: NestedList
    number: Any

    def _place(self, index: Any) -> tuple[Any, Any]:
        owner = self.owner
        if owner.rows is not None or (column := _position(index, owner.width)) is None:
            return owner.as_list()[self.number], index
        return owner.cells, self.number * owner.width + column

    def __getitem__(self, index: Any) -> Any:
        items, place = self._place(index)
        return items[place]

    def __setitem__(self, index: Any, item: object) -> None:
        items, place = self._place(index)
        items[place] = item


def _position(index: Any, length: int) -> Any:
    """Counted from the start. None for a slice, or what is no index."""
    if is_moving_index(index):
        value = value_of(as_one_type(index), INDEX)
        return wrap(
            open_nest().position(value, length, "list index out of range", is_signed=True), Kind.PYTHON
        )
    return None if number_type(index) is None else range(length)[index]


def _cut(width: int, items: list[object]) -> list[list[object]]:
    return [items[start : start + width] for start in range(0, len(items), width)]


def _listed_rows(width: int, *parts: Any) -> list[list[object]]:
    return _cut(width, listed(*parts))
