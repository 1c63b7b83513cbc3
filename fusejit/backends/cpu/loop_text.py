"""A loop nest as LLVM text: one function, and one more for each loop that threads share."""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from fusejit import ops
from fusejit.backends.cpu.control import StackVariable, greatest, least, loop_while
from fusejit.backends.cpu.generators import BINOMIAL, BINOMIAL_TEXT, LEGACY_NORMAL, LEGACY_NORMAL_TEXT
from fusejit.backends.cpu.loop_indices import CheckedIndex, IndexChecks
from fusejit.backends.cpu.loop_lanes import LaneLoop
from fusejit.backends.cpu.loop_masks import MaskedLoop
from fusejit.backends.cpu.loop_tapes import Tapes
from fusejit.backends.cpu.loop_values import Values
from fusejit.backends.cpu.memory import Lanes
from fusejit.backends.cpu.target import FULL_PIPELINE, CpuTarget
from fusejit.backends.cpu.text import FunctionText
from fusejit.backends.cpu.vector import scalar_type
from fusejit.backends.cpu.ziggurat import NORMAL, normal_text
from fusejit.ir import Value
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, to_memory
from fusejit.lowering.nest_values import LaunchNumbers
from fusejit.nests.independence import Independence, work_of
from fusejit.nests.ranges import MOST_STEPS, LinearSum
from fusejit.nests.routine import Routine, leaves_of
from fusejit.nests.scalars import integer
from fusejit.nests.statements import (
    Assert,
    Assign,
    Block,
    Draw,
    For,
    GraphCall,
    If,
    Load,
    Pop,
    Push,
    Statement,
    Swap,
    Tape,
    Variable,
    is_innermost,
    walk,
)
from fusejit.nests.tidy import defers_checks
from fusejit.ops.sources import INDEX

SIGNATURE = "(ptr %buffers, ptr noalias readonly %numbers, i64 %phase, i64 %task, ptr %scratch, ptr %watch)"
RARELY = '!prof !{!"branch_weights", i32 1, i32 100000}'
LARGEST_ON_STACK = 64  # elements of one variable
MOST_PRIVATE_BYTES = 1 << 20  # for each thread
THREADED_WORK = 150_000  # instructions
TASKS_PER_THREAD = 8
WORK_BETWEEN_POLLS = 1 << 22


class Frame(enum.IntEnum):
    """The words of the last buffer. After them come two for each tape, and one a sampler and a chain."""

    STATUS = 0
    CALLBACK = 1
    GENERATOR = 2
    RUN_PHASES = 3
    THREADS = 4
    SCRATCH_BYTES = 5
    HAS_NORMAL = 6
    NORMAL = 7  # the draw that a `RandomState` keeps for later


INTERRUPTED, OUT_OF_MEMORY = -1, -2


class NestText:
    """Its buffers are the routine's inputs and outputs, a workspace and a frame."""

    def __init__(
        self, routine: Routine, target: CpuTarget, fastmath: bool, chains: Sequence[GraphCall]
    ) -> None:
        """`chains` are the calls that run without Python."""
        self.chains = chains
        self.routine, self.target, self.fastmath = routine, target, fastmath
        self.independence, self.numbers = Independence(routine), LaunchNumbers()
        statements, self.index_checks = list(walk(routine.body)), IndexChecks(routine.body)
        self.tapes = list(dict.fromkeys(x.tape for x in statements if isinstance(x, Push | Pop)))
        self.samplers = list(
            dict.fromkeys(x.sampler for x in statements if isinstance(x, Draw) and x.sampler != LEGACY_NORMAL)
        )
        self.callbacks = [x for x in statements if isinstance(x, GraphCall) and x not in chains]
        self.swapped = {variable for x in statements if isinstance(x, Swap) for variable in x.writes}
        self.tags: dict[Variable | Tape, int] = {}
        self.workspace_bytes = self.scratch_bytes = self.lane_loops = 0
        self.threaded: list[For] = []
        self.masked: list[For] = []
        self.functions: list[str] = []
        self.declarations: dict[str, None] = {}
        MainFunction(self).finish(f"define void @kernel{SIGNATURE}")
        # Variables never overlap, which LLVM learns from a type of its own for each.
        types = [
            f'!{2 * k} = !{{!"v{k}", !0}}\n!{2 * k + 1} = !{{!{2 * k}, !{2 * k}, i64 0}}'
            for k in self.tags.values()
        ]
        self.text = "\n".join([FULL_PIPELINE, *self.functions, *self.declarations, '!0 = !{!"nest"}', *types])

    def tag(self, memory: Variable | Tape) -> str:
        return f"!tbaa !{2 * self.tags.setdefault(memory, len(self.tags) + 1) + 1}"


class NestFunction:
    def __init__(self, nest: NestText) -> None:
        self.nest, self.code = nest, FunctionText()
        self.lanes = Lanes(self.code, nest.target, 1)
        self.values = Values(self.lanes, nest.numbers, nest.fastmath)
        self.pointers: dict[Variable, str] = {}  # where a swapped one's pointer is kept
        self.frame = ""
        self.exit = self.code.label()
        self.fuel = StackVariable(self.integer(WORK_BETWEEN_POLLS))
        self.deferred: StackVariable | None = None

    def integer(self, number: int) -> Lane:
        return self.lanes.literal(number, INDEX)

    def word(self, base: str, position: int) -> str:
        return self.code.emit(f"getelementptr i64, ptr {base}, i64 {int(position)}")

    def pointer_at(self, base: str, position: int) -> str:
        return self.code.emit(f"load ptr, ptr {self.word(base, position)}")

    def integer_at(self, base: str, position: int) -> Lane:
        return self.lanes.emit(INDEX, f"load i64, ptr {self.word(base, position)}")

    def finish(self, header: str) -> None:
        self.code.line(f"br label %{self.exit}")
        self.code.begin(self.exit)
        self.code.line("ret void")
        self.nest.functions.append(self.code.function(header))
        self.nest.declarations |= self.code.declarations

    def pointer(self, variable: Variable) -> str:
        found = self.pointers[variable]
        return self.code.emit(f"load ptr, ptr {found}") if variable in self.nest.swapped else found

    def place(self, variable: Variable, pointer: str) -> None:
        if variable in self.nest.swapped:
            slot = self.code.alloca("ptr", 8)
            self.code.line(f"store ptr {pointer}, ptr {slot}")
            pointer = slot
        self.pointers[variable] = pointer

    def address(self, variable: Variable, index: Lane) -> str:
        element = scalar_type(memory_dtype(variable.dtype))
        return self.code.emit(
            f"getelementptr inbounds {element}, ptr {self.pointer(variable)}, i64 {index.text}"
        )

    def fail_if(self, condition: Lane, status: Lane | None) -> None:
        code = self.code
        failing, passing = code.label(), code.label()
        code.line(f"br i1 {condition.text}, label %{failing}, label %{passing}, {RARELY}")
        code.begin(failing)
        if status is not None:
            code.line(f"store atomic i64 {status.text}, ptr {self.frame} monotonic, align 8")
        code.line(f"br label %{self.exit}")
        code.begin(passing)

    def block(self, block: Block) -> None:
        pending = block[::-1]
        while pending:
            statement = pending.pop()
            if pending and (index := self.nest.index_checks.of(statement, pending[-1])):
                self.check_index(index, [statement, pending.pop()])
            else:
                self.statement(statement)

    def check_index(self, index: CheckedIndex, checks: Block) -> None:
        code, values = self.code, self.values
        given, extent = values.of(index.given), values.of(index.extent)
        position, unusual, after = StackVariable(given), code.label(), code.label()
        is_outside = code.emit(f"icmp uge i64 {given.text}, {extent.text}")
        code.line(f"br i1 {is_outside}, label %{unusual}, label %{after}, {RARELY}")
        code.begin(unusual)
        with values.scope():
            for check in checks:
                self.statement(check)
        position.set(given + extent)
        code.line(f"br label %{after}")
        code.begin(after)
        values.known[index.wrapped] = position.get()

    def statement(self, statement: Statement) -> None:
        code, values, lanes = self.code, self.values, self.lanes
        match statement:
            case Load(result, variable, index):
                dtype, at = memory_dtype(variable.dtype), self.address(variable, values.of(index))
                raw = lanes.emit(dtype, f"load {lanes.type(dtype)}, ptr {at}, {self.nest.tag(variable)}")
                values.known[result] = from_memory(raw, variable.dtype)
            case Assign(variable, index, value):
                raw, at = (
                    to_memory(values.of(value), variable.dtype),
                    self.address(variable, values.of(index)),
                )
                code.line(f"store {lanes.typed(raw)}, ptr {at}, {self.nest.tag(variable)}")
            case Assert(ok, status, False) if self.deferred is not None:
                self.deferred.set(
                    greatest(self.deferred.get(), values.of(ok).select(self.integer(0), status))
                )
            case Assert(ok, status):
                self.fail_if(~values.of(ok), self.integer(status))
            case If(condition, then, otherwise):
                labels = code.label(), code.label(), code.label()
                code.line(f"br i1 {values.of(condition).text}, label %{labels[0]}, label %{labels[1]}")
                for label, side in zip(labels, (then, otherwise), strict=False):
                    code.begin(label)
                    with values.scope():
                        self.block(side)
                    code.line(f"br label %{labels[2]}")
                code.begin(labels[2])
            case Swap(first, second):
                for variable, pointer in ((first, self.pointer(second)), (second, self.pointer(first))):
                    code.line(f"store ptr {pointer}, ptr {self.pointers[variable]}")
                # From here on the same memory has another type.
                code.line('fence syncscope("singlethread") seq_cst')
            case For():
                values.hoist([x for each in walk([statement]) for x in each.operands])
                self.start_loop(statement)
            case _:
                self.serial_statement(statement)

    def serial_statement(self, statement: Statement) -> None:
        raise NotImplementedError

    def move_top(self, tape: Tape, words: Lane) -> str:
        raise NotImplementedError

    def start_loop(self, loop: For) -> None:
        self.loop(loop, self.integer(0), self.values.of(loop.count))

    def loop(self, loop: For, start: Lane, stop: Lane) -> None:
        if not loop.common and (masked := MaskedLoop.of(self, loop, self.nest.independence)) is not None:
            self.nest.masked.append(loop)
            masked.emit(start, stop)
            return
        if not is_innermost(loop) or not _walks_memory(loop):
            self.steps(loop, start, stop, polls=True)
            return
        with self.checking_afterwards(loop):
            if (wide := LaneLoop.of(self, loop)) is not None:
                self.nest.lane_loops += 1
                wide.emit(start, stop)
            else:
                self.steps(loop, start, stop, polls=False)
        self.fuel.set(self.fuel.get() - greatest(stop - start, self.integer(0)))

    @contextmanager
    def checking_afterwards(self, loop: For) -> Iterator[None]:
        has_checks = any(isinstance(each, Assert) and not each.guards for each in walk(loop.body))
        if not (has_checks and defers_checks(loop)):
            yield
            return
        deferred = self.deferred = StackVariable(self.integer(0))
        yield
        self.deferred = None
        self.fail_if(deferred.get().differs(0), deferred.get())

    def steps(self, loop: For, start: Lane, stop: Lane, *, polls: bool) -> None:
        counter, going = StackVariable(start), StackVariable(start < stop)
        goes_on = going.get if _is_while(loop) else lambda: (counter.get() < stop) & going.get()
        with loop_while(self.lanes, goes_on), self.values.scope():
            index = self.values.known[loop.index] = counter.get()
            self.block(loop.body)
            counter.set(self.lanes.emit(INDEX, f"add nuw nsw i64 {index.text}, 1"))
            if loop.stop is not None:
                stopped = Value((), BOOL)
                self.statement(Load(stopped, loop.stop, integer(0)))
                going.set(~self.values.of(stopped))
            if polls:
                self.burn()

    def burn(self) -> None:
        """Ctrl-C must get through, however long the loop runs."""
        code, left = self.code, self.fuel.get() - 4
        self.fuel.set(left)
        polling, after = code.label(), code.label()
        code.line(f"br i1 {(left < 0).text}, label %{polling}, label %{after}, {RARELY}")
        code.begin(polling)
        self.fuel.set(self.integer(WORK_BETWEEN_POLLS))
        # It touches none of the nest's memory, which may then stay in registers.
        call = f"call i1 {self.pointer_at('%watch', 0)}(ptr %watch) cold memory(inaccessiblemem: readwrite)"
        self.fail_if(self.lanes.emit(BOOL, call), self.integer(INTERRUPTED))
        code.line(f"br label %{after}")
        code.begin(after)


def _is_while(loop: For) -> bool:
    """Whether only its `stop` ends it, once it has begun."""
    count = loop.count
    choices = count.operands[1:] if count.op and count.op.name == "where" else [count]
    return loop.stop is not None and all(ops.constant_of(x) in (0, MOST_STEPS) for x in choices)


def _walks_memory(loop: For) -> bool:
    """Whether it ends soon: it is short, or each step moves on in an array."""
    if loop.is_unordered:
        return True
    accesses = [each for each in loop.body if isinstance(each, Load | Assign)]
    return any(loop.index in LinearSum.of(each.index).terms for each in accesses)


class Task(NestFunction):
    """One thread's share of a loop. Its buffers are the words that `MainFunction.share` has filled."""

    def __init__(
        self, nest: NestText, loop: For, variables: Sequence[Variable], given: Sequence[Value]
    ) -> None:
        super().__init__(nest)
        self.frame, count, tasks = (
            self.pointer_at("%buffers", 0),
            *[self.integer_at("%buffers", k) for k in (1, 2)],
        )
        for k, variable in enumerate(variables, 3):
            self.place(variable, self.pointer_at("%buffers", k))
        for k, value in enumerate(given, 3 + len(variables)):
            self.values.known[value] = self.lanes.emit(
                value.dtype, f"load {self.lanes.type(value.dtype)}, ptr {self.word('%buffers', k)}"
            )
        for variable in nest.independence.private(loop):
            self.place(variable, self.code.array(_bytes_of(variable)))
        task = Lane(self.lanes, INDEX, "%task")
        self.values.hoist([x for each in walk(loop.body) for x in each.operands])
        self.loop(loop, count * task / tasks, count * (task + 1) / tasks)
        nest.scratch_bytes = max(nest.scratch_bytes, self.code.scratch_bytes)


def _bytes_of(variable: Variable) -> int:
    return variable.size * variable.dtype.itemsize


class MainFunction(NestFunction):
    def __init__(self, nest: NestText) -> None:
        super().__init__(nest)
        routine, code = nest.routine, self.code
        given = (*routine.inputs, *routine.outputs)
        for k, variable in enumerate(given):
            self.place(variable, self.pointer_at("%buffers", k))
        workspace, self.frame = (self.pointer_at("%buffers", len(given) + k) for k in (0, 1))
        for variable in [x for x in nest.independence.places.users if isinstance(x, Variable)]:
            if variable in self.pointers:
                continue
            if variable.size <= LARGEST_ON_STACK and (
                variable.size <= 16 or code.has_room(_bytes_of(variable))
            ):
                self.place(variable, code.alloca(f"[{_bytes_of(variable)} x i8]", 8))
            else:
                offset = self.values.number(nest.workspace_bytes, variable)
                self.place(variable, code.emit(f"getelementptr i8, ptr {workspace}, i64 {offset.text}"))
                # An odd number of lines apart, so that arrays of one size fall into different cache sets.
                nest.workspace_bytes += (-(-_bytes_of(variable) // 64) | 1) * 64
        records = {tape: self.word(self.frame, len(Frame) + 2 * k) for k, tape in enumerate(nest.tapes)}
        self.tapes = Tapes(
            self.values, records, nest.tag, lambda full: self.fail_if(full, self.integer(OUT_OF_MEMORY))
        )
        self.block(routine.body)
        for k, variable in enumerate(given):
            if variable in nest.swapped:  # it may have ended in its twin's memory
                home, found = self.pointer_at("%buffers", k), self.pointer(variable)
                is_away = self.lanes.emit(BOOL, f"icmp ne ptr {home}, {found}")
                nbytes = is_away.select(self.values.number(_bytes_of(variable)), 0)
                code.declare("declare void @llvm.memmove.p0.p0.i64(ptr, ptr, i64, i1)")
                code.line(
                    f"call void @llvm.memmove.p0.p0.i64(ptr {home}, ptr {found}, i64 {nbytes.text}, i1 0)"
                )

    def move_top(self, tape: Tape, words: Lane) -> str:
        return self.tapes.move_top(tape, words)

    def serial_statement(self, statement: Statement) -> None:
        code, values, lanes, nest = self.code, self.values, self.lanes, self.nest
        match statement:
            case Push():
                self.tapes.push(statement)
            case Pop():
                self.tapes.pop(statement)
            case GraphCall(_, inputs, outputs) if statement in nest.chains:
                buffers = self.packed([f"ptr {self.pointer(x)}" for x in (*inputs, *outputs)])
                position = (
                    len(Frame) + 2 * len(nest.tapes) + len(nest.samplers) + nest.chains.index(statement)
                )
                self.launch(self.pointer_at(self.frame, position), buffers)
                elements = sum(x.size for x in (*inputs, *outputs))
                self.fuel.set(self.fuel.get() - values.number(elements, statement))
            case GraphCall(_, inputs, outputs):
                words = self.packed([f"ptr {self.pointer(x)}" for x in (*inputs, *outputs)])
                function, which = self.pointer_at(self.frame, Frame.CALLBACK), nest.callbacks.index(statement)
                failed = lanes.emit(INDEX, f"call i64 {function}(i64 {which}, ptr {words})")
                self.fail_if(failed.differs(0), self.integer(INTERRUPTED))
            case Draw(result, sampler) if sampler == LEGACY_NORMAL:
                code.declare(LEGACY_NORMAL_TEXT)
                kept = [f"ptr {self.word(self.frame, k)}" for k in (Frame.HAS_NORMAL, Frame.NORMAL)]
                state = self.pointer_at(self.frame, Frame.GENERATOR)
                values.known[result] = lanes.emit(
                    result.dtype, f"call double @{sampler}(ptr {state}, {', '.join(kept)})"
                )
            case Draw(result, sampler, arguments):
                position = len(Frame) + 2 * len(nest.tapes) + nest.samplers.index(sampler)
                function, state = (
                    self.pointer_at(self.frame, position),
                    self.pointer_at(self.frame, Frame.GENERATOR),
                )
                if sampler == NORMAL:
                    code.declare(normal_text())
                    call = f"call double @normal(ptr {function}, ptr {state})"
                    values.known[result] = lanes.emit(result.dtype, call)
                    return
                given = [
                    f"ptr {state}",
                    *[lanes.typed(values.of(x)).replace("i1 ", "i1 zeroext ") for x in arguments],
                ]
                if sampler == BINOMIAL:
                    code.declare(BINOMIAL_TEXT)
                    function, given = "@binomial", [f"ptr {function}", *given]
                call = f"call {lanes.type(result.dtype)} {function}({', '.join(given)})"
                values.known[result] = lanes.emit(
                    result.dtype, f"{call} memory(inaccessiblemem: readwrite) nounwind"
                )

    def packed(self, items: Sequence[str]) -> str:
        words = self.code.alloca(f"[{max(len(items), 1)} x i64]", 8)
        for k, item in enumerate(items):
            self.code.line(f"store {item}, ptr {self.word(words, k)}")
        return words

    def start_loop(self, loop: For) -> None:
        independence, count = self.nest.independence, self.values.of(loop.count)
        if loop.stop is None and is_innermost(loop):
            self.tapes.reserve_for(loop, count)
        work = work_of(loop.body)
        if (
            work * loop.trips >= THREADED_WORK
            and independence.holds(loop)
            and sum(map(_bytes_of, independence.private(loop))) <= MOST_PRIVATE_BYTES
        ):
            self.share(loop, count, work)
        else:
            super().start_loop(loop)

    def share(self, loop: For, count: Lane, work: int) -> None:
        nest, inside = self.nest, list(walk(loop.body))
        own = {*nest.independence.private(loop), loop.index, *[x for each in inside for x in each.results]}
        used = dict.fromkeys(x for each in inside for x in (*each.reads, *each.writes))
        variables = [x for x in used if isinstance(x, Variable) and x not in own]
        given = [x for x in leaves_of([x for each in inside for x in each.operands]) if x not in own]
        nest.threaded.append(loop)
        name = f"@task{len(nest.threaded)}"
        Task(nest, loop, variables, given).finish(f"define internal void {name}{SIGNATURE}")

        threads = self.integer_at(self.frame, Frame.THREADS)
        count = greatest(count, self.integer(0))
        most = least(count, threads * (1 if is_innermost(loop) else TASKS_PER_THREAD))
        tasks = (count < self.values.number(THREADED_WORK // work + 1, loop)).select(1, most)
        words = self.packed([
            f"ptr {self.frame}", f"i64 {count.text}", f"i64 {tasks.text}",
            *[f"ptr {self.pointer(x)}" for x in variables],
            *[self.lanes.typed(self.values.of(x)) for x in given],
        ])  # fmt: skip
        scratch_bytes = self.integer_at(self.frame, Frame.SCRATCH_BYTES)
        record = self.packed([
            f"ptr {name}", "ptr %numbers", f"i64 {threads.text}", "i64 1", "i64 1",
            f"i64 {scratch_bytes.text}", "i64 1", f"i64 {tasks.text}",
        ])  # fmt: skip
        self.launch(record, words)

    def launch(self, record: str, buffers: str) -> None:
        run = self.pointer_at(self.frame, Frame.RUN_PHASES)
        self.code.line(f"call void {run}(ptr {record}, ptr {buffers}, ptr %scratch, ptr %watch)")
        self.fail_if(self.integer_at(self.frame, Frame.STATUS).differs(0), None)
        self.fail_if(self.integer_at("%watch", 3).differs(0), self.integer(INTERRUPTED))
