"""Where outside values came from, and the generated check that they have not changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import lru_cache
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import Any, NamedTuple

from fusejit.generated import code_of, function_of
from fusejit.plans.interrupts import is_interrupt
from fusejit.plans.steps import Holds


class Place(NamedTuple):
    """A way to read an outside value again."""

    expression: str  # in the generated check, where `inputs` are those of the call
    label: str  # for messages
    address: Hashable  # the same for the same place in every trace
    pinned: bool = False  # always gives the one object


NOWHERE = Place("None", "an object", None, pinned=True)  # for what only a trace with no plan reads


class Link(NamedTuple):
    real: Any
    stand_in: Any
    place: Place


class Guards:
    """Collects conditions. The user's names and keys enter the check as bound constants, never as text."""

    def __init__(self) -> None:
        self.lines: dict[str, bool] = {}  # each with whether it bears on which code runs
        self.constants: dict[str, object] = {}
        self.names: dict[int, str] = {}
        self.fetched: list[str] = []
        self.is_off = False  # no plan will be kept

    def constant(self, value: object) -> str:
        if self.is_off:
            return "None"
        name = self.names.setdefault(id(value), f"c{len(self.names)}")
        self.constants[name] = value
        return name

    def pin(self, value: object, label: str, found_at: Place | None = None) -> Place:
        """This very object, held weakly unless it is a class, a module or built in."""
        is_lasting = issubclass(type(value), type | ModuleType | BuiltinFunctionType)
        if is_lasting or not type(value).__weakrefoffset__:
            name = self.constant(value)
            changed = found_at and f"{found_at.expression} is not {name}"
        else:
            name = self.hold(Place(f"{self.constant(weakref.ref(value))}()", "", None)).expression
            changed = f"{name} is None" + (f" or {found_at.expression} is not {name}" if found_at else "")
        if changed:
            self._add(f"if {changed}: return None", callable(value))
        return Place(name, label, id(value), pinned=True)

    def item(self, holder: Place, key: Hashable, label: str) -> Place:
        return Place(f"{holder.expression}[{self.constant(key)}]", label, (holder.address, key))

    def field(self, holder: Place, name: str, label: str) -> Place:
        """An attribute that Python itself defines, such as `__code__`: `name` becomes source text."""
        return Place(f"{holder.expression}.{name}", label, (holder.address, name))

    def call(self, function: Callable[..., object], holder: Place, *keys: Hashable, label: str) -> Place:
        """`function(holder, *keys)`."""
        arguments = ", ".join([holder.expression, *map(self.constant, keys)])
        return Place(f"{self.constant(function)}({arguments})", label, (holder.address, function, *keys))

    def hold(self, place: Place) -> Place:
        """The same place, read once however many conditions use it."""
        if place.expression.isidentifier():
            return place
        name = f"v{len(self.lines)}"
        self._add(f"{name} = {place.expression}", True)
        return place._replace(expression=name)

    def fetch(self, place: Place) -> int:
        """Have the check give what is at `place`, at this position in its result."""
        self.fetched.append(place.expression)
        return len(self.fetched) - 1

    def require(self, condition: str, *operands: object) -> None:
        """Add a condition, whose `{}` fields are filled with places and constants."""
        spelled = [part.expression if type(part) is Place else self.constant(part) for part in operands]
        self._add(f"if not ({condition.format(*spelled)}): return None")

    def require_distinct(self, places: Sequence[Place]) -> None:
        identities = ", ".join(f"id({place.expression})" for place in places)
        self._add(f"if len({{{identities}}}) != {len(places)}: return None")

    def _add(self, line: str, defines: bool = False) -> None:
        if not self.is_off:
            self.lines[line] = defines

    def check(self) -> Holds:
        return self._function(self.lines, self.fetched)

    def check_of_definitions(self) -> Holds:
        """Only that no function or class that was read has been replaced."""
        return self._function([line for line, defines in self.lines.items() if defines], [])

    def _function(self, lines: Iterable[str], fetched: Sequence[str]) -> Holds:
        scope = {**self.constants, "is_interrupt": is_interrupt}
        return function_of(_compiled((*lines, f"return ({''.join(f'{each}, ' for each in fetched)})")), scope)


@lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...]) -> CodeType:
    body = "".join(f"  {line}\n" for line in lines)
    # A name that is gone raises, and that is a change too.
    text = f"def check(inputs):\n try:\n{body} except Exception as error:\n  if is_interrupt(error): raise"
    return code_of([text], "<fusejit guards>")
