"""What the two kinds of loop in vector lanes share: the values and the memory of several steps at once."""

from __future__ import annotations

from collections.abc import Set
from typing import Protocol

from fusejit import ops
from fusejit.backends.cpu.loop_values import Values
from fusejit.ir import DType, Graph, Value
from fusejit.ir.graph import nodes_behind
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, to_memory
from fusejit.nests.ranges import LinearSum
from fusejit.nests.routine import leaves_of
from fusejit.nests.statements import For, Tape, Variable
from fusejit.ops.pointwise import TRANSCENDENTAL
from fusejit.ops.sources import INDEX


class Surrounding(Protocol):
    """The function that the loop is part of."""

    values: Values

    def pointer(self, variable: Variable) -> str: ...
    def move_top(self, tape: Tape, words: Lane) -> str: ...
    def fail_if(self, condition: Lane, status: Lane | None) -> None: ...
    def burn(self) -> None: ...


def stride_along(counter: Value, index: Value, varying: Set[Value]) -> int | None:
    """How far `index` moves from lane to lane, if that is the same for all."""
    terms = LinearSum.of(index).terms
    others = leaves_of([x for x in terms if x is not counter])
    return terms.get(counter, 0) if varying.isdisjoint(others) else None


def is_costly(graph: Graph, varying: Set[Value]) -> bool:
    return any(
        ops.is_float(node.output.dtype) and not varying.isdisjoint(leaves_of(node.inputs))
        for node in graph.nodes
        if isinstance(node.op, ops.Pointwise) and node.op.cost >= TRANSCENDENTAL
    )


class WideValues(Values):
    """What does not depend on the `varying` results of statements is computed once for all lanes."""

    def __init__(self, outer: Values, width: int, varying: Set[Value]) -> None:
        super().__init__(outer.lanes.resized(width), outer.numbers, outer.fastmath)
        self.outer, self.varying = outer, varying
        self.varies: dict[Value, bool] = {}

    def is_uniform(self, value: Value) -> bool:
        for node in nodes_behind([value], self.varies.__contains__):
            self.varies[node.output] = any(self.varies.get(x, x in self.varying) for x in node.inputs)
        return not self.varies.get(value, value in self.varying)

    def of(self, value: Value) -> Lane:
        nodes = nodes_behind([value], lambda x: x in self.known or self.is_uniform(x))
        for x in [*[x for node in nodes for x in node.inputs], value]:
            if x not in self.known and self.is_uniform(x):
                self.known[x] = self.lanes.splat(self.outer.of(x))
        return super().of(value)


class WideLoop:
    def __init__(self, function: Surrounding, loop: For, varying: Set[Value]) -> None:
        self.function, self.loop, self.scalars = function, loop, function.values
        self.width = self.scalars.lanes.target.vector_bytes // 8
        self.values = WideValues(self.scalars, self.width, varying)
        self.lanes = self.values.lanes
        self.mask: Lane | None = None

    def in_some_lane(self, mask: Lane) -> Lane:
        return Lane(self.scalars.lanes, BOOL, self.lanes.any(mask))

    def check(self, ok: Value, status: int) -> None:
        failing = ~self.values.of(ok) if self.mask is None else ~self.values.of(ok) & self.mask
        self.function.fail_if(self.in_some_lane(failing), self.scalars.lanes.literal(status, INDEX))

    def read(self, variable: Variable, index: Value) -> Lane:
        return from_memory(
            self.load(*self.place(variable, index), memory_dtype(variable.dtype)), variable.dtype
        )

    def write(self, variable: Variable, index: Value, lane: Lane) -> None:
        self.store(*self.place(variable, index), to_memory(lane, variable.dtype))

    def address(self, variable: Variable, index: Value) -> str:
        """In the first lane, which may be masked and lie outside the variable."""
        start, dtype = self.function.pointer(variable), memory_dtype(variable.dtype)
        return self.scalars.lanes.advance(start, dtype, self.scalars.of(index))

    def place(self, variable: Variable, index: Value) -> tuple[str, int | Lane]:
        """The first lane's address and the stride, or else the variable's and each lane's index."""
        if (stride := stride_along(self.loop.index, index, self.values.varying)) is None:
            return self.function.pointer(variable), self.values.of(index)
        return self.address(variable, index), stride

    def pointers(self, at: str, spread: int | Lane, dtype: DType) -> str:
        lanes = self.lanes
        if isinstance(spread, int):
            spread = lanes.counting(INDEX) * lanes.splat(self.scalars.number(spread))
        return lanes.advance(at, dtype, spread)

    def load(self, at: str, spread: int | Lane, dtype: DType) -> Lane:
        lanes = self.lanes
        if isinstance(spread, int) and spread == 0:
            return lanes.splat(self.scalars.lanes.load(at, dtype))
        if isinstance(spread, int) and spread in (-2, -1, 1, 2):
            return lanes.load_strided(at, dtype, spread, self.mask, None)
        return lanes.gather(self.pointers(at, spread, dtype), dtype, self.mask)

    def store(self, at: str, spread: int | Lane, raw: Lane) -> None:
        if isinstance(spread, int) and spread in (-2, -1, 1, 2):
            self.lanes.store_strided(at, {0: raw}, spread, self.mask)
        else:
            self.lanes.scatter(self.pointers(at, spread, raw.dtype), raw, self.mask)
