"""Innermost loops in vector lanes, where LLVM would not get there: costly functions, tapes, stencils."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Protocol

from fusejit import ops
from fusejit.backends.cpu.control import StackVariable, least, loop_while
from fusejit.backends.cpu.loop_values import Values
from fusejit.ir import DType, Value
from fusejit.ir.graph import nodes_behind
from fusejit.lanes.language import BOOL, Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, to_memory
from fusejit.nests.ranges import LinearSum
from fusejit.nests.routine import leaves_of
from fusejit.nests.scalars import added_terms
from fusejit.nests.statements import (
    Assert,
    Assign,
    For,
    Load,
    Pop,
    Push,
    Statement,
    Tape,
    Variable,
    value_graph,
)
from fusejit.ops.pointwise import TRANSCENDENTAL
from fusejit.ops.sources import INDEX

FEWEST_STEPS = 8


class Surrounding(Protocol):
    """The function that the loop is part of."""

    values: Values

    def address(self, variable: Variable, index: Lane) -> str: ...
    def move_top(self, tape: Tape, words: Lane) -> str: ...
    def fail_if(self, condition: Lane, status: Lane | None) -> None: ...


class Accesses:
    """How the steps of a straight loop touch memory."""

    def __init__(self, loop: For) -> None:
        self.loop, self.graph = loop, value_graph(loop.body)
        self.own = {loop.index, *self.graph.inputs}
        self.readers = Counter(
            [x for node in self.graph.nodes for x in node.inputs]
            + [x for each in loop.body for x in each.operands]
        )
        self.by_variable: dict[Variable, list[Load | Assign]] = {}
        for each in loop.body:
            if isinstance(each, Load | Assign):
                self.by_variable.setdefault(each.variable, []).append(each)

    def stride(self, index: Value) -> int | None:
        terms = LinearSum.of(index).terms
        others = leaves_of([x for x in terms if x is not self.loop.index])
        return terms.get(self.loop.index, 0) if self.own.isdisjoint(others) else None

    def only_adds(self, accesses: Sequence[Load | Assign]) -> bool:
        """Whether each access is half of a `+=`, which may come in any order."""
        return len(accesses) % 2 == 0 and all(
            isinstance(load, Load) and isinstance(store, Assign) and load.index is store.index
            and self.stride(load.index) is not None and self.term(load, store) is not None
            for load, store in zip(accesses[::2], accesses[1::2], strict=True)
        )  # fmt: skip

    def term(self, load: Load, store: Assign) -> list[Value] | None:
        first, terms = added_terms(store.value, self.readers)
        return terms if first is load.result and terms else None

    def keeps_apart(self, accesses: Sequence[Load | Assign]) -> bool:
        first = LinearSum.of(accesses[0].index)
        return bool(self.stride(accesses[0].index)) and all(
            LinearSum.of(each.index) == first for each in accesses
        )

    def suit_lanes(self) -> bool:
        body = self.loop.body
        if not all(isinstance(each, Load | Assign | Assert | Push | Pop) for each in body):
            return False
        tapes = [each.tape for each in body if isinstance(each, Push | Pop)]
        written = [x for x in self.by_variable.values() if any(isinstance(each, Assign) for each in x)]
        sums = [accesses for accesses in written if not self.keeps_apart(accesses)]
        if len(set(tapes)) < len(tapes) or not all(map(self.only_adds, sums)):
            return False
        is_costly = any(
            ops.is_float(node.output.dtype) and not self.own.isdisjoint(leaves_of(node.inputs))
            for node in self.graph.nodes
            if isinstance(node.op, ops.Pointwise) and node.op.cost >= TRANSCENDENTAL
        )
        is_dense = all(self.stride(x.index) in (-1, 0, 1) for each in self.by_variable.values() for x in each)
        return is_costly or (is_dense and (bool(tapes) or any(len(accesses) > 2 for accesses in sums)))


class WideValues(Values):
    """Values from before the loop are the same in every lane."""

    def __init__(self, outer: Values, width: int) -> None:
        super().__init__(outer.lanes.resized(width), outer.numbers, outer.fastmath)
        self.outer = outer

    def constant(self, op: ops.Const) -> Lane:
        return self.lanes.splat(self.outer.constant(op))

    def admit(self, values: Sequence[Value]) -> None:
        known = self.outer.known
        read = [x for node in nodes_behind(values, known.__contains__) for x in node.inputs]
        self.known.update(
            {x: self.lanes.splat(known[x]) for x in dict.fromkeys([*values, *read]) if x in known}
        )


class LaneLoop:
    def __init__(self, function: Surrounding, accesses: Accesses) -> None:
        self.function, self.accesses, self.loop = function, accesses, accesses.loop
        self.scalars = function.values
        self.width = self.scalars.lanes.target.vector_bytes // 8
        self.values = WideValues(self.scalars, self.width)
        self.lanes = self.values.lanes
        self.mask: Lane | None = None
        self.totals: dict[Assign, StackVariable] = {}  # of the sums into one element
        self.terms: dict[Statement, list[Value]] = {}
        for own in accesses.by_variable.values():
            for load, store in zip(own[::2], own[1::2], strict=False):
                if isinstance(load, Load) and isinstance(store, Assign) and accesses.stride(store.index) == 0:
                    self.terms[load], self.terms[store] = [], accesses.term(load, store) or []
                    self.totals[store] = StackVariable(self.lanes.literal(-0.0, store.variable.dtype))

    @staticmethod
    def of(function: Surrounding, loop: For) -> LaneLoop | None:
        if loop.stop is not None or loop.trips < FEWEST_STEPS:
            return None
        return LaneLoop(function, accesses) if (accesses := Accesses(loop)).suit_lanes() else None

    def emit(self, start: Lane, stop: Lane) -> None:
        scalars, lanes, loop = self.scalars, self.lanes, self.loop
        self.values.admit(self.accesses.graph.outputs)
        counter = StackVariable(start)

        def has_steps(reach: int) -> Lane:
            return counter.get() + reach < stop

        # With mask registers one body serves for the last steps too. Without them masked memory is slow.
        for is_masked in (True,) if lanes.target.has_avx512 else (False, True):
            goes_on = functools.partial(has_steps, 0 if is_masked else self.width - 1)
            with (
                loop_while(scalars.lanes, goes_on),
                scalars.scope(),
                self.values.scope(),
            ):
                first = scalars.known[loop.index] = counter.get()
                index = self.values.known[loop.index] = lanes.splat(first) + lanes.counting(INDEX)
                self.mask = index < lanes.splat(stop) if is_masked else None
                self.active = least(stop - first, first.like(self.width))
                for statement in loop.body:
                    self.statement(statement)
                counter.set(first + self.width)
        for store, variable in self.totals.items():
            self.add_up(store, variable.get(), start < stop)

    def add_up(self, store: Assign, total: Lane, has_run: Lane) -> None:
        while (lanes := total.emitter).width > 1:  # type: ignore[attr-defined]
            total = Lane.__add__(*lanes.halves(total))  # type: ignore[attr-defined]
        scalars = self.scalars.lanes
        at = self.function.address(store.variable, self.scalars.of(store.index))
        scalars.store(
            at, scalars.load(at, total.dtype, has_run) + Lane(scalars, total.dtype, total.text), has_run
        )

    def statement(self, statement: Statement) -> None:
        values, lanes = self.values, self.lanes
        match statement:
            case Assign() if statement in self.totals:
                total = self.totals[statement]
                for term in map(values.of, self.terms[statement]):
                    total.set(total.get() + (term if self.mask is None else self.mask.select(term, -0.0)))
            case Load(result, variable, index) if statement not in self.terms:
                raw = self.load(*self.place(variable, index), memory_dtype(variable.dtype))
                values.known[result] = from_memory(raw, variable.dtype)
            case Assign(variable, index, value):
                self.store(*self.place(variable, index), to_memory(values.of(value), variable.dtype))
            case Assert(ok, status):
                failing = ~values.of(ok) if self.mask is None else ~values.of(ok) & self.mask
                scalars = self.scalars.lanes
                self.function.fail_if(Lane(scalars, BOOL, lanes.any(failing)), scalars.literal(status, INDEX))
            case Push(tape, pushed):
                words = self.active * len(pushed)
                start = self.scalars.lanes.advance(self.function.move_top(tape, words), INDEX, -words)
                for k, x in enumerate(pushed):
                    raw = to_memory(values.of(x), x.dtype)
                    self.store(lanes.advance(start, INDEX, k), len(pushed) * 8 // raw.dtype.itemsize, raw)
            case Pop(tape, popped):
                words = self.active * len(popped)
                end = self.scalars.lanes.advance(self.function.move_top(tape, -words), INDEX, words)
                for k, x in enumerate(popped):
                    dtype, at = memory_dtype(x.dtype), lanes.advance(end, INDEX, k - len(popped))
                    values.known[x] = from_memory(
                        self.load(at, -len(popped) * 8 // dtype.itemsize, dtype), x.dtype
                    )

    def place(self, variable: Variable, index: Value) -> tuple[str, int | Lane]:
        """The first lane's address and the stride, or else the variable's and each lane's index."""
        if (stride := self.accesses.stride(index)) is None:
            return self.function.address(variable, self.scalars.lanes.literal(0, INDEX)), self.values.of(
                index
            )
        return self.function.address(variable, self.scalars.of(index)), stride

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
