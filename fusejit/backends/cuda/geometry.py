"""How a kernel's loops are laid over blocks, threads and lanes. It depends on sizes, not on the device."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from fusejit.backends.cuda.strips import Columns, shared_columns
from fusejit.lowering.kernel import Code, Kernel, Launch, Linear, Param

WARP = 32
THREADS = 256
MOST_THREADS = 1024
ACCESS_BYTES = 16
SHARED_BYTES = 48 << 10  # that a kernel may declare, on every GPU
TILE_RUN, TILE_THREADS = 4, 8  # across a transposed operand, a warp covers 8 x 4 threads of 4 x 4 elements
STRIP = 4  # rows of a stencil that a thread takes

# Enough blocks to fill any current GPU several times over.
ENOUGH_BLOCKS = 1024
# Indices below this fit 32 bits, with room for the lanes that run past the end.
NARROW_REACH = 2**30
MOST_BLOCKS = 2**31 - 1
# Below this a launch takes as long as its work, so one general kernel serves every size.
SMALL = 1 << 16
# A thread adds at most this many terms in turn, which keeps sums accurate.
MOST_PASSES = 128
# The figures from here on were tuned on an H200.
# Registers that a thread may spend on the elements that it holds.
DATA_REGISTERS = 48
MAP_THREADS = 128
MAP_BYTES = 16  # that a thread of an elementwise kernel has in flight
ROWS_PER_PARTIAL = 32
MOST_UNROLL = 4
ROW_LANES = 16
ROW_BLOCK = 64  # threads, where one row needs fewer
LOOP_UNROLL = 2  # more spends registers, and so threads, on a sweep that is not held in them
HEAVY = 150  # the cost beyond which a kernel waits for arithmetic, not memory


class BufferAccess(NamedTuple):
    buffer: int
    address: Linear


@dataclass(frozen=True)
class Geometry:
    """All that, beside the kernel, shapes the source.

    A block is `row_threads` x `sweep_threads`. A thread takes `unroll` runs of `run` adjacent elements.
    """

    run: int
    unroll: int
    row_threads: int
    sweep_threads: int = 1
    aligned: frozenset[BufferAccess] = frozenset()  # one instruction moves a whole run of these
    ragged: bool = False  # the last run may be partial
    resident: bool = False  # a row fits its threads' registers, so it is read once and nothing loops
    snug: bool = False  # and fills them exactly, so no lane needs a mask
    split: bool = False  # blocks share a row: each sweep is a launch, and leaves partial results
    tile_axis: int | None = None  # the unrolled runs lie along this axis, which a transposed operand follows
    wide_index: bool = False
    columns: Columns = ()  # if it has any, a thread takes a strip and not runs

    @property
    def lanes(self) -> int:
        return STRIP if self.columns else self.run * self.unroll

    @property
    def threads(self) -> int:
        return self.row_threads * self.sweep_threads


class LaunchPlan(NamedTuple):
    geometry: Geometry
    numbers: dict[str, int]  # launch arguments by name
    phases: list[tuple[int, dict[str, int]]]  # each launch's blocks, and the arguments that are its own
    workspace_bytes: int = 0


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_above(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def power_below(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def accesses(kernel: Kernel) -> list[BufferAccess]:
    """Those that vary along the vector axis."""
    loads = [BufferAccess(i.detail, i.linear) for i in kernel.code if i.code is Code.LOAD and i.linear]
    every = dict.fromkeys(loads + [BufferAccess(store.buffer, store.address) for store in kernel.stores])
    return [a for a in every if kernel.axes_of(term for term, _ in a.address.terms) & kernel.vector_axes]


def is_aligned(launch: Launch, access: BufferAccess, axis: int | None, run: int) -> bool:
    kernel, address = launch.kernel, access.address
    others = [(term, size) for term, size in address.terms if term != axis]
    # Each block's copy of a sum across rows starts a whole row after the last.
    is_copied = any(store.buffer == access.buffer and store.mode == "across" for store in kernel.stores)
    return (
        address.stride(axis) == 1
        and not (is_copied and launch.row_length % run)
        and (launch.size(address.base) + address.shift) % run == 0
        and all(launch.size(size) % run == 0 for _, size in others)
        and not kernel.axes_of(term for term, _ in others) & 1 << (axis or 0)
    )


def choose_run(launch: Launch, may_vectorise: bool) -> tuple[int, frozenset[BufferAccess]]:
    kernel = launch.kernel
    varying = accesses(kernel)
    if not varying or not may_vectorise or kernel.steps or kernel.scatters:
        return 1, frozenset()
    run = min(ACCESS_BYTES // max(kernel.buffers[access.buffer].dtype.itemsize for access in varying), 16)
    aligned = frozenset(access for access in varying if is_aligned(launch, access, kernel.vector, run))
    stores_aligned = any(kernel.buffers[access.buffer].written for access in aligned)
    is_worth_it = 2 * len(aligned) > len(varying) or (stores_aligned and 4 * len(aligned) >= len(varying))
    return (run, aligned) if is_worth_it else (1, frozenset())


def plan(launch: Launch, may_vectorise: bool = True, partial_rows: int | None = None) -> LaunchPlan:
    """`may_vectorise`: the pointers are aligned. `partial_rows`: the copies that a sum across rows writes."""
    kernel = launch.kernel
    length = 1 if kernel.vector is None else launch.sizes[kernel.vector]
    is_small = launch.rows * launch.row_length < SMALL
    # In small problems only whole-array runs are vectorised: a row's length would decide their alignment.
    run, aligned = choose_run(launch, may_vectorise and not (is_small and kernel.rank > 1))
    # Strips ask for fewer sectors, but where whole runs are stored, runs take fewer instructions.
    if columns := () if is_small or (run > 1 and not kernel.swept) else stencil_columns(launch):
        run, aligned = 1, frozenset()
    runs = ceil_div(length, run)
    geometry = Geometry(run, 1, THREADS, aligned=aligned, ragged=run > 1 and (is_small or length % run > 0))
    geometry = replace(geometry, wide_index=max(launch.reach, launch.rows, launch.row_length) >= NARROW_REACH)
    numbers = {f"size{k}": size for k, size in enumerate(launch.sizes)} | {"runs": runs}
    numbers["row_items"] = launch.rows if kernel.lanes_in_row else launch.rows // length * runs
    numbers["sweep_items"] = launch.row_length // length * runs if kernel.lanes_in_row else launch.row_length
    if columns:
        return in_strips(launch, geometry, numbers, columns)
    if kernel.steps:
        geometry = replace(geometry, row_threads=WARP * 2)
        return LaunchPlan(geometry, numbers, [(ceil_div(launch.rows, geometry.threads), {})])
    if not kernel.swept:
        return plan_tiles(launch, geometry, numbers, may_vectorise) or plan_map(
            launch, geometry, numbers, is_small
        )
    geometry = (along_rows if kernel.lanes_in_row else across_rows)(launch, geometry, numbers, is_small)
    fills = numbers["sweep_items"] == geometry.sweep_threads * geometry.unroll
    geometry = replace(geometry, snug=geometry.resident and fills and not geometry.ragged and not is_small)
    blocks = numbers["row_blocks"] = ceil_div(numbers["row_items"], geometry.row_threads)
    if kernel.sums_across:
        wanted = (
            partial_rows or ceil_div(max(launch.rows // ROWS_PER_PARTIAL, min(launch.rows, 512)), WARP) * WARP
        )
        numbers["partial_rows"] = wanted
        return LaunchPlan(geometry, numbers, [(wanted // geometry.row_threads, {})])
    return plan_splits(launch, geometry, numbers, blocks)


def plan_map(launch: Launch, geometry: Geometry, numbers: dict[str, int], is_small: bool) -> LaunchPlan:
    kernel = launch.kernel
    read = [kernel.buffers[a.buffer] for a in accesses(kernel) if not kernel.buffers[a.buffer].written]
    in_flight = geometry.run * max(sum(buffer.dtype.itemsize for buffer in read), 4)
    geometry = replace(geometry, row_threads=MAP_THREADS)
    if not is_small and launch.cost <= HEAVY:
        geometry = replace(geometry, unroll=min(power_below(MAP_BYTES // in_flight), MOST_UNROLL))
    return LaunchPlan(
        geometry, numbers, [(ceil_div(numbers["row_items"], MAP_THREADS * geometry.unroll), {})]
    )


def stencil_columns(launch: Launch) -> Columns:
    kernel, down = launch.kernel, launch.kernel.rank - 2
    axes = kernel.swept if kernel.lanes_in_row else 0 if kernel.swept else kernel.parallel
    if axes < 2 or kernel.scatters or kernel.steps or kernel.sums_across or launch.cost > 4 * HEAVY:
        return ()
    is_wide = min(launch.sizes[down : kernel.rank]) >= WARP and launch.row_length not in range(2, SMALL)
    return shared_columns(launch, down) if is_wide else ()


def in_strips(launch: Launch, geometry: Geometry, numbers: dict[str, int], columns: Columns) -> LaunchPlan:
    kernel, height = launch.kernel, launch.sizes[launch.kernel.rank - 2]
    items, numbers["strips"] = "sweep_items" if kernel.swept else "row_items", ceil_div(height, STRIP)
    numbers[items] = numbers[items] // height * numbers["strips"]
    if not kernel.swept:
        geometry = replace(geometry, columns=columns, row_threads=MAP_THREADS)
        return LaunchPlan(geometry, numbers, [(ceil_div(numbers[items], MAP_THREADS), {})])
    numbers["row_blocks"] = launch.rows
    geometry = replace(geometry, columns=columns, row_threads=1, sweep_threads=THREADS)
    return plan_splits(launch, geometry, numbers, launch.rows)


def plan_tiles(
    launch: Launch, geometry: Geometry, numbers: dict[str, int], may_vectorise: bool
) -> LaunchPlan | None:
    """A thread takes a small square, so that an operand is read in runs whichever way it lies."""
    kernel = launch.kernel
    crosswise = [a for a in accesses(kernel) if isinstance(a.address.stride(kernel.vector), Param)]
    axis = next(
        (term for a in crosswise for term, size in a.address.terms if size == 1 and term < kernel.rank), None
    )
    if axis is None or kernel.vector is None or kernel.scatters or launch.cost > 4 * HEAVY:
        return None
    height, width = launch.sizes[axis], launch.sizes[kernel.vector]
    if min(height, width) < WARP:
        return None
    run = min(ACCESS_BYTES // max(buffer.dtype.itemsize for buffer in kernel.buffers), TILE_RUN)
    is_even = may_vectorise and height % run == width % run == 0
    aligned = [
        a
        for a in accesses(kernel)
        if is_even and is_aligned(launch, a, axis if a in crosswise else kernel.vector, run)
    ]
    if not aligned:
        run = 1
    geometry = replace(
        geometry,
        run=run,
        unroll=max(run, 1 if aligned else TILE_RUN),
        aligned=frozenset(aligned),
        ragged=False,
        tile_axis=axis,
    )
    numbers["tiles_across"] = ceil_div(width, TILE_THREADS * run)
    numbers["tiles_down"] = ceil_div(height, THREADS // TILE_THREADS * geometry.unroll)
    blocks = launch.rows // (height * width) * numbers["tiles_across"] * numbers["tiles_down"]
    return LaunchPlan(geometry, numbers, [(blocks, {})])


def registers_an_element(kernel: Kernel, own_data_only: bool = False) -> int:
    """For what a thread holds of each element throughout a row."""
    loads = [
        instruction.dtype
        for number, instruction in enumerate(kernel.code)
        if instruction.code is Code.LOAD
        and kernel.dependence[number] & kernel.swept_axes
        and (kernel.dependence[number] & kernel.row_axes or not own_data_only)
    ]
    sums = [kernel.code[store.value].dtype for store in kernel.stores if store.mode == "across"]
    return max(sum(ceil_div(dtype.itemsize, 4) for dtype in loads + sums), 1)


def along_rows(launch: Launch, geometry: Geometry, numbers: dict[str, int], is_small: bool) -> Geometry:
    """By length, a row gets a thread, part of a warp, a warp or a block."""
    kernel, items = launch.kernel, power_above(numbers["sweep_items"])
    # Column sums cost each thread of a row the same, so fewer and fuller threads do better.
    registers = DATA_REGISTERS * (2 if kernel.sums_across else 1)
    lanes = min(
        power_below(registers // registers_an_element(kernel)),
        ROW_LANES if launch.cost <= HEAVY else ROW_LANES // 2,
    )
    unroll = min(max(lanes // geometry.run, 1), 8)
    if is_small and not kernel.sums_across:
        threads = THREADS if kernel.parallel == 0 or items > 16 * THREADS else WARP
        return replace(geometry, sweep_threads=threads, row_threads=THREADS // threads)
    # Neighbouring threads read neighbouring runs, so short rows spread over threads before they unroll.
    threads = min(max(items // unroll, min(items, 8)), MOST_THREADS)
    held = items // threads * geometry.run * registers_an_element(kernel, own_data_only=True)
    is_reread = len(kernel.sweeps) > 1 and launch.rows >= 64 and held <= 32
    if kernel.sums_across or is_reread or items <= THREADS * unroll:
        row_threads = min(max(ROW_BLOCK // threads, 1), WARP)
        return replace(
            geometry, unroll=items // threads, sweep_threads=threads, row_threads=row_threads, resident=True
        )
    # Several totals, each with a long computation behind it, have enough in flight in one run.
    most = 1 if geometry.run > 1 and len(kernel.reductions) > 2 and launch.cost > HEAVY // 2 else LOOP_UNROLL
    return replace(geometry, unroll=min(unroll, most), sweep_threads=THREADS, row_threads=1)


def across_rows(launch: Launch, geometry: Geometry, numbers: dict[str, int], is_small: bool) -> Geometry:
    """Neighbouring threads take neighbouring rows, which are adjacent in memory."""
    if is_small:
        geometry = replace(geometry, row_threads=WARP, sweep_threads=THREADS // WARP)
        return within_shared_memory(launch.kernel, geometry)
    items, length = numbers["row_items"], numbers["sweep_items"]
    unroll = min(
        max(power_below(DATA_REGISTERS // registers_an_element(launch.kernel)) // geometry.run, 1), 4
    )
    side = WARP if items >= ENOUGH_BLOCKS * 8 or geometry.run == 1 else 8
    sweep_threads = min(THREADS // min(power_above(items), side), power_above(ceil_div(length, unroll)))
    geometry = replace(
        geometry, unroll=unroll, sweep_threads=sweep_threads, row_threads=THREADS // sweep_threads
    )
    geometry = within_shared_memory(launch.kernel, geometry)
    return replace(geometry, resident=length <= geometry.sweep_threads * unroll)


def shared_bytes(kernel: Kernel, geometry: Geometry) -> int:
    """The warps that share a row leave their totals there."""
    in_warp = WARP if kernel.lanes_in_row else max(WARP // geometry.row_threads, 1)
    warps = geometry.sweep_threads // in_warp
    slots = warps * geometry.row_threads * (1 if kernel.lanes_in_row else geometry.run)
    return slots * sum(kernel.code[r].dtype.itemsize for r in kernel.reductions) if warps > 1 else 0


def within_shared_memory(kernel: Kernel, geometry: Geometry) -> Geometry:
    """With many reductions, fewer warps share a row. One warp needs no shared memory."""
    while shared_bytes(kernel, geometry) > SHARED_BYTES:
        geometry = replace(geometry, sweep_threads=geometry.sweep_threads // 2)
    return geometry


def plan_splits(launch: Launch, geometry: Geometry, numbers: dict[str, int], blocks: int) -> LaunchPlan:
    kernel, step = launch.kernel, geometry.sweep_threads * geometry.unroll
    passes = ceil_div(numbers["sweep_items"], step)
    splits = max(min(ENOUGH_BLOCKS // blocks, passes // 4), ceil_div(passes, MOST_PASSES * 2))
    if geometry.resident or splits <= 1 or launch.rows * launch.row_length < SMALL:
        return LaunchPlan(geometry, numbers, [(blocks, {})])
    numbers["share"] = ceil_div(passes, splits) * step
    splits = numbers["splits"] = ceil_div(numbers["sweep_items"], numbers["share"])
    phases = [(blocks * splits, {"phase": k, "parts": splits}) for k in range(len(kernel.sweeps))]
    if kernel.row_stores:
        phases.append((blocks, {"phase": len(kernel.sweeps), "parts": 1}))
    return LaunchPlan(
        replace(geometry, split=True),
        numbers,
        phases,
        8 * max(len(kernel.reductions), 1) * splits * numbers["row_items"] * geometry.run,
    )
