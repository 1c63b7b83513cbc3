"""The correctly rounded sum of `math.fsum`."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.ir import Array, Cotangent, Namespace, Node, Terms, Type, Value
from fusejit.ops.library import Stacked
from fusejit.ops.views import broadcast, reshape


class SumStatus(enum.IntEnum):
    FINE = 0
    OVERFLOW = 1
    OPPOSITE_INFINITIES = 2


@dataclass(frozen=True)
class ExactSum(Stacked):
    """Along the last axis: the totals, and a `SumStatus` for each."""

    @property
    def name(self) -> str:
        return "fsum"

    def item_axes(self, node: Node, value: Value) -> Sequence[int]:
        return range(node.inputs[0].ndim - 1, value.ndim)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        (x,) = inputs
        return [(x.shape[:-1], x.dtype), (x.shape[:-1], np.dtype(np.int8))]

    def evaluate(self, xp: Namespace, *arrays: Array) -> tuple[Array, Array]:
        x = arrays[0] if xp is np else xp.asnumpy(arrays[0])
        totals, statuses = np.full(x.shape[:-1], np.nan), np.zeros(x.shape[:-1], np.int8)
        for row in np.ndindex(totals.shape):
            try:
                totals[row] = math.fsum(x[row].data)
            except OverflowError:
                statuses[row] = SumStatus.OVERFLOW
            except ValueError:
                statuses[row] = SumStatus.OPPOSITE_INFINITIES
        return xp.asarray(totals), xp.asarray(statuses)

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        g, shape = cotangents[0], node.inputs[0].shape
        return [g and g.moved(lambda part: broadcast(reshape(part, (*part.shape, 1)), shape))]
