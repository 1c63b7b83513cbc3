"""The statements of a loop nest.

What they compute is ordinary graph values without axes. Those are pure, so they have no place of their own:
each is computed where a statement needs it, from the results of earlier statements.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Self, TypeAlias

from fusejit.ir import DType, Graph, Source, Value

Rename: TypeAlias = Callable[[Value], Value]
UNKNOWN_TRIPS = 1000  # what a loop is assumed to run if nothing bounds it


@dataclass(eq=False)
class Variable:
    """Flat memory of a real dtype. One that only a loop's body uses carries nothing from step to step."""

    dtype: DType
    size: int = 1


class Tape:
    """A stack of numbers, which grows as needed."""


class Statement:
    @property
    def operands(self) -> Sequence[Value]:
        return ()

    @property
    def results(self) -> Sequence[Value]:
        return ()

    @property
    def reads(self) -> Sequence[Variable | Tape]:
        return ()

    @property
    def writes(self) -> Sequence[Variable | Tape]:
        return ()

    @property
    def blocks(self) -> Sequence[Block]:
        return ()

    def renamed(self, new: Rename) -> Self:
        """With other operands and results, and the same blocks."""
        return self

    def around(self, *blocks: Block) -> Self:
        return self


Block: TypeAlias = list[Statement]


@dataclass(eq=False)
class Load(Statement):
    result: Value
    variable: Variable
    index: Value

    operands = property(lambda self: (self.index,))
    results = property(lambda self: (self.result,))
    reads = property(lambda self: (self.variable,))

    def renamed(self, new: Rename) -> Self:
        return type(self)(new(self.result), self.variable, new(self.index))


@dataclass(eq=False)
class Assign(Statement):
    variable: Variable
    index: Value
    value: Value

    operands = property(lambda self: (self.index, self.value))
    writes = property(lambda self: (self.variable,))

    def renamed(self, new: Rename) -> Self:
        return type(self)(self.variable, new(self.index), new(self.value))


@dataclass(eq=False)
class Assert(Statement):
    """Unless `ok`, the nest stops with `code` as its status. If it `guards` memory, it stops at once."""

    ok: Value
    code: int
    guards: bool = True

    operands = property(lambda self: (self.ok,))

    def renamed(self, new: Rename) -> Self:
        return type(self)(new(self.ok), self.code, self.guards)


@dataclass(eq=False)
class For(Statement):
    """`index` goes from 0 to `count`, or until a step leaves `stop` true."""

    index: Value
    count: Value
    body: Block
    trips: int = UNKNOWN_TRIPS  # an estimate
    stop: Variable | None = None
    is_unordered: bool = False  # it stands for an operation on arrays, whose steps may come in any order
    source: Source | None = None
    common: tuple[
        Variable, ...
    ] = ()  # if it has any, its steps are known to keep to their own parts of these

    operands = property(lambda self: (self.count,))
    results = property(lambda self: (self.index,))
    reads = property(lambda self: self.common if self.stop is None else (self.stop,))
    blocks = property(lambda self: (self.body,))

    def renamed(self, new: Rename) -> Self:
        return replace(self, index=new(self.index), count=new(self.count))

    def around(self, *blocks: Block) -> Self:
        return replace(self, body=blocks[0])


@dataclass(eq=False)
class If(Statement):
    condition: Value
    then: Block = field(default_factory=list)
    otherwise: Block = field(default_factory=list)

    operands = property(lambda self: (self.condition,))
    blocks = property(lambda self: (self.then, self.otherwise))

    def renamed(self, new: Rename) -> Self:
        return replace(self, condition=new(self.condition))

    def around(self, *blocks: Block) -> Self:
        return type(self)(self.condition, *blocks)


@dataclass(eq=False)
class Push(Statement):
    tape: Tape
    values: tuple[Value, ...]

    operands = property(lambda self: self.values)
    writes = property(lambda self: (self.tape,))

    def renamed(self, new: Rename) -> Self:
        return type(self)(self.tape, tuple(map(new, self.values)))


@dataclass(eq=False)
class Pop(Statement):
    """Takes what one `Push` left, in the same order."""

    tape: Tape
    values: tuple[Value, ...]

    results = property(lambda self: self.values)
    reads = writes = property(lambda self: (self.tape,))

    def renamed(self, new: Rename) -> Self:
        return type(self)(self.tape, tuple(map(new, self.values)))


@dataclass(eq=False)
class Swap(Statement):
    """Two variables of one type exchange their memory."""

    first: Variable
    second: Variable

    reads = writes = property(lambda self: (self.first, self.second))


@dataclass(eq=False)
class GraphCall(Statement):
    """Runs a graph of arrays, such as a large product or a `print`, through Python."""

    graph: Graph
    inputs: tuple[Variable, ...]
    outputs: tuple[Variable, ...]
    is_effect: bool = False

    reads = property(lambda self: self.inputs)
    writes = property(lambda self: self.outputs)


@dataclass(eq=False)
class Draw(Statement):
    """Calls NumPy's C sampler of this name on the nest's generator."""

    result: Value
    sampler: str
    arguments: tuple[Value, ...] = ()

    operands = property(lambda self: self.arguments)
    results = property(lambda self: (self.result,))

    def renamed(self, new: Rename) -> Self:
        return type(self)(new(self.result), self.sampler, tuple(map(new, self.arguments)))


def walk(block: Iterable[Statement]) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


def renamed(block: Block, new: Rename) -> Block:
    return [each.renamed(new).around(*[renamed(inner, new) for inner in each.blocks]) for each in block]


def expanded(block: Block, replace: Callable[[Statement], Iterable[Statement]]) -> Block:
    """With what `replace` makes of each statement, whose own blocks have had their turn."""
    return [
        new
        for each in block
        for new in replace(each.around(*[expanded(inner, replace) for inner in each.blocks]))
    ]


def value_graph(block: Block) -> Graph:
    """All that the statements compute, as a function of their results."""
    statements = list(walk(block))
    operands = dict.fromkeys(value for each in statements for value in each.operands)
    return Graph([value for each in statements for value in each.results], operands)


def with_values_changed(block: Block, change: Callable[[Graph], Graph]) -> Block:
    old = value_graph(block)
    new = change(old)
    names = dict(zip(old.outputs, new.outputs, strict=True)) | dict(zip(old.inputs, new.inputs, strict=True))
    return renamed(block, names.__getitem__)


def is_innermost(loop: For) -> bool:
    return not any(isinstance(each, For) for each in walk(loop.body))


def has_calls(block: Block) -> bool:
    return any(isinstance(each, GraphCall) for each in walk(block))


def has_effects(block: Block) -> bool:
    return any(isinstance(each, GraphCall) and each.is_effect for each in walk(block))
