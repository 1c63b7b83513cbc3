"""Where the ways through a branch meet again, inside a nest."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fusejit.capture.loops.state import Entry, Snapshot, State
from fusejit.capture.loops.steps import DeadEnd, Jump, Turn
from fusejit.errors import TraceError
from fusejit.expansion.windows import Window, WindowWrite
from fusejit.ir import Value, mark
from fusejit.nests.statements import If
from fusejit.plans.interrupts import is_interrupt
from fusejit.rolling.builder import NestBuilder, Spot, flag
from fusejit.rolling.holders import Form, Holder, is_pack, joined, variable_form
from fusejit.rolling.mixed import UNBOUND
from fusejit.rolling.transfers import Sharers, Transfer, link
from fusejit.tracing.atoms import is_atom, same
from fusejit.tracing.trace import refuse


class Edge(NamedTuple):
    spot: Spot
    snapshot: Snapshot
    value: object
    is_break: bool


def is_same(a: object, b: object) -> bool:
    return a is b or (is_atom(a) and same(a, b))


class Junction:
    def __init__(self, nest: NestBuilder, state: State) -> None:
        self.nest, self.state, self.spot, self.since = nest, state, nest.here, mark()
        self.start, self.waiting = nest.flush(), nest.edges
        self.edges: list[Edge] = []

    def arrive(self, value: object = None, *, is_break: bool = False) -> None:
        self.nest.edges += 1
        self.edges.append(Edge(self.nest.here, self.state.snapshot(), value, is_break))

    def checked_form(self, item: object) -> Form:
        """A list or dict is held item by item, which would part it from any other name for it."""
        if is_pack(item) and not isinstance(item, tuple) and id(item) in self.state.seen:
            raise refuse("a variable holds one of several lists or dicts, which cannot be compiled.")
        return variable_form(self.nest, item)

    def close(self) -> object:
        """Go on from where the ways meet, with the value that they have brought."""
        nest, state, edges = self.nest, self.state, self.edges
        nest.edges -= len(edges)
        if not edges:
            raise DeadEnd
        first, *others = edges
        if not others:
            state.restore(first.snapshot)
            nest.move(first.spot)
            return first.value
        entries = dict.fromkeys(
            entry for edge in others for entry in state.changed(first.snapshot, edge.snapshot)
        )
        columns: dict[Entry | None, list[object]] = {
            entry: [state.value(edge.snapshot, entry) for edge in edges]
            for entry in entries
            if entry.owner not in state.dead
        }
        columns[None] = [edge.value for edge in edges]
        holders = {
            key: Holder(joined([self.checked_form(item) for item in items]))
            for key, items in columns.items()
            if not all(is_same(item, items[0]) for item in items)
        }
        goes_on = Window.fresh((), np.dtype(bool)) if nest.edges > self.waiting else None
        sharers: Sharers = {}
        for k, edge in enumerate(edges):
            nest.move(edge.spot)
            staying = state.values(edge.snapshot, [key for key in holders if key is not None])
            items = {holder: columns[key][k] for key, holder in holders.items()}
            transfer = Transfer(nest, items, staying, lambda storage: storage.born > self.since)
            transfer.add_sharers(sharers, lambda storage: storage.born < self.since)
            transfer.emit()
            if goes_on is not None:
                nest.store(goes_on, flag(True))
        nest.move(self.spot)
        if goes_on is not None:  # the ways that lead elsewhere must pass by what follows
            self.spot.block.insert(self.spot.block.index(self.start), WindowWrite(goes_on, flag(False)))
            rest = If(nest.load(goes_on))
            nest.emit(rest)
            nest.enter(rest, rest.then, self.spot)
        state.restore(first.snapshot)
        merged = {key: holder.load(nest) for key, holder in holders.items()}
        link(sharers)
        for entry in entries:
            if entry in merged or entry.owner in state.dead:
                entry.owner.set(entry.key, merged.get(entry, UNBOUND))
        return merged.get(None, first.value)


def settle(nest: NestBuilder, ending: BaseException | None, own: Junction, value: object = None) -> None:
    """Take a way that may or may not be run, and that has come to `ending`, to its junction."""
    if ending is None:
        own.arrive(value)
    elif isinstance(ending, Jump):
        ending.target.junctions[ending.is_break].arrive(ending.value, is_break=ending.is_break)
    elif isinstance(ending, Exception) and not isinstance(ending, TraceError) and not is_interrupt(ending):
        if nest.trace.error is not None:
            raise ending
        nest.doubt(flag(False), f"tracing raised {type(ending).__name__}: {ending}")
    elif not isinstance(ending, DeadEnd):
        raise ending


def sides(nest: NestBuilder, condition: Value, state: State) -> Iterator[Turn]:
    """Both sides of an `if`. The last turn's `result` is that of the whole."""
    branch, junction, before = If(condition), Junction(nest, state), state.snapshot()
    nest.emit(branch)
    for truth, block in ((True, branch.then), (False, branch.otherwise)):
        state.restore(before)
        nest.enter(branch, block, junction.spot)
        yield (turn := Turn(truth=truth, catches=True))
        settle(nest, turn.take_ending(), junction, turn.result)
    if state.has_lost_track:
        raise refuse("a branch inside a loop changes an object that cannot be followed.")
    turn.result = junction.close()


def chosen(
    nest: NestBuilder, condition: Value, state: State, then: Callable[[], Any], otherwise: Callable[[], Any]
) -> object:
    for turn in sides(nest, condition, state):
        with turn:
            turn.result = then() if turn.truth else otherwise()
    return turn.result


def whole_call(nest: NestBuilder, state: State) -> Iterator[Turn]:
    """A function that may return from several ways."""
    turn, junction = Turn(catches=True), Junction(nest, state)
    turn.junctions = junction, None
    yield turn
    ending = turn.take_ending()
    if not junction.edges and not isinstance(ending, Jump) and ending is not None:
        raise ending
    settle(nest, ending, junction)
    turn.result = junction.close()
