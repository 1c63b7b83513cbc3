"""The types of the options of NumPy's functions.

An option is annotated as the caller sees it. It may arrive traced, and `static` gives the plain one. Operands
are `numpy.typing.ArrayLike`, which takes in tracers.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

PlainArray: TypeAlias = NDArray[np.generic]
Ints: TypeAlias = int | Sequence[int]  # a shape, or axes
Axes: TypeAlias = int | tuple[int, ...] | None

Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
OrderLetter: TypeAlias = Literal["K", "A", "C", "F"] | None
ClipMode: TypeAlias = Literal["raise", "wrap", "clip"]
SlideMode: TypeAlias = Literal["valid", "same", "full"]
SortKind: TypeAlias = Literal["quicksort", "mergesort", "heapsort", "stable"]
Side: TypeAlias = Literal["left", "right"]
