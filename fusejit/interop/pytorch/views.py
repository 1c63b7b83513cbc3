"""PyTorch's views, copies and indexing, written in NumPy's. Their probes are of full size."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.interop.pytorch.pointwise import Rule, TensorOrNumber, call, converted
from fusejit.interop.pytorch.probes import Probe
from fusejit.interop.pytorch.reductions import axis_of
from fusejit.surface import shaping
from fusejit.tracing.tracer import Kind, Tracer, wrap

ALL = slice(None)


def _listed(args: Sequence[Any], options: dict[str, Any]) -> list[int]:
    """Dimensions or sizes, given one by one or in a sequence."""
    given = [*args, *options.values()]
    return list(map(operator.index, given[0] if isinstance(given[0], Sequence) else given))


def _reshaped(probe: Probe, x: Tracer, *args: object, **options: object) -> Tracer:
    return x.reshape(probe.shape) if probe.dtype == x.dtype else shaping.view(x, probe.dtype)


def _expanded(probe: Probe, x: Tracer, *args: object, **options: object) -> Tracer:
    is_stretched = math.prod(probe.shape) != x.size or not x.size
    return call(np.broadcast_to, x, probe.shape) if is_stretched else x.reshape(probe.shape)


def _transposed(probe: Probe, x: Tracer, dim0: int, dim1: int) -> Tracer:
    return x.swapaxes(dim0, dim1) if x.ndim else x[...]


def _at(x: Tracer, dim: int, key: slice | int) -> Tracer:
    return x[(*[ALL] * axis_of(x, dim), key, ...)]


def _narrow(probe: Probe, x: Tracer, dim: int, start: int, length: int) -> Tracer:
    start += x.shape[dim] * (start < 0)
    return _at(x, dim, slice(start, start + length))


def _pieces(probe: Probe, x: Tracer, size: object = None, dim: int = 0) -> tuple[Tracer, ...]:
    assert isinstance(probe.result, Sequence)
    ends = np.cumsum([0, *[piece.shape[dim] for piece in probe.result]]).tolist()
    return tuple(_at(x, dim, slice(start, stop)) for start, stop in itertools.pairwise(ends))


def _filled(
    probe: Probe, x: Tracer, size: object, fill_value: TensorOrNumber, *, dtype: object = None
) -> Tracer:
    return wrap(ops.broadcast(converted(fill_value, probe.dtype).value, probe.shape), Kind.ARRAY)


def _copy(probe: Probe, x: Tracer, *args: object, **options: object) -> Tracer:
    return wrap(ops.cast(x.value, probe.dtype), Kind.ARRAY)


def _moved(probe: Probe, x: Tracer, *args: object, **options: object) -> Tracer:
    given = probe.args[0]
    if probe.first.device != getattr(given, "device", None):
        raise TraceError("moving a tensor to another device is not compiled.")
    if probe.dtype == np.uint8 and ops.is_float(x.dtype):
        x = converted(x, np.dtype(np.int64))  # so a negative number wraps
    return converted(x, probe.dtype) if probe.dtype != x.dtype else _copy(probe, x)


def _conjugate(probe: Probe, x: Tracer) -> Tracer:
    """In PyTorch it is a view. Read-only, it cannot be told from one by a write."""
    result = call(np.conjugate, x)
    result.frozen = True
    return result


RESHAPING = "view view_as reshape reshape_as flatten unflatten ravel squeeze unsqueeze"

# These may give a view, and then PyTorch's shares memory exactly where NumPy's does.
VIEWS: dict[str, Rule] = {
    **dict.fromkeys(RESHAPING.split(), _reshaped),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), _expanded),
    **dict.fromkeys(("transpose", "swapaxes", "swapdims"), _transposed),
    **dict.fromkeys(("t", "T"), lambda probe, x: x.T),
    **dict.fromkeys(("split", "chunk"), _pieces),
    "mT": lambda probe, x: x.mT,
    "real": lambda probe, x: x.real,
    "imag": lambda probe, x: x.imag,
    "permute": lambda probe, x, *dims, **named: x.transpose(_listed(dims, named)),
    "movedim": lambda probe, x, source, destination: call(np.moveaxis, x, source, destination),
    "diagonal": lambda probe, x, offset=0, dim1=0, dim2=1: shaping.diagonal(
        x, offset, dim1, dim2, not x.frozen
    ),
    "narrow": _narrow,
    "select": lambda probe, x, dim, index: _at(x, dim, index),
    "unbind": lambda probe, x, dim=0: tuple(_at(x, dim, k) for k in range(x.shape[dim])),
}
SIZED_COPIES: dict[str, Rule] = {
    "contiguous": lambda probe, x: _copy(probe, x),
    "repeat": lambda probe, x, *sizes, **named: call(np.tile, x, _listed(sizes, named)),
    "new_zeros": lambda probe, x, *size, dtype=None: _filled(probe, x, size, 0),
    "new_ones": lambda probe, x, *size, dtype=None: _filled(probe, x, size, 1),
    "new_full": _filled,
}
CONVERSIONS = "to type_as cpu float double half bfloat16 long int short char byte bool"
COPIES: dict[str, Rule] = {
    **dict.fromkeys(CONVERSIONS.split(), _moved),
    "clone": lambda probe, x: _copy(probe, x),
    "conj": _conjugate,
    "flip": lambda probe, x, *dims, **named: _copy(
        probe, call(np.flip, x, _listed(dims, named)) if x.ndim else x
    ),
    "tril": lambda probe, x, diagonal=0: call(np.tril, x, diagonal),
    "triu": lambda probe, x, diagonal=0: call(np.triu, x, diagonal),
}


def steps_backwards(key: Sequence[object]) -> bool:
    """Only NumPy has such slices."""
    return any(type(item) is slice and item.step is not None and item.step < 0 for item in key)


def split_key(x: Tracer, key: Sequence[object]) -> tuple[Tracer, tuple[object, ...]]:
    """PyTorch applies a key's integers first, so the other indices' axes go elsewhere than in NumPy."""
    items = list(map(_as_index, key))
    spans = [_span(item) for item in items]
    if not any(spans):
        return x, tuple(items) if any(item is ... for item in items) else (*items, ...)
    if not any(map(_is_integer, items)):
        return x, tuple(items)
    first: list[object] = []
    for item, span in zip(items, spans, strict=True):
        first += [item] if item is ... or _is_integer(item) else [ALL] * (span or item is not None)
    return x[tuple(first)], tuple(item for item in items if not _is_integer(item))


def _as_index(item: object) -> object:
    if isinstance(item, list | tuple):
        item = call(np.asarray, item, None if item else np.int64) if not _holds_arrays(item) else None
        if item is None:
            raise TraceError("a nested sequence as the index of a tensor is not compiled.")
    is_array = isinstance(item, np.ndarray)
    if isinstance(item, bool | np.bool) or (is_array and _is_old_mask(item)):  # type: ignore[arg-type]
        raise TraceError("this index of a tensor is not compiled.")
    return item[()] if is_array and not item.ndim else item  # type: ignore[index, attr-defined]


def _holds_arrays(items: Sequence[object]) -> bool:
    return not all(isinstance(item, int | np.integer | np.bool) for item in items)


def _is_old_mask(array: Tracer) -> bool:
    return array.dtype == np.uint8 or (array.dtype == bool and not array.ndim)


def _is_integer(item: object) -> bool:
    return isinstance(item, int | np.integer)


def _span(item: object) -> int:
    """How many axes an index array takes. Zero for any other item."""
    if not isinstance(item, np.ndarray):
        return 0
    return item.ndim if item.dtype == bool else 1
