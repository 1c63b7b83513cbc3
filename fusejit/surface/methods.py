"""Where the special methods of stand-ins lead: this module is a trace's `Surface`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from fusejit.surface import (  # noqa: F401  (they fill the registry)
    arithmetic,
    attributes,
    creation,
    functions,
    math_functions,
    registry,
    shaping,
    subscripts,
)
from fusejit.surface.operations import perform
from fusejit.tracing.conversion import is_understood
from fusejit.tracing.host import Request
from fusejit.tracing.trace import Function, Trace

T = TypeVar("T")

SPECIAL_METHODS: dict[Function, tuple[Function, str]] = {
    operator.getitem: (subscripts.get_item, "indexing"),
    operator.setitem: (subscripts.set_item, "an assignment to elements"),
    copy.copy: (shaping.copy, "copy.copy"),
    getattr: (attributes.get_attribute, ""),
    setattr: (attributes.set_attribute, ""),
}


def attempt(trace: Trace, traced: Callable[[], T], plain: Function, args: Sequence[object]) -> T:
    return perform(trace, traced, Request(plain, args, {}, "an operation"), is_pure=False)


def operate(trace: Trace, ufunc: np.ufunc, function: Function, *operands: object) -> object:
    traced = partial(arithmetic.operate, ufunc, function, *operands)
    return perform(trace, traced, Request(function, operands, {}, f"np.{ufunc.__name__}"))


def special_method(trace: Trace, plain: Function, *operands: object) -> object:
    traced, name = SPECIAL_METHODS[plain]
    return perform(trace, partial(traced, *operands), Request(plain, operands, {}, name), is_pure=bool(name))


def call_ufunc(
    trace: Trace, ufunc: np.ufunc, method: str, inputs: Sequence[object], options: Mapping[str, object]
) -> object:
    plain, name = ufunc, registry.name_of(ufunc)
    if method != "__call__":
        plain, name = getattr(ufunc, method), f"{name}.{method}"
    traced = partial(arithmetic.dispatch_ufunc, ufunc, method, inputs, options)
    return perform(trace, traced, Request(plain, inputs, options, name))


def call_function(
    trace: Trace,
    function: Function,
    types: Sequence[type],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    if not (trace.is_eager or all(map(is_understood, types))):
        return NotImplemented
    traced = partial(registry.call_function, function, args, kwargs)
    return perform(trace, traced, Request(function, args, kwargs, registry.name_of(function)))
