"""Proxies for the functions and objects of libraries, whose code cannot be copied."""

from __future__ import annotations

import enum
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import FrameType
from typing import Any, NamedTuple, Protocol

from fusejit.plans.recording import Slot

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER = (
    "call getitem setitem delitem len iter next reversed contains enter exit bool int float complex index "
    "round lt le gt ge eq ne hash neg pos abs invert fspath"
)
FORWARDED = [f"__{name}__" for name in _OTHER.split()]
FORWARDED += [f"__{form}{name}__" for name in _BINARY.split() for form in ("", "r", "i")]
DESCRIPTIVE = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})


class Trust(enum.Enum):
    PURE = enum.auto()  # its results depend on its arguments alone
    CALLING = enum.auto()  # pure, but it holds a function of the user's
    SEEDED = enum.auto()  # a generator that the traced code made from a seed
    HOSTED = enum.auto()  # a pure host call makes it anew in every call
    RANDOM = enum.auto()
    LOGGER = enum.auto()
    NONE = enum.auto()


class Handler(Protocol):
    def attribute(self, subject: Proxied, name: str, frame: FrameType) -> object: ...

    def special_method(
        self, subject: Proxied, name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object: ...


class Proxied(NamedTuple):
    """What a proxy stands for."""

    handler: Handler
    real: Any
    trust: Trust
    label: str
    slot: Slot | None = None  # where a plan finds it, if it may be another object in the next call

    def bound(self, name: str) -> Callable[..., object]:
        """One of its special methods."""
        kind = type(self.real)
        method: Callable[..., object] = (
            self.real if name == "__call__" else getattr(kind, name).__get__(self.real, kind)
        )
        return method


class Foreign:
    """Passes every use to its handler. A subclass for each class has just the special methods that it has."""

    __slots__ = ("__weakref__", "subject")

    def __getattribute__(self, name: str) -> object:
        subject = subject_of(self)
        if name == "__class__":
            return type(subject.real)
        if name in DESCRIPTIVE:
            return getattr(subject.real, name)
        return subject.handler.attribute(subject, name, sys._getframe(1))

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, subject_of(self).real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(real_of(kind), subject_of(self).real)


def _forward(name: str) -> Callable[..., object]:
    def method(self: Foreign, /, *args: object, **kwargs: object) -> object:
        subject = subject_of(self)
        return subject.handler.special_method(subject, name, args, kwargs)

    return method


@lru_cache(maxsize=256)
def _proxy_class(kind: type) -> type:
    defined = {name: member for base in reversed(kind.__mro__[:-1]) for name, member in vars(base).items()}
    methods = {name: defined[name] and _forward(name) for name in FORWARDED if name in defined}
    always = {
        name: _forward(name) for name in ("__repr__", "__str__", "__format__", "__setattr__", "__delattr__")
    }
    return type(kind.__name__, (Foreign,), {**methods, **always, "__slots__": ()})


def proxy(subject: Proxied) -> Any:
    kind: type = type(subject.real)
    made: Foreign = object.__new__(_proxy_class(kind))
    object.__setattr__(made, "subject", subject)
    return made


def is_foreign(thing: object) -> bool:
    return issubclass(type(thing), Foreign)


def subject_of(thing: object) -> Proxied:
    subject: Proxied = object.__getattribute__(thing, "subject")
    return subject


def real_of(thing: object) -> Any:
    return subject_of(thing).real if is_foreign(thing) else thing
