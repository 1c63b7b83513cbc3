"""The emulator as a device: the planner and the PTX of a GPU, on NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

from fusejit.backends.cuda import compiler
from fusejit.backends.cuda.compiler import CudaSource, Start
from fusejit.backends.cuda.emulator import Machine, PtxProgram
from fusejit.backends.cuda.launches import CudaDevice
from fusejit.backends.device import Function
from fusejit.forks import renewed_lock
from fusejit.ir import Array, DType, Shape
from fusejit.lru import RecentlyUsed


class EmulatedGpu(CudaDevice):
    def __init__(self) -> None:
        self.machine = Machine()
        self.address = attrgetter("ctypes.data")
        self.lock = renewed_lock()
        self.programs: RecentlyUsed[PtxProgram] = RecentlyUsed(256)

    def starter(self, source: CudaSource, cause: str) -> Start:
        program = self.programs.get(
            source, lambda: PtxProgram(compiler.ptx(source, self.capability(), cause))
        )

        def start(threads: int, arguments: Any, shared_bytes: int, block: int) -> None:
            self.machine.launch(program, (threads // block,), (block,), arguments, shared_bytes)

        return start

    def allocator(self, nbytes: int) -> Callable[[Shape, DType], Array]:
        return self.machine.empty

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source
        self.machine.mark_initialised(target)

    def load(self, build: Callable[[], Function]) -> Function:
        run = build()

        def run_and_check(*arrays: Any) -> Sequence[Array]:
            with self.lock:
                results = run(*arrays)
                for result in results:
                    self.machine.require_initialised(result)
            # The machine's arrays are views of its own memory; a caller expects to own a result.
            return tuple(r if any(r is array for array in arrays) else r.copy() for r in results)

        return run_and_check
