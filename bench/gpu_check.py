"""Run the GPU tests and then the GPU benchmarks, within eight minutes.

A failure in one does not stop the other. Options that it does not know go to `bench/gpu.py`.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

from suite import CHECKOUT
from suite.results import core_count

TOTAL_SECONDS = 470
TEST_SECONDS = 150
PROGRAM_SECONDS = 70  # for the loops and the derivatives, which come last
# For a step that is out of time to print what it has.
GRACE_SECONDS = 10
REPORT_SECONDS = 30


def run_step(arguments: list[str], seconds: float, log: Path) -> str:
    """Run Python with a time limit. Its output goes to `log`, and then to the terminal."""
    path = os.pathsep.join(filter(None, [str(CHECKOUT), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "PYTHONUNBUFFERED": "1"}
    print(f"Running {' '.join(arguments)}, for at most {seconds:.0f} s; its log is {log}", flush=True)
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=0,
        )
    try:
        status = process.wait(seconds)
        outcome = "passed" if status == 0 else f"FAILED with status {status}"
    except subprocess.TimeoutExpired:
        outcome = f"FAILED: stopped after {seconds:.0f} s"
        process.send_signal(signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(GRACE_SECONDS)
    finally:
        # Workers left on the device would disturb the next step's timings.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    print(log.read_text(errors="replace"), flush=True)
    return outcome


def files_with_gpu_tests() -> list[str]:
    """The others may import packages, such as Dask, that a GPU machine lacks."""
    uses_gpu = re.compile(r"mark\.gpu|on_each_backend|def test_\w+\([^)]*\bbackend\b")
    paths = sorted((CHECKOUT / "tests").glob("test_*.py"))
    return [str(path) for path in paths if uses_gpu.search(path.read_text())]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--out", type=Path, default=Path("build/bench"), help="folder for logs and results")
    parser.add_argument("--tests", nargs="+", default=files_with_gpu_tests(), metavar="PATH")
    options, benchmark_options = parser.parse_known_args()
    options.out.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + TOTAL_SECONDS

    # Without a GPU every one of these tests is skipped, which pytest would call a pass.
    device = "import cupy; print(cupy.cuda.runtime.getDeviceProperties(0)['name'].decode())"
    outcomes = {"device": run_step(["-c", device], 60, options.out / "device.log")}
    pytest = ["-m", "pytest", "-m", "gpu", "-n", str(core_count()), "-q", "--tb=short", *options.tests]
    outcomes["tests"] = run_step(pytest, TEST_SECONDS, options.out / "tests.log")
    if outcomes["device"] != "passed":
        outcomes["tests"] = "NOT RUN: they need CuPy and a CUDA device"
    left = deadline - time.monotonic() - 2 * GRACE_SECONDS - PROGRAM_SECONDS
    benchmark = [str(CHECKOUT / "bench" / "gpu.py"), "--out", str(options.out)]
    benchmark += ["--limit", f"{left - REPORT_SECONDS:.0f}", *benchmark_options]
    if "--against" not in benchmark_options:  # the last step adds to this file
        (options.out / "gpu.json").unlink(missing_ok=True)
    outcomes["benchmark"] = run_step(benchmark, left, options.out / "benchmark.log")
    if {"--rows", "--against"}.isdisjoint(benchmark_options):
        left = deadline - time.monotonic() - GRACE_SECONDS
        programs = [str(CHECKOUT / "bench" / "gpu_programs.py"), "--out", str(options.out)]
        programs += [
            "--limit",
            f"{left - GRACE_SECONDS:.0f}",
            *{"--rehearse"}.intersection(benchmark_options),
        ]
        outcomes["programs"] = run_step(programs, left, options.out / "programs.log")

    # The tests' own summary has scrolled far away by now.
    print(*(options.out / "tests.log").read_text(errors="replace").splitlines()[-8:], sep="\n")
    for step, outcome in outcomes.items():
        print(f"{step}: {outcome}")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main())
