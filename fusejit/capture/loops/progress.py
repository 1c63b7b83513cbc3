"""A `tqdm` bar around a rolled loop, which tells it of its progress a hundred times."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from fusejit import ops
from fusejit.capture.loops.iterations import Iteration, iteration_of, over_range
from fusejit.expansion.windows import Effect, Window
from fusejit.introspection import module_name
from fusejit.ir import Array, Host, Value, apply_many
from fusejit.nests.scalars import integer
from fusejit.nests.statements import If
from fusejit.ops.sources import INDEX
from fusejit.plans.effects import HostEffect
from fusejit.rolling.builder import flag, open_nest
from fusejit.tracing.atoms import are_atoms
from fusejit.tracing.conversion import value_of

UPDATES = 100
_bars = threading.local()


@dataclass(frozen=True)
class Bar:
    make: Callable[..., Any]
    options: tuple[tuple[str, object], ...]
    depth: int

    def __call__(self, done: Array, total: Array, is_last: Array) -> None:
        bars: dict[Bar, Any] = vars(_bars).setdefault("open", {})
        if self not in bars or not (done or is_last):
            bars[self] = self.make(**{"total": int(total), **dict(self.options)})
        bars[self].update(int(done) - bars[self].n + getattr(bars[self], "initial", 0))
        if is_last:
            bars.pop(self).close()


@dataclass(frozen=True)
class Progress(HostEffect):
    """Not in the journal: the plain function's own bar is not there either."""

    def bind(self, host: Host) -> Callable[..., Array]:
        def run(gate: Array, *arrays: Array) -> Array:
            self.effect(*arrays)
            return gate

        return run


def is_bar(function: object) -> bool:
    return module_name(function).partition(".")[0] == "tqdm"


def with_bar(
    real: Any, args: Sequence[Any], options: Mapping[str, object], plain: Callable[[], Any]
) -> Iteration | None:
    is_range = real.__name__ in ("trange", "tnrange")
    inner = over_range(*args) if is_range else iteration_of(args[0]) if len(args) == 1 else None
    if inner is None or not are_atoms(list(options.values())) or not (is_range or isinstance(real, type)):
        return None
    make, done = real.__globals__["tqdm"] if is_range else real, Window.fresh((), INDEX)

    def show(steps: Value, is_last: bool) -> None:
        bar = Bar(make, tuple(options.items()), depth[0])
        given = steps, value_of(inner.count, INDEX), flag(is_last)
        if not (nest := open_nest()).trace.is_rehearsal:
            nest.emit(Effect(apply_many(Progress(bar, "tqdm"), flag(True), *given)[0]))

    def before() -> None:
        depth[0] = len(open_nest().here.loops)
        open_nest().store(done, integer(0))

    def item(index: Any) -> object:
        nest, steps = open_nest(), value_of(index, INDEX)
        due = If(ops.ufuncs.equal(steps % ops.ufuncs.maximum(value_of(inner.count, INDEX) // UPDATES, 1), 0))
        nest.emit(due)
        outside = nest.here
        nest.enter(due, due.then, outside)
        show(steps, False)
        nest.move(outside)
        nest.store(done, steps + 1)
        return inner.item(index)

    depth = [0]
    iteration = Iteration(inner.count, item, plain, [inner])
    iteration.before, iteration.after = before, lambda: show(open_nest().load(done), True)
    return iteration
