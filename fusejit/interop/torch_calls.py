"""A compiled function called on tensors: traced on arrays over their memory, and recorded as one node."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fusejit import ops, tree
from fusejit.counters import count
from fusejit.errors import TraceError
from fusejit.interop.torch_arrays import Unshareable, as_array, as_tensor, on_stream_of
from fusejit.interop.torch_node import Tensor, TorchTape
from fusejit.ir import Graph, Value, inline
from fusejit.plans.recording import Slot
from fusejit.tracing.inputs import admit as admit_input
from fusejit.tracing.layout import Order, copy_order
from fusejit.tracing.results import Ending
from fusejit.tracing.scalars import Number
from fusejit.tracing.scopes import Stretch
from fusejit.tracing.trace import Trace, active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.dispatch import Compiled, Reroute
from fusejit.transforms.failures import describe_failure
from fusejit.transforms.history import History

TENSOR_TYPES = (torch.Tensor, torch.nn.Parameter)
# Custom rules are traced this deep, since how often PyTorch will differentiate is not known yet.
ORDER = 2
CAPTURED = "a tensor from outside the function"

Deliver = Callable[[Any], Any]


class Adopted(NamedTuple):
    """A tensor that a trace reads."""

    slot: Slot
    tracer: Tracer
    value: Value  # as it was before any write
    order: Order
    wanted: bool


@dataclass
class TensorCall:
    """The tensors among the arguments, and while tracing all those that have been met."""

    arguments: Sequence[Tensor]
    streams: contextlib.ExitStack
    region: Stretch | None = None
    adopted: dict[Value, Adopted] = field(default_factory=dict)  # by the trace's placeholder
    differentiated: set[Value] = field(default_factory=set)

    def adopt(self, slot: Slot, tracer: Tracer, wanted: bool) -> None:
        assert tracer.storage.input is not None
        initial, order = tracer.storage.input.initial, copy_order(tracer.shape, tracer.strides)
        value = ops.transpose(initial, ops.views.inverse(order))
        self.adopted[initial] = Adopted(slot, tracer, value, order, wanted)
        if wanted:
            self.differentiated.add(initial)


current_call: ContextVar[TensorCall | None] = ContextVar("current_call", default=None)


def active_call() -> TensorCall:
    call = current_call.get()
    assert call is not None
    return call


def argument(position: int) -> Tensor:
    return active_call().arguments[position]


def is_recorded(tensor: Tensor) -> bool:
    return bool(tensor.requires_grad and torch.is_grad_enabled())


def captured_array(tensor: Tensor) -> Any:
    """With no tensor among the arguments, the first one captured chooses the stream."""
    call = active_call()
    if not call.arguments and tensor.is_cuda:
        call.streams.enter_context(on_stream_of([tensor]))
    return as_array(tensor)


def admit(trace: Trace, slot: Slot, name: str) -> object:
    """A global, a closure cell or an attribute that holds a tensor."""
    recording = trace.recording
    if trace.is_rehearsal:
        return admit_input(trace, recording.call(as_array, slot), CAPTURED)
    if current_call.get() is None:
        trace.failure = Reroute("the function reads a PyTorch tensor from outside.", call_on_tensors)
        raise trace.failure
    wanted = recording.guard(is_recorded, slot)
    tracer = admit_input(trace, recording.call(captured_array, slot), CAPTURED)
    assert isinstance(tracer, Tracer)
    active_call().adopt(slot, tracer, wanted)
    return tracer


class OnTensors(Compiled):
    """`compiled` over the leaves of its arguments. `wanted` says of each tensor if it needs a gradient."""

    __slots__ = ("compiled", "failures", "records", "structure", "wanted")

    has_plain_form = False

    def __init__(
        self, compiled: Compiled, structure: tree.Structure, wanted: dict[int, bool], records: bool
    ) -> None:
        super().__init__(compiled.function, compiled.backend, True, compiled.fastmath)
        self.compiled = compiled
        self.structure = structure
        self.wanted = wanted
        self.records = records
        self.failures = History()

    def transform(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._evaluate, self.compiled.transform(function))

    def _evaluate(self, function: Callable[..., Any], /, *leaves: Any) -> Any:
        trace, call = active_trace(), active_call()
        structure = trace.environment.structure(self.structure)
        args, kwargs = structure.unflatten(leaves)
        with trace.region("a function of tensors", differentiated=True) as call.region:
            call.region.parameters = call.differentiated
            for position, (k, wanted) in enumerate(self.wanted.items()):
                slot = trace.recording.call(argument, position)
                call.adopt(slot, leaves[k], wanted)
            trace.scopes.order = ORDER if self.records else 0
            result = function(*args, **kwargs)
        given = [id(leaf) for leaf in leaves]
        after, structure_after = tree.flatten((args, kwargs), lambda part: id(part) in given)
        if structure_after != structure or [id(leaf) for leaf in after] != given:
            raise refuse(
                "the function changes a container of tensors that it is given.", source=self.definition
            )
        return result

    def on_arrays(self, leaves: list[Any]) -> Any:
        tensors = [leaves[k] for k in self.wanted]
        with contextlib.ExitStack() as streams:
            streams.enter_context(on_stream_of(tensors))
            for k in self.wanted:
                leaves[k] = as_array(leaves[k])
            streams.callback(current_call.reset, current_call.set(TensorCall(tensors, streams)))
            return self(*leaves)

    def run_instead(self, failure: Exception, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Code written for PyTorch still runs, as it is."""
        try:
            result = self.function(*args, **kwargs)
        except Exception as error:
            # NumPy code seldom runs on tensors; why it could not be compiled says more.
            raise failure from error
        cause = (
            str(failure) if isinstance(failure, TraceError) else describe_failure(failure, self.definition)
        )
        if self.compiled.strict:
            raise TraceError(cause) from failure
        self.compiled.fall_back(cause, History() if isinstance(failure, Unshareable) else self.failures)
        return result

    def conclude(self, trace: Trace, result: Any, deliver: Deliver | None) -> Ending:
        call = active_call()
        if not call.adopted:
            return Ending(trace, result, deliver)
        assert call.region is not None
        leaves, structure = tree.flatten(result)
        originals = {id(each.tracer): Number(trace, each.slot) for each in call.adopted.values()}
        outputs = {
            id(leaf): leaf
            for leaf in leaves
            if isinstance(leaf, Tracer) and leaf.kind is not Kind.PYTHON and id(leaf) not in originals
        }
        values, tape = [leaf.value for leaf in outputs.values()], None
        # Work on empty arrays folds to constants, which no longer show what they came from.
        has_empty = any(value.size == 0 for value in (*values, *call.adopted))
        kept = [initial for initial, each in call.adopted.items() if each.wanted and has_empty]
        graph, captures = call.region.enclose([], [*values, *kept])
        graph = Graph(graph.inputs, graph.outputs[: len(values)])
        written = written_tensors(call)
        # What a tensor held before a write is saved as any other array is: as a copy.
        found = [None if value in written else call.adopted.get(value) for value in captures]
        tensors = [each for each in found if each is not None]
        if any(each.wanted for each in tensors):
            values, tape = recorded(trace, graph, captures, found, has_empty)
        orders = [copy_order(leaf.shape, leaf.strides) for leaf in outputs.values()]
        orders += [()] * (len(values) - len(orders))
        places = {key: place for place, key in enumerate(outputs)}
        computed = (
            [wrap(value, Kind.ARRAY, order or None) for value, order in zip(values, orders, strict=True)],
            [Number(trace, each.slot) for each in tensors],
            [Number(trace, each.slot) for each in written.values()],
            [None if id(leaf) in places else originals.get(id(leaf), leaf) for leaf in leaves],
        )
        delivery = Delivery(tape, [places.get(id(leaf)) for leaf in leaves], structure, deliver)
        return Ending(trace, computed, delivery)


def recorded(
    trace: Trace, graph: Graph, captures: Sequence[Value], found: Sequence[Adopted | None], connect_all: bool
) -> tuple[list[Value], TorchTape]:
    """The outputs followed by what the backward pass saves, and a tape with the tensors' own axis order."""
    arguments = [value if each is None else each.value for value, each in zip(captures, found, strict=True)]
    inputs = [value.placeholder() for value in arguments]
    in_memory_order = [
        x if each is None else ops.transpose(x, each.order) for x, each in zip(inputs, found, strict=True)
    ]
    tape = TorchTape(
        Graph(inputs, inline(graph, in_memory_order)),
        [each is not None and each.wanted for each in found],
        [each is not None for each in found],
        trace.options,
        connect_all=connect_all,
    )
    return inline(tape.forward.graph, arguments), tape


def written_tensors(call: TensorCall) -> dict[Value, Adopted]:
    assert call.region is not None
    written = {
        initial: each for initial, each in call.adopted.items() if each.tracer.storage.value is not initial
    }
    for each in written.values():
        if each.wanted or call.region.reaches(each.tracer.storage.value):
            raise refuse(
                "the function writes to a tensor in a way that PyTorch's autograd would have to follow.",
                "Return the new value instead, or call the function under torch.no_grad().",
            )
    return written


@dataclass(frozen=True)
class Delivery:
    """Turns what the plan computed into the call's result."""

    tape: TorchTape | None
    places: list[int | None]  # of each leaf among the tensors; None for any other leaf
    structure: tree.Structure
    then: Deliver | None

    def __call__(self, computed: Any) -> Any:
        arrays, inputs, written, others = computed
        for tensor in written:
            torch.autograd.graph.increment_version(tensor)
        results: Sequence[Tensor] = [as_tensor(array) for array in arrays]
        if self.tape is not None:
            results = self.tape.attach(inputs, results)
        leaves = [
            other if place is None else results[place]
            for place, other in zip(self.places, others, strict=True)
        ]
        result = self.structure.unflatten(leaves)
        return result if self.then is None else self.then(result)


def call_on_tensors(compiled: Compiled, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    leaves, structure = tree.flatten((args, kwargs))
    records = torch.is_grad_enabled()
    wanted = {
        k: records and leaf.requires_grad for k, leaf in enumerate(leaves) if type(leaf) in TENSOR_TYPES
    }
    key = (structure, records, *wanted.items())
    variant = compiled.variants.get(key, lambda: OnTensors(compiled, structure, wanted, records))
    assert isinstance(variant, OnTensors)
    if variant.failures.still_falls_back(()):
        count("fallback", f"{compiled.label}: {variant.failures.fallback}")
        return compiled.function(*args, **kwargs)
    try:
        return variant.on_arrays(leaves)
    except Exception as error:
        is_refusal = compiled.strict and isinstance(error, TraceError)
        if is_refusal or not compiled.has_plain_form or isinstance(error, MemoryError):
            raise
        failure = error
    return variant.run_instead(failure, args, kwargs)
