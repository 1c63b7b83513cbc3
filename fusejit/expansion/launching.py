"""From a traced nest to its routine.

On a GPU, the large sums, products and scans of a step that the host launches become ordinary kernels.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fusejit import ops
from fusejit.expansion.arrays import Expansion
from fusejit.expansion.windows import RAGGED, Window
from fusejit.ir import Graph, Node, Source, Value, rewrite
from fusejit.ir.graph import nodes_behind
from fusejit.nests.phases import LARGEST_SERIAL_ARRAY, host_loops
from fusejit.nests.routine import Routine
from fusejit.nests.statements import Block, For, GraphCall, Statement, Variable
from fusejit.nests.tidy import tidied
from fusejit.ops.cumulative import Cumulative
from fusejit.ops.matmul import Matmul


def expand(
    body: Block, kept: tuple[Variable, ...], launches: bool, state: tuple[Value, Window] | None = None
) -> tuple[Routine, list[Value]]:
    """The routine and its inputs. `state` is a generator's, before the nest and after it."""

    def finished(expansion: Expansion) -> tuple[Routine, list[Value]]:
        inputs, generator = dict(expansion.inputs), None
        if state is not None:
            inputs[state[0]] = Window.fresh(state[0].shape, state[0].dtype)
            generator = inputs[state[0]].variable, state[1].variable
        given = tuple(window.variable for window in inputs.values())
        return tidied(Routine(given, kept, expansion.block, generator), keep_rules=True), list(inputs)

    routine, inputs = finished(Expansion(body, kept))
    # Only scalars show whether a loop's steps are independent, and so for threads.
    if launches and (launched := {loop.source for loop in host_loops(routine)}):
        return finished(LaunchingExpansion(body, kept, launched))
    return routine, inputs


class LaunchingExpansion(Expansion):
    """The host makes the steps of the loops at the `launched` lines."""

    def __init__(self, body: Block, kept: Sequence[Variable], launched: Collection[Source | None]) -> None:
        self.launched, self.is_in_thread = launched, False
        super().__init__(body, kept)

    def add_statement(self, statement: Statement) -> None:
        before = self.is_in_thread
        self.is_in_thread |= isinstance(statement, For) and statement.source not in self.launched
        super().add_statement(statement)
        self.is_in_thread = before

    def add_node(self, node: Node) -> None:
        op, sizes = node.op, [x.size for x in (*node.inputs, *node.outputs)]
        work = sizes[1] if isinstance(op, ops.Scatter) else max(sizes)
        is_fixed = all(x.size and RAGGED not in x.shape for x in node.inputs)
        needs_order = isinstance(op, ops.Reduce | Matmul | Cumulative | ops.Scatter)
        if needs_order and is_fixed and work > LARGEST_SERIAL_ARRAY and not self.is_in_thread:
            self.add_call(node)
        else:
            super().add_node(node)

    def add_call(self, node: Node) -> None:
        given = list(dict.fromkeys(leaf for x in node.inputs for leaf in self.sources_of(x)))
        inputs = [self.own_input(x) or self.stored(x) for x in given]
        output = Window.fresh(node.output.shape, node.output.dtype)
        graph = rewrite(Graph(given, node.outputs))
        self.block.append(GraphCall(graph, tuple(x.variable for x in inputs), (output.variable,)))
        self.in_place.pop(node.output, None)
        self.hold(node.output, output)

    def own_input(self, x: Value) -> Window | None:
        whole = self.whole_input(x)
        return whole if isinstance(held := self.held.get(x), Window) and whole == held else None

    def sources_of(self, x: Value) -> list[Value]:
        """What the kernel reads for `x`. It computes `x` itself, unless that takes more copying."""

        def is_source(value: Value) -> bool:
            return value in self.held or isinstance(value.op, ops.Table)

        def is_part(value: Value) -> bool:
            held = self.held.get(value)
            return isinstance(held, Window) and held[1:] != Window.fresh(value.shape, value.dtype)[1:]

        read = dict.fromkeys([x, *[y for node in nodes_behind([x], is_source) for y in node.inputs]])
        sources = list(filter(is_source, read))
        return sources if sum(y.size for y in sources if is_part(y)) <= x.size else [x]
