"""Where a program's values live, and when their memory may be written over."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fusejit import ops
from fusejit.fusion.assemble import viewed_array, without_reshapes
from fusejit.ir import Graph, Node, Shape, Value
from fusejit.ir.affine import row_major_strides
from fusejit.lowering.draft import written_links
from fusejit.regions.fused import Fused, WriteKind


@dataclass(frozen=True)
class Location:
    """An array in a script. Its shape may be a reshape of the value's, which only a library call minds."""

    name: str
    shape: Shape
    strides: tuple[int, ...] | None = None  # None: row-major
    on_host: bool = False  # a scalar that the device does not hold
    owned: bool = False  # the program made it, and may write to it
    # The view of the named array that it is. It starts `offset` bytes in. Without strides it needs a copy.
    view: Node | None = None
    offset: int = 0

    def strides_as(self, value: Value) -> tuple[int, ...]:
        return row_major_strides(value.shape) if self.strides is None else self.strides


def input_place(name: str, value: Value, strides: tuple[int, ...] | None) -> Location:
    if strides is None:
        return Location(name, value.shape, on_host=True)
    packed = row_major_strides(value.shape)
    is_packed = all(n == 1 or a == b for n, a, b in zip(value.shape, strides, packed, strict=True))
    return Location(name, value.shape, None if is_packed else tuple(strides))


def viewed_place(node: Node, source: Location) -> Location:
    op, (x,), offset = node.op, node.inputs, source.offset
    strides = source.strides_as(x)
    if len(strides) != x.ndim:
        pass
    elif isinstance(op, ops.Transpose):
        strides = tuple(strides[axis] for axis in op.axes)
    elif isinstance(op, ops.Slice):
        offset += (
            sum(span.start * stride for span, stride in zip(op.box, strides, strict=True)) * x.dtype.itemsize
        )
        strides = tuple(span.step * stride for span, stride in zip(op.box, strides, strict=True))
    else:
        strides = reshaped_strides(x.shape, strides, node.output.shape)
    return Location(source.name, node.output.shape, strides, view=node, offset=offset)


def reshaped_strides(shape: Shape, strides: Sequence[int], new_shape: Shape) -> tuple[int, ...]:
    """None at all, if the elements do not lie evenly along each new axis."""
    runs: list[tuple[int, int]] = []  # the extent and the stride of each even run of elements
    for extent, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == extent * stride:
            runs[-1] = (runs[-1][0] * extent, stride)
        elif extent > 1:
            runs.append((extent, stride))
    found, (left, stride) = [], (1, 1)
    for extent in reversed(new_shape):
        if left == 1 and extent > 1:
            left, stride = runs.pop()
        if extent == 0 or left % extent:
            return ()
        found.append(stride)
        left, stride = left // extent, stride * extent
    return tuple(reversed(found))


def base_of(node: Node, output: int) -> int | None:
    """The position of the input that a kernel writes this output into, if there is one."""
    op = node.op
    if (
        not isinstance(op, Fused)
        or not op.domain
        or op.domain.roots[output].write not in (WriteKind.UPDATE, WriteKind.SCATTER)
    ):
        return None
    base = written_links(op.graph.outputs[output])[-1].operands[0]
    return None if isinstance(base.op, ops.Const) else op.graph.inputs.index(base)


class Lifetimes:
    def __init__(self, graph: Graph, overwrite: Mapping[int, int]) -> None:
        # The shape to allocate in, for a value that the caller gets.
        self.returned = {without_reshapes(value): value.shape for value in graph.outputs}
        self.last_reader = {viewed_array(value): node for node in graph.nodes for value in node.inputs}
        # The argument that each value is on its way to overwrite.
        self.destination: dict[Value, Value] = {}
        for output, target in overwrite.items():
            value = graph.outputs[output]
            while value.node and value.shape == graph.inputs[target].shape:
                self.destination[value] = graph.inputs[target]
                base = base_of(value.node, value.node.outputs.index(value))
                if base is None or (value := value.node.inputs[base]) in self.returned:
                    break

    def dies_at(self, value: Value, node: Node) -> bool:
        """Whether nothing after `node` reads the memory of `value`."""
        array = viewed_array(value)
        reader = self.last_reader.get(array)
        return array not in self.returned and (reader is None or reader.serial <= node.serial)
