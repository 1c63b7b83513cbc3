"""Independent steps with branches and loops of their own, side by side in vector lanes.

A mask says which lanes take a branch, or are still in a loop. Each lane does its own step's arithmetic in its
own order, so the results are those of the steps in turn.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set
from contextlib import contextmanager

from fusejit import ops
from fusejit.backends.cpu.control import StackVariable, branch, loop_while
from fusejit.backends.cpu.loop_wide import Surrounding, WideLoop, is_costly, stride_along
from fusejit.ir import Value
from fusejit.lanes.language import Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype
from fusejit.nests.independence import Independence, work_of
from fusejit.nests.ranges import LinearSum
from fusejit.nests.routine import leaves_of
from fusejit.nests.scalars import folded
from fusejit.nests.statements import Assert, Assign, Block, For, If, Load, Variable, value_graph, walk
from fusejit.ops.sources import INDEX

FEWEST_STEPS = 8
MOST_STATEMENTS = 200
GATHER_WORK = 30  # instructions of a step that pay for one element fetched from anywhere


def _accesses(block: Block) -> list[Load | Assign]:
    return [each for each in walk(block) if isinstance(each, Load | Assign)]


def _varying(loop: For, private: Set[Variable]) -> set[Value]:
    found = {loop.index}
    for each in _accesses(loop.body):
        if isinstance(each, Load) and (
            each.variable in private or not found.isdisjoint(leaves_of([each.index]))
        ):
            found.add(each.result)
    return found


def _fixed_in(loop: For) -> list[Load | Assign]:
    """The accesses to variables of which all the steps use the same few elements."""
    own, accesses = {x for each in walk([loop]) for x in each.results}, _accesses(loop.body)
    first = {each.variable: LinearSum.of(each.index) for each in accesses}
    moving = {
        each.variable
        for each in accesses
        if LinearSum.of(each.index).terms != first[each.variable].terms
        or not own.isdisjoint(leaves_of([each.index]))
    }
    return [each for each in accesses if each.variable not in moving]


def _pays(loop: For, private: Set[Variable], varying: Set[Value], independence: Independence) -> bool:
    inner = [each for each in walk(loop.body) if isinstance(each, For)]
    if not inner:  # LLVM turns cheap branches into choices by itself
        return any(isinstance(each, If) for each in loop.body) and is_costly(value_graph(loop.body), varying)

    def is_fed(steps: For) -> bool:
        fixed = _fixed_in(steps)
        moving = [
            each for each in _accesses(steps.body) if each not in fixed and each.variable not in private
        ]
        gathers = sum(stride_along(loop.index, each.index, varying) not in (-1, 0, 1) for each in moving)
        return not gathers or (not steps.is_unordered and gathers * GATHER_WORK <= work_of(steps.body))

    return all(is_fed(each) and not independence.holds(each) for each in inner)


class MaskedLoop(WideLoop):
    mask: Lane

    def __init__(self, function: Surrounding, loop: For, private: Set[Variable], varying: Set[Value]) -> None:
        super().__init__(function, loop, varying)
        # By variable, and then by the constant in the index.
        self.registers: dict[Variable, dict[int, StackVariable]] = {variable: {} for variable in private}
        self.private = private

    @staticmethod
    def of(function: Surrounding, loop: For, independence: Independence) -> MaskedLoop | None:
        statements = list(walk(loop.body))
        is_straight = not any(each.blocks for each in loop.body)
        if is_straight or loop.trips < FEWEST_STEPS or len(statements) > MOST_STATEMENTS:
            return None
        private = set(independence.private(loop))
        indices = [folded(each.index) for each in _accesses(loop.body) if each.variable in private]
        if not (all(isinstance(index, int) for index in indices) and independence.holds(loop)):
            return None
        varying = _varying(loop, private)
        return (
            MaskedLoop(function, loop, private, varying)
            if _pays(loop, private, varying, independence)
            else None
        )

    def emit(self, start: Lane, stop: Lane) -> None:
        lanes, loop, counter = self.lanes, self.loop, StackVariable(start)
        with loop_while(self.scalars.lanes, lambda: counter.get() < stop):
            first = counter.get()
            index = lanes.splat(first) + lanes.counting(INDEX)
            with self.under(index < lanes.splat(stop)):
                self.scalars.known[loop.index], self.values.known[loop.index] = first, index
                for each in _accesses(loop.body):
                    if each.variable in self.private and _offset(each) not in self.registers[each.variable]:
                        blank = StackVariable(lanes.literal(0, each.variable.dtype))
                        self.registers[each.variable][_offset(each)] = blank
                self.block(loop.body)
            counter.set(first + self.width)
            self.function.burn()

    @contextmanager
    def under(self, mask: Lane) -> Iterator[None]:
        outer, self.mask = self.mask, mask
        with self.scalars.scope(), self.values.scope():
            yield
        self.mask = outer

    def block(self, block: Block) -> None:
        values = self.values
        for statement in block:
            match statement:
                case Load(result, variable, _) if variable in self.registers:
                    values.known[result] = self.registers[variable][_offset(statement)].get()
                case Load(result, variable, index) if values.is_uniform(result):
                    raw = self.scalars.lanes.load(self.address(variable, index), memory_dtype(variable.dtype))
                    self.scalars.known[result] = from_memory(raw, variable.dtype)
                case Load(result, variable, index):
                    values.known[result] = self.read(variable, index)
                case Assign(variable, _, value) if variable in self.registers:
                    register = self.registers[variable][_offset(statement)]
                    register.set(self.mask.select(values.of(value), register.get()))
                case Assign(variable, index, value):
                    self.write(variable, index, values.of(value))
                case Assert(ok, status):
                    self.check(ok, status)
                case If(condition, then, otherwise):
                    for side, taken in ((then, truth := values.of(condition)), (otherwise, ~truth)):
                        if side:
                            with branch(self.scalars.lanes, self.in_some_lane(mask := self.mask & taken)):
                                self.masked_block(side, mask)
                case For():
                    with self.in_registers(_fixed_in(statement)):
                        self.inner_loop(statement)

    def masked_block(self, block: Block, mask: Lane) -> None:
        with self.under(mask):
            self.block(block)

    def inner_loop(self, loop: For) -> None:
        """The lanes keep in step, so its counter is one number."""
        scalars, values = self.scalars, self.values
        counter = StackVariable(scalars.lanes.literal(0, INDEX))
        if loop.stop is None and values.is_uniform(loop.count):
            count = scalars.of(loop.count)
            with loop_while(scalars.lanes, lambda: counter.get() < count), self.under(self.mask):
                self.step(loop, counter)
            return
        count = values.of(loop.count)
        active = StackVariable(self.mask & (count > 0))
        with loop_while(scalars.lanes, lambda: self.in_some_lane(active.get())), self.under(active.get()):
            self.step(loop, counter)
            going = self.mask & (self.lanes.splat(counter.get()) < count)
            active.set(going if loop.stop is None else going & ~self.registers[loop.stop][0].get())

    def step(self, loop: For, counter: StackVariable) -> None:
        index = self.scalars.known[loop.index] = counter.get()
        self.block(loop.body)
        counter.set(index + 1)
        self.function.burn()

    @contextmanager
    def in_registers(self, accesses: Sequence[Load | Assign]) -> Iterator[None]:
        """A masked store is slow to read back. The checks of these indices may be yet to come."""
        written = {each.variable for each in accesses if each.writes} - self.registers.keys()
        places = {(each.variable, _offset(each)): each.index for each in accesses if each.variable in written}
        masks = {}
        for (variable, offset), index in places.items():
            size = self.values.of(ops.const(variable.size, INDEX))
            masks[index, variable] = self.mask & (self.values.of(index) >= 0) & (self.values.of(index) < size)
            with self.under(masks[index, variable]):
                self.registers.setdefault(variable, {})[offset] = StackVariable(self.read(variable, index))
        yield
        for (variable, offset), index in places.items():
            with self.under(masks[index, variable]):
                self.write(variable, index, self.registers[variable][offset].get())
        for variable in written:
            del self.registers[variable]


def _offset(access: Load | Assign) -> int:
    return LinearSum.of(access.index).constant
