"""What a `for` goes through, as a count and an item for each position."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.sources import INDEX
from fusejit.rolling.letters import letter_of
from fusejit.rolling.lists import GrowingList
from fusejit.rolling.mixed import as_one_type, number_type
from fusejit.rolling.ragged import Ragged
from fusejit.tracing.conversion import value_of, varies
from fusejit.tracing.scalars import Number, on_host
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

LONGEST_ALPHABET = 64  # the letters of a string no longer than this are mostly keys


class Iteration:
    """`count` is an integer or a stand-in for one. `plain` makes the iterator that Python would use."""

    def __init__(
        self,
        count: Any,
        item: Callable[[Any], object],
        plain: Callable[[], Iterable[object]],
        parts: Sequence[Iteration] = (),
        source: object = None,
    ) -> None:
        self.count, self.item, self.plain = count, item, plain
        self.parts, self.source = parts, source  # a list that it goes through must not change meanwhile
        # Inside the nest, on either side of the loop.
        self.before: Callable[[], object] = lambda: None
        self.after: Callable[[], object] = lambda: None

    def everything(self) -> Iterator[Iteration]:
        yield self
        for part in self.parts:
            yield from part.everything()

    @property
    def sources(self) -> list[object]:
        return [part.source for part in self.everything() if part.source is not None]

    def __iter__(self) -> Iterator[object]:
        return iter(self.plain())


def _integer(item: Any) -> Value:
    return value_of(item, INDEX)


def _python_integer(value: Value) -> Tracer:
    return wrap(value, Kind.PYTHON)


def _is_integer(item: object) -> bool:
    own = number_type(item)
    return own is not None and own[1].kind in "iu"


def _length_of_range(*ends: int) -> int:
    return len(range(*ends))


def over_range(*given: Any) -> Iteration | None:
    ends = as_one_type(given)
    if not 0 < len(ends) <= 3 or not all(map(_is_integer, ends)):
        return None
    start, stop, step = (0, *ends, 1) if len(ends) == 1 else (*ends, 1)[:3]
    if not any(type(end) is Tracer and varies(end) for end in ends):
        count = on_host(
            _length_of_range, *[end if type(end) is Number else operator.index(end) for end in ends]
        )
    else:
        if type(step) is Tracer and varies(step):
            width, stride = _integer(stop) - _integer(start), _integer(step)
            active_trace().require(
                ops.ufuncs.not_equal(stride, 0), lambda: ValueError("range() arg 3 must not be zero")
            )
            steps = -(-width // stride)
        else:
            range(0, 0, step := operator.index(step))
            width = _integer(stop) - _integer(start) if step > 0 else _integer(start) - _integer(stop)
            steps = width if abs(step) == 1 else (width + (abs(step) - 1)) // abs(step)
        count = _python_integer(ops.ufuncs.maximum(steps, 0))

    def item(index: Any) -> object:
        if not any(map(varies, (index, start, step))):
            return operator.index(start) + index * operator.index(step)
        moved = _integer(index) * _integer(step)
        return _python_integer(moved if type(start) is int and start == 0 else moved + _integer(start))

    return Iteration(count, item, lambda: range(*ends))


def _least(counts: Sequence[Any]) -> object:
    if not any(type(count) is Tracer for count in counts):
        return on_host(min, *counts) if len(counts) > 1 else counts[0]
    return _python_integer(functools.reduce(ops.ufuncs.minimum, map(_integer, counts)))


def _over_numbers(items: Sequence[Any]) -> Iteration | None:
    kinds = set(map(type, items))
    if len(kinds) != 1 or number_type(items[0]) is None or type(items[0]) in (Tracer, Number):
        return None
    if type(items[0]) is int and not -(2**63) <= min(items) <= max(items) < 2**63:
        return None
    kind = Kind.SCALAR if isinstance(items[0], np.generic) else Kind.PYTHON
    item = lambda index: wrap(ops.gather(ops.table(np.array(items)), [_integer(index)]), kind)
    return Iteration(len(items), item, lambda: items, source=items)


def iteration_of(thing: Any) -> Iteration | None:
    kind = type(thing)
    if kind is Iteration:
        found: Iteration = thing
        return found
    if kind is range:
        is_small = all(abs(end) < 2**62 for end in (thing.start, thing.stop, thing.step))
        return over_range(thing.start, thing.stop, thing.step) if is_small else None
    if (kind is Tracer and thing.shape) or kind is Ragged:
        return Iteration(thing.shape[0], thing.__getitem__, lambda: thing)
    if kind is GrowingList and thing.rows is not None:
        thing.settle()
        return Iteration(thing.count, thing.__getitem__, thing.as_list, source=thing)
    if kind is GrowingList and (fixed := iteration_of(thing.items)) is not None:
        # A step may yet write to it.
        return Iteration(fixed.count, thing.__getitem__, thing.as_list, [fixed], thing)
    if kind in (str, bytes) and len(thing) > LONGEST_ALPHABET:
        return Iteration(len(thing), lambda index: letter_of(thing, _integer(index)), lambda: thing)
    return _over_numbers(thing) if kind in (list, tuple) and thing else None


def _enumerated(iterable: object, start: Any = 0) -> Iteration | None:
    inner = iteration_of(iterable)
    if inner is None or type(start) not in (int, Number):
        return None
    item = lambda index: (index + start if varies(start) or start else index, inner.item(index))
    return Iteration(inner.count, item, lambda: enumerate(inner, start), [inner])


def _all_of(iterables: Sequence[object]) -> list[Iteration]:
    parts = [part for each in iterables if (part := iteration_of(each)) is not None]
    return parts if len(parts) == len(iterables) else []


def _zipped(*iterables: object, strict: bool = False) -> Iteration | None:
    parts = _all_of(iterables)
    counts = [part.count for part in parts]
    if not parts or (strict and (any(map(varies, counts)) or len(set(counts)) > 1)):
        return None
    item = lambda index: tuple(part.item(index) for part in parts)
    return Iteration(_least(counts), item, lambda: zip(*parts, strict=strict), parts)


def _reversed(iterable: object) -> Iteration | None:
    inner = iteration_of(iterable)
    if inner is None:
        return None
    item = lambda index: inner.item(inner.count - 1 - index)
    return Iteration(inner.count, item, lambda: reversed(inner.plain()), [inner])  # type: ignore[call-overload]


def _product(*iterables: object) -> Iteration | None:
    parts = _all_of(iterables)
    # It takes all the items first, so it would not see later writes to an array.
    if not parts or any(
        type(each) not in (range, Iteration) or varies(part.count)
        for each, part in zip(iterables, parts, strict=True)
    ):
        return None
    if any(not isinstance(part.plain(), range) for part in parts):
        return None

    def item(index: Any) -> object:
        found = []
        for part in reversed(parts[1:]):
            index, own = index // part.count, index % part.count
            found.append(part.item(own))
        return parts[0].item(index), *found[::-1]

    count = functools.reduce(operator.mul, [part.count for part in parts])
    return Iteration(count, item, lambda: itertools.product(*parts), parts)


def _indices(*shape: Any) -> Iteration | None:
    extents = shape[0] if len(shape) == 1 and type(shape[0]) is tuple else shape
    if not all(_is_integer(extent) and type(extent) is not Tracer and extent >= 0 for extent in extents):
        return None
    return _product(*map(range, extents))


MAKERS: dict[object, Callable[..., Iteration | None]] = {
    range: over_range,
    enumerate: _enumerated,
    zip: _zipped,
    reversed: _reversed,
    itertools.product: _product,
    np.ndindex: _indices,
}
