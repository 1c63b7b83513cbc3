"""Runs of launches as chains, whose temporaries lie in scratch memory and never become arrays."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from fusejit.backends.device import SCRATCH, Chain, ChainLink, ChainOperand
from fusejit.compiler.script import Allocation, Entry, LaunchLine, Line


class ChainLimits(NamedTuple):
    # What a chain allocates, it holds from its start to its end. Beside more than this, Python costs nothing.
    most_bytes: int
    line_bytes: int  # of the cache, at whose lines temporaries start


def linked(
    lines: Sequence[Entry], slot_of: Callable[[str], ChainOperand], line_bytes: int
) -> tuple[list[ChainLink], int]:
    """The launches, and the scratch memory that the allocations take. `slot_of` places all other names."""
    last_use = {name: k for k, line in enumerate(lines) if isinstance(line, Line) for name in line.arguments}
    taken: dict[str, range] = {}
    links, most = [], 0
    for k, line in enumerate(lines):
        if isinstance(line, Allocation):
            taken[line.name] = _first_fit(taken, line.nbytes + -line.nbytes % line_bytes)
            most = max(most, taken[line.name].stop)
            continue
        assert isinstance(line, LaunchLine), "a block holds only kernels"
        slots = [
            ChainOperand(SCRATCH, taken[name].start) if name in taken else slot_of(name)
            for name in line.arguments
        ]
        for at, offset in enumerate(line.offsets):
            slots[at] = slots[at]._replace(offset=slots[at].offset + offset)
        links.append(ChainLink(line.make_function, slots, line.clock))
        taken = {name: span for name, span in taken.items() if last_use.get(name, k) > k}
    return links, most


def _first_fit(taken: Mapping[str, range], nbytes: int) -> range:
    start = 0
    for span in sorted(taken.values(), key=lambda span: span.start):
        if span.start - start >= nbytes:
            break
        start = max(start, span.stop)
    return range(start, start + nbytes)


def chained(
    lines: Sequence[Entry],
    results: Collection[str],
    load: Callable[[Chain], Callable[..., None]],
    limits: ChainLimits,
) -> Iterator[Entry]:
    last_use = {name: k for k, line in enumerate(lines) if isinstance(line, Line) for name in line.arguments}

    def merged(start: int, stop: int) -> Iterator[Entry]:
        run = lines[start:stop]
        launches = [line for line in run if isinstance(line, LaunchLine)]
        if len(launches) < 2 and not any(any(line.offsets) or line.clock is not None for line in launches):
            yield from run
            return
        inside: list[Entry] = []
        for line in run:
            lasts = isinstance(line, Allocation) and (
                line.name in results
                or last_use.get(line.name, stop) >= stop
                or line.nbytes > limits.most_bytes
            )
            if lasts:
                yield line
            else:
                inside.append(line)
        buffers: dict[str, int] = {}
        links, scratch_bytes = linked(
            inside, lambda name: ChainOperand(buffers.setdefault(name, len(buffers))), limits.line_bytes
        )
        yield Line([], functools.partial(load, Chain([links], scratch_bytes)), list(buffers))

    start = allocated = 0
    for k, line in enumerate(lines):
        if isinstance(line, Allocation):
            if allocated + line.nbytes > limits.most_bytes:
                yield from merged(start, k)
                start, allocated = k, 0
            allocated += line.nbytes
        elif not isinstance(line, LaunchLine):
            yield from merged(start, k)
            yield line
            start, allocated = k + 1, 0
    yield from merged(start, len(lines))
