"""How SciPy itself would make an object that the trace has only described, if the real one is needed."""

from __future__ import annotations

import copy
import hashlib
import operator
import pickle
from collections.abc import Sequence

from fusejit.plans.recording import Recording, Slot
from fusejit.plans.steps import Constant
from fusejit.tracing.host import Invocation, Request, as_plan_constant
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Function, refuse
from fusejit.tracing.tracer import Tracer

_result = operator.attrgetter("result")


class Construction:
    """A call that is not made yet. Its arrays are taken as they are now."""

    def __init__(self, function: Function, *args: object, **kwargs: object) -> None:
        request = Request(function, args, kwargs, "")
        leaves, self.structure = request.flatten()
        if not Request(function, [x for x in leaves if type(x) is not Construction], {}, "").is_replayable():
            raise refuse("this call on a SciPy object cannot be compiled with these arguments.")
        self.operands = list(map(_frozen, leaves))

    def _all(self) -> list[Construction]:
        """Itself and those behind it, each after its operands."""
        order: dict[int, Construction] = {}
        pending = [(self, False)]
        while pending:
            each, is_ready = pending.pop()
            if is_ready:
                order[id(each)] = each
            elif id(each) not in order:
                pending += [(each, True), *[(x, False) for x in each.operands if type(x) is Construction]]
        return list(order.values())

    def tracers(self) -> list[Tracer]:
        return [x for each in self._all() for x in each.operands if isinstance(x, Tracer)]

    def carried_out(self, recording: Recording, computed: Sequence[Slot]) -> Slot:
        """`computed` holds the arrays of `tracers()`."""
        remaining, made = iter(computed), dict[int, Slot]()
        for each in self._all():
            items = [next(remaining) if isinstance(x, Tracer) else made.get(id(x), x) for x in each.operands]
            outcome = recording.call(Invocation(each.structure, (), ()), *items)
            made[id(each)] = recording.call(_result, outcome)
        return made[id(self)]


def _frozen(leaf: object) -> object:
    if isinstance(leaf, Tracer):
        return leaf.copy(order="K") if leaf.is_mutable else leaf
    if type(leaf) is Number:
        return leaf.slot
    return leaf if type(leaf) is Construction else as_plan_constant(leaf)


def fixed(real: object) -> Construction:
    """An object that the traced code makes alike in every call."""
    return Construction(
        copy.deepcopy, Constant(copy.deepcopy(real), hashlib.sha256(pickle.dumps(real)).digest())
    )
