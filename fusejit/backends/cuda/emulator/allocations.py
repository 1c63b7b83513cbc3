"""Arrays that stand for fresh device memory, and which of their bytes have been written."""

import weakref
from bisect import bisect, insort
from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from fusejit.forks import renewed_lock

from .grid import Array, round_up
from .memory import ALIGNMENT


def address_of(array: Array) -> int:
    return int(array.__array_interface__["data"][0])


class Allocations:
    """Finds an allocation by address, so that any view of it will do."""

    def __init__(self) -> None:
        self._initialised: dict[int, Array] = {}  # a flag for each byte, by start address
        self._starts: list[int] = []
        # A finaliser can run in the middle of any method, so it only leaves a note.
        self._freed: list[int] = []
        self._lock = renewed_lock()

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        size = round_up(int(np.prod(shape)) * np.dtype(dtype).itemsize, ALIGNMENT)
        owner = np.full(size + ALIGNMENT, 0xFF, np.uint8)  # NaN, should the host read it too early
        padding = -address_of(owner) % ALIGNMENT
        start = address_of(owner) + padding
        with self._lock:
            self._forget_freed()
            self._initialised[start] = np.zeros(size, bool)
            insort(self._starts, start)
        weakref.finalize(owner, self._freed.append, start).atexit = False
        return np.ndarray(shape, dtype, buffer=owner.data, offset=padding)

    def flags_from(self, address: int) -> Array | None:
        """Return the flags from `address` to the end of its allocation, or None if it is in none."""
        with self._lock:
            self._forget_freed()
            index = bisect(self._starts, address)
            if index == 0:
                return None
            start = self._starts[index - 1]
            flags = self._initialised[start][address - start :]
        return flags if flags.size else None

    def flags_of(self, array: Array) -> Array | None:
        """Return a view of the flags of `array`, with a last axis for the bytes of each element."""
        lowest, _ = np.lib.array_utils.byte_bounds(array)
        flags = self.flags_from(lowest) if array.size else None
        if flags is None:
            return None
        shape, strides = (*array.shape, array.itemsize), (*array.strides, 1)
        return np.ndarray(shape, bool, buffer=flags.data, offset=address_of(array) - lowest, strides=strides)

    def _forget_freed(self) -> None:
        while self._freed:
            start = self._freed.pop()
            del self._initialised[start], self._starts[bisect(self._starts, start) - 1]
