"""Loops outside a trace. As under one, a body gets arrays of its own, and may write to them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit.tracing.tracer import PYTHON_TYPES, Kind
from fusejit.transforms.control.leaves import (
    LeafType,
    Typed,
    check_predicate,
    matched,
    next_state,
    sliced,
    state_and_output,
)


def own(leaf: Any, like: LeafType) -> Any:
    """A copy of `leaf`; a Python number takes the type of its place."""
    if hasattr(leaf, "dtype"):
        return leaf.copy()[()] if like.kind is Kind.SCALAR else leaf.copy()
    return PYTHON_TYPES[like.dtype.kind](leaf) if like.kind is Kind.PYTHON else like.dtype.type(leaf)


def rebuilt(state: Typed) -> Any:
    return state.structure.unflatten(map(own, state.leaves, state.types))


def scan(
    body: Callable[[Any, Any], Any], state: Typed, sequences: Typed, length: int, reverse: bool
) -> tuple[Any, Any]:
    if length == 0:
        return empty_scan(body, state, sequences)
    first: Typed | None = None
    rows = []
    for t in range(length)[:: -1 if reverse else 1]:
        x = sequences.structure.unflatten([sequence[t].copy() for sequence in sequences.leaves])
        new, y = state_and_output(body(rebuilt(state), x))
        state, output = next_state("scan", state, new), Typed.of(y, "output")
        first = first or output
        leaves, types = matched(
            first, output, "output", "the body of scan returns {} as {}, and later as {}.", ""
        )
        first = first._replace(types=types)
        rows.append(list(map(own, leaves, types)))
    assert first is not None
    columns = zip(*rows[:: -1 if reverse else 1], strict=True)
    stacks = [np.stack(ys, dtype=like.dtype) for ys, like in zip(columns, first.types, strict=True)]
    return rebuilt(state), first.structure.unflatten(stacks)


def empty_scan(body: Callable[[Any, Any], Any], state: Typed, sequences: Typed) -> tuple[Any, Any]:
    """Only a step can tell the types of the outputs, so one is taken on zeros."""
    zeros = [
        np.zeros_like(sequence, shape=x.shape)[()]
        for sequence, x in zip(sequences.leaves, sliced(sequences.types), strict=True)
    ]
    with np.errstate(all="ignore"):
        new, y = state_and_output(body(rebuilt(state), sequences.structure.unflatten(zeros)))
    output = Typed.of(y, "output")
    stacks = [np.empty_like(leaf, shape=(0, *np.shape(leaf))) for leaf in output.leaves]
    return rebuilt(state._replace(types=next_state("scan", state, new).types)), output.structure.unflatten(
        stacks
    )


def while_loop(condition: Callable[[Any], Any], body: Callable[[Any], Any], state: Typed) -> Any:
    while True:
        running = condition(rebuilt(state))
        check_predicate(running, "the condition of while_loop")
        if not running:
            return rebuilt(state)
        state = next_state("while_loop", state, body(rebuilt(state)))
