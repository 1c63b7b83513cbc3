"""Where outside values came from, and the generated check that they have not changed."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial
from operator import attrgetter, getitem
from types import CodeType
from typing import Any, NamedTuple


class Source(NamedTuple):
    """A way to read an outside value again."""

    expression: str  # in the generated check
    fetch: Callable[[], Any]
    label: str  # for messages
    address: Hashable  # the same for the same place in every trace
    pinned: bool = False  # always gives the one object


class Link(NamedTuple):
    real: Any
    stand_in: Any
    source: Source


class Guards:
    """Collects conditions. The user's names and keys enter the check as bound constants, never as text."""

    def __init__(self) -> None:
        self.lines: dict[str, None] = {}
        self.constants: dict[str, Any] = {}
        self.names: dict[int, str] = {}

    def constant(self, value: Any) -> str:
        name = self.names.setdefault(id(value), f"c{len(self.names)}")
        self.constants[name] = value
        return name

    def pin(self, value: Any, label: str) -> Source:
        return Source(self.constant(value), lambda: value, label, id(value), pinned=True)

    def item(self, holder: Source, key: Any, label: str) -> Source:
        read = holder.fetch
        fetch = partial(getitem, read(), key) if holder.pinned else lambda: read()[key]
        return Source(f"{holder.expression}[{self.constant(key)}]", fetch, label, (holder.address, key))

    def field(self, holder: Any, name: str, label: str) -> Source:
        """An attribute that Python itself defines, such as `__code__`: `name` becomes source text."""
        fetch = partial(attrgetter(name), holder)
        return Source(f"{self.constant(holder)}.{name}", fetch, label, (id(holder), name))

    def call(self, function: Callable[..., Any], holder: Source, *keys: Hashable, label: str) -> Source:
        """`function(holder, *keys)`."""
        read = holder.fetch
        arguments = ", ".join([holder.expression, *map(self.constant, keys)])
        expression = f"{self.constant(function)}({arguments})"
        return Source(expression, lambda: function(read(), *keys), label, (holder.address, *keys))

    def hold(self, source: Source) -> Source:
        """The same source, read once however many conditions use it."""
        if source.expression.isidentifier():
            return source
        name = f"v{len(self.lines)}"
        self.lines[f"{name} = {source.expression}"] = None
        return source._replace(expression=name)

    def require(self, condition: str, *operands: Any) -> None:
        """Add a condition, whose `{}` fields are filled with sources and constants."""
        spelled = [part.expression if type(part) is Source else self.constant(part) for part in operands]
        self.lines[f"if not ({condition.format(*spelled)}): return False"] = None

    def require_distinct(self, sources: Sequence[Source]) -> None:
        identities = ", ".join(f"id({source.expression})" for source in sources)
        self.lines[f"if len({{{identities}}}) != {len(sources)}: return False"] = None

    def check(self) -> Callable[[], bool]:
        scope = dict(self.constants)
        exec(_compiled(tuple(self.lines)), scope)
        check: Callable[[], bool] = scope.pop("check")
        return check


@lru_cache(maxsize=256)
def _compiled(lines: tuple[str, ...]) -> CodeType:
    body = "".join(f"  {line}\n" for line in lines)
    # A name that is gone raises, and that is a change too.
    return compile(
        f"def check():\n try:\n{body}  return True\n except Exception:\n  return False", "<guards>", "exec"
    )
