"""Correctly rounded arithmetic that NumPy lacks: fused multiply-add, directed rounding, bfloat16.

Most of it rests on rounding to odd: if an inexact result is given an odd last bit, rounding it again
to a format at least two bits narrower gives the same as rounding the exact result once.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from .grid import Array
from .syntax import TYPES, UNSIGNED

MODES = ("rn", "rz", "rm", "rp")  # to nearest, towards zero, minus infinity and plus infinity


def widen(value: Array, kind: str) -> Array:
    """Convert any of the float types to float64, exactly."""
    if kind == "bf16":
        value = (value.astype(np.uint32) << 16).view(np.float32)
    return value.astype(np.float64)


def narrow(wide: Array, kind: str, mode: str) -> Array:
    """Round a float64 to the float type `kind`."""
    if kind == "bf16":
        single = wide.astype(np.float32)
        bits = to_odd(single, wide - single).view(np.uint32)
        nearest = np.where(np.isnan(wide), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
    else:
        nearest = wide.astype(TYPES[kind])
    return nearest if mode == "rn" else redirect(nearest, wide - widen(nearest, kind), mode)


def redirect(nearest: Array, error: Array, mode: str) -> Array:
    """Round by `mode` what was rounded to nearest. `error` has the sign of exact - nearest."""
    if mode == "rn":
        return nearest
    bits = nearest.view(UNSIGNED[nearest.itemsize])
    negative = bits >> (8 * nearest.itemsize - 1) != 0
    outwards = np.where(negative, -error, error)
    away_from_zero = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[mode]
    # Neighbouring floats have neighbouring bit patterns, infinity included.
    stepped: Array = bits + (away_from_zero & (outwards > 0)) - (~away_from_zero & (outwards < 0))
    return stepped.view(nearest.dtype)


def to_odd(nearest: Array, error: Array) -> Array:
    """Turn a result rounded to nearest into one rounded to odd."""
    bits = nearest.view(UNSIGNED[nearest.itemsize])
    inexact = np.abs(error) > 0  # False for the NaN that infinite operands leave
    overshot = inexact & (np.signbit(error) != np.signbit(nearest))
    odd: Array = ((bits - overshot) | inexact).view(nearest.dtype)
    return odd


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return the rounded sum and its exact error (Knuth)."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def rounded_sum(a: Array, b: Array, kind: str, mode: str) -> Array:
    """Add two float64 arrays, rounding once to `kind`."""
    total, error = two_sum(a, b)
    if mode == "rm":  # Only in this mode does x - x give -0.
        total = -(-a - b)
    if kind != "f64":
        return narrow(to_odd(total, error), kind, mode)
    overflowed = np.isinf(total) & np.isfinite(a) & np.isfinite(b)
    return redirect(total, np.where(overflowed, -total, error), mode)


def fma32(a: Array, b: Array, c: Array) -> Array:
    product = np.multiply(a, b, dtype=np.float64)  # exact
    wide = product + c
    result: Array = wide.astype(np.float32)
    # Rounding twice errs only if the first lands midway between two float32, on a run of zero bits.
    doubtful = np.flatnonzero((wide.view(np.uint64) << 36 == 0) & (wide != result))
    if doubtful.size:
        product, c = (np.broadcast_to(x, wide.shape)[doubtful] for x in (product, c))
        result[doubtful] = to_odd(*two_sum(product, c.astype(np.float64)))
    return result


def fma64(a: Array, b: Array, c: Array) -> Array:
    """Boldo and Melquiond's emulation: an exact product, an exact sum, and the errors added to odd."""
    product = a * b
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    product_error = ((a_high * b_high - product) + a_high * b_low + a_low * b_high) + a_low * b_low
    total, total_error = two_sum(c, product)
    result: Array = total + to_odd(*two_sum(total_error, product_error))
    # The product's error is exact unless it underflows, and any overflow leaves a non-finite result.
    doubtful = np.flatnonzero(~np.isfinite(result) | (np.abs(product) < 2.0**-960))
    if doubtful.size:
        result[doubtful] = _extreme_fma64(*(np.broadcast_to(x, result.shape)[doubtful] for x in (a, b, c)))
    return result


def _halves(x: Array) -> tuple[Array, Array]:
    """Split into two numbers of 26 bits, whose products are exact (Veltkamp)."""
    scaled = x * (2.0**27 + 1)
    high = scaled - (scaled - x)
    return high, x - high


def _extreme_fma64(a: Array, b: Array, c: Array) -> Array:
    product, finite = a * b, np.isfinite(a) & np.isfinite(b)
    result: Array = np.where(finite & np.isinf(c), c, product + c)
    negligible = (np.abs(product) < 2.0**-960) & (np.abs(c) > 2.0**-900)
    for i in np.flatnonzero(finite & np.isfinite(c) & (a != 0) & (b != 0) & (c != 0) & ~negligible):
        exact = Fraction(a[i]) * Fraction(b[i]) + Fraction(c[i])
        try:
            result[i] = float(exact)
        except OverflowError:
            result[i] = math.inf if exact > 0 else -math.inf
    # Adding zero must not lose the sign of a product that underflows.
    return np.where((c == 0) & (a != 0) & (b != 0), product, result)


def redirect_exactly(
    nearest: Array, residual: Callable[..., Any], operands: tuple[Array, ...], mode: str
) -> Array:
    """Directed rounding in float64, one element at a time: compilers hardly ever ask for it.

    `residual(nearest, *operands)` is given fractions, and has the sign of exact - nearest.
    """
    error = np.zeros(nearest.shape)
    table = np.stack(np.broadcast_arrays(*operands), axis=1)
    for i in np.flatnonzero(np.isfinite(table).all(axis=1) & ~np.isnan(nearest)):
        if np.isinf(nearest[i]):
            divides_by_zero = table.shape[1] < 3 and table[i, -1] == 0
            error[i] = 0 if divides_by_zero else -nearest[i]
        else:
            difference = residual(Fraction(nearest[i]), *map(Fraction, table[i]))
            error[i] = (difference > 0) - (difference < 0)
    return redirect(nearest, error, mode)
