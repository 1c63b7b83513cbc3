"""Which loops have steps that can run at the same time."""

from __future__ import annotations

from fusejit import ops
from fusejit.ir import Value
from fusejit.nests.ranges import LinearSum, Ranges
from fusejit.nests.routine import Places, Routine, leaves_of
from fusejit.nests.statements import Assert, Assign, Block, For, If, Load, Variable, value_graph, walk


class Independence:
    def __init__(self, routine: Routine) -> None:
        self.places, self.ranges = Places(routine.body), Ranges()
        self.shared = {*routine.inputs, *routine.outputs}
        for each in self.places.number:
            if isinstance(each, For):
                self.ranges.count(each.index, each.count)

    def private(self, loop: For) -> list[Variable]:
        inside = dict.fromkeys(walk(loop.body))
        used = dict.fromkeys(x for each in inside for x in (*each.reads, *each.writes))
        return [
            x
            for x in used
            if isinstance(x, Variable) and x not in self.shared
            if all(user in inside for user in self.places.users[x])
        ]

    def holds(self, loop: For) -> bool:
        if loop.common:
            return True
        is_plain = all(isinstance(each, Load | Assign | Assert | For | If) for each in walk(loop.body))
        return loop.stop is None and is_plain and not self.conflicts(loop)

    def conflicts(self, loop: For) -> set[Variable]:
        """The variables in which one step may write what another reads or writes."""
        inner = {x for each in walk(loop.body) for x in each.results}
        accesses = [each for each in walk(loop.body) if isinstance(each, Load | Assign)]
        return {
            variable
            for variable in {x.variable for x in accesses if x.writes} - set(self.private(loop))
            if not self._keeps_apart(
                loop.index, [LinearSum.of(x.index) for x in accesses if x.variable is variable], inner
            )
        }

    def _keeps_apart(self, index: Value, positions: list[LinearSum], inner: set[Value]) -> bool:
        """Whether each step keeps to elements of its own: a row, or else a column."""
        stride = positions[0].terms.get(index, 0)
        fixed, moving = [], []
        for position in positions:
            others = {x: k for x, k in position.terms.items() if x is not index}
            varying = {x: k for x, k in others.items() if not {index, *inner}.isdisjoint(leaves_of([x]))}
            fixed.append(
                (position.terms.get(index, 0), {x: k for x, k in others.items() if x not in varying})
            )
            moving.append(LinearSum(varying, position.constant))
        if not stride or any(each != fixed[0] for each in fixed):
            return False
        bounds = [each.bounds(self.ranges) for each in moving]
        if max(high for _, high in bounds) - min(low for low, _ in bounds) < abs(stride):
            return True
        row = abs(stride) * (self.ranges.of(index)[1] + 1)
        steps = {abs(k) for each in moving for k in each.terms.values()}
        steps |= {abs(each.constant - moving[0].constant) for each in moving} - {0}
        return min(steps) >= row and all(step % min(steps) == 0 for step in steps)


def work_of(block: Block) -> int:
    """A rough count of the instructions in one run."""
    flat = [each for each in block if not each.blocks]
    nodes = value_graph([Assign(Variable(x.dtype), x, x) for each in block for x in each.operands]).nodes
    own = len(flat) + sum(node.op.cost for node in nodes if isinstance(node.op, ops.Pointwise))
    inner = [
        (each.trips if isinstance(each, For) else 1) * max(map(work_of, each.blocks))
        for each in block
        if each.blocks
    ]
    return own + sum(inner)
