"""Which functions come from CUDA's math library."""

from __future__ import annotations

import numpy as np

from fusejit.ir import DType

_UNARY = (
    "fabs sqrt floor ceil trunc rint exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan "
    "sinh cosh tanh asinh atanh cbrt erf"
)
# C name -> parameters.
C_FUNCTIONS = dict.fromkeys(_UNARY.split(), "x") | dict.fromkeys(["atan2", "copysign", "fmod", "pow"], "a b")
C_FUNCTIONS["fma"] = "a b c"

_RENAMED = {f"arc{name[1:]}": name for name in ("asin", "acos", "atan", "atan2", "asinh", "atanh")} | {
    "power": "pow"
}
# NVIDIA allows these 4 ulp from the rounded result in float32, which is more than 4 from the true one.
_ONLY_DOUBLE = ("tan", "pow")


def c_function(ufunc: str, dtype: DType) -> str | None:
    """The library's function for a ufunc, if it is within the accuracy that fusejit promises."""
    name = _RENAMED.get(ufunc, ufunc)
    usable = dtype.kind == "f" and name in C_FUNCTIONS and (dtype == np.float64 or name not in _ONLY_DOUBLE)
    return name if usable else None
