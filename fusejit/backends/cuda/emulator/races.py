"""Finds accesses by different threads that nothing puts in order.

Each access leaves a stamp, the time and the thread, on the cells of memory that it touches. Time
advances only when threads synchronise, so the verdict does not depend on the order in which the
emulator happens to run them.
"""

from enum import Enum

import numpy as np

from .grid import WARP, Array, Grid

_TIME_SHIFT = 32
_THREAD_MASK = (1 << _TIME_SHIFT) - 1


class AccessKind(Enum):
    LOAD = "load"
    STORE = "store"
    ATOMIC = "atomic access"


_CONFLICTS = {
    AccessKind.LOAD: (AccessKind.STORE, AccessKind.ATOMIC),
    AccessKind.STORE: (AccessKind.STORE, AccessKind.LOAD, AccessKind.ATOMIC),
    AccessKind.ATOMIC: (AccessKind.STORE, AccessKind.LOAD),
}


class Clock:
    """Remembers when each warp and block last synchronised.

    A barrier orders a block, and `bar.warp.sync` a warp. Between blocks, the "last block to arrive
    finishes the job" pattern is understood: an access is ordered if its block has since run a fence
    and then an atomic, and the other block has since run an atomic.
    """

    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.now = 1  # so that no stamp is 0, which means "never touched"
        self._barrier, self._fence, self._released, self._acquired = np.zeros((4, grid.blocks), np.int64)
        self._warp_barrier = np.zeros(grid.blocks * grid.stride // WARP, np.int64)
        self._any_fence = self._any_warp_barrier = False

    def stamp(self, threads: Array) -> Array:
        return threads + (self.now << _TIME_SHIFT)

    def barrier(self, threads: Array) -> None:
        self.now += 1
        self._barrier[threads // self.grid.stride] = self.now

    def warp_barrier(self, threads: Array) -> None:
        self.now += 1
        self._warp_barrier[threads // WARP] = self.now
        self._any_warp_barrier = True

    def fence(self, threads: Array) -> None:
        self.now += 1
        self._fence[threads // self.grid.stride] = self.now
        self._any_fence = True

    def atomic(self, threads: Array) -> None:
        if self._any_fence:
            self.now += 1
            blocks = threads // self.grid.stride
            self._released[blocks] = self._fence[blocks]
            self._acquired[blocks] = self.now

    def concurrent(self, stamps: Array, threads: Array) -> Array:
        """Say which stamped accesses could happen at the same time as one that `threads` make now."""
        others, times = stamps & _THREAD_MASK, stamps >> _TIME_SHIFT
        unordered: Array = (others != threads) & (stamps != 0)
        if unordered.any():
            blocks, other_blocks = threads // self.grid.stride, others // self.grid.stride
            unordered &= (blocks != other_blocks) | (times >= self._barrier[blocks])
            if self._any_warp_barrier:
                warps = threads // WARP
                unordered &= (warps != others // WARP) | (times >= self._warp_barrier[warps])
            if self._any_fence:
                unordered &= (times >= self._released[other_blocks]) | (times >= self._acquired[blocks])
        return unordered


class RaceDetector:
    """The stamps on one region of memory."""

    def __init__(self, space: str, size: int, clock: Clock) -> None:
        self._space, self._size, self._clock = space, size, clock
        self._cell = 0  # bytes per stamp: the narrowest access so far
        self._latest: dict[AccessKind, Array] = {}
        # Many threads may load one cell. A later store can be ordered after the latest of them and
        # not after the rest, so one of the rest is kept too, from another block if there is one.
        self._witness: dict[AccessKind, Array] = {}

    def record(self, access: AccessKind, words: Array, size: int, threads: Array) -> None:
        """Fault if accessing these `size`-byte words races with anything so far."""
        cells, threads = self._cells(words, size, threads)
        for earlier in _CONFLICTS[access]:
            for table in (self._latest, self._witness):
                if earlier in table:
                    self._check(access, threads, earlier, table[earlier].take(cells))

        latest, stamps = self._stamps(self._latest, access), self._clock.stamp(threads)
        previous = latest.take(cells)
        latest[cells] = stamps
        kept = latest.take(cells)
        if access is not AccessKind.STORE and previous.any():
            self._keep_witness(access, cells, previous, kept)
        if (kept != stamps).any():  # Threads of this very instruction share a cell.
            if access is AccessKind.STORE:
                self._check(access, threads, access, kept)
            self._keep_witness(access, cells, stamps, kept)

    def _check(self, access: AccessKind, threads: Array, earlier: AccessKind, stamps: Array) -> None:
        racing = self._clock.concurrent(stamps, threads)
        if racing.any():
            grid = self._clock.grid
            other = grid.describe(stamps[racing.argmax()] & _THREAD_MASK)
            cause = (
                f"race in {self._space} memory: nothing orders this {access.value} after the {earlier.value}"
            )
            raise grid.fault(f"{cause} by {other}", threads, racing)

    def _keep_witness(self, access: AccessKind, cells: Array, displaced: Array, kept: Array) -> None:
        threads, stride = kept & _THREAD_MASK, self._clock.grid.stride
        wanted = self._clock.concurrent(displaced, threads)
        if wanted.any():
            witness = self._stamps(self._witness, access)
            present = witness.take(cells)
            wanted &= (present == 0) | ((present & _THREAD_MASK) // stride == threads // stride)
            # Reversed, the lowest thread wins: the farthest from the highest, which is the latest.
            witness[cells[wanted][::-1].copy()] = displaced[wanted][::-1].copy()

    def _stamps(self, table: dict[AccessKind, Array], access: AccessKind) -> Array:
        if access not in table:
            table[access] = np.zeros(self._size // self._cell, np.int64)
        return table[access]

    def _cells(self, words: Array, size: int, threads: Array) -> tuple[Array, Array]:
        if not 0 < self._cell <= size:
            for table in (self._latest, self._witness):
                table.update({access: stamps.repeat(self._cell // size) for access, stamps in table.items()})
            self._cell = size
        count = size // self._cell
        if count == 1:
            return words, threads
        return (words[:, None] * count + np.arange(count)).ravel(), threads.repeat(count)
