"""Functions that take a float apart or put one together. All are exact."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.lanes.language import BOOL, Lane
from fusejit.lanes.table import call, define


@dataclass(frozen=True)
class Format:
    integer: type[np.signedinteger[Any]]
    unsigned: type[np.unsignedinteger[Any]]
    width: int
    fraction_bits: int
    bias: int

    @property
    def tiny(self) -> float:
        """The least normal number."""
        return 2.0 ** (1 - self.bias)

    @property
    def largest(self) -> float:
        """Compare with this, not with infinity, which LLVM turns into a longer test of the bits."""
        return (2 - 2.0**-self.fraction_bits) * 2.0**self.bias

    @property
    def sign_bit(self) -> int:
        return -(1 << (self.width - 1))


SINGLE = Format(np.int32, np.uint32, 32, 23, 127)
DOUBLE = Format(np.int64, np.uint64, 64, 52, 1023)


def format_of(x: Lane) -> Format:
    return SINGLE if x.dtype.itemsize == 4 else DOUBLE


def is_float(x: Lane) -> bool:
    return x.dtype.kind == "f"


def bits_of(x: Lane) -> Lane:
    return x.bitcast(format_of(x).integer)


def power_of_two(exponent: Lane, dtype: np.dtype[Any]) -> Lane:
    """For an integer lane as wide as `dtype`, within the normal range."""
    form = format_of(exponent)
    return ((exponent + form.bias) << form.fraction_bits).bitcast(dtype)


def at_most(x: Lane, bound: float) -> Lane:
    """Keeps NaN."""
    return (x > bound).select(bound, x)


def at_least(x: Lane, bound: float) -> Lane:
    """Keeps NaN."""
    return (x < bound).select(bound, x)


@define("isnan")
def isnan(x: Lane) -> Lane:
    return x.differs(x) if is_float(x) else x.emitter.literal(False, BOOL)


@define("isinf")
def isinf(x: Lane) -> Lane:
    return abs(x) > format_of(x).largest if is_float(x) else x.emitter.literal(False, BOOL)


@define("isfinite")
def isfinite(x: Lane) -> Lane:
    return abs(x) <= format_of(x).largest if is_float(x) else x.emitter.literal(True, BOOL)


@define("signbit")
def signbit(x: Lane) -> Lane:
    return bits_of(x) < 0


@define("copysign")
def copysign(x: Lane, sign: Lane) -> Lane:
    return (bits_of(abs(x)) | (bits_of(sign) & format_of(x).sign_bit)).bitcast(x.dtype)


@define("nextafter")
def nextafter(x: Lane, toward: Lane) -> Lane:
    bits = bits_of(x)
    neighbour = ((x < toward) ^ (x < 0)).select(bits + 1, bits - 1).bitcast(x.dtype)
    least = bits.like(1).bitcast(x.dtype)
    neighbour = x.equals(0).select(call("copysign", least, toward), neighbour)
    return (isnan(x) | isnan(toward)).select(x + toward, x.equals(toward).select(toward, neighbour))


@define("spacing")
def spacing(x: Lane) -> Lane:
    outward = (bits_of(x.equals(0).select(0, x)) + 1).bitcast(x.dtype)
    return isfinite(x).select(outward - x, math.nan)


@define("ldexp")
def ldexp(x: Lane, exponent: Lane) -> Lane:
    form = format_of(x)
    reach = 3 * form.bias
    exponent = at_least(at_most(exponent, reach), -reach).convert(form.integer)
    if (scaled := x.emitter.native("scale", x, exponent.convert(x.dtype))) is not None:
        return scaled
    # Both factors stay normal, so only the last product can round.
    rest = exponent + _exponent_of(x)
    rest = at_least(at_most(rest, form.bias + 2), -form.bias - form.fraction_bits - 2)
    half = rest >> 1
    return frexp_mantissa(x) * power_of_two(half, x.dtype) * power_of_two(rest - half, x.dtype)


def _normalised(x: Lane) -> tuple[Lane, Lane]:
    """The bits of x, scaled up if it is subnormal, and whether it was."""
    form = format_of(x)
    subnormal = abs(x) < form.tiny
    return bits_of(subnormal.select(x * 2.0**form.width, x)), subnormal


def _is_ordinary(x: Lane) -> Lane:
    return isfinite(x) & x.differs(0)


def _exponent_of(x: Lane) -> Lane:
    """frexp's exponent, as an integer as wide as x."""
    form = format_of(x)
    bits, subnormal = _normalised(x)
    exponent = ((bits >> form.fraction_bits) & (2 * form.bias + 1)) - (form.bias - 1)
    return _is_ordinary(x).select(subnormal.select(exponent - form.width, exponent), 0)


def _native_exponent(x: Lane) -> Lane | None:
    """frexp's exponent as a float, where an instruction gives it."""
    floor = x.emitter.native("binary_exponent", x)
    return None if floor is None else isfinite(floor).select(floor + 1, 0)


@define("frexp_exponent")
def frexp_exponent(x: Lane) -> Lane:
    native = _native_exponent(x)
    return (_exponent_of(x) if native is None else native).convert(np.int32)


@define("frexp_mantissa")
def frexp_mantissa(x: Lane) -> Lane:
    exponent = _native_exponent(x)
    if exponent is not None and (scaled := x.emitter.native("scale", x, -exponent)) is not None:
        return scaled
    form = format_of(x)
    bits, _ = _normalised(x)
    kept = bits & (form.sign_bit | ((1 << form.fraction_bits) - 1))
    return _is_ordinary(x).select((kept | ((form.bias - 1) << form.fraction_bits)).bitcast(x.dtype), x)
