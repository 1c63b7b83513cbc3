"""Running a loop nest on a GPU: a launch for each of its phases, however many steps they make."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fusejit.backends.cuda import compiler
from fusejit.backends.cuda.compiler import Capability, CudaSource
from fusejit.backends.cuda.loop_source import BLOCK_THREADS, PhaseSource
from fusejit.backends.device import Device, Scheduled
from fusejit.ir import Array
from fusejit.nests.nest import LoopNest
from fusejit.nests.phases import TAPE_IS_FULL, Phase, Phases
from fusejit.nests.statements import Variable
from fusejit.nests.tidy import tidied
from fusejit.ops.sources import INDEX

MOST_THREADS = 1 << 20
MOST_PRIVATE_BYTES = 256 << 20  # of all threads together
# A tape that may need more words than this starts shorter. The call then waits to see if it was enough.
LONGEST_SURE_TAPE = 1 << 26

Starter = Callable[[CudaSource, str], Callable[..., object]]


def _threads(phase: Phase) -> int:
    if phase.loop is None:
        return 1
    private = sum(x.size * x.dtype.itemsize for x in phase.private)
    wanted = min(phase.loop.trips, MOST_THREADS, MOST_PRIVATE_BYTES // max(private, 1))
    return max(-(-wanted // BLOCK_THREADS), 1) * BLOCK_THREADS


class CudaNestLaunch(Scheduled):
    workspace_bytes, row_blocks = 0, 1

    def __init__(
        self, op: LoopNest, device: Device, starter: Starter, capability: Capability, fastmath: bool
    ) -> None:
        self.op, self.device, self.starter, self.capability = op, device, starter, capability
        self.routine = routine = tidied(op.routine, keep_rules=False)
        self.phases = phases = Phases(routine, may_reorder_sums=op.is_gradient)
        users = Counter(
            x
            for phase in phases.list
            for x in {x for each in phase.statements for x in (*each.reads, *each.writes)}
        )
        shared = {*routine.inputs, *routine.outputs, *phases.tops.values()}
        shared |= {x for x, count in users.items() if count > 1 and isinstance(x, Variable)}
        self.kernels = [
            PhaseSource(phase, phases.room, shared, capability, fastmath) for phase in phases.list
        ]

    def describe(self) -> str:
        notes = [
            "one thread"
            if phase.loop is None
            else f"a thread a step of {f'line {x.line}' if (x := phase.loop.source) else 'an array'}"
            for phase in self.phases.list
        ]
        return f"native loop, {', then '.join(notes)}"

    def source(self) -> str:
        return "\n".join(kernel.source.text for kernel in self.kernels)

    def assembly(self) -> str:
        return "\n".join(compiler.ptx(kernel.source, self.capability) for kernel in self.kernels)

    def load(self, cause: str) -> Callable[..., Sequence[Array]]:  # type: ignore[override]
        """A function from the op's inputs to its outputs."""
        routine, phases, xp = self.routine, self.phases, self.device.xp
        starts = [self.starter(kernel.source, cause) for kernel in self.kernels]
        is_sure = phases.most_words <= LONGEST_SURE_TAPE
        rooms = [max(phases.most_words if is_sure else min(phases.expected_words, LONGEST_SURE_TAPE), 1)]

        def attempt(arrays: Sequence[Array], room: int) -> list[Array]:
            outputs, status = [xp.zeros(*each) for each in self.op.types], xp.zeros((), INDEX)
            memory = dict(zip((*routine.inputs, *routine.outputs), (*arrays, *outputs), strict=True))
            memory |= {x: self.device.allocator(8 * room)((room,), x.dtype) for x in phases.tapes.values()}
            for kernel, start in zip(self.kernels, starts, strict=True):
                threads, block = _threads(kernel.phase), kernel.source.threads
                for x in kernel.buffers:
                    if x not in memory:
                        memory[x] = xp.zeros(
                            max(x.size, 1) * (threads if x in kernel.phase.private else 1), x.dtype
                        )
                earlier, status = status, xp.zeros((), INDEX)
                buffers = map(memory.__getitem__, kernel.buffers)
                start(
                    (threads // block,),
                    (block,),
                    (*buffers, earlier, status, np.int64(room), *kernel.arguments),
                )
            return [*outputs, status]

        def run(*arrays: Array) -> Sequence[Array]:
            inputs = [xp.asarray(array, order="C") for array in arrays]
            while True:
                results = attempt(inputs, room := rooms[0])
                if is_sure or int(results[-1]) != TAPE_IS_FULL:
                    return results
                rooms[0] = 4 * room

        return run
