"""The scalars of a loop nest, as LLVM text."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fusejit import ops
from fusejit.backends.cpu.memory import Lanes
from fusejit.ir import Node, Value
from fusejit.ir.graph import nodes_behind
from fusejit.lanes import apply_function, cast, constant_power
from fusejit.lanes.language import Lane
from fusejit.nests.scalars import Accumulate
from fusejit.ops.sources import INDEX

LARGEST_LITERAL = 64
# A constant on the right of these is worth compiling in, however large.
SPECIALISED = ("remainder", "floor_divide", "fmod", "power", "bitwise_and", "left_shift", "right_shift")


class LaunchNumbers:
    """Sizes and counts come with the launch, so that other ones need no new code."""

    def __init__(self) -> None:
        self.values: list[int] = []
        self.positions: dict[object, int] = {}

    def position(self, number: int, key: object = None) -> int:
        key = number if key is None else key
        if key not in self.positions:
            self.positions[key] = len(self.values)
            self.values.append(number)
        return self.positions[key]


class Values:
    """Each is emitted where it is first needed, and known from there to the end of that block."""

    def __init__(self, lanes: Lanes, numbers: LaunchNumbers, fastmath: bool) -> None:
        self.lanes, self.code, self.numbers, self.fastmath = lanes, lanes.code, numbers, fastmath
        self.known: ChainMap[Value, Lane] = ChainMap()
        self.loaded: dict[int, str] = {}

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def number(self, number: int, key: object = None) -> Lane:
        if key is None and not LARGEST_LITERAL < abs(number) < 1 << 48:
            return self.lanes.literal(number, INDEX)
        position = self.numbers.position(number, key)
        if position not in self.loaded:
            address = self.code.at_entry(f"getelementptr i64, ptr %numbers, i64 {position}")
            self.loaded[position] = self.code.at_entry(f"load i64, ptr {address}")
        return Lane(self.lanes, INDEX, self.loaded[position])

    def constant(self, op: ops.Const) -> Lane:
        return (
            self.number(int(op.value)) if op.dtype == INDEX else self.lanes.literal(op.value.item(), op.dtype)
        )

    def of(self, value: Value) -> Lane:
        for node in nodes_behind([value], self.known.__contains__):
            self.known[node.output] = self.computed(node, [self.known[x] for x in node.inputs])
        return self.known[value]

    def hoist(self, values: Sequence[Value]) -> None:
        """Emit now whatever of `values` can be. LLVM would not move code that branches out of a loop."""
        for node in nodes_behind(values, self.known.__contains__):
            if all(x in self.known for x in node.inputs):
                self.of(node.output)

    def computed(self, node: Node, operands: list[Lane]) -> Lane:
        op, lanes = node.op, self.lanes
        if isinstance(op, ops.Const):
            return self.constant(op)
        dtype = node.output.dtype
        if isinstance(op, Accumulate):
            return lanes.emit(dtype, f"fadd reassoc {lanes.typed(operands[0])}, {operands[1].text}")
        if isinstance(op, ops.Cast):
            return cast(operands[0], dtype)
        if isinstance(op, ops.Bitcast):
            return (
                operands[0].convert(np.uint8).bitcast(dtype)
                if operands[0].dtype == bool
                else operands[0].bitcast(dtype)
            )
        if isinstance(op, ops.ConstantPower):
            return constant_power(operands[0], op.exponent)
        if op.name in SPECIALISED and (known := ops.constant_of(node.inputs[1])) is not None:
            operands[1] = lanes.literal(known.item(), operands[1].dtype)
        lanes.fastmath = self.fastmath
        result = apply_function(op.name, operands)
        lanes.fastmath = False
        return result
