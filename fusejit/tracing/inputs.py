"""Admitting the arguments and the captured data of a trace."""

from __future__ import annotations

import numpy as np

from fusejit.ir import Array
from fusejit.plans.recording import Slot
from fusejit.plans.signature import NUMBERS, AnyInstance, ArrayType, OfType, describe, is_foreign_array
from fusejit.plans.steps import Admit
from fusejit.tracing.layout import Order, copy_order, is_identity, is_supported
from fusejit.tracing.libraries import library_of
from fusejit.tracing.memory import MisplacedArray
from fusejit.tracing.scalars import Number
from fusejit.tracing.storage import Input
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import Kind, Tracer


def admit(trace: Trace, slot: Slot, name: str) -> object:
    """Guard the type of an input, and give what stands for it in the trace."""
    item = slot.content
    described = describe(item)
    trace.recording.steps.append(Admit(slot.number, described))
    if trace.is_eager:
        return trace.identities.stand_ins.get(id(item), item)
    if is_foreign_array(item):
        library = library_of(item)
        if library is not None and (guest := library.admit(trace, slot, name)) is not None:
            trace.identities.guests.append(slot)
            return guest
        kind = type(item)
        raise refuse(
            f"{name} is a {kind.__module__}.{kind.__name__}, whose own rules cannot be compiled.",
            "Pass a plain NumPy array.",
        )
    if isinstance(described, AnyInstance) and (library := library_of(item)):
        return library.admit(trace, slot, name)
    if type(item) in NUMBERS:
        return Number(trace, slot)
    if isinstance(described, AnyInstance) or not isinstance(described, ArrayType | OfType):
        return item
    if not is_supported(item.dtype):
        raise refuse(f"{name} has dtype {item.dtype}, which cannot be compiled.")
    if isinstance(described, OfType):
        return _admit_scalar(trace, slot)
    earlier = trace.identities.earlier(trace.recording, slot, described)
    return _admit_array(trace, slot, described, name) if earlier is None else earlier


def _admit_scalar(trace: Trace, slot: Slot) -> Tracer:
    memory = trace.recording.call(np.asarray, slot)
    storage = trace.memory.new(trace.recording.bind(memory, None))
    storage.input, storage.born, storage.is_local = Input(slot, memory, storage.value), -1, False
    scalar = Tracer.over(storage, (), Kind.SCALAR)
    scalar.origin = slot
    return scalar


def _admit_array(trace: Trace, slot: Slot, described: ArrayType, name: str) -> Tracer:
    backend = trace.evaluator.backend
    if described.device is not None and backend in ("cpu", "cuda-emulator"):
        raise MisplacedArray(f"{name} is a CuPy array, but backend={backend!r} takes NumPy arrays.")
    trace.memory.place(described.device, name)
    order = copy_order(described.shape, described.strides)
    memory = slot if is_identity(order) else trace.recording.call(transposed, slot, order)
    tracer = Tracer.over(trace.memory.over(slot, memory), order, Kind.ARRAY, described.strides)
    tracer.origin, tracer.is_swapped = slot, not described.dtype.isnative
    trace.memory.has_swapped |= tracer.is_swapped
    trace.identities.add(slot, described, tracer)
    return tracer


def transposed(array: Array, axes: Order) -> Array:
    return array.transpose(axes)
