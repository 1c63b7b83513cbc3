"""The op that holds a nest."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NoReturn

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.ir import Cotangent, Graph, Host, Node, Terms, Type, Value, apply_many
from fusejit.nests.checkpoints import with_gradient
from fusejit.nests.reverse import from_stored, stored_like, to_stored
from fusejit.nests.routine import Routine
from fusejit.nests.scalars import FLOAT64
from fusejit.nests.statements import (
    GraphCall,
    Statement,
    Variable,
    expanded,
    has_effects,
    with_values_changed,
)
from fusejit.ops.sources import INDEX
from fusejit.regions.region import Pruned, Region


@dataclass(frozen=True)
class LoopNest(Region):
    """Python's loops. The last output is a status: the code of the `Assert` that failed, or 0."""

    routine: Routine = field(repr=False)
    types: tuple[Type, ...] = field(repr=False)
    is_gradient: bool = False

    @property
    def name(self) -> str:
        return "loop"

    @property
    def has_effects(self) -> bool:
        return has_effects(self.routine.body)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [*self.types, ((), INDEX)]

    def bind(self, host: Host) -> NoReturn:
        raise TraceError("a compiled Python loop cannot run on the NumPy back end.")

    def pruned(self, used: Sequence[bool]) -> Pruned:
        whole = self.routine
        given = [k for k, x in enumerate(whole.outputs) if used[k] or x in (whole.generator or ())]
        routine = replace(whole, outputs=tuple(whole.outputs[k] for k in given))
        op = replace(self, routine=routine, types=tuple(self.types[k] for k in given))
        return Pruned(op, list(range(len(whole.inputs))), [*given, len(self.types)])

    def with_values_changed(self, change: Callable[[Graph], Graph]) -> LoopNest:
        return replace(self, routine=self.routine.with_body(with_values_changed(self.routine.body, change)))

    def without_effects(self) -> LoopNest:
        def silenced(statement: Statement) -> list[Statement]:
            return [] if isinstance(statement, GraphCall) and statement.is_effect else [statement]

        return replace(self, routine=self.routine.with_body(expanded(self.routine.body, silenced)))

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        routine = self.without_effects().routine
        given = {x: g for x, g in zip(routine.outputs, cotangents, strict=False) if g is not None}
        seeds = {x: Variable(FLOAT64, x.size) for x in given}
        sources = [x for x, is_wanted in zip(routine.inputs, wanted, strict=True) if is_wanted]
        body, gradients = with_gradient(
            replace(routine, outputs=tuple(given)).without_dead_code().body, sources, seeds
        )
        state = routine.generator[1:] if routine.generator else ()
        joint = replace(
            routine,
            inputs=(*routine.inputs, *seeds.values()),
            outputs=(*gradients.values(), *state),
            body=body,
        )
        arguments = dict(zip(routine.inputs, node.inputs, strict=True))
        types = [(stored_like(arguments[x]).shape, FLOAT64) for x in gradients]
        op = LoopNest(joint.without_dead_code(), (*types, *[((x.size,), x.dtype) for x in state]), True)
        results = apply_many(op, *node.inputs, *map(to_stored, given.values()))
        found = dict(zip(gradients, results, strict=False))
        return [
            ops.zeroed(from_stored(found[x], arguments[x])) if x in found else None for x in routine.inputs
        ]
