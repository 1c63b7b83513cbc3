"""`scipy.stats.norm` on traced arrays. Its methods convert their arguments, so dispatch never sees them."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit.frontend.conversion import asarray

ROOT_TWO_PI = math.sqrt(2 * math.pi)

# Each from scipy.special, the standardised value and the scale.
NORMAL: dict[str, Callable[[Any, Any, Any], Any]] = {
    "pdf": lambda special, z, scale: np.exp(-(z**2) / 2.0) / ROOT_TWO_PI / scale,
    "logpdf": lambda special, z, scale: -(z**2) / 2.0 - math.log(ROOT_TWO_PI) - np.log(scale),
    "cdf": lambda special, z, scale: special.ndtr(z),
    "sf": lambda special, z, scale: special.ndtr(-z),
    "logcdf": lambda special, z, scale: special.log_ndtr(z),
    "logsf": lambda special, z, scale: special.log_ndtr(-z),
}


def distribution_method(function: Any) -> Callable[..., Any] | None:
    normal = getattr(sys.modules.get("scipy.stats"), "norm", None)
    if normal is None or getattr(function, "__self__", None) is not normal or function.__name__ not in NORMAL:
        return None

    def method(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
        x, loc, scale = asarray(x), asarray(loc), asarray(scale)
        z = ((x - loc) / scale).astype(np.float64)
        values = NORMAL[function.__name__](sys.modules["scipy.special"], z, scale)
        return np.where(scale > 0, values, np.nan)[()]

    return method
