"""Fused CPU and CUDA kernels, with gradients, for NumPy functions.

The names in `__all__` are public. Every submodule is private, and may change in any release.
"""

from fusejit.api import grad, jit, value_and_grad, vjp
from fusejit.counters import stats
from fusejit.errors import FallbackWarning, TraceError

__all__ = [
    "FallbackWarning",
    "TraceError",
    "grad",
    "jit",
    "stats",
    "value_and_grad",
    "vjp",
]
