"""Arrays that a loop only passes round among its variables, as in `a, b = b, a`, keep their identities."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from fusejit.capture.loops.state import Entry
from fusejit.expansion.windows import Window
from fusejit.ir import Value, mark
from fusejit.nests.scalars import integer
from fusejit.nests.statements import Variable
from fusejit.ops.sources import INDEX
from fusejit.rolling.builder import NestBuilder
from fusejit.rolling.holders import Holder
from fusejit.tracing.storage import Storage
from fusejit.tracing.tracer import Tracer

Lookup = Callable[[Entry], object]


class Permutation:
    """The loop notes in `origins` which of the arrays that entered it each variable holds."""

    def __init__(self, nest: NestBuilder, holders: Mapping[Entry, Holder], before: Lookup) -> None:
        self.nest = nest
        self.holders = {
            entry: holder.array
            for entry, holder in holders.items()
            if holder.array and not holder.tag and not holder.array.lengths
        }
        self.entered = {
            entry: x
            for entry in self.holders
            if type(x := before(entry)) is Tracer and nest.here is nest.root
        }
        self.origins = {entry: Window.fresh((), INDEX) for entry in self.entered}
        self.permuted = set(self.entered)
        for k, window in enumerate(self.origins.values()):
            nest.store(window, integer(k))

    def begin_step(self) -> None:
        self.began = mark()
        self.at_start = {entry: self.nest.load(window) for entry, window in self.origins.items()}

    def end_step(self, after: Lookup) -> None:
        sources = {id(self.holders[entry].loaded): entry for entry in self.entered}
        came_from = {entry: sources.get(id(after(entry))) for entry in self.entered}
        for entry, source in came_from.items():
            if source is not None:
                self.nest.store(self.origins[entry], self.at_start[source])
        while True:
            taken = {came_from[entry] for entry in self.permuted}
            closed = {
                entry for entry in self.permuted if came_from[entry] in self.permuted and entry in taken
            }
            if closed == self.permuted:
                return
            self.permuted = closed

    def arrays(self) -> set[Storage]:
        """Those that the loop reaches only through variables that pass them round."""
        nest, arrays = self.nest, [self.entered[entry].storage for entry in self.permuted]
        uses = [max(nest.last_read.get(x, 0), nest.last_write.get(x, 0)) for x in arrays]
        can_force = all(scope.differentiated for scope in nest.trace.scopes.open[:-1])
        if max(uses, default=0) > self.began or len(set(arrays)) < len(arrays) or not can_force:
            self.permuted = set()
        self.is_any_written = any(self.holders[x].loaded.storage in nest.last_write for x in self.permuted)
        return {self.entered[entry].storage for entry in self.permuted}

    def windows(self) -> list[Window]:
        return [window for entry, window in self.origins.items() if entry in self.permuted]

    def restore(self, results: Mapping[Variable, Value], values: Mapping[Entry, Any]) -> None:
        """Each of those gets its contents back, and the variables hold the arrays themselves again."""
        entered = list(self.entered.values())
        for entry in self.permuted:
            self.entered[entry].storage.twins = None
        for entry in [entry for entry in self.entered if entry in self.permuted]:
            original = entered[int(self.nest.trace.force(results[self.origins[entry].variable]))]
            if self.is_any_written:
                original.write(values[entry].value)
            entry.owner.set(entry.key, original)
