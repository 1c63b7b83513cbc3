"""Launches as plain data, shared by the GPU and the emulator, which differ only in starting a kernel."""

from __future__ import annotations

import functools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusejit.backends.cuda import compiler
from fusejit.backends.cuda.codegen import generate
from fusejit.backends.cuda.compiler import Capability, CudaSource, Start
from fusejit.backends.cuda.geometry import (
    ACCESS_BYTES,
    MOST_BLOCKS,
    SHARED_BYTES,
    Geometry,
    LaunchPlan,
    plan,
    shared_bytes,
)
from fusejit.backends.cuda.loop_launch import CudaNestLaunch
from fusejit.backends.device import Device, NestHost, Scheduled
from fusejit.errors import TraceError
from fusejit.ir import Array, Type
from fusejit.lowering.arithmetic import memory_dtype
from fusejit.lowering.kernel import Kernel, Launch
from fusejit.nests.nest import LoopNest

REFERENCE_CAPABILITY = (9, 0)

# start, its threads in all and in a block, how many buffers it takes, and the numbers that follow them
Prepared: TypeAlias = tuple[Start, int, int, int, tuple[object, ...]]


class CudaDevice(Device):
    address: Callable[[Array], int]  # of an array's first element

    @abstractmethod
    def starter(self, source: CudaSource, cause: str) -> Start: ...

    def packed(self, number: np.generic) -> object:
        """An argument that many launches take, in the form that starts them soonest."""
        return number

    def capability(self) -> Capability:
        return REFERENCE_CAPABILITY

    def schedule(self, launch: Launch) -> Scheduled:
        return CudaLaunch(self, launch)

    def schedule_nest(
        self, op: LoopNest, host: NestHost, fastmath: bool, spare: Mapping[int, Type]
    ) -> Scheduled:
        return CudaNestLaunch(op, self, host, self.starter, self.packed, self.capability(), fastmath)


@functools.lru_cache(maxsize=1024)
def source_of(kernel: Kernel, geometry: Geometry, capability: Capability) -> CudaSource:
    if shared_bytes(kernel, geometry) > SHARED_BYTES:
        raise TraceError("a kernel needs more shared memory than CUDA allows. Split it with fusejit.barrier.")
    return generate(kernel, geometry, capability)


def magic(divisor: int) -> tuple[int, int]:
    """`x // divisor == (x + (x * magic >> 32)) >> shift` for every x below 2**31."""
    shift = (divisor - 1).bit_length()
    return (((1 << shift) - divisor) << 32) // divisor + 1, shift


def argument(name: str, dtype: np.dtype[Any], numbers: dict[str, int], launch: Launch) -> Any:
    if name.startswith("constant"):
        return np.asarray(launch.constants[int(name.removeprefix("constant"))]).view(dtype)[()]
    stem, _, part = name.rpartition("_")
    value = magic(numbers[stem])[part == "shift"] if part in ("magic", "shift") else numbers[name]
    return np.int64(value).astype(dtype)


class CudaLaunch(Scheduled):
    def __init__(self, device: CudaDevice, launch: Launch) -> None:
        self.device, self.launch = device, launch
        self.plan = self.unaligned_plan = plan(launch)
        self.row_blocks = self.plan.numbers.get("partial_rows", 1)
        if self.plan.geometry.aligned:
            self.unaligned_plan = plan(launch, may_vectorise=False, partial_rows=self.row_blocks)
        self.workspace_bytes = max(self.plan.workspace_bytes, self.unaligned_plan.workspace_bytes)

    def source_for(self, chosen: LaunchPlan, capability: Capability | None = None) -> CudaSource:
        return source_of(self.launch.kernel, chosen.geometry, capability or self.device.capability())

    def prepared(self, chosen: LaunchPlan, cause: str) -> list[Prepared]:
        source = self.source_for(chosen)
        start, block = self.device.starter(source, cause), chosen.geometry.threads
        count = len(self.launch.kernel.buffers) + chosen.geometry.split
        launches = [
            (
                start,
                max(blocks, 1) * block,
                block,
                count,
                tuple(
                    self.device.packed(argument(p.name, p.dtype, chosen.numbers | own, self.launch))
                    for p in source.parameters[count:]
                ),
            )
            for blocks, own in chosen.phases
        ]
        if max(blocks for blocks, _ in chosen.phases) > MOST_BLOCKS:
            raise TraceError("a kernel needs more blocks than CUDA allows. Work on the array in pieces.")
        return launches

    def load(self, cause: str) -> Callable[..., None]:
        """The function may be given other pointers than arrays, with the way to their `address`."""
        kernel = self.launch.kernel
        # Each variant compiles when it is first needed: most programs never see a misaligned view.
        variants: list[list[Prepared]] = [[], []]
        vectorised = sorted({access.buffer for access in self.plan.geometry.aligned})
        scalars = [
            (k, memory_dtype(buffer.dtype)) for k, buffer in enumerate(kernel.buffers) if buffer.host_scalar
        ]

        def launch(*buffers: Any, address: Callable[[Any], int] = self.device.address) -> None:
            low_bits = 0
            for k in vectorised:
                low_bits |= address(buffers[k])
            if scalars:
                buffers = by_value(buffers, scalars)
            is_unaligned = low_bits % ACCESS_BYTES > 0
            if not variants[is_unaligned]:
                variants[is_unaligned] = self.prepared(
                    self.unaligned_plan if is_unaligned else self.plan, cause
                )
            for start, threads, block, count, numbers in variants[is_unaligned]:
                start(threads, buffers[:count] + numbers, 0, block)

        return launch

    def describe(self) -> str:
        kernel, geometry = self.launch.kernel, self.plan.geometry
        notes = [
            "recurrence, a thread a row" if kernel.steps else "" if kernel.swept else "elementwise",
            f"{geometry.sweep_threads} threads a row" if kernel.swept and not kernel.steps else "",
            "rows held in registers" if geometry.resident else "",
            f"rows split between blocks, {len(self.plan.phases)} launches" if geometry.split else "",
            "transposing tiles" if geometry.tile_axis is not None else "",
            f"strips of {geometry.lanes} rows"
            if geometry.columns
            else f"{geometry.unroll} x {geometry.run} elements a thread",
            f"{self.plan.phases[0][0]} blocks of {geometry.threads}",
        ]
        return ", ".join(filter(None, notes))

    def source(self) -> str:
        return self.source_for(self.plan).text

    def assembly(self) -> str:
        return compiler.ptx(self.source_for(self.plan), self.device.capability())


def by_value(buffers: Sequence[Array], scalars: Sequence[tuple[int, np.dtype[Any]]]) -> tuple[Any, ...]:
    passed = list(buffers)
    for k, dtype in scalars:
        number = passed[k]
        passed[k] = (number if number.dtype is dtype else number.view(dtype)).flat[0]
    return tuple(passed)
