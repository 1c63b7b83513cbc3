"""What the rest of tracing knows of Python loops that are traced once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from fusejit.errors import TraceError
from fusejit.ir import Source, Value
from fusejit.tracing.storage import Storage


class Doubt(TraceError):
    """The data has led a rolled loop where only an unrolled one can follow."""


class ClippedSlice(Doubt):
    """A slice that was taken to have one length has run past the end of its array."""


class RaisedInLoop(Doubt):
    """A `raise` or an `assert`, whose own error the plain function makes."""


class OpenNest(Protocol):
    """The loops that are being traced."""

    assumed: list[Value]  # the conditions under which the types at hand are the variables' own

    @property
    def is_innermost(self) -> bool: ...

    def adopt(self, storage: Storage) -> None: ...
    def is_current(self, storage: Storage) -> bool:
        """Whether the storage itself holds its contents, and may be changed in place."""

    def read(self, tracer: Any) -> Value | None:
        """None if its storage holds them."""

    def reading_of(self, value: Value) -> tuple[object, Sequence[Value]] | None:
        """If it is read from memory: a key and operands, which are equal for reads that must agree."""

    def write(self, tracer: Any, value: Value) -> None: ...
    def position(self, index: Value, extent: int, message: str, *, is_signed: bool) -> Value: ...
    def may_wrap(self, name: str, *operands: Value) -> bool: ...
    def word(self, tracer: Any) -> Value | None:
        """A Python integer that may need all of 64 unsigned bits, as those."""

    def on_integers(
        self, ufunc: Any, operands: Sequence[Any], checked: Callable[[Sequence[Any]], Any]
    ) -> Any:
        """`checked(operands)`, but for the checks that a mask makes needless."""

    def for_each_type(self, function: Callable[..., object], *args: object) -> object:
        """Call it with each of the types that a variable among the arguments may have."""

    def make_array(self, request: Any) -> Any:
        """`np.zeros` or the like, with a length that changes from step to step. Else NotImplemented."""

    def intercept(self, request: Any) -> Any:
        """The result of an operation that only loops know, or NotImplemented."""


@dataclass
class Caution:
    """What earlier calls have shown of a function's loops. Sites are named by their source."""

    clips_slices: bool = False
    checks_at_once: bool = False  # a loop whose check fails is unrolled
    never_rolls: bool = False
    steps_scans: bool = False  # a `scan` is traced as a Python loop, in which it may draw
    unrolled: dict[Source, str] = field(default_factory=dict)


@dataclass
class Rolling:
    """Of one trace."""

    caution: Caution = field(default_factory=Caution)
    has_rolled: bool = False
    suspensions: int = 0
    batches: int = 0  # calls of `vmap` and Jacobians around what is being traced
    planned_backend: str | None = None  # that of a report, which computes its values elsewhere
    refusals: dict[Source, str] = field(default_factory=dict)  # why each of these loops is not compiled
    # How often each loop has begun, and what those runs save.
    entries: dict[Source, tuple[int, int]] = field(default_factory=dict)
    spoiler: tuple[Source, str] | None = None  # an attempt that could not be undone
    forms: dict[Hashable, Any] = field(default_factory=dict)  # those that earlier attempts have settled on

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.suspensions += 1
        try:
            yield
        finally:
            self.suspensions -= 1

    @contextmanager
    def in_batch(self) -> Iterator[None]:
        self.batches += 1
        try:
            yield
        finally:
            self.batches -= 1
