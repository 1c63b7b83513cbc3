"""Compilers, late imports and the disk cache run on a thread of their own, one job at a time.

They need more stack than the caller may have. They catch exceptions and run finalisers, either of which would
swallow what a signal handler raises, and handlers run only on the main thread. And they hold locks, so a fork
waits for the job at hand.
"""

from __future__ import annotations

import atexit
import functools
import importlib
import logging  # noqa: F401  (its fork hook takes a lock that a job may need, so it must run after ours)
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import ParamSpec, TypeVar

from fusejit.system import ThreadStart, on_fork, start_thread

P = ParamSpec("P")
T = TypeVar("T")

STACK_BYTES = 16 << 20

_turn = threading.RLock()
_held_over_fork = [_turn]  # in the order in which a job takes them
_waiting: dict[int, Callable[[], None]] = {}
_thread = threading.local()


def on_compile_thread(function: Callable[P, T]) -> Callable[P, T]:
    """A caller that is interrupted stops waiting, and the job finishes without it."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        if getattr(_thread, "has_turn", False) or sys.is_finalizing():
            return function(*args, **kwargs)
        results: list[T] = []
        errors: list[BaseException] = []

        def job() -> None:
            try:
                results.append(function(*args, **kwargs))
            except BaseException as error:
                errors.append(error)

        _run_and_wait(job)
        if errors:
            raise errors.pop()
        return results.pop()

    return call


def imported(name: str) -> ModuleType:
    """For a late import. A child forked in the middle of one would wait for its lock for ever."""
    if name not in sys.modules:
        on_compile_thread(importlib.import_module)(name)
    return importlib.import_module(name)


def hold_over_fork(lock: threading.RLock) -> None:
    """For a compiler's own lock, which other libraries take too. Call it from a job."""
    _held_over_fork.append(lock)


def _run_and_wait(job: Callable[[], None]) -> None:
    """`threading` can choose a stack size only for the whole process, so the thread is the system's."""
    done = threading.Lock()
    done.acquire()

    def take_turn() -> None:
        with _turn:
            _thread.has_turn = True
            job()
            _thread.has_turn = False
        done.release()

    _waiting[id(done)] = take_turn
    if (release := start_thread(_start, id(done), STACK_BYTES)) is None:
        _waiting.pop(id(done))()
        return
    try:
        done.acquire()
    except BaseException:
        release(False)
        raise
    release(True)


_start = ThreadStart(lambda key: _waiting.pop(key)())


def _acquire_locks() -> None:
    for lock in _held_over_fork:
        lock.acquire()


def _release_locks() -> None:
    for lock in reversed(_held_over_fork):
        lock.release()


on_fork(before=_acquire_locks, after_in_parent=_release_locks, after_in_child=_release_locks)


@atexit.register
def _finish_job() -> None:
    """LLVM must not be at work while the process destroys its globals."""
    with _turn:
        pass
