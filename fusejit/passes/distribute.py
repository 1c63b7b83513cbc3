"""Taking reductions out of a scan whose recurrence does not need them.

A running sum over a batch, `total + (x * x).sum()`, makes the lanes meet at every step. The recurrence can
run ahead instead and stack what is summed; the sums are then one reduction, and the total a scalar loop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.ir import Graph, Value, apply
from fusejit.regions.region import is_elementwise, values_read
from fusejit.regions.scan import Scan, in_chunks

MOST_STACKED_BYTES = 1 << 24
# With fewer steps than this in a chunk, a step is so large that a launch for each costs nothing.
SHORTEST_CHUNK = 8


def distributed(scan: Scan, inputs: Sequence[Value]) -> list[Value] | None:
    """The results of `scan` from two elementwise loops with reductions between them, if it has that form."""
    body = scan.body
    sums = {node.output for node in body.nodes if isinstance(node.op, ops.Reduce)}
    if not sums or scan.length < SHORTEST_CHUNK:
        return None
    late = scan.computed_from(sums)
    if any(total.operands[0] in late for total in sums):
        return None
    early_carries = [k for k in range(scan.carries) if body.inputs[k] not in late]
    late_carries = [k for k in range(scan.carries) if body.inputs[k] in late]
    early_stacks = [k for k in range(scan.carries, len(body.outputs)) if body.outputs[k] not in late]
    late_stacks = [k for k in range(scan.carries, len(body.outputs)) if body.outputs[k] in late]
    given = dict.fromkeys(body.inputs[scan.carries :])

    def is_handed_over(value: Value) -> bool:
        return value in sums or not (value in late or value in given or isinstance(value.op, ops.Const))

    late_outputs = [body.outputs[k] for k in late_carries + late_stacks]
    handed = [value for value in values_read(late_outputs, is_handed_over) if is_handed_over(value)]
    stacked = [value.operands[0] if value in sums else value for value in handed]
    first = Graph(
        [*[body.inputs[k] for k in early_carries], *given],
        [*[body.outputs[k] for k in early_carries + early_stacks], *stacked],
    )
    second = Graph([*[body.inputs[k] for k in late_carries], *handed, *given], late_outputs)
    if not (is_elementwise(first) and is_elementwise(second)):
        return None
    steps = MOST_STACKED_BYTES // max(sum(value.nbytes for value in stacked), 1)
    if steps < scan.length:
        return in_chunks(scan, inputs, steps, run_chunk) if steps >= SHORTEST_CHUNK else None

    def run(graph: Graph, carries: list[int], sequences: list[Value]) -> list[Value]:
        loop = replace(scan, body=graph, carries=len(carries), sequences=len(sequences) + scan.sequences)
        operands = [*[inputs[k] for k in carries], *sequences, *inputs[scan.carries :]]
        return loop.applied(operands, inside=(ops.View,))

    ahead = run(first, early_carries, [])
    sequences = [
        apply(ops.Reduce(value.op.kind, tuple(axis + 1 for axis in value.op.axes)), stack)
        if isinstance(value.op, ops.Reduce)
        else stack
        for value, stack in zip(handed, ahead[len(early_carries + early_stacks) :], strict=True)
    ]
    results = dict(zip(early_carries + early_stacks, ahead, strict=False))
    results.update(zip(late_carries + late_stacks, run(second, late_carries, sequences), strict=True))
    return [results[k] for k in range(len(body.outputs))]


def run_chunk(scan: Scan, inputs: Sequence[Value]) -> list[Value]:
    return distributed(scan, inputs) or scan.applied(inputs)
