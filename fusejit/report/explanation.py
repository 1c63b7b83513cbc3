"""`explain`: trace a call without running it, and gather what it would do."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from fusejit import ops
from fusejit.autodiff import journal
from fusejit.capture.calls import Arguments
from fusejit.compiler.info import KernelInfo, Planned, op_name
from fusejit.compiler.program import Program, prepare
from fusejit.ir import Node, Source
from fusejit.plans.steps import Call, Fetch, HostCall, Run, Segment
from fusejit.regions.fused import Fused
from fusejit.regions.tiled import Tiled
from fusejit.regions.while_loop import WhileGradient
from fusejit.report import text
from fusejit.report.advice import advice
from fusejit.report.costs import set_seconds
from fusejit.report.model import (
    Findings,
    GraphReport,
    InputOrigin,
    KernelReport,
    PythonCall,
    Saved,
    SegmentReport,
    StepReport,
    is_backward,
    maker_of,
    without_views,
    work_in,
)
from fusejit.report.stages import Stage
from fusejit.report.traffic import node_bytes, repeats
from fusejit.report.wording import place
from fusejit.transforms.inspection import Inspection, inspect_call
from fusejit.transforms.pullbacks import Pullback


class Report(Findings):
    """What a call runs. It prints as text, and shows as a page in a notebook."""

    @property
    def advice(self) -> list[str]:
        """What would make the call faster."""
        return advice(self)

    def __repr__(self) -> str:
        return text.render(self)

    def _repr_html_(self) -> str:
        from fusejit.report import notebook  # not needed outside a notebook, so not loaded with the package

        return notebook.render(self)


def explain(
    f: Callable[..., object], /, *args: object, backend: str | None = None, **kwargs: object
) -> Report:
    """The kernels that `f(*args, **kwargs)` runs as, and why. It writes to no argument and needs no GPU.

    `f` is a plain function, a jitted one, a gradient or a pullback.
    """
    with journal.keeping() as derivation:
        inspection = inspect_call(f, args, kwargs, backend)
    report = Report(inspection.name, inspection.backend, definition_of(f))
    report.fallback, report.retrace_reason = inspection.fallback, inspection.retrace_reason
    report.unrolled = inspection.unrolled
    if inspection.fallback is not None:
        return report

    origins, report.calls = data_flow(inspection, argument_names(f, args, kwargs))
    for segment, program, inputs in zip(
        inspection.segments, programs(inspection.segments), origins, strict=True
    ):
        plan = plan_of(program, report.kernels, 1)
        report.parts.append(SegmentReport(segment.graph, plan, inputs, segment.strides))
    report.saved = [Saved(a.shape, a.dtype, a.nbytes, "held by the pullback") for a in inspection.saved]
    if not isinstance(f, Pullback):
        report.saved += [saved for part in report.parts for saved in saved_in(part.plan)]

    is_derived = bool(derivation) or isinstance(f, Pullback)
    first, last = ("expanded", "fused again") if is_derived else ("traced", "fused")
    before = derivation or [(first, part.traced) for part in report.parts]
    report.stages = [Stage(*entry) for entry in before] + [Stage(last, p.plan.graph) for p in report.parts]
    return report


def programs(segments: Sequence[Segment]) -> Iterator[Program]:
    """Not the cached programs: one of those may come from an equal graph on other source lines."""
    known: dict[Hashable, Program] = {}
    for segment in segments:
        lines = tuple(node.source for node in segment.graph.nodes)
        key = segment.graph.fingerprint, lines, segment.strides
        if key not in known:
            known[key] = prepare(segment.graph, segment.strides, segment.options, segment.overwrite)
        yield known[key]


def plan_of(program: Planned, kernels: list[KernelReport], launches: int) -> GraphReport:
    """Pair the program's kernels with the nodes of its graph, and add them to `kernels` in running order."""
    steps = {node: StepReport(node) for node in work_in(program.fused)}
    own: dict[Node, list[KernelInfo]] = defaultdict(list)
    for info in program.kernels:
        own[info.node].append(info)
    nested = {id(graph): inner for graph, inner in program.nested}
    for node, step in steps.items():
        for info in own[node]:
            kernels.append(KernelReport(len(kernels), info, launches))
            step.kernels.insert(len(step.kernels) if info.is_helper else 0, kernels[-1])
        if not isinstance(node.op, WhileGradient):
            bodies = [nested[id(graph)] for graph in node.op.graphs if id(graph) in nested]
            step.inner = [plan_of(body, kernels, launches * repeats(node)) for body in bodies]
        step.bytes_moved = bytes_of(step)
        clock = program.clocks.get(node)
        set_seconds(step, launches, None if not program.clocks else 0 if clock is None else int(clock[0]))
    # A fused op whose results are all empty launches nothing.
    return GraphReport(
        program.fused, [s for s in steps.values() if s.kernels or not isinstance(s.node.op, Fused)]
    )


def bytes_of(step: StepReport) -> int:
    if isinstance(step.node.op, Tiled):  # what passes between its kernels stays in the cache
        return sum(value.nbytes for value in (*step.node.inputs, *step.node.outputs))
    if step.kernels:
        return sum(kernel.bytes_moved for kernel in step.kernels)
    if step.inner:
        return repeats(step.node) * max(sum(each.bytes_moved for each in plan.steps) for plan in step.inner)
    return node_bytes(step.node)


def saved_in(plan: GraphReport) -> Iterator[Saved]:
    """The forward results that a later step of the backward pass loads. Arguments cost nothing to keep."""
    backward = [step.node for step in plan.steps if is_backward(step.node)]
    is_forward = functools.cache(lambda node: not is_backward(node))  # one loop may make many of them
    for value in dict.fromkeys(without_views(value) for node in backward for value in node.inputs):
        maker = maker_of(value)
        if maker and maker.source and is_forward(maker) and not isinstance(maker.op, ops.Table | ops.Const):
            yield Saved(value.shape, value.dtype, value.nbytes, f"{op_name(maker)} at {place(maker.source)}")


def definition_of(f: Callable[..., object]) -> Source | None:
    code = getattr(inspect.unwrap(f), "__code__", None)
    return None if code is None else Source(code.co_filename, code.co_firstlineno)


def argument_names(f: Any, args: tuple[object, ...], kwargs: dict[str, object]) -> list[str]:
    """A name for each leaf of the arguments, in the order of their slots."""
    if isinstance(f, Pullback):
        count = len(f.backward_arguments(*args, **kwargs)) - len(f.saved)
        return ["saved"] * len(f.saved) + ["cotangent"] * count
    if inspect.ismethod(f) and hasattr(f.__func__, "transform"):
        f, args = f.__func__, (f.__self__, *args)
    code = getattr(inspect.unwrap(f), "__code__", None)
    declared = code.co_varnames[inspect.ismethod(f) : code.co_argcount] if code else ()
    roots = [declared[k] if k < len(declared) else f"argument {k}" for k in range(len(args))]
    positional, named = Arguments(args, kwargs).tree.children
    children = zip([*roots, *kwargs], (*positional.children, *named.children), strict=True)
    return [path for root, child in children for path in child.paths(root)]


def data_flow(
    inspection: Inspection, arguments: Sequence[str]
) -> tuple[list[list[InputOrigin]], list[PythonCall]]:
    """Where each input of each segment comes from, and the calls between the segments."""
    known: dict[int, list[InputOrigin]] = {slot: [name] for slot, name in enumerate(arguments)}
    segments: list[list[InputOrigin]] = []
    calls: list[PythonCall] = []

    def origin(slot: int) -> InputOrigin:
        found = known.get(slot, [])
        return found[0] if len(found) == 1 else "number"

    for step in inspection.steps:
        if isinstance(step, Fetch):
            known[step.result] = ["captured"]
        elif isinstance(step, Call):
            given = [each for slot in step.arguments if isinstance(slot, int) for each in known.get(slot, ())]
            known[step.result] = list(dict.fromkeys(given))
            if isinstance(step, HostCall) and step.name:  # one without a name only reads a setting
                calls.append(PythonCall(step.name, step.source, len(segments), known[step.result]))
                known[step.result] = [calls[-1]]
        elif isinstance(step, Run):
            known |= {slot: [(len(segments), output)] for output, slot in enumerate(step.results)}
            segments.append([origin(x) if isinstance(x, int) else "constant" for x in step.arguments])
    return segments, calls
