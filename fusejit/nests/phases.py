"""A nest as a few launches on a GPU: a thread for each step of an independent loop, and one for the rest.

A loop or a branch around large arrays or a call stays on the host, which makes the launches of its body.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from fusejit import ops
from fusejit.ir import Value, apply
from fusejit.nests.independence import Independence, work_of
from fusejit.nests.ranges import Ranges
from fusejit.nests.routine import Routine, leaves_of, substituted
from fusejit.nests.scalars import FLOAT64, BlockWriter, added_terms, integer, plus, times
from fusejit.nests.statements import (
    Assert,
    Assign,
    Block,
    Draw,
    For,
    GraphCall,
    If,
    Load,
    Pop,
    Push,
    Statement,
    Swap,
    Tape,
    Variable,
    expanded,
    has_calls,
    has_effects,
    renamed,
    value_graph,
    walk,
)
from fusejit.ops.sources import INDEX

FEWEST_THREADS = 8
THREADED_WORK = 2000  # instructions. Less is not worth a launch.
LARGEST_SERIAL_ARRAY = 256  # elements that one thread goes through in the time of a launch
MOST_ARRAYS = 200  # CUDA allows 512 arguments, and an array may bring a size with it
TAPE_IS_FULL = 1 << 40  # a status


class AtomicAdd(Assign):
    """Adds `value` to the element, whatever other threads add."""


@dataclass(eq=False)
class Phase:
    """Each thread runs `block`, and then its share of `loop`. Without a loop there is one thread."""

    block: Block = field(default_factory=list)
    loop: For | None = None
    private: list[Variable] = field(default_factory=list)
    is_repeated: bool = False

    @property
    def statements(self) -> list[Statement]:
        return list(walk(self.block if self.loop is None else [*self.block, self.loop]))


@dataclass
class Repeat:
    """The host runs `steps` so many times, or until `stop`. It works out a count that is not `stored`."""

    index: Value
    count: Value
    stored: Variable | None
    stop: Variable | None
    steps: list[HostStep]


HostStep: TypeAlias = Phase | Repeat | Swap | GraphCall


def objection(routine: Routine, may_call: bool = True) -> str | None:
    """Why a GPU does better with the loop unrolled, which launches kernels for each step."""
    if has_effects(routine.body) or any(isinstance(each, Draw) for each in walk(routine.body)):
        return "a step makes a draw or a message, which a GPU's thread cannot."
    if not may_call and has_calls(routine.body):
        return "a step makes a library call for each example, which a GPU's thread cannot."
    if len(routine.inputs) + len(routine.outputs) > MOST_ARRAYS:
        return f"the loop uses over {MOST_ARRAYS} arrays and numbers, too many for a GPU kernel's arguments."
    if host_loops(routine) and any(
        phase.is_repeated and _largest_array(phase.block) > LARGEST_SERIAL_ARRAY
        for phase in Phases(routine, may_reorder_sums=False).list
    ):
        return "one thread would sum or scan a large array, so on a GPU each step has kernels of its own."
    return None


def host_loops(routine: Routine) -> list[For]:
    """Those whose steps the host launches."""
    independence = Independence(routine)

    def within(block: Block) -> Iterator[Statement]:
        for each in block:
            if _is_wide(each, independence.holds):
                yield each
                for inner in each.blocks:
                    yield from within(inner)

    return [each for each in within(routine.body) if isinstance(each, For)]


def _is_wide(statement: Statement, suits_threads: Callable[[For], object]) -> bool:
    """Whether it is a loop or a branch that has more work for threads inside it than in its own steps."""
    if not statement.blocks or (isinstance(statement, For) and statement.is_unordered):
        return False
    if has_calls([statement]):
        return True
    if (largest := max(map(_largest_array, statement.blocks))) <= LARGEST_SERIAL_ARRAY:
        return False
    return not (isinstance(statement, For) and statement.trips >= largest and suits_threads(statement))


def _largest_array(block: Block) -> int:
    sizes = [
        max(map(_largest_array, each.blocks))
        * (each.trips if isinstance(each, For) and each.is_unordered else 1)
        for each in block
        if each.blocks
    ]
    return max(sizes, default=1)


def _without_swap(statement: Statement) -> Block:
    if not isinstance(statement, Swap):
        return [statement]
    writer, first, second = BlockWriter(), statement.first, statement.second
    with writer.each(first.size) as k:
        a, b = writer.load(first, k), writer.load(second, k)
        writer.assign(first, k, b)
        writer.assign(second, k, a)
    return writer.block


def _words(block: Block) -> list[tuple[Tape, int]] | None:
    """How far each push and pop moves its tape, in all. None if that depends on the data."""
    moves: list[tuple[Tape, int]] = []
    for each in block:
        if isinstance(each, Push | Pop):
            moves.append((each.tape, len(each.values) * (1 if isinstance(each, Push) else -1)))
        elif any(isinstance(inner, Push | Pop) for inner in walk([each])):
            count = ops.constant_of(each.count) if isinstance(each, For) and each.stop is None else None
            if count is None or (inner := _words(each.blocks[0])) is None:
                return None
            moves += [(tape, words * max(int(count), 0)) for tape, words in inner]
    return moves


class Phases:
    """Tapes become variables of float64, whose `room` the launch sets."""

    def __init__(self, routine: Routine, *, may_reorder_sums: bool) -> None:
        self.independence, self.may_reorder_sums = Independence(routine), may_reorder_sums
        graph = value_graph(routine.body)
        self.readers = Counter(x for each in walk(routine.body) for x in each.operands)
        self.readers.update(x for node in graph.nodes for x in node.inputs)
        pushes = [each for each in walk(routine.body) if isinstance(each, Push)]
        self.tapes = {each.tape: Variable(FLOAT64, 0) for each in pushes}
        self.tops = {tape: Variable(INDEX) for tape in self.tapes}
        self.room = Value((), INDEX)
        self.expected_words, self.most_words = (
            sum(
                len(x.values) * math.prod(map(steps, self.independence.places.loops_around(x)))
                for x in pushes
            )
            for steps in (lambda loop: loop.trips, functools.partial(_most_steps, self.independence.ranges))
        )
        self.popped: dict[Value, Value] = {}  # what stands for each result of a `Pop`
        self.list: list[Phase] = []
        # What the host knows without asking the GPU: the indices of its own loops, and the nest's inputs.
        self.given = {
            each.result: each
            for each in routine.body
            if isinstance(each, Load) and each.variable in routine.inputs and each.variable.size == 1
        }
        self.indices: list[Value] = []
        self.steps = self.steps_of(routine.body, False)
        self.hand_on_values()
        self.list = [phase for phase in self.list if phase.statements]

    def steps_of(self, block: Block, is_repeated: bool) -> list[HostStep]:
        steps: list[HostStep] = []

        def begin(phase: Phase) -> None:
            phase.is_repeated = is_repeated
            steps.append(phase)
            self.list.append(phase)

        begin(Phase())
        for each in block:
            if isinstance(each, GraphCall) or (isinstance(each, Swap) and is_repeated):
                steps.append(each)
            elif isinstance(each, For) and _is_wide(each, self.for_threads):
                steps.append(self.repeat(each.index, each.count, each.stop, each.body))
            elif isinstance(each, If) and _is_wide(each, self.for_threads):
                for truth, side in zip((each.condition, ~each.condition), each.blocks, strict=True):
                    if side:
                        steps.append(self.repeat(Value((), INDEX), ops.cast(truth, INDEX), None, side))
                        begin(Phase())
                continue
            elif isinstance(each, For) and (threaded := self.threaded(each)):
                begin(threaded)
            else:
                self.list[-1].block += self.untaped(expanded([each], _without_swap), self.tops)
                continue
            begin(Phase())
        return steps

    def repeat(self, index: Value, count: Value, stop: Variable | None, body: Block) -> Repeat:
        is_known = all(x in self.given or x in self.indices for x in leaves_of([count]))
        stored = None if is_known else Variable(INDEX)
        if stored is not None:
            self.list[-1].block.append(Assign(stored, integer(0), count))
        self.indices.append(index)
        return Repeat(index, count, stored, stop, self.steps_of(body, True))

    def untaped(self, block: Block, tops: dict[Tape, Variable]) -> Block:
        def on_memory(each: Statement) -> Block:
            if not isinstance(each, Push | Pop):
                return [each]
            writer, memory = BlockWriter(), self.tapes[each.tape]
            top = writer.load(tops[each.tape])
            moved = top + len(each.values) * (1 if isinstance(each, Push) else -1)
            writer.assign(tops[each.tape], 0, moved)
            writer.block += [Assert(moved <= self.room, TAPE_IS_FULL)] * isinstance(each, Push)
            for k, x in enumerate(each.values):
                is_float = ops.is_float(x.dtype)
                if isinstance(each, Push):
                    word = (
                        ops.cast(x, FLOAT64) if is_float else apply(ops.Bitcast(FLOAT64), ops.cast(x, INDEX))
                    )
                    writer.assign(memory, plus(top, k), word)
                else:
                    word = writer.load(memory, plus(moved, k))
                    self.popped[x] = ops.cast(word if is_float else apply(ops.Bitcast(INDEX), word), x.dtype)
            return writer.block

        return expanded(block, on_memory)

    def summed(self, loop: For) -> Block | None:
        """Its body, in which steps that meet only add. None if they meet in another way."""
        kinds = Load | Assign | Assert | For | If | Push | Pop
        if loop.stop is not None or not all(isinstance(each, kinds) for each in walk(loop.body)):
            return None
        met = self.independence.conflicts(loop)
        if met and not self.may_reorder_sums:
            return None
        loads = {x.result: x for x in walk(loop.body) if isinstance(x, Load) and x.variable in met}
        changes: dict[Statement, Block] = {}
        for store in [x for x in walk(loop.body) if isinstance(x, Assign) and x.variable in met]:
            first, terms = added_terms(store.value, self.readers)
            load = loads.pop(first, None)
            if load is None or (load.variable, load.index) != (store.variable, store.index) or not terms:
                return None
            changes |= {load: [], store: [AtomicAdd(store.variable, store.index, term) for term in terms]}
        return None if loads else expanded(loop.body, lambda each: changes.get(each, [each]))

    def merged(self, loop: For) -> For | None:
        """One loop for it and for those of fixed length that it only leads to."""
        if (body := self.summed(loop)) is None:
            return None
        *head, last = loop.body
        count = ops.constant_of(last.count) if isinstance(last, For) else None
        written = {x for each in walk([last]) for x in each.writes}
        can_sink = all(isinstance(each, Load | Assert) and written.isdisjoint(each.reads) for each in head)
        is_plain = isinstance(last, For) and count and count > 0 and not self.independence.conflicts(last)
        inner = self.merged(last) if isinstance(last, For) and is_plain and can_sink else None
        if inner is None or self.independence.conflicts(loop):
            return replace(loop, body=body)
        index = loop.index.placeholder()
        names = {loop.index: index // inner.count, inner.index: index % inner.count}
        body = renamed([*head, *inner.body], functools.partial(substituted, names=names))
        return For(index, loop.count * inner.count, body, loop.trips * inner.trips, source=loop.source)

    def for_threads(self, original: For) -> For | None:
        is_large = (
            original.trips * work_of(original.body) >= THREADED_WORK
            or _largest_array([original]) > LARGEST_SERIAL_ARRAY
        )
        loop = self.merged(original) if is_large else None
        if loop is None or loop.trips < FEWEST_THREADS or (moves := _words(loop.body)) is None:
            return None
        return None if len({(tape, words > 0) for tape, words in moves}) > len(dict(moves)) else loop

    def threaded(self, original: For) -> Phase | None:
        if (loop := self.for_threads(original)) is None:
            return None
        moves = _words(loop.body) or []
        # Each step has the stretch of a tape that it would have if they ran in turn.
        before, start = BlockWriter(self.list[-1].block), BlockWriter()
        tops = {tape: Variable(INDEX) for tape, _ in moves}
        for tape, top in tops.items():
            first, words = before.load(self.tops[tape]), sum(n for own, n in moves if own is tape)
            before.assign(self.tops[tape], 0, first + ops.ufuncs.maximum(loop.count, 0) * words)
            start.assign(top, 0, integer(plus(first, times(loop.index, words))))
        loop = replace(loop, body=start.block + self.untaped(loop.body, tops))
        return Phase([], loop, [*self.independence.private(original), *tops.values()])

    def hand_on_values(self) -> None:
        """What a phase has loaded reaches later ones through memory."""
        rename = functools.partial(substituted, names=self.popped)
        makers: dict[Value, Phase] = {}
        kept: dict[Value, Variable] = {}
        for phase in self.list:
            phase.block = renamed(phase.block, rename)
            if phase.loop is not None:
                phase.loop = phase.loop.renamed(rename).around(renamed(phase.loop.body, rename))
            statements = phase.statements
            for leaf in leaves_of([x for each in statements for x in each.operands]):
                if leaf in makers:
                    if leaf not in kept:
                        kept[leaf] = Variable(leaf.dtype)
                        makers[leaf].block.append(Assign(kept[leaf], integer(0), leaf))
                    phase.block.insert(0, Load(leaf, kept[leaf], integer(0)))
            makers |= {x: phase for each in statements for x in each.results}


def _most_steps(ranges: Ranges, loop: For) -> int:
    return ranges.of(loop.index)[1] + 1
