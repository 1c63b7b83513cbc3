"""A native loop as the user wrote it: loops within loops, each with the work of its source lines."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from fusejit.fusion.accesses import FREE
from fusejit.ir import GradientSource, Node, Source, Value
from fusejit.ir.graph import nodes_behind
from fusejit.nests.nest import LoopNest
from fusejit.nests.statements import Block, For, GraphCall


class LineSide(NamedTuple):
    """A source line, or its gradient."""

    source: Source
    is_backward: bool


def side_of(node: Node) -> LineSide | None:
    return node.source and LineSide(node.source, isinstance(node.source, GradientSource))


def op_work(node: Node) -> int:
    """In the op table's units."""
    largest = max(value.size for value in (*node.inputs, *node.outputs))
    return (getattr(node.op, "cost", 2) + 1) * largest


@dataclass(eq=False)
class LoopOutline:
    """The outermost one has no source. Loops over an array's elements belong to their line, not in here."""

    source: Source | None
    nodes: dict[LineSide, list[Node]] = field(default_factory=lambda: defaultdict(list))
    work: dict[LineSide, float] = field(default_factory=lambda: defaultdict(float))
    inner: list[LoopOutline] = field(default_factory=list)

    def walk(self) -> Iterator[LoopOutline]:
        yield self
        for loop in self.inner:
            yield from loop.walk()

    @property
    def total(self) -> float:
        return sum(sum(loop.work.values()) for loop in self.walk())

    @property
    def is_backward(self) -> bool:
        return any(side.is_backward for loop in self.walk() for side in loop.work)

    def settle(self, start: Source | None) -> None:
        """Share the bookkeeping between the lines that need it. What a backward loop repeats is backward."""
        own = {side: work for side, work in self.work.items() if side.source != start} or self.work
        scale = sum(self.work.values()) / (sum(own.values()) or 1)
        is_backward = any(side.is_backward for side in self.work)
        nodes, self.nodes, self.work = self.nodes, defaultdict(list), defaultdict(float)
        for side, work in own.items():
            self.work[LineSide(side.source, is_backward)] += work * scale
            self.nodes[LineSide(side.source, is_backward)] += nodes[side]

    def absorb(self, loop: LoopOutline) -> None:
        """Take in an inner loop. A line's loops in one direction count as one."""
        same = (x for x in self.inner if (x.source, x.is_backward) == (loop.source, loop.is_backward))
        if (twin := next(same, None)) is None:
            self.inner.append(loop)
            return
        for side, work in loop.work.items():
            twin.work[side] += work
            twin.nodes[side] += loop.nodes[side]
        for each in loop.inner:
            twin.absorb(each)


def outline(op: LoopNest, start: Source | None) -> LoopOutline:
    """`start` is the line of the whole nest, to which its bookkeeping belongs."""
    seen: set[Value] = set()

    def add(block: Block, loop: LoopOutline, trips: float) -> None:
        for statement in block:
            nodes = nodes_behind(statement.operands, seen.__contains__)
            seen.update(statement.results, *[node.outputs for node in nodes])
            for node in (*nodes, *(statement.graph.nodes if isinstance(statement, GraphCall) else ())):
                if (side := side_of(node)) and not isinstance(node.op, FREE):
                    loop.nodes[side].append(node)
                    loop.work[side] += trips * op_work(node)
            if isinstance(statement, For):
                is_users = statement.source and not statement.is_unordered
                inner = LoopOutline(statement.source) if is_users else loop
                add(statement.body, inner, trips * statement.trips)
                if inner is not loop and inner.total:
                    loop.absorb(inner)
            else:
                for branch in statement.blocks:
                    add(branch, loop, trips / 2)

    add(op.routine.body, whole := LoopOutline(None), 1)
    for loop in whole.walk():
        loop.settle(start)
    return whole
