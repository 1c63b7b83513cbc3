"""What would make a call faster, in the words of someone who writes NumPy."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fusejit import ops
from fusejit.compiler.info import op_name
from fusejit.ir import Value
from fusejit.plans.effects import HostEffect
from fusejit.report import wording
from fusejit.report.costs import CALL_SECONDS, ranked, seconds_of
from fusejit.report.model import Findings, StepReport, maker_of, without_views

DEAR = 0.2  # of the call's time
LARGE_ARRAY = 8 << 20  # bytes
WORTH_TUNING = 1e-4  # seconds
MOST_HINTS = 4


def advice(report: Findings) -> list[str]:
    if not report.steps:
        return []
    if report.seconds < CALL_SECONDS / 4 and not report.calls:
        return [
            "The arrays are so small that the call costs more than its work. If a loop makes this call, "
            "compile the function that holds the loop, or batch the calls with fusejit.vmap."
        ]
    if report.seconds < WORTH_TUNING:
        return []
    hints = [*_dear_steps(report), *_stored_arrays(report), *_strided_arguments(report), *_precision(report)]
    return list(dict.fromkeys(hints))[:MOST_HINTS]


def _dear_steps(report: Findings) -> Iterator[str]:
    for family in ranked(report.steps):
        step, where = family[0], wording.places(family)
        if seconds_of(family) < DEAR * report.seconds:
            break
        if step.outline and step.outline.inner:
            loop = max(step.outline.inner, key=lambda each: each.total)
            if "one thread" in step.kernels[0].schedule:
                yield (
                    f"The loop at {wording.place(loop.source)} runs on one core, since a step may need the "
                    "ones before it. Independent series or chains use all cores under fusejit.vmap."
                )
        elif not (step.kernels or step.node.op.graphs or isinstance(step.node.op, HostEffect)):
            yield (
                f"{step.node.op.name} at {where} is the library's own routine, which compiling cannot "
                "speed up. If its input is the same in every call, compute it once outside the function."
            )


def _stored_arrays(report: Findings) -> Iterator[str]:
    for part in report.parts:
        returned = set(map(without_views, part.plan.graph.outputs))
        largest_input = max([value.nbytes for value in part.plan.graph.inputs], default=0)
        stored = [y for step in part.plan.steps for y in step.node.outputs if y not in returned]
        value = max(stored, key=lambda y: y.nbytes, default=None)
        if value is None or value.nbytes < max(LARGE_ARRAY, 2 * largest_input):
            continue
        readers = [step for step in part.plan.steps if value in map(without_views, step.node.inputs)]
        if (maker := maker_of(value)) and maker.source and readers:
            yield (
                f"The {value!r} result of {op_name(maker)} at {wording.place(maker.source)} is written to "
                f"memory ({wording.size(value.nbytes)}), because {_need(value, readers)}. Passing fewer rows "
                "in each call keeps it in the cache."
            )


def _need(value: Value, readers: list[StepReport]) -> str:
    if routine := next((step for step in readers if not step.kernels and not step.inner), None):
        return f"{routine.node.op.name} needs all of it"
    return f"{len(readers)} later passes read it" if len(readers) > 1 else "a later pass reads it"


def _strided_arguments(report: Findings) -> Iterator[str]:
    for part in report.parts:
        for name, value, strides in zip(part.inputs, part.traced.inputs, part.strides, strict=True):
            steps = [
                abs(stride) for stride, n in zip(strides or (), value.shape, strict=False) if n > 1 and stride
            ]
            if isinstance(name, str) and value.nbytes >= LARGE_ARRAY // 8 and min(steps, default=1) > 1:
                yield (
                    f"{name} is a view that skips elements, so more memory is read than is used. "
                    "If several calls take it, copy it once with np.ascontiguousarray."
                )


def _precision(report: Findings) -> Iterator[str]:
    def is_double(step: StepReport) -> bool:
        floats = [value for value in step.node.inputs if ops.is_float(value.dtype)]
        return bool(floats) and max(floats, key=lambda value: value.size).dtype == np.float64

    in_lanes = [
        step for step in report.steps if step.kernels and not step.outline and not step.node.op.graphs[1:]
    ]
    if sum(step.own_seconds for step in in_lanes if is_double(step)) >= report.seconds / 2:
        yield "Most of the work is in float64. If 7 digits are enough, float32 is up to twice as fast."
