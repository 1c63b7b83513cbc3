"""Which arrays of a traced nest are stored, and which are computed element by element where they are used."""

from __future__ import annotations

import bisect
from collections import defaultdict
from typing import TypeAlias

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.expansion.windows import RAGGED, Interval, RaggedReduce, WindowRead, WindowWrite
from fusejit.ir import Node, Value
from fusejit.ir.graph import nodes_behind
from fusejit.nests.routine import Places
from fusejit.nests.statements import Block, Statement, walk
from fusejit.regions.rules import Magnitude, Renamed, StopGradient

SMALL = 16  # elements. Such an array is held as that many numbers.
SOURCES = (ops.Const, ops.Iota)
ELEMENTWISE = (ops.Pointwise, Magnitude, StopGradient, Renamed)
Root: TypeAlias = Node | Statement


def is_small(value: Value) -> bool:
    return value.size <= SMALL and RAGGED not in value.shape


def is_constant(value: Value) -> bool:
    return isinstance(value.op, SOURCES) or (isinstance(value.op, ops.Table) and is_small(value))


class ArrayPlacement:
    """`inlined` nodes have no place. `outer` values come from before the nest. `copied` reads cannot wait."""

    def __init__(self, body: Block) -> None:
        self.places = places = Places(body)
        intervals = sorted(
            (x for x in places.number if isinstance(x, Interval)), key=lambda x: x.serials.start
        )
        starts = [interval.serials.start for interval in intervals]

        def interval_of(serial: int) -> Interval | None:
            found = intervals[bisect.bisect_right(starts, serial) - 1] if intervals else None
            return found if found and serial in found.serials else None

        def is_boundary(value: Value) -> bool:
            return is_constant(value) or not value.operands or interval_of(value.serial) is None

        operands = [(x, each) for each in walk(body) for x in each.operands]
        nodes = nodes_behind([x for x, _ in operands], is_boundary)
        self.interval = {node: found for node in nodes if (found := interval_of(node.serial))}
        members: dict[Interval, list[Node]] = defaultdict(list)
        for node, interval in self.interval.items():
            members[interval].append(node)
        for interval in intervals:
            interval.nodes = members[interval]

        self.roots: dict[Value, dict[Root, None]] = defaultdict(dict)  # what reads each, in the end
        self.repeated: set[Value] = set()  # some root reads each of its elements many times
        self.inlined: set[Node] = set()
        for x, statement in operands:
            self.roots[x][statement] = None
        for node in reversed(nodes):
            self._decide(node)
        self.outer = [
            x for x in self.roots if is_boundary(x) and not is_constant(x) and x not in places.maker
        ]
        self.outer.sort(key=lambda x: x.serial)
        behind = nodes_behind(self.outer, lambda x: x.serial < starts[0]) if starts else ()
        if any(x in places.maker for node in behind for x in node.inputs):
            raise TraceError("a value from an earlier attempt at this loop has been kept.")
        self.copied = {
            read.result
            for read in places.number
            if isinstance(read, WindowRead) and not is_small(read.result)
            if any(self.is_overwritten(read, root) for root in self.roots[read.result])
        }

    def _statement(self, root: Root) -> Statement:
        return self.interval[root] if isinstance(root, Node) else root

    def _decide(self, node: Node) -> None:
        op, y, block_of = node.op, node.outputs[0], self.places.block_of
        roots = {root: None for value in node.outputs for root in self.roots.get(value, ())}
        is_repeated = not self.repeated.isdisjoint(node.outputs)
        if RAGGED in y.shape or (isinstance(op, ops.View) and not is_small(y)):
            is_inlined = True
        elif is_small(y) or not isinstance(op, (*ELEMENTWISE, ops.Gather)):
            is_inlined = False
        else:
            here = block_of[self.interval[node]]
            is_here = all(block_of[self._statement(root)] is here for root in roots)
            is_inlined = len(roots) == 1 and is_here and not is_repeated
        if is_inlined:
            self.inlined.add(node)
        for x in node.inputs:
            self.roots[x] |= roots if is_inlined else {node: None}
        is_product = isinstance(op, ops.Broadcast) or op.name == "matmul"
        if (is_inlined and is_repeated) or (is_product and not isinstance(op, RaggedReduce)):
            self.repeated.update(node.inputs)

    def is_overwritten(self, read: WindowRead, root: Root) -> bool:
        """Whether the memory may change between the read and its use, other than by that use itself."""
        places, user = self.places, self._statement(root)
        first, last = places.number[read], places.number[user]
        around = places.loops_around(read)
        again = [loop for loop in places.loops_around(user) if loop not in around]
        if again:
            last = places.number[again[0]] + sum(1 for _ in walk(again[:1]))
        variable = read.window.variable
        return any(first < places.number[x] < last for x in places.users[variable] if variable in x.writes)

    def is_worth_packing(self, read: WindowRead) -> bool:
        """Whether it is a column that is gone through again and again, as by a matrix's rows."""
        x, window = read.result, read.window
        strides = [stride for stride, extent in zip(window.strides, x.shape, strict=True) if extent != 1]
        if x not in self.repeated or is_small(x) or len(strides) != 1 or strides[0] in (-1, 0, 1):
            return False
        results = [root.outputs[0] if isinstance(root, Node) else root.operands[-1] for root in self.roots[x]]
        return not all(map(is_small, results))

    def scatters_in_place(self, write: WindowWrite) -> bool:
        """Whether this is `x[indices] = ...`, which then need not copy `x`."""
        value = write.value
        if not isinstance(value.op, ops.Scatter) or is_small(value) or list(self.roots[value]) != [write]:
            return False
        read = self.places.maker.get(value.operands[0])
        if not isinstance(read, WindowRead) or read.window != write.window:
            return False
        assert value.node is not None
        is_next = self.places.block_of[self.interval[value.node]] is self.places.block_of[write]
        between = range(self.places.number[self.interval[value.node]], self.places.number[write])
        return is_next and len(between) == 1 and not self.is_overwritten(read, write)
