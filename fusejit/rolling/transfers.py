"""Putting values into holders. An array is copied or swapped in, where Python would only have named it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fusejit.nests.statements import Swap, Variable
from fusejit.rolling.builder import NestBuilder
from fusejit.rolling.holders import ArrayHolder, Holder, arrays_in
from fusejit.tracing.storage import Storage

SMALLEST_SWAPPED = 65  # elements
Sharers = dict[ArrayHolder, dict[Storage | ArrayHolder, None]]


class Transfer:
    """At the end of one way. `others` are the values that stay where they are.

    `is_own` says of a storage that nothing out of sight can hold it.
    """

    def __init__(
        self,
        nest: NestBuilder,
        items: Mapping[Holder, object],
        others: Iterable[object],
        is_own: Callable[[Storage], bool],
    ) -> None:
        self.nest, self.is_own = nest, is_own
        self.arrays: dict[ArrayHolder, Any] = {}
        self.moves = [
            move for holder, item in items.items() for move in holder.moves(nest, item, self.arrays)
        ]
        self.kept = {array.storage for other in others for array in arrays_in(other)}
        self.uses = Counter(array.storage for array in self.arrays.values())

    def add_sharers(self, sharers: Sharers, outlives: Callable[[Storage], bool]) -> None:
        """For each holder: what would share its array's memory, had it not been copied."""
        groups = {
            holder: [array.storage, *(array.storage.twins or ())] for holder, array in self.arrays.items()
        }
        for holder, group in groups.items():
            found = sharers.setdefault(holder, {})
            found |= {x: None for x in group if outlives(x) or x in self.kept}
            storage = self.arrays[holder].storage
            found |= {
                other: None for other, theirs in groups.items() if other is not holder and storage in theirs
            }

    def emit(self) -> None:
        nest, moves = self.nest, list(self.moves)
        swaps: dict[Variable, Variable] = {}
        for holder, array in self.arrays.items():
            source, storage = holder.whole_of(nest, array), array.storage
            moves.append((holder.is_input, nest.is_input(storage)))
            is_free = self.is_own(storage) and self.uses[storage] == 1 and storage not in self.kept
            if source is holder.window.variable or array is holder.loaded:
                nest.note_read(storage)
            elif source is not None and is_free and source.size >= SMALLEST_SWAPPED:
                nest.note_read(storage)
                swaps[holder.window.variable] = source
            else:
                moves += holder.moves(array)
        found_in = {source: source for source in swaps.values()}
        for target, source in swaps.items():
            if (now := found_in.pop(source)) is not target:
                nest.emit(Swap(target, now))
                found_in = {content: now if at is target else at for content, at in found_in.items()}
        for window, value in moves:
            nest.store(window, value)


def link(sharers: Sharers) -> None:
    """Tell the holders' newly loaded arrays of their twins."""
    for holder, found in sharers.items():
        for other in found if holder.loaded is not None else ():
            if isinstance(other, Storage) or other.loaded is not None:
                holder.loaded.storage.add_twin(other if isinstance(other, Storage) else other.loaded.storage)
