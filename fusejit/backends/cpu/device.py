"""The CPU as a device."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from fusejit import config
from fusejit.backends.cpu import native
from fusejit.backends.cpu.across import AcrossRows
from fusejit.backends.cpu.along import AlongRows
from fusejit.backends.cpu.chains import load_chain
from fusejit.backends.cpu.gemm import ProductText, product_numbers
from fusejit.backends.cpu.gemm_schedule import product_cuts, tile_shape, vector_share, work_of_product
from fusejit.backends.cpu.gemv import VectorShape, VectorText, vector_numbers, vector_shape
from fusejit.backends.cpu.loop_launch import NestLaunch
from fusejit.backends.cpu.schedule import THREADED_WORK, Variant, ceil_div, schedule
from fusejit.backends.cpu.short import ShortRows
from fusejit.backends.cpu.target import CpuTarget, Loaded, assembly, host_target
from fusejit.backends.device import Chain, MultiplyingDevice, NestHost, Scheduled
from fusejit.ir import Array, DType, Shape, Type
from fusejit.lowering.kernel import Kernel, Launch
from fusejit.lowering.product import ProductLaunch
from fusejit.lru import RecentlyUsed
from fusejit.nests.nest import LoopNest

SYMBOLS = ("kernel", "scratch_bytes")

_compiled: RecentlyUsed[Loaded] = RecentlyUsed(1024, 256 << 20, lambda code: code.nbytes)


def generate(kernel: Kernel, variant: Variant, target: CpuTarget) -> str:
    nest = AcrossRows if not kernel.lanes_in_row else ShortRows if variant.short else AlongRows
    return nest(kernel, variant, target).text()


@functools.cache
def generator_digest() -> str:
    """With it a kernel's structure stands for its source, so a hit in the disk cache generates none."""
    package = Path(__file__).parents[2]
    files = sorted(
        path
        for part in ("ops", "lanes", "lowering", "backends/cpu")
        for path in (package / part).rglob("*.py")
    )
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def compiled(kernel: Kernel, variant: Variant, cause: str) -> Loaded:
    def load() -> Loaded:
        identity = f"{generator_digest()} {kernel!r} {variant!r}"
        return native.machine_code(identity, lambda: generate(kernel, variant, host_target()), cause, SYMBOLS)

    return _compiled.get((kernel, variant), load)


def scratch_of(code: Loaded) -> int:
    return ctypes.c_int64.from_address(code.address("scratch_bytes")).value


class CpuLaunch(Scheduled):
    def __init__(self, launch: Launch) -> None:
        self.launch, self.schedule = launch, schedule(launch)
        self.workspace_bytes, self.row_blocks = self.schedule.workspace_bytes, self.schedule.row_blocks

    def load(self, cause: str) -> Callable[..., None]:
        launch, plan = self.launch, self.schedule
        code = compiled(launch.kernel, plan.variant, cause)
        constants = b"".join(constant.tobytes().ljust(8, b"\0") for constant in launch.constants)
        numbers = np.frombuffer(
            np.array([*launch.sizes, *plan.cuts], np.int64).tobytes() + constants, np.int64
        )
        threads = config.thread_count() if plan.threaded else 1
        # A kernel that polls needs a launch that is watched.
        work = max(plan.work, native.POLLED_WORK) if plan.variant.polls else plan.work
        return native.runtime().launcher(
            code, "kernel", numbers, work, scratch_of(code), plan.phases, threads
        )

    def describe(self) -> str:
        kernel, plan = self.launch.kernel, self.schedule
        way = (
            "lanes along each row"
            if kernel.lanes_in_row
            else "lanes across rows"
            if kernel.swept
            else "elementwise"
        )
        notes = [
            "recurrence" if kernel.steps else way,
            f"{len(kernel.sweeps)} sweeps" if len(kernel.sweeps) > 1 else "",
            f"{len(plan.variant.kept)} kept between sweeps" if plan.variant.kept else "",
            "rows split between tasks" if plan.variant.split else "",
            f"{plan.phases[0]} tasks on all threads" if plan.threaded else "one thread",
        ]
        return ", ".join(filter(None, notes))

    def source(self) -> str:
        return generate(self.launch.kernel, self.schedule.variant, host_target())

    def assembly(self) -> str:
        return assembly(self.source(), host_target())


class ProductKernel(Scheduled):
    workspace_bytes, row_blocks = 0, 1

    def __init__(self, launch: ProductLaunch) -> None:
        self.launch = launch
        self.shape = vector_shape(launch) if launch.has_vector else tile_shape(launch, host_target())

    def load(self, cause: str) -> Callable[..., None]:
        launch, shape, identity = self.launch, self.shape, f"{generator_digest()} {self.shape!r}"
        code = _compiled.get(shape, lambda: native.machine_code(identity, self.source, cause, SYMBOLS))
        work = work_of_product(launch)
        threads = config.thread_count() if work >= THREADED_WORK else 1
        if isinstance(shape, VectorShape):
            share = vector_share(launch, shape.is_dot, threads)
            numbers, tasks = vector_numbers(launch, share), ceil_div(launch.rows * launch.columns, share)
        else:
            cuts = product_cuts(launch, shape, host_target(), threads)
            numbers = product_numbers(launch, cuts)
            tasks = math.prod(map(ceil_div, (math.prod(launch.stack), launch.rows, launch.columns), cuts))
        return native.runtime().launcher(
            code, "kernel", np.array(numbers, np.int64), work, scratch_of(code), (tasks,), threads
        )

    def describe(self) -> str:
        launch = self.launch
        stack = f"{math.prod(launch.stack):,} products" if launch.stack else "a product"
        return f"{stack} of {launch.rows:,} x {launch.inner:,} by {launch.inner:,} x {launch.columns:,}"

    def source(self) -> str:
        if isinstance(self.shape, VectorShape):
            return VectorText(self.shape, host_target()).text()
        return ProductText(self.shape, host_target()).text()

    def assembly(self) -> str:
        return assembly(self.source(), host_target())


class Cpu(MultiplyingDevice):
    works_in_order = True

    def schedule(self, launch: Launch) -> Scheduled:
        return CpuLaunch(launch)

    def schedule_product(self, launch: ProductLaunch) -> Scheduled:
        return ProductKernel(launch)

    def load_chain(self, chain: Chain) -> Callable[..., None]:
        return load_chain(chain)

    def allocator(self, nbytes: int) -> Callable[[Shape, DType], Array]:
        return native.allocator(nbytes)

    def schedule_nest(
        self, op: LoopNest, host: NestHost, fastmath: bool, spare: Mapping[int, Type]
    ) -> Scheduled:
        return NestLaunch(op, host, fastmath, spare)
