"""Compiled code on disk. It is disposable: whatever cannot be read or trusted is compiled again.

Entries are executed, so a folder that someone else can write to is not used.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from fusejit import config, counters
from fusejit.compile_thread import on_compile_thread
from fusejit.system import is_private

FORMAT = "fusejit kernel 1"
LIMIT_BYTES = 256 << 20
TRIM_EVERY = 64  # entries written

ENTRY = re.compile(r"[0-9a-f]{64}\.kernel(\.\w+)?")
_written = 0


def fetch(key: Sequence[str], build: Callable[[], bytes], cause: str | None) -> bytes:
    """The code for `key`, which names source, toolchain and target. With `cause`, a build is counted."""
    code, is_new = read_or_build(hashlib.sha256("\0".join([FORMAT, *key]).encode()).hexdigest(), build)
    if is_new and cause is not None:
        counters.count("compile", cause)
    return code


@on_compile_thread
def read_or_build(name: str, build: Callable[[], bytes]) -> tuple[bytes, bool]:
    if (code := read(name)) is not None:
        return code, False
    code = build()
    with contextlib.suppress(OSError):
        write(name, code)
    return code, True


def folder() -> Path:
    return config.cache_dir() / "kernels"


def checksum(name: str, code: bytes) -> bytes:
    return hashlib.sha256(name.encode() + code).digest()


def read(name: str) -> bytes | None:
    path = folder() / f"{name}.kernel"
    try:
        if not is_private(path.parent):
            return None
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        path.touch()  # trimming drops the entries unused for longest
    return stored[32:] if stored[:32] == checksum(name, stored[32:]) else None


def write(name: str, code: bytes) -> None:
    global _written
    place = folder()
    place.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not is_private(place):
        return
    draft = place / f"{name}.kernel.{os.urandom(8).hex()}"
    try:
        draft.write_bytes(checksum(name, code) + code)
        draft.replace(place / f"{name}.kernel")
    finally:
        draft.unlink(missing_ok=True)
    if _written % TRIM_EVERY == 0:
        trim(LIMIT_BYTES)
    _written += 1


def entries() -> list[tuple[Path, os.stat_result]]:
    found = []
    with contextlib.suppress(OSError):
        for path in folder().iterdir():
            with contextlib.suppress(OSError):  # another process may be trimming too
                if ENTRY.fullmatch(path.name):
                    found.append((path, path.stat()))
    return found


def trim(limit: int) -> int:
    """Delete entries, oldest first, until `limit` bytes are left. Returns how many went."""
    kept_bytes = removed = 0
    for path, status in sorted(entries(), key=lambda entry: -entry[1].st_mtime):
        kept_bytes += status.st_size
        if kept_bytes > limit or not limit:
            path.unlink(missing_ok=True)
            removed += 1
    return removed
