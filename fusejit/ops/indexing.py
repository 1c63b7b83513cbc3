"""Reading and writing at positions held in arrays.

There is one int64 index array for each axis, all of one shape; `positions` makes those of sliced axes, and
costs nothing in a kernel. Indices are in range: kernels do not check them, `clamp_index` makes them so.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.ir import Array, Cotangent, Node, Op, Type, Value, apply
from fusejit.ir.affine import row_major_strides
from fusejit.ir.verifier import require
from fusejit.ops import ufuncs
from fusejit.ops.cotangents import masked, moved, restricted, zeroed
from fusejit.ops.pointwise import ELEMENTWISE, cast, partwise
from fusejit.ops.promotion import where
from fusejit.ops.reductions import accumulator
from fusejit.ops.sources import INDEX, Const, Iota, const, full_like, unset
from fusejit.ops.views import broadcast, reshape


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

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        return arrays[0][tuple(arrays[1:])]

    def vjp(
        self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
    ) -> Sequence[Cotangent | None]:
        (incoming,), (x, *indices) = cotangents, node.inputs
        assert incoming is not None
        read = masked(incoming).selected
        assert read is not None
        gradient = scatter_add(full_like(x, 0), indices, zeroed(incoming).value)
        selected = scatter("set", const(False, bool, x.shape), indices, full_like(read, True), read)
        return [Cotangent(gradient, selected), *[None] * len(indices)]


@dataclass(frozen=True)
class Scatter(Op):
    """`(base, values, active, *indices)`: the base with each active value set, added or maximised in.

    With "set", active values that meet at one position must be equal; `assign` sees to that. With "last",
    which only a back end that writes in order is given, the last of them in row-major order stays.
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
        return inputs[0] if inputs[1].size == 0 else None

    def evaluate(self, xp: Any, *arrays: Array) -> Array:
        base, values, active, *indices = arrays
        result, at = xp.array(base, order="C"), tuple(index[active] for index in indices)
        if self.mode in ("set", "last"):
            result[at] = values[active]
        else:
            getattr(xp, self.mode).at(result, at, values[active])
        return result

    def vjp(
        self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
    ) -> Sequence[Cotangent | None]:
        (incoming,), (_, _, active, *indices) = cotangents, node.inputs
        assert incoming is not None

        def without_written(part: Value) -> Value:
            return scatter("set", part, indices, const(0, part.dtype, active.shape), active)

        # The read comes first, so that the write can be in place.
        written = restricted(moved(incoming, lambda part: gather(part, indices)), active)
        kept = moved(masked(incoming), without_written) if self.mode == "set" else incoming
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


def assign(base: Value, indices: Sequence[Value], values: Value, active: Value | None = None) -> Value:
    """As `base[indices] = values`: where a position repeats, the last active write wins."""
    if isinstance(values.op, Const):
        return scatter("set", base, indices, values, active)
    shape = indices[0].shape
    flat = [
        sum((i * k for i, k in zip(indices, row_major_strides(base.shape), strict=True)), const(0, INDEX))
    ]
    order = reshape(apply(Iota(indices[0].size)), shape)
    # Only the positions written to are ever read, so the cost is that of the write, not of the base.
    cleared = scatter("set", unset((base.size,), INDEX), flat, const(-1, INDEX, shape))
    last = gather(scatter("maximum", cleared, flat, order, active), flat)
    return scatter("set", base, indices, values, ufuncs.equal(last, order))


def contenders(active: Value) -> Value | None:
    """If `active` marks the winners that `assign` picked, the writes that it picked them from."""
    if active.op == ELEMENTWISE["equal"] and isinstance((last := active.operands[0]).op, Gather):
        latest = last.operands[0]
        return latest.operands[2] if latest.op == Scatter("maximum") else None
    return None
