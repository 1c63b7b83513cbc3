"""Floating-point arithmetic.

Approximate instructions give the correctly rounded result, which is within their documented error
but not the hardware's bits. A `mul` and an `add` without `.rn` are never contracted here, though the
assembler may contract them.
"""

from functools import reduce

import numpy as np

from . import rounding
from .decoding import Decoder, Function, Rules, Step
from .grid import Array
from .rounding import narrow, rounded_sum, widen
from .syntax import TYPES, UNSIGNED

RULES = Rules()
FLOAT_TYPES = frozenset({"f16", "bf16", "f32", "f64", "f16x2", "bf16x2", "f32x2"})

# For each correctly rounded op: the op to nearest, and what has the sign of (exact - its result r).
_IEEE: dict[str, tuple[Function, Function | None]] = {
    "add": (np.add, None),
    "sub": (np.subtract, None),
    "mul": (np.multiply, lambda r, a, b: a * b - r),
    "div": (np.divide, lambda r, a, b: a / b - r),
    "rcp": (np.reciprocal, lambda r, a: 1 / a - r),
    "sqrt": (np.sqrt, lambda r, a: a - r * r),
    "fma": (rounding.fma64, lambda r, a, b, c: a * b + c - r),
}
_APPROXIMATE: dict[str, Function] = {
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "ex2": np.exp2,
    "lg2": np.log2,
    "sin": np.sin,
    "cos": np.cos,
    "tanh": np.tanh,
}


def flush(value: Array) -> Array:
    """Replace subnormals by zeros of the same sign."""
    tiny = np.abs(value) < np.finfo(value.dtype).tiny
    return np.where(tiny, value * 0, value) if tiny.any() else value


def saturate(value: Array) -> Array:
    """Clamp to [0, 1], with NaN going to 0."""
    return np.where(value > 0, np.minimum(value, 1), 0)


def element_type(decoder: Decoder) -> str:
    return decoder.types[-1].removesuffix("x2")


def _finish(decoder: Decoder, function: Function, arity: int) -> Step:
    """Apply what all float instructions share: `.ftz`, `.sat` and packed pairs."""
    element = TYPES[element_type(decoder)]
    if decoder.take("ftz"):
        if element.kind != "f":
            raise decoder.unsupported("modifier .ftz")
        unflushed = function
        function = lambda *operands: flush(unflushed(*map(flush, operands)))
    if decoder.take("sat"):
        unclamped = function
        function = lambda *operands: saturate(unclamped(*operands))
    if element.itemsize != decoder.dtype.itemsize:
        single, packed = function, decoder.dtype
        function = lambda *operands: single(
            *(np.ascontiguousarray(pair).view(element) for pair in np.broadcast_arrays(*operands))
        ).view(packed)
    return decoder.compute(function, *[decoder.dtype] * arity)


def _correctly_rounded(opcode: str, kind: str, mode: str) -> Function:
    nearest, residual = _IEEE[opcode]
    if mode == "rn" and kind in ("f32", "f64"):
        return rounding.fma32 if (opcode, kind) == ("fma", "f32") else nearest
    if residual is None:
        sign = 1 if opcode == "add" else -1
        return lambda a, b: rounded_sum(widen(a, kind), sign * widen(b, kind), kind, mode)
    if (opcode, kind, mode) == ("fma", "f64", "rm"):  # Mirrored, so that x - x gives -0.
        upwards = _correctly_rounded(opcode, kind, "rp")
        return lambda a, b, c: -upwards(-a, b, -c)
    if kind == "f64":
        return lambda *operands: rounding.redirect_exactly(nearest(*operands), residual, operands, mode)
    if opcode == "fma":
        return lambda a, b, c: rounded_sum(widen(a, kind) * widen(b, kind), widen(c, kind), kind, mode)
    # float64 has over twice the digits, which makes rounding twice harmless for these ops.
    return lambda *operands: narrow(nearest(*(widen(x, kind) for x in operands)), kind, mode)


@RULES.decodes("add", "sub", "mul", "fma", "mad")
def _arithmetic(decoder: Decoder) -> Step:
    opcode = "fma" if decoder.opcode == "mad" else decoder.opcode
    function = _correctly_rounded(opcode, element_type(decoder), decoder.take(*rounding.MODES) or "rn")
    return _finish(decoder, function, 3 if opcode == "fma" else 2)


@RULES.decodes("div")
def _divide(decoder: Decoder) -> Step:
    mode = decoder.require("approx", "full", *rounding.MODES)
    if mode == "approx":  # It multiplies by a reciprocal, which underflows for huge divisors.
        return _finish(decoder, lambda a, b: a / np.where(np.abs(b) > 2.0**126, b * np.inf, b), 2)
    return _finish(decoder, _correctly_rounded("div", element_type(decoder), mode.replace("full", "rn")), 2)


@RULES.decodes(*_APPROXIMATE)
def _special_function(decoder: Decoder) -> Step:
    kind, function = element_type(decoder), _APPROXIMATE[decoder.opcode]
    mode = decoder.require("approx", *(rounding.MODES if decoder.opcode in _IEEE else ()))
    if mode != "approx":
        return _finish(decoder, _correctly_rounded(decoder.opcode, kind, mode), 1)
    if (
        kind == "f64" and "ftz" in decoder.modifiers
    ):  # A seed for Newton's method: only the upper word counts.
        upper: Function = lambda x: (x.view(np.uint64) >> 32 << 32).view(np.float64)
        return _finish(decoder, lambda x: upper(function(upper(x))), 1)
    return _finish(decoder, lambda x: narrow(function(widen(x, kind)), kind, "rn"), 1)


@RULES.decodes("neg", "abs")
def _change_sign(decoder: Decoder) -> Step:
    if element_type(decoder) == "bf16":
        return _finish(
            decoder, (lambda x: x ^ 0x8000) if decoder.opcode == "neg" else (lambda x: x & 0x7FFF), 1
        )
    return _finish(decoder, np.negative if decoder.opcode == "neg" else np.abs, 1)


@RULES.decodes("copysign")
def _copy_sign(decoder: Decoder) -> Step:
    return _finish(decoder, lambda sign, magnitude: np.copysign(magnitude, sign), 2)


@RULES.decodes("min", "max")
def _extreme(decoder: Decoder) -> Step:
    kind, keeps_nan = element_type(decoder), decoder.take("NaN")
    bits = UNSIGNED[TYPES[kind].itemsize]
    # Equal operands differ at most in the sign of zero, and -0 counts as the smaller.
    beats, tie = (np.less, np.bitwise_or) if decoder.opcode == "min" else (np.greater, np.bitwise_and)

    def choose(a: Array, b: Array) -> Array:
        x, y = (widen(a, kind), widen(b, kind)) if kind == "bf16" else (a, b)
        chosen = np.where(beats(x, y) | np.isnan(x if keeps_nan else y), a, b)
        return np.where(x == y, tie(a.view(bits), b.view(bits)).view(a.dtype), chosen)

    return _finish(decoder, lambda *operands: reduce(choose, operands), len(decoder.operands) - 1)


@RULES.decodes("testp")
def _classify(decoder: Decoder) -> Step:
    tiny = np.finfo(decoder.dtype).tiny
    subnormal: Function = lambda x: (np.abs(x) < tiny) & (x != 0)
    tests: dict[str, Function] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda x: ~np.isnan(x),
        "notanumber": np.isnan,
        "normal": lambda x: np.isfinite(x) & ~subnormal(x),  # PTX counts zero as normal.
        "subnormal": subnormal,
    }
    return decoder.compute(tests[decoder.require(*tests)], decoder.dtype)
