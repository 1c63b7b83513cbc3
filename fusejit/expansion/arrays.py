"""From the statements on arrays that tracing a loop leaves, to statements on scalars."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.expansion.elements import ElementWriter, Position
from fusejit.expansion.placement import ELEMENTWISE, ArrayPlacement, is_small
from fusejit.expansion.windows import (
    RAGGED,
    Effect,
    Extent,
    Interval,
    RaggedReduce,
    Window,
    WindowRead,
    WindowWrite,
    capacity_of,
)
from fusejit.ir import Graph, Node, Value, sourced
from fusejit.nests.ranges import LinearSum
from fusejit.nests.scalars import FLOAT64, accumulated, plus, times
from fusejit.nests.statements import Block, For, GraphCall, If, Statement, Variable
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.matmul import Matmul
from fusejit.ops.sorting import Searchsorted, Sort, bisected, in_order
from fusejit.passes import small_linalg
from fusejit.passes.scalarise import Elements

LARGEST_PRODUCT = 1 << 12  # multiplications. Beyond it a kernel that tiles the registers pays for its launch.
SHARED_MATRIX = 1 << 18  # elements
PULLED = (*ELEMENTWISE, ops.View, ops.Gather, ops.Reduce, RaggedReduce)


class Expansion(ElementWriter):
    """`block` does what `body` does, given each of `inputs` in its window."""

    def __init__(self, body: Block, kept: Sequence[Variable]) -> None:
        super().__init__()
        self.kept = kept
        self.placement = ArrayPlacement(body)
        self.inputs = {x: Window.fresh(x.shape, x.dtype) for x in self.placement.outer}
        self.in_place = {
            each.value: each
            for each in self.placement.places.number
            if isinstance(each, WindowWrite) and self.placement.scatters_in_place(each)
        }
        self.borrowed = self.only_read(body)
        self.inputs |= {write.value: write.window for write in self.borrowed}
        for value, window in self.inputs.items():
            self.hold(value, window)
        self.add_block(body)

    def only_read(self, body: Block) -> list[WindowWrite]:
        """The writes that fill a variable from an input, where the input itself would do."""
        users = self.placement.places.users
        found = {
            write.value: write
            for write in body
            if isinstance(write, WindowWrite) and write.value in self.inputs and write.value.size > 1
            if write.window[1:] == self.inputs[write.value][1:]
            if write.window.variable.size == self.inputs[write.value].variable.size
            if write.window.variable not in self.kept
            if sum(write.window.variable in each.writes for each in users[write.window.variable]) == 1
        }
        return list(found.values())

    def hold(self, value: Value, window: Window) -> None:
        if value.dtype.itemsize == 2 and ops.is_float(value.dtype):
            raise TraceError(f"{value.dtype} is not compiled in loops.")
        self.held[value] = self.listed(value, window) if is_small(value) else window

    def listed(self, value: Value, window: Window | None = None) -> Elements:
        elements = np.empty(value.shape, object)
        for index in np.ndindex(value.shape):
            elements[index] = self.element(value, index) if window is None else window.load(self, index)
        return elements

    def add_block(self, block: Block) -> None:
        for statement in block:
            for step in statement.nodes if isinstance(statement, Interval) else [statement]:
                start, self.ahead, self.known, self.spilled = len(self.block), [], {}, {}
                ahead = self.ahead
                if isinstance(step, Statement):
                    self.add_statement(step)
                elif step not in self.placement.inlined:
                    with sourced(step.source):
                        self.add_node(step)
                self.block[start:start] = ahead

    def add_statement(self, statement: Statement) -> None:
        if isinstance(statement, WindowRead):
            if self.placement.roots.get(statement.result):
                self.hold(statement.result, self.concrete(statement.window))
            if statement.result in self.placement.copied or self.placement.is_worth_packing(statement):
                self.set_aside(statement.result)
        elif isinstance(statement, WindowWrite):
            if statement.value not in self.in_place and statement not in self.borrowed:
                self.write(self.concrete(statement.window), statement.value)
        elif not isinstance(statement, Effect):
            for result in statement.results:
                self.held[result] = np.array(result.placeholder(), object)
            new = statement.renamed(lambda x: self.element(x, ()))
            blocks: list[Block] = [[] for _ in statement.blocks]
            self.block.append(new.around(*blocks))
            for inner, expanded in zip(statement.blocks, blocks, strict=True):
                with self.inside(expanded):
                    self.add_block(inner)

    def set_aside(self, value: Value) -> None:
        window = self.held[value]
        assert isinstance(window, Window)
        self.held[value] = self.stored(value, window.extents)

    def stored(self, value: Value, extents: Sequence[Extent] | None = None) -> Window:
        window = Window.fresh(value.shape if extents is None else extents, value.dtype)
        self.fill_window(window, value)
        return window

    def fill_window(self, window: Window, value: Value) -> None:
        if is_small(value):
            for index, element in np.ndenumerate(self.listed(value)):
                window.store(self, index, element)
            return

        def visit(index: Position) -> None:
            window.store(self, index, self.element(value, index))

        with self.over(window.extents, self.best_order(window.extents, visit)) as index:
            visit(index)

    def write(self, window: Window, value: Value) -> None:
        if RAGGED in value.shape:
            self.add_ragged_sum(window, value)
        clashing = [] if is_small(value) else self.clashes(window, value)
        if any(x.shape.count(RAGGED) >= value.shape.count(RAGGED) and x.size >= value.size for x in clashing):
            whole = value.placeholder()
            self.held[whole], value = self.stored(value, window.extents), whole
            clashing = []
        earlier = {x: self.held[x] for x in clashing}
        for x in clashing:
            self.set_aside(x)
        self.fill_window(window, value)
        self.held |= earlier

    def clashes(self, window: Window, value: Value) -> list[Value]:
        """The reads that writing `value` element by element would spoil."""
        self.pulled = []
        with self.inside([]), self.over(window.extents) as index:
            self.element(value, index)
        found = []
        for x, at in self.pulled:
            read = self.held[x]
            if isinstance(read, Window) and read.variable is window.variable:
                gap = _linear(read.position(at)).plus(_linear(window.position(index)), -1)
                if (gap.terms or gap.constant) and not _are_apart(read, window):
                    found.append(x)
        return list(dict.fromkeys(found))

    def add_node(self, node: Node) -> None:
        op, y = node.op, node.outputs[0]
        if any(RAGGED in x.shape for x in node.inputs) and not isinstance(op, PULLED):
            raise TraceError(f"{op.name} cannot be compiled for a slice whose length changes.")
        if all(value.size == 0 for value in node.outputs):
            self.held |= {value: np.empty(value.shape, object) for value in node.outputs}
        elif (
            isinstance(op, ops.Reduce | RaggedReduce) and op.kind == "add" and self.sums_across(node, y.shape)
        ):
            return
        elif isinstance(op, PULLED):
            for value in node.outputs:
                self.held[value] = self.listed(value) if is_small(value) else self.stored(value)
        elif isinstance(op, ops.Update):
            self.add_update(node, op)
        elif isinstance(op, ops.Scatter):
            self.add_scatter(node, op)
        elif isinstance(op, Cumulative) and op.kind in ("add", "multiply") and not op.reverse:
            self.add_cumulative(node, op)
        elif isinstance(op, Matmul) and self.is_written_out(node, op):
            self.add_product(node, op)
        elif isinstance(op, Searchsorted) and node.inputs[0].size and node.inputs[0].dtype.kind in "iuf":
            self.add_written_out(y, bisected(node.inputs[0], node.inputs[1], op.side))
        elif isinstance(op, Sort) and is_small(y) and y.dtype.kind in "iuf":
            self.held[y] = np.apply_along_axis(
                lambda row: in_order(list(row)), op.axis, self.listed(node.inputs[0])
            )
        elif node.inputs and y.ndim <= 2 and node.inputs[0].ndim == 2 and self.is_small_routine(node):
            matrices = [self.listed(x).tolist() for x in node.inputs]
            for value, part in zip(node.outputs, small_linalg.written_out(op, *matrices), strict=True):
                self.held[value] = elements = np.empty(value.shape, object)
                elements[...] = np.array(part, object)
        else:
            self.add_callback(node)

    def is_small_routine(self, node: Node) -> bool:
        return small_linalg.can_write_out(node.op, node.inputs[0]) and all(map(is_small, node.inputs))

    def sums_across(self, node: Node, kept: Sequence[Extent]) -> bool:
        """Where memory runs along an axis that stays, all the sums grow side by side."""
        x, y = node.inputs[0], node.output
        if y.size < 4 or x.size <= 64 or not ops.is_float(x.dtype):
            return False
        extents = [own if swept == 1 else swept for own, swept in zip(kept, self.swept(node), strict=True)]
        order = self.best_order(extents, lambda index: self.element(x, index))
        if y.shape[order[-1]] == 1:
            return False
        totals = Window.fresh(kept, FLOAT64)
        with self.over(kept) as at:
            totals.store(self, at, ops.const(0, FLOAT64))
        with self.over(extents, order) as index:
            at = tuple(part if extent > 1 else 0 for part, extent in zip(index, y.shape, strict=True))
            term = ops.cast(self.element(x, index), FLOAT64)
            totals.store(self, at, accumulated(totals.load(self, at), term))
        if y.dtype != FLOAT64:
            wide, totals = totals, Window.fresh(kept, y.dtype)
            with self.over(kept) as at:
                totals.store(self, at, ops.cast(wide.load(self, at), y.dtype))
        self.hold(y, totals)
        return True

    def add_ragged_sum(self, window: Window, value: Value) -> None:
        """Only the window that it is written to tells the lengths of such a sum."""
        total = value.operands[0] if isinstance(value.op, ops.Reshape) else value
        if isinstance(total.op, RaggedReduce) and total.op.kind == "add" and total not in self.held:
            lengths = iter([extent for extent in window.extents if extent != 1])
            assert total.node is not None
            self.sums_across(total.node, [1 if n == 1 else next(lengths) for n in total.shape])

    def add_product(self, node: Node, op: Matmul) -> None:
        product = op.written_out(*node.inputs)
        for inner in Graph(node.inputs, [product]).nodes:
            if isinstance(inner.op, ops.Reduce):
                self.add_node(inner)
        self.add_written_out(node.output, product)

    def add_written_out(self, value: Value, form: Value) -> None:
        self.held[value] = self.listed(form) if is_small(form) else self.stored(form)

    def taken_over(self, base: Value, node: Node) -> Window:
        """Memory that holds `base`, and that `node` may change."""
        held, placement = self.held.get(base), self.placement
        if (
            isinstance(base.op, ops.Update)
            and isinstance(held, Window)
            and list(placement.roots[base]) == [node]
            and base.node in placement.interval
            and placement.interval[base.node] is placement.interval[node]
        ):
            return held
        return Window.fresh(base.shape, base.dtype) if ops.is_unset(base) else self.stored(base)

    def add_update(self, node: Node, op: ops.Update) -> None:
        (base, piece), y = node.inputs, node.output
        if is_small(y):
            self.held[y] = np.asarray(op.evaluate(np, self.listed(base), self.listed(piece)))
            return
        self.held[y] = whole = self.taken_over(base, node)
        strides = tuple(times(stride, span.step) for stride, span in zip(whole.strides, op.box, strict=True))
        start = whole.position([span.start for span in op.box])
        self.fill_window(whole._replace(extents=piece.shape, strides=strides, offset=start), piece)

    def add_scatter(self, node: Node, op: ops.Scatter) -> None:
        (base, *given), y = node.inputs, node.output
        if y in self.in_place:
            target = self.concrete(self.in_place[y].window)
            for k, x in enumerate(given):
                if not isinstance(x.op, ops.Const) and not is_small(x):
                    given[k] = x.placeholder()
                    self.held[given[k]] = self.stored(x)
        else:
            target = self.stored(base)
        start = len(self.block)
        with self.over(given[0].shape) as index:
            new, active, *at = [self.element(x, index) for x in given]
            branch = If(active)
            self.block.append(branch)
            with self.inside(branch.then):
                if op.mode in ("add", "maximum"):
                    new = ops.call(getattr(np, op.mode), target.load(self, at), new)
                target.store(self, at, new)
        _keep_order(self.block[start:])
        if y not in self.in_place:
            self.hold(y, target)

    def add_cumulative(self, node: Node, op: Cumulative) -> None:
        (x,), y = node.inputs, node.output
        result = self.stored(x)
        extents = [n - (axis == op.axis) for axis, n in enumerate(x.shape)]
        start = len(self.block)
        with self.over(extents) as index:
            following = [plus(part, int(axis == op.axis)) for axis, part in enumerate(index)]
            pair = result.load(self, index), result.load(self, following)
            result.store(self, following, ops.call(getattr(np, op.kind), *pair))
        _keep_order(self.block[start:])
        self.hold(y, result)

    def whole_input(self, value: Value) -> Window | None:
        """The input that `value` is, or is the transpose of."""
        if not isinstance(held := self.held.get(value), Window):
            return None
        turned = held._replace(extents=held.extents[::-1], strides=held.strides[::-1])
        return next((window for window in self.inputs.values() if window in (held, turned)), None)

    def is_written_out(self, node: Node, op: Matmul) -> bool:
        y, inner = node.output, node.inputs[0].shape[-2 if op.turned[0] else -1]
        if not ops.is_float(y.dtype) or (y.size * inner > LARGEST_PRODUCT and min(y.shape[-2:]) > 1):
            return False
        # With a vector, a kernel's only edge is that threads can share the sums down a matrix's columns.
        side = int(node.inputs[1].size > node.inputs[0].size)
        matrix = self.held.get(node.inputs[side]) if self.whole_input(node.inputs[side]) else None
        if not isinstance(matrix, Window) or matrix.variable.size < SHARED_MATRIX or y.size == 1:
            return True
        return matrix.strides[-2 if op.turned[side] != side else -1] == 1

    def add_callback(self, node: Node) -> None:
        inputs = [self.whole_input(x) or self.stored(x) for x in node.inputs]
        outputs = [Window.fresh(y.shape, y.dtype) for y in node.outputs]
        parameters = [Value(window.shape, window.dtype) for window in inputs]
        operands = [
            parameter
            if self.whole_input(x) in (None, self.held.get(x))
            else ops.transpose(parameter, range(x.ndim)[::-1])
            for x, parameter in zip(node.inputs, parameters, strict=True)
        ]
        variables = [tuple(window.variable for window in windows) for windows in (inputs, outputs)]
        self.block.append(GraphCall(Graph(parameters, node.on(operands)), *variables, node.op.has_effects))  # type: ignore[call-arg, arg-type]
        for value, window in zip(node.outputs, outputs, strict=True):
            self.hold(value, window)


def _keep_order(block: Block) -> None:
    for statement in block:
        if isinstance(statement, For):
            statement.is_unordered = False
            _keep_order(statement.body)


def _linear(position: Value | int) -> LinearSum:
    return LinearSum({}, position) if isinstance(position, int) else LinearSum.of(position)


def _are_apart(a: Window, b: Window) -> bool:
    if any(isinstance(stride, Value) for stride in (*a.strides, *b.strides)):
        return False
    gap = _linear(a.offset).plus(_linear(b.offset), -1)

    def reach(window: Window) -> tuple[int, int]:
        steps = [
            (capacity_of(n) - 1) * stride
            for n, stride in zip(window.extents, window.strides, strict=True)
            if isinstance(stride, int)
        ]
        return sum(min(step, 0) for step in steps), sum(max(step, 0) for step in steps)

    (a_low, a_high), (b_low, b_high) = reach(a), reach(b)
    return not gap.terms and (gap.constant + a_high < b_low or gap.constant + a_low > b_high)
