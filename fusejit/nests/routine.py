"""A whole nest as a function of arrays."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass

from fusejit import ops
from fusejit.forks import cached_property
from fusejit.ir import Graph, Value
from fusejit.ir.graph import nodes_behind
from fusejit.nests.statements import (
    Assert,
    Assign,
    Block,
    Draw,
    For,
    GraphCall,
    Load,
    Pop,
    Push,
    Statement,
    Swap,
    Tape,
    Variable,
    value_graph,
    walk,
)


@dataclass(frozen=True, eq=False)
class Routine:
    """It never writes to an input, and never swaps an input or an output."""

    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    body: Block
    generator: tuple[Variable, Variable] | None = None  # the input and the output that hold its state

    @cached_property
    def fingerprint(self) -> Hashable:
        """Equal for two routines exactly when they do the same in the same way."""
        graph = value_graph(self.body)
        numbers: dict[object, int] = {value: k for k, value in enumerate(graph.outputs)}
        numbers |= {value: -k - 1 for k, value in enumerate(graph.inputs)}

        def plain(part: object) -> Hashable:
            if isinstance(part, list | tuple):
                return tuple(map(plain, part))
            if isinstance(part, Statement):
                return type(part).__name__, plain(
                    [each for name, each in vars(part).items() if name != "source"]
                )
            if isinstance(part, Variable):
                return numbers.setdefault(part, len(numbers)), part.dtype, part.size
            return numbers.setdefault(part, len(numbers)) if isinstance(part, Value | Tape) else part

        return _in_order_of_use(graph), plain([self.inputs, self.outputs, self.generator, self.body])

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Routine) and self.fingerprint == other.fingerprint)

    def __hash__(self) -> int:
        return hash((len(self.inputs), len(self.outputs), len(self.body)))

    def with_body(self, body: Block) -> Routine:
        return dataclasses.replace(self, body=body)

    def in_place(self, may_become: Callable[[int, int], bool]) -> tuple[Routine, dict[int, int]]:
        """Without the copies that fill an output from an input that may become it. Also those pairs."""
        users, taken, body = Places(self.body).users, dict[int, int](), []
        for each in self.body:
            match each:
                case For(index, count, [Load(x, source, at) as load, Assign(target, to, y) as store]) if (
                    index is at is to
                    and x is y
                    and ops.constant_of(count) == source.size == target.size
                    and users[source] == [load]
                    and users[target][0] is store
                    and target in self.outputs
                    and source in self.inputs
                    and may_become(self.inputs.index(source), self.outputs.index(target))
                ):
                    taken[self.outputs.index(target)] = self.inputs.index(source)
                case _:
                    body.append(each)
        return self.with_body(body), taken

    def without_dead_code(self) -> Routine:
        statements = list(walk(self.body))
        parents = {inner: each for each in statements for block in each.blocks for inner in block}
        makers = {value: each for each in statements for value in each.results}
        writers: dict[Variable | Tape, list[Statement]] = {}
        for each in statements:
            for written in each.writes:
                writers.setdefault(written, []).append(each)
        pending: list[Statement] = [each for each in statements if isinstance(each, Assert | Draw)]
        pending += [each for each in statements if isinstance(each, GraphCall) and each.is_effect]
        pending += [each for output in self.outputs for each in writers.pop(output, ())]
        live: set[Statement] = set()
        seen: set[Value] = set()
        while pending:
            if (each := pending.pop()) not in live:
                live.add(each)
                pending += [makers[leaf] for leaf in _new_leaves(each.operands, seen)]
                pending += [writer for read in each.reads for writer in writers.pop(read, ())]
                pending += [parents[each]] if each in parents else []

        def kept(block: Block) -> Block:
            return [each.around(*map(kept, each.blocks)) for each in block if each in live]

        return self.with_body(kept(self.body))


def _in_order_of_use(graph: Graph) -> Hashable:
    """Unlike the graph's own fingerprint, this does not depend on when shared constants were made."""
    numbers: dict[object, Hashable] = {value: k for k, value in enumerate(graph.inputs)}
    steps: list[Hashable] = []
    for node in graph.nodes:
        if node.inputs:
            steps.append((node.op, *[numbers[x] for x in node.inputs]))
        numbers |= {y: (len(steps), k) if node.inputs else node.op for k, y in enumerate(node.outputs)}
    return tuple(x.dtype for x in graph.inputs), tuple(steps), tuple(numbers[y] for y in graph.outputs)


def _new_leaves(values: Sequence[Value], seen: set[Value]) -> Iterator[Value]:
    pending = list(values)
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += value.operands
            if value.node is None:
                yield value


def leaves_of(values: Sequence[Value]) -> list[Value]:
    """The results of statements that these are computed from."""
    return list(_new_leaves(values, set()))


def varying(body: Block, sources: Sequence[Variable]) -> set[Variable | Tape | Value]:
    """The memory and the values that vary smoothly with `sources`."""
    active: set[Variable | Tape | Value] = set(sources)
    statements = [
        each for each in walk(body) if isinstance(each, Load | Assign | Push | Pop | Swap | GraphCall)
    ]
    nodes, count = value_graph(body).nodes, -1
    while count != len(active):
        count = len(active)
        for each in statements:
            if not (active.isdisjoint(each.reads) and active.isdisjoint(each.operands)):
                reached = (*each.writes, *each.results)
                active.update(x for x in reached if isinstance(x, Tape) or ops.is_float(x.dtype))
        for node in nodes:
            if node.op.name != "stop_gradient" and not active.isdisjoint(node.inputs):
                active.update(y for y in node.outputs if ops.is_float(y.dtype))
    return active


class Places:
    """Where each statement stands."""

    def __init__(self, body: Block) -> None:
        self.number = {each: k for k, each in enumerate(walk(body))}
        self.parent: dict[Statement, Statement] = {}
        self.block_of: dict[Statement, Block] = {}
        self.maker: dict[Value, Statement] = {}
        self.users: dict[Variable | Tape, list[Statement]] = {}
        self.body = body
        for each in body:
            self.block_of[each] = body
        for each in self.number:
            self.maker |= dict.fromkeys(each.results, each)
            for used in dict.fromkeys([*each.reads, *each.writes]):
                self.users.setdefault(used, []).append(each)
            for block in each.blocks:
                self.parent |= dict.fromkeys(block, each)
                self.block_of |= dict.fromkeys(block, block)

    def ancestors(self, statement: Statement) -> list[Statement]:
        """Outermost first."""
        found = []
        while statement in self.parent:
            statement = self.parent[statement]
            found.append(statement)
        return found[::-1]

    def loops_around(self, statement: Statement) -> list[For]:
        return [each for each in self.ancestors(statement) if isinstance(each, For)]

    def scope(self, variable: Variable) -> Block:
        """The innermost block that holds all uses of the variable."""
        paths = [[self.block_of[x] for x in (*self.ancestors(each), each)] for each in self.users[variable]]
        shared = self.body
        for blocks in zip(*paths, strict=False):
            if any(block is not blocks[0] for block in blocks):
                break
            shared = blocks[0]
        return shared


def substituted(value: Value, names: dict[Value, Value]) -> Value:
    """`value`, computed from what `names` puts in the place of others. It adds its findings to `names`."""
    for node in nodes_behind([value], names.__contains__):
        inputs = [names.get(x, x) for x in node.inputs]
        is_same = all(new is old for new, old in zip(inputs, node.inputs, strict=True))
        for old, new in zip(node.outputs, node.outputs if is_same else node.on(inputs), strict=True):
            names.setdefault(old, new)
    return names.get(value, value)
