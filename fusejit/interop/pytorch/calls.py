"""A compiled function called on tensors: traced on arrays over their memory, and recorded as one node."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

import torch

from fusejit import tree
from fusejit.capture.calls import Arguments
from fusejit.interop.pytorch.arrays import Unshareable, as_array, on_stream_of
from fusejit.interop.pytorch.context import TensorContext, current_mode
from fusejit.interop.pytorch.guests import TensorGuest, ValuesAndIndices
from fusejit.interop.pytorch.results import Assembly, Handed, TensorResults
from fusejit.interop.pytorch.session import TensorSession
from fusejit.interop.pytorch.tensors import TracedTensor
from fusejit.ir import Array
from fusejit.plans.journal import Journal
from fusejit.plans.recording import Slot
from fusejit.plans.steps import Deliver
from fusejit.tracing import inputs
from fusejit.tracing.results import Ending
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Function, Trace, refuse
from fusejit.tracing.tracer import Kind, Tracer
from fusejit.transforms.dispatch import Compiled, Reroute

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)


class TensorCall(NamedTuple):
    positions: dict[int, int]  # of the tensors among the arguments, by id
    streams: contextlib.ExitStack


current_call: ContextVar[TensorCall] = ContextVar("current_call")


def facts_of(tensor: torch.Tensor) -> tuple[bool, int | None]:
    return tensor.requires_grad, current_call.get().positions.get(id(tensor))


def array_on_stream(tensor: torch.Tensor) -> Array:
    """With no tensor among the arguments, the first one captured chooses the stream."""
    if tensor.is_cuda and not (call := current_call.get()).positions:
        call.streams.enter_context(on_stream_of([tensor]))
    return as_array(tensor)


def admit(trace: Trace, slot: Slot, name: str) -> TracedTensor:
    """An argument, or a global, a closure cell or an attribute that holds a tensor."""
    recording, context = trace.recording, trace.session
    if not isinstance(context, TensorSession):
        if not trace.is_rehearsal:
            trace.failure = Reroute("the function reads a PyTorch tensor from outside.", call_on_tensors)
            raise trace.failure
        context = TensorSession(trace)
    requires_grad, position = (
        (slot.content.requires_grad, None) if trace.is_rehearsal else recording.guard(facts_of, slot)
    )
    if isinstance(earlier := context.stand_ins.get(position), TracedTensor):
        return earlier
    try:
        array = recording.call(as_array if trace.is_rehearsal else array_on_stream, slot)
    except Unshareable as error:
        # The next tensor may be a plain one, so this one must not rule out compiling the call.
        trace.evaluator.failed_check = refuse(str(error))
        raise trace.evaluator.failed_check from None
    tracer = inputs.admit(trace, array, name)
    assert isinstance(tracer, Tracer)
    context.adopt(slot, tracer, requires_grad and context.mode.records)
    tensor = TracedTensor(context, tracer, argument=slot)
    if position is not None:
        context.stand_ins[position] = tensor
    return tensor


class OnTensors(Compiled):
    """`compiled`, for one mode of PyTorch's and one type of each tensor."""

    __slots__ = ("compiled", "has_plain_form")

    is_variant = True

    def __init__(self, compiled: Compiled) -> None:
        super().__init__(compiled.function, compiled.backend, compiled.strict, compiled.fastmath)
        self.__qualname__, self._warned = compiled.label, compiled._warned
        self._ledger = compiled._ledger
        self.compiled, self.has_plain_form = compiled, compiled.has_plain_form

    def begin(self, trace: Trace) -> None:
        TensorSession(trace)

    def transform(self, function: Function) -> Function:
        return self.compiled.transform(function)

    def conclude(self, trace: Trace, result: object, deliver: Deliver | None) -> Ending:
        context = trace.session
        assert isinstance(context, TensorSession)
        if not context.adopted:
            return Ending(trace, result, deliver)
        context.check_unchanged()
        written = context.written()
        leaves, structure = tree.flatten(result)
        handed: dict[int, Handed] = {}
        positions: dict[int, int] = {}

        def position(leaf: object, array: Handed) -> int:
            handed[id(leaf)] = array
            return positions.setdefault(id(leaf), len(positions))

        def pick(leaf: object) -> Pick | None:
            if isinstance(leaf, ValuesAndIndices):
                return Pick([position(t, Handed(t._tracer, t._is_detached)) for t in leaf._pair], leaf._kind)
            if isinstance(leaf, TensorGuest):
                return Pick([position(leaf, Handed(leaf._tracer, leaf._is_detached))])
            if isinstance(leaf, Tracer) and _becomes_tensor(context, leaf):
                return Pick([position(leaf, Handed(leaf))])
            return None

        picks = list(map(pick, leaves))
        results = TensorResults(context, list(handed.values()))
        computed = (
            results.arrays,
            [Number(trace, slot) for slot in results.slots],
            [Number(trace, each.slot) for each in written],
            [None if found else leaf for leaf, found in zip(leaves, picks, strict=True)],
        )
        return Ending(trace, computed, Delivery(results.assembly, picks, structure, deliver))


def _becomes_tensor(context: TensorContext, array: Tracer) -> bool:
    """All that NumPy computes does, but for a NumPy array from outside."""
    is_numpys = array.origin is not None and context.adopted_in(array.storage) is None
    return array.kind is not Kind.PYTHON and not is_numpys


class Pick(NamedTuple):
    """A leaf of the result: one of the tensors, or a pair of them."""

    positions: Sequence[int]
    kind: type | None = None

    def among(self, tensors: Sequence[torch.Tensor]) -> object:
        return (
            tensors[self.positions[0]]
            if self.kind is None
            else self.kind([tensors[k] for k in self.positions])
        )


@dataclass(frozen=True)
class Delivery:
    """Turns what the plan computed into the call's result."""

    assembly: Assembly
    picks: list[Pick | None]
    structure: tree.Structure
    then: Deliver | None

    def __call__(
        self, computed: tuple[list[Array], list[torch.Tensor], list[torch.Tensor], list[object]]
    ) -> object:
        arrays, outside, written, others = computed
        for tensor in written:
            torch.autograd.graph.increment_version(tensor)
        tensors = self.assembly(outside, arrays, outside)
        leaves = [
            pick.among(tensors) if pick else other for pick, other in zip(self.picks, others, strict=True)
        ]
        result = self.structure.unflatten(leaves)
        return result if self.then is None else self.then(result)


def call_on_tensors(
    compiled: Compiled, args: tuple[object, ...], kwargs: dict[str, object], journal: Journal | None = None
) -> object:
    """`journal` holds the effects that the call has made already."""
    tensors = [leaf for leaf in tree.leaves_of((args, kwargs)) if type(leaf) in TENSOR_TYPES]
    key = (current_mode(), *[(t.dtype, t.is_nested or t.shape, t.requires_grad) for t in tensors])
    variant = compiled.variants.get(key, lambda: OnTensors(compiled))
    with contextlib.ExitStack() as streams:
        streams.enter_context(on_stream_of(tensors))
        positions = {id(tensor): k for k, tensor in enumerate(tensors)}
        streams.callback(current_call.reset, current_call.set(TensorCall(positions, streams)))
        if journal is None or not journal.outcomes:
            return variant(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        return variant._trace(arguments, variant.history(arguments), journal)
