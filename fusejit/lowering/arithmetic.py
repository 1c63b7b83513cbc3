"""The instructions that only compute, spelled on lanes. A 16-bit float lives in a float32 lane."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from fusejit.ir import DType
from fusejit.lanes import apply_function, cast, constant_power, narrow, widen
from fusejit.lanes.language import BOOL, Emitter, Lane
from fusejit.lowering.kernel import Code, Instruction, Kernel
from fusejit.ops import is_float, neutral_element

COMPUTED = (Code.LITERAL, Code.CALL, Code.POWER, Code.CAST, Code.BITCAST)
# These give one of their operands, or change only its sign, so they need no rounding.
EXACT = ("where", "maximum", "minimum", "fmax", "fmin", "negative", "absolute", "fabs", "copysign")


def is_half(dtype: DType) -> bool:
    return dtype.itemsize == 2 and is_float(dtype)


def lane_dtype(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_half(dtype) else dtype


def memory_dtype(dtype: DType) -> DType:
    return np.dtype(np.uint16) if is_half(dtype) else np.dtype(np.uint8) if dtype == BOOL else dtype


def from_memory(raw: Lane, dtype: DType) -> Lane:
    return widen(raw, dtype.name) if is_half(dtype) else raw.differs(0) if dtype == BOOL else raw


def to_memory(lane: Lane, dtype: DType) -> Lane:
    return narrow(lane, dtype.name) if is_half(dtype) else lane.convert(memory_dtype(dtype))


def rounded(lane: Lane, dtype: DType) -> Lane:
    return widen(narrow(lane, dtype.name), dtype.name) if is_half(dtype) else cast(lane, dtype)


def neutral(emitter: Emitter, kind: str, dtype: DType) -> Lane:
    return emitter.literal(neutral_element(kind, dtype), dtype)


def compute(emitter: Emitter, kernel: Kernel, number: int, args: Sequence[Lane]) -> Lane:
    instruction = kernel.code[number]
    emitter.fastmath = kernel.fastmath and number not in kernel.must_repeat
    result = _compute(emitter, instruction, args, [kernel.code[arg].dtype for arg in instruction.args])
    emitter.fastmath = False
    return result


def _compute(
    emitter: Emitter, instruction: Instruction, args: Sequence[Lane], dtypes: Sequence[DType]
) -> Lane:
    code, dtype, _, detail, _ = instruction
    if code is Code.LITERAL:
        return emitter.literal(
            np.frombuffer(detail, dtype).astype(lane_dtype(dtype)).item(), lane_dtype(dtype)
        )
    if code is Code.CAST:
        return rounded(args[0], dtype)
    if code is Code.BITCAST:
        return from_memory(to_memory(args[0], dtypes[0]).bitcast(memory_dtype(dtype)), dtype)
    if code is Code.POWER:
        return rounded(constant_power(args[0], detail), dtype)
    if is_half(dtype) and detail == "nextafter":
        return next_half(args[0], args[1], dtype)
    if is_half(dtype) and detail == "spacing":
        (x,) = args
        up = x.like(math.inf)
        toward = up if dtype == np.float16 else apply_function("copysign", [up, x])
        return (abs(x) < math.inf).select(next_half(x, toward, dtype) - x, math.nan)
    result = apply_function(detail, args)
    return result if detail in EXACT else rounded(result, dtype)


def next_half(x: Lane, toward: Lane, dtype: DType) -> Lane:
    bits = narrow(x, dtype.name)
    stepped = ((x < toward) ^ (x < 0)).select(bits + 1, bits - 1)
    stepped = x.equals(0).select((narrow(toward, dtype.name) & 0x8000) | 1, stepped)
    result = x.equals(toward).select(x if dtype == np.float16 else toward, widen(stepped, dtype.name))
    return (x.differs(x) | toward.differs(toward)).select(math.nan, result)
