"""Loops and branches under a trace: each becomes one node that holds its body as a graph."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from fusejit import ops, tree
from fusejit.capture.loops.runtime import repeated
from fusejit.expansion.scans import as_nest, touches_little
from fusejit.ir import Graph, Value, apply_many, enclose, inline, mark
from fusejit.ir.graph import nodes_behind
from fusejit.passes.simplify import simplify
from fusejit.plans.effects import without_effects
from fusejit.regions.components import L, applied_to_components
from fusejit.regions.cond import Cond
from fusejit.regions.scan import Scan, in_chunks
from fusejit.regions.while_loop import While
from fusejit.tracing.conversion import asarray, value_of
from fusejit.tracing.scopes import Stretch, all_of
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import wrap
from fusejit.transforms.control.leaves import (
    LeafType,
    Typed,
    check_predicate,
    matched,
    next_state,
    sliced,
    state_and_output,
)


@contextmanager
def conditional(trace: Trace, name: str) -> Iterator[Stretch]:
    with trace.region(name, conditional=True) as region, trace.environment.without_effects(name):
        yield region


def values(leaves: Sequence[Any], types: Sequence[LeafType]) -> list[Value]:
    return [value_of(leaf, like.dtype) for leaf, like in zip(leaves, types, strict=True)]


def placeholders(types: Sequence[LeafType]) -> list[Value]:
    return [Value(like.shape, like.dtype) for like in types]


def nest(like: Typed, given: Sequence[Value]) -> Any:
    return like.structure.unflatten([wrap(v, leaf.kind) for v, leaf in zip(given, like.types, strict=True)])


def passed_on(
    trace: Trace, regions: Sequence[Stretch], since: int, results: Sequence[Value], verdicts: Sequence[Value]
) -> Sequence[Value]:
    """The results of a loop or a branch made after `since`, once its checks and effects are seen to."""
    if not (trace.scopes.order and any(region.has_effects for region in regions)):
        trace.pass_on(regions, verdicts, results)
        return results
    trace.pass_on(regions, verdicts, ())
    return inline(*enclose([], results, since), without_effects)  # a gradient runs a loop again


class TracedBody(NamedTuple):
    """Each check is one more carry: whether it has always passed. So is the gate of its effects."""

    region: Stretch
    state: Typed
    old: list[Value]
    new: list[Value]
    rest: Any

    def with_verdicts(self, gate: Callable[[], Value]) -> tuple[list[Value], list[Value], list[Value]]:
        """The carries: before the loop, and before and after a step."""
        oks = [check.ok for check in self.region.checks]
        passed = [ok.placeholder() for ok in oks]
        initial = [*values(self.state.leaves, self.state.types), *[all_of([]) for _ in passed]]
        old, new = [*self.old, *passed], [*self.new, *map(operator.and_, passed, oks)]
        if self.region.has_effects and (entry := self.region.entry) is not None:
            return [*initial, gate()], [*old, entry], [*new, all_of([entry, *oks])]
        return initial, old, new

    def verdicts(self, carries: Sequence[Value]) -> Sequence[Value]:
        return carries[len(self.old) :][: len(self.region.checks)]


def gate_placeholder() -> Value:
    return all_of([]).placeholder()


def trace_step(trace: Trace, loop: str, state: Typed, body: Callable[[Any], tuple[Any, Any]]) -> TracedBody:
    """A Python number in the initial state takes the dtype that the body gives it, as in a plain loop."""
    while True:
        with conditional(trace, f"the body of {loop}") as region:
            old, region.entry = placeholders(state.types), gate_placeholder()
            result, rest = body(nest(state, old))
            following = next_state(loop, state, result)
            new = values(following.leaves, following.types)
        pairs = zip(old, state.types, following.types, strict=True)
        changed = {value: after.dtype for value, before, after in pairs if before != after}
        state = state._replace(types=following.types)
        # Weak or not, a number of one dtype gives the same graph, unless it meets another dtype.
        outputs = [*new, *[value for value in tree.leaves_of(rest) if isinstance(value, Value)]]
        casts = any(
            isinstance(node.op, ops.Cast) for node in nodes_behind(outputs, lambda v: v.serial < region.since)
        )
        if not changed or not (casts or any(value.dtype != dtype for value, dtype in changed.items())):
            return TracedBody(region, state, old, new, rest)


def run_loop(
    trace: Trace, loop: L, inputs: Sequence[Value], run: Callable[[L, Sequence[Value]], list[Value]]
) -> list[Value]:
    def simplified(loop: L) -> L:
        """Equal values hoisted separately would each get a running sum in the gradient."""
        return replace(loop, body=simplify(loop.body, keep_rules=True))

    loop = simplified(loop)
    if trace.has_nests and not trace.is_for_gpu and trace.session is None and touches_little(loop):
        return as_nest(loop, inputs)
    return applied_to_components(loop, inputs, lambda split, parts: run(simplified(split), parts))


def scan(
    trace: Trace,
    body: Callable[[Any, Any], Any],
    state: Typed,
    sequences: Typed,
    length: int,
    reverse: bool,
    checkpoint: bool,
) -> tuple[Any, Any]:
    if trace.rolling.caution.steps_scans and length:
        return scan_by_steps(body, state, sequences, length, reverse)
    one_slice = sequences._replace(types=sliced(sequences.types))
    slices = placeholders(one_slice.types)

    def step_once(old: Any) -> tuple[Any, Any]:
        new, y = state_and_output(body(old, nest(one_slice, slices)))
        output = Typed.of(y, "output")
        return new, output.structure.unflatten(values(output.leaves, output.types))

    step = trace_step(trace, "scan", state, step_once)
    stacked, structure = tree.flatten(step.rest)
    initial, old, new = step.with_verdicts(trace.evaluator.gate)
    since = mark()
    graph, captures = step.region.enclose([*old, *slices], [*new, *stacked])
    loop = Scan(body=graph, carries=len(old), sequences=len(slices), length=length, reverse=reverse)
    results = run_loop(
        trace,
        loop,
        [*initial, *values(sequences.leaves, sequences.types), *captures],
        functools.partial(in_chunks, size=math.isqrt(length)) if checkpoint else Scan.applied,
    )
    count = len(step.old)
    used = passed_on(
        trace, [step.region], since, [*results[:count], *results[len(old) :]], step.verdicts(results)
    )
    return nest(step.state, used[:count]), structure.unflatten(map(wrap, used[count:]))


def scan_by_steps(
    body: Callable[[Any, Any], Any], state: Typed, sequences: Typed, length: int, reverse: bool
) -> tuple[Any, Any]:
    """As a Python loop. Its first step tells the types."""
    sources, rows = [*map(asarray, sequences.leaves)], sequences._replace(types=sliced(sequences.types))

    def run(t: Any, like: Typed, leaves: Sequence[Any]) -> tuple[Typed, Typed]:
        x = nest(rows, [value_of(source[length - 1 - t if reverse else t]) for source in sources])
        new, y = state_and_output(body(nest(like, values(leaves, like.types)), x))
        return next_state("scan", like, new), Typed.of(y, "output")

    first, output = run(0, state, state.leaves)
    stacks = [wrap(ops.unset((length, *like.shape), like.dtype)) for like in output.types]

    def kept(t: Any, after: Typed, y: Typed) -> tuple[object, ...]:
        if [x.dtype for x in (*after.types, *y.types)] != [x.dtype for x in (*first.types, *output.types)]:
            raise refuse(
                "the body of scan changes a dtype after its first step.", "Give init its final dtypes."
            )
        for stack, leaf in zip(stacks, y.leaves, strict=True):
            stack[length - 1 - t if reverse else t] = leaf
        return tuple(map(wrap, values(after.leaves, after.types)))

    last = repeated(lambda t, leaves: kept(t, *run(t, first, leaves)), kept(0, first, output), length)
    return nest(first, values(last, first.types)), output.structure.unflatten(stacks)


def while_loop(
    trace: Trace, condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Typed
) -> Any:
    step = trace_step(trace, "while_loop", state, lambda old: (body(old), None))
    with conditional(trace, "the condition of while_loop") as region:
        tested, region.entry = placeholders(step.state.types), gate_placeholder()
        result = condition(nest(step.state, tested))
        check_predicate(result, "the condition of while_loop")
        test, read = region.enclose(
            [region.entry, *tested], [value_of(result, np.dtype(bool)), *[c.ok for c in region.checks]]
        )

    # After a failed check the values mean nothing, and the loop might never end.
    scopes = [trace.evaluator, *trace.scopes.open]
    earlier, since = [check.ok for scope in scopes for check in scope.checks], mark()  # type: ignore[attr-defined]
    step.region.has_effects |= region.has_effects
    gate = trace.evaluator.gate() if region.has_effects else all_of([])
    first, *first_verdicts = inline(test, [gate, *values(step.state.leaves, step.state.types), *read])
    initial, old, new = step.with_verdicts(lambda: all_of([trace.evaluator.gate(), *first_verdicts]))
    again, *verdicts = inline(test, [new[-1] if region.has_effects else gate, *step.new, *read])
    count = ops.const(0, np.int64).placeholder()
    graph, captures = step.region.enclose(
        [first.placeholder(), count, *old, *[verdict.placeholder() for verdict in verdicts]],
        [all_of([again, *new[len(tested) :], *verdicts]), count + 1, *new, *verdicts],
    )
    start = [all_of([first, *first_verdicts, *earlier]), ops.full_like(count, 0), *initial, *first_verdicts]
    results = run_loop(trace, While(body=graph, carries=len(start)), [*start, *captures], While.applied)
    carries = results[While.controls :]
    verdicts = [*step.verdicts(carries), *carries[len(old) :]]
    return nest(step.state, passed_on(trace, [step.region, region], since, carries[: len(tested)], verdicts))


def cond(
    trace: Trace, predicate: Any, branches: Sequence[Callable[..., Any]], operands: Sequence[Any]
) -> Any:
    regions, results = [], []
    for branch in branches:
        with conditional(trace, "a branch of cond") as region:
            results.append(Typed.of(branch(*operands), "result"))
        regions.append(region)
    first, second = results
    reordered, types = matched(
        first,
        second,
        "result",
        "the branches of cond return {} as {} if true, but as {} if false.",
        "Both must return the same shapes and dtypes.",
    )
    # Each branch passes the other's checks.
    checks = [check for region in regions for check in region.checks]
    enclosed = [
        region.enclose(
            [], [*values(leaves, types), *[c.ok if c in region.checks else all_of([]) for c in checks]]
        )
        for region, leaves in zip(regions, (first.leaves, reordered), strict=True)
    ]
    shared = {value: value.placeholder() for _, captures in enclosed for value in captures}
    graphs = [
        Graph(shared.values(), inline(graph, [shared[v] for v in captures])) for graph, captures in enclosed
    ]
    since = mark()
    outputs = apply_many(Cond(*graphs), value_of(predicate, np.dtype(bool)), *shared)
    used = passed_on(trace, regions, since, outputs[: len(types)], outputs[len(types) :])
    return nest(first._replace(types=types), used)
