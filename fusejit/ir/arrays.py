"""The types of real arrays, which NumPy's and CuPy's share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]  # or CuPy's, which has the same methods
Number: TypeAlias = complex | np.generic


class Namespace(Protocol):
    """`numpy` or `cupy`, or one of their submodules."""

    @property
    def fft(self) -> Namespace: ...

    @property
    def linalg(self) -> Namespace: ...

    def __getattr__(self, name: str, /) -> Callable[..., Array]: ...
