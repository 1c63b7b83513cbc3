"""A large result computed a block at a time, so that only one block's temporaries are alive."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.ir import Array, Cotangent, Graph, Host, Node, Op, Terms, Type, Value, apply, inline
from fusejit.ops.sources import INDEX
from fusejit.regions.fused import values_of, with_values
from fusejit.regions.region import contiguous
from fusejit.regions.scan import Scan


@dataclass(frozen=True)
class InBlocks(Op):
    """`body` maps a start and the inputs to a block of each output along `axis`, which is 0 or -1.

    The outputs have `length` there. What the last block holds beyond that is dropped.
    """

    body: Graph
    length: int
    axis: int

    @property
    def name(self) -> str:
        return "in_blocks"

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.body,)

    @property
    def block(self) -> int:
        return self.body.outputs[0].shape[self.axis]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [
            ((*y.shape[:-1], self.length) if self.axis else (self.length, *y.shape[1:]), y.dtype)
            for y in self.body.outputs
        ]

    def bind(self, host: Host) -> Callable[..., tuple[Array, ...]]:
        compute, types, xp = host.compile(self.body), self.infer(), host.xp

        def run(*arrays: Array) -> tuple[Array, ...]:
            inputs, results = contiguous(host, arrays), [xp.empty(shape, dtype) for shape, dtype in types]
            for start in range(0, self.length, self.block):
                count = min(self.block, self.length - start)
                for result, block in zip(results, compute(xp.asarray(start, INDEX), *inputs), strict=True):
                    result.swapaxes(0, self.axis)[start : start + count] = block.swapaxes(0, self.axis)[
                        :count
                    ]
            return tuple(results)

        return run

    def as_scan(self, inputs: Sequence[Value]) -> list[Value]:
        """The same results from ops that every pass knows, at the price of a copy."""
        count = -(-self.length // self.block)
        scan = Scan(body=self.body, carries=0, sequences=1, length=count)
        results = []
        for stack in scan.applied([apply(ops.Iota(count)) * self.block, *inputs]):
            rest, last = range(1, stack.ndim - 1), stack.ndim - 1
            ordered = ops.transpose(stack, [*rest, 0, last]) if self.axis else stack
            axis = self.axis % last
            shape = (*ordered.shape[:axis], count * self.block, *ordered.shape[axis + 2 :])
            results.append(ops.take_span(ops.reshape(ordered, shape), axis, range(self.length)))
        return results

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        xs, seeds = ([v.placeholder() for v in group] for group in (node.inputs, values_of(cotangents)))
        gradients = backpropagate(Graph(xs, self.as_scan(xs)), with_values(cotangents, seeds), wanted)
        backward = Graph([*xs, *seeds], values_of(gradients))
        return with_values(gradients, inline(backward, [*node.inputs, *values_of(cotangents)]))
