import gc
import os
import sys
import tempfile

import numpy as np
import pytest

# Workers and subprocesses inherit this, so tests share their kernels and never touch the user's cache.
if "FUSEJIT_CACHE_DIR" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="fusejit-tests-")
    os.environ["FUSEJIT_CACHE_DIR"] = _cache.name


def has_gpu():
    try:
        import cupy

        return cupy.cuda.runtime.getDeviceCount() > 0
    except Exception:
        return False


GPU = has_gpu()
BACKENDS = ["cpu", "cuda-emulator"] + ([pytest.param("cuda", marks=pytest.mark.gpu)] if GPU else [])


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "emulator" in item.nodeid:
            item.add_marker(pytest.mark.cuda_compiler)
        if sys.platform == "win32" and item.get_closest_marker("posix"):
            item.add_marker(pytest.mark.skip(reason="Windows has no fork, no such signal and no such rights"))
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs CuPy and a CUDA device"))


def pytest_runtest_setup():
    """Keeps what earlier tests left alive out of this one's collections, which it would make slow."""
    gc.collect()
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """CI has no GPU, so the emulator is its only check of the CUDA kernels."""
    report = yield
    if (
        report.skipped
        and os.environ.get("CI")
        and "emulator" in item.nodeid
        and not item.get_closest_marker("gpu")
    ):
        report.outcome, report.longrepr = (
            "failed",
            f"an emulator test may not be skipped in CI: {report.longrepr}",
        )
    return report
