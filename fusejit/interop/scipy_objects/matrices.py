"""Sparse matrices.

A product with a dense array takes the indices as data. Whatever makes a new pattern works it out while
tracing, and so guards the indices. That pattern keeps the entries that happen to be zero, which SciPy may
drop, since they have gradients too; code that looks at the matrix itself gets the one that SciPy builds.
"""

from __future__ import annotations

import copy
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from fusejit import tree
from fusejit.capture.foreign import Trust, is_foreign, subject_of
from fusejit.interop.scipy_objects import entries as arithmetic
from fusejit.interop.scipy_objects.base import MethodCall, NoRule, SparseObject, by_rule
from fusejit.interop.scipy_objects.entries import Entries, Triplets, known
from fusejit.interop.scipy_objects.recipes import Construction, fixed
from fusejit.plans.recording import Slot
from fusejit.surface.functions.support import static
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import asarray, example_of, is_python_number
from fusejit.tracing.trace import Function, Trace, active_trace, refuse
from fusejit.tracing.tracer import Tracer

FIELDS = {
    "csr": ("data", "indices", "indptr"),
    "csc": ("data", "indices", "indptr"),
    "coo": ("data", "row", "col"),
    "dia": ("data", "offsets", "offsets"),
}
READERS = {name: operator.attrgetter(name) for names in FIELDS.values() for name in names}
CONVERSIONS = ("tocsr", "tocsc", "tocoo", "todia", "tolil", "todok", "tobsr", "asformat")
OPERATORS = {
    operator.matmul: "matmul", operator.mul: "mul", operator.add: "add", operator.sub: "sub",
    operator.truediv: "truediv", operator.neg: "neg", operator.abs: "abs",
}  # fmt: skip


def format_of(kind: type) -> str:
    return kind.__name__.partition("_")[0]


def _with_data(pattern: Any, data: np.ndarray) -> object:
    made = pattern.copy()
    made.data = data.copy()
    return made


def _safe_to_read(matrix: Any) -> object:
    """Many of SciPy's functions sort a matrix in place, under the kernels that are reading its arrays."""
    return matrix if getattr(matrix, "has_canonical_format", True) else matrix.copy()


def _compact(matrix: Any) -> object:
    """In a format of `FIELDS`, with no room to spare after its entries."""
    if matrix.format in ("csr", "csc") and len(matrix.data) != matrix.indptr[-1]:
        matrix.prune()
    return matrix if matrix.format in FIELDS else matrix.tocsr()


def as_matrix(thing: object) -> TracedMatrix | None:
    """Also of a matrix that the function made from constants, or by a host call."""
    if type(thing) is TracedMatrix:
        return thing
    if not is_foreign(thing) or not scipy.sparse.issparse((subject := subject_of(thing)).real):
        return None
    if subject.real.ndim != 2 or subject.trust not in (Trust.PURE, Trust.HOSTED):
        raise NoRule
    return lifted(active_trace(), subject.real, subject.slot)


def as_operand(thing: object, dtype: object = None) -> TracedMatrix | Tracer:
    matrix = as_matrix(thing)
    return asarray(thing, dtype) if matrix is None else matrix


def lifted(trace: Trace, real: Any, slot: Slot | None) -> TracedMatrix:
    if slot is not None:
        return TracedMatrix.given(trace, slot)
    stored: Any = _compact(real.copy())
    arrays = [asarray(np.array(getattr(stored, name))) for name in FIELDS[stored.format]]
    return TracedMatrix(trace, type(real), Entries(stored.format, real.shape, *arrays), fixed(real))


class TracedMatrix(SparseObject):
    """With a `_pattern`, its data is SciPy's `.data`, and may be written to. Else it has a `_recipe`."""

    _changing = frozenset(
        {"__setitem__", "__imul__", "__itruediv__", "__iadd__", "__isub__", "setdiag", "resize", "prune"}
        | {"eliminate_zeros", "sum_duplicates", "sort_indices", "check_format", "set_shape", "clear"}
        | {"update", "pop", "popitem", "setdefault", "getrowview"}
    )
    _loaded: Entries | None
    _pattern: Construction | None
    _recipe: Construction | None
    _is_shared: bool  # another array or matrix may hold its data

    def __init__(
        self,
        trace: Trace,
        kind: type,
        entries: Entries | None,
        recipe: Construction | None = None,
        pattern: Construction | None = None,
    ) -> None:
        super().__init__(trace, kind)
        vars(self).update(_loaded=entries, _recipe=recipe, _pattern=pattern, _is_shared=False, _is_read=False)

    @staticmethod
    def given(trace: Trace, slot: Slot) -> TracedMatrix:
        matrix = TracedMatrix(trace, type(slot.content), None)
        vars(matrix).update(_origin=slot, _is_shared=True)
        return matrix

    @property
    def _entries(self) -> Entries:
        # Unknown code may have changed the real matrix since it was last read.
        if self._origin is not None and (not self._is_read or self._trace.is_committed):
            stored = self._trace.recording.call(_compact, self._origin)
            arrays = [self._array(READERS[name], stored) for name in FIELDS[stored.content.format]]
            is_exact = format_of(self._kind) in FIELDS
            source = Construction(_itself if is_exact else _safe_to_read, self._origin)
            vars(self).update(
                _loaded=Entries(stored.content.format, self._setting("shape"), *arrays),
                _pattern=source if is_exact else None,
                _recipe=None if is_exact else source,
                _is_read=True,
                _is_shared=True,
            )
        assert self._loaded is not None
        return self._loaded

    def _construction(self) -> Construction:
        data = self._entries.data
        return self._recipe or Construction(_with_data, self._pattern, data)

    def _parts(self) -> Sequence[Tracer]:
        return [self._entries.data] if self._origin is None and self._recipe is None else super()._parts()

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        if self._origin is None:
            return super()._rebuild(parts)
        if self._is_read and self._entries.data.storage in self._trace.memory.changed():
            raise refuse(
                "the function writes to the data of a sparse matrix, and then needs the real matrix."
            )
        return self._trace.recording.call(_safe_to_read, self._origin)

    def _differentiated(self) -> Tracer | None:
        data = self._entries.data
        return data if self._pattern and data.dtype.kind in "fc" else None

    def _with_numbers(self, data: Any) -> TracedMatrix:
        """The same pattern, with other data."""
        if data.shape != self._entries.data.shape:
            raise refuse("only grad and value_and_grad differentiate with respect to a sparse matrix.")
        return TracedMatrix(self._trace, self._kind, self._entries._replace(data=data), pattern=self._pattern)

    def _field(self, name: str) -> object:
        entries, layout = self._entries, format_of(self._kind)
        if name == "T":
            return self._transposed()
        if name in ("real", "imag"):
            return self._mapped(lambda data: getattr(data, name).copy(), getattr, name)
        if name in ("shape", "ndim", "dtype", "format"):
            return {"shape": entries.shape, "ndim": 2, "dtype": entries.data.dtype, "format": layout}[name]
        if self._pattern is not None and name in FIELDS[layout]:
            vars(self)["_is_shared"] = True
            array = (entries.data, entries.first, entries.second)[FIELDS[layout].index(name)]
            return array if name == "data" else tnp.broadcast_to(array, array.shape)  # others hold these
        if name in ("nnz", "size"):
            is_known = self._pattern is not None and layout != "dia"
            return entries.data.size if is_known else self._special(getattr, name)
        raise NoRule

    def _apply(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if function not in OPERATORS or kwargs:
            return super()._apply(function, args, kwargs)
        name = f"__{'' if args[0] is self else 'r'}{OPERATORS[function]}__"
        result = by_rule(self._trace, lambda: self._rule(name, args[1:] if args[0] is self else args[:1], {}))
        return super()._apply(function, args, kwargs) if result is NotImplemented else result

    def _rule(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if self._entries.data.dtype.kind == "b" and name not in ("astype", "transpose", "copy", *CONVERSIONS):
            raise NoRule
        if name in CONVERSIONS or name in ("astype", "transpose", "copy"):
            return self._converted(name, static(args), {key: static(x) for key, x in kwargs.items()})
        if name in ("__setitem__", "setdiag", "__setattr__", "__imul__", "__itruediv__") and not kwargs:
            return self._changed(name, *args)
        if name in ("__getitem__", "diagonal", "getrow", "getcol", "reshape"):
            return rearranged(
                MethodCall(name), [self], lambda m: ((m, *map(_index, args)), static(dict(kwargs)))
            )
        if name == "sum" and not kwargs.keys() - {"axis"} and len(args) + len(kwargs) <= 1:
            return self._sum(static(next(iter((*args, *kwargs.values())), None)))
        if kwargs or len(args) > 1:
            raise NoRule
        return self._binary(name, *args) if args else self._unary(name)

    def _unary(self, name: str) -> object:
        if name == "toarray" or (name == "todense" and not self._is_spmatrix):
            return self._entries.dense().copy("F" if format_of(self._kind) == "csc" else "C")
        if name == "__neg__" or name in ("conj", "conjugate"):
            return self._mapped(np.negative if name == "__neg__" else np.conjugate, MethodCall(name))
        if name == "__abs__":
            rows, columns, values = self._triplets()
            return derived(MethodCall(name), [self], Triplets(rows, columns, abs(values)))
        raise NoRule

    @property
    def _is_spmatrix(self) -> bool:
        return issubclass(self._kind, scipy.sparse.spmatrix)

    def _triplets(self) -> Triplets:
        return self._entries.triplets().canonical(self._entries.shape)

    def _binary(self, name: str, operand: Any) -> object:
        stem, is_reflected = name.strip("_"), name.startswith("__r")
        stem, other = stem.removeprefix("r") if is_reflected else stem, as_matrix(operand)
        if other is None and not (is_python_number(operand) or isinstance(operand, np.ndarray | np.generic)):
            raise NoRule
        if other is None and np.ndim(operand) == 0:
            if stem in ("mul", "multiply") or name == "__truediv__":
                scale = (lambda x: x * (1.0 / operand)) if stem == "truediv" else (lambda x: x * operand)
                return self._mapped(scale, MethodCall(name), operand)
            raise NoRule
        if stem in ("mul", "dot"):
            stem = "matmul" if stem == "dot" or self._is_spmatrix else "multiply"
        if other is not None:
            return self._with_sparse(name, stem, other)
        x = asarray(operand)
        if x.ndim > 2 or x.dtype == np.float16:
            raise NoRule
        if stem == "matmul":
            return self._entries.transposed().times(x.T).T if is_reflected else self._entries.times(x)
        if stem == "multiply" and np.broadcast_shapes(x.shape, self._entries.shape) == self._entries.shape:
            rows, columns, values = self._triplets()
            factors = tnp.broadcast_to(x, self._entries.shape)[rows, columns]
            return derived(MethodCall(name), [self, x], Triplets(rows, columns, values * factors))
        if stem in ("add", "sub") and not self._is_spmatrix:
            pair = (x, self._entries.dense()) if is_reflected else (self._entries.dense(), x)
            return getattr(operator, stem)(*pair)
        raise NoRule

    def _with_sparse(self, name: str, stem: str, other: TracedMatrix) -> object:
        left, right = (other, self) if name.startswith("__r") else (self, other)
        if other._entries.data.dtype.kind == "b" or stem not in ("matmul", "multiply", "add", "sub"):
            raise NoRule
        if stem != "matmul" and left._entries.shape != right._entries.shape:
            raise NoRule
        a, b = left._triplets(), right._triplets()
        if stem == "matmul":
            return derived(MethodCall(name), [self, other], arithmetic.product(a, b))
        if stem == "multiply":
            return derived(MethodCall(name), [self, other], arithmetic.hadamard(a, b, self._entries.shape[1]))
        b = b if stem == "add" else b._replace(values=-b.values.astype(np.result_type(a.values, b.values)))
        return derived(MethodCall(name), [self, other], arithmetic.joined([a, b]))

    def _sum(self, axis: int | None) -> object:
        entries = self._entries
        if entries.data.dtype.kind not in "fc" or axis not in (None, 0, 1, -1, -2):
            raise NoRule
        if axis is not None and self._is_spmatrix:  # an np.matrix
            raise NoRule
        entries = entries.transposed() if axis in (0, -2) else entries
        totals = entries.times(asarray(np.ones(entries.shape[1], entries.data.dtype)))
        return totals.sum() if axis is None else totals

    def _mapped(self, change: Callable[[Tracer], Any], function: Function, *args: object) -> TracedMatrix:
        """Each entry changed alike, by a linear function."""
        sample = sampled(function, [self, *args])
        data = self._entries.data
        data = asarray(change(asarray(data, np.result_type(data.dtype, sample.dtype))), sample.dtype).copy()
        if self._pattern is not None and type(sample) is self._kind:
            return self._with_numbers(data)
        return TracedMatrix(
            self._trace, type(sample), self._entries._replace(data=data), made_by(function, [self, *args])
        )

    def _transposed(self) -> TracedMatrix:
        function, entries = MethodCall("transpose"), self._entries.transposed()
        kind = type(sampled(function, [self]))
        if self._pattern is None or self._entries.format == "dia":
            return TracedMatrix(
                self._trace, kind, entries._replace(data=entries.data.copy()), made_by(function, [self])
            )
        result = TracedMatrix(self._trace, kind, entries, pattern=Construction(function, self._pattern))
        vars(self)["_is_shared"] = vars(result)["_is_shared"] = True
        return result

    def _converted(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TracedMatrix:
        if name == "transpose":
            if args or kwargs:
                raise NoRule
            return self._transposed()
        empty, entries = _empty_like(self), self._entries
        if (sample := getattr(empty, name)(*args, **kwargs)) is empty:
            return self
        if name == "copy" and self._pattern is not None:
            return self._with_numbers(entries.data.copy())
        if sample.dtype != entries.data.dtype and sample.dtype.kind not in "fc":
            raise NoRule
        entries = entries._replace(data=entries.data.astype(sample.dtype))
        if entries.format == "coo" and self._pattern is not None and entries.first.concrete is not None:
            entries = Entries.of(entries.triplets(), entries.shape)  # assembled once, not in every product
        return TracedMatrix(
            self._trace, type(sample), entries, made_by(MethodCall(name), [self, *args], kwargs)
        )

    def _changed(self, name: str, *args: Any) -> object:
        if name in ("__imul__", "__itruediv__") and self._pattern is not None and np.ndim(args[0]) == 0:
            data = self._entries.data
            data *= args[0] if name == "__imul__" else 1.0 / args[0]
            return self
        if name == "__setattr__" and args[0] == "data" and self._pattern is not None:
            data = self._entries.data
            if args[1] is data or (
                self._origin is None and isinstance(args[1], Tracer) and args[1].shape == data.shape
            ):
                vars(self).update(_loaded=self._entries._replace(data=args[1]), _is_shared=True)
                return None
        if self._is_shared or self._origin is not None or name == "__setattr__":
            raise NoRule
        if name in ("__imul__", "__itruediv__"):
            result = self._binary(name.replace("__i", "__"), *args)
        else:
            new = args[0] if name == "setdiag" else args[1]
            rest = [_index(x) for x in (args[1:] if name == "setdiag" else args[:1])]
            order: Callable[..., Sequence[object]] = (
                (lambda m, v: (m, v, *rest)) if name == "setdiag" else (lambda m, v: (m, *rest, v))
            )
            operands = [self, as_operand(new, self._entries.data.dtype)]
            result = rearranged(ChangedCopy(name), operands, lambda m, v: (order(m, v), {}))
        if type(result) is not TracedMatrix or result._entries.data.dtype != self._entries.data.dtype:
            raise NoRule
        vars(self).update(_loaded=result._loaded, _recipe=result._recipe, _pattern=result._pattern)
        return self if name.startswith("__i") else None

    def __imul__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._call("__imul__", other) if _is_scalar(other) else NotImplemented

    def __itruediv__(self, other: Any) -> Any:  # type: ignore[misc]
        return self._call("__itruediv__", other) if _is_scalar(other) else NotImplemented

    def __iadd__(self, other: object) -> Any:
        return self._call("__iadd__", other) if format_of(self._kind) == "lil" else NotImplemented

    def __isub__(self, other: object) -> Any:
        return self._call("__isub__", other) if format_of(self._kind) == "lil" else NotImplemented


class ChangedCopy(MethodCall):
    """A method that works in place, as a function. Inserting entries is not slow in the compiled code."""

    def __call__(self, owner: object, /, *args: object, **kwargs: object) -> object:
        made = copy.deepcopy(owner)
        with warnings.catch_warnings(action="ignore", category=scipy.sparse.SparseEfficiencyWarning):
            super().__call__(made, *args, **kwargs)
        return made


def _is_scalar(thing: object) -> bool:
    return is_python_number(thing) or (isinstance(thing, np.ndarray | np.generic) and not thing.ndim)


def _itself(matrix: object) -> object:
    return matrix


def _index(key: Any) -> Any:
    if type(key) is tuple or type(key) is list:
        return type(key)(map(_index, key))
    if type(key) is slice:
        return slice(*static((key.start, key.stop, key.step)))
    return known(key) if isinstance(key, Tracer) and key.ndim else static(key)


def _is_whole(item: object) -> bool:
    return type(item) not in (tuple, list, dict)


def _replacing(change: Callable[[TracedMatrix], object], other: Function, nest: Any) -> Any:
    leaves, structure = tree.flatten(nest, _is_whole)
    return structure.unflatten(change(x) if type(x) is TracedMatrix else other(x) for x in leaves)


def _empty_like(matrix: TracedMatrix) -> Any:
    return matrix._kind(matrix._entries.shape, dtype=matrix._entries.data.dtype)


def sampled(function: Function, args: Sequence[object], kwargs: Mapping[str, object] | None = None) -> Any:
    """The call on matrices with no entries, for SciPy's errors and the type of its result."""
    ones = lambda x: example_of(x) + 1 if isinstance(x, Tracer) else example_of(x)
    given, named = _replacing(_empty_like, ones, (tuple(args), dict(kwargs or {})))
    with np.errstate(all="ignore"):
        return function(*given, **named)


def made_by(
    function: Function, args: Sequence[object], kwargs: Mapping[str, object] | None = None
) -> Construction:
    given, named = _replacing(TracedMatrix._construction, _itself, (tuple(args), dict(kwargs or {})))
    return Construction(function, *given, **named)


def derived(function: Function, args: Sequence[object], triplets: Triplets) -> TracedMatrix:
    return assembled(sampled(function, args), triplets, made_by(function, args))


def assembled(sample: Any, triplets: Triplets, recipe: Construction) -> TracedMatrix:
    if not scipy.sparse.issparse(sample) or sample.ndim != 2:
        raise NoRule
    triplets = triplets._replace(values=triplets.values.astype(sample.dtype))
    return TracedMatrix(active_trace(), type(sample), Entries.of(triplets, sample.shape), recipe)


def numbered(matrix: TracedMatrix, triplets: Triplets, start: int) -> Any:
    """A real matrix of the same class, whose entries count up from `start`."""
    numbers = np.arange(start, start + triplets.rows.size, dtype=np.float64)
    with warnings.catch_warnings(action="ignore", category=scipy.sparse.SparseEfficiencyWarning):
        return matrix._kind(scipy.sparse.coo_matrix((numbers, triplets[:2]), matrix._entries.shape))


def rearranged(
    function: Function,
    operands: Sequence[TracedMatrix | Tracer],
    arguments: Callable[..., tuple[Sequence[object], Mapping[str, object]]],
) -> object:
    """A call that only moves the entries of `operands` about. SciPy moves their numbers, to show where."""
    parts, stand_ins, start = [], [], 1
    for operand in operands:
        if type(operand) is TracedMatrix:
            triplets = operand._triplets()
            parts.append(triplets.values)
            stand_ins.append(numbered(operand, triplets, start))
        else:
            parts.append(operand.ravel())
            stand_ins.append(
                np.arange(start, start + operand.size, dtype=np.float64).reshape(operand.shape)[()]
            )
        start += parts[-1].size
    args, kwargs = arguments(*stand_ins)
    moved: Any = function(*args, **{key: x for key, x in kwargs.items() if key != "dtype"})
    args, kwargs = arguments(*operands)
    dtype = sampled(function, args, kwargs).dtype
    values = tnp.concatenate([np.zeros(1, dtype), *[part.astype(dtype) for part in parts]])
    if type(moved) is np.ndarray or isinstance(moved, np.generic):
        return values[moved.astype(np.intp)]
    if not scipy.sparse.issparse(moved) or moved.ndim != 2:
        raise NoRule
    recipe = made_by(function, args, kwargs)
    if moved.format == "dia":  # it stays a stencil
        offsets, data = asarray(moved.offsets.copy()), asarray(values[moved.data.astype(np.intp)])
        return TracedMatrix(
            active_trace(), type(moved), Entries("dia", moved.shape, data, offsets, offsets), recipe
        )
    found = moved.tocoo()
    kept = found.data != 0
    triplets = Triplets(found.row[kept], found.col[kept], asarray(values[found.data[kept].astype(np.intp)]))
    return TracedMatrix(active_trace(), type(moved), Entries.of(triplets, moved.shape), recipe)
