"""The user's source lines, each marked with the kernels that run it."""

from __future__ import annotations

import inspect
import linecache
import textwrap
from collections.abc import Iterator
from tokenize import TokenError

from fusejit.ir import Source
from fusejit.report import wording
from fusejit.report.diagram import tints
from fusejit.report.drawing import TINTS
from fusejit.report.markup import Html, highlighted, tag
from fusejit.report.model import Findings, folded, likeness

MOST_LINES = 120
MOST_CHIPS = 4
GAP = 3  # lines between two shown ones that are shown too

# For each line, the titles of the steps that run it, each with its colour's class.
Marks = dict[Source, dict[str, str]]


def source_view(report: Findings) -> Iterator[Html]:
    marks = marks_of(report)
    shown = sorted({*marks, *defining_lines(report.definition)})
    shown = [source for source in shown if linecache.getline(*source)]
    for file in dict.fromkeys(source.file for source in shown[:MOST_LINES]):
        numbers = bridged(file, [source.line for source in shown[:MOST_LINES] if source.file == file])
        text = textwrap.dedent("".join(linecache.getline(file, number) for number in numbers))
        rows = []
        for k, (number, code) in enumerate(
            zip(numbers, highlighted(text.split("\n"), "python"), strict=False)
        ):
            if k and number > numbers[k - 1] + 1:
                rows.append(row("⋮", "", {}))
            rows.append(row(str(number), code, marks.get(Source(file, number), {})))
        yield tag("p.quiet", wording.file_name(file))
        yield tag("div.source", *rows)
    if len(shown) > MOST_LINES:
        yield tag("p.quiet", f"… and {wording.counted(len(shown) - MOST_LINES, 'more line')}")


def marks_of(report: Findings) -> Marks:
    marks: Marks = {}
    colours = tints(report)
    for family in folded(step for step in report.steps if not step.inner):
        step, title = family[0], wording.title(family)
        tint = f".t{colours[likeness(step)] % TINTS}" if step.kernels else ".untinted"
        for source in wording.lines_of(step):
            marks.setdefault(source, {}).setdefault(title, tint)
    return marks


def defining_lines(definition: Source | None) -> list[Source]:
    if definition is None:
        return []
    try:
        count = len(inspect.getblock(linecache.getlines(definition.file)[definition.line - 1 :]))
    except (SyntaxError, TokenError):  # the file has changed, or a lambda starts inside an expression
        count = 1
    # Of a long function, the lines that do the work matter most.
    return [
        Source(definition.file, definition.line + k) for k in range(count if count < MOST_LINES // 2 else 1)
    ]


def bridged(file: str, numbers: list[int]) -> list[int]:
    """The numbers, with short gaps filled and with a `def` that comes just before."""
    found: list[int] = []
    for number in numbers:
        if found and number - found[-1] <= GAP + 1:
            found += range(found[-1] + 1, number)
        elif linecache.getline(file, number - 1).lstrip().startswith("def "):
            found.append(number - 1)
        found.append(number)
    return found


def row(number: str, code: str, marks: dict[str, str]) -> Html:
    chips = [tag(f"span.chip{tint}", title) for title, tint in list(marks.items())[:MOST_CHIPS]]
    more = f"+{len(marks) - MOST_CHIPS}" if len(marks) > MOST_CHIPS else ""
    kind = f".used{min(marks.values(), key='.untinted'.__eq__)}" if marks else ""
    return tag(f"div.line{kind}", tag("span", number), tag("pre", code), tag("span", *chips, more))
