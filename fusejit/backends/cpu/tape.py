"""Launches and copies, written down once and repeated by native code."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from fusejit.backends.cpu import native
from fusejit.ir import Array

# Native code returns to Python about this often, so that Ctrl-C can stop it.
TURN_SECONDS = 0.02

Moving: TypeAlias = tuple[Array, int]  # a C-contiguous array, and the bytes that it moves by at each step


class LaunchTape:
    """The caller keeps the arrays and the launches alive."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, int, int]] = []  # as `%Entry` in runtime.ll
        self.buffers: list[Moving] = []

    def launch(self, launch: Any, buffers: Sequence[Moving]) -> None:
        self.entries.append((launch.__self__.ctypes.data, len(self.buffers), 0))
        self.buffers += buffers

    def copy(self, target: Moving, source: Moving) -> None:
        self.entries.append((0, len(self.buffers), target[0].nbytes))
        self.buffers += target, source

    def play(self, steps: int) -> None:
        self._play(steps, np.ones((), bool))

    def play_while(self, flag: Array) -> None:
        self._play(np.iinfo(np.int64).max, flag)

    def _play(self, steps: int, flag: Array) -> None:
        runtime = native.runtime()
        entries = np.array(self.entries, np.int64)
        addresses = np.array([array.ctypes.data for array, _ in self.buffers], np.int64)
        strides = np.array([stride for _, stride in self.buffers], np.int64)
        numbers = np.array([1, len(entries), len(addresses)], np.int64)
        # One task of one phase on this thread, without the GIL.
        record = np.array([runtime.code.address("play_tape"), 1, True, 1, numbers.ctypes.data, 1], np.int64)
        play, turn = runtime.builtin("launch", record), 1
        while steps and flag:
            numbers[0] = turn = min(turn, steps)
            began = time.perf_counter()
            play(entries, addresses, strides, flag)
            steps -= turn
            turn *= 4 if time.perf_counter() - began < TURN_SECONDS / 4 else 1
