"""Ops without inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from fusejit.ir import Array, Cotangent, DType, Namespace, Number, Op, Shape, Type, Value, apply

INDEX = np.dtype(np.int64)


@dataclass(frozen=True)
class Const(Op):
    """One number, repeated over a shape. Compared by its bits, so `0.0` is not `-0.0`."""

    value: Any = field(compare=False)
    shape: Shape = field(repr=False)
    dtype: DType = field(repr=False)
    bits: bytes = field(repr=False)
    # Nothing reads it before it is overwritten, so a buffer for it needs no filling.
    unset: bool = field(default=False, repr=False)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.shape, self.dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.broadcast_to(xp.asarray(self.value, self.dtype), self.shape)

    def over(self, shape: Shape) -> Value:
        return apply(Const(self.value, shape, self.dtype, self.bits))


@dataclass(frozen=True)
class Iota(Op):
    """0, 1, 2, ..."""

    length: int

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [((self.length,), INDEX)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.arange(self.length, dtype=INDEX)


@dataclass(frozen=True)
class Table(Op):
    """An array known while tracing. The graph owns this copy of it."""

    array: Array = field(compare=False, repr=False)
    identity: tuple[Shape, DType, bytes] = field(repr=False)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(self.array.shape, self.array.dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.asarray(self.array)


def const(value: Number | Array, dtype: DTypeLike, shape: Shape = ()) -> Value:
    with np.errstate(all="ignore"):
        scalar = np.asarray(value, dtype)
    return apply(Const(scalar[()], shape, scalar.dtype, scalar.tobytes()))


def full_like(like: Value, value: Number) -> Value:
    return const(value, like.dtype, like.shape)


def unset(shape: Shape, dtype: DType) -> Value:
    """An array that updates are going to cover entirely."""
    zero = np.zeros((), dtype)
    return apply(Const(zero[()], shape, dtype, zero.tobytes(), unset=True))


def is_unset(value: Value) -> bool:
    return isinstance(value.op, Const) and value.op.unset


def table(array: Array) -> Value:
    """A snapshot of a NumPy array."""
    snapshot = np.array(array, array.dtype.newbyteorder("="), order="C")
    raw = snapshot.reshape(-1).view(np.uint8).reshape(-1, snapshot.itemsize)
    if (raw == raw[:1]).all():
        return const(snapshot.flat[0] if snapshot.size else 0, snapshot.dtype, snapshot.shape)
    snapshot.flags.writeable = False
    return apply(Table(snapshot, (snapshot.shape, snapshot.dtype, hashlib.sha256(raw.data).digest())))


def constant_of(value: Value) -> Any:
    """The number that fills `value`, or None if it is not a constant."""
    return value.op.value if isinstance(value.op, Const) else None


def mask_of(g: Cotangent) -> Value:
    return const(True, bool, g.value.shape) if g.selected is None else g.selected


def masked(g: Cotangent) -> Cotangent:
    """With its mask spelled out, for a rule that is about to drop elements."""
    return Cotangent(g.value, mask_of(g), g.zeroed or g.selected is None)
