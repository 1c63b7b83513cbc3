"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.ir import Array, Cotangent, DType, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.ir.verifier import require
from fusejit.ops import ufuncs
from fusejit.ops.elementwise import only
from fusejit.ops.pointwise import cast, is_float, partwise
from fusejit.ops.promotion import where
from fusejit.ops.sources import const
from fusejit.ops.views import broadcast, concatenate, inverse, pad, reshape, take_span, transpose

EXTREMA = ("maximum", "minimum", "fmax", "fmin")
KINDS = ("add", "multiply", *EXTREMA, "bitwise_and", "bitwise_or", "bitwise_xor")


def neutral_element(kind: str, dtype: DType) -> Any:
    if kind in EXTREMA:
        if is_float(dtype):
            return {"maximum": -math.inf, "minimum": math.inf}.get(kind, math.nan)
        least, greatest = (False, True) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        return least if "max" in kind else greatest
    return (~np.zeros((), dtype)).item() if kind == "bitwise_and" else int(kind == "multiply")


@dataclass(frozen=True)
class Reduce(Op):
    """Folds axes to length one with the ufunc named `kind`, in any order, in the input's dtype."""

    kind: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}.get(
            self.kind, self.kind
        )

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (x,) = inputs
        require(self.kind in KINDS and x.dtype.kind != "c", "kernels reduce real numbers with a known ufunc")
        return [(tuple(1 if axis in self.axes else extent for axis, extent in enumerate(x.shape)), x.dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        (x,) = arrays
        if xp is not np:  # CuPy's ufuncs lack most reductions
            return xp.asarray(self.evaluate(np, xp.asnumpy(x)))
        return np.asarray(getattr(np, self.kind).reduce(x, axis=self.axes, dtype=x.dtype, keepdims=True))

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        (x,), y = node.inputs, node.output
        spread = g.moved(lambda part: broadcast(part, x.shape))
        if self.kind == "add":
            return [spread]
        if self.kind == "multiply":
            return [spread.derived(spread.value * product_of_the_others(x, self.axes))]
        winners = ufuncs.equal(x, y) | (ufuncs.isnan(x) & ufuncs.isnan(y))
        ties = reduce(np.add, cast(winners, accumulator(x.dtype)), self.axes, keepdims=True)
        return [spread.derived(only(winners, broadcast(cast(g.value / ties, x.dtype), x.shape)))]


def accumulator(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize == 2 else dtype


def reduce(ufunc: np.ufunc, x: Value, axes: Iterable[int] | None = None, *, keepdims: bool = False) -> Value:
    """Reduce in the dtype of `x`; 16-bit floats accumulate in float32. Complex values can only be summed."""
    kind, chosen = ufunc.__name__, tuple(sorted(range(x.ndim) if axes is None else axes))
    if x.dtype.kind == "c" and kind == "add":
        return partwise(lambda part: reduce(ufunc, part, chosen, keepdims=keepdims), x)
    shape = tuple(
        1 if axis in chosen else n for axis, n in enumerate(x.shape) if keepdims or axis not in chosen
    )
    if x.size == 0:
        return const(neutral_element(kind, x.dtype), x.dtype, shape)
    if long_axes := tuple(axis for axis in chosen if x.shape[axis] > 1):
        x = cast(apply(Reduce(kind, long_axes), cast(x, accumulator(x.dtype))), x.dtype)
    return reshape(x, shape)


def product_of_the_others(x: Value, axes: Sequence[int]) -> Value:
    """For each element, the product of the rest of its row.

    Multiplying up a tree and back down divides by nothing, so zeros are right at every order.
    """
    order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
    turned = transpose(x, order)
    length = math.prod(x.shape[axis] for axis in axes)
    level = reshape(turned, (x.size // length, length))
    rows, halves = level.shape[0], []
    while (width := level.shape[1]) > 1:
        half = (width + 1) // 2
        left = take_span(level, 1, range(half))
        right = pad(
            take_span(level, 1, range(half, width)), (range(rows), range(width - half)), left.shape, 1
        )
        halves.append((left, right, width))
        level = left * right
    others = const(1, x.dtype, level.shape)
    for left, right, width in reversed(halves):
        others = concatenate([others * right, take_span(others * left, 1, range(width // 2))], 1)
    return transpose(reshape(others, turned.shape), inverse(order))


def first_position(found: Value, position: Value, axes: Iterable[int], *, keepdims: bool = False) -> Value:
    """The least `position` at which `found` holds."""
    return reduce(np.minimum, where(found, position, np.iinfo(position.dtype).max), axes, keepdims=keepdims)
