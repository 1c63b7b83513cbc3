"""Whether there is a GPU to run on, and if not, why."""

from __future__ import annotations

import functools
import importlib.util

INSTALL_ADVICE = "Install fusejit's cuda13 extra, or cuda12 if nvidia-smi shows CUDA 12."
DRIVER_ADVICE = "Update the driver, or install the extra that matches it (cuda12 or cuda13)."
OLDEST_GPU = (7, 5)
INSUFFICIENT_DRIVER = 35


@functools.cache
def problem() -> str | None:
    try:
        import cupy
    except ImportError as error:
        return f"CuPy does not import ({error}). {INSTALL_ADVICE}"
    if importlib.util.find_spec("numba_cuda") is None:
        return f"numba-cuda is not installed. {INSTALL_ADVICE}"
    try:
        capability = compute_capability(cupy.cuda.runtime.getDevice())
    except cupy.cuda.runtime.CUDARuntimeError as error:
        if error.status == INSUFFICIENT_DRIVER:
            return f"the NVIDIA driver is missing, or older than CuPy's CUDA. {DRIVER_ADVICE}"
        return f"CUDA finds no usable device ({error}). Check nvidia-smi and CUDA_VISIBLE_DEVICES."
    if capability < OLDEST_GPU:
        return (
            f"the GPU has compute capability {capability[0]}.{capability[1]}, and fusejit needs 7.5 or later."
        )
    return None


@functools.cache
def compute_capability(device: int) -> tuple[int, int]:
    import cupy

    major, minor = divmod(int(cupy.cuda.Device(device).compute_capability), 10)
    return major, minor
