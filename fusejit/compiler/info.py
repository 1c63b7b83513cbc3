"""What `explain` shows of a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from fusejit import ops
from fusejit.backends.device import Scheduled
from fusejit.fusion.accesses import FREE, Copy
from fusejit.ir import Array, Graph, Node, Source
from fusejit.lowering.draft import Element
from fusejit.lowering.kernel import Code
from fusejit.lowering.shaping import Addresses
from fusejit.nests.nest import LoopNest
from fusejit.nests.statements import value_graph


@dataclass
class KernelInfo:
    """`source` and `assembly` are made on demand, and need no device."""

    node: Node
    graph: Graph
    ops: list[str]
    lines: list[Source]
    bytes_moved: int
    schedule: str
    reasons: list[str]
    source: Callable[[], str]
    assembly: Callable[[], str]
    is_helper: bool = False  # it only copies an operand of the node, or finishes its sums

    @property
    def summary(self) -> str:
        place = f" at {self.lines[0]}" if self.lines else ""
        return f"a new kernel of {len(self.ops)} ops{place} ({self.schedule})"


@dataclass
class Planned:
    """A fused graph and its kernels. `clocks` count each node's nanoseconds, in a program that is timed."""

    fused: Graph
    kernels: list[KernelInfo] = field(default_factory=list)
    # By inner graph: the loop bodies and branches that run between kernels, and the blocks of tiled ops.
    nested: list[tuple[Graph, Planned]] = field(default_factory=list)
    clocks: dict[Node, Array] = field(default_factory=dict)

    def walk(self) -> Iterator[Planned]:
        yield self
        for _, inner in self.nested:
            yield from inner.walk()


def describe(node: Node, graph: Graph, addresses: Addresses, scheduled: Scheduled) -> KernelInfo:
    work = [inner for inner in graph.nodes if not isinstance(inner.op, (*FREE, Copy))]
    return KernelInfo(
        node,
        graph,
        [op_name(inner) for inner in work],
        list(dict.fromkeys(inner.source for inner in work if inner.source)),
        bytes_moved(node, addresses),
        scheduled.describe(),
        list(getattr(node.op, "refusals", ())),
        scheduled.source,
        scheduled.assembly,
    )


def describe_nest(node: Node, op: LoopNest, scheduled: Scheduled) -> KernelInfo:
    graph = value_graph(op.routine.body)
    work = [inner for inner in graph.nodes if inner.source and inner.inputs]
    return KernelInfo(
        node,
        graph,
        [op_name(inner) for inner in work],
        list(dict.fromkeys(inner.source for inner in (node, *work) if inner.source)),
        sum(value.nbytes for value in (*node.inputs, *node.outputs)),
        scheduled.describe(),
        [],
        scheduled.source,
        scheduled.assembly,
    )


def describe_product(node: Node, scheduled: Scheduled) -> KernelInfo:
    return KernelInfo(
        node,
        Graph(node.inputs, node.outputs),
        [node.op.name],
        [node.source] if node.source else [],
        sum(value.nbytes for value in (*node.inputs, node.output)),
        scheduled.describe(),
        [],
        scheduled.source,
        scheduled.assembly,
    )


def op_name(node: Node) -> str:
    return "square" if node.op == ops.ConstantPower(2) else node.op.name


def bytes_moved(node: Node, addresses: Addresses) -> int:
    """The least traffic: each element that the kernel touches, once for reading and once for writing."""
    elements: list[Element] = [step.detail for step in addresses.steps if step.code is Code.LOAD]
    elements += [result.element for result in addresses.draft.results]
    values = (*node.inputs, *node.outputs)
    touched = [0] * len(values)
    for array, address in {
        (element.array, addresses.of(element._replace(part=None))) for element in elements
    }:
        touched[array] += math.prod(axis.extent for axis in address.axes())
    return sum(
        min(count, value.size) * value.dtype.itemsize for count, value in zip(touched, values, strict=True)
    )
