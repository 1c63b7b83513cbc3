"""Which outside numbers change between calls. One is a constant until it is seen to, and an input after."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Iterable
from types import FunctionType

from fusejit.tracing.atoms import same

LONGEST_HISTORY = 4096
INTEGER_SETTINGS = 2  # an int that has had no more values than this is likely a size or a mode, not a counter


class NumberHistory:
    def __init__(self) -> None:
        self.seen: dict[Hashable, list[object]] = {}
        self.changing: set[Hashable] = set()
        self.frozen: set[Hashable] = set()  # constants for good: the function needs the real number
        self.epoch = object()  # replaced whenever a number starts or stops being an input

    def is_changing(self, address: Hashable, value: object) -> bool:
        if address in self.frozen:
            return False
        if address in self.changing:
            return True
        if len(self.seen) >= LONGEST_HISTORY:
            self.seen.clear()
        earlier = self.seen.setdefault(address, [])
        if any(same(each, value) for each in earlier):
            return False
        if len(earlier) < (INTEGER_SETTINGS if type(value) is int else 1):
            earlier.append(value)
            return False
        if len(self.changing) >= LONGEST_HISTORY:
            self.changing.clear()
        self.changing.add(address)
        self.epoch = object()
        return True

    def freeze(self, addresses: Iterable[Hashable]) -> None:
        self.frozen.update(addresses)
        self.epoch = object()


_histories: weakref.WeakKeyDictionary[FunctionType, NumberHistory] = weakref.WeakKeyDictionary()


def history_of(function: FunctionType) -> NumberHistory:
    return _histories.setdefault(function, NumberHistory())
