"""`scan`, `while_loop` and `cond`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from fusejit.errors import TraceError
from fusejit.tracing.reals import can_go_eager, go_eager
from fusejit.tracing.trace import Trace, current_trace, located, operation
from fusejit.transforms.control import plain, traced
from fusejit.transforms.control.leaves import Typed, check_predicate, scan_length

State = TypeVar("State")
Result = TypeVar("Result")


def _run(compiled: Callable[[Trace], Result], in_python: Callable[[], Result]) -> Result:
    trace = current_trace()
    if trace is None or trace.is_eager:
        return in_python()
    if trace.depth or not can_go_eager(trace):
        return compiled(trace)
    try:
        with trace.environment.undoing_on_refusal():
            return in_python() if trace.is_eager else compiled(trace)
    except TraceError as error:
        go_eager(trace, str(located(error)))
    return in_python()


@operation
def scan(
    body: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any = None,
    *,
    length: int | None = None,
    reverse: bool = False,
    checkpoint: bool = False,
) -> tuple[State, Any]:
    """Run `state, y = body(state, x)` for each `x` along the first axis of `xs`, or `length` times.

    Returns the last state and the `y`s stacked. The state, `xs` and `y` may be nests of arrays. `reverse`
    starts from the end of `xs`; each `y` stays at the place of its `x`. With `checkpoint` the gradient stores
    about `sqrt(length)` states instead of all, and runs the loop once more.
    """
    state, sequences = Typed.of(init, "init"), Typed.of(xs, "xs")
    steps = scan_length(sequences, None if length is None else operator.index(length))
    return _run(
        lambda trace: traced.scan(trace, body, state, sequences, steps, bool(reverse), bool(checkpoint)),
        lambda: plain.scan(body, state, sequences, steps, bool(reverse)),
    )


@operation
def while_loop(cond: Callable[[State], Any], body: Callable[[State], State], init: State) -> State:
    """Run `state = body(state)` for as long as `cond(state)`. The gradient is that of the steps taken."""
    state = Typed.of(init, "init")
    final: State = _run(
        lambda trace: traced.while_loop(trace, cond, body, state), lambda: plain.while_loop(cond, body, state)
    )
    return final


@operation
def cond(
    pred: Any, true_fn: Callable[..., Result], false_fn: Callable[..., Result], *operands: Any
) -> Result:
    """`true_fn(*operands) if pred else false_fn(*operands)`, with one trace for both outcomes."""
    check_predicate(pred, "the predicate of cond")
    result: Result = _run(
        lambda trace: traced.cond(trace, pred, (true_fn, false_fn), operands),
        lambda: plain.rebuilt(Typed.of((true_fn if pred else false_fn)(*operands), "result")),
    )
    return result
