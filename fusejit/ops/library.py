"""What the library calls share. They run between kernels, through NumPy or CuPy."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fusejit.ir import Array, Cotangent, Namespace, Node, Op, Terms, Value
from fusejit.ops import ufuncs
from fusejit.ops.cotangents import dense
from fusejit.ops.reductions import reduce
from fusejit.ops.views import broadcast, reshape


class Stacked(Op):
    """A call that treats each item of a stack on its own, and mixes all the elements within an item."""

    def item_axes(self, node: Node, value: Value) -> Sequence[int]:
        """The axes of an input or output that lie within one item."""
        return range(node.inputs[0].ndim - 2, value.ndim)

    def gradients(self, node: Node, *incoming: Value | None) -> Sequence[Value]:
        """A gradient for each input, from those of the outputs."""
        raise NotImplementedError

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        gradients = self.gradients(node, *[None if c is None else dense(c) for c in cotangents])
        return self.masked_by_item(node, cotangents, gradients)

    def masked_by_item(
        self, node: Node, cotangents: Sequence[Cotangent | None], gradients: Sequence[Value]
    ) -> list[Cotangent]:
        """An item that the loss does not use has no gradient, even if its own is NaN."""
        used: Value | None = None
        for cotangent in filter(None, cotangents):
            axes = self.item_axes(node, cotangent.value)
            if cotangent.selected is None or len(axes) == cotangent.value.ndim:
                return [Cotangent(gradient) for gradient in gradients]
            items = reduce(np.maximum, cotangent.selected, axes)
            used = items if used is None else used | items
        assert used is not None
        return [
            Cotangent(gradient, _over_items(used, gradient, self.item_axes(node, gradient)), False)
            for gradient in gradients
        ]


class OnHost(Op):
    """A routine that only takes NumPy's arrays. CuPy's are copied there and back."""

    def compute(self, *arrays: Array) -> Sequence[Array]:
        raise NotImplementedError

    def evaluate(self, xp: Namespace, *arrays: Array) -> tuple[Array, ...]:
        if xp is np:
            return tuple(self.compute(*arrays))
        return tuple(map(xp.asarray, self.compute(*map(xp.asnumpy, arrays))))


def _over_items(flags: Value, like: Value, item_axes: Sequence[int]) -> Value:
    return broadcast(
        reshape(flags, [1 if k in item_axes else n for k, n in enumerate(like.shape)]), like.shape
    )


def conjugate(x: Value) -> Value:
    return ufuncs.conjugate(x) if x.dtype.kind == "c" else x
