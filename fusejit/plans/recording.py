"""Running host steps while writing them down, so that the first call needs no second pass."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, WeakSet

from fusejit import ops
from fusejit.compiler.program import Options, Strides
from fusejit.ir import Graph, Source, Value, inline
from fusejit.ir.affine import row_major_strides
from fusejit.ir.graph import nodes_behind
from fusejit.plans.journal import Journal
from fusejit.plans.savings import saving_of
from fusejit.plans.steps import (
    Argument,
    Call,
    Commit,
    Constant,
    Expect,
    Fetch,
    HostCall,
    Run,
    Segment,
    Step,
    constant,
)

T = TypeVar("T")

# Larger concrete arrays are passed in, so that a fresh random draw reuses the last call's program.
LARGEST_TABLE = 1024


class Slot:
    """A variable of the plan, with what it holds in this call."""

    __slots__ = ("__weakref__", "content", "number")

    def __init__(self, number: int, content: Any) -> None:
        self.number = number
        self.content = content


class Unbound(Exception):
    """The value depends on a placeholder that stands for no array of this call."""


def argument_of(item: object) -> Argument:
    return item.number if type(item) is Slot else item if type(item) is Constant else constant(item)


def content_of(item: object) -> Any:
    return item.content if type(item) is Slot else item.value if type(item) is Constant else item


class Recording:
    def __init__(self, journal: Journal) -> None:
        self.journal = journal
        self.steps: list[Step] = []
        self.computed: WeakKeyDictionary[Value, tuple[Slot, Strides]] = WeakKeyDictionary()
        self.has_written = False
        self.saving = 0  # of the kernels so far, against NumPy
        self._numbers = itertools.count()
        self._slots: WeakSet[Slot] = WeakSet()

    def slot(self, content: object) -> Slot:
        slot = Slot(next(self._numbers), content)
        self._slots.add(slot)
        return slot

    def call(self, function: Callable[..., object], *items: object) -> Slot:
        """Each item is a slot or a constant. `function` must be the same object in every trace."""
        result = self.slot(function(*map(content_of, items)))
        self.steps.append(Call(result.number, function, tuple(map(argument_of, items))))
        return result

    def host_call(
        self,
        function: Callable[..., object],
        items: Sequence[object],
        name: str,
        source: Source | None,
        is_effect: bool,
    ) -> Slot:
        contents = map(content_of, items)
        result = self.slot(self.journal.perform(function, *contents) if is_effect else function(*contents))
        self.steps.append(
            HostCall(result.number, function, tuple(map(argument_of, items)), name, source, is_effect)
        )
        return result

    def fetch(self, content: object, position: int) -> Slot:
        result = self.slot(content)
        self.steps.append(Fetch(result.number, position))
        return result

    def expect(self, slot: Slot) -> Any:
        self.steps.append(Expect(slot.number, slot.content))
        return slot.content

    def guard(self, function: Callable[..., T], *items: object) -> T:
        """The function's result, which the rest of the trace may rely on."""
        outcome: T = self.expect(self.call(function, *items))
        return outcome

    def commit(self) -> None:
        """The caller's arrays are about to change: from here on, the call cannot be made again."""
        if not self.has_written:
            self.steps.append(Commit())
            self.has_written = True

    def bind(self, slot: Slot, strides: Strides) -> Value:
        """A placeholder for the array in `slot`."""
        value = Value(slot.content.shape, slot.content.dtype)
        self.computed[value] = slot, strides
        return value

    def run(
        self,
        outputs: Sequence[Value],
        options: Options,
        overwrite: Mapping[int, Value] | None = None,
        *,
        dry: bool = False,
    ) -> list[Slot]:
        """Compute `outputs` as new arrays, or into the inputs named by `overwrite`. `dry` only records."""
        overwrite = overwrite or {}

        def is_input(value: Value) -> bool:
            is_large = isinstance(value.op, ops.Table) and value.size > LARGEST_TABLE
            return value.node is None or value in self.computed or (is_large and not options.on_device)

        read = [value for node in nodes_behind(outputs, is_input) for value in node.inputs]
        inputs = [value for value in dict.fromkeys([*read, *outputs, *overwrite.values()]) if is_input(value)]
        # In the order of their making, which is the same in every trace.
        inputs.sort(key=lambda value: value.serial)
        graph = Graph(inputs, outputs)
        # A gradient holds a copy of each table. As two inputs, all that reads them would be computed twice.
        firsts: dict[Any, Value] = {}
        shared = [firsts.setdefault(v.op if isinstance(v.op, ops.Table) else v, v) for v in inputs]
        inputs = list(firsts.values())
        placeholders = {value: value.placeholder() for value in inputs}
        graph = Graph(placeholders.values(), inline(graph, [placeholders[value] for value in shared]))
        sources = [self._source(value) for value in inputs]
        targets = {output: inputs.index(value) for output, value in overwrite.items()}
        segment = Segment(graph, [s for _, s in sources], options, targets)
        self.saving += saving_of(graph)
        arrays: Sequence[Any] = [None] * len(outputs)
        if not dry:
            program = segment.program
            if overwrite:
                self.commit()
            run = partial(self.journal.running, program.run) if segment.has_effects else program.run
            arrays = run(*[content_of(source) for source, _ in sources])
        results = [self.slot(array) for array in arrays]
        arguments = tuple(argument_of(source) for source, _ in sources)
        self.steps.append(Run(tuple(slot.number for slot in results), segment, arguments))
        return results

    def _source(self, value: Value) -> tuple[Slot | Constant, Strides]:
        if value in self.computed:
            return self.computed[value]
        if isinstance(value.op, ops.Table):
            return Constant(value.op.array, value.op.identity), row_major_strides(value.shape)
        raise Unbound

    def forget(self) -> None:
        """No plan will be made of the steps so far."""
        self.steps.clear()
        self.journal.forget()

    def release(self) -> None:
        """Let go of this call's arrays now, though a stand-in may have escaped."""
        for slot in list(self._slots):
            slot.content = None
