"""A report for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from fusejit.report import wording
from fusejit.report.advice import advice
from fusejit.report.costs import ranked
from fusejit.report.model import Findings, PythonCall, StepReport

WIDTH = 100
MOST_STEPS = 12  # in one list
MOST_SAVED = 12


def render(report: Findings) -> str:
    lines = [f"{wording.subject(report)}: {wording.headline(report)}"]
    if report.parts:
        lines.append(wording.traffic(report))
    lines += [f"{title}: {cause}" for title, cause in wording.notices(report)]
    lines += [line for hint in advice(report) for line in wrapped(f"What would help: {hint}", "")]
    lines += describe(list(report.in_order(with_inner=False)), report, "")
    if report.is_gradient:
        lines += ["", wording.saved_summary(report)]
        for saved, count in Counter(report.saved).most_common(MOST_SAVED):
            times = f", {count:,} times" * (count > 1)
            lines.append(
                f"  {saved.dtype}{list(saved.shape)}, {wording.size(saved.nbytes)}: {saved.origin}{times}"
            )
    return "\n".join(lines)


def describe(steps: Sequence[StepReport | PythonCall], report: Findings, indent: str) -> Iterator[str]:
    shown, cheap = wording.shown_and_cheap(ranked(steps), MOST_STEPS, report)
    for alike in shown:
        if isinstance(alike[0], PythonCall):
            yield from ["", *wrapped(": ".join(wording.python_call(alike[0], len(alike))), indent)]
            continue
        family = [each for each in alike if isinstance(each, StepReport)]
        step = family[0]
        yield ""
        yield from wrapped(f"{wording.title(family)}: {wording.facts(family, report)}", indent)
        if step.outline:
            for depth, line in wording.loop_lines(step.outline, report.is_gradient):
                yield from wrapped(line, indent + "  " * (depth + 1))
        elif step.kernels and not step.inner:
            yield from wrapped(wording.operations(family), indent + "  ")
        for reason in wording.reasons(family):
            yield from wrapped(f"- {reason}", indent + "  ")
        yield from describe([each for plan in step.inner for each in plan.steps], report, indent + "    ")
    if cheap:
        yield from ["", *wrapped(cheap, indent)]


def wrapped(line: str, indent: str) -> list[str]:
    return textwrap.wrap(line, WIDTH, initial_indent=indent, subsequent_indent=indent + "    ")
