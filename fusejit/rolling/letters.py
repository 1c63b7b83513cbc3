"""A letter of a string, at an index that changes from step to step."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import open_nest
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap


def _refuse(*args: object) -> NoReturn:
    raise refuse("a loop can only compare a string's letters, or take their `ord`.")


def _comparison(compare: Callable[[Any, Any], object]) -> Callable[[Letter, object], object]:
    def compared(letter: Letter, other: object) -> object:
        if type(other) is str and len(other) == 1:
            return compare(letter._code, ord(other))
        return compare(letter._code, other._code) if type(other) is Letter else _refuse()

    return compared


class Letter:
    __slots__ = ("_code",)

    def __init__(self, code: Tracer) -> None:
        self._code = code

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return str

    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)  # type: ignore[assignment]
    __lt__, __le__, __gt__, __ge__ = map(_comparison, (operator.lt, operator.le, operator.gt, operator.ge))
    __getattr__ = __hash__ = __repr__ = __format__ = __len__ = __getitem__ = __contains__ = _refuse
    __add__ = __radd__ = __mul__ = __rmul__ = __int__ = __float__ = __reduce_ex__ = _refuse


def letter_of(text: str | bytes, position: Value) -> Letter | Tracer:
    if isinstance(text, bytes):
        codes = np.frombuffer(text, np.uint8)
    else:
        open_nest().has_letters = True
        codes = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<i4").astype(np.int32)
    code = wrap(ops.cast(ops.gather(ops.table(codes), [position]), INDEX), Kind.PYTHON)
    return code if isinstance(text, bytes) else Letter(code)
