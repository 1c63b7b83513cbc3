"""SciPy's own densities, for parameters at which a sum of logarithms has few digits left."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fusejit.compile_thread import imported
from fusejit.ir import Array, Namespace, Node, Type, Value
from fusejit.ops.library import Stacked

# Up to here the terms stay near 1e5 or under, which leaves their sum ten digits.
LARGE = 10_000


@dataclass(frozen=True)
class ScipyDensity(Stacked):
    """`(logs, x, *shapes)`: `logs`, with SciPy's values where an argument at `watched` is large.

    The arguments broadcast against `logs`, and have as many axes. It has no gradient.
    """

    distribution: str
    method: str
    watched: tuple[int, ...]

    @property
    def name(self) -> str:
        return f"{self.distribution}.{self.method}"

    def item_axes(self, node: Node, value: Value) -> Sequence[int]:
        return ()

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [(inputs[0].shape, inputs[0].dtype)]

    def evaluate(self, xp: Namespace, *arrays: Array) -> Array:
        large = functools.reduce(xp.logical_or, [arrays[1 + k] > LARGE for k in self.watched])
        if not large.any():
            return arrays[0]
        on_host = [x if xp is np else xp.asnumpy(x) for x in (large, *arrays)]
        large, logs, *arguments = np.broadcast_arrays(*on_host)
        method = getattr(getattr(imported("scipy.stats"), self.distribution), self.method)
        result = logs.copy()
        with np.errstate(all="ignore"):
            values = method(*[x[large] for x in arguments])
            result[large] = values if self.method.startswith("log") else np.log(values)
        return xp.asarray(result)
