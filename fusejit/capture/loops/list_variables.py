"""What rewritten code calls to bind a variable that holds a private list, or to show that list to others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from fusejit.capture.loops.driver import can_roll
from fusejit.rolling.lists import GrowingList
from fusejit.rolling.nested_lists import NestedList
from fusejit.tracing.trace import current


def original(function: object) -> object:
    trace = current.get()
    return function if trace is None else trace.environment.original(function)  # type: ignore[attr-defined]


def growing(items: Any) -> Any:
    return GrowingList(items) if type(items) is list and can_roll(current.get()) else items


def listed(function: Any, items: Any) -> object:
    """`list(items)`, if the name still means that."""
    if original(function) is not list:
        return function(as_list(items))
    return items.copy() if type(items) is GrowingList else growing(function(items))


def copied(items: Any, copy: Callable[[object], object]) -> object:
    return items.copy() if type(items) is GrowingList else copy(items)


def given_up(items: Any) -> object:
    return items.given_up() if type(items) is GrowingList else items


def rebound(values: tuple[Any, ...], *variables: Callable[[], object] | None) -> Iterator[object]:
    for new, variable in zip(values, variables, strict=True):
        try:
            old = None if variable is None else variable()
        except NameError:
            old = None
        yield old.replaced_by(new) if type(old) is GrowingList and type(new) is GrowingList else new


def nested(rows: list[Any]) -> object:
    is_outside = can_roll(trace := current.get()) and trace is not None and trace.memory.nest is None
    return NestedList(rows) if is_outside and NestedList.fits(rows) else rows


def as_list(items: Any) -> object:
    return items.as_list() if type(items) in (GrowingList, NestedList) else items
