"""Settings read from the environment."""

from __future__ import annotations

import os
from pathlib import Path

from fusejit.cgroups import cpu_quota
from fusejit.system import cache_home


def disabled() -> bool:
    return os.environ.get("FUSEJIT_DISABLE", "") not in ("", "0")


def thread_count() -> int:
    """Threads that a CPU kernel may use, the caller's included."""
    text = os.environ.get("FUSEJIT_NUM_THREADS", "")
    if not text:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(cores, cpu_quota() or cores)
    if not text.isdecimal() or int(text) < 1:
        raise ValueError(f"FUSEJIT_NUM_THREADS must be a whole number of at least 1, not {text!r}")
    return int(text)


def cache_dir() -> Path:
    if chosen := os.environ.get("FUSEJIT_CACHE_DIR"):
        return Path(chosen)
    return cache_home()
