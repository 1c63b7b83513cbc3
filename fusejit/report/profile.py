"""Where a call's time goes, as measured by a clock on each of its kernels and library calls."""

from __future__ import annotations

import linecache
from collections import defaultdict
from collections.abc import Iterator, Sequence
from time import perf_counter_ns
from typing import NamedTuple

from fusejit.compiler.clocks import timing
from fusejit.ir import Source
from fusejit.report import wording
from fusejit.report.costs import ranked, seconds_by_line
from fusejit.report.explanation import plan_of
from fusejit.report.markup import Html, section, split_bar, table, tag
from fusejit.report.measuring import Subject
from fusejit.report.model import KernelReport, direction_of
from fusejit.report.source_view import listed_source

NANOSECONDS = 200_000_000
LEAST_CALLS, MOST_CALLS = 2, 200
MOST_ROWS = 12
BAR_WIDTH, CODE_WIDTH = 12, 64
METHOD = "Each kernel has a clock. Its time is shared between its lines by the work of their operations."


class LineTime(NamedTuple):
    """Seconds in a call, for a source line and for its gradient."""

    file: str
    line: int
    forward: float
    backward: float

    @property
    def seconds(self) -> float:
        return self.forward + self.backward


class StepTime(NamedTuple):
    """Seconds in a call, for a kernel or a library call together with its repeats."""

    name: str
    work: str
    place: str
    direction: str
    seconds: float


def profile(subject: Subject, seconds: float) -> tuple[tuple[LineTime, ...], tuple[StepTime, ...]]:
    """Dearest first, and scaled to a call of so many `seconds`. The subject's function must be new."""
    with timing() as programs:
        for _ in range(2):  # it is compiled and confirmed
            subject.timed_call()
            subject.copies.note_writes()
        for clock in (
            clock for program in programs for each in program.walk() for clock in each.clocks.values()
        ):
            clock[0] = 0
        calls = passed = 0
        while calls < LEAST_CALLS or (calls < MOST_CALLS and passed < NANOSECONDS):
            args, kwargs = subject.copies.arguments()
            start = perf_counter_ns()
            subject.function(*args, **kwargs)
            subject.wait()
            calls, passed = calls + 1, passed + perf_counter_ns() - start

    kernels: list[KernelReport] = []
    used = [program for program in programs if any(clock[0] for clock in program.clocks.values())]
    steps = [step for program in used for step in plan_of(program, kernels, 1).walk()]
    scale = seconds * 1e9 / passed
    by_line: dict[Source, list[float]] = defaultdict(lambda: [0.0, 0.0])
    for (source, is_backward), amount in seconds_by_line(steps).items():
        by_line[source][is_backward] += amount * scale
    lines = [LineTime(*source, forward, backward) for source, (forward, backward) in by_line.items()]
    families = [
        StepTime(
            wording.title(family),
            wording.summary(family),
            wording.places(family),
            direction_of(family[0]),
            scale * sum(step.own_seconds for step in family),
        )
        for family in ranked(steps)
    ]
    return (
        tuple(sorted(lines, key=lambda each: -each.seconds)),
        tuple(sorted(families, key=lambda each: -each.seconds)),
    )


def _rest(steps: Sequence[StepTime], seconds: float) -> list[StepTime]:
    """The rows to show: the cheap steps are one, and so is all that has no clock."""
    cheap, python = steps[MOST_ROWS:], seconds - sum(step.seconds for step in steps)
    rows = [StepTime(wording.counted(len(cheap), "cheaper step"), "", "", "", sum(x.seconds for x in cheap))]
    outside = StepTime("Python", "the call, its checks and its allocations", "", "", max(python, 0))
    return [*sorted([*steps[:MOST_ROWS], outside], key=lambda each: -each.seconds), *rows[: len(cheap)]]


def as_text(lines: Sequence[LineTime], steps: Sequence[StepTime], seconds: float) -> Iterator[str]:
    if not lines:
        return
    has_backward = any(line.backward for line in lines)
    yield from ["", "Time by line" + " (# forward, = backward)" * has_backward]
    for line in lines[:MOST_ROWS]:
        forward, both = (round(BAR_WIDTH * x / (lines[0].seconds or 1)) for x in (line.forward, line.seconds))
        code = wording.shortened(linecache.getline(line.file, line.line).strip(), CODE_WIDTH)
        bar, place = "#" * forward + "=" * (both - forward), wording.place(Source(line.file, line.line))
        yield f"{_amount(line.seconds, seconds)}  {bar:{BAR_WIDTH}}  {place}  {code}".rstrip()
    yield from ["", "Time by step"]
    for step in _rest(steps, seconds):
        facts = filter(
            None, [step.work, step.place, wording.DIRECTIONS.get(step.direction, "") * has_backward]
        )
        yield f"{_amount(step.seconds, seconds)}  {step.name}: {'; '.join(facts)}".rstrip(": ")


def _amount(part: float, seconds: float) -> str:
    return f"{wording.duration(part):>9} {part / seconds:4.0%}"


def as_html(
    lines: Sequence[LineTime], steps: Sequence[StepTime], seconds: float, definition: Source | None
) -> Iterator[Html]:
    if not lines:
        return
    has_backward = any(line.backward for line in lines)

    def gauge(line: LineTime) -> Html:
        bar = split_bar(line.forward, line.backward, lines[0].seconds)
        return tag("span.gauge", bar, tag("span.figure", wording.duration(line.seconds)))

    gauges = {Source(line.file, line.line): gauge(line) for line in lines}
    key = (
        tag("p", tag("span.chip.t0", "forward"), tag("span.chip.backward", "backward"))
        if has_backward
        else ""
    )
    source = listed_source(gauges, definition, lambda source: (gauges.get(source, tag("span.gauge")), "", ""))
    yield section("Time by line", key, *source, tag("p.quiet", METHOD), is_open=True)

    shown = _rest(steps, seconds)
    rows = []
    for step in shown:
        back = step.seconds * {"backward": 1, "both": 0.5}.get(step.direction, 0)
        other = 0 if step.direction else step.seconds
        bar = split_bar(step.seconds - back - other, back, shown[0].seconds, other)
        figures = wording.duration(step.seconds), f"{step.seconds / seconds:.0%}"
        rows.append([bar, *figures, step.name, step.work, step.place])
    yield section("Time by step", tag("div.wide", table(rows)), is_open=True)
