"""What the user's function holds in the place of a tensor."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from fusejit.interop.pytorch import operations, probes
from fusejit.interop.pytorch.arrays import torch_dtype
from fusejit.interop.pytorch.display import displayed, node_name
from fusejit.interop.pytorch.guests import SizeMember, TensorGuest, TracedDType
from fusejit.interop.pytorch.pointwise import POINTWISE
from fusejit.interop.pytorch.spellings import UFUNC_OPERATORS
from fusejit.plans.recording import Slot
from fusejit.tracing.guests import as_array
from fusejit.tracing.locations import is_library_file
from fusejit.tracing.trace import Function, refuse
from fusejit.tracing.tracer import Tracer

# These say something of a tensor's type, which a meta tensor has too.
QUESTIONS = "dim ndimension numel nelement element_size is_floating_point is_complex is_contiguous"


def _in_place(name: str) -> Callable[[TracedTensor, object], object]:
    function, in_place = getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")

    def method(self: TracedTensor, other: object) -> object:
        traced = functools.partial(operations.operate_in_place, self, function, in_place, other)
        return self._attempt(traced, in_place, other)

    return method


class TracedTensor(TensorGuest):
    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **options: object) -> object:
        is_operator = not is_library_file(sys._getframe(1).f_code.co_filename)
        if not (is_operator and method == "__call__" and not options and ufunc in UFUNC_OPERATORS):
            return super().__array_ufunc__(ufunc, method, *inputs, **options)
        left, right = inputs
        left = (
            left[()] if type(left) is np.ndarray else left
        )  # NumPy makes an array of a scalar to compare it
        return self._trace.surface.operate(self._trace, ufunc, UFUNC_OPERATORS[ufunc], left, right)

    def _apply(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return operations.apply(self, function, args, kwargs)

    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "sub", "mul", "truediv"))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, ("floordiv", "mod", "pow"))
    __iand__, __ior__, __ixor__, __ilshift__, __irshift__ = map(
        _in_place, ("and", "or", "xor", "lshift", "rshift")
    )

    @property
    def is_mutable(self) -> bool:
        """Only `@=` asks, and there PyTorch makes a new tensor."""
        return False

    def _attribute(self, name: str) -> object:
        if name in operations.ATTRIBUTES:
            return operations.call_method(self, name)
        if name in operations.RULES:
            return self._method(name, functools.partial(operations.call_method, self, name))
        if name.endswith("_") and name[:-1] in POINTWISE and hasattr(torch.Tensor, name):
            return self._method(name, functools.partial(operations.update, self, name[:-1]))
        if name in METHODS:
            return self._method(name, functools.partial(METHODS[name], self))
        if name in PROPERTIES:
            return PROPERTIES[name](self)
        if name in QUESTIONS.split():
            return getattr(probes.on_meta(self._tracer), name)
        if self._has(name):
            raise refuse(f"the attribute '{name}' of a tensor is not compiled.")
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"'{self._kind.__name__}' object has no attribute '{name}'")
        return getattr(self._as_array(), name)

    def _has(self, name: str) -> bool:
        if self._argument is None or hasattr(self._kind, name):
            return hasattr(self._kind, name)
        return self._trace.recording.guard(hasattr, self._argument, name)

    def _special(self, function: Function, *args: object) -> object:
        if function in SPECIAL_METHODS:
            return SPECIAL_METHODS[function](self, *args)
        return super()._special(function, *args)

    def __index__(self) -> int:
        return operator.index(self._use(operator.index))

    def __reversed__(self) -> object:
        return self.flip(0)

    # In a message

    def _is_as_given(self) -> bool:
        adopted = self._context.adopted_in(self._tracer.storage)
        return self._argument is not None and adopted is not None and not adopted.is_written

    def _parts(self) -> Sequence[Tracer]:
        return [] if self._origin or self._is_as_given() else [self._tracer]

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        if not parts:
            real = self._origin or self._argument
            assert real is not None
            return real
        is_followed = self._context.mode.records and not self._is_detached
        is_followed = is_followed and self._context.stretch.reaches(self._tracer.value)
        return self._trace.recording.call(displayed, *parts, node_name(self._maker) if is_followed else None)


def _requires_grad(x: TracedTensor) -> bool:
    if x._argument is not None:
        return bool(x._trace.recording.guard(getattr, x._argument, "requires_grad"))
    is_view_of_input = x._tracer.storage.input is not None
    if x._is_detached or not x._trace.scopes.can_force or (is_view_of_input and not x._context.mode.records):
        raise refuse("whether this tensor requires a gradient is not known.")
    return x._trace.scopes.is_differentiated(x._tracer.value)


def _detached(x: TracedTensor) -> TracedTensor:
    return TracedTensor(x._context, x._tracer, is_detached=True)


def _filled(x: TracedTensor, value: object) -> TracedTensor:
    operations.set_item(x, ..., value)
    return x


def _truth(x: TracedTensor) -> bool:
    if x._tracer.size != 1:
        raise RuntimeError("the truth of a Tensor with other than one element is ambiguous")
    return bool(x._read())


def _converted(kind: Function, x: TracedTensor) -> object:
    return kind(x._as_number())


def _index(x: TracedTensor) -> complex:
    if x._tracer.size != 1 or x._tracer.dtype.kind not in "biu":
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return x._as_number()


PROPERTIES: dict[str, Callable[[TracedTensor], object]] = {
    **{name: operator.attrgetter(f"_tracer.{name}") for name in ("ndim", "itemsize", "nbytes")},
    "shape": lambda x: torch.Size(x._tracer.shape),
    "size": lambda x: SizeMember(x._context, int, _array=x._tracer),
    "dtype": lambda x: TracedDType._of(x._context, torch_dtype(x._tracer.dtype)),
    "device": lambda x: x._context.device,
    "is_cpu": lambda x: x._context.device.type == "cpu",
    "is_cuda": lambda x: x._context.device.type == "cuda",
    "requires_grad": _requires_grad,
    "data": _detached,
}
METHODS: dict[str, Function] = {
    "detach": _detached,
    "item": lambda x, *index: x._numbers().item(*index) if index else x._as_number(RuntimeError),
    "tolist": lambda x: x._numbers().tolist(),
    "fill_": _filled,
    "copy_": lambda x, other, non_blocking=False: _filled(x, other),
    "zero_": lambda x: _filled(x, 0),
}
SPECIAL_METHODS: dict[Function, Function] = {
    operator.getitem: operations.get_item,
    operator.setitem: operations.set_item,
    operator.contains: lambda x, item: bool((x == item).any()),
    operator.index: _index,
    bool: _truth,
    **{kind: functools.partial(_converted, kind) for kind in (int, float, complex)},
    len: lambda x: len(probes.on_meta(x._tracer)),
    iter: lambda x: map(x.__getitem__, range(len(x))),
    round: lambda x, *digits: round(as_array(x)[()], *digits),
}
