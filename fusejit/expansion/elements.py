"""One element of a traced array, as a scalar: index arithmetic, loads, and the loops of reductions."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import numpy as np

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.expansion.placement import ELEMENTWISE
from fusejit.expansion.windows import RAGGED, Extent, Length, RaggedReduce, Window, capacity_of, count_of
from fusejit.ir import Node, Shape, Value, apply, apply_many, sourced
from fusejit.nests.ranges import LinearSum
from fusejit.nests.scalars import (
    FLOAT64,
    BlockWriter,
    Offset,
    Surrogate,
    accumulated,
    folded,
    integer,
    plus,
    times,
)
from fusejit.nests.statements import Block, walk
from fusejit.ops.reductions import EXTREMA
from fusejit.ops.sources import INDEX
from fusejit.ops.views import inverse
from fusejit.passes.scalarise import Elements
from fusejit.regions.rules import Renamed, StopGradient

Position: TypeAlias = tuple[Offset, ...]
LONGEST_UNROLLED = 8  # terms of a reduction
FAR = 8  # a stride from which on every element is on a cache line of its own


class ElementWriter(BlockWriter):
    def __init__(self) -> None:
        super().__init__()
        self.held: dict[Value, Window | Elements] = {}
        self.known: dict[tuple[Value, Position], Value] = {}  # in the loops that are open
        self.ahead: Block = []  # to come before the statement that is being expanded
        self.spilled: dict[Value, Window] = {}
        self.pulled: list[tuple[Value, Position]] = []  # the loads so far, by array

    def scalar(self, number: Offset) -> Offset:
        return folded(self.element(number, ())) if isinstance(number, Value) else number

    def concrete(self, window: Window) -> Window:
        """With scalars in the place of the traced values that describe it."""
        extents = tuple(
            x if isinstance(x, int) else x._replace(value=self.element(x.value, ())) for x in window.extents
        )
        strides = tuple(map(self.scalar, window.strides))
        return window._replace(extents=extents, strides=strides, offset=self.scalar(window.offset))

    @contextmanager
    def over(self, extents: Sequence[Extent], order: Sequence[int] | None = None) -> Iterator[Position]:
        """Loops over all positions. `order` has the axes, outermost first."""
        index: list[Offset] = [0] * len(extents)
        known = self.known
        self.known = dict(known)
        with ExitStack() as loops:
            for axis in range(len(extents)) if order is None else order:
                extent = extents[axis]
                trips = extent if isinstance(extent, int) else min(extent.capacity // 2 + 1, 256)
                index[axis] = loops.enter_context(self.each(count_of(extent), trips))
            yield tuple(index)
        self.known = known

    def best_order(self, extents: Sequence[Extent], visit: Callable[[Position], object]) -> list[int]:
        """The axes, with the one last along which `visit` walks through memory most closely."""
        axes = list(range(len(extents)))
        long = [axis for axis in axes if extents[axis] != 1]
        if len(long) < 2:
            return axes
        index = tuple(Value((), INDEX) if axis in long else 0 for axis in axes)
        probe: Block = []
        known = self.known
        self.known = dict(known)
        with self.inside(probe):
            visit(index)
        self.known = known
        terms = [LinearSum.of(each.operands[0]).terms for each in walk(probe) if each.reads or each.writes]

        def cost(axis: int) -> float:
            along = index[axis]
            strides = [abs(each.get(along, 0)) for each in terms if isinstance(along, Value)]
            return sum(min(stride, FAR) for stride in strides if stride > 1) + FAR / (
                capacity_of(extents[axis]) or 1
            )

        last = min(reversed(long), key=cost)
        return [*[axis for axis in axes if axis != last], last]

    def element(self, value: Value, index: Position) -> Value:
        key = value, index
        if key not in self.known and value in self.held:
            self.known[key] = self._held(value, index)
        elif key not in self.known:
            with sourced(value.node.source if value.node else None):
                self.known[key] = self.computed(value, index)
        return self.known[key]

    def _held(self, value: Value, index: Position) -> Value:
        held = self.held[value]
        if isinstance(held, Window):
            self.pulled.append((value, index))
            return held.load(self, index)
        if all(isinstance(part, int) for part in index):
            found: Value = held.item(*index) if index else held.item()  # type: ignore[arg-type]
            return found
        return self.spill(value, held).load(self, index)

    def spill(self, value: Value, elements: Elements) -> Window:
        if value not in self.spilled:
            window = self.spilled[value] = Window.fresh(value.shape, value.dtype)
            for index, element in np.ndenumerate(elements):
                window.store(BlockWriter(self.ahead), index, element)
        return self.spilled[value]

    def computed(self, value: Value, index: Position) -> Value:
        op, node = value.op, value.node
        assert node is not None
        if isinstance(op, ops.Const):
            return ops.const(op.value, value.dtype)
        if isinstance(op, ops.Iota):
            return integer(index[0])
        if isinstance(op, ops.Table):
            self.held[value] = np.vectorize(lambda x: ops.const(x, value.dtype), [object])(op.array)
            return self._held(value, index)
        if isinstance(op, ops.View):
            return self.element(node.inputs[0], source_position(op, index, node.inputs[0].shape))
        if isinstance(op, ops.Gather):
            x, *indices = node.inputs
            return self.element(x, tuple(folded(self.element(each, index)) for each in indices))
        if isinstance(op, ops.Reduce | RaggedReduce):
            return self.reduced(node, index)
        if not isinstance(op, ELEMENTWISE):
            raise TraceError(f"{node.op.name} cannot be compiled for a slice whose length changes.")
        operands = [self.element(x, index) for x in node.inputs]
        if isinstance(op, Renamed):
            return operands[0]
        if isinstance(op, ops.Pointwise):
            return apply(op, *operands)
        which = node.outputs.index(value)
        if value.dtype.kind == "c":
            return ops.partwise(lambda part: apply_many(op, part)[0], operands[which])
        return apply_many(op, *operands)[which]

    def swept(self, node: Node) -> list[Extent]:
        """The extents that a reduction runs over, and 1 for the other axes."""
        op, (x, *counts) = node.op, node.inputs
        assert isinstance(op, ops.Reduce | RaggedReduce)
        extents: list[Extent] = [n if axis in op.axes else 1 for axis, n in enumerate(x.shape)]
        if isinstance(op, RaggedReduce):
            for axis, count, capacity in zip(op.axes, counts, op.capacities, strict=True):
                if x.shape[axis] == RAGGED:
                    extents[axis] = Length(self.element(count, ()), capacity)
        return extents

    def reduced(self, node: Node, index: Position) -> Value:
        op, x, extents = node.op, node.inputs[0], self.swept(node)
        assert isinstance(op, ops.Reduce | RaggedReduce)

        def term(at: Position) -> Value:
            return self.element(x, tuple(map(plus, index, at)))

        result = self.fold(op.kind, x, extents, term)
        if op.kind not in EXTREMA or not ops.is_float(x.dtype):
            return result
        # Ties share the gradient equally, which a running maximum would not see to.
        (best,) = apply_many(StopGradient(), result)

        def wins(at: Position) -> Value:
            return ops.ufuncs.equal(term(at), best) | (ops.ufuncs.isnan(term(at)) & ops.ufuncs.isnan(best))

        total = self.fold("add", x, extents, lambda at: ops.where(wins(at), term(at), 0))
        ties = self.fold("add", x, extents, lambda at: ops.cast(wins(at), x.dtype))
        return apply_many(Surrogate(), best, total / ties)[0]

    def fold(
        self, kind: str, like: Value, extents: Sequence[Extent], term: Callable[[Position], Value]
    ) -> Value:
        combine = functools.partial(ops.call, getattr(np, kind))
        lengths = [extent for extent in extents if isinstance(extent, int)]
        if len(lengths) == len(extents) and math.prod(lengths) <= LONGEST_UNROLLED:
            result: Value = functools.reduce(combine, map(term, itertools.product(*map(range, lengths))))
            return result
        is_sum = kind == "add" and ops.is_float(like.dtype)
        total = Window.fresh((), FLOAT64 if is_sum else like.dtype)
        total.store(self, (), ops.const(ops.neutral_element(kind, like.dtype), total.dtype))
        with self.over(extents, self.best_order(extents, term)) as at:
            new = ops.cast(term(at), total.dtype)
            total.store(self, (), (accumulated if is_sum else combine)(total.load(self, ()), new))
        return ops.cast(total.load(self, ()), like.dtype)


def source_position(op: ops.View, index: Position, shape: Shape) -> Position:
    if isinstance(op, ops.Broadcast):
        return tuple(0 if extent == 1 else part for part, extent in zip(index, shape, strict=True))
    if isinstance(op, ops.Transpose):
        return tuple(index[axis] for axis in inverse(op.axes))
    if isinstance(op, ops.Slice):
        return tuple(
            plus(times(part, span.step), span.start) for part, span in zip(index, op.box, strict=True)
        )
    assert isinstance(op, ops.Reshape)
    result: list[Offset] = [0] * len(shape)
    new = [axis for axis, extent in enumerate(op.shape) if extent != 1]
    old_axes: list[int] = []
    flat: Offset = 0
    joined = 1
    for axis in (axis for axis, extent in enumerate(shape) if extent != 1):
        old_axes.append(axis)
        size = math.prod(shape[k] for k in old_axes)
        while joined < size:
            flat, joined = plus(times(flat, op.shape[new[0]]), index[new[0]]), joined * op.shape[new.pop(0)]
        if joined == size:
            for k in reversed(old_axes[1:]):
                flat, result[k] = flat // shape[k], flat % shape[k]
            result[old_axes[0]], old_axes, flat, joined = flat, [], 0, 1
    return tuple(result)
