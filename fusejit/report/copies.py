"""Copies of a call's arguments, for running a function many times without changing the caller's."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.typing import NDArray

from fusejit import tree
from fusejit.plans.signature import is_device_array

ALIGNMENT = 64


class ArgumentCopies:
    """Arrays keep their strides and their overlap, on which both the speed and the answer may depend."""

    def __init__(self, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        self.originals, self.structure = tree.flatten((args, kwargs))
        memo = array_copies([leaf for leaf in self.originals if is_plain_array(leaf)])
        self.leaves: list[Any] = [other_copy(leaf, memo) for leaf in self.originals]
        self.written: list[int] = []

    def arguments(self) -> tuple[tuple[object, ...], dict[str, object]]:
        """The arguments, with the arrays that are known to be written to as they were at first."""
        for k in self.written:
            self.leaves[k][...] = self.originals[k]
        args, kwargs = self.structure.unflatten(self.leaves)
        return args, kwargs

    def note_writes(self) -> None:
        self.written = [
            k
            for k, (leaf, original) in enumerate(zip(self.leaves, self.originals, strict=True))
            if (is_plain_array(leaf) or is_device_array(leaf)) and leaf.tobytes() != original.tobytes()
        ]


def is_plain_array(leaf: object) -> bool:
    return type(leaf) is np.ndarray and leaf.size > 0 and not leaf.dtype.hasobject


def array_copies(arrays: list[NDArray[np.generic]]) -> dict[int, object]:
    """By the id of the original. Arrays whose spans meet are laid out again in one buffer."""
    spans: list[tuple[int, int, list[NDArray[np.generic]]]] = []
    for array in sorted(arrays, key=byte_bounds):
        low, high = byte_bounds(array)
        if spans and low < spans[-1][1]:
            low, end, members = spans.pop()
            spans.append((low, max(high, end), [*members, array]))
        else:
            spans.append((low, high, [array]))
    copies: dict[int, object] = {}
    for low, high, members in spans:
        buffer = np.empty(high - low + ALIGNMENT, np.uint8)
        shift = (low - buffer.ctypes.data) % ALIGNMENT - low
        for array in members:
            made = np.ndarray(array.shape, array.dtype, buffer, array.ctypes.data + shift, array.strides)
            made[...] = array
            made.flags.writeable = array.flags.writeable
            copies[id(array)] = made
    return copies


def other_copy(leaf: Any, memo: dict[int, object]) -> object:
    if is_device_array(leaf):
        return memo.setdefault(id(leaf), leaf.copy(order="K"))
    try:
        return copy.deepcopy(leaf, memo)
    except (TypeError, copy.Error):  # a module, a lock or a file
        return leaf
