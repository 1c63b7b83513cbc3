"""CuPy's sparse matrices. A product with a dense array is a gather and a scatter, which fuse."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from fusejit import ops
from fusejit.compile_thread import imported
from fusejit.interop.scipy_objects.base import MethodCall, NoRule, SparseObject, by_rule
from fusejit.interop.scipy_objects.recipes import Construction
from fusejit.ops.sources import INDEX
from fusejit.plans.recording import Slot
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import Function, Trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

READERS = {name: operator.attrgetter(name) for name in ("data", "row", "col", "indices", "indptr")}


def _canonical(matrix: Any) -> object:
    """CuPy does this in place before most uses. It must not happen under a kernel that reads the arrays."""
    if matrix.format != "coo":
        matrix.sum_duplicates()
        return matrix
    return matrix if matrix.has_canonical_format else matrix.copy()


class DeviceMatrix(SparseObject):
    _changing = frozenset({"__setitem__", "setdiag", "eliminate_zeros", "sum_duplicates", "sort_indices"})
    _changing |= {"resize", "prune", "set_shape"}
    _source: Slot
    _is_turned: bool

    @staticmethod
    def given(trace: Trace, slot: Slot) -> DeviceMatrix:
        matrix = DeviceMatrix(trace, type(slot.content))
        vars(matrix).update(_origin=slot, _source=slot, _is_turned=False)
        return matrix

    def _construction(self) -> Construction:
        return Construction(MethodCall("transpose"), self._source)

    @property
    def _shape(self) -> tuple[int, int]:
        rows, columns = self._trace.recording.guard(getattr, self._source, "shape")
        return (columns, rows) if self._is_turned else (rows, columns)

    def _field(self, name: str) -> object:
        if name == "T" and not self._is_turned:
            layout = self._setting("format")
            kind = self._kind.__name__.replace(layout, {"csr": "csc", "csc": "csr"}.get(layout, layout))
            turned = DeviceMatrix(self._trace, getattr(imported("cupyx.scipy.sparse"), kind))
            vars(turned).update(_source=self._source, _is_turned=True)
            return turned
        if name in ("dtype", "ndim"):
            return self._trace.recording.guard(getattr, self._source, name)
        if name != "shape":
            raise NoRule
        return self._shape

    def _entries(self) -> tuple[Tracer, Tracer, Tracer]:
        """The row, the column and the value of each."""
        stored = self._trace.recording.call(_canonical, self._source)
        layout = stored.content.format
        names = ("row", "col", "data") if layout == "coo" else ("indptr", "indices", "data")
        major, minor, data = (self._array(READERS[name], stored) for name in names)
        if layout != "coo":
            places = wrap(ops.cast(ops.positions(data.shape, 0), major.dtype), Kind.ARRAY)
            major = tnp.searchsorted(major, places, "right") - 1
        return (minor, major, data) if (layout == "csc") != self._is_turned else (major, minor, data)

    def _times(self, x: Tracer, is_left: bool) -> Tracer:
        """`self @ x`, or with `is_left` `self.T @ x`."""
        height, width = self._shape[:: -1 if is_left else 1]
        rows, columns, data = self._entries()
        rows, columns = (columns, rows) if is_left else (rows, columns)
        if len(x) != width or not (data.size and x.size) or data.dtype.kind != "f" or x.dtype.kind != "f":
            raise NoRule
        along = (data.size, *[1] * (x.ndim - 1))
        terms = (data.reshape(along) * x[columns]).value
        places = [ops.broadcast(ops.reshape(ops.cast(rows.value, INDEX), along), terms.shape)]
        places += [ops.positions(terms.shape, axis) for axis in range(1, x.ndim)]
        zeros = ops.const(0, terms.dtype, (height, *x.shape[1:]))
        return wrap(ops.scatter_add(zeros, places, terms), Kind.ARRAY)

    def _rule(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if name == "transpose" and not (args or kwargs):
            return self._field("T")
        if kwargs or len(args) != 1 or type(args[0]) is not Tracer or args[0].ndim not in (1, 2):
            raise NoRule
        if name in ("dot", "__matmul__"):
            return self._times(args[0], is_left=False)
        if name != "__rmatmul__":
            raise NoRule
        return self._times(args[0].T, is_left=True).T

    def _apply(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        result: object = NotImplemented
        if function is operator.matmul or (
            function is operator.mul and self._kind.__name__.endswith("matrix")
        ):
            name, other = ("__matmul__", args[1]) if args[0] is self else ("__rmatmul__", args[0])
            result = by_rule(self._trace, lambda: self._rule(name, [other], kwargs))
        return super()._apply(function, args, kwargs) if result is NotImplemented else result
