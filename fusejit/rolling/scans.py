"""A `scan` or a `while_loop` as a nest, where a step touches little of what the loop carries or reads."""

from __future__ import annotations

from collections.abc import Sequence

from fusejit import ops
from fusejit.ir import Node, Value, apply_many, inline, mark
from fusejit.nests.nest import LoopNest
from fusejit.nests.ranges import MOST_STEPS
from fusejit.nests.routine import Routine
from fusejit.nests.scalars import integer, times
from fusejit.nests.statements import UNKNOWN_TRIPS, Block, For, Statement
from fusejit.nests.tidy import tidied
from fusejit.ops.sources import INDEX
from fusejit.passes.simplify import simplify
from fusejit.regions.loop import Loop
from fusejit.regions.scan import Scan
from fusejit.regions.while_loop import RUNNING
from fusejit.rolling.expansion import Expansion
from fusejit.rolling.placement import ELEMENTWISE
from fusejit.rolling.windows import Interval, Window, WindowRead, WindowWrite

SMALLEST_SPARED = 256  # elements
SPARED_FACTOR = 8
NATIVE = (
    *ELEMENTWISE,
    ops.View,
    ops.Gather,
    ops.Scatter,
    ops.Update,
    ops.Reduce,
    ops.Const,
    ops.Iota,
    ops.Table,
)


def touches_little(loop: Loop) -> bool:
    """Whether a step of this op, or of its gradient, would cost a whole array for a few elements."""
    nodes = loop.body.nodes
    values = [*loop.body.inputs, *[y for node in nodes for y in node.outputs]]
    if not all(isinstance(node.op, NATIVE) or node.op.name == "matmul" for node in nodes):
        return False
    if any(x.size == 0 or (x.dtype.itemsize == 2 and ops.is_float(x.dtype)) for x in values):
        return False
    indexed = [
        (node.inputs[0].size, node.inputs[-1].size)
        for node in nodes
        if isinstance(node.op, ops.Gather | ops.Scatter)
    ]
    return any(whole >= max(SMALLEST_SPARED, SPARED_FACTOR * part) for whole, part in indexed)


class LoopDraft:
    def __init__(self, loop: Loop, inputs: Sequence[Value]) -> None:
        body, count = simplify(loop.body, keep_rules=True), loop.carries
        self.top: Block = []
        self.block, self.flushed = self.top, mark()
        carries = [self.housed(x) for x in inputs[:count]]
        sequences = [self.housed(x) for x in inputs[count : loop.first_capture]]
        is_scan = isinstance(loop, Scan)
        length, stop = getattr(loop, "length", 0), Window.fresh((), body.outputs[RUNNING].dtype)
        steps = integer(length) if is_scan else ops.where(inputs[RUNNING], integer(MOST_STEPS), 0)
        statement = For(
            Value((), INDEX), steps, [], length or UNKNOWN_TRIPS, None if is_scan else stop.variable
        )
        self.emit(statement)
        self.block = statement.body
        index = length - 1 - statement.index if getattr(loop, "reverse", False) else statement.index

        def row(window: Window) -> Window:
            return Window(
                window.variable,
                window.dtype,
                window.extents[1:],
                window.strides[1:],
                times(index, window.strides[0]),
            )

        given = [
            *map(self.read, carries),
            *[self.read(row(x)) for x in sequences],
            *inputs[loop.first_capture :],
        ]
        self.current = dict(zip(given, carries, strict=False))
        results = inline(body, given, self.copy)
        stacks = [Window.fresh((length, *y.shape), y.dtype) for y in results[count:]]
        for window, y in zip([*carries, *map(row, stacks)], results, strict=True):
            if self.current.get(y) is not window:
                self.emit(WindowWrite(window, y))
        if not is_scan:
            self.emit(WindowWrite(stop, ~results[RUNNING]))
        self.outputs = [*carries, *stacks]

    def emit(self, statement: Statement) -> None:
        self.block += [Interval(range(self.flushed, now := mark())), statement]
        self.flushed = now

    def housed(self, value: Value) -> Window:
        self.emit(WindowWrite(window := Window.fresh(value.shape, value.dtype), value))
        return window

    def read(self, window: Window) -> Value:
        self.emit(WindowRead(value := Value(window.shape, window.dtype), window))
        return value

    def copy(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        """A write to a carried array is made at once, and so in place."""
        results = node.on(inputs)
        if not isinstance(node.op, ops.Scatter) or inputs[0] not in self.current:
            return results
        self.emit(WindowWrite(window := self.current.pop(inputs[0]), results[0]))
        self.current[again := self.read(window)] = window
        return [again]


def as_nest(loop: Loop, inputs: Sequence[Value]) -> list[Value]:
    draft = LoopDraft(loop, inputs)
    outputs = tuple(window.variable for window in draft.outputs)
    expansion = Expansion(draft.top, outputs)
    routine = Routine(
        tuple(window.variable for window in expansion.inputs.values()), outputs, expansion.block
    )
    op = LoopNest(tidied(routine, keep_rules=True), tuple((x.shape, x.dtype) for x in draft.outputs))
    return list(apply_many(op, *expansion.inputs)[:-1])
