"""Forward mode through a nest: each varying variable has a tangent beside it, and nothing is taped."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.ir import Cotangent, Graph, Value, apply_many, rewrite
from fusejit.nests.nest import LoopNest
from fusejit.nests.reverse import from_stored, stored_like, to_stored
from fusejit.nests.routine import varying
from fusejit.nests.scalars import FLOAT64, decoded, encoded
from fusejit.nests.statements import (
    Assign,
    GraphCall,
    Load,
    Pop,
    Push,
    Statement,
    Swap,
    Variable,
    expanded,
    renamed,
    value_graph,
)

Tangents = Sequence[Cotangent | None]
PushForward = Callable[[Graph, Sequence[Value], Tangents], tuple[Sequence[Value], Tangents]]


def pushed(
    op: LoopNest, inputs: Sequence[Value], tangents: Tangents, push_forward: PushForward
) -> tuple[Sequence[Value], Tangents]:
    routine = op.routine
    given = {x: t for x, t in zip(routine.inputs, tangents, strict=True) if t is not None}
    active = varying(routine.body, list(given))
    twins = {x: Variable(FLOAT64, x.size) for x in active if isinstance(x, Variable)}
    graph = value_graph(routine.body)
    stored = {x: Value((), FLOAT64) for x in graph.inputs if x in active}
    seeds = [decoded(stored[x], x.dtype) if x in stored else None for x in graph.inputs]
    outputs, moved = push_forward(graph, graph.inputs, seeds)
    names = dict(zip(graph.outputs, outputs, strict=True))
    tangent_of = dict(zip(outputs, moved, strict=True))

    def with_tangent(statement: Statement) -> list[Statement]:
        match statement:
            case Load(result, variable, index) if variable in twins:
                return [statement, Load(stored[result], twins[variable], index)]
            case Assign(variable, index, value) if variable in twins:
                return [statement, Assign(twins[variable], index, encoded(tangent_of[value]))]
            case Swap(first, second) if first in twins:
                return [statement, Swap(twins[first], twins[second])]
            case Push(tape, values) if tape in active:
                return [
                    Push(tape, (*values, *[encoded(tangent_of[x]) for x in values if ops.is_float(x.dtype)]))
                ]
            case Pop(tape, values) if tape in active:
                return [Pop(tape, (*values, *[stored[x] for x in values if ops.is_float(x.dtype)]))]
            case GraphCall() if not active.isdisjoint(statement.outputs):
                return [_pushed_callback(statement, twins, push_forward)]
        return [statement]

    body = expanded(renamed(routine.body, lambda x: names.get(x, x)), with_tangent)
    reached = [k for k, x in enumerate(routine.outputs) if x in twins]
    joint = replace(
        routine,
        inputs=(*routine.inputs, *[twins[x] for x in given]),
        outputs=(*routine.outputs, *[twins[routine.outputs[k]] for k in reached]),
        body=body,
    )
    types = (*op.types, *[(stored_like(Value(*op.types[k])).shape, FLOAT64) for k in reached])
    *results, status = apply_many(
        replace(op, routine=joint, types=types), *inputs, *map(to_stored, given.values())
    )
    found = {k: from_stored(t, results[k]) for k, t in zip(reached, results[len(op.types) :], strict=True)}
    return [*results[: len(op.types)], status], [found.get(k) for k in range(len(op.types) + 1)]


def _pushed_callback(
    callback: GraphCall, twins: dict[Variable, Variable], push_forward: PushForward
) -> GraphCall:
    graph = callback.graph
    stored = {x: stored_like(x) for x, at in zip(graph.inputs, callback.inputs, strict=True) if at in twins}
    seeds = [from_stored(stored[x], x) if x in stored else None for x in graph.inputs]
    outputs, moved = push_forward(graph, graph.inputs, seeds)
    results = [
        to_stored(t or Cotangent(ops.full_like(y, 0), ops.const(False, bool, y.shape)))
        for y, t, at in zip(outputs, moved, callback.outputs, strict=True)
        if at in twins
    ]
    read, written = (
        (*own, *[twins[x] for x in own if x in twins]) for own in (callback.inputs, callback.outputs)
    )
    return GraphCall(rewrite(Graph([*graph.inputs, *stored.values()], [*outputs, *results])), read, written)
