"""What PyTorch's stand-ins have in common, and those for the values around tensors.

Each means one thing to PyTorch and may mean another to NumPy.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusejit.errors import TraceError
from fusejit.interop.pytorch.arrays import numpy_dtype
from fusejit.interop.pytorch.context import TensorContext
from fusejit.interop.pytorch.pointwise import stopped
from fusejit.interop.pytorch.probes import Probe
from fusejit.plans.recording import Slot
from fusejit.surface import methods
from fusejit.surface.functions.selection import whole_of
from fusejit.tracing.conversion import asarray
from fusejit.tracing.guests import Guest, as_array, first_guest
from fusejit.tracing.reals import real_tree
from fusejit.tracing.trace import Function, refuse
from fusejit.tracing.tracer import Tracer
from fusejit.tree import is_named_tuple


def mapped(function: Callable[[Any], object], item: Any) -> Any:
    """`function` of everything inside lists, tuples, dicts and slices."""
    kind = type(item)
    if kind is dict:
        return {key: mapped(function, part) for key, part in item.items()}
    if kind is slice:
        return slice(*mapped(function, (item.start, item.stop, item.step)))
    if kind is list or kind is tuple or is_named_tuple(kind):
        parts = [mapped(function, part) for part in item]
        return parts if kind is list else tuple.__new__(kind, parts)
    return function(item)


class TorchGuest(Guest):
    _context: TensorContext

    def __init__(self, context: TensorContext, kind: type, **members: object) -> None:
        super().__init__(context.trace, kind)
        vars(self).update(members, _context=context)

    @classmethod
    def __torch_function__(
        cls,
        function: Function,
        types: object,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        """Real tensors meet stand-ins once a call has gone on without its trace."""
        args, named = mapped(_real, (tuple(args), dict(kwargs or {})))
        return function(*args, **named)

    def _apply(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """A tensor among the arguments decides. This stands for no tensor."""
        own = mapped(lambda item: self._as_operand() if item is self else item, tuple(args))
        if (other := first_guest(own)) is not None:
            return other._apply(function, own, kwargs)
        return self._by_numpy(function, own, kwargs)

    def _by_numpy(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """An operator, a ufunc, a function or a method of arrays, on what NumPy makes of the arguments."""
        args, kwargs = mapped(as_array, (tuple(args), dict(kwargs)))
        if getattr(function, "__objclass__", None) is np.ndarray:
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        if is_ufunc(function) or function is divmod or getattr(function, "__module__", None) == "_operator":
            return function(*args, **kwargs)
        return methods.call_function(self._trace, function, (), args, kwargs)

    def _as_operand(self) -> object:
        return self._as_array()

    def _parts(self) -> Sequence[Tracer]:
        return []


def is_ufunc(function: Function) -> bool:
    """Or a method of one."""
    return type(getattr(function, "__self__", function)) is np.ufunc


def _real(item: object) -> object:
    if isinstance(item, Guest) and item._is_array and not item._trace.is_eager:
        raise refuse("a traced tensor is handed to PyTorch, which cannot be compiled.")
    return real_tree(item)


class TensorGuest(TorchGuest):
    """The numbers of a tensor, and how its gradient reaches them."""

    _tracer: Tracer  # of kind ARRAY
    _is_detached: bool  # it shares memory with a tensor whose gradient does not pass through it
    _argument: Slot | None  # the real tensor, if this came from outside
    _maker: Probe | None  # the call that gave it

    def __init__(
        self, context: TensorContext, tracer: Tracer, is_detached: bool = False, argument: Slot | None = None
    ) -> None:
        kind = torch.Tensor if argument is None else type(argument.content)
        super().__init__(
            context, kind, _tracer=tracer, _is_detached=is_detached, _argument=argument, _maker=None
        )
        context.tensors[id(self)] = self

    def _is_local(self) -> bool:
        """To the body of a loop, or to a branch."""
        return whole_of(self._tracer).storage.is_local

    def _is_cut_off(self) -> bool:
        self._context.check_unchanged()
        return self._is_detached or self._context.no_grad_depth > 0

    def _read(self) -> Tracer:
        return stopped(self._tracer) if self._is_cut_off() else self._tracer

    def _as_array(self) -> Tracer:
        if not (self._is_cut_off() and self._context.may_have_gradient(self._tracer)):
            return self._tracer
        copy = stopped(self._tracer)
        copy.frozen |= copy is not self._tracer
        return copy

    def _around(self, array: Tracer) -> TensorGuest:
        return type(self)(self._context, asarray(array))

    def _sharing(self, array: Tracer) -> TensorGuest:
        """For a view of this tensor, or a copy in the place of one."""
        return type(self)(self._context, array, self._is_cut_off())

    def _made_by(self, probe: Probe | None) -> TensorGuest:
        vars(self)["_maker"] = probe
        return self

    def _numbers(self) -> Tracer:
        """PyTorch's gradient ends at a Python number. One of fusejit's goes on, as it does from an array."""
        return self._read() if self._context.is_in_derivative() else stopped(self._read())

    def _as_number(self, error: type[Exception] = ValueError) -> complex:
        if self._tracer.size != 1:
            raise error(f"a Tensor with {self._tracer.size} elements cannot be converted to a Python scalar")
        number: complex = self._numbers().item()
        return number


class TracedDType(TorchGuest):
    """A tensor's dtype. NumPy takes it too, as it does any object with a `dtype`."""

    _is_array = False
    _real: torch.dtype

    @staticmethod
    def _of(context: TensorContext, real: torch.dtype) -> object:
        return context.stand_ins.setdefault(real, TracedDType(context, torch.dtype, _real=real))

    def _as_array(self) -> object:
        return numpy_dtype(self._real)

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        return self._trace.recording.call(getattr, torch, str(self._real).removeprefix("torch."))

    def __getattr__(self, name: str) -> object:
        if name == "dtype":
            return self._as_array()
        if name.startswith(("_", "to_")):
            return super().__getattr__(name)
        return getattr(self._real if hasattr(self._real, name) else self._as_array(), name)

    def __eq__(self, other: object) -> bool:
        return self is other or self._real is other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self._real)

    def _special(self, function: Function, *args: object) -> object:
        return function(self._real, *args)


class SizeMember(TorchGuest):
    """`x.size`: PyTorch's method if it is called, and NumPy's number otherwise."""

    _is_array = False
    _array: Tracer

    def __call__(self, dim: int | None = None) -> torch.Size | int:
        shape = torch.Size(self._array.shape)
        return shape if dim is None else shape[operator.index(dim)]

    def _as_array(self) -> int:
        return math.prod(self._array.shape)

    _as_number = __index__ = _as_array

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        return self._trace.recording.call(int, self._as_array())

    def _special(self, function: Function, *args: object) -> object:
        return function(self._as_array(), *args)

    @property
    def is_mutable(self) -> bool:
        return False


class ValuesAndIndices(TorchGuest):
    """The pair that `sort`, or `max` along a dimension, gives. Used as an array, the latter is NumPy's."""

    _pair: tuple[TensorGuest, TensorGuest]
    _array: TensorGuest | None

    def _as_operand(self) -> TensorGuest:
        if self._array is None:
            raise TraceError("this use of the pair that a tensor's sort gives is not compiled.")
        return self._array

    def _as_array(self) -> Tracer:
        return self._as_operand()._as_array()

    def _as_number(self) -> complex:
        return self._as_operand()._as_number()

    def _parts(self) -> Sequence[Tracer]:
        return [part for tensor in self._pair for part in tensor._parts()]

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        split = len(self._pair[0]._parts())
        shares = zip(self._pair, (parts[:split], parts[split:]), strict=True)
        pair = [tensor._origin or tensor._rebuild(own) for tensor, own in shares]
        return self._trace.recording.call(pair_of, self._kind, *pair)

    @property
    def is_mutable(self) -> bool:
        return False

    def _attribute(self, name: str) -> object:
        return (
            self._pair[name == "indices"]
            if name in ("values", "indices")
            else getattr(self._as_operand(), name)
        )

    def _special(self, function: Function, *args: object) -> object:
        is_pairs = function in (len, iter, bool) or (function is operator.getitem and _picks_from_pair(*args))
        if function in (str, repr, format):
            return super()._special(function, *args)
        return function(self._pair if is_pairs else self._as_operand(), *args)


def _picks_from_pair(key: object) -> bool:
    return isinstance(key, slice) or (isinstance(key, int) and -2 <= key < 2)


def pair_of(kind: type, *tensors: torch.Tensor) -> object:
    return kind(tensors)
