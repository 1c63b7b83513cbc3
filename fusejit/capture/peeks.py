"""Outside lists and dicts of which a function uses only an item here and there.

Copying one would cost all of it, and guard all of it. A `Peek` is given out only where the bytecode shows
that the next thing to happen to it is one of the few that it provides.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from itertools import chain
from types import FrameType
from typing import Any

from fusejit.capture.bytecode import is_loading_to_peek
from fusejit.capture.contents import add_contents
from fusejit.capture.environment import Environment
from fusejit.capture.guards import Link, Place
from fusejit.capture.writes import MISSING, Tracked, Write
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.scalars import pinned


def read_in(environment: Environment, real: object, place: Place, frame: FrameType) -> object:
    """The stand-in of something that `frame` is loading."""
    if type(real) in (list, dict) and is_loading_to_peek(frame):
        return peek_at(environment, real, place)
    return environment.read(real, place)


def peek_at(environment: Environment, real: object, place: Place) -> object:
    if type(real) not in (list, dict) or id(real) in environment.seen or not environment.trace.is_open:
        return environment.read(real, place)
    peeks = environment.registry(Peek)
    if (peek := peeks.get(id(real))) is not None:
        if place.expression != peek.found_at:
            environment.conditions.require("{} is {}", place, peek.place)
        return peek
    peek = peeks[id(real)] = Peek(environment, real, place)
    environment.links[id(peek)] = Link(real, peek, peek.place)
    environment.unpinned[id(real)] = peek.place
    environment.track(peek)
    return peek


class Peek(Tracked):
    def __init__(self, environment: Environment, real: Any, place: Place) -> None:
        self.environment, self.real, self.found_at = environment, real, place.expression
        self.place = environment.of_same_type(real, place)
        self.added: Any = type(real)()  # what has been appended or stored
        self.known: dict[object, object] = {}  # the stand-ins of the items that have been read
        self.expected: dict[object, object] = {}
        self.copy: Any = None  # the whole, once something has needed it

    def merge_into(self, copy: Any) -> None:
        (copy.extend if type(copy) is list else copy.update)(self.added)
        self.added.clear()
        self.copy = copy

    def whole(self) -> Any:
        return self.environment.read(self.real, self.place) if self.copy is None else self.copy

    def _is_keyed_by(self, key: object) -> bool:
        return self.copy is None and type(self.real) is dict and is_atom(key) and type(key) is not slice

    def _item(self, key: Any, frame: FrameType | None = None) -> object:
        if key not in self.known:
            label = f"{self.place.label}[{key!r}]"
            real, place = self.real[key], self.environment.conditions.item(self.place, key, label)
            self.expected[key] = real
            if frame is not None and type(real) in (list, dict):
                return read_in(self.environment, real, place, frame)
            self.known[key] = self.environment.read(real, place)
        return self.known[key]

    def _from_end(self, index: int, frame: FrameType | None = None) -> object:
        """Counted from the end, an item stays the same place as the list grows."""
        count = len(self.added)
        return self.added[index] if -index <= count else self._item(index + count, frame)

    def __getitem__(self, key: Any) -> object:
        key, frame = pinned(key), sys._getframe(1)
        if self._is_keyed_by(key):
            if key not in self:
                raise KeyError(key)
            return self.added[key] if key in self.added else self._item(key, frame)
        if self.copy is None and type(self.real) is list:
            length = len(self.real) + len(self.added)
            if type(key) is int and -length <= key < len(self.real):
                return self._from_end(key, frame) if key < 0 else self._item(key, frame)
            is_tail = type(key) is slice and key.stop is None and key.step is None and type(key.start) is int
            if is_tail and -length <= key.start < 0:
                return [self._from_end(index) for index in range(key.start, 0)]
        return self.whole()[key]

    def __setitem__(self, key: object, value: object) -> None:
        key = pinned(key)
        (self.added if self._is_keyed_by(key) else self.whole())[key] = value

    def __contains__(self, key: object) -> bool:
        key = pinned(key)
        if not self._is_keyed_by(key):
            return key in self.whole()
        if key not in self.added:
            self.environment.conditions.require(
                "{} in {}" if key in self.real else "{} not in {}", key, self.place
            )
        return key in self.added or key in self.real

    def __bool__(self) -> bool:
        if self.copy is not None:
            return bool(self.copy)
        if not self.added:
            self.environment.conditions.require("{}" if self.real else "not {}", self.place)
        return bool(self.added or self.real)

    def length(self) -> object:
        """Like any outside integer, it becomes an input once it is seen to change."""
        if self.copy is not None or (self.added and type(self.real) is dict):
            return len(self.whole())
        place = self.environment.conditions.call(len, self.place, label=f"len({self.place.label})")
        return self.environment.read(len(self.real), place) + len(self.added)

    def get(self, key: object, default: object = None, /) -> object:
        key = pinned(key)
        if not self._is_keyed_by(key):
            return self.whole().get(key, default)
        return default if key not in self else self.added[key] if key in self.added else self._item(key)

    def append(self, item: object, /) -> None:
        (self.added if self.copy is None else self.copy).append(item)

    def writes(self) -> Iterator[Write]:
        if self.added:
            items = self.added if type(self.added) is list else chain.from_iterable(self.added.items())
            yield Write(self.place.label, add_contents, (self, *items))

    def mark(self) -> None:
        if self.added or self.copy is not None:
            self.added.clear()
            self.known.clear()
            self.expected = {key: self._now(key) for key in self.expected}

    def refresh(self) -> None:
        self.added.clear()
        for key, real in list(self.expected.items()):
            if (now := self._now(key)) is not real:
                self.environment.note_arrival(now)
                self.known.pop(key, None)
                del self.expected[key]

    def _now(self, key: Any) -> object:
        is_there = key in self.real if type(self.real) is dict else -len(self.real) <= key < len(self.real)
        return self.real[key] if is_there else MISSING

    def close(self) -> None:
        self.known.clear()
