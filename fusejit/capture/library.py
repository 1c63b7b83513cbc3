"""Calls into libraries: compiled where an argument is traced, and otherwise made for real."""

from __future__ import annotations

import functools
import math
import random
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from fusejit.capture.atoms import are_atoms, is_atom
from fusejit.capture.foreign import Target, Trust, is_foreign, proxy, real_of, target_of
from fusejit.capture.origins import Origin, draws_random_numbers, name_of, origin_of
from fusejit.ir import Value
from fusejit.ir.graph import nodes_behind
from fusejit.surface.distributions import compiled_distribution
from fusejit.surface.functions.polynomials import polyval
from fusejit.surface.registry import call_function, find
from fusejit.tracing.conversion import asarray, run_concrete
from fusejit.tracing.layout import is_supported
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import current_trace, operation, refuse, user_line
from fusejit.tracing.tracer import Tracer, wrap_concrete
from fusejit.tree import is_named_tuple

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

Arguments = tuple[tuple[Any, ...], dict[str, Any]]

UNINITIALISED = (np.empty, np.empty_like)
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
GENERATOR_MAKERS = ("default_rng", "RandomState", "Generator", "SeedSequence", "Random", *BIT_GENERATORS)


def is_traced(thing: Any) -> bool:
    return issubclass(type(thing), Operand)


def objects_in(thing: Any) -> Iterator[Any]:
    """Everything in nested lists, tuples, dicts and slices that is not a constant."""
    kind = type(thing)
    if kind is dict or kind is slice:
        yield from objects_in(list(thing.values()) if kind is dict else [thing.start, thing.stop, thing.step])
    elif not issubclass(kind, list | tuple):
        yield from () if is_atom(thing) else (thing,)
    elif not are_atoms(thing):
        for item in thing:
            yield from objects_in(item)


def varies(thing: Any) -> bool:
    """Whether `thing` is traced, and may hold other numbers in another call."""
    return is_traced(thing) and (type(thing) is not Tracer or thing.concrete is None)


class Library:
    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.captured: set[Value] = set()
        self.loans: list[np.ndarray] = []
        self.made: dict[int, Any] = {}  # the objects that libraries have given back

    def proxy(self, real: Any, trust: Trust, label: str) -> Any:
        return proxy(Target(self, real, trust, label))

    def attribute(self, target: Target, name: str) -> Any:
        found, label = getattr(target.real, name), f"{target.label}.{name}"
        if current_trace() is not self.environment.trace:
            return found
        self._use(target)
        return self.adopt(found, target.trust, label, is_shared=True)

    def call(self, target: Target, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if current_trace() is not self.environment.trace:  # a method of a class that the trace defined
            return function(*map(real_of, args), **kwargs)
        is_consumer = function is math.fsum or (function is np.fromiter and len(args) + len(kwargs) == 2)
        if is_consumer and args and isinstance(args[0], Iterator):
            args = (list(args[0]), *args[1:])  # to see whether it yields traced values
        if target.trust is Trust.PURE:  # NumPy reads a deque as it does a list
            args = tuple(list(part) if type(part) is deque else part for part in args)
        parts = list(objects_in([args, kwargs]))
        for_real = functools.partial(self._call_for_real, target, function, args, kwargs, parts)
        if target.trust is Trust.PURE and any(map(varies, parts)):
            if (method := compiled_distribution(function, for_real)) is not None:
                return operation(method)(*args, **kwargs)
            if (compiled := _compiled_call(function, args, kwargs)) is not NotImplemented:
                return compiled
        return for_real()

    def _call_for_real(
        self, target: Target, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], parts: list[Any]
    ) -> Any:
        if target.trust is Trust.PURE and not all(map(self._is_forceable, filter(varies, parts))):
            return call_function(function, args, kwargs)
        target = target._replace(trust=self._trust_in_call(target, function, args, kwargs, parts))
        self._use(target)
        # A method may give out a view of its object's memory.
        is_method = id(getattr(function, "__self__", None)) in self.made
        is_shared = target.trust is Trust.NONE or (target.trust is Trust.PURE and is_method)
        if target.trust is Trust.PURE and not is_method:
            args, kwargs = self._plain((args, kwargs), target, None)
            result = run_concrete(_zeroed(function) if function in UNINITIALISED else function, args, kwargs)
        else:
            result = self._call_directly(target, function, args, kwargs)
        return self.adopt(result, target.trust, f"{target.label}()", is_shared=is_shared)

    def _trust_in_call(
        self, target: Target, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], parts: list[Any]
    ) -> Trust:
        given = {target_of(part).trust for part in parts if is_foreign(part)}
        if Trust.NONE in given:
            return Trust.NONE
        if target.trust is Trust.PURE and draws_random_numbers(function):
            self.environment.generators.note_default()
            return Trust.RANDOM
        if target.trust is Trust.RANDOM and getattr(function, "__name__", None) in GENERATOR_MAKERS:
            seed = next(iter((*args, *kwargs.values())), None)
            if seed is not None and Trust.RANDOM not in given:
                return Trust.SEEDED
        return target.trust

    def _use(self, target: Target) -> None:
        environment = self.environment
        if target.trust is Trust.NONE:
            environment.impure(f"it uses {target.label} ({user_line()}), whose state cannot be guarded")
        elif target.trust is Trust.RANDOM or (target.trust is Trust.SEEDED and environment.repeated):
            environment.impure(f"it draws random numbers from {target.label} ({user_line()})")
        if target.trust in (Trust.NONE, Trust.RANDOM):
            environment.generators.note(target.real)

    def _is_forceable(self, operand: Any) -> bool:
        """Whether to compute `operand` now, under a guard, for a function that cannot be compiled."""
        if type(operand) is not Tracer or operand.ndim == 0:
            return type(operand) in (Tracer, Number)
        value = operand.value
        behind = [value, *[part for node in nodes_behind([value], lambda _: False) for part in node.inputs]]
        return all(part.node is not None or part in self.captured or not part.shape for part in behind)

    def _call_directly(
        self, target: Target, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        forced: list[tuple[Tracer, np.ndarray, np.ndarray]] = []
        # These only move the items of a list about, and may do it in place.
        is_mover = isinstance(getattr(function, "__self__", None), random.Random) or (
            getattr(function, "__name__", None) == "shuffle"
        )
        args = tuple(a if is_mover and type(a) is list else self._plain(a, target, forced) for a in args)
        result = function(*args, **self._plain(kwargs, target, forced))
        for tracer, given, before in forced:
            if given.tobytes() != before.tobytes():
                tracer[...] = given
        return result

    def _plain(self, thing: Any, target: Target, forced: list[Any] | None) -> Any:
        """`thing` as a library needs it. A pure call has no `forced`, and unwraps concrete arrays later."""
        kind = type(thing)
        if next(objects_in(thing), None) is None:
            return thing
        if kind is Number:
            return thing.pin()
        if issubclass(kind, Tracer):
            return self._plain_array(thing, target, forced)
        if is_foreign(thing):
            self._use(target_of(thing))
            return target_of(thing).real
        if kind is dict:
            return {key: self._plain(value, target, forced) for key, value in thing.items()}
        if kind is slice:
            return slice(*self._plain([thing.start, thing.stop, thing.step], target, forced))
        if issubclass(kind, list | tuple):
            items = [self._plain(item, target, forced) for item in thing]
            return items if issubclass(kind, list) else tuple(items)
        if is_traced(thing) or (target.trust is Trust.NONE and self.environment.is_inside(thing)):
            raise _handed_over(name_of(thing), target)
        return thing

    def _plain_array(self, tracer: Tracer, target: Target, forced: list[Any] | None) -> Any:
        if tracer.concrete is not None:
            return tracer if forced is None else np.asarray(tracer)
        if target.trust is Trust.NONE and not self._is_forceable(tracer):
            raise _handed_over("a traced array", target)
        given = tracer.forced()
        if tracer.is_mutable and forced is None:
            # It is a copy, so neither side may be written to while the library or a view holds it.
            given.flags.writeable = False
            tracer.storage.loans += (weakref.ref(given),)
        elif tracer.is_mutable and forced is not None:
            forced.append((tracer, given, given.copy()))
        return given

    def plain_arguments(self, label: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        """Real arguments for a call that only reads them."""
        plain: Arguments = self._plain((args, kwargs), Target(self, None, Trust.PURE, label), [])
        return plain

    def adopt(self, result: Any, trust: Trust, label: str, *, is_shared: bool) -> Any:
        """The stand-in of something that a library gave back, and may still hold if `is_shared`."""
        environment, kind = self.environment, type(result)
        if is_atom(result) or environment.is_inside(result):
            return result
        if kind is np.ndarray and is_supported(result.dtype) and result.dtype.isnative:
            tracer = wrap_concrete(result)
            if is_shared:
                self.loans.append(tracer.storage.lend(result))
            return tracer
        if kind is tuple or is_named_tuple(kind):
            return tuple.__new__(
                kind, [self.adopt(item, trust, label, is_shared=is_shared) for item in result]
            )
        if kind is list and trust is not Trust.NONE:
            return [self.adopt(item, trust, label, is_shared=is_shared) for item in result]
        is_code = issubclass(kind, type | types.ModuleType)
        if (
            is_code
            or origin_of(result) is Origin.USER
            or (kind is not np.ndarray and environment.is_captured_kind(result))
        ):
            return environment.substitute(result)
        self.made[id(result)] = result
        return self.proxy(result, trust, label)


def _zeroed(make: Callable[..., Any]) -> Callable[..., Any]:
    """Arbitrary contents would differ from trace to trace, and a plan would have to store them."""

    def make_zeros(*args: Any, **kwargs: Any) -> Any:
        array = make(*args, **kwargs)
        if is_supported(array.dtype):
            array.fill(0)
        return array

    return make_zeros


def _compiled_call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner = getattr(function, "__self__", function)
    if type(owner) is np.ufunc:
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
    if type(function) is np.poly1d and len(args) == 1:
        return operation(polyval)(function.coeffs, *args, **kwargs)
    if function is np.ndenumerate and len(args) == 1:
        array = asarray(args[0])
        return ((index, array[index]) for index in np.ndindex(array.shape))
    if owner is np.r_ or owner is np.c_:
        return _join(owner, args[0] if type(args[0]) is tuple else args)
    return NotImplemented if find(function) is None else call_function(function, args, kwargs)


def _join(joiner: Any, items: tuple[Any, ...]) -> Any:
    """`np.r_[...]` or `np.c_[...]` of arrays and numbers."""
    if any(type(item) in (slice, str) for item in items):
        return NotImplemented
    dtype = np.result_type(*[asarray(item) if type(item) in (list, tuple) else item for item in items])
    arrays = [np.atleast_1d(asarray(item, dtype)) for item in items]
    if joiner is np.r_:
        return np.concatenate(arrays)
    return np.concatenate([array[:, None] if array.ndim == 1 else array for array in arrays], axis=-1)


def _handed_over(what: str, target: Target) -> Exception:
    return refuse(
        f"{what} is handed to {target.label}, which cannot be compiled.",
        "Make that call outside the function, and pass its result in.",
    )
