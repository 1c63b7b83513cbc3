"""What the tensors of one trace share: PyTorch's modes, and the stretch that its autograd differentiates."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.views import inverse
from fusejit.plans.recording import Slot
from fusejit.regions.region import values_read
from fusejit.tracing.guests import Guest
from fusejit.tracing.layout import Order, copy_order
from fusejit.tracing.memory import input_of
from fusejit.tracing.scopes import Stretch
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import Tracer


class Mode(NamedTuple):
    """The settings of this thread that change what an operation gives."""

    records: bool
    is_inference: bool
    default_dtype: torch.dtype
    autocast: Hashable


def current_mode() -> Mode:
    autocast = (
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
    )
    return Mode(
        torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocast
    )


@dataclass(eq=False)
class Adopted:
    """A tensor that a trace reads."""

    slot: Slot
    tracer: Tracer
    initial: Value  # the trace's placeholder, with its axes in memory order
    order: Order
    wanted: bool
    state: Hashable  # as the trace knows it

    @property
    def value(self) -> Value:
        """As it was before any write."""
        return ops.transpose(self.initial, inverse(self.order))

    @property
    def is_written(self) -> bool:
        return self.tracer.storage.value is not self.initial

    @property
    def has_changed(self) -> bool:
        """Whether unknown code has written to it, or given it other memory."""
        return _state(self.slot.content) != self.state

    def note_write(self) -> None:
        torch.autograd.graph.increment_version(self.slot.content)
        self.state = _state(self.slot.content)


def _state(tensor: torch.Tensor) -> Hashable:
    return tensor.is_inference() or tensor._version, tensor.requires_grad, tensor.data_ptr(), tensor.shape


class TensorContext:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.mode = current_mode()  # as the call began
        self.device = torch.device("cpu")
        self.no_grad_depth = 0
        self.adopted: dict[Value, Adopted] = {}  # by the trace's placeholder
        self.stand_ins: dict[object, object] = {}  # for dtypes, and for arguments by position
        self.tensors: weakref.WeakValueDictionary[int, Guest] = weakref.WeakValueDictionary()
        self._storages: dict[Storage, Adopted] = {}
        self.stretch = Stretch("a function of tensors", conditional=False, differentiated=True)

    def adopt(self, slot: Slot, tracer: Tracer, wanted: bool) -> None:
        initial, order = input_of(tracer.storage).initial, copy_order(tracer.shape, tracer.strides)
        adopted = Adopted(slot, tracer, initial, order, wanted, _state(slot.content))
        self.adopted[initial] = self._storages[tracer.storage] = adopted
        self.device = slot.content.device
        if wanted:
            self.stretch.parameters.add(initial)

    def adopted_in(self, storage: Storage) -> Adopted | None:
        return self._storages.get(storage)

    def is_copied(self, adopted: Adopted) -> bool:
        """Whether the trace reads a copy of this tensor, and not its memory."""
        return self.trace.recording.guard(_has_lazy_sign, adopted.slot)

    def is_behind(self, x: Tracer) -> bool:
        """Whether any tensor has gone into `x`."""
        return not self.adopted.keys().isdisjoint(values_read([x.value]))

    def check_unchanged(self) -> None:
        expected = self.mode._replace(records=False) if self.no_grad_depth else self.mode
        if current_mode() != expected:
            raise refuse(
                "the function changes PyTorch's grad mode, autocast or default dtype, which is not compiled.",
                "Change it around the call. Inside, only `with torch.no_grad():` is compiled.",
            )
        if self.trace.is_committed and any(each.has_changed for each in self.adopted.values()):
            raise refuse("code that cannot be compiled has changed a tensor that the function reads.")

    def check_write(self, storage: Storage, values: Sequence[Value]) -> None:
        """To a tensor from outside."""
        adopted = self._storages[storage]
        if adopted.wanted or any(map(self.stretch.reaches, values)):
            raise refuse(
                "the function writes to a tensor in a way that PyTorch's autograd would have to follow.",
                "Return the new value instead, or call the function under torch.no_grad().",
            )
        if self.is_copied(adopted) or self.trace.recording.guard(_is_read_only, adopted.slot):
            raise refuse("a write to a conjugated tensor, or to one from inference mode, is not compiled.")

    def written(self) -> list[Adopted]:
        """The tensors from outside that the function has written to, by NumPy's functions too."""
        found = [each for storage, each in self._storages.items() if storage in self.trace.memory.written]
        for each in found:
            self.check_write(each.tracer.storage, [each.tracer.storage.value])
        return found

    def may_have_gradient(self, x: Tracer) -> bool:
        """The state of a loop does not show what it came from."""
        return self.trace.scopes.is_differentiated(x.elements) or not self.trace.scopes.can_force

    def is_in_derivative(self) -> bool:
        return any(
            stretch.differentiated and stretch is not self.stretch for stretch in self.trace.scopes.open
        )


def _has_lazy_sign(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _is_read_only(tensor: torch.Tensor) -> bool:
    return tensor.is_inference() and not torch.is_inference_mode_enabled()
