"""The functions of `scipy.sparse` that build a matrix from traced values, and its direct solvers."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg

from fusejit import ops, tree
from fusejit.interop.scipy_objects import entries as arithmetic
from fusejit.interop.scipy_objects.base import NoRule, ScipyObject
from fusejit.interop.scipy_objects.entries import Entries, Triplets, known
from fusejit.interop.scipy_objects.matrices import (
    TracedMatrix,
    as_matrix,
    as_operand,
    assembled,
    format_of,
    made_by,
    numbered,
    rearranged,
    sampled,
)
from fusejit.interop.scipy_objects.recipes import Construction, fixed
from fusejit.ir import DType, Value, apply
from fusejit.ops.library import conjugate
from fusejit.ops.sparse import FactoredSolve, SparseFactorise, SparseSolve
from fusejit.plans.recording import Slot
from fusejit.plans.signature import Identical
from fusejit.surface.functions.support import require, static
from fusejit.tracing.atoms import is_atom
from fusejit.tracing.conversion import asarray, is_python_number
from fusejit.tracing.host import Request, host_effect
from fusejit.tracing.trace import Trace, active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: static(option) for name, option in given.items()}


def _required(thing: object) -> TracedMatrix:
    if (matrix := as_matrix(thing)) is None:
        raise NoRule
    return matrix


def construct(kind: Any, source: Any, *args: Any, **kwargs: Any) -> object:
    """A call of the class itself."""
    args, kwargs = static(args), _options(kwargs)
    if (matrix := as_matrix(source)) is not None:
        if (
            format_of(kind) == format_of(matrix._kind)
            and matrix._pattern is not None
            and not kwargs.get("copy")
        ):
            vars(matrix)["_is_shared"] = True  # SciPy's two matrices hold the same data
            sample = sampled(kind, [matrix, *args], kwargs)
            entries = matrix._entries._replace(data=asarray(matrix._entries.data, sample.dtype))
            return _sharing(kind, entries, Construction(kind, matrix._pattern))
        return assembled(
            sampled(kind, [matrix, *args], kwargs), matrix._triplets(), made_by(kind, [matrix, *args], kwargs)
        )
    if type(source) is not tuple:
        return _from_dense(kind, asarray(source), args, kwargs)
    data, layout = asarray(source[0]), format_of(kind)
    is_triplets = len(source) == 2 and layout != "dia"
    if layout not in ("coo", "csr", "csc", "dia") or (np.ndim(source[0]) == 0):
        raise NoRule
    indices = [tuple(map(known, source[1]))] if is_triplets else list(map(known, source[1:]))
    sample = kind((np.ones(data.shape, data.dtype), *indices), *args, **kwargs)
    if sample.ndim != 2:
        raise NoRule
    if is_triplets and layout != "coo":
        rows, columns = (index.astype(np.intp) for index in indices[0])
        recipe = Construction(kind, (data, *indices), *args, **kwargs)
        return assembled(sample, Triplets(rows, columns, data), recipe)
    if sample.data.shape != data.shape:
        raise NoRule
    first, second = {"coo": ("row", "col"), "dia": ("offsets", "offsets")}.get(layout, ("indices", "indptr"))
    structure = [asarray(np.array(getattr(sample, name))) for name in (first, second)]
    data = data.astype(sample.dtype, copy=bool(kwargs.get("copy") or args[2:3] == (True,)))
    return _sharing(kind, Entries(layout, sample.shape, data, *structure), fixed(sample))


def _sharing(kind: type, entries: Entries, pattern: Construction) -> TracedMatrix:
    matrix = TracedMatrix(active_trace(), kind, entries, pattern=pattern)
    vars(matrix)["_is_shared"] = True
    return matrix


def _from_dense(kind: Any, x: Tracer, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedMatrix:
    # Only a gradient is worth storing the zeros for.
    if x.ndim != 2 or not active_trace().scopes.is_differentiated(x.value):
        raise NoRule
    rows, columns = np.indices(x.shape).reshape(2, -1)
    recipe = Construction(kind, x, *args, **kwargs)
    return assembled(sampled(kind, [x, *args], kwargs), Triplets(rows, columns, x.ravel()), recipe)


def moving(function: Any, /, *args: Any, **kwargs: Any) -> object:
    """Functions such as `diags` and `hstack`, whose first argument holds all the entries."""
    first = next(iter(inspect.signature(function).parameters))
    source, args = (args[0], args[1:]) if args else (kwargs.pop(first), ())
    leaves, structure = tree.flatten(
        source, lambda part: part is not None and type(part) not in (tuple, list)
    )
    if not all(
        as_matrix(x) is not None or is_python_number(x) or isinstance(x, np.ndarray | np.generic)
        for x in leaves
    ):
        raise NoRule
    operands = list(map(as_operand, leaves))
    rest, options = static(args), _options(kwargs)
    return rearranged(function, operands, lambda *parts: ((structure.unflatten(parts), *rest), options))


def kron(function: Any, A: object, B: object, format: str | None = None) -> TracedMatrix:
    a, b = _required(A), _required(B)
    left, right = a._triplets(), b._triplets()
    sample = function(numbered(a, left, 1), numbered(b, right, 1), format)
    sample = sample.astype(np.result_type(left.values.dtype, right.values.dtype))
    return assembled(
        sample, arithmetic.kronecker(left, right, b._entries.shape), made_by(function, [a, b, format])
    )


def _square(thing: object, solver: str, formats: Sequence[str]) -> TracedMatrix:
    matrix = _required(thing)
    if matrix._entries.shape[0] != matrix._entries.shape[1]:
        raise ValueError(f"{solver} needs a square matrix, not one of shape {matrix._entries.shape}")
    if matrix._entries.data.dtype.kind not in "fc":
        raise NoRule
    if format_of(matrix._kind) not in formats:
        message = f"{solver} converted its input to CSC format"
        request = Request(warnings.warn, (message, scipy.sparse.SparseEfficiencyWarning), {}, "warnings.warn")
        host_effect(active_trace(), request)
    return matrix


def _right_side(b: Any, size: int) -> Tracer:
    if as_matrix(b) is not None or (x := asarray(b)).ndim not in (1, 2) or not x.size:
        raise NoRule
    if len(x) != size:
        raise ValueError(f"the right-hand side has shape {x.shape}, but the matrix has {size} rows")
    return x


def _by_columns(solution: Value) -> Tracer:
    return wrap(solution, Kind.ARRAY, tuple(reversed(range(solution.ndim))))


def spsolve(
    function: Any, A: object, b: object, permc_spec: str | None = None, use_umfpack: bool = True
) -> Tracer:
    x = _right_side(b, _required(A)._entries.shape[0])
    entries = _square(A, "spsolve", ("csc", "csr"))._entries
    dtype = np.promote_types(entries.data.dtype, x.dtype)
    compression, values = entries.operands(dtype)
    op = SparseSolve(compression, (("permc_spec", permc_spec),) if permc_spec else (), warns=True)
    x = x[:, 0] if x.shape[1:] == (1,) else x
    return _by_columns(apply(op, *values, ops.cast(x.value, dtype)))


def splu(function: Any, A: object, *args: Any, **kwargs: Any) -> Factorisation:
    options = _options(inspect.signature(function).bind(A, *args, **kwargs).arguments)
    del options["A"]
    if not all(map(is_atom, options.values())):
        raise NoRule
    matrix, settings = _square(A, "splu", ("csc",)), tuple(options.items())
    compression, values = matrix._entries.operands(matrix._entries.data.dtype)
    require(
        apply(SparseFactorise(compression, settings), *values), RuntimeError, "Factor is exactly singular"
    )
    solve = lambda b, is_transposed: apply(SparseSolve(compression, settings, is_transposed), *values, b)
    recipe = made_by(function, [matrix], options)
    return Factorisation(active_trace(), Solving(solve, compression.shape[0], values[0].dtype), recipe)


def factorized(function: Any, A: object) -> object:
    return splu(scipy.sparse.linalg.splu, A).solve


class Solving:
    """`solve(b, is_transposed)`, for a matrix of this size and dtype."""

    def __init__(self, solve: Callable[[Value, bool], Value], size: int, dtype: DType) -> None:
        self.solve, self.size, self.dtype = solve, size, dtype


class Factorisation(ScipyObject):
    """What `splu` or `spilu` gives."""

    _solving: Solving | None

    def __init__(self, trace: Trace, solving: Solving | None, recipe: Construction | None) -> None:
        super().__init__(trace, scipy.sparse.linalg.SuperLU)
        vars(self).update(_solving=solving, _recipe=recipe)

    @staticmethod
    def given(trace: Trace, slot: Slot) -> Factorisation:
        made = Factorisation(trace, None, None)
        vars(made)["_origin"] = slot
        return made

    def _construction(self) -> Construction:
        return self._recipe  # type: ignore[no-any-return]

    def _solver(self) -> Solving:
        if self._solving is None:
            assert self._origin is not None
            lu = self._origin.content
            self._trace.recording.guard(Identical, self._origin)
            dtype = lu.solve(np.zeros(lu.shape[0], np.float32)).dtype
            solve = lambda b, is_transposed: apply(FactoredSolve(lu, is_transposed), b)
            vars(self)["_solving"] = Solving(solve, lu.shape[0], dtype)
        return self._solving  # type: ignore[return-value]

    def _field(self, name: str) -> object:
        if name != "shape":
            raise NoRule
        return (self._solver().size,) * 2

    def _rule(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if name != "solve":
            raise NoRule
        return self._solve(*args, **kwargs)

    def _solve(self, rhs: object, trans: str = "N") -> Tracer:
        solver = self._solver()
        b = _right_side(rhs, solver.size)
        if trans not in ("N", "T", "H") or not np.can_cast(b.dtype, solver.dtype):
            raise NoRule
        turned = conjugate if trans == "H" else lambda x: x
        return _by_columns(turned(solver.solve(turned(ops.cast(b.value, solver.dtype)), trans != "N")))
