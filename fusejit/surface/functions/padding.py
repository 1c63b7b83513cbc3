"""`np.pad`."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import Value
from fusejit.surface.functions.assembly import fortran_if_input_is, resized, take_known
from fusejit.surface.functions.support import only_defaults, small_like, static, traced
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import value_of
from fusejit.tracing.tracer import Tracer, wrap

COPYING = ("edge", "reflect", "symmetric", "wrap")
STATISTICS = {"maximum": "max", "minimum": "min", "mean": "mean", "median": "median"}


def _copied_side(x: Value, axis: int, widths: tuple[int, int], mode: Any, is_odd: bool) -> Value:
    """`widths` has the padding on one side, and zero on the other."""
    extent = x.shape[axis]
    origins = np.pad(np.arange(extent), widths, mode)
    side = take_known(x, origins[: widths[0]] if widths[0] else origins[extent:], axis)
    if not is_odd or extent == 1:
        return side
    only_defaults("pad", pad_width=sum(widths) >= extent)
    return ops.cast(2 * _copied_side(x, axis, widths, "edge", False) - side, x.dtype)


def _statistic(x: Value, axis: int, mode: str) -> Value:
    result = getattr(np, STATISTICS[mode])(wrap(x), axis=axis, keepdims=True)
    return value_of(tnp.round(result) if x.dtype.kind in "iu" else result, x.dtype)


@implements(np.pad)
def pad(array: ArrayLike, pad_width: ArrayLike, mode: Any = "constant", **kwargs: Any) -> Tracer:
    x, pad_width = traced(array), static(pad_width)
    only_defaults(
        "pad",
        mode=mode not in ("constant", *COPYING, *STATISTICS),
        stat_length=kwargs.get("stat_length") is not None,
        pad_width=isinstance(pad_width, dict),
    )
    np.pad(small_like(x), np.minimum(pad_width, 1), mode, **dict.fromkeys(kwargs, 1))
    fills = ops.broadcast(value_of(kwargs.get("constant_values", 0), x.dtype), (x.ndim, 2))

    def side(value: Value, axis: int, end: int, width: int) -> Value:
        if mode in COPYING:
            widths = (0, width) if end else (width, 0)
            return _copied_side(value, axis, widths, mode, kwargs.get("reflect_type") == "odd")
        if mode == "constant":
            fill = ops.reshape(ops.take_box(fills, (range(axis, axis + 1), range(end, end + 1))), ())
        else:
            fill = _statistic(value, axis, mode)
        return ops.broadcast(fill, resized(value.shape, axis, width))

    value = x.value
    for axis, (before, after) in enumerate(np.broadcast_to(pad_width, (x.ndim, 2)).tolist()):
        if before or after:
            value = ops.concatenate([side(value, axis, 0, before), value, side(value, axis, 1, after)], axis)
    return fortran_if_input_is(value, x)
