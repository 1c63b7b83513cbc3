"""Programs that count the time of each of their steps, for `benchmark`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from time import perf_counter_ns
from typing import ParamSpec, TypeVar

from fusejit.compiler.info import Planned
from fusejit.ir import Array

P = ParamSpec("P")
T = TypeVar("T")

timed_programs: ContextVar[list[Planned] | None] = ContextVar("timed_programs", default=None)


@contextmanager
def timing() -> Iterator[list[Planned]]:
    """The programs that calls come to need in here are new, have clocks, and join the list."""
    programs: list[Planned] = []
    token = timed_programs.set(programs)
    try:
        yield programs
    finally:
        timed_programs.reset(token)


def timed(function: Callable[P, T], clock: Array, wait: Callable[[], None]) -> Callable[P, T]:
    """A clock is one count of nanoseconds, to which native code can add too."""

    def run(*arguments: P.args, **named: P.kwargs) -> T:
        start = perf_counter_ns()
        result = function(*arguments, **named)
        wait()
        clock[0] += perf_counter_ns() - start
        return result

    return run
