"""Loops and branches made lean, and brought into the form that runs inside a kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from fusejit import ops
from fusejit.ir import Graph, Node, Value, apply_many, inline, rewrite
from fusejit.passes.distribute import distributed
from fusejit.passes.simplify import simplify
from fusejit.regions.cond import Cond
from fusejit.regions.loop import Loop
from fusejit.regions.region import Pruned, Region, is_elementwise
from fusejit.regions.scan import Scan


def optimise_loops(graph: Graph) -> Graph:
    """For a simplified graph that is about to run: the result is not fit to be differentiated."""
    if not has_regions(graph):
        return graph
    return prune(simplify(rewrite(prune(rewrite(share_loops(graph), simplify_inside)), tighten)))


def share_loops(graph: Graph) -> Graph:
    """Run each loop of a simplified graph once, and compute in it only what is used."""
    return prune(merge_twins(graph)) if has_regions(graph) else graph


def has_regions(graph: Graph) -> bool:
    return any(isinstance(node.op, Region) for node in graph.nodes)


def merge_twins(graph: Graph) -> Graph:
    """Scans that go through the same states, as a loop and the copy that stacks them for its gradient do."""
    families: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if isinstance(op := node.op, Scan):
            states = Graph(op.body.inputs, op.body.outputs[: op.carries])
            families[replace(op, body=states), node.inputs].append(node)
    family_of = {node: family for family in families.values() if len(family) > 1 for node in family}
    merged: dict[Node, list[Value]] = {}

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node not in family_of:
            return node.on(inputs)
        if node not in merged:
            assert isinstance(node.op, Scan)
            family = family_of[node]
            bodies = [twin.op.graphs[0] for twin in family]
            merged.update(zip(family, run_together(node.op, bodies, inputs), strict=True))
        return merged[node]

    return rewrite(graph, copy) if family_of else graph


def run_together(scan: Scan, bodies: Sequence[Graph], inputs: Sequence[Value]) -> list[list[Value]]:
    """The results of `scan` with each of `bodies`, from one loop."""
    parameters, count = [value.placeholder() for value in scan.body.inputs], scan.carries
    steps = [inline(body, parameters) for body in bodies]
    outputs = [*steps[0][:count], *[value for step in steps for value in step[count:]]]
    joint = simplify(Graph(parameters, outputs), keep_rules=True)
    stacked = list(dict.fromkeys(joint.outputs[count:]))
    results = apply_many(replace(scan, body=Graph(joint.inputs, [*joint.outputs[:count], *stacked])), *inputs)
    stack_of = dict(zip(stacked, results[count:], strict=True))
    stacks = (stack_of[value] for value in joint.outputs[count:])
    return [[*results[:count], *[next(stacks) for _ in step[count:]]] for step in steps]


def prune(graph: Graph) -> Graph:
    """Drop the carries, stacks and branch results that nothing reads."""
    used = set(graph.outputs)
    plans: dict[Node, Pruned] = {}
    for node in reversed(graph.nodes):
        flags = [value in used for value in node.outputs]
        if any(flags) and isinstance(node.op, Region):
            plans[node] = node.op.pruned(flags)
            used.update(node.inputs[k] for k in plans[node].inputs)
        elif any(flags):
            used.update(node.inputs)

    def copy(node: Node, inputs: list[Value]) -> Sequence[Value]:
        if node not in plans:
            return node.on(inputs)
        op, taken, given = plans[node]
        results = dict(zip(given, apply_many(op, *[inputs[k] for k in taken]), strict=True))
        return [results[k] if k in results else value.placeholder() for k, value in enumerate(node.outputs)]

    return rewrite(graph, copy)


def simplify_inside(node: Node, inputs: list[Value]) -> Sequence[Value]:
    op = node.op
    if isinstance(op, Cond):
        known = ops.constant_of(inputs[0])
        if known is not None:
            return inline(optimise_loops(simplify(op.if_true if known else op.if_false)), inputs[1:])
        return apply_many(Cond(*[optimise_loops(simplify(branch)) for branch in op.graphs]), *inputs)
    if not isinstance(op, Loop):
        return node.on(inputs)
    body = optimise_loops(simplify(op.body))
    # A kernel's lanes cannot part ways, so in a kernel a branch is a choice between both results.
    if has_regions(body) and is_elementwise(chosen := rewrite(body, select_branches)):
        body = simplify(chosen)
    return apply_many(replace(op, body=body), *inputs)


def select_branches(node: Node, inputs: list[Value]) -> Sequence[Value]:
    if not isinstance(node.op, Cond):
        return node.on(inputs)
    return Cond(*[rewrite(branch, select_branches) for branch in node.op.graphs]).selected(*inputs)


def tighten(node: Node, inputs: list[Value]) -> Sequence[Value]:
    loop = node.op
    if not isinstance(loop, Loop):
        return node.on(inputs)
    if isinstance(loop, Scan):
        loop, inputs = narrow_sequences(loop, inputs)
        if (results := distributed(loop, inputs)) is not None:
            return results
    # A view costs a kernel nothing, whereas outside the loop it would be a copy.
    return loop.applied(inputs, inside=(ops.View if is_elementwise(loop.body) else ops.Broadcast,))


def narrow_sequences(scan: Scan, inputs: Sequence[Value]) -> tuple[Scan, list[Value]]:
    """Broadcast a sequence inside the body. One that is the same at every step becomes a capture."""
    parameters = [value.placeholder() for value in scan.body.inputs]
    arguments = list(parameters)
    sequences: dict[Value, Value] = {}
    captures = dict(zip(parameters[scan.first_capture :], inputs[scan.first_capture :], strict=True))
    for k in range(scan.carries, scan.first_capture):
        small = inputs[k].operands[0] if isinstance(inputs[k].op, ops.Broadcast) else inputs[k]
        parameter = Value(small.shape[1:], small.dtype)
        if isinstance(small.op, ops.Const):
            captures[parameter] = small.op.over(parameter.shape)
        elif small.shape[0] == 1:
            captures[parameter] = ops.reshape(small, parameter.shape)
        else:
            sequences[parameter] = small
        arguments[k] = ops.broadcast(parameter, parameters[k].shape)
    body = Graph([*parameters[: scan.carries], *sequences, *captures], inline(scan.body, arguments))
    operands = [*inputs[: scan.carries], *sequences.values(), *captures.values()]
    return replace(scan, body=body, sequences=len(sequences)), operands
