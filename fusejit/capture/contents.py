"""Raw access to the items and attributes of an object, past any methods that its class overrides."""

from __future__ import annotations

import threading
from collections import defaultdict, deque
from itertools import chain
from types import MemberDescriptorType
from typing import Any

from fusejit.capture.origins import CONTAINERS, RECORDS
from fusejit.capture.writes import MISSING, bind


def layout_of(kind: type) -> Any:
    """The built-in class that holds an instance's state."""
    return next((base for base in (*CONTAINERS, *RECORDS[:2]) if issubclass(kind, base)), object)


def is_container(kind: type) -> bool:
    return issubclass(kind, CONTAINERS)


def blank(kind: type, like: Any) -> object:
    """An instance with no items or attributes, made without running any Python code."""
    layout = layout_of(kind)
    instance = layout.__new__(kind)
    if layout is deque:
        deque.__init__(instance, (), like.maxlen)
    return instance


def contents(container: object) -> list[Any]:
    """The items, or a mapping's keys and values in turn."""
    layout = layout_of(type(container))
    if issubclass(layout, dict):
        return list(chain.from_iterable(layout.items(container)))
    return list(layout.__iter__(container))


def add_contents(container: Any, *items: object) -> None:
    layout = layout_of(type(container))
    if issubclass(layout, dict):
        for key, value in zip(items[::2], items[1::2], strict=True):
            layout.__setitem__(container, key, value)
    else:
        (layout.update if layout is set else layout.extend)(container, items)


def replace_contents(container: object, *items: object) -> None:
    layout_of(type(container)).clear(container)
    add_contents(container, *items)


def slots_of(kind: type) -> dict[str, MemberDescriptorType]:
    return {
        name: member
        for base in reversed(kind.__mro__)
        if "__slots__" in vars(base) or base is defaultdict
        for name, member in vars(base).items()
        if type(member) is MemberDescriptorType
    }


def instance_dict(instance: object) -> dict[str, object] | None:
    """The attribute dict, unless there is none or the instance is a dict that serves as its own."""
    try:
        attributes: dict[str, object] = _own_dict(instance)
    except AttributeError:
        return None
    return None if attributes is instance else attributes


def _own_dict(instance: object) -> dict[str, object]:
    base: Any = threading.local if issubclass(type(instance), threading.local) else object
    attributes: dict[str, object] = base.__getattribute__(instance, "__dict__")
    return attributes


def read_slot(instance: object, slot: MemberDescriptorType) -> object:
    try:
        return slot.__get__(instance)
    except AttributeError:
        return MISSING


def attributes_of(instance: object) -> dict[str, object]:
    slots = ((name, read_slot(instance, slot)) for name, slot in slots_of(type(instance)).items())
    return {
        **(instance_dict(instance) or {}),
        **{name: value for name, value in slots if value is not MISSING},
    }


def store_attribute(instance: object, name: str, value: object) -> None:
    slot = slots_of(type(instance)).get(name)
    if slot is None:
        bind(_own_dict(instance), name, value)
    elif value is not MISSING:
        slot.__set__(instance, value)
    elif read_slot(instance, slot) is not MISSING:
        slot.__delete__(instance)


def is_own_dict(instance: object) -> bool:
    """Whether the instance follows the idiom `self.__dict__ = self`."""
    kind = type(instance)
    return issubclass(kind, dict) and bool(kind.__dictoffset__) and instance_dict(instance) is None
