"""Outside lists that a function only appends to. What they hold is not read, so they may grow unguarded."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from fusejit.capture.contents import add_contents
from fusejit.capture.guards import Link, Source
from fusejit.capture.writes import Write

if TYPE_CHECKING:
    from fusejit.capture.environment import Environment


class Log:
    """Given out only where the next thing that the code does is to call `append`."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.items: list[Any] = []
        self.is_merged = False

    def append(self, item: Any) -> None:
        self.items.append(item)

    def merge_into(self, stand_in: list[Any]) -> None:
        """The list is read after all, and its stand-in takes over."""
        stand_in.extend(self.items)
        self.items, self.is_merged = stand_in, True

    def writes(self) -> Iterator[Write]:
        if self.items and not self.is_merged:
            yield Write(self.source.label, add_contents, (self, *self.items))


def appendable(environment: Environment, real: Any, source: Source) -> Any:
    """A stand-in for `real` that is good for calling `append` on."""
    if type(real) is not list or id(real) in environment.seen:
        return environment.read(real, source)
    guards = environment.conditions
    if (log := environment.logs.get(id(real))) is not None:
        guards.require("{} is {}", source, log.source)
        return log
    log = environment.logs[id(real)] = Log(guards.hold(source))
    guards.require("{}({}) is {}", type, log.source, list)
    environment.links[id(log)] = Link(real, log, log.source)
    environment.containers[id(real)] = log.source
    environment.tracked.append(log)
    return log
