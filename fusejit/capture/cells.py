"""Stand-ins for closure variables."""

from __future__ import annotations

import types
from collections.abc import Iterator

from fusejit.capture.environment import Environment
from fusejit.capture.guards import Link, Place
from fusejit.capture.peeks import Peek, peek_at
from fusejit.capture.writes import MISSING, Tracked, Write


class Cell(Tracked):
    """Shared by the copies of all the functions that share the original."""

    def __init__(
        self, environment: Environment, real: types.CellType, stand_in: types.CellType, place: Place
    ) -> None:
        self.environment, self.real, self.stand_in, self.place = environment, real, stand_in, place
        self.before, self.expected = contents_of(stand_in), contents_of(real)
        self.is_filled = self.only_peeks = False
        environment.registry(Cell)[id(real)] = self
        environment.links[id(stand_in)] = Link(real, stand_in, place)
        environment.track(self)

    def fill(self, *, only_peeks: bool) -> None:
        """`only_peeks`: the function that is about to get this cell can do with a `Peek`."""
        if self.is_filled and (only_peeks or not self.only_peeks):
            return
        self.is_filled, self.only_peeks = True, only_peeks
        if contents_of(self.stand_in) is not self.before:  # written by now
            return
        guards = self.environment.conditions
        if (value := contents_of(self.real)) is MISSING:
            guards.require("{}({}) is {}", contents_of, self.place, MISSING)
        elif self.before is MISSING or type(self.before) is Peek:
            self._load(value, guards.field(self.place, "cell_contents", self.place.label))

    def _load(self, value: object, place: Place) -> None:
        environment = self.environment
        self.before = (
            peek_at(environment, value, place) if self.only_peeks else environment.read(value, place)
        )
        self.expected = value
        bind_cell(self.stand_in, self.before)

    def writes(self) -> Iterator[Write]:
        if (value := contents_of(self.stand_in)) is not self.before:
            yield Write(self.place.label, bind_cell, (self.stand_in, value))

    def mark(self) -> None:
        if contents_of(self.stand_in) is not self.before:
            self.before, self.expected = contents_of(self.stand_in), contents_of(self.real)

    def refresh(self) -> None:
        now = contents_of(self.real)
        if now is not self.expected:
            self.environment.note_arrival(now)
        if now is not self.expected or contents_of(self.stand_in) is not self.before:
            self._load(now, self.place._replace(pinned=True))

    def close(self) -> None:
        bind_cell(self.stand_in, contents_of(self.real))


def contents_of(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def bind_cell(cell: types.CellType, value: object) -> None:
    if value is MISSING:
        del cell.cell_contents
    else:
        cell.cell_contents = value
