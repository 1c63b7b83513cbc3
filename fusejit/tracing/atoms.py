"""Immutable values, which stand for themselves in a trace and are guarded by type and value."""

from __future__ import annotations

import datetime
import re
import types
from collections.abc import Collection
from fractions import Fraction
from operator import is_
from typing import Any

import numpy as np

# Two of these that are equal and of one type cannot be told apart.
EXACT = frozenset({type(None), bool, int, str, bytes, Fraction, types.EllipsisType, types.NotImplementedType})
NUMPY_SCALARS = frozenset(np.sctypeDict.values()) - {np.void, np.object_}
# Equality hides a difference among these (the sign of a zero, a unit, a time zone), but `repr` shows it.
SPELLED = NUMPY_SCALARS | {
    float,
    complex,
    range,
    datetime.date,
    datetime.datetime,
    datetime.timedelta,
}
SIMPLE = EXACT | SPELLED
# Guarded by identity alone.
TOKENS = (object, re.Pattern, types.CodeType, types.GenericAlias, types.UnionType, np.finfo, np.iinfo)
TOKENS += (type(np._NoValue),)  # type: ignore[assignment]
# Of libraries that may never be imported.
FOREIGN_TOKENS = frozenset({("torch", "Size"), ("torch", "device")})


def is_atom(value: Any) -> bool:
    kind = type(value)
    if kind in SIMPLE or kind in TOKENS or issubclass(kind, np.dtype):
        return True
    if type(kind) is type and (kind.__module__, kind.__name__) in FOREIGN_TOKENS:
        return True
    if kind is slice:
        return are_atoms((value.start, value.stop, value.step))
    # `n_fields` marks records such as sys.float_info.
    is_frozen = kind is tuple or kind is frozenset or (issubclass(kind, tuple) and hasattr(kind, "n_fields"))
    return is_frozen and are_atoms(value)


def are_atoms(values: Collection[object]) -> bool:
    return SIMPLE.issuperset(map(type, values)) or all(map(is_atom, values))


def is_inexact(value: Any) -> bool:
    """Whether `value` is a real floating-point scalar, or a tuple that holds one."""
    kind = type(value)
    return kind is float or issubclass(kind, np.floating) or (kind is tuple and any(map(is_inexact, value)))


def same(a: Any, b: Any) -> bool:
    """Whether no program can tell `a` from `b`, short of asking for their identity."""
    if a is b:
        return True
    kind = type(a)
    if kind is not type(b):
        return False
    if kind in EXACT or (kind is float and a != 0 and a == b):
        return bool(a == b)
    if kind in NUMPY_SCALARS:
        return bool(a.dtype == b.dtype and a.tobytes() == b.tobytes())
    if kind in SPELLED:
        return repr(a) == repr(b)
    if kind is slice:
        return same_items((a.start, a.stop, a.step), (b.start, b.stop, b.step))
    if kind is tuple or kind is frozenset:
        return same_items(a, b)
    return issubclass(kind, np.dtype) and bool(a == b)


def identical_items(a: Collection[object], b: Collection[object]) -> bool:
    return len(a) == len(b) and all(map(is_, a, b))


def same_items(a: Collection[object], b: Collection[object]) -> bool:
    return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
