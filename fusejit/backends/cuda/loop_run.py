"""One run of a loop nest on a GPU: the host's part, which launches, counts and swaps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from fusejit.backends.cuda.compiler import Start
from fusejit.backends.cuda.loop_calls import Memory, StepCall
from fusejit.backends.cuda.loop_source import PhaseSource
from fusejit.backends.device import Device
from fusejit.ir import Array, Value
from fusejit.ir.graph import nodes_behind
from fusejit.nests.phases import HostStep, Phase, Repeat
from fusejit.nests.statements import GraphCall, Swap, Variable
from fusejit.ops.sources import INDEX

STEPS_A_REPLAY = 12  # after which swaps of two, three or four arrays have come full circle


class PhaseLaunch(NamedTuple):
    kernel: PhaseSource
    start: Start
    threads: int
    arguments: tuple[object, ...]


class NestRun:
    """`numbers` are the scalar inputs."""

    def __init__(
        self,
        device: Device,
        launches: Mapping[Phase, PhaseLaunch],
        calls: Mapping[GraphCall, tuple[StepCall, Callable[[Memory], None]]],
        memory: Memory,
        numbers: Mapping[Value, Array],
        room: int,
    ) -> None:
        self.device, self.launches, self.calls, self.memory = device, launches, calls, memory
        self.numbers, self.room = numbers, np.int64(room)
        self.indices: dict[Value, np.int64] = {}
        # Each launch reads the status that the last one left, and hands it on through the other.
        self.statuses = [device.xp.zeros((), INDEX) for _ in range(2)]

    def finished(self, steps: Sequence[HostStep]) -> Array:
        """Gives the status."""
        self.run(steps)
        status: Array = self.statuses[0]
        return status

    def run(self, steps: Sequence[HostStep]) -> None:
        memory = self.memory
        for step in steps:
            if isinstance(step, Swap):
                memory[step.first], memory[step.second] = memory[step.second], memory[step.first]
            elif isinstance(step, Repeat):
                self.repeat(step)
            elif isinstance(step, GraphCall):
                call, make = self.calls[step]
                if not (call.may_raise and int(self.statuses[0])):
                    make(memory)
            elif step in self.launches:
                kernel, start, threads, arguments = self.launches[step]
                buffers, indices = map(memory.get, kernel.buffers), map(self.indices.get, kernel.indices)
                start(
                    threads,
                    (*buffers, *self.statuses, self.room, *arguments, *indices),
                    0,
                    kernel.source.threads,
                )
                self.statuses.reverse()

    def repeat(self, loop: Repeat) -> None:
        if loop.stored is None:
            count = self.evaluated(loop.count)
        else:  # a nest that has failed stores nothing more
            count = 0 if int(self.statuses[0]) else int(self.memory[loop.stored][0])
        first = 0
        if count >= STEPS_A_REPLAY and self.is_periodic(loop):
            self.run(loop.steps * STEPS_A_REPLAY)  # which loads the kernels, ahead of any capture
            self.device.repeat(lambda: self.run(loop.steps * STEPS_A_REPLAY), count // STEPS_A_REPLAY - 1)
            first = count - count % STEPS_A_REPLAY
        for index in range(first, count):
            self.indices[loop.index] = np.int64(index)
            self.run(loop.steps)
            if loop.stop is not None and (bool(self.memory[loop.stop][0]) or int(self.statuses[0])):
                break

    def is_periodic(self, loop: Repeat) -> bool:
        """Whether its launches come again with the same arguments."""
        places: dict[Variable, Variable] = {}
        for step in loop.steps * STEPS_A_REPLAY:
            if isinstance(step, Swap):
                a, b = step.first, step.second
                places[a], places[b] = places.get(b, b), places.get(a, a)
            elif isinstance(step, GraphCall):
                if self.calls[step][0].chain is None:
                    return False
            elif isinstance(step, Repeat) or (
                step in self.launches and loop.index in self.launches[step].kernel.indices
            ):
                return False
        return loop.stop is None and all(variable is place for variable, place in places.items())

    def evaluated(self, value: Value) -> int:
        known: dict[Value, object] = dict(self.indices)

        def of(x: Value) -> Array:
            if x not in known:  # this waits for the GPU only if the caller's count was an array there
                known[x] = self.numbers[x].item()
            return np.asarray(known[x], x.dtype)

        for node in nodes_behind([value], known.__contains__):
            known[node.output] = node.op.evaluate(np, *map(of, node.inputs))
        return int(of(value))
