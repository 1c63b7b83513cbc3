"""The backward pass of a nest, in the nest's own statements, so that it can be differentiated again.

Each varying variable has an adjoint. The backward pass first refers freely to the forward pass's values;
`taping` then arranges for them to be there.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.autodiff.totals import added
from fusejit.ir import Cotangent, GradientSource, Graph, Node, Value, rewrite, sourced
from fusejit.ir.graph import nodes_behind
from fusejit.nests.routine import Places, varying
from fusejit.nests.scalars import FLOAT64, UNREACHED, BlockWriter, accumulated, decoded, encoded, integer
from fusejit.nests.statements import (
    Assign,
    Block,
    For,
    GraphCall,
    If,
    Load,
    Pop,
    Push,
    Statement,
    Swap,
    Tape,
    Variable,
)
from fusejit.ops.sources import INDEX

LARGEST_CLEARED = 64


class Adjoints:
    """`body` runs backwards. `undone` variables are taken back to their earlier contents on the way."""

    def __init__(self, forward: Block, sources: Sequence[Variable], kept: Sequence[Variable]) -> None:
        self.active = varying(forward, sources)
        self.places = places = Places(forward)
        self.variables = {
            x: Variable(FLOAT64, x.size)
            for x in (*kept, *places.users)
            if isinstance(x, Variable) and x in self.active
        }
        self.tapes: dict[Tape, Tape] = {}
        self.shared: dict[Value, Variable] = {}  # the totals of values that inner blocks use
        self.twins: dict[int, Block] = {}  # the backward block of each forward one, by its id
        self.loops: dict[For, For] = {}
        self.undone: dict[Statement, Statement] = {}
        self.locals: dict[int, list[Variable]] = {}
        self.kept = kept

    def build(self, forward: Block, undone: dict[Statement, Statement]) -> Block:
        """`undone` has, for some writes, the statement that takes each back."""
        self.places, self.undone = Places(forward), undone
        self.shared, self.twins, self.loops, self.locals = {}, {}, {}, {}
        swapped = {x for each in self.places.number if isinstance(each, Swap) for x in each.writes}
        for variable, adjoint in self.variables.items():
            if variable not in self.kept and variable in self.places.users:
                # Going back over its writes clears a large one, at the cost of what the step touched.
                is_lasting = variable in swapped or variable.size > LARGEST_CLEARED
                scope = forward if is_lasting else self.places.scope(variable)
                self.locals.setdefault(id(scope), []).append(adjoint)
        return BackwardBlock(self, forward).block


class BackwardBlock(BlockWriter):
    def __init__(self, adjoints: Adjoints, forward: Block) -> None:
        super().__init__()
        self.adjoints, self.active = adjoints, adjoints.active
        adjoints.twins[id(forward)] = self.block
        # A node's gradient is complete once the walk has passed the last statement that it depends on.
        self.times = {value: k for k, each in enumerate(forward) for value in each.results}
        self.pending: list[tuple[int, int, Node]] = []
        self.queued: set[Node] = set()
        self.totals: dict[Value, Cotangent] = {}
        for position, statement in reversed(list(enumerate(forward))):
            if statement.results and not isinstance(statement, For):
                self.flush(position)
            self.reverse(statement)
            if statement in adjoints.undone:
                self.block.append(adjoints.undone[statement])
        self.flush(-1)
        for value, total in self.totals.items():
            self.add_to(adjoints.shared.setdefault(value, Variable(FLOAT64)), 0, encoded(total))
        own = [
            adjoints.shared[value] for each in forward for value in each.results if value in adjoints.shared
        ]
        start = BlockWriter()
        for variable in (*adjoints.locals.get(id(forward), ()), *own):
            start.fill(variable, UNREACHED)
        self.block[:0] = start.block

    def time_of(self, value: Value) -> int:
        for node in nodes_behind([value], self.times.__contains__):
            time = max([self.times.get(x, -1) for x in node.inputs], default=-1)
            self.times.update(dict.fromkeys(node.outputs, time))
        return self.times.get(value, -1)

    def contribute(self, value: Value, term: Cotangent) -> None:
        if value in self.active:
            self.totals[value] = added(self.totals[value], term) if value in self.totals else term
            if value.node is not None and value.node not in self.queued:
                self.queued.add(value.node)
                heapq.heappush(self.pending, (-self.time_of(value), -value.serial, value.node))

    def flush(self, since: int) -> None:
        while self.pending and -self.pending[0][0] >= since:
            node = heapq.heappop(self.pending)[2]
            incoming = [self.totals.pop(y, None) for y in node.outputs]
            with sourced(node.source and GradientSource(*node.source)):
                terms = node.op.vjp(node, incoming, [x in self.active for x in node.inputs])
                for x, term in zip(node.inputs, terms, strict=True):
                    if term is not None:
                        assert isinstance(term, Cotangent)
                        self.contribute(x, term)

    def total_of(self, result: Value) -> Value:
        total = encoded(self.totals.pop(result, None))
        shared = self.adjoints.shared.get(result)
        return total if shared is None else accumulated(self.load(shared), total)

    def reverse(self, statement: Statement) -> None:
        adjoints, variables = self.adjoints, self.adjoints.variables
        match statement:
            case Load(result, variable, index) if result in self.totals or result in adjoints.shared:
                self.add_to(variables[variable], index, self.total_of(result))
            case Assign(variable, index, value) if variable in variables:
                self.contribute(value, decoded(self.load(variables[variable], index), value.dtype))
                self.assign(variables[variable], index, encoded(None))
            case For():
                body = BackwardBlock(adjoints, statement.body).block
                adjoints.loops[statement] = replace(statement, index=Value((), INDEX), body=body, stop=None)
                self.block.append(adjoints.loops[statement])
            case If():
                self.block.append(
                    statement.around(*[BackwardBlock(adjoints, x).block for x in statement.blocks])
                )
            case Swap(first, second) if first in variables:
                self.block.append(Swap(variables[first], variables[second]))
            case Push(tape, values) if tape in self.active:
                floats = [value for value in values if ops.is_float(value.dtype)]
                popped = tuple(Value((), FLOAT64) for _ in floats)
                self.block.append(Pop(adjoints.tapes.setdefault(tape, Tape()), popped))
                for value, stored in zip(floats, popped, strict=True):
                    self.contribute(value, decoded(stored, value.dtype))
            case Pop(tape, values) if tape in self.active:
                totals = tuple(self.total_of(value) for value in values if ops.is_float(value.dtype))
                self.block.append(Push(adjoints.tapes.setdefault(tape, Tape()), totals))
            case GraphCall() if not self.active.isdisjoint(statement.outputs):
                self.reverse_callback(statement)

    def reverse_callback(self, callback: GraphCall) -> None:
        graph, variables = callback.graph, self.adjoints.variables
        seeds = {k: stored_like(y) for k, y in enumerate(graph.outputs) if callback.outputs[k] in variables}
        cotangents = [from_stored(seeds[k], y) if k in seeds else None for k, y in enumerate(graph.outputs)]
        found = backpropagate(graph, cotangents, [x in variables for x in callback.inputs])
        reached = [(x, g) for x, g in zip(callback.inputs, found, strict=True) if g is not None]
        backward = rewrite(Graph([*graph.inputs, *seeds.values()], [to_stored(g) for _, g in reached]))
        given = [variables[callback.outputs[k]] for k in seeds]
        gradients = tuple(Variable(FLOAT64, x.size) for x, _ in reached)
        self.block.append(GraphCall(backward, (*callback.inputs, *given), gradients))
        for adjoint in given:
            self.fill(adjoint, UNREACHED)
        for (x, _), gradient in zip(reached, gradients, strict=True):
            with self.each(x.size) as k:
                self.add_to(variables[x], k, self.load(gradient, k))


def stored_like(value: Value) -> Value:
    """A placeholder for the derivative of an array, as it lies in memory."""
    return Value((*value.shape, 2) if value.dtype.kind == "c" else value.shape, FLOAT64)


def from_stored(stored: Value, like: Value) -> Cotangent:
    if like.dtype.kind != "c":
        return decoded(stored, like.dtype)
    halves = [ops.reshape(ops.take_span(stored, like.ndim, range(k, k + 1)), like.shape) for k in (0, 1)]
    real, imaginary = (decoded(half, FLOAT64) for half in halves)
    value = ops.cast(ops.make_complex(real.value, imaginary.value), like.dtype)
    return Cotangent(value, ops.mask_of(real) | ops.mask_of(imaginary))


def to_stored(derivative: Cotangent) -> Value:
    value = derivative.value
    if value.dtype.kind != "c":
        return encoded(derivative)
    halves = [encoded(derivative._replace(value=half)) for half in ops.parts(value)]
    return ops.concatenate([ops.reshape(half, (*value.shape, 1)) for half in halves], value.ndim)


def counting_trips(statement: Statement) -> tuple[list[Statement], Value | None]:
    """A loop that may stop early, and after it the number of steps that it made."""
    if not isinstance(statement, For) or statement.stop is None:
        return [statement], None
    writer, trips = BlockWriter(), Variable(INDEX)
    writer.assign(trips, 0, integer(0))
    writer.block.append(statement)
    statement.body.append(Assign(trips, integer(0), statement.index + 1))
    return writer.block, writer.load(trips)
