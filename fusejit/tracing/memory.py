"""The storages of a trace, and how those over outside memory follow writes from either side."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial

import numpy as np

from fusejit.errors import TraceError
from fusejit.ir import Array, Value
from fusejit.plans.recording import Recording, Slot
from fusejit.tracing import overlap
from fusejit.tracing.nesting import OpenNest
from fusejit.tracing.scopes import Scopes
from fusejit.tracing.storage import Input, Storage, without_repeats


class MisplacedArray(TypeError):
    """An input is not on the device that the call runs on."""


def input_of(storage: Storage) -> Input:
    assert storage.input is not None
    return storage.input


class Memory:
    def __init__(self, recording: Recording, scopes: Scopes) -> None:
        self.recording, self.scopes = recording, scopes
        self.live: weakref.WeakValueDictionary[int, Storage] = weakref.WeakValueDictionary()
        self.inputs: list[Storage] = []
        # Each input that has been written to, with those that share its memory.
        self.written: dict[Storage, list[tuple[Storage, overlap.Overlap]]] = {}
        self.direct: weakref.WeakSet[Value] = weakref.WeakSet()  # kernels read these from outside memory
        self.exposed: list[Value] = []  # differentiated values that unknown code could have read
        self.device: int | None = None
        self.has_swapped = False  # whether any array is not in native byte order
        self.nest: OpenNest | None = None
        self._is_placed = False
        self._guarded_count = 0

    def new(self, value: Value | None, concrete: Array | None = None) -> Storage:
        storage = Storage(value, concrete, self.scopes.conditional is not None)
        self.live[storage.born] = storage
        if self.nest is not None:
            self.nest.adopt(storage)
        return storage

    def place(self, device: int | None, name: str) -> None:
        if self._is_placed and device != self.device:
            here, there = ("a NumPy array" if d is None else f"on GPU {d}" for d in (device, self.device))
            raise MisplacedArray(f"{name} is {here}, but another is {there}. Move them to one device.")
        self.device, self._is_placed = device, True

    def over(self, original: Slot, memory: Slot) -> Storage:
        """The storage of an outside array."""
        storage = self.new(self._read(memory))
        storage.input = Input(original, memory, storage.value)
        storage.born, storage.is_local = -1, False  # older than any region, wherever it is first read
        for source in self.written:
            if shared := self._link(source, storage):
                _follow(source, storage, shared)
        self.inputs.append(storage)
        return storage

    def _read(self, memory: Slot) -> Value:
        array = memory.content
        is_direct = array.dtype.isnative and all(
            stride % array.dtype.itemsize == 0 for stride in array.strides
        )
        is_direct = is_direct and (self.device is not None or array.flags.aligned)
        read = memory if is_direct else self.recording.call(_native_copy, memory)
        value = self.recording.bind(read, _steps(read.content))
        if is_direct:
            self.direct.add(value)
        return value

    def is_writeable(self, source: Input) -> bool:
        if source.writeable is None:
            is_on_device = self.device is not None
            source.writeable = is_on_device or self.recording.guard(_is_writeable, source.original)
        return bool(source.writeable)

    def sealing_region(self, storage: Storage) -> str | None:
        """The region, if any, in which this memory must not change."""
        for region in self.scopes.open:
            if storage.born < region.since and region.seals:
                return region.name
        return None

    def check_unsealed(self, storage: Storage) -> None:
        if region := self.sealing_region(storage):
            raise TraceError(
                f"{region} writes to an array that was made outside it.\n"
                "Pass the array in and return the new one, or write to a copy."
            )

    def assign(self, storage: Storage, value: Value) -> None:
        """A write by the user's code. Every input that shares the memory sees it."""
        if storage.is_on_loan():
            raise TraceError(
                "a traced value is written to an array that untraced code also holds.\n"
                "Write to a copy of the array."
            )
        storage.spoil_twins()
        if storage.input is not None and storage not in self.written:
            if overlap.overlaps_itself(storage.input.memory.content):
                raise TraceError("the function writes to an argument whose elements share memory.")
            sharers = [(other, _overlap(storage, other)) for other in self.inputs]
            self.written[storage] = [(other, shared) for other, shared in sharers if shared]
        storage.replace(value)
        for target, shared in self.written.get(storage, ()):
            _follow(storage, target, shared)

    def _link(self, source: Storage, target: Storage) -> overlap.Overlap | None:
        if shared := _overlap(source, target):
            self.written[source].append((target, shared))
        return shared

    def is_alone(self, written: Storage) -> bool:
        """Whether no other input shares memory with this one, which has been written to."""
        return not self.written[written]

    def guard_overlap(self) -> None:
        """Due before each segment. Overlap matters only to a function that writes."""
        if self.written and len(self.inputs) > max(self._guarded_count, 1):
            self._guarded_count = len(self.inputs)
            self.recording.guard(overlap.overlap_pattern, *[input_of(s).original for s in self.inputs])

    def pending(self) -> list[Storage]:
        """Those that the function still holds, and whose contents are not computed yet."""
        computed = self.recording.computed
        return [
            storage
            for storage in self.live.values()
            if (value := storage.held) is not None
            and value.operands
            and value not in computed
            and not storage.is_local
        ]

    def changed(self) -> list[Storage]:
        """The inputs that differ from their memory."""
        return [s for s in self.inputs if s.held is not None and s.held is not input_of(s).initial]

    def share(self, storage: Storage) -> None:
        """Give real memory to a storage whose contents are known, for outside code to hold."""
        if storage.input is None:
            array = storage.concrete
            if array is None:
                array = self.recording.computed[storage.value][0].content.copy()
            memory = self.recording.slot(array)
            storage.input = Input(memory, memory, Value(array.shape, array.dtype))
            self.inputs.append(storage)
            self._expire(storage)

    def write_back(self) -> None:
        """Make the writes so far, whose values are computed. Outside code may then change any input."""
        writes = [(input_of(storage).memory, storage.value) for storage in self.written]
        for storage in self.inputs:
            if storage.held is not None:
                self._expire(storage)
        self.written.clear()
        self.inputs.clear()  # which frees those that the function has let go of
        self.inputs += [s for s in self.live.values() if s.input is not None and s.held is None]
        # Whatever still refers to the old contents, as a gradient does, gets a copy of them.
        for value in list(self.direct):
            self._detach(value)
        for memory, value in writes:
            memory.content[...] = self.recording.computed[value][0].content

    def _expire(self, storage: Storage) -> None:
        source = input_of(storage)
        value = source.initial if storage.held is None else storage.held
        is_needed = self.scopes.is_differentiated(value)
        if is_needed and value.operands:
            self.exposed.append(value)
        storage.expire(partial(self._reload, (lambda: value) if is_needed else weakref.ref(value)))
        source.initial, source.writeable = value.placeholder(), None

    def _detach(self, value: Value) -> None:
        array = self.recording.computed[value][0].content
        copy = without_repeats(array).copy()
        copy = copy if copy.shape == array.shape else np.broadcast_to(copy, array.shape)
        self.recording.computed[value] = self.recording.slot(copy), _steps(copy)
        self.direct.discard(value)

    def _reload(self, earlier: Callable[[], Value | None], storage: Storage) -> Value:
        """The value from before unknown code ran, unless that code has changed the memory."""
        source, value = input_of(storage), earlier()
        known = None if value is None else self.recording.computed.get(value)
        if value is None or known is None or not _same_bits(known[0].content, source.memory.content):
            if known is not None:
                self.scopes.leak(self.exposed, "is within reach of code that changes an array")
            value = self._read(source.memory)
        source.initial = value
        return value

    def close(self) -> None:
        self.inputs.clear()
        self.written.clear()
        self.exposed.clear()


def _overlap(source: Storage, target: Storage) -> overlap.Overlap | None:
    first, second = input_of(source).memory.content, input_of(target).memory.content
    return (
        overlap.Overlap(first, second)
        if source is not target and overlap.may_overlap(first, second)
        else None
    )


def _follow(source: Storage, target: Storage, shared: overlap.Overlap) -> None:
    target.replace(shared.follow(source.value, target.value))


def _steps(array: Array) -> tuple[int, ...]:
    return tuple(stride // array.dtype.itemsize for stride in array.strides)


def _same_bits(copy: Array, memory: Array) -> bool:
    return copy.tobytes() == memory.astype(copy.dtype, copy=False).tobytes()


def _native_copy(array: Array) -> Array:
    return np.array(array, array.dtype.newbyteorder("="), order="C")


def _is_writeable(array: Array) -> bool:
    return bool(array.flags.writeable)
