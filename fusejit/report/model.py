"""The parts of a report."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

from fusejit import ops
from fusejit.compiler.info import KernelInfo
from fusejit.forks import cached_property
from fusejit.fusion.accesses import FREE, Copy
from fusejit.ir import DType, GradientSource, Graph, Node, Shape, Source, Value
from fusejit.nests.nest import LoopNest
from fusejit.ops.matmul import NativeProduct
from fusejit.passes.simplify import simplify
from fusejit.plans.effects import HostEffect
from fusejit.regions.fused import Fused
from fusejit.regions.tiled import Tiled
from fusejit.report.loops import LoopOutline, outline
from fusejit.report.stages import Stage
from fusejit.report.traffic import unfused_bytes


class KernelReport:
    """One launch. `number` is its place in `report.kernels`; in a loop it runs `launches` times."""

    def __init__(self, number: int, info: KernelInfo, launches: int) -> None:
        self.number = number
        self.launches = launches
        self.ops = info.ops
        self.lines = info.lines
        self.bytes_moved = info.bytes_moved
        self.schedule = info.schedule
        self.reasons = info.reasons
        self.graph = info.graph
        self._info = info

    @cached_property
    def source(self) -> str:
        """numba.cuda source, or LLVM IR on the CPU."""
        return self._info.source()

    @cached_property
    def assembly(self) -> str:
        """PTX, or the host's assembly."""
        return self._info.assembly()

    @cached_property
    def direction(self) -> str:
        found = {is_backward(node) for node in work_in(self.graph) if node.source}
        return "both" if len(found) == 2 else "backward" if True in found else "forward"

    def __repr__(self) -> str:
        return f"<kernel {self.number}: {len(self.ops)} ops, {self.schedule}>"


@dataclass(eq=False)
class StepReport:
    """A node of a fused graph that does work: kernels, a library call, or a loop around more steps."""

    node: Node
    kernels: list[KernelReport] = field(default_factory=list)  # later ones only help the first
    inner: list[GraphReport] = field(default_factory=list)
    bytes_moved: int = 0
    seconds: float = 0  # in a whole call, with the steps inside it

    @property
    def own_seconds(self) -> float:
        return max(self.seconds - sum(each.seconds for plan in self.inner for each in plan.steps), 0)

    @cached_property
    def outline(self) -> LoopOutline | None:
        return outline(self.node.op, self.node.source) if isinstance(self.node.op, LoopNest) else None


@dataclass
class GraphReport:
    """A fused graph with its steps in running order."""

    graph: Graph
    steps: list[StepReport]

    def walk(self) -> Iterator[StepReport]:
        for step in self.steps:
            yield step
            for plan in step.inner:
                yield from plan.walk()


@dataclass(eq=False)
class PythonCall:
    """A real function that every call runs on real values, after the first `position` parts."""

    name: str
    source: Source | None
    position: int
    inputs: list[InputOrigin]


# A name, a call's result, or else the positions of an earlier part and of its output.
InputOrigin: TypeAlias = str | PythonCall | tuple[int, int]


@dataclass
class SegmentReport:
    """The stretch of a call up to the next point at which Python needs a value."""

    traced: Graph
    plan: GraphReport
    inputs: list[InputOrigin]
    strides: Sequence[tuple[int, ...] | None]


class Saved(NamedTuple):
    """An array that the forward pass keeps in memory for the backward pass."""

    shape: Shape
    dtype: DType
    nbytes: int
    origin: str


@dataclass(repr=False)
class Findings:
    name: str
    backend: str
    definition: Source | None = None
    parts: list[SegmentReport] = field(default_factory=list)
    kernels: list[KernelReport] = field(default_factory=list)
    calls: list[PythonCall] = field(default_factory=list)
    saved: list[Saved] = field(default_factory=list)
    stages: list[Stage] = field(default_factory=list)
    fallback: str | None = None
    retrace_reason: str | None = None
    unrolled: list[str] = field(default_factory=list)  # why each Python loop that is not native is not

    @cached_property
    def steps(self) -> list[StepReport]:
        return [step for part in self.parts for step in part.plan.walk()]

    @property
    def library_calls(self) -> list[str]:
        others = [step.node.op for step in self.steps if not step.kernels and not step.node.op.graphs]
        return [op.name for op in others if not isinstance(op, HostEffect)]

    @property
    def python_calls(self) -> list[str]:
        """The names of the functions that run uncompiled, in order."""
        return [
            each.name if isinstance(each, PythonCall) else each.node.op.name
            for each in self.in_order(with_inner=True)
            if isinstance(each, PythonCall) or isinstance(each.node.op, HostEffect)
        ]

    def in_order(self, *, with_inner: bool) -> Iterator[StepReport | PythonCall]:
        """`with_inner` includes the steps inside loops and branches."""
        done = 0
        for call in [*self.calls, None]:
            end = len(self.parts) if call is None else call.position
            for part in self.parts[done:end]:
                yield from part.plan.walk() if with_inner else part.plan.steps
            done = end
            yield from () if call is None else (call,)

    @property
    def bytes_moved(self) -> int:
        return sum(step.bytes_moved for part in self.parts for step in part.plan.steps)

    @cached_property
    def seconds(self) -> float:
        """A rough estimate."""
        return sum(step.seconds for part in self.parts for step in part.plan.steps)

    @cached_property
    def numpy_bytes_moved(self) -> int:
        return sum(unfused_bytes(simplify(part.traced)) for part in self.parts)

    @property
    def saved_bytes(self) -> int:
        return sum(saved.nbytes for saved in self.saved)

    @cached_property
    def is_gradient(self) -> bool:
        return any(is_backward(step.node) for step in self.steps)


S = TypeVar("S", bound=StepReport | PythonCall)


def likeness(step: StepReport | PythonCall) -> Hashable:
    """Equal for the steps that the turns of a Python loop make, which are shown as one."""
    if isinstance(step, PythonCall):
        return step.name, step.source
    node = step.node
    inner = [(each.op.name, each.source) for graph in node.op.graphs for each in work_in(graph)]
    is_told_by_shape = isinstance(node.op, NativeProduct | Tiled)
    shapes = tuple(value.shape for value in node.inputs) if is_told_by_shape else ()
    return node.op.name, is_backward(node), frozenset(inner or [(node.op.name, node.source)]), shapes


def folded(steps: Iterable[S]) -> list[list[S]]:
    families: dict[Hashable, list[S]] = {}
    for step in steps:
        families.setdefault(likeness(step), []).append(step)
    return list(families.values())


def work_in(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if not isinstance(node.op, (*FREE, Copy, ops.Table))]


def is_backward(node: Node) -> bool:
    """Whether the node, or anything inside it, computes part of a gradient."""
    if isinstance(node.op, LoopNest):
        return node.op.is_gradient
    if node.op.graphs and node.op.name != "while_gradient":
        return any(is_backward(inner) for graph in node.op.graphs for inner in work_in(graph))
    return isinstance(node.source, GradientSource)


def direction_of(step: StepReport) -> str:
    if step.kernels and not step.inner:
        return step.kernels[0].direction
    found = {direction_of(each) for plan in step.inner for each in plan.steps if each.node.source}
    return (
        "both"
        if len(found) > 1
        else found.pop()
        if found
        else "backward"
        if is_backward(step.node)
        else "forward"
    )


def maker_of(value: Value) -> Node | None:
    """The user's op that computes a step's result."""
    node = value.node
    if node is not None and isinstance(node.op, Fused | Tiled):
        return without_views(node.op.graphs[0].outputs[node.outputs.index(value)]).node
    return node


def without_views(value: Value) -> Value:
    while isinstance(value.op, ops.View | Copy):
        value = value.operands[0]
    return value
