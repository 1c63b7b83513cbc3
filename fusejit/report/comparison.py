"""`benchmark`: a compiled function beside the plain one."""

from __future__ import annotations

import inspect
import math
import types
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusejit import tree
from fusejit.counters import stats
from fusejit.ir import Source
from fusejit.report import wording
from fusejit.report.explanation import explain
from fusejit.report.markup import bars, page, table, tag
from fusejit.report.measuring import Subject, as_numbers, copy_bandwidth, largest_errors
from fusejit.report.profile import LineTime, StepTime, as_html, as_text, profile
from fusejit.transforms.differentiation import Gradient
from fusejit.transforms.dispatch import Compiled
from fusejit.transforms.pullbacks import BackwardPass, Pullback

BAR_WIDTH = 30


@dataclass(frozen=True, repr=False)
class Benchmark:
    """Times are in seconds, and are medians of warm calls. It prints as a table with a chart."""

    name: str
    time: float
    plain_time: float
    compile_time: float  # what the first two calls cost beyond two warm ones
    compiles: int  # kernels that no cache had
    largest_error: float
    relative_error: float
    peak_bytes: int
    plain_peak_bytes: int
    bandwidth_share: float | None  # of a copy's; None if no kernel runs
    baseline: str
    notes: tuple[str, ...]
    lines: tuple[LineTime, ...]  # dearest first
    steps: tuple[StepTime, ...]
    definition: Source | None

    @property
    def speedup(self) -> float:
        return self.plain_time / self.time

    @property
    def calls_to_break_even(self) -> int | None:
        """None if the compiled function is no faster."""
        saving = self.plain_time - self.time
        return max(math.ceil(self.compile_time / saving), 1) if saving > 0 else None

    def _title(self) -> str:
        return f": {self.speedup:.3g} times the speed of {self.baseline}"

    def _charts(self) -> list[tuple[str, dict[str, float], Callable[[float], str]]]:
        return [
            ("time a call", {"fusejit": self.time, self.baseline: self.plain_time}, wording.duration),
            ("peak memory", {"fusejit": self.peak_bytes, self.baseline: self.plain_peak_bytes}, wording.size),
        ]

    def _facts(self) -> list[tuple[str, str]]:
        made = f"{wording.counted(self.compiles, 'kernel')} compiled" if self.compiles else "no new kernel"
        calls, share = self.calls_to_break_even, self.bandwidth_share
        error = f"{self.largest_error:.2g}, or {self.relative_error:.2g} of the largest value"
        return [
            ("compile time", f"{wording.duration(self.compile_time)}, {made}"),
            ("breaks even", "never" if calls is None else f"after {wording.counted(calls, 'call')}"),
            *(
                []
                if math.isnan(self.largest_error)
                else [("largest error", error if self.largest_error else "0")]
            ),
            *([] if share is None else [("memory bandwidth", f"{share:.0%} of a copy's")]),
        ]

    def __repr__(self) -> str:
        lines = [self.name + self._title(), *self.notes]
        for title, amounts, spell in self._charts():
            for heading, (name, amount) in zip((title, ""), amounts.items(), strict=True):
                bar = "#" * math.ceil(BAR_WIDTH * amount / (max(amounts.values()) or 1))
                lines.append(f"{heading:18}{name:{len(self.baseline)}}  {spell(amount):>8}  {bar}".rstrip())
        lines += [f"{name:18}{value}" for name, value in self._facts()]
        return "\n".join([*lines, *as_text(self.lines, self.steps, self.time)])

    def _repr_html_(self) -> str:
        charts = [(title, bars(amounts, spell)) for title, amounts, spell in self._charts()]
        title = tag("p.title", tag("b", self.name), self._title())
        notes = [tag("div.notice", note) for note in self.notes]
        times = as_html(self.lines, self.steps, self.time, self.definition)
        return page(title, *notes, table([*charts, *self._facts()]), *times)


def benchmark(f: Callable[..., object], /, *args: object, **kwargs: Any) -> Benchmark:
    """Time `f(*args, **kwargs)` compiled and plain, on copies of the arguments.

    A gradient has no plain form, so it is compared with the same gradient run one NumPy op at a time.
    """
    if isinstance(f, types.MethodType) and inspect.isfunction(inspect.unwrap(f.__func__)):
        args, f = (f.__self__, *args), f.__func__
    compiled, plain = both_forms(f)
    baseline = "unfused NumPy" if isinstance(plain, Gradient | Pullback) else "the plain function"
    # A loop's gradient has no unfused form, short of unrolling it.
    is_apart = isinstance(plain, Gradient | Pullback) and any(
        step.outline for step in explain(both_forms(f)[0], *args, **kwargs).steps
    )
    if is_apart and isinstance(plain, Gradient):
        plain, baseline = inspect.unwrap(plain.function), "the plain value alone"
    elif is_apart:
        plain, baseline = both_forms(f)[0], "itself"
    ours, theirs = Subject(compiled, args, kwargs), Subject(plain, args, kwargs)

    expected = first_call(theirs)[1]
    compiles = stats().compiles
    first, found = first_call(ours)
    second, _ = ours.timed_call()
    compiles = stats().compiles - compiles
    theirs.timed_call()
    time, plain_time = ours.typical_seconds(), theirs.typical_seconds()

    report = explain(compiled, *args, **kwargs)
    moved = report.bytes_moved if report.kernels else 0
    lines, steps = profile(Subject(both_forms(f)[0], args, kwargs), time) if report.steps else ((), ())
    return Benchmark(
        wording.subject(report),
        time,
        plain_time,
        max(first + second - 2 * time, 0.0),
        compiles,
        *((math.nan, math.nan) if is_apart else largest_errors(found, expected)),
        peak_bytes=ours.peak_bytes(),
        plain_peak_bytes=theirs.peak_bytes(),
        bandwidth_share=moved / time / copy_bandwidth(ours.xp, moved) if moved else None,
        baseline=baseline,
        notes=tuple(f"{title}: {cause}" for title, cause in wording.notices(report)),
        lines=lines,
        steps=steps,
        definition=report.definition,
    )


def both_forms(f: Callable[..., object]) -> tuple[Callable[..., object], Callable[..., object]]:
    """The compiled form is a new one, so that its first call includes the tracing."""
    if isinstance(f, Pullback):
        b = f.backward
        ours, plain = (BackwardPass(b.graph, b.output_shapes, b.layouts, k) for k in (b.backend, "numpy"))
        return replace(f, backward=ours), replace(f, backward=plain)
    if not isinstance(f, Compiled):
        return Compiled(f), f
    fresh, inner = type(f)(f.function, *f.settings()), f
    while type(inner) is Compiled:
        inner = inner.function
    if isinstance(inner, Gradient):
        return fresh, Gradient(inner.function, inner.argnums, inner.has_aux, inner.with_value, "numpy")
    return fresh, inner


def first_call(subject: Subject) -> tuple[float, list[NDArray[np.generic]]]:
    """Its time, and the numbers that it returned or wrote."""
    seconds, result = subject.timed_call()
    copies = subject.copies
    copies.note_writes()
    return seconds, as_numbers([*tree.leaves_of(result), *copies.leaves])
