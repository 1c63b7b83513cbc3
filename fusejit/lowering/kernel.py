"""The loop IR.

A kernel runs over rows (its parallel axes) and, for each row, sweeps the swept axes as often as its
reductions depend on one another. Its code is one straight list; which loop an instruction belongs in
follows from the axes that it depends on. Sizes, strides and constants are launch arguments, so a `Kernel`
is the key of its machine code.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, NamedTuple, TypeAlias

from fusejit.forks import cached_property
from fusejit.ir import DType


class Param(NamedTuple):
    """The launch's size at this position. The first ones are the extents of the axes."""

    position: int


Size: TypeAlias = int | Param


class Linear(NamedTuple):
    """`base + shift + sum(instruction * size)`. Neighbouring accesses share a base."""

    base: Param | None
    shift: int
    terms: tuple[tuple[int, Size], ...]

    def stride(self, instruction: int | None) -> Size:
        return next((size for term, size in self.terms if term == instruction), 0)


class Code(Enum):
    """What an instruction does, and what its `detail` is."""

    AXIS = auto()  # a loop variable; the axes are the first instructions
    LITERAL = auto()  # the number's bytes
    CONSTANT = auto()  # position among the launch's constants
    INDEX = auto()  # none: the value of `linear`
    QUOTIENT = auto()  # the divisor of `linear`, which is not negative
    WITHIN = auto()  # (extent, interior): 0 <= linear < extent; `interior` is its value there, if fixed
    LOAD = auto()  # the buffer, read at `linear` where all the arguments hold, and zero elsewhere
    CALL = auto()  # the elementwise function's name
    POWER = auto()  # the exponent
    CAST = auto()
    BITCAST = auto()
    REDUCE = auto()  # the ufunc's name; folds its argument over the swept axes
    CARRY = auto()  # whether it varies between rows; starts as its argument, see `Kernel.steps`
    FINAL = auto()  # its argument, a carry, after the last step


class Instruction(NamedTuple):
    code: Code
    dtype: DType
    args: tuple[int, ...] = ()
    detail: Any = None
    linear: Linear | None = None

    @property
    def reads(self) -> tuple[int, ...]:
        return self.args + tuple(term for term, _ in self.linear.terms) if self.linear else self.args


class Store(NamedTuple):
    """`mode` is "set", "add" or "maximum", or "across": add to this block of rows' own copy of the buffer."""

    buffer: int
    address: Linear
    value: int
    mode: str = "set"
    mask: int | None = None

    @property
    def reads(self) -> tuple[int, ...]:
        masks = () if self.mask is None else (self.mask,)
        return (self.value, *masks, *(term for term, _ in self.address.terms))


class Buffer(NamedTuple):
    """A complex array is a buffer of its parts. A host scalar is one element that is not on the device."""

    dtype: DType
    written: bool
    host_scalar: bool


@dataclass(frozen=True)
class Kernel:
    buffers: tuple[Buffer, ...]
    constants: tuple[DType, ...]
    size_count: int
    parallel: int  # how many axes; the swept ones follow
    swept: int
    vector: int | None  # the axis that lanes run along: the last parallel or the last swept one
    code: tuple[Instruction, ...]
    stores: tuple[Store, ...]
    # The part of the vector axis in which each WITHIN with a fixed value has it.
    interior: tuple[Param, Param] | None = None
    # A recurrence sweeps one axis in order. Each step gives every carry its next value: (carry, next).
    steps: tuple[tuple[int, int], ...] = ()
    running: int | None = None  # a carry, the same in all rows, that ends the recurrence when it is false
    scatters: bool = False  # two elements may write to one address
    rows_meet: bool = False  # and may do so even if they differ along another axis than the vector's
    fastmath: bool = False

    @property
    def rank(self) -> int:
        return self.parallel + self.swept

    @property
    def row_axes(self) -> int:
        """As a bit set, like `dependence`."""
        return (1 << self.parallel) - 1

    @property
    def swept_axes(self) -> int:
        return (1 << self.rank) - 1 - self.row_axes

    @property
    def vector_axes(self) -> int:
        return 0 if self.vector is None else 1 << self.vector

    @property
    def lanes_in_row(self) -> bool:
        return bool(self.vector_axes & self.swept_axes)

    @cached_property
    def dependence(self) -> list[int]:
        """For each instruction, the set of axes that it varies along."""
        sets: list[int] = []
        for number, instruction in enumerate(self.code):
            axes = 1 << number if instruction.code is Code.AXIS else 0
            for other in instruction.reads:
                axes |= sets[other]
            if instruction.code is Code.REDUCE:
                axes = self.row_axes
            elif instruction.code is Code.CARRY:
                axes = self.swept_axes | (self.row_axes if instruction.detail else 0)
            elif instruction.code is Code.FINAL:
                axes &= self.row_axes
            sets.append(axes)
        return sets

    @cached_property
    def stage(self) -> list[int]:
        """For each instruction, how many sweeps must finish before it can run."""
        stages: list[int] = []
        for instruction in self.code:
            latest = max([stages[other] for other in instruction.reads], default=0)
            stages.append(latest + (instruction.code in (Code.REDUCE, Code.FINAL)))
        return stages

    @cached_property
    def sweeps(self) -> list[Sweep]:
        count = max([*self.stage, *[self.stage_of(store) + 1 for store in self.swept_stores]], default=0)
        return [
            Sweep(
                [k for k, i in enumerate(self.code) if i.code is Code.REDUCE and self.stage[k] == number + 1],
                [store for store in self.swept_stores if self.stage_of(store) == number],
            )
            for number in range(count)
        ]

    @cached_property
    def swept_stores(self) -> list[Store]:
        return [store for store in self.stores if self.axes_of(store.reads) & self.swept_axes]

    @cached_property
    def row_stores(self) -> list[Store]:
        return [store for store in self.stores if not self.axes_of(store.reads) & self.swept_axes]

    @cached_property
    def reductions(self) -> list[int]:
        return [reduction for sweep in self.sweeps for reduction in sweep.reductions]

    @property
    def sums_across(self) -> bool:
        return any(store.mode == "across" for store in self.stores)

    def stage_of(self, store: Store) -> int:
        return max(self.stage[number] for number in store.reads)

    def axes_of(self, numbers: Iterable[int]) -> int:
        axes = 0
        for number in numbers:
            axes |= self.dependence[number]
        return axes

    def sweep_reads(self, sweep: Sweep) -> list[int]:
        """The values that one step of a sweep has to compute."""
        folded = [self.code[reduction].args[0] for reduction in sweep.reductions]
        return (
            folded + [number for store in sweep.stores for number in store.reads] + [n for _, n in self.steps]
        )

    def cone(self, wanted: Iterable[int], known: Container[int] = ()) -> list[int]:
        """The instructions that `wanted` need, in order, back to known values and the results of loops."""
        found: set[int] = set()
        pending = list(wanted)
        while pending:
            number = pending.pop()
            if number not in found and number not in known:
                found.add(number)
                if self.code[number].code not in (Code.REDUCE, Code.CARRY, Code.FINAL):
                    pending.extend(self.code[number].reads)
        return sorted(found)

    @cached_property
    def must_repeat(self) -> set[int]:
        """Values that fastmath leaves alone: a maximum's gradient finds its winner by computing it again."""
        compared = [i for i in self.code if i.code in (Code.CALL, Code.REDUCE) and i.detail in COMPARED]
        return set(self.cone(arg for instruction in compared for arg in instruction.args))


COMPARED = ("equal", "maximum", "minimum", "fmax", "fmin")


class Sweep(NamedTuple):
    reductions: list[int]
    stores: list[Store]


@dataclass(frozen=True)
class Launch:
    """A kernel with the numbers of one call."""

    kernel: Kernel
    sizes: tuple[int, ...]
    constants: tuple[Any, ...]
    cost: int  # of one element, in the op table's units
    reach: int  # no index that it computes is larger

    def size(self, size: Size | None) -> int:
        return self.sizes[size.position] if isinstance(size, Param) else size or 0

    @property
    def rows(self) -> int:
        return math.prod(self.sizes[: self.kernel.parallel])

    @property
    def row_length(self) -> int:
        return math.prod(self.sizes[self.kernel.parallel : self.kernel.rank])
