"""Run the tests that need only NumPy and SciPy on other Pythons, on ARM in QEMU, and on Windows in Wine.

    python tools/test_platforms.py                 # all of them
    python tools/test_platforms.py windows -- -x   # some, with options for pytest

It runs on x86-64 Debian, and needs micromamba and these packages:
qemu-user-static libc6-arm64-cross libstdc++6-arm64-cross wine wine64
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[1]
HOME = CHECKOUT / "build" / "platforms"
PACKAGES = [
    "llvmlite",
    "platformdirs",
    "scipy",
    "pytest",
    "pytest-xdist",
    "hypothesis",
    "mpmath",
    "ml_dtypes",
]
PACKAGES += ["cloudpickle", "tqdm"]
ABOUT = "import platform as p, numpy; print(p.machine(), p.python_version(), 'NumPy', numpy.__version__)"

# These need other libraries, a CUDA compiler, or the checkout's own tools.
NEED_MORE = [
    "bench", "command_line", "cuda_availability", "cuda_code", "dask", "device_arrays", "docs", "emulator",
    "emulator_arithmetic", "explain", "gpu", "install", "labelled_arrays", "library_sources",
    "library_sweep", "notebooks", "other_libraries_run_once", "python_loops_on_cuda", "torch",
    "torch_meaning", "vector_math_exhaustive",
]  # fmt: skip
# QEMU is some ten times slower, so it runs what depends on the processor.
ON_ARM = [
    "cpu_runtime", "draws", "grad", "loop_gradients", "masked_lanes", "matrix_kernels",
    "python_loop_derivatives", "python_loops", "schedules", "stencil_loops", "vector_math",
]  # fmt: skip


class Platform(NamedTuple):
    python: str  # conda-forge's package
    numpy: str = "numpy"
    subdir: str = "linux-64"
    wheels: tuple[str, ...] = ()  # pip's names for a foreign platform
    launcher: str = ""


PLATFORMS = {
    "3.11": Platform("python=3.11", "numpy==2.0.*"),
    "3.12": Platform("python=3.12", "numpy==2.2.*"),
    "3.13": Platform("python=3.13", "numpy==2.3.*"),
    "3.14": Platform("python=3.14"),
    "3.14t": Platform("python-freethreading=3.14"),
    "arm": Platform(
        "python=3.12",
        subdir="linux-aarch64",
        wheels=("manylinux_2_28_aarch64", "manylinux_2_27_aarch64", "manylinux2014_aarch64"),
        launcher="qemu-aarch64-static",
    ),
    # Python 3.12 calls a function that Wine 8 lacks.
    "windows": Platform("python=3.11", subdir="win-64", wheels=("win_amd64",), launcher="wine"),
}


def environment(name: str) -> dict[str, str]:
    if name == "windows":
        # conda's Python brings Microsoft's C library, which Wine should take before its own.
        return {"WINEPREFIX": str(HOME / "wine"), "WINEDLLOVERRIDES": "ucrtbase=n,b", "WINEDEBUG": "-all"}
    return {"QEMU_LD_PREFIX": "/usr/aarch64-linux-gnu", "QEMU_CPU": "neoverse-n1"} if name == "arm" else {}


def interpreter(name: str) -> list[str]:
    prefix = HOME / name
    if name == "windows":
        return ["wine", str(prefix / "python.exe")]
    return [str(prefix / "bin" / ("emulated" if name == "arm" else "python"))]


def set_up(name: str) -> None:
    platform, prefix = PLATFORMS[name], HOME / name
    if (prefix / ".ready").exists():
        return
    shutil.rmtree(prefix, ignore_errors=True)
    create = ["micromamba", "create", "-qy", "-p", prefix, "--platform", platform.subdir, "--no-pyc"]
    subprocess.run(
        [*create, "-c", "conda-forge", platform.python, *["pip"] * (not platform.wheels)], check=True
    )
    pip = [
        "-m",
        "pip",
        "install",
        "-q",
        "--disable-pip-version-check",
        "--only-binary=:all:",
        "--no-warn-conflicts",
        "--root-user-action=ignore",
        platform.numpy,
        *PACKAGES,
    ]
    if not platform.wheels:
        subprocess.run([*interpreter(name), *pip], check=True)
    else:
        version = platform.python.partition("=")[2]
        site = prefix / ("Lib" if name == "windows" else f"lib/python{version}") / "site-packages"
        foreign = [f"--platform={each}" for each in platform.wheels] + [f"--python-version={version}"]
        # pip reads the conditions on dependencies for the machine that it runs on.
        subprocess.run(
            [sys.executable, *pip, "colorama", *foreign, "--upgrade", "--target", site], check=True
        )
    if name == "windows":
        subprocess.run(["winecfg", "-v", "win10"], env=os.environ | environment(name), check=True)
    if name == "arm":  # the tests start `sys.executable`, which is to be this script
        script = Path(interpreter(name)[0])
        script.write_text(f'#!/bin/sh\nexec {platform.launcher} -0 "$0" "{prefix}/bin/python" "$@"\n')
        script.chmod(0o755)
    (prefix / ".ready").touch()


def passes(name: str, options: list[str]) -> bool:
    every = sorted(path.stem.removeprefix("test_") for path in (CHECKOUT / "tests").glob("test_*.py"))
    files = [f"tests/test_{x}.py" for x in (ON_ARM if name == "arm" else every) if x not in NEED_MORE]
    settings = os.environ | environment(name) | {"PYTHONPATH": str(CHECKOUT)}
    settings.pop("PYTHONDONTWRITEBYTECODE", None)
    settings["PYTHONPYCACHEPREFIX"] = str(HOME / name / "bytecode")

    def run(*arguments: str) -> subprocess.CompletedProcess[str]:
        # Wine cannot give Python a file or a closed stream as its own, only pipes.
        return subprocess.run(
            [*interpreter(name), *arguments],
            cwd=CHECKOUT, env=settings, input="", capture_output=True, text=True, errors="replace",
        )  # fmt: skip

    about = run(
        "-c",
        ABOUT,
    )
    chosen = [] if any(each.startswith("tests/") for each in options) else files
    tests = run(
        "-m", "pytest", "-qn2", "--dist=worksteal", "-m", "not slow and not cuda_compiler", *chosen, *options
    )
    (log := HOME / f"{name}.log").write_text(about.stderr + tests.stdout + tests.stderr)
    verdict = "passed" if tests.returncode == 0 else f"FAILED, see {log.relative_to(CHECKOUT)}"
    way = f" under {PLATFORMS[name].launcher}" if PLATFORMS[name].launcher else ""
    summary = (tests.stdout.strip().splitlines() or [""])[-1]
    print(f"{name:8} {verdict}: {about.stdout.strip()}{way}; {summary}", flush=True)
    return tests.returncode == 0


def main() -> int:
    own = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "names", nargs="*", default=list(PLATFORMS), metavar="PLATFORM", help=", ".join(PLATFORMS)
    )
    names = parser.parse_args(own).names
    if unknown := [name for name in names if name not in PLATFORMS]:
        parser.error(f"no platform is called {unknown[0]}")
    for program in filter(None, ["micromamba", *[PLATFORMS[name].launcher for name in names]]):
        if not shutil.which(program):
            parser.error(f"{program} is not on the path")
    outcomes = []
    for name in names:
        set_up(name)
        outcomes.append(passes(name, sys.argv[len(own) + 2 :]))
    return 0 if all(outcomes) else 1


if __name__ == "__main__":
    sys.exit(main())
