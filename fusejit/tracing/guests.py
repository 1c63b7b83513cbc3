"""Stand-ins for other libraries' arrays. They take only the operations whose meaning they know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fusejit.errors import TraceError
from fusejit.plans.recording import Slot
from fusejit.tracing.operand import Operand
from fusejit.tracing.trace import Trace, operation, refuse


class Guest(Operand):
    """Anything that a subclass does not provide fails the trace, so the library itself answers.

    Its own members start with an underscore, since the other names belong to the library's class.
    """

    _origin: Slot | None  # the real object, once the trace has gone eager

    def __init__(self, trace: Trace, kind: type) -> None:
        vars(self).update(_trace=trace, _kind=kind, _origin=None)

    def _apply(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """An operator, a ufunc or a NumPy function with this among its arguments."""
        raise NotImplementedError

    def _parts(self) -> Sequence[Any]:
        """The tracers to compute when this is a result."""
        raise NotImplementedError

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        """The real result, from the arrays computed for `_parts`."""
        raise NotImplementedError

    def _refusal(self, what: str) -> TraceError:
        library = self._kind.__module__.partition(".")[0]
        return refuse(
            f"{what} follows {library}'s own rules for a {self._kind.__name__}, and is not compiled."
        )

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind

    @operation
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise self._refusal("writing in place" if "out" in options else f"this use of {ufunc.__name__}")
        return self._apply(ufunc, inputs, options)

    @operation
    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._apply(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        raise self._refusal(f".{name}")

    def __setattr__(self, name: str, value: Any) -> None:
        raise self._refusal(f"setting .{name}")

    def _refuse_use(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise self._refusal("this use")

    __array__ = __bool__ = __float__ = __int__ = __len__ = __iter__ = __contains__ = _refuse_use
    __getitem__ = __setitem__ = __delitem__ = __copy__ = __deepcopy__ = __round__ = _refuse_use
    __str__ = __format__ = __repr__ = _refuse_use


def first_guest(items: Any) -> Guest | None:
    for item in items:
        if isinstance(item, Guest):
            return item
    return None
