"""What keeps a forked child from inheriting a lock that a thread of its parent held."""

from __future__ import annotations

import functools
import threading
import weakref
from typing import TYPE_CHECKING

from fusejit.system import on_fork

_locks: weakref.WeakSet[threading.RLock] = weakref.WeakSet()


def renewed_lock() -> threading.RLock:
    """A lock that is free in a child, for state that is usable even if a change to it was cut short."""
    lock = threading.RLock()
    _locks.add(lock)
    return lock


def _renew_locks() -> None:
    for lock in _locks:
        lock._at_fork_reinit()  # type: ignore[attr-defined]  # as `logging` does


on_fork(after_in_child=_renew_locks)

if TYPE_CHECKING:
    from functools import cached_property as cached_property
else:

    class cached_property(functools.cached_property):
        """Without the lock that Python 3.11's holds, for all instances at once, while it computes."""

        def __get__(self, instance: object, owner: type | None = None) -> object:
            if instance is None:
                return self
            return instance.__dict__.setdefault(self.attrname, self.func(instance))
