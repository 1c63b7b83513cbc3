"""NumPy's generators as arrays, which a loop nest can take and give like any other."""

from __future__ import annotations

import ctypes
import functools
import pickle
from typing import Any

import numpy as np

from fusejit.ir import Array

KNOWN_BITS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
BINOMIAL = "random_binomial"
# NumPy's sampler keeps what it has prepared in a record, whose first field says whether that is valid.
BINOMIAL_TEXT = """
define internal i64 @binomial(ptr %sampler, ptr %bits, double %p, i64 %n) noinline nounwind {
  %prepared = alloca [32 x i64]
  store i64 0, ptr %prepared
  %count = call i64 %sampler(ptr %bits, double %p, i64 %n, ptr %prepared)
  ret i64 %count
}
"""
LEGACY_NORMAL = "legacy_normal"
# `RandomState`'s normal draws, which NumPy does not export: the polar method, with the second draw kept.
LEGACY_NORMAL_TEXT = """
declare double @log(double)
declare double @sqrt(double)
define internal double @legacy_normal(ptr %bits, ptr %has.at, ptr %kept.at) noinline nounwind {
entry:
  %has = load i64, ptr %has.at
  %is.kept = icmp ne i64 %has, 0
  %state = load ptr, ptr %bits
  %next.at = getelementptr ptr, ptr %bits, i64 3
  %next = load ptr, ptr %next.at
  br i1 %is.kept, label %take, label %try
take:
  %kept = load double, ptr %kept.at
  store i64 0, ptr %has.at
  store double 0.0, ptr %kept.at
  ret double %kept
try:
  %u = call double %next(ptr %state)
  %v = call double %next(ptr %state)
  %u2 = fadd double %u, %u
  %v2 = fadd double %v, %v
  %x = fsub double %u2, 1.0
  %y = fsub double %v2, 1.0
  %xx = fmul double %x, %x
  %yy = fmul double %y, %y
  %r = fadd double %xx, %yy
  %is.inside = fcmp olt double %r, 1.0
  %is.off.centre = fcmp one double %r, 0.0
  %fits = and i1 %is.inside, %is.off.centre
  br i1 %fits, label %scale, label %try
scale:
  %log = call double @log(double %r) nobuiltin
  %twice = fmul double %log, -2.0
  %ratio = fdiv double %twice, %r
  %factor = call double @sqrt(double %ratio)
  %first = fmul double %factor, %y
  %second = fmul double %factor, %x
  store i64 1, ptr %has.at
  store double %second, ptr %kept.at
  ret double %first
}
"""


@functools.cache
def sampler_address(name: str) -> int:
    """NumPy exports its C samplers for this use."""
    library = ctypes.CDLL(np.random._generator.__file__)
    return ctypes.cast(getattr(library, name), ctypes.c_void_p).value or 0


def state_of(generator: np.random.Generator | np.random.RandomState) -> dict[str, Any]:
    is_legacy = isinstance(generator, np.random.RandomState)
    return dict(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)  # type: ignore[union-attr]


def packed(state: dict[str, Any]) -> Array:
    """Of a length that depends only on the kind of generator."""
    size = 4096 if state["bit_generator"] == "MT19937" else 1024
    return np.frombuffer(pickle.dumps(state).ljust(size, b"\0"), np.uint8)


def unpacked(array: Array) -> dict[str, Any]:
    state: dict[str, Any] = pickle.loads(array.tobytes())
    return state


def same_state(a: Array, b: Array) -> bool:
    def numbers(part: object) -> object:
        return (
            {key: numbers(x) for key, x in part.items()}
            if isinstance(part, dict)
            else np.asarray(part).tolist()
        )

    return numbers(unpacked(a)) == numbers(unpacked(b))


def take_state(generator: np.random.Generator | np.random.RandomState, array: Array) -> None:
    if isinstance(generator, np.random.RandomState):
        generator.set_state(unpacked(array))
    else:
        generator.bit_generator.state = unpacked(array)
