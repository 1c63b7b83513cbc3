"""The tiled op: a chain of kernels and products that runs a block of rows at a time."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusejit.ir import Graph, Op, Shape, Type, Value


def resized(shape: Shape, axis: int, extent: int) -> Shape:
    return (*shape[:axis], extent, *shape[axis + 1 :])


@dataclass(frozen=True)
class Tiled(Op):
    """Each input and output is cut along its entry in `axes` into `rows` equal parts, or is whole if None.

    A body takes `block` rows of each input and then of each output, which it overwrites. The second body, if
    there is one, is for a shorter last block. A task runs consecutive blocks. A whole output is a running
    total that starts from its entry in `starts`; with several tasks each has its own, along a new first axis.
    """

    bodies: tuple[Graph, ...]
    axes: tuple[int | None, ...]
    starts: tuple[bytes, ...]
    rows: int
    block: int
    tasks: int

    @property
    def graphs(self) -> Sequence[Graph]:
        return self.bodies

    @property
    def blocks(self) -> int:
        return -(-self.rows // self.block)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        def whole(piece: Shape, axis: int | None) -> Shape:
            if axis is None:
                return (self.tasks, *piece) if self.tasks > 1 else piece
            return resized(piece, axis, piece[axis] // self.block * self.rows)

        pieces = zip(self.bodies[0].outputs, self.axes[len(inputs) :], strict=True)
        return [(whole(piece.shape, axis), piece.dtype) for piece, axis in pieces]
