"""An index from the data is checked at both ends and wrapped if negative. Usually one comparison will do."""

from __future__ import annotations

from typing import NamedTuple

from fusejit import ops
from fusejit.ir import Value
from fusejit.nests.statements import Assert, Block, Statement, value_graph
from fusejit.ops.sources import INDEX


class CheckedIndex(NamedTuple):
    given: Value
    extent: Value
    wrapped: Value


def _with_constant(value: Value, name: str) -> tuple[Value, int] | None:
    if value.op is None or value.op.name != name or value.operands[0].dtype != INDEX:
        return None
    known = ops.constant_of(value.operands[1])
    return None if known is None else (value.operands[0], int(known))


class IndexChecks:
    def __init__(self, body: Block) -> None:
        self.wrapped: dict[tuple[Value, int], Value] = {}
        for node in value_graph(body).nodes:
            if node.op.name == "where":
                is_negative, moved, index = node.inputs
                found = _with_constant(moved, "add")
                if found and found[0] is index and _with_constant(is_negative, "less") == (index, 0):
                    self.wrapped[found] = node.output

    def of(self, first: Statement, second: Statement) -> CheckedIndex | None:
        """The index that these two statements check, if they do."""
        if not (isinstance(first, Assert) and isinstance(second, Assert) and first.guards and second.guards):
            return None
        upper = _with_constant(first.ok, "less")
        if upper not in self.wrapped or upper[1] <= 0:
            return None
        if _with_constant(second.ok, "greater_equal") != (upper[0], -upper[1]):
            return None
        return CheckedIndex(upper[0], first.ok.operands[1], self.wrapped[upper])
