"""The seconds that each step of a call takes: from its clock if it has one, and else from its counts."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from fusejit.ir.graph import nested_nodes
from fusejit.ops.library import Stacked
from fusejit.ops.matmul import Matmul, NativeProduct, multiplications
from fusejit.report.loops import LineSide, op_work, side_of
from fusejit.report.model import PythonCall, StepReport, folded, work_in

# Rough rates of one core. They serve only to rank steps.
LAUNCH_SECONDS, CALL_SECONDS = 1e-7, 2e-6
BYTES_A_SECOND, LIBRARY_BYTES_A_SECOND = 2e10, 2e9
LANE_WORK_A_SECOND, SCALAR_WORK_A_SECOND = 3e10, 6e9
PRODUCT_BYTES_A_SECOND = 2.5e11  # multiplications times their width

S = TypeVar("S", bound=StepReport | PythonCall)


def estimate(step: StepReport) -> float:
    """Of one run of the step itself, without the steps inside it."""
    node, moved = step.node, sum(kernel.bytes_moved for kernel in step.kernels)
    seconds = LAUNCH_SECONDS * len(step.kernels) + moved / BYTES_A_SECOND
    if isinstance(node.op, Matmul | NativeProduct):
        return seconds / 2 + multiplications(node) * node.output.dtype.itemsize / PRODUCT_BYTES_A_SECOND
    if step.outline:
        return seconds + step.outline.total / SCALAR_WORK_A_SECOND
    if step.inner:
        return seconds
    if step.kernels:
        repeats = getattr(node.op, "length", 1)
        return seconds + repeats * sum(map(op_work, work_in(step.kernels[0].graph))) / LANE_WORK_A_SECOND
    # A factorisation goes over its matrix about as often as that has rows.
    passes = max(node.inputs[0].shape[-1:], default=1) / 64 if isinstance(node.op, Stacked) else 0
    return CALL_SECONDS + step.bytes_moved * (1 + passes) / LIBRARY_BYTES_A_SECOND


def set_seconds(step: StepReport, launches: int, nanoseconds: int | None) -> None:
    """The steps inside it have theirs already. Those on several threads are scaled to fit its time."""
    inside = sum(each.seconds for plan in step.inner for each in plan.steps)
    step.seconds = launches * estimate(step) + inside if nanoseconds is None else nanoseconds / 1e9
    if inside > step.seconds:
        for each in (each for plan in step.inner for each in plan.walk()):
            each.seconds *= step.seconds / inside


def seconds_of(family: Iterable[StepReport | PythonCall]) -> float:
    return sum(each.seconds for each in family if isinstance(each, StepReport))


def ranked(steps: Iterable[S]) -> list[list[S]]:
    """Families, dearest first. Those that cost no more than a call from Python stay in running order."""
    return sorted(folded(steps), key=lambda family: -max(seconds_of(family), 2 * CALL_SECONDS))


def seconds_by_line(steps: Sequence[StepReport]) -> dict[LineSide, float]:
    """A kernel's time is shared between its lines by the work of their ops."""
    found: dict[LineSide, float] = defaultdict(float)
    for step in steps:
        work: dict[LineSide, float] = defaultdict(float)
        if step.outline:
            for side, amount in (pair for loop in step.outline.walk() for pair in loop.work.items()):
                work[side] += amount
        else:
            is_fused = step.kernels and not step.inner
            for node in nested_nodes(work_in(step.kernels[0].graph)) if is_fused else [step.node]:
                if own := side_of(node):
                    work[own] += op_work(node)
        total = sum(work.values()) or 1
        for side, amount in work.items():
            found[side] += step.own_seconds * amount / total
    return found
