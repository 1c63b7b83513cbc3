"""CuPy's spellings of NumPy's and SciPy's functions, which trace as those do. CuPy is never imported here."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np

from fusejit.capture.environment import Environment
from fusejit.capture.origins import Origin, origin_of
from fusejit.introspection import module_name
from fusejit.tracing.conversion import is_python_number, is_traced
from fusejit.tracing.trace import refuse

COUNTERPARTS = {
    "cupy": "numpy",
    "cupy.linalg": "numpy.linalg",
    "cupy.fft": "numpy.fft",
    "cupyx.scipy.special": "scipy.special",
}


def is_array_class(kind: type) -> bool:
    return kind is getattr(sys.modules.get("cupy"), "ndarray", None)


def is_cupys(function: object) -> bool:
    """Also of a method of one of its objects."""
    owner = getattr(function, "__self__", None)
    return any(module_name(x).startswith("cupy.") for x in (function, type(owner)))


def replacement(environment: Environment, real: object) -> object:
    cupy = sys.modules.get("cupy")
    if cupy is None:
        return None
    if real is cupy.get_array_module:
        return lambda *arrays: environment.substitute(cupy if _on_device(environment, arrays) else np)
    counterpart = _counterparts(tuple(sys.modules.get(name) for name in COUNTERPARTS)).get(id(real))
    if counterpart is None:
        return None
    if environment.trace.on_device:
        return environment.substitute(counterpart)
    return _once_on_device(environment, counterpart)


def _on_device(environment: Environment, arrays: tuple[object, ...]) -> bool:
    return environment.trace.on_device and any(
        is_traced(array) and not is_python_number(array) for array in arrays
    )


def _once_on_device(environment: Environment, counterpart: Any) -> Callable[..., object]:
    def call(*args: object, **kwargs: object) -> object:
        if not environment.trace.on_device:
            raise refuse(
                f"cupy.{counterpart.__name__} would give a CuPy array, but the function has been given none.",
                'Pass CuPy arrays, or write it with NumPy and use backend="cuda".',
            )
        return environment.substitute(counterpart)(*args, **kwargs)

    return call


@lru_cache(maxsize=1)
def _counterparts(modules: tuple[object, ...]) -> dict[int, object]:
    """NumPy's or SciPy's function for the id of each of CuPy's."""
    table: dict[int, object] = {}
    for module, other in zip(modules, COUNTERPARTS.values(), strict=True):
        if module is None or (other.startswith("scipy") and importlib.util.find_spec("scipy") is None):
            continue
        theirs = vars(importlib.import_module(other))
        for name, member in vars(module).items():
            counterpart = theirs.get(name, member)
            is_function = callable(counterpart) and not isinstance(counterpart, type)
            if counterpart is not member and is_function and origin_of(counterpart) is Origin.NUMERIC:
                # cupyx.scipy.special.round is cupy.round, and has NumPy's signature.
                table.setdefault(id(member), counterpart)
    return table
