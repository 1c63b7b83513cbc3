"""Where a program's values live, and when their memory may be written over."""

from __future__ import annotations

from collections.abc import Mapping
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

    def strides_as(self, value: Value) -> tuple[int, ...]:
        return row_major_strides(value.shape) if self.strides is None else self.strides


def input_place(name: str, value: Value, strides: tuple[int, ...] | None) -> Location:
    if strides is None:
        return Location(name, value.shape, on_host=True)
    packed = row_major_strides(value.shape)
    is_packed = all(n == 1 or a == b for n, a, b in zip(value.shape, strides, packed, strict=True))
    return Location(name, value.shape, None if is_packed else tuple(strides))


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
