"""Fusion: one walk from the outputs back to the inputs, which places each op once its readers are placed.

By then it is known which kernels read the op's result, and at which positions. The op is either computed
inside each of them, or becomes a root: stored by one kernel and loaded by the rest.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice

from fusejit import ops
from fusejit.fusion.accesses import (
    FREE,
    FUSIBLE,
    Copy,
    covers,
    index_along,
    is_hard_to_reach,
    long_extents,
    needs_sweep,
    operand_accesses,
    reduced_extents,
)
from fusejit.fusion.assemble import SMALL_ARRAY, assemble, is_small_constant, viewed_array, without_reshapes
from fusejit.fusion.groups import Group, Refusal, extents_of, reduces_last_axis
from fusejit.fusion.overwrites import InPlace, must_save, reads_what_it_writes
from fusejit.fusion.precedence import Precedence
from fusejit.fusion.profit import Profit
from fusejit.ir import Graph, Node, Value, apply_many
from fusejit.ir.affine import Affine, Index
from fusejit.ops import boxes
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.matmul import NativeProduct
from fusejit.ops.views import summarise_updates
from fusejit.regions.fused import Root, WriteKind
from fusejit.regions.loop import Loop
from fusejit.regions.region import Region
from fusejit.regions.tiled import Tiled

# How many of the latest kernels a root may join without being read by them.
NEIGHBOURS = 6
# How many of the kernels that read it. Each try looks at all the others.
FIRST_READERS = 16
OWN_KERNELS = (
    *((kind, Refusal.IN_ORDER) for kind in (Cumulative, Loop)),
    (NativeProduct, Refusal.PRODUCT),
    (Region, Refusal.CONTROL),
)


def fuse(graph: Graph, *, eager: bool = False) -> Graph:
    """Group a simplified graph into `Fused` nodes. Library calls, and the views that they read, stay outside.

    With `eager`, work of one shape shares a kernel even if it shares no data.
    """
    graph = with_own_outputs(graph)
    partition = Partitioner(graph, eager)
    return assemble(graph, partition.precedence.running_order(partition.groups))


def with_own_outputs(graph: Graph) -> Graph:
    """Copy each output that would share memory with an input, a table or another output."""
    taken, outputs = set(graph.inputs), []
    for value in graph.outputs:
        owner = without_reshapes(value)
        shared = owner in taken or isinstance(owner.op, ops.Table)
        outputs.append(apply_many(Copy(), value)[0] if shared else value)
        taken.add(owner)
    return Graph(graph.inputs, outputs)


class Partitioner:
    def __init__(self, graph: Graph, eager: bool) -> None:
        self.eager = eager
        self.profit = Profit(graph)
        self.groups: list[Group] = []
        self.precedence = Precedence()
        self.demands: dict[Value, dict[Group, dict[Index, None]]] = defaultdict(dict)
        # Those that need all of a value in memory: library calls, writes in place, and the caller (None).
        self.holders: dict[Value, set[Group | None]] = defaultdict(set)
        self.writes: dict[Value, InPlace] = {}  # by the array that is written over
        self.bases: set[tuple[Value, Group]] = set()
        for value in graph.outputs:
            self.holders[without_reshapes(value)].add(None)
        for node in reversed(graph.nodes):
            if not isinstance(node.op, FUSIBLE):
                self.place_library_call(node)
            elif node.output in self.demands or node.output in self.holders:
                self.place(node)

    def readers(self, value: Value) -> set[Group]:
        return {*self.demands.get(value, ()), *(group for group in self.holders.get(value, ()) if group)}

    def place_library_call(self, node: Node) -> None:
        group = Group(len(self.groups), node, library=True)
        self.groups.append(group)
        reason = next((why for kind, why in OWN_KERNELS if isinstance(node.op, kind)), Refusal.LIBRARY)
        for value in node.outputs:
            self.store(value, group, reason)
        for value in node.inputs:
            if not is_small_constant(value):
                self.holders[viewed_array(value)].add(group)

    def place(self, node: Node) -> None:
        value = node.output
        demands, held = self.demands.get(value, {}), value in self.holders
        if must_save(node, self.writes, demands):
            self.save_read(node)
            return
        is_tangled = is_hard_to_reach(node, [index for indices in demands.values() for index in indices])
        if isinstance(node.op, FREE) and is_tangled:
            self.place_root(node, Refusal.INDEX)
            return
        if isinstance(node.op, FREE):
            for group, indices in self.demands.pop(value, {}).items():
                if (value, group) not in self.bases:
                    self.compute(node, group, indices)
            if held:
                self.place_root(node, Refusal.NEEDED_WHOLE)
            return
        self.anticipate_sweep(value)
        if self.profit.is_written_in_place(value) or self.continues_chain(node):
            self.place_write(node)
        elif needs_sweep(node):
            self.place_reduction(node)
        elif held:
            self.place_root(node, Refusal.NEEDED_WHOLE)
        elif is_tangled:
            self.place_root(node, Refusal.INDEX)
        elif not all(group.accepts(node) for group in demands):
            self.place_root(node, Refusal.FULL)
        elif self.profit.prefers_recomputing(value, demands):
            for group, indices in demands.items():
                self.compute(node, group, indices)
        else:
            self.place_root(node, Refusal.RECOMPUTE)

    def save_read(self, node: Node) -> None:
        """In a kernel that runs before its array is written over."""
        value, writer = node.output, self.writes[node.inputs[0]].group
        hosts = (pair for pair in self.neighbours(node, value.shape) if pair[0].number > writer.number)
        host, index = next(hosts, None) or self.new_group(node, value.shape)
        self.add_root(node, host, Root(WriteKind.STORE, index), Refusal.OVERWRITTEN)
        self.compute(node, host, [index])

    def anticipate_sweep(self, value: Value) -> None:
        """A value computed from a row's total is computed once a row, so its readers take up that sweep."""
        if reduction := self.profit.cones[value].reduction:
            for group, indices in self.demands.get(value, {}).items():
                swept = group.sweep_for(next(iter(indices)), reduced_extents(reduction), value.size)
                if swept and swept[0] in group.axes:
                    group.adopt_sweep(swept, reduces_last_axis(reduction))

    def compute(self, node: Node, group: Group, indices: Iterable[Index]) -> None:
        group.members.add(node)
        swept = [Affine.of(axis) for axis in group.swept]
        for index in indices:
            group.op_count += not isinstance(node.op, FREE)
            for operand, position in operand_accesses(node, index, swept):
                self.demand(operand, group, position)

    def demand(self, value: Value, group: Group, index: Index) -> None:
        indices = self.demands[value].setdefault(group, {})
        if index not in indices:
            indices[index] = None
            group.load_count += not isinstance(value.op, FUSIBLE)

    def store(self, value: Value, host: Group, reason: Refusal) -> None:
        """`host` produces `value` in memory, and its other readers wait for that."""
        host.origins |= self.profit.cones[value].origins
        for reader in self.readers(value) - {host}:
            self.precedence.require(host, reader)
            reader.load_count += 0 if host.library else len(self.demands.get(value, {}).get(reader, ()))
            if value.node and not isinstance(value.op, ops.Table | ops.Const | Tiled):
                place = f" ({value.node.source})" if value.node.source else ""
                reader.refusals[f"{value.node.op.name}{place} is not fused in: {reason.value}"] = None

    def add_root(self, node: Node, host: Group, root: Root, reason: Refusal) -> None:
        host.roots[node.output] = root
        host.members.add(node)
        host.load_count += 1
        self.store(node.output, host, reason)

    def new_group(self, node: Node, shape: tuple[int, ...]) -> tuple[Group, Index]:
        group = Group(len(self.groups), node, shape)
        self.groups.append(group)
        return group, index_along(group.axes, shape)

    def can_host(self, group: Group, node: Node) -> bool:
        value = node.output
        return (
            group not in self.holders.get(value, ())
            and not any(root.write is WriteKind.SCATTER for root in group.roots.values())
            and group.accepts(node)
            and self.precedence.allows(group, self.readers(value))
        )

    def reading_hosts(self, node: Node) -> Iterator[tuple[Group, Index]]:
        """Kernels that read the value at one position only, and could store it as they go."""
        for group, indices in islice(reversed(self.demands.get(node.output, {}).items()), FIRST_READERS):
            if len(indices) == 1 and self.can_host(group, node):
                yield group, next(iter(indices))

    def neighbours(self, node: Node, shape: tuple[int, ...]) -> Iterator[tuple[Group, Index]]:
        """Recent kernels that do related work over the same shape, without reading the value."""
        value, extents = node.output, long_extents(shape)
        for group in reversed(self.groups[-NEIGHBOURS:]):
            related = group.origins & self.profit.cones[value].origins or not extents or self.eager
            if related and group not in self.demands.get(value, ()):
                for axes in (group.axes, group.parallel) if group.swept and extents else (group.axes,):
                    if extents_of(axes) == extents and self.can_host(group, node):
                        yield group, index_along(axes, shape)

    def place_root(self, node: Node, reason: Refusal) -> None:
        value = node.output
        for host, index in self.reading_hosts(node):
            if covers(index, value.shape, host.axes) or covers(index, value.shape, host.parallel):
                break
        else:
            host, index = next(self.neighbours(node, value.shape), None) or self.new_group(node, value.shape)
        self.add_root(node, host, Root(WriteKind.STORE, index), reason)
        self.compute(node, host, [index])

    def place_reduction(self, node: Node) -> None:
        value, (operand,) = node.output, node.inputs
        is_shared = value in self.holders or len(self.demands.get(value, ())) > 1
        sharing = (
            (group, index)
            for group, index in self.neighbours(node, operand.shape)
            if extents_of(group.axes) == long_extents(operand.shape)
            and group.sweep_serving([*group.open_reductions(), value])
        )
        neighbour = next(sharing, None)
        for host, index in self.reading_hosts(node):
            swept = host.sweep_for(index, reduced_extents(node), value.size)
            if (
                swept is None
                or reads_what_it_writes(host, self.writes)
                or (neighbour and swept[0] not in host.axes)
            ):
                continue  # a pass over the data that is made anyway beats one made for this alone
            crosswise = host.swept and host.sweeps_last_axis != reduces_last_axis(node)
            if crosswise and not self.profit.is_virtual(operand):
                continue
            if is_shared and not covers(
                index, value.shape, [axis for axis in host.axes if axis not in swept]
            ):
                continue
            host.adopt_sweep(swept, reduces_last_axis(node))
            if is_shared:
                self.add_root(node, host, Root(WriteKind.STORE, index), Refusal.NEEDED_WHOLE)
            self.compute(node, host, [index])
            return
        host, index = neighbour or self.new_group(node, operand.shape)
        reason = (
            Refusal.FULL if any(group.closed for group in self.demands.get(value, ())) else Refusal.OTHER_AXIS
        )
        self.add_root(node, host, Root(WriteKind.ACROSS, index), reason)
        self.demand(operand, host, index)

    def continues_chain(self, node: Node) -> bool:
        """Whether the only use of an update is to be written over, and nothing needs its base kept."""
        value = node.output
        if not isinstance(node.op, ops.Update) or value not in self.writes or value in self.demands:
            return False
        if ops.is_unset(node.inputs[0]):
            return bool(self.writes[value].boxes)
        return ops.is_unset(summarise_updates(value).original) and self.chain_to_join(node) is not None

    def place_write(self, node: Node) -> None:
        value, base, piece = node.output, node.inputs[0], node.inputs[1]
        written = [node.op.box] if isinstance(node.op, ops.Update) else []
        if link := self.chain_to_join(node):
            host, index, earlier = link
            host.members.add(node)
            host.load_count += 1
            written += earlier
        else:
            joined = next(self.neighbours(node, piece.shape), None) if written else None
            host, index = joined or self.new_group(node, piece.shape)
            self.add_root(
                node, host, Root(WriteKind.UPDATE if written else WriteKind.SCATTER, index), Refusal.IN_PLACE
            )
        host.op_count += 1
        host.origins |= self.profit.cones[value].origins
        for operand in node.inputs[1:]:
            self.demand(operand, host, index)
        if base.node and ops.is_unset(base):
            host.members.add(base.node)
        else:
            self.holders[without_reshapes(base)].add(host)
            self.bases.add((base, host))
            self.writes[base] = InPlace(host, index, written)

    def chain_to_join(self, node: Node) -> InPlace | None:
        """The kernel that writes the next piece of the same array, if it can write this one too."""
        value = node.output
        if not isinstance(node.op, ops.Update) or value not in self.writes or value in self.demands:
            return None
        host, _, written = link = self.writes[value]
        if not written:
            return None
        piece = node.inputs[1]
        fits = piece.shape == boxes.shape_of(written[0]) and all(
            boxes.disjoint(node.op.box, b) for b in written
        )
        # Waiting for the later pieces must not keep something much larger alive.
        light = self.profit.cones[piece].largest_temporary <= max(value.size, SMALL_ARRAY)
        return link if self.holders[value] == {host} and fits and light and host.accepts(node) else None
