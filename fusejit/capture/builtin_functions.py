"""The built-in functions that would tell a stand-in from what it stands for, or force a value needlessly."""

from __future__ import annotations

import abc
import builtins
import functools
import itertools
import operator
import sys
import types
from collections.abc import Sequence, Sized
from typing import Any

import numpy as np

from fusejit.capture.environment import Environment
from fusejit.capture.foreign import is_foreign, real_of
from fusejit.capture.origins import Origin, inherits_from_object, origin_of
from fusejit.capture.peeks import Peek
from fusejit.rolling.letters import Letter
from fusejit.rolling.mixed import for_each_type, selected
from fusejit.rolling.ragged import Ragged
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import is_traced, value_of, varies
from fusejit.tracing.guests import Guest
from fusejit.tracing.locations import user_line
from fusejit.tracing.reals import to_keep
from fusejit.tracing.scalars import PYTHON_NUMBERS, Number, on_host
from fusejit.tracing.trace import Function, active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.tree import leaves_of

BY_TYPE = (isinstance, hasattr, min, max)


def replacement(environment: Environment, real: Any) -> Function | None:
    if type(real) is not types.BuiltinFunctionType or real.__self__ is not builtins:
        return None
    function = REPLACEMENTS.get(real.__name__)
    if function is None:
        return None
    bound = functools.partial(function, environment)
    return functools.update_wrapper(
        functools.partial(for_each_type, bound) if real in BY_TYPE else bound, real
    )


def _originals(environment: Environment, kinds: Any) -> Any:
    parts = kinds.__args__ if type(kinds) is types.UnionType else kinds
    if type(parts) is tuple:
        return tuple(_originals(environment, kind) for kind in parts)
    return environment.original(kinds)


def _isinstance(environment: Environment, thing: object, kinds: Any, /) -> bool:
    if is_traced(thing):
        # Abstract classes such as Iterable would also go by the methods of the tracer's own class.
        if environment.trace.on_device and not _is_number(thing):
            return issubclass(sys.modules["cupy"].ndarray, kinds)
        return isinstance(_example(thing), kinds)
    # Only the real class knows the virtual subclasses that were registered with it.
    kind = thing.__class__ if is_foreign(thing) else environment.original(type(thing))
    return _is_registered(environment, kind, kinds) or isinstance(thing, kinds)


def _is_registered(environment: Environment, kind: type, kinds: object) -> bool:
    """Whether the real class is a subclass of a real abstract one, as it may come to be later."""
    bases = [base for base in leaves_of(_originals(environment, kinds)) if type(base) is abc.ABCMeta]
    found = issubclass(kind, tuple(bases))
    if bases and not found and any(origin_of(each) is Origin.USER for each in (kind, *bases)):
        environment.conditions.require("not issubclass({}, {})", kind, tuple(bases))
    return found


def _issubclass(environment: Environment, kind: Any, kinds: Any, /) -> bool:
    original, originals = environment.original(kind), _originals(environment, kinds)
    return (
        _is_registered(environment, original, kinds)
        or issubclass(original, originals)
        or issubclass(real_of(kind), kinds)
    )


def _hasattr(environment: Environment, thing: object, name: str, /) -> bool:
    if isinstance(thing, Guest):
        return thing._attempt(functools.partial(thing._has, name), hasattr, name)
    return hasattr(_example(thing) if is_traced(thing) else thing, name)


def _example(operand: Any) -> object:
    """A real object of the type that `operand` stands for."""
    if isinstance(operand, Guest):
        return operand
    return operand.__class__(0) if _is_number(operand) else np.empty((0, 0))


def _len(environment: Environment, thing: Sized, /) -> object:
    if type(thing) is Ragged:
        return thing.shape[0]
    return thing.length() if isinstance(thing, Peek) else len(thing)


def _ord(environment: Environment, letter: Any, /) -> object:
    return letter._code if type(letter) is Letter else ord(letter)


def _id(environment: Environment, thing: object, /) -> object:
    """That of the real object, which the next call may replace."""
    trace = environment.trace
    if (link := environment.links.get(id(thing))) is not None and not is_traced(thing):
        slot = environment.fetch(link.real, link.place)
    elif type(thing) is Number:
        slot = thing.slot
    elif isinstance(thing, Tracer) and thing.origin is not None:
        slot = thing.origin
    elif isinstance(thing, Tracer) and trace.scopes.can_force:  # it has no real object until it is given one
        environment.commit(f"it takes the id of a new array ({user_line()})")
        return id(to_keep(trace, [thing])[0])
    else:
        return id(real_of(thing))
    return id(slot.content) if trace.is_eager else Number(trace, trace.recording.call(id, slot))


def _hash(environment: Environment, thing: object, /) -> object:
    link = environment.links.get(id(thing))
    if link is None or not inherits_from_object(type(link.real), "__hash__"):
        return hash(thing)
    trace = environment.trace
    slot = trace.recording.call(hash, environment.fetch(link.real, link.place))
    return slot.content if trace.is_eager else Number(trace, slot)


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


def _getattr(environment: Environment, thing: object, name: str, /, *default: object) -> object:
    if default and is_traced(thing) and not _hasattr(environment, thing, name):
        return default[0]
    return getattr(thing, name, *default)


def _is_number(thing: object) -> bool:
    return type(thing) is Number or (type(thing) is Tracer and thing.kind is not Kind.ARRAY)


def _extreme(
    function: Function,
    beats: Function,
    environment: Environment,
    /,
    *args: Any,
    **options: object,
) -> object:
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
    trace = active_trace()
    if len({item.__class__ for item in items}) > 1 and trace.scopes.conditional is None:
        return function(items)
    if trace.memory.nest is not None and trace.memory.nest.is_innermost:
        return functools.reduce(functools.partial(for_each_type, _winner, beats), items)
    return trace.surface.attempt(trace, functools.partial(_select, function, beats, items), function, [items])


def _winner(beats: Function, best: object, item: object) -> object:
    wins = value_of(beats(item, best))
    return selected([(wins, item), (~wins, best)])


def _select(function: Function, beats: Function, items: Sequence[Any]) -> object:
    best = items[0]
    for item in items[1:]:
        is_weak = best.__class__ in PYTHON_NUMBERS and item.__class__ in PYTHON_NUMBERS
        if varies(best) or varies(item):
            chosen = tnp.where(beats(item, best), item, best)
            best = wrap(chosen.value, Kind.PYTHON if is_weak else Kind.SCALAR)
        else:
            best = function(best, item)
    return best


REPLACEMENTS: dict[str, Function] = {
    "isinstance": _isinstance,
    "issubclass": _issubclass,
    "hasattr": _hasattr,
    "getattr": _getattr,
    "len": _len,
    "ord": _ord,
    "id": _id,
    "hash": _hash,
    "sum": _sum,
    "min": functools.partial(_extreme, min, operator.lt),
    "max": functools.partial(_extreme, max, operator.gt),
}
