"""The NumPy and SciPy functions that can be traced."""

from __future__ import annotations

import functools
import inspect
import itertools
import re
import sys
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from fusejit.tracing.conversion import is_concrete, parts_of, run_concrete
from fusejit.tracing.guests import first_guest
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import refuse

Implementation: TypeAlias = Callable[..., Any]
F = TypeVar("F", bound=Implementation)

FUNCTIONS: dict[Callable[..., Any], Implementation] = {}
NAMED: dict[str, Implementation] = {}  # by dotted name, for libraries that may never be imported
# These see every call, and give NotImplemented to pass. A solver's function may close over traced values.
SOLVERS: dict[str, Implementation] = {}
METHODS: dict[str, Implementation] = {}
HOOKS: dict[str, Implementation] = {}
SIDE_MODULES = ("mstats", "qmc", "contingency")


def implements(*functions: Callable[..., Any] | str, method: str | None = None) -> Callable[[F], F]:
    """Register a function over tracers for NumPy's `functions`, and as an array's `method`."""

    def register(implementation: F) -> F:
        for function in functions:
            if isinstance(function, str):
                NAMED[function] = implementation
            else:
                FUNCTIONS[function] = implementation
        if method is not None:
            METHODS[method] = implementation
        return implementation

    return register


def hook(name: str) -> Callable[[F], F]:
    """Register indexing ("get_item", "set_item"), `x[mask]`'s calls ("lazy_*") or a ufunc method ("at")."""

    def register(implementation: F) -> F:
        HOOKS[name] = implementation
        return implementation

    return register


def find(function: Callable[..., Any]) -> Implementation | None:
    if isinstance(function, Hashable) and function in FUNCTIONS:
        return FUNCTIONS[function]
    return find_by_name(function, NAMED)


def find_by_name(function: Callable[..., Any], table: Mapping[str, Implementation]) -> Implementation | None:
    for dotted, implementation in table.items():
        module, _, name = dotted.rpartition(".")
        if getattr(sys.modules.get(module), name, None) is function:
            return implementation
    return None


def public_name(function: object) -> str | None:
    """The shortest dotted name without a private part under which its library offers it."""
    name, module = getattr(function, "__name__", None), getattr(function, "__module__", None)
    parts = ["scipy", "special"] if isinstance(function, np.ufunc) and not module else str(module).split(".")
    public = list(itertools.takewhile(lambda part: not part.startswith("_"), parts))
    owners = [".".join(public[: count + 1]) for count in range(len(public))]
    # SciPy has a few functions only in a module beside the one that defines them.
    for owner in (*owners, *[f"{owner}.{side}" for owner in owners[-1:] for side in SIDE_MODULES]):
        if vars(sys.modules.get(owner, sys)).get(str(name)) is function and not str(name).startswith("_"):
            return f"{owner}.{name}"
    return None


def name_of(function: Callable[..., Any]) -> str:
    if (found := public_name(function)) is not None:
        return re.sub(r"^numpy\b", "np", found)
    module = getattr(function, "__module__", None) or ""
    public = ".".join(part for part in module.split(".") if not part.startswith("_"))
    name = getattr(function, "__name__", type(function).__name__)
    if isinstance(function, np.vectorize):  # it bears the name of the function inside
        public, name = "numpy", "vectorize"
    elif "." in (qualified := getattr(function, "__qualname__", "")) and not (
        inspect.ismethod(function) and not isinstance(function.__self__, type)
    ):
        name = name if "<" in qualified or qualified.startswith("_") else qualified
    elif inspect.ismethod(function):
        name = f"{type(function.__self__).__name__.removesuffix('_gen')}.{name}"
    return f"{public.replace('numpy', 'np')}.{name}" if public else name


def call_function(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (lazy := HOOKS["lazy_function"](function, args, kwargs)) is not NotImplemented:
        return lazy
    return call_implementation(find(function), function, name_of(function), args, kwargs)


def call_implementation(
    implementation: Implementation | None,
    plain: Callable[..., Any],
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Run `plain` if nothing in the call is traced, and else the implementation."""

    def traced() -> Any:
        if implementation is None:
            raise refuse(
                f"{name} cannot be compiled.", "Compute it outside the function and pass the result in."
            )
        try:
            _signature(implementation).bind(*args, **kwargs)
        except TypeError as error:
            raise refuse(f"{name} cannot be compiled with these arguments: {error}.") from None
        return implementation(*args, **kwargs)

    everything = (*args, *kwargs.values())
    if (guest := first_guest(parts_of(everything))) is not None:
        return guest._apply(plain, args, kwargs)
    if not is_concrete(everything):
        return traced()
    # A float that varies is data, and guarding its value would retrace every call. An int is often a size.
    if implementation is not None and any(map(_is_varying_float, parts_of(everything))):
        return traced()
    return run_concrete(plain, args, kwargs, None if implementation is None else traced)


def _is_varying_float(item: Any) -> bool:
    return type(item) is Number and not item.is_pinned and not isinstance(item.known, int)


@functools.cache
def _signature(implementation: Implementation) -> inspect.Signature:
    return inspect.signature(implementation)
