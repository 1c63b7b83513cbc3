"""Integer arithmetic, which wraps as NumPy's does, and logic on bits and predicates."""

import numpy as np

from .decoding import PREDICATE, U32, Decoder, Function, Rules, Step
from .grid import Array
from .syntax import UNSIGNED, DType, Register
from .threads import Threads

RULES = Rules()

_CARRY = Register("carry", PREDICATE)
_UFUNCS: dict[str, np.ufunc] = {
    "neg": np.negative,
    "abs": np.absolute,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
}


def _doubled(dtype: DType) -> DType:
    return np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")


def _low_bits(count: Array) -> Array:
    """A uint64 mask of `count` ones. NumPy shifts everything out when the count is too large."""
    mask: Array = ~(~np.uint64(0) << count.astype(np.uint64))
    return mask


@RULES.decodes(*_UFUNCS)
def _plain(decoder: Decoder) -> Step:
    ufunc = _UFUNCS[decoder.opcode]
    return decoder.compute(ufunc, *[decoder.dtype] * ufunc.nin)


@RULES.decodes("cnot")
def _logical_not(decoder: Decoder) -> Step:
    return decoder.compute(lambda a: (a == 0).astype(a.dtype), decoder.dtype)


@RULES.decodes("add", "sub", "addc", "subc")
def _add(decoder: Decoder) -> Step:
    if decoder.opcode.endswith("c") or "cc" in decoder.modifiers:
        return _carry_chain(decoder, lambda a, b: (a, b))
    ufunc, dtype = np.add if decoder.opcode == "add" else np.subtract, decoder.dtype
    if decoder.take("sat"):
        limits = np.iinfo(dtype)
        clamped = lambda a, b: ufunc(a, b, dtype=np.int64).clip(limits.min, limits.max).astype(dtype)
        return decoder.compute(clamped, dtype, dtype)
    return decoder.compute(ufunc, dtype, dtype)


def _carry_chain(decoder: Decoder, terms: Function) -> Step:
    """Add or subtract `terms(*operands)`, with a carry in (`addc`), out (`.cc`) or both."""
    subtracts, bits = decoder.opcode.startswith("sub"), UNSIGNED[decoder.dtype.itemsize]
    readers = [decoder.reader(operand, decoder.dtype) for operand in decoder.operands[1:]]
    carry_in = decoder.reader(_CARRY if decoder.opcode.endswith("c") else 0, PREDICATE)
    carry_out = decoder.writer(_CARRY if decoder.take("cc") else None)
    write = decoder.writer(decoder.operands[0])

    def step(threads: Threads) -> None:
        a, b = (term.view(bits) for term in terms(*[read(threads) for read in readers]))
        partial = a - b if subtracts else a + b
        total = partial - carry_in(threads) if subtracts else partial + carry_in(threads)
        carry_out(
            threads, (partial > a) | (total > partial) if subtracts else (partial < a) | (total < partial)
        )
        write(threads, total)

    return step


def _high_product(a: Array, b: Array) -> Array:
    if a.itemsize < 8:
        return np.asarray(np.multiply(a, b, dtype=_doubled(a.dtype)) >> 8 * a.itemsize, a.dtype)
    x, y, low_word = a.view(np.uint64), b.view(np.uint64), 0xFFFFFFFF
    x0, x1, y0, y1 = x & low_word, x >> 32, y & low_word, y >> 32
    middle = x1 * y0 + (x0 * y0 >> 32)
    high: Array = x1 * y1 + (middle >> 32) + ((x0 * y1 + (middle & low_word)) >> 32)
    if a.dtype.kind == "i":  # Read as unsigned, a negative factor is 2**64 too large.
        high = high - y * (a < 0) - x * (b < 0)
    return high.view(a.dtype)


@RULES.decodes("mul", "mad", "madc")
def _multiply(decoder: Decoder) -> Step:
    dtype, half = decoder.dtype, decoder.require("lo", "hi", "wide")
    result = _doubled(dtype) if half == "wide" else dtype
    multiply: Function = _high_product if half == "hi" else lambda a, b: np.multiply(a, b, dtype=result)
    if decoder.opcode == "mul":
        return decoder.compute(multiply, dtype, dtype)
    if decoder.opcode == "madc" or "cc" in decoder.modifiers:
        return _carry_chain(decoder, lambda a, b, c: (multiply(a, b), c))
    return decoder.compute(lambda a, b, c: multiply(a, b) + c, dtype, dtype, result)


@RULES.decodes("div", "rem")
def _divide(decoder: Decoder) -> Step:
    truncated = (lambda a, b: (a - np.fmod(a, b)) // b) if decoder.dtype.kind == "i" else np.floor_divide
    function: Function = np.fmod if decoder.opcode == "rem" else truncated
    # Dividing by zero is unspecified. All ones differs from NumPy's 0, so relying on it shows.
    ones = ~np.zeros(1, decoder.dtype)
    return decoder.compute(lambda a, b: np.where(b == 0, ones, function(a, b)), decoder.dtype, decoder.dtype)


@RULES.decodes("shl", "shr")
def _shift(decoder: Decoder) -> Step:
    # Like PTX, NumPy shifts everything out when the count reaches the width.
    shift, dtype = np.left_shift if decoder.opcode == "shl" else np.right_shift, decoder.dtype
    return decoder.compute(lambda a, count: shift(a, np.minimum(count, 64).astype(dtype)), dtype, U32)


@RULES.decodes("shf")
def _funnel_shift(decoder: Decoder) -> Step:
    left, wraps = decoder.require("l", "r") == "l", decoder.require("wrap", "clamp") == "wrap"

    def shift(low: Array, high: Array, count: Array) -> Array:
        both, count = high.astype(np.uint64) << 32 | low, count & 31 if wraps else np.minimum(count, 32)
        return np.asarray(both << count >> 32 if left else both >> count, np.uint32)

    return decoder.compute(shift, U32, U32, U32)


@RULES.decodes("popc")
def _population_count(decoder: Decoder) -> Step:
    return decoder.compute(lambda a: np.bitwise_count(a).astype(np.uint32), decoder.dtype)


def _bit_length(a: Array) -> Array:
    for shift in (1, 2, 4, 8, 16, 32):
        a = a | a >> shift
    return np.asarray(np.bitwise_count(a), np.uint32)


@RULES.decodes("clz")
def _leading_zeros(decoder: Decoder) -> Step:
    return decoder.compute(lambda a: 8 * a.itemsize - _bit_length(a), decoder.dtype)


@RULES.decodes("bfind")
def _find_top_bit(decoder: Decoder) -> Step:
    as_shift = decoder.take("shiftamt")

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length == 0, 0xFFFFFFFF, 8 * a.itemsize - length if as_shift else length - 1)

    return decoder.compute(find, decoder.dtype)


@RULES.decodes("brev")
def _reverse_bits(decoder: Decoder) -> Step:
    mirror = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)
    return decoder.compute(lambda a: mirror[a.byteswap().view(np.uint8)].view(a.dtype), decoder.dtype)


@RULES.decodes("bfe")
def _extract_field(decoder: Decoder) -> Step:
    def extract(a: Array, start: Array, length: Array) -> Array:
        shifted = (a >> np.minimum(start & 0xFF, 64).astype(a.dtype)).astype(np.uint64)
        mask = _low_bits(length & 0xFF)
        field = shifted & mask
        if a.dtype.kind == "i":
            field = np.where(field > mask >> 1, field | ~mask, field)
        return np.asarray(field, a.dtype)

    return decoder.compute(extract, decoder.dtype, U32, U32)


@RULES.decodes("bfi")
def _insert_field(decoder: Decoder) -> Step:
    def insert(field: Array, into: Array, start: Array, length: Array) -> Array:
        start = start & 0xFF
        mask = _low_bits(length & 0xFF) << start
        return np.asarray(into & ~mask | field << start & mask, into.dtype)

    return decoder.compute(insert, decoder.dtype, decoder.dtype, U32, U32)


@RULES.decodes("prmt")
def _permute_bytes(decoder: Decoder) -> Step:
    def permute(low: Array, high: Array, selectors: Array) -> Array:
        both, result = high.astype(np.uint64) << 32 | low, np.zeros(1, np.uint64)
        for position in range(4):
            selector = selectors >> 4 * position
            byte = both >> 8 * (selector & 7) & 0xFF
            result = result | np.where(selector & 8, (byte >> 7) * 0xFF, byte) << 8 * position
        return result.astype(np.uint32)

    return decoder.compute(permute, U32, U32, U32)


@RULES.decodes("lop3")
def _truth_table(decoder: Decoder) -> Step:
    def look_up(a: Array, b: Array, c: Array, table: Array) -> Array:
        result = np.zeros(1, np.uint32)
        for row in range(8):
            if table[0] >> row & 1:
                result = result | (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    return decoder.compute(look_up, U32, U32, U32, U32)
