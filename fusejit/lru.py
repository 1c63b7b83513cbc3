"""A bounded mapping for caches whose values are not a function of their keys alone."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class RecentlyUsed(Generic[T]):
    """Safe without a lock: at worst, two threads both make a missing value."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.entries: OrderedDict[Hashable, T] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        try:
            self.entries.move_to_end(key)
            return self.entries[key]
        except KeyError:
            pass
        value = self.entries[key] = make()
        if len(self.entries) > self.capacity:
            self.entries.popitem(last=False)
        return value
