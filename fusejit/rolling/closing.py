"""The end of a nest: it becomes one op, and the arrays that it wrote to get their new contents."""

from __future__ import annotations

from collections.abc import Sequence

from fusejit import ops
from fusejit.expansion.launching import expand
from fusejit.expansion.windows import Window, capacity_of
from fusejit.ir import Value, apply_many, current_source, sourced
from fusejit.nests.nest import LoopNest
from fusejit.nests.phases import objection
from fusejit.nests.statements import Assert, For, Swap, has_effects, walk
from fusejit.rolling.builder import NestBuilder
from fusejit.tracing import overlap
from fusejit.tracing.memory import input_of
from fusejit.tracing.trace import refuse


class Closed:
    """`results` has the final contents of each window. Nothing of the trace changes before `commit`."""

    def __init__(
        self, nest: NestBuilder, windows: Sequence[Window], state: tuple[Value, Window] | None
    ) -> None:
        self.nest, trace = nest, nest.trace
        self.storages = [x for x in nest.last_write if x in nest.homes and nest.birth(x) is nest.root]
        self._check_overlap()
        wanted = list(
            {w.variable: w for w in (*windows, *map(nest.homes.__getitem__, self.storages))}.values()
        )
        swapped = {x for each in walk(nest.root.block) if isinstance(each, Swap) for x in each.writes}
        outputs = []
        for window in wanted:
            whole = window._replace(extents=tuple(map(capacity_of, window.extents)))
            outputs.append(Window.fresh(whole.extents, whole.dtype) if window.variable in swapped else whole)
            if window.variable in swapped:
                nest.store(outputs[-1], nest.load(whole))
        nest.flush()
        for block in [nest.root.block, *[x for each in walk(nest.root.block) for x in each.blocks]]:
            block[:] = [each for each in block if each not in nest.low_bits.unneeded]
        kept = tuple(window.variable for window in outputs)
        may_call = not trace.rolling.batches  # a nest with calls would take its examples one by one
        routine, self.inputs = expand(nest.root.block, kept, trace.is_for_gpu and may_call, state)
        if trace.is_for_gpu and (cause := objection(routine, may_call)) is not None:
            raise refuse(cause, source=current_source.get())
        self.op = LoopNest(routine, tuple((window.shape, window.dtype) for window in outputs))
        self.wanted = wanted
        self.can_fail = any(isinstance(each, Assert) for each in walk(routine.body))
        self.has_effects = has_effects(routine.body)
        if self.has_effects and any(
            each.conditional and each is not nest.stretch for each in trace.scopes.open
        ):
            raise refuse("the loop has an effect, and is itself inside a compiled loop or branch.")

    def _check_overlap(self) -> None:
        nest = self.nest
        used = [x for x in (*nest.last_read, *nest.last_write) if x.input is not None]
        for storage in self.storages:
            for other in used if storage.input is not None else ():
                memory = input_of(storage).memory.content
                if overlap.overlaps_itself(memory) or (
                    other is not storage and overlap.may_overlap(memory, input_of(other).memory.content)
                ):
                    raise refuse("the loop writes to an argument that shares memory with another.")

    def run(self) -> bool:
        """Apply the op, outside the nest. False if it is known to fail, and Python may yet take over."""
        trace = self.nest.trace
        with sourced(next(each.source for each in walk(self.nest.root.block) if isinstance(each, For))):
            *results, self.status = apply_many(self.op, *self.inputs)
            if self.has_effects:
                trace.before_effect()
                trace.evaluator.evaluate([self.status, *results], with_held=False)
                if trace.scopes.order:  # a gradient runs the loop again
                    *results, _ = apply_many(self.op.without_effects(), *self.inputs)
        self.results = {window.variable: value for window, value in zip(self.wanted, results, strict=True)}
        is_wary = trace.early_errors or trace.rolling.caution.checks_at_once
        if trace.on_device and self.can_fail:  # later checks do not wait for a GPU
            if not trace.scopes.can_force:
                raise refuse("on a GPU, a loop with checks cannot run inside a compiled loop or branch.")
            is_wary = True
        if self.has_effects or not is_wary or not trace.scopes.can_force:
            return True
        saving = trace.recording.saving
        trace.evaluator.evaluate([self.status, *results], with_held=False)
        if has_failed := bool(trace.force(self.status)):
            trace.recording.saving = saving
        return not has_failed

    def commit(self) -> None:
        nest, trace = self.nest, self.nest.trace
        trace.rolling.has_rolled = True
        if trace.scopes.can_force:
            trace.evaluator.loop_results += [self.status, *self.results.values()]
        for storage in self.storages:
            twins, storage.twins = storage.twins, None
            trace.memory.assign(storage, self.results[nest.homes[storage].variable])
            storage.twins = twins
        for storage in nest.spoiled:
            storage.is_spoiled = True
        self.checks = [
            (ops.ufuncs.not_equal(self.status, code), make_error)
            for code, make_error in enumerate(nest.errors.values(), 1)
        ]

    def check(self) -> None:
        for ok, make_error in self.checks:
            if self.can_fail:
                self.nest.trace.require(ok, make_error)
