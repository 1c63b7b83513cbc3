"""The phrases that the text and the HTML of a report share."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence

from fusejit.ir import Source
from fusejit.plans.effects import HostEffect
from fusejit.regions.cond import Cond
from fusejit.regions.scan import Scan
from fusejit.regions.while_loop import While, WhileGradient
from fusejit.report.model import Findings, PythonCall, StepReport, is_backward

MOST_OPS_LISTED = 24
MOST_REASONS = 4
IN_PYTHON = "not compiled: Python calls it on the real values"

# The file in which IPython keeps a cell's text, whose name says nothing to a reader.
_CELL = re.compile(r"[^\s(]*ipykernel_\d+.\d+\.py|<ipython-input-[\w-]+>")
_PLACE = re.compile(r"\(([^()]+):(\d+)\)")
_DIRECTIONS = {"forward": "forward", "backward": "backward", "both": "forward and backward"}


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    unit, scale = next(
        (u, s) for u, s in (("us", 1e6), ("ms", 1e3), ("s", 1)) if seconds * s < 999.5 or s == 1
    )
    return f"{seconds * scale:.3g} {unit}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def file_name(file: str) -> str:
    return "cell" if _CELL.fullmatch(file) else os.path.basename(file)


def place(source: Source | None) -> str:
    return f"{file_name(source.file)}:{source.line}" if source else ""


def headline(report: Findings) -> str:
    if report.fallback is not None:
        return "not compiled"
    work = [counted(len(report.kernels), "kernel")]
    if calls := report.library_calls:
        work.append(counted(len(calls), "library call"))
    in_python = f", and {counted(len(calls), 'call')} in Python" if (calls := report.python_calls) else ""
    return f"{' and '.join(work)} on {report.backend}{in_python}"


def subject(report: Findings) -> str:
    is_named = report.name == "pullback" or not report.is_gradient
    return report.name if is_named else f"{report.name}, differentiated"


def traffic(report: Findings) -> str:
    ours, theirs = report.bytes_moved, report.numpy_bytes_moved
    ratio = f" ({theirs / ours:.1f} times as much)" if ours and theirs else ""
    return f"Moves {size(ours)}; NumPy, op by op, moves {size(theirs)}{ratio}{while_note(report)}."


def while_note(report: Findings) -> str:
    has_while = any(isinstance(step.node.op, While | WhileGradient) for step in report.steps)
    return ", counting one step of each while_loop" if has_while else ""


def notices(report: Findings) -> list[tuple[str, str]]:
    """What keeps the call from being one cached program, each as a title and a cause."""
    found = []
    if report.fallback is not None:
        found.append(("Runs as the plain function", _CELL.sub("cell", report.fallback)))
    if report.retrace_reason is not None:
        found.append(("Traced again on every call", _CELL.sub("cell", report.retrace_reason)))
    found += [("A loop is unrolled", _CELL.sub("cell", cause)) for cause in report.unrolled[:MOST_REASONS]]
    listed = {call.position for call in report.calls}
    makers = [part.traced.outputs[0].node for k, part in enumerate(report.parts[:-1], 1) if k not in listed]
    pauses = Counter(place(node.source if node else None) for node in makers)
    for where, count in pauses.most_common(MOST_REASONS):
        value = f"the value computed at {where}" if where else "a value"
        times = f" ({count:,} times)" if count > 1 else ""
        found.append(("Split", f"Python needs {value} for a branch, a size or a check{times}."))
    return found


def python_call(call: PythonCall, count: int) -> tuple[str, str]:
    """A title, and the facts."""
    name = call.name if count == 1 else f"{call.name}, {count:,} times"
    return name, "; ".join(filter(None, [place(call.source), IN_PYTHON]))


def title(family: Sequence[StepReport]) -> str:
    step, op = family[0], family[0].node.op
    if step.kernels:
        numbers = [kernel.number for each in family for kernel in each.kernels]
        listed = ", ".join(map(str, numbers)) if len(numbers) < 4 else f"{numbers[0]} … {numbers[-1]}"
        return f"kernel{'s' * (len(numbers) > 1)} {listed}"
    name = "while_loop" if isinstance(op, While) else op.name
    return name if len(family) == 1 else f"{name}, {len(family):,} times"


def nature(family: Sequence[StepReport], is_gradient: bool) -> str:
    """How the step runs."""
    step, op = family[0], family[0].node.op
    notes = []
    if is_gradient and places(family):
        direction = "backward" if is_backward(step.node) else "forward"
        notes.append(_DIRECTIONS[step.kernels[0].direction if step.kernels else direction])
    if step.kernels:
        notes.append(step.kernels[0].schedule)
        notes += [f"{len(family):,} alike"] * (len(family) > 1)
        notes += ["then its partial sums are added"] * (len(step.kernels) > 1)
    elif isinstance(op, WhileGradient):
        notes.append("planned when the number of steps is known")
    elif isinstance(op, HostEffect):
        notes.append(IN_PYTHON)
    elif isinstance(op, Cond):
        notes.append("runs one branch")
    else:
        notes.append("a loop around kernels" if op.graphs else "library call")
    if isinstance(op, Scan):
        notes.append(counted(op.length, "step"))
    return ", ".join(notes)


def operations(family: Sequence[StepReport]) -> str:
    """Few ops are listed in order, many are counted."""
    each = [step.kernels[0].ops for step in family]
    if len(each[0]) <= MOST_OPS_LISTED and all(names == each[0] for names in each):
        return ", ".join(each[0]) or "copy or fill"
    names = [name for names in each for name in names]
    counts = Counter(names).most_common()
    listed = ", ".join(f"{count:,} {name}" for name, count in counts[:8])
    return f"{len(names):,} ops: {listed}{', …' * (len(counts) > 8)}"


def reasons(family: Sequence[StepReport]) -> list[str]:
    """Why the work that feeds these kernels is not inside them."""
    every = dict.fromkeys(reason for step in family for kernel in step.kernels for reason in kernel.reasons)
    short = [_PLACE.sub(lambda at: f"({file_name(at[1])}:{at[2]})", reason) for reason in every]
    extra = len(short) - MOST_REASONS
    return short[:MOST_REASONS] + [f"… and {extra:,} more"] * (extra > 0)


def lines_of(step: StepReport) -> list[Source]:
    return step.kernels[0].lines if step.kernels else [step.node.source] if step.node.source else []


def places(family: Sequence[StepReport]) -> str:
    by_file: dict[str, list[int]] = {}
    for file, line in sorted(lines_of(family[0])):
        by_file.setdefault(file, []).append(line)
    return ", ".join(
        f"{file_name(file)}:{found[0]}{f'-{found[-1]}' * (len(found) > 1)}" for file, found in by_file.items()
    )


def saved_summary(report: Findings) -> str:
    if not report.saved:
        return "Saves nothing for the backward pass."
    return f"Saves {counted(len(report.saved), 'array')} for the backward pass, {size(report.saved_bytes)}."
