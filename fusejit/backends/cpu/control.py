"""Loops and branches as LLVM text. Variables live on the stack, and LLVM turns them into registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fusejit.backends.cpu.memory import Lanes
from fusejit.lanes.language import Lane


class StackVariable:
    def __init__(self, start: Lane) -> None:
        assert isinstance(start.emitter, Lanes)
        self.lanes, self.dtype = start.emitter, start.dtype
        self.slot = self.lanes.code.alloca(self.lanes.type(start.dtype), 64)
        self.set(start)

    def get(self) -> Lane:
        return self.lanes.emit(self.dtype, f"load {self.lanes.type(self.dtype)}, ptr {self.slot}")

    def set(self, lane: Lane) -> None:
        self.lanes.code.line(f"store {self.lanes.typed(lane)}, ptr {self.slot}")


def least(a: Lane, b: Lane) -> Lane:
    return (a < b).select(a, b)


def greatest(a: Lane, b: Lane) -> Lane:
    return (a < b).select(b, a)


@contextmanager
def branch(scalars: Lanes, condition: Lane) -> Iterator[None]:
    code = scalars.code
    taken, after = code.label(), code.label()
    code.line(f"br i1 {condition.text}, label %{taken}, label %{after}")
    code.begin(taken)
    yield
    code.line(f"br label %{after}")
    code.begin(after)


@contextmanager
def loop_while(scalars: Lanes, condition: Callable[[], Lane]) -> Iterator[None]:
    """Tests before the loop and at its end: nothing in the short pass pipeline would rotate it."""
    code = scalars.code
    body, after = code.label(), code.label()
    code.line(f"br i1 {condition().text}, label %{body}, label %{after}")
    code.begin(body)
    yield
    code.line(f"br i1 {condition().text}, label %{body}, label %{after}")
    code.begin(after)


@contextmanager
def count(scalars: Lanes, start: Lane, stop: Lane, also: Callable[[], Lane] | None = None) -> Iterator[Lane]:
    counter = StackVariable(start)
    with loop_while(scalars, lambda: (counter.get() < stop) & also() if also else counter.get() < stop):
        current = counter.get()
        yield current
        counter.set(current + 1)
