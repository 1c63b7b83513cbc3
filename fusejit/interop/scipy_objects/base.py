"""What the stand-ins for SciPy's objects share: whatever has no rule, SciPy does on the real object."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, TypeVar

from fusejit.capture.environment import Environment
from fusejit.capture.hosting import on_host
from fusejit.errors import TraceError
from fusejit.interop.scipy_objects.recipes import Construction
from fusejit.plans.recording import Slot
from fusejit.tracing.guests import Guest
from fusejit.tracing.inputs import admit
from fusejit.tracing.trace import Function, Trace, operation
from fusejit.tracing.tracer import Tracer

T = TypeVar("T")


class NoRule(Exception):
    """The use is SciPy's to make, as a host call."""


@dataclass(frozen=True)
class MethodCall:
    name: str

    def __call__(self, owner: object, /, *args: object, **kwargs: object) -> object:
        return getattr(owner, self.name)(*args, **kwargs)


def by_rule(trace: Trace, rule: Callable[[], T]) -> T:
    """NotImplemented if the rule does not cover the call."""
    failure = trace.failure
    trace.depth += 1
    try:
        return rule()
    except (NoRule, TraceError):
        trace.failure = failure
        return NotImplemented  # type: ignore[no-any-return]
    finally:
        trace.depth -= 1


class ScipyObject(Guest):
    """It has an `_origin` if the real object exists: it came from outside, or unknown code has had it."""

    _is_array, _is_hostable, _is_setting = False, True, True
    _changing: ClassVar[frozenset[str]] = frozenset()  # the methods that change the object

    def _construction(self) -> Construction:
        raise NotImplementedError

    def _rule(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        """A call of a method."""
        raise NoRule

    def _field(self, name: str) -> object:
        raise NoRule

    @property
    def _environment(self) -> Environment:
        assert isinstance(self._trace.environment, Environment)
        return self._trace.environment

    def _parts(self) -> Sequence[Tracer]:
        return [] if self._origin else self._construction().tracers()

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        return self._origin or self._construction().carried_out(self._trace.recording, parts)

    def _array(self, read: Callable[[Any], object], source: Slot | None = None) -> Tracer:
        """An array of the real object, as an input of the plan."""
        slot = self._trace.recording.call(read, source or self._origin)
        found = admit(self._trace, slot, f"an array of a {self._kind.__name__}")
        if not isinstance(found, Tracer):
            raise NoRule
        return found

    def _setting(self, name: str) -> Any:
        return self._trace.recording.guard(getattr, self._origin, name)

    @operation
    def _call(self, name: str, /, *args: object, **kwargs: object) -> Any:
        self._check_current()
        trace, label, method = self._trace, f"{self._kind.__name__}.{name}", MethodCall(name)
        if (
            not trace.is_eager
            and (result := by_rule(trace, lambda: self._rule(name, args, kwargs))) is not NotImplemented
        ):
            return result
        if name in self._changing or name in ("__setattr__", "__delattr__") or trace.is_eager:
            return self._environment.call_unknown(method, (self, *args), kwargs, label)
        return on_host(self._environment, method, None, (self, *args), kwargs, label, is_effect=False)

    @operation
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if callable(getattr(self._kind, name, None)):
            return lambda *args, **kwargs: self._call(name, *args, **kwargs)
        trace, label = self._trace, f"{self._kind.__name__}.{name}"
        if not trace.is_eager and (found := by_rule(trace, lambda: self._field(name))) is not NotImplemented:
            return found
        if not trace.is_eager and not hasattr(self._kind, name) and not self._may_have(name):
            raise AttributeError(f"{self._kind.__name__!r} object has no attribute {name!r}")
        # What it gives may be a part of the object, which the caller could go on to change.
        return self._environment.call_unknown(getattr, (self, name), {}, label)

    def _may_have(self, name: str) -> bool:
        return self._origin is None or bool(self._trace.recording.guard(hasattr, self._origin, name))

    def _has(self, name: str) -> bool:
        if hasattr(self._kind, name):
            return True
        return self._may_have(name) if self._origin else hasattr(self, name)

    def _apply(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        label = f"{function.__name__} of a {self._kind.__name__}"
        if "out" in kwargs:
            raise self._refusal(label)
        return on_host(self._environment, function, None, args, kwargs, label, is_effect=False)

    def _special(self, function: Function, *args: object) -> object:
        if function in (str, repr, format):
            return super()._special(function, *args)
        label = f"{function.__name__} of a {self._kind.__name__}"
        if function is hash or function is operator.delitem:
            return self._environment.call_unknown(function, (self, *args), {}, label)
        return on_host(self._environment, function, None, (self, *args), {}, label, is_effect=False)

    def __setattr__(self, name: str, value: object) -> None:
        self._call("__setattr__", name, value)


class SparseObject(ScipyObject):
    @property
    def is_mutable(self) -> bool:
        return False

    def __getitem__(self, key: object) -> Any:
        return self._call("__getitem__", key)

    def __setitem__(self, key: object, value: object) -> None:
        self._call("__setitem__", key, value)
