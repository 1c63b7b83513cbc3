"""What traced code did to the stand-ins of outside objects."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

MISSING = object()  # the value of a name that is not bound


class Write(NamedTuple):
    """`perform(*operands)` repeats the change, once the real objects replace the stand-ins among them."""

    label: str
    perform: Callable[..., object]
    operands: tuple[object, ...]


class Tracked:
    """Keeps a stand-in and its real object in step."""

    def writes(self) -> Iterable[Write]:
        """What traced code has changed since the last `mark`."""
        raise NotImplementedError

    def mark(self) -> None:
        """The writes have been made. What another thread has changed meanwhile is left for `refresh`."""
        raise NotImplementedError

    def refresh(self) -> None:
        """Follow the real object wherever either has changed since the last `mark`."""
        raise NotImplementedError

    def close(self) -> None:
        """Break any cycle of references."""


def changed_names(before: Mapping[str, object], after: Mapping[str, object]) -> Iterator[tuple[str, object]]:
    """Each name whose binding differs, with its new value or MISSING."""
    for name in {**after, **before}:
        value = after.get(name, MISSING)
        if value is not before.get(name, MISSING):
            yield name, value


def bind(namespace: dict[str, object], name: str, value: object) -> None:
    if value is MISSING:
        namespace.pop(name, None)
    else:
        namespace[name] = value
