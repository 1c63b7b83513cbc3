"""The user's source lines, each marked with the kernels that run it."""

from __future__ import annotations

import inspect
import linecache
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from tokenize import TokenError

from fusejit.ir import Source
from fusejit.report import wording
from fusejit.report.costs import ranked, seconds_by_line
from fusejit.report.diagram import tints
from fusejit.report.drawing import TINTS
from fusejit.report.markup import Html, highlighted, joined, tag
from fusejit.report.model import Findings, likeness

MOST_LINES = 120
MOST_CHIPS = 3
GAP = 3  # lines between two shown ones that are shown too

# For each line, the titles of the steps that run it, each with its colour's class.
Marks = dict[Source, dict[str, str]]
# What stands to the left of a line and to its right, and the classes of its row.
Margins = tuple[str, str, str]


def source_view(report: Findings) -> Iterator[Html]:
    marks = marks_of(report)
    shares: dict[Source, float] = defaultdict(float)
    for side, seconds in seconds_by_line(report.steps).items():
        shares[side.source] += seconds

    def margins(source: Source) -> Margins:
        own = marks.get(source, {})
        chips = [tag(f"span.chip{tint}", title) for title, tint in list(own.items())[:MOST_CHIPS]]
        more = f"+{len(own) - MOST_CHIPS}" if len(own) > MOST_CHIPS else ""
        part = wording.share(shares[source], report).removeprefix("about ") if source in shares else ""
        kind = f".used{min(own.values(), key='.untinted'.__eq__)}" if own else ""
        return tag("span.figure", part), joined([*chips, more]), kind

    return listed_source(marks, report.definition, margins)


def listed_source(
    lines: Iterable[Source], definition: Source | None, margins: Callable[[Source], Margins]
) -> Iterator[Html]:
    """Of too many lines, the first ones given are shown."""
    wanted = [
        source
        for source in dict.fromkeys([*lines, *defining_lines(definition)])
        if linecache.getline(*source)
    ]
    shown = sorted(wanted[:MOST_LINES])
    for file in dict.fromkeys(source.file for source in shown):
        numbers = bridged(file, [source.line for source in shown if source.file == file])
        text = textwrap.dedent("".join(linecache.getline(file, number) for number in numbers))
        rows = []
        for k, (number, code) in enumerate(
            zip(numbers, highlighted(text.split("\n"), "python"), strict=False)
        ):
            if k and number > numbers[k - 1] + 1:
                rows.append(row("⋮", "", margins(Source(file, 0))))
            rows.append(row(str(number), code, margins(Source(file, number))))
        yield tag("p.quiet", wording.file_name(file))
        yield tag("div.source", *rows)
    if len(wanted) > MOST_LINES:
        yield tag("p.quiet", f"… and {wording.counted(len(wanted) - MOST_LINES, 'cheaper line')}")


def marks_of(report: Findings) -> Marks:
    marks: Marks = {}
    colours = tints(report)
    for family in ranked(step for step in report.steps if not step.inner):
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


def row(number: str, code: str, margins: Margins) -> Html:
    left, right, kind = margins
    return tag(f"div.line{kind}", left, tag("span.number", number), tag("pre", code), tag("span", right))
