"""Running sums, products and extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.ir import Array, Cotangent, Host, Namespace, Node, Number, Op, Terms, Type, Value, apply
from fusejit.ops import boxes
from fusejit.ops.cotangents import dense
from fusejit.ops.library import conjugate
from fusejit.ops.pointwise import ELEMENTWISE
from fusejit.ops.promotion import where
from fusejit.ops.scaling import LEVELS_BETWEEN_SCALINGS, normalised, scaled
from fusejit.ops.sources import const, full_like
from fusejit.ops.views import pad, positions, take_span


@dataclass(frozen=True)
class Cumulative(Op):
    """`ufunc.accumulate` in the input's dtype, for the associative ufunc named `kind`."""

    kind: str
    axis: int
    reverse: bool = False

    @property
    def name(self) -> str:
        return {"add": "cumsum", "multiply": "cumprod"}.get(self.kind, f"{self.kind}.accumulate")

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        result = xp.empty(arrays[0].shape, arrays[0].dtype)
        x, out = (xp.flip(array, self.axis) if self.reverse else array for array in (arrays[0], result))
        if xp is np:
            getattr(np, self.kind).accumulate(x, self.axis, x.dtype, out)
        elif self.kind in ("add", "multiply") and x.dtype != bool:
            out[...] = getattr(xp, self.name)(x, self.axis, x.dtype)
        else:
            out[...] = x
            accumulate_by_doubling(getattr(xp, self.kind), out.swapaxes(0, self.axis))
        return result

    def bind(self, host: Host) -> Callable[..., Array | Sequence[Array]]:
        # A parallel scan multiplies runs of factors, which may overflow where no running product does.
        return self.bind_oracle(host) if self.kind == "multiply" else super().bind(host)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        (x,), y, gradient, used = node.inputs, node.output, dense(g), g.selected
        if used is not None:
            used = apply(Cumulative("maximum", self.axis, not self.reverse), used)
        if self.kind == "add":
            return [Cotangent(apply(Cumulative("add", self.axis, not self.reverse), gradient), used)]

        # y[i] = kind(y[i - 1], x[i]), so the gradient of y obeys a linear recurrence that divides by nothing.
        assert not self.reverse, "only sums and masks run backwards"
        by_previous, by_x = self._partials(y, shifted(y, self.axis, 1, fill=1), x)
        carried = by_previous if used is None else where(used, by_previous, 0)
        total = solve_recurrence(
            gradient, shifted(carried, self.axis, -1), self.axis, self.kind == "multiply"
        )
        return [Cotangent(where(positions(x.shape, self.axis) > 0, total * by_x, total), used, used is None)]

    def _partials(self, y: Value, previous: Value, x: Value) -> list[Value]:
        if self.kind == "multiply":
            return [conjugate(x), conjugate(previous)]
        slopes = [rule(full_like(y, 1), y, previous, x) for rule in ELEMENTWISE[self.kind].rules if rule]
        return [dense(slope) if isinstance(slope, Cotangent) else slope for slope in slopes]


def accumulate_by_doubling(ufunc: Callable[[Array, Array], Array], array: Array) -> None:
    """In place along the first axis, with nothing but the ufunc's plain call: CuPy has few `accumulate`s."""
    step = 1
    while step < len(array):
        array[step:] = ufunc(array[:-step], array[step:])
        step *= 2


def shifted(x: Value, axis: int, step: int, fill: Number = 0) -> Value:
    """`result[i] = x[i - step]`, and `fill` where there is no such element."""
    kept = range(max(0, -step), x.shape[axis] - max(0, step))
    landing = range(kept.start + step, kept.stop + step)
    return pad(take_span(x, axis, kept), boxes.along(x.shape, axis, landing), x.shape, fill)


def solve_recurrence(terms: Value, factors: Value, axis: int, scales: bool) -> Value:
    """The `s` with `s[i] = terms[i] + factors[i] * s[i + 1]`, in a logarithmic number of passes.

    If it `scales`, the products of runs of factors keep their exponents apart, and so stay in range.
    """
    step, exponent = 1, const(0, np.int64, terms.shape)
    period = LEVELS_BETWEEN_SCALINGS if terms.dtype.itemsize > 2 else 1
    while step < terms.shape[axis]:
        if scales and (step.bit_length() - 1) % period == 0:
            factors, shift = normalised(factors)
            exponent += shift
        inside = positions(terms.shape, axis) < terms.shape[axis] - step
        carried = where(inside, factors, 0) * shifted(terms, axis, -step)
        terms += scaled(carried, exponent) if scales else carried
        factors, exponent = factors * shifted(factors, axis, -step), exponent + shifted(exponent, axis, -step)
        step *= 2
    return terms


def cumulative(ufunc: np.ufunc, x: Value, axis: int) -> Value:
    return x if x.shape[axis] <= 1 or x.size == 0 else apply(Cumulative(ufunc.__name__, axis), x)
