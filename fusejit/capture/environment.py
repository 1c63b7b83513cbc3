"""What a trace knows of the objects around it: their stand-ins, their guards, and the writes to them."""

from __future__ import annotations

import abc
import types
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from fusejit.capture.foreign import Proxied, Trust, is_foreign, proxy, real_of
from fusejit.capture.generators import Generators
from fusejit.capture.guards import NOWHERE, Guards, Link, Place
from fusejit.capture.history import NumberHistory
from fusejit.capture.origins import inherits_from_object, name_of
from fusejit.capture.writes import Tracked, Write
from fusejit.ir import Value
from fusejit.plans.recording import Slot
from fusejit.plans.signature import Identical
from fusejit.plans.steps import Holds
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import is_traced
from fusejit.tracing.trace import Function, Trace, refuse
from fusejit.tree import Structure

T = TypeVar("T")


class Globals(dict[str, object]):
    """Those of a function's copy."""

    real: dict[str, object]


class Environment(abc.ABC):
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.conditions = Guards()
        self.generators = Generators()
        self.seen: dict[int, Link] = {}  # by the real object's id
        self.links: dict[int, Link] = {}  # by the stand-in's id
        self.tracked: dict[int, Tracked] = {}
        self.unpinned: dict[int, Place] = {}  # mutable objects that others could replace, by their ids
        self.twins: list[tuple[Link, list[Tracked]]] = []  # objects that one side made and the other copied
        self.numbers: dict[int, Link] = {}  # float arguments, and differentiated ones that were handed out
        self.finalised: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.survivors: list[object] = []  # made by traced code, and replaced by real objects that outlive it
        self.captured: weakref.WeakSet[Value] = weakref.WeakSet()  # the outside arrays
        self.made: dict[int, object] = {}  # the objects that pure calls have given back
        self.lent_iterators: weakref.WeakSet[Iterator[object]] = weakref.WeakSet()
        self.history: NumberHistory | None = None
        self.reads_numbers = self.compares_identities = self.lists_attributes = self.catches_errors = False
        self.is_outlived = False  # outside code holds stand-ins, in a generator for one
        self.reads_error_settings = False
        # Calls of libraries whose source is not to be followed, and one more with its cause.
        self.hosted_calls: frozenset[Hashable] = frozenset()
        self.given_up: tuple[Hashable, str] | None = None
        self.arrivals = 0  # of objects that unknown code has put in places
        self.delivered = 0  # writes that were made for unknown code to see
        self.argument_kinds: set[type] = set()
        self.varying_numbers: list[Hashable] = []  # their addresses
        self.repeated: list[str] = []
        self.unrewritten: list[types.FunctionType] = []  # copies whose branches matter only inside a loop
        self._registries: defaultdict[type, dict[int, object]] = defaultdict(dict)

    @abc.abstractmethod
    def read(self, real: object, place: Place) -> Any:
        """The stand-in of the value found at `place`, which is guarded from now on."""

    @abc.abstractmethod
    def note_function(self, function: types.FunctionType) -> None:
        """A copy of this function is about to run."""

    @abc.abstractmethod
    def rewrite(self, copy: types.FunctionType) -> None:
        """Give a function's copy the code that lets its loops roll, now or once it is needed."""

    @abc.abstractmethod
    def rewrite_all(self) -> None:
        """A loop is about to be traced once."""

    @abc.abstractmethod
    def call_unknown(
        self, function: Function, args: Sequence[object], kwargs: Mapping[str, object], label: str
    ) -> object: ...

    @abc.abstractmethod
    def attribute(self, subject: Proxied, name: str, frame: types.FrameType) -> object: ...

    @abc.abstractmethod
    def special_method(
        self, subject: Proxied, name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object: ...

    def registry(self, kind: type[T]) -> dict[int, T]:
        """The trace's objects of one class, by the id of what each serves."""
        return cast(dict[int, T], self._registries[kind])

    def substitute(self, real: T) -> T:
        """The stand-in of an object whose identity the caller vouches for."""
        if is_atom(real) or self.is_inside(real):
            return real
        link = self.seen.get(id(real))
        is_known = link is not None and link.place.pinned
        place = (
            link.place if link and is_known else self.conditions.pin(real, name_of(real).removeprefix("a "))
        )
        return cast(T, self.read(real, place))

    def reread(self, real: object) -> object:
        """The stand-in of something that unknown code has put in a place."""
        self.note_arrival(real)
        return self.read(real, NOWHERE)

    def note_arrival(self, real: object) -> None:
        """Unknown code could have computed this from a differentiated value that was within its reach."""
        self.arrivals += 1
        is_own = (
            id(real) in self.seen or id(real) in self.numbers or id(real) in self.trace.identities.stand_ins
        )
        if not is_own and type(real) not in (int, bool, type(None)):
            self.trace.scopes.leak(
                self.trace.memory.exposed, "is within reach of code that gives numbers back"
            )

    def proxy(self, real: object, trust: Trust, label: str, slot: Slot | None = None) -> Any:
        return proxy(Proxied(self, real, trust, label, slot))

    def hosted(self, slot: Slot, label: str, is_effect: bool) -> object:
        return self.proxy(slot.content, Trust.RANDOM if is_effect else Trust.HOSTED, label, slot)

    def fetch(self, real: object, place: Place) -> Slot:
        """A slot that holds, in every call, what is at `place`."""
        if self.trace.retrace_reason is not None and not self.trace.is_rehearsal:
            return self.trace.recording.slot(real)
        return self.trace.recording.fetch(real, self.conditions.fetch(place))

    def require(self, condition: Callable[[], bool]) -> None:
        self.conditions.require("{}()", condition)

    def is_inside(self, thing: object) -> bool:
        """Whether `thing` is a stand-in, or was made by traced code."""
        kind = type(thing)
        if kind is types.FunctionType and isinstance(thing.__globals__, Globals):  # type: ignore[attr-defined]
            return True
        return id(thing) in self.links or id(kind) in self.links or is_traced(thing) or is_foreign(thing)

    def pinned(self, real: object, place: Place) -> Place:
        """Guard that `place` still gives this very object."""
        return place if place.pinned else self.conditions.pin(real, place.label, place)

    def of_same_type(self, real: object, place: Place) -> Place:
        """Guard that `place` gives an object of this type, which need not be this one."""
        if not place.pinned:
            place = self.conditions.hold(place)
            self.conditions.require("type({}) is {}", place, type(real))
        return place

    def remember(self, real: object, stand_in: T, place: Place) -> T:
        link = self.seen[id(real)] = Link(real, stand_in, place)
        if stand_in is not real:
            self.links.setdefault(id(stand_in), link)
        return stand_in

    def track(self, tracked: Tracked) -> None:
        self.tracked[id(tracked)] = tracked

    def original(self, thing: object) -> Any:
        """The outside object that `thing` stands for, else `thing`."""
        link = self.links.get(id(thing))
        return real_of(thing) if link is None else link.real

    def structure(self, structure: Structure) -> Structure:
        """The structure of the arguments, with stand-ins for its classes and keys."""
        return converted(structure, self.substitute)

    def check_runs_once(self, reason: str) -> None:
        if self.repeated:
            raise refuse(
                f"{self.repeated[-1]} is traced once however often it runs, but {reason}",
                "Do that outside it, and pass the values in.",
            )

    def commit(self, reason: str) -> None:
        self.check_runs_once(reason)
        self.trace.commit(reason)
        self.conditions.is_off = not self.trace.is_rehearsal

    @contextmanager
    def without_effects(self, what: str) -> Iterator[None]:
        earlier = self.writes()
        self.repeated.append(what)
        try:
            yield
            known = {(write.label, *map(id, write.operands)) for write in earlier}
            for write in self.writes():
                if (write.label, *map(id, write.operands)) not in known:
                    self.check_runs_once(f"it writes to {write.label}")
        finally:
            self.repeated.pop()

    def writes(self) -> list[Write]:
        return [write for tracked in self.tracked.values() for write in tracked.writes()]

    def pending_writes(self) -> list[tuple[object, ...]]:
        return [(write.label, *map(Identical, write.operands)) for write in self.writes()]

    def refresh(self) -> None:
        for tracked in list(self.tracked.values()):
            tracked.refresh()

    def freeze_numbers(self) -> bool:
        """Make the outside numbers that were inputs constants from now on. False if there were none."""
        if self.history is not None and self.varying_numbers:
            self.history.freeze(self.varying_numbers)
        return bool(self.varying_numbers)

    def guard_aliases(self, has_writes: bool) -> None:
        """Guard that no two objects have become one, if that would matter."""
        is_keyed = any(inherits_from_object(kind, "__eq__") for kind in self.argument_kinds)
        if has_writes or is_keyed or self.compares_identities:
            alike = {
                key: link.place for key, link in self.seen.items() if type(link.real) in self.argument_kinds
            }
            if len(places := list((alike | self.unpinned).values())) > 1:
                self.conditions.require_distinct(places)

    def guards(self) -> Holds:
        """A check that everything read so far is unchanged."""
        if self.history is not None and self.reads_numbers:
            # A plan that took a number as a constant cannot absorb a trace that takes it as an input.
            self.conditions.require("{}.epoch is {}", self.history, self.history.epoch)
        return self.conditions.check()

    def close(self) -> None:
        """Let go of the user's objects now: stand-ins hold cycles, which only the collector would free."""
        if self.trace.is_eager and self.is_outlived:
            return
        for tracked in self.tracked.values():
            tracked.close()
        for registry in self._registries.values():
            registry.clear()
        self.seen, self.links, self.tracked, self.numbers, self.made = {}, {}, {}, {}, {}
        self.conditions = Guards()
        self.twins, self.survivors, self.unrewritten = [], [], []


def converted(structure: Structure, convert: Callable[[Any], Any]) -> Structure:
    """With other classes and keys."""
    if (
        not structure.children
        and not structure.keys
        and structure.kind in (None, type(None), tuple, list, dict)
    ):
        return structure
    kind = structure.kind if structure.kind in (tuple, list, dict) else convert(structure.kind)
    children = tuple([converted(child, convert) for child in structure.children])
    return structure._replace(kind=kind, keys=tuple(map(convert, structure.keys)), children=children)
