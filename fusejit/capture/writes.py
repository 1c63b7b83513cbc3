"""What traced code did to the stand-ins of outside objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

MISSING: Any = object()  # the value of a name that is not bound


class Write(NamedTuple):
    """`perform(*operands)` repeats the change, once the real objects replace the stand-ins among them."""

    label: str
    perform: Callable[..., Any]
    operands: tuple[Any, ...]


class Tracked(Protocol):
    def writes(self) -> Iterable[Write]: ...


def changed_names(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Each name whose binding differs, with its new value or MISSING."""
    for name in {**after, **before}:
        value = after.get(name, MISSING)
        if value is not before.get(name, MISSING):
            yield name, value


def bind(namespace: dict[str, Any], name: str, value: Any) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value
