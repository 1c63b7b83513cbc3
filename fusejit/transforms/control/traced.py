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
from fusejit.ir import Graph, Value, apply_many, inline
from fusejit.ir.graph import nodes_behind
from fusejit.passes.simplify import simplify
from fusejit.regions.components import L, applied_to_components
from fusejit.regions.cond import Cond
from fusejit.regions.scan import Scan, in_chunks
from fusejit.regions.while_loop import While
from fusejit.tracing.conversion import value_of
from fusejit.tracing.scopes import Check, Region
from fusejit.tracing.trace import Trace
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
def conditional(trace: Trace, name: str) -> Iterator[Region]:
    with trace.region(name, conditional=True) as region, trace.environment.without_effects(name):
        yield region


def values(leaves: Sequence[Any], types: Sequence[LeafType]) -> list[Value]:
    return [value_of(leaf, like.dtype) for leaf, like in zip(leaves, types, strict=True)]


def placeholders(types: Sequence[LeafType]) -> list[Value]:
    return [Value(like.shape, like.dtype) for like in types]


def nest(like: Typed, given: Sequence[Value]) -> Any:
    return like.structure.unflatten([wrap(v, leaf.kind) for v, leaf in zip(given, like.types, strict=True)])


def all_of(flags: Sequence[Value]) -> Value:
    return functools.reduce(operator.and_, flags) if flags else ops.const(True, bool)


class Step(NamedTuple):
    """A traced body. Each of its checks is one more carry: whether the check has always passed."""

    region: Region
    state: Typed
    old: list[Value]
    new: list[Value]
    rest: Any

    def with_verdicts(self) -> tuple[list[Value], list[Value], list[Value]]:
        """The carries: before the loop, and before and after a step."""
        passed = [check.ok.placeholder() for check in self.region.checks]
        return (
            [*values(self.state.leaves, self.state.types), *[all_of([]) for _ in passed]],
            [*self.old, *passed],
            [
                *self.new,
                *[so_far & check.ok for so_far, check in zip(passed, self.region.checks, strict=True)],
            ],
        )

    def finish(self, trace: Trace, carries: Sequence[Value]) -> Any:
        require_all(trace, self.region.checks, carries[len(self.old) :])
        return nest(self.state, carries[: len(self.old)])


def require_all(trace: Trace, checks: Sequence[Check], verdicts: Sequence[Value]) -> None:
    for check, verdict in zip(checks, verdicts, strict=True):
        trace.require(verdict, check.make_error)


def trace_step(trace: Trace, loop: str, state: Typed, body: Callable[[Any], tuple[Any, Any]]) -> Step:
    """A Python number in the initial state takes the dtype that the body gives it, as in a plain loop."""
    while True:
        with conditional(trace, f"the body of {loop}") as region:
            old = placeholders(state.types)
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
            return Step(region, state, old, new, rest)


def run_loop(
    loop: L, inputs: Sequence[Value], run: Callable[[L, Sequence[Value]], list[Value]]
) -> list[Value]:
    def simplified(loop: L) -> L:
        """Equal values hoisted separately would each get a running sum in the gradient."""
        return replace(loop, body=simplify(loop.body, keep_rules=True))

    return applied_to_components(simplified(loop), inputs, lambda split, parts: run(simplified(split), parts))


def scan(
    trace: Trace,
    body: Callable[[Any, Any], Any],
    state: Typed,
    sequences: Typed,
    length: int,
    reverse: bool,
    checkpoint: bool,
) -> tuple[Any, Any]:
    one_slice = sequences._replace(types=sliced(sequences.types))
    slices = placeholders(one_slice.types)

    def step_once(old: Any) -> tuple[Any, Any]:
        new, y = state_and_output(body(old, nest(one_slice, slices)))
        output = Typed.of(y, "output")
        return new, output.structure.unflatten(values(output.leaves, output.types))

    step = trace_step(trace, "scan", state, step_once)
    stacked, structure = tree.flatten(step.rest)
    initial, old, new = step.with_verdicts()
    graph, captures = step.region.enclose([*old, *slices], [*new, *stacked])
    loop = Scan(body=graph, carries=len(old), sequences=len(slices), length=length, reverse=reverse)
    results = run_loop(
        loop,
        [*initial, *values(sequences.leaves, sequences.types), *captures],
        functools.partial(in_chunks, size=math.isqrt(length)) if checkpoint else Scan.applied,
    )
    return step.finish(trace, results[: len(old)]), structure.unflatten(map(wrap, results[len(old) :]))


def while_loop(
    trace: Trace, condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Typed
) -> Any:
    step = trace_step(trace, "while_loop", state, lambda old: (body(old), None))
    with conditional(trace, "the condition of while_loop") as region:
        tested = placeholders(step.state.types)
        result = condition(nest(step.state, tested))
        check_predicate(result, "the condition of while_loop")
        test, read = region.enclose(
            tested, [value_of(result, np.dtype(bool)), *[c.ok for c in region.checks]]
        )

    # After a failed check the values mean nothing, and the loop might never end.
    earlier = [check.ok for checks in (trace.checks, *[r.checks for r in trace.regions]) for check in checks]
    initial, old, new = step.with_verdicts()
    first, *first_verdicts = inline(test, [*initial[: len(tested)], *read])
    again, *verdicts = inline(test, [*step.new, *read])
    count = ops.const(0, np.int64).placeholder()
    graph, captures = step.region.enclose(
        [first.placeholder(), count, *old, *[verdict.placeholder() for verdict in verdicts]],
        [all_of([again, *new[len(tested) :], *verdicts]), count + 1, *new, *verdicts],
    )
    start = [all_of([first, *first_verdicts, *earlier]), ops.full_like(count, 0), *initial, *first_verdicts]
    results = run_loop(While(body=graph, carries=len(start)), [*start, *captures], While.applied)
    final = step.finish(trace, results[While.controls : While.controls + len(old)])
    require_all(trace, region.checks, results[While.controls + len(old) :])
    return final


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
    outputs = apply_many(Cond(*graphs), value_of(predicate, np.dtype(bool)), *shared)
    require_all(trace, checks, outputs[len(types) :])
    return nest(first._replace(types=types), outputs[: len(types)])
