"""The one door through which outside values enter a trace: each is guarded, replayed, or else unknown."""

from __future__ import annotations

import enum
import operator
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit.capture import (
    builtin_functions,
    classes,
    cupy_names,
    functions,
    handover,
    introspection,
    library,
    messages,
    objects,
)
from fusejit.capture.bytecode import cannot_be_followed, catches_errors, compares_identities, mentions
from fusejit.capture.contents import instance_dict
from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Proxied, Trust
from fusejit.capture.guards import Place
from fusejit.capture.history import history_of
from fusejit.capture.loops import rewriting, runtime
from fusejit.capture.namespaces import Module, ModuleGlobals, namespace_for
from fusejit.capture.origins import Origin, is_followed, is_library_constant, is_native_function, origin_of
from fusejit.errors import TraceError
from fusejit.introspection import module_name
from fusejit.ir import Source
from fusejit.plans.signature import is_device_array, is_foreign_array
from fusejit.tracing.atoms import is_atom, is_inexact, same
from fusejit.tracing.inputs import admit
from fusejit.tracing.layout import is_supported
from fusejit.tracing.libraries import LIBRARIES, library_of
from fusejit.tracing.memory import MisplacedArray
from fusejit.tracing.reals import can_go_eager, go_eager
from fusejit.tracing.trace import Function, current, refuse
from fusejit.tracing.tracer import Tracer

STATELESS = (
    operator.attrgetter,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    type(Place.label),
)
# NumPy reads these as dtypes or settings, and they never make an array from a traced value.
PLAIN_NUMPY_CLASSES = (np.generic, np.dtype, np.errstate, np.finfo, np.iinfo)


class Capture(Environment):
    def read(self, real: Any, place: Place) -> Any:
        if not self.trace.is_open:  # code that has outlived the call
            return real
        if is_atom(real):
            if (number := self._argument_that_is(real, place)) is not None:
                return number
            if not self._is_changing(real, place):
                if not place.pinned:
                    self.conditions.require(
                        "{0} is {1} or {2}({0}, {1})", self.conditions.hold(place), real, same
                    )
                self.trace.identities.note_floats([real])
                return real
            if type(real) is not tuple:
                return self._capture(real, place)
        if (link := self.seen.get(id(real))) is not None:
            if not (place.pinned and link.place.pinned):
                self.conditions.require("{} is {}", place, link.place)
            return link.stand_in
        if self.is_inside(real):
            return real
        kind = type(real)
        if kind is np.ndarray and (
            self.trace.is_eager or (is_supported(real.dtype) and not self.trace.on_device)
        ):
            return self._capture(real, place)
        if is_device_array(real) or (is_foreign_array(real) and self.trace.is_eager):
            return self._capture(real, place)
        if (owner := library_of(real)) is not None and (
            owner.is_captured or (owner.may_capture(real) and self._tries_as_input(place))
        ):
            return self.remember(real, self._capture(real, place), place)
        for each in LIBRARIES if self.trace.session else ():
            if (known := each.stand_in(self.trace, real)) is not None:
                return self.remember(real, known, self.pinned(real, place))
        if is_followed(kind) and not issubclass(kind, type):
            substitute = objects.substitute_tuple if issubclass(kind, tuple) else objects.substitute_object
            return substitute(self, real, place)
        if functions.is_bound_method(real):
            place = self.of_same_type(real, place)
            return self.remember(real, functions.bind_again(self, real, place), place)
        if _is_opaque_instance(real) and not introspection.is_constant_signature(real):
            place = self.unpinned[id(real)] = self.of_same_type(real, place)
            return self.remember(real, self._opaque(real, place), place)
        place = self.pinned(real, place)
        return self.remember(real, self._stand_in(real, place), place)

    def _argument_that_is(self, real: object, place: Place) -> object:
        """So that `fill is np.nan` holds of an argument's stand-in, and a gradient finds its own numbers."""
        if (link := self.numbers.get(id(real))) is not None and link.place.pinned:
            return link.stand_in
        if type(real) is not float or place.pinned or not (self.compares_identities or real != real):
            return None
        if link is not None:
            self.conditions.require("{} is {}", place, link.place)
            return link.stand_in
        for other in self.numbers.values():
            self.conditions.require("{} is not {}", place, other.place)
        return None

    def _capture(self, real: object, place: Place) -> object:
        trace = self.trace
        place = self.of_same_type(real, place)
        try:
            stand_in = admit(trace, self.fetch(real, place), "an array from outside the function")
        except (MisplacedArray, TraceError) as error:
            # The plain function may well move a misplaced array itself.
            refusal = error if isinstance(error, TraceError) else refuse(str(error))
            if trace.depth or not can_go_eager(trace):
                raise refusal from None
            go_eager(trace, str(refusal))
            return real
        if isinstance(stand_in, Tracer) and stand_in.storage.input is not None:
            self.captured.add(stand_in.storage.input.initial)
        return stand_in

    def _opaque(self, real: object, place: Place) -> object:
        if type(real) in messages.LOGGERS:
            return self.proxy(real, Trust.LOGGER, place.label, self.fetch(real, place))
        if origin_of(real) is Origin.RANDOM:
            return self.proxy(real, Trust.RANDOM, place.label, self.fetch(real, place))
        return self.proxy(real, Trust.NONE, place.label)

    def _stand_in(self, real: Any, place: Place) -> object:
        kind = type(real)
        if issubclass(kind, types.ModuleType):
            return Module(real, namespace_for(self, vars(real)))
        for module in (builtin_functions, messages, introspection, cupy_names):
            if (replacement := module.replacement(self, real)) is not None:
                return replacement
        if kind is functions.CACHED and origin_of(real.__wrapped__) is Origin.NUMERIC:
            return self.substitute(real.__wrapped__)
        if (make := functions.WRAPPERS.get(kind)) is not None:
            return make(self, real, place)
        origin = origin_of(real)
        if issubclass(kind, type):
            return self._class_stand_in(real, origin, place)
        if issubclass(kind, enum.Enum | BaseException):
            return classes.kept_real(self, real, kind)
        is_function = kind is types.FunctionType
        if is_function and origin is Origin.USER and not cannot_be_followed(real.__code__):
            return functions.copy_function(self, real, place)
        if is_function and origin is not Origin.USER and functions.wraps_user_code(real):
            return functions.rewrap(self, real, place)
        is_fixed = is_function or kind is np.ufunc or is_native_function(real)
        if origin is Origin.NEUTRAL:
            if hasattr(kind, "_stand_in"):
                return real._stand_in(self._read_attribute)
            if module_name(kind).startswith("fusejit.") and "__wrapped__" in (instance_dict(real) or ()):
                return objects.substitute_compiled(self, real, place)
            if is_fixed or _is_ours(kind) or issubclass(kind, STATELESS) or is_library_constant(real):
                return real
        is_pure = origin is Origin.NUMERIC and (is_fixed or is_library_constant(real))
        return self.proxy(real, Trust.PURE if is_pure else _trust_in(origin), place.label)

    def _class_stand_in(self, real: type, origin: Origin, place: Place) -> object:
        if typing.is_typeddict(real):  # it makes plain dicts
            return real
        if issubclass(real, enum.Enum | BaseException):
            return classes.kept_real(self, real, real)
        if origin is Origin.USER and is_followed(real):
            return classes.mirror_class(self, real, place)
        is_array = real is np.ndarray or cupy_names.is_array_class(real)
        if is_array or issubclass(real, PLAIN_NUMPY_CLASSES) or origin is Origin.NEUTRAL or is_followed(real):
            return real
        return self.proxy(real, Trust.PURE if origin is Origin.NUMERIC else _trust_in(origin), place.label)

    def _read_attribute(self, holder: object, name: str) -> object:
        place = self.conditions.call(getattr, self.conditions.pin(holder, name), name, label=name)
        return self.read(getattr(holder, name), place)

    def _tries_as_input(self, place: Place) -> bool:
        if (
            self.history is None
            or place.pinned
            or self.trace.is_committed
            or place.address in self.history.frozen
        ):
            return False
        self.reads_numbers = True
        self.varying_numbers.append(place.address)
        return True

    def _is_changing(self, value: object, place: Place) -> bool:
        if place.pinned or self.history is None or not (type(value) is int or is_inexact(value)):
            return False
        if self.trace.is_committed:  # the next call will be traced anyway
            return False
        self.reads_numbers = True
        is_changing = self.history.is_changing(place.address, value)
        if is_changing:
            self.varying_numbers.append(place.address)
        return is_changing

    def note_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        self.history = self.history or history_of(function)
        self.catches_errors = self.catches_errors or catches_errors(code)
        if not self.compares_identities and compares_identities(code):
            self.compares_identities = True
            for namespace in self.registry(ModuleGlobals).values() if self.numbers else ():
                namespace.read = {name: x for name, x in namespace.read.items() if type(x) is not float}
        if not self.lists_attributes and mentions(code, "vars", "__dict__"):
            self.lists_attributes = True
            for mirror in list(self.registry(classes.Mirror).values()):
                mirror.load_all()

    def rewrite(self, copy: types.FunctionType) -> None:
        self.unrewritten.append(copy)
        if self.trace.memory.nest is not None:
            self.rewrite_all()
        elif rewriting.has_loops(copy.__code__) and self.trace.options.backend != "numpy":
            self._rewrite(self.unrewritten.pop())

    def rewrite_all(self) -> None:
        while self.unrewritten:
            self._rewrite(self.unrewritten.pop())

    def _rewrite(self, copy: types.FunctionType) -> None:
        code = copy.__code__
        if (new := rewriting.rewritten(code, code.co_filename, runtime)) is not None:
            copy.__code__ = new
        elif rewriting.has_loops(code):
            source = Source(code.co_filename, code.co_firstlineno)
            self.trace.rolling.refusals[source] = (
                f"{source}: the source of {code.co_name} is not to be found."
            )

    def call_unknown(
        self, function: Function, args: Sequence[object], kwargs: Mapping[str, object], label: str
    ) -> object:
        if self.trace is not current.get():
            return function(*map(self.original, args), **kwargs)
        return handover.call_unknown(self, function, args, kwargs, label)

    def attribute(self, subject: Proxied, name: str, frame: types.FrameType) -> object:
        return library.attribute(self, subject, name, frame)

    def special_method(
        self, subject: Proxied, name: str, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return library.special_method(self, subject, name, args, kwargs)

    @contextmanager
    def undoing_on_refusal(self) -> Iterator[None]:
        handover.hand_over(self, (), "a loop")
        position = self.trace.recording.journal.position
        try:
            yield
        except TraceError:
            self.trace.recording.journal.position = position
            self.refresh()
            raise


def _is_ours(kind: type) -> bool:
    return module_name(kind).startswith("fusejit.") or kind.__module__ == "typing"


def _is_opaque_instance(real: object) -> bool:
    """Whether it is mere state that cannot be copied, such as a file. Any of its type would do."""
    kind = type(real)
    if (
        callable(real)
        or hasattr(kind, "__get__")
        or issubclass(kind, types.ModuleType | enum.Enum | BaseException)
    ):
        return False
    is_trusted = origin_of(real) in (Origin.NUMERIC, Origin.NEUTRAL)
    return not (is_trusted and (_is_ours(kind) or is_library_constant(real)))


def _trust_in(origin: Origin) -> Trust:
    """How far to trust an object whose state may change between calls."""
    return Trust.RANDOM if origin is Origin.RANDOM else Trust.NONE
