"""The function and the rules of a `custom_vjp`, where they cannot be traced: they run on real arrays."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fusejit import ops, tree
from fusejit.capture.environment import Environment, converted
from fusejit.capture.foreign import subject_of
from fusejit.errors import TraceError
from fusejit.ir import Array, Type, Value, apply_many
from fusejit.plans.signature import is_device_array
from fusejit.plans.steps import Constant
from fusejit.regions.region import values_read
from fusejit.regions.untraced import UntracedCall
from fusejit.surface.surrogates import detached
from fusejit.tracing.guests import as_array
from fusejit.tracing.host import Request, host_call
from fusejit.tracing.trace import current, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.control import blanks
from fusejit.transforms.control.blanks import Blanks
from fusejit.transforms.control.markers import has_gradient
from fusejit.transforms.control.returned_gradients import check_shape, matched


def outside_any_trace(function: Callable[..., object], *args: object, **kwargs: object) -> Any:
    token = current.set(None)
    try:
        return function(*args, **kwargs)
    finally:
        current.reset(token)


class Returned(NamedTuple):
    """What a plan relies on in the outcome of a forward call."""

    blanks: Blanks
    types: tuple[Type, ...]
    changed: tuple[int, ...]  # the arrays among the arguments that it wrote to


@dataclass(frozen=True)
class ForwardCall:
    """`owner.function` or `owner.fwd`, of the arrays that fill `arguments`."""

    owner: object
    role: str
    label: str
    arguments: Blanks

    def outcome(self, arrays: Sequence[Array]) -> tuple[Returned, list[Array]]:
        """The arrays that it returned, then a ticket for its other objects, then the changed arguments."""
        args, kwargs = given = self.arguments.filled(iter(arrays))
        pairs = zip(tree.leaves_of(given), self.arguments.leaves, strict=True)
        own = [leaf for leaf, blank in pairs if isinstance(blank, Kind)]
        found, results, objects = blanks.of_real(
            outside_any_trace(getattr(self.owner, self.role), *args, **kwargs)
        )
        changed = [
            k for k, x in enumerate(own) if type(x) is np.ndarray and x.tobytes() != arrays[k].tobytes()
        ]
        results.append(blanks.ticket_for(objects))
        returned = Returned(found, tuple((x.shape, x.dtype) for x in results), tuple(changed))
        return returned, [*results, *[own[k] for k in changed]]

    def __call__(self, *arrays: Array) -> tuple[Sealed, list[Array]]:
        returned, results = self.outcome(arrays)
        return Sealed(returned), results


class Sealed:
    """Keeps a host call from taking its content apart."""

    def __init__(self, content: Returned) -> None:
        self.content = content


@dataclass(frozen=True)
class RepeatedCall:
    """A forward call in a loop or a branch, where every outcome must have the same types."""

    call: ForwardCall
    expected: Returned

    def __call__(self, *arrays: Array) -> list[Array]:
        returned, results = self.call.outcome(arrays)
        if returned != self.expected:
            raise TraceError(
                f"{self.call.label} runs in a loop, a branch or a batch, where it may not write to its "
                "arguments, or return other shapes and dtypes from one call to the next."
            )
        return results


class Ticketed(NamedTuple):
    """An untraced forward call, as the graph has it."""

    call: ForwardCall
    inputs: list[Value]
    outputs: list[Value]  # the last is the ticket
    blanks: Blanks


class SavedObjects:
    """Stands for saved values that include objects. Only an untraced backward rule can use them."""

    def __init__(self, source: Ticketed) -> None:
        self.source = source


def call_forward(
    environment: Environment,
    owner: object,
    role: str,
    label: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    trace, given = environment.trace, (tuple(args), dict(kwargs))
    arguments, inputs = blanks.of_traced(environment, given, label)
    call, values = ForwardCall(owner, role, label, arguments), list(map(detached, inputs))
    if not environment.repeated and trace.scopes.conditional is None and _are_known(environment, values):
        request = Request(Constant(call, call), [wrap(value, Kind.ARRAY) for value in values], {}, label)
        returned, outputs = _on_host(environment, request)
    else:
        returned = _probe(call, values)
        op = UntracedCall(label, RepeatedCall(call, returned), returned.types)
        outputs = list(apply_many(op, *values))
    pairs = zip(tree.leaves_of(given), arguments.leaves, strict=True)
    targets = [leaf for leaf, blank in pairs if isinstance(blank, Kind)]
    for k, new in zip(returned.changed, outputs[len(returned.types) :], strict=True):
        targets[k][...] = wrap(new)
    return _stand_ins(environment, Ticketed(call, inputs, outputs[: len(returned.types)], returned.blanks))


def _are_known(environment: Environment, values: Sequence[Value]) -> bool:
    """Whether they have contents in this call, unlike one example of a batch."""
    computed = environment.trace.recording.computed
    return all(x.node is not None or x in computed for x in values_read(values, computed.__contains__))


def _on_host(environment: Environment, request: Request) -> tuple[Returned, list[Value]]:
    outcome: Any = host_call(environment.trace, request, is_effect=True)
    slot = subject_of(outcome[0]).slot
    returned = environment.trace.recording.guard(_content, slot)
    return returned, [array.value for array in outcome[1]]


_content = operator.attrgetter("content")


def _probe(call: ForwardCall, values: Sequence[Value]) -> Returned:
    """A loop's values do not exist yet, so the types of the results come from a call on made-up ones."""
    rng = np.random.default_rng(0)

    def example(value: Value) -> Array:
        if isinstance(value.op, ops.Const | ops.Table):
            return np.array(value.op.evaluate(np))
        if not ops.is_differentiable(value.dtype):
            return np.zeros(value.shape, value.dtype)
        numbers = rng.uniform(0.25, 0.75, value.shape)
        if value.ndim > 1 and value.shape[-1] == value.shape[-2]:  # positive definite, for solvers
            numbers = numbers + numbers.swapaxes(-1, -2) + 2 * value.shape[-1] * np.eye(value.shape[-1])
        return np.asarray(numbers, value.dtype)

    try:
        return call.outcome(list(map(example, values)))[0]._replace(changed=())
    except Exception as error:
        raise refuse(
            f"{call.label} cannot be traced, and raised {error!r} on the made-up arguments that show the "
            "types of its results in a loop, a branch or a batch.",
            "Write the loop in Python.",
        ) from error


def _stand_ins(environment: Environment, source: Ticketed) -> object:
    outputs, (structure, leaves) = iter(source.outputs), (source.blanks.structure, source.blanks.leaves)
    count = len(leaves)
    if source.call.role == "fwd" and None in leaves and len(structure.children) == 2:
        count = structure.children[0].leaf_count
        structure = structure._replace(children=(structure.children[0], tree.LEAF))
    if None in leaves[:count]:
        raise refuse(f"{source.call.label} cannot be traced, so it must return arrays and numbers.")
    parts = [x.value if isinstance(x, Constant) else wrap(next(outputs), x) for x in leaves[:count]]
    rest = [SavedObjects(source)] * (structure.leaf_count - count)
    return converted(structure, environment.substitute).unflatten([*parts, *rest])


@dataclass(frozen=True)
class Refetch:
    """Gives what a forward rule saved. If the objects are gone, as after `vjp`, the rule runs again."""

    call: ForwardCall
    inputs: int
    outputs: int
    blanks: Blanks

    def filled(self, arrays: Iterator[Array]) -> object:
        inputs = [next(arrays) for _ in range(self.inputs)]
        *outputs, ticket = (next(arrays) for _ in range(self.outputs))
        if (objects := blanks.redeemed(ticket)) is None:
            *again, ticket = self.call.outcome(inputs)[1][: self.outputs]
            if not all(np.allclose(a, b, 1e-6, 0, True) for a, b in zip(outputs, again, strict=True)):
                raise TraceError(
                    f"{self.call.label} was run again for the objects that it saves, and gave another "
                    "result.\nSave only arrays and numbers."
                )
            objects = blanks.redeemed(ticket)
        return self.blanks.filled(iter(outputs), objects or ())[1]


@dataclass(frozen=True)
class BackwardCall:
    rule: Constant  # a `custom_vjp`, or else the rule itself
    label: str
    saved: Blanks | Refetch
    cotangent: Blanks
    arguments: tree.Structure
    wanted: tuple[Type | None, ...]  # for each leaf of the arguments

    def __call__(self, *arrays: Array) -> list[Array]:
        remaining = iter(arrays)
        rule: Any = getattr(self.rule.value, "bwd", self.rule.value)
        returned = outside_any_trace(rule, self.saved.filled(remaining), self.cotangent.filled(remaining))
        examples = self.arguments.unflatten(Value(*each) if each else 0 for each in self.wanted)
        gradients = []
        for (path, like, part), wanted in zip(
            matched(self.label, returned, examples), self.wanted, strict=True
        ):
            if wanted:
                gradient = (
                    np.zeros(*wanted) if part is None else part if is_device_array(part) else np.array(part)
                )
                check_shape(self.label, path, like, gradient.shape)
                gradients.append((gradient if like.dtype.kind == "c" else gradient.real).astype(like.dtype))
        return gradients


def call_backward(
    environment: Environment,
    rule: object,
    label: str,
    saved: object,
    cotangent: object,
    args: Sequence[object],
) -> Sequence[Value]:
    """A gradient for each leaf of `args` that has one."""
    held: Blanks | Refetch
    if type(saved) is SavedObjects:
        call, inputs, outputs, found = saved.source
        held, values = Refetch(call, len(inputs), len(outputs), found), [*inputs, *outputs]
    else:
        held, values = blanks.of_traced(environment, saved, label)
    seeded, seeds = blanks.of_traced(environment, cotangent, label)
    leaves, structure = tree.flatten(tuple(args))
    wanted = tuple((as_array(x).shape, as_array(x).dtype) if has_gradient(x) else None for x in leaves)
    structure = converted(structure, environment.original)
    backward = BackwardCall(Constant(rule, id(rule)), label, held, seeded, structure, wanted)
    return apply_many(UntracedCall(label, backward, tuple(filter(None, wanted))), *values, *seeds)


class Attempt:
    """Watches the tracing of a function or a rule, to say what it did besides arithmetic."""

    def __init__(self, environment: Environment, given: object) -> None:
        self.environment, trace = environment, environment.trace
        self.arrays = [leaf.storage for leaf in tree.leaves_of(given) if isinstance(leaf, Tracer)]
        self.failure, self.leaks, self.was_committed = (
            trace.failure,
            trace.scopes.shielded_leaks,
            trace.is_committed,
        )
        self.writes, self.delivered = environment.pending_writes(), environment.delivered
        self.effects, self.stretch = self._effects(), trace.scopes.conditional
        self.checks = len(self.stretch.checks) if self.stretch else 0

    def _effects(self) -> object:
        trace = self.environment.trace
        contents = [
            x.held if x.concrete is None else x.concrete.tobytes()
            for x in (*self.arrays, *trace.memory.changed())
        ]
        return trace.recording.journal.position, self.environment.arrivals, contents

    def has_leaked(self) -> bool:
        """Whether a differentiated argument reached untraced code. The caller deals with that."""
        scopes = self.environment.trace.scopes
        found, scopes.shielded_leaks = scopes.shielded_leaks > self.leaks, self.leaks
        return found

    def has_committed(self) -> bool:
        return self.environment.trace.is_committed and not self.was_committed

    def has_written(self) -> bool:
        """To objects outside, which the rest of the function may read."""
        return (self.writes, self.delivered) != (
            self.environment.pending_writes(),
            self.environment.delivered,
        )

    def undo(self) -> bool:
        """Whether it is now as if nothing had been traced."""
        trace = self.environment.trace
        if self.has_committed() or self.effects != self._effects() or (self.has_written() and self.writes):
            return False
        if self.has_written():
            trace.retrace_always("a custom rule writes to an object outside it")
            self.environment.refresh()
        if self.stretch:
            del self.stretch.checks[self.checks :]
        trace.failure, trace.scopes.shielded_leaks = self.failure, self.leaks
        return True


def has_pending_writes(environment: Environment) -> bool:
    """Untraced code would not see these."""
    return bool(environment.writes() or environment.trace.memory.changed())
