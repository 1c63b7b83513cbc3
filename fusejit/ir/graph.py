"""Values, the nodes that make them, and graphs."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from fusejit.ir.op import Op, Type

Shape: TypeAlias = tuple[int, ...]
DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = Any  # a NumPy or CuPy array

serials = itertools.count()


class Source(NamedTuple):
    """The user's line that an op came from."""

    file: str
    line: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"


class GradientSource(Source):
    """The line whose gradient an op computes. It equals that line, so only reports tell the two apart."""


current_source: ContextVar[Source | None] = ContextVar("current_source", default=None)


@contextmanager
def sourced(source: Source | None) -> Iterator[None]:
    """Attribute the nodes made inside to `source`."""
    token = current_source.set(source)
    try:
        yield
    finally:
        current_source.reset(token)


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
        self.serial = next(serials)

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
    """One application of an op. Serial numbers rise with creation, so they are a topological order."""

    __slots__ = ("inputs", "op", "outputs", "serial", "source")

    def __init__(self, op: Op, inputs: Sequence[Value], types: Iterable[Type], source: Source | None) -> None:
        self.op = op
        self.inputs = tuple(inputs)
        self.source = source
        self.serial = next(serials)
        self.outputs = tuple([Value(shape, dtype, self) for shape, dtype in types])

    @property
    def output(self) -> Value:
        (only,) = self.outputs
        return only

    def on(self, inputs: Sequence[Value]) -> tuple[Value, ...]:
        """The same op on other inputs of the same types."""
        return Node(self.op, inputs, [(v.shape, v.dtype) for v in self.outputs], self.source).outputs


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
