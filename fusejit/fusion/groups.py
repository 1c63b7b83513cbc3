"""Kernels while they are being planned, and what may legally share one."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from enum import Enum

from fusejit import ops
from fusejit.fusion.accesses import TINY, long_extents
from fusejit.ir import Node, Shape, Value
from fusejit.ir.affine import ZERO, Axis, Index, axes_of
from fusejit.regions.fused import Domain, Root, WriteKind

# Past the soft cap a kernel ends where it began in the user's loop, so that iterations share machine code.
SOFT_OP_CAP, OP_CAP = 160, 400
LOAD_CAP = 48

# A kernel keeps one partial sum a column for a sum across its rows.
ACROSS_ROW_LENGTHS = range(TINY + 1, 4097)


class Refusal(Enum):
    LIBRARY = "it is a library call"
    PRODUCT = "a matrix product has a kernel of its own"
    IN_ORDER = "each of its steps needs the one before"
    CONTROL = "a loop or a branch has code of its own"
    NEEDED_WHOLE = "another kernel or the caller needs all of it"
    CYCLE = "this kernel must wait for another reader of it"
    OTHER_AXIS = "it reduces along other axes than this kernel sweeps"
    RECOMPUTE = "computing it at every use would cost more than storing it"
    IN_PLACE = "it is written in place"
    OVERWRITTEN = "its array is written over before this kernel runs"
    INDEX = "finding its elements through more views would cost more than storing it"
    FULL = "this kernel reached its size limit"


class Group:
    """A kernel, or with `library` a call between kernels."""

    def __init__(self, number: int, first: Node, shape: Shape = (), library: bool = False) -> None:
        self.number = number  # groups are made from the end of the program back
        self.first = first
        self.library = library
        self.axes = [Axis(extent) for extent in long_extents(shape)]
        self.swept: list[Axis] = []
        self.sweeps_last_axis = False
        self.roots: dict[Value, Root] = {}
        self.members: set[Node] = set()
        self.refusals: dict[str, None] = {}
        self.origins = 0
        self.op_count = 0
        self.load_count = 0
        self.closed = library

    @property
    def parallel(self) -> list[Axis]:
        return [axis for axis in self.axes if axis not in self.swept]

    def accepts(self, node: Node) -> bool:
        """Whether there is room for one more op. Once there is not, there never is."""
        is_alike = node.source == self.first.source and node.op.name == self.first.op.name
        repeats = is_alike and not (isinstance(node.op, ops.Update) and node.source is None)
        over = self.op_count >= (SOFT_OP_CAP if repeats else OP_CAP)
        self.closed = self.closed or over or self.load_count >= (LOAD_CAP // 2 if repeats else LOAD_CAP)
        return not self.closed

    def sweep_for(self, index: Index, extents: Shape, size: int) -> list[Axis] | None:
        """The axes that a reduction of `extents` to `size` elements, read at `index`, would sweep here."""
        used = axes_of(index)
        unused = [axis for axis in self.axes if axis not in used]
        if any(root.write is WriteKind.SCATTER for root in self.roots.values()):
            return None
        if self.swept:
            swept = self.swept
        elif extents_of(unused) == extents:
            swept = unused
        else:
            swept = [Axis(extent) for extent in extents]
        rows = [axis for axis in self.axes if axis not in swept]
        once_each = all(axis in used or axis.extent <= TINY for axis in rows) and points(used) <= size
        if extents_of(swept) != extents or not used.isdisjoint(swept) or not once_each:
            return None
        return swept if all(self.can_finish(value, swept) for value in self.open_reductions()) else None

    def adopt_sweep(self, swept: list[Axis], last_axis: bool) -> None:
        if not self.swept:
            self.swept, self.sweeps_last_axis = swept, last_axis
            self.axes += [axis for axis in swept if axis not in self.axes]

    def open_reductions(self) -> list[Value]:
        """Reductions that nothing here reads. They leave the choice of swept axes to those that are read."""
        return [value for value, root in self.roots.items() if root.write is WriteKind.ACROSS]

    def axes_reduced(self, value: Value) -> list[Axis]:
        assert value.node is not None
        before = long_extents(value.node.inputs[0].shape)
        after = [n for n, old in zip(value.shape, value.node.inputs[0].shape, strict=True) if old != 1]
        return [axis for axis, old, new in zip(self.axes, before, after, strict=True) if old != new]

    def can_finish(self, value: Value, swept: Sequence[Axis]) -> bool:
        """Whether a kernel that sweeps these axes can produce a reduction of its whole domain."""
        assert isinstance(value.op, ops.Reduce)
        reduced, count = self.axes_reduced(value), len(self.axes) - len(swept)
        if reduced == swept:
            return True
        return (
            value.op.kind == "add"
            and ops.is_float(value.dtype)
            and self.axes[count:] == swept
            and reduced in (self.axes, self.axes[:count])
            and points(swept) in ACROSS_ROW_LENGTHS
        )

    def sweep_serving(self, reductions: Sequence[Value]) -> list[Axis] | None:
        candidates = [self.swept] if self.swept else [self.axes_reduced(value) for value in reductions]
        return next((s for s in candidates if all(self.can_finish(value, s) for value in reductions)), None)

    def domain(self) -> Domain:
        self.swept = self.sweep_serving(self.open_reductions()) or []
        roots = []
        for value, root in self.roots.items():
            if root.write is WriteKind.ACROSS and self.axes_reduced(value) == self.swept:
                row = tuple(
                    ZERO if n == 1 else part for part, n in zip(root.position, value.shape, strict=True)
                )
                root = Root(WriteKind.STORE, row)
            roots.append(root)
        return Domain(tuple(self.parallel), tuple(self.swept), tuple(roots))


def reduces_last_axis(node: Node) -> bool:
    shape = node.inputs[0].shape
    last = max(axis for axis, extent in enumerate(shape) if extent != 1)
    return node.output.shape[last] == 1


def extents_of(axes: Iterable[Axis]) -> Shape:
    return tuple(axis.extent for axis in axes)


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)
