"""How a CPU kernel's loops are cut into tasks. The cuts depend on sizes alone, and so do the results."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from fusejit.lowering.arithmetic import lane_dtype
from fusejit.lowering.kernel import Code, Kernel, Launch, Param
from fusejit.ops.pointwise import DIVISION, ELEMENTWISE

# Work is counted as elements times their cost. One task is some microseconds.
TASK_WORK = 1 << 17
THREADED_WORK = 1 << 19
MOST_TASKS = 256
# A row is split between tasks only if there are too few rows to go round.
ENOUGH_ROWS = 16
SMALLEST_SPLIT = 1 << 13
# Cuts along the vector axis fall on whole cache lines and whole unrolled steps.
GRAIN = 256
# Across rows, this many of them keep their running values in the first-level cache at once.
TILE = 1024
TRANSPOSED_TILE, TURNED_ROWS = 128, 64
MOST_TURNED = 4
SHORT_ROW, BATCH = 64, 16
STREAMED_BYTES = 12 << 20
KEPT_BYTES = 1 << 17  # of scratch memory
# A task of this much work may take a good part of a second, so it polls for signals between stretches.
LONG_TASK_WORK = 1 << 28
STRETCH_WORK = 1 << 22


@dataclass(frozen=True)
class Variant:
    """What, beside the kernel, changes the machine code."""

    split: bool  # each sweep is a phase of its own, whose tasks leave partial results in a workspace
    kept: tuple[int, ...] = ()  # values stored in one sweep of a row and reloaded in a later one
    short: bool = False  # rows of a few vectors: masked throughout, and swept a batch at a time
    turned: tuple[int, ...] = ()  # loads of transposed operands, which go through a tile in scratch memory
    streaming: bool = False  # the results are too large for the caches, and are written past them
    polls: bool = False  # its loops run in stretches, and stop if a signal handler has raised


class Cuts(NamedTuple):
    """A task takes a chunk of each: the outer parallel axes, the outer swept axes, and the vector axis."""

    row_chunk: int
    sweep_chunk: int
    lane_chunk: int
    sweep_count: int
    lane_count: int


@dataclass(frozen=True)
class Schedule:
    variant: Variant
    cuts: Cuts
    phases: tuple[int, ...]  # tasks in each
    threaded: bool
    row_blocks: int
    workspace_bytes: int
    work: int


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def schedule(launch: Launch) -> Schedule:
    kernel = launch.kernel
    lanes = 1 if kernel.vector is None else launch.sizes[kernel.vector]
    rows = launch.rows // (1 if kernel.lanes_in_row else lanes)
    steps = launch.row_length // (lanes if kernel.lanes_in_row else 1)
    # Each pass of the innermost loop costs a whole vector, however short it is.
    elements = rows * steps * max(lanes, 16)
    target = max(TASK_WORK // max(launch.cost, 1), ceil_div(elements, MOST_TASKS))
    if kernel.scatters:  # writes that may meet are in one task, and so in order
        target = elements if kernel.rows_meet else max(target, lanes)

    sweep_chunk, lane_chunk = steps, lanes
    if not kernel.lanes_in_row:
        lane_chunk = chunk_of_lanes(launch, lanes, rows, target)
    blocks = rows * ceil_div(lanes, lane_chunk)
    if kernel.swept and not kernel.steps and not kernel.sums_across and blocks < ENOUGH_ROWS:
        share = max(target, SMALLEST_SPLIT)
        if kernel.lanes_in_row and lanes >= 2 * share:
            sweep_chunk, lane_chunk = 1, ceil_div(share, GRAIN) * GRAIN
        elif steps * lane_chunk >= 2 * share:
            # Every task of a later phase folds all the partial results again.
            sweep_chunk = max(
                ceil_div(share, lane_chunk), 1 if kernel.lanes_in_row else 2 * math.isqrt(steps)
            )
    row_chunk = max(target // (sweep_chunk * max(lane_chunk, 16)), 1)
    if not kernel.swept and reads_crosswise(kernel):
        row_chunk = ceil_div(row_chunk, TURNED_ROWS) * TURNED_ROWS
    if kernel.sums_across:
        row_chunk = max(row_chunk, min(ceil_div(rows, 16), 256))

    cuts = Cuts(row_chunk, sweep_chunk, lane_chunk, ceil_div(steps, sweep_chunk), ceil_div(lanes, lane_chunk))
    row_blocks = ceil_div(rows, row_chunk)
    tasks = row_blocks * cuts.sweep_count * cuts.lane_count
    splits = cuts.sweep_count * (cuts.lane_count if kernel.lanes_in_row else 1)
    work = elements * max(launch.cost, 1)
    threaded = tasks > 1 and work >= THREADED_WORK and not kernel.rows_meet
    polls = min(row_chunk, rows) * sweep_chunk * max(lane_chunk, 16) * max(launch.cost, 1) >= LONG_TASK_WORK
    if splits == 1:
        variant = replace(unsplit_variant(launch), polls=polls)
        return Schedule(variant, cuts, (tasks,), threaded, row_blocks, 0, work)
    phases = (tasks,) * len(kernel.sweeps) + ((tasks // splits,) if kernel.row_stores else ())
    workspace = 8 * len(kernel.reductions) * splits * launch.rows
    variant = Variant(True, streaming=streams(launch), polls=polls)
    return Schedule(variant, cuts, phases, threaded, row_blocks, workspace, work)


def unsplit_variant(launch: Launch) -> Variant:
    kernel, kept, turned = launch.kernel, kept_between_sweeps(launch), turned_loads(launch)
    has_rows = kernel.vector is not None and 0 < kernel.vector == kernel.rank - 1 and kernel.swept <= 1
    if has_rows and launch.sizes[kernel.rank - 1] < SHORT_ROW and not kernel.interior and not turned:
        return Variant(False, kept if kept_row_length(kernel, kept) >= BATCH * SHORT_ROW else (), short=True)
    return Variant(False, kept, turned=turned, streaming=streams(launch))


def turned_loads(launch: Launch) -> tuple[int, ...]:
    kernel = launch.kernel
    if (
        kernel.swept
        or kernel.scatters
        or kernel.parallel < 2
        or min(launch.sizes[kernel.rank - 2 : kernel.rank]) < 8
    ):
        return ()
    return tuple(
        number
        for number, (code, dtype, guards, _, address) in enumerate(kernel.code)
        if code is Code.LOAD and address and dtype.itemsize >= 4 and not guards
        if isinstance(address.stride(kernel.vector), Param) and address.stride(kernel.parallel - 2) == 1
        if all(term < kernel.rank for term, _ in address.terms)
    )[:MOST_TURNED]


def streams(launch: Launch) -> bool:
    """An ordinary store first reads its cache line from memory, which is a third of a copy's traffic."""
    kernel = launch.kernel
    stores = kernel.swept_stores if kernel.swept else kernel.stores
    itemsizes = sum(kernel.buffers[store.buffer].dtype.itemsize for store in stores if store.mode == "set")
    return itemsizes * launch.rows * launch.row_length >= STREAMED_BYTES and not kernel.scatters


def chunk_of_lanes(launch: Launch, lanes: int, rows: int, target: int) -> int:
    kernel = launch.kernel
    if kernel.steps:
        # Independent recurrences are the only parallelism there is, so even a few are shared out.
        return min(lanes, ceil_div(lanes, 8 * 64) * 64, tile_length(kernel))
    if kernel.swept:
        return min(lanes, tile_length(kernel))
    if rows > 1 and not kernel.scatters and reads_crosswise(kernel):
        return min(lanes, TRANSPOSED_TILE)
    return lanes if lanes < 2 * target else ceil_div(target, GRAIN) * GRAIN


def tile_length(kernel: Kernel) -> int:
    """How many rows' running values are held at once."""
    return TILE if len(kernel.code) <= 64 and not kernel.steps else TILE // 8


def reads_crosswise(kernel: Kernel) -> bool:
    """Whether some access runs along the next loop out: short runs of lanes then reuse its cache lines."""
    addresses = [i.linear for i in kernel.code if i.code is Code.LOAD and i.linear]
    addresses += [store.address for store in kernel.stores]
    return any(isinstance(address.stride(kernel.vector), Param) for address in addresses)


def kept_between_sweeps(launch: Launch) -> tuple[int, ...]:
    kernel = launch.kernel
    if not kernel.lanes_in_row or kernel.swept > 1:
        return ()
    kept: list[int] = []
    computed: set[int] = set()
    for sweep in kernel.sweeps:
        wanted = kernel.sweep_reads(sweep)
        needed = set(wanted)
        for number in reversed(kernel.cone(wanted, kept)):
            if number not in needed or not kernel.dependence[number] & kernel.vector_axes:
                continue
            if number in computed and recomputing_cost(kernel, number, kept) >= DIVISION:
                kept.append(number)
            else:
                needed.update(kernel.code[number].reads)
        computed |= needed
    fits = launch.row_length <= kept_row_length(kernel, kept)
    return tuple(kept) if fits else ()


def recomputing_cost(kernel: Kernel, number: int, kept: list[int]) -> int:
    varying = [
        kernel.code[k] for k in kernel.cone([number], kept) if kernel.dependence[k] & kernel.vector_axes
    ]
    calls = sum(ELEMENTWISE[i.detail].cost for i in varying if i.code is Code.CALL)
    return calls + DIVISION * sum(i.code is Code.POWER and i.detail != 2 for i in varying)


def kept_row_length(kernel: Kernel, kept: list[int] | tuple[int, ...]) -> int:
    """The longest row whose kept values fit in scratch memory."""
    return KEPT_BYTES // max(sum(lane_dtype(kernel.code[number].dtype).itemsize for number in kept), 1)
