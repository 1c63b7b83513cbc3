"""A graph over a batch of examples: each value that differs between them gains an axis.

Broadcasts are explicit, so one rule covers all elementwise ops, and one all stacked library calls. An op with
no rule runs in a loop over the examples.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from fusejit import ops
from fusejit.autodiff.saving import RECOMPUTED
from fusejit.ir import Graph, Node, Op, Shape, Value, apply, apply_many, inline, rewrite
from fusejit.nests.batching import batched
from fusejit.nests.nest import LoopNest
from fusejit.ops import linalg
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.fourier import Transform
from fusejit.ops.library import Stacked
from fusejit.ops.matmul import Matmul, matmul
from fusejit.ops.reductions import EXTREMA
from fusejit.ops.sorting import Argsort, Partition, Searchsorted, Sort
from fusejit.ops.ufunc_calls import UfuncCall
from fusejit.passes.constants import unstretched
from fusejit.passes.forward import nodes_within
from fusejit.passes.products import as_products, contract
from fusejit.passes.scalarise import scalarised
from fusejit.passes.simplify import simplify
from fusejit.regions.cond import Cond
from fusejit.regions.loop import Loop
from fusejit.regions.rules import Checkpoint, CustomVjp, Identity
from fusejit.regions.scan import Scan
from fusejit.regions.while_loop import RUNNING, STEPS, While

T = TypeVar("T")

FEWEST_LANES = 16  # examples, for a small function to be worth writing out
ALONG_AN_AXIS = (Cumulative, Sort, Argsort, Partition)
# These neither raise nor run for ever, so an example may go through them though it takes another way.
HARMLESS = (
    *(*RECOMPUTED, ops.Reduce, ops.Scatter, Matmul, Stacked, UfuncCall, Searchsorted, *ALONG_AN_AXIS),
    *(Identity, CustomVjp, Checkpoint, Scan, Cond),
)


class Batched(NamedTuple):
    """Unless it `varies`, all the examples share the value, and it has no batch axis."""

    value: Value
    varies: bool = True


def is_harmless(node: Node) -> bool:
    return all(isinstance(inner.op, HARMLESS) for inner in nodes_within(node))


def _with_scalar_state(loop: Loop, inputs: Sequence[Value]) -> Graph | None:
    """A small filter written out number by number is elementwise over the batch, and so one kernel."""
    # Folding a maximum pair by pair would share a tie's gradient unequally.
    has_ties = any(
        isinstance(node.op, ops.Reduce) and node.op.kind in EXTREMA and ops.is_float(node.output.dtype)
        for node in loop.body.nodes
    )
    if has_ties or all(value.ndim == 0 for value in inputs[: loop.carries]):
        return None
    parameters = [value.placeholder() for value in inputs]
    results = scalarised(loop, parameters)
    return None if results is None else Graph(parameters, results)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source % x.ndim]
    order.insert(destination % x.ndim, source % x.ndim)
    return ops.transpose(x, order)


@dataclass(frozen=True)
class Batch:
    """`size` examples. The batch axis comes first, or `last`, where it can fill the lanes of short rows."""

    size: int
    last: bool = False

    @property
    def axis(self) -> int:
        return -1 if self.last else 0

    def apply(self, graph: Graph, arguments: Sequence[Batched]) -> list[Batched]:
        """`graph`, which takes one example, on the batch."""
        graph = simplify(graph, keep_rules=True)
        varying = {value for value, argument in zip(graph.inputs, arguments, strict=True) if argument.varies}

        def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
            if varying.isdisjoint(node.inputs):
                return node.on(inputs)
            results = self._rule(
                node, [Batched(x, old in varying) for x, old in zip(inputs, node.inputs, strict=True)]
            )
            varying.update(old for old, result in zip(node.outputs, results, strict=True) if result.varies)
            return [result.value for result in results]

        outputs = inline(graph, [argument.value for argument in arguments], copy)
        return [Batched(value, old in varying) for value, old in zip(outputs, graph.outputs, strict=True)]

    def spread(self, x: Batched) -> Value:
        """With a batch axis, whether or not it varies."""
        if x.varies:
            return x.value
        if ops.is_unset(x.value):
            return ops.unset(self.shape(x.value.shape), x.value.dtype)
        small = unstretched(x.value)
        return ops.broadcast(ops.reshape(small, self._with(small.shape, 1)), self.shape(x.value.shape))

    def shape(self, example: Shape) -> Shape:
        return self._with(example, self.size)

    def _with(self, items: Sequence[T], item: T) -> tuple[T, ...]:
        return (*items, item) if self.last else (item, *items)

    def _axes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis + (not self.last) for axis in axes)

    def _positions(self, shape: Shape) -> Value:
        return ops.positions(shape, self.axis % len(shape))

    def _leading(self, x: Batched) -> Value:
        return move_axis(self.spread(x), self.axis, 0)

    def _from_leading(self, values: Sequence[Value]) -> list[Batched]:
        return [Batched(move_axis(value, 0, self.axis)) for value in values]

    def _placeholder(self, like: Value, varies: bool) -> Batched:
        return Batched(Value(self.shape(like.shape) if varies else like.shape, like.dtype), varies)

    def _conformed(self, items: Sequence[Batched], varying: Sequence[bool]) -> list[Value]:
        return [self.spread(x) if varies else x.value for x, varies in zip(items, varying, strict=True)]

    def _rule(self, node: Node, inputs: list[Batched]) -> list[Batched]:
        op = node.op
        if (same := self._with_axis(op, node)) is not None:
            values = [self.spread(x) for x in inputs]
            is_sum = isinstance(same, ops.Reduce) and same.kind == "add"
            product = as_products(values[0], same.axes) if is_sum and isinstance(same, ops.Reduce) else None
            return [Batched(apply(same, *values) if product is None else product)]
        if isinstance(op, ops.Gather):
            x, indices = inputs[0], [self.spread(index) for index in inputs[1:]]
            where = self._with(indices, self._positions(indices[0].shape)) if x.varies else indices
            return [Batched(ops.gather(x.value, where))]
        if isinstance(op, ops.Scatter):
            base, piece, active, *indices = map(self.spread, inputs)
            return [
                Batched(apply(op, base, piece, active, *self._with(indices, self._positions(piece.shape))))
            ]
        if isinstance(op, Matmul):
            return [Batched(self._product(op, inputs))]
        if isinstance(op, linalg.Solve | linalg.SolveTriangular) and not inputs[0].varies:
            return self._solve(op, inputs[0].value, inputs[1].value)
        if isinstance(op, Stacked) and not isinstance(op, linalg.Expm):
            return self._from_leading(apply_many(op, *map(self._leading, inputs)))
        if isinstance(op, Searchsorted) and not inputs[0].varies:
            return [Batched(apply(op, inputs[0].value, inputs[1].value))]
        if isinstance(op, Identity):
            return list(map(Batched, apply_many(op, *[x.value for x in inputs]), [x.varies for x in inputs]))
        if isinstance(op, CustomVjp):
            return self._custom_rule(op, inputs)
        if isinstance(op, Checkpoint):
            (graph,), varying = self._alternatives(op.graphs, inputs)
            return list(map(Batched, apply_many(Checkpoint(graph), *[x.value for x in inputs]), varying))
        if isinstance(op, Cond) and not inputs[0].varies:
            graphs, varying = self._alternatives(op.graphs, inputs[1:])
            return list(map(Batched, apply_many(Cond(*graphs), *[x.value for x in inputs]), varying))
        if isinstance(op, Cond) and is_harmless(node):
            parameters = [value.placeholder() for value in node.inputs]
            return self.apply(Graph(parameters, op.selected(*parameters)), inputs)
        if (
            isinstance(op, LoopNest)
            and (nest := batched(op, [x.varies for x in inputs], self.size)) is not None
        ):
            *stacks, status = apply_many(nest, *[self._leading(x) if x.varies else x.value for x in inputs])
            return [*self._from_leading(stacks), Batched(status, False)]
        if isinstance(op, Loop) and (results := self._loop(op, node, inputs)) is not None:
            return results
        return self._one_by_one(node, inputs)

    def _with_axis(self, op: Op, node: Node) -> Op | None:
        """The op that does the same to every example, if all of its inputs have the batch axis."""
        if isinstance(op, ops.Pointwise | UfuncCall):
            return op
        if isinstance(op, ops.Broadcast | ops.Reshape):
            return replace(op, shape=self.shape(op.shape))
        if isinstance(op, ops.Transpose):
            return ops.Transpose(self._with(self._axes(op.axes), self.axis % (len(op.axes) + 1)))
        if isinstance(op, ops.Slice | ops.Update):
            return replace(op, box=self._with(op.box, range(self.size)))
        if isinstance(op, ops.Reduce | Transform):
            return replace(op, axes=self._axes(op.axes))
        if isinstance(op, ALONG_AN_AXIS):
            return replace(op, axis=self._axes([op.axis % node.inputs[0].ndim])[0])
        return None

    def _product(self, op: Matmul, inputs: list[Batched]) -> Value:
        """Against a shared matrix, the whole batch is one product."""
        varying = [x.varies or (k == op.masked and inputs[2].varies) for k, x in enumerate(inputs[:2])]
        operands = self._conformed(inputs, [*varying, varying[op.masked or 0]][: len(inputs)])
        varying.append(varying[op.masked or 0])
        shared = operands[varying.index(False)] if not all(varying[:2]) else None
        if shared is None or math.prod(shared.shape[:-2]) != 1:
            stacks = [
                move_axis(x, self.axis, 0) if varies else ops.reshape(x, (1, *x.shape))
                for x, varies in zip(operands, varying, strict=False)
            ]
            product = matmul(*op.factors(*stacks)) if op.masked is None else apply(op, *stacks)
            return move_axis(product, 0, self.axis)

        def aligned(k: int, side: int) -> Value:
            """Over (stack, rows, inner, columns) and the batch."""
            x = operands[k] if varying[k] else ops.reshape(operands[k], self._with(operands[k].shape, 1))
            row = x.ndim - 2 - self.last
            x = move_axis(x, row, row + 1) if k < 2 and op.turned[k] else x
            at = row if side else row + 2
            return ops.reshape(x, (*x.shape[:at], 1, *x.shape[at:]))

        first = op.masked or 0
        a, b = aligned(first, first), aligned(1 - first, 1 - first)
        inner = a.ndim - 2 - self.last
        product = contract(a, b, [inner], None if op.masked is None else aligned(2, first))
        return ops.reshape(product, product.shape[:inner] + product.shape[inner + 1 :])

    def _solve(self, op: linalg.Fallible, a: Value, b: Value) -> list[Batched]:
        """One factorisation, with the examples as more columns."""
        wide = move_axis(b, self.axis, -1)
        x, ok = apply_many(op, a, ops.reshape(wide, (*wide.shape[:-2], wide.shape[-2] * self.size)))
        return [Batched(move_axis(ops.reshape(x, wide.shape), -1, self.axis)), Batched(ok, False)]

    def _alternatives(
        self, graphs: Sequence[Graph], inputs: Sequence[Batched]
    ) -> tuple[list[Graph], list[bool]]:
        """Graphs of one signature, each over the batch, and which of their outputs vary."""
        parameters = [Batched(x.value.placeholder(), x.varies) for x in inputs]
        sides = [self.apply(graph, parameters) for graph in graphs]
        varying = [any(x.varies for x in alike) for alike in zip(*sides, strict=True)]
        values = [x.value for x in parameters]
        return [rewrite(Graph(values, self._conformed(side, varying))) for side in sides], varying

    def _custom_rule(self, op: CustomVjp, inputs: list[Batched]) -> list[Batched]:
        first_saved = op.results + op.arguments + op.closed_over
        saved, backward = inputs[first_saved:], op.backward
        if backward is not None:
            varying = [*[x.varies for x in saved], *[True] * (len(backward.inputs) - len(saved))]
            parameters = list(map(self._placeholder, backward.inputs, varying))
            gradients = map(self.spread, self.apply(backward, parameters))
            backward = Graph([x.value for x in parameters], gradients)
        operands = [*map(self.spread, inputs[:first_saved]), *[x.value for x in saved]]
        return list(map(Batched, apply_many(replace(op, backward=backward), *operands)))

    def _loop(self, op: Loop, node: Node, inputs: list[Batched]) -> list[Batched] | None:
        if self.size >= FEWEST_LANES and (scalar := _with_scalar_state(op, node.inputs)) is not None:
            return self.apply(scalar, inputs)
        varying, count = [x.varies for x in inputs], op.carries
        while True:
            parameters = list(map(self._placeholder, op.body.inputs, varying))
            results = self.apply(op.body, parameters)
            wider = [varying[k] or results[k].varies for k in range(count)]
            if isinstance(op, While) and wider[RUNNING]:
                wider = [True] * count
            if wider == varying[:count]:
                break
            varying[:count] = wider
        old = [x.value for x in parameters]
        new, operands = self._conformed(results[:count], varying[:count]), self._conformed(inputs, varying)
        if isinstance(op, While) and varying[RUNNING]:
            return self._until_all_stop(old, new, operands) if all(map(is_harmless, op.body.nodes)) else None
        # Time stays the first axis of a sequence and of a stack.
        for k in range(count, op.first_capture):
            operands[k] = move_axis(operands[k], 0, 1) if varying[k] and not self.last else operands[k]
        body = rewrite(Graph(old, [*new, *[x.value for x in results[count:]]]))
        outputs = replace(op, body=body).applied(operands)
        stacks = [
            Batched(move_axis(y, 1, 0) if x.varies and not self.last else y, x.varies)
            for y, x in zip(outputs[count:], results[count:], strict=True)
        ]
        return [*map(Batched, outputs[:count], varying), *stacks]

    def _until_all_stop(self, old: list[Value], new: list[Value], operands: list[Value]) -> list[Batched]:
        """An example that has stopped keeps its state."""
        running, steps = Value((), old[RUNNING].dtype), Value((), old[STEPS].dtype)
        kept = [
            ops.where(ops.reshape(old[RUNNING], self._with([1] * (y.ndim - 1), self.size)), y, x)
            for x, y in zip(old, new, strict=False)
        ]
        body = Graph([running, steps, *old], [ops.reduce(np.maximum, kept[RUNNING]), steps + 1, *kept])
        start = [ops.reduce(np.maximum, operands[RUNNING]), ops.full_like(steps, 0), *operands]
        results = While(body=rewrite(body), carries=len(body.outputs)).applied(start)
        return list(map(Batched, results[While.controls :]))

    def _one_by_one(self, node: Node, inputs: list[Batched]) -> list[Batched]:
        parameters = [value.placeholder() for value in node.inputs]
        order = sorted(range(len(inputs)), key=lambda k: not inputs[k].varies)
        body = Graph([parameters[k] for k in order], node.on(parameters))
        loop = Scan(body=body, carries=0, sequences=sum(x.varies for x in inputs), length=self.size)
        operands = [self._leading(inputs[k]) if inputs[k].varies else inputs[k].value for k in order]
        return self._from_leading(loop.applied(operands))
