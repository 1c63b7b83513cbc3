"""Looking at a function without evaluating its annotations, which from Python 3.14 may be unbound names."""

from __future__ import annotations

import inspect
import sys
import types
from collections.abc import Callable


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(function, annotation_format=Format.FORWARDREF)
    else:
        return inspect.signature(function)


def annotations_field(function: types.FunctionType) -> str:
    """The attribute that gives a copy of `function` its annotations."""
    return "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"


def module_name(thing: object) -> str:
    """Empty if it has none. In some of Cython's classes `__module__` is a descriptor."""
    name = getattr(thing, "__module__", "")
    return name if isinstance(name, str) else ""
