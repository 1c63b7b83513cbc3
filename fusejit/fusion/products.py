"""Lanes and threads take a product's factors in any order, so mantissas and exponents are folded apart."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusejit import ops
from fusejit.fusion.accesses import needs_sweep, reduced_extents
from fusejit.ir import Graph, Node, Value, rewrite
from fusejit.ops import boxes
from fusejit.ops.elementwise import FREXP_EXPONENT, FREXP_MANTISSA
from fusejit.ops.reductions import ProductTree
from fusejit.ops.scaling import scaled

# A mantissa is at least a half, so the product of this many is a normal float32, or a normal float64.
MOST_SINGLES, MOST_DOUBLES = 125, 992
BLOCK_GRAIN = 32


def scale_products(graph: Graph) -> Graph:
    """It comes after differentiation: through the scaling, a gradient would underflow with its product."""

    def expand(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if not may_leave_range(node):
            return node.on(inputs)
        assert isinstance(node.op, ops.Reduce)
        (x,), axes = inputs, node.op.axes
        return [ProductTree(x, axes).product() if x.dtype.kind == "c" else real_product(x, axes)]

    return rewrite(graph, expand) if any(map(may_leave_range, graph.nodes)) else graph


def may_leave_range(node: Node) -> bool:
    """A product that is written out, or has only two factors, is in NumPy's order already."""
    if not isinstance(node.op, ops.Reduce) or node.op.kind != "multiply":
        return False
    kind = node.output.dtype.kind
    return kind == "c" or (kind == "f" and needs_sweep(node) and math.prod(reduced_extents(node)) > 2)


def real_product(x: Value, axes: Sequence[int]) -> Value:
    mantissa, exponent = FREXP_MANTISSA(x), FREXP_EXPONENT(x)
    if math.prod(x.shape[axis] for axis in axes) > MOST_SINGLES:
        mantissa = ops.cast(mantissa, np.float64)
    while math.prod(mantissa.shape[axis] for axis in axes) > MOST_DOUBLES:
        # One axis, or one block of it, at a time. The partial products are then split again.
        axis = max(axes, key=lambda axis: mantissa.shape[axis])
        partial = ops.reduce(np.multiply, in_blocks(mantissa, axis, 1), [axis + 1])
        exponent = ops.cast(ops.reduce(np.add, in_blocks(exponent, axis, 0), [axis + 1]), np.int64)
        mantissa, exponent = FREXP_MANTISSA(partial), exponent + FREXP_EXPONENT(partial)
    product = ops.reduce(np.multiply, mantissa, axes, keepdims=True)
    return ops.cast(scaled(product, ops.reduce(np.add, exponent, axes, keepdims=True)), x.dtype)


def in_blocks(x: Value, axis: int, fill: int) -> Value:
    """The axis as two: blocks, and the positions in a block."""
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    blocks = -(-length // MOST_DOUBLES)
    block = length if blocks == 1 else -(-length // (blocks * BLOCK_GRAIN)) * BLOCK_GRAIN
    padded = (*before, blocks * block, *after)
    return ops.reshape(
        ops.pad(x, boxes.along(padded, axis, range(length)), padded, fill), (*before, blocks, block, *after)
    )
