"""A report for a terminal."""

from __future__ import annotations

import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence

from fusejit.report import wording
from fusejit.report.model import Findings, PythonCall, StepReport, folded

WIDTH = 100
MOST_STEPS = 40
MOST_SAVED = 12


def render(report: Findings) -> str:
    lines = [f"{wording.subject(report)}: {wording.headline(report)}"]
    if report.parts:
        lines.append(wording.traffic(report))
    lines += [f"{title}: {cause}" for title, cause in wording.notices(report)]
    lines += describe(list(report.in_order(with_inner=False)), report.is_gradient, "")
    if report.is_gradient:
        lines += ["", wording.saved_summary(report)]
        for saved, count in Counter(report.saved).most_common(MOST_SAVED):
            times = f", {count:,} times" * (count > 1)
            lines.append(
                f"  {saved.dtype}{list(saved.shape)}, {wording.size(saved.nbytes)}: {saved.origin}{times}"
            )
    return "\n".join(lines)


def describe(steps: Sequence[StepReport | PythonCall], is_gradient: bool, indent: str) -> Iterator[str]:
    families = folded(steps)
    for alike in families[:MOST_STEPS]:
        if isinstance(alike[0], PythonCall):
            yield from ["", *wrapped(": ".join(wording.python_call(alike[0], len(alike))), indent)]
            continue
        family = [each for each in alike if isinstance(each, StepReport)]
        step, moved = family[0], wording.size(sum(each.bytes_moved for each in family))
        facts = filter(None, [wording.places(family), wording.nature(family, is_gradient), moved])
        details = [wording.operations(family)] if step.kernels else []
        details += [f"- {reason}" for reason in wording.reasons(family)]
        yield ""
        yield from wrapped(f"{wording.title(family)}: {'; '.join(facts)}", indent)
        for detail in details:
            yield from wrapped(detail, indent + "  ")
        yield from describe(
            [each for plan in step.inner for each in plan.steps], is_gradient, indent + "    "
        )
    if len(families) > MOST_STEPS:
        yield ""
        yield f"{indent}… and {wording.counted(sum(map(len, families[MOST_STEPS:])), 'more step')}"


def wrapped(line: str, indent: str) -> list[str]:
    return textwrap.wrap(line, WIDTH, initial_indent=indent, subsequent_indent=indent + "    ")
