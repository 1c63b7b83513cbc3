"""What the approximations are built from: polynomials, exact products and sums, range reduction."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TypeAlias, TypeVar

from fusejit.lanes.floats import bits_of, format_of
from fusejit.lanes.language import Lane, Operand

Entry = TypeVar("Entry")
# A value in twice the precision: its rounded part, and what the rounding left out.
Pair: TypeAlias = tuple[Lane, Lane]


def for_width(x: Lane, by_width: Mapping[int, Entry]) -> Entry:
    return by_width[format_of(x).width]


def mul_add(a: Lane, b: Operand, c: Operand) -> Lane:
    """`a * b + c`, where it does not matter whether the product is rounded."""
    return a.apply("fma", b, c) if a.emitter.has_fma else a * b + c


def fused(a: Lane, b: Operand, c: Operand) -> Lane:
    """`a * b + c`, where the sum cancels and so needs every bit of the product."""
    if a.emitter.has_fma:
        return a.apply("fma", b, c)
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(a.like(b))
    product = a * b
    excess = product - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low
    return (product + c) - excess


def _halves(x: Lane) -> Pair:
    high = (bits_of(x) & -(1 << (format_of(x).fraction_bits // 2 + 1))).bitcast(x.dtype)
    return high, x - high


def exact_product(a: Lane, b: Operand) -> Pair:
    product = a * b
    return product, fused(a, b, -product)


def ordered_sum(larger: Lane, smaller: Lane) -> Pair:
    """Exact if `larger` is the larger in magnitude, or zero."""
    total = larger + smaller
    return total, (larger - total) + smaller


def exact_sum(a: Lane, b: Lane) -> Pair:
    total = a + b
    from_b = total - a
    return total, (a - (total - from_b)) + (b - from_b)


def horner(x: Lane, coefficients: Sequence[Operand]) -> Lane:
    total = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = mul_add(total, x, coefficient)
    return total


def polynomial(x: Lane, by_width: Mapping[int, Sequence[float]]) -> Lane:
    return x.emitter.abreast(horner(x, for_width(x, by_width)))


def odd_polynomial(x: Lane, square: Lane, by_width: Mapping[int, Sequence[float]]) -> Lane:
    """`x + x**3 P(x**2)`. It may lose the sign of a zero."""
    return mul_add(x * square, polynomial(square, by_width), x)


def signed_odd_polynomial(x: Lane, square: Lane, by_width: Mapping[int, Sequence[float]]) -> Lane:
    """As `odd_polynomial`, but keeps the sign of a zero, for one more rounding."""
    return x * mul_add(square, polynomial(square, by_width), 1)


def round_product(x: Lane, factor: float, fraction_bits: int = 0, offset: int = 0) -> Pair:
    """`x * factor` to the nearest multiple of `2**-fraction_bits`: as a float, and as an integer lane.

    The integer counts those multiples, plus `offset`, in its low bits only.
    """
    # Beside this number, a float has room for just `fraction_bits` bits after the point.
    shift = (1.5 * 2 ** format_of(x).fraction_bits + offset) / 2**fraction_bits
    shifted = mul_add(x, factor, shift)
    return shifted - shift, bits_of(shifted)


def from_exponent_field(field: Lane, like: Lane) -> Lane:
    """The power of two whose biased exponent is in the low bits of `field`."""
    return (field << format_of(like).fraction_bits).bitcast(like.dtype)


def flip_sign(x: Lane, bits: Lane) -> Lane:
    """Negate x where the top bit of an integer lane is set."""
    return (bits_of(x) ^ (bits & format_of(x).sign_bit)).bitcast(x.dtype)
