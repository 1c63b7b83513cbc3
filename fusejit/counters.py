"""Process-wide counts, and the logger that says why each one rose."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass
from typing import Literal

from fusejit.forks import renewed_lock

logger = logging.getLogger("fusejit")

_counts: Counter[str] = Counter()
_lock = renewed_lock()


@dataclass(frozen=True)
class Stats:
    traces: int
    compiles: int
    fallbacks: int


def count(event: Literal["trace", "compile", "fallback"], cause: str) -> None:
    with _lock:
        _counts[event] += 1
    logger.info("%s: %s", event, cause)


def stats() -> Stats:
    """Traces, kernel compilations (disk-cache hits excluded) and fallbacks in this process so far."""
    return Stats(_counts["trace"], _counts["compile"], _counts["fallback"])
