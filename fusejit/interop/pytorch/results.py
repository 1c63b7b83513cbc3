"""Real tensors for traced ones: the outputs of one autograd node, and views as PyTorch would have them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fusejit import ops
from fusejit.interop.pytorch.arrays import as_tensor, torch_dtype
from fusejit.interop.pytorch.context import TensorContext
from fusejit.interop.pytorch.node import TorchTape
from fusejit.interop.pytorch.pointwise import stopped
from fusejit.ir import Array, Graph, Shape, Value, inline
from fusejit.plans.recording import Slot
from fusejit.tracing import overlap
from fusejit.tracing.layout import copy_order, dense_strides
from fusejit.tracing.lenses import Picked, view_of
from fusejit.tracing.memory import input_of
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap


class Handed(NamedTuple):
    """An array that leaves as a tensor."""

    tracer: Tracer
    is_detached: bool = False


class ViewGeometry(NamedTuple):
    """Where a view lies in its base, in elements."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    def in_(self, base: torch.Tensor) -> torch.Tensor:
        if base.dtype != self.dtype:
            base = torch.view_as_real(base) if base.is_complex() else base.view(self.dtype)
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


class Placement(NamedTuple):
    position: int  # among the tensors from outside, followed by the computed ones
    geometry: ViewGeometry | None = None
    is_detached: bool = False


@dataclass(frozen=True)
class Assembly:
    """Makes the tensors in each call."""

    tape: TorchTape | None
    inputs: tuple[int, ...]  # those of the tape, among the tensors from outside
    placements: tuple[Placement, ...]

    def __call__(
        self, outside: Sequence[torch.Tensor], arrays: Sequence[Array], as_read: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        """`as_read` is `outside`, unless unknown code has changed one of those."""
        computed: Sequence[torch.Tensor] = [as_tensor(array) for array in arrays]
        if self.tape is not None:
            computed = self.tape.attach([as_read[k] for k in self.inputs], computed)
        bases, tensors = [*outside, *computed], []
        for position, geometry, is_detached in self.placements:
            base = bases[position].detach() if is_detached else bases[position]
            tensors.append(base if geometry is None else geometry.in_(base))
        return tensors


class TensorResults:
    """`assembly` takes the contents of `slots` and of `arrays`, and gives a tensor for each of `handed`."""

    def __init__(self, context: TensorContext, handed: Sequence[Handed]) -> None:
        self.context = context
        self.slots: list[Slot] = [each.slot for each in context.adopted.values()]
        self._positions = {initial: k for k, initial in enumerate(context.adopted)}
        self._outputs: list[Tracer] = []
        self._sharers = Counter(each.tracer.storage for each in handed)
        self._bases: dict[Storage, int] = {}
        placements = tuple(map(self._place, handed))
        values, tape, inputs = self._recorded([output.value for output in self._outputs])
        orders = [copy_order(output.shape, output.strides) or None for output in self._outputs]
        orders += [None] * (len(values) - len(orders))
        self.arrays = [wrap(value, Kind.ARRAY, order) for value, order in zip(values, orders, strict=True)]
        self.assembly = Assembly(tape, inputs, placements)

    def _output(self, tracer: Tracer) -> int:
        self._outputs.append(tracer)
        return len(self.slots) + len(self._outputs) - 1

    def _place(self, handed: Handed) -> Placement:
        tracer, storage = handed.tracer, handed.tracer.storage
        adopted = self.context.adopted_in(storage)
        if adopted is not None and tracer is adopted.tracer:
            return Placement(self._positions[adopted.initial], None, handed.is_detached)
        is_shared = adopted is not None or self._sharers[storage] > 1 or 0 in tracer.strides
        memory = None if adopted is None else input_of(storage).memory.content
        if not is_shared or (geometry := geometry_of(tracer, memory)) is None:
            return Placement(self._output(stopped(tracer) if handed.is_detached else tracer))
        if adopted is not None:
            if (
                adopted.wanted and overlap.overlaps_itself(input_of(storage).memory.content)
            ) or self.context.is_copied(adopted):
                raise refuse("a view of a tensor that is itself expanded or conjugated is not compiled.")
            return Placement(self._positions[adopted.initial], geometry, handed.is_detached)
        if storage not in self._bases:
            self._bases[storage] = self._output(wrap(storage.value, Kind.ARRAY))
        return Placement(self._bases[storage], geometry if tracer.lenses else None, handed.is_detached)

    def _recorded(self, values: list[Value]) -> tuple[list[Value], TorchTape | None, tuple[int, ...]]:
        """The outputs followed by what the backward pass saves, its tape, and the tape's inputs."""
        adopted = self.context.adopted
        if not values or not any(each.wanted for each in adopted.values()):
            return values, None, ()
        # Work on empty arrays folds to constants, which no longer show what they came from.
        has_empty = any(value.size == 0 for value in (*values, *adopted))
        kept = [initial for initial, each in adopted.items() if each.wanted and has_empty]
        graph, captures = self.context.stretch.enclose([], [*values, *kept])
        graph = Graph(graph.inputs, graph.outputs[: len(values)])
        # What a tensor held before a write is saved as any other array is: as a copy.
        found = [
            each if (each := adopted.get(value)) and (each.wanted or not each.is_written) else None
            for value in captures
        ]
        if not any(each and each.wanted for each in found):
            return values, None, ()
        arguments = [each.value if each else value for value, each in zip(captures, found, strict=True)]
        inputs = [value.placeholder() for value in arguments]
        in_memory_order = [
            ops.transpose(x, each.order) if each else x for x, each in zip(inputs, found, strict=True)
        ]
        tape = TorchTape(
            Graph(inputs, inline(graph, in_memory_order)),
            [each is not None and each.wanted for each in found],
            [each is not None for each in found],
            self.context.trace.options,
            connect_all=has_empty,
        )
        positions = tuple(self._positions[each.initial] for each in found if each)
        return inline(tape.forward.graph, arguments), tape, positions


def geometry_of(tracer: Tracer, memory: Array | None) -> ViewGeometry | None:
    """In `memory`, or else in a row-major storage. None for a view that only NumPy has."""
    whole = tracer.storage.value
    strides = dense_strides(whole.shape, whole.dtype.itemsize) if memory is None else memory.strides
    # No element is read, so the memory of one serves.
    base = np.lib.stride_tricks.as_strided(np.zeros(1, f"V{whole.dtype.itemsize}"), whole.shape, strides)
    base = base.view(whole.dtype)
    view = view_of(base, [lens.settled() if type(lens) is Picked else lens for lens in tracer.lenses])
    if not view.size or min(view.strides, default=0) < 0:
        return None
    offset, *steps = (
        k // view.itemsize for k in (overlap.address(view) - overlap.address(base), *view.strides)
    )
    return ViewGeometry(view.shape, tuple(steps), offset, torch_dtype(view.dtype))
