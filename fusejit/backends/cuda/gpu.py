"""A real GPU, through CuPy: its memory pool and its current stream.

This module, `replay` and `staging` hold all the code that only a GPU can run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from fusejit.backends.cuda import availability, compiler
from fusejit.backends.cuda.compiler import Capability, CudaSource, Start
from fusejit.backends.cuda.launches import REFERENCE_CAPABILITY, CudaDevice
from fusejit.backends.cuda.replay import FEWEST_REPLAYS, captured, is_alone, is_capturing, replaying
from fusejit.backends.device import Chain, ChainingDevice, Function
from fusejit.ir import Array, DType, Shape
from fusejit.lru import RecentlyUsed


class Gpu(CudaDevice, ChainingDevice):
    """Planning needs neither CuPy nor a GPU, so `explain` works anywhere."""

    def __init__(self, number: int) -> None:
        self.number = number
        self.address = attrgetter("data.ptr")
        self.functions: RecentlyUsed[Start] = RecentlyUsed(1024)

    @property
    def xp(self) -> Any:
        import cupy

        return cupy

    def capability(self) -> Capability:
        if availability.problem():
            return REFERENCE_CAPABILITY
        return availability.compute_capability(self.number)

    def starter(self, source: CudaSource, cause: str) -> Start:
        def load() -> Any:
            module = self.xp.cuda.Module()
            try:
                module.load(compiler.cubin(source, self.capability(), cause))
            except self.xp.cuda.driver.CUDADriverError as error:
                error.add_note(f"The driver may be older than CUDA's compiler. {availability.DRIVER_ADVICE}")
                raise
            return module.get_function(compiler.ENTRY).linear_launch

        return self.functions.get(source, load)

    def packed(self, number: np.generic) -> object:
        """CuPy would convert a scalar at every launch, for ten times the cost of passing this."""
        return self.xp.cuda.function.CNumpyArray(np.asarray(number))

    def load_chain(self, chain: Chain) -> Callable[..., None]:
        return replaying(self.xp.cuda, chain)

    def load(self, build: Callable[[], Function]) -> Function:
        if problem := availability.problem():
            raise RuntimeError(f"fusejit cannot run on the GPU: {problem}")
        cuda, number = self.xp.cuda, self.number
        with cuda.Device(number):
            run = build()
        is_only_gpu = cuda.runtime.getDeviceCount() == 1

        def run_on_own_device(*arrays: Array) -> Sequence[Array]:
            try:
                if is_only_gpu:
                    return run(*arrays)
                with cuda.Device(number):
                    return run(*arrays)
            except MemoryError as error:
                error.add_note(f"GPU {number} is full. Free other arrays, or work on the data in pieces.")
                raise

        return run_on_own_device

    def repeat(self, launches: Callable[[], None], times: int) -> None:
        """As one CUDA graph, where it is safe to capture one."""
        cuda = self.xp.cuda
        if times < FEWEST_REPLAYS or is_capturing(cuda) or not is_alone():
            super().repeat(launches, times)
            return
        graph = captured(cuda, launches)
        for _ in range(times):
            graph.launch()

    def allocator(self, nbytes: int) -> Callable[[Shape, DType], Array]:
        empty: Callable[[Shape, DType], Array] = self.xp.ndarray
        return empty

    def upload(self, scalar: Array) -> Array:
        # A fill is a kernel: unlike a copy from the host, it waits for nothing and a graph can capture it.
        filled: Array = self.xp.full(scalar.shape, scalar.flat[0], scalar.dtype)
        return filled
