"""Which matrix products the CPU computes itself, and which additions they take in."""

from __future__ import annotations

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
            if min(node.output.shape[-2:]) == 1:
                return [op.written_out(*inputs)]
            return [apply(NativeProduct(op.turned, op.masked), *inputs)]
        for k in (1, 0) if op == ADD else ():
            product, addend = without_reshapes(inputs[k]), inputs[1 - k]
            if (old := only_product(node.inputs[k])) and isinstance(product.op, NativeProduct):
                # Any other addend is elementwise work, whose kernel adds the product for nothing.
                is_stored = isinstance(without_reshapes(addend).op, NativeProduct)
                if addend in totals or (is_stored and inner_extent(old) <= WHOLE_SUM):
                    with sourced(old.source):
                        operands = [*product.operands, ops.reshape(addend, product.shape)]
                        return [ops.reshape(apply(replace(product.op, adds=True), *operands), addend.shape)]
        return node.on(inputs)

    return Graph(graph.inputs, inline(graph, graph.inputs, copy))
