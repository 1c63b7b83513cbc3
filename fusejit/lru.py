"""A bounded mapping for caches whose values are not a function of their keys alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")

_clock = itertools.count()


@dataclass(slots=True)
class CacheEntry(Generic[T]):
    value: T
    nbytes: int
    last_use: int


class RecentlyUsed(Generic[T]):
    """Holds `capacity` values at most, and `most_bytes` as `measure` counts them.

    It needs no lock, with or without the GIL, since each change is one operation on a plain dict.
    At worst two threads both make a missing value.
    """

    def __init__(
        self, capacity: int, most_bytes: int = 0, measure: Callable[[T], int] = lambda value: 0
    ) -> None:
        self.capacity, self.most_bytes, self.measure = capacity, most_bytes, measure
        self.entries: dict[Hashable, CacheEntry[T]] = {}

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (entry := self.entries.get(key)) is not None:
            entry.last_use = next(_clock)
            return entry.value
        value = make()
        if (nbytes := self.measure(value)) <= self.most_bytes:
            value = self.entries.setdefault(key, CacheEntry(value, nbytes, next(_clock))).value
            if nbytes or len(self.entries) > self.capacity:
                self._trim()
        return value

    def _trim(self) -> None:
        newest_first = sorted(self.entries.copy().items(), key=lambda item: -item[1].last_use)
        nbytes = 0
        for count, (key, entry) in enumerate(newest_first):
            nbytes += entry.nbytes
            if count >= self.capacity or nbytes > self.most_bytes:
                self.entries.pop(key, None)
