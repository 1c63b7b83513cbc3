"""What a call does on the host, as data: steps over numbered slots."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from fusejit import ops
from fusejit.compiler.clocks import timed_programs
from fusejit.compiler.program import Options, Program, Strides, prepare
from fusejit.forks import cached_property
from fusejit.ir import Array, Graph, Source
from fusejit.ir.graph import nested_nodes
from fusejit.lru import RecentlyUsed
from fusejit.passes.simplify import simplify
from fusejit.tree import Structure

_programs: RecentlyUsed[Program] = RecentlyUsed(256, 128 << 20, lambda program: program.nbytes)


@dataclass(frozen=True)
class Constant:
    """Two traces hold the same constant if the keys are equal."""

    value: object = field(compare=False)
    key: Hashable


def constant(value: object) -> Constant:
    # 1, 1.0 and True are equal, and so are 0.0 and -0.0, while NaN is not even equal to itself.
    return Constant(value, (type(value), repr(value) if hasattr(value, "imag") else value))


def as_scalar(array: Array) -> object:
    return array[()]


# From what a plan has computed to the call's result, by way of the writes to the function's surroundings.
Deliver: TypeAlias = Callable[[Any], object]
# Given a call's inputs: the outside data to fetch, or None if anything that the function read has changed.
Holds: TypeAlias = Callable[[Sequence[object]], Sequence[object] | None]
Argument: TypeAlias = int | Constant  # a slot's number, or a constant


class Segment:
    """The part of a trace between two guards, which runs as one program."""

    def __init__(
        self, graph: Graph, strides: Sequence[Strides], options: Options, overwrite: Mapping[int, int]
    ) -> None:
        self.graph = graph
        self.strides = tuple(strides)
        self.options = options
        self.overwrite = dict(overwrite)

    @property
    def _setting(self) -> Hashable:
        return self.strides, self.options, tuple(self.overwrite.items())

    @cached_property
    def table_bytes(self) -> int:
        tables = [node.op for node in nested_nodes(self.graph.nodes) if isinstance(node.op, ops.Table)]
        return sum(table.array.nbytes for table in tables)

    @cached_property
    def has_effects(self) -> bool:
        return any(node.op.has_effects for node in self.graph.nodes)

    @cached_property
    def program(self) -> Program:
        if (timed := timed_programs.get()) is not None:
            timed.append(program := prepare(self.graph, self.strides, self.options, self.overwrite))
            return program
        return _programs.get(
            (self.graph.fingerprint, self._setting),
            lambda: prepare(self.graph, self.strides, self.options, self.overwrite or None),
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Segment) or self._setting != other._setting:
            return False
        # Custom gradient rules are new objects in every trace; simplifying drops them.
        return self.graph == other.graph or simplify(self.graph) == simplify(other.graph)


@dataclass(frozen=True)
class Call:
    result: int
    function: Callable[..., object]
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class HostCall(Call):
    """A function of the user's choosing, on real values. An effect goes through the call's journal."""

    name: str
    source: Source | None
    is_effect: bool


@dataclass(frozen=True)
class Fetch:
    """Outside data, which the guards have read again."""

    result: int
    position: int = field(compare=False)


@dataclass(frozen=True)
class Run:
    results: tuple[int, ...]
    segment: Segment
    arguments: tuple[Argument, ...]


@dataclass(frozen=True)
class Expect:
    """A guard: the steps after it are right only if the slot equals `outcome`."""

    slot: int
    outcome: object


@dataclass(frozen=True)
class Admit(Expect):
    """A guard on an input, whose outcome is its `signature.describe`."""


@dataclass(frozen=True)
class Commit:
    """Every guard has passed. The steps after this one may change the caller's arrays."""


@dataclass(frozen=True)
class Return:
    """`deliver` replays writes to the function's surroundings, and gives the final result."""

    structure: Structure
    arguments: tuple[Argument, ...]
    deliver: Deliver | None = field(compare=False)


Step: TypeAlias = Call | Fetch | Run | Expect | Commit | Return
