"""A nest together with its backward pass. A loop whose tape would be long is run again, in stretches."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.ir import Value
from fusejit.nests.routine import Places, substituted
from fusejit.nests.scalars import FLOAT64, UNREACHED, BlockWriter, integer
from fusejit.nests.statements import (
    Block,
    Draw,
    For,
    Pop,
    Push,
    Statement,
    Tape,
    Variable,
    expanded,
    renamed,
    walk,
)
from fusejit.nests.taping import Taping

LONGEST_TAPE = 128 << 20  # bytes
STRETCH_BYTES = 16 << 20  # at the least
LARGE_STEP = 1024  # bytes of tape, from which on a loop of unknown length is taken to be long


def with_gradient(
    body: Block, sources: Sequence[Variable], seeds: Mapping[Variable, Variable]
) -> tuple[Block, dict[Variable, Variable]]:
    """Statements that leave the gradient of each source in a variable. `seeds` has the outputs'."""
    taping = Taping(body, sources, [*sources, *seeds])
    writer = BlockWriter(list(taping.forward))
    gradients = {x: taping.adjoints[x] for x in sources if x in taping.places.users}
    for gradient in gradients.values():
        writer.fill(gradient, UNREACHED)
    for output, seed in seeds.items():
        if output in taping.adjoints:
            writer.copy(taping.adjoints[output], seed)
    joint = writer.block + taping.backward
    twins = {each.index: each for each in taping.backward if isinstance(each, For)}
    for loop in taping.forward:
        if isinstance(loop, For) and (step_bytes := _tape_bytes(loop.body)):
            joint = Stretches(joint, loop, twins[taping.twin_index(loop)], taping.tape, step_bytes).joint()
    return joint, gradients


def _tape_bytes(block: Block) -> int:
    own = sum(8 * len(each.values) for each in block if isinstance(each, Push))
    return own + sum(
        getattr(each, "trips", 1) * max(map(_tape_bytes, each.blocks)) for each in block if each.blocks
    )


class Stretches:
    """The first pass keeps only the state at the start of each. Each is taped just before it is undone."""

    def __init__(self, whole: Block, loop: For, twin: For, tape: Tape, step_bytes: int) -> None:
        self.whole, self.loop, self.twin, self.tape, self.step_bytes = whole, loop, twin, tape, step_bytes
        self.inside, self.saved = list(walk(loop.body)), Tape()
        places, self.later = Places(whole), list(walk(whole[whole.index(loop) + 1 : whole.index(twin)]))
        read = dict.fromkeys(x for each in self.inside for x in each.reads)
        changed, own = {x for each in (*self.inside, *self.later) for x in each.writes}, set(self.inside)
        undoing = set(walk(twin.body))
        self.state = [
            x
            for x in read
            if isinstance(x, Variable) and x in changed
            if not (own | undoing).issuperset(places.users[x])
        ]

    def pays(self) -> bool:
        loop, state_bytes = self.loop, 8 * sum(x.size for x in self.state)
        if any(
            isinstance(each, Draw | Pop) or (isinstance(each, Push) and each.tape is not self.tape)
            for each in self.inside
        ):
            return False
        if ops.constant_of(loop.count) is None and self.step_bytes >= LARGE_STEP:
            return state_bytes < 64 * self.step_bytes
        total = loop.trips * self.step_bytes
        return total > LONGEST_TAPE and 4 * math.sqrt(total * state_bytes) < total

    def joint(self) -> Block:
        if not self.pays():
            return self.whole
        loop, state_bytes = self.loop, 8 * sum(x.size for x in self.state)
        expected = ops.cast(loop.count if loop.stop is None else integer(loop.trips), FLOAT64)
        balanced = ops.cast(ops.ufuncs.sqrt(expected * (state_bytes / self.step_bytes)), loop.count.dtype)
        self.length = ops.ufuncs.maximum(balanced, max(STRETCH_BYTES // self.step_bytes, 1))
        replaced: dict[Statement, Block] = {loop: self.first_pass(), self.twin: self.second_pass()}
        return [new for each in self.whole for new in replaced.get(each, [each])]

    def steps(self, loop: For, first: Value, count: Value, stop: Variable | None) -> For:
        """A copy of the loop, for some of its steps."""
        names = {x: x.placeholder() for each in walk(loop.body) for x in each.results}
        index = loop.index.placeholder()
        body = renamed(loop.body, functools.partial(substituted, names=names | {loop.index: index + first}))
        return replace(loop, index=index, count=count, body=body, stop=stop, is_unordered=False)

    def first_pass(self) -> Block:
        loop, writer = self.loop, BlockWriter()
        written = {x for each in self.inside for x in each.writes} - {self.tape}
        rest = list(walk(self.whole[self.whole.index(self.twin) + 1 :]))
        is_needed = loop.stop is not None or any(
            not written.isdisjoint(each.reads) for each in (*self.later, *rest)
        )
        count = (loop.count + self.length - 1) // self.length
        stretches = For(
            loop.index.placeholder(), count, [], math.isqrt(loop.trips) + 1, loop.stop, source=loop.source
        )
        writer.block.append(stretches)
        with writer.inside(stretches.body):
            for variable in self.state:
                with writer.each(variable.size, is_unordered=False) as k:
                    writer.block.append(Push(self.saved, (writer.load(variable, k),)))
            first = stretches.index * self.length
            left = loop.count - first
            steps = (
                ops.ufuncs.minimum(left, self.length)
                if is_needed
                else ops.where(left > self.length, self.length, 0)
            )
            copy = self.steps(loop, first, steps, loop.stop)
            copy.body = expanded(copy.body, lambda each: [] if isinstance(each, Push) else [each])
            writer.block.append(copy)
        return writer.block

    def second_pass(self) -> Block:
        loop, twin, writer = self.loop, self.twin, BlockWriter()
        count = (twin.count + self.length - 1) // self.length
        with writer.each(count, math.isqrt(loop.trips) + 1, is_unordered=False) as back:
            for variable in reversed(self.state):
                with writer.each(variable.size, is_unordered=False) as k:
                    writer.block.append(Pop(self.saved, (value := Value((), variable.dtype),)))
                    writer.assign(variable, variable.size - 1 - k, value)
            first = (count - 1 - back) * self.length
            steps = ops.ufuncs.minimum(twin.count - first, self.length)
            writer.block.append(self.steps(loop, first, steps, None))
            writer.block.append(self.steps(twin, twin.count - first - steps, steps, None))
        return writer.block
