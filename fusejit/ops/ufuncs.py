"""NumPy's ufuncs, typed for graph values: `ufuncs.exp(x)` is `np.exp(x)`, which mypy would reject."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusejit.ir import Value


def __getattr__(name: str) -> Callable[..., Value]:
    ufunc: Callable[..., Value] | None = getattr(np, name, None)
    if not isinstance(ufunc, np.ufunc):
        raise AttributeError(name)
    return ufunc
