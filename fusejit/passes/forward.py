"""Forward mode: each value's tangent, computed beside it.

A tangent has a mask as a cotangent has. Outside it the value does not move, so a slope there is never read.
An op with no rule here takes the transpose of its gradient, which is linear in the cotangent.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np

from fusejit import ops
from fusejit.autodiff.reverse import active_values, backpropagate
from fusejit.autodiff.totals import added
from fusejit.errors import TraceError
from fusejit.ir import Cotangent, Graph, Node, Op, Value, apply, apply_many, inline, rewrite
from fusejit.nests.forward import pushed
from fusejit.nests.nest import LoopNest
from fusejit.nests.scalars import Surrogate
from fusejit.ops.elementwise import WHERE
from fusejit.ops.library import Stacked
from fusejit.passes.constants import Constants, unstretched
from fusejit.passes.loops import share_loops
from fusejit.passes.simplify import simplify
from fusejit.regions.cond import Cond
from fusejit.regions.fused import values_of, with_values
from fusejit.regions.loop import Loop
from fusejit.regions.region import spelled_out, values_read
from fusejit.regions.rules import Barrier, Checkpoint, CustomVjp, StopGradient, Undefined

Tangent: TypeAlias = Cotangent
Tangents: TypeAlias = Sequence[Tangent | None]
Pushed: TypeAlias = tuple[Sequence[Value], Tangents]

LARGEST_FOLDED_MASK = 1 << 14
LINEAR = (
    "add",
    "subtract",
    "negative",
    "multiply",
    "divide",
    "ldexp",
    "where",
    "cast",
    "complex",
    "real",
    "imag",
)


def push_forward(graph: Graph, arguments: Sequence[Value], tangents: Tangents) -> Pushed:
    """Apply a simplified graph to `arguments`: its outputs, and their tangents. None stands for zero."""
    found = dict(zip(graph.inputs, tangents, strict=True))
    needed, constants = _differentiated(graph), Constants(LARGEST_FOLDED_MASK)

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        given = [found.get(value) for value in node.inputs]
        used = [value in needed for value in node.outputs]
        if not (any(given) and any(used)):
            return node.on(inputs)
        outputs, moved = _pushed(node, inputs, given, used)
        found.update(zip(node.outputs, [t and _folded(t, constants) for t in moved], strict=True))
        return outputs

    return inline(graph, arguments, copy), [found.get(value) for value in graph.outputs]


def _differentiated(graph: Graph) -> set[Value]:
    """The values whose tangents can reach an output."""
    found = {value for value in graph.outputs if ops.is_differentiable(value.dtype)}
    for node in reversed(graph.nodes):
        if not (found.isdisjoint(node.outputs) or isinstance(node.op, StopGradient)):
            found.update(value for value in node.inputs if ops.is_differentiable(value.dtype))
    return found


def undefined(values: Sequence[Value]) -> str | None:
    """Why forward mode cannot give these values, if it met an op on the way that it cannot pass."""
    met = (inner.op for node in Graph([], values).nodes for inner in nodes_within(node))
    return next((op.message for op in met if isinstance(op, Undefined)), None)


def nodes_within(node: Node) -> Iterator[Node]:
    """The node, and those of its nested graphs."""
    yield node
    yield from (inner for graph in node.op.graphs for own in graph.nodes for inner in nodes_within(own))


def _folded(tangent: Tangent, constants: Constants) -> Tangent | None:
    """A seed's mask is a constant, and so are most masks that follow from it."""
    if tangent.selected is None:
        return tangent
    known = ops.constant_of(tangent.selected)
    if known is None and (known := constants.of(unstretched(tangent.selected))) is None:
        return tangent
    return None if not np.any(known) else Cotangent(tangent.value) if np.all(known) else tangent


def _pushed(node: Node, inputs: list[Value], tangents: Tangents, used: Sequence[bool]) -> Pushed:
    op = node.op
    if isinstance(op, Loop):
        return _loop(op, inputs, tangents)
    if isinstance(op, LoopNest):
        return pushed(op, inputs, tangents, push_forward)
    if isinstance(op, Cond):
        return _branches(
            op.graphs, inputs[1:], tangents[1:], lambda gs, xs: apply_many(Cond(*gs), inputs[0], *xs)
        )
    if isinstance(op, Checkpoint):
        return _branches(op.graphs, inputs, tangents, lambda gs, xs: apply_many(Checkpoint(*gs), *xs))
    outputs = node.on(inputs)
    if isinstance(op, StopGradient):
        return outputs, [None] * len(outputs)
    if isinstance(op, Surrogate):
        return outputs, [tangents[1], None]
    if isinstance(op, Barrier | Undefined):
        return outputs, [t and t._replace(value=apply_many(op, t.value)[0]) for t in tangents]
    try:
        if isinstance(op, ops.Pointwise | ops.View | ops.Update | ops.Gather | ops.Scatter) or _is_sum(op):
            return outputs, [_fusible(node, inputs, outputs[0], tangents)]
        return outputs, _transposed(node, inputs, outputs, tangents, used)
    except TraceError as error:
        # Nothing may need this tangent, as nothing needs the gradient of what only picks an index.
        undefined = [Cotangent(apply_many(Undefined(str(error)), y)[0]) for y in outputs]
        return outputs, [t if is_used else None for t, is_used in zip(undefined, used, strict=True)]


def _is_sum(op: Op) -> bool:
    return isinstance(op, ops.Reduce) and op.kind == "add"


def _or_zero(tangent: Tangent | None, like: Value) -> Tangent:
    if tangent is None and ops.is_unset(like):
        return Cotangent(like)
    return tangent or Cotangent(*spelled_out(None, like))


def _merged(merge: Callable[[Value, Value], Value], a: Tangent, b: Tangent) -> Tangent:
    """For an op that takes each element from one of two operands."""
    if a.selected is None and b.selected is None:
        return Cotangent(merge(a.value, b.value))
    return Cotangent(merge(a.value, b.value), merge(ops.mask_of(a), ops.mask_of(b)), a.zeroed and b.zeroed)


def _fusible(node: Node, inputs: list[Value], y: Value, tangents: Tangents) -> Tangent | None:
    op, first = node.op, tangents[0]
    if first is not None and isinstance(op, ops.View | ops.Gather | ops.Reduce):
        first = ops.zeroed(first) if isinstance(op, ops.Reduce) else first
        return first.moved(lambda part: apply(op, part, *inputs[1:]))
    if first is not None and isinstance(op, ops.Part):
        return first._replace(value=apply(op, first.value))
    if op == WHERE:
        a, b = map(_or_zero, tangents[1:], inputs[1:])
        return _merged(functools.partial(apply, op, inputs[0]), a, b)
    if isinstance(op, ops.Update | ops.Scatter | ops.Complex):
        a, b = map(_or_zero, tangents[:2], inputs[:2])
        if isinstance(op, ops.Complex):
            value, masks = apply(op, ops.dense(a), ops.dense(b)), (a.selected, b.selected)
            return Cotangent(value, None if masks[0] is None or masks[1] is None else masks[0] | masks[1])
        if isinstance(op, ops.Update) or op.mode != "add":
            return _merged(lambda base, piece: apply(op, base, piece, *inputs[2:]), a, b)
        value, (active, *indices) = apply(op, ops.dense(a), ops.dense(b), *inputs[2:]), inputs[2:]
        if a.selected is None:
            return Cotangent(value)
        reached = active if b.selected is None else active & b.selected
        return Cotangent(value, ops.scatter("set", a.selected, indices, ops.full_like(active, True), reached))
    assert isinstance(op, ops.Pointwise)
    terms = []
    for position, tangent in enumerate(tangents):
        if tangent is not None:
            if (rule := op.derivative(position)) is None:
                return _transposed(node, inputs, [y], tangents, [True])[0]
            if (result := rule(tangent.value, y, *inputs)) is not None:
                term = tangent.derived(result)
                terms.append(term._replace(value=ops.cast(term.value, y.dtype)))
    return functools.reduce(added, terms) if terms else None


def _transposed(
    node: Node, inputs: Sequence[Value], outputs: Sequence[Value], tangents: Tangents, used: Sequence[bool]
) -> Tangents:
    for inner in nodes_within(node):
        _require_linear(inner)
    xs = [value.placeholder() for value in inputs]
    ys = node.on(xs)
    seeds = [Cotangent(y.placeholder()) if is_used else None for y, is_used in zip(ys, used, strict=True)]
    gradients = backpropagate(Graph(xs, ys), seeds, [t is not None for t in tangents])
    pairs = [(ops.dense(g), t) for g, t in zip(gradients, tangents, strict=True) if g and t]
    for gradient, _ in pairs:
        if isinstance(gradient.op, Undefined):
            raise TraceError(gradient.op.message)
    given = [t for _, t in pairs]
    parts, linear = [value.placeholder() for value in values_of(given)], values_of(seeds)
    backward = Graph([*linear, *xs, *ys], [gradient for gradient, _ in pairs])
    wanted = [k < len(linear) for k in range(len(backward.inputs))]
    found = backpropagate(backward, with_values(given, parts), wanted)[: len(linear)]
    # A linear map has the same transpose at every point.
    origin = [ops.full_like(seed, 0) for seed in linear]
    transposed = Graph([*backward.inputs, *parts], values_of(found))
    moved = iter(with_values(found, inline(transposed, [*origin, *inputs, *outputs, *values_of(given)])))
    results = [next(moved) if is_used else None for is_used in used]
    masks = [t.selected for t in given if t.selected is not None]
    if not isinstance(node.op, Stacked) or not masks or len(masks) < len(given):
        return results
    moves = functools.reduce(operator.or_, [ops.reduce(np.maximum, mask) for mask in masks])
    return [t and t.restricted(ops.broadcast(moves, t.value.shape)) for t in results]


def _require_linear(node: Node) -> None:
    """A rule must only scale, move and add its cotangents. One that clips or iterates has no transpose."""
    op = node.op
    if not isinstance(op, CustomVjp) or op.backward is None:
        return
    graph = simplify(op.backward, keep_rules=True)
    saved = len(node.inputs) - op.results - op.arguments - op.closed_over
    is_seed = [k >= saved for k in range(len(graph.inputs))]
    seeds, active = graph.inputs[saved:], active_values(graph, is_seed)
    bends = any(
        isinstance(inner.op, StopGradient)
        or (isinstance(inner.op, ops.Pointwise) and inner.op.name not in LINEAR)
        for inner in graph.nodes
        if not active.isdisjoint(inner.inputs)
    )
    given = [Cotangent(value.placeholder()) for value in graph.outputs]
    transposed = Graph([*graph.inputs, *values_of(given)], values_of(backpropagate(graph, given, is_seed)))
    lean = share_loops(simplify(transposed))
    if bends or not values_read(lean.outputs).keys().isdisjoint(lean.inputs[saved:][: len(seeds)]):
        place = f"{node.source}: " if node.source else ""
        raise TraceError(
            f"{place}the custom rule of {op.function} is not linear in its cotangent, so it has no forward "
            "mode.\nUse fusejit.vjp, grad or jacobian."
        )


def _placeholders(tangents: Tangents, likes: Sequence[Value]) -> Tangents:
    return [
        t
        and Cotangent(like.placeholder(), None if t.selected is None else Value(like.shape, t.selected.dtype))
        for t, like in zip(tangents, likes, strict=True)
    ]


def _conformed(tangents: Tangents, pattern: Tangents, likes: Sequence[Value]) -> list[Value]:
    """The parts of each tangent that `pattern` has."""
    triples = zip(tangents, pattern, likes, strict=True)
    return [part for t, p, like in triples if p for part in spelled_out(t, like)[: len(p.parts)]]


def _covering(tangents: Tangents, like: Value) -> Tangent | None:
    """A placeholder that can stand for each of `tangents`."""
    if not any(tangents):
        return None
    has_mask = any(t is None or t.selected is not None for t in tangents)
    return Cotangent(like.placeholder(), Value(like.shape, np.dtype(bool)) if has_mask else None)


def _branches(
    graphs: Sequence[Graph],
    inputs: Sequence[Value],
    tangents: Tangents,
    run: Callable[[Sequence[Graph], Sequence[Value]], Sequence[Value]],
) -> Pushed:
    xs, given = [value.placeholder() for value in inputs], _placeholders(tangents, inputs)
    sides = [push_forward(simplify(graph, keep_rules=True), xs, given) for graph in graphs]
    likes = graphs[0].outputs
    pattern = [_covering([moved[k] for _, moved in sides], like) for k, like in enumerate(likes)]
    joint = [
        rewrite(Graph([*xs, *values_of(given)], [*ys, *_conformed(moved, pattern, likes)]))
        for ys, moved in sides
    ]
    results = run(joint, [*inputs, *_conformed(tangents, given, inputs)])
    return results[: len(likes)], with_values(pattern, results[len(likes) :])


def _loop(op: Loop, inputs: Sequence[Value], tangents: Tangents) -> Pushed:
    """The tangents are more carries of the same loop, so no state is stored."""
    body, count = simplify(op.body, keep_rules=True), op.carries
    xs = [value.placeholder() for value in body.inputs]
    given = list(_placeholders(tangents, xs))
    while True:
        ys, moved = push_forward(body, xs, given)
        wider = [_covering([given[k], moved[k]], xs[k]) for k in range(count)]
        if len(values_of(wider)) == len(values_of(given[:count])):
            break
        given[:count] = wider
    stacks = _placeholders(moved[count:], ys[count:])
    groups = slice(count), slice(count, op.first_capture), slice(op.first_capture, None)
    parameters = [[*xs[group], *values_of(given[group])] for group in groups]
    outputs = [
        *ys[:count],
        *_conformed(moved[:count], given[:count], ys[:count]),
        *ys[count:],
        *_conformed(moved[count:], stacks, ys[count:]),
    ]
    joint = simplify(Graph([value for group in parameters for value in group], outputs), keep_rules=True)
    carries, sequences, _ = map(len, parameters)
    results = replace(op, body=joint, carries=carries, sequences=sequences).applied(
        [
            x
            for group in groups
            for x in (*inputs[group], *_conformed(tangents[group], given[group], inputs[group]))
        ]
    )
    first_moved = carries + len(stacks)
    return (
        [*results[:count], *results[carries:first_moved]],
        with_values([*given[:count], *stacks], [*results[count:carries], *results[first_moved:]]),
    )
