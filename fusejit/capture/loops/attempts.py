"""Tracing a loop's body once for all of its steps."""

from __future__ import annotations

import functools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.capture.loops.iterations import Iteration
from fusejit.capture.loops.junctions import Edge, Junction, is_same, settle
from fusejit.capture.loops.permutations import Permutation
from fusejit.capture.loops.state import Entry, Snapshot, State
from fusejit.capture.loops.steps import Turn
from fusejit.expansion.windows import Window
from fusejit.ir import Source, Value, mark
from fusejit.nests.ranges import MOST_STEPS
from fusejit.nests.routine import Places, leaves_of
from fusejit.nests.scalars import integer
from fusejit.nests.statements import UNKNOWN_TRIPS, For
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder, Windowed, flag
from fusejit.rolling.holders import (
    UNSET,
    ArrayHolder,
    Form,
    Holder,
    is_array,
    is_pack,
    joined,
    parts_of_pack,
    variable_form,
)
from fusejit.rolling.lists import Regrow
from fusejit.rolling.mixed import UNBOUND, Mixed, number_type
from fusejit.rolling.transfers import Sharers, Transfer, link
from fusejit.rolling.truth import truth_value
from fusejit.tracing.conversion import value_of, varies
from fusejit.tracing.lenses import Picked
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

MOST_TRACES = 10  # of one body, until the types of what it carries have settled
VERY_MANY_STEPS = 1 << 24
BOOL = np.dtype(bool)
ArrayName = tuple[Entry, int]  # it lasts from one trace of a body to the next, as its holder does not


class LoopSite(NamedTuple):
    source: Source
    live: Sequence[str]
    assigned: Sequence[str]  # those of the live variables that the body binds
    spent: Sequence[str]  # those of these that nothing reads after the loop
    test: str | None  # the variable that holds the test of a `while`


class Rewind:
    """Takes a nest back to this moment. An array that has been given a variable since then keeps it."""

    def __init__(self, nest: NestBuilder) -> None:
        self.nest, self.spot, self.marker = nest, nest.here, nest.flush()
        self.counts = nest.edges, len(nest.spoiled), len(nest.conflicts)
        self.times = dict(nest.last_read), dict(nest.last_write)

    def __call__(self) -> None:
        nest, block = self.nest, self.spot.block
        nest.move(self.spot)
        start = block.index(self.marker) + 1
        block[start:] = [each for each in block[start:] if each in nest.fillings]
        nest.edges, spoiled, conflicts = self.counts
        del nest.spoiled[spoiled:], nest.conflicts[conflicts:]
        nest.last_read, nest.last_write = map(dict, self.times)
        for storage in nest.births:
            storage.reads.clear()


class RolledLoop:
    """`turns` traces the steps from number `first` on. After it, `holders` have what the loop leaves."""

    def __init__(
        self, nest: NestBuilder, site: LoopSite, state: State, iteration: Iteration | None, first: int
    ) -> None:
        self.nest, self.site, self.state, self.iteration, self.first = nest, site, state, iteration, first
        self.entry, self.since = state.snapshot(), mark()
        self.forms: dict[Entry, Form] = {}
        self.holders: dict[Entry, Holder] = {}
        # What each array may share memory with when a step begins.
        self.shared: dict[ArrayName, set[ArrayName | Storage]] = {}
        self.operations = 0  # in one step

    def is_fixed(self, entry: Entry, item: object) -> bool:
        """An older array that the loop only hands out, as by `return`, stays itself."""
        is_unset = self.state.value(self.entry, entry) is UNSET
        return (
            is_unset
            and type(item) is Tracer
            and item.is_mutable
            and item.storage.born < self.since
            and not any(isinstance(x, Picked | Windowed) for x in item.lenses)
        )

    def count(self) -> tuple[Value, int]:
        """How many steps there are at most, and an estimate of that."""
        if self.iteration is None:
            test = truth_value(
                self.nest, self.state.value(self.entry, self.state.variables[str(self.site.test)])
            )
            return ops.where(
                flag(test) if isinstance(test, bool) else test, integer(MOST_STEPS), 0
            ), UNKNOWN_TRIPS
        count = self.iteration.count
        value = value_of(count, INDEX)
        value = ops.ufuncs.maximum(value - self.first, 0) if self.first else value
        most = self.nest.ranges.of(value)[1]
        if type(count) is not Tracer:
            # The guard on this is the only one that a new count meets. A very long loop needs checkpoints.
            unknown = UNKNOWN_TRIPS if type(count) is int or count < VERY_MANY_STEPS else 16 * VERY_MANY_STEPS
            return value, max(count - self.first, 1) if type(count) is int else unknown
        return value, most // 2 + 1 if most < 1 << 40 else 16

    def turns(self) -> Iterator[Turn]:
        nest, state, rolling = self.nest, self.state, self.nest.trace.rolling
        named = {state.variables[name]: name for name in self.site.assigned}
        self.forms = {
            entry: variable_form(nest, state.value(self.entry, entry))
            for entry in named
            if _can_hold(state.value(self.entry, entry))
        }
        key = self.site.source, tuple((named[entry], form) for entry, form in self.forms.items())
        self.forms |= {state.variables[name]: form for name, form in rolling.forms.get(key, {}).items()}
        for _ in range(MOST_TRACES):
            rewind = Rewind(nest)
            try:
                if (yield from self._trace()):
                    rolling.forms[key] = {
                        named[e]: form
                        for e, form in self.forms.items()
                        if e in named and state.value(self.entry, e) is not UNSET
                    }
                    return
            except Regrow as regrow:
                if regrow.list.depth != len(rewind.spot.loops):
                    raise
                rewind()
                state.restore(self.entry)
                regrow.list.grow_into(regrow.form, regrow.more)
                self.entry = state.snapshot()
                continue
            rewind()
            state.restore(self.entry)
        raise refuse("the types or the sizes of the loop's variables keep changing.")

    def _trace(self) -> Generator[Turn, None, bool]:
        """False if the body must be traced again."""
        nest, state, outside = self.nest, self.state, self.nest.here
        holders = self.holders = {entry: Holder(form) for entry, form in self.forms.items()}
        count, trips = self.count()
        parts = [] if self.iteration is None else list(self.iteration.everything())
        for part in parts:
            part.before()
        entering = self._transfer(self.entry, lambda storage: False)
        self.sharers: Sharers = {}
        entering.add_sharers(self.sharers, lambda storage: True)
        entering.emit()
        self.permutation = Permutation(nest, holders, functools.partial(state.value, self.entry))
        stop = Window.fresh((), BOOL)
        nest.store(stop, flag(False))
        loop = self.loop = For(Value((), INDEX), count, [], trips, source=self.site.source)
        nest.emit(loop)
        nest.enter(loop, loop.body, outside)
        nest.ranges.count(loop.index, count)
        nest.counts[loop] = None if self.iteration is None else self.iteration.count
        operations = nest.trace.operations
        for entry, holder in holders.items():
            entry.owner.set(entry.key, holder.load(nest))
        self._link()
        self.permutation.begin_step()
        start, junction = state.snapshot(), Junction(nest, state)
        packs = [(x, parts_of_pack(x)) for entry in holders if is_pack(x := state.value(start, entry))]
        index = wrap(loop.index + self.first if self.first else loop.index, Kind.PYTHON)
        turn = Turn(None if self.iteration is None else self.iteration.item(index), catches=True)
        turn.junctions = junction, junction
        yield turn
        ending = turn.take_ending()
        if isinstance(ending, Exception) and nest.here.block is loop.body:
            raise ending
        settle(nest, ending, junction)
        nest.edges -= len(junction.edges)
        self.operations, self.edges = nest.trace.operations - operations, junction.edges
        if state.has_lost_track or any(
            not all(map(is_same, parts_of_pack(x), parts)) or len(parts_of_pack(x)) != len(parts)
            for x, parts in packs
        ):
            raise refuse("the loop changes an object that cannot be followed.")
        self.changed = list(
            dict.fromkeys(entry for edge in self.edges for entry in state.changed(start, edge.snapshot))
        )
        if self._widen() or self._end_steps(stop):
            return False
        nest.move(outside)
        for part in parts:
            part.after()
        return True

    def _transfer(self, snapshot: Snapshot, is_own: Callable[[Storage], bool]) -> Transfer:
        items = {holder: self.state.value(snapshot, entry) for entry, holder in self.holders.items()}
        return Transfer(self.nest, items, self.state.values(snapshot, self.holders), is_own)

    def _array_holders(self) -> dict[ArrayHolder, ArrayName]:
        return {
            each.array: (entry, k)
            for entry, holder in self.holders.items()
            for k, each in enumerate(holder.everything())
            if each.array is not None
        }

    def _link(self) -> None:
        by_name = {name: holder for holder, name in self._array_holders().items()}
        for name, others in self.shared.items():
            self.sharers.setdefault(by_name[name], {}).update(
                {x if isinstance(x, Storage) else by_name[x]: None for x in others}
            )
        link(self.sharers)

    def _widen(self) -> bool:
        """Make room for all that a step leaves. True if the body must then be traced again."""
        state, before = self.state, dict(self.forms)
        sources = {id(source) for source in (self.iteration.sources if self.iteration else ())}
        for entry in self.changed:
            if any(id(x) in sources for x in vars(entry.owner).values()):
                raise refuse("the loop changes the list that it goes through.")
            if entry.owner not in state.dead:
                items = [
                    state.value(snapshot, entry)
                    for snapshot in (self.entry, *[e.snapshot for e in self.edges])
                ]
                if any(type(x) in (list, dict) and id(x) in state.seen for x in items[1:]):
                    raise refuse("a variable holds one of several lists or dicts, which cannot be compiled.")
                is_fixed = functools.partial(self.is_fixed, entry)
                self.forms[entry] = joined(
                    [self.forms.get(entry, ()), *[variable_form(self.nest, x, is_fixed) for x in items]]
                )
        return self.forms != before

    def _end_steps(self, stop: Window) -> bool:
        """True if arrays turn out to be shared, so that the body must be traced again."""
        nest, names, known = self.nest, self._array_holders(), sum(map(len, self.shared.values()))
        is_older: Callable[[Storage], bool] = lambda storage: storage.born < self.since
        for edge in self.edges:
            nest.move(edge.spot)
            transfer, sharers = (
                self._transfer(edge.snapshot, lambda storage: not is_older(storage)),
                Sharers(),
            )
            transfer.add_sharers(sharers, is_older)
            for holder, others in sharers.items():
                new = {
                    x if isinstance(x, Storage) else names[x]
                    for x in others
                    if x not in self.sharers.get(holder, ())
                }
                self.shared.setdefault(names[holder], set()).update(new)
            self.permutation.end_step(functools.partial(self.state.value, edge.snapshot))
            transfer.emit()
            ends = self._ends(edge)
            if ends is not False:
                self.loop.stop = stop.variable
                nest.store(stop, flag(True) if ends is True else ends)
        return known != sum(map(len, self.shared.values()))

    def _ends(self, edge: Edge) -> Value | bool:
        if edge.is_break or self.site.test is None:
            return edge.is_break
        test = truth_value(self.nest, self.state.value(edge.snapshot, self.state.variables[self.site.test]))
        return not test if isinstance(test, bool) else ~test

    def is_data_bound(self) -> bool:
        """Whether the test of a `while` reads more than Python's own numbers."""
        places = Places(self.loop.body)
        ends = [x for each in places.number if self.loop.stop in each.writes for x in each.operands]
        counters = {
            h.payload.variable
            for e, h in self.holders.items()
            if h.payload and not varies(self.state.value(self.entry, e))
        }
        return any(
            not counters.issuperset(places.maker[x].reads) for x in leaves_of(ends) if x in places.maker
        )

    def lasting(self) -> dict[Entry, Holder]:
        spent = {self.state.variables[name] for name in self.site.spent} - self.permutation.permuted
        return {entry: holder for entry, holder in self.holders.items() if entry not in spent}

    def maybe_inputs(self) -> list[ArrayHolder]:
        """The lasting variables that may end up as names for an argument's memory."""
        entries = self.lasting().keys() - self.permutation.permuted
        return [
            holder
            for holder, (entry, _) in self._array_holders().items()
            if entry in entries and not self.nest.trace.scopes.open[:-1]
            if any(
                isinstance(x, Storage) and (x.input or x.copies_input) for x in self.sharers.get(holder, ())
            )
        ]

    def possible(self, entry: Entry, runs: bool) -> Form | None:
        """The types that the variable may have after the loop. `runs`: there is at least one step."""
        if not runs:
            return None
        is_fixed = functools.partial(self.is_fixed, entry)
        return joined(
            [
                variable_form(self.nest, self.state.value(edge.snapshot, entry), is_fixed)
                for edge in self.edges
            ]
        )

    def leave(self, values: dict[Entry, object]) -> None:
        self.state.restore(self.entry)
        self._link()
        for entry in (*self.changed, *values):
            entry.owner.set(entry.key, values.get(entry, UNBOUND))


def _can_hold(item: object) -> bool:
    return item is UNSET or type(item) is Mixed or is_array(item) or number_type(item) is not None
