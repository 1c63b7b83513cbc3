"""`cumsum` and its like for a GPU, as sums of short blocks: ordinary ops, which fuse with others."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusejit import ops
from fusejit.fusion.accesses import TINY
from fusejit.ir import Graph, Node, Value, rewrite
from fusejit.ops import boxes
from fusejit.ops.cumulative import Cumulative, shifted

KINDS = ("add", "maximum", "minimum")
# Up to here a launch costs more than long blocks, each of whose elements sums the block anew.
FEW_ELEMENTS, LONG_BLOCK = 1 << 16, 64


def with_block_sums(graph: Graph, stays: Callable[[Node], bool]) -> Graph:
    def is_expanded(node: Node) -> bool:
        return isinstance(node.op, Cumulative) and node.op.kind in KINDS and not stays(node)

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if not (isinstance(op := node.op, Cumulative) and is_expanded(node)):
            return node.on(inputs)

        def flipped(x: Value) -> Value:
            return ops.take_span(x, op.axis, range(x.shape[op.axis])[::-1]) if op.reverse else x

        if inputs[0].dtype.kind != "c":
            return [flipped(running(op.kind, flipped(inputs[0]), op.axis))]
        if op.kind != "add":
            return node.on(inputs)
        return [ops.partwise(lambda part: flipped(running(op.kind, flipped(part), op.axis)), inputs[0])]

    return rewrite(graph, copy) if any(map(is_expanded, graph.nodes)) else graph


def running(kind: str, x: Value, axis: int) -> Value:
    ufunc, start = getattr(np, kind), ops.neutral_element(kind, x.dtype)
    before, length, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    block = min(LONG_BLOCK if x.size <= FEW_ELEMENTS else TINY, length)
    count = -(-length // block)
    padded = (*before, count * block, *after)
    box = boxes.along(padded, axis, range(length))
    blocks = ops.reshape(ops.pad(x, box, padded, start), (*before, count, block, *after))

    pairs = (*before, count, block, block, *after)
    terms = ops.broadcast(ops.reshape(blocks, (*before, count, 1, block, *after)), pairs)
    is_earlier = ops.positions(pairs, axis + 2) <= ops.positions(pairs, axis + 1)
    totals = ops.reduce(ufunc, ops.where(is_earlier, terms, ops.const(start, x.dtype)), [axis + 2])
    if count > 1:
        carried = shifted(running(kind, ops.reduce(ufunc, blocks, [axis + 1]), axis), axis, 1, start)
        totals = ops.call(ufunc, ops.reshape(carried, (*before, count, 1, *after)), totals)
    return ops.take_box(ops.reshape(totals, padded), box)
