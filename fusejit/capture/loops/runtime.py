"""What rewritten code calls. Outside a trace, and wherever nothing varies, each does as Python would."""

from __future__ import annotations

import builtins
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

import numpy as np

from fusejit.capture.cells import contents_of
from fusejit.capture.environment import Environment, Globals
from fusejit.capture.loops import junctions, progress, rewriting
from fusejit.capture.loops.attempts import LoopSite
from fusejit.capture.loops.driver import LoopDriver, can_roll, plain_turns, while_true
from fusejit.capture.loops.iterations import MAKERS, Iteration
from fusejit.capture.loops.list_variables import as_list, growing, original
from fusejit.capture.loops.list_variables import copied as copied
from fusejit.capture.loops.list_variables import given_up as given_up
from fusejit.capture.loops.list_variables import listed as listed
from fusejit.capture.loops.list_variables import nested as nested
from fusejit.capture.loops.list_variables import rebound as rebound
from fusejit.capture.loops.state import State
from fusejit.capture.loops.steps import DeadEnd, Turn
from fusejit.ir import Source, Value
from fusejit.rolling.builder import NestBuilder, flag
from fusejit.rolling.holders import UNSET, numbers_in
from fusejit.rolling.letters import Letter
from fusejit.rolling.lists import GrowingList
from fusejit.rolling.mixed import UNBOUND, Mixed, for_each_type, number_type
from fusejit.rolling.nested_lists import NestedList
from fusejit.rolling.tables import item_of as item_of
from fusejit.rolling.truth import truth_value
from fusejit.tracing.locations import describe_problem, user_frame, user_line
from fusejit.tracing.nesting import RaisedInLoop
from fusejit.tracing.storage import SHARED
from fusejit.tracing.trace import current, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

Thunk = Callable[[], object]
Names = tuple[str, ...]
DECIDED = {truth: (Turn(truth=truth),) for truth in (False, True)}
STACKING = (
    np.array,
    np.asarray,
    np.stack,
    np.vstack,
    np.concatenate,
    np.sum,
    np.mean,
    np.std,
    np.var,
    np.min,
    np.max,
)
EXTREMES: dict[object, object] = {builtins.min: operator.lt, builtins.max: operator.gt}


def _nest() -> NestBuilder | None:
    trace = current.get()
    nest = None if trace is None else trace.memory.nest
    return nest if isinstance(nest, NestBuilder) and nest.is_innermost and not nest.trace.depth else None


def _environment(nest: NestBuilder) -> Environment:
    return nest.trace.environment  # type: ignore[return-value]


def _decide(test: object) -> tuple[Any, Value | bool]:
    if type(test) is bool:
        return None, test
    nest = _nest()
    return nest, bool(test) if nest is None else truth_value(nest, test)


def is_rolling() -> bool:
    return _nest() is not None


def unset() -> object:
    return UNSET


def bound(item: object) -> object:
    return item.without(lambda option: option is UNBOUND) if type(item) is Mixed else item


def truth(test: object) -> object:
    """For the test of a `while`, it stays undecided: the loop may yet be rolled."""
    trace = current.get()
    if type(test) is bool or not can_roll(trace):
        return bool(test)
    found = truth_value(_nest(), test)
    return found if isinstance(found, bool) else wrap(found, Kind.PYTHON)


def negated(test: object) -> object:
    found = _decide(test)[1]
    return not found if isinstance(found, bool) else wrap(~found, Kind.PYTHON)


def identical(a: object, b: object, expected: bool) -> object:
    compare = operator.is_ if expected else operator.is_not
    return (
        for_each_type(_identical, compare, a, b) if Mixed in (type(a), type(b)) else _identical(compare, a, b)
    )


def _identical(compare: Callable[[object, object], bool], a: Any, b: Any) -> object:
    """A traced bool of Python's is `True` or `False` itself."""
    if type(a) is Tracer and type(b) is Tracer and b.storage in (a.storage.twins or ()):
        raise refuse(SHARED)
    if Letter in (type(a), type(b)) and isinstance(a, str) and isinstance(b, str):
        raise refuse("a loop cannot compare a string's letters with `is`.")
    if all(number_type(x) == (Kind.PYTHON, np.dtype(bool)) for x in (a, b)):
        return a == b if compare is operator.is_ else a != b
    return compare(a, b)


def branch(test: object, probe: Any, live: Names, read: Names) -> Iterable[Turn]:
    """What the variables in `read` lead to is followed too: the other side, or another name, may see it."""
    nest, found = _decide(test)
    if isinstance(found, bool):
        return DECIDED[found]
    cells = dict(zip(probe.__code__.co_freevars, probe.__closure__ or (), strict=True))
    roots = [contents_of(cells[name]) for name in read]
    return junctions.sides(nest, found, State(_environment(nest), probe, live, *roots))


def choose(test: object, then: Thunk, otherwise: Thunk) -> object:
    nest, found = _decide(test)
    if isinstance(found, bool):
        return then() if found else otherwise()
    return junctions.chosen(
        nest, found, State(_environment(nest), unset, None, then, otherwise), then, otherwise
    )


def both(first: object, second: Thunk) -> object:
    return choose(first, second, lambda: first)


def either(first: object, second: Thunk) -> object:
    return choose(first, lambda: first, second)


def call(probe: Thunk, live: tuple[str, ...]) -> Iterable[Turn]:
    nest = _nest()
    return (
        (Turn(),)
        if nest is None
        else junctions.whole_call(nest, State(_environment(nest), probe, None).leaving(live))
    )


def _raised() -> Callable[[], Exception]:
    message = describe_problem(user_line(), "the function raises an error here.")
    return lambda: RaisedInLoop(message)


def asserted(test: object) -> object:
    nest, found = _decide(test)
    if isinstance(found, bool):
        if not found:
            before_raise()
        return found
    nest.require(found, _raised())
    return True


def before_raise() -> None:
    """In a nest the error is not made, since its message may need values. Plain Python will make it."""
    nest = _nest()
    if nest is not None and not _environment(nest).catches_errors:
        nest.require(flag(False), _raised())
        raise DeadEnd


def loop(iterable: Any, site: tuple[int, Names, Names, Names, str | None], probe: Any) -> Iterator[Turn]:
    trace, (line, live, assigned, spent, test) = current.get(), site
    if trace is None or not can_roll(trace):
        return plain_turns(iter(iterable) if test is None else while_true(probe, test))
    is_ours = probe.__code__.co_filename == __file__
    source = (is_ours and user_line()) or Source(probe.__code__.co_filename, line)
    return LoopDriver(trace, iterable, LoopSite(source, live, assigned, spent, test), probe).turns()


def iterable(function: Any, /, *args: object, **kwargs: object) -> object:
    def plain() -> Any:
        return function(
            *[each.plain() if type(each) is Iteration else as_list(each) for each in args], **kwargs
        )

    trace = current.get()
    if trace is not None and can_roll(trace):
        real = original(function)
        make = next((make for known, make in MAKERS.items() if known is real), None)
        if make is not None and (found := make(*args, **kwargs)) is not None:
            return found
        if progress.is_bar(real) and (found := progress.with_bar(real, args, kwargs, plain)) is not None:
            return found
    return plain()


def row_of(rows: Any, index: object) -> object:
    if type(rows) is NestedList:
        return rows.row(index)
    return item_of(rows, index) if is_rolling() else rows[index]


def consumed(function: Any, items: Any, /, *args: object, **kwargs: object) -> object:
    """`function(items, ...)`, without a Python object for each item if that can be helped."""
    real = original(function)
    if type(items) is NestedList and items.rows is None:
        if real is builtins.len:
            return items.height
        if (real is np.array or real is np.asarray) and items.cells.rows is not None:
            return consumed(function, items.cells, *args, **kwargs).reshape(items.height, items.width)  # type: ignore[attr-defined]
    if type(items) is not GrowingList:
        return function(as_list(items), *args, **kwargs)
    if real is builtins.len:
        items.settle()
        return items.length
    if items.rows is None:
        is_reader = not args and any(real is each for each in (*STACKING, builtins.sum, *EXTREMES))
        return function(items.as_list(is_exposing=not is_reader), *args, **kwargs)
    if any(real is each for each in EXTREMES) and not (args or kwargs) and numbers_in(items.form):
        return _rewritten(_extreme)(items, EXTREMES[real])
    if (
        real is builtins.sum
        and len(args) + len(kwargs) < 2
        and (sys.version_info < (3, 12) or not items.has_python_floats)
    ):
        return _rewritten(_summed)(items, *args, **kwargs)
    if not any(real is each for each in STACKING) or (stacked := items.stacked()) is None:
        return function(as_list(items), *args, **kwargs)
    if real in (np.stack, np.vstack, np.concatenate):
        if args or kwargs or (real is np.concatenate and stacked.ndim < 2):
            return function(as_list(items), *args, **kwargs)
        if real is np.vstack and stacked.ndim < 3:
            return stacked if stacked.ndim == 2 else stacked[:, None]
        return stacked if real is np.stack else stacked.reshape(-1, *stacked.shape[2:])
    return function(stacked, *args, **kwargs)


def handed_back(function: Any, items: Any) -> object:
    """`function(items)`, or the list if that is None, in a `return`."""
    trace, caller = current.get(), user_frame(sys._getframe(2))
    is_last = trace is not None and not (caller and isinstance(caller.f_globals, Globals))
    if is_last and type(items) is GrowingList:
        real = function and original(function)
        if any(real is each for each in (None, np.array, np.asarray)):
            whole = items.handed_back(as_array=real is not None)
            if whole is not None:
                return whole
    return as_list(items) if function is None else consumed(function, items)


def _summed(items: Any, /, start: Any = 0) -> object:
    for item in items:
        start = start + item
    return start


def _extreme(items: Any, beats: Any) -> object:
    if not items:
        raise ValueError("an empty list has no extreme")
    best = items[0]
    for item in items:
        if beats(item, best):
            best = item
    return best


def _search(items: Any, element: Any, keep: Any, count: int | None, wanted: bool) -> bool:
    for item in items:
        parts = (item,) if count is None else _unpacked(item, count)
        if (keep is None or keep(*parts)) and (not element(*parts)) != wanted:
            return wanted
    return not wanted


def searched(function: Any, items: Any, element: Any, keep: Any, count: int | None) -> object:
    """`any` or `all` of a generator expression with one `for`."""
    real = original(function)
    if (real is any or real is all) and can_roll(current.get()):
        return _rewritten(_search)(items, element, keep, count, real is any)
    unpacked = ((item,) if count is None else _unpacked(item, count) for item in items)
    return function(element(*parts) for parts in unpacked if keep is None or keep(*parts))


def _collected(items: Any, element: Any, keep: Any, count: int | None) -> object:
    found = growing([])
    for item in items:
        parts = (item,) if count is None else _unpacked(item, count)
        if keep is None or keep(*parts):
            found.append(element(*parts))
    return found


def _unpacked(item: Any, count: int) -> tuple[object, ...]:
    parts = tuple(item)
    if len(parts) != count:
        raise ValueError(f"wrong number of values to unpack (expected {count}, got {len(parts)})")
    return parts


def _rewritten(function: Any) -> Any:
    code = rewriting.rewritten(function.__code__, __file__, sys.modules[__name__])
    return function if code is None else FunctionType(code, globals(), None, function.__defaults__)


def _repeated(step: Callable[[Any, Any], Any], state: object, count: int) -> object:
    for t in range(1, count):
        state = step(t, state)
    return state


def repeated(step: Callable[[Any, Any], Any], state: object, count: int) -> Any:
    """The steps after the first, as a Python loop."""
    return (_rewritten(_repeated) if can_roll(current.get()) else _repeated)(step, state, count)


def collected(items: object, element: Any, keep: Any, count: int | None) -> object:
    """A comprehension with one `for`."""
    return (_rewritten(_collected) if can_roll(current.get()) else _collected)(items, element, keep, count)
