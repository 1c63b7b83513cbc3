"""`ndarray.astype`, and the 16-bit floats, which lanes hold as uint16."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from fusejit.lanes.floats import bits_of, isnan
from fusejit.lanes.language import BOOL, Lane


def truth(x: Lane) -> Lane:
    return x if x.dtype == BOOL else x.differs(0)


def cast(lane: Lane, dtype: DTypeLike) -> Lane:
    dtype = np.dtype(dtype)
    if dtype == BOOL:
        return truth(lane)
    if lane.dtype == BOOL:
        return lane.select(lane.emitter.literal(1, dtype), 0)
    if lane.dtype.kind == "f" and dtype.kind != "f":
        # Pass through the signed type that C compilers use, so that -1.0 wraps as it does in NumPy.
        if dtype.itemsize < 4:
            return lane.convert(np.int32).convert(dtype)
        if dtype == np.uint32:
            return lane.convert(np.int64).convert(dtype)
        if dtype == np.uint64:
            return (lane < 0).select(lane.convert(np.int64).convert(dtype), lane.convert(dtype))
    return lane.convert(dtype)


def _single_rounded_to_odd(lane: Lane) -> Lane:
    """A float32 that keeps in its last bit whether anything was lost, so it can be rounded again."""
    if lane.dtype == np.float32 or lane.dtype.itemsize <= 2:
        return cast(lane, np.float32)
    if lane.dtype.kind in "iu" and lane.dtype.itemsize == 8:
        # The same trick makes a long integer fit a float64: fold the lowest 11 bits into the next.
        folded = (lane | ((lane & 0x7FF) + 0x7FF)) >> 11 << 11
        lane = (abs(lane.convert(np.float64)) < 2.0**53).select(lane, folded)
    exact = lane.convert(np.float64)
    nearest = exact.convert(np.float32)
    back = nearest.convert(np.float64)
    bits = bits_of(nearest)
    truncated = (abs(back) > abs(exact)).select(bits - 1, bits)
    return back.differs(exact).select(truncated | 1, bits).bitcast(np.float32)


def _is_half(name: str) -> bool:
    if name not in ("float16", "bfloat16"):
        raise ValueError(f"expected 'float16' or 'bfloat16', got {name!r}")
    return name == "float16"


def narrow(lane: Lane, name: str) -> Lane:
    """The bits of the nearest float16 or bfloat16."""
    single = _single_rounded_to_odd(lane)
    if _is_half(name):
        return lane.emitter.primitive("to_half", np.dtype(np.uint16), single)
    bits = single.bitcast(np.uint32)
    rounded = isnan(single).select(bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return (rounded >> 16).convert(np.uint16)


def widen(lane: Lane, name: str) -> Lane:
    """The float32 that the bits of a float16 or bfloat16 stand for."""
    if _is_half(name):
        return lane.emitter.primitive("from_half", np.dtype(np.float32), lane)
    return (lane.convert(np.uint32) << 16).bitcast(np.float32)
