"""Graphs made fit to be differentiated twice.

A convention at a kink, such as a slope of 0 for `abs`, is a first derivative only: with it, the second
derivative of a smooth function built from kinks would be a wrong number. So the square of a magnitude is
written without the kink, and at any other kink the second derivative is NaN.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from fusejit import ops
from fusejit.autodiff.reverse import active_values
from fusejit.ir import Cotangent, Graph, Node, Op, Value, apply, apply_many, rewrite
from fusejit.nests.nest import LoopNest
from fusejit.ops import ufuncs
from fusejit.ops.cumulative import Cumulative, shifted
from fusejit.ops.elementwise import WHERE
from fusejit.ops.reductions import EXTREMA
from fusejit.ops.spectra import Eigh, Recomposed, Svd, ranks
from fusejit.passes.forward import nodes_within, push_forward
from fusejit.passes.jacobians import computed_from, dense_or_zeros
from fusejit.passes.simplify import simplify
from fusejit.passes.value_numbers import ValueNumbers
from fusejit.regions.cond import Cond
from fusejit.regions.loop import Loop
from fusejit.regions.region import values_read
from fusejit.regions.rules import Checkpoint, Magnitude

MAGNITUDES = ("absolute", "fabs", "hypot", "copysign")
STEPS = ("sign", "heaviside")  # at zero they take neither side
DEEPEST_SCALING = 6  # ops between a magnitude and its square


def _name(value: Value) -> str | None:
    return value.op.name if isinstance(value.op, ops.Pointwise) else None


def _inside(op: Op, change: Callable[[Graph], Graph]) -> Op:
    if isinstance(op, LoopNest):
        return op.with_values_changed(change)
    if isinstance(op, Loop):
        return replace(op, body=change(op.body))
    return type(op)(*map(change, op.graphs)) if isinstance(op, Cond | Checkpoint) else op


def for_second_order(graph: Graph, wanted: Sequence[bool] | None = None) -> Graph:
    """The same function and gradient in the `wanted` inputs, up to rounding."""
    graph = simplify(rewrite(simplify(graph, keep_rules=True), _without_root), keep_rules=True)
    active = active_values(graph, wanted or [True] * len(graph.inputs))
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        for value in node.inputs:
            readers[value].append(node)

    candidates = [node for node in graph.nodes if node.outputs[0] in active and _has_kink(node.outputs[0])]
    kinks = {node for node in candidates if not _only_shifts_exponents(node, readers)}
    numbered = set(Graph(graph.inputs, [node.output for node in kinks]).nodes)
    numbers = ValueNumbers()

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if (node.op.graphs or isinstance(node.op, LoopNest)) and not active.isdisjoint(node.outputs):
            return apply_many(_inside(node.op, for_second_order), *inputs)
        y, *rest = node.on(inputs)
        if node in numbered and not rest:
            numbers.add(y)
        if node not in kinks:
            return [y, *rest]
        marked = y - _kink(y, numbers)
        numbers.known[marked] = numbers.of(y)
        return [marked]

    return rewrite(graph, copy)


def _cone(y: Value) -> Value | None:
    """If `y` is a root that is flat at zero, as in a norm: what it is the root of."""
    if y.op != WHERE or ops.constant_of(y.operands[1]) != 0 or _name(y.operands[2]) not in ("sqrt", "power"):
        return None
    test, total = y.operands[0], y.operands[2].operands[0]
    is_tip = _name(test) == "equal" and test.operands[0] is total and ops.constant_of(test.operands[1]) == 0
    return total if is_tip else None


def _smooth_square(x: Value, depth: int = DEEPEST_SCALING) -> Value | None:
    """`x * x` without the kink, if `x` is a magnitude, scaled or rearranged."""
    name, operands = _name(x), x.operands
    if isinstance(x.op, Magnitude):
        return _smooth_square(operands[0], depth)
    if name in ("absolute", "fabs"):
        return operands[0] * operands[0]
    if name == "hypot":
        return operands[0] * operands[0] + operands[1] * operands[1]
    if (total := _cone(x)) is not None and _name(operands[2]) == "sqrt":
        return total
    if not depth or not (isinstance(x.op, ops.View) or name in ("multiply", "divide", "negative")):
        return None
    squares = [_smooth_square(operand, depth - 1) for operand in operands]
    if x.op is None or all(square is None for square in squares):
        return None
    if name == "negative":
        return squares[0]
    return apply(
        x.op, *[v * v if square is None else square for v, square in zip(operands, squares, strict=True)]
    )


def _without_root(node: Node, inputs: list[Value]) -> Sequence[Value]:
    op, y = node.op, node.outputs[0]
    exponent = op.exponent if isinstance(op, ops.ConstantPower) else 2 if _name(y) == "square" else None
    if not ops.is_float(y.dtype):
        return node.on(inputs)
    if exponent and exponent % 2 == 0 and (square := _smooth_square(inputs[0])) is not None:
        return [square ** (exponent / 2)]
    if _name(y) == "multiply":
        for r, other in (inputs, inputs[::-1]):
            # `r * r`, or `c * r * r`
            factors = list(other.operands) if _name(other) == "multiply" else [other]
            if r in factors and (square := _smooth_square(r)) is not None:
                factors.remove(r)
                return [square * factors[0] if factors else square]
    return node.on(inputs)


def _marker(gap: Value, can_open: Value) -> Value:
    """Zero, with a slope of zero, and a second derivative that is NaN where `gap` is zero and can open."""
    return ops.where(ufuncs.equal(gap, 0) & can_open, abs(gap) ** 1.5, 0)


def _has_kink(y: Value) -> bool:
    if isinstance(y.op, ops.Reduce | Cumulative):
        return y.op.kind in EXTREMA
    return _name(y) in (*MAGNITUDES, *EXTREMA, *STEPS) or _cone(y) is not None


def _kink(y: Value, numbers: ValueNumbers) -> Value:
    op, x = y.op, y.operands[0]
    if isinstance(op, ops.Reduce):
        gaps, own = x - y, numbers.of(x).numbers
        wins, limits = ufuncs.equal(gaps, 0), np.iinfo(np.int64)
        greatest = ops.reduce(np.maximum, ops.where(wins, own, limits.min), op.axes, keepdims=True)
        least = ops.reduce(np.minimum, ops.where(wins, own, limits.max), op.axes, keepdims=True)
        return ops.reduce(np.add, _marker(gaps, greatest > least), op.axes, keepdims=True)
    if isinstance(op, Cumulative):
        gaps = x - shifted(y, op.axis, 1, fill=np.nan)
        return apply(Cumulative("add", op.axis), _marker(gaps, ops.const(True, bool)))
    if _name(y) in EXTREMA:
        return _marker(x - y.operands[1], numbers.can_part(*y.operands))
    if _name(y) in STEPS:
        return _marker(x, numbers.moves(x))
    if _name(y) in MAGNITUDES:
        return _marker(y, numbers.moves(y))
    total = y.operands[2].operands[0]
    return _marker(total, numbers.moves(total))


def _only_shifts_exponents(node: Node, readers: dict[Value, list[Node]]) -> bool:
    """Whether this is the maximum in `exp(x - x.max())`. It cancels, so any convention gives the truth."""
    if not (node.op.name in EXTREMA or (isinstance(node.op, ops.Reduce) and node.op.kind in EXTREMA)):
        return False
    shifts, pending = [], list(node.outputs)
    while pending:
        value = pending.pop()
        for reader in readers[value]:
            if isinstance(reader.op, ops.View) or (reader.op == WHERE and reader.inputs[0] is not value):
                pending.append(reader.output)
            elif reader.op.name == "subtract" and reader.inputs[1] is value:
                shifts.append(reader)
            elif reader.op.name != "add" and any(ops.is_float(y.dtype) for y in reader.outputs):
                return False
    shifted_inputs = {
        shift.inputs[0]
        for shift in shifts
        if any(reader.op.name == "exp" for reader in readers[shift.output])
    }
    varying = [x for x in node.inputs if ops.constant_of(x) is None]
    return shifted_inputs.issuperset(varying)


def with_curvatures(graph: Graph) -> Graph:
    """Give each gradient through eigenvalues or singular values what its own rule needs at a tie."""
    if not any(isinstance(inner.op, Recomposed) for node in graph.nodes for inner in nodes_within(node)):
        return graph
    spectra: dict[Value, list[Value]] = defaultdict(list)

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if isinstance(node.op, Recomposed) and len(inputs) == 5:
            values, g = list(dict.fromkeys([inputs[1], *spectra[inputs[0]]])), inputs[4]
            weights = enclosed(values, g)
            seeds = [Cotangent(ranks(x)) if x in values else None for x in weights.inputs]
            _, (rates,) = push_forward(weights, weights.inputs, seeds)
            return apply_many(node.op, *inputs, dense_or_zeros(rates, g))
        outputs = apply_many(_inside(node.op, with_curvatures), *inputs)
        if isinstance(node.op, Eigh | Svd):
            spectra[inputs[0]].append(outputs[0])
        return outputs

    return rewrite(simplify(graph, keep_rules=True), copy)


def enclosed(sources: Sequence[Value], result: Value) -> Graph:
    """From `sources`, and then the other values that it reads, to `result`."""
    moving = computed_from(Graph(sources, [result]), sources)
    read = values_read([result], lambda value: value in sources or value not in moving)
    return Graph([*sources, *[value for value in read if value not in moving]], [result])
