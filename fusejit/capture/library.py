"""Uses of a library's functions and objects, each made as far as it can be trusted."""

from __future__ import annotations

import inspect
import itertools
import random
import time
import types
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from fusejit.capture import cupy_names, draws, frozen, handover, messages, pure_calls, snapshots
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Proxied, Trust, real_of
from fusejit.capture.hosting import on_host
from fusejit.surface.registry import name_of, public_name
from fusejit.tracing.conversion import is_traced, objects_in, varies
from fusejit.tracing.libraries import library_of
from fusejit.tracing.locations import user_line
from fusejit.tracing.trace import Function, current, refuse

ARRAY_PROTOCOLS = frozenset({"__array__", "__array_interface__", "__array_struct__"})
BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
GENERATOR_MAKERS = ("default_rng", "RandomState", "Generator", "SeedSequence", "Random", *BIT_GENERATORS)
FOLDED = (Trust.PURE, Trust.CALLING, Trust.SEEDED)  # what these give is a constant of the plan


def attribute(environment: Environment, subject: Proxied, name: str, frame: types.FrameType) -> object:
    trace, real, label = environment.trace, subject.real, f"{subject.label}.{name}"
    if trace is not current.get():
        return getattr(real, name)
    if name in ARRAY_PROTOCOLS and hasattr(real, name):
        # NumPy is about to take its bare numbers, and lose its mask, labels or units.
        bare = partial(_refuse_conversion, subject)
        return trace.surface.attempt(trace, bare, partial(getattr, real, name), [])
    if subject.trust is Trust.LOGGER and (method := messages.logger_attribute(environment, subject, name)):
        if isinstance(method, messages.Message):
            method.expect_call(frame)
        return method
    if subject.trust in FOLDED:
        return pure_calls.adopt(environment, getattr(real, name), subject.trust, label, is_shared=True)
    if (passed_on := frozen.method_of(environment, real, name)) is not None:
        return passed_on
    member = inspect.getattr_static(real, name, None)
    is_method = inspect.isroutine(member) and not inspect.isdatadescriptor(member) and callable(member)
    if subject.trust in (Trust.RANDOM, Trust.HOSTED):
        if not is_method:
            return _call_on(
                environment, subject._replace(label=label), getattr, (_itself(environment, subject), name), {}
            )
        slot = subject.slot and trace.recording.call(getattr, subject.slot, name)
        return environment.proxy(getattr(real, name), subject.trust, label, slot)
    if is_method:  # looking it up runs no code
        return environment.proxy(getattr(real, name), Trust.NONE, label)
    link = environment.seen.get(id(real))
    if link and snapshots.is_fixed_function(real) and getattr(real, "__dict__", {}).get(name, link) is member:
        return environment.read(member, environment.conditions.call(getattr, link.place, name, label=label))
    is_stored = not inspect.isdatadescriptor(member) and not hasattr(type(member), "__get__")
    if inspect.ismemberdescriptor(member) or (
        is_stored and (member is not None or not hasattr(type(real), "__getattr__"))
    ):
        _observe(environment, label)
        return handover.adopt(environment, getattr(real, name), label)
    return handover.call_unknown(environment, partial(getattr, real, name), (), {}, label)


def _refuse_conversion(subject: Proxied) -> object:
    raise refuse(
        f"{subject.label} is a {type(subject.real).__name__}, whose own rules cannot be compiled.",
        "Use a plain NumPy array of numbers.",
    )


def _itself(environment: Environment, subject: Proxied) -> object:
    return environment.proxy(subject.real, subject.trust, subject.label, subject.slot)


def _observe(environment: Environment, label: str) -> None:
    """A read that changes nothing, so the call may still start again. But no guard follows it."""
    reason = f"it uses {label} ({user_line()}), whose state cannot be guarded"
    environment.check_runs_once(reason)
    environment.trace.retrace_always(reason)


def special_method(
    environment: Environment,
    subject: Proxied,
    name: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    trace, function = environment.trace, subject.bound(name)
    if trace is not current.get():  # a method of a class that the trace defined
        return function(*map(real_of, args), **kwargs)
    if (result := _by_its_library(environment, subject, name, args, kwargs)) is not NotImplemented:
        return result
    is_draw = name == "__call__" and subject.trust in (Trust.RANDOM, Trust.SEEDED)
    if (
        is_draw
        and not _moves_items(function, args)
        and (generator := draws.generator_behind(environment, subject))
    ):
        return draws.call(environment, generator, function.__name__, args, kwargs)
    if subject.trust is Trust.HOSTED and name == "__next__":
        items: Any = _call_on(environment, subject, _next_if_any, (_itself(environment, subject),), {})
        return next(iter(items))
    if subject.trust in (Trust.RANDOM, Trust.HOSTED) and name != "__call__":
        subject = subject._replace(slot=subject.slot and trace.recording.call(getattr, subject.slot, name))
    elif subject.trust is Trust.RANDOM and _is_seeded(function, args, kwargs):
        subject = subject._replace(trust=Trust.SEEDED)
    if subject.trust in FOLDED:
        return pure_calls.call(environment, subject, function, args, kwargs)
    if subject.trust in (Trust.RANDOM, Trust.HOSTED):
        return _call_on(environment, subject, function, args, kwargs, subject_is_function=True)
    if (
        getattr(function, "__self__", None) is time
        and function is not time.sleep
        and not any(map(is_traced, args))
    ):
        _observe(environment, subject.label)
        if not trace.is_eager:  # a clock must see the time that the work so far takes
            trace.evaluator.evaluate([], with_held=not trace.scopes.open)
        return function(*args, **kwargs)
    if name == "__call__" and (copied := snapshots.on_snapshot(environment, function)) is not None:
        return pure_calls.call(
            environment, subject._replace(real=copied, trust=Trust.PURE), copied, args, kwargs
        )
    label = name_of(function) if name == "__call__" and public_name(function) else subject.label
    return handover.call_unknown(environment, function, args, kwargs, label)


def _by_its_library(
    environment: Environment,
    subject: Proxied,
    name: str,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    """A method of a sparse matrix or the like, on traced arguments."""
    trace, owner, slot = environment.trace, subject.real, subject.slot
    if subject.trust not in (Trust.PURE, Trust.HOSTED) or trace.on_device:
        return NotImplemented
    is_method = name == "__call__" and inspect.ismethod(owner)
    library = library_of(owner.__self__ if is_method else owner)
    if library is None or not any(map(varies, objects_in([args, kwargs]))):
        return NotImplemented
    if is_method:
        owner, name, slot = (
            owner.__self__,
            owner.__name__,
            slot and trace.recording.call(getattr, slot, "__self__"),
        )
    return library.call_method(trace, owner, slot, name, args, kwargs)


def _next_if_any(iterator: Iterator[object]) -> tuple[object, ...]:
    """A plan can guard the length of this, and cannot guard a `StopIteration`."""
    return tuple(itertools.islice(iterator, 1))


def _is_seeded(function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    if getattr(function, "__name__", None) not in GENERATOR_MAKERS:
        return False
    if cupy_names.is_cupys(function):  # a plan has no constants on a GPU
        return False
    seed = next(iter((*args, *kwargs.values())), None)
    return seed is not None and Trust.RANDOM not in pure_calls.trusts_in([args, kwargs])


def _moves_items(function: Function, args: Sequence[object]) -> bool:
    """Whether the call moves the very items of a list about."""
    if getattr(function, "__name__", "") == "shuffle" and type(args[0] if args else None) is list:
        return True
    sequences: list[Any] = [part for part in args if issubclass(type(part), list | tuple)]
    has_containers = any(type(item) in (list, dict) for part in sequences for item in part)
    return has_containers and isinstance(getattr(function, "__self__", None), random.Random)


def _call_on(
    environment: Environment,
    subject: Proxied,
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    *,
    subject_is_function: bool = False,
) -> object:
    """A draw, or a use of an object that a host call has made."""
    is_effect = subject.trust is Trust.RANDOM
    is_misplaced = cupy_names.is_cupys(function) and not environment.trace.on_device
    if _moves_items(function, args) or is_misplaced:
        environment.generators.note(function)
        return handover.call_unknown(environment, function, args, kwargs, subject.label, loses_gradient=False)
    slot = subject.slot if subject_is_function else None
    return on_host(
        environment, function, slot, args, kwargs, subject.label, is_effect=is_effect, is_shared=not is_effect
    )
