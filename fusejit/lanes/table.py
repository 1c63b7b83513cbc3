"""The table that each family of functions adds its definitions to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

from fusejit.lanes.language import Emitter, Lane

Definition = TypeVar("Definition", bound=Callable[..., Lane])

FUNCTIONS: dict[str, Callable[..., Lane]] = {}
_RELAXED_BY_FASTMATH = frozenset(
    ["add", "subtract", "multiply", "divide", "negative", "square", "reciprocal"]
)


@contextmanager
def strict_arithmetic(emitter: Emitter) -> Iterator[None]:
    """Contraction would spoil the steps of a definition that recover a rounding error."""
    fastmath, emitter.fastmath = emitter.fastmath, False
    try:
        yield
    finally:
        emitter.fastmath = fastmath


def define(*names: str) -> Callable[[Definition], Definition]:
    """Enter the portable definition of a function under its names."""

    def enter(definition: Definition) -> Definition:
        FUNCTIONS.update(dict.fromkeys(names, definition))
        return definition

    return enter


def apply_function(name: str, operands: Sequence[Lane]) -> Lane:
    """A NumPy or SciPy ufunc, by name, of operands that have the dtypes of one of its loops."""
    if name not in FUNCTIONS:
        raise NotImplementedError(f"there is no elementwise function named {name!r}")
    emitter = operands[0].emitter
    native = emitter.native(name, *operands)
    if native is not None:
        return native
    if name in _RELAXED_BY_FASTMATH:
        return FUNCTIONS[name](*operands)
    with strict_arithmetic(emitter):
        return FUNCTIONS[name](*operands)


def call(name: str, *operands: Lane) -> Lane:
    return apply_function(name, operands)
