"""The one door through which outside values enter a trace."""

from __future__ import annotations

import enum
import functools
import logging
import operator
import types
import typing
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fusejit.capture import builtin_functions, classes, cupy_names, functions, namespaces, objects
from fusejit.capture.atoms import are_atoms, is_atom, is_inexact, same
from fusejit.capture.bytecode import (
    catches_errors,
    compares_identities,
    deletes_a_global,
    mentions,
)
from fusejit.capture.contents import instance_dict
from fusejit.capture.foreign import Trust, is_foreign, real_of
from fusejit.capture.generators import Generators
from fusejit.capture.guards import Guards, Link, Source
from fusejit.capture.history import History, history_of
from fusejit.capture.library import Library, is_traced
from fusejit.capture.logs import Log
from fusejit.capture.origins import (
    Origin,
    is_followed,
    is_library_constant,
    is_native_function,
    name_of,
    origin_of,
)
from fusejit.capture.results import Deliver, Exporter
from fusejit.capture.writes import Tracked, Write
from fusejit.plans.signature import is_device_array
from fusejit.tracing.inputs import MisplacedArray
from fusejit.tracing.layout import is_supported
from fusejit.tracing.libraries import library_of
from fusejit.tracing.trace import Trace, refuse
from fusejit.tree import Structure, flatten

STATELESS = (
    operator.attrgetter,
    operator.itemgetter,
    logging.Logger,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    type(Source.label),
)
# NumPy reads these as dtypes or settings, and they never make an array from a traced value.
PLAIN_NUMPY_CLASSES = (np.generic, np.dtype, np.errstate, np.finfo, np.iinfo)


class Environment:
    """Gives a trace its stand-ins, and keeps what it takes to know when that trace is out of date."""

    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.conditions = Guards()
        self.generators = Generators()
        self.library = Library(self)
        self.seen: dict[int, Link] = {}  # by the real object's id
        self.links: dict[int, Link] = {}  # by the stand-in's id
        self.namespaces: dict[int, namespaces.Namespace] = {}
        self.cells: dict[int, functions.Cell] = {}
        self.instances: dict[int, objects.Attributes] = {}
        self.containers: dict[int, Source] = {}  # the mutable ones, by the real object's id
        self.logs: dict[int, Log] = {}
        self.mirrors: list[classes.Mirror] = []
        self.tracked: list[Tracked] = []
        self.history: History | None = None
        self.reads_numbers = self.compares_identities = self.lists_attributes = self.catches_errors = False
        self.varying_numbers: list[Hashable] = []  # their addresses
        self.repeated: list[str] = []
        self.definitions: list[tuple[Callable[[], Any], Any]] = []  # how to find each callable that was read

    def substitute(self, real: Any) -> Any:
        """The stand-in of an object whose identity the caller vouches for."""
        if is_atom(real) or self.is_inside(real):
            return real
        return self.read(real, self.conditions.pin(real, name_of(real).removeprefix("a ")))

    def read(self, real: Any, source: Source) -> Any:
        """The stand-in of the value found at `source`, which is guarded from now on."""
        if is_atom(real) and not self._is_changing(real, source):
            if not source.pinned:
                held = self.conditions.hold(source)
                self.conditions.require("{0} is {1} or {2}({0}, {1})", held, real, same)
            return real
        if is_atom(real) and type(real) is not tuple:
            return self._capture(real, source)
        if callable(real) and not source.pinned:
            self.definitions.append((source.fetch, real))
        if (link := self.seen.get(id(real))) is not None:
            if not (source.pinned and link.source.pinned):
                self.conditions.require("{} is {}", source, link.source)
            return link.stand_in
        if self.is_inside(real):
            return real
        if self.is_captured_kind(real):
            return self.remember(real, self._capture(real, source), source)
        kind = type(real)
        if is_followed(kind) and not issubclass(kind, type):
            if not issubclass(kind, tuple):
                return objects.substitute_object(self, real, source)
            if not instance_dict(real):
                return objects.substitute_tuple(self, real, source)
        source = self.pinned(real, source)
        return self.remember(real, self._stand_in(real, source), source)

    def is_captured_kind(self, real: Any) -> bool:
        if type(real) is np.ndarray:
            # Beside CuPy arrays it is no input, but `cupy.asarray` may still be given it.
            return is_supported(real.dtype) and not self.trace.on_device
        library = library_of(real)
        return is_device_array(real) or (library is not None and library.is_captured)

    def _capture(self, real: Any, source: Source) -> Any:
        self.conditions.require("{}({}) is {}", type, source, type(real))
        known = len(self.trace.inputs.arrays)
        slot = self.trace.recording.fetch(real, source.fetch)
        try:
            tracer = self.trace.inputs.admit(slot, "an array from outside the function")
        except MisplacedArray as error:
            raise refuse(str(error)) from None  # the plain function may well move it itself
        self.library.captured.update(new.initial for new in self.trace.inputs.arrays[known:])
        return tracer

    def _stand_in(self, real: Any, source: Source) -> Any:
        kind = type(real)
        if issubclass(kind, types.ModuleType):
            return namespaces.Module(real, self.namespace(vars(real)))
        if (
            replacement := builtin_functions.replacement(self, real) or cupy_names.replacement(self, real)
        ) is not None:
            return replacement
        if (make := functions.wrapper_maker(real)) is not None:
            return make(self, real, source)
        origin = origin_of(real)
        if issubclass(kind, type):
            return self._class_stand_in(real, origin, source)
        if issubclass(kind, enum.Enum):
            return self._kept_real(real, kind)
        is_function = kind is types.FunctionType
        if is_function and origin is Origin.USER:
            return functions.copy_function(self, real, source)
        if is_function and functions.wraps_user_code(real):
            return functions.rewrap(self, real, source)
        is_fixed = is_function or kind is np.ufunc or is_native_function(real)
        if origin is Origin.NEUTRAL:
            if hasattr(kind, "_stand_in"):
                return real._stand_in(self._read_attribute)
            if kind.__module__.startswith("fusejit.") and "__wrapped__" in (instance_dict(real) or ()):
                return objects.substitute_compiled(self, real, source)
            is_ours = kind.__module__.startswith("fusejit.") or kind.__module__ == "typing"
            if is_fixed or is_ours or issubclass(kind, STATELESS) or is_library_constant(real):
                return real
        is_pure = origin is Origin.NUMERIC and (is_fixed or is_library_constant(real))
        return self.library.proxy(real, Trust.PURE if is_pure else Trust.of(origin), source.label)

    def _class_stand_in(self, real: type, origin: Origin, source: Source) -> Any:
        if typing.is_typeddict(real):  # it makes plain dicts
            return real
        if issubclass(real, enum.Enum | BaseException):
            return self._kept_real(real, real)
        if origin is Origin.USER and is_followed(real):
            return classes.mirror_class(self, real, source)
        is_array = real is np.ndarray or cupy_names.is_array_class(real)
        if is_array or issubclass(real, PLAIN_NUMPY_CLASSES) or origin is Origin.NEUTRAL or is_followed(real):
            return real
        trust = Trust.PURE if origin is Origin.NUMERIC else Trust.of(origin)
        return self.library.proxy(real, trust, source.label)

    def _kept_real(self, real: Any, kind: type) -> Any:
        """Enums and exceptions must stay themselves, so what their own methods read goes unseen."""
        if classes.has_own_behaviour(kind):
            self.trace.retrace_always(f"it uses {kind.__name__}, whose methods and values cannot be guarded")
        return real

    def _read_attribute(self, holder: Any, name: str) -> Any:
        source = self.conditions.call(getattr, self.conditions.pin(holder, name), name, label=name)
        return self.read(getattr(holder, name), source)

    def is_inside(self, thing: Any) -> bool:
        """Whether `thing` is a stand-in, or was made by traced code."""
        kind = type(thing)
        if kind is types.FunctionType and type(thing.__globals__) is namespaces.Namespace:
            return True
        return id(thing) in self.links or id(kind) in self.links or is_traced(thing) or is_foreign(thing)

    def _is_changing(self, value: Any, source: Source) -> bool:
        if source.pinned or self.history is None or not (type(value) is int or is_inexact(value)):
            return False
        self.reads_numbers = True
        is_changing = self.history.is_changing(source.address, value)
        if is_changing:
            self.varying_numbers.append(source.address)
        return is_changing

    def freeze_numbers(self) -> bool:
        """Make the outside numbers that were inputs constants from now on. False if there were none."""
        if self.history is not None and self.varying_numbers:
            self.history.freeze(self.varying_numbers)
        return bool(self.varying_numbers)

    def note_function(self, function: types.FunctionType) -> None:
        self.history = self.history or history_of(function)
        self.compares_identities = self.compares_identities or compares_identities(function.__code__)
        self.catches_errors = self.catches_errors or catches_errors(function.__code__)
        if deletes_a_global(function.__code__):
            raise refuse(f"{function.__name__} deletes a global.")
        if mentions(function.__code__, "__subclasses__"):
            raise refuse(f"{function.__name__} looks for the subclasses of a class, which cannot be guarded.")
        if not self.lists_attributes and mentions(function.__code__, "vars", "__dict__"):
            self.lists_attributes = True
            for mirror in list(self.mirrors):
                mirror.load_all()

    def pinned(self, real: Any, source: Source) -> Source:
        """Guard that `source` still gives this very object."""
        if not source.pinned:
            self.conditions.require("{} is {}", source, real)
        return self.conditions.pin(real, source.label)

    def remember(self, real: Any, stand_in: Any, source: Source) -> Any:
        link = self.seen[id(real)] = Link(real, stand_in, source)
        if stand_in is not real:
            self.links.setdefault(id(stand_in), link)
        return stand_in

    def original(self, thing: Any) -> Any:
        """The outside object that `thing` stands for, else `thing`."""
        link = self.links.get(id(thing))
        return real_of(thing) if link is None else link.real

    def namespace(self, real: dict[str, Any]) -> namespaces.Namespace:
        if id(real) not in self.namespaces:
            self.namespaces[id(real)] = namespaces.Namespace(self, real)
            self.tracked.append(self.namespaces[id(real)])
        return self.namespaces[id(real)]

    def structure(self, structure: Structure) -> Structure:
        """The structure of the arguments, with stand-ins for its classes and keys."""
        return _converted(structure, self.substitute)

    def impure(self, reason: str) -> None:
        if self.repeated:
            raise refuse(
                f"{self.repeated[-1]} is traced once however often it runs, but {reason}",
                "Do that outside it, and pass the values in.",
            )
        self.trace.retrace_always(reason)

    @contextmanager
    def without_effects(self, what: str) -> Iterator[None]:
        """Refuse draws and outside writes in code that runs as often as its graph does."""
        earlier = self._writes()
        self.repeated.append(what)
        try:
            yield
            known = {(write.label, *map(id, write.operands)) for write in earlier}
            for write in self._writes():
                if (write.label, *map(id, write.operands)) not in known:
                    self.impure(f"it writes to {write.label}")
        finally:
            self.repeated.pop()

    def _writes(self) -> list[Write]:
        return [write for tracked in self.tracked for write in tracked.writes()]

    def finish(self, result: Any) -> tuple[Any, Deliver | None]:
        """A plain tree for the plan to compute and, unless that is all, what turns it into the answer."""
        writes = self._writes()
        if len(self.containers) > 1 and self.sees_aliases():
            self.conditions.require_distinct(list(self.containers.values()))
        if not writes:
            leaves, structure = flatten(result, is_leaf=lambda part: id(part) in self.links)
            if _has_plain_keys(structure) and all(is_traced(leaf) or is_atom(leaf) for leaf in leaves):
                return _converted(structure, self.original).unflatten(leaves), None
        exporter = Exporter(self)
        deliver = exporter.delivery(result, writes)
        return tuple(exporter.leaves), deliver

    def sees_aliases(self) -> bool:
        """Whether it matters which containers are one object, and not only what they hold."""
        return self.compares_identities or bool(self._writes())

    def guards(self) -> Callable[[], bool]:
        """A check that everything read so far is unchanged."""
        if self.history is not None and self.reads_numbers:
            # A plan that took a number as a constant cannot absorb a trace that takes it as an input.
            self.conditions.require("{}.epoch is {}", self.history, self.history.epoch)
        return self.conditions.check()

    def redefinition_check(self) -> Callable[[], bool]:
        """A check for whether any function or class that was read has since been replaced."""
        return functools.partial(_is_redefined, self.definitions)

    def rollback(self) -> None:
        """Undo the draws of a trace whose results are thrown away."""
        self.generators.rewind()


def _is_redefined(definitions: list[tuple[Callable[[], Any], Any]]) -> bool:
    try:
        return any(fetch() is not real for fetch, real in definitions)
    except (LookupError, AttributeError, TypeError, ValueError):  # the place is gone
        return True


def _has_plain_keys(structure: Structure) -> bool:
    return are_atoms(structure.keys) and all(map(_has_plain_keys, structure.children))


def _converted(structure: Structure, convert: Callable[[Any], Any]) -> Structure:
    if (
        not structure.children
        and not structure.keys
        and structure.kind in (None, type(None), tuple, list, dict)
    ):
        return structure
    kind = structure.kind if structure.kind in (tuple, list, dict) else convert(structure.kind)
    children = tuple(_converted(child, convert) for child in structure.children)
    return structure._replace(kind=kind, keys=tuple(map(convert, structure.keys)), children=children)
