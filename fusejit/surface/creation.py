"""NumPy's makers and converters of arrays, for arguments that are traced.

NumPy does not dispatch on most of these, so only substitution reaches them. With nothing traced among
the arguments the real function runs, and its result stays concrete until a traced value touches it.
"""

from __future__ import annotations

import enum
import operator
from typing import Any

import numpy as np

from fusejit.surface import shaping
from fusejit.surface.registry import implements
from fusejit.tracing import conversion, overlap
from fusejit.tracing.conversion import objects_in, varies
from fusejit.tracing.lenses import Reshaped, Strided, view_of
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Tracer

COPY_MODES = {"ALWAYS": True, "NEVER": False, "IF_NEEDED": None}


@implements(np.array)
def array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", subok: bool = False, ndmin: int = 0
) -> Any:
    copy = COPY_MODES.get(copy.name) if isinstance(copy, enum.Enum) else copy
    converted = conversion.asarray(object, None if dtype is None else np.dtype(dtype))
    letter = (order or "K").upper()
    misplaced = letter in "CF" and not converted.flags[f"{letter}_CONTIGUOUS"]
    if copy is False and (converted is not object or misplaced):
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    if misplaced or (copy and converted is object):
        converted = shaping.copy(converted, letter)
    missing = operator.index(ndmin) - converted.ndim
    return converted[(None,) * missing] if missing > 0 else converted


@implements(np.asarray, np.asanyarray)
def asarray(a: Any, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None) -> Any:
    np.empty(0, device=device)  # NumPy's own error for another device
    return array(a, dtype, copy=copy, order=order)


@implements(np.ascontiguousarray)
def ascontiguousarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="C", ndmin=1)


@implements(np.asfortranarray)
def asfortranarray(a: Any, dtype: Any = None) -> Any:
    return array(a, dtype, copy=None, order="F", ndmin=1)


@implements(np.asarray_chkfinite)
def asarray_chkfinite(a: Any, dtype: Any = None, order: Any = None) -> Any:
    converted = asarray(a, dtype, order)
    finite: Any = np.isfinite(converted)
    active_trace().require(finite.value, lambda: ValueError("array must not contain infs or NaNs"))
    return converted


@implements(np.fromiter)
def fromiter(iter: Any, dtype: Any, count: int = -1) -> Any:
    items = list(iter)
    if count > len(items):
        raise ValueError(f"iterator too short: Expected {count} but iterator had only {len(items)} items.")
    converted = array(items if count < 0 else items[:count], dtype)
    if converted.ndim != 1:
        raise ValueError("setting an array element with a sequence.")
    return converted


@implements(np.lib.stride_tricks.as_strided)
def as_strided(
    x: Any, shape: Any = None, strides: Any = None, subok: bool = False, writeable: bool = True
) -> Tracer:
    x = conversion.asarray(x)
    shape, strides = (
        own if given is None else tuple(map(operator.index, given))
        for given, own in ((shape, x.shape), (strides, x.strides))
    )
    # Untouched memory of the same layout shows where the view lies.
    memory = np.empty(x.storage.value.shape, x.storage.value.dtype)
    seen = None if x.is_picked else view_of(memory, x.lenses)
    is_plain = seen is not None and seen.strides == x.strides and x.dtype == memory.dtype
    if seen is not None and is_plain and not any(stride % x.itemsize for stride in strides):
        view = np.lib.stride_tricks.as_strided(seen, shape, strides)
        (low, high), (start, end) = map(np.lib.array_utils.byte_bounds, (view, memory))
        if view.size and start <= low and high <= end:
            offset, *steps = (k // x.itemsize for k in (overlap.address(view) - start, *strides))
            lenses = (Reshaped((memory.size,)), Strided(offset, shape, tuple(steps)))
            return Tracer(x.storage, lenses, shape, strides, x.dtype, frozen=x.frozen or not writeable)
    raise refuse("as_strided cannot be compiled for these strides.", "Give it a contiguous copy.")


@implements(np.isscalar)
def isscalar(element: Any) -> bool:
    return issubclass(element.__class__, np.generic | int | float | complex)


@implements(np.full)
def full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C") -> Any:
    sizes = tuple(map(operator.index, shape if np.ndim(shape) else [shape]))
    if not any(map(varies, objects_in(fill_value))):
        return conversion.run_concrete(np.full, (sizes, fill_value, dtype, order), {})
    np.broadcast_to(0, sizes)  # NumPy's own error for a negative size
    fill = conversion.asarray(fill_value, None if dtype is None else np.dtype(dtype))
    return shaping.copy(shaping.broadcast_to(fill, sizes), order)


@implements(np.linspace)
def linspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    count = operator.index(num)
    if not _holds_traced_array([start, stop]):
        return conversion.run_concrete(np.linspace, (start, stop, count, endpoint, retstep, dtype, axis), {})
    if count < 0:
        raise ValueError(f"Number of samples, {count}, must be non-negative.")
    start, stop = (conversion.asarray(end) if type(end) in (list, tuple) else end for end in (start, stop))
    working = conversion.result_type(start, stop, 0.0)
    first, last = conversion.asarray(start, working), conversion.asarray(stop, working)
    delta, gaps = last - first, count - 1 if endpoint else count
    counts = np.arange(count, dtype=working).reshape((-1,) + (1,) * delta.ndim)
    step: Tracer | float
    if gaps > 0:
        step = delta / gaps
        # A step that underflows to zero would lose the whole range.
        samples = np.where(np.any(step == 0), counts / gaps * delta, counts * step) + first
    else:
        step, samples = np.nan, counts * delta + first
    if endpoint and count > 1:
        samples[-1, ...] = last
    samples = np.moveaxis(samples, 0, axis)
    if dtype is not None:
        samples = (np.floor(samples) if np.issubdtype(dtype, np.integer) else samples).astype(dtype)
    return (samples, step) if retstep else samples


@implements(np.logspace)
def logspace(
    start: Any,
    stop: Any,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    if np.ndim(base):
        raise refuse(
            "np.logspace with an array of bases cannot be compiled.", "Write base ** np.linspace(...)."
        )
    samples = np.power(base, linspace(start, stop, num, endpoint, axis=axis))
    return samples if dtype is None else samples.astype(dtype)


def _holds_traced_array(things: Any) -> bool:
    return any(type(part) is Tracer and varies(part) for part in objects_in(things))
