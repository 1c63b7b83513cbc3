"""The tables that `chains.ll` walks."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from fusejit import config
from fusejit.backends.cpu import native
from fusejit.backends.cpu.schedule import THREADED_WORK
from fusejit.backends.device import Chain, ChainLink
from fusejit.ir import Array


def load_chain(chain: Chain) -> Callable[..., None]:
    records = [[native.record_of(link.load()) for link in links] for links in chain.links]
    works = [sum(record.work for record in each) for each in records]
    work = works[0] * (chain.blocks - 1) + works[-1]
    threads = config.thread_count() if work >= THREADED_WORK else 1
    # With far more cores than tasks, each launch is shared out instead. The arithmetic is the same.
    if is_shared := chain.tasks > 1 and 4 * chain.tasks > threads:
        records = [[record.alone() for record in each] for each in records]
    tables = list(map(_table, chain.links, records))
    starts = [
        (
            total.buffer,
            total.nbytes,
            len(total.start),
            np.frombuffer(total.start.ljust(8, b"\0"), np.int64)[0],
        )
        for total in chain.totals
    ]
    totals = np.array([*starts, (-1, 0, 0, 0)], np.int64)
    addresses = [table.ctypes.data for table in (tables[0], tables[-1], totals)]
    numbers = np.array([chain.blocks, chain.tasks, *addresses, chain.scratch_bytes], np.int64)
    scratch_bytes = chain.scratch_bytes + max(record.scratch_bytes for each in records for record in each)
    runtime, clocks = native.runtime(), [link.clock for links in chain.links for link in links]
    launch = runtime.launcher(
        runtime.code, "chain", numbers, work, scratch_bytes, (chain.tasks,), threads if is_shared else 1
    )
    native.record_of(launch).keeps += [records, tables, totals, clocks]
    return launch


def _table(links: Sequence[ChainLink], records: Sequence[native.LaunchRecord]) -> Array:
    words: list[int] = []
    for link, record in zip(links, records, strict=True):
        words += [record.ctypes.data, 0 if link.clock is None else link.clock.ctypes.data, len(link.slots)]
        words += [number for slot in link.slots for number in slot]
    return np.array([*words, 0], np.int64)
