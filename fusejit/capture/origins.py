"""Whose code an object is, which decides how far it is trusted."""

from __future__ import annotations

import argparse
import builtins
import enum
import inspect
import sys
import types
from collections import OrderedDict, defaultdict, deque
from functools import lru_cache
from typing import Any

import numpy as np


class Origin(enum.Enum):
    USER = enum.auto()  # Python code that runs as a copy, with all that it reads guarded
    NUMERIC = enum.auto()  # pure functions that need real numbers and arrays
    NEUTRAL = enum.auto()  # handles stand-ins as well as it handles anything
    RANDOM = enum.auto()
    OPAQUE = enum.auto()  # may read or change anything


def _each(origin: Origin, *lines: str) -> dict[str, Origin]:
    return dict.fromkeys(" ".join(lines).split(), origin)


# The longest matching prefix of a module's name decides.
MODULES = {
    **dict.fromkeys(sys.stdlib_module_names - {"__main__"}, Origin.OPAQUE),
    **_each(
        Origin.OPAQUE,
        "numpy.ctypeslib numpy.lib._npyio_impl numpy.ma numpy.matlib numpy.testing",
        "scipy.datasets scipy.io scipy.stats._qmc",
        "IPython _pytest cupy cupyx dask distributed h5py ipywidgets jax jaxlib joblib loguru matplotlib",
        "mpmath numba numexpr pandas polars pytest rich sympy tensorflow torch tqdm xarray",
    ),
    **_each(Origin.NUMERIC, "numpy scipy uarray ml_dtypes math cmath statistics fractions colorsys"),
    **_each(
        Origin.NEUTRAL,
        "fusejit builtins __future__ abc _abc bisect _bisect collections _collections contextlib copy",
        "copyreg dataclasses enum functools _functools heapq _heapq itertools logging numbers operator",
        "_operator pprint re reprlib string textwrap types typing typing_extensions warnings _warnings",
    ),
    **_each(Origin.RANDOM, "numpy.random random _random"),
}
# Members of trusted packages that touch files or process-wide settings.
IMPURE_MEMBERS = _each(
    Origin.OPAQUE,
    "breakpoint fromfile fromregex genfromtxt get_printoptions geterr input load load_npz loadtxt memmap",
    "open open_memmap save save_npz savetxt savez savez_compressed set_printoptions seterr seterrcall",
)
RANDOM_PARAMETERS = frozenset({"rng", "seed", "random_state"})
CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque, tuple)
RECORDS = (types.SimpleNamespace, argparse.Namespace)
HEAP_TYPE = 1 << 9


@lru_cache(maxsize=1024)
def origin_of_module(name: str) -> Origin:
    while name and name not in MODULES:
        name = name.rpartition(".")[0]
    if name in sys.stdlib_module_names and _is_shadowed(name):
        return Origin.USER
    return MODULES.get(name, Origin.USER)


def _is_shadowed(name: str) -> bool:
    """Whether a module of the user's, say `profile.py`, has taken a standard module's name."""
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    return path.endswith(".py") and not path.startswith(argparse.__file__.removesuffix("argparse.py"))


def origin_of(thing: Any) -> Origin:
    """The origin of a function or class, or of an instance's class."""
    kind = type(thing)
    if kind is types.FunctionType:
        module = thing.__globals__.get("__name__")
    elif kind is np.ufunc:
        # np.frompyfunc hides a Python function in a ufunc that has only an object loop.
        return Origin.OPAQUE if thing.__name__.endswith("(vectorized)") else Origin.NUMERIC
    elif issubclass(kind, type) or is_native_function(thing):
        module = getattr(thing, "__module__", None)
    else:
        return origin_of(kind)
    # A class made by `exec`, `make_dataclass` or a metaclass call bears the name of the module that made it.
    if module in ("builtins", "types", "abc") and is_python_class(thing):
        is_standard = getattr(sys.modules[module], thing.__name__, None) is thing
        return Origin.NEUTRAL if is_standard else Origin.USER
    origin = origin_of_module(module if isinstance(module, str) else "")
    if origin is Origin.USER:
        return origin if kind is types.FunctionType or is_python_class(thing) else Origin.OPAQUE
    return IMPURE_MEMBERS.get(getattr(thing, "__name__", ""), origin)


def is_native_function(thing: Any) -> bool:
    names = ("builtin_function_or_method", "_ArrayFunctionDispatcher", "cython_function_or_method")
    return type(thing).__name__ in (*names, "fused_cython_function") or type(thing).__module__ == "uarray"


def is_python_class(thing: Any) -> bool:
    """Whether `thing` is a class made by a class statement, not by an extension module."""
    if not issubclass(type(thing), type) or not thing.__flags__ & HEAP_TYPE:
        return False
    native = (types.WrapperDescriptorType, types.MethodDescriptorType)
    own = vars(thing)
    if type(own.get("__new__")) is types.BuiltinFunctionType:
        return False
    return not any(type(member) in native and member.__objclass__ is thing for member in own.values())


def is_followed(kind: type) -> bool:
    """Whether all the state of an instance is in attributes and items that stand-ins can copy."""
    metaclass: type = type(kind)
    return all(map(_is_plain_base, (*kind.__mro__, *metaclass.__mro__)))


def _is_plain_base(kind: type) -> bool:
    if kind in (object, type, *CONTAINERS, *RECORDS, *argparse.Namespace.__bases__):
        return True
    module = str(kind.__module__)
    if module == "typing":
        return kind.__name__ in ("Generic", "Protocol", "_ProtocolMeta")
    if module in ("abc", "collections", "collections.abc", "contextlib"):
        return is_python_class(kind)
    return module.startswith("torch.nn.modules.") or origin_of(kind) is Origin.USER


def is_library_constant(thing: Any) -> bool:
    """Whether an instance is part of its library, like `np.mgrid` and `scipy.stats.norm`."""
    module = sys.modules.get(type(thing).__module__)
    if module is builtins:  # its `_` is the last result in an interactive session
        return False
    return module is not None and any(member is thing for member in list(vars(module).values()))


def draws_random_numbers(function: Any) -> bool:
    """Whether a function of a numeric library may use a generator that it was not given."""
    if getattr(function, "__name__", None) in ("rvs", "resample", "random") and hasattr(function, "__self__"):
        return True
    if not str(getattr(function, "__module__", "")).startswith("scipy"):
        return False
    try:
        return not RANDOM_PARAMETERS.isdisjoint(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return False


def name_of(thing: Any) -> str:
    """A name for messages, got without running any of the user's code."""
    kind = type(thing)
    if kind in (types.FunctionType, np.ufunc) or issubclass(kind, type) or is_native_function(thing):
        return str(getattr(thing, "__qualname__", thing.__name__))
    return f"a {kind.__name__}"
