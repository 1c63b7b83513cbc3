"""What differs between Windows and the systems that follow POSIX."""

from __future__ import annotations

import ctypes
import functools
import os
import stat
import sys
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

ThreadStart = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# Lets go of a thread, and first waits for its end if told to.
Release: TypeAlias = Callable[[bool], None]

if sys.platform == "win32":
    RESERVES_STACK, FOR_EVER = 0x10000, -1

    @functools.cache
    def _kernel() -> ctypes.CDLL:
        library = ctypes.WinDLL("kernel32")
        library.CreateThread.restype = ctypes.c_void_p
        return library

    def start_thread(function: object, argument: int, stack_bytes: int) -> Release | None:
        given = ctypes.c_size_t(stack_bytes), function, ctypes.c_void_p(argument)
        thread = ctypes.c_void_p(_kernel().CreateThread(None, *given, RESERVES_STACK, None))

        def release(waits: bool) -> None:
            _kernel().WaitForSingleObject(thread, FOR_EVER * waits)
            _kernel().CloseHandle(thread)

        return release if thread else None

    def memory_bytes() -> int:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its own size
        _kernel().GlobalMemoryStatusEx(status)
        return int(status[1])

    def is_private(folder: Path) -> bool:
        """A folder inherits the rights of those above it, and others cannot write to a user's profile."""
        return folder.resolve(strict=True).is_relative_to(Path.home().resolve())

    def cache_home() -> Path:
        import platformdirs

        return platformdirs.user_cache_path("fusejit", appauthor=False)

    def on_fork(**hooks: Callable[[], object]) -> None:
        """There is no fork."""

else:

    @functools.cache
    def _libc() -> ctypes.CDLL:
        return ctypes.CDLL(None)

    def start_thread(function: object, argument: int, stack_bytes: int) -> Release | None:
        """`function` is a `ThreadStart`. None if the process may have no more threads."""
        libc, thread, attributes = _libc(), ctypes.c_void_p(), (ctypes.c_int64 * 32)()
        libc.pthread_attr_init(attributes)
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(stack_bytes))
        failed = libc.pthread_create(ctypes.byref(thread), attributes, function, ctypes.c_void_p(argument))
        libc.pthread_attr_destroy(attributes)

        def release(waits: bool) -> None:
            libc.pthread_join(thread, None) if waits else libc.pthread_detach(thread)

        return None if failed else release

    def memory_bytes() -> int:
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

    def is_private(folder: Path) -> bool:
        """Whether nobody else can write to it."""
        status = folder.stat()
        return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

    def cache_home() -> Path:
        return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fusejit"

    def on_fork(**hooks: Callable[[], object]) -> None:
        os.register_at_fork(**hooks)
