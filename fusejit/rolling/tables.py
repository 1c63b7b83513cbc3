"""A Python list or tuple of numbers, read at an index that changes from step to step."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import open_nest
from fusejit.rolling.mixed import as_one_type, number_type, selected
from fusejit.tracing.conversion import is_traced, value_of
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Tracer, wrap

MOST_CHOICES = 16  # among items that are not all constants of one type


def item_of(items: Any, key: Any) -> object:
    index = as_one_type(key) if type(items) in (list, tuple) else None
    if type(index) is not Tracer or index.shape or index.dtype.kind not in "iu" or not items:
        return items[key]
    position = open_nest().position(
        value_of(index, INDEX), len(items), "list index out of range", is_signed=True
    )
    return _chosen(items, position)


def _chosen(items: Sequence[Any], position: Value) -> object:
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
