"""Proxies for the functions and objects of libraries, whose code cannot be copied."""

from __future__ import annotations

import enum
from collections.abc import Callable
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

from fusejit.capture.origins import Origin
from fusejit.tracing.trace import refuse

if TYPE_CHECKING:
    from fusejit.capture.library import Library

_BINARY = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and or xor"
_OTHER = (
    "call getitem setitem delitem len iter next reversed contains enter exit bool int float complex index "
    "round lt le gt ge eq ne hash neg pos abs invert fspath"
)
FORWARDED = [f"__{name}__" for name in _OTHER.split()]
FORWARDED += [f"__{form}{name}__" for name in _BINARY.split() for form in ("", "r", "i")]
DESCRIPTIVE = frozenset({"__name__", "__qualname__", "__module__", "__doc__"})
ARRAY_PROTOCOLS = frozenset({"__array__", "__array_interface__", "__array_struct__"})


class Trust(enum.Enum):
    PURE = enum.auto()  # its results depend on its arguments alone
    SEEDED = enum.auto()  # a generator that the traced code made from a seed
    RANDOM = enum.auto()
    NONE = enum.auto()

    @staticmethod
    def of(origin: Origin) -> Trust:
        """How far to trust an object whose state may change between calls."""
        return Trust.RANDOM if origin is Origin.RANDOM else Trust.NONE


class Target(NamedTuple):
    library: Library
    real: Any
    trust: Trust
    label: str


class Foreign:
    """Passes every use to `Library`. A subclass for each class has just the special methods that it has."""

    __slots__ = ("__weakref__", "target")

    def __getattribute__(self, name: str) -> Any:
        target = target_of(self)
        if name == "__class__":
            return type(target.real)
        if name in DESCRIPTIVE:
            return getattr(target.real, name)
        if name in ARRAY_PROTOCOLS and hasattr(target.real, name):
            # NumPy is about to take its bare numbers, and lose its mask, labels or units.
            raise refuse(
                f"{target.label} is a {type(target.real).__name__}, whose own rules cannot be compiled.",
                "Use a plain NumPy array of numbers.",
            )
        return target.library.attribute(target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        target = target_of(self)
        target.library.call(target, setattr, (self, name, value), {})

    def __delattr__(self, name: str) -> None:
        target = target_of(self)
        target.library.call(target, delattr, (self, name), {})

    def __instancecheck__(self, instance: Any) -> bool:
        return isinstance(instance, target_of(self).real)

    def __subclasscheck__(self, kind: type) -> bool:
        return issubclass(real_of(kind), target_of(self).real)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Foreign, /, *args: Any, **kwargs: Any) -> Any:
        target = target_of(self)
        real = target.real
        function = real if name == "__call__" else getattr(type(real), name).__get__(real, type(real))
        return target.library.call(target, function, args, kwargs)

    return method


@lru_cache(maxsize=256)
def _proxy_class(kind: type) -> type:
    defined = {name: member for base in reversed(kind.__mro__[:-1]) for name, member in vars(base).items()}
    methods: dict[str, Any] = {
        name: defined[name] and _forward(name) for name in FORWARDED if name in defined
    }
    texts = {name: _forward(name) for name in ("__repr__", "__str__", "__format__")}
    return type(kind.__name__, (Foreign,), {**methods, **texts, "__slots__": ()})


def proxy(target: Target) -> Any:
    kind: type = type(target.real)
    made: Foreign = object.__new__(_proxy_class(kind))
    object.__setattr__(made, "target", target)
    return made


def is_foreign(thing: Any) -> bool:
    return issubclass(type(thing), Foreign)


def target_of(thing: Foreign) -> Target:
    target: Target = object.__getattribute__(thing, "target")
    return target


def real_of(thing: Any) -> Any:
    return target_of(thing).real if is_foreign(thing) else thing
