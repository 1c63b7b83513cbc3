"""What every op provides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeAlias

from fusejit.errors import TraceError
from fusejit.ir.graph import Array, DType, Graph, Node, Shape, Value

Type: TypeAlias = tuple[Shape, DType]


class Cotangent(NamedTuple):
    """A gradient on its way back.

    Where `selected` is false the loss does not depend on the element at all. Its gradient is then
    zero, whatever `value` holds there, NaN included. `zeroed` says that `value` does hold zero there.
    """

    value: Value
    selected: Value | None = None
    zeroed: bool = True


class Host(Protocol):
    """What an op that runs between kernels may ask of the back end."""

    @property
    def xp(self) -> Any:
        """`numpy` or `cupy`."""

    @property
    def oracle(self) -> Any:
        """The library whose answers the caller expects: `numpy` if its arrays were only copied to a GPU."""

    def compile(self, graph: Graph) -> Callable[..., Sequence[Array]]:
        """A function from C-contiguous arrays to new C-contiguous arrays."""


class Op:
    """A primitive with its parameters. Ops are immutable, and equal ops compute the same thing.

    An op of none of the fusible families is a library call: it runs between kernels, through `bind`.
    """

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def graphs(self) -> Sequence[Graph]:
        """The graphs nested in this op."""
        return ()

    @property
    def read_in_parts(self) -> Sequence[int]:
        """Inputs whose gradients so far `vjp` gets after its cotangents, and adds to in place."""
        return ()

    def infer(self, *inputs: Value) -> Sequence[Type]:
        raise NotImplementedError

    def evaluate(self, xp: Any, *arrays: Array) -> Any:
        """The result, or a tuple of them. It may be a view of an input, and writes to none."""
        raise NotImplementedError

    def bind(self, host: Host) -> Callable[..., Any]:
        """`evaluate` for one back end. An op with nested graphs compiles them here."""
        return partial(self.evaluate, host.xp)

    def vjp(
        self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]
    ) -> Sequence[Cotangent | None]:
        """A cotangent for each wanted input; None for no contribution."""
        place = f"{node.source}: " if node.source else ""
        raise TraceError(
            f"{place}{self.name} has no gradient rule.\n"
            "Wrap its result in fusejit.stop_gradient, or give it a rule with fusejit.custom_vjp."
        )

    def simplified(self, *inputs: Value) -> Value | None:
        """A cheaper value with the same bits and the same gradient, if there is one."""
        return None

    def expanded(self, *inputs: Value) -> Sequence[Value] | None:
        """The plain ops to run instead, for an op that matters only to differentiation."""
        return None
