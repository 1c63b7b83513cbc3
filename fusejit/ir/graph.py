"""Values, the nodes that make them, the ops that nodes apply, and graphs: each is defined by the others."""

from __future__ import annotations

import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple, Protocol, TypeAlias

import numpy as np

from fusejit.errors import TraceError
from fusejit.forks import cached_property, renewed_lock
from fusejit.ir.arrays import Array, DType, Namespace, Shape
from fusejit.ir.release import LONGEST_RUN, DeferredRelease
from fusejit.ir.source import Source

Type: TypeAlias = tuple[Shape, DType]

serials = itertools.count()

_making_output = renewed_lock()


def _operator(ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Value]:
    def method(self: Value, *other: Any) -> Value:
        return Value.call_ufunc(ufunc, *other, self) if reflected else Value.call_ufunc(ufunc, self, *other)

    return method


class Value:
    """An array that is not computed yet. Without a node it is a placeholder.

    Operators and NumPy's ufuncs build nodes, so gradient rules read as NumPy. `==` stays identity,
    because values are dictionary keys: compare with `np.equal`.
    """

    __slots__ = ("__weakref__", "dtype", "node", "serial", "shape")

    call_ufunc: ClassVar[Callable[..., Value]]  # set by fusejit.ops, which knows promotion

    def __init__(self, shape: Shape, dtype: DType, node: Node | None = None) -> None:
        self.shape = shape
        self.dtype = dtype
        self.node = node
        self.serial = next(serials) if node is None else node.serial

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def op(self) -> Op | None:
        return self.node.op if self.node else None

    @property
    def operands(self) -> tuple[Value, ...]:
        return self.node.inputs if self.node else ()

    def placeholder(self) -> Value:
        return Value(self.shape, self.dtype)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
        return Value.call_ufunc(ufunc, *operands) if method == "__call__" and not options else NotImplemented

    __add__, __radd__ = _operator(np.add), _operator(np.add, True)
    __sub__, __rsub__ = _operator(np.subtract), _operator(np.subtract, True)
    __mul__, __rmul__ = _operator(np.multiply), _operator(np.multiply, True)
    __truediv__, __rtruediv__ = _operator(np.divide), _operator(np.divide, True)
    __pow__, __rpow__ = _operator(np.power), _operator(np.power, True)
    __floordiv__, __mod__ = _operator(np.floor_divide), _operator(np.remainder)
    __and__, __or__, __xor__ = _operator(np.bitwise_and), _operator(np.bitwise_or), _operator(np.bitwise_xor)
    __lt__, __le__ = _operator(np.less), _operator(np.less_equal)
    __gt__, __ge__ = _operator(np.greater), _operator(np.greater_equal)
    __neg__, __abs__, __invert__ = _operator(np.negative), _operator(np.absolute), _operator(np.invert)


class Node:
    """One application of an op. Serial numbers rise with creation, so they are a topological order.

    A value holds its node, which holds its outputs only weakly: a graph is then freed, with its tables, as
    soon as it is dropped. An output that nothing holds is made anew on demand, and nothing can tell.
    """

    # Slots are cleared in this order, so `release` is the last to hold the inputs.
    __slots__ = ("_outputs", "inputs", "op", "release", "run", "serial", "source", "types")

    def __init__(self, op: Op, inputs: Sequence[Value], types: Iterable[Type], source: Source | None) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.types = tuple(types)
        self.source = source
        self.serial = next(serials)
        self._outputs: list[Callable[[], Value | None]] = [_unmade] * len(self.types)
        self.run: int = 0  # how many nodes freeing this one may free, one inside another
        for value in self.inputs:
            if value.node is not None and value.node.run >= self.run:
                self.run = value.node.run + 1
        if self.run >= LONGEST_RUN:
            self.run, self.release = 0, DeferredRelease(self.inputs)

    @property
    def outputs(self) -> tuple[Value, ...]:
        if len(self._outputs) == 1:
            return (self._output(0),)
        return tuple(map(self._output, range(len(self._outputs))))

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def _output(self, position: int) -> Value:
        value = self._outputs[position]()
        if value is None:
            with _making_output:  # threads share cached graphs
                value = self._outputs[position]()
                if value is None:
                    value = Value(*self.types[position], self)
                    self._outputs[position] = weakref.ref(value)
        return value

    def on(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """The same op on other inputs of the same types."""
        return Node(self.op, inputs, self.types, self.source).outputs


def _unmade() -> None:
    return None


class Graph:
    """The nodes between `inputs` and `outputs`. The walk stops at an input, even one that has a node."""

    def __init__(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        self.inputs = tuple(inputs)
        self.outputs = tuple(outputs)

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        boundary = set(self.inputs)
        return nodes_behind(self.outputs, boundary.__contains__)

    @cached_property
    def fingerprint(self) -> Hashable:
        """Equal for two graphs exactly when they apply equal ops in the same way."""
        number = {value: k for k, value in enumerate(self.inputs)}
        fresh = itertools.count(len(self.inputs))
        steps = []
        for node in self.nodes:
            steps.append((node.op, tuple([number[v] for v in node.inputs])))
            for value in node.outputs:
                number.setdefault(value, next(fresh))
        types = tuple((v.shape, v.dtype) for v in self.inputs)
        return types, tuple(steps), tuple(number[v] for v in self.outputs)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Graph) and self.fingerprint == other.fingerprint)

    def __hash__(self) -> int:
        return hash((len(self.inputs), len(self.nodes), len(self.outputs)))


def nodes_behind(values: Iterable[Value], is_boundary: Callable[[Value], bool]) -> tuple[Node, ...]:
    """The nodes that `values` depend on, oldest first."""
    seen: set[Node] = set()
    pending = list(values)
    while pending:
        value = pending.pop()
        node = value.node
        if node is not None and node not in seen and not is_boundary(value):
            seen.add(node)
            pending.extend(node.inputs)
    return tuple(sorted(seen, key=lambda node: node.serial))


def nested_nodes(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        yield node
        for graph in node.op.graphs:
            yield from nested_nodes(graph.nodes)


class Cotangent(NamedTuple):
    """A gradient on its way back.

    Where `selected` is false the loss does not depend on the element at all. Its gradient is then
    zero, whatever `value` holds there, NaN included. `zeroed` says that `value` does hold zero there.
    """

    value: Value
    selected: Value | None = None
    zeroed: bool = True

    @property
    def parts(self) -> list[Value]:
        return [self.value] if self.selected is None else [self.value, self.selected]

    def moved(self, move: Callable[[Value], Value]) -> Cotangent:
        """Rearrange or sum the gradient and its mask alike. A sum of masks is their union."""
        return Cotangent(
            move(self.value), None if self.selected is None else move(self.selected), self.zeroed
        )

    def restricted(self, keep: Value) -> Cotangent:
        return Cotangent(self.value, keep if self.selected is None else self.selected & keep, False)

    def derived(self, result: Value | Cotangent) -> Cotangent:
        """Hand the mask on to what an element-by-element rule made of the value."""
        if isinstance(result, Value):
            return Cotangent(result, self.selected, self.zeroed and result is self.value)
        return result if self.selected is None else result.restricted(self.selected)


class SparseCotangent(NamedTuple):
    """The gradient of an array that was read only in `box`, or else at `indices`, where repeats add up.

    Adding it to a total costs the size of `piece`, not of the array.
    """

    piece: Cotangent
    box: tuple[range, ...] | None = None
    indices: tuple[Value, ...] = ()

    @property
    def parts(self) -> list[Value]:
        return [*self.piece.parts, *self.indices]

    def moved(self, move: Callable[[Value], Value]) -> SparseCotangent:
        return SparseCotangent(self.piece.moved(move), self.box, tuple(map(move, self.indices)))


Term: TypeAlias = Cotangent | SparseCotangent
# For each input of a node: a term of its gradient, a list of them, or None for no contribution.
Terms: TypeAlias = Sequence[Term | list[Term] | None]


class Host(Protocol):
    """What an op that runs between kernels may ask of the back end."""

    @property
    def xp(self) -> Namespace:
        """`numpy` or `cupy`."""

    @property
    def oracle(self) -> Namespace:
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
    def has_effects(self) -> bool:
        return any(node.op.has_effects for graph in self.graphs for node in graph.nodes)

    def infer(self, *inputs: Value) -> Sequence[Type]:
        raise NotImplementedError

    def evaluate(self, xp: Namespace, *arrays: Array) -> Any:
        """The result, or a tuple of them. It may be a view of an input, and writes to none."""
        raise NotImplementedError

    def bind(self, host: Host) -> Callable[..., Any]:
        """`evaluate` for one back end. An op with nested graphs compiles them here."""
        return partial(self.evaluate, host.xp)

    def bind_oracle(self, host: Host) -> Callable[..., Array | Sequence[Array]]:
        """`bind` for an op of one output in which CuPy differs: NumPy computes it for NumPy's arrays."""
        if host.oracle is host.xp:
            return partial(self.evaluate, host.xp)
        return lambda *arrays: host.xp.asarray(self.evaluate(host.oracle, *map(host.xp.asnumpy, arrays)))

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        """What the cotangents of the outputs, of which at least one is given, add to each wanted input's."""
        return self.pullback(node, next(filter(None, cotangents)), wanted)

    def pullback(self, node: Node, g: Cotangent, wanted: Sequence[bool]) -> Terms:
        """`vjp`, for an op with one output."""
        place = f"{node.source}: " if node.source else ""
        raise TraceError(
            f"{place}{self.name} has no gradient rule.\n"
            "Give that call its derivative with fusejit.custom_vjp."
        )

    def simplified(self, *inputs: Value) -> Value | None:
        """A cheaper value with the same bits and the same gradient, if there is one."""
        return None

    def expanded(self, *inputs: Value) -> Sequence[Value] | None:
        """The plain ops to run instead, for an op that matters only to differentiation."""
        return None
