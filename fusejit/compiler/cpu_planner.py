"""Planning for the CPU, which also has kernels for products, and runs chains of kernels without Python."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from fusejit.backends.device import Chain, ChainLink, ChainOperand, MultiplyingDevice, RunningTotal
from fusejit.compiler.chaining import ChainLimits, chained, linked
from fusejit.compiler.info import KernelInfo, Planned, describe_product
from fusejit.compiler.library import Binder
from fusejit.compiler.memory import Lifetimes, Location
from fusejit.compiler.planner import Planner
from fusejit.compiler.script import Script
from fusejit.fusion.accesses import FUSIBLE, Copy
from fusejit.fusion.fuse import fuse
from fusejit.fusion.multiplying import with_native_products
from fusejit.fusion.products import scale_products
from fusejit.fusion.tiles import ENOUGH_TASKS, MOST_TASKS, tile
from fusejit.fusion.updates import arrange_updates
from fusejit.ir import Graph, Node, Value, apply_many, rewrite
from fusejit.ir.affine import row_major_strides
from fusejit.lowering.product import ProductLaunch
from fusejit.ops.matmul import Matmul, NativeProduct, inner_extent, suits_library
from fusejit.passes.simplify import simplify
from fusejit.regions.fused import Domain
from fusejit.regions.tiled import Tiled

LARGEST_SCRATCH = 8 << 20  # bytes, which a thread keeps between calls
CHAINS = ChainLimits(most_bytes=1 << 20, line_bytes=64)


class CpuPlanner(Planner):
    device: MultiplyingDevice

    def __init__(self, device: MultiplyingDevice, host: Binder, fastmath: bool, is_timed: bool) -> None:
        super().__init__(device, host, fastmath, is_timed)
        self.is_block = False

    def fused(self, graph: Graph, most_tasks: int = MOST_TASKS, totals: Collection[Value] = ()) -> Graph:
        return fuse(arrange_updates(with_native_products(tile(graph, most_tasks), totals), True))

    def plan(
        self, graph: Graph, strides: Sequence[tuple[int, ...] | None], overwrite: Mapping[int, int]
    ) -> Script:
        script = super().plan(graph, strides, overwrite)
        if not self.is_block:
            script.lines = list(chained(script.lines, set(script.results), self.device.load_chain, CHAINS))
        return script

    def add_node(self, node: Node, lifetimes: Lifetimes) -> None:
        if isinstance(node.op, NativeProduct):
            self.add_product(node, node.op, lifetimes)
        elif isinstance(node.op, Tiled):
            self.add_tiled(node, node.op, lifetimes)
        else:
            super().add_node(node, lifetimes)

    def noted(self, info: KernelInfo) -> KernelInfo:
        if self.is_block:  # it is the blocks that go to threads
            info.schedule = ", ".join(note for note in info.schedule.split(", ") if "thread" not in note)
        return super().noted(info)

    def copied(self, value: Value) -> Location:
        return self.copy_by_kernel(value, None) if self.is_block else super().copied(value)

    def write_back(self, value: Value, target: Value) -> None:
        if self.is_block:
            self.copy_by_kernel(value, target)
        else:
            super().write_back(value, target)

    def copy_by_kernel(self, value: Value, target: Value | None) -> Location:
        array = value
        while (view := self.places[array].view) is not None:
            (array,) = view.inputs
        given = [array] if target is None else [array, target]
        graph = fuse(rewrite(Graph(given, apply_many(Copy(), value))))
        for new, old in zip(graph.inputs, given, strict=True):
            self.places[new] = replace(self.places[old], owned=False)
        self.add_helpers(graph, {} if target is None else {0: 1})
        return self.places[graph.outputs[0]]

    def kernel_operands(self, node: Node, domain: Domain) -> list[Location]:
        return (
            list(map(self.operand, node.inputs)) if self.is_block else super().kernel_operands(node, domain)
        )

    def strided(self, value: Value, packed: Sequence[int] = ()) -> Location:
        """A place whose strides are known. Along one of the `packed` axes, if any, the stride is one."""
        place = self.places[value]
        strides = place.strides_as(value)
        is_fit = len(strides) == value.ndim and (not packed or any(strides[axis] == 1 for axis in packed))
        return place if is_fit else self.copy_by_kernel(value, None)

    def result_place(
        self, value: Value, lifetimes: Lifetimes, read: Sequence[Location], in_rows: bool
    ) -> Location:
        target = lifetimes.destination.get(value)
        if target is not None and value.node and lifetimes.dies_at(target, value.node):
            place = self.places[target]
            is_free = not place.on_host and all(place.name != other.name for other in read)
            if is_free and target.dtype == value.dtype and not (in_rows and place.strides_as(value)[-1] != 1):
                return place
        return self.allocate(lifetimes.returned.get(value, value.shape), value.dtype)

    def add_product(self, node: Node, op: NativeProduct, lifetimes: Lifetimes) -> None:
        y, addend = node.output, node.inputs[-1] if op.adds else None
        has_vector = min(y.shape[-2:]) == 1
        factors = [
            (x, self.strided(x, [axis for axis in (-2, -1) if has_vector and x.shape[axis] > 1]))
            for x in node.inputs[:2]
        ]
        masks = [
            (x, self.strided(x, [-1] if op.masked else []))
            for x in node.inputs[2 : 2 + (op.masked is not None)]
        ]
        read = [place for _, place in (*factors, *masks)]
        addends = [] if addend is None else [(addend, self.strided(addend, [-1]))]
        result = None
        for x, place in addends:
            is_spent = place.owned and lifetimes.dies_at(x, node) and y not in lifetimes.destination
            if is_spent and all(place.name != other.name for other in read):
                result = place
            elif lifetimes.destination.get(y) is not x:
                read.append(place)
        self.places[y] = result = result or self.result_place(y, lifetimes, read, True)

        buffers = [*factors, (y, result), *(addends or [(y, result)]), *(masks or [(y, result)])]
        stack = [axis for axis, extent in enumerate(y.shape[:-2]) if extent > 1]
        strides = []
        for (x, place), is_turned in zip(buffers, (*op.turned, False, False, False), strict=True):
            own = place.strides_as(x)
            matrix = own[-2:][:: -1 if is_turned else 1]
            strides.append((*[own[axis] * (x.shape[axis] > 1) for axis in stack], *matrix))
        extents = tuple(y.shape[axis] for axis in stack), y.shape[-2], inner_extent(node), y.shape[-1]
        scheduled = self.device.schedule_product(
            ProductLaunch(y.dtype, *extents, tuple(strides), op.adds, op.masked)
        )
        info = self.noted(describe_product(node, scheduled))
        self.launch(functools.partial(scheduled.load, info.summary), [place for _, place in buffers])

    def add_tiled(self, node: Node, op: Tiled, lifetimes: Lifetimes) -> None:
        places = [self.strided(x) for x in node.inputs]
        for value, axis in zip(node.outputs, op.axes[len(places) :], strict=True):
            is_total = axis is None
            self.places[value] = place = self.result_place(value, lifetimes, places, False)
            if is_total and place.strides is not None:
                self.places[value] = place = self.allocate(value.shape, value.dtype)
            places.append(place)

        slots, strides, totals = [], [], []
        pieces = zip((*node.inputs, *node.outputs), op.bodies[0].inputs, places, op.axes, strict=True)
        for buffer, (value, piece, place, axis) in enumerate(pieces):
            strides.append(place.strides_as(value)[value.ndim - piece.ndim :])
            if axis is not None:
                slots.append(
                    ChainOperand(buffer, 0, strides[-1][axis] * piece.shape[axis] * value.dtype.itemsize)
                )
            elif buffer < len(node.inputs):
                slots.append(ChainOperand(buffer))
            else:
                slots.append(ChainOperand(buffer, 0, 0, piece.nbytes))
                totals.append(RunningTotal(buffer, piece.nbytes, op.starts[buffer - len(node.inputs)]))

        def links_of(body: Graph) -> tuple[list[ChainLink], int]:
            script = self.plan_block(op, body, strides)
            known = dict(zip(script.parameters, slots, strict=True))

            def slot_of(name: str) -> ChainOperand:
                if name not in known:  # a table
                    known[name] = ChainOperand(len(places))
                    places.append(Location(name, ()))
                return known[name]

            return linked(script.lines, slot_of, CHAINS.line_bytes)

        links, scratch_bytes = zip(*map(links_of, op.bodies), strict=True)
        chain = Chain(links, max(scratch_bytes), op.blocks, op.tasks, totals)
        self.launch(functools.partial(self.device.load_chain, chain), places)

    def whole_chain(self, graph: Graph) -> Chain | None:
        graph = simplify(Graph([*graph.inputs, *[y.placeholder() for y in graph.outputs]], graph.outputs))
        has_product = any(isinstance(node.op, Matmul) for node in graph.nodes)
        if not has_product or not all(
            isinstance(x.op, (*FUSIBLE, Matmul)) and not suits_library(x) for x in graph.nodes
        ):
            return None
        self.is_block, first = True, len(graph.inputs) - len(graph.outputs)
        strides = [row_major_strides(x.shape) for x in graph.inputs]
        script = self.plan(
            self.fused(scale_products(graph)), strides, {k: first + k for k in range(len(graph.outputs))}
        )
        if script.constants:
            return None
        links, scratch_bytes = linked(
            script.lines, lambda name: ChainOperand(script.parameters.index(name)), CHAINS.line_bytes
        )
        return Chain([links], scratch_bytes) if scratch_bytes <= LARGEST_SCRATCH else None

    def plan_block(self, op: Tiled, body: Graph, strides: Sequence[tuple[int, ...]]) -> Script:
        planner = CpuPlanner(self.device, self.host, self.fastmath, self.is_timed)
        planner.script, planner.is_block = Script(self.script), True
        graph, first = simplify(body), len(body.inputs) - len(body.outputs)
        most_tasks = 1 if op.tasks >= ENOUGH_TASKS or self.is_block else ENOUGH_TASKS
        fused = planner.fused(graph, most_tasks, graph.inputs[first:])
        script = planner.plan(fused, strides, {k: first + k for k in range(len(body.outputs))})
        if body is op.bodies[0]:  # a shorter last block is the same to a reader
            self.blocks.append((body, Planned(fused, planner.kernels, planner.blocks, planner.clocks)))
        return script
