"""The scalars of a loop nest, in the lane language."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from fusejit import ops
from fusejit.ir import Node, Value
from fusejit.ir.graph import nodes_behind
from fusejit.lanes import apply_function, cast, constant_power
from fusejit.lanes.language import BOOL, Emitter, Lane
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


class NestValues(ABC):
    """Each is emitted where it is first needed, and known from there to the end of that block."""

    def __init__(self, emitter: Emitter, numbers: LaunchNumbers, fastmath: bool) -> None:
        self.emitter, self.numbers, self.fastmath = emitter, numbers, fastmath
        self.known: ChainMap[Value, Lane] = ChainMap()

    @abstractmethod
    def launch_number(self, position: int) -> Lane: ...

    def accumulated(self, total: Lane, term: Lane) -> Lane:
        return total + term

    @contextmanager
    def scope(self) -> Iterator[None]:
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents

    def number(self, number: int, key: object = None) -> Lane:
        if key is None and not LARGEST_LITERAL < abs(number) < 1 << 48:
            return self.emitter.literal(number, INDEX)
        return self.launch_number(self.numbers.position(number, key))

    def constant(self, op: ops.Const) -> Lane:
        if op.dtype == INDEX:
            return self.number(int(op.value))
        return self.emitter.literal(op.value.item(), op.dtype)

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
        op, dtype, emitter = node.op, node.output.dtype, self.emitter
        if isinstance(op, ops.Const):
            return self.constant(op)
        if isinstance(op, Accumulate):
            return self.accumulated(*operands)
        if isinstance(op, ops.Cast):
            return cast(operands[0], dtype)
        if isinstance(op, ops.Bitcast):
            return (operands[0].convert(np.uint8) if operands[0].dtype == BOOL else operands[0]).bitcast(
                dtype
            )
        if isinstance(op, ops.ConstantPower):
            return constant_power(operands[0], op.exponent)
        if op.name in SPECIALISED and (known := ops.constant_of(node.inputs[1])) is not None:
            operands[1] = emitter.literal(known.item(), operands[1].dtype)
        emitter.fastmath = self.fastmath
        result = apply_function(op.name, operands)
        emitter.fastmath = False
        return result
