"""Between what the user's code passes around, tracers, and graph values."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.ir import Array, DType, Shape, Value
from fusejit.plans.signature import is_foreign_array
from fusejit.tracing import overlap
from fusejit.tracing.atoms import are_atoms, is_atom
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.layout import Order, elementwise_order, is_supported
from fusejit.tracing.lenses import Reshaped, Strided
from fusejit.tracing.operand import Operand
from fusejit.tracing.scalars import PYTHON_NUMBERS, Number, on_host
from fusejit.tracing.storage import snapshot
from fusejit.tracing.trace import active_trace, operation, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap, wrap_concrete
from fusejit.tree import is_named_tuple

FLOAT64 = np.dtype(np.float64)
HOLD_WORDS = (np.dtype(np.uint64), FLOAT64)


def is_understood(kind: type) -> bool:
    """Whether tracers handle a call that has this type among its operands, or leave it to the type."""
    return issubclass(kind, Tracer | Number | np.ndarray | np.generic)


def is_python_number(item: Any) -> bool:
    kind = type(item)
    return kind in PYTHON_NUMBERS or kind is Number or (kind is Tracer and item.kind is Kind.PYTHON)


def is_traced(thing: object) -> bool:
    return issubclass(type(thing), Operand)


def varies(thing: Any) -> bool:
    """Whether `thing` is traced, and may hold other numbers in another call."""
    return (
        is_traced(thing)
        and not thing._trace.is_eager
        and (type(thing) is not Tracer or thing.concrete is None)
    )


def objects_in(thing: Any) -> Iterator[object]:
    """Everything in nested lists, tuples, dicts and slices that is not a constant."""
    kind = type(thing)
    if kind is dict or kind is slice:
        yield from objects_in(list(thing.values()) if kind is dict else [thing.start, thing.stop, thing.step])
    elif not issubclass(kind, list | tuple):
        yield from () if is_atom(thing) else (thing,)
    elif not are_atoms(thing):
        for item in thing:
            yield from objects_in(item)


def _is_sequence(item: Any) -> bool:
    return issubclass(type(item), list | tuple)


def parts_of(item: Any) -> Iterator[Any]:
    """Everything inside nested lists, tuples and slices."""
    if _is_sequence(item):
        for part in item:
            if type(part) not in PYTHON_NUMBERS:
                yield from parts_of(part)
    elif type(item) is slice:
        yield from parts_of((item.start, item.stop, item.step))
    else:
        yield item


def is_concrete(item: Any, *, numbers: bool = True) -> bool:
    """Whether NumPy itself can take `item`. Without `numbers`, a Python input makes it not so."""
    for part in parts_of(item):
        if type(part) is Number:
            if not (numbers or part.is_pinned):
                return False
        elif isinstance(part, Operand) and (not isinstance(part, Tracer) or part.concrete is None):
            return False
    return True


def _replaced(item: Any, replace: Callable[[Any], Any]) -> Any:
    kind = type(item)
    if kind is list or kind is tuple or is_named_tuple(kind):
        parts = [part if type(part) in PYTHON_NUMBERS else _replaced(part, replace) for part in item]
        return parts if kind is list else tuple.__new__(kind, parts)
    if kind is slice:
        return slice(*_replaced((item.start, item.stop, item.step), replace))
    return replace(item)


def unwrapped(item: Any) -> Any:
    """The plain data of something that `is_concrete`, for reading."""
    return _replaced(item, _plain)


def _plain(part: Any) -> Any:
    return part.pin() if type(part) is Number else part.concrete if isinstance(part, Tracer) else part


def example_of(item: Any) -> Any:
    """`item` with zeros of the same types for all that is traced, for NumPy to check or to measure."""

    def example(part: Any) -> Any:
        part = as_array(part)
        return part.known if type(part) is Number else part.example() if isinstance(part, Tracer) else part

    return _replaced(item, example)


def shape_of(item: Any) -> Shape:
    return tuple(item.shape if isinstance(item, Tracer | Value) else np.shape(example_of(item)))


def result_type(*operands: Any) -> DType:
    """As `np.result_type`, on array-likes too. Python numbers are weak."""
    examples = map(example_of, operands)
    return np.result_type(*[np.asarray(each) if _is_sequence(each) else each for each in examples])


def result_order(*operands: Any) -> Order | None:
    """The memory order of an elementwise result, for `wrap`. None is row-major."""
    arrays = [each for each in operands if isinstance(each, Tracer) or type(each) is np.ndarray]
    if all(each.ndim < 2 or _descends(each) for each in arrays):
        return None
    order = elementwise_order(tuple((each.shape, each.strides) for each in arrays))
    extra = max(len(shape_of(each)) for each in operands) - len(order)
    return (*range(extra), *[axis + extra for axis in order])


def _descends(array: Any) -> bool:
    steps = [abs(stride) for extent, stride in zip(array.shape, array.strides, strict=True) if extent > 1]
    return steps == sorted(steps, reverse=True)


def value_of(item: Any, dtype: Any = None) -> Value:
    """Anything array-like as a graph value, converted as by `np.asarray(item, dtype)`."""
    item = as_array(item)
    kind = type(item)
    dtype = None if dtype is None else checked_dtype(dtype)
    if kind is Tracer and item.kind is Kind.PYTHON and dtype is not None and dtype in HOLD_WORDS:
        nest = active_trace().memory.nest
        if nest is not None and (word := nest.word(item)) is not None:
            return ops.cast(word, dtype)
    if isinstance(item, Tracer | Value):
        value = item.value if isinstance(item, Tracer) else item
        if dtype is not None and isinstance(item, Tracer) and item.kind is Kind.PYTHON:
            require_fit(value, dtype)
        return value if dtype is None else ops.cast(value, dtype)
    if kind is Number and not item.is_pinned and (dtype is not None or _has_default_dtype(item)):
        converted: Value = item.as_value(checked_dtype(type(item.known)) if dtype is None else dtype)
        return converted
    if kind in PYTHON_NUMBERS and dtype is not None:
        return ops.const(item, dtype)
    if _is_sequence(item) and not is_concrete(item, numbers=False):
        example = np.asarray(example_of(item), dtype)
        rows = [ops.reshape(value_of(row, example.dtype), (1, *example.shape[1:])) for row in item]
        return ops.concatenate(rows, 0)
    return snapshot(_plain_array(item, dtype))


def require_fit(number: Value, dtype: DType) -> None:
    """NumPy refuses a Python number that an integer type cannot hold."""
    if dtype.kind not in "iu" or number.dtype.kind not in "iuf" or np.can_cast(number.dtype, dtype):
        return
    least, greatest = int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)
    if number.dtype.kind == "f":
        whole = ops.ufuncs.trunc(ops.cast(number, np.float64))
        active_trace().require(ops.ufuncs.equal(whole, whole), lambda: ValueError("NaN is no integer"))
        ok = (whole >= float(least)) & (whole < float(greatest + 1))
    else:
        own = np.iinfo(number.dtype)
        ok = (number >= max(least, own.min)) & (number <= min(greatest, own.max))
    active_trace().require(ok, lambda: OverflowError(f"a number is out of bounds for {dtype}"))


def _has_default_dtype(number: Number) -> bool:
    """An int past 64 signed bits makes an array of another dtype."""
    return type(number.known) is not int or bool(on_host(_fits_int64, number))


def _fits_int64(number: int) -> bool:
    return -(2**63) <= number < 2**63


def _plain_array(item: Any, dtype: DType | None) -> Array:
    for part in parts_of(item):
        if not isinstance(part, Operand) and is_foreign_array(part):
            raise refuse(f"a {type(part).__name__} has rules of its own, which cannot be compiled.")
    array = np.asarray(unwrapped(item), dtype)
    checked_dtype(array.dtype)
    return array


def checked_dtype(dtype: Any) -> DType:
    chosen: DType = np.dtype(dtype)
    if not is_supported(chosen):
        raise refuse(f"an array of dtype {chosen} cannot be compiled.")
    return chosen if chosen.isnative else chosen.newbyteorder("=")


def asarray(item: Any, dtype: Any = None) -> Tracer:
    """As `np.asarray`: the tracer itself if it will do."""
    item = as_array(item)
    if (
        isinstance(item, Tracer)
        and item.kind is Kind.ARRAY
        and (dtype is None or np.dtype(dtype) == item.dtype)
    ):
        return item
    if not is_concrete(item, numbers=False):
        return wrap(value_of(item, dtype), Kind.ARRAY, result_order(item))
    array = _plain_array(item, dtype)
    if not array.dtype.isnative:
        array = array.astype(checked_dtype(array.dtype))
    return _borrowed(array) if array is item else wrap_concrete(array)


def _borrowed(array: Array) -> Tracer:
    """A tracer over memory that untraced code owns, so that no traced value may be written to it."""
    tracer = wrap_concrete(array)
    tracer.storage.lend_for_good()
    return tracer


@operation
def python_float(item: Any) -> Any:
    """`float(item)`, still traced."""
    item = item._as_number() if isinstance(item, Guest) else item
    if type(item) is Number:
        return on_host(float, item)
    if not isinstance(item, Tracer) or item.concrete is not None:
        return float(item)
    float(item.example())
    return wrap(ops.reshape(value_of(item, FLOAT64), ()), Kind.PYTHON)


def run_concrete(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    as_view: Callable[[], Any] | None = None,
) -> Any:
    """Let NumPy run a call that holds no traced array, and wrap the arrays that it returns.

    `as_view` makes the call on tracers instead, which is better if the result turns out to be a view.
    """
    passed: list[tuple[Array, Any]] = []

    def plain(part: Any) -> Any:
        real = _plain(part)
        if isinstance(part, Tracer):
            part.storage.touch()  # the function may write to it
            if part._trace.memory.sealing_region(part.storage):
                real = real.view()
                real.flags.writeable = False
        if type(real) is np.ndarray:
            passed.append((real, part))
        return real

    def owner_of(result: Any) -> Any:
        if type(result) is not np.ndarray or result.base is None:
            return None
        return next((part for real, part in passed if np.may_share_memory(real, result)), None)

    def wrapped(result: Any) -> Any:
        if type(result) is not np.ndarray or not is_supported(result.dtype) or not result.dtype.isnative:
            owner = owner_of(np.asarray(result)) if issubclass(type(result), np.ndarray) else None
            if isinstance(owner, Tracer):
                owner.storage.loans += (weakref.ref(result),)
            return result
        for real, part in passed:
            if result is real:
                return part
        owner = owner_of(result)
        if isinstance(owner, Tracer):
            return _adopted(result, owner)
        return wrap_concrete(result) if owner is None else _borrowed(result)

    results = function(*_replaced(tuple(args), plain), **{k: _replaced(v, plain) for k, v in kwargs.items()})
    if as_view is not None and any(isinstance(owner_of(part), Tracer) for part in parts_of(results)):
        given_back = {id(real) for real, _ in passed}
        if not any(id(part) in given_back for part in parts_of(results)):
            return as_view()
    return _replaced(results, wrapped)


def _adopted(view: Array, owner: Tracer) -> Any:
    """A view that NumPy took of a tracer's real array, as a tracer over the same storage."""
    storage, itemsize = owner.storage, view.itemsize
    memory = storage.concrete
    assert memory is not None
    steps = (overlap.address(view) - overlap.address(memory), *view.strides)
    if not memory.flags.c_contiguous or view.dtype != memory.dtype or any(k % itemsize for k in steps):
        return storage.lend(view)
    offset, *strides = (k // itemsize for k in steps)
    lenses = (Reshaped((memory.size,)), Strided(offset, view.shape, tuple(strides)))
    return Tracer(storage, lenses, view.shape, view.strides, view.dtype, frozen=not view.flags.writeable)
