"""A loop whose body is elementwise, drafted as one kernel: steps in order, the batch across the lanes."""

from __future__ import annotations

from fusejit import ops
from fusejit.fusion.accesses import FUSIBLE, index_along, is_hard_to_reach, long_extents, needs_sweep
from fusejit.fusion.groups import LOAD_CAP
from fusejit.ir import Node, Value
from fusejit.ir.affine import ZERO, Affine, Axis, Index, constant
from fusejit.lowering.draft import Draft, Element, Loops, Pulling, Result, parts_of, real_dtype
from fusejit.lowering.kernel import Code
from fusejit.ops.cumulative import Cumulative
from fusejit.regions.scan import Scan
from fusejit.regions.while_loop import While

MOST_BODY_OPS = 2000
MOST_ELEMENTS = 8 * MOST_BODY_OPS  # an op counts once for each position that it is read at
UNBOUNDED = 1 << 62
RUNNING_KINDS = ("add", "multiply", "maximum", "minimum")


class NotElementwise(Exception):
    """The body reads a carry at another position than it writes, or has to store values between its steps."""


def recurrence_loops(node: Node) -> Loops | None:
    """The loops of the kernel that runs a scan or a while loop, or None if it is not elementwise."""
    op = node.op
    if not isinstance(op, Scan | While) or len(node.inputs) + len(node.outputs) > 3 * LOAD_CAP:
        return None
    nodes = op.body.nodes
    if len(nodes) > MOST_BODY_OPS or any(
        not isinstance(inner.op, FUSIBLE) or isinstance(inner.op, ops.Scatter) or needs_sweep(inner)
        for inner in nodes
    ):
        return None
    shapes = {long_extents(value.shape) for value in op.body.outputs} - {()}
    if len(shapes) > 1 or any(value.size == 0 for value in (*node.inputs, *node.outputs)):
        return None
    time = Axis(op.length if isinstance(op, Scan) else UNBOUNDED)
    loops = Loops([Axis(extent) for extent in next(iter(shapes), ())], [time])
    try:
        draft_recurrence(node, loops)
    except NotElementwise:
        return None
    return loops


class RecurrenceDraft(Draft):
    def __init__(self, node: Node, loops: Loops) -> None:
        op = node.op
        assert isinstance(op, Scan | While)
        # One value may be passed to the loop twice, so the inputs get placeholders of their own.
        self.outer = [value.placeholder() for value in node.inputs]
        super().__init__(self.outer, loops)
        self.op = op
        self.speculative = any(isinstance(inner.op, ops.Update) for inner in op.body.nodes)
        self.parameters = {value: number for number, value in enumerate(op.body.inputs)}
        (time,) = loops.swept
        # Not `Affine.of`, which would drop an axis of one step: stores have to stay inside the loop.
        self.time = Affine({time: 1})
        if isinstance(op, Scan) and op.reverse:
            self.time = constant(time.extent - 1) - self.time

    def own_index(self, value: Value) -> Index:
        return index_along(self.loops.parallel, value.shape) if value.size > 1 else (ZERO,) * value.ndim

    def compute(self, value: Value, index: Index, part: int | None) -> Pulling:
        if len(self.pulled) > MOST_ELEMENTS or (value.node and is_hard_to_reach(value.node, [index])):
            raise NotElementwise
        number = self.parameters.get(value)
        if number is None:
            return (yield from super().compute(value, index, part))
        if number >= self.op.first_capture:
            return (yield self.outer[number], index, part)
        if number >= self.op.carries:
            return (yield self.outer[number], (self.time, *index), part)
        if value.size > 1 and index != self.own_index(value):
            raise NotElementwise
        start = yield self.outer[number], self.own_index(value), part
        return self.step(Code.CARRY, real_dtype(value.dtype), start, detail=((number, part), value.size > 1))


def draft_recurrence(node: Node, loops: Loops) -> Draft:
    draft = RecurrenceDraft(node, loops)
    body, carries = draft.op.body, draft.op.carries
    for number, value in enumerate(body.outputs):
        index, output = draft.own_index(value), len(node.inputs) + number
        for part in parts_of(value):
            step = draft.pull(value, index, part)
            if number < carries:
                carry = draft.pull(body.inputs[number], index, part)
                draft.recurrence.append((carry, step))
                draft.results.append(
                    Result(Element(output, index, part), draft.step(Code.FINAL, carry.dtype, carry))
                )
            else:
                draft.results.append(Result(Element(output, (draft.time, *index), part), step))
    if isinstance(draft.op, While):
        draft.running = draft.recurrence[0][0]
    return draft


def is_running_total(node: Node) -> bool:
    return isinstance(node.op, Cumulative) and node.op.kind in RUNNING_KINDS and node.output.dtype.kind != "c"


def draft_running_total(node: Node, strides: tuple[int, ...]) -> Draft:
    """`cumsum` and its like, in NumPy's own order. `strides` are the input's."""
    op, (x,) = node.op, node.inputs
    assert isinstance(op, Cumulative)
    axes = [Axis(extent) for extent in x.shape]
    time, index = axes[op.axis], [Affine.of(axis) for axis in axes]
    if op.reverse:
        index[op.axis] = constant(time.extent - 1) - index[op.axis]
    draft = Draft([x], Loops([axis for axis in axes if axis is not time and axis.extent > 1], [time]))
    # Lanes across rows that each lie together in memory would gather and scatter every element.
    draft.wants_lanes = abs(strides[op.axis]) > 1
    # Unlike 0.0, -0.0 leaves every first term as it is.
    start = -0.0 if op.kind == "add" and ops.is_float(x.dtype) else ops.neutral_element(op.kind, x.dtype)
    carry = draft.step(Code.CARRY, x.dtype, draft.literal(start, x.dtype), detail=(0, x.size > time.extent))
    total = draft.call(op.kind, x.dtype, carry, draft.pull(x, tuple(index)))
    draft.recurrence.append((carry, total))
    draft.results.append(Result(Element(1, tuple(index), None), total))
    return draft
