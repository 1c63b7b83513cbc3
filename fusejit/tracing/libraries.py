"""What the front end asks of another library whose arrays it compiles."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from fusejit.plans.recording import Slot
from fusejit.tracing.trace import Trace

# Makes a whole call, given the compiled function, its arguments, its keywords and perhaps its journal.
Claim = Callable[..., object]


class ArrayLibrary(Protocol):
    """The defaults suit a library whose arrays are compiled as arguments only, in an ordinary trace."""

    is_captured: bool = False  # an array in a global, a cell or an attribute is an input of the plan

    def owns(self, item: object) -> bool:
        """Whether `item` is one of its arrays. This must not import the library."""

    def may_capture(self, item: object) -> bool:
        """Whether an outside array is tried as an input. If that trace is refused, it is unknown code."""
        return False

    def admit(self, trace: Trace, slot: Slot, name: str) -> object | None:
        """The stand-in for the array in `slot`, or None if that array cannot be compiled."""

    def stand_in(self, trace: Trace, real: object) -> object | None:
        """What traced code gets for one of the library's functions or constants, if that is known."""
        return None

    def call_method(
        self,
        trace: Trace,
        owner: object,
        slot: Slot | None,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        """On traced arguments, of an object made from constants, or by the host call behind `slot`."""
        return NotImplemented

    def claim(self) -> Claim | None:
        """What makes the calls that are given its arrays, if `jit` itself does not."""
        return None


LIBRARIES: list[ArrayLibrary] = []


def library_of(item: object) -> ArrayLibrary | None:
    return next((library for library in LIBRARIES if library.owns(item)), None)


def claim_on(items: Iterable[object]) -> Claim | None:
    claims = (library.claim() for item in items if (library := library_of(item)))
    return next(filter(None, claims), None)
