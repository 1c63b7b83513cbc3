"""How a backward pass gets the forward pass's values: by computing them again, or from a tape.

A block's values go on the tape at its end. Memory that is read far more often than it is written is instead
taken back, write by write, and read again: a Cholesky factorisation then keeps n^2 numbers and not n^3.
"""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Sequence

from fusejit.ir import Value
from fusejit.ir.graph import nodes_behind
from fusejit.nests.reverse import Adjoints, counting_trips
from fusejit.nests.routine import Places, leaves_of, substituted
from fusejit.nests.statements import (
    Assign,
    Block,
    For,
    GraphCall,
    Load,
    Pop,
    Push,
    Statement,
    Swap,
    Tape,
    Variable,
    expanded,
    renamed,
    walk,
)

READS_PER_UNDONE_WRITE = 6


class Taping:
    """Run `forward`, seed `adjoints` of the `kept` variables, and then run `backward`."""

    def __init__(self, body: Block, sources: Sequence[Variable], kept: Sequence[Variable]) -> None:
        self.trips: dict[Value, Value] = {}  # by the index of a loop that may stop early
        self.forward = expanded(body, self._counted)
        self.places = Places(self.forward)
        self._adjoints = adjoints = Adjoints(self.forward, sources, kept)
        self.adjoints = adjoints.variables
        self.restored: set[Variable] = set()
        self.written = self._last_writes()
        backward = adjoints.build(self.forward, {})
        self.restored = self._worth_undoing(backward)
        if self.restored:
            backward = adjoints.build(self.forward, self._with_undo_log())
            self.places = Places(self.forward)
            self.written = self._last_writes()
        self.tape = Tape()
        self.names: dict[Value, Value] = {}
        self.homes: dict[
            Value, tuple[int, Block]
        ] = {}  # the innermost block that each depends on, and its depth
        self.needs: dict[int, dict[Value, None]] = {}
        self._find_homes(self.forward, 0)
        for loop, twin in adjoints.loops.items():
            twin.count = self.trips.get(loop.index, loop.count)
        own: set[Value] = set()
        for statement in walk(backward):
            own.update(statement.results)
            self._find_needs(statement.operands, own)
        self.reloads: list[tuple[Load, Load]] = []
        self.indices: list[tuple[Value, Value]] = []
        self._arrange(self.forward, None)
        for index, backwards in reversed(self.indices):
            self.names[index] = substituted(backwards, self.names)
        self.backward = renamed(backward, functools.partial(substituted, names=self.names))

    def twin_index(self, loop: For) -> Value:
        """That of the loop which undoes this one."""
        return self._adjoints.loops[loop].index

    def _counted(self, statement: Statement) -> list[Statement]:
        statements, trips = counting_trips(statement)
        if trips is not None:
            self.trips[statement.results[0]] = trips
        return statements

    def _weight(self, statement: Statement) -> int:
        return math.prod(loop.trips for loop in self.places.loops_around(statement))

    def _span(self, statement: Statement) -> range:
        """The numbers of the statements that may run both before and after it."""
        outermost = [*self.places.loops_around(statement), statement][0]
        first = self.places.number[outermost]
        return range(first, first + sum(1 for _ in walk([outermost])))

    def _last_writes(self) -> dict[Variable | Tape, int]:
        return {x: k for each, k in self.places.number.items() for x in each.writes}

    def _is_final(self, statement: Statement, variable: Variable) -> bool:
        """Whether the variable holds, when the forward pass ends, what it held at this statement."""
        outermost = [*self.places.loops_around(statement), statement][0]
        return self.written.get(variable, -1) < self.places.number[outermost]

    def _lasts_through_its_block(self, load: Load) -> bool:
        block = self.places.block_of[load]
        return not any(load.variable in each.writes for each in walk(block[block.index(load) :]))

    def _worth_undoing(self, backward: Block) -> set[Variable]:
        places, statements = self.places, list(walk(backward))
        balance: Counter[Variable] = Counter()
        for leaf in leaves_of([x for each in statements for x in each.operands]):
            load = places.maker.get(leaf)
            if isinstance(load, Load) and not self._is_final(load, load.variable):
                balance[load.variable] += self._weight(load) * self._lasts_through_its_block(load)
        chosen = {
            variable
            for variable, reads in balance.items()
            if (writers := [each for each in places.users[variable] if variable in each.writes])
            and all(isinstance(each, Assign) for each in writers)
            and reads > READS_PER_UNDONE_WRITE * sum(map(self._weight, writers))
        }
        given = {x for each in statements if isinstance(each, GraphCall) for x in each.inputs}
        return chosen | {x for x in given if x in self.written}

    def _with_undo_log(self) -> dict[Statement, Statement]:
        undone: dict[Statement, Statement] = {}
        for variable in self.restored:
            users = self.places.users[variable]
            first_read = min((self._span(each).start for each in users if variable in each.reads), default=0)
            for each in users:
                assert not isinstance(each, Swap)
                if isinstance(each, Assign) and self._span(each).stop > first_read:
                    old, block = Value((), variable.dtype), self.places.block_of[each]
                    block.insert(block.index(each), Load(old, variable, each.index))
                    undone[each] = Assign(variable, each.index, old)
        return undone

    def _find_homes(self, block: Block, depth: int) -> None:
        for statement in block:
            for inner in statement.blocks:
                self._find_homes(inner, depth + 1)
            home = (depth + 1, statement.body) if isinstance(statement, For) else (depth, block)
            self.homes.update(dict.fromkeys(statement.results, home))

    def _home(self, value: Value) -> Block:
        for node in nodes_behind([value], self.homes.__contains__):
            home = max([(0, self.forward), *[self.homes[x] for x in node.inputs]], key=lambda pair: pair[0])
            self.homes.update(dict.fromkeys(node.outputs, home))
        return self.homes[value][1]

    def _need(self, value: Value) -> None:
        self.needs.setdefault(id(self._home(value)), {})[value] = None

    def _find_needs(self, values: Sequence[Value], own: set[Value]) -> None:
        """`own` are the values that depend on the backward pass."""
        nodes = nodes_behind(values, lambda x: x in own or x in self.homes)
        for node in nodes:
            if not own.isdisjoint(node.inputs):
                own.update(node.outputs)
        for value in (*values, *[x for node in nodes if node.outputs[0] in own for x in node.inputs]):
            if value not in own:
                self._need(value)

    def _can_reload(self, leaf: Value) -> bool:
        load = self.places.maker[leaf]
        if not isinstance(load, Load):
            return isinstance(load, For)
        is_restored = load.variable in self.restored and self._lasts_through_its_block(load)
        return is_restored or self._is_final(load, load.variable)

    def _behind(self, values: Sequence[Value], block: Block, taped: Sequence[Value] = ()) -> list[Value]:
        """All that it takes to compute `values` again, as far back as the block's start."""
        found: dict[Value, None] = {}
        pending, boundary = list(values), set(taped)
        while pending:
            if (value := pending.pop()) not in found:
                found[value] = None
                if value not in boundary and self._home(value) is block:
                    is_reloaded = value.node is None and self._can_reload(value)
                    maker = self.places.maker[value] if is_reloaded else None
                    pending += maker.operands if isinstance(maker, Load) else value.operands
        return list(found)

    def _arrange(self, block: Block, loop: For | None) -> None:
        for statement in block:
            for inner in statement.blocks:
                self._arrange(inner, statement if isinstance(statement, For) else None)
        if block is self.forward:  # its values are still there
            return
        needs, twin = list(self.needs.get(id(block), ())), self._adjoints.twins[id(block)]

        def lost(values: Sequence[Value]) -> list[Value]:
            leaves = [x for x in self._behind(values, block) if x.node is None and self._home(x) is block]
            return [x for x in leaves if not self._can_reload(x)]

        taped = lost(needs)
        if len(needs) < 4 * len(taped):
            taped = min(taped, [value for value in needs if lost([value])], key=len)
        self.names.update({value: value.placeholder() for value in taped})
        start: Block = [Pop(self.tape, tuple(taped))] * bool(taped)
        behind = [value for value in self._behind(needs, block, taped) if value not in self.names]
        for value in behind:
            if self._home(value) is not block:
                self._need(value)
        reloaded = {self.places.maker[x] for x in behind if x.node is None and self._home(x) is block}
        for load in block:
            if isinstance(load, Load) and load in reloaded:
                self.names[load.result] = load.result.placeholder()
                start.append(load)
        twin[:0] = start
        block += [Push(self.tape, tuple(taped))] * bool(taped)
        if loop is not None:
            backwards = self._adjoints.loops[loop]
            is_free = loop.is_unordered and not any(isinstance(each, Pop | Push) for each in walk(twin))
            is_free = is_free and not any(each in self._adjoints.undone for each in walk(block))
            index = backwards.index if is_free else backwards.count - 1 - backwards.index
            self.indices.append((loop.index, index))
