"""What the runtime asks of a back end."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from fusejit.ir import Array, DType, Graph, Host, Shape, Type
from fusejit.lowering.kernel import Launch
from fusejit.lowering.product import ProductLaunch
from fusejit.nests.nest import LoopNest

Function: TypeAlias = Callable[..., Sequence[Array]]


class Scheduled(ABC):
    """A launch fitted to a device. Only `load` compiles for it, or needs it to exist."""

    # Bytes of scratch memory to pass after the buffers, if not zero.
    workspace_bytes: int
    # How many copies of its buffer a sum across rows writes.
    row_blocks: int

    @abstractmethod
    def load(self, cause: str) -> Callable[..., None]:
        """A function of the kernel's buffers."""

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def source(self) -> str: ...

    @abstractmethod
    def assembly(self) -> str: ...


SCRATCH = -1


class ChainOperand(NamedTuple):
    """Where in a chain's buffers, or in its scratch memory, an operand lies. The numbers are bytes."""

    buffer: int
    offset: int = 0
    block_stride: int = 0
    task_stride: int = 0


class ChainLink(NamedTuple):
    load: Callable[[], Callable[..., None]]
    slots: Sequence[ChainOperand]
    clock: Array | None


class RunningTotal(NamedTuple):
    """Each task has `nbytes` of the buffer, and first fills them with `start`."""

    buffer: int
    nbytes: int
    start: bytes


class Chain(NamedTuple):
    """Launches that are made in turn for each block. The last list of `links` is for the last block."""

    links: Sequence[Sequence[ChainLink]]
    scratch_bytes: int
    blocks: int = 1
    tasks: int = 1
    totals: Sequence[RunningTotal] = ()


class NestHost(Host, Protocol):
    def chain(self, graph: Graph) -> Chain | None:
        """The graph as launches on its inputs and then its outputs, if it needs no Python."""


class Device(ABC):
    # Whether one thread going through the elements in turn is quick, as an assignment can use.
    works_in_order = False

    @property
    def xp(self) -> Any:
        return np

    @abstractmethod
    def schedule(self, launch: Launch) -> Scheduled: ...

    @abstractmethod
    def schedule_nest(
        self, op: LoopNest, host: NestHost, fastmath: bool, spare: Mapping[int, Type]
    ) -> Scheduled:
        """What it loads takes the op's inputs and gives its outputs. It may overwrite the `spare` inputs."""

    @abstractmethod
    def allocator(self, nbytes: int) -> Callable[[Shape, DType], Array]:
        """The `empty` to use for an array of this size."""

    def copy(self, target: Array, source: Array) -> None:
        target[...] = source

    def upload(self, scalar: Array) -> Array:
        """A host scalar as a 0-d array of the device."""
        return scalar

    def load(self, build: Callable[[], Function]) -> Function:
        """Build a program's function, with whatever the device does around it."""
        return build()

    def repeat(self, launches: Callable[[], None], times: int) -> None:
        """`launches` allocates nothing, waits for nothing, and does the same each time."""
        for _ in range(times):
            launches()

    def wait(self) -> None:
        """Until all that was launched has run."""
        if self.xp is not np:
            self.xp.cuda.get_current_stream().synchronize()


class ChainingDevice(Device):
    """One that can make many launches from one."""

    @abstractmethod
    def load_chain(self, chain: Chain) -> Callable[..., None]:
        """A function of the chain's buffers."""


class MultiplyingDevice(ChainingDevice):
    """One that has its own products, and makes a chain's launches for each block of a large array."""

    @abstractmethod
    def schedule_product(self, launch: ProductLaunch) -> Scheduled: ...
