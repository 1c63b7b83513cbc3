"""Which elements of its operands an op reads to give one element of its result."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from fusejit import ops
from fusejit.ir import Array, Namespace, Node, Shape, Value
from fusejit.ir.affine import ZERO, Affine, Axis, Index, Lookup, constant, dot, row_major_strides, size_of
from fusejit.ops.pointwise import Rule
from fusejit.ops.views import ends_long_chain

# An axis this short, beside a long one, is unrolled: the 3 of a coordinate or a colour.
TINY = 4
LONG = 16
SUMMED_COUNTS = 3  # how deep a sum of counts, such as a sliding window's index, is followed
MOST_INDEX_OPERATIONS = 32
LARGEST_INDEX = 1 << 56  # leaves room below 2**63 for strides and item sizes
MOST_READS_THROUGH_VIEWS = 4

FREE = (ops.View, ops.Const, ops.Iota)
FUSIBLE = (*FREE, ops.Pointwise, ops.Update, ops.Gather, ops.Scatter, ops.Reduce)

Access = tuple[Value, Index]


@dataclass(frozen=True)
class Copy(ops.Pointwise):
    """Gives an output memory of its own."""

    cost = 0

    def derivative(self, position: int) -> Rule:
        return lambda g, y, x: g

    def identity(self, *inputs: Value) -> Value:
        return inputs[0]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0]


def reduced_extents(node: Node) -> Shape:
    assert isinstance(node.op, ops.Reduce)
    return tuple(node.inputs[0].shape[axis] for axis in node.op.axes)


def needs_sweep(node: Node) -> bool:
    """False for a reduction so short that it is written out as a few operations."""
    if not isinstance(node.op, ops.Reduce):
        return False
    return math.prod(reduced_extents(node)) > TINY or node.output.size < LONG


def reduced_index(node: Node, index: Index, along: Sequence[Affine]) -> Index:
    assert isinstance(node.op, ops.Reduce)
    inserted = dict(zip(node.op.axes, along, strict=True))
    return tuple(inserted.get(axis, part) for axis, part in enumerate(index))


def looked_up(array: Value, index: Index, extent: int) -> Affine:
    """An element of an index array, as plain arithmetic if the array only counts positions."""
    form = counted(array, index, SUMMED_COUNTS)
    return Affine.of(Lookup(array, index, extent)) if form is None else form


def counted(array: Value, index: Index, depth: int) -> Affine | None:
    if ends_long_chain(array):
        return None
    while isinstance(view := array.op, ops.View):
        (array,) = array.operands
        before, index = index, view.source_index(index, array.shape)
        if is_oversized(index, array.shape, before):
            return None
    if isinstance(array.op, ops.Iota):
        return index[0]
    if isinstance(array.op, ops.Const):
        return constant(int(array.op.value))
    if depth and array.op == ops.ELEMENTWISE["add"]:
        first, second = (counted(term, index, depth - 1) for term in array.operands)
        return None if first is None or second is None else first + second
    return None


def indexed_position(array: Value, indices: Sequence[Value], index: Index) -> Index:
    return tuple(looked_up(part, index, n) for part, n in zip(indices, array.shape, strict=True))


def operand_accesses(node: Node, index: Index, swept: Sequence[Affine] = ()) -> list[Access]:
    op = node.op
    if isinstance(op, ops.View):
        return [(node.inputs[0], op.source_index(index, node.inputs[0].shape))]
    if isinstance(op, ops.Update):
        return [(node.inputs[0], index), (node.inputs[1], op.piece_index(index))]
    if isinstance(op, ops.Gather):
        array, *indices = node.inputs
        return [(array, indexed_position(array, indices, index)), *[(part, index) for part in indices]]
    if needs_sweep(node):
        return [(node.inputs[0], reduced_index(node, index, swept))]
    if isinstance(op, ops.Reduce):
        corners = itertools.product(*map(range, reduced_extents(node)))
        return [(node.inputs[0], reduced_index(node, index, [*map(constant, at)])) for at in corners]
    return [(operand, index) for operand in node.inputs]


def is_oversized(index: Index, shape: Shape, before: Index) -> bool:
    """Whether an index into an array of `shape` has grown past the limits, from the one `before`."""
    (operations, magnitude), old = size_of(index), size_of(before)
    is_long = operations > max(MOST_INDEX_OPERATIONS, old.operations)
    return is_long or magnitude > max(LARGEST_INDEX // (math.prod(shape[1:]) or 1), old.magnitude)


def is_hard_to_reach(node: Node, indices: Sequence[Index]) -> bool:
    """Whether a value that is read at `indices` must be stored, to keep index arithmetic bounded.

    Each reshape of a transposed array doubles the length of an index, and each strided slice multiplies its
    numbers. A reshape is never stored itself, so the op that reads it answers for it.
    """
    if isinstance(node.op, ops.Reshape | ops.Scatter) or needs_sweep(node):
        return False
    if len(indices) > MOST_READS_THROUGH_VIEWS and ends_long_chain(node.output):
        return True
    return any(outgrows(node, index) for index in indices)


def outgrows(node: Node, index: Index) -> bool:
    size = size_of(index)
    if not size.operations and size.magnitude <= 4 * node.output.size:
        return False  # a kernel of its own would start from no simpler an index
    for operand, position in operand_accesses(node, index):
        while isinstance(view := operand.op, ops.Reshape):
            (operand,) = operand.operands
            position = view.source_index(position, operand.shape)
        if is_oversized(position, operand.shape, index):
            return True
    return False


def long_extents(shape: Shape) -> Shape:
    return tuple(extent for extent in shape if extent != 1)


def index_along(axes: Sequence[Axis], shape: Shape) -> Index:
    """One axis for each extent of `shape` that is not one."""
    rest = iter(axes)
    return tuple(ZERO if extent == 1 else Affine.of(next(rest)) for extent in shape)


def covers(index: Index, shape: Shape, axes: Sequence[Axis]) -> bool:
    """Whether running over `axes` visits every element of `shape` exactly once."""
    flat, span = dot(index, row_major_strides(shape)), 1
    if flat.constant or set(flat.terms) != set(axes):
        return False
    for axis in sorted(axes, key=flat.terms.__getitem__):
        if flat.terms[axis] != span:
            return False
        span *= axis.extent
    inside = all(part.bounds() == (0, extent - 1) for part, extent in zip(index, shape, strict=True))
    return inside and span == math.prod(shape)
