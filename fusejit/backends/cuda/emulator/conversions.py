"""`cvt`, between every pair of integer and float types."""

import numpy as np

from . import rounding
from .decoding import Decoder, Function, Rules, Step
from .floats import FLOAT_TYPES, flush, saturate
from .grid import Array
from .rounding import narrow, widen
from .syntax import TYPES

RULES = Rules()

_TO_INTEGRAL: dict[str, Function] = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@RULES.decodes("cvt")
def _convert(decoder: Decoder) -> Step:
    if len(decoder.types) != 2:
        raise decoder.unsupported("types")
    target, source = decoder.types[0].removesuffix("x2"), decoder.types[1]
    if source in FLOAT_TYPES:
        convert = (_float_to_float if target in FLOAT_TYPES else _float_to_integer)(decoder, source, target)
    else:
        convert = (_integer_to_float if target in FLOAT_TYPES else _integer_to_integer)(
            decoder, source, target
        )
    if decoder.take("ftz"):
        convert = _flushing(convert)
    if target in FLOAT_TYPES and decoder.take("sat"):
        unclamped = convert
        convert = lambda x: saturate(unclamped(x))
    if decoder.types[0].endswith("x2"):
        pack = lambda high, low: (
            convert(high).view(np.uint16).astype(np.uint32) << 16 | convert(low).view(np.uint16)
        )
        return decoder.compute(pack, decoder.dtype, decoder.dtype)
    return decoder.compute(convert, decoder.dtype)


def _flushing(convert: Function) -> Function:
    flush_single: Function = lambda x: flush(x) if x.dtype == np.float32 else x
    return lambda x: flush_single(convert(flush_single(x)))


def _integer_to_integer(decoder: Decoder, source: str, target: str) -> Function:
    dtype = TYPES[target]
    if not decoder.take("sat"):
        return lambda x: x.astype(dtype)
    have, want = np.iinfo(TYPES[source]), np.iinfo(dtype)
    return lambda x: x.clip(max(have.min, want.min), min(have.max, want.max)).astype(dtype)


def _integer_to_float(decoder: Decoder, source: str, target: str) -> Function:
    mode = decoder.require(*rounding.MODES)
    if mode == "rn" and target in ("f32", "f64"):
        return lambda x: x.astype(TYPES[target])
    if TYPES[source].itemsize < 8:
        return lambda x: narrow(x.astype(np.float64), target, mode)

    def convert(x: Array) -> Array:
        # Each half fits a float64 exactly, and their sum is rounded once.
        result = rounding.rounded_sum((x >> 32) * 2.0**32, (x & 0xFFFFFFFF) * 1.0, target, mode)
        return np.where(x == 0, 0, result)

    return convert


def _float_to_integer(decoder: Decoder, source: str, target: str) -> Function:
    to_integral, dtype = _TO_INTEGRAL[decoder.require(*_TO_INTEGRAL)], TYPES[target]
    decoder.take("sat")  # It always saturates.
    limits = np.iinfo(dtype)
    top_bit = np.array([1], dtype) << (limits.bits - 1)
    for_nan = top_bit if source == "f64" or limits.bits == 64 else np.zeros(1, dtype)

    def convert(x: Array) -> Array:
        whole = to_integral(widen(x, source))
        inside = np.maximum(whole, float(limits.min)).astype(dtype)
        return np.where(
            np.isnan(whole), for_nan, np.where(whole >= float(limits.max), dtype.type(limits.max), inside)
        )

    return convert


def _float_to_float(decoder: Decoder, source: str, target: str) -> Function:
    mode = decoder.take(*_TO_INTEGRAL, *rounding.MODES) or "rn"
    if mode in _TO_INTEGRAL:
        to_integral = _TO_INTEGRAL[mode]
        return lambda x: narrow(to_integral(widen(x, source)), target, "rn")
    if mode == "rn" and "bf16" not in (source, target):
        return lambda x: x.astype(TYPES[target])
    return lambda x: narrow(widen(x, source), target, mode)
