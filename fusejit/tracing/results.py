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
from fusejit.ops.views import inverse
from fusejit.plans.recording import Slot, Unbound, argument_of, content_of
from fusejit.plans.steps import Constant, Return
from fusejit.tracing.guests import Guest
from fusejit.tracing.inputs import Input, transposed
from fusejit.tracing.layout import Order, copy_order, is_identity
from fusejit.tracing.lenses import Picked, Stretched, view_of
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import Number
from fusejit.tracing.scopes import Parameter
from fusejit.tracing.storage import Storage, snapshot
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import TEXT_MARK, Kind, Tracer, wrap
from fusejit.tree import flatten

# Ops that cannot raise while they run, so that an argument may be overwritten before they are done.
INFALLIBLE = (
    *(ops.Pointwise, ops.View, ops.Update, ops.Reduce, ops.Gather, ops.Scatter),
    *(ops.Const, ops.Iota, ops.Table, Matmul, Parameter),
)


class Ending:
    """Planned from the function's result, before anything of the caller's has changed."""

    def __init__(self, trace: Trace, result: Any, deliver: Callable[[Any], Any] | None) -> None:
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
        self.written = {self._output(each.tracer.storage.value): each for each in trace.inputs.written}

    def _output(self, value: Value) -> int:
        self.outputs.append(value)
        return len(self.outputs) - 1

    def _plan(self, storage: Storage, tracers: list[Tracer]) -> None:
        storage.check_current()
        first, source = tracers[0], storage.input
        is_stretched = any(type(lens) is Stretched for lens in first.lenses)
        if source is None and len(tracers) == 1 and not is_stretched:
            order = copy_order(first.shape, first.strides)
            output = self._output(ops.transpose(first.value, order))
            self.builders[id(first)] = lambda slots: self._fresh(first, slots[output], order)
            return
        # These share memory with an argument or with one another: take each view of the real array.
        whole = None if source is not None else self._output(storage.value)
        for tracer in tracers:
            self.builders[id(tracer)] = self._view_builder(tracer, source, whole)

    def _fresh(self, tracer: Tracer, slot: Slot, order: Order) -> Slot:
        call = self.trace.recording.call
        if tracer.kind is Kind.PYTHON:
            return call(as_python, slot)
        if tracer.kind is Kind.SCALAR:
            return slot if self.trace.on_device else call(as_scalar, slot)
        slot = slot if is_identity(order) else call(transposed, slot, inverse(order))
        return call(_read_only, slot) if tracer.frozen and not self.trace.on_device else slot

    def _view_builder(
        self, tracer: Tracer, source: Input | None, whole: int | None
    ) -> Callable[[Sequence[Slot]], Slot]:
        if source is not None and tracer is source.tracer:
            return lambda slots: source.original
        lenses = tuple(lens.settled() if type(lens) is Picked else lens for lens in tracer.lenses)

        def build(slots: Sequence[Slot]) -> Slot:
            memory = source.memory if source is not None else slots[whole or 0]
            view = self.trace.recording.call(view_of, memory, Constant(lenses, lenses))
            return self._fresh(tracer, view, ())

        return build

    def rehearse(self) -> None:
        """Record the last segment without running it."""
        self.trace.run(self.outputs, dry=True)

    def run(self) -> Any:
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
            output: each.initial
            for output, each in self.written.items()
            if each.is_direct and trace.inputs.is_alone(each)
        }
        if in_place and self._cannot_fail():
            trace.run([])  # the checks that are due
            slots = recording.run(self.outputs, trace.options, in_place)
        else:
            in_place = {}
            slots = trace.run(self.outputs)
        for output, each in self.written.items():
            if output not in in_place:
                recording.commit()
                recording.call(_write_back, each.memory, slots[output])
        return slots

    def _cannot_fail(self) -> bool:
        nodes = nodes_behind(self.outputs, self.trace.recording.computed.__contains__)
        return all(isinstance(node.op, INFALLIBLE) for node in nodes)


def _as_result(leaf: Any) -> Any:
    kind = type(leaf)
    if kind is Number:
        leaf.check_current()
    elif kind is np.ndarray:
        return wrap(snapshot(leaf), Kind.ARRAY, copy_order(leaf.shape, leaf.strides))
    elif kind is str and TEXT_MARK in leaf:
        raise refuse("the function returns the text of a traced array, whose contents are not known.")
    elif not isinstance(leaf, Tracer | Guest) and isinstance(leaf, Operand | np.ndarray):
        raise refuse(f"a result of type {kind.__name__} cannot be compiled.")
    return leaf


def as_scalar(array: Array) -> Any:
    return array[()]


def as_python(array: Array) -> Any:
    return array.item()


def _read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _write_back(target: Array, source: Array) -> None:
    target[...] = source
