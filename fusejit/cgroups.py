"""A container's share of the processors, which the affinity mask does not show."""

from __future__ import annotations

import functools
from pathlib import Path, PurePosixPath

QUOTA_FILES = (("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us"))  # versions 2 and 1


@functools.cache
def cpu_quota(root: Path = Path("/")) -> int | None:
    """The tightest limit on this process's group or one above it, in cores rounded up."""
    quotas = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            words = [
                word
                for name in QUOTA_FILES[bool(controllers)]
                for word in _read(mount / folder / name).split()
            ]
            if len(words) == 2 and all(map(str.isdecimal, words)):  # no limit reads "max" or "-1"
                quotas.append(-(-int(words[0]) // int(words[1])))
    return min(quotas, default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
