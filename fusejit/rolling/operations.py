"""A nest, with the operations that only its own stand-ins have."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from fusejit import ops
from fusejit.ir import Array, Value, mark
from fusejit.ir.graph import nodes_behind
from fusejit.rolling import mixed, ragged_functions, ragged_makers, wide_integers
from fusejit.rolling.builder import NestBuilder, Windowed
from fusejit.tracing.host import Request
from fusejit.tracing.lenses import Lens, Picked
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import Trace
from fusejit.tracing.tracer import Tracer

HARMLESS = (ops.Pointwise, ops.View, ops.Reduce, ops.Const, ops.Table, ops.Iota)  # even where a check fails


class TracedNest(NestBuilder):
    def __init__(self, trace: Trace) -> None:
        super().__init__(trace)
        self.since, self.stretch.decide = mark(), self.invariant
        self.unchanging: set[Storage] = set()  # a step has relied on that

    def invariant(self, value: Value) -> Array | None:
        """An integer that Python needs, such as a mask's count, if it comes from what no step writes to."""
        is_leaf: Callable[[Value], bool] = lambda x: x in self.sources or x.serial < self.since
        nodes = nodes_behind([value], is_leaf)
        leaves = {x for x in (value, *[x for node in nodes for x in node.inputs]) if is_leaf(x) or not x.node}
        reads = {x: self.sources.get(x) for x in leaves if x.serial > self.since}
        if value.dtype.kind not in "biu" or not reads or not all(isinstance(x.op, HARMLESS) for x in nodes):
            return None
        outside = {}
        for read, source in reads.items():
            if source is None or not self._is_untouched(*source):
                return None
            outside[read] = functools.reduce(lambda whole, lens: lens.read(whole), source[1], source[0].value)
        for node in nodes:
            outside.update(zip(node.outputs, node.on([outside.get(x, x) for x in node.inputs]), strict=True))
        self.unchanging.update(source[0] for source in reads.values() if source)
        return self.trace.force(outside[value])

    def _is_untouched(self, storage: Storage, lenses: Sequence[Lens]) -> bool:
        is_fixed = not any(isinstance(lens, Picked | Windowed) for lens in lenses)
        return is_fixed and storage.born < self.since and storage not in self.last_write

    def on_integers(
        self, ufunc: np.ufunc, operands: Sequence[object], checked: Callable[[Sequence[object]], Tracer]
    ) -> Tracer:
        return wide_integers.compute(self, ufunc, operands, checked)

    def for_each_type(self, function: Callable[..., object], *args: object) -> object:
        return mixed.for_each_type(function, *args)

    def make_array(self, request: Request) -> object:
        return ragged_makers.made(self, request)

    def intercept(self, request: Request) -> object:
        result = mixed.intercept(self, request)
        result = self.make_array(request) if result is NotImplemented else result
        return ragged_functions.intercept(self, request) if result is NotImplemented else result
