"""Which meaning an operation on tensors has.

One that PyTorch takes has PyTorch's, or is refused. One that only NumPy takes has NumPy's.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fusejit.capture.bytecode import is_in_try
from fusejit.capture.environment import Globals
from fusejit.errors import TraceError
from fusejit.interop.pytorch import probes, views
from fusejit.interop.pytorch.arrays import numpy_dtype
from fusejit.interop.pytorch.guests import (
    SizeMember,
    TensorGuest,
    TorchGuest,
    TracedDType,
    ValuesAndIndices,
    is_ufunc,
    mapped,
)
from fusejit.interop.pytorch.pointwise import POINTWISE, REAL_ONLY, converted
from fusejit.interop.pytorch.probes import Probe
from fusejit.interop.pytorch.reductions import REDUCTIONS, check_freedom
from fusejit.interop.pytorch.spellings import ARRAYS_AMONG_RESULTS, KEEP_TENSORS, NUMPY_KEYWORDS, OPERATORS
from fusejit.plans.interrupts import is_interrupt
from fusejit.surface.functions.selection import is_lazy
from fusejit.tracing.conversion import asarray, parts_of
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.layout import copy_order
from fusejit.tracing.locations import user_frame
from fusejit.tracing.scalars import Number, pinned
from fusejit.tracing.trace import Function, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

RULES = POINTWISE | REDUCTIONS | views.COPIES | views.SIZED_COPIES | views.VIEWS
ATTRIBUTES = ("T", "mT", "real", "imag")
TAKE_INDICES = ("gather", "take")
BAD_CALL = (TypeError, ValueError, IndexError, RuntimeError)

Arguments = Sequence[object]
Keywords = Mapping[str, object]
ByNumPy = Callable[[], object] | None


def apply(x: TensorGuest, function: Function, args: Arguments, kwargs: Keywords) -> object:
    """An operator, a ufunc or a NumPy function, with `x` among its arguments."""
    args = [arg._as_operand() if isinstance(arg, SizeMember | ValuesAndIndices) else arg for arg in args]
    if any(isinstance(part, Guest) and not isinstance(part, TorchGuest) for part in parts_of(args)):
        raise x._refusal("work with another library's array")
    if function in OPERATORS:
        return _operate(x, function, args)
    if getattr(function, "__module__", None) == "math":
        if not any(arg is x for arg in args) or function in (math.prod, math.fsum):
            raise x._refusal(f"math.{function.__name__}")
        return x._by_numpy(
            function, [arg._as_number() if isinstance(arg, TensorGuest) else arg for arg in args], kwargs
        )
    result = x._by_numpy(function, args, kwargs)
    is_elementwise = function is divmod or (is_ufunc(function) and function.__name__ != "outer")
    if not (is_elementwise or (function in KEEP_TENSORS and args and isinstance(args[0], TensorGuest))):
        return result
    # An array that was given, as `out` is, comes back as it was given.
    given = {id(_raw(part)): part for part in parts_of([args, *kwargs.values()])}
    if function in ARRAYS_AMONG_RESULTS:
        kept = [result[k] for k in ARRAYS_AMONG_RESULTS[function]] if isinstance(result, tuple) else [result]
        given |= {id(part): part for part in kept}
    return mapped(lambda part: given[id(part)] if id(part) in given else _as_tensor(x, part), result)


def _as_tensor(x: TensorGuest, item: object) -> object:
    return x._around(item) if isinstance(item, Tracer) else item


def _operate(x: TensorGuest, function: Function, operands: Arguments) -> object:
    def by_numpy() -> object:
        return _as_tensor(x, x._by_numpy(function, operands, {}))

    if all(map(_is_tensor_or_number, operands)):
        return _follow(x, OPERATORS[function], function, operands, {}, by_numpy)
    if any(isinstance(operand, np.ndarray) for operand in operands):
        if function is operator.truediv and operands[1] is x:
            return _operate(x, operator.mul, [call_method(x, "reciprocal"), operands[0]])
        return by_numpy()
    repeats = function is operator.mul and x._tracer.dtype.kind in "biu" and x._tracer.size == 1
    if repeats or function in (operator.eq, operator.ne):
        return NotImplemented
    return by_numpy() if any(isinstance(operand, list | tuple) for operand in operands) else NotImplemented


def call_method(x: TensorGuest, name: str, /, *args: object, **kwargs: object) -> object:
    """Or read one of `ATTRIBUTES`."""

    def by_numpy() -> object:
        member = getattr(x._as_array(), name)
        return member if name in ATTRIBUTES else member(*mapped(as_array, args), **mapped(as_array, kwargs))

    function = operator.attrgetter(name) if name in ATTRIBUTES else getattr(torch.Tensor, name)
    if name in ("std", "var"):
        check_freedom(x._tracer, *args, **_renamed(kwargs))
    if name == "view" and any(isinstance(arg, type | np.dtype) for arg in args):
        return by_numpy()
    result = _follow(x, name, function, (x, *args), kwargs, by_numpy if hasattr(np.ndarray, name) else None)
    if isinstance(result, ValuesAndIndices) and name != "sort":
        vars(result)["_array"] = _as_tensor(x, RULES[f"a{name}"](None, x._read(), *args, **_renamed(kwargs)))
    return result


def _follow(
    x: TensorGuest, name: str, function: Function, args: Arguments, kwargs: Keywords, by_numpy: ByNumPy
) -> object:
    """PyTorch's `function`, whose values are those of the rule `name`."""
    if _is_sized(name) and not name.endswith("_as"):
        args, kwargs = (x, *mapped(_as_size, tuple(args[1:]))), mapped(_as_size, dict(kwargs))
    try:
        probe = _probe(x, name, function, args, kwargs)
    except BAD_CALL as error:
        return _rejected(error, by_numpy, [args, *kwargs.values()])
    if probe.result is probe.args[0]:
        return args[0]
    if name in REAL_ONLY and probe.first.is_complex():
        raise refuse(f"the method '{name}' of a complex tensor is not compiled.")
    read = _raw if name in views.VIEWS else _value
    values = _by_rule(name, probe, mapped(read, tuple(args)), mapped(read, _renamed(kwargs)))
    if name in views.VIEWS:
        return mapped(lambda view: x._sharing(view)._made_by(probe), values)
    if not isinstance(probe.result, tuple):
        return x._around(_fitted(values, probe.first))._made_by(probe)
    pair = tuple(x._around(_fitted(*each))._made_by(probe) for each in zip(values, probe.result, strict=True))
    kind = type(probe.result)
    return pair if kind is tuple else ValuesAndIndices(x._context, kind, _pair=pair, _array=None)


def _is_sized(name: str) -> bool:
    return name in views.VIEWS or name in views.SIZED_COPIES


def _probe(x: TensorGuest, name: str, function: Function, args: Arguments, kwargs: Keywords) -> Probe:
    x._context.check_unchanged()
    tracers = [part._tracer for part in parts_of([args, *kwargs.values()]) if isinstance(part, TensorGuest)]
    blanks = iter(
        list(map(probes.on_meta, tracers))
        if _is_sized(name)
        else probes.small_examples(tracers, x._context.device, fill=int(name not in TAKE_INDICES))
    )
    given, named = mapped(
        lambda part: next(blanks) if isinstance(part, TensorGuest) else _example(part),
        (tuple(args), dict(kwargs)),
    )
    return Probe(function, given, named, function(*given, **named))


def _rejected(error: Exception, by_numpy: ByNumPy, operands: Arguments) -> object:
    """PyTorch has raised, so the plain function would fail here, unless it catches the error."""
    if not isinstance(error, TypeError):  # another number might have been taken
        mapped(pinned, operands)
    is_final = isinstance(error, TraceError) or is_interrupt(error) or "ZeroDivisionError" in str(error)
    if is_final or by_numpy is None or _would_be_caught():
        raise error
    try:
        return by_numpy()
    except BAD_CALL as other:
        if isinstance(other, TraceError) or is_interrupt(other):
            raise
        raise error from None


def _would_be_caught() -> bool:
    frame = user_frame()
    while frame is not None and isinstance(frame.f_globals, Globals):
        if is_in_try(frame):
            return True
        frame = frame.f_back and user_frame(frame.f_back)
    return False


def _by_rule(name: str, probe: Probe, args: Arguments, kwargs: Keywords) -> Any:
    try:
        inspect.signature(RULES[name]).bind(probe, *args, **kwargs)
    except TypeError as error:
        raise refuse(
            f"the method '{name}' of a tensor is not compiled with these arguments: {error}."
        ) from None
    return RULES[name](probe, *args, **kwargs)


def _fitted(values: Tracer, like: torch.Tensor) -> Tracer:
    """With the dtype and the memory order that PyTorch gives."""
    result, order = converted(values, numpy_dtype(like.dtype)), probes.order_of(like)
    is_right = is_lazy(result) or copy_order(result.shape, result.strides) == order
    return result if is_right else wrap(result.value, Kind.ARRAY, order)


def update(x: TensorGuest, name: str, /, *args: object, **kwargs: object) -> object:
    """The method that writes to `x` what the method `name` gives."""
    _probe(x, name, getattr(torch.Tensor, f"{name}_"), (x, *args), kwargs)
    return _overwritten(x, _follow(x, name, getattr(torch.Tensor, name), (x, *args), kwargs, None))


def operate_in_place(x: TensorGuest, function: Function, in_place: Function, other: object) -> object:
    def by_numpy() -> object:
        _check_write(x, other)
        x._by_numpy(in_place, (x._tracer, other), {})
        return x._made_by(None)

    other = other._as_operand() if isinstance(other, SizeMember | ValuesAndIndices) else other
    if _is_tensor_or_number(other):
        try:
            _probe(x, OPERATORS[function], in_place, (x, other), {})
        except BAD_CALL as error:
            return _rejected(error, by_numpy, [other])
        return _overwritten(x, _operate(x, function, (x, other)))
    if isinstance(other, Tracer) and x._context.is_behind(
        other
    ):  # NumPy's functions have made it from tensors
        return by_numpy()
    if x._argument is not None:
        raise refuse(
            "with a NumPy array on its right, this operator makes a new tensor and does not write.",
            "Assign to `x[...]` to write.",
        )
    return NotImplemented


def _overwritten(x: TensorGuest, value: object) -> TensorGuest:
    assert isinstance(value, TensorGuest)
    set_item(x, ..., value)
    return x._made_by(value._maker)


def _check_write(x: TensorGuest, source: object) -> None:
    context = x._context
    arrays = [
        x._tracer,
        *[part for part in mapped(as_array, list(parts_of(source))) if isinstance(part, Tracer)],
    ]
    if context.adopted_in(x._tracer.storage) is not None:
        context.check_write(x._tracer.storage, [array.value for array in arrays[1:]])
    if x._is_cut_off() and any(map(context.may_have_gradient, arrays)):
        raise refuse(
            "a write that PyTorch's autograd does not see, to a tensor that it follows, is not compiled."
        )


def set_item(x: TensorGuest, key: object, value: Any) -> None:
    _check_write(x, value)
    target, index = _indexed(x, key)
    target[index] = converted(value, target.dtype) if _is_number(value) else mapped(as_array, value)
    x._made_by(None)


def get_item(x: TensorGuest, key: object) -> object:
    if views.steps_backwards(key if type(key) is tuple else (key,)):
        return x._as_array()[mapped(as_array, key)]
    source, index = _indexed(x, key)
    found = asarray(source[index])
    if not is_lazy(found) and found.storage is source.storage:
        maker = Probe(operator.getitem, (probes.on_meta(x._tracer), mapped(_example_index, key)), {}, None)
        return x._sharing(found)._made_by(maker)
    maker = Probe(operator.getitem, (torch.ones(1), [0]), {}, None)
    return x._sharing(found if is_lazy(found) else wrap(found.value, Kind.ARRAY))._made_by(maker)


def _indexed(x: TensorGuest, key: object) -> tuple[Tracer, tuple[object, ...]]:
    items = mapped(as_array, key if type(key) is tuple else (key,))
    return (x._tracer, items) if views.steps_backwards(items) else views.split_key(x._tracer, items)


def _is_number(item: object) -> bool:
    return isinstance(item, int | float | complex | np.number | np.bool) and not isinstance(item, Guest)


def _is_tensor_or_number(item: object) -> bool:
    return isinstance(item, TensorGuest) or _is_number(item)


def _raw(item: object) -> object:
    return item._tracer if isinstance(item, TensorGuest) else as_array(item)


def _value(item: object) -> object:
    return item._read() if isinstance(item, TensorGuest) else as_array(item)


def _as_size(item: object) -> object:
    """A probe of full size relies on each integer that it is given."""
    if isinstance(item, TensorGuest) and item._tracer.size == 1 and item._tracer.dtype.kind in "iu":
        return item._as_number()
    if isinstance(item, int | np.integer):
        return item if type(item) is bool else operator.index(item)
    return item


def _example(item: object) -> object:
    if type(item) is Number:
        return item.known
    if isinstance(item, Tracer):
        return np.ones((1,) * item.ndim, item.dtype) if item.kind is Kind.ARRAY else item.python_type(1)
    return item._real if isinstance(item, TracedDType) else as_array(item)


def _example_index(item: object) -> object:
    return item if item is None or item is ... or type(item) is int else -1


def _renamed(kwargs: Keywords) -> dict[str, object]:
    return {NUMPY_KEYWORDS.get(name, name): value for name, value in kwargs.items()}
