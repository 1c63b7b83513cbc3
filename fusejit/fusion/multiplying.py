"""Which matrix products the CPU computes itself, and which additions they take in."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.fusion.assemble import without_reshapes
from fusejit.ir import Graph, Node, Value, apply, inline, sourced
from fusejit.ops.elementwise import ADD
from fusejit.ops.matmul import Matmul, NativeProduct, inner_extent, suits_library

# Up to here a sum is complete in its register before anything else is added, as the user's arithmetic says.
WHOLE_SUM = 64


def with_native_products(graph: Graph, totals: Collection[Value] = ()) -> Graph:
    """`totals` are the inputs that hold a product's own partial sums, which may be added in any order."""
    if not any(isinstance(node.op, Matmul) for node in graph.nodes):
        return graph
    readers = Counter([*graph.outputs, *[value for node in graph.nodes for value in node.inputs]])

    def only_product(value: Value) -> Node | None:
        behind = without_reshapes(value)
        is_alone = readers[value] == readers[behind] == 1 and isinstance(behind.op, Matmul)
        return behind.node if is_alone else None

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        op = node.op
        if isinstance(op, Matmul) and not suits_library(node):
            *stack, rows, columns = node.output.shape
            is_plain = op.masked is None and math.prod(stack) == 1
            if inner_extent(node) == 1 or (min(rows, columns) == 1 and not is_plain):
                return [op.written_out(*inputs)]
            return [apply(NativeProduct(op.turned, op.masked), *inputs)]
        for k in (1, 0) if op == ADD else ():
            product, addend = without_reshapes(inputs[k]), inputs[1 - k]
            if (old := only_product(node.inputs[k])) and isinstance(product.op, NativeProduct):
                if is_zero(addend):  # the kernel's sums start from zero too
                    return [inputs[k]]
                if addend in totals or (is_sum_of_products(addend) and inner_extent(old) <= WHOLE_SUM):
                    with sourced(old.source):
                        operands = [*product.operands, ops.reshape(addend, product.shape)]
                        return [ops.reshape(apply(replace(product.op, adds=True), *operands), addend.shape)]
        return node.on(inputs)

    return Graph(graph.inputs, inline(graph, graph.inputs, copy))


def is_zero(value: Value) -> bool:
    return isinstance(value.op, ops.Const) and not any(value.op.bits)


def is_sum_of_products(value: Value) -> bool:
    """Any other addend is elementwise work, whose kernel adds one product for nothing."""
    terms = value.operands if value.op == ADD else (value,)
    return any(isinstance(without_reshapes(term).op, NativeProduct) for term in terms)
