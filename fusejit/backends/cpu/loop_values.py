"""The scalars of a loop nest, as LLVM text."""

from __future__ import annotations

from fusejit.backends.cpu.memory import Lanes
from fusejit.lanes.language import Lane
from fusejit.lowering.nest_values import LaunchNumbers, NestValues
from fusejit.ops.sources import INDEX


class Values(NestValues):
    def __init__(self, lanes: Lanes, numbers: LaunchNumbers, fastmath: bool) -> None:
        super().__init__(lanes, numbers, fastmath)
        self.lanes, self.code = lanes, lanes.code
        self.loaded: dict[int, str] = {}

    def launch_number(self, position: int) -> Lane:
        if position not in self.loaded:
            address = self.code.at_entry(f"getelementptr i64, ptr %numbers, i64 {position}")
            self.loaded[position] = self.code.at_entry(f"load i64, ptr {address}")
        return Lane(self.lanes, INDEX, self.loaded[position])

    def accumulated(self, total: Lane, term: Lane) -> Lane:
        return self.lanes.emit(total.dtype, f"fadd reassoc {self.lanes.typed(total)}, {term.text}")
