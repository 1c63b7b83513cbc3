"""One traced call, from its arguments to its result."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from fusejit.capture import Environment
from fusejit.capture.containers import ContainerCopies
from fusejit.ir import Source, current_source
from fusejit.tracing.results import Ending
from fusejit.tracing.trace import Trace, current, refuse
from fusejit.tree import LEAF, flatten

MAX_LEAVES = 10_000  # each is an input of its own, checked in every call
ALLOCATIONS_PER_COLLECTION = 200_000


class Arguments:
    """A call's arguments as leaves. Without keywords or containers, `structure` is None."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args = args
        self.kwargs = kwargs
        leaves, structure = flatten((args, kwargs), _is_none)
        is_flat = not kwargs and all(child is LEAF for child in structure.children[0].children)
        self.leaves: Sequence[Any] = leaves
        # What a plan is given. Where there are containers, it may have to change or return them.
        self.inputs: Sequence[Any] = leaves if is_flat else [*leaves, (args, kwargs)]
        self.tree = structure
        self.structure = None if is_flat else structure

    def names(self) -> list[str]:
        positional, named = self.tree.children
        roots = [*(f"argument {k}" for k in range(len(self.args))), *(f"argument {k}" for k in self.kwargs)]
        children = (*positional.children, *named.children)
        return [path for root, child in zip(roots, children, strict=True) for path in child.paths(root)]


def _is_none(item: Any) -> bool:
    return item is None


@contextmanager
def collecting_rarely() -> Iterator[None]:
    """At its usual pace, the cycle collector spends as long walking a large graph as fusejit does."""
    usual = gc.get_threshold()
    rare = (ALLOCATIONS_PER_COLLECTION, *usual[1:])
    if not 0 < usual[0] < rare[0]:  # turned off, or another trace has seen to it
        yield
        return
    try:
        gc.set_threshold(*rare)
        yield
    finally:
        if gc.get_threshold() == rare:
            gc.set_threshold(*usual)


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    """Make `trace` the current one. If the block raises, the surroundings are as they were before."""
    trace.environment = Environment(trace)
    token, line_token = current.set(trace), current_source.set(None)
    try:
        with collecting_rarely():
            yield
    except BaseException:
        trace.environment.rollback()
        raise
    finally:
        current_source.reset(line_token)
        current.reset(token)
        trace.close()


def trace_call(
    trace: Trace,
    function: Any,
    transform: Callable[[Any], Callable[..., Any]],
    arguments: Arguments,
    definition: Source | None,
    conclude: Callable[..., Ending] = Ending,
) -> Ending:
    """Run `transform(function)` on tracers, up to the point where its results are computed."""
    environment = trace.environment
    slots = [trace.recording.slot(item) for item in arguments.inputs]
    with trace.blaming(definition):
        if len(arguments.leaves) > MAX_LEAVES:
            raise refuse(
                f"the arguments hold over {MAX_LEAVES:,} separate values.", "Pass long lists as arrays."
            )
        stand_ins = []
        for slot, name in zip(slots, arguments.names(), strict=False):
            admitted = trace.inputs.admit(slot, name)
            stand_ins.append(environment.substitute(admitted) if admitted is slot.content else admitted)
        args, kwargs = copies = environment.structure(arguments.tree).unflatten(stand_ins)
        finish = environment.finish
        if arguments.structure is not None:
            finish = ContainerCopies(trace, slots[-1], arguments.structure, copies).finish
    result = transform(environment.substitute(function))(*args, **kwargs)
    trace.raise_if_failed()
    with trace.blaming(definition):
        return conclude(trace, *finish(result))
