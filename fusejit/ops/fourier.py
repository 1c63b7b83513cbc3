"""Discrete Fourier transforms over whole axes. `norm` has NumPy's meaning."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from fusejit.ir import Array, Namespace, Node, Shape, Type, Value, apply
from fusejit.ops import boxes
from fusejit.ops.library import Stacked
from fusejit.ops.pointwise import parts
from fusejit.ops.promotion import where
from fusejit.ops.views import pad, positions

# A transform's adjoint is the opposite transform with the same scale factor.
OPPOSITE_NORM: dict[str, Literal["backward", "forward", "ortho"]] = {
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


@dataclass(frozen=True)
class Transform(Stacked):
    axes: tuple[int, ...]
    norm: str

    def item_axes(self, node: Node, value: Value) -> Sequence[int]:
        return self.axes

    def with_last_extent(self, shape: Shape, extent: int) -> Shape:
        return tuple(extent if axis == self.axes[-1] else n for axis, n in enumerate(shape))


@dataclass(frozen=True)
class Fft(Transform):
    inverse: bool

    @property
    def name(self) -> str:
        return "ifft" if self.inverse else "fft"

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return (xp.fft.ifftn if self.inverse else xp.fft.fftn)(arrays[0], axes=self.axes, norm=self.norm)

    def gradients(self, node: Node, *incoming: Any) -> Sequence[Value]:
        return [apply(Fft(self.axes, OPPOSITE_NORM[self.norm], not self.inverse), incoming[0])]


@dataclass(frozen=True)
class Rfft(Transform):
    """Of real values: the last of the axes keeps only its non-negative frequencies."""

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (x,) = inputs
        shape = self.with_last_extent(x.shape, x.shape[self.axes[-1]] // 2 + 1)
        return [(shape, np.result_type(x.dtype, np.complex64))]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        return xp.fft.rfftn(arrays[0], axes=self.axes, norm=self.norm)

    def gradients(self, node: Node, *incoming: Any) -> Sequence[Value]:
        (g,) = incoming
        spectrum = pad(g, boxes.whole(g.shape), node.inputs[0].shape)
        return [parts(apply(Fft(self.axes, OPPOSITE_NORM[self.norm], True), spectrum))[0]]


@dataclass(frozen=True)
class Irfft(Transform):
    """To `length` real values along the last of the axes, from `length // 2 + 1` frequencies."""

    length: int

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (z,) = inputs
        return [(self.with_last_extent(z.shape, self.length), np.finfo(z.dtype).dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        shape = self.with_last_extent(arrays[0].shape, self.length)
        return xp.fft.irfftn(arrays[0], [shape[axis] for axis in self.axes], self.axes, self.norm)

    def gradients(self, node: Node, *incoming: Any) -> Sequence[Value]:
        spectrum = apply(Rfft(self.axes, OPPOSITE_NORM[self.norm]), incoming[0])
        frequency = positions(spectrum.shape, self.axes[-1])
        stands_for_its_mirror_too = (frequency > 0) & (2 * frequency < self.length)
        return [where(stands_for_its_mirror_too, spectrum + spectrum, spectrum)]
