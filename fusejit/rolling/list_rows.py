"""A list's items as the rows of an array, and back. Numbers of several types share a dtype, and have tags."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Array, DType
from fusejit.rolling.holders import ArrayForm, Form, NumberForm, PackForm, form_of, joined, key_of, numbers_in
from fusejit.rolling.mixed import TAG, number_type
from fusejit.tracing.conversion import is_traced, value_of
from fusejit.tracing.nesting import Doubt
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Kind, wrap

NumberTypes = tuple[tuple[bool, np.dtype], ...]  # for each, whether it is Python's own
MOST_RUNS = 16  # of equal constants, before they are one table
TOO_LARGE = "an integer is too large to share a list with floats."


def row_type(form: Form) -> tuple[tuple[int, ...], DType]:
    first = form[0]
    if len(numbers_in(form)) == len(form):
        return (), np.result_type(*[option.dtype for option in numbers_in(form)])
    if len(form) == 1 and isinstance(first, ArrayForm) and not any(first.varying):
        return first.room, first.dtype
    if len(form) == 1 and isinstance(first, PackForm) and first.kind is tuple:
        numbers = [part[0] for part in first.parts if len(part) == 1 and isinstance(part[0], NumberForm)]
        if len(numbers) == len(first.parts) and len({each.dtype for each in numbers}) == 1:
            return (len(numbers),), numbers[0].dtype
    raise refuse("a loop can keep in a list only numbers, tuples of like numbers, or arrays of one shape.")


def _is_constant(item: object) -> bool:
    return not is_traced(item) and number_type(item) is not None


def form_of_items(items: Sequence[object]) -> Form:
    kinds = {type(item): item for item in items}
    distinct = kinds if all(map(_is_constant, kinds.values())) else {id(item): item for item in items}
    return joined([form_of(item) for item in distinct.values()])


def exactly(numbers: Any, dtype: DType) -> Any:
    """An array, for a place in which it is cast to `dtype`."""
    if numbers.dtype.kind in "iu" and numbers.dtype.itemsize == 8 and dtype.kind not in "iu":
        fits = np.all(np.abs(numbers.astype(np.float64)) < 2**53)
        active_trace().require(value_of(fits), lambda: Doubt(TOO_LARGE))
    return numbers


def pieces(items: Sequence[Any], form: Form) -> Iterator[tuple[slice, object, object]]:
    """Each stretch of one item, without tags, or of many constants, with theirs."""
    lengths = [len(list(run)) for _, run in itertools.groupby(map(id, items))]
    starts = [0, *itertools.accumulate(lengths)]
    is_table = len(lengths) > MOST_RUNS and len(numbers_in(form)) == len(form)
    kinds = {type(item): item for item in items} if is_table else {}
    keys = {kind: key_of(form, form_of(item)[0]) for kind, item in kinds.items() if _is_constant(item)}
    if keys:
        constants = [item if type(item) in keys else 0 for item in items]
        table = np.array(constants, row_type(form)[1])
        if any(
            isinstance(a, int | np.integer) and int(a) != b
            for a, b in zip(constants, table.tolist(), strict=True)
        ):
            raise refuse(TOO_LARGE)
        tags = np.array([keys.get(type(item), 0) for item in items], TAG)
        yield slice(len(items)), wrap(ops.table(table), Kind.ARRAY), wrap(ops.table(tags), Kind.ARRAY)
    for start, stop in itertools.pairwise(starts):
        if type(items[start]) not in keys:
            yield slice(start, stop), items[start], None


def arrayed(types: NumberTypes, count: Array, rows: Array, tags: Array | None = None) -> Array:
    return rows[:count].copy() if count and tags is None else np.array(listed(types, count, rows, tags))


def listed(types: NumberTypes, count: Array, rows: Array, tags: Array | None = None) -> list[object]:
    rows, tags = rows[:count], None if tags is None else tags[:count]
    if not types:
        return list(rows.copy())
    with np.errstate(all="ignore"):
        typed = [(rows if dtype.kind == "c" else rows.real).astype(dtype) for _, dtype in types]
    columns = [x.tolist() if is_python else list(x) for x, (is_python, _) in zip(typed, types, strict=True)]
    return columns[0] if tags is None else [columns[tag][k] for k, tag in enumerate(tags.tolist())]
