"""Which outside floats change between calls. One is a constant until it is seen to, and an input after."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from types import FunctionType
from typing import Any

from fusejit.frontend.environment.atoms import same

LONGEST_HISTORY = 4096


class History:
    def __init__(self) -> None:
        self.first_seen: dict[Hashable, Any] = {}
        self.changing: set[Hashable] = set()
        self.epoch = object()  # replaced whenever a float starts to change

    def is_changing(self, address: Hashable, value: Any) -> bool:
        if address in self.changing:
            return True
        if len(self.first_seen) >= LONGEST_HISTORY:
            self.first_seen.clear()
        if same(self.first_seen.setdefault(address, value), value):
            return False
        if len(self.changing) >= LONGEST_HISTORY:
            self.changing.clear()
        self.changing.add(address)
        self.epoch = object()
        return True


_histories: weakref.WeakKeyDictionary[FunctionType, History] = weakref.WeakKeyDictionary()


def history_of(function: FunctionType) -> History:
    return _histories.setdefault(function, History())
