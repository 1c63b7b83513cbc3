"""The nest that is being traced: where the next statement goes, and which variable holds each array."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.expansion.placement import is_small
from fusejit.expansion.windows import RAGGED, Effect, Extent, Interval, Window, WindowRead, WindowWrite
from fusejit.ir import Value, mark
from fusejit.nests.ranges import Ranges, exact_bounds, limits
from fusejit.nests.statements import Assert, Block, For, Statement
from fusejit.ops.sources import INDEX
from fusejit.rolling.views import seen_through
from fusejit.tracing.lenses import Lens, written
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.nesting import Doubt
from fusejit.tracing.scopes import Check, Stretch
from fusejit.tracing.storage import SHARED, Storage
from fusejit.tracing.trace import Trace, active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer


@dataclass(eq=False)
class Spot:
    """A block, and the statement that holds it."""

    block: Block
    parent: Spot | None = None
    owner: Statement | None = None
    since: int = field(default_factory=mark)

    def outwards(self) -> Iterator[Spot]:
        spot: Spot | None = self
        while spot is not None:
            yield spot
            spot = spot.parent

    @property
    def loops(self) -> list[Spot]:
        """The bodies around it, innermost first."""
        return [spot for spot in self.outwards() if isinstance(spot.owner, For)]


@dataclass(frozen=True, eq=False)
class Windowed(Lens):
    """A view whose start only the running loop knows."""

    window: Window

    def read(self, parent: Value) -> Value:
        raise refuse("a slice from inside a loop is used outside it.")


@dataclass
class LowBits:
    """Python integers of which the nest may hold only the low 64 bits; see `wide_integers`."""

    checks: dict[Storage, frozenset[Assert]] = field(default_factory=dict)  # if these pass, it has them all
    unsigned: set[Storage] = field(default_factory=set)  # they have no more, but the top one is no sign
    unneeded: set[Statement] = field(default_factory=set)


class EmittingChecks(list[Check]):
    """A nest's checks are statements."""

    def __init__(self, emit: Callable[[Check], None]) -> None:
        self.append = emit  # type: ignore[method-assign]


class NestBuilder:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.root = self.here = Spot([])
        self.flushed = mark()
        self.stretch = Stretch("a loop", conditional=True, differentiated=False)
        self.stretch.seals, self.stretch.entry = False, ops.const(True, bool)
        self.stretch.checks = EmittingChecks(self.add_check)
        self.ranges, self.low_bits = Ranges(), LowBits()
        self.births: dict[Storage, Spot] = {}
        self.homes: dict[Storage, Window] = {}
        self.extents: dict[Storage, tuple[Extent, ...]] = {}  # of those whose lengths vary
        self.errors: dict[tuple[type, str], Callable[[], Exception]] = {}  # a status is a place here, from 1
        self.assumed: list[Value] = []
        self.edges = 0  # how many ways are waiting for a junction
        self.last_read: dict[Storage, int] = {}
        self.last_write: dict[Storage, int] = {}
        # Arrays that were copied where Python would have shared them, and have since come to differ.
        self.spoiled: list[Storage] = []
        self.conflicts: list[Storage] = []
        self.fillings: set[Statement] = set()  # the writes that `home` has put in
        self.counts: dict[For, Any] = {}  # as the function holds them
        self.generator: Any = None
        self.has_letters = False
        self.loads: dict[Value, tuple[Window, int]] = {}
        self.sources: dict[Value, tuple[Storage, Sequence[Lens]]] = {}
        self.epoch = 0  # within one, memory does not change
        self.stands_for_input: dict[Storage, Value] = {}  # whether a variable's array is, in Python, an input

    @property
    def is_innermost(self) -> bool:
        """False inside a `scan` or a gradient that the loop's body has started."""
        return self.trace.scopes.open[-1] is self.stretch

    def flush(self) -> Statement:
        interval = Interval(range(self.flushed, now := mark()))
        self.here.block.append(interval)
        self.flushed = now
        return interval

    def emit(self, statement: Statement) -> None:
        self.flush()
        self.here.block.append(statement)

    def move(self, spot: Spot) -> None:
        self.flush()
        self.here, self.epoch = spot, self.epoch + 1

    def enter(self, owner: Statement, block: Block, parent: Spot) -> Spot:
        self.move(Spot(block, parent, owner))
        return self.here

    def load(self, window: Window) -> Value:
        result = Value(window.shape, window.dtype)
        self.emit(WindowRead(result, window))
        self.loads[result] = window, self.epoch
        return result

    def reading_of(self, value: Value) -> tuple[object, Sequence[Value]] | None:
        if value not in self.loads:
            return None
        window, epoch = self.loads[value]
        numbers = [
            x if isinstance(x, int) else None for x in (window.offset, *window.extents, *window.strides)
        ]
        return (window.variable, window.dtype, epoch, numbers), window.values()

    def store(self, window: Window, value: Value) -> None:
        if self.assumed:
            raise refuse("a number whose type varies is written where its type matters.")
        self.emit(WindowWrite(window, value))
        self.epoch += 1

    def require(self, ok: Value, make_error: Callable[[], Exception], *, guards: bool = True) -> None:
        if self.ranges.truth(ok):
            return
        error = make_error()
        key = type(error), str(error)
        self.errors.setdefault(key, make_error)
        for condition in self.assumed:
            ok = ok | ~condition
        self.emit(Assert(ok, list(self.errors).index(key) + 1, guards))

    def doubt(self, ok: Value, cause: str, kind: type[Doubt] = Doubt) -> None:
        self.require(ok, functools.partial(kind, describe_problem(user_line(), cause)))

    def add_check(self, check: Check) -> None:
        if any(RAGGED in x.shape for y in check.ok.operands for x in (y, *y.operands)):
            raise refuse("this operation cannot be checked on a slice whose length changes.")
        if check.make_error is None:
            self.emit(Effect(check.ok))
        else:
            self.require(check.ok, check.make_error, guards=isinstance(check.make_error(), IndexError))

    @contextmanager
    def assuming(self, condition: Value) -> Iterator[None]:
        self.assumed.append(condition)
        try:
            yield
        finally:
            self.assumed.pop()

    def adopt(self, storage: Storage) -> None:
        self.births[storage] = self.here

    def birth(self, storage: Storage) -> Spot:
        return self.root if storage.input is not None else self.births.get(storage, self.root)

    def is_input(self, storage: Storage) -> Value:
        return self.stands_for_input.get(storage, flag(storage.input is not None or storage.copies_input))

    def is_current(self, storage: Storage) -> bool:
        return self.birth(storage) is self.here and storage not in self.homes

    def is_from_this_step(self, storage: Storage) -> bool:
        """Whether no write that is traced later can come before this moment."""
        return storage not in self.homes and self.birth(storage).loops[:1] == self.here.loops[:1]

    def home(self, storage: Storage) -> Window:
        """The variable that holds the storage from now on. It is filled where the storage was made."""
        if storage not in self.homes:
            birth, value = self.birth(storage), storage.value
            window = self.homes[storage] = Window.fresh(self.extents.get(storage, value.shape), value.dtype)
            path = list(self.here.outwards())
            if birth not in path:
                raise refuse("an array that was made in a branch is used after it.")
            if birth is self.here:
                self.flush()
            owner = path[path.index(birth) - 1].owner if birth is not self.here else None
            position = len(birth.block) if owner is None else birth.block.index(owner)
            # One write, though of nothing, tells where the variable's life begins.
            is_blank = ops.is_unset(value) and value.size > 0
            start = window._replace(extents=(), strides=())
            filling = (
                WindowWrite(start, ops.const(0, value.dtype)) if is_blank else WindowWrite(window, value)
            )
            birth.block.insert(position, filling)
            self.fillings.add(filling)
        return self.homes[storage]

    def housed(self, window: Window) -> Storage:
        """A new storage over a variable that holds something already."""
        storage = self.trace.memory.new(Value(window.shape, window.dtype))
        self.homes[storage] = window
        return storage

    def window_of(self, tracer: Tracer) -> tuple[Window, Sequence[Lens]]:
        """As far through the lenses as strides can go, and the lenses that are left."""
        window = self.home(tracer.storage)
        for k, lens in enumerate(tracer.lenses):
            if isinstance(lens, Windowed):
                window = lens.window
            elif self.is_innermost and (narrower := seen_through(window, lens)) is not None:
                window = narrower
            else:
                return window, tracer.lenses[k:]
        return window, ()

    def note_read(self, storage: Storage) -> None:
        if storage.is_spoiled:
            raise refuse(SHARED)
        self.last_read[storage] = mark()
        if storage in self.spoiled:
            self.conflicts.append(storage)

    def note_write(self, storage: Storage) -> None:
        self.last_write[storage] = mark()
        for twin in storage.twins or ():
            self.spoiled.append(twin)
            if twin.input is not None or self.repeats(twin, self.last_read):
                self.conflicts.append(twin)

    def repeats(self, storage: Storage, times: dict[Storage, int]) -> bool:
        """Whether the use at that time will come again, in a later step of a loop that is open."""
        around = self.birth(storage).loops
        return any(times.get(storage, 0) > loop.since for loop in self.here.loops if loop not in around)

    def read(self, tracer: Tracer) -> Value | None:
        if tracer.kind is not Kind.ARRAY:
            self.low_bits.unneeded.difference_update(self.low_bits.checks.get(tracer.storage, ()))
            return None
        self.note_read(tracer.storage)
        if self.is_from_this_step(tracer.storage):
            return None
        window, lenses = self.window_of(tracer)
        value = self.load(window)
        for lens in lenses:
            value = lens.read(value)
        self.sources[value] = tracer.storage, tracer.lenses
        return value

    def write(self, tracer: Tracer, value: Value) -> None:
        storage = tracer.storage
        if storage.is_on_loan():
            raise refuse("a loop writes to an array that untraced code also holds.")
        self.note_write(storage)
        if self.is_current(storage):
            whole = storage.value
            if not self.is_innermost or (
                not tracer.is_picked and (is_small(whole) or whole.size == tracer.size)
            ):
                storage.replace(written(whole, tracer.lenses, value))
                return
        if not self.is_innermost:
            raise refuse(f"{self.trace.scopes.open[-1].name} writes to an array of the loop around it.")
        window, lenses = self.window_of(tracer)
        self.store(window, written(self.load(window), lenses, value) if lenses else value)

    def position(self, index: Value, extent: Any, message: str, *, is_signed: bool) -> Value:
        """A checked index, counted from the start. `extent` is an integer or a value."""
        if not self.is_innermost:
            self.trace.require((index >= -extent * is_signed) & (index < extent), lambda: IndexError(message))
            return ops.clamp_index(index, extent)
        for ok in (index < extent, index >= (-extent if is_signed else 0)):
            self.require(ok, lambda: IndexError(message))
        is_negative = index < 0
        if not is_signed or (truth := self.ranges.truth(is_negative)) is False:
            return index
        return index + extent if truth else ops.where(is_negative, index + extent, index)

    def word(self, tracer: Tracer) -> Value | None:
        is_unsigned = tracer.storage in self.low_bits.unsigned
        return ops.cast(tracer.storage.value, np.uint64) if is_unsigned else None

    def may_wrap(self, name: str, *operands: Value) -> bool:
        bounds, (least, greatest) = exact_bounds(name, *map(self.ranges.of, operands)), limits(INDEX)
        return bounds is None or bounds[0] < least or bounds[1] > greatest


def open_nest() -> NestBuilder:
    nest = active_trace().memory.nest
    if not isinstance(nest, NestBuilder):
        raise refuse("a value from inside a loop is used outside it.")
    return nest


def flag(truth: bool) -> Value:
    return ops.const(truth, np.bool_)
