"""From a fused graph to a script of allocations, launches and library calls."""

from __future__ import annotations

import functools
import operator
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.backends.device import Device, Scheduled
from fusejit.compiler.info import KernelInfo, Planned, describe, describe_nest
from fusejit.compiler.library import Binder, library_call
from fusejit.compiler.memory import Lifetimes, Location, base_of, input_place, viewed_place
from fusejit.compiler.script import Allocation, LaunchLine, Line, Script
from fusejit.fusion.accesses import TINY
from fusejit.fusion.assemble import viewed_array
from fusejit.fusion.fuse import fuse
from fusejit.fusion.groups import points
from fusejit.fusion.pair_sums import PAIRS_A_POINT
from fusejit.fusion.updates import arrange_updates
from fusejit.ir import Array, DType, Graph, Node, Shape, Value
from fusejit.ir.affine import row_major_strides
from fusejit.lowering.draft import Loops, draft_fused
from fusejit.lowering.hazards import can_overwrite
from fusejit.lowering.lower import Binding, lower
from fusejit.lowering.recurrence import (
    draft_recurrence,
    draft_running_total,
    is_running_total,
    recurrence_loops,
)
from fusejit.lowering.shaping import Addresses, shape_loops
from fusejit.nests.nest import LoopNest
from fusejit.regions.fused import Domain, Fused, WriteKind

FEWEST_PAIRS = 1 << 16


class Planner:
    def __init__(self, device: Device, host: Binder, fastmath: bool, is_timed: bool) -> None:
        self.device, self.host, self.fastmath, self.is_timed = device, host, fastmath, is_timed
        self.script = Script()
        self.places: dict[Value, Location] = {}
        self.kernels: list[KernelInfo] = []
        self.blocks: list[tuple[Graph, Planned]] = []
        self.clocks: dict[Node, Array] = {}
        self.node: Node | None = None  # of the graph itself, for which lines are being added

    def fused(self, graph: Graph) -> Graph:
        return fuse(arrange_updates(graph, self.device.works_in_order))

    def plan(
        self, graph: Graph, strides: Sequence[tuple[int, ...] | None], overwrite: Mapping[int, int]
    ) -> Script:
        """Nothing is compiled until the script is built."""
        for value, layout in zip(graph.inputs, strides, strict=True):
            self.places[value] = input_place(self.script.variable(), value, layout)
        parameters = [self.places[value].name for value in graph.inputs]
        lifetimes = Lifetimes(graph, overwrite)
        for node in graph.nodes:
            self.node = node if not isinstance(node.op, ops.View) else self.node
            self.add_node(node, lifetimes)
        results = [
            parameters[overwrite[k]] if k in overwrite else self.array(value)
            for k, value in enumerate(graph.outputs)
        ]
        for output, target in overwrite.items():
            place = self.places[graph.outputs[output]]
            if place.name != parameters[target] or place.view:
                self.write_back(graph.outputs[output], graph.inputs[target])
        self.script.parameters, self.script.results = parameters, results
        return self.script

    def write_back(self, value: Value, target: Value) -> None:
        self.script.call(self.device.copy, self.places[target].name, self.array(value))

    def add_helpers(self, graph: Graph, overwrite: Mapping[int, int]) -> None:
        lifetimes = Lifetimes(graph, overwrite)
        for node in graph.nodes:
            self.add_node(node, lifetimes)

    def add_node(self, node: Node, lifetimes: Lifetimes) -> None:
        if isinstance(node.op, Fused):
            self.add_fused(node, lifetimes)
        elif isinstance(node.op, ops.View):
            source = self.places[node.inputs[0]]
            is_free = isinstance(node.op, ops.Reshape) and source.strides is None
            self.places[node.output] = source if is_free else viewed_place(node, source)
        elif isinstance(node.op, ops.Table | ops.Const):
            self.add_table(node)
        elif isinstance(node.op, LoopNest):
            self.add_nest(node, node.op, lifetimes)
        elif loops := recurrence_loops(node):
            self.add_recurrence(node, loops)
        elif self.runs_in_order(node):
            self.add_running_total(node)
        else:
            self.add_library_call(node)

    def runs_in_order(self, node: Node) -> bool:
        return is_running_total(node)

    def clock(self) -> Array | None:
        if self.node is None or not self.is_timed:
            return None
        return self.clocks.setdefault(self.node, np.zeros(1, np.int64))

    def noted(self, info: KernelInfo) -> KernelInfo:
        is_own = self.node is None or info.node is self.node
        self.kernels.append(info if is_own else replace(info, node=self.node or info.node, is_helper=True))
        return info

    def launch(self, load: Callable[[], Callable[..., None]], places: Sequence[Location]) -> None:
        names, offsets = [place.name for place in places], [place.offset for place in places]
        self.script.lines.append(LaunchLine([], load, names, self.clock(), offsets))

    def array(self, value: Value) -> str:
        """The name of the value as an array of the device, in its own shape."""
        place = self.places[value]
        if place.view:
            return self.script.call(place.view.op.bind(self.host), self.array(place.view.inputs[0]))
        name = self.script.call(self.device.upload, place.name) if place.on_host else place.name
        if place.shape == value.shape:
            return name
        return self.script.call(operator.methodcaller("reshape", value.shape), name)

    def allocate(self, shape: Shape, dtype: DType) -> Location:
        name = self.script.variable()
        self.script.lines.append(Allocation(name, shape, dtype))
        return Location(name, shape, owned=True)

    def copied(self, value: Value) -> Location:
        place, copy = self.allocate(value.shape, value.dtype), self.device.copy
        self.script.lines.append(Line([], lambda: copy, [place.name, self.array(value)], self.clock()))
        return place

    def add_table(self, node: Node) -> None:
        host = self.host
        name = self.script.constant(lambda: host.xp.asarray(node.op.bind(host)(), order="C"))
        self.places[node.output] = Location(name, node.output.shape)

    def add_library_call(self, node: Node) -> None:
        names, given = [self.script.variable() for _ in node.outputs], [self.array(x) for x in node.inputs]
        call = library_call(node, self.host)
        self.script.lines.append(Line(names, lambda: call, given, self.clock()))
        for name, value in zip(names, node.outputs, strict=True):
            self.places[value] = Location(name, value.shape, owned=True)

    def add_nest(self, node: Node, op: LoopNest, lifetimes: Lifetimes) -> None:
        places = [self.places[x] for x in node.inputs]
        readers = Counter(place.name for place in places)
        spare = {
            k: (x.shape, x.dtype)
            for k, (x, place) in enumerate(zip(node.inputs, places, strict=True))
            if place.owned
            and place.shape == x.shape
            and readers[place.name] == 1
            and lifetimes.dies_at(x, node)
            if not any(viewed_array(other) is viewed_array(x) for other in node.inputs if other is not x)
        }
        scheduled = self.device.schedule_nest(op, self.host, self.fastmath, spare)
        info = self.noted(describe_nest(node, op, scheduled))
        names = [self.script.variable() for _ in node.outputs]
        # A number stays on the host, which may count the loop's steps with it.
        given = [
            p.name if p.on_host and not x.ndim else self.array(x)
            for x, p in zip(node.inputs, places, strict=True)
        ]
        load = functools.partial(scheduled.load, info.summary)
        make = load if len(names) > 1 else lambda: only_result(load())
        self.script.lines.append(Line(names, make, given, self.clock()))
        for name, value in zip(names, node.outputs, strict=True):
            self.places[value] = Location(name, value.shape, owned=True)

    def operand(self, value: Value) -> Location:
        place = self.places[value]
        if place.on_host and value.dtype.kind == "c":  # only a real number is passed by value
            return Location(self.array(value), value.shape)
        return self.copied(value) if place.view else place

    def kernel_operands(self, node: Node, domain: Domain) -> list[Location]:
        """A kernel over all pairs of points takes each coordinate from an array of its own."""
        places = list(map(self.operand, node.inputs))
        largest = max(value.size for value in (*node.inputs, *node.outputs))
        if points([*domain.parallel, *domain.swept]) < max(FEWEST_PAIRS, PAIRS_A_POINT * largest):
            return places
        bases, copy = [base_of(node, k) for k in range(len(node.outputs))], self.device.copy
        for k, x in enumerate(node.inputs):
            if (
                x.ndim == 2
                and 1 < x.shape[1] <= TINY < x.shape[0]
                and places[k].strides is None
                and k not in bases
            ):
                turned = self.script.call(operator.attrgetter("T"), self.array(x))
                name = self.allocate(x.shape[::-1], x.dtype).name
                self.script.lines.append(Line([], lambda: copy, [name, turned]))
                places[k] = Location(name, x.shape, (1, x.shape[0]))
        return places

    def add_fused(self, node: Node, lifetimes: Lifetimes) -> None:
        op = node.op
        assert isinstance(op, Fused) and op.domain is not None
        graph, domain = op.graph, op.domain
        if all(value.size == 0 for value in node.outputs):
            self.places |= {value: self.allocate(value.shape, value.dtype) for value in node.outputs}
            return
        inputs = self.kernel_operands(node, domain)
        strides = [place.strides_as(value) for place, value in zip(inputs, node.inputs, strict=True)]
        loops = Loops(list(domain.parallel), list(domain.swept))
        draft = draft_fused(graph, domain, loops)

        def is_safe(output: int, place: Location) -> bool:
            sharing = [k for k, other in enumerate(inputs) if other.name == place.name]
            value = node.outputs[output]
            return all(
                node.inputs[k].shape == value.shape and can_overwrite(draft, k, len(inputs) + output)
                for k in sharing
            )

        outputs: list[Location | None] = []
        for number, (value, root) in enumerate(zip(node.outputs, domain.roots, strict=True)):
            if root.write is WriteKind.ACROSS:
                outputs.append(None)
                strides.append((1,))
                continue
            taken = {place.name for place in outputs if place}
            free = (place for place in self.reusable(node, number, lifetimes) if place.name not in taken)
            place = next((place for place in free if is_safe(number, place)), None)
            if place is None and (base := base_of(node, number)) is not None:
                place = self.copied(node.inputs[base])
            outputs.append(place or self.allocate(lifetimes.returned.get(value, value.shape), value.dtype))
            strides.append(place.strides_as(value) if place else row_major_strides(value.shape))

        addresses = shape_loops(functools.partial(draft_fused, graph, domain), loops, strides, draft)
        scheduled, places = self.add_kernel(node, graph, addresses, inputs, outputs)
        self.places |= dict(zip(node.outputs, places, strict=True))
        if across := [value for value, place in zip(node.outputs, outputs, strict=True) if place is None]:
            self.finish_sums(across, scheduled.row_blocks, lifetimes.returned)

    def reusable(self, node: Node, output: int, lifetimes: Lifetimes) -> list[Location]:
        """Memory that is free once this kernel has read it, best first."""
        value, base = node.outputs[output], base_of(node, output)
        target = lifetimes.destination.get(value)
        is_blank = base is None
        candidates = (
            [node.inputs[base]] if base is not None else [*([] if target is None else [target]), *node.inputs]
        )
        found = []
        for candidate in candidates:
            place = self.places[candidate]
            is_ours = place.owned and not (is_blank and target is not None)
            is_target = target is not None and place.name == self.places[target].name and not place.on_host
            same_type = (candidate.shape, candidate.dtype) == (value.shape, value.dtype)
            if (is_ours or is_target) and same_type and not place.view and lifetimes.dies_at(candidate, node):
                found.append(place)
        return found

    def add_kernel(
        self,
        node: Node,
        graph: Graph,
        addresses: Addresses,
        inputs: Sequence[Location],
        outputs: Sequence[Location | None],
    ) -> tuple[Scheduled, list[Location]]:
        """An output without a place is a sum across rows: its size depends on the schedule."""
        values = (*node.inputs, *node.outputs)
        keys = [k if place is None else place.name for k, place in enumerate((*inputs, *outputs))]
        first = {key: keys.index(key) for key in keys}
        order = {key: buffer for buffer, key in enumerate(first)}
        on_host = [k < len(inputs) and inputs[k].on_host for k in first.values()]
        binding = Binding([order[key] for key in keys], [values[k].dtype for k in first.values()], on_host)
        launch = lower(addresses, binding, self.fastmath)
        scheduled = self.device.schedule(launch)
        places = [
            place or self.allocate((scheduled.row_blocks, launch.row_length), value.dtype)
            for place, value in zip(outputs, node.outputs, strict=True)
        ]
        buffers = [(*inputs, *places)[k] for k in first.values()]
        if scheduled.workspace_bytes:
            buffers.append(self.allocate((scheduled.workspace_bytes,), np.dtype(np.uint8)))
        info = self.noted(describe(node, graph, addresses, scheduled))
        self.launch(lambda: scheduled.load(info.summary), buffers)
        return scheduled, places

    def finish_sums(self, sums: Sequence[Value], blocks: int, returned: Mapping[Value, Shape]) -> None:
        """Add up the partial sums that each block of rows left."""
        partials = {
            value: Value(self.places[value].shape, value.dtype)
            for value in sums
            if blocks > 1 or value.size == 1
        }
        self.places |= {partial: self.places[value] for value, partial in partials.items()}
        totals = [
            ops.reshape(
                ops.reduce(np.add, partial, [0, 1] if value.size == 1 else [0]),
                returned.get(value, value.shape),
            )
            for value, partial in partials.items()
        ]
        graph = fuse(Graph(partials.values(), totals), eager=True)
        self.places |= {
            new: self.places[old] for new, old in zip(graph.inputs, partials.values(), strict=True)
        }
        self.add_helpers(graph, {})
        self.places |= {
            value: self.places[total] for value, total in zip(partials, graph.outputs, strict=True)
        }

    def add_running_total(self, node: Node) -> None:
        (x,), total = node.inputs, node.output
        source, target = self.operand(x), self.allocate(total.shape, total.dtype)
        strides = [source.strides_as(x), target.strides_as(total)]
        addresses = Addresses(draft_running_total(node, strides[0]), strides)
        self.add_kernel(node, Graph([x], [total]), addresses, [source], [target])
        self.places[total] = target

    def add_recurrence(self, node: Node, loops: Loops) -> None:
        inputs = [self.operand(value) for value in node.inputs]
        outputs = [self.allocate(value.shape, value.dtype) for value in node.outputs]
        strides = [
            place.strides_as(v) for place, v in zip(inputs + outputs, node.inputs + node.outputs, strict=True)
        ]
        self.add_kernel(
            node, node.op.graphs[0], Addresses(draft_recurrence(node, loops), strides), inputs, outputs
        )
        self.places |= dict(zip(node.outputs, outputs, strict=True))


def only_result(run: Callable[..., Any]) -> Callable[..., Array]:
    return lambda *arrays: run(*arrays)[0]
