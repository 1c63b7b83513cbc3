"""A Python list, tuple or string, read at an index that changes from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import open_nest
from fusejit.rolling.letters import letter_of
from fusejit.rolling.mixed import Mixed, as_one_type, number_type, selected
from fusejit.tracing.conversion import is_traced, value_of, varies
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Tracer, wrap

MOST_CHOICES = 16  # among items that are not all constants of one type


def is_moving_index(key: Any) -> bool:
    nest = active_trace().memory.nest
    index = as_one_type(key) if nest is not None and type(key) in (Tracer, Mixed) else None
    return type(index) is Tracer and not index.shape and index.dtype.kind in "iu" and varies(index)


def item_of(items: Any, key: Any) -> object:
    if type(items) not in (list, tuple, str, bytes) or not items or not is_moving_index(key):
        return items[key]
    index = as_one_type(key)
    position = open_nest().position(
        value_of(index, INDEX), len(items), "list index out of range", is_signed=True
    )
    return _chosen(items, position)


def _chosen(items: Sequence[Any], position: Value) -> object:
    if isinstance(items, str | bytes):
        return letter_of(items, position)
    first = items[0]
    if all(type(item) is tuple and len(item) == len(first) for item in items):
        return tuple(_chosen(column, position) for column in zip(*items, strict=True))
    own = number_type(first)
    if own is not None and all(type(item) is type(first) for item in items) and not is_traced(first):
        return wrap(ops.gather(ops.table(np.array(items, own[1])), [position]), own[0])
    if len(items) > MOST_CHOICES or not all(map(number_type, items)):
        raise refuse(
            "a list of objects is indexed by a number that changes from step to step.", "Use an array."
        )
    return selected([(ops.ufuncs.equal(position, k), item) for k, item in enumerate(items)])
