"""The real arrays and numbers that stand-ins stand for, in the middle of a trace."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from fusejit import ops, tree
from fusejit.errors import TraceError
from fusejit.ir import Array
from fusejit.ops.views import inverse
from fusejit.plans.recording import Slot, content_of
from fusejit.plans.steps import Constant, as_scalar
from fusejit.tracing.guests import Guest, is_guest_array
from fusejit.tracing.inputs import transposed
from fusejit.tracing.layout import Order, copy_order, is_identity
from fusejit.tracing.lenses import Picked, view_of
from fusejit.tracing.memory import input_of
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Trace
from fusejit.tracing.tracer import Kind, Tracer

T = TypeVar("T")


def finished(trace: Trace, tracer: Tracer, slot: Slot, order: Order) -> Slot:
    """What NumPy would have for `tracer`, from its elements with the axes in `order`."""
    call = trace.recording.call
    if tracer.kind is Kind.PYTHON:
        return call(_as_python, slot)
    if tracer.kind is Kind.SCALAR:
        return slot if trace.on_device else call(as_scalar, slot)
    slot = slot if is_identity(order) else call(transposed, slot, inverse(order))
    slot = call(_swapped, slot) if tracer.is_swapped else slot
    return call(read_only, slot) if tracer.frozen and not trace.on_device else slot


def lenses_of(tracer: Tracer) -> Constant:
    lenses = tuple(lens.settled() if type(lens) is Picked else lens for lens in tracer.lenses)
    return Constant(lenses, lenses)


def view_in(trace: Trace, tracer: Tracer, memory: Slot, lenses: Constant) -> Slot:
    """`tracer`, given the real memory of its storage."""
    return finished(trace, tracer, trace.recording.call(view_of, memory, lenses), ())


def constant_array(array: Array) -> Constant:
    copy = array.copy(order="K")
    return Constant(copy, (copy.dtype, copy.shape, copy.strides, hashlib.sha256(copy.tobytes()).digest()))


def to_read(trace: Trace, operands: Sequence[Operand]) -> list[Slot | Constant]:
    """Each operand as it is now, in every call. The arrays must not be written to."""
    tracers = [tracer for operand in operands for tracer in _tracers_in(operand)]
    found: dict[int, Slot | Constant] = {}
    orders: dict[int, tuple[Tracer, Order]] = {}
    for tracer in tracers:
        source = tracer.storage.input
        if (concrete := tracer.concrete) is not None:
            found[id(tracer)] = trace.recording.call(read_only, constant_array(concrete))
        elif source is None or tracer.storage.value is not source.initial or tracer.is_picked:
            orders[id(tracer)] = tracer, copy_order(tracer.shape, tracer.strides)
        else:
            found[id(tracer)] = tracer.origin or view_in(trace, tracer, source.memory, lenses_of(tracer))
    values = [ops.transpose(tracer.value, order) for tracer, order in orders.values()]
    for (tracer, order), slot in zip(orders.values(), trace.evaluator.evaluate(values), strict=True):
        found[id(tracer)] = finished(trace, tracer, slot, order)

    def rebuilt(operand: Operand) -> Slot | Constant:
        if isinstance(operand, Guest):
            return operand._rebuild([found[id(part)] for part in operand._parts()])  # type: ignore[misc]
        return operand.slot if type(operand) is Number else found[id(operand)]

    return list(map(rebuilt, operands))


def _tracers_in(operand: Operand) -> Sequence[Tracer]:
    operand._check_current()
    return (
        operand._parts() if isinstance(operand, Guest) else [operand] if isinstance(operand, Tracer) else []
    )


def to_keep(trace: Trace, operands: Sequence[Operand]) -> list[object]:
    """The real objects, for code that may keep them and write to them. A stand-in has one for good."""
    if not trace.is_eager and any(map(is_guest_array, operands)):
        raise TraceError("another library's array is handed to code that cannot be compiled.")
    new = [tracer for operand in operands for tracer in _tracers_in(operand) if tracer.origin is None]
    storages = [tracer.storage for tracer in new]
    unknown = [storage.value for storage in storages if storage.input is None and storage.concrete is None]
    if unknown:
        trace.evaluator.evaluate(unknown, with_held=not trace.scopes.open)
    for tracer in new:
        if tracer.origin is None:
            tracer.origin = _own_object(trace, tracer)
            if tracer.kind is Kind.ARRAY:
                trace.identities.stand_ins[id(tracer.origin.content)] = tracer
    return [content_of(_origin(operand)) for operand in operands]


def _own_object(trace: Trace, tracer: Tracer) -> Slot:
    storage, lenses = tracer.storage, lenses_of(tracer)
    if storage.concrete is not None and (trace.on_device or trace.is_eager):
        memory = trace.recording.slot(storage.concrete if trace.is_eager else storage.lend(storage.concrete))
    elif tracer.kind is not Kind.ARRAY and storage.concrete is None and storage.input is None:
        memory = trace.recording.computed[storage.value][0]
    else:
        trace.memory.share(storage)
        memory = input_of(storage).memory
    return view_in(trace, tracer, memory, lenses)


def _origin(operand: Operand) -> Slot | None:
    if isinstance(operand, Guest):
        if operand._origin is None:
            parts = [slot for part in operand._parts() if (slot := part.origin) is not None]
            vars(operand)["_origin"] = operand._rebuild(parts)
        return operand._origin
    assert isinstance(operand, Number | Tracer)
    return operand.slot if isinstance(operand, Number) else operand.origin


def can_go_eager(trace: Trace) -> bool:
    """Before it has committed itself, a trace is better dropped."""
    is_outermost = all(trace.session and stretch is trace.session.stretch for stretch in trace.scopes.open)
    return trace.may_go_eager and trace.is_committed and is_outermost


def go_eager(trace: Trace, cause: str | None = None) -> None:
    """Compute all that the function holds. From here on its operations run on real arrays."""
    if trace.session is not None and trace.session.stretch in trace.scopes.open:
        trace.failure = None
        trace.session.release(cause)
    memory = trace.memory
    storages = [storage for storage in memory.live.values() if not storage.is_local]
    own = [storage for storage in storages if storage.input is None]
    trace.evaluator.evaluate([storage.value for storage in own if storage.concrete is None])
    for storage in own:
        memory.share(storage)
    trace.evaluator.publish()
    for storage in storages:
        storage.settle(input_of(storage).memory.content)
    trace.is_eager, trace.failure, trace.eager_cause = True, None, trace.eager_cause or cause


def real_tree(nest: T) -> T:
    """With real objects for the stand-ins that an eager trace has left behind."""
    return tree.map_leaves(lambda x: to_keep(x._trace, [x])[0] if isinstance(x, Operand) else x, nest)


def compiled_again(trace: Trace, derivative: Callable[..., T]) -> Callable[..., T]:
    """A derivative has no plain form, so even an eager trace must trace it."""

    def traced(*args: object, **kwargs: object) -> T:
        may_go_eager, trace.may_go_eager, trace.is_eager = trace.may_go_eager, False, False
        try:
            result = derivative(*args, **kwargs)
        finally:
            trace.may_go_eager = may_go_eager
            go_eager(trace)
        return real_tree(result)

    return traced if trace.is_eager else derivative


def read_only(array: Array) -> Array:
    view = array.view()
    view.flags.writeable = False
    return view


def _as_python(array: Array) -> object:
    return array.item()


def _swapped(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder()) if array.dtype.isnative else array
