"""Which real arrays are one object, so that their stand-ins are too."""

from __future__ import annotations

import math
import operator
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from fusejit.plans.recording import Recording, Slot

MOST_COMPARED_IN_TURN = 3  # past this many arrays of one type, a dict finds an earlier one sooner


class Identities:
    def __init__(self) -> None:
        self.stand_ins: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.guests: list[Slot] = []  # other libraries' arrays
        self.outside_floats: dict[int, object] = {}  # by id: those that the function has read, not spelled
        self._alike: defaultdict[Hashable, list[tuple[Slot, object]]] = defaultdict(list)
        self._numbers: dict[Hashable, Slot] = {}

    def earlier(self, recording: Recording, slot: Slot, kind: Hashable) -> object | None:
        """The stand-in of the array in `slot`, if it has one. The plan is guarded on which."""
        alike = self._alike[kind]
        if len(alike) <= MOST_COMPARED_IN_TURN:
            any(recording.guard(operator.is_, slot, other) for other, _ in alike)
        else:
            if kind not in self._numbers:
                self._numbers[kind] = recording.call(_numbered, *[other for other, _ in alike])
            recording.guard(number_of, self._numbers[kind], slot, len(alike))
        return self.stand_ins.get(id(slot.content))

    def add(self, slot: Slot, kind: Hashable, stand_in: object) -> None:
        """`stand_in` must hold `slot`, so that no other object takes the id."""
        self._alike[kind].append((slot, stand_in))
        self.stand_ins[id(slot.content)] = stand_in

    def note_floats(self, atoms: Iterable[object]) -> None:
        for atom in atoms:
            if type(atom) is tuple:
                self.note_floats(atom)
            elif isinstance(atom, float | np.floating) and math.isfinite(atom):
                self.outside_floats[id(atom)] = atom

    def forget(self) -> None:
        """No plan needs the arrays so far any more."""
        self._alike.clear()
        self._numbers.clear()


def _numbered(*arrays: object) -> dict[int, int]:
    return {id(array): k for k, array in enumerate(arrays)}


def number_of(numbers: dict[int, int], array: object, next_number: int) -> int:
    return numbers.setdefault(id(array), next_number)
