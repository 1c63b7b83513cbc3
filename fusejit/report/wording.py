"""The phrases that the text and the HTML of a report share."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from fusejit.compiler.info import op_name
from fusejit.ir import Source
from fusejit.ops.matmul import NativeProduct
from fusejit.plans.effects import HostEffect
from fusejit.regions.cond import Cond
from fusejit.regions.scan import Scan
from fusejit.regions.tiled import Tiled
from fusejit.regions.while_loop import While, WhileGradient
from fusejit.report.costs import CALL_SECONDS, seconds_of
from fusejit.report.loops import LoopOutline
from fusejit.report.model import Findings, PythonCall, StepReport, direction_of

MOST_OPS_LISTED = 24
MOST_REASONS = 4
MOST_LOOPS = 8  # directly within one
IN_PYTHON = "not compiled: Python calls it on the real values"

# The file in which IPython keeps a cell's text, whose name says nothing to a reader.
_CELL = re.compile(r"[^\s(]*ipykernel_\d+.\d+\.py|<ipython-input-[\w-]+>")
_PLACE = re.compile(r"\(([^()]+):(\d+)\)")
DIRECTIONS = {"forward": "forward", "backward": "backward", "both": "forward and backward"}


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def duration(seconds: float) -> str:
    units = ("ns", 1e9), ("us", 1e6), ("ms", 1e3), ("s", 1)
    unit, scale = next((u, s) for u, s in units if seconds * s < 999.5 or s == 1)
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
    if any(step.outline for step in report.steps):
        return ", counting a loop's arrays once"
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
    if isinstance(op, Tiled):
        return f"loop over {counted(op.blocks, 'block')}" + f", {len(family):,} times" * (len(family) > 1)
    if step.kernels and not step.inner:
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
        notes.append(DIRECTIONS[direction_of(step)])
    if isinstance(op, Tiled):
        where = "stay in the cache" + ", on all threads" * (op.tasks > 1)
        notes.append(f"{op.block:,} of {op.rows:,} rows at a time, which {where}")
    elif step.kernels:
        notes.append(step.kernels[0].schedule)
        notes += [f"{len(family):,} alike"] * (len(family) > 1)
        notes += ["with a copy or a last sum beside it"] * (len(step.kernels) > 1)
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


def share(seconds: float, report: Findings) -> str:
    """Nothing, where there is nothing to compare, or Python takes a time that cannot be told."""
    if len(report.steps) < 2 or report.python_calls or report.seconds < 4 * CALL_SECONDS:
        return ""
    part = seconds / report.seconds
    return "under 1%" if part < 0.01 else f"about {part:.0%}"


def facts(family: Sequence[StepReport], report: Findings) -> str:
    part, moved = share(seconds_of(family), report), size(sum(each.bytes_moved for each in family))
    return "; ".join(
        filter(
            None, [part and f"{part} of the time", places(family), nature(family, report.is_gradient), moved]
        )
    )


def shown_and_cheap(
    families: Sequence[list[StepReport | PythonCall]], most: int, report: Findings
) -> tuple[list[list[StepReport | PythonCall]], str]:
    """The dear families and those in Python, and a sentence that stands for the rest."""
    shown: list[list[StepReport | PythonCall]] = []
    cheap: list[StepReport] = []
    for number, family in enumerate(families):
        is_dear = number < most and (
            len(families) <= most // 2 or share(seconds_of(family), report) != "under 1%"
        )
        if is_dear or (isinstance(family[0], PythonCall) and len(shown) < 2 * most):
            shown.append(family)
        else:
            cheap += [each for each in family if isinstance(each, StepReport)]
    if not cheap:
        return shown, ""
    part = share(seconds_of(cheap), report)
    where = _spans([line for step in cheap for line in lines_of(step)])
    details = "; ".join(filter(None, [part and f"{part} of the time", where]))
    return shown, f"{counted(len(cheap), 'cheaper step')}: {details}"


def loop_heading(loop: LoopOutline, is_gradient: bool) -> str:
    return f"loop at {place(loop.source)}" + ", backward" * (is_gradient and loop.is_backward)


def loop_lines(loop: LoopOutline, is_gradient: bool, depth: int = 0) -> Iterator[tuple[int, str]]:
    """The loops within a native loop, and what each does itself, with their depths."""
    if loop.source:
        own = counted_ops([op_name(node) for nodes in loop.nodes.values() for node in nodes])
        yield depth, ": ".join(filter(None, [loop_heading(loop, is_gradient), own]))
    for inner in loop.inner[:MOST_LOOPS]:
        yield from loop_lines(inner, is_gradient, depth + bool(loop.source))


def counted_ops(names: Sequence[str], most: int = 8) -> str:
    counts = Counter(names).most_common()
    listed = ", ".join(name if count == 1 else f"{count:,} {name}" for name, count in counts[:most])
    return listed + ", …" * (len(counts) > most)


def summary(family: Sequence[StepReport]) -> str:
    """What a step does, in a few words."""
    step, op = family[0], family[0].node.op
    if step.outline:
        return (
            ", ".join(dict.fromkeys(f"loop at {place(loop.source)}" for loop in step.outline.inner[:2]))
            or "loop"
        )
    if isinstance(op, NativeProduct):
        return step.kernels[0].schedule
    if step.inner:
        return "the loop itself" if not isinstance(op, Cond) else "the choice of a branch"
    return counted_ops(step.kernels[0].ops, 5) or "copy or fill" if step.kernels else nature(family, False)


def shortened(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def operations(family: Sequence[StepReport]) -> str:
    """Few ops are listed in order, many are counted."""
    each = [step.kernels[0].ops for step in family]
    if len(each[0]) <= MOST_OPS_LISTED and all(names == each[0] for names in each):
        return ", ".join(each[0]) or "copy or fill"
    names = [name for names in each for name in names]
    return f"{len(names):,} ops: {counted_ops(names)}"


def reasons(family: Sequence[StepReport]) -> list[str]:
    """Why the work that feeds these kernels is not inside them."""
    every = dict.fromkeys(reason for step in family for kernel in step.kernels for reason in kernel.reasons)
    short = [_PLACE.sub(lambda at: f"({file_name(at[1])}:{at[2]})", reason) for reason in every]
    extra = len(short) - MOST_REASONS
    return short[:MOST_REASONS] + [f"… and {extra:,} more"] * (extra > 0)


def lines_of(step: StepReport) -> list[Source]:
    if step.inner:
        return list(
            dict.fromkeys(line for plan in step.inner for each in plan.steps for line in lines_of(each))
        )
    return step.kernels[0].lines if step.kernels else [step.node.source] if step.node.source else []


def places(family: Sequence[StepReport]) -> str:
    return _spans(lines_of(family[0]))


def _spans(lines: Iterable[Source]) -> str:
    by_file: dict[str, list[int]] = {}
    for file, line in sorted(set(lines)):
        by_file.setdefault(file, []).append(line)
    return ", ".join(
        f"{file_name(file)}:{found[0]}{f'-{found[-1]}' * (len(found) > 1)}" for file, found in by_file.items()
    )


def saved_summary(report: Findings) -> str:
    if not report.saved:
        return "Saves nothing for the backward pass."
    return f"Saves {counted(len(report.saved), 'array')} for the backward pass, {size(report.saved_bytes)}."
