"""Python's operators and NumPy's dispatch protocols, for everything that stands in for a value."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

import fusejit


def _unary(ufunc: np.ufunc, function: Callable[..., Any]) -> Callable[[Any], Any]:
    return lambda self: fusejit.surface.arithmetic.operate(ufunc, function, self)


def _binary(ufunc: np.ufunc, function: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    return lambda self, other: fusejit.surface.arithmetic.operate(ufunc, function, self, other)


def _all_forms(ufunc: np.ufunc, function: Callable[..., Any]) -> tuple[Callable[[Any, Any], Any], ...]:
    def reflected(self: Operand, other: Any) -> Any:
        return fusejit.surface.arithmetic.operate(ufunc, function, other, self)

    def in_place(self: Operand, other: Any) -> Any:
        return ufunc(self, other, out=(self,)) if self.is_mutable else NotImplemented

    return _binary(ufunc, function), reflected, in_place


class Operand:
    __slots__ = ()

    @property
    def is_mutable(self) -> bool:
        """Whether `+=` writes, or makes a new object."""
        return True

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return fusejit.surface.arithmetic.dispatch_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any, kwargs: Any
    ) -> Any:
        if not all(map(fusejit.tracing.conversion.is_understood, types)):
            return NotImplemented
        return fusejit.surface.registry.call_function(function, args, kwargs)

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
