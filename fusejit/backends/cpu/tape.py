"""Launches and copies, written down once and repeated by native code."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import BuiltinFunctionType
from typing import TypeAlias

import numpy as np

from fusejit.backends.cpu import native
from fusejit.ir import Array

ENTRY_WORK = 1 << 10  # of starting an entry, however small

Moving: TypeAlias = tuple[Array, int]  # a C-contiguous array, and the bytes that it moves by at each step


class LaunchTape:
    """The caller keeps the arrays and the launches alive."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, int, int]] = []  # as `%Entry` in runtime.ll
        self.buffers: list[Moving] = []
        self.most_work = self.scratch_bytes = 0  # of any entry

    def launch(self, launch: Callable[..., object], buffers: Sequence[Moving]) -> None:
        assert isinstance(launch, BuiltinFunctionType)
        record = launch.__self__
        assert isinstance(record, native.LaunchRecord)
        self.most_work = max(self.most_work, record.work)
        self.scratch_bytes = max(self.scratch_bytes, record.scratch_bytes)
        self.entries.append((record.ctypes.data, len(self.buffers), 0))
        self.buffers += buffers

    def copy(self, target: Moving, source: Moving) -> None:
        self.entries.append((0, len(self.buffers), target[0].nbytes))
        self.most_work = max(self.most_work, target[0].nbytes)
        self.buffers += target, source

    def play(self, steps: int) -> None:
        self._play(steps, np.ones((), bool))

    def play_while(self, flag: Array) -> None:
        self._play(np.iinfo(np.int64).max, flag)

    def _play(self, steps: int, flag: Array) -> None:
        if not (steps and flag):
            return
        runtime = native.runtime()
        entries = np.array(self.entries, np.int64)
        addresses = np.array([array.ctypes.data for array, _ in self.buffers], np.int64)
        strides = np.array([stride for _, stride in self.buffers], np.int64)
        between_polls = max(native.POLLED_WORK // (self.most_work + ENTRY_WORK), 1)
        numbers = np.array([steps, len(entries), len(addresses), between_polls], np.int64)
        play = runtime.launcher(runtime.code, "play_tape", numbers, native.POLLED_WORK, self.scratch_bytes)
        play(entries, addresses, strides, flag)
