"""The end of a trace: compute what the function returned and wrote, and rebuild it as NumPy would have it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Array, Value
from fusejit.ir.graph import nodes_behind
from fusejit.ops.matmul import Matmul
from fusejit.plans.recording import Slot, Unbound, argument_of, content_of
from fusejit.plans.steps import Deliver, Return
from fusejit.regions.rules import Renamed
from fusejit.tracing.guests import Guest
from fusejit.tracing.layout import copy_order
from fusejit.tracing.lenses import Stretched
from fusejit.tracing.memory import input_of
from fusejit.tracing.operand import Operand
from fusejit.tracing.reals import finished, lenses_of, view_in
from fusejit.tracing.scalars import Number
from fusejit.tracing.storage import Storage, snapshot
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.tree import flatten

# Ops that cannot raise while they run, so that an argument may be overwritten before they are done.
INFALLIBLE = (
    *(ops.Pointwise, ops.View, ops.Update, ops.Reduce, ops.Gather, ops.Scatter),
    *(ops.Const, ops.Iota, ops.Table, Matmul, Renamed),
)


class Ending:
    """Planned from the function's result, before anything of the caller's has changed."""

    def __init__(self, trace: Trace, result: object, deliver: Deliver | None) -> None:
        self.trace = trace
        self.deliver = deliver
        leaves, self.structure = flatten(result)
        distinct = {key: _as_result(leaf) for key, leaf in {id(leaf): leaf for leaf in leaves}.items()}
        self.leaves = [distinct[id(leaf)] for leaf in leaves]
        self.outputs: list[Value] = []
        self.builders: dict[int, Callable[[Sequence[Slot]], Slot]] = {}
        sharers: defaultdict[Storage, list[Tracer]] = defaultdict(list)
        self.guests = {key: leaf for key, leaf in distinct.items() if isinstance(leaf, Guest)}
        parts = {id(part): part for guest in self.guests.values() for part in guest._parts()}
        for leaf in (distinct | parts).values():
            if isinstance(leaf, Tracer):
                sharers[leaf.storage].append(leaf)
        for storage, tracers in sharers.items():
            self._plan(storage, tracers)
        self.written = {self._output(storage.value): storage for storage in trace.memory.written}

    def _output(self, value: Value) -> int:
        self.outputs.append(value)
        return len(self.outputs) - 1

    def _plan(self, storage: Storage, tracers: list[Tracer]) -> None:
        first = tracers[0]
        first._check_current()
        storage.check_is_original()
        is_stretched = any(type(lens) is Stretched for lens in first.lenses)
        is_real = storage.input is not None or storage.made is not None
        if not is_real and len(tracers) == 1 and not is_stretched and first.origin is None:
            order = copy_order(first.shape, first.strides)
            output = self._output(ops.transpose(first.value, order))
            self.builders[id(first)] = lambda slots: finished(first._trace, first, slots[output], order)
            return
        # These share memory with an argument or with one another: take each view of the real array.
        is_needed = not is_real and any(tracer.origin is None for tracer in tracers)
        whole = self._output(storage.value) if is_needed else 0
        for tracer in tracers:
            self.builders[id(tracer)] = self._view_builder(tracer, whole)

    def _view_builder(self, tracer: Tracer, whole: int) -> Callable[[Sequence[Slot]], Slot]:
        if (origin := tracer.origin) is not None:
            return lambda slots: origin
        trace, storage, lenses = self.trace, tracer.storage, lenses_of(tracer)
        memory = storage.made if storage.input is None else storage.input.memory
        return lambda slots: view_in(trace, tracer, memory or slots[whole], lenses)

    def rehearse(self) -> None:
        """Record the last segment without running it."""
        self.trace.evaluator.run(self.outputs, dry=True)

    def run(self) -> object:
        """Compute, write to the arguments, and give the result before `deliver`."""
        try:
            slots = self._compute()
        except Unbound:
            raise refuse("a value from inside a loop body or a branch is used outside it.") from None
        recording = self.trace.recording
        built = {key: build(slots) for key, build in self.builders.items()}
        for key, guest in self.guests.items():
            built[key] = guest._rebuild([built[id(part)] for part in guest._parts()])
        items = [leaf.slot if type(leaf) is Number else built.get(id(leaf), leaf) for leaf in self.leaves]
        recording.steps.append(Return(self.structure, tuple(map(argument_of, items)), self.deliver))
        return self.structure.unflatten(map(content_of, items))

    def _compute(self) -> list[Slot]:
        trace, recording = self.trace, self.trace.recording
        in_place = {
            output: initial
            for output, storage in self.written.items()
            if (initial := input_of(storage).initial) in trace.memory.direct
            and trace.memory.is_alone(storage)
        }
        if in_place and self._cannot_fail():
            trace.evaluator.run([])  # the checks that are due
            slots = recording.run(self.outputs, trace.options, in_place)
        else:
            in_place = {}
            slots = trace.evaluator.run(self.outputs)
        for output, storage in self.written.items():
            if output not in in_place:
                recording.commit()
                recording.call(_write_back, input_of(storage).memory, slots[output])
        return slots

    def _cannot_fail(self) -> bool:
        nodes = nodes_behind(self.outputs, self.trace.recording.computed.__contains__)
        return all(isinstance(node.op, INFALLIBLE) for node in nodes)


def _as_result(leaf: Any) -> object:
    kind = type(leaf)
    if kind is Number:
        leaf._check_current()
    elif kind is np.ndarray:
        return wrap(snapshot(leaf), Kind.ARRAY, copy_order(leaf.shape, leaf.strides))
    elif not isinstance(leaf, Tracer | Guest) and isinstance(leaf, Operand | np.ndarray):
        raise refuse(f"a result of type {kind.__name__} cannot be compiled.")
    return leaf


def _write_back(target: Array, source: Array) -> None:
    target[...] = source
