"""What the picture of a report shows: boxes for ops, frames for kernels and loops, arrows for data.

Its size is bounded whatever the trace: ops fold into source lines, lines into kernels, the turns of a
Python loop into one, and cheap steps into their lines.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusejit.compiler.info import op_name
from fusejit.ir import Graph, Node, Source, Value
from fusejit.regions.tiled import Tiled
from fusejit.report import wording
from fusejit.report.costs import ranked, seconds_of
from fusejit.report.loops import LineSide, LoopOutline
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
MOST_FAMILIES = 12
FEW_FAMILIES = 4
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
        # A loop costs as much as its steps, so it comes before them.
        families, self.report = ranked(report.steps), report
        self.families = {likeness(family[0]): family for family in families[:MOST_FAMILIES]}
        cheap = [step for family in families[MOST_FAMILIES:] for step in family]
        self.folds_by_line = len({cheap_key(step, True) for step in cheap}) <= MOST_FAMILIES
        self.cheap: dict[Box, list[StepReport]] = {}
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
        for box, steps in self.cheap.items():
            where = self.place(steps[0].node.source) if self.folds_by_line else ""
            names = [
                name
                for step in steps
                for name in (step.kernels[0].ops if step.kernels else [step.node.op.name])
            ]
            box.lines = [wording.counted(len(steps), "cheap step"), wording.counted_ops(names, 2), where]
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
        lines = [wording.shortened(name, LONGEST_NAME), repr(value)]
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
        if family and step.kernels and not step.inner:
            inside = frame.frames.setdefault(key, Cluster(self.heading(family), self.tints[key]))
            if step.outline:
                return [self.add_loop(step.outline, merged(operands), inside)] * len(node.outputs)
            return self.add_kernel(step.kernels[0].graph, operands, inside, len(family) > 1)
        if family and step.inner:
            inside = frame.frames.setdefault(key, Cluster(self.heading(family)))
            if isinstance(node.op, Tiled):  # a block takes its outputs too
                operands = [*operands, *[()] * len(node.outputs)]
            # A branch takes all of the operands but the predicate, which comes first.
            each = [
                self.add_plan(p, operands[len(operands) - len(p.graph.inputs) :], inside) for p in step.inner
            ]
            return [merged(results) for results in zip(*each, strict=True)]
        if family:
            box = Box("library", is_backward(node), [wording.title(family), self.place(node.source)])
            box = frame.boxes.setdefault(key, box)
        else:
            box = frame.boxes.setdefault(
                cheap_key(step, self.folds_by_line), Box("op", is_backward(node), [])
            )
            self.cheap.setdefault(box, []).append(step)
        self.join(merged(operands), box)
        return [(box,)] * len(node.outputs)

    def add_loop(self, loop: LoopOutline, origins: Origins, frame: Cluster) -> Origins:
        """Its dearest lines and its inner loops, one after another. Gives the last of them."""
        sides = sorted(loop.work, key=lambda side: -loop.work[side])[:MOST_LINES]
        parts: list[LineSide | LoopOutline] = [
            *(sides if loop.source or not loop.inner else ()),
            *loop.inner[:MOST_LINES],
        ]
        # The backward pass takes the lines from the last to the first.
        parts.sort(
            key=lambda x: (x.is_backward, (x.source.line if x.source else 0) * (-1 if x.is_backward else 1))
        )
        for part in parts:
            key = (isinstance(part, LineSide), part.source, part.is_backward)
            if isinstance(part, LineSide):
                box = frame.boxes.setdefault(key, Box("op", part.is_backward, []))
                self.members.setdefault(box, []).extend(loop.nodes[part])
                self.join(origins, box)
                origins = (box,)
            else:
                title = f"loop, {self.place(part.source)}" + ", backward" * part.is_backward
                origins = self.add_loop(part, origins, frame.frames.setdefault(key, Cluster(title)))
        return origins

    def heading(self, family: Sequence[StepReport]) -> str:
        steps = getattr(family[0].node.op, "length", None)
        part = wording.share(seconds_of(family), self.report) if len(self.families) > FEW_FAMILIES else ""
        return ", ".join(
            filter(None, [wording.title(family), steps and wording.counted(steps, "step"), part])
        )

    def add_kernel(self, graph: Graph, inputs: list[Origins], frame: Cluster, repeats: bool) -> list[Origins]:
        work = work_in(graph)
        by_line = len({node.source for node in work}) <= MOST_LINES and len(self.families) <= FEW_FAMILIES
        found = dict(zip(graph.inputs, inputs, strict=True))
        working = set(work)
        for node in graph.nodes:
            origins = merged([found[value] for value in node.inputs])
            if node in working or (not work and node is graph.nodes[-1]):
                backward = is_backward(node) if node.source else any(box.is_backward for box in origins)
                is_single = self.shows_ops and not repeats and len(self.families) <= 2 * FEW_FAMILIES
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
    keys = dict.fromkeys(
        likeness(family[0]) for family in ranked(report.steps) if family[0].kernels and not family[0].inner
    )
    return {key: number for number, key in enumerate(keys)}


def cheap_key(step: StepReport, by_line: bool) -> Hashable:
    return "cheap", is_backward(step.node), step.node.source if by_line else None
