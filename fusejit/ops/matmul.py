"""Matrix products: a multiply and a sum where that is small enough to fuse, else a library call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from fusejit.ir import Array, Cotangent, Namespace, Node, Op, Terms, Type, Value, apply
from fusejit.ir.verifier import require
from fusejit.ops.cotangents import dense
from fusejit.ops.library import conjugate
from fusejit.ops.pointwise import Pointwise, cast
from fusejit.ops.promotion import where
from fusejit.ops.reductions import accumulator, reduce
from fusejit.ops.views import Reshape, Transpose, broadcast, ends_long_chain, reshape, transpose

# Below this many multiplications, calling BLAS costs more than the product.
TINY_PRODUCT = 1024
SMALL_MATRIX = 1 << 14  # the same for a product with a vector, which reuses nothing
# A matrix this narrow (a rotation, a colour transform, points in space) is a few operations an element.
TINY_EXTENT = 4
# From here on BLAS is as fast as our own kernel, and a product gains little from its neighbours.
LARGE_EXTENT, LARGE_PRODUCT = 512, 1 << 29


def _last_two_swapped(ndim: int) -> tuple[int, ...]:
    return (*range(ndim - 2), ndim - 1, ndim - 2)


def swapped(x: Value) -> Value:
    return transpose(x, _last_two_swapped(x.ndim))


def adjoint(x: Value) -> Value:
    return swapped(conjugate(x))


@dataclass(frozen=True)
class Matmul(Op):
    """`(a, b)` of one rank and dtype, each read transposed if `turned` says so. Stack axes broadcast.

    In a gradient, operand number `masked` is a cotangent, and a third input holds its mask. Where a whole
    term of the sum is unselected, the other operand's factor counts as zero even if it is NaN.
    """

    turned: tuple[bool, bool] = (False, False)
    masked: int | None = None

    def infer(self, *inputs: Value) -> Sequence[Type]:
        a, b = inputs[:2]
        require(a.ndim == b.ndim >= 2 and a.dtype == b.dtype, "matmul takes one rank and one dtype")
        rows, inner = a.shape[-2:][:: -1 if self.turned[0] else 1]
        other_inner, columns = b.shape[-2:][:: -1 if self.turned[1] else 1]
        require(inner == other_inner, "the inner extents of a product agree")
        return [((*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns), a.dtype)]

    def simplified(self, *inputs: Value) -> Value | None:
        for k, x in enumerate(inputs[:2]):
            if x.op == Transpose(_last_two_swapped(x.ndim)) and self.masked != k:
                turned = (self.turned[0] != (k == 0), self.turned[1] != (k == 1))
                return apply(replace(self, turned=turned), *inputs[:k], x.operands[0], *inputs[k + 1 :])
        return None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        a, b = (x.swapaxes(-1, -2) if turn else x for x, turn in zip(arrays, self.turned, strict=False))
        if self.masked is None:
            return xp.matmul(a, b)
        # On the host, looking at the result is cheaper than copying an operand.
        if xp is np and np.isfinite(result := a @ b).all():
            return result
        mask, other = arrays[2], (b, a)[self.masked]

        def times(x: Array, y: Array) -> Array:
            """`x` in the place of the cotangent."""
            return xp.matmul(y, x) if self.masked else xp.matmul(x, y)

        used = xp.any(mask, axis=self.masked - 2, keepdims=True).swapaxes(-1, -2)
        result = times((a, b)[self.masked], xp.where(used, other, 0))
        if xp is not np:
            return result
        # The rows may be the examples of a batch, or the seeds of a Jacobian: each has a mask of its own.
        is_finite = np.isfinite(other)
        is_reached = times(mask.astype(np.float32), (~is_finite).astype(np.float32)) > 0
        return np.where(is_reached, result, times((a, b)[self.masked], np.where(is_finite, other, 0)))

    def factors(self, *inputs: Value) -> list[Value]:
        """The two matrices whose plain product this is."""
        factors = [swapped(x) if turn else x for x, turn in zip(inputs, self.turned, strict=False)]
        if self.masked is not None:
            mask, other = inputs[2], 1 - self.masked
            used = reduce(np.maximum, mask, [mask.ndim - 2 + self.masked], keepdims=True)
            factors[other] = where(swapped(used), factors[other], 0)
        return factors

    def written_out(self, *inputs: Value) -> Value:
        """As ops that fuse."""
        a, b = (swapped(x) if turn else x for x, turn in zip(inputs, self.turned, strict=False))
        terms = _by_term(a, 0) * _by_term(b, 1)
        if self.masked is not None:
            terms = where(_by_term(inputs[2], self.masked), terms, 0)
        return reduce(np.add, terms, [a.ndim])

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        factors = self.factors(*node.inputs)
        gradients: list[Cotangent | None] = [None] * len(node.inputs)
        for k in (0, 1):
            if wanted[k]:
                gradient = _factor_gradient(k, g, adjoint(factors[1 - k]), factors[k].shape)
                gradients[k] = gradient.moved(swapped) if self.turned[k] else gradient
        return gradients


def _factor_gradient(k: int, incoming: Cotangent, other: Value, shape: tuple[int, ...]) -> Cotangent:
    g, mask = dense(incoming), incoming.selected
    operands = (other, g) if k else (g, other)
    stretched = [axis for axis in range(g.ndim - 2) if shape[axis] != g.shape[axis]]
    if mask is None:
        return Cotangent(reduce(np.add, matmul(*operands), stretched, keepdims=True))
    op = Matmul(masked=k)
    product = op.written_out(*operands, mask) if _product_fuses(*operands) else apply(op, *operands, mask)
    value = reduce(np.add, product, stretched, keepdims=True)
    return Cotangent(
        value, broadcast(reduce(np.maximum, mask, [*stretched, g.ndim - 1 - k], keepdims=True), shape)
    )


def fuses(stack: int, rows: int, inner: int, columns: int, larger: Value) -> bool:
    """Whether a multiply and a sum beat the library, which gains only by reusing what it has loaded.

    If the `larger` operand is elementwise work, a narrow product also spares its trip through memory.
    """
    return (
        inner <= TINY_EXTENT
        or (min(rows, columns) == 1 and (stack > 1 or rows * inner * columns <= SMALL_MATRIX))
        or max(rows, columns) <= TINY_EXTENT
        or stack * rows * inner * columns <= TINY_PRODUCT
        or (min(rows, columns) <= TINY_EXTENT and _is_elementwise(larger))
    )


def _is_elementwise(x: Value) -> bool:
    if ends_long_chain(x):
        return False
    while isinstance(x.op, Reshape | Transpose):
        (x,) = x.operands
    return isinstance(x.op, Pointwise)


def _product_fuses(a: Value, b: Value) -> bool:
    stack = math.prod(np.broadcast_shapes(a.shape[:-2], b.shape[:-2]))
    return fuses(stack, a.shape[-2], a.shape[-1], b.shape[-1], a if a.size >= b.size else b)


def matmul(a: Value, b: Value) -> Value:
    """Stacks of matrices of one dtype. 16-bit floats accumulate in float32."""
    if (wide := accumulator(a.dtype)) != a.dtype:
        return cast(matmul(cast(a, wide), cast(b, wide)), a.dtype)
    ndim = max(a.ndim, b.ndim)
    a, b = (reshape(x, (1,) * (ndim - x.ndim) + x.shape) for x in (a, b))
    if ndim > 2 and math.prod(b.shape[:-2]) == 1:
        # One tall product is faster than a stack of them, and so is its gradient.
        tall = matmul(reshape(a, (math.prod(a.shape[:-1]), a.shape[-1])), reshape(b, b.shape[-2:]))
        return reshape(tall, (*a.shape[:-1], b.shape[-1]))
    return Matmul().written_out(a, b) if _product_fuses(a, b) else apply(Matmul(), a, b)


def _by_term(x: Value, position: int) -> Value:
    """The left or the right factor, over the stack, the rows, the columns and the inner axis."""
    if position == 0:
        return reshape(x, (*x.shape[:-1], 1, x.shape[-1]))
    return reshape(swapped(x), (*x.shape[:-2], 1, x.shape[-1], x.shape[-2]))


def inner_extent(node: Node) -> int:
    assert isinstance(node.op, Matmul | NativeProduct)
    return node.inputs[0].shape[-2 if node.op.turned[0] else -1]


def multiplications(node: Node) -> int:
    return node.output.size * inner_extent(node)


def suits_library(node: Node) -> bool:
    """Whether a node is a product that the CPU leaves to BLAS."""
    if not isinstance(node.op, Matmul):
        return False
    extents = inner_extent(node), *node.output.shape[-2:]
    is_large = min(extents) >= LARGE_EXTENT and math.prod(extents) >= LARGE_PRODUCT
    return is_large or node.output.dtype.char not in "fd"


@dataclass(frozen=True)
class NativeProduct(Op):
    """A `Matmul` that a kernel of the CPU computes. If it `adds`, a last input is added to the product."""

    turned: tuple[bool, bool]
    masked: int | None
    adds: bool = False

    @property
    def name(self) -> str:
        return "matmul"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return Matmul(self.turned).infer(*inputs)
