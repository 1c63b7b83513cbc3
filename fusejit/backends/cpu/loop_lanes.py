"""Innermost loops in vector lanes, where LLVM would not get there: costly functions, tapes, stencils."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence

from fusejit import ops
from fusejit.backends.cpu.control import StackVariable, least, loop_while
from fusejit.backends.cpu.loop_wide import Surrounding, WideLoop, is_costly, stride_along
from fusejit.ir import Value
from fusejit.lanes import apply_function
from fusejit.lanes.language import Lane
from fusejit.lowering.arithmetic import from_memory, memory_dtype, to_memory
from fusejit.nests.ranges import LinearSum
from fusejit.nests.scalars import added_terms
from fusejit.nests.statements import (
    Assert,
    Assign,
    For,
    Load,
    Pop,
    Push,
    Statement,
    Variable,
    value_graph,
)
from fusejit.ops.reductions import EXTREMA
from fusejit.ops.sources import INDEX

FEWEST_STEPS = 8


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
        return stride_along(self.loop.index, index, self.own)

    def only_adds(self, accesses: Sequence[Load | Assign]) -> bool:
        """Whether each access is half of a `+=` or of an array's extremum, which may come in any order."""
        return len(accesses) % 2 == 0 and all(
            isinstance(load, Load) and isinstance(store, Assign) and load.index is store.index
            and self.stride(load.index) is not None and self.term(load, store) is not None
            for load, store in zip(accesses[::2], accesses[1::2], strict=True)
        )  # fmt: skip

    def term(self, load: Load, store: Assign) -> list[Value] | None:
        first, terms = added_terms(store.value, self.readers)
        if self.is_extremum(store) and self.readers[store.value] == self.readers[load.result] == 1:
            first, *terms = store.value.operands
        return terms if first is load.result and terms else None

    def is_extremum(self, store: Load | Assign) -> bool:
        if not (isinstance(store, Assign) and self.loop.is_unordered and ops.is_float(store.value.dtype)):
            return False
        return self.stride(store.index) == 0 and (op := store.value.op) is not None and op.name in EXTREMA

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
        is_dense = all(self.stride(x.index) in (-1, 0, 1) for each in self.by_variable.values() for x in each)
        is_beyond_llvm = bool(tapes) or any(len(own) > 2 or self.is_extremum(own[-1]) for own in sums)
        return is_costly(self.graph, self.own) or (is_dense and is_beyond_llvm)


class LaneLoop(WideLoop):
    def __init__(self, function: Surrounding, accesses: Accesses) -> None:
        super().__init__(function, accesses.loop, accesses.own)
        self.accesses = accesses
        self.totals: dict[Assign, StackVariable] = {}  # of the sums into one element
        self.terms: dict[Statement, list[Value]] = {}
        for own in accesses.by_variable.values():
            for load, store in zip(own[::2], own[1::2], strict=False):
                if isinstance(load, Load) and isinstance(store, Assign) and accesses.stride(store.index) == 0:
                    self.terms[load], self.terms[store] = [], accesses.term(load, store) or []
                    self.totals[store] = StackVariable(self.neutral(store))

    @staticmethod
    def of(function: Surrounding, loop: For) -> LaneLoop | None:
        if loop.stop is not None or loop.trips < FEWEST_STEPS:
            return None
        return LaneLoop(function, accesses) if (accesses := Accesses(loop)).suit_lanes() else None

    def neutral(self, store: Assign) -> Lane:
        kind, dtype = self.kind(store), store.variable.dtype
        return self.lanes.literal(-0.0 if kind == "add" else ops.neutral_element(kind, dtype), dtype)

    def kind(self, store: Assign) -> str:
        return store.value.op.name if store.value.op and self.accesses.is_extremum(store) else "add"

    def emit(self, start: Lane, stop: Lane) -> None:
        scalars, lanes, loop = self.scalars, self.lanes, self.loop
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
            total = apply_function(self.kind(store), lanes.halves(total))  # type: ignore[attr-defined]
        scalars = self.scalars.lanes
        at = self.address(store.variable, store.index)
        both = scalars.load(at, total.dtype, has_run), Lane(scalars, total.dtype, total.text)
        scalars.store(at, apply_function(self.kind(store), both), has_run)

    def statement(self, statement: Statement) -> None:
        values, lanes = self.values, self.lanes
        match statement:
            case Assign() if statement in self.totals:
                total = self.totals[statement]
                for term in map(values.of, self.terms[statement]):
                    counted = term if self.mask is None else self.mask.select(term, self.neutral(statement))
                    total.set(apply_function(self.kind(statement), [total.get(), counted]))
            case Load(result, variable, index) if statement not in self.terms:
                values.known[result] = self.read(variable, index)
            case Assign(variable, index, value):
                self.write(variable, index, values.of(value))
            case Assert(ok, status):
                self.check(ok, status)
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
