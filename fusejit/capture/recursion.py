"""A decorator's own frames should not count against the depth to which a function may recurse."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from fusejit.forks import renewed_lock
from fusejit.tracing.locations import is_library_file

# Before Python 3.12, calling an object that is not a function counts as a level too.
_CALL_OF_AN_OBJECT = sys.version_info < (3, 12)
_lock = renewed_lock()


@contextmanager
def own_frames_free() -> Iterator[None]:
    """Raise the limit by the frames since the user's last one, so that a runaway recursion still ends."""
    count, frame = int(_CALL_OF_AN_OBJECT), sys._getframe(2)
    while frame.f_back is not None and is_library_file(frame.f_code.co_filename):
        count, frame = count + 1, frame.f_back
    with _lock:
        sys.setrecursionlimit(sys.getrecursionlimit() + count)
    try:
        yield
    finally:
        with _lock:
            sys.setrecursionlimit(sys.getrecursionlimit() - count)
