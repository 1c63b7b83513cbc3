"""Stand-ins for other libraries' arrays. They take only the operations whose meaning they know."""

from __future__ import annotations

import copy
import functools
import operator
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from fusejit.errors import TraceError
from fusejit.introspection import module_name
from fusejit.plans.recording import Slot
from fusejit.tracing.operand import Operand
from fusejit.tracing.trace import Function, Trace, current, refuse
from fusejit.tracing.tracer import Tracer

T = TypeVar("T")


def _special_method(function: Function) -> Callable[..., Any]:
    return lambda self, *args: self._use(function, *args)


class Guest(Operand):
    """Anything that a subclass does not provide is refused, so the library itself answers.

    Its own members start with an underscore, since the other names belong to the library's class.
    """

    _is_array = True  # and not a mere setting, such as a dtype
    _is_hostable = False  # a host call may be given the real object
    _is_setting = False  # it is differentiated only if it is the argument itself
    _origin: Slot | None  # the real object, once the trace has gone eager

    def __init__(self, trace: Trace, kind: type) -> None:
        vars(self).update(_trace=trace, _kind=kind, _origin=None)

    def _apply(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """An operator, a ufunc or a NumPy function with this among its arguments."""
        raise NotImplementedError

    def _attribute(self, name: str) -> object:
        raise self._refusal(f".{name}")

    def _special(self, function: Function, *args: object) -> object:
        """`len`, `operator.getitem` or the like, of this and `args`."""
        if function in (str, repr, format):
            return self._trace.surface.text(self._trace, function, self, *args)
        raise self._refusal("this use")

    def _parts(self) -> Sequence[Tracer]:
        """The tracers to compute when the real object is needed."""
        raise NotImplementedError

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        """The real object, from the arrays computed for `_parts`."""
        raise NotImplementedError

    def _as_array(self) -> object:
        """What code that knows only NumPy gets in its place."""
        return self

    def _for_derivative(self) -> object:
        """What stands for it as the result of a function that is being differentiated."""
        return self

    def _around(self, array: Tracer) -> object:
        """The reverse of `_as_array`, for other numbers."""
        return array

    def _differentiated(self) -> Tracer | None:
        """Of a setting: what a gradient with respect to it is taken in."""
        return None

    def _with_numbers(self, numbers: Any) -> object:
        raise NotImplementedError

    def _as_number(self) -> object:
        """A Python number, which may be traced."""
        return float(self)

    def _has(self, name: str) -> bool:
        return hasattr(self, name)

    def _refusal(self, what: str) -> TraceError:
        library = module_name(self._kind).partition(".")[0]
        return refuse(
            f"{what} follows {library}'s own rules for a {self._kind.__name__}, and is not compiled."
        )

    def _attempt(self, traced: Callable[[], T], plain: Function, *args: object) -> T:
        """`traced()`, or if the call can no longer be traced, `plain` of the real object and `args`."""
        return self._trace.surface.attempt(self._trace, traced, plain, (self, *args))

    def _use(self, function: Function, *args: object) -> Any:
        return self._attempt(functools.partial(self._special, function, *args), function, *args)

    def _method(self, name: str, traced: Function) -> Function:
        def method(*args: object, **kwargs: object) -> object:
            return self._attempt(lambda: traced(*args, **kwargs), _call_method, name, args, kwargs)

        return method

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._attempt(functools.partial(self._attribute, name), getattr, name)

    def __array__(self, dtype: object = None, copy: bool | None = None) -> object:
        return np.array(self._use(np.asarray), dtype, copy=copy)  # type: ignore[call-overload]

    def __deepcopy__(self, memo: object) -> object:
        return self._use(copy.deepcopy)

    def __repr__(self) -> str:
        is_usable = self._trace is current.get() or self._trace.is_eager
        return str(self._use(repr)) if is_usable else f"<traced {self._kind.__name__}>"

    def __format__(self, spec: str) -> str:
        if self._is_array and self._trace.texts.is_field(sys._getframe(1)):
            return self._trace.texts.field(self, spec)
        return str(self._use(format, spec))

    __bool__, __float__, __int__ = _special_method(bool), _special_method(float), _special_method(int)
    __complex__, __round__, __str__ = _special_method(complex), _special_method(round), _special_method(str)
    __len__, __iter__, __hash__ = _special_method(len), _special_method(iter), _special_method(hash)
    __getitem__, __setitem__ = _special_method(operator.getitem), _special_method(operator.setitem)
    __delitem__, __contains__ = _special_method(operator.delitem), _special_method(operator.contains)
    __setattr__, __copy__ = _special_method(setattr), _special_method(copy.copy)


def _call_method(owner: object, name: str, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
    return getattr(owner, name)(*args, **kwargs)


def first_guest(items: Iterable[object]) -> Guest | None:
    for item in items:
        if isinstance(item, Guest):
            return item
    return None


def as_array(item: object) -> Any:
    return item._as_array() if isinstance(item, Guest) else item


def is_guest_array(item: object) -> bool:
    return isinstance(item, Guest) and item._is_array
