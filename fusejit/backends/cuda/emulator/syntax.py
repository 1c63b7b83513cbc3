"""What the parser makes of PTX text: types, operands, instructions and the kernel."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

DType = np.dtype[Any]

UNSIGNED: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}

# NumPy has no bfloat16 and no packed pairs, so those are held as raw bits.
TYPES: dict[str, DType] = {
    **{f"{kind}{8 * size}": dtype for kind in "bu" for size, dtype in UNSIGNED.items()},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in UNSIGNED},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": UNSIGNED[2],
    "f16x2": UNSIGNED[4],
    "bf16x2": UNSIGNED[4],
    "f32x2": UNSIGNED[8],
    "pred": np.dtype(bool),
}


@dataclass(eq=False)
class Register:
    name: str
    storage: DType  # bool for a predicate, otherwise the unsigned type of the declared width
    special: bool = False  # %tid.x and the like


@dataclass(eq=False)
class PtxParameter:
    """A `.param`. It has no address, so it is kept in registers, eight bytes to each."""

    name: str
    size: int
    alignment: int

    def __post_init__(self) -> None:
        self.words = [Register(f"{self.name}+{start}", UNSIGNED[8]) for start in range(0, self.size, 8)]


@dataclass(eq=False)
class PtxVariable:
    """A named piece of global, constant, shared or local memory."""

    name: str
    space: str
    size: int | None  # None for dynamic shared memory, which the launch sizes
    alignment: int
    contents: bytes
    address: int = 0


@dataclass(eq=False)
class Label:
    position: int = -1  # of the instruction that follows it; -1 leaves the kernel


@dataclass
class Negated:
    predicate: Register


@dataclass
class Address:
    base: "Operand"
    offset: int


# An int or a NumPy float is a literal, a tuple is `{a, b}` or `a|b`, and None is the sink `_`.
Operand = (
    Register
    | PtxParameter
    | PtxVariable
    | Label
    | Negated
    | Address
    | int
    | np.floating[Any]
    | tuple[Any, ...]
    | None
)


@dataclass
class PtxInstruction:
    opcode: str
    modifiers: list[str]
    operands: list[Operand]
    guard: Register | Negated | None
    text: str


@dataclass
class PtxKernel:
    """An entry point with its calls inlined. Branching to the end of `instructions` exits."""

    architecture: int
    parameters: list[PtxParameter] = field(default_factory=list)
    instructions: list[PtxInstruction] = field(default_factory=list)
    variables: list[PtxVariable] = field(default_factory=list)
    max_threads: int | None = None
    required_block: tuple[int, ...] | None = None
