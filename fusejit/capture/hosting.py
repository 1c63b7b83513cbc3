"""A library call as a host call, if a plan can be given its arguments again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from fusejit import tree
from fusejit.capture import handover
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Trust, is_foreign, subject_of
from fusejit.capture.origins import name_of
from fusejit.capture.snapshots import deep_copy
from fusejit.errors import TraceError
from fusejit.introspection import module_name
from fusejit.plans.recording import Slot
from fusejit.plans.steps import Constant, constant
from fusejit.surface.operations import written_by
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.host import Request, host_call, replayed_outcome
from fusejit.tracing.locations import user_line
from fusejit.tracing.reals import can_go_eager, go_eager
from fusejit.tracing.trace import Function, located, operation


def as_constant(environment: Environment, real: object) -> Constant:
    """A pure function, or an object that pure calls have made, as it is now."""
    if id(real) in environment.made or id(getattr(real, "__self__", None)) in environment.made:
        return Constant(deep_copy(real), name_of(real))  # the same code has made it in every trace
    return constant(real)


def _for_plan(environment: Environment, leaf: object) -> object:
    if not is_foreign(leaf):
        return leaf if environment.trace.is_eager else as_array(leaf)
    subject = subject_of(leaf)
    if subject.trust in (Trust.RANDOM, Trust.HOSTED) and subject.slot is not None:
        environment.generators.note(subject.real)
        return subject.slot
    return as_constant(environment, subject.real) if subject.trust is Trust.PURE else leaf


@operation
def on_host(
    environment: Environment,
    function: Function,
    slot: Slot | None,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    label: str,
    *,
    is_effect: bool,
    is_shared: bool = False,
) -> object:
    """`slot` holds `function`, if that is a method of an object that differs between calls."""
    trace = environment.trace
    if is_effect:
        environment.check_runs_once(f"it draws random numbers from {label} ({user_line()})")
        environment.generators.note(function)
    is_leaf = lambda part: type(part) not in (tuple, list, dict)
    leaves, structure = tree.flatten((tuple(args), dict(kwargs)), is_leaf)
    given, named = structure.unflatten([_for_plan(environment, leaf) for leaf in leaves])
    written = written_by(function, given, named)
    request = Request(slot or as_constant(environment, function), given, named, label, written)
    if trace.is_eager and is_effect and trace.recording.journal.is_replaying:
        result = replayed_outcome(trace, request)
        is_generator = module_name(type(result)).partition(".")[0] in ("numpy", "random") and not hasattr(
            result, "dtype"
        )
        return (
            environment.proxy(result, Trust.RANDOM, label)
            if is_generator
            else handover.adopt(environment, result, label)
        )
    # Unknown code may have been given the object, and the arrays that it holds.
    is_exposed = trace.is_committed and is_shared
    if not (trace.is_eager or is_exposed) and request.is_replayable():
        try:
            if any(isinstance(leaf, Guest) and not leaf._is_hostable for leaf in request.flatten()[0]):
                raise TraceError(f"{label} cannot be compiled for another library's array.")
            return host_call(trace, request, is_effect=is_effect, is_shared=is_shared)
        except TraceError as error:
            if trace.depth or not can_go_eager(trace):
                raise located(error) from None
            go_eager(trace, str(located(error)))
    return handover.call_unknown(environment, function, args, kwargs, label)
