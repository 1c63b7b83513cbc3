"""Moves, comparisons and selections."""

import numpy as np

from .decoding import PREDICATE, Decoder, Function, Reader, Rules, Step, parts
from .floats import FLOAT_TYPES, flush
from .grid import Array
from .rounding import narrow, widen
from .syntax import TYPES, UNSIGNED
from .threads import Threads

RULES = Rules()

_INTEGER_COMPARISONS: dict[str, Function] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
# The forms that end in "u" are true if either operand is NaN, and the others false.
_FLOAT_COMPARISONS: dict[str, Function] = {
    **{name: _INTEGER_COMPARISONS[name] for name in ("eq", "lt", "le", "gt", "ge")},
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINERS: dict[str, Function] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@RULES.decodes("mov")
def _move(decoder: Decoder) -> Step:
    targets, sources = map(parts, decoder.operands)
    count, dtype = max(len(targets), len(sources)), decoder.dtype
    if count == 1:
        decoder.operands = [*targets, *sources]
        return decoder.compute(lambda value: value, dtype)
    piece = UNSIGNED[dtype.itemsize // count]
    if len(sources) > 1:
        write, readers = decoder.writer(targets[0]), [decoder.reader(source, piece) for source in sources]
        return lambda threads: write(threads, interleave([read(threads) for read in readers]).view(dtype))
    read, writers = decoder.reader(sources[0], dtype), [decoder.writer(target) for target in targets]

    def unpack(threads: Threads) -> None:
        pieces = read(threads).view(piece)
        for position, write in enumerate(writers):
            write(threads, pieces[position::count].copy())

    return unpack


def interleave(values: list[Array]) -> Array:
    """Lay out the elements of a vector operand as they are in memory, thread after thread."""
    table = np.empty((max(value.size for value in values), len(values)), values[0].dtype)
    for position, value in enumerate(values):
        table[:, position] = value
    return table.ravel()


@RULES.decodes("cvta")
def _convert_address(decoder: Decoder) -> Step:
    # The spaces do not overlap here, so an address is the same in its own space and the generic one.
    decoder.take("to")
    decoder.require("global", "shared", "shared::cta", "local", "const")
    return decoder.compute(lambda address: address, decoder.dtype)


@RULES.decodes("selp")
def _select(decoder: Decoder) -> Step:
    return decoder.compute(lambda a, b, first: np.where(first, a, b), decoder.dtype, decoder.dtype, PREDICATE)


@RULES.decodes("slct")
def _select_by_sign(decoder: Decoder) -> Step:
    dtype = TYPES[decoder.types[0]]
    return decoder.compute(lambda a, b, sign: np.where(sign >= 0, a, b), dtype, dtype, decoder.dtype)


def _comparison(decoder: Decoder) -> Reader:
    kind = decoder.types[-1] if decoder.types else ""
    if kind.endswith("x2"):
        raise decoder.unsupported("type")
    table = _FLOAT_COMPARISONS if kind in FLOAT_TYPES else _INTEGER_COMPARISONS
    compare = table[decoder.require(*table)]
    a, b = (decoder.reader(operand, decoder.dtype) for operand in decoder.operands[1:3])
    if kind == "bf16":
        return lambda threads: compare(widen(a(threads), kind), widen(b(threads), kind))
    if decoder.take("ftz"):
        return lambda threads: compare(flush(a(threads)), flush(b(threads)))
    return lambda threads: compare(a(threads), b(threads))


@RULES.decodes("setp", "set")
def _compare(decoder: Decoder) -> Step:
    compare, combiner = _comparison(decoder), decoder.take(*_COMBINERS)
    writers = [decoder.writer(target) for target in parts(decoder.operands[0])]
    if decoder.opcode == "setp" and not combiner and len(writers) == 1:
        (write,) = writers
        return lambda threads: write(threads, compare(threads))

    combine = _COMBINERS[combiner or "and"]
    other = decoder.reader(decoder.operands[3] if combiner else 1, PREDICATE)
    kind = "pred" if decoder.opcode == "setp" else decoder.types[0]
    false = np.zeros(1, TYPES[kind])
    true = narrow(np.ones(1), kind, "rn") if kind in FLOAT_TYPES else ~false

    def step(threads: Threads) -> None:
        outcome, third = compare(threads), other(threads)
        for write, value in zip(writers, (outcome, ~outcome), strict=False):
            write(threads, np.where(combine(value, third), true, false))

    return step
