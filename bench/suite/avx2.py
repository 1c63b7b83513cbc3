"""Holding every contender to AVX2, on a processor that also has AVX-512."""

from __future__ import annotations

import os

SWITCH = "BENCH_AVX2"
SETTINGS = {
    SWITCH: "1",
    "XLA_FLAGS": "--xla_cpu_max_isa=AVX2",
    "ATEN_CPU_CAPABILITY": "avx2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "OPENBLAS_CORETYPE": "Haswell",
    "NPY_DISABLE_CPU_FEATURES": "X86_V4 AVX512_ICL AVX512_SPR",
}


def hold_workers() -> None:
    os.environ.update(SETTINGS)


def hold_llvm() -> None:
    """In a worker. fusejit and Numba ask LLVM what the processor has."""
    if SWITCH in os.environ:
        from llvmlite import binding

        features = binding.get_host_cpu_features()
        features.update({name: False for name in features if name.startswith(("avx512", "avx10", "amx"))})
        binding.get_host_cpu_features, binding.get_host_cpu_name = lambda: features, lambda: "haswell"
