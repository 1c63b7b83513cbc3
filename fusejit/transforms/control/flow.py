"""`scan`, `while_loop` and `cond`."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from fusejit.tracing.trace import current_trace, operation
from fusejit.transforms.control import plain, traced
from fusejit.transforms.control.leaves import Typed, check_predicate, scan_length

State = TypeVar("State")
Result = TypeVar("Result")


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
    if (trace := current_trace()) is None:
        return plain.scan(body, state, sequences, steps, bool(reverse))
    return traced.scan(trace, body, state, sequences, steps, bool(reverse), bool(checkpoint))


@operation
def while_loop(cond: Callable[[State], Any], body: Callable[[State], State], init: State) -> State:
    """Run `state = body(state)` for as long as `cond(state)`. The gradient is that of the steps taken."""
    state, trace = Typed.of(init, "init"), current_trace()
    final: State = (
        plain.while_loop(cond, body, state) if trace is None else traced.while_loop(trace, cond, body, state)
    )
    return final


@operation
def cond(
    pred: Any, true_fn: Callable[..., Result], false_fn: Callable[..., Result], *operands: Any
) -> Result:
    """`true_fn(*operands) if pred else false_fn(*operands)`, with one trace for both outcomes."""
    check_predicate(pred, "the predicate of cond")
    if (trace := current_trace()) is not None:
        result: Result = traced.cond(trace, pred, (true_fn, false_fn), operands)
    else:
        result = plain.rebuilt(Typed.of((true_fn if pred else false_fn)(*operands), "result"))
    return result
