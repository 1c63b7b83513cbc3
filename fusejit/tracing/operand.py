"""Python's operators and NumPy's dispatch protocols, for everything that stands in for a value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from fusejit.tracing.trace import Function, Trace, current, escaped

Operator = Callable[["Operand", object], Any]


def _unary(ufunc: np.ufunc, function: Function) -> Callable[[Operand], Any]:
    return lambda self: self._trace.surface.operate(self._trace, ufunc, function, self)


def _binary(ufunc: np.ufunc, function: Function) -> Operator:
    return lambda self, other: self._trace.surface.operate(self._trace, ufunc, function, self, other)


def _all_forms(ufunc: np.ufunc, function: Function) -> tuple[Operator, ...]:
    def reflected(self: Operand, other: object) -> object:
        return self._trace.surface.operate(self._trace, ufunc, function, other, self)

    def in_place(self: Operand, other: object) -> object:
        return ufunc(self, other, out=(self,)) if self.is_mutable else NotImplemented

    return _binary(ufunc, function), reflected, in_place


class Operand:
    __slots__ = ()

    _trace: Trace

    @property
    def is_mutable(self) -> bool:
        """Whether `+=` writes, or makes a new object."""
        return True

    def _check_current(self) -> None:
        if self._trace is not current.get() and not self._trace.is_eager:
            raise escaped(self._trace)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        return self._trace.surface.call_ufunc(self._trace, ufunc, method, inputs, options)

    def __array_function__(
        self, function: Function, types: Sequence[type], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        return self._trace.surface.call_function(self._trace, function, types, args, kwargs)

    __add__, __radd__, __iadd__ = _all_forms(np.add, operator.add)
    __sub__, __rsub__, __isub__ = _all_forms(np.subtract, operator.sub)
    __mul__, __rmul__, __imul__ = _all_forms(np.multiply, operator.mul)
    __matmul__, __rmatmul__, __imatmul__ = _all_forms(np.matmul, operator.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _all_forms(np.divide, operator.truediv)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _all_forms(np.floor_divide, operator.floordiv)
    __mod__, __rmod__, __imod__ = _all_forms(np.remainder, operator.mod)
    __pow__, __rpow__, __ipow__ = _all_forms(np.power, operator.pow)
    __lshift__, __rlshift__, __ilshift__ = _all_forms(np.left_shift, operator.lshift)
    __rshift__, __rrshift__, __irshift__ = _all_forms(np.right_shift, operator.rshift)
    __and__, __rand__, __iand__ = _all_forms(np.bitwise_and, operator.and_)
    __or__, __ror__, __ior__ = _all_forms(np.bitwise_or, operator.or_)
    __xor__, __rxor__, __ixor__ = _all_forms(np.bitwise_xor, operator.xor)
    __divmod__, __rdivmod__ = _all_forms(np.divmod, divmod)[:2]
    __lt__, __le__ = _binary(np.less, operator.lt), _binary(np.less_equal, operator.le)
    __gt__, __ge__ = _binary(np.greater, operator.gt), _binary(np.greater_equal, operator.ge)
    __eq__, __ne__ = _binary(np.equal, operator.eq), _binary(np.not_equal, operator.ne)
    __neg__, __pos__ = _unary(np.negative, operator.neg), _unary(np.positive, operator.pos)
    __abs__, __invert__ = _unary(np.absolute, operator.abs), _unary(np.invert, operator.invert)
