"""A run as Markdown tables, which read well in a terminal too, and as a chart."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from suite.results import Result, Run
from suite.targets import COMPILERS, Verdict
from suite.units import duration, megabytes, percent, size_name, times


def table(header: Sequence[str], lines: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    cells = [header, *lines]
    widths = [max(3, *(len(line[i]) for line in cells)) for i in range(len(header))]
    pad = lambda i, cell: cell.ljust(widths[i]) if i < text_columns else cell.rjust(widths[i])
    rule = ["-" * (width - 1) + ("-" if i < text_columns else ":") for i, width in enumerate(widths)]
    return "\n".join(
        "| " + " | ".join(pad(i, cell) for i, cell in enumerate(line)) + " |"
        for line in [header, rule, *cells[1:]]
    )


def _heading(run: Run, contender: str) -> str:
    is_stored = any(result.is_stored for result in run.results if result.contender == contender)
    return f"{contender} (stored)" if is_stored else contender


def _time_cell(result: Result | None) -> str:
    if result is None:
        return ""
    if result.seconds is None:
        return result.status.upper()
    return f"{duration(result.seconds)} ±{percent(result.spread / 2)}"


def _times(run: Run, size: int) -> str:
    lines = []
    for row in run.rows:
        own = run.find(row, size, "fusejit")
        cells = [_time_cell(run.find(row, size, name)) for name in run.contenders]
        extras = [times(run.speed_up(row, size, COMPILERS)), percent(run.bandwidth_share(own))]
        lines.append([row, *cells, *extras, duration(own and own.first_call)])
    names = [_heading(run, name) for name in run.contenders]
    return table(["row", *names, "speed-up", "of copy", "first call"], lines)


def _detail(run: Run, size: int, show: Callable[[Result], str]) -> str:
    cell = lambda result: "" if result is None else show(result)
    lines = [[row, *(cell(run.find(row, size, name)) for name in run.contenders)] for row in run.rows]
    return table(["row", *(_heading(run, name) for name in run.contenders)], lines)


def _introduction(run: Run) -> list[str]:
    versions = ", ".join(f"{name} {version}" for name, version in sorted(run.versions.items()))
    parts = [f"# Benchmark: the {run.set} rows", f"{run.machine}; {versions}."]
    if run.copy_bandwidth:
        parts.append(f"Copy bandwidth, read plus written: {run.copy_bandwidth / 1e9:.1f} GB/s.")
    if run.stored_from:
        parts.append(f"**NOT FROM ONE RUN:** the columns marked stored come from {run.stored_from}.")
    parts.append(
        "Times are medians, ± half the interquartile range. The last three columns are fusejit's: its\n"
        "speed-up over the faster of JAX and torch.compile, its share of the copy bandwidth (each argument\n"
        "read once, each result written once), and its first call. An empty cell is a row that the suite\n"
        "does not express in that library."
    )
    return parts


def _notes(run: Run) -> list[str]:
    """One line for each distinct remark or failure."""
    cases: dict[str, list[str]] = {}
    for result in run.results + [each for results in run.probes.values() for each in results]:
        if result.note:
            status = "" if result.status == "right" else f" {result.status.upper()}"
            remark = f"{result.contender}{status}: {result.note.splitlines()[0]}"
            cases.setdefault(remark, []).append(result.row)
    lines = [f"- {remark} ({', '.join(dict.fromkeys(rows))})" for remark, rows in cases.items()]
    return ["## Notes", "\n".join(lines)] if lines else []


def summary(run: Run, verdicts: Iterable[Verdict]) -> str:
    parts = _introduction(run)
    for size in run.sizes:
        parts += [f"## Size {size_name(size)}", _times(run, size)]
    if host_times := run.probes.get("host time"):
        listed = ", ".join(f"{result.contender} {_time_cell(result)}" for result in host_times)
        parts.append(f"Host time of a warm one-kernel call: {listed}.")
    loads = ", ".join(
        f"{name} {duration(seconds)}" for name, seconds in run.start_up.items() if seconds > 1e-3
    )
    if loads:
        parts.append(f"First calls leave out the start of the compiler, paid once a process: {loads}.")
    title = "## Targets (NOT FROM ONE RUN)" if run.stored_from else "## Targets"
    parts += [*_notes(run), title, table(Verdict._fields, verdicts, text_columns=3)]
    return "\n\n".join(parts) + "\n"


def details(run: Run) -> str:
    first, last = run.sizes[0], run.sizes[-1]
    parts = [
        f"## Share of copy bandwidth at {size_name(last)}",
        _detail(run, last, lambda result: percent(run.bandwidth_share(result))),
        f"## First call at {size_name(first)}, empty caches",
        _detail(run, first, lambda result: duration(result.first_call)),
        f"## Second call at {size_name(first)}",
        _detail(run, first, lambda result: duration(result.second_call)),
    ]
    if any(result.peak_bytes is not None for result in run.results):
        parts += [
            f"## Peak memory at {size_name(last)}",
            "Growth of the process in the first two calls: results, temporaries and the compiler's own.\n"
            "Buffers that a library kept from earlier rows and uses again do not show.",
            _detail(run, last, lambda result: megabytes(result.peak_bytes)),
        ]
    return "\n\n".join(parts) + "\n"


def draw_chart(run: Run, path: Path) -> None:
    """A panel for each size, and in it a mark for each contender's time on each row."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2 + 4 * len(run.sizes), 1.8 + 0.3 * len(run.rows)), layout="constrained")
    panels = figure.subplots(1, len(run.sizes), sharey=True, squeeze=False)[0]
    for panel, size in zip(panels, run.sizes, strict=True):
        for name, marker in zip(run.contenders, "o+sDv^xP", strict=False):
            seconds = [run.seconds(row, size, name) or float("nan") for row in run.rows]
            style = {"color": "black", "zorder": 3} if name == "fusejit" else {"alpha": 0.8}
            panel.plot(seconds, range(len(run.rows)), marker, label=_heading(run, name), **style)
        panel.set(xscale="log", title=f"size {size_name(size)}", xlabel="seconds a call (left is faster)")
        panel.grid(alpha=0.3)
    panels[0].set_yticks(range(len(run.rows)), run.rows)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    figure.suptitle(run.machine, fontsize="medium", wrap=True)
    figure.savefig(path, dpi=120)
