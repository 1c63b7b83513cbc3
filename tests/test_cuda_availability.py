"""Each reason for having no GPU is named, with its remedy. A stand-in for CuPy plays the faults."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from fusejit.backends.cuda import availability
from fusejit.backends.cuda.gpu import Gpu


class RuntimeFault(Exception):
    def __init__(self, status):
        super().__init__(f"status {status}")
        self.status = status


class Device:
    compute_capability = "90"

    def __init__(self, number):
        pass

    def __enter__(self):
        pass

    def __exit__(self, *error):
        pass


def cupy_with(status=0, capability="90"):
    def get_device():
        if status:
            raise RuntimeFault(status)
        return 0

    runtime = SimpleNamespace(getDevice=get_device, getDeviceCount=lambda: 2, CUDARuntimeError=RuntimeFault)
    return SimpleNamespace(
        cuda=SimpleNamespace(
            runtime=runtime, Device=type("Device", (Device,), {"compute_capability": capability})
        )
    )


@pytest.fixture
def install(monkeypatch):
    for name in ("problem", "compute_capability"):
        monkeypatch.setattr(availability, name, getattr(availability, name).__wrapped__)
    return lambda cupy: monkeypatch.setitem(sys.modules, "cupy", cupy)


@pytest.mark.parametrize(
    ("cupy", "words"),
    [
        (None, "CuPy does not import.*cuda13 extra"),
        (cupy_with(status=35), "driver is missing, or older.*Update the driver"),
        (cupy_with(status=100), "no usable device.*CUDA_VISIBLE_DEVICES"),
        (cupy_with(capability="61"), "compute capability 6.1.*7.5 or later"),
    ],
    ids=["no extra", "old driver", "no device", "old GPU"],
)
def test_the_cause_and_the_remedy_are_named(cupy, words, install):
    install(cupy)

    with pytest.raises(RuntimeError, match=words):
        Gpu(0).load(lambda: None)


def test_running_out_of_memory_names_the_gpu_and_the_remedy(install):
    def exhausted():
        raise MemoryError("Out of memory allocating 8 bytes")

    install(cupy_with(capability="120"))

    with pytest.raises(MemoryError, match="GPU 1 is full"):
        Gpu(1).load(lambda: exhausted)()


@pytest.mark.slow
def test_the_code_for_device_arrays_runs_against_a_stand_in_for_cupy():
    folder = Path(__file__).parent
    hardware_only = "stream or can_be_captured or repeat or beyond or too_large or cubin"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "stand_in_cupy",
        "-p",
        "no:cacheprovider",
        "-m",
        "gpu",
    ]
    command += [
        "-k",
        f"not ({hardware_only} or misaligned or every_ or gradient_of_a_loop or complex_functions)",
        folder / "test_gpu.py",
        folder / "test_device_arrays.py",
        folder / "test_edge_cases.py",
        folder / "test_python_loops_on_cuda.py",
        folder / "test_cuda_fusion.py",
        folder / "test_cuda_replay.py",
    ]

    run = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(folder)}, capture_output=True, text=True
    )

    assert run.returncode == 0, run.stdout[-4000:]
    assert " skipped" not in run.stdout
