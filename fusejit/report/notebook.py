"""A report for a notebook: plain HTML and SVG, with no script and nothing to fetch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from fusejit.report import wording
from fusejit.report.advice import advice
from fusejit.report.costs import ranked
from fusejit.report.diagram import Diagram, tints
from fusejit.report.drawing import TINTS, NoDrawing, draw
from fusejit.report.markup import Html, bars, listing, page, section, table, tag
from fusejit.report.model import Findings, KernelReport, PythonCall, StepReport, likeness
from fusejit.report.source_view import source_view

MOST_STEPS = 12  # in one list
MOST_SAVED = 12
MOST_STAGES = 4  # of one name
STAGE_LINES = 80
CODE_LINES = {"python": 300, "llvm": 120, "gas": 120, "ptx": 120}
# Assembly has to be compiled before it is shown, which takes a while for a large kernel.
MOST_LISTINGS = 4
LARGEST_ASSEMBLED = 64  # ops

STAGES = {
    "traced": "the ops that the function ran",
    "fused": "each fused op holds an inner graph",
    "inner gradient": "derived on a fused op's inner graph, from its inputs and outputs",
    "expanded": "the gradient, spliced into the outer graph as ordinary ops",
    "fused again": "what runs",
}
LEGEND = "Forward runs down and backward, in pink, runs up. Dashed arrows are the values that it reads."


def render(report: Findings) -> str:
    top = [tag("p.title", tag("b", wording.subject(report)), f": {wording.headline(report)}")]
    top += [tag("div.notice", tag("b", f"{title}: "), cause) for title, cause in wording.notices(report)]
    top += [tag("div.notice.t2", tag("b", "What would help: "), hint) for hint in advice(report)]
    every = list(report.in_order(with_inner=False))
    if not report.parts:
        return page(*top, *steps(report, every))
    moved = {"fusejit": report.bytes_moved, "NumPy, op by op": report.numpy_bytes_moved}
    source = list(source_view(report))
    return page(
        *top,
        bars(moved, lambda count: f"{wording.size(count)} moved{wording.while_note(report)}"),
        section("Source", *source, is_open=True) if source else "",
        section("Graph", *picture(report), is_open=True),
        section("Kernels", *steps(report, every), is_open=True),
        section(wording.saved_summary(report), saved_table(report)) if report.is_gradient else "",
        section("Stages", *stages(report)),
    )


def picture(report: Findings) -> Iterator[Html]:
    try:
        yield tag("div.picture", Html(draw(Diagram(report))))
    except NoDrawing as reason:
        yield tag("p.quiet", str(reason))
    else:
        if report.is_gradient and any(kernel.direction != "backward" for kernel in report.kernels):
            yield tag("p.quiet", LEGEND)


def steps(report: Findings, listed: Sequence[StepReport | PythonCall]) -> Iterator[Html]:
    colours = tints(report)
    shown, cheap = wording.shown_and_cheap(ranked(listed), MOST_STEPS, report)
    for alike in shown:
        if isinstance(alike[0], PythonCall):
            name, facts = wording.python_call(alike[0], len(alike))
            yield tag("div.step", tag("b", name), tag("span.quiet", f" {facts}"))
            continue
        family = [each for each in alike if isinstance(each, StepReport)]
        step = family[0]
        head = tag("b", wording.title(family)), tag("span.quiet", f" {wording.facts(family, report)}")
        if step.inner or not step.kernels:
            inside = [each for plan in step.inner for each in plan.steps]
            yield tag("div.step.untinted" + ".repeats" * bool(inside), *head, *steps(report, inside))
            continue
        number = colours[likeness(step)]
        work = (
            wording.loop_lines(step.outline, report.is_gradient)
            if step.outline
            else [(0, wording.operations(family))]
        )
        yield tag(
            f"div.step.t{number % TINTS}",
            *head,
            *[tag("p", tag("code", line), style=f"margin-left: {1.5 * depth}em") for depth, line in work],
            *[tag("p.quiet", reason) for reason in wording.reasons(family)],
            *code(step.kernels[0], report.backend, is_listed=number < MOST_LISTINGS),
        )
    if cheap:
        yield tag("p.quiet", f"{cheap}. Every kernel is in report.kernels.")


def code(kernel: KernelReport, backend: str, is_listed: bool) -> Iterator[Html]:
    on_cpu = backend == "cpu"
    forms = (
        ("source", *(("LLVM IR", "llvm") if on_cpu else ("numba.cuda source", "python")), is_listed),
        (
            "assembly",
            *(("assembly", "gas") if on_cpu else ("PTX", "ptx")),
            is_listed and len(kernel.ops) <= LARGEST_ASSEMBLED,
        ),
    )
    for attribute, title, language, is_shown in forms:
        whole = f"report.kernels[{kernel.number}].{attribute}"
        try:
            text = getattr(kernel, attribute) if is_shown else None
        except ImportError as missing:  # the CUDA compiler is an extra
            yield section(title, tag("p.quiet", str(missing)))
        else:
            yield section(
                title,
                listing(text, language, CODE_LINES[language], whole)
                if text
                else tag("code", f"print({whole})"),
            )


def saved_table(report: Findings) -> Html:
    rows = [
        [f"{saved.dtype}{list(saved.shape)}", wording.size(saved.nbytes), saved.origin, f"{count:,}"]
        for saved, count in Counter(report.saved).most_common(MOST_SAVED)
    ]
    if not rows:
        return tag("p.quiet", "The backward pass reads the arguments, and computes the rest again.")
    return table(rows, ["array", "size", "from", "count"])


def stages(report: Findings) -> Iterator[Html]:
    seen: Counter[str] = Counter()
    for number, stage in enumerate(report.stages):
        seen[stage.name] += 1
        if seen[stage.name] <= MOST_STAGES:
            text = listing(str(stage), "python", STAGE_LINES, f"report.stages[{number}]")
            yield section(f"{stage.name}: {STAGES[stage.name]}", text)
    if rest := sum(max(count - MOST_STAGES, 0) for count in seen.values()):
        yield tag("p.quiet", f"… and {rest:,} more in report.stages")
