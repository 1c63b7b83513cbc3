"""The calls in a step of a loop on a GPU: large sums, products and library routines, made by the host."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from fusejit.backends.device import SCRATCH, NestHost
from fusejit.ir import Array, DType, Shape
from fusejit.nests.statements import GraphCall, Variable

Memory: TypeAlias = dict[Variable, Array]


def shaped_as(memory: Array, shape: Shape, dtype: DType) -> Array:
    """A variable is flat and real, whatever the array that it holds."""
    if (memory.shape, memory.dtype) == (shape, dtype):
        return memory
    return memory.reshape(-1).view(dtype)[: math.prod(shape)].reshape(shape)


class StepCall:
    """With a `chain` it allocates nothing and waits for nothing, so a CUDA graph can hold it."""

    def __init__(self, call: GraphCall, host: NestHost) -> None:
        self.call, self.chain = call, host.chain(call.graph)
        # NumPy's routines may raise on what a nest leaves after it has failed.
        self.may_raise = self.chain is None and host.oracle is np
        if self.chain is None:
            self.program = host.compile(call.graph)

    def load(self, scratch: Variable) -> Callable[[Memory], None]:
        if self.chain is None:
            return self.run_program
        variables = (*self.call.inputs, *self.call.outputs)
        links = [(link.load(), link.slots) for link in self.chain.links[0]]

        def launch_each(memory: Memory) -> None:
            for launch, slots in links:
                launch(
                    *[memory[scratch][at:] if k == SCRATCH else memory[variables[k]] for k, at, _, _ in slots]
                )

        return launch_each

    def run_program(self, memory: Memory) -> None:
        call = self.call
        given = [
            shaped_as(memory[x], value.shape, value.dtype)
            for x, value in zip(call.inputs, call.graph.inputs, strict=True)
        ]
        memory.update(zip(call.outputs, self.program(*given), strict=True))
