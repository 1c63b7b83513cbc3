"""The states of the random generators that a function draws from, kept while a report traces it."""

from __future__ import annotations

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


class Generators:
    def __init__(self) -> None:
        self.restorers: dict[int, Callable[[], object]] = {}
        self.is_kept = False

    def note(self, thing: Any) -> None:
        """Save the state of `thing` if it is a generator or a generator's method, before its first use."""
        owner = getattr(thing, "__self__", thing) if callable(thing) else thing
        if not self.is_kept or id(owner) in self.restorers:
            return
        kind = type(owner)
        if issubclass(kind, np.random.Generator):
            self.note(owner.bit_generator)
        elif issubclass(kind, np.random.BitGenerator):
            self.restorers[id(owner)] = partial(setattr, owner, "state", owner.state)
        elif issubclass(kind, np.random.RandomState):
            self.restorers[id(owner)] = partial(owner.set_state, owner.get_state(legacy=False))
        elif issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
            self.restorers[id(owner)] = partial(owner.setstate, owner.getstate())

    def note_default(self) -> None:
        """Save NumPy's process-wide generator, which a library may use without being given it."""
        self.note(np.random.random)

    def rewind(self) -> None:
        # Latest first: two generators may share one stream of bits.
        while self.restorers:
            self.restorers.popitem()[1]()
