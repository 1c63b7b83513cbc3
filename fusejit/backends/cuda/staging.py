"""`backend="cuda"` on NumPy arrays: copy in, run, copy out."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import TypeVar

from fusejit.backends.cuda import availability
from fusejit.errors import FallbackWarning
from fusejit.ir import Array

T = TypeVar("T")


@functools.cache
def gpu_is_usable() -> bool:
    """Warns, once in a process, if it is not."""
    problem = availability.problem()
    if problem:
        warnings.warn(f'backend="cuda" runs on the CPU, because {problem}', FallbackWarning, stacklevel=2)
    return problem is None


def staged(run: Callable[..., Sequence[Array]], on_host: Sequence[bool]) -> Callable[..., Sequence[Array]]:
    import cupy

    def run_on_copies(*arrays: Array) -> Sequence[Array]:
        copies = [
            a if stays else cupy.asarray(a, order="C") for a, stays in zip(arrays, on_host, strict=True)
        ]
        return tuple(cupy.asnumpy(result) for result in run(*copies))

    return run_on_copies


def reporting_failure(run: Callable[..., T]) -> Callable[..., T]:
    """By default CuPy ignores cuSOLVER's status, and returns garbage where NumPy raises."""

    def run_and_check(*arrays: Array) -> T:
        import cupyx

        with cupyx.errstate(linalg="raise"):
            return run(*arrays)

    return run_and_check
