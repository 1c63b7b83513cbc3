"""The arguments and captured data of a trace: admitting them, and following writes to them."""

from __future__ import annotations

import operator
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusejit.ir import Array, Value
from fusejit.plans.recording import Slot
from fusejit.plans.signature import NUMBERS, ArrayType, OfType, describe, is_foreign_array
from fusejit.plans.steps import Admit
from fusejit.tracing import overlap
from fusejit.tracing.layout import Order, copy_order, is_identity, is_supported
from fusejit.tracing.libraries import library_of
from fusejit.tracing.scalars import Number
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import Kind, Tracer

# How many inputs of the same type each is compared with for `is`. Past that, equal ones merely overlap.
IDENTITY_WINDOW = 8


class MisplacedArray(TypeError):
    """An input is not on the device that the call runs on."""


@dataclass(eq=False)
class Input:
    original: Slot  # the caller's object
    memory: Slot  # that array with its axes in memory order
    initial: Value
    tracer: Tracer
    is_direct: bool  # kernels read the caller's memory, not a native and aligned copy
    writeable: bool | None = None  # once guarded


class Inputs:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.arrays: list[Input] = []
        self.written: list[Input] = []
        self.guests: list[Slot] = []  # other libraries' arrays
        self.device: int | None = None
        self._alike: defaultdict[Hashable, list[Input]] = defaultdict(list)
        self._links: dict[Input, list[tuple[Input, overlap.Link]]] = {}
        self._guarded_count = 0

    def admit(self, slot: Slot, name: str) -> Any:
        """Guard the type of an input, and give what stands for it in the trace."""
        item, recording = slot.content, self.trace.recording
        described = describe(item)
        recording.steps.append(Admit(slot.number, described))
        if is_foreign_array(item):
            library = library_of(item)
            if library is not None and (guest := library.admit(self.trace, slot, name)) is not None:
                self.guests.append(slot)
                return guest
            kind = type(item)
            raise refuse(
                f"{name} is a {kind.__module__}.{kind.__name__}, whose own rules cannot be compiled.",
                "Pass a plain NumPy array.",
            )
        if type(item) in NUMBERS:
            return Number(self.trace, slot)
        if not isinstance(described, ArrayType | OfType):
            return item
        if not is_supported(item.dtype):
            raise refuse(f"{name} has dtype {item.dtype}, which cannot be compiled.")
        if isinstance(described, OfType):
            memory = recording.call(np.asarray, slot)
            scalar = Tracer.over(Storage(self.trace, recording.bind(memory, None)), (), Kind.SCALAR)
            return _as_input(scalar, slot, memory, is_direct=False).tracer
        for earlier in self._alike[described][-IDENTITY_WINDOW:]:
            if recording.guard(operator.is_, slot, earlier.original):
                return earlier.tracer
        return self._admit_array(slot, described, name).tracer

    def _admit_array(self, slot: Slot, described: ArrayType, name: str) -> Input:
        self._place(described.device, name)
        recording, itemsize = self.trace.recording, described.dtype.itemsize
        order = copy_order(described.shape, described.strides)
        memory = slot if is_identity(order) else recording.call(transposed, slot, order)
        whole_steps = all(stride % itemsize == 0 for stride in described.strides)
        is_direct = described.aligned and described.dtype.isnative and whole_steps
        read = memory if is_direct else recording.call(_native_copy, memory)
        value = recording.bind(read, tuple(stride // itemsize for stride in read.content.strides))
        tracer = Tracer.over(Storage(self.trace, value), order, Kind.ARRAY, described.strides)
        admitted = _as_input(tracer, slot, memory, is_direct)
        for source in self.written:
            if link := self._link(source, admitted):
                self._follow(source, admitted, link)
        self.arrays.append(admitted)
        self._alike[described].append(admitted)
        return admitted

    def _place(self, device: int | None, name: str) -> None:
        if self.arrays and device != self.device:
            here, there = ("a NumPy array" if d is None else f"on GPU {d}" for d in (device, self.device))
            raise MisplacedArray(f"{name} is {here}, but another is {there}. Move them to one device.")
        if device is not None and self.trace.backend in ("cpu", "cuda-emulator"):
            raise MisplacedArray(
                f"{name} is a CuPy array, but backend={self.trace.backend!r} takes NumPy arrays."
            )
        self.device = device

    def is_writeable(self, admitted: Input) -> bool:
        if admitted.writeable is None:
            admitted.writeable = self.trace.on_device or self.trace.recording.guard(
                _is_writeable, admitted.original
            )
        return bool(admitted.writeable)

    def written_to(self, source: Input) -> None:
        """Let every input that shares memory with `source` see its new value."""
        if source not in self._links:
            if overlap.overlaps_itself(source.memory.content):
                raise refuse("the function writes to an argument whose elements share memory.")
            self.written.append(source)
            self._links[source] = []
            for other in self.arrays:
                self._link(source, other)
        for target, link in self._links[source]:
            self._follow(source, target, link)

    def _link(self, source: Input, target: Input) -> overlap.Link | None:
        if source is target or not overlap.may_overlap(source.memory.content, target.memory.content):
            return None
        link = overlap.Link(source.memory.content, target.memory.content)
        self._links[source].append((target, link))
        return link

    @staticmethod
    def _follow(source: Input, target: Input, link: overlap.Link) -> None:
        storage = target.tracer.storage
        storage.replace(link.follow(source.tracer.storage.value, storage.value))

    def is_alone(self, written: Input) -> bool:
        """Whether no other input shares memory with this one, which has been written to."""
        return not self._links[written]

    def guard_overlap(self) -> None:
        """Due before each segment. Overlap matters only to a function that writes."""
        if self.written and len(self.arrays) > max(self._guarded_count, 1):
            self._guarded_count = len(self.arrays)
            self.trace.recording.guard(overlap.overlap_pattern, *[each.original for each in self.arrays])


def _as_input(tracer: Tracer, original: Slot, memory: Slot, is_direct: bool) -> Input:
    storage = tracer.storage
    storage.born = -1  # older than any region, wherever it is first read
    storage.input = Input(original, memory, storage.value, tracer, is_direct)
    return storage.input


def transposed(array: Array, axes: Order) -> Array:
    return array.transpose(axes)


def _native_copy(array: Array) -> Array:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _is_writeable(array: Array) -> bool:
    return bool(array.flags.writeable)
