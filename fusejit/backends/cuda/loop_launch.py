"""Running a loop nest on a GPU: a launch for each of its phases, however many steps they make."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from fusejit.backends.cuda import compiler
from fusejit.backends.cuda.compiler import Capability, CudaSource, Start
from fusejit.backends.cuda.loop_calls import StepCall, shaped_as
from fusejit.backends.cuda.loop_run import NestRun, PhaseLaunch
from fusejit.backends.cuda.loop_source import BLOCK_THREADS, NumberPlace, PhaseSource
from fusejit.backends.device import Device, NestHost, Scheduled
from fusejit.ir import Array
from fusejit.nests.nest import LoopNest
from fusejit.nests.phases import TAPE_IS_FULL, HostStep, Phase, Phases, Repeat
from fusejit.nests.statements import GraphCall, Swap, Variable, walk
from fusejit.nests.tidy import tidied
from fusejit.nests.twins import with_twins, without_copies_for_calls

MOST_THREADS = 1 << 20
MOST_PRIVATE_BYTES = 256 << 20  # of all threads together
# A tape that may need more words than this starts shorter. The call then waits to see if it was enough.
LONGEST_SURE_TAPE = 1 << 26

Starter = Callable[[CudaSource, str], Start]


def _threads(phase: Phase) -> int:
    if phase.loop is None:
        return 1
    private = sum(x.size * x.dtype.itemsize for x in phase.private)
    wanted = min(phase.loop.trips, MOST_THREADS, MOST_PRIVATE_BYTES // max(private, 1))
    return max(-(-wanted // BLOCK_THREADS), 1) * BLOCK_THREADS


def _used_in(phase: Phase) -> list[Variable]:
    used = [x for each in phase.statements for x in (*each.reads, *each.writes) if isinstance(x, Variable)]
    return list(dict.fromkeys(used))


def _side_by_side(numbers: Sequence[Variable]) -> dict[Variable, NumberPlace]:
    places, by_dtype = {}, {x.dtype: Variable(x.dtype, 0) for x in numbers}
    for x in numbers:
        places[x] = NumberPlace(together := by_dtype[x.dtype], together.size)
        together.size += 1
    return places


def _repeats(steps: Sequence[HostStep]) -> Iterator[Repeat]:
    for step in steps:
        if isinstance(step, Repeat):
            yield step
            yield from _repeats(step.steps)


class CudaNestLaunch(Scheduled):
    workspace_bytes, row_blocks = 0, 1

    def __init__(
        self,
        op: LoopNest,
        device: Device,
        host: NestHost,
        starter: Starter,
        packed: Callable[[np.generic], object],
        capability: Capability,
        fastmath: bool,
    ) -> None:
        self.op, self.device, self.capability = op, device, capability
        self.starter, self.packed = starter, packed
        routine = without_copies_for_calls(tidied(op.routine, keep_rules=False))
        self.routine = routine = with_twins(routine, in_one_loop=True)
        self.calls = {x: StepCall(x, host) for x in walk(routine.body) if isinstance(x, GraphCall)}
        self.chains = [call.chain for call in self.calls.values() if call.chain]
        self.phases = phases = Phases(routine, may_reorder_sums=op.is_gradient)
        users = Counter(x for phase in phases.list for x in _used_in(phase))
        shared = set(phases.tops.values())
        shared |= {x for x, count in users.items() if count > 1}
        by_host = [each for each in walk(routine.body) if isinstance(each, Swap | GraphCall)]
        self.handled = [x for each in by_host for x in (*each.reads, *each.writes) if isinstance(x, Variable)]
        shared |= {
            x for phase in phases.list if phase.is_repeated for x in _used_in(phase) if x not in phase.private
        }
        asked = [x for each in _repeats(phases.steps) for x in (each.stored, each.stop) if x]
        whole = {*routine.inputs, *routine.outputs, *self.handled, *asked}
        shared |= whole
        places = _side_by_side([x for x in users if x.size == 1 and x in shared and x not in whole])
        self.kernels = [
            PhaseSource(phase, phases.room, shared, places, capability, fastmath) for phase in phases.list
        ]

    def describe(self) -> str:
        notes = [
            "one thread"
            if phase.loop is None
            else f"a thread a step of {f'line {x.line}' if (x := phase.loop.source) else 'an array'}"
            for phase in self.phases.list
        ]
        if any(_repeats(self.phases.steps)):
            launches = sum(len(chain.links[0]) for chain in self.chains)
            others = len(self.calls) - len(self.chains)
            return (
                f"native loop, whose steps the host launches: {len(notes) + launches} kernels in all"
                + f", {others} calls back into Python" * bool(others)
            )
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

        launches = {
            kernel.phase: PhaseLaunch(
                kernel, start, _threads(kernel.phase), tuple(map(self.packed, kernel.arguments))
            )
            for kernel, start in zip(self.kernels, starts, strict=True)
        }
        scratch = Variable(np.dtype(np.uint8), max((x.scratch_bytes for x in self.chains), default=0))
        calls = {statement: (call, call.load(scratch)) for statement, call in self.calls.items()}

        def attempt(arrays: Sequence[Array], given: Sequence[Array], room: int) -> list[Array]:
            outputs = [xp.zeros(*each) for each in self.op.types]
            memory = dict(zip((*routine.inputs, *routine.outputs), (*arrays, *outputs), strict=True))
            memory |= {x: self.device.allocator(8 * room)((room,), x.dtype) for x in phases.tapes.values()}
            sizes = dict.fromkeys([*self.handled, scratch] if self.chains else self.handled, 1)
            for kernel, _, threads, _ in launches.values():
                sizes |= {x: threads if x in kernel.phase.private else 1 for x in kernel.buffers}
            memory |= {x: xp.zeros(max(x.size, 1) * n, x.dtype) for x, n in sizes.items() if x not in memory}
            numbers = {x: given[routine.inputs.index(load.variable)] for x, load in phases.given.items()}
            status = NestRun(self.device, launches, calls, memory, numbers, room).finished(phases.steps)
            # An output may have ended in its twin's memory.
            results = [
                shaped_as(memory[x], y.shape, y.dtype) for x, y in zip(routine.outputs, outputs, strict=True)
            ]
            return [*results, status]

        def run(*arrays: Array) -> Sequence[Array]:
            inputs = [
                self.device.upload(array) if isinstance(array, np.ndarray) and not array.ndim else array
                for array in arrays
            ]
            inputs = [xp.asarray(array, order="C") for array in inputs]
            while True:
                results = attempt(inputs, arrays, room := rooms[0])
                if is_sure or int(results[-1]) != TAPE_IS_FULL:
                    return results
                rooms[0] = 4 * room

        return run
