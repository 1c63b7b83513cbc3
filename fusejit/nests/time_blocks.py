"""Blocking in time: several steps of a stencil run on one strip of the grid while the cache holds it.

A strip narrows with each step, since its edges need the rows beyond. A second pass then fills the widening
gaps between strips. The strips of a pass are independent, and every element gets the arithmetic that it had.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from fusejit import ops
from fusejit.ir import Value
from fusejit.nests.independence import Independence
from fusejit.nests.ranges import MOST_STEPS, LinearSum
from fusejit.nests.routine import Routine, leaves_of, substituted
from fusejit.nests.scalars import BlockWriter, folded, integer
from fusejit.nests.statements import (
    Assign,
    Block,
    For,
    If,
    Load,
    Statement,
    Swap,
    Variable,
    expanded,
    renamed,
    walk,
)
from fusejit.ops import ufuncs
from fusejit.ops.sources import INDEX

STRIP_BYTES = 640 << 10  # the second-level cache holds them
LARGEST_STRIP_BYTES = 8 << 20  # and the third these
SMALLEST_GRID_BYTES = 256 << 10
FEWEST_STEPS, MOST_BLOCKED_STEPS = 4, 32
FEWEST_STRIPS = 4
EDGE_ROWS = 4  # that a boundary condition may touch


class Reach(NamedTuple):
    """The elements that a stage touches for its row 0, both ends included."""

    variable: Variable
    low: int
    high: int
    writes: bool


@dataclass
class StepPart:
    """A loop whose first `per_row` steps work on `first_row`, or statements that all belong to it."""

    block: Block
    first_row: int = 0
    per_row: int = 0
    reaches: list[Reach] = field(default_factory=list)
    lag: int = 0  # rows by which its strip is narrower at each end


def with_time_blocks(routine: Routine) -> Routine:
    independence = Independence(routine)

    def changed(block: Block) -> Iterator[Statement]:
        for each in block:
            if isinstance(each, For) and independence.holds(each):
                yield each
            elif isinstance(each, For) and (blocked := TimeLoop(each, independence).blocked()):
                yield from blocked
            else:
                yield each.around(*[list(changed(inner)) for inner in each.blocks])

    return routine.with_body(list(changed(routine.body)))


class TimeLoop:
    def __init__(self, loop: For, independence: Independence) -> None:
        self.loop, self.independence = loop, independence
        self.swaps = [each for each in loop.body if isinstance(each, Swap)]
        own = {x for each in loop.body if isinstance(each, For) for x in independence.private(each)}
        written = dict.fromkeys(x for each in walk(loop.body) for x in each.writes)
        nested = {
            x
            for each in loop.body
            for inner in each.blocks
            for y in walk(inner)
            for x in (*y.reads, *y.writes)
        }
        carried = [x for x in written if isinstance(x, Variable) and x not in own]
        # Each strip keeps its own copy of a number that changes with the time alone.
        self.clocks = {x: Variable(x.dtype) for x in carried if x.size == 1 and x not in nested}
        self.grids = [x for x in carried if x not in self.clocks]
        # Variables that change places count as one.
        self.leader = {grid: grid for grid in self.grids}
        for swap in self.swaps:
            old, new = self.leader[swap.first], self.leader[swap.second]
            self.leader = {grid: new if leader is old else leader for grid, leader in self.leader.items()}
        self.pitch: dict[Variable, int] = {}  # elements in a row

    def accesses(self, block: Block) -> list[Load | Assign]:
        return [x for x in walk(block) if isinstance(x, Load | Assign) and x.variable in self.leader]

    def blocked(self) -> Block:
        loop, grid_bytes = self.loop, sum(grid.size * grid.dtype.itemsize for grid in self.grids)
        inside = walk([each for each in loop.body if not isinstance(each, Swap)])
        if loop.stop or grid_bytes < SMALLEST_GRID_BYTES or loop.trips < FEWEST_STEPS:
            return []
        if not all(isinstance(x, Load | Assign | If) or (isinstance(x, For) and not x.stop) for x in inside):
            return []
        if not (stages := self.stages()):
            return []
        rows = max(grid.size // self.pitch[self.leader[grid]] for grid in self.grids)
        # A boundary condition lies deep in the first or the last strip, and so narrows none.
        depths = {id(x): min(x.first_row, rows - x.first_row) for x in stages if x.reaches and not x.per_row}
        edges = [stage for stage in stages if depths.get(id(stage), rows) <= EDGE_ROWS]
        inner = [stage for stage in stages if depths.get(id(stage), rows) > EDGE_ROWS]
        for k, stage in enumerate(inner):
            stage.lag = max([a.lag + d for a in inner[:k] if (d := self.distance(a, stage)) >= 0], default=0)
        pairs = [(a, b, d) for a, b in itertools.product(inner, repeat=2) if (d := self.distance(a, b)) >= 0]
        slope = max([1, *[a.lag + d - b.lag for a, b, d in pairs]])
        margin = max(stage.lag for stage in inner) + max([d for _, _, d in pairs], default=0)
        edge = max([depths[id(a)] + self.distance(a, b) + 1 for a in edges for b in stages], default=0)

        least = 2 * max(margin + slope * FEWEST_STEPS, edge)
        height = max(min(STRIP_BYTES * rows // grid_bytes, rows // FEWEST_STRIPS), least)
        if (
            height * grid_bytes > LARGEST_STRIP_BYTES * rows
            or (strips := rows // height // 2 * 2) < FEWEST_STRIPS
        ):
            return []
        height = rows // strips
        steps = min((height // 2 - margin) // slope, MOST_BLOCKED_STEPS)
        return self.in_strips(stages, strips, height, steps, slope)

    def stages(self) -> list[StepPart]:
        """Nothing, unless each part of a step keeps near one row, or touches no grid."""
        body, stages, end = self.loop.body, list[StepPart](), 0
        last_use = {x: k for k, each in enumerate(body) for y in walk([each]) for x in leaves_of(y.operands)}
        for k, each in enumerate(body):
            if k >= end:
                stages.append(StepPart([]))
            stages[-1].block.append(each)
            # What is read from a grid stays with all that uses it.
            if isinstance(each, Load) and (each.variable in self.leader or k < end):
                end = max(end, last_use.get(each.result, k) + 1)
        for stage in stages:
            if isinstance(loop := stage.block[0], For):
                for each in self.accesses(stage.block):
                    leader, stride = (
                        self.leader[each.variable],
                        LinearSum.of(each.index).terms.get(loop.index, 0),
                    )
                    self.pitch[leader] = max(self.pitch.get(leader, 1), stride)
        return stages if all(map(self.measure, stages)) and any(stage.per_row for stage in stages) else []

    def measure(self, stage: StepPart) -> bool:
        accesses, loop = self.accesses(stage.block), stage.block[0]
        if not accesses:
            return isinstance(loop, Load | Assign | Swap)
        if any(isinstance(x, Swap) or not self.clocks.keys().isdisjoint(x.writes) for x in stage.block):
            return False
        if any(self.leader[each.variable] not in self.pitch for each in accesses):
            return False
        pitches = [self.pitch[self.leader[each.variable]] for each in accesses]
        positions = [LinearSum.of(each.index) for each in accesses]
        bounds = [each.bounds(self.independence.ranges) for each in positions]
        ends = [end // pitch for pair, pitch in zip(bounds, pitches, strict=True) for end in pair]
        if max(ends) - min(ends) > EDGE_ROWS:
            if not (
                isinstance(loop, For)
                and isinstance(folded(loop.count), int)
                and self.independence.holds(loop)
            ):
                return False
            strides = [each.terms.get(loop.index, 0) for each in positions]
            stage.per_row = pitches[0] // max(strides[0], 1)
            if any(stride * stage.per_row != pitch for stride, pitch in zip(strides, pitches, strict=True)):
                return False
            rests = [
                LinearSum({x: k for x, k in p.terms.items() if x is not loop.index}, p.constant)
                for p in positions
            ]
            bounds = [each.bounds(self.independence.ranges) for each in rests]
            bounds = [
                (low, high + pitch - stride)
                for (low, high), pitch, stride in zip(bounds, pitches, strides, strict=True)
            ]
        stage.first_row = bounds[-1][0] // pitches[-1]
        for each, (low, high), pitch in zip(accesses, bounds, pitches, strict=True):
            shift = stage.first_row * pitch
            stage.reaches.append(
                Reach(self.leader[each.variable], low - shift, high - shift, isinstance(each, Assign))
            )
        return True

    def distance(self, first: StepPart, second: StepPart) -> int:
        """The most rows by which two parts of these stages that depend on each other lie apart, or -1."""
        return max(
            (
                max(a.high - b.low, b.high - a.low) // self.pitch[a.variable]
                for a, b in itertools.product(first.reaches, second.reaches)
                if a.variable is b.variable and (a.writes or b.writes)
            ),
            default=-1,
        )

    def in_strips(self, stages: Sequence[StepPart], strips: int, height: int, most: int, slope: int) -> Block:
        loop, writer = self.loop, BlockWriter()
        blocks = For(Value((), INDEX), (loop.count + (most - 1)) // most, [], loop.trips, source=loop.source)
        steps = ufuncs.minimum(loop.count - blocks.index * most, most)
        with writer.inside(blocks.body):
            with (
                writer.each(2, is_unordered=False) as fills_gaps,
                writer.each(strips - integer(fills_gaps), strips) as strip,
            ):
                for clock, own in self.clocks.items():
                    writer.assign(own, 0, writer.load(clock))
                is_gap, number = integer(fills_gaps) > 0, integer(strip)
                left = ops.where(number > 0, number * height, -MOST_STEPS)
                right = ops.where(number < strips - 1, (number + 1) * height, MOST_STEPS)
                with writer.each(steps, most, is_unordered=False) as step:
                    names = {loop.index: blocks.index * most + integer(step)}
                    for stage in stages:
                        lag = integer(step) * slope + stage.lag
                        ends = (
                            ops.where(is_gap, right - lag, left + lag),
                            ops.where(is_gap, right + lag, right - lag),
                        )
                        writer.block += expanded(_on_rows(stage, *ends, names), self.with_own_clock)
                # A thread has its own pointers, and needs them as they were for its next strip.
                with writer.each(steps, most, is_unordered=False):
                    writer.block += map(copy.copy, self.swaps[::-1])
            passes = blocks.body[0]
            assert isinstance(passes, For) and isinstance(passes.body[0], For)
            passes.body[0] = replace(passes.body[0], is_unordered=False, common=tuple(self.grids))
            with writer.each(steps, most, is_unordered=False) as step:
                rest = [each for stage in stages if not stage.reaches for each in stage.block]
                names = {x: x.placeholder() for each in rest for x in each.results}
                names[loop.index] = blocks.index * most + integer(step)
                writer.block += map(copy.copy, renamed(rest, lambda x: substituted(x, names)))
        return [blocks]

    def with_own_clock(self, statement: Statement) -> Block:
        if isinstance(statement, Load | Assign) and statement.variable in self.clocks:
            return [replace(statement, variable=self.clocks[statement.variable])]
        return [statement]


def _on_rows(stage: StepPart, start: Value, stop: Value, names: dict[Value, Value]) -> Block:
    block, loop = stage.block, stage.block[0]
    if stage.per_row and isinstance(loop, For):
        rows = -(-int(ops.constant_of(loop.count)) // stage.per_row)
        first, last = (
            ufuncs.minimum(
                ufuncs.minimum(ufuncs.maximum(end - stage.first_row, 0), rows) * stage.per_row, loop.count
            )
            for end in (start, stop)
        )
        index = Value((), INDEX)
        names[loop.index] = first + index
        return [
            replace(
                loop,
                index=index,
                count=last - first,
                body=renamed(loop.body, lambda x: substituted(x, names)),
            )
        ]
    block = renamed(block, lambda x: substituted(x, names))
    return [If((start <= stage.first_row) & (stop > stage.first_row), block)] if stage.reaches else block
