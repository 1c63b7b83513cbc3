"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.ir import Array, Cotangent, DType, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.ir.verifier import require
from fusejit.ops import boxes, ufuncs
from fusejit.ops.elementwise import only
from fusejit.ops.pointwise import cast, is_float, partwise
from fusejit.ops.promotion import where
from fusejit.ops.scaling import LEVELS_BETWEEN_SCALINGS, normalised, scaled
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
    """Folds axes to length one with the ufunc named `kind`, in any order, in the input's dtype.

    A product overflows or underflows only where it would in order. Only a product may be complex.
    """

    kind: str
    axes: tuple[int, ...]

    @property
    def name(self) -> str:
        return {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}.get(
            self.kind, self.kind
        )

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (x,) = inputs
        require(self.kind in KINDS, "kernels reduce with a known ufunc")
        require(x.dtype.kind != "c" or self.kind == "multiply", "only a product is complex")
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
            others = ProductTree(x, self.axes).of_the_others()
            return [
                spread.derived(spread.value * (ufuncs.conjugate(others) if x.dtype.kind == "c" else others))
            ]
        winners = ufuncs.equal(x, y) | (ufuncs.isnan(x) & ufuncs.isnan(y))
        ties = reduce(np.add, cast(winners, accumulator(x.dtype)), self.axes, keepdims=True)
        return [spread.derived(only(winners, broadcast(cast(g.value / ties, x.dtype), x.shape)))]


def accumulator(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize == 2 else dtype


def reduce(ufunc: np.ufunc, x: Value, axes: Iterable[int] | None = None, *, keepdims: bool = False) -> Value:
    """Reduce in the dtype of `x`; 16-bit floats accumulate in float32."""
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


class ProductTree:
    """Multiplies each row's halves again and again. Every few levels it takes the exponents out."""

    def __init__(self, x: Value, axes: Sequence[int]) -> None:
        self.x, self.axes = x, axes
        kept, length = [k for k in range(x.ndim) if k not in axes], math.prod(x.shape[k] for k in axes)
        # Each level is a matrix, which lies in memory as `x` does if it can.
        self.along = along = int(x.ndim - 1 in axes)
        self.order = [*kept, *axes] if along else [*axes, *kept]
        rows = x.size // length
        level = reshape(transpose(x, self.order), (rows, length) if along else (length, rows))
        self.halves: list[tuple[Value, Value, int]] = []
        self.exponents: dict[int, Value] = {}  # by level
        self.total_exponent = const(0, np.int64, (rows, 1) if along else (1, rows))
        while (width := level.shape[along]) > 1:
            if length > 3 and len(self.halves) % LEVELS_BETWEEN_SCALINGS == 0:
                level, exponent = normalised(level)
                self.exponents[len(self.halves)] = exponent
                self.total_exponent += reduce(np.add, exponent, [along], keepdims=True)
            half = (width + 1) // 2
            left, rest = take_span(level, along, range(half)), take_span(level, along, range(half, width))
            right = pad(rest, boxes.along(left.shape, along, range(width - half)), left.shape, 1)
            self.halves.append((left, right, width))
            level = left * right
        self.root = level

    def product(self) -> Value:
        shape = [1 if axis in self.axes else extent for axis, extent in enumerate(self.x.shape)]
        return reshape(scaled(self.root, self.total_exponent), shape)

    def of_the_others(self) -> Value:
        """For each element, the product of the rest of its row.

        Going back down the tree divides by nothing, so zeros are right at every order.
        """
        along, others = self.along, const(1, self.x.dtype, self.root.shape)
        for height, (left, right, width) in reversed(list(enumerate(self.halves))):
            others = concatenate([others * right, take_span(others * left, along, range(width // 2))], along)
            if (exponent := self.exponents.get(height)) is not None:
                others = scaled(others, -exponent if height else self.total_exponent - exponent)
        return transpose(reshape(others, [self.x.shape[axis] for axis in self.order]), inverse(self.order))


def first_position(found: Value, position: Value, axes: Iterable[int], *, keepdims: bool = False) -> Value:
    """The least `position` at which `found` holds."""
    return reduce(np.minimum, where(found, position, np.iinfo(position.dtype).max), axes, keepdims=keepdims)
