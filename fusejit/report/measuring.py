"""The time, memory and error of calls, on the CPU or the GPU."""

from __future__ import annotations

import functools
import statistics
import sys
import tracemalloc
from collections.abc import Callable, Sequence
from time import perf_counter
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusejit.plans.signature import is_device_array
from fusejit.report.copies import ArgumentCopies
from fusejit.transforms.dispatch import Compiled

SECONDS_EACH = 0.3
LEAST_CALLS, MOST_CALLS = 3, 2000
LEAST_COPIED, MOST_COPIED = 1 << 16, 1 << 27  # bytes


class Subject:
    """A function with its own copy of the arguments."""

    def __init__(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> None:
        self.function, self.copies = function, ArgumentCopies(args, kwargs)
        self.xp = sys.modules["cupy"] if any(map(is_device_array, self.copies.leaves)) else np

    def timed_call(self) -> tuple[float, object]:
        args, kwargs = self.copies.arguments()
        self.wait()
        start = perf_counter()
        result = self.function(*args, **kwargs)
        self.wait()
        return perf_counter() - start, result

    def wait(self) -> None:
        if self.xp is not np:
            self.xp.cuda.get_current_stream().synchronize()

    def typical_seconds(self) -> float:
        times: list[float] = []
        deadline = perf_counter() + SECONDS_EACH
        while len(times) < LEAST_CALLS or (len(times) < MOST_CALLS and perf_counter() < deadline):
            times.append(self.timed_call()[0])
        return statistics.median(times)

    def peak_bytes(self) -> int:
        """The most memory in use during a call, beyond what was in use before it."""
        args, kwargs = self.copies.arguments()
        if self.xp is not np:
            pool = self.xp.cuda.MemoryPool()
            with self.xp.cuda.using_allocator(pool.malloc):
                self.function(*args, **kwargs)
            self.wait()
            return int(pool.total_bytes())
        was_tracing = tracemalloc.is_tracing()
        tracemalloc.start()
        try:
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            self.function(*args, **kwargs)
            return tracemalloc.get_traced_memory()[1] - before
        finally:
            if not was_tracing:
                tracemalloc.stop()


def copy_bandwidth(xp: ModuleType, moved: int) -> float:
    """Bytes a second of the faster of two copies that move about as much, and so use the same caches."""
    source = xp.ones(min(max(moved // 2, LEAST_COPIED), MOST_COPIED) // 4, np.float32)
    copies: list[Callable[..., object]] = [functools.partial(xp.copyto, source.copy()), Compiled(np.negative)]
    subjects = [Subject(copy, (source,), {}) for copy in copies]
    for subject in subjects * 2:  # a function is compiled and confirmed in its first two calls
        subject.timed_call()
    return float(2 * source.nbytes / min(subject.typical_seconds() for subject in subjects))


def as_numbers(leaves: Sequence[Any]) -> list[NDArray[np.generic]]:
    """Host copies of the leaves that hold numbers."""
    arrays = [leaf.get() if is_device_array(leaf) else leaf for leaf in leaves]
    arrays = [leaf.detach().cpu() if hasattr(leaf, "detach") else leaf for leaf in arrays]
    numeric = [np.array(x) for x in arrays if hasattr(x, "__array__") or isinstance(x, int | float | complex)]
    return [array for array in numeric if np.can_cast(array.dtype, np.complex128)]


def largest_errors(
    found: Sequence[NDArray[np.generic]], expected: Sequence[NDArray[np.generic]]
) -> tuple[float, float]:
    """The largest difference, and the largest one as a share of the biggest value in its array."""
    if [array.shape for array in found] != [array.shape for array in expected]:
        return np.inf, np.inf
    absolute = relative = 0.0
    for pair in zip(found, expected, strict=True):
        wide = np.complex128 if pair[1].dtype.kind == "c" else np.float64
        ours, theirs = pair[0].astype(wide), pair[1].astype(wide)
        differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
        if differs.any():
            with np.errstate(all="ignore"):
                error = np.nan_to_num(abs(ours[differs] - theirs[differs]), nan=np.inf, posinf=np.inf).max()
                share = error / np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            absolute, relative = max(absolute, float(error)), max(relative, float(share))
    return absolute, relative
