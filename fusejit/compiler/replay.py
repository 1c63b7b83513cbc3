"""A loop whose body is several kernels, run on the CPU with no Python between its steps.

The body's arrays are allocated once. A step is then a fixed list of launches and copies, whose addresses stay
put or move through a sequence.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit.backends.cpu.tape import LaunchTape
from fusejit.compiler.script import Role, Script
from fusejit.ir import Array, Value
from fusejit.regions.scan import Scan
from fusejit.regions.while_loop import RUNNING, While

FEWEST_STEPS = 16
# The state is copied at each step, and no temporary is freed. Steps larger than this hardly notice Python.
MOST_STATE_BYTES, MOST_TEMPORARY_BYTES = 1 << 15, 1 << 23


def can_replay(loop: Scan | While, body: Script) -> bool:
    allocations = [line for line in body.lines if line.role is Role.ALLOCATE]
    temporaries = [Value(*[body.constants[name] for name in line.arguments]) for line in allocations]
    return (
        (isinstance(loop, While) or loop.length >= FEWEST_STEPS)
        and all(line.role is not Role.CALL for line in body.lines)
        and sum(value.nbytes for value in loop.body.inputs[: loop.carries]) <= MOST_STATE_BYTES
        and sum(value.nbytes for value in temporaries) <= MOST_TEMPORARY_BYTES
    )


def replaying(loop: Scan | While, body: Script) -> Callable[..., tuple[Array, ...]]:
    """What `loop.bind` would give."""
    functions = functools.cache(lambda: [line.make_function() for line in body.lines])
    carries, first_capture = loop.carries, loop.first_capture
    length = loop.length if isinstance(loop, Scan) else 0
    direction = -1 if isinstance(loop, Scan) and loop.reverse else 1

    def slices(array: Array) -> tuple[Array, int]:
        """The first to be visited, and the bytes from each to the next."""
        return array[::direction][0, ...], direction * (array.nbytes // length)

    def run(*arrays: Array) -> tuple[Array, ...]:
        state = [np.array(array, order="C") for array in arrays[:carries]]
        given = [np.asarray(array, order="C") for array in arrays[carries:]]
        stacks = [np.empty((length, *value.shape), value.dtype) for value in loop.body.outputs[carries:]]
        held: dict[str, tuple[Any, int]] = {name: (value, 0) for name, value in body.constants.items()}
        for k, (name, array) in enumerate(zip(body.parameters, [*state, *given], strict=True)):
            held[name] = slices(array) if carries <= k < first_capture else (array, 0)
        tape = LaunchTape()
        for line, function in zip(body.lines, functions(), strict=True):
            arguments = [held[name] for name in line.arguments]
            if line.role is Role.LAUNCH:
                tape.launch(function, arguments)
            elif line.role is Role.COPY:
                tape.copy(*arguments)
            else:
                stride = arguments[0][1] if line.role is Role.RESHAPE else 0
                held[line.results[0]] = function(*[value for value, _ in arguments]), stride
        targets = [*[(array, 0) for array in state], *map(slices, stacks)]
        for target, name in zip(targets, body.results, strict=True):
            tape.copy(target, held[name])
        if isinstance(loop, Scan):
            tape.play(length)
        else:
            tape.play_while(state[RUNNING])
        return (*state, *stacks)

    return run
