"""The shape of a launch, and how its threads are numbered."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

Array = NDArray[Any]
Extents = int | Sequence[int]

WARP = 32
MAX_BLOCK = (1024, 1024, 64)
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_THREADS_PER_BLOCK = 1024


class Fault(Exception):
    """The kernel did something that a GPU would refuse, or whose result a GPU leaves undefined."""


class Grid:
    """Numbers threads block after block, with each block padded to whole warps.

    The padding makes `thread // 32` a thread's warp and `thread // stride` its block.
    """

    def __init__(self, grid: Extents, block: Extents, shared_bytes: int) -> None:
        self.shared_bytes = shared_bytes  # of dynamic shared memory, for each block
        self.shape = _three_extents("grid", grid, MAX_GRID)
        self.block_shape = _three_extents("block", block, MAX_BLOCK)
        self.blocks = math.prod(self.shape)
        self.block_size = math.prod(self.block_shape)
        if self.block_size > MAX_THREADS_PER_BLOCK:
            raise Fault(f"a block of {self.block_size} threads exceeds the limit of {MAX_THREADS_PER_BLOCK}")
        self.stride = round_up(self.block_size, WARP)

    def describe(self, thread: int) -> str:
        block, rank = divmod(int(thread), self.stride)
        return f"thread {coordinates(rank, self.block_shape)} of block {coordinates(block, self.shape)}"

    def fault(self, cause: str, threads: Array, guilty: ArrayLike = True) -> Fault:
        """Blame the first of `threads` for which `guilty` holds."""
        return Fault(f"{cause}, in {self.describe(threads[np.argmax(guilty)])}")


def coordinates(index: Any, shape: tuple[int, ...]) -> tuple[Any, Any, Any]:
    """Split a linear index, or an array of them, into x, y and z."""
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _three_extents(what: str, given: Extents, limits: tuple[int, ...]) -> tuple[int, ...]:
    extents = tuple(int(extent) for extent in np.atleast_1d(given))
    if not 1 <= len(extents) <= 3:
        raise Fault(f"a {what} has one to three dimensions, not {len(extents)}")
    if min(extents) < 1:
        raise Fault(f"empty {what} {extents}")
    if any(extent > limit for extent, limit in zip(extents, limits, strict=False)):
        raise Fault(f"{what} {extents} exceeds the limit {limits}")
    return extents + (1,) * (3 - len(extents))
