"""The small language that elementwise functions are defined in, once for both back ends.

A `Lane` stands for one element: a vector lane on the CPU, a thread's register on a GPU. A back end
spells the primitives; `fusejit.lanes` builds every other function from them.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

BOOL = np.dtype(np.bool_)

# Operands share one dtype (bool, an integer, float32 or float64), which the result has too unless noted.
PRIMITIVES = {
    "add": "integers wrap; floats round once and are never contracted",
    "sub": "as add",
    "mul": "as add",
    "div": "floats: IEEE. Integers: truncates; the divisor is not 0, nor -1 under the least integer",
    "neg": "floats flip the sign bit",
    "abs": "floats only",
    "sqrt": "IEEE",
    "fma": "a * b + c rounded once",
    "floor": "floats only",
    "ceil": "floats only",
    "trunc": "floats only",
    "rint": "floats only; ties to even",
    "and": "bool and integers",
    "or": "bool and integers",
    "xor": "bool and integers",
    "not": "bool and integers",
    "shl": "the count is below the width",
    "shr": "the count is below the width; arithmetic if signed",
    "lt": "gives bool; false on NaN",
    "le": "gives bool; false on NaN",
    "eq": "gives bool; false on NaN",
    "ne": "gives bool; true on NaN",
    "select": "(bool, a, b)",
    "convert": "to any dtype but bool; any value, but no trap, for a float that does not fit an integer",
    "bitcast": "between dtypes of one width",
    "from_half": "uint16 holding a float16 -> float32",
    "to_half": "float32 -> uint16 holding a float16, ties to even",
}

# What `Emitter.native` is asked for beside whole functions. An emitter with `has_lookup` has them all.
HELPERS = {
    "scale": "(x, n): x * 2**floor(n) for a float n; an infinite n decides the result even if x is NaN",
    "binary_exponent": "floor(log2(abs(x))), as a float",
    "mantissa_near_one": "x over a power of two, in [0.75, 1.5); 1 for zero and infinity; NaN below zero",
}


class Emitter(ABC):
    """Writes straight-line code for lanes."""

    fastmath = False
    # Without the instruction, "fma" is a slow call, which the functions then avoid.
    has_fma = True
    has_lookup = False

    @abstractmethod
    def literal(self, value: float, dtype: np.dtype[Any]) -> Lane: ...

    @abstractmethod
    def primitive(self, name: str, dtype: np.dtype[Any], *operands: Lane) -> Lane:
        """Apply one of `PRIMITIVES`; `dtype` is the result's."""

    @abstractmethod
    def when(self, mask: Lane, rare: Callable[[], Lane], usual: Lane) -> Lane:
        """`rare()` in the lanes of `mask`, `usual` in the others. Skips `rare` if no lane needs it."""

    @abstractmethod
    def repeat(
        self,
        unfinished: Callable[[Sequence[Lane]], Lane],
        step: Callable[[Sequence[Lane]], Sequence[Lane]],
        state: Sequence[Lane],
    ) -> Sequence[Lane]:
        """Replace each lane's state by `step(state)` for as long as `unfinished(state)` holds in it."""

    @abstractmethod
    def libm(self, name: str, *operands: Lane) -> Lane:
        """Call a C math function by its float64 name (`"fmod"`), lane by lane, in the operands' dtype."""

    def native(self, name: str, *operands: Lane) -> Lane | None:
        """The target's own form of a function or helper, where it has a better one than the portable."""
        return None

    def abreast(self, lane: Lane) -> Lane:
        """The same float, as a point that all of its registers reach before any goes on."""
        return lane

    def lookup(self, table: Sequence[float], index: Lane) -> Lane:
        """If `has_lookup`: `table[index % len(table)]`, a float as wide as the integer `index`.

        The table has 16 entries, or 32 for float32.
        """
        raise NotImplementedError


class Lane:
    """A typed register. Python numbers beside it take its dtype."""

    __slots__ = ("dtype", "emitter", "text")

    def __init__(self, emitter: Emitter, dtype: np.dtype[Any], text: str) -> None:
        self.emitter = emitter
        self.dtype = dtype
        self.text = text

    def like(self, other: Operand) -> Lane:
        return other if isinstance(other, Lane) else self.emitter.literal(other, self.dtype)

    def apply(self, name: str, *others: Operand) -> Lane:
        return self.emitter.primitive(name, self.dtype, self, *map(self.like, others))

    def convert(self, dtype: DTypeLike) -> Lane:
        return self if self.dtype == dtype else self.emitter.primitive("convert", np.dtype(dtype), self)

    def bitcast(self, dtype: DTypeLike) -> Lane:
        return self if self.dtype == dtype else self.emitter.primitive("bitcast", np.dtype(dtype), self)

    def select(self, chosen: Operand, otherwise: Operand) -> Lane:
        """Choose by this bool lane. One side at least is a lane."""
        typed = chosen if isinstance(chosen, Lane) else otherwise
        assert isinstance(typed, Lane)
        return self.emitter.primitive("select", typed.dtype, self, typed.like(chosen), typed.like(otherwise))

    def equals(self, other: Operand) -> Lane:
        return self.emitter.primitive("eq", BOOL, self, self.like(other))

    def differs(self, other: Operand) -> Lane:
        return self.emitter.primitive("ne", BOOL, self, self.like(other))

    def __lt__(self, other: Operand) -> Lane:
        return self.emitter.primitive("lt", BOOL, self, self.like(other))

    def __le__(self, other: Operand) -> Lane:
        return self.emitter.primitive("le", BOOL, self, self.like(other))

    def __gt__(self, other: Operand) -> Lane:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Lane:
        return self.like(other) <= self

    def __add__(self, other: Operand) -> Lane:
        return self.apply("add", other)

    def __radd__(self, other: float) -> Lane:
        return self.like(other) + self

    def __sub__(self, other: Operand) -> Lane:
        return self.apply("sub", other)

    def __rsub__(self, other: float) -> Lane:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Lane:
        return self.apply("mul", other)

    def __rmul__(self, other: float) -> Lane:
        return self.like(other) * self

    def __truediv__(self, other: Operand) -> Lane:
        return self.apply("div", other)

    def __rtruediv__(self, other: float) -> Lane:
        return self.like(other) / self

    def __and__(self, other: Operand) -> Lane:
        return self.apply("and", other)

    def __or__(self, other: Operand) -> Lane:
        return self.apply("or", other)

    def __xor__(self, other: Operand) -> Lane:
        return self.apply("xor", other)

    def __lshift__(self, count: Operand) -> Lane:
        return self.apply("shl", count)

    def __rshift__(self, count: Operand) -> Lane:
        return self.apply("shr", count)

    def __neg__(self) -> Lane:
        return self.apply("neg")

    def __abs__(self) -> Lane:
        return self.apply("abs")

    def __invert__(self) -> Lane:
        return self.apply("not")

    def __bool__(self) -> bool:
        raise TypeError("a lane has no truth value while code is generated; use select or when")


Operand: TypeAlias = Lane | float
