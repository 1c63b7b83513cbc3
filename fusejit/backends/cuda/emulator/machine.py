"""The emulated device: checks a launch, lays out its memory and runs it batch by batch."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import DTypeLike

from .allocations import Allocations, address_of
from .grid import WARP, Array, Extents, Fault, Grid, round_up
from .memory import ALIGNMENT, WIDEST_ACCESS, AddressWindow, DeviceMemory, MemoryRegion, argument_origin
from .program import PtxProgram
from .races import Clock, RaceDetector
from .scheduler import Scheduler
from .syntax import PtxKernel, PtxVariable, Register
from .threads import Threads
from .traffic import Traffic

Argument = Array | np.generic

MAX_PARAMETER_BYTES = 4096
MAX_STATIC_SHARED_BYTES = 48 * 1024
# What a block may have once its kernel opts in to large dynamic shared memory, by architecture.
MAX_SHARED_KIB = {
    70: 96,
    75: 64,
    80: 163,
    86: 99,
    87: 163,
    89: 99,
    90: 227,
    100: 227,
    103: 227,
    120: 99,
    121: 99,
}

# Enough lanes to hide the cost of a NumPy call, and few enough to stay in the host's cache.
BATCH_THREADS = 1 << 15
BATCH_PRIVATE_BYTES = 1 << 24


class Machine:
    """A GPU whose global memory is the host's. `traffic` sums all launches since `reset_traffic`."""

    def __init__(self) -> None:
        self.traffic = Traffic()
        self._allocations = Allocations()

    def reset_traffic(self) -> None:
        self.traffic = Traffic()

    def empty(self, shape: int | Sequence[int], dtype: DTypeLike) -> Array:
        """Allocate as a GPU would: aligned to 256 bytes, and not to be read before it is written."""
        return self._allocations.empty(shape, dtype)

    def mark_initialised(self, array: Array) -> None:
        """Record that host code has written every element of `array`."""
        flags = self._allocations.flags_of(array)
        if flags is not None:
            flags[...] = True

    def require_initialised(self, array: Array) -> None:
        flags = self._allocations.flags_of(array)
        if flags is not None and not flags.all():
            unwritten = ~flags.all(axis=-1)
            first = tuple(int(index) for index in np.unravel_index(unwritten.argmax(), array.shape))
            raise Fault(
                f"uninitialised result: {unwritten.sum()} of {array.size} elements, the first at {first}"
            )

    def launch(
        self,
        program: PtxProgram,
        grid: Extents,
        block: Extents,
        args: Sequence[Argument],
        shared_bytes: int = 0,
    ) -> Traffic:
        """Run a kernel. A NumPy scalar is passed by value, and an array as a pointer to its first element."""
        kernel, shape = program.kernel, Grid(grid, block, shared_bytes)
        _check_limits(kernel, shape)
        _check_arguments(kernel, args)
        clock = Clock(shape)
        memory = DeviceMemory(shape, clock)
        windows, pointers = self._map_arguments(args, clock)
        parameters = _parameter_registers(
            kernel, [pointers.get(index, arg) for index, arg in enumerate(args)]
        )
        private = [variable for variable in kernel.variables if variable.space in ("shared", "local")]
        windows += [_map_table(variable) for variable in kernel.variables if variable not in private]

        lanes_per_warp = np.minimum(shape.block_size - np.arange(0, shape.stride, WARP), WARP)
        alive = np.tile((1 << lanes_per_warp) - 1, shape.blocks)
        private_bytes = sum(_pitch(v, shared_bytes) * _copies(v, shape) for v in private)
        batch = max(1, min(BATCH_THREADS // shape.stride, BATCH_PRIVATE_BYTES // max(private_bytes, 1)))
        with np.errstate(all="ignore"):
            for first in range(0, shape.blocks, batch):
                blocks = min(batch, shape.blocks - first)
                fresh = {v.address: _map_private(v, blocks, clock) for v in private}
                memory.map([*windows, *fresh.values()], first * shape.stride)
                threads = Threads(np.arange(first * shape.stride, (first + blocks) * shape.stride), memory)
                threads.update(parameters)
                Scheduler(threads, alive).run(program.entry)
        traffic = memory.traffic()
        self.traffic += traffic
        return traffic

    def _map_arguments(
        self, args: Sequence[Argument], clock: Clock
    ) -> tuple[list[AddressWindow], dict[int, np.uint64]]:
        """Give each array a window, and return these with each array's pointer by position."""
        arrays = {index: arg for index, arg in enumerate(args) if isinstance(arg, np.ndarray)}
        bounds = {
            i: byte_bounds(array) if array.size else (address_of(array),) * 2 for i, array in arrays.items()
        }
        windows, pointers = [], {}
        for low, high, members in _overlapping(bounds):
            base, size = low - low % ALIGNMENT, round_up(low % ALIGNMENT + high - low, ALIGNMENT)
            # The padding may belong to someone else, but no window reaches it.
            data = np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(base)), np.uint8)
            flags = self._allocations.flags_from(base)
            writable = any(arrays[index].flags.writeable for index in members)
            races = RaceDetector("global", size, clock) if writable else None
            region = MemoryRegion(data, None if flags is None else flags[:size], races)
            for index in members:
                origin, array = argument_origin(index), arrays[index]
                start, end = (origin + bound - base for bound in bounds[index])
                name = f"argument {index} in global memory"
                windows.append(
                    AddressWindow(
                        name, "global", region, origin, start, end, array.flags.writeable, is_argument=True
                    )
                )
                pointers[index] = np.uint64(origin + address_of(array) - base)
        return windows, pointers


def _overlapping(bounds: dict[int, tuple[int, int]]) -> list[tuple[int, int, list[int]]]:
    """Merge byte ranges that overlap, and list the keys of those in each."""
    merged: list[tuple[int, int, list[int]]] = []
    for key, (low, high) in sorted(bounds.items(), key=lambda item: item[1]):
        if merged and low < merged[-1][1]:
            start, end, members = merged.pop()
            merged.append((start, max(end, high), [*members, key]))
        else:
            merged.append((low, high, [key]))
    return merged


def _map_table(variable: PtxVariable) -> AddressWindow:
    """Map a module's variable, read-only: compilers make them for tables of constants."""
    offset = variable.address % ALIGNMENT
    data = np.zeros(_pitch(variable, 0), np.uint8)
    data[offset : offset + len(variable.contents)] = np.frombuffer(variable.contents, np.uint8)
    return _window(variable, 0, MemoryRegion(data, None, None), writable=False)


def _map_private(variable: PtxVariable, blocks: int, clock: Clock) -> AddressWindow:
    shared_bytes = clock.grid.shared_bytes
    pitch = _pitch(variable, shared_bytes)
    size = pitch * blocks * _copies(variable, clock.grid)
    races = RaceDetector("shared", size, clock) if variable.space == "shared" else None
    return _window(
        variable,
        shared_bytes,
        MemoryRegion(np.zeros(size, np.uint8), np.zeros(size, bool), races),
        pitch=pitch,
    )


def _window(variable: PtxVariable, shared_bytes: int, region: MemoryRegion, **options: Any) -> AddressWindow:
    start, name = variable.address, f"{variable.name} in {variable.space} memory"
    end = start + (shared_bytes if variable.size is None else variable.size)
    return AddressWindow(name, variable.space, region, start - start % ALIGNMENT, start, end, **options)


def _pitch(variable: PtxVariable, shared_bytes: int) -> int:
    size = shared_bytes if variable.size is None else variable.size
    return round_up(variable.address % ALIGNMENT + size, WIDEST_ACCESS)


def _copies(variable: PtxVariable, grid: Grid) -> int:
    """How many copies of a shared or local variable a block has."""
    return grid.stride if variable.space == "local" else 1


def _parameter_registers(kernel: PtxKernel, values: Sequence[Argument]) -> dict[Register, Array]:
    registers: dict[Register, Array] = {}
    for parameter, value in zip(kernel.parameters, values, strict=True):
        words = np.frombuffer(value.tobytes().ljust(8 * len(parameter.words), b"\0"), np.uint64)
        registers.update(zip(parameter.words, words.reshape(-1, 1), strict=True))
    return registers


def _check_arguments(kernel: PtxKernel, args: Sequence[object]) -> None:
    if len(args) != len(kernel.parameters):
        raise Fault(f"wrong argument count: the kernel takes {len(kernel.parameters)}, not {len(args)}")
    for index, (parameter, arg) in enumerate(zip(kernel.parameters, args, strict=True)):
        if not isinstance(arg, np.ndarray | np.generic):
            raise Fault(
                f"argument {index} is a {type(arg).__name__}, which has no width: pass a NumPy scalar"
            )
        kind, size = ("a pointer", 8) if isinstance(arg, np.ndarray) else (arg.dtype, arg.itemsize)
        if size != parameter.size:
            raise Fault(
                f"wrong argument width: argument {index} is {kind}, of {size} bytes, not {parameter.size}"
            )


def _check_limits(kernel: PtxKernel, grid: Grid) -> None:
    if kernel.max_threads is not None and grid.block_size > kernel.max_threads:
        raise Fault(
            f"a block of {grid.block_size} threads exceeds the kernel's .maxntid {kernel.max_threads}"
        )
    if kernel.required_block not in (None, grid.block_shape):
        raise Fault(f"block {grid.block_shape} is not the kernel's .reqntid {kernel.required_block}")
    parameter_bytes = 0
    for parameter in kernel.parameters:
        parameter_bytes = round_up(parameter_bytes, parameter.alignment) + parameter.size
    if parameter_bytes > MAX_PARAMETER_BYTES:
        raise Fault(f"{parameter_bytes} bytes of parameters exceed the limit of {MAX_PARAMETER_BYTES}")
    static = sum(variable.size or 0 for variable in kernel.variables if variable.space == "shared")
    if static > MAX_STATIC_SHARED_BYTES:
        raise Fault(f"{static} bytes of static shared memory exceed the limit of {MAX_STATIC_SHARED_BYTES}")
    available = 1024 * MAX_SHARED_KIB.get(kernel.architecture, 48) - static
    if not 0 <= grid.shared_bytes <= available:
        raise Fault(f"{grid.shared_bytes} bytes of dynamic shared memory: the limit is {available}")
