"""One phase of a loop nest as numba.cuda source."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from fusejit import ops
from fusejit.backends.cuda.codegen import kernel_source
from fusejit.backends.cuda.compiler import Capability, KernelParameter
from fusejit.backends.cuda.emitter import SourceEmitter
from fusejit.ir import Value
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, to_memory
from fusejit.lowering.nest_values import LaunchNumbers, NestValues
from fusejit.nests.phases import AtomicAdd, Phase
from fusejit.nests.routine import leaves_of
from fusejit.nests.scalars import UNREACHED
from fusejit.nests.statements import Assert, Assign, Block, For, If, Load, Statement, Variable, walk
from fusejit.ops.sources import INDEX

BLOCK_THREADS = 128


class NumberPlace(NamedTuple):
    """The place of a number among others, which then take one allocation and one argument."""

    numbers: Variable
    position: int


class PhaseSource(NestValues):
    """Its arguments: `buffers`, the status before it and its own, the room on a tape, `numbers`,
    and the `indices` of the host's loops that it reads.

    Other phases or the caller see the `shared` variables. The threads' private arrays are interleaved.
    """

    def __init__(
        self,
        phase: Phase,
        room: Value,
        shared: Collection[Variable],
        places: Mapping[Variable, NumberPlace],
        capability: Capability,
        fastmath: bool,
    ) -> None:
        self.out = out = SourceEmitter(has_nan_extrema=capability >= (8, 0))
        super().__init__(out, LaunchNumbers(), fastmath)
        self.phase, self.places, self.known[room] = phase, places, Lane(out, INDEX, "room")
        statements, zero = phase.statements, out.literal(0, INDEX)
        own = {room, *[x for each in statements for x in each.results]}
        self.indices = [
            x for x in leaves_of([x for each in statements for x in each.operands]) if x not in own
        ]
        self.known.update({x: Lane(out, INDEX, f"step{k}") for k, x in enumerate(self.indices)})
        used = [x for each in statements for x in (*each.reads, *each.writes) if isinstance(x, Variable)]
        self.written = {x for each in statements for x in each.writes}
        scalars = [
            x for x in dict.fromkeys(used) if x.size == 1 and (phase.loop is None or x in phase.private)
        ]
        in_memory = [x for x in used if x not in scalars or x in shared]
        self.buffers = list(dict.fromkeys(places[x].numbers if x in places else x for x in in_memory))
        with out.block("if ne(load(earlier, i64(0), True, 1), i64(0))"):
            self.fail("load(earlier, i64(0), True, 1)")
        self.registers = {
            x: out.variable(self.load(x, zero) if x in shared else out.literal(0, x.dtype), 1)
            for x in scalars
        }
        # What all steps add to one element, a thread first adds up alone.
        self.totals = {
            each: out.variable(out.literal(UNREACHED, each.variable.dtype), 1)
            for each in statements
            if isinstance(each, AtomicAdd) and ops.constant_of(each.index) is not None
        }
        self.block(phase.block)
        if phase.loop is not None:
            self.thread = out.bind(INDEX, f"i64(cuda.blockIdx.x) * {BLOCK_THREADS} + i64(cuda.threadIdx.x)")
            self.threads = out.bind(INDEX, f"i64(cuda.gridDim.x) * {BLOCK_THREADS}")
            self.loop(phase.loop, self.thread, self.threads)
            self.add_totals(may_have_left=any(isinstance(each, Assert) for each in walk(phase.loop.body)))
        for x in scalars:
            if x in shared and x in self.written:
                self.store("store", x, zero, self.registers[x])
        parameters = [
            *[KernelParameter(f"buffer{k}", memory_dtype(x.dtype), True) for k, x in enumerate(self.buffers)],
            *[KernelParameter(name, INDEX, name != "room") for name in ("earlier", "status", "room")],
            *[KernelParameter(f"size{k}", INDEX) for k in range(len(self.numbers.values))],
            *[KernelParameter(f"step{k}", INDEX) for k in range(len(self.indices))],
        ]
        self.source = kernel_source(parameters, out.lines, 1 if phase.loop is None else BLOCK_THREADS)
        self.arguments = tuple(map(np.int64, self.numbers.values))

    def launch_number(self, position: int) -> Lane:
        return Lane(self.out, INDEX, f"size{position}")

    def add_totals(self, may_have_left: bool) -> None:
        """One atomic for a warp, unless a check may have ended some of its threads."""
        for store, total in self.totals.items():
            offsets = () if may_have_left else (16, 8, 4, 2, 1)
            for offset in offsets:
                total = total + self.out.bind(total.dtype, f"shuffle_xor({offset}, {total.text})")
            with self.out.block(f"if {(self.thread & sum(offsets)).equals(0).text}"), self.scope():
                self.store("scatter_add", store.variable, self.of(store.index), total)

    def fail(self, status: str) -> None:
        self.out.line(f"scatter_maximum(status, i64(0), {status}, True, 1)")
        self.out.line("return")

    def place(self, variable: Variable, index: Lane) -> str:
        if variable in self.places:
            numbers, position = self.places[variable]
            return f"buffer{self.buffers.index(numbers)}, i64({position})"
        at = index * self.threads + self.thread if variable in self.phase.private else index
        return f"buffer{self.buffers.index(variable)}, {at.text}"

    def load(self, variable: Variable, index: Lane) -> Lane:
        function = "load_written" if variable in self.written else "load"
        raw = self.out.bind(
            memory_dtype(variable.dtype), f"{function}({self.place(variable, index)}, True, 1)"
        )
        return from_memory(raw, variable.dtype)

    def store(self, function: str, variable: Variable, index: Lane, lane: Lane) -> None:
        self.out.line(
            f"{function}({self.place(variable, index)}, {to_memory(lane, variable.dtype).text}, True, 1)"
        )

    def block(self, block: Block) -> None:
        for statement in block:
            self.statement(statement)

    def statement(self, statement: Statement) -> None:
        out, registers = self.out, self.registers
        match statement:
            case Load(result, variable, _) if variable in registers:
                self.known[result] = out.variable(registers[variable], 1)
            case Load(result, variable, index):
                self.known[result] = self.load(variable, self.of(index))
            case Assign(variable, _, value) if variable in registers:
                out.assign([registers[variable]], [self.of(value)])
            case AtomicAdd(_, _, value) if statement in self.totals:
                out.assign([self.totals[statement]], [self.totals[statement] + self.of(value)])
            case Assign(variable, index, value):
                function = "scatter_add" if isinstance(statement, AtomicAdd) else "store"
                self.store(function, variable, self.of(index), self.of(value))
            case Assert(ok, status):
                with out.block(f"if not {self.of(ok).text}"):
                    self.fail(f"i64({status})")
            case If(condition, then, otherwise):
                for header, side in ((f"if {self.of(condition).text}", then), ("else", otherwise)):
                    with out.block(header), self.scope():
                        self.block(side)
            case For():
                self.loop(statement, out.literal(0, INDEX), 1)

    def loop(self, loop: For, start: Lane, step: Lane | int) -> None:
        out, count = self.out, self.of(loop.count)
        counter = out.variable(start, 1)
        with out.block(f"while {counter.text} < {count.text}"), self.scope():
            self.known[loop.index] = counter
            self.block(loop.body)
            if loop.stop is not None:
                assert loop.stop.dtype == BOOL
                with out.block(f"if {self.registers[loop.stop].text}"):
                    out.line("break")
            out.assign([counter], [counter + step])
