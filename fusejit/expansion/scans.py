"""A `scan` or a `while_loop` as a nest, with the loops and branches inside it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fusejit import ops
from fusejit.expansion.launching import expand
from fusejit.expansion.placement import ELEMENTWISE
from fusejit.expansion.windows import Interval, Window, WindowRead, WindowWrite
from fusejit.ir import Graph, Node, Value, apply_many, current_source, inline, mark, rewrite
from fusejit.ir.graph import nested_nodes
from fusejit.nests.nest import LoopNest
from fusejit.nests.phases import objection
from fusejit.nests.ranges import MOST_STEPS
from fusejit.nests.scalars import integer, times
from fusejit.nests.statements import UNKNOWN_TRIPS, Block, For, If, Statement
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.matmul import Matmul
from fusejit.ops.sources import INDEX
from fusejit.passes.simplify import simplify
from fusejit.regions.cond import Cond
from fusejit.regions.loop import Loop
from fusejit.regions.scan import Scan
from fusejit.regions.while_loop import RUNNING

SMALLEST_SPARED = 256  # elements
SPARED_FACTOR = 8
FEWEST_STEPS = 16
MOST_OPERATIONS = 3000
# A step with a value larger than this hardly notices Python, and its kernels use all threads for their sums.
LARGEST_VALUE = 1 << 16
EXPANDED = (
    *(*ELEMENTWISE, ops.View, ops.Gather, ops.Scatter, ops.Update, ops.Reduce),
    *(ops.Const, ops.Iota, ops.Table, Matmul, Cumulative, Loop, Cond),
)


def _can_expand(loop: Loop) -> bool:
    nodes = list(nested_nodes(loop.body.nodes))
    values = [*loop.body.inputs, *[y for node in nodes for y in node.outputs]]
    return (
        len(nodes) <= MOST_OPERATIONS
        and all(isinstance(node.op, EXPANDED) for node in nodes)
        and not any(x.size == 0 or (x.dtype.itemsize == 2 and ops.is_float(x.dtype)) for x in values)
    )


def touches_little(loop: Loop) -> bool:
    """Whether a step of this op, or of its gradient, would cost a whole array for a few elements."""
    indexed = [
        (node.inputs[0].size, node.inputs[-1].size)
        for node in nested_nodes(loop.body.nodes)
        if isinstance(node.op, ops.Gather | ops.Scatter)
    ]
    is_sparing = any(whole >= max(SMALLEST_SPARED, SPARED_FACTOR * part) for whole, part in indexed)
    return is_sparing and _can_expand(loop)


def _has_small_steps(loop: Loop) -> bool:
    """Whether the time of a launch from Python would show."""
    made = [y for node in nested_nodes(loop.body.nodes) if node.inputs for y in node.outputs]
    sizes = [y.size for y in (*made, *loop.body.outputs) if not isinstance(y.op, ops.View)]
    is_long = not isinstance(loop, Scan) or loop.length >= FEWEST_STEPS
    return is_long and max(sizes, default=0) <= LARGEST_VALUE and _can_expand(loop)


def with_nests(graph: Graph, is_kernel: Callable[[Node], bool], on_gpu: bool) -> Graph:
    """For a graph that is about to run. The loops that are left are kernels, or launch large ones."""

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, Loop) and _has_small_steps(node.op) and not is_kernel(node):
            op, operands = _nest_of(node.op, inputs, on_gpu)
            if not (on_gpu and objection(op.routine)):
                return apply_many(op, *operands)[:-1]
        return node.on(inputs)

    return rewrite(graph, copy) if any(isinstance(node.op, Loop) for node in graph.nodes) else graph


class LoopDraft:
    def __init__(self) -> None:
        self.block: Block = []
        self.flushed = mark()
        self.carried: dict[Value, Window] = {}  # what each carry of the innermost loop holds now

    def emit(self, statement: Statement) -> None:
        self.block += [Interval(range(self.flushed, now := mark())), statement]
        self.flushed = now

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer, self.block, self.carried = (self.block, self.carried), block, {}
        yield
        self.block, self.carried = outer

    def housed(self, value: Value) -> Window:
        self.emit(WindowWrite(window := Window.fresh(value.shape, value.dtype), value))
        return window

    def read(self, window: Window) -> Value:
        self.emit(WindowRead(value := Value(window.shape, window.dtype), window))
        return value

    def add_loop(self, loop: Loop, inputs: Sequence[Value]) -> list[Window]:
        body, count = simplify(loop.body, keep_rules=True), loop.carries
        carries = [self.housed(x) for x in inputs[:count]]
        sequences = [self.housed(x) for x in inputs[count : loop.first_capture]]
        statement = For(Value((), INDEX), integer(0), [], UNKNOWN_TRIPS, source=current_source.get())
        index: Value = statement.index
        if isinstance(loop, Scan):
            statement.count, statement.trips = integer(loop.length), loop.length
        else:
            stop = Window.fresh((), body.outputs[RUNNING].dtype)
            statement.count, statement.stop = (
                ops.where(inputs[RUNNING], integer(MOST_STEPS), 0),
                stop.variable,
            )
        self.emit(statement)

        def row(whole: Window) -> Window:
            start = times(index, whole.strides[0])
            return whole._replace(extents=whole.extents[1:], strides=whole.strides[1:], offset=start)

        with self.inside(statement.body):
            if isinstance(loop, Scan) and loop.reverse:
                index = loop.length - 1 - index
            given = [*map(self.read, [*carries, *map(row, sequences)]), *inputs[loop.first_capture :]]
            self.carried = dict(zip(given, carries, strict=False))
            results = inline(body, given, self.copy)
            stacks = [Window.fresh((statement.trips, *y.shape), y.dtype) for y in results[count:]]
            if not isinstance(loop, Scan):
                self.emit(WindowWrite(stop, ~results[RUNNING]))
            # The stacks come first: they may read the old state, which then needs no copy.
            for window, y in zip(
                [*map(row, stacks), *carries], [*results[count:], *results[:count]], strict=True
            ):
                if self.carried.get(y) is not window:
                    self.emit(WindowWrite(window, y))
        return [*carries, *stacks]

    def add_branch(self, op: Cond, inputs: Sequence[Value]) -> list[Window]:
        results = [Window.fresh(y.shape, y.dtype) for y in op.if_true.outputs]
        self.emit(statement := If(inputs[0]))
        for graph, block in zip(op.graphs, statement.blocks, strict=True):
            with self.inside(block):
                for window, y in zip(results, inline(graph, inputs[1:], self.copy), strict=True):
                    self.emit(WindowWrite(window, y))
        return results

    def copy(self, node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, Loop):
            return [*map(self.read, self.add_loop(node.op, inputs))]
        if isinstance(node.op, Cond):
            return [*map(self.read, self.add_branch(node.op, inputs))]
        results = node.on(inputs)
        if not isinstance(node.op, ops.Scatter) or inputs[0] not in self.carried:
            return results
        # A write to a carried array is made at once, and so in place.
        self.emit(WindowWrite(window := self.carried.pop(inputs[0]), results[0]))
        self.carried[again := self.read(window)] = window
        return [again]


def _nest_of(loop: Loop, inputs: Sequence[Value], on_gpu: bool) -> tuple[LoopNest, list[Value]]:
    draft = LoopDraft()
    windows = draft.add_loop(loop, inputs)
    routine, operands = expand(draft.block, tuple(window.variable for window in windows), on_gpu)
    return LoopNest(routine, tuple((x.shape, x.dtype) for x in windows)), operands


def as_nest(loop: Loop, inputs: Sequence[Value]) -> list[Value]:
    op, operands = _nest_of(loop, inputs, False)
    return list(apply_many(op, *operands)[:-1])
