"""Runs a batch of thread blocks, keeping together all the threads that are at the same instruction."""

import numpy as np

from .grid import WARP, Array, Fault
from .program import BasicBlock
from .threads import Subset, Threads


class Scheduler:
    """One group of threads runs at a time. The rest wait at the start of some basic block.

    `everyone` holds the registers of the whole batch. A smaller group works on its own gathered
    copies, and writes them back only when it splits, meets other threads or has to wait.
    """

    def __init__(self, everyone: Threads, alive: Array) -> None:
        self._everyone = everyone
        self._alive = alive  # for each warp of the grid, the mask of lanes that have not exited
        self._waiting: dict[BasicBlock, Array] = {}  # positions in `everyone`, ascending

    def run(self, entry: BasicBlock) -> None:
        ids, grid = self._everyone.ids, self._everyone.memory.grid
        self._waiting[entry] = np.flatnonzero(ids % grid.stride < grid.block_size)
        while self._waiting:
            self._advance(*self._next_group())

    def _next_group(self) -> tuple[BasicBlock, Threads, Array]:
        blocks = sorted(self._waiting, key=lambda block: block.rank)
        for block in blocks:
            positions = self._waiting[block]
            threads = self._group(positions)
            if block.ready is None or len(blocks) == 1 or (ready := block.ready(threads, self._alive)).all():
                del self._waiting[block]
                return block, threads, positions
            if ready.any():
                self._waiting[block] = positions[~ready]
                return block, self._group(positions[ready]), positions[ready]
        grid, ids = self._everyone.memory.grid, self._everyone.ids
        stuck = (
            f"{grid.describe(ids[self._waiting[block][0]])} waits at `{block.operations[0].text}`"
            for block in blocks
        )
        raise Fault(f"divergent barrier or shuffle: {', while '.join(stuck)}")

    def _group(self, positions: Array) -> Threads:
        return (
            self._everyone if positions.size == self._everyone.ids.size else Subset(self._everyone, positions)
        )

    def _advance(self, block: BasicBlock, threads: Threads, positions: Array) -> None:
        """Run a group for as long as it stays together and no other threads are behind it."""
        while block.following:
            _execute(block, threads)
            successor = block.following
            if block.condition and block.taken:
                taken = block.condition(threads)
                count = np.count_nonzero(taken)
                if count == taken.size:
                    successor = block.taken
                elif count:
                    self._park(threads, [(block.taken, positions[taken]), (successor, positions[~taken])])
                    return
            if self._waiting and (
                successor.ready or any(other.rank <= successor.rank for other in self._waiting)
            ):
                self._park(threads, [(successor, positions)])
                return
            block = successor
        self._exit(positions)

    def _park(self, threads: Threads, destinations: list[tuple[BasicBlock, Array]]) -> None:
        if isinstance(threads, Subset):
            threads.write_back(
                {register for block, _ in destinations for register in block.live & threads.keys()}
            )
        for block, positions in destinations:
            if block.following is None:
                self._exit(positions)
            elif block in self._waiting:
                self._waiting[block] = np.sort(
                    np.concatenate([self._waiting[block], positions]), kind="stable"
                )
            else:
                self._waiting[block] = positions
        for register in set(self._everyone).difference(*(block.live for block in self._waiting)):
            del self._everyone[register]

    def _exit(self, positions: Array) -> None:
        ids = self._everyone.ids[positions]
        np.subtract.at(self._alive, ids // WARP, 1 << (ids & (WARP - 1)))


def _execute(block: BasicBlock, threads: Threads) -> None:
    forget = threads.pop
    threads.memory.count_instructions(len(block.operations) * threads.ids.size)
    for register in block.dead:
        forget(register, None)
    for operation in block.operations:
        try:
            operation.run(threads)
        except Fault as fault:
            raise Fault(f"{fault}, at `{operation.text}`") from None
        for register in operation.last_uses:
            forget(register, None)
