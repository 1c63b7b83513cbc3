"""Planning for a GPU, where a library call costs a trip through memory and an order costs its threads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from fusejit import ops
from fusejit.backends.device import Chain, ChainingDevice, ChainOperand
from fusejit.compiler.chaining import ChainLimits, chained, linked
from fusejit.compiler.planner import Planner
from fusejit.compiler.script import Allocation, LaunchLine, Script
from fusejit.fusion.complex_parts import in_real_parts
from fusejit.fusion.pair_sums import fused_by_rows
from fusejit.fusion.products import scale_products
from fusejit.fusion.running_totals import with_block_sums
from fusejit.ir import Graph, Node
from fusejit.ir.affine import row_major_strides
from fusejit.ops.cumulative import Cumulative
from fusejit.passes.simplify import simplify

LONGEST_IN_ORDER = 4096  # steps that one thread takes
CHAINS = ChainLimits(most_bytes=64 << 20, line_bytes=128)


class GpuPlanner(Planner):
    def fused(self, graph: Graph) -> Graph:
        graph = in_real_parts(graph, for_numpy=self.host.oracle is np)
        return fused_by_rows(with_block_sums(graph, self.runs_in_order), super().fused)

    def plan(
        self, graph: Graph, strides: Sequence[tuple[int, ...] | None], overwrite: Mapping[int, int]
    ) -> Script:
        script = super().plan(graph, strides, overwrite)
        if isinstance(self.device, ChainingDevice) and not self.is_timed:
            script.lines = list(chained(script.lines, set(script.results), self.device.load_chain, CHAINS))
        return script

    def whole_chain(self, graph: Graph) -> Chain | None:
        strides = [row_major_strides(x.shape) for x in graph.inputs]
        script = super().plan(self.fused(scale_products(simplify(graph))), strides, {})
        if script.constants or not all(isinstance(line, LaunchLine | Allocation) for line in script.lines):
            return None
        names = [*script.parameters, *script.results]
        inside = [line for line in script.lines if not (isinstance(line, Allocation) and line.name in names)]
        links, scratch_bytes = linked(inside, lambda name: ChainOperand(names.index(name)), CHAINS.line_bytes)
        return Chain([links], scratch_bytes)

    def runs_in_order(self, node: Node) -> bool:
        """NumPy's arrays get NumPy's rounding where that is quick, and no product leaves the range early."""
        if not (isinstance(op := node.op, Cumulative) and super().runs_in_order(node)):
            return False
        (x,) = node.inputs
        has_order = op.kind == "multiply" or (
            op.kind == "add" and ops.is_float(x.dtype) and self.host.oracle is np
        )
        return has_order and x.shape[op.axis] <= LONGEST_IN_ORDER
