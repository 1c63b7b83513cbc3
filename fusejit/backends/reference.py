"""The oracle: a graph evaluated op by op with NumPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fusejit.ir import Array, Graph, Value


class Reference:
    def __init__(self, xp: Any = np) -> None:
        self.xp = self.oracle = xp

    def compile(self, graph: Graph) -> Callable[..., Sequence[Array]]:
        steps = [(node, node.op.bind(self)) for node in graph.nodes]
        last_reader = {value: node for node in graph.nodes for value in node.inputs}
        for value in graph.outputs:
            last_reader.pop(value, None)

        def run(*arrays: Array) -> Sequence[Array]:
            known: dict[Value, Array] = dict(zip(graph.inputs, map(self.xp.asarray, arrays), strict=True))
            with np.errstate(all="ignore"):
                for node, evaluate in steps:
                    results = evaluate(*[known[value] for value in node.inputs])
                    results = results if isinstance(results, tuple | list) else [results]
                    for value, result in zip(node.outputs, results, strict=True):
                        known[value] = self.xp.asarray(result, value.dtype)
                    for value in node.inputs:
                        if last_reader.get(value) is node:
                            known.pop(value, None)
            return tuple(self.xp.array(known[value], order="C") for value in graph.outputs)

        return run
