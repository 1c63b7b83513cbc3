"""What happens inside a contender's process: first calls, digests of results, timings."""

from __future__ import annotations

import ctypes
import importlib
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from suite.contenders import Contender, Function
from suite.oracles import Digest, digest, dtype_name, leaves
from suite.rows import Case

# Few enough launches that the driver's queue never fills.
QUEUED_CALLS = 200


@dataclass
class FirstCalls:
    digests: list[Digest]
    dtype: str
    first_call: float
    second_call: float
    peak_bytes: int | None
    least_bytes: int


@dataclass
class Timing:
    seconds: float
    spread: float  # the interquartile range, as a share of the median


class Bench:
    """A contender and the functions that it has compiled. Arguments are made anew for each request."""

    def __init__(self, kind: type[Contender], on_gpu: bool) -> None:
        self.contender = kind(on_gpu)
        self.functions: dict[Case, Function] = {}

    def start_up(self) -> float:
        self.check_health()
        return _duration(self.contender.start_up)

    def versions(self) -> dict[str, str]:
        return {name: importlib.import_module(name).__version__ for name in self.contender.libraries}

    def check_health(self) -> None:
        """Raise if an earlier fault has left the device unusable in this process."""
        self.contender.wait(self.contender.upload(np.ones(1)))

    def answers(self, case: Case) -> list[Digest]:
        result = self._function(case)(*self._arguments(case))
        return [digest(self.contender, leaf) for leaf in leaves(result)]

    def first_calls(self, case: Case) -> FirstCalls:
        """Compile, and digest the third call's results: that call takes the path that will be timed."""
        contender, args, function = self.contender, self._arguments(case), self._function(case)
        call = lambda: contender.wait(function(*args))
        resident = None if contender.on_gpu else _reset_peak_memory()
        first, second = _duration(call), _duration(call)
        peak = None if resident is None else max(0, _memory_status("VmHWM") - resident)
        # Numba hands a scalar of either precision to Python as a float.
        as_array = lambda leaf: np.asarray(leaf, args[0].dtype) if type(leaf) is float else leaf
        results = [as_array(leaf) for leaf in leaves(function(*args))]
        least_bytes = sum(int(array.nbytes) for array in (*args, *results))
        digests = [digest(contender, leaf) for leaf in results]
        return FirstCalls(digests, dtype_name(args[0]), first, second, peak, least_bytes)

    def time(self, case: Case, budget: float) -> Timing:
        function, args = self._function(case), self._arguments(case)
        samples = 5 if self.contender.on_gpu else 15
        return sample(lambda count: self.contender.seconds(function, args, count), budget, samples)

    def time_host(self, case: Case) -> Timing:
        """How long a call keeps Python, without waiting for the device."""
        function, args = self._function(case), self._arguments(case)
        times = []
        for _ in range(21):
            self.contender.wait(function(*args))
            times.append(self.contender.host_seconds(function, args, QUEUED_CALLS) / QUEUED_CALLS)
        return _summary(times)

    def device_copy_bandwidth(self, size: int, budget: float) -> float:
        """Bytes read and written a second by PyTorch's copy of `size` float64."""
        contender = self.contender
        like = contender.upload(np.ones(1))
        source, target = like.new_empty(size).uniform_(), like.new_empty(size)
        timing = sample(lambda count: contender.seconds(target.copy_, [source], count), budget, 5)
        return 2 * source.nbytes / timing.seconds

    def device_name(self) -> str:
        torch = self.contender.arrays
        return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}"

    def forget(self) -> None:
        self.functions.clear()
        self.contender.forget_functions()

    def _function(self, case: Case) -> Function:
        if case not in self.functions:
            self.functions[case] = self.contender.build(case.row, case.size)
        return self.functions[case]

    def _arguments(self, case: Case) -> list[Any]:
        args = case.row.arguments(case.size, self.contender.arrays, self.contender.upload)
        self.contender.wait(args)
        return args


def sample(seconds_for: Callable[[int], float], budget: float, samples: int) -> Timing:
    """Time batches of calls for about `budget` seconds. Calls too slow for that get five samples."""
    count, batch_seconds = 1, budget / samples
    seconds_for(1)
    while (elapsed := seconds_for(count)) < batch_seconds / 2:
        count *= 2
    samples = max(5, min(samples, int(budget / elapsed)))
    count = max(1, round(count * batch_seconds / elapsed))
    return _summary([seconds_for(count) / count for _ in range(samples)])


def _summary(times: list[float]) -> Timing:
    low, median, high = statistics.quantiles(times, n=4, method="inclusive")
    return Timing(median, (high - low) / median)


def _duration(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def _reset_peak_memory() -> int | None:
    """Restart Linux's record of peak memory, and give the bytes resident now. None on other systems."""
    try:
        ctypes.CDLL("libc.so.6").malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return _memory_status("VmRSS")


def _memory_status(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(kilobytes)
