"""The memory that an array and its views share, while tracing."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.ir import Array, Value, mark
from fusejit.ops.views import inverse
from fusejit.plans.recording import Slot
from fusejit.tracing.layout import copy_order, is_supported
from fusejit.tracing.lenses import Lens

SHARED = "a loop passes an array from one variable to another, and it matters that they then share it."


@dataclass(eq=False)
class Input:
    """Real memory that code outside the trace may hold too."""

    original: Slot  # the caller's object
    memory: Slot  # that array with its axes in memory order
    initial: Value  # its contents, as they were last read
    writeable: bool | None = None  # once guarded


class Storage:
    """Holds a real array until a traced value is written to it, and a graph value from then on.

    Either has its axes in memory order, so that work on Fortran-ordered arrays is contiguous too.
    """

    __slots__ = (
        *("__weakref__", "born", "concrete", "held", "input", "is_local", "loans", "reads", "reload"),
        *("is_spoiled", "copies_input", "made", "twins"),
        "version",
        "viewed_by",
    )

    def __init__(self, value: Value | None, concrete: Array | None, is_local: bool) -> None:
        self.held = value
        self.concrete = concrete
        self.is_local = is_local  # to a loop's body or a branch, so it has no one content
        self.input: Input | None = None
        self.born = mark()
        self.version = 0
        self.made: Slot | None = None  # a host call's new array, until it is written to
        self.viewed_by: str | None = None  # the host call whose view of another array this is a copy of
        self.reads: dict[tuple[Lens, ...], Value] = {}  # of this version, through each view
        # Set once unknown code has run, which may have changed the memory.
        self.reload: Callable[[Storage], Value] | None = None
        # Plain arrays over the same memory, which a traced write would leave behind.
        self.loans: tuple[Callable[[], object], ...] = ()
        # A loop has copied these from one another where Python would have had one array.
        self.twins: weakref.WeakSet[Storage] | None = None
        self.copies_input = False  # a loop has copied it from an argument that Python would have kept
        self.is_spoiled = False  # a twin has been written to

    def add_twin(self, other: Storage, *, is_mutual: bool = True) -> None:
        """Unless `is_mutual`, writes to this one are no concern of the other's."""
        for one, two in [(other, self), (self, other)][: (other is not self) * (1 + is_mutual)]:
            if one.concrete is not None:  # so that every write is seen
                one.replace(one.value)
            one.twins = weakref.WeakSet() if one.twins is None else one.twins
            one.twins.add(two)

    def spoil_twins(self) -> None:
        for twin in self.twins or ():
            if twin.input is not None:
                raise TraceError(SHARED)
            twin.is_spoiled = True
            twin.reads.clear()

    @property
    def value(self) -> Value:
        if self.is_spoiled:
            raise TraceError(SHARED)
        if self.concrete is not None:
            return snapshot(self.concrete)
        if self.held is None:
            assert self.reload is not None
            self.held, self.reload = self.reload(self), None
        return self.held

    def check_is_original(self) -> None:
        """For memory that is about to leave the trace."""
        if self.copies_input:
            raise TraceError(SHARED)
        if self.viewed_by is not None:
            raise TraceError(
                f"the view that {self.viewed_by} gives cannot leave a compiled function.\nCopy it."
            )

    def is_on_loan(self) -> bool:
        return any(loan() is not None for loan in self.loans)

    def lend(self, array: Array) -> Array:
        """`array`, a view of this memory, for code that tracing cannot see into."""
        # Views of this one keep it alive, where views of an ordinary view keep only the owner.
        loan = np.lib.stride_tricks.as_strided(array)
        self.loans = (*[ref for ref in self.loans if ref() is not None], weakref.ref(loan))
        return loan

    def lend_for_good(self) -> None:
        self.loans = (object,)

    def touch(self) -> None:
        self.version, self.made = self.version + 1, None
        self.reads.clear()

    def replace(self, value: Value) -> None:
        self.held, self.concrete, self.reload = value, None, None
        self.touch()

    def settle(self, memory: Array) -> None:
        self.held, self.concrete, self.reload, self.loans = None, memory, None, (object,)
        self.touch()

    def expire(self, reload: Callable[[Storage], Value]) -> None:
        self.held, self.concrete, self.reload = None, None, reload
        self.reads.clear()


def snapshot(array: Array) -> Value:
    """A real array as a constant, no larger than its memory and in its order."""
    if not is_supported(array.dtype):
        raise TraceError(f"an array of dtype {array.dtype} cannot be compiled.")
    if array.flags.c_contiguous:
        return ops.table(array)
    compact = without_repeats(array)
    order = copy_order(compact.shape, compact.strides)
    return ops.broadcast(ops.transpose(ops.table(compact.transpose(order)), inverse(order)), array.shape)


def without_repeats(array: Array) -> Array:
    """With length one along each broadcast axis."""
    return array[(*(slice(None) if stride else slice(1) for stride in array.strides), ...)]
