"""The tools with which each instruction is turned, once, into a closure."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .grid import Array
from .syntax import TYPES, UNSIGNED, DType, Negated, Operand, PtxInstruction, PtxVariable, Register
from .threads import Threads

Step = Callable[[Threads], None]
Reader = Callable[[Threads], Array]
BlockWriter = Callable[[Threads, Array], None]
Function = Callable[..., Any]

PREDICATE = TYPES["pred"]
U32 = TYPES["u32"]


class Decoder:
    """Hands out one instruction's modifiers and operands, and notes which have been asked for.

    A modifier that nobody asks for would be silently ignored, so `finish` refuses it.
    """

    def __init__(self, instruction: PtxInstruction) -> None:
        self.instruction = instruction
        self.opcode, self.operands = instruction.opcode, instruction.operands
        self.types = [modifier for modifier in instruction.modifiers if modifier in TYPES]
        self.modifiers = [modifier for modifier in instruction.modifiers if modifier not in TYPES]
        self.reads: set[Register] = set()
        self.writes: set[Register] = set()
        # For an instruction that waits for other threads: says which of those present may go on,
        # given a bit mask for each one's warp of the lanes that have not exited.
        self.ready: Callable[[Threads, Array], Array] | None = None

    @property
    def dtype(self) -> DType:
        if not self.types:
            raise self.unsupported("type")
        return TYPES[self.types[-1]]

    def take(self, *choices: str) -> str | None:
        """Consume and return the first modifier that is among `choices`."""
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def require(self, *choices: str) -> str:
        modifier = self.take(*choices)
        if modifier is None:
            raise self.unsupported("form")
        return modifier

    def finish(self) -> None:
        if self.modifiers:
            raise self.unsupported(f"modifier .{self.modifiers[0]}")

    def unsupported(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"the emulator does not know the {what} of `{self.instruction.text}`")

    def reader(self, operand: Operand, dtype: DType) -> Reader:
        if isinstance(operand, Negated):
            read = self.reader(operand.predicate, dtype)
            return lambda threads: ~read(threads)
        if not isinstance(operand, Register):
            constant = self._constant(operand, dtype)
            return lambda threads: constant
        register = operand
        self.reads.add(register)
        if register.storage.itemsize != dtype.itemsize:  # Narrow values live in wider registers.
            bits = UNSIGNED[dtype.itemsize]
            return lambda threads: threads[register].view(register.storage).astype(bits).view(dtype)

        def read_register(threads: Threads) -> Array:
            value = threads[register]
            return value if value.dtype is dtype else value.view(dtype)

        return read_register

    def writer(self, operand: Operand) -> BlockWriter:
        if operand is None:
            return lambda threads, value: None
        if not isinstance(operand, Register):
            raise self.unsupported("destination")
        self.writes.add(operand)
        size = operand.storage.itemsize

        def write(threads: Threads, value: Array) -> None:
            if value.itemsize != size:  # Signed integers extend their sign, all else gets zeros.
                bits = value if value.dtype.kind == "i" else value.view(UNSIGNED[value.itemsize])
                value = bits.astype(operand.storage)
            threads[operand] = value

        return write

    def compute(self, function: Function, *dtypes: DType) -> Step:
        """Make the step `first operand = function(*other operands)`, which have these types."""
        if len(self.operands) != len(dtypes) + 1:
            raise self.unsupported("operands")
        write = self.writer(self.operands[0])
        readers = [
            self.reader(operand, dtype) for operand, dtype in zip(self.operands[1:], dtypes, strict=True)
        ]
        if len(readers) == 1:
            (a,) = readers
            return lambda threads: write(threads, function(a(threads)))
        if len(readers) == 2:
            a, b = readers
            return lambda threads: write(threads, function(a(threads), b(threads)))
        return lambda threads: write(threads, function(*[read(threads) for read in readers]))

    def _constant(self, operand: Operand, dtype: DType) -> Array:
        if isinstance(operand, PtxVariable):
            operand = operand.address
        if isinstance(operand, np.floating):
            value = np.array([operand])
            return value.astype(dtype) if dtype.kind == "f" else value.view(dtype)
        if not isinstance(operand, int):
            raise self.unsupported("operands")
        if dtype.kind == "b":
            return np.array([operand != 0])
        return np.array([operand % 256**dtype.itemsize], UNSIGNED[dtype.itemsize]).view(dtype)


Rule = Callable[[Decoder], Step]


class Rules(dict[str, Rule]):
    """A table from opcode to the function that decodes it."""

    def decodes(self, *opcodes: str) -> Callable[[Rule], Rule]:
        def register(rule: Rule) -> Rule:
            self.update(dict.fromkeys(opcodes, rule))
            return rule

        return register


def parts(operand: Operand) -> tuple[Operand, ...]:
    """The elements of `{a, b}` or `a|b`, or else the lone operand."""
    return operand if isinstance(operand, tuple) else (operand,)
