"""Calls of pure functions: by a rule or on the host if an argument is traced, and else just once."""

from __future__ import annotations

import functools
import inspect
import math
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusejit.capture import handover, sources
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Proxied, Trust, is_foreign, real_of, subject_of
from fusejit.capture.hosting import on_host
from fusejit.capture.origins import Origin, draws_random_numbers, is_impure_call, origin_of
from fusejit.ir.graph import nodes_behind
from fusejit.surface.distributions import compiled_distribution
from fusejit.surface.functions.polynomials import polyval
from fusejit.surface.operations import perform
from fusejit.surface.registry import SOLVERS, call_function, find, find_by_name, name_of
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import asarray, is_traced, objects_in, run_concrete, varies
from fusejit.tracing.host import Request
from fusejit.tracing.layout import is_supported
from fusejit.tracing.locations import user_line
from fusejit.tracing.reals import to_keep
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import LARGEST_GUARD, Function, refuse
from fusejit.tracing.tracer import Tracer, wrap_concrete
from fusejit.tree import is_named_tuple

UNINITIALISED = (np.empty, np.empty_like)


def trusts_in(things: object) -> set[Trust]:
    return {subject_of(part).trust for part in objects_in(things) if is_foreign(part)}


def call(
    environment: Environment,
    subject: Proxied,
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, object],
) -> object:
    solve = None if environment.trace.is_eager else find_by_name(function, SOLVERS)
    if solve and (solution := solve(environment, function, args, kwargs)) is not NotImplemented:
        return solution
    is_consumer = function is math.fsum or (function is np.fromiter and len(args) + len(kwargs) == 2)
    if is_consumer and args and isinstance(args[0], Iterator):
        args = (list(args[0]), *args[1:])  # to see whether it yields traced values
    if subject.trust is Trust.PURE:  # NumPy reads a deque as it does a list
        args = tuple(list(part) if type(part) is deque else part for part in args)
    parts = list(objects_in([args, kwargs]))
    without_rule = functools.partial(_without_rule, environment, subject, function, args, kwargs, parts)
    is_traceable = subject.trust is Trust.PURE and any(map(varies, parts))
    rule = is_traceable and (compiled_distribution(function, without_rule) or _rule_for(function, args))
    request, nest = Request(function, args, kwargs, name_of(function)), environment.trace.memory.nest
    if not rule:
        made = nest.make_array(request) if nest is not None and is_traceable else NotImplemented
        return without_rule() if made is NotImplemented else made
    return perform(environment.trace, functools.partial(rule, *args, **kwargs), request)


def _without_rule(
    environment: Environment,
    subject: Proxied,
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    parts: list[object],
) -> object:
    trace, trusts, label = environment.trace, trusts_in(parts), subject.label
    if trusts & {Trust.NONE, Trust.LOGGER} or is_impure_call(args, kwargs):
        return handover.call_unknown(environment, function, args, kwargs, label)
    if subject.trust is Trust.SEEDED or Trust.SEEDED in trusts:
        environment.check_runs_once(f"it draws random numbers from {label} ({user_line()})")
    elif Trust.RANDOM in trusts or (subject.trust is Trust.PURE and draws_random_numbers(function)):
        # Most of these draw only with some options, and their source shows whether this call does.
        if (
            trusts <= {Trust.PURE}
            and type(function) is types.FunctionType
            and sources.needs_gradient(trace, parts)
        ):
            result = sources.follow(environment, function, args, kwargs, parts)
            if result is not sources.NOT_FOLLOWED:
                return result
        environment.generators.note_default()
        # A plan would draw from a copy of any generator that such an object holds.
        if any(id(real_of(x)) in environment.made for x in (getattr(function, "__self__", None), *parts)):
            return handover.call_unknown(environment, function, args, kwargs, label)
        return on_host(environment, function, None, args, kwargs, name_of(function), is_effect=True)
    needs_data = Trust.HOSTED in trusts or not all(
        _is_forceable(environment, part) for part in parts if varies(part)
    )
    is_followed = subject.trust is Trust.PURE and not trusts & {Trust.HOSTED, Trust.SEEDED}
    is_wanted = needs_data if trace.visit is None and not trace.depth else sources.holds_data(parts)
    if is_followed and (is_wanted or sources.is_helper_class(environment, function, parts)):
        if (result := sources.follow(environment, function, args, kwargs, parts)) is not sources.NOT_FOLLOWED:
            return result
        if trace.depth:  # the rule's own operation becomes the host call
            raise refuse(f"{name_of(function)} cannot be compiled.")
    if needs_data and subject.trust is Trust.PURE and Trust.SEEDED not in trusts:
        return on_host(environment, function, None, args, kwargs, name_of(function), is_effect=False)
    # A method may give out a view of its object's memory.
    is_method = id(getattr(function, "__self__", None)) in environment.made
    calls_back = Trust.CALLING in trusts or any(
        callable(x) and not is_foreign(x) and environment.is_inside(x) for x in parts
    )
    trust = Trust.CALLING if calls_back else subject.trust
    if calls_back:
        args, kwargs = sources.watching_objectives(environment, function, (tuple(args), dict(kwargs)))
    if subject.trust is Trust.SEEDED or is_method or trace.is_eager:
        result = _call_directly(environment, function, args, kwargs)
    else:
        args, kwargs = _plain((args, kwargs), None)
        result = run_concrete(_zeroed(function) if function in UNINITIALISED else function, args, kwargs)
    return adopt(environment, result, trust, f"{label}()", is_shared=is_method and trust is not Trust.SEEDED)


def _is_forceable(environment: Environment, operand: object) -> bool:
    """Whether to compute `operand` now, under a guard: it is a size or a setting, likely to recur."""
    if type(operand) is not Tracer:
        return type(operand) is Number
    value = operand.value
    if not value.shape and value.dtype.kind in "biu":
        return True
    if value.nbytes > LARGEST_GUARD or environment.trace.scopes.is_differentiated(value):
        return False
    behind = [value, *[part for node in nodes_behind([value], lambda _: False) for part in node.inputs]]
    return all(part.node is not None or part in environment.captured or not part.shape for part in behind)


def _call_directly(
    environment: Environment, function: Function, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Of a function that may keep its arguments, or write to them."""
    forced: list[tuple[Tracer, np.ndarray, np.ndarray]] = []
    # These only move the items of a list about, and may do it in place.
    is_mover = getattr(function, "__name__", None) in ("shuffle", "choice", "choices", "sample")
    is_mover = is_mover and (function.__name__ == "shuffle" or function.__module__ == "random")
    given = [part if is_mover and type(part) is list else _plain(part, forced) for part in args]
    result = function(*given, **_plain(dict(kwargs), forced))
    for tracer, array, before in forced:
        if array.tobytes() != before.tobytes():
            tracer[...] = array
    return result


def _plain(thing: Any, forced: list[tuple[Tracer, np.ndarray, np.ndarray]] | None) -> Any:
    """`thing` as a library needs it. With no `forced`, concrete arrays are left to be unwrapped later."""
    kind = type(thing)
    if next(objects_in(thing), None) is None:
        return thing
    if is_traced(thing) and thing._trace.is_eager:
        return to_keep(thing._trace, [thing])[0]
    if kind is Number:
        return thing.pin()
    if issubclass(kind, Tracer):
        return _plain_array(thing, forced)
    if kind is dict:
        return {key: _plain(value, forced) for key, value in thing.items()}
    if kind is slice:
        return slice(*_plain([thing.start, thing.stop, thing.step], forced))
    if issubclass(kind, list | tuple):
        items = [_plain(item, forced) for item in thing]
        return items if issubclass(kind, list) else tuple(items)
    return real_of(thing)


def _plain_array(tracer: Tracer, forced: list[tuple[Tracer, np.ndarray, np.ndarray]] | None) -> object:
    if tracer.concrete is not None:
        return tracer if forced is None else np.asarray(tracer)
    given = tracer.forced()
    if tracer.is_mutable and forced is None:
        # It is a copy, so neither side may be written to while the library or a view holds it.
        given.flags.writeable = False
        tracer.storage.loans += (weakref.ref(given),)
    elif tracer.is_mutable and forced is not None:
        forced.append((tracer, given, given.copy()))
    return given


def adopt(environment: Environment, result: Any, trust: Trust, label: str, *, is_shared: bool) -> object:
    """The stand-in of something that a pure call gave back, and that some object may hold if `is_shared`."""
    kind = type(result)
    if is_atom(result) or environment.is_inside(result):
        return result
    if environment.trace.is_eager and hasattr(kind, "__array__"):
        return result
    if kind is np.ndarray and is_supported(result.dtype) and result.dtype.isnative:
        tracer = wrap_concrete(result)
        if is_shared:
            tracer.storage.lend_for_good()
        return tracer
    if kind is tuple or kind is list or is_named_tuple(kind):
        items = [adopt(environment, item, trust, label, is_shared=is_shared) for item in result]
        return items if kind is list else tuple.__new__(kind, items)
    if issubclass(kind, type | types.ModuleType) or origin_of(result) is Origin.USER:
        return environment.substitute(result)
    if not inspect.isroutine(result):
        environment.made[id(result)] = result
    return environment.proxy(result, trust, label)


def _zeroed(make: Callable[..., Any]) -> Function:
    """Arbitrary contents would differ from trace to trace, and a plan would have to store them."""

    def make_zeros(*args: object, **kwargs: object) -> object:
        array = make(*args, **kwargs)
        if is_supported(array.dtype):
            array.fill(0)
        return array

    return make_zeros


def _rule_for(function: Any, args: Sequence[Any]) -> Function | None:
    """What to call in place of `function`, on traced arguments."""
    owner = getattr(function, "__self__", function)
    if type(owner) is np.ufunc:
        return functools.partial(_call_ufunc, function)
    if type(function) is np.poly1d and len(args) == 1:
        return functools.partial(polyval, function.coeffs)
    if function is np.ndenumerate and len(args) == 1:
        return _enumerate
    if owner is np.r_ or owner is np.c_:
        items = args[0] if type(args[0]) is tuple else args
        return None if any(type(item) in (slice, str) for item in items) else lambda key: _join(owner, items)
    return None if find(function) is None else lambda *args, **kwargs: call_function(function, args, kwargs)


def _call_ufunc(function: Function, /, *args: object, **kwargs: object) -> object:
    # NumPy does not look for overrides inside a list. The second argument of `at` is an index.
    is_at = function.__name__ == "at"
    operands = [
        asarray(part)
        if issubclass(type(part), list | tuple)
        and any(map(varies, objects_in(part)))
        and not (is_at and k == 1)
        else part
        for k, part in enumerate(args)
    ]
    return function(*operands, **kwargs)


def _enumerate(given: object) -> Iterator[tuple[tuple[int, ...], Tracer]]:
    array = asarray(given)
    return ((index, array[index]) for index in np.ndindex(array.shape))


def _join(joiner: object, items: Sequence[Any]) -> object:
    """`np.r_[...]` or `np.c_[...]` of arrays and numbers."""
    dtype = np.result_type(*[asarray(item) if type(item) in (list, tuple) else item for item in items])
    arrays = [np.atleast_1d(asarray(item, dtype)) for item in items]
    if joiner is np.r_:
        return np.concatenate(arrays)
    return np.concatenate([array[:, None] if array.ndim == 1 else array for array in arrays], axis=-1)
