"""Counts what a launch moves to and from the arrays that it is given."""

from dataclasses import astuple, dataclass, field

import numpy as np

from .grid import WARP, Array

SECTOR = 32


@dataclass
class Traffic:
    """Global memory traffic. An atomic counts as a load and a store.

    The first four figures are summed over warp-level requests, within which an address counts once:
    they are the traffic of a GPU with no cache. The `distinct` ones count each byte or 32-byte sector
    once a launch: the traffic with a perfect cache.
    """

    bytes_loaded: int = 0
    bytes_stored: int = 0
    sectors_loaded: int = 0
    sectors_stored: int = 0
    distinct_bytes_loaded: int = 0
    distinct_bytes_stored: int = 0
    distinct_sectors_loaded: int = 0
    distinct_sectors_stored: int = 0
    sectors_prefetched: int = 0
    instructions: int = field(default=0, compare=False)  # of PTX, over all threads, without branches

    def __add__(self, other: "Traffic") -> "Traffic":
        return Traffic(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def bytes_moved(self) -> int:
        return self.bytes_loaded + self.bytes_stored

    @property
    def distinct_bytes_moved(self) -> int:
        return self.distinct_bytes_loaded + self.distinct_bytes_stored

    @property
    def sector_use(self) -> float:
        """The share of the requested sectors' bytes that was wanted: 1 when perfectly coalesced."""
        sectors = self.sectors_loaded + self.sectors_stored
        return self.bytes_moved / (SECTOR * sectors) if sectors else 1.0


def count_requests(offsets: Array, size: int, threads: Array) -> tuple[int, int]:
    """Return the bytes and sectors that one instruction asks for, summed over its warps."""
    keys = (threads // WARP << 40) + offsets
    if (keys[1:] < keys[:-1]).any():
        keys.sort()
    changed_bits = keys[1:] ^ keys[:-1]
    return size * (1 + int(np.count_nonzero(changed_bits))), 1 + int(np.count_nonzero(changed_bits >= SECTOR))


def count_distinct(touched: Array | None) -> tuple[int, int]:
    """Return the bytes and sectors that are set in a flag-per-byte array."""
    if touched is None:
        return 0, 0
    # A sector is four 8-byte words of flags, and the four verdicts on them are one 4-byte word.
    sectors = (touched.view(np.uint64) != 0).view(np.uint32)
    return int(np.count_nonzero(touched)), int(np.count_nonzero(sectors))
