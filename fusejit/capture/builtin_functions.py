"""The built-in functions that would tell a stand-in from what it stands for, or force a value needlessly."""

from __future__ import annotations

import builtins
import functools
import itertools
import operator
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from fusejit.capture.foreign import real_of
from fusejit.capture.library import is_traced, varies
from fusejit.tracing.guests import Guest
from fusejit.tracing.scalars import PYTHON_NUMBERS, Number, on_host
from fusejit.tracing.trace import active_trace, operation
from fusejit.tracing.tracer import Kind, Tracer, wrap

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment


def replacement(environment: Environment, real: Any) -> Callable[..., Any] | None:
    if type(real) is not types.BuiltinFunctionType or real.__self__ is not builtins:
        return None
    function = REPLACEMENTS.get(real.__name__)
    return function and functools.update_wrapper(functools.partial(function, environment), real)


def _originals(environment: Environment, kinds: Any) -> Any:
    parts = kinds.__args__ if type(kinds) is types.UnionType else kinds
    if type(parts) is tuple:
        return tuple(_originals(environment, kind) for kind in parts)
    return environment.original(kinds)


def _isinstance(environment: Environment, thing: Any, kinds: Any, /) -> bool:
    if is_traced(thing):
        # Abstract classes such as Iterable would also go by the methods of the tracer's own class.
        if environment.trace.on_device and not _is_number(thing):
            return issubclass(sys.modules["cupy"].ndarray, kinds)
        return isinstance(_example(thing), kinds)
    if isinstance(thing, kinds):
        return True
    # Only the real class knows the virtual subclasses that were registered with it.
    kind = environment.original(type(thing))
    return kind is not type(thing) and issubclass(kind, _originals(environment, kinds))


def _issubclass(environment: Environment, kind: Any, kinds: Any, /) -> bool:
    originals = _originals(environment, kinds)
    return issubclass(environment.original(kind), originals) or issubclass(real_of(kind), kinds)


def _hasattr(environment: Environment, thing: Any, name: str, /) -> bool:
    return hasattr(_example(thing) if is_traced(thing) else thing, name)


def _example(operand: Any) -> Any:
    """A real object of the type that `operand` stands for."""
    if isinstance(operand, Guest):
        return operand
    return operand.__class__(0) if _is_number(operand) else np.empty((0, 0))


def _sum(environment: Environment, items: Any, /, start: Any = 0) -> Any:
    """From Python 3.12 `sum` compensates its rounding, but only when it is given real floats."""
    numbers: list[Any] = []
    remaining = itertools.chain([start], items)
    for item in remaining:
        if type(item) is not Number and type(item) not in PYTHON_NUMBERS:
            return sum(remaining, on_host(_sum_of, *numbers) + item if numbers else item)
        numbers.append(item)
    return on_host(_sum_of, *numbers)


def _sum_of(start: Any, *numbers: Any) -> Any:
    return sum(numbers, start)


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
    "sum": _sum,
    "min": functools.partial(_extreme, min, operator.lt),
    "max": functools.partial(_extreme, max, operator.gt),
}
