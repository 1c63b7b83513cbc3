"""Bands: the ops around a matrix product that can all be cut into the same blocks of rows."""

from __future__ import annotations

import functools
import math
from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from fusejit import ops
from fusejit.fusion.cuts import Cut, cuts
from fusejit.ir import Graph, Node, Value
from fusejit.ops.matmul import Matmul, inner_extent, suits_library
from fusejit.ops.views import ends_long_chain

FEWEST_ROWS = 8  # that a reshape may leave
VIRTUAL_BYTES, VIRTUAL_RATIO, DEEPEST_VIRTUAL = 8 << 20, 8, 128


class Slab(NamedTuple):
    """An array as a block sees it: cut along `axis`, or whole."""

    value: Value
    axis: int | None


@dataclass
class Band:
    """`members` are in running order and hold no view: those are made again wherever they are read."""

    rows: int
    members: dict[Node, Cut]
    reads: dict[Node, list[Slab]]  # the arrays behind each member's inputs
    inputs: list[Slab]
    outputs: list[Slab]


def is_view(value: Value) -> bool:
    return isinstance(value.op, ops.View | ops.Const) and not ends_long_chain(value)


class BandFinder:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.returned = graph, set(graph.outputs)
        self.readers: dict[Value, list[tuple[Node, int]]] = defaultdict(list)
        for node in graph.nodes:
            for position, value in enumerate(node.inputs):
                self.readers[value].append((node, position))
        self.cuts = functools.cache(lambda node: [] if suits_library(node) else list(cuts(node)))

    def view_cut(self, slab: Slab, rows: int) -> Cut | None:
        """How a block makes this view, if it can."""
        value, axis = slab
        if axis is None or value.node is None or not is_view(value):
            return None
        return next(
            (c for c in self.cuts(value.node) if c.output == axis and fits(value.node, c, rows)), None
        )

    def source(self, slab: Slab, rows: int) -> Slab | None:
        """The array behind a view. A constant has none."""
        while (cut := self.view_cut(slab, rows)) is not None:
            if not cut.inputs:
                return None
            slab = Slab(slab.value.operands[0], cut.inputs[0])
        return slab

    def spread(self, seed: Node, cut: Cut, rows: int) -> tuple[dict[Node, Cut], int]:
        """Cut the neighbours of `seed` to match it, and theirs. A reshape may call for fewer, larger rows."""
        found: dict[Node, Cut] = {}
        pending, seen, coarser = deque[Slab](), set[Slab](), rows

        def offer(node: Node, choices: list[Cut]) -> None:
            nonlocal coarser
            if node in found or not choices:
                return
            if not fits(node, choices[0], rows):
                common = math.gcd(coarser, *extents(node, choices[0]))
                coarser = common if common >= FEWEST_ROWS else coarser
                return
            if not is_view(node.output):
                found[node] = choices[0]
            for slab in map(Slab, (*node.inputs, node.output), (*choices[0].inputs, choices[0].output)):
                # What is the same in every row relates none of its readers.
                behind = self.source(slab, rows)
                if slab not in seen and behind and behind.axis is not None:
                    seen.add(slab)
                    pending.append(slab)

        offer(seed, [cut])
        while pending:
            value, axis = pending.popleft()
            if value.node:
                offer(value.node, [each for each in self.cuts(value.node) if each.output == axis])
            for reader, position in self.readers[value]:
                offer(reader, [each for each in self.cuts(reader) if each.inputs[position] == axis])
        return found, coarser

    def bands(self, seed: Node, cut: Cut) -> Iterator[Band]:
        """With the elementwise work that only later steps read, and without it."""
        rows = extents(seed, cut)[0]
        found, coarser = self.spread(seed, cut, rows)
        if coarser != rows:
            rows, (found, _) = coarser, self.spread(seed, cut, coarser)
        reads = {
            node: [slab for each in map(Slab, node.inputs, cut.inputs) if (slab := self.source(each, rows))]
            for node, cut in found.items()
        }
        members = self.stage_of(seed, found, reads)
        yield self.band(rows, members, reads)
        needed: dict[Node, Cut] = {}
        for node in reversed(members):
            if not isinstance(node.op, ops.Pointwise) or any(
                reader in needed or reader not in found for reader in self.users(node.output)
            ):
                needed[node] = members[node]
        if len(needed) < len(members):
            yield self.band(rows, dict(reversed(needed.items())), reads)

    def stage_of(self, seed: Node, found: dict[Node, Cut], reads: dict[Node, list[Slab]]) -> dict[Node, Cut]:
        """Those that can run in one pass with `seed`. Whatever reads an array whole waits for all blocks."""
        stages: dict[Node, int] = {}
        whole_at: dict[Value, int] = defaultdict(int)

        def is_in_step(slab: Slab) -> bool:
            maker = slab.value.node
            return maker in found and slab.axis is not None and found[maker].output == slab.axis

        for node in self.graph.nodes:
            if node in found:
                ready = [whole_at[slab.value] - is_in_step(slab) for slab in reads[node]]
                stages[node] = max(ready, default=0)
                whole_at[node.output] = stages[node] + 1
            else:
                whole_at |= dict.fromkeys(node.outputs, max([whole_at[x] for x in node.inputs], default=0))
        members: dict[Node, Cut] = {}
        wanted_whole: set[Node | None] = set()
        for node in reversed(stages):
            # Earlier work waits for the pass if nothing else needs it.
            joins = stages[node] == stages[seed] or (
                stages[node] < stages[seed]
                and node not in wanted_whole
                and all(reader in members for reader in self.users(node.output))
            )
            if joins:
                members[node] = found[node]
                wanted_whole.update(behind(slab.value).node for slab in reads[node] if not is_in_step(slab))
        return dict(reversed(members.items()))

    def users(self, value: Value) -> Iterator[Node | None]:
        """The ops that read it, through any views. None is the caller."""
        if value in self.returned:
            yield None
        for reader, _ in self.readers[value]:
            is_passed_on = isinstance(reader.op, ops.View) and is_view(reader.output)
            yield from self.users(reader.output) if is_passed_on else [reader]

    def band(self, rows: int, members: dict[Node, Cut], reads: dict[Node, list[Slab]]) -> Band:
        inputs = dict.fromkeys(s for node in members for s in reads[node] if s.value.node not in members)
        # The inputs that each member comes from, and the multiplications behind each of its elements.
        sources: dict[Node, set[Value]] = {}
        depths: dict[Node, int] = {}
        outputs = []
        for node, cut in members.items():
            makers = [slab.value.node for slab in reads[node] if slab.value.node in members]
            own = {slab.value for slab in reads[node] if slab.value.node not in members}
            sources[node] = own.union(*[sources[maker] for maker in makers if maker])
            depths[node] = max([depths[maker] for maker in makers if maker], default=0)
            depths[node] += inner_extent(node) if isinstance(node.op, Matmul) else 0
            later = [reader for reader in self.users(node.output) if reader not in members]
            # All pairs of two sets of points are computed again by a later band, and so are never stored.
            is_virtual = (
                node.output.nbytes >= max(VIRTUAL_BYTES, VIRTUAL_RATIO * sum(x.nbytes for x in sources[node]))
                and depths[node] <= DEEPEST_VIRTUAL
                and all(reader in reads for reader in later)
            )
            if later and not is_virtual:
                outputs.append(Slab(node.output, cut.output))
        return Band(rows, members, {node: reads[node] for node in members}, list(inputs), outputs)


def behind(value: Value) -> Value:
    while isinstance(value.op, ops.View) and is_view(value):
        (value,) = value.operands
    return value


def extents(node: Node, cut: Cut) -> list[int]:
    pairs = zip((*node.inputs, node.output), (*cut.inputs, cut.output), strict=True)
    return [value.shape[axis] for value, axis in pairs if axis is not None]


def fits(node: Node, cut: Cut, rows: int) -> bool:
    return all(extent % rows == 0 for extent in extents(node, cut))


def products_in(band: Band) -> list[Node]:
    return [node for node in band.members if isinstance(node.op, Matmul)]
