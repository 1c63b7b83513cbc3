"""Host calls: steps of a plan that run a real function on real values, between the kernels."""

from __future__ import annotations

import enum
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from fusejit import ops, tree
from fusejit.errors import TraceError
from fusejit.ir import Array, Value, apply, apply_many
from fusejit.plans.effects import HostEffect
from fusejit.plans.recording import Slot, content_of
from fusejit.plans.signature import Identical, describe, is_device_array
from fusejit.plans.steps import Admit, Constant, constant
from fusejit.regions.rules import NoDerivative
from fusejit.tracing import traps
from fusejit.tracing.atoms import are_atoms, is_atom
from fusejit.tracing.conversion import value_of
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.layout import copy_order, is_supported
from fusejit.tracing.locations import user_line
from fusejit.tracing.operand import Operand
from fusejit.tracing.reals import constant_array, read_only, to_read
from fusejit.tracing.scalars import Number, pinned
from fusejit.tracing.scopes import Check, Stretch, all_of, describe_leak
from fusejit.tracing.texts import Template
from fusejit.tracing.trace import Function, Trace
from fusejit.tracing.tracer import Kind, Tracer, wrap_concrete

LONGEST_LIST = 32  # a longer list of constants is one constant
IN_PLACE_OPTIONS = ("inplace", "in_place")
_BY_VALUE = (bool, str, bytes, type(None))


class Request(NamedTuple):
    """A call to make. A `Slot` or a `Constant` among its parts stands for what it holds."""

    function: Function | Slot | Constant
    args: Sequence[object]
    kwargs: Mapping[str, object]
    name: str
    written: Sequence[object] = ()  # the arrays among the arguments that it writes to

    def flatten(self) -> tuple[list[object], tree.Structure]:
        function = constant(self.function) if callable(self.function) else self.function
        return tree.flatten((function, tuple(self.args), dict(self.kwargs)), _is_leaf)

    def is_replayable(self) -> bool:
        """Whether a plan can give the function the same arguments again."""
        leaves, structure = self.flatten()
        return _has_plain_keys(structure) and all(map(_is_replayable, leaves))


def _is_leaf(item: object) -> bool:
    kind = type(item)
    if kind is list or kind is tuple:
        return len(item) > LONGEST_LIST and are_atoms(item)  # type: ignore[arg-type]
    return kind is not dict and kind is not Template


def _has_plain_keys(structure: tree.Structure) -> bool:
    return are_atoms(structure.keys) and all(map(_has_plain_keys, structure.children))


def _is_replayable(leaf: object) -> bool:
    kind = type(leaf)
    if issubclass(kind, type):  # a dtype or a category of warning, never the mirror of a user's class
        return issubclass(leaf, Warning) or leaf.__module__ in ("builtins", "numpy", "ml_dtypes")  # type: ignore[arg-type]
    if kind is np.ndarray:
        return not leaf.dtype.hasobject  # type: ignore[attr-defined]
    return issubclass(kind, Operand | Slot | Constant | list | slice) or is_atom(leaf)


def as_plan_constant(leaf: Any) -> Slot | Constant:
    kind = type(leaf)
    if kind is Slot or kind is Constant:
        found: Slot | Constant = leaf
        return found
    if kind is slice:
        leaf = slice(
            *[end if is_atom(end) else operator.index(end) for end in (leaf.start, leaf.stop, leaf.step)]
        )
    if kind is np.ndarray:
        return constant_array(leaf)
    return (
        Constant(leaf.copy() if kind is list else leaf, repr(leaf))
        if kind in (list, tuple, slice)
        else constant(leaf)
    )


class Outcome(NamedTuple):
    result: object
    given: list[Any]  # the leaves of the arguments, as the function has left them


@dataclass(frozen=True)
class Invocation:
    """Makes a request's call, from its leaves."""

    structure: tree.Structure
    written: tuple[int, ...]
    errors: tuple[tuple[str, str], ...]  # for `np.errstate`
    copies: bool = False  # for a function that takes no read-only array. It must leave them as they are.

    def __call__(self, *leaves: object) -> Outcome:
        given: list[Any] = [read_only(leaf) if type(leaf) is np.ndarray else leaf for leaf in leaves]
        lent = [k for k, leaf in enumerate(leaves) if type(leaf) is np.ndarray] if self.copies else []
        for position in {*self.written, *lent}:
            given[position] = given[position].copy(order="K")
        outcome = self._call(given)
        if any(k not in self.written and given[k].tobytes() != np.asarray(leaves[k]).tobytes() for k in lent):
            raise ValueError("the function has written to a read-only array")
        return outcome

    def _call(self, given: list[Any]) -> Outcome:
        function, args, kwargs = self.structure.unflatten(given)
        if not self.errors:
            return Outcome(function(*args, **kwargs), given)
        with np.errstate(**dict(self.errors)):  # type: ignore[arg-type]
            return Outcome(function(*args, **kwargs), given)


class Form(enum.Enum):
    """What a plan makes of one leaf of a result."""

    GIVEN = enum.auto()
    VIEW = enum.auto()
    ARRAY = enum.auto()
    SCALAR = enum.auto()
    NUMBER = enum.auto()
    VALUE = enum.auto()
    OBJECT = enum.auto()


def _outlined(outcome: Outcome, written: tuple[int, ...]) -> list[object]:
    """All that the rest of the plan relies on, and then each leaf as kernels take it."""
    leaves, structure = tree.flatten(outcome.result, _is_result_leaf)
    arrays = {id(each): k for k, each in enumerate(outcome.given) if _is_array(each)}
    forms: list[tuple[Form, object]] = []
    parts: list[object] = []
    for leaf in leaves:
        if id(leaf) in arrays:
            form: tuple[Form, object] = Form.GIVEN, arrays[id(leaf)]
        elif _is_view(leaf, [outcome.given[k] for k in arrays.values()]):
            (is_supported_view, detail), leaf = _form_of(leaf)
            form = Form.VIEW, detail if is_supported_view is Form.ARRAY else None
        else:
            form, leaf = _form_of(leaf)
        forms.append(form)
        parts.append(leaf)
    for position in written:
        form, part = _form_of(outcome.given[position])
        forms.append(form)
        parts.append(part)
    return [(structure, tuple(forms)), *parts]


def _is_result_leaf(item: object) -> bool:
    kind = type(item)
    return not (
        kind in (tuple, list, dict) or (tree.is_named_tuple(kind) and not getattr(item, "__dict__", None))
    )


def _is_array(item: object) -> bool:
    return type(item) is np.ndarray or is_device_array(item)


def _is_view(leaf: object, arrays: Sequence[Array]) -> bool:
    if not (isinstance(leaf, np.ndarray) or is_device_array(leaf)) or leaf.base is None:  # type: ignore[attr-defined]
        return False
    return any(np.may_share_memory(leaf, array) for array in arrays)


def _form_of(leaf: Any) -> tuple[tuple[Form, object], object]:
    kind = type(leaf)
    if _is_array(leaf) and is_supported(leaf.dtype):
        order = copy_order(leaf.shape, leaf.strides)
        is_writeable = kind is not np.ndarray or leaf.flags.writeable
        memory = leaf.transpose(order).astype(leaf.dtype.newbyteorder("="), order="C", copy=False)
        memory = memory.copy() if kind is np.ndarray and not memory.flags.aligned else memory
        return (Form.ARRAY, (kind, leaf.shape, leaf.dtype, order, is_writeable)), memory
    if issubclass(kind, np.generic) and is_supported(leaf.dtype):
        return (Form.SCALAR, kind), np.asarray(leaf)
    if kind in (float, int, complex):
        return (Form.NUMBER, kind), leaf
    if kind in _BY_VALUE or issubclass(kind, np.dtype | np.str_):
        return (Form.VALUE, (kind, leaf)), leaf
    return (Form.OBJECT, kind), leaf


def run_on_host(trace: Trace, request: Request, *, is_effect: bool) -> tuple[list[object], Invocation, Slot]:
    """Make the call, and have the plan make it too. Gives the request's leaves and the `Outcome`."""
    if is_effect:
        trace.before_message()
    trace.leave_library(f"{request.name} has no rule")
    leaves, structure = request.flatten()
    if trace.warning_scopes:
        trace.retrace_always(f"it calls {request.name} ({user_line()}) under filters of its own for warnings")
    operands = [leaf for leaf in leaves if isinstance(leaf, Operand)]
    if any(type(operand) is Tracer and operand.concrete is None for operand in operands):
        trace.count_forced()
    reals = iter(to_read(trace, operands))
    items = [next(reals) if isinstance(leaf, Operand) else as_plan_constant(leaf) for leaf in leaves]
    written = tuple(k for k, leaf in enumerate(leaves) if any(leaf is target for target in request.written))
    # Told not to copy, a library may still copy a read-only array, and its write would be lost.
    copies = request.kwargs.get("copy") is False or any(
        request.kwargs.get(k) is True for k in IN_PLACE_OPTIONS
    )
    invocation = Invocation(structure, written, () if is_effect else traps.settings(trace), copies)
    if is_effect:
        trace.before_effect()
    try:
        try:
            outcome = trace.recording.host_call(invocation, items, request.name, user_line(), is_effect)
        except (ValueError, BufferError) as error:
            if is_effect or copies or "read-only" not in str(error):
                raise
            invocation = replace(invocation, copies=True)  # Cython asks for memory that it never writes to
            outcome = trace.recording.host_call(invocation, items, request.name, user_line(), False)
    except Exception as error:
        if "read-only" in str(error) and not is_effect:
            raise TraceError(f"{request.name} writes to an array, which cannot be compiled.") from None
        # The user's code may catch this. A plan has no guard for it, so such a call is always traced.
        trace.retrace_always(f"{user_line()}: it catches an error from {request.name}")
        raise
    return leaves, invocation, outcome


def host_call(trace: Trace, request: Request, *, is_effect: bool = False, is_shared: bool = False) -> object:
    """The result of a replayable request, traced. `is_shared`: some object may hold that result too."""
    trace.count_operation()
    for target in request.written:
        if not isinstance(target, Tracer) or target.storage.is_on_loan():
            raise TraceError(f"{request.name} writes to an array that untraced code also holds.")
        target.check_writeable()
    leaves, invocation, outcome = run_on_host(trace, request, is_effect=is_effect)
    recording = trace.recording
    outlined = recording.call(_outlined, outcome, invocation.written)
    structure, forms = recording.guard(operator.getitem, outlined, 0)
    found = {form for form, _ in forms}
    if (Form.VIEW, None) in forms or (Form.VIEW in found and trace.is_committed):
        raise TraceError(f"{request.name} gives a view of a traced array, which cannot be compiled.")
    tracers = [part for leaf in leaves if isinstance(leaf, Operand) for part in traced_parts(leaf)]
    smooth = [_could_have_gradient(*pair) for pair in zip(forms, outlined.content[1:], strict=True)]
    is_tracked = all(
        form in (Form.ARRAY, Form.SCALAR) for (form, _), has in zip(forms, smooth, strict=True) if has
    )
    bar = _bar_gradient(trace, tracers, request.name, is_tracked) if any(smooth) else None
    for tracer in tracers if found & {Form.OBJECT, Form.VIEW} else ():
        tracer.storage.lend_for_good()

    def stand_in(position: int, form: Form, detail: Any) -> object:
        if form is Form.GIVEN or form is Form.VALUE:
            return leaves[detail] if form is Form.GIVEN else detail[1]
        slot = recording.call(operator.getitem, outlined, position + 1)
        if form is Form.NUMBER:
            return Number(trace, slot)
        if form is Form.OBJECT:
            return trace.environment.hosted(slot, f"{request.name}()", is_effect)
        if form is Form.VIEW:
            view = _array_in(trace, slot, *detail, is_shared=True)
            view.frozen, view.storage.viewed_by = False, request.name
            return view
        if form is Form.SCALAR:
            return Tracer.over(trace.memory.new(recording.bind(slot, None)), (), Kind.SCALAR)
        return _array_in(
            trace, recording.call(_copied, slot) if is_shared else slot, *detail, is_shared=is_shared
        )

    stand_ins = [stand_in(position, *pair) for position, pair in enumerate(forms)]
    for new, has_gradient in zip(stand_ins, smooth, strict=True):
        if bar is not None and has_gradient and isinstance(new, Tracer):
            new.storage.replace(bar(new.storage.value))
    for position, new in zip(invocation.written, stand_ins[structure.leaf_count :], strict=True):
        target = leaves[position]
        assert isinstance(target, Tracer)
        target.write(value_of(new))
    return structure.unflatten(stand_ins[: structure.leaf_count])


def _bar_gradient(
    trace: Trace, given: Sequence[Tracer], name: str, is_tracked: bool
) -> Callable[[Value], Value] | None:
    """Gives what marks a result, so that only a gradient that needs it is refused. Else they all are."""
    called = name if trace.visit is None else f"{trace.visit.name}, and there to {name}"
    fate = f"is given to {called}, which has no gradient"
    if not (is_tracked and trace.scopes.can_force) or trace.session is not None:
        trace.scopes.leak([tracer.value for tracer in given], fate)
    elif values := [tracer.value for tracer in given if trace.scopes.is_differentiated(tracer.value)]:
        return lambda result: apply(NoDerivative(describe_leak(fate)), result, *values)
    return None


def traced_parts(operand: object) -> Sequence[Tracer]:
    return (
        operand._parts() if isinstance(operand, Guest) else [operand] if isinstance(operand, Tracer) else []
    )


def _could_have_gradient(pair: tuple[Form, object], part: Any) -> bool:
    form = pair[0]
    if form in (Form.ARRAY, Form.VIEW, Form.SCALAR):
        return ops.is_differentiable(part.dtype)
    return form is Form.OBJECT or (form is not Form.GIVEN and type(part) not in (int, bool, type(None)))


def _copied(array: Array) -> Array:
    return array.copy()


def _array_in(
    trace: Trace, slot: Slot, kind: type, shape: object, dtype: np.dtype, order: tuple[int, ...],
    is_writeable: bool, *, is_shared: bool,
) -> Tracer:  # fmt: skip
    array = slot.content
    if trace.on_device and kind is np.ndarray:
        trace.retrace_always(f"{user_line()}: it makes a NumPy array beside CuPy's in every call")
        return wrap_concrete(array.transpose(np.argsort(order)))
    value = trace.recording.bind(slot, tuple(stride // array.itemsize for stride in array.strides))
    tracer = Tracer.over(trace.memory.new(value), order, Kind.ARRAY)
    tracer.frozen, tracer.is_swapped = not is_writeable, not dtype.isnative
    trace.memory.has_swapped |= tracer.is_swapped
    if is_shared:
        tracer.storage.lend_for_good()
    else:
        tracer.storage.made = slot
    return tracer


def replayed_outcome(trace: Trace, request: Request) -> object:
    """In an eager trace: the result of an effect that this call has made already."""
    outcome: Outcome = trace.recording.journal.perform(_never)
    leaves = request.flatten()[0]
    own = {id(theirs): ours for theirs, ours in zip(outcome.given, leaves, strict=False) if _is_array(ours)}
    for theirs in outcome.given:
        if any(own.get(id(theirs)) is target for target in request.written):
            own[id(theirs)][...] = theirs  # type: ignore[index]
    return own.get(id(outcome.result), outcome.result)


def _never() -> Outcome:
    raise AssertionError("the journal holds this effect")


@dataclass(frozen=True)
class NestedInvocation:
    """An `Invocation` from inside a graph, which supplies only the arrays."""

    invocation: Invocation
    leaves: tuple[Constant | Identical | Kind, ...]

    def __call__(self, *arrays: Array) -> Outcome:
        remaining = iter(arrays)

        def real(leaf: Constant | Identical | Kind) -> object:
            if not isinstance(leaf, Kind):
                return leaf.value
            array = next(remaining)
            return array if leaf is Kind.ARRAY else array[()] if leaf is Kind.SCALAR else array.item()

        return self.invocation(*map(real, self.leaves))


def host_effect(trace: Trace, request: Request) -> None:
    """A replayable request whose result is None. In a loop or a branch it becomes part of the graph."""
    stretch = trace.scopes.conditional
    if stretch is None:
        run_on_host(trace, request, is_effect=True)
        return
    trace.before_message()
    leaves, structure = request.flatten()
    add = functools.partial(_add_effect, trace, stretch, request.name, structure)
    if trace.memory.nest is None:
        add(*leaves)
    else:
        trace.memory.nest.for_each_type(add, *leaves)


def _add_effect(
    trace: Trace, stretch: Stretch, name: str, structure: tree.Structure, *leaves: object
) -> None:
    values: list[Value] = []

    def place(leaf: object) -> Constant | Identical | Kind:
        leaf = as_array(leaf)
        leaf = pinned(leaf) if type(leaf) is Number and leaf.is_pinned else leaf
        if isinstance(leaf, Tracer | Number):
            values.append(value_of(leaf))
            return leaf.kind if isinstance(leaf, Tracer) else Kind.PYTHON
        if not isinstance(leaf, Slot | Guest):
            return as_plan_constant(leaf)  # type: ignore[return-value]
        described = describe(content_of(leaf))
        if isinstance(leaf, Guest) or not isinstance(described, Identical) or described.value is None:
            raise TraceError(f"{name} cannot be given this object in {stretch.name}.")
        trace.recording.steps.append(Admit(leaf.number, described))
        return described

    effect = NestedInvocation(Invocation(structure, (), ()), tuple(map(place, leaves)))
    gate = all_of([trace.evaluator.gate(), *(trace.memory.nest.assumed if trace.memory.nest else ())])
    (done,) = apply_many(HostEffect(effect, name), gate, *values)
    stretch.checks.append(Check(done, None))
    stretch.has_effects = True
