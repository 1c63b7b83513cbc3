"""The Python state that a loop or a branch can change: its variables, and all that they lead to."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fusejit.capture import contents as raw
from fusejit.capture.cells import Cell, bind_cell, contents_of
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import is_foreign
from fusejit.capture.namespaces import BOOKKEEPING, ModuleGlobals
from fusejit.capture.objects import UNREAD, Attributes, Items
from fusejit.capture.origins import name_of
from fusejit.capture.writes import MISSING
from fusejit.introspection import module_name
from fusejit.plans.signature import Identical
from fusejit.rolling.lists import GrowingList
from fusejit.rolling.mixed import UNBOUND
from fusejit.rolling.nested_lists import NestedList
from fusejit.tracing.atoms import are_atoms, identical_items, is_atom
from fusejit.tracing.conversion import is_traced
from fusejit.tracing.trace import refuse

Contents: TypeAlias = dict[Any, object]


class Owner:
    """Something with places that hold objects. What a snapshot leaves out is as the call found it."""

    label = "a variable"

    def read(self) -> Contents:
        raise NotImplementedError

    def set(self, key: Any, value: object) -> None:
        raise NotImplementedError

    def original(self, key: Any) -> object:
        return MISSING

    def start(self) -> Contents:
        """What `read` would have given before traced code first reached it."""
        return {}

    def reset(self, contents: Contents) -> None:
        now = self.read()
        for key in now | contents:
            if (value := self.value(contents, key)) is not self.value(now, key):
                self.set(key, value)

    def value(self, contents: Contents, key: Any) -> object:
        value = contents[key] if key in contents else self.original(key)
        return UNBOUND if value is MISSING else value

    def changed(self, before: Contents, after: Contents) -> list[Hashable]:
        return [key for key in before | after if self.value(before, key) is not self.value(after, key)]


def _bound(value: object) -> object:
    return MISSING if value is UNBOUND else value


class CellOwner(Owner):
    def __init__(self, cell: types.CellType, tracker: Cell | None) -> None:
        self.cell, self.tracker = cell, tracker

    def read(self) -> Contents:
        return {} if (value := contents_of(self.cell)) is self.original(None) else {None: value}

    def original(self, key: Any) -> object:
        return MISSING if self.tracker is None else self.tracker.before

    def set(self, key: Any, value: object) -> None:
        bind_cell(self.cell, _bound(value))


class ItemsOwner(Owner):
    def __init__(self, container: object, tracker: Items | None) -> None:
        self.container, self.tracker = container, tracker

    def read(self) -> Contents:
        return {None: raw.contents(self.container)}

    def start(self) -> Contents:
        assert self.tracker is not None
        return {None: self.tracker.before}

    def value(self, contents: Contents, key: Any) -> object:
        return contents[None][key]  # type: ignore[index]

    def set(self, key: Any, value: object) -> None:
        items = raw.contents(self.container)
        items[key] = value
        raw.replace_contents(self.container, *items)

    def reset(self, contents: Contents) -> None:
        items: Any = contents[None]
        if not identical_items(items, raw.contents(self.container)):
            raw.replace_contents(self.container, *items)

    def changed(self, before: Contents, after: Contents) -> list[Hashable]:
        old: Any = before[None]
        new: Any = after[None]
        if identical_items(old, new):
            return []
        keys = [k for k, pair in enumerate(zip(old, new, strict=False)) if pair[0] is not pair[1]]
        has_new_keys = isinstance(self.container, set) or (
            isinstance(self.container, dict) and any(k % 2 == 0 for k in keys)
        )
        if len(old) != len(new) or has_new_keys:
            raise refuse(
                f"the loop adds to {name_of(self.container)} that other code may hold, or removes from it."
            )
        return list(keys)


class AttributesOwner(Owner):
    def __init__(self, instance: object, tracker: Attributes | None) -> None:
        self.instance, self.tracker = instance, tracker

    def read(self) -> Contents:
        before = {} if self.tracker is None else self.tracker.before
        found = raw.attributes_of(self.instance)
        deleted = {
            name: MISSING for name, value in before.items() if name not in found and value is not MISSING
        }
        return {
            name: value for name, value in found.items() if value is not before.get(name, MISSING)
        } | deleted

    def original(self, key: Any) -> object:
        tracker = self.tracker
        if tracker is None:
            return MISSING
        if tracker.before.get(key, UNREAD) is UNREAD:
            written = raw.attributes_of(self.instance).get(key, MISSING)
            tracker.copy(key)
            raw.store_attribute(self.instance, key, written)
        return tracker.before[key]

    def set(self, key: Any, value: object) -> None:
        raw.store_attribute(self.instance, key, _bound(value))


class GlobalsOwner(Owner):
    def __init__(self, namespace: ModuleGlobals) -> None:
        self.namespace = namespace

    def read(self) -> Contents:
        return {name: value for name, value in dict.items(self.namespace) if name not in BOOKKEEPING}

    def original(self, key: Any) -> object:
        written = dict.pop(self.namespace, key, MISSING)
        found = self.namespace.find(key)
        if written is not MISSING:
            self.namespace[key] = written
        return found

    def set(self, key: Any, value: object) -> None:
        if value is self.original(key) or value is UNBOUND:
            dict.pop(self.namespace, key, None)
        else:
            self.namespace[key] = value


class Entry(NamedTuple):
    """One place of one owner."""

    owner: Owner
    key: Hashable


Snapshot: TypeAlias = dict[Owner, Contents]
CLOSED = (type, types.ModuleType, range, types.GenericAlias, np.ufunc, np.errstate, BaseException, property)


class State:
    """`probe` is a closure over the variables. Only those named in `live` are read again."""

    def __init__(
        self, environment: Environment, probe: Any, live: Sequence[str] | None, *roots: object
    ) -> None:
        self.environment = environment
        self.owners: dict[tuple[int, type], Owner] = {}
        self.seen: dict[int, object] = {}
        self.trackers = self._trackers()
        cells = dict(zip(probe.__code__.co_freevars, probe.__closure__ or (), strict=True))
        self.variables = {name: Entry(self._own(CellOwner, cell), None) for name, cell in cells.items()}
        self.dead = {
            entry.owner for name, entry in self.variables.items() if live is not None and name not in live
        }
        self.seen.update((id(cell), cell) for cell in cells.values())
        starts = [
            contents_of(cell) for name, cell in cells.items() if self.variables[name].owner not in self.dead
        ]
        self._walk([*starts, *roots], is_strict=True)
        self._walk([x.stand_in for x in self.trackers.values()], is_strict=False)
        self.others = self._other_writes()

    def leaving(self, live: Sequence[str]) -> State:
        """For a function's end, after which only these variables matter."""
        self.dead = {entry.owner for name, entry in self.variables.items() if name not in live}
        return self

    def _trackers(self) -> dict[tuple[int, type], Any]:
        kinds: dict[type, type] = {Cell: CellOwner, Items: ItemsOwner, Attributes: AttributesOwner}
        tracked: Iterable[Any] = self.environment.tracked.values()
        return {(id(each.stand_in), kinds[type(each)]): each for each in tracked if type(each) in kinds}

    def _own(self, kind: Callable[[Any, Any], Owner], thing: object) -> Owner:
        key: Any = id(thing), kind
        if key not in self.owners:
            self.owners[key] = kind(thing, self.trackers.get(key))
        return self.owners[key]

    def _walk(self, pending: list[Any], *, is_strict: bool) -> None:
        while pending:
            thing = pending.pop()
            kind = type(thing)
            if (
                id(thing) in self.seen
                or kind is object
                or is_atom(thing)
                or is_traced(thing)
                or is_foreign(thing)
            ):
                continue
            self.seen[id(thing)] = thing
            if issubclass(kind, CLOSED) or (kind is np.ndarray and not thing.flags.writeable):
                continue
            parts = self._parts(thing, kind)
            if parts is None and is_strict:
                raise refuse(f"the loop uses {name_of(thing)}, whose state cannot be followed.")
            pending += [] if parts is None or are_atoms(parts) else parts

    def _parts(self, thing: Any, kind: type) -> list[object] | None:
        if kind is types.CellType:
            self._own(CellOwner, thing)
            return [contents_of(thing)]
        if kind is types.FunctionType:
            return [*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__]
        if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
            return [getattr(thing, "__func__", None), thing.__self__]
        if kind is functools.partial:
            is_ours = module_name(thing.func).startswith("fusejit.")
            return [] if is_ours else [thing.func, thing.args, thing.keywords]
        if kind is GrowingList:
            thing.settle()
        elif kind is not NestedList and module_name(kind).startswith("fusejit."):
            return [getattr(thing, "function", None)] if "function" in raw.slots_of(kind) else []
        parts = None
        if raw.is_container(kind):
            parts = raw.contents(thing)
            if not issubclass(kind, tuple | frozenset):
                self._own(ItemsOwner, thing)
        if raw.instance_dict(thing) is not None or raw.slots_of(kind):
            self._own(AttributesOwner, thing)
            parts = [*(parts or ()), *raw.attributes_of(thing).values()]
        return parts

    def _other_writes(self) -> list[object]:
        followed = (Cell, Items, Attributes, ModuleGlobals)
        tracked = [each for each in self.environment.tracked.values() if not isinstance(each, followed)]
        return [(x.label, *map(Identical, x.operands)) for each in tracked for x in each.writes()]

    @property
    def has_lost_track(self) -> bool:
        """Whether something has changed that no snapshot holds."""
        return self.others != self._other_writes()

    def snapshot(self) -> Snapshot:
        self.trackers = self._trackers()
        for (_, kind), tracker in self.trackers.items():
            self._own(kind, tracker.stand_in)
        for namespace in self.environment.registry(ModuleGlobals).values():
            self.owners.setdefault((id(namespace), GlobalsOwner), GlobalsOwner(namespace))
        return {owner: owner.read() for owner in self.owners.values()}

    def restore(self, snapshot: Snapshot) -> None:
        for owner in self.snapshot():
            owner.reset(snapshot[owner] if owner in snapshot else owner.start())

    def value(self, snapshot: Snapshot, entry: Entry) -> object:
        return entry.owner.value(
            snapshot[entry.owner] if entry.owner in snapshot else entry.owner.start(), entry.key
        )

    def changed(self, before: Snapshot, after: Snapshot) -> Iterator[Entry]:
        for owner in before | after:
            old, new = (each[owner] if owner in each else owner.start() for each in (before, after))
            yield from (Entry(owner, key) for key in owner.changed(old, new))

    def values(self, snapshot: Snapshot, but: Iterable[Entry]) -> list[object]:
        """What the live places hold."""
        skipped, found = set(but), list[object]()
        for owner, contents in snapshot.items():
            items: Any = contents.items()
            if isinstance(owner, ItemsOwner):
                items = () if are_atoms(listed := contents[None]) else enumerate(listed)  # type: ignore[arg-type]
            found += [
                value for key, value in items if owner not in self.dead and Entry(owner, key) not in skipped
            ]
        return found
