"""What the picture of a report shows: boxes for ops, frames for kernels and loops, arrows for data.

Its size is bounded whatever the trace: ops fold into source lines, lines into kernels, and the turns of a
Python loop into one.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusejit.compiler.info import op_name
from fusejit.ir import Graph, Node, Source, Value
from fusejit.nests.nest import LoopNest
from fusejit.report import wording
from fusejit.report.model import (
    Findings,
    GraphReport,
    InputOrigin,
    PythonCall,
    StepReport,
    folded,
    is_backward,
    likeness,
    work_in,
)

MOST_OPS = 45  # drawn one by one, in the whole picture
MOST_LINES = 8  # in one kernel
MOST_FAMILIES = 14
MOST_ENDS = 8  # inputs, and results
LONGEST_NAME = 28


@dataclass(eq=False)
class Box:
    """`kind` is "op", "library" or "end"."""

    kind: str
    is_backward: bool
    lines: list[str]


@dataclass(eq=False)
class Cluster:
    """`tint` is a kernel's place among the colours; a loop has none."""

    title: str
    tint: int | None = None
    boxes: dict[Hashable, Box] = field(default_factory=dict)
    frames: dict[Hashable, Cluster] = field(default_factory=dict)


Origins = tuple[Box, ...]


class Diagram:
    def __init__(self, report: Findings) -> None:
        self.root = Cluster("")
        self.arrows: dict[tuple[Box, Box], None] = {}
        families = folded(report.steps)
        self.families = {likeness(family[0]): family for family in families[:MOST_FAMILIES]}
        self.hidden = sum(map(len, families[MOST_FAMILIES:]))
        self.tints = tints(report)
        sizes = [len(kernel.ops) for family in self.families.values() for kernel in family[0].kernels[:1]]
        self.shows_ops = sum(sizes) <= MOST_OPS
        self.ends: Counter[str] = Counter()
        self.members: dict[Box, list[Node]] = {}
        self.home = report.definition and report.definition.file
        self.results: list[list[Origins]] = []
        self.calls: dict[Hashable, Box] = {}
        for family in folded(report.calls)[:MOST_FAMILIES]:
            lines = [wording.python_call(family[0], len(family))[0], self.place(family[0].source)]
            key = likeness(family[0])
            self.calls[key] = self.root.boxes[key] = Box("library", False, lines)
        for part in report.parts:
            inputs = [self.origins(*pair) for pair in zip(part.inputs, part.traced.inputs, strict=True)]
            self.results.append(self.add_plan(part.plan, inputs, self.root))
        for box, nodes in self.members.items():
            box.lines = self.label(nodes)
        for call in report.calls:
            for target in self.origins(call):
                self.join(merged([self.origins(origin) for origin in call.inputs]), target)
        taken = {origin for call in report.calls for origin in call.inputs}
        last = len(report.parts) - 1
        for k, (origins, value) in enumerate(
            zip(self.results[-1], report.parts[-1].traced.outputs, strict=True)
        ):
            is_gradient = any(box.is_backward for box in origins)
            if (last, k) not in taken:
                name = "gradient" if is_gradient else "result"
                self.join(origins, self.end("results", name, value, is_gradient))

    def origins(self, origin: InputOrigin, value: Value | None = None) -> Origins:
        if isinstance(origin, PythonCall):
            return (box,) if (box := self.calls.get(likeness(origin))) else ()
        if isinstance(origin, str):
            return () if value is None else (self.end("inputs", origin, value, origin == "cotangent"),)
        return self.results[origin[0]][origin[1]]

    def end(self, side: str, name: str, value: Value, backward: bool) -> Box:
        """Inputs or results of one name and type share a box."""
        short = name if len(name) <= LONGEST_NAME else f"{name[: LONGEST_NAME - 1]}…"
        lines = [short, repr(value)]
        if (side, *lines) not in self.root.boxes:
            self.ends[side] += 1
            lines = lines if self.ends[side] <= MOST_ENDS else [f"more {side}"]
        return self.root.boxes.setdefault((side, *lines), Box("end", backward, lines))

    def label(self, nodes: Sequence[Node]) -> list[str]:
        counts = Counter(op_name(node) if node.inputs else "fill" for node in nodes).most_common()
        names = [name if count == 1 else f"{count:,} {name}" for name, count in counts]
        lines = [", ".join(names[:2]), ", ".join(names[2:4]) + ", …" * (len(names) > 4)]
        is_one_line = len({node.source for node in nodes}) == 1 and (len(nodes) > 1 or not self.shows_ops)
        return [*lines, self.place(nodes[0].source)] if is_one_line else lines

    def place(self, source: Source | None) -> str:
        return f"line {source.line}" if source and source.file == self.home else wording.place(source)

    def join(self, origins: Origins, box: Box) -> None:
        self.arrows.update({(origin, box): None for origin in origins if origin is not box})

    def add_plan(self, plan: GraphReport, inputs: Sequence[Origins], frame: Cluster) -> list[Origins]:
        steps = {step.node: step for step in plan.steps}
        found = dict(zip(plan.graph.inputs, inputs, strict=True))
        for node in plan.graph.nodes:
            operands = [found[value] for value in node.inputs]
            if node in steps:
                results = self.add_step(steps[node], operands, frame)
            else:
                results = [merged(operands)] * len(node.outputs)
            found.update(zip(node.outputs, results, strict=True))
        return [found[value] for value in plan.graph.outputs]

    def add_step(self, step: StepReport, operands: list[Origins], frame: Cluster) -> list[Origins]:
        key, node = likeness(step), step.node
        family = self.families.get(key)
        if family and step.kernels:
            inside = frame.frames.setdefault(key, Cluster(heading(family), self.tints[key]))
            if isinstance(node.op, LoopNest):
                box = inside.boxes.setdefault(key, Box("op", is_backward(node), []))
                self.members.setdefault(box, []).extend(
                    filter(lambda x: x.source, [node, *work_in(step.kernels[0].graph)])
                )
                self.join(merged(operands), box)
                return [(box,)] * len(node.outputs)
            return self.add_kernel(step.kernels[0].graph, operands, inside, len(family) > 1)
        if family and step.inner:
            inside = frame.frames.setdefault(key, Cluster(heading(family)))
            # A branch takes all of the operands but the predicate, which comes first.
            each = [
                self.add_plan(p, operands[len(operands) - len(p.graph.inputs) :], inside) for p in step.inner
            ]
            return [merged(results) for results in zip(*each, strict=True)]
        if family:
            box = Box("library", is_backward(node), [wording.title(family), self.place(node.source)])
            box = frame.boxes.setdefault(key, box)
        else:
            box = Box("library", False, [wording.counted(self.hidden, "more step")])
            box = self.root.boxes.setdefault("hidden", box)
        self.join(merged(operands), box)
        return [(box,)] * len(node.outputs)

    def add_kernel(self, graph: Graph, inputs: list[Origins], frame: Cluster, repeats: bool) -> list[Origins]:
        work = work_in(graph)
        by_line = len({node.source for node in work}) <= MOST_LINES
        found = dict(zip(graph.inputs, inputs, strict=True))
        working = set(work)
        for node in graph.nodes:
            origins = merged([found[value] for value in node.inputs])
            if node in working or (not work and node is graph.nodes[-1]):
                backward = is_backward(node) if node.source else any(box.is_backward for box in origins)
                is_single = self.shows_ops and not repeats
                key = node if is_single else (backward, node.source if by_line else None)
                box = frame.boxes.setdefault(key, Box("op", backward, []))
                self.members.setdefault(box, []).append(node)
                self.join(origins, box)
                origins = (box,)
            found.update(dict.fromkeys(node.outputs, origins))
        return [found[value] for value in graph.outputs]


def merged(each: Sequence[Origins]) -> Origins:
    return tuple(dict.fromkeys(box for origins in each for box in origins))


def tints(report: Findings) -> dict[Hashable, int]:
    """A number for each family of kernels, which picks its colour everywhere on the page."""
    keys = dict.fromkeys(likeness(step) for step in report.steps if step.kernels)
    return {key: number for number, key in enumerate(keys)}


def heading(family: Sequence[StepReport]) -> str:
    steps = getattr(family[0].node.op, "length", None)
    return wording.title(family) + (f", {wording.counted(steps, 'step')}" if steps else "")
