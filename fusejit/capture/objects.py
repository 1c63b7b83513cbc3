"""Stand-ins for outside containers and instances.

A stand-in is a real list, dict or instance that holds the stand-ins of the original's parts, so any
code can use it. Traced code changes only the stand-in; comparing it afterwards gives the writes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fusejit.capture import contents as storage
from fusejit.capture.atoms import are_atoms, identical_items, same_items
from fusejit.capture.guards import Link, Source
from fusejit.capture.logs import appendable
from fusejit.capture.writes import MISSING, Write, changed_names
from fusejit.tracing.trace import refuse

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

# A longer run of constants is compared as a whole, so its floats never become inputs.
LONGEST_GUARDED_SINGLY = 32
UNREAD = object()  # the earlier value of an attribute that traced code replaced without reading it


def substitute_tuple(environment: Environment, real: Any, source: Source) -> Any:
    source = _guard_type(environment, real, source)
    kind = environment.substitute(type(real))
    return environment.remember(
        real, tuple.__new__(kind, _substitute_contents(environment, real, source)), source
    )


def substitute_object(environment: Environment, real: Any, source: Source) -> Any:
    # A plain list or dict may be replaced by an equal one with no new trace. An instance may be a key.
    is_plain = type(real) is list or type(real) is dict
    source = _guard_type(environment, real, source) if is_plain else environment.pinned(real, source)
    kind = environment.substitute(type(real))
    stand_in = environment.remember(real, storage.blank(kind, real), source)
    if storage.is_container(kind):
        items = _substitute_contents(environment, real, source)
        storage.add_contents(stand_in, *items)
        environment.containers[id(real)] = source
        environment.tracked.append(Items(stand_in, source.label))
        if (log := environment.logs.get(id(real))) is not None:
            environment.conditions.require("{} is {}", source, log.source)
            log.merge_into(stand_in)
    if not is_plain:
        if storage.is_own_dict(real):
            object.__setattr__(stand_in, "__dict__", stand_in)
        attributes = environment.instances[id(stand_in)] = Attributes(environment, real, stand_in, source)
        environment.tracked.append(attributes)
        if kind is type(real):  # only a mirror class reports which attributes are read
            attributes.load_all()
    return stand_in


def substitute_compiled(environment: Environment, real: Any, source: Source) -> Any:
    """A jitted function substitutes what it wraps when called, but may have attributes of the user's."""
    stand_in = environment.remember(real, object.__new__(type(real)), source)
    attributes = Attributes(environment, real, stand_in, source)
    environment.tracked.append(attributes)
    for name, value in storage.attributes_of(real).items():
        if name in attributes.slots or (name.startswith("__") and name != "__wrapped__"):
            storage.store_attribute(stand_in, name, value)
            attributes.before[name] = value
    attributes.load_all()
    return stand_in


def substitute_attribute_dict(environment: Environment, real: dict[str, Any], source: Source) -> Any:
    """A function's `__dict__`, which nothing else refers to."""
    stand_in: dict[str, Any] = {}
    environment.links[id(stand_in)] = Link(real, stand_in, source)
    storage.add_contents(stand_in, *_substitute_contents(environment, real, source))
    environment.tracked.append(Items(stand_in, source.label))
    return stand_in


def _guard_type(environment: Environment, real: Any, source: Source) -> Source:
    if not source.pinned:
        source = environment.conditions.hold(source)
        environment.conditions.require("{}({}) is {}", type, source, type(real))
    return source


def _substitute_contents(environment: Environment, real: Any, source: Source) -> list[Any]:
    guards = environment.conditions
    items = storage.contents(real)
    kind = type(real)
    if not items and kind in (list, dict, tuple):
        guards.require("not {}", source)
        return items
    is_mapping = issubclass(kind, dict)
    is_long = len(items) > LONGEST_GUARDED_SINGLY and are_atoms(items)
    is_direct = kind is list or kind is tuple or (kind is dict and not is_long)
    if not is_direct:
        source = guards.hold(guards.call(storage.contents, source, label=source.label))
    if is_long or issubclass(kind, set):
        guards.require("{}({}, {})", same_items, source, tuple(items))
        return items if is_long else [environment.substitute(item) for item in items]

    if is_direct and is_mapping:
        keys = tuple(real)
        if all(type(key) is str for key in keys):
            guards.require("(*{},) == {}", source, keys)
        else:
            guards.require("{}({}, {})", same_items, source, keys)
    else:
        guards.require("{}({}) == {}", len, source, len(items))
    stand_ins = []
    for position, item in enumerate(items):
        key = items[position - position % 2] if is_mapping else position
        label = f"{source.label}[{key!r}]" if type(key) in (str, int) else f"{source.label}[...]"
        if is_mapping and position % 2 == 0:
            if not is_direct:
                guards.require("{}(({},), {})", same_items, guards.item(source, position, label), (item,))
            stand_ins.append(environment.substitute(item))
        else:
            stand_ins.append(
                environment.read(item, guards.item(source, key if is_direct else position, label))
            )
    return stand_ins


class Items:
    """Watches the contents of a container's stand-in."""

    def __init__(self, stand_in: Any, label: str) -> None:
        self.stand_in, self.label = stand_in, label
        self.before = storage.contents(stand_in)

    def writes(self) -> Iterator[Write]:
        before, after = self.before, storage.contents(self.stand_in)
        if identical_items(before, after):
            return
        kept, added = after[: len(before)], after[len(before) :]
        if issubclass(type(self.stand_in), dict) and identical_items(before[::2], kept[::2]):
            changed = [k for k in range(0, len(before), 2) if before[k + 1] is not kept[k + 1]]
            pairs = [part for k in changed for part in kept[k : k + 2]]
            yield Write(self.label, storage.add_contents, (self.stand_in, *pairs, *added))
        elif identical_items(before, kept):
            yield Write(self.label, storage.add_contents, (self.stand_in, *added))
        else:
            yield Write(self.label, storage.replace_contents, (self.stand_in, *after))


class Attributes:
    """Copies an instance's attributes to its stand-in as they are first read, and watches them."""

    def __init__(self, environment: Environment, real: Any, stand_in: Any, source: Source) -> None:
        self.environment, self.real, self.stand_in, self.source = environment, real, stand_in, source
        self.slots = storage.slots_of(type(real))
        self.dict = storage.instance_dict(real)
        self.before: dict[str, Any] = {}
        self.is_complete = False
        self.kind, self.own_dict = type(stand_in), storage.instance_dict(stand_in)
        environment.conditions.require("{}({}) is {}", type, source, type(real))
        # Such as a defaultdict's factory: there from the start, and read by C code.
        for name in storage.attributes_of(stand_in):
            self._copy(name)

    def unread_list(self, name: str) -> Any:
        """Something to append to, if the attribute is a list that traced code has not touched. Else None."""
        if self.dict is None or name in self.before or name in storage.attributes_of(self.stand_in):
            return None
        if type(self.dict.get(name)) is not list or any(
            name in vars(base) for base in type(self.real).__mro__
        ):
            return None
        source = self.environment.conditions.item(self._dict_source(), name, f"{self.source.label}.{name}")
        return appendable(self.environment, self.dict[name], source)

    def load(self, name: str) -> None:
        if name in self.before or (self.dict is None and name not in self.slots):
            return
        if name in storage.attributes_of(self.stand_in):
            self.before[name] = UNREAD
        else:
            self._copy(name)

    def _copy(self, name: str) -> None:
        guards, label = self.environment.conditions, f"{self.source.label}.{name}"
        if name in self.slots:
            value = storage.read_slot(self.real, self.slots[name])
            source = guards.call(storage.read_slot, self.source, self.slots[name], label=label)
        elif self.dict is not None and name in self.dict:
            value, source = self.dict[name], guards.item(self._dict_source(), name, label)
        else:
            guards.require("{} not in {}", name, self._dict_source())
            self.before[name] = MISSING
            return
        self.before[name] = self.environment.read(value, source)
        storage.store_attribute(self.stand_in, name, self.before[name])

    def load_all(self) -> None:
        if self.is_complete:
            return
        self.is_complete = True
        names = tuple(self.dict or ())
        for name in (*names, *self.slots):
            self.load(name)
        if self.dict is not None:
            self.environment.conditions.require("(*{},) == {}", self._dict_source(), names)
            # They were copied in the order of use, and `vars` shows the order of creation.
            own = object.__getattribute__(self.stand_in, "__dict__")
            for name in dict.fromkeys([*names, *own]):
                if name in own:
                    own[name] = own.pop(name)

    def _dict_source(self) -> Source:
        guards = self.environment.conditions
        guards.require("{}.__dict__ is {}", self.source, self.dict)
        return guards.pin(self.dict, self.source.label)

    def writes(self) -> Iterator[Write]:
        if type(self.stand_in) is not self.kind or storage.instance_dict(self.stand_in) is not self.own_dict:
            raise refuse(f"the function replaces the __class__ or the __dict__ of {self.source.label}.")
        for name, value in changed_names(self.before, storage.attributes_of(self.stand_in)):
            yield Write(f"{self.source.label}.{name}", storage.store_attribute, (self.stand_in, name, value))
