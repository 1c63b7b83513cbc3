"""Calling unknown code: it sees every earlier write, gets real objects, and may change anything."""

from __future__ import annotations

import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping, MappingView, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit import tree
from fusejit.capture import objects
from fusejit.capture.cells import Cell
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Trust
from fusejit.capture.guards import NOWHERE, Link
from fusejit.capture.origins import Origin, is_native_function, origin_of
from fusejit.capture.results import Exporter, Recipe, holds_stand_ins
from fusejit.capture.writes import Tracked
from fusejit.errors import TraceError
from fusejit.plans.recording import content_of
from fusejit.plans.signature import is_device_array, is_foreign_array
from fusejit.tracing.atoms import identical_items, is_atom
from fusejit.tracing.guests import is_guest_array
from fusejit.tracing.host import traced_parts
from fusejit.tracing.layout import is_supported
from fusejit.tracing.libraries import library_of
from fusejit.tracing.locations import user_line
from fusejit.tracing.operand import Operand
from fusejit.tracing.reals import can_go_eager, go_eager, real_tree, to_keep, to_read
from fusejit.tracing.trace import Function, current, located, refuse
from fusejit.tracing.tracer import Tracer, wrap_concrete

LONGEST_COPIED = 1024  # a longer list or dict that unknown code gives back is used through a proxy


class Handover(Exporter):
    """Builds the real objects at once, and keeps them in step with their stand-ins from then on."""

    def without_recipe(self, thing: object, use: str) -> Recipe:
        environment = self.environment
        if not holds_stand_ins(environment, thing):
            return lambda leaves, built: thing
        if environment.trace.is_eager:
            environment.is_outlived = True
            return lambda leaves, built: thing
        if isinstance(thing, BaseException):  # on its way to an `__exit__`
            return lambda leaves, built: thing
        if isinstance(thing, MappingView):
            items = self.recipe(list(thing), use)  # type: ignore[call-overload]
            return lambda leaves, built: items(leaves, built)
        if isinstance(thing, Iterator):
            lent = _lent(environment, thing)
            environment.lent_iterators.add(lent)
            environment.is_outlived = True
            return lambda leaves, built: lent
        return super().without_recipe(thing, use)

    def real_leaves(self) -> list[object]:
        environment, trace = self.environment, self.environment.trace
        operands = [leaf for leaf in self.leaves if isinstance(leaf, Operand)]
        if trace.is_rehearsal:
            reals = [
                np.copy(x) if type(x) is np.ndarray else x for x in map(content_of, to_read(trace, operands))
            ]
        else:
            reals = to_keep(trace, operands)
        for operand, real in zip(operands, reals, strict=True):
            is_number = isinstance(operand, Tracer) and not operand.is_mutable and not trace.is_eager
            if is_number and trace.scopes.is_differentiated(operand.value):  # type: ignore[attr-defined]
                environment.numbers[id(real)] = Link(real, operand, NOWHERE)
                trace.memory.exposed.append(operand.value)  # type: ignore[attr-defined]
        remaining = iter(reals)
        return [next(remaining) if isinstance(leaf, Operand) else content_of(leaf) for leaf in self.leaves]

    def link(self, built: Mapping[int, object]) -> None:
        for number, real in built.items():
            stand_in: Any = self.recipes[number][0]
            if type(real) is types.CellType:
                cell = Cell(self.environment, real, stand_in, NOWHERE)
                cell.is_filled = True
                self.environment.twins.append((self.environment.links[number], [cell]))
            elif not issubclass(type(real), tuple):
                _link_twins(self.environment, real, stand_in)


def _link_twins(environment: Environment, real: object, stand_in: object) -> None:
    watchers: list[Tracked] = []
    if type(real) is types.FunctionType:
        environment.remember(real, stand_in, NOWHERE)
    else:
        watchers = objects.watch_copy(environment, real, stand_in, NOWHERE)
    if not hasattr(type(real), "__del__"):
        environment.twins.append((environment.seen[id(real)], watchers))


def _forget_lone_twins(environment: Environment) -> None:
    """Once one side has let go of its object, a loop should not go on paying to keep it in step."""
    alone = sys.getrefcount(Link(object(), None, NOWHERE).real) + 1  # a temporary link goes before the count
    pending, environment.twins = environment.twins[::-1], []
    while pending:  # outer objects come first, and release their parts
        link, watchers = pending.pop()
        if min(sys.getrefcount(link.real), sys.getrefcount(link.stand_in)) > alone + len(watchers):
            environment.twins.append((link, watchers))
            continue
        environment.seen.pop(id(link.real), None)
        del environment.links[id(link.stand_in)]
        environment.registry(Cell).pop(id(link.real), None)
        environment.registry(objects.Attributes).pop(id(link.stand_in), None)
        for number in list(map(id, watchers)):
            del environment.tracked[number]


def hand_over(environment: Environment, things: object, label: str, *, loses_gradient: bool = False) -> Any:
    """Make all the writes so far, and give the real objects that `things` stand for."""
    trace = environment.trace
    try:
        real = _hand_over(environment, things, label, loses_gradient)
    except TraceError as error:
        if trace.depth or trace.is_eager or not can_go_eager(trace):
            raise located(error) from None
        go_eager(trace, str(located(error)))
        real = _hand_over(environment, things, label, False)
    if not trace.is_rehearsal:
        for tracked in environment.tracked.values():
            tracked.mark()
        _forget_lone_twins(environment)
    return real


def _hand_over(environment: Environment, things: object, label: str, loses_gradient: bool) -> object:
    trace, exporter = environment.trace, Handover(environment)
    reason = f"it uses {label} ({user_line()}), whose state cannot be guarded"
    environment.check_runs_once(reason)
    exporter.recipe(things, f"hands {label}")
    given = (
        [part.value for leaf in exporter.leaves for part in traced_parts(leaf)] if trace.scopes.open else []
    )
    writes = [] if trace.is_rehearsal else environment.writes()
    deliver, environment.delivered = (
        exporter.delivery(things, writes, ""),
        environment.delivered + len(writes),
    )
    del writes
    if not trace.is_eager and any(map(is_guest_array, exporter.leaves)):
        raise refuse(f"another library's array is handed to {label}, or stored where that can see it.")
    for leaf in () if trace.is_eager else exporter.leaves:
        if isinstance(leaf, Tracer):
            leaf.storage.check_is_original()
    if loses_gradient:
        trace.scopes.leak(given, f"is handed to {label}, which has no gradient")
    del given
    environment.commit(reason)
    leaves, built = exporter.real_leaves(), dict[int, object]()
    if not (trace.is_rehearsal or trace.is_eager):
        trace.evaluator.publish()
    real = deliver(leaves, built)
    if not trace.is_rehearsal:
        exporter.link(built)
    return real


@contextmanager
def outside(environment: Environment) -> Iterator[None]:
    """For the code that has been handed real objects. Jitted functions that it calls run by themselves."""
    token = current.set(None)
    try:
        yield
    finally:
        current.reset(token)
        if not environment.trace.is_rehearsal:
            environment.refresh()


def call_unknown(
    environment: Environment,
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    label: str,
    *,
    loses_gradient: bool = True,
) -> object:
    """`function` is real."""
    things = (*args,), (*kwargs.values(),)
    positional, named = hand_over(environment, things, label, loses_gradient=loses_gradient)
    with outside(environment):
        result = function(*positional, **dict(zip(kwargs, named, strict=True)))
    return adopt(environment, result, f"{label}()" if len(label) < 80 else label)


def _lent(environment: Environment, iterator: Iterator[object]) -> Iterator[object]:
    """An iterator of the trace's, for unknown code. Each step goes back into the trace."""
    trace, thread = environment.trace, threading.get_ident()
    while trace.is_open and not trace.is_eager:
        if threading.get_ident() != thread:
            raise TraceError(
                "an iterator over traced values is used in another thread, which cannot be traced."
            )
        token = current.set(trace)
        try:
            environment.refresh()
            items = [item for _, item in zip(range(1), iterator, strict=False)]
            items = hand_over(environment, (*items,), "an iterator")
        finally:
            current.reset(token)
        if not items:
            return
        yield items[0]
    for item in iterator:
        yield real_tree(item)


def adopt(environment: Environment, result: Any, label: str) -> object:
    """The stand-in of something that unknown code has given back."""
    kind, trace = type(result), environment.trace
    if environment.is_inside(result):
        return result
    if (kind is tuple or tree.is_named_tuple(kind)) and origin_of(kind) is not Origin.USER:
        items = [adopt(environment, item, label) for item in result]
        return result if is_atom(result) and identical_items(items, result) else tuple.__new__(kind, items)
    if kind in (list, dict) and id(result) not in environment.seen and len(result) <= LONGEST_COPIED:
        return _adopt_container(environment, result, label)
    is_array = (kind is np.ndarray and is_supported(result.dtype)) or is_device_array(result)
    if is_array and trace.on_device and kind is np.ndarray and not trace.is_eager:
        tracer = wrap_concrete(result)
        tracer.storage.lend_for_good()
        return tracer
    is_array = is_array or bool(trace.session and (owner := library_of(result)) and owner.is_captured)
    is_code = issubclass(kind, type | types.ModuleType | types.FunctionType | np.ufunc | BaseException)
    is_code = is_code or (
        is_native_function(result) and isinstance(getattr(result, "__self__", None), types.ModuleType)
    )
    is_known = id(result) in environment.seen or origin_of(result) is Origin.USER
    if is_atom(result) or is_array or is_code or is_known:
        return environment.reread(result)
    if trace.is_eager and (kind is np.ndarray or is_foreign_array(result)):
        return result
    return environment.proxy(result, Trust.NONE, label)


def _adopt_container(environment: Environment, real: Any, label: str) -> object:
    if (peeked := environment.unpinned.get(id(real))) is not None:
        return environment.read(real, peeked)
    copy = environment.remember(real, type(real)(), NOWHERE)
    convert: Callable[[object], object] = lambda part: adopt(environment, part, label)
    if type(real) is list:
        copy.extend(map(convert, real))
    else:
        copy.update((convert(key), convert(value)) for key, value in real.items())
    del environment.links[id(copy)]
    _link_twins(environment, real, copy)
    for watcher in environment.twins[-1][1]:
        watcher.mark()
    return copy
