"""The lane language spelled as numba.cuda source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit.backends.cuda.libdevice import c_function
from fusejit.ir import DType
from fusejit.lanes.language import BOOL, Emitter, Lane

BATCHED = 2  # lanes from which divisions and roots share one test of their range
RENAMED = {"abs": "fabs", "and": "and_", "or": "or_", "not": "not_"}


def type_name(dtype: DType) -> str:
    return "boolean" if dtype == BOOL else f"{dtype.kind}{8 * dtype.itemsize}"


class SourceEmitter(Emitter):
    """A `Lane` here is a scalar, or a tuple of them: all of one thread's elements."""

    def __init__(self, has_nan_extrema: bool) -> None:
        self.has_nan_extrema = has_nan_extrema
        self.lines: list[str] = []
        self.depth = 1
        self.widths: dict[str, int] = {}
        self.widest = 1  # the most lanes that an operand of the function being emitted has

    def line(self, text: str) -> None:
        self.lines.append("    " * self.depth + text)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(f"{header}:")
        self.depth += 1
        length = len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self.depth -= 1

    def width(self, *lanes: Lane) -> int:
        return max(self.widths.get(lane.text, 1) for lane in lanes)

    def bind(self, dtype: DType, expression: str, width: int = 1) -> Lane:
        name = f"v{len(self.widths)}"
        self.widths[name] = width
        self.line(f"{name} = {expression}")
        return Lane(self, dtype, name)

    def call(self, function: str, dtype: DType, *operands: Lane) -> Lane:
        return self.bind(
            dtype, f"{function}({', '.join(lane.text for lane in operands)})", self.width(*operands)
        )

    def variable(self, start: Lane, width: int) -> Lane:
        """A lane that `assign` may change. Numba needs it to keep one type."""
        return self.bind(start.dtype, self.tiled(start, width).text, width)

    def assign(self, variables: Sequence[Lane], values: Sequence[Lane]) -> None:
        fitted = [
            self.tiled(value, self.width(variable)) for variable, value in zip(variables, values, strict=True)
        ]
        # One that reads another variable must see its old value.
        held = [
            self.variable(v, self.width(v)) if any(v.text == w.text for w in variables) else v for v in fitted
        ]
        for variable, value in zip(variables, held, strict=True):
            self.line(f"{variable.text} = {value.text}")

    def pick(self, lane: Lane, start: int, count: int, step: int = 1) -> Lane:
        if (start, count) == (0, self.width(lane)) and (step == 1 or count == 1):
            return lane
        return self.bind(lane.dtype, f"pick({lane.text}, {start}, {count}, {step})", count)

    def tiled(self, lane: Lane, width: int) -> Lane:
        return self.pick(lane, 0, width)

    def fan(self, lane: Lane, count: int, step: int = 0) -> Lane:
        if count == 1 or (step == 0 and self.width(lane) == 1):
            return lane
        return self.bind(lane.dtype, f"fan({lane.text}, {count}, {step})", self.width(lane) * count)

    def literal(self, value: float, dtype: DType) -> Lane:
        if dtype == BOOL:
            return Lane(self, dtype, str(bool(value)))
        if dtype.kind == "f":
            with np.errstate(over="ignore", under="ignore"):
                number: Any = float(dtype.type(value))
        else:
            number = np.asarray(int(value) % 2**64, np.uint64).astype(dtype).item()
        return Lane(self, dtype, f"{type_name(dtype)}({number!r})")

    def primitive(self, name: str, dtype: DType, *operands: Lane) -> Lane:
        if name in ("convert", "bitcast"):
            return self.bind(dtype, f"{name}({operands[0].text}, {type_name(dtype)})", self.width(*operands))
        if (
            self.fastmath
            and dtype.kind == "f"
            and (name in ("add", "sub", "mul") or (name, dtype.itemsize) == ("div", 4))
        ):
            name = f"fast_{name}"
        if name in ("div", "sqrt") and dtype == np.float32 and self.width(*operands) >= BATCHED:
            return self.divide(*operands) if name == "div" else self.square_root(*operands)
        return self.call(RENAMED.get(name, name), dtype, *operands)

    def usually(
        self, ordinary: Lane, quick: Callable[[], Lane], general: Callable[[], Lane], like: Lane
    ) -> Lane:
        """`quick()` if all lanes are `ordinary`, and otherwise `general()`."""
        result = self.variable(like.like(0), self.width(ordinary))
        with self.block(f"if any_lane({(~ordinary).text})"):
            self.assign([result], [general()])
        with self.block("else"):
            self.assign([result], [quick()])
        return result

    def divide(self, a: Lane, b: Lane) -> Lane:
        """IEEE division and square root cost the assembler a test and a branch for each lane.

        `quick` is the same sequence of steps as the assembler's usual path, under one test for all lanes.
        """

        def quick() -> Lane:
            estimate, minus_b = b.apply("estimate_reciprocal"), -b
            reciprocal = estimate.apply("fma", minus_b.apply("fma", estimate, 1), estimate)
            first = a * reciprocal
            return reciprocal.apply("fma", minus_b.apply("fma", first, a), first)

        def is_ordinary(top: Lane) -> Lane:
            """Between these, no step overflows or loses bits to underflow."""
            return (top <= 2.0**60) & (top >= 2.0**-70) & ((abs(b) <= 2.0**50) & (abs(b) >= 2.0**-60))

        def with_zeros() -> Lane:
            """They are common, and send the assembler's code down its slowest path."""
            ordinary = is_ordinary(a.equals(0).select(1, abs(a)))
            return self.usually(
                ordinary, lambda: quick().apply("copysign", a * b), lambda: self.call("div", a.dtype, a, b), a
            )

        return self.usually(is_ordinary(abs(a)), quick, with_zeros, a)

    def square_root(self, x: Lane) -> Lane:
        def quick() -> Lane:
            inverse = x.apply("estimate_inverse_root")
            first = x * inverse
            return (-first).apply("fma", first, x).apply("fma", inverse * 0.5, first)

        return self.usually(
            (x >= 2.0**-100) & (x <= 2.0**127), quick, lambda: self.call("sqrt", x.dtype, x), x
        )

    def native(self, name: str, *operands: Lane) -> Lane | None:
        dtype = operands[0].dtype
        if name in ("maximum", "minimum") and dtype == np.float32 and self.has_nan_extrema:
            return self.call(f"{name[:3]}_nan", dtype, *operands)
        function = c_function(name, dtype)
        return None if function is None else self.call(function, dtype, *operands)

    def libm(self, name: str, *operands: Lane) -> Lane:
        return self.call(name, operands[0].dtype, *operands)

    def when(self, mask: Lane, rare: Callable[[], Lane], usual: Lane) -> Lane:
        result = self.variable(usual, self.widest)
        with self.block(f"if any_lane({mask.text})"):
            self.assign([result], [mask.select(rare(), usual)])
        return result

    def repeat(
        self,
        unfinished: Callable[[Sequence[Lane]], Lane],
        step: Callable[[Sequence[Lane]], Sequence[Lane]],
        state: Sequence[Lane],
    ) -> Sequence[Lane]:
        current = [self.variable(lane, self.widest) for lane in state]
        active = self.variable(unfinished(current), self.widest)
        with self.block(f"while any_lane({active.text})"):
            self.assign(
                current, [active.select(new, old) for new, old in zip(step(current), current, strict=True)]
            )
            self.assign([active], [unfinished(current)])
        return current
