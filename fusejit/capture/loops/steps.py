"""What rewritten code runs a body under, and the exceptions that stand for its jumps."""

from __future__ import annotations

from types import TracebackType
from typing import Any


class Jump(BaseException):
    """`break`, `continue` or `return`, on its way to `target`."""

    def __init__(self, target: Turn, is_break: bool = False, value: object = None) -> None:
        self.target, self.is_break, self.value = target, is_break, value


class DeadEnd(BaseException):
    """No way leads on from here: each has jumped, or fails a check."""


class Turn:
    """One run of a body. If it `catches`, whatever ends the body is left in `ending` for its driver."""

    __slots__ = ("catches", "ending", "item", "junctions", "result", "truth")

    def __init__(self, item: object = None, *, truth: bool = True, catches: bool = False) -> None:
        self.item, self.truth, self.catches = item, truth, catches
        self.ending: BaseException | None = None
        self.result: object = None
        self.junctions: tuple[Any, Any] = (
            None,
            None,
        )  # where `continue` or `return` leads, and where `break` does

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> bool:
        if error is None:
            return False
        if type(error) is Jump and error.target is self:
            error.__traceback__ = error.__context__ = None
            self.result = error.value
        elif not self.catches:
            return False
        self.ending = error
        return True

    def take_ending(self) -> BaseException | None:
        ending, self.ending = self.ending, None
        return ending

    def breaking(self) -> Jump:
        return Jump(self, is_break=True)

    def continuing(self) -> Jump:
        return Jump(self)

    def returning(self, value: object = None) -> Jump:
        return Jump(self, value=value)
