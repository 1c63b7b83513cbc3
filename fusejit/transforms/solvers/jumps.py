"""Noticing a jump whose place depends on a parameter. A derivative under the integral would miss its term."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusejit import ops
from fusejit.autodiff.reverse import active_values
from fusejit.errors import TraceError
from fusejit.ir import Array, Value
from fusejit.transforms.solvers.callbacks import Callback, joined

STEPS = ("floor", "ceil", "trunc", "rint", "sign", "heaviside", "floor_divide")
HALVINGS = 60
SMALLEST_JUMP = 1e-6  # of the function's size nearby


def switches_of(function: Callback, moving: Sequence[bool]) -> Callback | None:
    """The function beside the outcomes of all its tests on the `moving` inputs. None if it makes none."""
    graph, outcomes = function.graph, list[Value]()
    active = active_values(graph, moving)
    for node in graph.nodes:
        if active.isdisjoint(node.inputs):
            continue
        if node.op.name in ("remainder", "fmod"):
            outcomes += [node.inputs[0] // node.inputs[1]]
        elif node.op.name == "copysign":
            outcomes += [ops.ufuncs.signbit(node.inputs[1])]
        else:
            outcomes += [y for y in node.outputs if node.op.name in STEPS or y not in active]
    if not outcomes:
        return None
    return function.with_graph(graph.inputs, [graph.outputs[0], joined(outcomes)], function.parameters)


def jump_watcher(switches: Callback, captures: Sequence[Array], solver: str) -> Callable[..., None]:
    """To be shown each point in turn. Where a test comes out otherwise, the function must be continuous."""
    evaluate = switches.closed(captures)
    crossed: set[frozenset[bytes]] = set()
    latest: list[tuple[list[Array], bytes]] = []

    def cross(near: list[Array], side: bytes, far: list[Array]) -> tuple[list[Array], bytes]:
        size = np.maximum(abs(evaluate(*near)[0]), abs(evaluate(*far)[0]))
        for _ in range(HALVINGS):
            middle = [(a + b) / 2 for a, b in zip(near, far, strict=True)]
            near, far = (middle, far) if evaluate(*middle)[1].tobytes() == side else (near, middle)
        (before, _), (after, outcomes) = evaluate(*near), evaluate(*far)
        if np.any(abs(after - before) > SMALLEST_JUMP * np.maximum(size, abs(before))):
            raise TraceError(
                f"the function given to {solver} jumps at a place that depends on what is being "
                "differentiated.\nSplit the interval there, or smooth the jump."
            )
        return far, outcomes.tobytes()

    def watch(*given: Array) -> None:
        point = [np.array(x, float) for x in given]
        here = evaluate(*point)[1].tobytes()
        if latest and (sides := frozenset({latest[0][1], here})) not in crossed:
            crossed.add(sides)
            near, side = latest[0]
            for _ in range(HALVINGS):  # a long step may cross several
                if side == here:
                    break
                near, side = cross(near, side, point)
        latest[:] = [(point, here)]

    return watch
