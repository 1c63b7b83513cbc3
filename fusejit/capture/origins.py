"""Whose code an object is, which decides how far it is trusted."""

from __future__ import annotations

import argparse
import builtins
import enum
import inspect
import sys
import threading
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from fusejit.introspection import module_name


class Origin(enum.Enum):
    USER = enum.auto()  # Python code that runs as a copy, with all that it reads guarded
    NUMERIC = enum.auto()  # pure functions that need real numbers and arrays
    NEUTRAL = enum.auto()  # handles stand-ins as well as it handles anything
    RANDOM = enum.auto()
    OPAQUE = enum.auto()  # may read or change anything


def _each(origin: Origin, *lines: str) -> dict[str, Origin]:
    return dict.fromkeys(" ".join(lines).split(), origin)


PURE_NUMPY_MODULES = (
    "_array_api_info _core _typing char dtypes exceptions fft lib._index_tricks_impl lib.array_utils "
    "lib.recfunctions lib.scimath lib.stride_tricks linalg polynomial rec strings "
)
PURE_SCIPY_MODULES = (
    "_lib._sparse _lib._uarray _lib._array_api _lib._array_api_override _lib._bunch _lib._util "
    "_lib.deprecation _lib.array_api_compat _lib.array_api_extra "
    "_external.array_api_compat _external.array_api_extra "
    "cluster constants differentiate fft fftpack integrate interpolate linalg ndimage "
    "optimize signal sparse spatial special stats "
)
# Only their public functions: their classes and helpers are followed like the user's.
PURE_FUNCTIONS_OF = {
    "sklearn": "cluster covariance decomposition feature_selection isotonic linear_model manifold metrics "
    "neighbors preprocessing utils.extmath",
    "skimage": "color exposure feature filters graph measure metrics morphology registration restoration "
    "segmentation transform util",
    "statsmodels": "distributions nonparametric regression robust stats tools tsa",
}
_PURE_PREFIXES = tuple(
    f"{name}.{part}." for name, parts in PURE_FUNCTIONS_OF.items() for part in parts.split()
)
MASK_QUERIES = ("isMaskedArray", "is_masked", "getmask")
# Of NumPy's own namespace, besides its ufuncs, its scalar types, and the functions that dispatch on arrays.
PURE_NUMPY_NAMES = _each(
    Origin.NUMERIC,
    "__array_namespace_info__ frombuffer nditer",
    "arange array asanyarray asarray asarray_chkfinite ascontiguousarray asfortranarray asmatrix bartlett",
    "base_repr binary_repr blackman bmat broadcast broadcast_shapes datetime_data diag_indices dtype",
    "empty errstate eye finfo flatiter format_float_positional format_float_scientific fromfunction",
    "fromiter frompyfunc fromstring full hamming hanning identity iinfo indices isdtype isfortran",
    "isscalar issubdtype iterable kaiser mask_indices matrix mintypecode ndarray ndenumerate ndindex ones",
    "poly1d promote_types recarray require row_stack tri tril_indices triu_indices typename ufunc",
    "vectorize zeros",
)
# The longest matching prefix of a module's name decides.
MODULES = {
    **dict.fromkeys(sys.stdlib_module_names - {"__main__"}, Origin.OPAQUE),
    **_each(
        Origin.OPAQUE,
        "numpy scipy scipy.stats._qmc",
        "IPython _pytest cupy cupyx dask distributed h5py ipywidgets jax jaxlib joblib loguru matplotlib",
        "mpmath numba numexpr pandas polars pytest rich sympy tensorflow torch tqdm xarray",
    ),
    **_each(
        Origin.NUMERIC,
        "math cmath statistics fractions colorsys ml_dtypes uarray array_api_compat array_api_extra",
        "sklearn.externals.array_api_compat sklearn.externals.array_api_extra",
        *[f"numpy.{name}" for name in PURE_NUMPY_MODULES.split()],
        *[f"scipy.{name}" for name in PURE_SCIPY_MODULES.split()],
    ),
    **_each(
        Origin.NEUTRAL,
        "fusejit builtins __future__ abc _abc bisect _bisect collections _collections contextlib copy",
        "copyreg dataclasses enum functools _functools heapq _heapq itertools numbers operator",
        "_operator re reprlib string textwrap types typing typing_extensions",
    ),
    **_each(Origin.RANDOM, "numpy.random random _random cupy.random"),
}
# Members of trusted packages that touch files, addresses or process-wide settings.
IMPURE_MEMBERS = _each(
    Origin.OPAQUE,
    "array2string array_repr array_str breakpoint chdir geterr input load_npz may_share_memory open",
    "redirect_stderr redirect_stdout register_backend save save_npz savetxt savez savez_compressed",
    "set_backend set_global_backend set_workers seterr shares_memory show_options skip_backend",
)
RANDOM_PARAMETERS = frozenset({"rng", "seed", "random_state"})
CONTAINERS = (OrderedDict, defaultdict, dict, list, set, deque, tuple)
RECORDS = (types.SimpleNamespace, threading.local, argparse.Namespace)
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
        if _is_listed_as_pure(thing):
            return Origin.NUMERIC
        # Their decorators live apart from the functions that they wrap.
        if str(module).startswith(("numpy.", "scipy.")) and module_name(thing).startswith(("numpy", "scipy")):
            module = thing.__module__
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
    if module == "numpy":
        is_scalar = issubclass(kind, type) and issubclass(thing, np.generic)
        is_pure = is_scalar or kind is type(np.sum) or thing.__name__ in PURE_NUMPY_NAMES
        origin = Origin.NUMERIC if is_pure else origin
    if origin is Origin.USER:
        return origin if kind is types.FunctionType or is_python_class(thing) else Origin.OPAQUE
    return IMPURE_MEMBERS.get(getattr(thing, "__name__", ""), origin)


def _is_listed_as_pure(function: Any) -> bool:
    name, module = function.__qualname__, f"{function.__module__}."
    if module.startswith("numpy.ma."):
        return name in MASK_QUERIES
    # A decorator of the user's copies the names of what it wraps, but has other globals.
    is_own = str(function.__globals__.get("__name__")).partition(".")[0] == module.partition(".")[0]
    is_public = name.isidentifier() and not name.startswith(("_", "plot", "inplace"))
    return is_own and is_public and module.startswith(_PURE_PREFIXES)


def is_native_function(thing: object) -> bool:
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
    module = module_name(kind)
    if module == "typing":
        return kind.__name__ in ("Generic", "Protocol", "_ProtocolMeta")
    if module in ("abc", "collections", "collections.abc", "contextlib"):
        return is_python_class(kind) and kind.__name__ not in IMPURE_MEMBERS
    return module.startswith("torch.nn.modules.") or origin_of(kind) is Origin.USER


def inherits_from_object(kind: type, method: str) -> bool:
    """Whether the class has `object`'s own version of a method such as `__eq__`, which goes by identity."""
    return getattr(kind, method) is getattr(object, method)


def is_library_constant(thing: object) -> bool:
    """Whether an instance is part of its library, like `np.mgrid` and `scipy.stats.norm`."""
    module = sys.modules.get(type(thing).__module__)
    if module is builtins:  # its `_` is the last result in an interactive session
        return False
    return module is not None and any(member is thing for member in list(vars(module).values()))


def draws_random_numbers(function: Any) -> bool:
    """Whether a function of a numeric library may use a generator that it was not given."""
    if getattr(function, "__name__", None) in ("rvs", "resample", "random") and hasattr(function, "__self__"):
        return True
    if not module_name(function).startswith(("scipy", *PURE_FUNCTIONS_OF)):
        return False
    try:
        parameters = inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False
    # The `rng` of `iqr` is a range.
    return any(type(parameters[name].default) is not tuple for name in RANDOM_PARAMETERS & parameters.keys())


def is_impure_call(args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether these arguments make a pure function read the clock, or print."""
    reads_clock = any(type(part) is str and part.lower() in ("now", "today") for part in args)
    options = kwargs["options"] if type(kwargs.get("options")) is dict else kwargs
    return reads_clock or any(options.get(name) for name in ("disp", "verbose"))  # type: ignore[attr-defined]


def name_of(thing: Any) -> str:
    """A name for messages, got without running any of the user's code."""
    kind = type(thing)
    if kind in (types.FunctionType, np.ufunc) or issubclass(kind, type) or is_native_function(thing):
        return str(getattr(thing, "__qualname__", thing.__name__))
    return f"a {kind.__name__}"
