"""Going through a library's own Python, as through the user's.

Only a call with a traced argument is followed. If its source does not trace well, the trace starts again
and makes it a host call.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Mapping, Sequence
from functools import partial, wraps
from typing import Any, TypeVar, cast

import numpy as np

from fusejit.capture import functions
from fusejit.capture.bytecode import cannot_be_followed
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Trust, is_foreign
from fusejit.capture.origins import is_python_class
from fusejit.errors import TraceError
from fusejit.introspection import module_name
from fusejit.ir import Value
from fusejit.ir.graph import nodes_behind
from fusejit.plans.interrupts import is_interrupt
from fusejit.surface.registry import name_of, public_name
from fusejit.tracing.conversion import is_traced, objects_in, varies
from fusejit.tracing.guests import Guest
from fusejit.tracing.locations import entered_from, user_line
from fusejit.tracing.scalars import Number
from fusejit.tracing.scopes import describe_leak
from fusejit.tracing.trace import Function, Trace, located, refuse
from fusejit.tracing.tracer import Tracer
from fusejit.tracing.visits import Visit
from fusejit.tree import flatten, is_named_tuple

T = TypeVar("T")

# The derivative of a solver's steps is not that of its solution.
SOLVER_PACKAGES = ("scipy.optimize", "scipy.integrate", "scipy.differentiate", "scipy.sparse.linalg")
NOT_FOLLOWED = object()


class Followed:
    """Marks the subclass whose instances hold traced values, and whose methods are copies."""


class FollowedMember:
    """A method or a property of such a class."""

    def __init__(self, environment: Environment, function: types.FunctionType, is_property: bool) -> None:
        self.environment, self.function, self.is_property = environment, function, is_property

    def __get__(self, instance: object, owner: type | None = None) -> object:
        copy = _copy_of(self.environment, self.function)
        return copy(instance) if self.is_property else types.MethodType(copy, instance)


def holds_data(parts: Sequence[object]) -> bool:
    """Whether a call inside a visit cannot be folded. An integer is nearly always a size."""
    return any(
        issubclass(type(part), Followed)
        or (varies(part) and not (type(part) is Number and (part.is_pinned or type(part.known) is int)))
        for part in parts
    )


def is_helper_class(environment: Environment, function: object, parts: Sequence[object]) -> bool:
    """Whether a library is making an object around an array that traced values may yet be written to."""
    is_followed = environment.trace.visit is not None and is_python_class(function)
    return is_followed and any(isinstance(part, Tracer) for part in parts)


def needs_gradient(trace: Trace, parts: Sequence[object]) -> bool:
    return any(isinstance(x, Tracer) and trace.scopes.is_differentiated(x.elements) for x in parts)


def follow(
    environment: Environment,
    function: Any,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    parts: Sequence[object],
) -> object:
    """The call's result, traced through its source. Or else NOT_FOLLOWED."""
    trace, visit = environment.trace, environment.trace.visit
    is_needed = bool(trace.depth) or not trace.scopes.can_force or needs_gradient(trace, parts)
    is_public = public_name(function) is not None
    has_callbacks = any(
        callable(x) and (is_public if is_foreign(x) else environment.is_inside(x)) for x in parts
    )
    is_solver = has_callbacks and module_name(function).startswith(SOLVER_PACKAGES)
    source = None if is_solver else _source_of(environment, function, is_needed)
    if visit is not None:
        if source is None and not is_public:  # it may write to an array whatever its flags say
            raise refuse(f"{name_of(function)} is compiled code.")
        is_better_hosted = is_public and visit.is_needed and not is_needed and not _holds_followed(parts)
        return NOT_FOLLOWED if source is None or is_better_hosted else source(*args, **kwargs)
    key = name_of(function), user_line(), is_needed
    is_foreign_data = any(isinstance(part, Guest) for part in parts) or (trace.on_device and not trace.depth)
    is_users = any(callable(x) and not is_foreign(x) and environment.is_inside(x) for x in parts)
    if source is None or is_foreign_data or is_users or key in environment.hosted_calls:
        return NOT_FOLLOWED
    if isinstance(function, type) or (trace.is_committed and not is_needed):
        return NOT_FOLLOWED
    recurs = partial(_recurs, environment)
    is_in_rule = bool(trace.depth)
    is_revocable = is_in_rule or not trace.is_committed
    visit = Visit(name_of(function), key, is_needed, is_in_rule, is_revocable, trace.operations, recurs)
    return _visited(environment, visit, partial(source, *args, **kwargs))


def watching_objectives(environment: Environment, function: object, arguments: T) -> T:
    """For an optimiser that runs as it is. Traced results of its objective would pass through its steps."""
    trace = environment.trace
    if not (trace.scopes.order and module_name(function).startswith("scipy.optimize")):
        return arguments
    message = describe_leak(f"is given to {name_of(cast(Function, function))}, which has no gradient")

    def watched(objective: Any) -> object:
        if not callable(objective) or is_foreign(objective) or not environment.is_inside(objective):
            return objective

        @wraps(objective, updated=())
        def call(*args: object, **kwargs: object) -> object:
            result = objective(*args, **kwargs)
            if needs_gradient(trace, list(objects_in(result))):
                raise located(TraceError(message))
            return result

        return call

    leaves, structure = flatten(arguments, lambda part: type(part) not in (tuple, list, dict))
    return cast(T, structure.unflatten([watched(leaf) for leaf in leaves]))


def _holds_followed(things: object) -> bool:
    return any(issubclass(type(part), Followed) for part in objects_in(things))


def _recurs(environment: Environment, value: Value) -> bool:
    nodes = nodes_behind([value], lambda _: False)
    behind = [value, *[part for node in nodes for part in node.inputs]]
    return all(part.node is not None or part in environment.captured for part in behind)


def _visited(environment: Environment, visit: Visit, run: Callable[[], object]) -> object:
    trace, name = environment.trace, visit.name
    trace.raise_if_failed()
    reason, leaks = trace.retrace_reason, [stretch.leak for stretch in trace.scopes.open]
    trace.visit, token = visit, entered_from.set(user_line())
    try:
        result = run()
        trace.raise_if_failed()
        if _holds_followed([result]) or not (visit.is_needed or _is_plain(result)):
            raise refuse(f"{name} gives an object of its own.")
        if trace.retrace_reason is not reason:
            trace.leave_library(str(trace.retrace_reason))
        if leaks != [stretch.leak for stretch in trace.scopes.open]:
            trace.leave_library("it takes the numbers out of an array", even_if_needed=True)
        return result
    except Exception as error:
        if is_interrupt(error) or isinstance(error, MemoryError) or not visit.is_revocable:
            raise
        cause = str(trace.failure or error).partition("\n")[0].removeprefix(f"{user_line()}: ")
        if not visit.is_in_rule:
            environment.given_up = environment.given_up or (visit.key, f"the source of {name}: {cause}")
        trace.failure = None
        raise refuse(f"{name} cannot be compiled.") from error
    finally:
        trace.visit = None
        entered_from.reset(token)


def _is_plain(result: object) -> bool:
    """Whether the user gets what a host call would give, and not an object whose methods are not followed."""
    if issubclass(type(result), tuple | list) and not getattr(result, "__dict__", None):
        return all(map(_is_plain, result))  # type: ignore[call-overload]
    return all(is_traced(part) or is_foreign(part) for part in objects_in(result)) and not (
        issubclass(type(result), tuple) and vars(result)
    )


def _source_of(environment: Environment, function: Any, is_needed: bool) -> Function | None:
    kind = type(function)
    if kind is type(np.sum):  # NumPy's Python seldom traces, where fusejit has no rule for it
        return _source_of(environment, function._implementation, is_needed) if is_needed else None
    if kind is types.FunctionType:
        return None if cannot_be_followed(function.__code__) else partial(_call_copy, environment, function)
    if kind is types.MethodType:
        method, owner = _source_of(environment, function.__func__, is_needed), function.__self__
        return method and partial(method, environment.proxy(owner, Trust.PURE, name_of(owner)))
    if kind is partial:
        inner = _source_of(environment, function.func, is_needed)
        return inner and partial(inner, *function.args, **function.keywords)
    if isinstance(function, type):
        if is_named_tuple(function):  # it only stores what it is given
            return function
        is_python = all(map(is_python_class, function.__mro__[:-1]))
        return partial(_instantiate, environment, function) if is_python else None
    call = getattr(kind, "__call__", None)  # noqa: B004
    is_python = type(call) is types.FunctionType and not isinstance(function, np.vectorize)
    return _source_of(environment, types.MethodType(call, function), is_needed) if is_python else None  # type: ignore[arg-type]


def _call_copy(
    environment: Environment, function: types.FunctionType, /, *args: object, **kwargs: object
) -> object:
    return _copy_of(environment, function)(*args, **kwargs)


def _copy_of(environment: Environment, function: types.FunctionType) -> types.FunctionType:
    copies = environment.registry(types.FunctionType)
    if id(function) not in copies:
        # Whoever reads the function by name must still get its proxy, which knows the rules.
        stand_in = environment.substitute(function)
        link = environment.seen[id(function)]
        if type(stand_in) is types.FunctionType and stand_in is not function:
            return stand_in
        copies[id(function)] = functions.copy_function(environment, function, link.place)
        environment.seen[id(function)] = link
    return copies[id(function)]


def _instantiate(environment: Environment, kind: type, /, *args: object, **kwargs: object) -> object:
    members: dict[str, object] = {}
    for base in reversed(kind.__mro__[:-1]):
        for name, member in vars(base).items():
            is_property = type(member) is property and member.fset is None
            code = member.fget if is_property else member
            members.pop(name, None)
            if type(code) is types.FunctionType:
                members[name] = FollowedMember(environment, code, is_property)
    subclass = type.__new__(type(kind), kind.__name__, (kind, Followed), members)
    return subclass(*args, **kwargs)
