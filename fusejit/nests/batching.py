"""A nest for each example of a batch: one more loop around it, whose steps threads can share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from fusejit.nests.nest import LoopNest
from fusejit.nests.scalars import BlockWriter, integer, plus, times
from fusejit.nests.statements import Assign, Load, Statement, Variable, expanded, has_calls


def batched(op: LoopNest, varying: Sequence[bool], size: int) -> LoopNest | None:
    """The varying inputs and all the outputs get a first axis. The status is that of the whole batch."""
    routine, writer = op.routine, BlockWriter()
    moving = [*[x for x, varies in zip(routine.inputs, varying, strict=True) if varies], *routine.outputs]
    stacks = {x: Variable(x.dtype, x.size * size) for x in moving}
    if routine.generator or has_calls(routine.body):
        return None
    with writer.each(size, is_unordered=False) as example:
        # A small output is kept apart until the end, since it may be what a loop carries.
        own = {x: x for x in routine.outputs if x.size <= 64}

        def moved(each: Statement) -> list[Statement]:
            if not isinstance(each, Load | Assign) or each.variable not in stacks or each.variable in own:
                return [each]
            index = integer(plus(times(example, each.variable.size), each.index))
            return [replace(each, variable=stacks[each.variable], index=index)]

        writer.block += expanded(routine.body, moved)
        for x in own:
            with writer.each(x.size) as k:
                writer.assign(stacks[x], plus(times(example, x.size), k), writer.load(x, k))
    inputs, outputs = (tuple(stacks.get(x, x) for x in group) for group in (routine.inputs, routine.outputs))
    types = tuple(((size, *shape), dtype) for shape, dtype in op.types)
    return replace(
        op, routine=replace(routine, inputs=inputs, outputs=outputs, body=writer.block), types=types
    )
