"""Whether a value is better computed again at each use, or stored once."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from fusejit import ops
from fusejit.fusion.accesses import FREE, FUSIBLE, TINY, needs_sweep
from fusejit.fusion.groups import Group, points
from fusejit.fusion.updates import fills_grid
from fusejit.ir import Graph, Node, Value
from fusejit.ir.affine import Affine, Axis, Index, axes_of, constant
from fusejit.ops.views import summarise_updates, updates_behind

# In simple instructions an element, like the costs in the op table.
ROUND_TRIP = 80  # writing a temporary and reading it back
EXTRA_STREAM = 30  # one more array read by one more kernel
NEGLIGIBLE = 3
SHARED_COST = 48  # a value dearer than this that has several readers is presumed stored
LARGE_CONE = 64  # ops

MOST_ACCESSES = 9
MOST_PIECES = 4
# A value this many times larger than all that it is computed from (an outer product) is kept out of memory.
VIRTUAL_RATIO = 4
MOST_VIRTUAL_RECOMPUTES = 16


@dataclass(slots=True)
class Cone:
    """The work between a value and the arrays in memory that it comes from."""

    nodes: frozenset[Node]
    sources: frozenset[Value]
    cost: int
    footprint: int  # elements in the largest of those arrays
    largest_temporary: int  # the same, but for the graph's inputs, which stay alive anyway
    origins: int  # a few bits for the inputs and library results behind it, to tell related work
    reduction: Node | None = None  # the sweep whose result it is computed from, one value a row


class Profit:
    def __init__(self, graph: Graph) -> None:
        self.cones: dict[Value, Cone] = {}
        self.readers = Counter(value for node in graph.nodes for value in set(node.inputs))
        self.outputs = set(graph.outputs)
        # Arrays in memory that may still have unwritten parts, which a choice would read and discard.
        self.unfinished: set[Value] = set()
        origin = (1 << k % 61 for k in itertools.count())
        for value in graph.inputs:
            self.cones[value] = stored(value, next(origin))
        for node in graph.nodes:
            for value in node.outputs:
                fusible = isinstance(node.op, FUSIBLE)
                self.cones[value] = self.grow(node) if fusible else stored(value, next(origin))

    def grow(self, node: Node) -> Cone:
        value, origins = node.output, 0
        for operand in node.inputs:
            origins |= self.cones[operand].origins
        if needs_sweep(node):
            return stored(value, origins, node)
        if self.is_written_in_place(value):
            if isinstance(node.op, ops.Update) and ops.is_unset(summarise_updates(value).original):
                self.unfinished.add(value)
            return stored(value, origins)
        parts = [self.as_operand(operand) for operand in node.inputs]
        sweeps = [
            part.reduction for part in parts if part.reduction and part.reduction.output.size == value.size
        ]
        nodes = frozenset([] if isinstance(node.op, FREE) else [node]).union(*[part.nodes for part in parts])
        sources = frozenset().union(*[part.sources for part in parts])
        cost = max([sum(getattr(member.op, "cost", 2) for member in nodes), *[part.cost for part in parts]])
        if len(nodes) > LARGE_CONE:
            nodes, sources, cost = frozenset(), frozenset(), max(cost, 2 * ROUND_TRIP)
        footprint = max([part.footprint for part in parts], default=0)
        temporary = max([part.largest_temporary for part in parts], default=0)
        return Cone(nodes, sources, cost, footprint, temporary, origins, sweeps[0] if sweeps else None)

    def as_operand(self, value: Value) -> Cone:
        cone = self.cones[value]
        shared = self.readers[value] > 1 and cone.cost > SHARED_COST and not self.is_virtual(value)
        return stored(value, cone.origins, cone.reduction) if shared or value in self.outputs else cone

    def is_virtual(self, value: Value) -> bool:
        return self.cones[value].footprint * VIRTUAL_RATIO <= value.size

    def is_written_in_place(self, value: Value) -> bool:
        """Otherwise an update is a choice, at every element, between its base and its piece."""
        if not isinstance(value.op, ops.Update):
            return isinstance(value.op, ops.Scatter)
        if value.operands[0] in self.unfinished:
            return True
        if 2 * value.operands[1].size > value.size:
            return False
        for base, _, piece in itertools.islice(updates_behind(value), MOST_PIECES):
            # One coordinate of all pairs stays out of memory: its axis is unrolled, so choosing is free.
            is_coordinate = self.is_virtual(piece) and value.size <= TINY * piece.size
            if not (isinstance(piece.op, FREE) or is_coordinate) and self.cones[piece].cost > NEGLIGIBLE:
                return True
            if isinstance(base.op, ops.Const):
                return value.size == 1
        return True

    def prefers_recomputing(self, value: Value, demands: Mapping[Group, Collection[Index]]) -> bool:
        cone = self.cones[value]
        if len(demands) == 1:
            ((group, indices),) = demands.items()
            if len(indices) == 1 and points(group.axes) <= value.size:
                return True
        work = [evaluations(group, indices) for group, indices in demands.items()]
        times = sum(count for count, _ in work) / value.size
        if times <= 1:
            return True
        if self.is_virtual(value) and times <= MOST_VIRTUAL_RECOMPUTES:
            return True
        # Each copy of a stencil's step would load all of its neighbours again, and test its edges.
        if times > 2 and fills_grid(value) and cone.cost > NEGLIGIBLE:
            return False
        if max(copies for _, copies in work) > MOST_ACCESSES:
            return False
        if value.size == 1:  # worked out once, before the loops
            return cone.cost <= SHARED_COST
        streams = sum(2 * source.size > value.size for source in cone.sources)
        extra = (times - 1) * max(cone.cost + len(cone.sources) - 1 - NEGLIGIBLE, 0)
        return extra + (len(demands) - 1) * (streams - 1) * EXTRA_STREAM <= ROUND_TRIP


def stored(value: Value, origins: int, reduction: Node | None = None) -> Cone:
    return Cone(
        frozenset(), frozenset([value]), 0, value.size, value.size if value.node else 0, origins, reduction
    )


def evaluations(group: Group, indices: Collection[Index]) -> tuple[int, float]:
    """How many elements a kernel would compute to read a value at these indices, and in how many copies."""
    tiny = [axis for axis in group.axes if axis.extent <= TINY][-2:]
    distinct = set(indices)
    for axis in tiny:
        distinct = {fixed(index, axis, at) for index in distinct for at in range(axis.extent)}
    rows = points(axis for axis in group.parallel if axis not in tiny)
    length = points(axis for axis in group.swept if axis not in tiny)
    count = sum(rows if axes_of(index).isdisjoint(group.swept) else rows * length for index in distinct)
    return count, len(distinct) / points(tiny)


def fixed(index: Index, axis: Axis, at: int) -> Index:
    return tuple(
        part.substitute(lambda other: constant(at) if other is axis else Affine.of(other)) for part in index
    )
