"""Stand-ins for modules and their globals."""

from __future__ import annotations

import builtins
import sys
import types
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any

from fusejit.capture.bytecode import is_loading_to_peek
from fusejit.capture.converters import for_frame
from fusejit.capture.environment import Environment, Globals
from fusejit.capture.guards import Place
from fusejit.capture.peeks import peek_at
from fusejit.capture.writes import MISSING, Tracked, Write, bind

# The interpreter reads these straight from the dict.
IDENTITY = ("__name__", "__package__", "__spec__", "__file__", "__loader__")
BOOKKEEPING = frozenset({*IDENTITY, "__builtins__", "__warningregistry__"})
STANDARD_BUILTINS = frozenset(
    name for name, value in vars(builtins).items() if getattr(value, "__module__", None) == "builtins"
)


def namespace_for(environment: Environment, real: dict[str, object]) -> ModuleGlobals:
    namespaces = environment.registry(ModuleGlobals)
    if id(real) not in namespaces:
        namespaces[id(real)] = ModuleGlobals(environment, real)
        environment.track(namespaces[id(real)])
    return namespaces[id(real)]


class ModuleGlobals(Globals, Tracked):
    """Reads go to the real globals; the dict itself collects the writes."""

    def __init__(self, environment: Environment, real: dict[str, object]) -> None:
        super().__init__(
            {name: real[name] for name in IDENTITY if name in real}, __builtins__=Builtins(self, environment)
        )
        self.environment, self.real = environment, real
        self.place = environment.conditions.pin(real, "globals")
        self.read: dict[str, object] = {}
        self.expected: dict[str, object] = {}

    def __missing__(self, name: str) -> object:
        return self.load(name, sys._getframe(1))

    def load(self, name: str, frame: types.FrameType) -> object:
        value = self.find(name, frame)
        if value is MISSING:
            value = self._find_builtin(name)
        return for_frame(self.environment, value, frame)

    def _place(self, name: str) -> Place:
        return self.environment.conditions.item(self.place, name, name)

    def find(self, name: str, frame: types.FrameType | None = None) -> object:
        """The stand-in of a global, or MISSING."""
        if dict.__contains__(self, name):
            return dict.__getitem__(self, name)
        if name not in self.read:
            real = self.real.get(name, MISSING)
            if not self.environment.trace.is_open:
                return real
            if real is MISSING:
                self.environment.conditions.require("{} not in {}", name, self.place)
            elif frame is not None and type(real) in (list, dict) and is_loading_to_peek(frame):
                return peek_at(self.environment, real, self._place(name))
            self.read[name] = real if real is MISSING else self.environment.read(real, self._place(name))
            self.expected[name] = real
        return self.read[name]

    def _find_builtin(self, name: str) -> object:
        if name in STANDARD_BUILTINS:
            return self.environment.substitute(vars(builtins)[name])
        value = namespace_for(self.environment, vars(builtins)).find(name)
        if value is MISSING:
            raise KeyError(name)
        return value

    def __contains__(self, name: Any) -> bool:
        return self.find(name) is not MISSING

    def get(self, name: str, default: object = None) -> object:
        value = self.find(name)
        return default if value is MISSING else value

    def writes(self) -> Iterator[Write]:
        for name, value in dict.items(self):
            if name not in BOOKKEEPING:
                yield Write(name, partial(bind, self.real, name), (value,))

    def mark(self) -> None:
        for name in dict.keys(self) - BOOKKEEPING:
            self.read[name], self.expected[name] = dict.pop(self, name), self.real.get(name, MISSING)

    def refresh(self) -> None:
        for name in dict.keys(self) - BOOKKEEPING:
            dict.pop(self, name)
        for name, real in list(self.expected.items()):
            if (now := self.real.get(name, MISSING)) is not real:
                self.environment.note_arrival(now)
                del self.read[name], self.expected[name]

    def close(self) -> None:
        self.refresh()
        self.read.clear()
        self.expected.clear()


def _unknown(name: str) -> object:
    """To go through all the globals, or to delete one, is to use the real dict."""

    def method(self: ModuleGlobals, *args: object) -> object:
        return self.environment.call_unknown(getattr(self.real, name), args, {}, "a module's globals")

    return method


for _name in ("__iter__", "keys", "values", "items", "copy", "pop"):
    setattr(ModuleGlobals, _name, _unknown(_name))


class Builtins(dict[str, object]):
    """Class bodies and `eval` skip a namespace's `__missing__`, and arrive here instead."""

    def __init__(self, namespace: ModuleGlobals, environment: Environment) -> None:
        self.namespace = weakref.proxy(namespace)
        super().__init__(vars(builtins), __import__=partial(_import, environment))

    def __getitem__(self, name: str) -> object:
        return dict.__getitem__(self, name) if name == "__import__" else self.namespace[name]


def _import(environment: Environment, *args: Any, **kwargs: Any) -> object:
    guards = environment.conditions
    try:
        module = builtins.__import__(*args, **kwargs)
    except ImportError as error:
        guards.require("{}.get({}) is None", sys.modules, error.name)
        raise
    if sys.modules.get(name := module.__name__) is not module:
        return environment.substitute(module)
    return environment.read(module, guards.item(guards.pin(sys.modules, ""), name, name))


class Module(types.ModuleType):
    def __init__(self, real: types.ModuleType, namespace: ModuleGlobals) -> None:
        super().__init__(real.__name__)
        # Weakly, since free-threaded Python frees a module only in the collector.
        object.__setattr__(self, "link", (real, weakref.ref(namespace)))

    def __getattribute__(self, name: str) -> object:
        real, namespace = _behind(self)
        if namespace is None:
            return getattr(real, name)
        if name in ("__dict__", "__class__"):
            return namespace if name == "__dict__" else type(real)
        environment: Environment = namespace.environment
        # A module may make an attribute on demand, as NumPy does with its subpackages.
        made, frame = MISSING if name in vars(real) else getattr(real, name, MISSING), sys._getframe(1)
        value = namespace.find(name, frame)
        if value is MISSING and made is not MISSING:
            guards = environment.conditions
            value = environment.read(made, guards.call(getattr, guards.pin(real, name), name, label=name))
        if value is MISSING:
            return getattr(real, name)
        return for_frame(environment, value, frame)

    def __setattr__(self, name: str, value: object) -> None:
        real, namespace = _behind(self)
        (vars(real) if namespace is None else namespace)[name] = value

    def __delattr__(self, name: str) -> None:
        real, namespace = _behind(self)
        if namespace is None:
            delattr(real, name)
        else:
            namespace.environment.call_unknown(delattr, (self, name), {}, f"del {real.__name__}.{name}")


def _behind(module: Module) -> tuple[types.ModuleType, ModuleGlobals | None]:
    """The namespace is gone once the trace has ended."""
    real, namespace = object.__getattribute__(module, "link")
    return real, namespace()
