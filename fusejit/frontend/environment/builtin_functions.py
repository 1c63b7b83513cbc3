"""The built-in functions that would tell a stand-in from what it stands for, or force a value needlessly."""

from __future__ import annotations

import builtins
import functools
import operator
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusejit.frontend.conversion import example_of
from fusejit.frontend.environment.foreign import real_of
from fusejit.frontend.environment.library import is_traced, varies
from fusejit.frontend.scalars import PYTHON_NUMBERS, Number, on_host
from fusejit.frontend.trace import active_trace, operation
from fusejit.frontend.tracer import Kind, Tracer, wrap

if TYPE_CHECKING:
    from fusejit.frontend.environment.environment import Environment


def replacement(environment: Environment, real: Any) -> Callable[..., Any] | None:
    if type(real) is not types.BuiltinFunctionType or real.__self__ is not builtins:
        return None
    function = REPLACEMENTS.get(real.__name__)
    return function and functools.update_wrapper(functools.partial(function, environment), real)


def _originals(environment: Environment, kinds: Any) -> Any:
    if type(kinds) is tuple or type(kinds) is types.UnionType:
        return tuple(_originals(environment, kind) for kind in getattr(kinds, "__args__", kinds))
    return environment.original(kinds)


def _isinstance(environment: Environment, thing: Any, kinds: Any, /) -> bool:
    if is_traced(thing):
        # Abstract classes such as Iterable would also go by the methods of the tracer's own class.
        return isinstance(example_of(thing), kinds)
    if isinstance(thing, kinds):
        return True
    # Only the real class knows the virtual subclasses that were registered with it.
    return isinstance(environment.original(thing), _originals(environment, kinds))


def _issubclass(environment: Environment, kind: Any, kinds: Any, /) -> bool:
    originals = _originals(environment, kinds)
    return issubclass(environment.original(kind), originals) or issubclass(real_of(kind), kinds)


def _hasattr(environment: Environment, thing: Any, name: str, /) -> bool:
    return hasattr(example_of(thing) if is_traced(thing) else thing, name)


def _getattr(environment: Environment, thing: Any, name: str, /, *default: Any) -> Any:
    if default and is_traced(thing) and not _hasattr(environment, thing, name):
        return default[0]
    return getattr(thing, name, *default)


def _is_number(thing: Any) -> bool:
    return type(thing) is Number or (type(thing) is Tracer and thing.kind is not Kind.ARRAY)


@operation
def _extreme(
    function: Callable[..., Any],
    beats: Callable[..., Any],
    environment: Environment,
    /,
    *args: Any,
    **options: Any,
) -> Any:
    """`min` or `max` of traced numbers as a selection, so that the plan does not branch on the winner."""
    if options or not args:
        return function(*args, **options)
    items = list(args[0]) if len(args) == 1 else args
    if not any(map(varies, items)):
        return function(items)
    if all(type(item) is Number or type(item) in PYTHON_NUMBERS for item in items):
        return on_host(function, *items) if len(items) > 1 else items[0]
    if not all(
        _is_number(item) or type(item) in PYTHON_NUMBERS or isinstance(item, np.number) for item in items
    ):
        return function(items)
    # The winner keeps its own type. A loop body cannot branch, so there the types are promoted.
    in_body = any(region.conditional for region in active_trace().regions)
    if len({item.__class__ for item in items}) > 1 and not in_body:
        return function(items)
    best = items[0]
    for item in items[1:]:
        is_weak = best.__class__ in PYTHON_NUMBERS and item.__class__ in PYTHON_NUMBERS
        if varies(best) or varies(item):
            chosen = np.where(beats(item, best), item, best)
            best = wrap(chosen.value, Kind.PYTHON if is_weak else Kind.SCALAR)
        else:
            best = function(best, item)
    return best


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "isinstance": _isinstance,
    "issubclass": _issubclass,
    "hasattr": _hasattr,
    "getattr": _getattr,
    "min": functools.partial(_extreme, min, operator.lt),
    "max": functools.partial(_extreme, max, operator.gt),
}
