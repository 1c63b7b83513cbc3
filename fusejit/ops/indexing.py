"""Reading and writing at positions held in arrays.

There is one int64 index array for each axis, all of one shape; `positions` makes those of sliced axes, and
costs nothing in a kernel. Indices are in range: kernels do not check them, `clamp_index` makes them so.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.ir import (
    Array,
    Cotangent,
    Namespace,
    Node,
    Op,
    Shape,
    SparseCotangent,
    Terms,
    Type,
    Value,
    apply,
)
from fusejit.ir.affine import row_major_strides
from fusejit.ir.verifier import require
from fusejit.ops import ufuncs
from fusejit.ops.pointwise import cast, partwise
from fusejit.ops.promotion import where
from fusejit.ops.reductions import accumulator
from fusejit.ops.sources import INDEX, Const, Iota, const, masked, unset
from fusejit.ops.views import Broadcast, Reshape, Transpose, broadcast, reshape

MOST_NARROW_ADDITIONS = 256  # their rounding errors stay under 1e-5 in single precision


def _require_indices(array: Value, indices: Sequence[Value]) -> None:
    alike = len({(index.shape, index.dtype) for index in indices}) == 1 and indices[0].dtype == INDEX
    require(alike and len(indices) == array.ndim, "one int64 index array for each axis, all of one shape")


@dataclass(frozen=True)
class Gather(Op):
    """`(x, *indices)`"""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x, *indices = inputs
        _require_indices(x, indices)
        return [(indices[0].shape, x.dtype)]

    def simplified(self, *inputs: Value) -> Value | None:
        x, index = inputs[:2]
        if index.size == 0:
            return const(0, x.dtype, index.shape)
        return x.op.over(index.shape) if isinstance(x.op, Const) else None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return arrays[0][tuple(arrays[1:])]

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        indices = node.inputs[1:]
        return [SparseCotangent(g, indices=indices), *[None] * len(indices)]


@dataclass(frozen=True)
class Scatter(Op):
    """`(base, values, active, *indices)`: the base with each active value set, added or maximised in.

    With "set", active values that meet at one position must be equal. With "last" they may differ, and the
    last in row-major order stays.
    """

    mode: str

    def infer(self, *inputs: Value) -> Sequence[Type]:
        base, values, active, *indices = inputs
        _require_indices(base, indices)
        require(values.shape == active.shape == indices[0].shape, "one value for each position")
        require(values.dtype == base.dtype and base.dtype.kind != "c", "scatter takes one real dtype")
        require(self.mode in ("set", "last") or base.dtype.itemsize >= 4, "atomics are 32 or 64 bits wide")
        require(self.mode != "maximum" or base.dtype == INDEX, "only positions are maximised")
        return [(base.shape, base.dtype)]

    def simplified(self, *inputs: Value) -> Value | None:
        if inputs[1].size == 0:
            return inputs[0]
        is_uniform = isinstance(inputs[1].op, Const)
        return apply(Scatter("set"), *inputs) if self.mode == "last" and is_uniform else None

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        if self.mode == "last" and xp is not np:  # CuPy writes in no order
            return xp.asarray(self.evaluate(np, *map(xp.asnumpy, arrays)))
        base, values, active, *indices = arrays
        result, at = xp.array(base, order="C"), tuple(index[active] for index in indices)
        if self.mode in ("set", "last"):
            result[at] = values[active]
        else:
            getattr(xp, self.mode).at(result, at, values[active])
        return result

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        base, _, active, *indices = node.inputs

        def without_written(part: Value) -> Value:
            return scatter("set", part, indices, const(0, part.dtype, active.shape), active)

        lasting = last_writes(base.shape, indices, active) if self.mode == "last" else active
        # The read comes first, so that the write can be in place.
        written = g.moved(lambda part: gather(part, indices)).restricted(lasting)
        kept = g if self.mode == "add" else masked(g).moved(without_written)
        return [kept, written, None, *[None] * len(indices)]


def clamp_index(index: Value, extent: int) -> Value:
    """Count negative indices from the end, and make any other bad one harmless."""
    index = cast(index, INDEX)
    return ufuncs.minimum(ufuncs.maximum(where(index < 0, index + extent, index), 0), extent - 1)


def gather(x: Value, indices: Sequence[Value]) -> Value:
    return apply(Gather(), x, *indices)


def scatter(
    mode: str, base: Value, indices: Sequence[Value], values: Value, active: Value | None = None
) -> Value:
    shape = indices[0].shape
    chosen = const(True, bool, shape) if active is None else broadcast(active, shape)
    return partwise(lambda a, b: apply(Scatter(mode), a, b, chosen, *indices), base, broadcast(values, shape))


def scatter_add(base: Value, indices: Sequence[Value], values: Value, active: Value | None = None) -> Value:
    """As `np.add.at`."""
    wide = accumulator(base.dtype)
    if wide.itemsize < 4:
        wide = np.dtype(np.int32)
    return cast(scatter("add", cast(base, wide), indices, cast(values, wide), active), base.dtype)


def scatter_sum(base: Value, indices: Sequence[Value], values: Value) -> Value:
    """As `scatter_add`, in double precision where many values may meet: they are added one by one."""
    wide = np.dtype(np.complex128 if base.dtype.kind == "c" else np.float64)
    if base.dtype == wide or _most_repeats(indices) <= MOST_NARROW_ADDITIONS:
        return scatter_add(base, indices, values)
    if base.size <= 8 * values.size:
        return cast(scatter_add(cast(base, wide), indices, values), base.dtype)
    # Only the positions written to are touched, so that a loop pays for its pieces and not for the array.
    cleared = scatter("set", unset(base.shape, wide), indices, const(0, wide, values.shape))
    sums = gather(scatter_add(cleared, indices, values), indices)
    return assign(base, indices, cast(cast(gather(base, indices), wide) + sums, base.dtype))


def _most_repeats(indices: Sequence[Value]) -> float:
    """Elements at different positions along a sliced axis never meet."""
    count = float(indices[0].size)
    for index in indices:
        while isinstance(index.op, Broadcast | Reshape | Transpose):
            (index,) = index.operands
        count /= max(index.size, 1) if isinstance(index.op, Iota) else 1
    return count


def assign(base: Value, indices: Sequence[Value], values: Value, active: Value | None = None) -> Value:
    """As `base[indices] = values`: where a position repeats, the last active write wins."""
    return scatter("last", base, indices, values, active)


def last_writes(shape: Shape, indices: Sequence[Value], active: Value) -> Value:
    """Which active writes into an array of `shape` no later one covers, found in any order."""
    flat = [sum((i * k for i, k in zip(indices, row_major_strides(shape), strict=True)), const(0, INDEX))]
    order = reshape(apply(Iota(active.size)), active.shape)
    # Only the positions written to are ever read, so the cost is that of the write, not of the array.
    cleared = scatter("set", unset((math.prod(shape),), INDEX), flat, const(-1, INDEX, active.shape))
    return ufuncs.equal(gather(scatter("maximum", cleared, flat, order, active), flat), order)
