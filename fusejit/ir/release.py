"""Freeing a long chain of nodes without deep recursion.

Python bounds the depth of nested deallocation itself, but 3.13 only by its C recursion limit, which takes
more stack than a small thread has.
"""

from __future__ import annotations

import sys
import threading
from collections import deque

LONGEST_RUN = 64 if sys.version_info[:2] == (3, 13) else sys.maxsize  # nodes freed one inside another


class Backlog(threading.local):
    def __init__(self) -> None:
        self.waiting: deque[object] = deque()


_backlog = Backlog()


class DeferredRelease:
    """Holds an object. If it is freed while another is, it leaves the object to that one's loop."""

    __slots__ = ("held",)

    def __init__(self, held: object) -> None:
        self.held = held

    def __del__(self) -> None:
        waiting = _backlog.waiting
        waiting.append(self.held)
        self.held = None
        if len(waiting) == 1:
            try:
                while waiting:
                    waiting[0] = None  # its place stays taken while it is freed
                    waiting.popleft()
            finally:
                waiting.clear()
