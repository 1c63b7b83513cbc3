"""Many launches as one CUDA graph.

A graph holds addresses and numbers, and no memory. A call allocates as it would without one, and takes a
graph only if all of its arguments are those that were captured. In a steady loop, the pool hands out the same
few addresses again and again.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from fusejit.backends.device import Chain

FEWEST_REPLAYS = 8  # that pay for a capture
MOST_PLACEMENTS = 32  # sets of arguments that a chain remembers

_address = attrgetter("ptr")


def is_capturing(cuda: Any) -> bool:
    """Whether the caller is recording a graph of its own, which cannot launch another."""
    stream = cuda.get_current_stream()
    return bool(stream.ptr and stream.is_capturing())


def is_alone() -> bool:
    """A thread that waits for the whole GPU during a capture gets an error, and spoils the capture."""
    return [each for each in threading.enumerate() if not each.daemon] == [threading.current_thread()]


def captured(cuda: Any, launches: Callable[[], None]) -> Any:
    # The default stream cannot be captured, and nothing runs on this one.
    with cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        try:
            launches()
        finally:
            graph = stream.end_capture()
    return graph


def replaying(cuda: Any, chain: Chain) -> Callable[..., None]:
    """A function of the chain's buffers, among which NumPy's arrays are numbers that go by value."""
    links = [(link.load(), link.slots) for link in chain.links[0]]
    allocate, scratch_bytes, host_array = cuda.alloc, chain.scratch_bytes, np.ndarray
    # For each set of arguments: its graph, or how often it has come. The last used is last.
    placements: dict[Hashable, Any] = {}

    def launch_each(buffers: Sequence[Any], scratch: Any) -> None:
        pointers: list[Any] = [*[x if type(x) is host_array else x.data for x in buffers], scratch]
        for launch, slots in links:
            launch(
                *[pointers[k] + offset if offset else pointers[k] for k, offset, _, _ in slots],
                address=_address,
            )

    def run(*buffers: Any) -> None:
        scratch = allocate(scratch_bytes)
        if is_capturing(cuda):
            launch_each(buffers, scratch)
            return
        key = (scratch.ptr, *[x.tobytes() if type(x) is host_array else x.data.ptr for x in buffers])
        # Taken out while it is in use, since only one thread at a time may launch a graph.
        known = placements.pop(key, 0)
        if known == FEWEST_REPLAYS:
            known = captured(cuda, functools.partial(launch_each, buffers, scratch)) if is_alone() else 0
        if type(known) is int:
            launch_each(buffers, scratch)
            known += 1
        else:
            known.launch()
        placements[key] = known
        if len(placements) > MOST_PLACEMENTS:
            placements.pop(next(iter(placements.copy())), None)

    return run
