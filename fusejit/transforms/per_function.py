"""Plans for `vjp` and `jvp`, which take their function anew in every call."""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Callable
from typing import Any

from fusejit.lru import RecentlyUsed
from fusejit.tracing.reals import compiled_again
from fusejit.tracing.trace import current_trace, lifted
from fusejit.transforms.differentiation import Function
from fusejit.transforms.dispatch import Compiled

MOST_FUNCTIONS = 32


class Applying(Compiled):
    """A transformation whose function is its first argument, so that only its plans refer to that."""

    __slots__ = ()

    has_plain_form = False

    def __init__(self, backend: str | None, name: str) -> None:
        super().__init__(_apply, backend, strict=True)
        self.__qualname__ = name

    def evaluate(self, function: Function, /, *args: object) -> object:
        raise NotImplementedError

    def transform(self, function: Function) -> Function:
        return self._joined

    def _joined(self, owners: tuple[Function, ...], /, *args: object) -> object:
        """`owners` is a function, or the two halves of a bound method."""
        return lifted(self.evaluate, types.MethodType(*owners) if len(owners) == 2 else owners[0], *args)


def _apply(function: Function, /, *args: object) -> object:
    return function(*args)


class PerFunction:
    """One compiled transformation for each function, for as long as that function lives."""

    def __init__(self, make: Callable[[str | None, str], Applying]) -> None:
        self.make = make
        self.kept: RecentlyUsed[tuple[Applying, object]] = RecentlyUsed(MOST_FUNCTIONS)

    def call(self, function: Function, backend: str | None, *args: object) -> Any:
        if not callable(function):
            raise TypeError(f"expected a function, not {type(function).__name__}")
        name = getattr(function, "__qualname__", type(function).__name__)
        if (trace := current_trace()) is not None:
            evaluate = functools.partial(lifted, self.make(backend, name).evaluate)
            return compiled_again(trace, evaluate)(function, *args)
        # A bound method is a new object at every look-up.
        owners = (function.__func__, function.__self__) if type(function) is types.MethodType else (function,)
        key = (*map(id, owners), backend)
        compiled, _ = self.kept.get(key, lambda: (self.make(backend, name), self._watch(owners, key)))
        return compiled(owners, *args)

    def _watch(self, owners: tuple[object, ...], key: tuple[object, ...]) -> object:
        forget = functools.partial(self.kept.entries.pop, key)
        return [weakref.ref(owner, forget) for owner in owners if type(owner).__weakrefoffset__]
