"""What stands for a solver's result while it is differentiated, mapped or in a loop."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from fusejit.tracing.trace import operation, refuse
from fusejit.tracing.tracer import Tracer

# No derivative flows through these, so SciPy's own result gives them.
REPORTS = (
    *("message", "status", "flag", "method", "nfev", "njev", "nlu", "nit", "iterations", "function_calls"),
    *("neval", "last", "nst", "nfe", "nje", "mused"),
)


class Solution:
    """Each field is made when it is first read. `plain` solves again, on the host."""

    def __init__(self, solver: str, plain: Callable[[], Any], **fields: Callable[[], object]) -> None:
        self._solver, self._plain = solver, functools.cache(plain)
        self._fields = {name: functools.cache(make) for name, make in fields.items()}

    @operation
    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._fields:
            return self._fields[name]()
        if name not in REPORTS:
            raise refuse(f"{name}, in the result of {self._solver}, cannot be differentiated or mapped.")
        plain = self._plain()
        return plain[name] if type(plain) is dict else getattr(plain, name)

    __getitem__ = __getattr__

    def __repr__(self) -> str:
        return repr(self._plain())


class LazyText:
    """A message that is seldom read."""

    def __init__(self, make: Callable[[], str]) -> None:
        self._make = make

    def __str__(self) -> str:
        return self._make()

    def __radd__(self, other: str) -> str:
        return other + self._make()


class AdaptiveSteps:
    """An array with an axis over the steps that a solver chose. Only its two ends have a derivative."""

    def __init__(self, ends: Tracer, axis: int) -> None:
        self._ends, self._axis = ends, axis

    @property
    def T(self) -> AdaptiveSteps:
        return AdaptiveSteps(self._ends.T, self._ends.ndim - 1 - self._axis)

    @operation
    def __getitem__(self, key: object) -> object:
        keys = list(key) if type(key) is tuple else [key]
        gap = next((k for k, part in enumerate(keys) if part is ...), len(keys))
        rest = keys[gap + 1 :]
        keys[gap:] = [*[slice(None)] * (self._ends.ndim - gap - len(rest)), *rest]
        step = keys[self._axis] if len(keys) == self._ends.ndim else None
        if type(step) is int and step in (0, -1):
            return self._ends[tuple(keys)]
        if type(step) is not slice or step != slice(None) or any(type(k) not in (int, slice) for k in keys):
            self._refuse()
        picked = self._ends[tuple(keys)]
        return AdaptiveSteps(picked, min(self._axis, picked.ndim - 1))

    def __iter__(self) -> Iterator[object]:
        return map(self.__getitem__, range(len(self)))

    def __len__(self) -> int:
        return len(self._ends) if self._axis else self._refuse()

    def _refuse(self, *args: object, **options: object) -> NoReturn:
        raise refuse(
            "scipy.integrate.solve_ivp chooses its own steps, so only the first and the last can be "
            "differentiated or mapped.",
            "Pass t_eval, or read only sol.y[:, -1].",
        )

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._refuse()

    __array__ = __neg__ = __abs__ = __pow__ = __matmul__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _refuse
