"""Library objects that stand for a fixed function, such as a density estimate or a polynomial.

A call that only reads one is made on a copy, under a guard on all of the object's state.
"""

from __future__ import annotations

import copy
import functools
import types
from typing import Any, NamedTuple, TypeVar

import numpy as np

from fusejit.capture.environment import Environment
from fusejit.capture.origins import Origin, is_python_class, origin_of
from fusejit.introspection import module_name
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.trace import Function

T = TypeVar("T")

PACKAGES = ("scipy.stats.", "scipy.interpolate.", "numpy.polynomial.")
_READERS = (
    "__call__ evaluate ev pdf logpdf pmf logpmf cdf logcdf sf logsf ccdf logccdf ppf isf icdf iccdf support "
    "interval moment mean median mode var variance std standard_deviation entropy stats deriv integ roots"
)
READERS = frozenset(_READERS.split())
RANDOM_READERS = ("cdf", "logcdf")  # in several dimensions these integrate by sampling
MOST_BYTES, MOST_PARTS = 4 << 20, 2000  # to compare in every call
CODE = (type, types.FunctionType, types.BuiltinFunctionType, np.ufunc)


class Snapshot(NamedTuple):
    state: list[object]
    copy: object


def is_fixed_function(real: object) -> bool:
    kind = type(real)
    is_listed = kind is np.poly1d or module_name(kind).startswith(PACKAGES)
    return is_listed and origin_of(kind) is Origin.NUMERIC


def on_snapshot(environment: Environment, function: Any) -> Function | None:
    """The same method of a copy of its object, if `function` only reads and the state can be guarded."""
    is_method = type(function) is types.MethodType
    owner, name = (function.__self__, function.__name__) if is_method else (function, "__call__")
    trace, link = environment.trace, environment.seen.get(id(owner))
    if link is None or name not in READERS or not is_fixed_function(owner):
        return None
    is_random = name in RANDOM_READERS and type(owner).__module__.endswith("_multivariate")
    # A write that is yet to be made may be to a part of it.
    if is_random or trace.is_eager or trace.memory.written or environment.writes():
        return None
    if (state := state_of(owner)) is None:
        return None
    taken = environment.registry(Snapshot)
    if id(owner) not in taken or taken[id(owner)].state != state:
        environment.conditions.require("{}({}) == {}", state_of, link.place, state)
        taken[id(owner)] = Snapshot(state, deep_copy(owner))
    twin: Any = taken[id(owner)].copy
    environment.made[id(twin)] = twin
    method: Function = getattr(twin, name) if is_method else twin
    return method


def deep_copy(real: T) -> T:
    """`copy.deepcopy` calls `__new__` without arguments, and from `scipy.stats.Normal` gets another class."""
    found: dict[int, Any] = {}
    pending: list[Any] = [real]
    while pending:
        part = pending.pop()
        kind: Any = type(part)
        if kind in (tuple, list, dict, types.MethodType) and id(part) not in found:
            found[id(part)] = part
            pending.extend([part.__self__] if callable(part) else part.values() if kind is dict else part)
        elif id(part) not in found and _is_in_sight(kind):
            found[id(part)] = part
            pending.append(vars(part))
    picky = [part for part in found.values() if type(type(part).__new__) is types.FunctionType]
    memo: dict[int, Any] = {id(part): object.__new__(type(part)) for part in picky}
    for part in picky:
        vars(memo[id(part)]).update(copy.deepcopy(vars(part), memo))
    return copy.deepcopy(real, memo)


def state_of(real: object) -> list[object] | None:
    """All that it holds, in order. None if some part is out of sight, or there is too much."""
    state: list[object] = []
    pending: list[Any] = [real]
    visited, nbytes = set[int](), 0
    while pending and len(state) < MOST_PARTS:
        part = pending.pop()
        kind: Any = type(part)
        if kind is np.ndarray and not part.dtype.hasobject:
            if (nbytes := nbytes + part.nbytes) > MOST_BYTES:
                return None
            state.append((part.dtype, part.shape, part.tobytes()))
        elif kind in (tuple, list, dict):
            state.append((kind, tuple(part) if kind is dict else len(part)))
            pending.extend(part.values() if kind is dict else part)
        elif is_atom(part):
            state.append((kind, repr(part) if hasattr(part, "imag") else part))
        elif issubclass(kind, CODE):
            if origin_of(part) is Origin.USER:
                return None
            state.append(part)
        elif kind is types.MethodType:
            pending += [part.__func__, part.__self__]
        elif id(part) not in visited and not issubclass(kind, np.random.Generator | np.random.RandomState):
            if not _is_in_sight(kind):
                return None
            visited.add(id(part))
            state.append(kind)
            pending.append(vars(part))
    return None if pending else state


@functools.lru_cache(maxsize=256)
def _is_in_sight(kind: type) -> bool:
    """Whether an instance of a numeric library's class keeps everything in its dict."""
    is_python = all(is_python_class(base) and not vars(base).get("__slots__") for base in kind.__mro__[:-1])
    return is_python and bool(kind.__dictoffset__) and origin_of(kind) is Origin.NUMERIC
