"""The table that each family of functions adds its definitions to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from fusejit.loops.lanes import Lane

Definition = TypeVar("Definition", bound=Callable[..., Lane])

FUNCTIONS: dict[str, Callable[..., Lane]] = {}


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
    native = operands[0].emitter.native(name, *operands)
    return FUNCTIONS[name](*operands) if native is None else native


def call(name: str, *operands: Lane) -> Lane:
    return apply_function(name, operands)
