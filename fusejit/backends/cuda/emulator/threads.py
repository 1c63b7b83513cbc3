"""Threads as the lanes of NumPy arrays.

A register's value is an array with one element for each thread, or with a single element if all
agree. Values are never changed in place, so registers may share an array.
"""

from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import ArrayLike

from fusejit.forks import cached_property

from .grid import WARP, Array, Fault, Grid, coordinates
from .memory import DeviceMemory
from .syntax import UNSIGNED, Register


def _axis(axis: int) -> dict[str, Callable[[Grid, Array], object]]:
    name = "xyz"[axis]
    return {
        f"%tid.{name}": lambda grid, ids: coordinates(ids % grid.stride, grid.block_shape)[axis],
        f"%ctaid.{name}": lambda grid, ids: coordinates(ids // grid.stride, grid.shape)[axis],
        f"%ntid.{name}": lambda grid, ids: [grid.block_shape[axis]],
        f"%nctaid.{name}": lambda grid, ids: [grid.shape[axis]],
    }


_SPECIAL_VALUES: dict[str, Callable[[Grid, Array], object]] = {
    **_axis(0),
    **_axis(1),
    **_axis(2),
    "%dynamic_smem_size": lambda grid, ids: [grid.shared_bytes],
    "%laneid": lambda grid, ids: ids % WARP,
    "%warpid": lambda grid, ids: ids % grid.stride // WARP,
    "%lanemask_lt": lambda grid, ids: (1 << ids % WARP) - 1,
}
SPECIAL_REGISTERS = {name: Register(name, UNSIGNED[4], special=True) for name in _SPECIAL_VALUES}


class Threads(dict[Register, Array]):
    """Threads that run an instruction together, as a mapping from register to value."""

    def __init__(self, ids: Array, memory: DeviceMemory) -> None:
        self.ids = ids  # ascending; see Grid for the numbering
        self.memory = memory

    def __missing__(self, register: Register) -> Array:
        if register.special:
            value = np.array(_SPECIAL_VALUES[register.name](self.memory.grid, self.ids), np.uint32)
        else:
            # Compilers do copy undefined registers about. All ones is NaN, or a wild pointer.
            value = ~np.zeros(1, register.storage)
        self[register] = value
        return value

    @cached_property
    def lanes(self) -> Array:
        """Each thread's position in its warp."""
        return self.ids & (WARP - 1)

    def spread(self, value: Array) -> Array:
        """Give a value one element for each thread."""
        return value if value.size == self.ids.size else value.repeat(self.ids.size)

    def fault(self, cause: str, guilty: ArrayLike = True) -> Fault:
        return self.memory.grid.fault(cause, self.ids, guilty)


class Subset(Threads):
    """Part of a larger group. Registers are gathered when first read, and scattered back on request."""

    def __init__(self, parent: Threads, positions: Array) -> None:
        super().__init__(parent.ids[positions], parent.memory)
        self._parent, self.positions = parent, positions
        self._gathered: dict[Register, Array] = {}

    def __missing__(self, register: Register) -> Array:
        value = self._parent[register]
        self[register] = self._gathered[register] = value if value.size == 1 else value.take(self.positions)
        return self[register]

    def write_back(self, registers: Iterable[Register]) -> None:
        for register in registers:
            value = self[register]
            if value is not self._gathered.get(register):
                merged = np.empty(self._parent.ids.size, register.storage)
                merged[:] = self._parent[register].view(register.storage)
                merged[self.positions] = value.view(register.storage)
                self._parent[register] = merged
