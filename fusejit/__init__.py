"""Fused CPU and CUDA kernels, with gradients, for NumPy functions.

The names in `__all__` are public. Every submodule is private, and may change in any release.
"""

from typing import TYPE_CHECKING

from fusejit.api import grad, hessian, jacobian, jit, jvp, value_and_grad, vjp, vmap
from fusejit.counters import stats
from fusejit.errors import FallbackWarning, TraceError
from fusejit.gradient_check import check_grad
from fusejit.interop import known as _known  # noqa: F401
from fusejit.transforms.control import barrier, checkpoint, cond, custom_vjp, scan, stop_gradient, while_loop
from fusejit.transforms.nests import flatten, tree_map

if TYPE_CHECKING:
    from fusejit.report import benchmark, explain

__all__ = [
    "FallbackWarning",
    "TraceError",
    "barrier",
    "benchmark",
    "check_grad",
    "checkpoint",
    "cond",
    "custom_vjp",
    "explain",
    "flatten",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "scan",
    "stats",
    "stop_gradient",
    "tree_map",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Reports are imported on first use: most programs never ask for one."""
        if name not in ("benchmark", "explain"):
            raise AttributeError(f"module 'fusejit' has no attribute {name!r}")
        from fusejit import report

        return getattr(report, name)
