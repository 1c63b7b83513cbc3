"""Where the special methods of stand-ins lead: this module is a trace's `Surface`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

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
from fusejit.tracing.conversion import is_understood, parts_of
from fusejit.tracing.guests import Guest, first_guest
from fusejit.tracing.host import Request
from fusejit.tracing.operand import Operand
from fusejit.tracing.reals import to_read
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


def text(trace: Trace, function: Function, *operands: Any) -> str:
    """`str`, `repr` or `format` of a guest. The plan goes on only in calls with the same text."""
    guest, *rest = operands
    if not trace.texts.is_in_message():
        exempt = (
            None if trace.session is None else trace.session.stretch
        )  # its library loses the gradient too
        trace.scopes.leak(
            [part.value for part in guest._parts()], "is turned into text, which has no gradient", exempt
        )
    return str(trace.recording.guard(function, *to_read(trace, [guest]), *rest))


def call_ufunc(
    trace: Trace, ufunc: np.ufunc, method: str, inputs: Sequence[object], options: Mapping[str, object]
) -> object:
    plain, name = ufunc, registry.name_of(ufunc)
    if method != "__call__":
        plain, name = getattr(ufunc, method), f"{name}.{method}"
    traced = partial(arithmetic.dispatch_ufunc, ufunc, method, inputs, options)
    if (guest := first_guest(parts_of([inputs, *options.values()]))) is not None:
        traced = partial(guest._apply, plain, inputs, options)
    return perform(trace, traced, Request(plain, inputs, options, name))


def call_function(
    trace: Trace,
    function: Function,
    types: Sequence[type],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    if not (
        trace.is_eager or all(is_understood(kind) or issubclass(kind, Guest | Operand) for kind in types)
    ):
        return NotImplemented
    traced = partial(registry.call_function, function, args, kwargs)
    return perform(trace, traced, Request(function, args, kwargs, registry.name_of(function)))
