"""Mirrors of the user's classes: the same hierarchy, with stand-ins for methods and class attributes.

A mirror is not a subclass of its original, so `super()` never reaches an untraced method, and the
user's classes gain no subclasses and run no registration hooks.
"""

from __future__ import annotations

import enum
import sys
import types
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

from fusejit.capture.converters import for_frame
from fusejit.capture.environment import Environment
from fusejit.capture.guards import NOWHERE, Place
from fusejit.capture.objects import Attributes
from fusejit.capture.origins import Origin, inherits_from_object, origin_of
from fusejit.capture.writes import MISSING, Tracked, Write, changed_names
from fusejit.tracing.atoms import are_atoms, is_atom, same_items
from fusejit.tracing.trace import current

T = TypeVar("T")

# Python keeps these for each class by itself.
MACHINERY = frozenset({"__dict__", "__weakref__", "__slotnames__", "__abstractmethods__", "_abc_impl"})
# And it makes these when they are first asked for.
ANNOTATIONS = frozenset({"__annotations__", "__annotations_cache__", "__annotate_func__"})
# A mirror's birth is no event in the user's program, and nor is the death of a stand-in.
LIFE_CYCLE = frozenset({"__init_subclass__", "__del__"})
# Python and its libraries read these straight from the class.
_SETTINGS = (
    "__slots__ __module__ __doc__ __annotations__ __annotate_func__ __annotations_cache__ __match_args__ "
    "__orig_bases__ __parameters__ __type_params__ __dataclass_fields__ __dataclass_params__ "
    "__static_attributes__ __firstlineno__ __protocol_attrs__ __non_callable_proto_members__ "
    "__array_priority__ "
)
SETTINGS = frozenset(_SETTINGS.split())
# These read the attribute dict without going through the instance.
READS_EVERY_ATTRIBUTE = frozenset({"__dict__", "__getstate__", "__reduce__", "__reduce_ex__"})


class ClassAttribute:
    """Substitutes and guards a class's attribute when it is first used."""

    def __init__(self, environment: Environment, real: object, place: Place) -> None:
        self.environment, self.real, self.place = environment, real, place
        self.value = MISSING

    def stand_in(self) -> Any:
        if self.value is MISSING:
            self.value = self.environment.read(self.real, self.place)
        return self.value

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        value = self.stand_in()
        get = getattr(type(value), "__get__", None)
        return value if get is None else get(value, instance, owner)


class DataAttribute(ClassAttribute):
    def __set__(self, instance: object, value: object) -> None:
        self.stand_in().__set__(instance, value)

    def __delete__(self, instance: object) -> None:
        self.stand_in().__delete__(instance)


def mirror_class(environment: Environment, real: type, place: Place) -> type:
    guards, members = environment.conditions, vars(real)
    holder = guards.pin(members, real.__name__)._replace(address=id(real))
    # A new name may hide an inherited one.
    guards.require("(*{},) == {}", holder, tuple(members))
    guards.require("{}.__mro__ is {}", place, real.__mro__)
    wanted = {
        name: member
        for name, member in members.items()
        if name not in MACHINERY | LIFE_CYCLE and type(member) is not types.MemberDescriptorType
    }
    settings = {name: member for name, member in wanted.items() if _is_setting(name, member)}
    # An assignment would go to the metaclass's property, so these are there from the start.
    own = {
        name: _attribute(environment, member, guards.item(holder, name, f"{real.__name__}.{name}"))
        for name, member in wanted.items()
        if _is_behind_metaclass(real, name)
    }
    bases = tuple(environment.substitute(base) for base in real.__bases__)
    metaclass = environment.substitute(type(real))
    native: Any = next(base for base in type(real).__mro__ if origin_of(base) is not Origin.USER)
    mirror: type = native.__new__(
        metaclass, real.__name__, bases, {**settings, **own, "__qualname__": real.__qualname__}
    )
    environment.remember(real, mirror, place)

    for name, member in wanted.items():
        if name not in vars(mirror):
            own[name] = _attribute(environment, member, guards.item(holder, name, f"{real.__name__}.{name}"))
            type.__setattr__(mirror, name, own[name])
    if "__abstractmethods__" in members:
        type.__setattr__(mirror, "__abstractmethods__", members["__abstractmethods__"])
    for name in ("__getattribute__", "__delattr__"):
        _load_before(name, environment, mirror, own.get(name))
    if "__del__" in members:
        finaliser = ClassAttribute(environment, members["__del__"], guards.item(holder, "__del__", "__del__"))
        _finalise_own_instances(environment, mirror, finaliser)
    if inherits_from_object(real, "__repr__"):
        type.__setattr__(mirror, "__repr__", lambda self: object.__repr__(environment.original(self)))
    watched = environment.registry(Mirror)[id(real)] = Mirror(environment, real, mirror)
    environment.track(watched)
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


def kept_real(environment: Environment, real: T, kind: type) -> T:
    """Enums and exceptions must stay themselves, so what their own methods read goes unseen."""
    members = [vars(member) for member in kind.__members__.values()] if issubclass(kind, enum.Enum) else []
    is_exception = issubclass(type(real), BaseException)
    extras = _extras([*members, vars(real)] if is_exception else members)
    if has_own_behaviour(kind) or not are_atoms(extras):
        environment.trace.retrace_always(
            f"it uses {kind.__name__}, whose methods and values cannot be guarded"
        )
    elif extras:
        environment.conditions.require("{}({}({}), {})", same_items, _extras, members or [vars(real)], extras)
    elif members:
        environment.conditions.require("sum(map(len, {})) == {}", members, sum(map(len, members)))
    return real


def _extras(attributes: Sequence[dict[str, object]]) -> list[object]:
    """The names and values that the user has set on these objects."""
    return [part for each in attributes for pair in each.items() if pair[0][-1] != "_" for part in pair]


def _is_behind_metaclass(kind: type, name: str) -> bool:
    metaclass: type = type(kind)
    found = next((vars(base)[name] for base in metaclass.__mro__ if name in vars(base)), None)
    return not name.startswith("__") and hasattr(type(found), "__set__")


def _is_setting(name: str, member: object) -> bool:
    return name in SETTINGS or (member is None and name.startswith("__"))


def _finalise_own_instances(environment: Environment, mirror: type, finaliser: ClassAttribute) -> None:
    """An instance that traced code makes and drops is finalised in the trace, like any other code."""

    def finalise(self: object) -> None:
        if environment.trace is current.get() and id(self) not in environment.links:
            finaliser.__get__(self, type(self))()

    def initialise(self: object, *args: object, **kwargs: object) -> None:
        if mirror.__weakrefoffset__:
            environment.finalised[id(self)] = self
        inherited: Any = super(mirror, self)
        (inherited.__init__ if own is None else own.__get__(self, type(self)))(*args, **kwargs)

    own = vars(mirror).get("__init__")
    type.__setattr__(mirror, "__del__", finalise)
    type.__setattr__(mirror, "__init__", initialise)


def _load_before(method: str, environment: Environment, mirror: type, own: ClassAttribute | None) -> None:
    instances = environment.registry(Attributes)

    def load_and_proceed(self: object, name: str) -> object:
        frame = sys._getframe(1)
        if (attributes := instances.get(id(self))) is not None:
            is_plain_read = own is None and method == "__getattribute__"
            if is_plain_read and (container := attributes.unread_container(name, frame)) is not None:
                return container
            if name in READS_EVERY_ATTRIBUTE:
                attributes.load_all()
            elif name != "__class__":
                attributes.load(name)
        inherited: Any = super(mirror, self)
        proceed = getattr(inherited, method) if own is None else own.__get__(self, type(self))
        return for_frame(environment, proceed(name), frame)

    type.__setattr__(mirror, method, load_and_proceed)


class Mirror(Tracked):
    """Watches a mirror class."""

    def __init__(self, environment: Environment, real: type, mirror: type) -> None:
        self.environment, self.real, self.mirror = environment, real, mirror
        self.before = dict(vars(mirror))
        self.expected = dict(vars(real))

    def load_all(self) -> None:
        """Put the stand-ins themselves in the class, for code that goes through `vars` of it."""
        for name, member in list(vars(self.mirror).items()):
            is_plain = not (name.startswith("__") or _is_behind_metaclass(self.real, name))
            if isinstance(member, ClassAttribute) and is_plain:
                self.before[name] = member.stand_in()
                type.__setattr__(self.mirror, name, self.before[name])

    def writes(self) -> Iterator[Write]:
        for name, value in changed_names(self.before, vars(self.mirror)):
            if name not in MACHINERY and name not in ANNOTATIONS:
                yield Write(
                    f"{self.real.__name__}.{name}", partial(_bind_in_class, self.real, name), (value,)
                )

    def mark(self) -> None:
        for name, _ in changed_names(self.before, vars(self.mirror)):
            self.expected[name] = vars(self.real).get(name, MISSING)
        self.before = dict(vars(self.mirror))

    def refresh(self) -> None:
        now = dict(vars(self.real))
        changed = dict(changed_names(self.expected, now)) | dict(
            changed_names(self.before, vars(self.mirror))
        )
        for name in changed.keys() - MACHINERY - SETTINGS:
            member = now.get(name, MISSING)
            self.environment.note_arrival(member)
            _bind_in_class(
                self.mirror,
                name,
                member if member is MISSING else _attribute(self.environment, member, NOWHERE),
            )
        self.before, self.expected = dict(vars(self.mirror)), now

    def close(self) -> None:
        """Only the collector frees a class, so the mirror must hold nothing that is the call's."""
        for name, member in list(vars(self.mirror).items()):
            if isinstance(member, ClassAttribute):
                member.value = MISSING
            elif member is not self.before.get(name) and name not in MACHINERY:
                _bind_in_class(self.mirror, name, MISSING)


def _attribute(environment: Environment, member: object, place: Place) -> ClassAttribute:
    is_data = hasattr(type(member), "__set__") or hasattr(type(member), "__delete__")
    return (DataAttribute if is_data else ClassAttribute)(environment, member, place)


def _bind_in_class(kind: type, name: str, value: object) -> None:
    if value is not MISSING:
        type.__setattr__(kind, name, value)
    elif name in vars(kind):
        type.__delattr__(kind, name)
