"""The contents of values that no input decides."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from fusejit import ops
from fusejit.ir import Value
from fusejit.ir.graph import nodes_behind

FOLDED = (
    *(ops.Const, ops.Iota, ops.Table, ops.Pointwise, ops.View),
    *(ops.Update, ops.Gather, ops.Scatter, ops.Reduce),
)


class Constants:
    """Each value is worked out when first asked for, unless it needs an array of over `largest` elements."""

    def __init__(self, largest: float) -> None:
        self.largest = largest
        self.known: dict[Value, NDArray[np.generic] | None] = {}

    def of(self, value: Value) -> NDArray[np.generic] | None:
        for node in nodes_behind([value], self.known.__contains__):
            operands = [array for array in map(self.known.get, node.inputs) if array is not None]
            is_known = isinstance(node.op, FOLDED) and len(operands) == len(node.inputs)
            if is_known and node.output.size <= self.largest:
                with np.errstate(all="ignore"):
                    self.known[node.output] = np.asarray(node.op.evaluate(np, *operands))
            else:
                self.known.update(dict.fromkeys(node.outputs))
        return self.known.get(value)


def unstretched(value: Value) -> Value:
    """What a broadcast repeats, or else the value itself."""
    return value.operands[0] if isinstance(value.op, ops.Broadcast) else value
