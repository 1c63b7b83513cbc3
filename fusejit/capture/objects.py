"""Stand-ins for outside containers and instances.

A stand-in is a real list, dict or instance that holds the stand-ins of the original's parts, so any
code can use it. Traced code changes only the stand-in; comparing it afterwards gives the writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FrameType

from fusejit.capture import contents as raw
from fusejit.capture.environment import Environment
from fusejit.capture.guards import Link, Place
from fusejit.capture.origins import inherits_from_object
from fusejit.capture.peeks import Peek, read_in
from fusejit.capture.writes import MISSING, Tracked, Write, changed_names
from fusejit.tracing.atoms import are_atoms, identical_items, is_atom, same_items
from fusejit.tracing.trace import refuse

# A longer run of constants is compared as a whole, so its floats never become inputs.
LONGEST_GUARDED_SINGLY = 32
UNREAD = object()  # the earlier value of an attribute that traced code replaced without reading it


def substitute_tuple(environment: Environment, real: tuple[object, ...], place: Place) -> object:
    place = environment.of_same_type(real, place)
    kind = environment.substitute(type(real))
    stand_in = environment.remember(
        real, tuple.__new__(kind, _substitute_contents(environment, real, place)), place
    )
    if raw.instance_dict(real) is not None:
        _watch_attributes(environment, real, stand_in, place)
    return stand_in


def substitute_object(environment: Environment, real: object, place: Place) -> object:
    # An instance may be a key. A plain list or dict may be replaced by an equal one with no new trace, and so
    # may whatever only a strong reference could pin.
    if type(real).__weakrefoffset__:
        place = environment.pinned(real, place)
        environment.conditions.require("type({}) is {}", place, type(real))
    else:
        place = environment.unpinned[id(real)] = environment.of_same_type(real, place)
        environment.compares_identities |= inherits_from_object(type(real), "__eq__")
    kind = environment.substitute(type(real))
    stand_in = environment.remember(real, raw.blank(kind, real), place)
    if raw.is_container(kind):
        raw.add_contents(stand_in, *_substitute_contents(environment, real, place))
        environment.track(Items(environment, real, stand_in, place.label))
        if (peek := environment.registry(Peek).get(id(real))) is not None:
            environment.conditions.require("{} is {}", place, peek.place)
            peek.merge_into(stand_in)
    if kind is not list and kind is not dict:
        if raw.is_own_dict(real):
            object.__setattr__(stand_in, "__dict__", stand_in)
        _watch_attributes(environment, real, stand_in, place)
    return stand_in


def _watch_attributes(environment: Environment, real: object, stand_in: object, place: Place) -> None:
    attributes = Attributes(environment, real, stand_in, place)
    environment.track(attributes)
    # Such as a defaultdict's factory: there from the start, and read by C code.
    for name in raw.attributes_of(stand_in):
        attributes.copy(name)
    if type(stand_in) is type(real):  # only a mirror class reports which attributes are read
        attributes.load_all()


def watch_copy(environment: Environment, real: object, stand_in: object, place: Place) -> list[Tracked]:
    """Link two objects that are alike already, and need no guard."""
    environment.remember(real, stand_in, place)
    kind, watchers = type(real), list[Tracked]()
    if raw.is_container(kind) and not issubclass(kind, tuple):
        watchers.append(Items(environment, real, stand_in, place.label))
    if raw.instance_dict(real) is not None or raw.slots_of(kind):
        attributes = Attributes(environment, real, stand_in, place)
        attributes.before, attributes.is_complete = raw.attributes_of(stand_in), True
        watchers.append(attributes)
    for watcher in watchers:
        environment.track(watcher)
    return watchers


def substitute_compiled(environment: Environment, real: object, place: Place) -> object:
    """A jitted function substitutes what it wraps when called, but may have attributes of the user's."""
    stand_in = environment.remember(real, object.__new__(type(real)), place)
    attributes = Attributes(environment, real, stand_in, place)
    environment.track(attributes)
    for name, value in raw.attributes_of(real).items():
        if name in attributes.slots or (name.startswith("__") and name != "__wrapped__"):
            raw.store_attribute(stand_in, name, value)
            attributes.before[name] = value
    attributes.fixed = frozenset(attributes.before)
    attributes.load_all()
    return stand_in


def substitute_attribute_dict(
    environment: Environment, real: dict[str, object], place: Place
) -> dict[str, object]:
    """A function's `__dict__`, which nothing else refers to."""
    stand_in: dict[str, object] = {}
    environment.links[id(stand_in)] = Link(real, stand_in, place)
    raw.add_contents(stand_in, *_substitute_contents(environment, real, place))
    environment.track(Items(environment, real, stand_in, place.label))
    return stand_in


def _substitute_contents(environment: Environment, real: object, place: Place) -> list[object]:
    guards = environment.conditions
    items = raw.contents(real)
    kind = type(real)
    if not items and kind in (list, dict, tuple):
        guards.require("not {}", place)
        return items
    is_mapping = issubclass(kind, dict)
    keys = tuple(items[::2]) if is_mapping else ()
    is_long = len(items) > LONGEST_GUARDED_SINGLY and are_atoms(items)
    is_direct = kind is list or kind is tuple or (kind is dict and not is_long and are_atoms(keys))
    if not is_direct:
        place = guards.hold(guards.call(raw.contents, place, label=place.label))
    if is_long:
        guards.require("{}({}, {})", same_items, place, tuple(items))
        environment.trace.identities.note_floats(items)
        return items
    if is_direct and is_mapping:
        if all(type(key) is str for key in keys):
            guards.require("(*{},) == {}", place, keys)
        else:
            guards.require("{}({}, {})", same_items, place, keys)
    else:
        guards.require("len({}) == {}", place, len(items))
    stand_ins = []
    for position, item in enumerate(items):
        key = items[position - position % 2] if is_mapping else position
        label = f"{place.label}[{key!r}]" if type(key) in (str, int) else f"{place.label}[...]"
        is_key = issubclass(kind, set) or (is_mapping and position % 2 == 0)
        found_at = guards.item(place, key if is_direct else position, label)
        if is_key and is_atom(item):  # never an input: it would have no hash
            if not is_direct:
                guards.require("{}(({},), {})", same_items, found_at, (item,))
            stand_ins.append(item)
        else:
            stand_ins.append(environment.read(item, found_at))
    return stand_ins


class Items(Tracked):
    """Watches the contents of a container's stand-in."""

    def __init__(self, environment: Environment, real: object, stand_in: object, label: str) -> None:
        self.environment, self.real, self.stand_in, self.label = environment, real, stand_in, label
        self.before, self.expected = raw.contents(stand_in), raw.contents(real)

    def writes(self) -> Iterator[Write]:
        before, after = self.before, raw.contents(self.stand_in)
        if identical_items(before, after):
            return
        kept, added = after[: len(before)], after[len(before) :]
        if issubclass(type(self.stand_in), dict) and identical_items(before[::2], kept[::2]):
            changed = [k for k in range(0, len(before), 2) if before[k + 1] is not kept[k + 1]]
            pairs = [part for k in changed for part in kept[k : k + 2]]
            yield Write(self.label, raw.add_contents, (self.stand_in, *pairs, *added))
        elif identical_items(before, kept):
            yield Write(self.label, raw.add_contents, (self.stand_in, *added))
        else:
            yield Write(self.label, raw.replace_contents, (self.stand_in, *after))

    def mark(self) -> None:
        after = raw.contents(self.stand_in)
        if not identical_items(self.before, after):
            now = raw.contents(self.real)  # if it has another's items too, no position can be trusted
            self.before, self.expected = after, now if len(now) == len(after) else []

    def refresh(self) -> None:
        now, expected, ours = raw.contents(self.real), self.expected, raw.contents(self.stand_in)
        if len(now) == len(ours) and identical_items(now, expected) and identical_items(ours, self.before):
            return
        # A set's stand-in may list its items in another order.
        known = {} if isinstance(self.real, set) else dict(zip(map(id, expected), self.before, strict=False))
        items = [known[id(item)] if id(item) in known else self.environment.reread(item) for item in now]
        raw.replace_contents(self.stand_in, *items)
        self.before, self.expected = raw.contents(self.stand_in), now


class Attributes(Tracked):
    """Copies an instance's attributes to its stand-in as they are first read, and watches them."""

    def __init__(self, environment: Environment, real: object, stand_in: object, place: Place) -> None:
        self.environment, self.real, self.stand_in, self.place = environment, real, stand_in, place
        self.slots = raw.slots_of(type(real))
        self.before: dict[str, object] = {}
        self.expected: dict[str, object] = {}
        self.fixed: frozenset[str] = frozenset()  # these are the real object's own, not stand-ins
        self.is_complete = self.is_marked = False
        self.kind, self.own_dict = type(stand_in), raw.instance_dict(stand_in)
        self._dict_place: Place | None = None
        environment.registry(Attributes)[id(stand_in)] = self

    @property
    def dict(self) -> dict[str, object] | None:
        return raw.instance_dict(self.real)

    def unread_container(self, name: str, frame: FrameType) -> object:
        """The stand-in of an attribute that is a list or a dict, and that is not copied yet. Else None."""
        real = (self.dict or {}).get(name)
        if type(real) not in (list, dict) or name in self.before or name in (self.own_dict or ()):
            return None
        if any(name in vars(base) for base in type(self.real).__mro__):
            return None
        place = self.environment.conditions.item(self._place_of_dict(), name, f"{self.place.label}.{name}")
        return read_in(self.environment, real, place, frame)

    def load(self, name: str) -> None:
        if name in self.before or (self.own_dict is None and name not in self.slots):
            return
        if name in raw.attributes_of(self.stand_in):
            self.before[name] = UNREAD
        else:
            self.copy(name)

    def copy(self, name: str) -> None:
        guards, label = self.environment.conditions, f"{self.place.label}.{name}"
        if name in self.slots:
            value = raw.read_slot(self.real, self.slots[name])
            place = guards.call(raw.read_slot, self.place, self.slots[name], label=label)
        elif (value := (self.dict or {}).get(name, MISSING)) is not MISSING:
            place = guards.item(self._place_of_dict(), name, label)
        else:
            guards.require("{} not in {}", name, self._place_of_dict())
            self.before[name] = self.expected[name] = MISSING
            return
        self.before[name], self.expected[name] = self.environment.read(value, place), value
        raw.store_attribute(self.stand_in, name, self.before[name])

    def load_all(self) -> None:
        if self.is_complete:
            return
        self.is_complete = True
        names = tuple(self.dict or ())
        for name in (*names, *self.slots):
            self.load(name)
        if (own := self.own_dict) is not None:
            self.environment.conditions.require("(*{},) == {}", self._place_of_dict(), names)
            # They were copied in the order of use, and `vars` shows the order of creation.
            for name in dict.fromkeys([*names, *own]):
                if name in own:
                    own[name] = own.pop(name)

    def _place_of_dict(self) -> Place:
        if self._dict_place is None:
            guards = self.environment.conditions
            self._dict_place = guards.hold(guards.field(self.place, "__dict__", self.place.label))
        return self._dict_place

    def writes(self) -> Iterator[Write]:
        if type(self.stand_in) is not self.kind:
            if not self.environment.trace.is_eager:
                raise refuse(f"the function replaces the __class__ of {self.place.label}.")
            yield Write(
                self.place.label, object.__setattr__, (self.stand_in, "__class__", type(self.stand_in))
            )
        if (own := raw.instance_dict(self.stand_in)) is not self.own_dict:
            if not self.environment.trace.is_eager:
                raise refuse(f"the function replaces the __dict__ of {self.place.label}.")
            yield Write(self.place.label, object.__setattr__, (self.stand_in, "__dict__", own))
            return
        for name, value in changed_names(self.before, raw.attributes_of(self.stand_in)):
            yield Write(f"{self.place.label}.{name}", raw.store_attribute, (self.stand_in, name, value))

    def mark(self) -> None:
        after, now = raw.attributes_of(self.stand_in), raw.attributes_of(self.real)
        if not self.is_marked:
            self.expected, self.is_marked = now | self.expected, True
        self.expected |= {name: now.get(name, MISSING) for name, _ in changed_names(self.before, after)}
        self.before = dict.fromkeys(self.before, MISSING) | after
        self.kind, self.own_dict = type(self.stand_in), raw.instance_dict(self.stand_in)

    def refresh(self) -> None:
        now = raw.attributes_of(self.real)
        theirs = dict(changed_names(self.expected, now))
        ours = dict(changed_names(self.before, raw.attributes_of(self.stand_in)))
        for name in (theirs | ours).keys() - self.fixed:
            value = now.get(name, MISSING)
            if name in theirs:
                self.environment.note_arrival(value)
            if self.is_complete or name in self.before or name in ours:
                self.before[name] = value if value is MISSING else self.environment.reread(value)
                raw.store_attribute(self.stand_in, name, self.before[name])
        self.expected = now
