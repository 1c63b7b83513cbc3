"""Function objects that fusejit makes. Each is freed, with all that it holds, as soon as it is dropped."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from types import CellType, CodeType, FunctionType
from typing import Any

CO_METHOD = 0x8000000


def function_of(
    code: CodeType, names: dict[str, Any], cells: tuple[CellType, ...] | None = None
) -> FunctionType:
    # Free-threaded Python leaves a function to the collector, unless it was made from nested code.
    function = FunctionType(
        code.replace(co_flags=code.co_flags & ~CO_METHOD | inspect.CO_NESTED), names, closure=cells
    )
    function.__code__ = code
    return function


def code_of(lines: Sequence[str], label: str) -> CodeType:
    """Of the one function that `lines` define."""
    (code,) = [x for x in compile("\n".join(lines), label, "exec").co_consts if isinstance(x, CodeType)]
    return code
