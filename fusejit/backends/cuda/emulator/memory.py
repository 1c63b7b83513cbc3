"""The address space of a launch, and the checks on every access.

Each argument and variable gets a window of addresses far from every other, so an overrun lands in
no man's land whatever lies next to the array on the host. Windows look onto regions, which hold the
bytes and their history; arguments that overlap share a region.
"""

from bisect import bisect
from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from .grid import Array, Fault, Grid
from .races import AccessKind, Clock, RaceDetector
from .syntax import UNSIGNED, DType, PtxVariable
from .traffic import Traffic, count_distinct, count_requests

ALIGNMENT = 256
WIDEST_ACCESS = 32
_SPACING = 1 << 44
_SHARED_SPACING = 1 << 22  # Shared addresses must fit 32 bits.
_MAX_VARIABLES = 1023


def variable_address(variable: PtxVariable, ordinal: int) -> int:
    if variable.size is None:
        return _MAX_VARIABLES * _SHARED_SPACING  # All names for dynamic shared memory are aliases.
    spacing = _SHARED_SPACING if variable.space == "shared" else _SPACING
    # No better aligned than declared, since nothing more is promised.
    return (ordinal + 1) * spacing + variable.alignment % ALIGNMENT


def argument_origin(index: int) -> int:
    return (_MAX_VARIABLES + 1 + index) * _SPACING


@cache
def word_type(size: int) -> DType:
    return UNSIGNED.get(size) or np.dtype(f"V{size}")


@cache
def _all_set(size: int) -> Array:
    return np.ones(size, bool).view(word_type(size))


class MemoryRegion:
    """A run of bytes, padded at both ends so that it can be viewed as aligned words of any size."""

    def __init__(self, data: Array, initialised: Array | None, races: RaceDetector | None) -> None:
        self.data = data
        self.races = races
        # One flag a byte, made when first needed. "initialised" is absent if every byte is.
        self.flags: dict[str, Array] = {} if initialised is None else {"initialised": initialised}

    def mark(self, flag: str, words: Array, size: int) -> None:
        if flag not in self.flags:
            self.flags[flag] = np.zeros(self.data.size, bool)
        self.flags[flag].view(word_type(size)).put(words, _all_set(size))

    def marks(self, flag: str, words: Array, size: int) -> Array:
        """Return a row of byte flags for each word."""
        return self.flags[flag].view(word_type(size)).take(words).view(bool).reshape(-1, size)


@dataclass
class AddressWindow:
    name: str
    space: str
    region: MemoryRegion
    origin: int  # the address of the region's first byte
    start: int
    end: int
    writable: bool = True
    is_argument: bool = False
    # Shared and local memory have a copy for each block or thread of the batch, `pitch` bytes apart.
    pitch: int = 0


@dataclass(frozen=True)
class MemoryRequest:
    """What an instruction asks of memory, whatever the addresses."""

    space: str | None  # None for a generic address
    size: int
    access: AccessKind
    reads: bool = False
    writes: bool = False
    non_coherent: bool = False


class DeviceMemory:
    def __init__(self, grid: Grid, clock: Clock) -> None:
        self.grid, self.clock = grid, clock
        self._traffic = Traffic()
        self._windows: list[AddressWindow] = []
        self._borders: list[int] = []
        self._first_thread = 0

    def map(self, windows: list[AddressWindow], first_thread: int) -> None:
        """Set the windows for the batch of blocks that starts at `first_thread`."""
        self._windows = sorted(windows, key=lambda window: window.origin)
        origins = [window.origin for window in self._windows]
        self._borders = [(a + b) // 2 for a, b in pairwise(origins)]
        self._first_thread = first_thread

    def resolve(
        self, request: MemoryRequest, addresses: Array, threads: Array
    ) -> list[tuple[Array, Array, Array | slice]]:
        """Check and record an access. For each region reached, give its bytes, the indices of the
        words accessed, and which of the threads access them."""
        if not self._windows:
            raise self.grid.fault("out-of-bounds access: the kernel was given no memory", threads)
        lowest, highest = int(addresses.min()), int(addresses.max())
        nearest = bisect(self._borders, lowest)
        if nearest != bisect(self._borders, highest):
            owners = np.searchsorted(self._borders, addresses, side="right")
            return [
                (data, words, chosen)
                for chosen in (owners == owner for owner in np.unique(owners))
                for data, words, _ in self.resolve(request, addresses[chosen], threads[chosen])
            ]
        window = self._windows[nearest]
        if lowest < window.start or highest + request.size > window.end:
            outside = (addresses < window.start) | (addresses > window.end - request.size)
            offset, length = int(addresses[outside.argmax()]) - window.start, window.end - window.start
            where = f"{request.size} bytes at offset {offset} of {window.name}, which spans {length}"
            raise self.grid.fault(f"out-of-bounds {request.access.value}: {where}", threads, outside)
        return [(window.region.data, self._access(request, window, addresses, threads), slice(None))]

    def prefetch(self, addresses: Array, threads: Array) -> None:
        """A GPU would ignore a wrong address, and waste the work."""
        window = self._windows[bisect(self._borders, int(addresses[0]))]
        if (outside := (addresses < window.start) | (addresses >= window.end)).any():
            raise self.grid.fault(f"out-of-bounds prefetch in {window.name}", threads, outside)
        self._traffic.sectors_prefetched += count_requests(addresses - window.origin, 1, threads)[1]

    def count_instructions(self, number: int) -> None:
        self._traffic.instructions += number

    def traffic(self) -> Traffic:
        total = self._traffic
        for region in {window.region for window in self._windows if window.is_argument}:
            loaded, stored = (count_distinct(region.flags.get(flag)) for flag in ("loaded", "stored"))
            total += Traffic(0, 0, 0, 0, loaded[0], stored[0], loaded[1], stored[1])
        return total

    def _access(
        self, request: MemoryRequest, window: AddressWindow, addresses: Array, threads: Array
    ) -> Array:
        region, size = window.region, request.size

        def refuse(cause: str, guilty: ArrayLike = True) -> Fault:
            return self.grid.fault(f"{cause} {window.name}", threads, guilty)

        if request.space not in (None, window.space):
            raise refuse(f"out-of-bounds access: a {request.space} address points into")
        if np.bitwise_or.reduce(addresses) & (size - 1):
            raise refuse(f"misaligned {size}-byte {request.access.value} in", addresses % size != 0)
        if request.writes and not window.writable:
            raise refuse("store to read-only")

        offsets = addresses - window.origin
        if window.pitch:
            lanes = threads - self._first_thread
            offsets += (lanes if window.space == "local" else lanes // self.grid.stride) * window.pitch
        words: Array = offsets >> (size.bit_length() - 1)

        # The non-coherent cache may hold stale bytes, even those that the same thread stores.
        clash = "stored" if request.non_coherent else "non-coherent" if request.writes else ""
        if clash in region.flags and (marks := region.marks(clash, words, size)).any():
            raise refuse("ld.global.nc reads bytes that the launch also stores, in", marks.any(axis=1))
        if request.non_coherent:
            region.mark("non-coherent", words, size)
        elif region.races:
            region.races.record(request.access, words, size, threads)

        if "initialised" in region.flags:
            if not request.reads:
                region.mark("initialised", words, size)
            elif not (marks := region.marks("initialised", words, size)).all():
                raise refuse("uninitialised read of", ~marks.all(axis=1))
        if window.is_argument:
            self._count(request, region, words, count_requests(offsets, size, threads))
        return words

    def _count(
        self, request: MemoryRequest, region: MemoryRegion, words: Array, counts: tuple[int, int]
    ) -> None:
        if request.reads:
            region.mark("loaded", words, request.size)
            self._traffic.bytes_loaded += counts[0]
            self._traffic.sectors_loaded += counts[1]
        if request.writes:
            region.mark("stored", words, request.size)
            self._traffic.bytes_stored += counts[0]
            self._traffic.sectors_stored += counts[1]
