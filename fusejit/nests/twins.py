"""Stencils without copies: a step writes a twin of its grid, and the two change places.

Tracing leaves `u[1:-1] = f(u)` as a loop into a temporary and one that copies it back, and `old = u.copy()`
as a copy ahead of the loop. Either way only the elements around the written box need copying.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from fusejit import ops
from fusejit.ir import Value
from fusejit.nests.independence import Independence
from fusejit.nests.ranges import LinearSum
from fusejit.nests.routine import Places, Routine, substituted
from fusejit.nests.scalars import BlockWriter, Offset, folded, integer, plus, times
from fusejit.nests.statements import (
    Assign,
    Block,
    For,
    GraphCall,
    If,
    Load,
    Statement,
    Swap,
    Variable,
    renamed,
    walk,
)

SMALLEST_GRID = 256  # elements


class GridSweep(NamedTuple):
    """Loops of fixed lengths, one inside another, whose one write fills a box in rising order."""

    loops: list[For]
    store: Assign
    start: int
    counts: list[int]
    strides: list[int]

    def spans(self) -> list[int]:
        """From the first element to past the last: of the box, of one step of each loop, and so on inward."""
        reaches = [(count - 1) * stride for count, stride in zip(self.counts, self.strides, strict=True)]
        return [sum(reaches[depth:]) + 1 for depth in range(len(reaches) + 1)]

    def copies(self) -> Load | None:
        body = self.loops[-1].body
        is_copy = len(body) == 2 and isinstance(body[0], Load) and body[0].result is self.store.value
        return body[0] if is_copy and isinstance(body[0], Load) else None


def as_sweep(statement: Statement) -> GridSweep | None:
    loops: list[For] = []
    body = [statement]
    while len(body) == 1 and isinstance(body[0], For) and body[0].is_unordered:
        loops.append(body[0])
        body = body[0].body
    if not (loops and body and isinstance(body[-1], Assign) and all(isinstance(x, Load) for x in body[:-1])):
        return None
    position = LinearSum.of(body[-1].index)
    counts = [count for loop in loops if isinstance(count := folded(loop.count), int)]
    if len(counts) < len(loops) or position.terms.keys() != {loop.index for loop in loops}:
        return None
    sweep = GridSweep(
        loops, body[-1], position.constant, counts, [position.terms[loop.index] for loop in loops]
    )
    rises = all(stride >= span for stride, span in zip(sweep.strides, sweep.spans()[1:], strict=True))
    return sweep if rises and sweep.strides[-1] == 1 else None


def with_twins(routine: Routine, *, in_one_loop: bool = False) -> Routine:
    """It may swap an output, so it comes last: the back end has to mind that.

    `in_one_loop` makes each sweep one loop over the whole grid, as a GPU's threads want it.
    """
    sweeping = _over_grid if in_one_loop else _around_box
    independence = Independence(routine)

    def changed(block: Block, repeats: bool) -> Block:
        new: Block = []
        pending = block[::-1]
        while pending:
            each = pending.pop()
            if repeats and pending and (pair := _without_copy(each, pending[-1], independence, sweeping)):
                pending.pop()
                new += pair
            elif isinstance(each, For) and independence.holds(each):  # its steps are for threads
                new.append(each)
            else:
                new.append(each.around(*[changed(x, repeats or isinstance(each, For)) for x in each.blocks]))
        return new

    return routine.with_body(changed(routine.body, False))


def without_copies_for_calls(routine: Routine) -> Routine:
    """A call reads a variable itself, where a copy of it was made for nothing else."""
    users = Places(routine.body).users

    def original(block: Block, call: GraphCall, variable: Variable) -> Variable:
        """Takes the copy out of `block`, which ends just before the call."""
        for k in reversed(range(len(block))):
            sweep = as_sweep(block[k])
            if sweep and sweep.store.variable is variable and (load := sweep.copies()):
                source = load.variable
                is_whole = LinearSum.of(load.index) == LinearSum.of(sweep.store.index)
                is_kept = not any(source in each.writes for each in walk([*block[k:], call]))
                if is_whole and is_kept and source.size == variable.size == math.prod(sweep.counts):
                    del block[k]
                    return source
        return variable

    def changed(block: Block) -> Block:
        new: Block = []
        for each in block:
            if isinstance(each, GraphCall):
                given = [original(new, each, x) if len(users[x]) == 2 else x for x in each.inputs]
                each = replace(each, inputs=tuple(given))
            new.append(each.around(*map(changed, each.blocks)))
        return new

    return routine.with_body(changed(routine.body))


def _without_copy(
    before: Statement,
    after: Statement,
    independence: Independence,
    sweeping: Callable[[GridSweep, GridSweep, Variable, Variable], Block],
) -> Block:
    first, second = as_sweep(before), as_sweep(after)
    if first is None or second is None:
        return []
    middle, grid = first.store.variable, second.store.variable
    users, inside = independence.places.users[middle], {*walk([before, after])}
    if (
        not max(SMALLEST_GRID, grid.size // 2) <= middle.size <= grid.size
        or middle is grid
        or middle.dtype != grid.dtype
        or middle in independence.shared
        or not inside.issuperset(users)
        or first.spans()[0] != middle.size
        or first.spans()[1:] != first.strides
    ):
        return []
    if (load := second.copies()) and load.variable is middle and len(users) == 2:
        position = LinearSum(dict(zip([loop.index for loop in second.loops], first.strides, strict=False)), 0)
        if first.counts == second.counts and LinearSum.of(load.index) == position:
            twin = Variable(grid.dtype, grid.size)
            return [*sweeping(first, second, grid, twin), Swap(grid, twin)]
    if (load := first.copies()) and load.variable is grid and middle.size == grid.size:
        reads_grid = any(grid in each.reads for each in second.loops[-1].body)
        is_whole = LinearSum.of(load.index) == LinearSum.of(first.store.index)
        if is_whole and not reads_grid and 2 * second.spans()[0] > grid.size:
            return [Swap(grid, middle), *sweeping(second, second, middle, grid)]
    return []


def _around_box(sweep: GridSweep, box: GridSweep, source: Variable, target: Variable) -> Block:
    """The sweep's values go to the box in `target`, and all else comes from `source`."""
    writer, spans = BlockWriter(), box.spans()

    def copy(start: Offset, length: Offset, most: int) -> None:
        if most:
            with writer.each(length, most) as k:
                at = plus(start, k)
                writer.assign(target, at, writer.load(source, at))

    def add_loop(depth: int, start: Offset) -> None:
        if depth == len(sweep.loops):
            writer.block += [*sweep.loops[-1].body[:-1], Assign(target, integer(start), sweep.store.value)]
            return
        loop = sweep.loops[depth].around([])
        writer.block.append(loop)
        with writer.inside(loop.body):
            here, gap = (
                plus(start, times(loop.index, box.strides[depth])),
                box.strides[depth] - spans[depth + 1],
            )
            add_loop(depth + 1, here)
            length: Value = ops.where(loop.index < box.counts[depth] - 1, integer(gap), integer(0))
            copy(plus(here, spans[depth + 1]), length, gap)

    copy(0, box.start, box.start)
    add_loop(0, box.start)
    end = box.start + spans[0]
    copy(end, target.size - end, target.size - end)
    return writer.block


def _over_grid(sweep: GridSweep, box: GridSweep, source: Variable, target: Variable) -> Block:
    writer = BlockWriter()
    with writer.each(target.size) as k:
        rest, names = integer(k) - box.start, dict[Value, Value]()
        branch = If(rest >= 0)
        for loop, count, stride in zip(sweep.loops, box.counts, box.strides, strict=True):
            names[loop.index] = digit = rest // stride if stride > 1 else rest
            rest, branch.condition = rest - digit * stride, branch.condition & (digit < count)
        body = [*sweep.loops[-1].body[:-1], Assign(target, integer(k), sweep.store.value)]
        branch.then = renamed(body, lambda x: substituted(x, names))
        writer.block.append(branch)
        with writer.inside(branch.otherwise):
            writer.assign(target, k, writer.load(source, k))
    return writer.block
