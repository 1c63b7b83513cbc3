"""The parts of `inspect` and of NumPy's error settings that libraries use to check their arguments."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import numpy as np

from fusejit.capture.environment import Environment
from fusejit.capture.foreign import is_foreign
from fusejit.capture.origins import name_of
from fusejit.introspection import module_name
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import example_of, is_traced
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Function
from fusejit.tracing.tracer import Tracer

PREDICATES = (
    *(inspect.isclass, inspect.isfunction, inspect.ismethod, inspect.ismodule, inspect.isbuiltin),
    *(inspect.isgenerator, inspect.isgeneratorfunction, inspect.isroutine, inspect.iscoroutinefunction),
)
SIGNATURES = (inspect.signature, inspect.getfullargspec)
CLASSES = (inspect.Signature, inspect.Parameter, inspect.BoundArguments)


def replacement(environment: Environment, real: Any) -> object:
    if any(real is each for each in PREDICATES):
        return lambda thing: real(environment.original(thing))
    if any(real is each for each in SIGNATURES):
        return functools.partial(_signature, environment, real)
    if _is_frame_query(real):
        return functools.partial(_ask_of_example, environment, real)
    if real is np.may_share_memory:
        return functools.partial(_may_share_memory, environment)
    if real is inspect.getattr_static:
        return functools.partial(_static_attribute, environment)
    if real is np.seterr or real is np.geterr:
        return functools.partial(_error_settings, environment, real)
    return real if any(real is each for each in CLASSES) or is_constant_signature(real) else None


def _is_frame_query(real: object) -> bool:
    """Narwhals, which scikit-learn asks whether an array is a data frame, looks for plug-ins on disk."""
    if type(real) is not types.FunctionType or not module_name(real).startswith("narwhals."):
        return False
    return real.__module__.endswith(".dependencies") and real.__name__.startswith("is_")


def _ask_of_example(environment: Environment, real: Function, thing: object) -> object:
    if isinstance(thing, Tracer) or type(thing) in (Number, list, tuple) or is_atom(thing):
        return real(example_of(thing))
    return environment.call_unknown(real, (thing,), {}, name_of(real))


def _may_share_memory(environment: Environment, a: object, b: object, /, **options: object) -> object:
    """Libraries ask this to see whether a conversion has made a copy."""
    if isinstance(a, Tracer) and isinstance(b, Tracer) and a.is_mutable and b.is_mutable and not options:
        if a.storage is b.storage and a.lenses == b.lenses:
            return bool(a.size)
        if a.storage is not b.storage and (_is_fresh(environment, a) or _is_fresh(environment, b)):
            return False
    return environment.call_unknown(np.may_share_memory, (a, b), options, "np.may_share_memory")


def _is_fresh(environment: Environment, array: Tracer) -> bool:
    """Whether the library that is being traced has made its memory."""
    visit, storage = environment.trace.visit, array.storage
    is_own = storage.input is None and not storage.is_on_loan()
    return visit is not None and storage.born > visit.since and is_own


def is_constant_signature(real: object) -> bool:
    """Signatures are immutable, but their defaults need not be."""
    if type(real) is inspect.Signature:
        return all(map(is_constant_signature, real.parameters.values()))
    return type(real) is inspect.Parameter and (is_atom(real.default) or real.default is real.empty)


def _signature(environment: Environment, real: Function, thing: object, /, **options: object) -> object:
    """A function's copy has the stand-ins of its defaults, as a call through `bind` needs."""
    is_copy = not (is_foreign(thing) or isinstance(thing, type))
    return real(thing if is_copy else environment.original(thing), **options)


def _static_attribute(environment: Environment, thing: object, name: str, *default: object) -> object:
    if not is_traced(thing):
        return environment.call_unknown(inspect.getattr_static, (thing, name, *default), {}, "getattr_static")
    return environment.substitute(
        inspect.getattr_static(thing.__class__, name, *map(environment.original, default))
    )


def _error_settings(environment: Environment, real: Function, /, *args: object, **kwargs: object) -> object:
    """These are per thread. A function that restores them before it returns has made no effect."""
    environment.reads_error_settings = True
    return real(*args, **kwargs)
