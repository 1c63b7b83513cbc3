"""Stand-ins for modules and their globals."""

from __future__ import annotations

import builtins
import sys
import types
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from fusejit.capture.bytecode import is_loading_to_append
from fusejit.capture.converters import for_frame
from fusejit.capture.guards import Source
from fusejit.capture.logs import appendable
from fusejit.capture.writes import MISSING, Write, bind
from fusejit.tracing.trace import refuse

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment

# The interpreter reads these straight from the dict.
IDENTITY = ("__name__", "__package__", "__spec__", "__file__", "__loader__")
BOOKKEEPING = frozenset({*IDENTITY, "__builtins__", "__warningregistry__"})
STANDARD_BUILTINS = frozenset(
    name for name, value in vars(builtins).items() if getattr(value, "__module__", None) == "builtins"
)


class Namespace(dict[str, Any]):
    """The globals of a function's copy. Reads go to the real globals; the dict itself collects the writes."""

    def __init__(self, environment: Environment, real: dict[str, Any]) -> None:
        super().__init__({name: real[name] for name in IDENTITY if name in real}, __builtins__=Builtins(self))
        self.environment, self.real = environment, real
        self.source = environment.conditions.pin(real, "globals")
        self.read: dict[str, Any] = {}

    def __missing__(self, name: str) -> Any:
        frame = sys._getframe(1)
        if name in self.real and is_loading_to_append(frame):
            return appendable(self.environment, self.real[name], self._place(name))
        value = self.find(name)
        if value is MISSING:
            value = self._find_builtin(name)
        return for_frame(self.environment, value, frame)

    def _place(self, name: str) -> Source:
        return self.environment.conditions.item(self.source, name, name)

    def find(self, name: str) -> Any:
        """The stand-in of a global, or MISSING."""
        if dict.__contains__(self, name):
            return dict.__getitem__(self, name)
        if name not in self.read:
            if name in self.real:
                self.read[name] = self.environment.read(self.real[name], self._place(name))
            else:
                self.environment.conditions.require("{} not in {}", name, self.source)
                self.read[name] = MISSING
        return self.read[name]

    def _find_builtin(self, name: str) -> Any:
        if name in STANDARD_BUILTINS:
            return self.environment.substitute(vars(builtins)[name])
        value = self.environment.namespace(vars(builtins)).find(name)
        if value is MISSING:
            raise KeyError(name)
        return value

    def __contains__(self, name: Any) -> bool:
        return self.find(name) is not MISSING

    def get(self, name: str, default: Any = None) -> Any:
        value = self.find(name)
        return default if value is MISSING else value

    def _refuse_listing(self, *arguments: Any) -> NoReturn:
        raise refuse(
            "the function goes through all of a module's globals.", "Read the ones it needs by name."
        )

    __iter__ = keys = values = items = copy = pop = _refuse_listing

    def writes(self) -> Iterator[Write]:
        for name, value in dict.items(self):
            if name not in BOOKKEEPING:
                yield Write(name, partial(bind, self.real, name), (value,))


class Builtins(dict[str, Any]):
    """Class bodies and `eval` skip a namespace's `__missing__`, and arrive here instead."""

    def __init__(self, namespace: Namespace) -> None:
        super().__init__(vars(builtins), __import__=self._import)
        self.namespace = namespace

    def __getitem__(self, name: str) -> Any:
        return self._import if name == "__import__" else self.namespace[name]

    def _import(self, *args: Any, **kwargs: Any) -> Any:
        environment = self.namespace.environment
        try:
            module = builtins.__import__(*args, **kwargs)
        except ImportError as error:
            environment.conditions.require("{}.get({}) is None", sys.modules, error.name)
            raise
        return environment.substitute(module)


class Module(types.ModuleType):
    def __init__(self, real: types.ModuleType, namespace: Namespace) -> None:
        super().__init__(real.__name__)
        object.__setattr__(self, "link", (real, namespace))

    def __getattribute__(self, name: str) -> Any:
        real, namespace = object.__getattribute__(self, "link")
        if name in ("__dict__", "__class__"):
            return namespace if name == "__dict__" else type(real)
        environment: Environment = namespace.environment
        # A module may make an attribute on demand, as NumPy does with its subpackages.
        made = MISSING if name in vars(real) else getattr(real, name, MISSING)
        value = namespace.find(name)
        if value is MISSING and made is not MISSING:
            guards = environment.conditions
            value = environment.read(made, guards.call(getattr, guards.pin(real, name), name, label=name))
        if value is MISSING:
            return getattr(real, name)
        return for_frame(environment, value, sys._getframe(1))

    def __setattr__(self, name: str, value: Any) -> None:
        object.__getattribute__(self, "link")[1][name] = value

    def __delattr__(self, name: str) -> None:
        raise refuse(f"the function deletes the global {name}.")
