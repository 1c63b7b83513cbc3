"""Arrays inside a nest that is being traced: windows on its variables, and the statements that move them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import numpy as np

from fusejit import ops
from fusejit.ir import DType, Node, Op, Shape, Type, Value
from fusejit.ir.affine import row_major_strides
from fusejit.nests.scalars import BlockWriter, Offset, plus, times
from fusejit.nests.statements import Statement, Variable

# In a shape, the extent of an axis whose length is known only at run time. No real array has it.
RAGGED = 1_000_003_007


class Length(NamedTuple):
    value: Value
    capacity: int


Extent: TypeAlias = int | Length


def count_of(extent: Extent) -> Offset:
    return extent.value if isinstance(extent, Length) else extent


def capacity_of(extent: Extent) -> int:
    return extent.capacity if isinstance(extent, Length) else extent


def shape_for(extents: Sequence[Extent]) -> Shape:
    return tuple(RAGGED if isinstance(extent, Length) else extent for extent in extents)


class Window(NamedTuple):
    """Offsets and strides count elements. A complex element is two of the variable's."""

    variable: Variable
    dtype: DType
    extents: tuple[Extent, ...]
    strides: tuple[Offset, ...]  # only an axis whose length varies may have a stride that does
    offset: Offset = 0

    @staticmethod
    def fresh(extents: Sequence[Extent], dtype: DType) -> Window:
        room = tuple(map(capacity_of, extents))
        is_complex = dtype.kind == "c"
        variable = Variable(np.finfo(dtype).dtype if is_complex else dtype, math.prod(room) << is_complex)
        return Window(variable, dtype, tuple(extents), row_major_strides(room))

    @property
    def shape(self) -> Shape:
        return shape_for(self.extents)

    def position(self, index: Sequence[Offset]) -> Offset:
        position = self.offset
        for part, stride in zip(index, self.strides, strict=True):
            position = plus(position, times(part, stride))
        return position

    def load(self, writer: BlockWriter, index: Sequence[Offset]) -> Value:
        at = self.position(index)
        if self.dtype.kind != "c":
            return writer.load(self.variable, at)
        return ops.make_complex(*[writer.load(self.variable, plus(times(at, 2), k)) for k in (0, 1)])

    def store(self, writer: BlockWriter, index: Sequence[Offset], value: Value) -> None:
        at = self.position(index)
        if self.dtype.kind != "c":
            writer.assign(self.variable, at, value)
            return
        for k, part in enumerate(ops.parts(value)):
            writer.assign(self.variable, plus(times(at, 2), k), part)

    def values(self) -> list[Value]:
        return [x for x in (self.offset, *map(count_of, self.extents), *self.strides) if isinstance(x, Value)]


@dataclass(eq=False)
class WindowRead(Statement):
    result: Value
    window: Window

    operands = property(lambda self: self.window.values())
    results = property(lambda self: (self.result,))
    reads = property(lambda self: (self.window.variable,))


@dataclass(eq=False)
class WindowWrite(Statement):
    window: Window
    value: Value

    operands = property(lambda self: (*self.window.values(), self.value))
    writes = property(lambda self: (self.window.variable,))


@dataclass(eq=False)
class Effect(Statement):
    done: Value  # the output of a node that must run

    operands = property(lambda self: (self.done,))


@dataclass(eq=False)
class Interval(Statement):
    """The place of the nodes whose serial numbers lie in `serials`."""

    serials: range
    nodes: Sequence[Node] = ()


@dataclass(frozen=True)
class RaggedReduce(Op):
    """`(x, *counts)`: as `Reduce`, with a count for each of the axes. `capacities` bound those."""

    kind: str
    axes: tuple[int, ...]
    capacities: tuple[int, ...]

    def infer(self, *inputs: Value) -> Sequence[Type]:
        x = inputs[0]
        return [(tuple(1 if axis in self.axes else n for axis, n in enumerate(x.shape)), x.dtype)]
