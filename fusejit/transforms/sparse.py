"""`jacobian` and `hessian` with `sparse=True`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence

import numpy as np

from fusejit import ops
from fusejit.ir import Array, Graph, Value, inline
from fusejit.lru import RecentlyUsed
from fusejit.ops.sources import INDEX
from fusejit.ops.views import inverse
from fusejit.passes.forward import nodes_within
from fusejit.passes.simplify import simplify
from fusejit.passes.sparse_jacobians import SparseBlock, deciding_indices, sparse_block
from fusejit.passes.sparsity import Pattern
from fusejit.plans.recording import Slot
from fusejit.plans.steps import Constant
from fusejit.regions.rules import CustomVjp
from fusejit.tracing.conversion import value_of
from fusejit.tracing.guests import Guest
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Tracer, wrap
from fusejit.transforms.differentiation import DifferentiatedLeaf, Function
from fusejit.transforms.jacobians import Jacobian
from fusejit.transforms.paths import through_all_branches

KEPT_PATTERNS = 16


class CompressedRows:
    """A pattern in the types that SciPy would choose, so that a call only has to copy it."""

    def __init__(self, pattern: Pattern) -> None:
        self.shape = pattern.height, pattern.width
        dtype = np.int32 if max(*self.shape, len(pattern.columns)) < 2**31 else np.int64
        self.starts, self.columns = pattern.starts.astype(dtype), pattern.columns.astype(dtype)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CompressedRows)
            and self.shape == other.shape
            and np.array_equal(self.starts, other.starts)
            and np.array_equal(self.columns, other.columns)
        )

    def __hash__(self) -> int:
        return hash(self.shape)


def _csr_array(entries: Array, rows: CompressedRows) -> object:
    from scipy.sparse import csr_array

    on_host = entries if isinstance(entries, np.ndarray) else entries.get()
    return csr_array((on_host, rows.columns.copy(), rows.starts.copy()), shape=rows.shape)


class SparseMatrix(Guest):
    """A `csr_array` inside a trace. It can be returned, made dense, or multiplied by an array."""

    def __init__(self, data: Tracer, pattern: Pattern) -> None:
        from scipy.sparse import csr_array

        super().__init__(active_trace(), csr_array)
        shape = pattern.height, pattern.width
        vars(self).update(data=data, shape=shape, dtype=data.dtype, ndim=2, nnz=data.size, _pattern=pattern)

    def _parts(self) -> Sequence[Tracer]:
        return [self.data]

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        rows = CompressedRows(self._pattern)
        return active_trace().recording.call(_csr_array, parts[0], Constant(rows, rows))

    def toarray(self) -> Tracer:
        places = [ops.table(self._pattern.rows), ops.table(self._pattern.columns)]
        return wrap(ops.scatter("set", ops.const(0, self.dtype, self.shape), places, self.data.value))

    def _apply(self, function: object, args: Sequence[object], kwargs: Mapping[str, object]) -> Tracer:
        others = [arg for arg in args if not isinstance(arg, Guest)]
        if function not in (operator.matmul, np.matmul) or len(others) != 1 or value_of(others[0]).ndim != 1:
            raise self._refusal("this use, other than a product with a vector,")
        vector, kept = value_of(others[0]), int(args[0] is not self)
        if vector.size != self.shape[1 - kept]:
            raise ValueError(
                f"matmul: a sparse matrix of shape {self.shape} does not fit {vector.size} elements"
            )
        places = [ops.cast(ops.table(index), INDEX) for index in (self._pattern.rows, self._pattern.columns)]
        terms = self.data.value * ops.gather(vector, [places[1 - kept]])
        return wrap(ops.scatter_add(ops.const(0, terms.dtype, (self.shape[kept],)), [places[kept]], terms))


class InnerJacobian(Jacobian):
    """Notes whether it is the true gradient of a scalar, whose own Jacobian is symmetric."""

    is_gradient = False

    def matrices(
        self, graph: Graph, arguments: Sequence[Value], targets: Sequence[DifferentiatedLeaf]
    ) -> Sequence[object]:
        has_rule = any(
            isinstance(inner.op, CustomVjp) for node in graph.nodes for inner in nodes_within(node)
        )
        self.is_gradient = [y.size for y in graph.outputs] == [1] and not has_rule
        return super().matrices(graph, arguments, targets)


class SparseJacobian(Jacobian):
    __slots__ = ("_blocks",)

    def __init__(
        self, function: Function, argnums: int | Sequence[int], has_aux: bool, order: int, backend: str | None
    ) -> None:
        super().__init__(function, argnums, has_aux, order, backend)
        self._blocks: RecentlyUsed[SparseBlock] = RecentlyUsed(KEPT_PATTERNS)

    def evaluate(self, function: Function, /, *args: object, **kwargs: object) -> object:
        function = through_all_branches(function, self.positions(len(args)))
        inner = InnerJacobian(function, self.argnums, self.has_aux, 1, self.backend)

        def matrices(
            graph: Graph, arguments: Sequence[Value], targets: Sequence[DifferentiatedLeaf]
        ) -> Sequence[object]:
            return self._sparse_matrices(graph, arguments, targets, inner.is_gradient)

        with active_trace().rolling.suspended():  # only an unrolled loop shows its pattern
            return self.assembled(
                inner.transform(function) if self.order == 2 else function, args, kwargs, matrices
            )

    def _sparse_matrices(
        self,
        graph: Graph,
        arguments: Sequence[Value],
        targets: Sequence[DifferentiatedLeaf],
        is_gradient: bool,
    ) -> Sequence[object]:
        graph, arguments = _in_row_major_order(graph, arguments, targets)
        graph = _with_known_indices(simplify(graph, keep_rules=True), arguments, len(targets))

        def matrix(k: int, position: int) -> SparseMatrix:
            own, is_symmetric = Graph(graph.inputs, [graph.outputs[k]]), is_gradient and k == position
            try:
                block = self._blocks.get(
                    (own, position, is_symmetric), lambda: sparse_block(own, position, is_symmetric)
                )
            except MemoryError as error:
                name = targets[position].name
                raise MemoryError(f"the derivative with respect to {name} is not sparse: {error}") from None
            return SparseMatrix(wrap(inline(block.entries, arguments)[0]), block.pattern)

        return [matrix(k, position) for k in range(len(graph.outputs)) for position in range(len(targets))]


def _in_row_major_order(
    graph: Graph, arguments: Sequence[Value], targets: Sequence[DifferentiatedLeaf]
) -> tuple[Graph, list[Value]]:
    """A matrix's columns count an argument's elements as `ravel` does, whatever their order in memory."""
    values = [*[ops.transpose(t.outer, inverse(t.order)) for t in targets], *arguments[len(targets) :]]
    inputs = [value.placeholder() for value in values]
    stored = [ops.transpose(x, target.order) for x, target in zip(inputs, targets, strict=False)]
    return Graph(inputs, inline(graph, [*stored, *inputs[len(targets) :]])), values


def _with_known_indices(graph: Graph, arguments: Sequence[Value], wanted: int) -> Graph:
    """Index arrays that are data, such as the edges of a mesh, become constants under a guard."""
    trace = active_trace()
    indices = deciding_indices(graph, wanted) if trace.scopes.can_force else []
    computed = inline(Graph(graph.inputs, indices), arguments)
    tables = [ops.table(trace.force(value, fate=None, is_lasting=True)) for value in computed]
    inputs = [x for x in graph.inputs if x not in indices]
    return Graph(graph.inputs, inline(Graph([*inputs, *indices], graph.outputs), [*inputs, *tables]))
