"""Stencils: a thread takes a strip of rows in one column, and loads each element of that column once."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple, TypeAlias

from fusejit.lowering.kernel import Code, Launch

FARTHEST = 4  # rows between loads that share their registers


class SharedLoad(NamedTuple):
    number: int
    below: int  # rows, from the first load of its column


Columns: TypeAlias = tuple[tuple[SharedLoad, ...], ...]


def shared_columns(launch: Launch, down: int) -> Columns:
    """The sets of loads that differ only by a few steps along the axis `down`."""
    kernel = launch.kernel
    columns: dict[object, list[tuple[int, int]]] = defaultdict(list)
    for number, (code, _, guards, buffer, address) in enumerate(kernel.code):
        if code is not Code.LOAD or address is None or kernel.buffers[buffer].written:
            continue
        stride = launch.size(address.stride(down))
        is_plain = address.stride(kernel.vector) == 1 and all(term < kernel.rank for term, _ in address.terms)
        if is_plain and stride > 1 and not any(kernel.code[k].code is Code.LOAD for k in kernel.cone(guards)):
            row, column = divmod(launch.size(address.base) + address.shift, stride)
            columns[buffer, address.terms, column].append((row, number))
    found: list[tuple[SharedLoad, ...]] = []
    for loads in map(sorted, columns.values()):
        while loads:
            top = loads[0][0]
            near = [SharedLoad(number, row - top) for row, number in loads if row - top <= FARTHEST]
            if near[-1].below:
                found.append(tuple(near))
            loads = loads[len(near) :]
    return tuple(found)
