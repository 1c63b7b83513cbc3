"""Instructions that involve other threads: barriers, shuffles and votes."""

import numpy as np

from .decoding import PREDICATE, U32, Decoder, Function, Reader, Rules, Step, parts
from .grid import WARP, Array
from .syntax import Operand
from .threads import Threads

RULES = Rules()

FULL_WARP = 2**WARP - 1


def _over_runs(ufunc: np.ufunc, values: Array, keys: Array) -> Array:
    """Reduce `values` over each run of equal keys, and give every element its run's result."""
    starts = np.flatnonzero(np.diff(keys, prepend=-1))
    result: Array = ufunc.reduceat(values, starts, dtype=values.dtype).repeat(
        np.diff(starts, append=keys.size)
    )
    return result


def _ballot(threads: Threads, votes: Array) -> Array:
    """For each thread, the mask of the lanes in its warp that are present and vote true."""
    return _over_runs(np.bitwise_or, votes.astype(np.int64) << threads.lanes, threads.ids // WARP)


def _present(threads: Threads) -> Array:
    ids = threads.ids
    if (
        ids.size % WARP == 0
        and not threads.lanes[::WARP].any()
        and (ids[WARP - 1 :: WARP] - ids[::WARP] < WARP).all()
    ):
        return np.array([FULL_WARP])
    return _ballot(threads, np.ones(1))


def _members(decoder: Decoder, operand: Operand) -> Reader:
    """Make the instruction wait for the lanes in its member mask, and return a reader of that mask."""
    read = decoder.reader(operand, U32)

    def members(threads: Threads) -> Array:
        mask = read(threads)
        if (mask != FULL_WARP).any() and (outside := mask >> threads.lanes & 1 == 0).any():
            raise threads.fault("a thread is missing from its own member mask", outside)
        return mask

    decoder.ready = lambda threads, alive: (
        read(threads) & alive[threads.ids // WARP] & ~_present(threads) == 0
    )
    return members


@RULES.decodes("bar", "barrier")
def _barrier(decoder: Decoder) -> Step:
    if decoder.take("warp"):
        decoder.require("sync")
        _members(decoder, decoder.operands[0])
        return lambda threads: threads.memory.clock.warp_barrier(threads.ids)

    decoder.take("cta")
    decoder.take("aligned")
    reduces = decoder.require("sync", "red") == "red"
    if len(decoder.operands) != (3 if reduces else 1):
        raise decoder.unsupported("thread count")

    def ready(threads: Threads, alive: Array) -> Array:
        grid = threads.memory.grid
        blocks = threads.ids // grid.stride
        running = np.bitwise_count(alive.reshape(grid.blocks, -1)[blocks[0] : blocks[-1] + 1]).sum(axis=1)
        complete: Array = (np.bincount(blocks - blocks[0]) == running)[blocks - blocks[0]]
        return complete

    def synchronise(threads: Threads) -> None:
        # Whole warps may have exited, but one that arrives must arrive complete.
        grid, present = threads.memory.grid, _present(threads)
        if (present != FULL_WARP).any():
            started = np.minimum(grid.block_size - (threads.ids % grid.stride - threads.lanes), WARP)
            if (split := np.bitwise_count(present) != started).any():
                raise threads.fault("divergent barrier: part of the warp exited without reaching it", split)
        threads.memory.clock.barrier(threads.ids)

    decoder.ready = ready
    if not reduces:
        return synchronise
    ufuncs: dict[str, np.ufunc] = {"popc": np.add, "and": np.minimum, "or": np.maximum}
    ufunc, dtype = ufuncs[decoder.require(*ufuncs)], decoder.dtype
    write, vote = decoder.writer(decoder.operands[0]), decoder.reader(decoder.operands[2], PREDICATE)

    def reduce(threads: Threads) -> None:
        synchronise(threads)
        votes = threads.spread(vote(threads)).astype(dtype)
        write(threads, _over_runs(ufunc, votes, threads.ids // threads.memory.grid.stride))

    return reduce


@RULES.decodes("shfl")
def _shuffle(decoder: Decoder) -> Step:
    decoder.require("sync")
    mode = decoder.require("up", "down", "bfly", "idx")
    target, in_range = (*parts(decoder.operands[0]), None)[:2]
    write, write_in_range = decoder.writer(target), decoder.writer(in_range)
    value, distance, bounds = (decoder.reader(operand, U32) for operand in decoder.operands[1:4])
    members = _members(decoder, decoder.operands[4])
    pick: dict[str, Function] = {"up": np.subtract, "down": np.add, "bfly": np.bitwise_xor}

    def shuffle(threads: Threads) -> None:
        lanes, operand, packed = threads.lanes, distance(threads) & 31, bounds(threads)
        segment = packed >> 8 & 31  # the lane bits that stay fixed when a warp is split
        first = lanes & segment
        limit = first | (packed & 31 & ~segment)
        source = first | (operand & ~segment) if mode == "idx" else pick[mode](lanes, operand)
        valid = source >= limit if mode == "up" else source <= limit
        source = np.where(valid, source, lanes)

        # With no gaps in a warp, lanes are as far apart in the arrays as in the warp.
        wanted, positions = threads.ids + (source - lanes), np.arange(lanes.size) + (source - lanes)
        if (threads.ids.take(positions, mode="clip") != wanted).any():
            positions = np.searchsorted(threads.ids, wanted)
            if (absent := threads.ids.take(positions, mode="clip") != wanted).any():
                raise threads.fault("shuffle from an exited or inactive lane", absent)
        mask = members(threads)
        if (mask != FULL_WARP).any() and (outside := mask >> source & 1 == 0).any():
            raise threads.fault("shuffle from a lane outside the member mask", outside)
        write(threads, threads.spread(value(threads)).take(positions, mode="clip"))
        write_in_range(threads, valid)

    return shuffle


@RULES.decodes("vote")
def _vote(decoder: Decoder) -> Step:
    decoder.require("sync")
    verdicts: dict[str, Function] = {
        "ballot": lambda ayes, voters: ayes.astype(np.uint32),
        "any": lambda ayes, voters: ayes != 0,
        "all": lambda ayes, voters: ayes == voters,
        "uni": lambda ayes, voters: (ayes == 0) | (ayes == voters),
    }
    verdict = verdicts[decoder.require(*verdicts)]
    write, vote = decoder.writer(decoder.operands[0]), decoder.reader(decoder.operands[1], PREDICATE)
    members = _members(decoder, decoder.operands[2])

    def step(threads: Threads) -> None:
        voters = members(threads) & _present(threads)
        write(threads, verdict(_ballot(threads, vote(threads)) & voters, voters))

    return step


@RULES.decodes("redux")
def _reduce_warp(decoder: Decoder) -> Step:
    decoder.require("sync")
    ufuncs: dict[str, np.ufunc] = {"add": np.add, "min": np.minimum, "max": np.maximum}
    ufuncs |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
    ufunc = ufuncs[decoder.require(*ufuncs)]
    if decoder.dtype.kind == "f":
        raise decoder.unsupported("type")
    write, value = decoder.writer(decoder.operands[0]), decoder.reader(decoder.operands[1], decoder.dtype)
    members = _members(decoder, decoder.operands[2])

    def step(threads: Threads) -> None:
        teams = threads.ids // WARP << WARP | members(threads)
        order = np.argsort(teams, kind="stable")
        result = np.empty(teams.size, decoder.dtype)
        result[order] = _over_runs(ufunc, threads.spread(value(threads))[order], teams[order])
        write(threads, result)

    return step


@RULES.decodes("activemask")
def _active_mask(decoder: Decoder) -> Step:
    write = decoder.writer(decoder.operands[0])
    return lambda threads: write(threads, _present(threads).astype(np.uint32))


@RULES.decodes("trap")
def _trap(decoder: Decoder) -> Step:
    def trap(threads: Threads) -> None:
        raise threads.fault("trap")

    return trap
