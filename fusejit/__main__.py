"""`python -m fusejit`: what fusejit finds on this machine."""

from __future__ import annotations

import argparse
import platform
import sys
from collections.abc import Sequence
from importlib import metadata

from fusejit import config
from fusejit.backends import cache
from fusejit.backends.cpu.target import host_target
from fusejit.backends.cuda.availability import problem
from fusejit.report.wording import counted, size
from fusejit.system import is_private

REQUIRED = ("fusejit", "numpy", "llvmlite")
OPTIONAL = (
    "numba",
    "numba-cuda",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "scipy",
    "torch",
    "pandas",
    "xarray",
    "dask",
)
# The features that change the generated code.
FEATURES = ("sse2", "avx", "avx2", "fma", "f16c", "avx512f", "avx512dq", "avx512bw", "avx512vl", "neon")


def versions(names: Sequence[str]) -> str:
    found = [each for name in names for each in list(metadata.distributions(name=name))[:1]]
    return ", ".join(f"{each.name} {each.version}" for each in found)


def describe_cache() -> str:
    folder, entries = cache.folder(), cache.entries()
    if folder.is_dir() and not is_private(folder):
        return f"{folder}: not used, because another user owns it or can write to it"
    used = size(sum(status.st_size for _, status in entries))
    return f"{folder}: {counted(len(entries), 'file')}, {used} of at most {size(cache.LIMIT_BYTES)}"


def describe_machine() -> dict[str, str]:
    target, reason = host_target(), problem()
    features = " ".join(feature for feature in FEATURES if feature in target.enabled)
    return {
        "versions": f"{versions(REQUIRED)}, Python {platform.python_version()}",
        "optional": versions(OPTIONAL) or "none installed",
        "cpu": f"{target.cpu}, {8 * target.vector_bytes}-bit vectors ({features})",
        "threads": str(config.thread_count()),
        "cache": describe_cache(),
        "cuda": "usable" if reason is None else f"not usable: {reason}",
        **({"disabled": "FUSEJIT_DISABLE is set, so nothing is compiled"} if config.disabled() else {}),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m fusejit", description="Show what fusejit finds on this machine."
    )
    parser.add_argument("command", nargs="?", choices=["clear-cache"], help="delete the compiled kernels")
    command = parser.parse_args().command
    try:
        if command == "clear-cache":
            print(f"Removed {counted(cache.trim(0), 'file')} from {cache.folder()}")
        else:
            print("\n".join(f"{name:10}{value}" for name, value in describe_machine().items()))
    except (OSError, ValueError) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
