"""Functions under `functools.cache`. The real cache is asked, as the plain function would ask it."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable
from typing import Any

from fusejit.capture.environment import Environment
from fusejit.capture.guards import Place
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.scalars import pinned
from fusejit.tracing.trace import current
from fusejit.tracing.tracer import Tracer

# For each cache: its misses so far, and hashes of the keys that it has been asked for since the last of them.
_asked: weakref.WeakKeyDictionary[object, tuple[int, set[int]]] = weakref.WeakKeyDictionary()


def memoised(environment: Environment, real: Any, place: Place) -> Callable[..., object]:
    def is_outside(key: object) -> bool:
        return id(key) in environment.links or (isinstance(key, type) and id(key) in environment.seen)

    def lookup(*args: object, **kwargs: object) -> object:
        args, kwargs = tuple(map(_as_key, args)), {name: _as_key(key) for name, key in kwargs.items()}
        if not all(is_atom(key) or is_outside(key) for key in (*args, *kwargs.values())):
            return environment.call_unknown(real, args, kwargs, place.label)
        keys = tuple(map(environment.original, args))
        named = {name: environment.original(key) for name, key in kwargs.items()}
        asked = hash((keys, *named.items()))
        try:
            # On a miss the function runs, and must see what has been written so far.
            if not (environment.trace.memory.written or environment.writes()):
                for tracked in environment.tracked.values():
                    tracked.mark()
                return _ask(environment, real, keys, named, place.label)
            misses, known = _asked.get(real, (None, ()))
            if misses == _misses(real) and asked in known:
                environment.conditions.require("{}({}) == {}", _misses, real, misses)
                return _ask(environment, real, keys, named, place.label)
            return environment.call_unknown(real, args, kwargs, place.label)
        finally:
            if _asked.get(real, (None,))[0] != _misses(real):
                _asked[real] = _misses(real), set()
            _asked[real][1].add(asked)

    for name in ("cache_info", "cache_clear"):
        setattr(
            lookup,
            name,
            functools.partial(environment.call_unknown, getattr(real, name), (), {}, place.label),
        )
    return lookup


def _as_key(key: object) -> object:
    if type(key) is tuple:
        return tuple(map(_as_key, key))
    return key.forced() if isinstance(key, Tracer) and not key.is_mutable else pinned(key)


def _misses(cache: Any) -> int:
    return int(cache.cache_info().misses)


def _ask(
    environment: Environment, real: Any, keys: tuple[Hashable, ...], named: dict[str, object], label: str
) -> object:
    ask, misses = functools.partial(real, *keys, **named), _misses(real)
    environment.trace.before_effect()
    token = current.set(None)
    try:
        answer = ask()
    finally:
        current.reset(token)
        # If the function has run, a second attempt would not run it again: the cache has its answer.
        if _misses(real) != misses:
            arrivals = environment.arrivals
            environment.refresh()
            if environment.arrivals != arrivals:
                environment.trace.retrace_always(f"{label} changes what the function reads")
    guards = environment.conditions
    return environment.read(
        answer, guards.hold(Place(f"{guards.constant(ask)}()", f"{label}()", (id(real), *keys)))
    )
