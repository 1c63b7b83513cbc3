"""Mirrors of the user's classes: the same hierarchy, with stand-ins for methods and class attributes.

A mirror is not a subclass of its original, so `super()` never reaches an untraced method, and the
user's classes gain no subclasses and run no registration hooks.
"""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from fusejit.capture.atoms import is_atom
from fusejit.capture.bytecode import is_loading_to_append
from fusejit.capture.converters import for_frame
from fusejit.capture.guards import Source
from fusejit.capture.origins import Origin, origin_of
from fusejit.capture.writes import MISSING, Write, changed_names

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

# Python keeps these for each class by itself.
MACHINERY = frozenset({"__dict__", "__weakref__", "__slotnames__", "__abstractmethods__", "_abc_impl"})
# A stand-in's birth or death is no event in the user's program.
LIFE_CYCLE = frozenset({"__init_subclass__", "__del__"})
# These read the attribute dict without going through the instance.
READS_EVERY_ATTRIBUTE = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})


class ClassAttribute:
    """Substitutes and guards a class's attribute when it is first used."""

    def __init__(self, environment: Environment, real: Any, source: Source) -> None:
        self.environment, self.real, self.source = environment, real, source
        self.value = MISSING

    def stand_in(self) -> Any:
        if self.value is MISSING:
            self.value = self.environment.read(self.real, self.source)
        return self.value

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        value = self.stand_in()
        get = getattr(type(value), "__get__", None)
        return value if get is None else get(value, instance, owner)


class DataAttribute(ClassAttribute):
    def __set__(self, instance: Any, value: Any) -> None:
        self.stand_in().__set__(instance, value)

    def __delete__(self, instance: Any) -> None:
        self.stand_in().__delete__(instance)


def mirror_class(environment: Environment, real: type, source: Source) -> type:
    guards, members = environment.conditions, vars(real)
    holder = guards.pin(members, real.__name__)._replace(address=id(real))
    # A new name may hide an inherited one.
    guards.require("(*{},) == {}", holder, tuple(members))
    guards.require("{}.__mro__ is {}", source, real.__mro__)
    wanted = {
        name: member
        for name, member in members.items()
        if name not in MACHINERY | LIFE_CYCLE and type(member) is not types.MemberDescriptorType
    }
    settings = {name: member for name, member in wanted.items() if _is_setting(name, member)}
    bases = tuple(environment.substitute(base) for base in real.__bases__)
    metaclass = environment.substitute(type(real))
    native: Any = next(base for base in type(real).__mro__ if origin_of(base) is not Origin.USER)
    mirror: type = native.__new__(
        metaclass, real.__name__, bases, {**settings, "__qualname__": real.__qualname__}
    )
    environment.remember(real, mirror, source)

    own = {}
    for name, member in wanted.items():
        if name not in vars(mirror):
            is_data = hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
            place = guards.item(holder, name, f"{real.__name__}.{name}")
            own[name] = (DataAttribute if is_data else ClassAttribute)(environment, member, place)
            type.__setattr__(mirror, name, own[name])
    if "__abstractmethods__" in members:
        type.__setattr__(mirror, "__abstractmethods__", members["__abstractmethods__"])
    for name in ("__getattribute__", "__delattr__"):
        _load_before(name, environment, mirror, own.get(name))
    watched = Mirror(real, mirror)
    environment.tracked.append(watched)
    environment.mirrors.append(watched)
    if environment.lists_attributes:
        watched.load_all()
    return mirror


def has_own_behaviour(kind: Any) -> bool:
    """Whether an enum or exception class has methods of the user's, or values that may change."""
    own = {
        name: member
        for base in kind.__mro__
        if origin_of(base) is Origin.USER
        for name, member in vars(base).items()
    }
    code = (getattr(member, "fget", None) or getattr(member, "__func__", member) for member in own.values())
    if any(type(part) is types.FunctionType and origin_of(part) is Origin.USER for part in code):
        return True
    if issubclass(kind, enum.Enum):
        return not all(is_atom(member.value) for member in kind.__members__.values())
    return not all(name.startswith("__") for name in own)


def _is_setting(name: str, member: Any) -> bool:
    """Whether a member is data such as `__slots__`, which Python and its libraries read directly."""
    is_special = name.startswith("__") and name.endswith("__")
    return is_special and not callable(member) and not hasattr(type(member), "__get__")


def _load_before(method: str, environment: Environment, mirror: type, own: ClassAttribute | None) -> None:
    instances = environment.instances

    def load_and_proceed(self: Any, name: str) -> Any:
        frame = sys._getframe(1)
        if (attributes := instances.get(id(self))) is not None:
            if (
                own is None
                and is_loading_to_append(frame)
                and (log := attributes.unread_list(name)) is not None
            ):
                return log
            if name in READS_EVERY_ATTRIBUTE:
                attributes.load_all()
            elif name != "__class__":
                attributes.load(name)
        inherited: Any = super(mirror, self)
        proceed = getattr(inherited, method) if own is None else own.__get__(self, type(self))
        return for_frame(environment, proceed(name), frame)

    type.__setattr__(mirror, method, load_and_proceed)


class Mirror:
    """Watches a mirror class."""

    def __init__(self, real: type, mirror: type) -> None:
        self.real, self.mirror = real, mirror
        self.before = dict(vars(mirror))

    def load_all(self) -> None:
        """Put the stand-ins themselves in the class, for code that goes through `vars` of it."""
        for name, member in list(vars(self.mirror).items()):
            if isinstance(member, ClassAttribute) and not name.startswith("__"):
                self.before[name] = member.stand_in()
                type.__setattr__(self.mirror, name, self.before[name])

    def writes(self) -> Iterator[Write]:
        for name, value in changed_names(self.before, vars(self.mirror)):
            if name not in MACHINERY and name != "__annotations__":  # made when first asked for
                yield Write(
                    f"{self.real.__name__}.{name}", partial(_bind_in_class, self.real, name), (value,)
                )


def _bind_in_class(kind: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(kind, name, value)
    elif name in vars(kind):
        type.__delattr__(kind, name)
