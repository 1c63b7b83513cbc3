"""Operators and ufunc calls on tracers."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from fusejit import ops
from fusejit.introspection import module_name
from fusejit.ir import DType, Shape, Value
from fusejit.ops import ufuncs
from fusejit.ops.views import inverse
from fusejit.surface import registry
from fusejit.tracing.conversion import (
    asarray,
    checked_dtype,
    example_of,
    is_concrete,
    is_python_number,
    is_understood,
    result_order,
    run_concrete,
    shape_of,
    value_of,
)
from fusejit.tracing.guests import first_guest
from fusejit.tracing.layout import Order, is_identity, permuted
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.nesting import Doubt
from fusejit.tracing.scalars import PYTHON_NUMBERS, Number, on_host, pinned
from fusejit.tracing.trace import Function, active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.tracing.traps import may_exceed

COMPARISONS = (np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal)
EXACT = 2**53  # every smaller integer is a float
TOO_LARGE = "a Python integer in a compiled loop grows past 64 bits."
SHORTCUT_EXPONENTS = (2, 0.5, -1, 1, 0)


def operate(ufunc: np.ufunc, function: Function, *operands: Any) -> Any:
    """A Python operator. `function` is the operator itself, and `ufunc` what it means for arrays."""
    if (guest := first_guest(operands)) is not None:
        return guest._apply(function, operands, {})
    if all(map(is_python_number, operands)):
        if any(isinstance(operand, Tracer) for operand in operands):
            checked, nest = partial(_python_arithmetic, ufunc, function), active_trace().memory.nest
            if nest is not None and nest.is_innermost and all(x.__class__ is int for x in operands):
                return nest.on_integers(ufunc, operands, checked)
            return checked(operands)
        return on_host(function, *operands)
    base, exponent = operands[0], operands[-1]
    is_bool_array = isinstance(base, Tracer) and base.is_mutable and base.dtype == bool
    if ufunc is np.power and is_bool_array and type(exponent) in (Number, int, float):
        # The operator may call `square`, which promotes bools otherwise than `power` does.
        dtype = (np.ones(1, bool) ** pinned(exponent)).dtype
        return ufunc(base, exponent, dtype=dtype)
    if (lazy := registry.HOOKS["lazy_ufunc"](ufunc, operands, {})) is not NotImplemented:
        return lazy
    strangers = [x for x in operands if not (is_understood(type(x)) or type(x) in PYTHON_NUMBERS)]
    if strangers and (result := _with_stranger(ufunc, function, operands, strangers[0])) is not None:
        return result
    if is_concrete(operands, numbers=False):
        return run_concrete(function, operands, {})
    return _call_any_ufunc(ufunc, operands, {})


def _with_stranger(ufunc: np.ufunc, function: Function, operands: Sequence[Any], stranger: Any) -> Any:
    """An operand that is neither an array nor a number. None: treat it as array-like."""
    protocol = getattr(type(stranger), "__array_ufunc__", NotImplemented)
    if protocol is None or module_name(stranger.__class__).startswith("scipy.sparse."):
        return NotImplemented
    if protocol is not NotImplemented:
        return ufunc(*operands)
    (own,) = [operand for operand in operands if operand is not stranger]
    if ufunc in (np.equal, np.not_equal) and (stranger is None or isinstance(stranger, str)):
        if own.is_mutable:
            return wrap(ops.const(ufunc is np.not_equal, bool, own.shape), Kind.ARRAY)
        return function(*example_of(operands))
    if type(own) is Number:
        return function(*map(pinned, operands))
    repeats = ufunc is np.multiply and not own.is_mutable and isinstance(stranger, Sequence)
    return NotImplemented if repeats else None


def _python_arithmetic(ufunc: np.ufunc, function: Function, operands: Sequence[Any]) -> Any:
    """Python's rules, for numbers that are computed in the graph."""
    ones = [type(example_of(operand))(1) for operand in operands]
    outcome: Any = function(*ones)
    if isinstance(outcome, tuple):
        return operands[0] // operands[1], operands[0] % operands[1]
    dtype = np.result_type(*ones, outcome)
    values = [value_of(_as_data(x) if ufunc in COMPARISONS else x, dtype) for x in operands]
    result: Value = ops.call(ufunc, *values)
    require = active_trace().require
    if ufunc in (np.divide, np.floor_divide, np.remainder):
        require(ufuncs.not_equal(values[1], 0), lambda: ZeroDivisionError("float division by zero"))
    elif ufunc is np.power and dtype.kind == "f":
        base, exponent = values
        zero = ZeroDivisionError("0.0 cannot be raised to a negative power")
        require(~(ufuncs.equal(base, 0) & (exponent < 0)), lambda: zero)
        finite = ufuncs.isfinite(base) & ufuncs.isfinite(exponent)
        require(~(finite & ufuncs.isinf(result)), lambda: OverflowError("the power is out of range"))
        not_real = ValueError("a negative number to a fractional power is complex")
        require(~(finite & ufuncs.isnan(result)), lambda: not_real)
    if result.dtype.kind == "i":
        _require_no_wrap(ufunc, values)
    elif dtype.kind == "f" and int in map(type, ones):
        _require_no_rounding(ufunc, operands, values)
    number = wrap(result, Kind.PYTHON)
    # As for an argument: a bool is nearly always for a branch, and `is True` needs the real one.
    return bool(number) if type(outcome) is bool and active_trace().scopes.can_force else number


def _is_power_of_two(number: int) -> bool:
    return number.bit_count() == 1


def _require_no_rounding(ufunc: np.ufunc, operands: Sequence[Any], floats: Sequence[Value]) -> None:
    """Python compares and divides its integers exactly, where a kernel first rounds them to floats."""
    doubt = partial(Doubt, describe_problem(user_line(), "a Python integer has more digits than a float."))
    require, divisor = active_trace().require, operands[-1]
    if ufunc in COMPARISONS:
        has_bound = any(type(x) is float and abs(x) < EXACT for x in operands)
        if not (has_bound or any(map(_has_few_digits, operands))):
            require(ufuncs.not_equal(*floats) | (abs(floats[0]) < EXACT), doubt)
        return
    is_quotient = ufunc is np.divide and all(x.__class__ is int for x in operands)
    if is_quotient and (isinstance(divisor, Tracer) or not on_host(_is_power_of_two, divisor)):
        for operand, value in zip(operands, floats, strict=True):
            if not _has_few_digits(operand):
                require(abs(value) < EXACT, doubt)


def _has_few_digits(number: Any) -> bool:
    """Whether it is an integer known to be small, as a loop's index is."""
    nest = active_trace().memory.nest
    if not isinstance(number, Tracer):
        return number.__class__ is int and bool(abs(number) < EXACT)
    if nest is None or number.dtype.kind != "i" or nest.word(number) is not None:
        return False
    return not nest.may_wrap("multiply", number.value, ops.const(2**63 // EXACT, np.int64))


def _require_no_wrap(ufunc: np.ufunc, values: Sequence[Value]) -> None:
    """Python's integers grow where a kernel's would wrap."""
    require, floats = active_trace().require, [ops.cast(value, np.float64) for value in values]
    if ufunc in (np.left_shift, np.right_shift):
        require(values[1] >= 0, lambda: ValueError("negative shift count"))
    elif ufunc is np.power:
        require(values[1] >= 0, lambda: Doubt("an integer to a negative power is a float, not an integer."))
    if (nest := active_trace().memory.nest) is not None and not nest.may_wrap(ufunc.__name__, *values):
        return
    message = describe_problem(user_line(), TOO_LARGE)
    if ufunc in (np.add, np.subtract):
        require(_sum_fits(ufunc, *values), lambda: Doubt(message))
        return
    if ufunc is np.left_shift:
        estimate = floats[0] * ufuncs.exp2(ufuncs.minimum(floats[1], 64))
    elif ufunc in (np.multiply, np.power, np.negative, np.absolute, np.floor_divide):
        estimate = ops.call(ufunc, *floats)
    else:
        return
    require(~may_exceed(estimate, np.iinfo(np.int64)), lambda: Doubt(message))


def _sum_fits(ufunc: np.ufunc, a: Value, b: Value) -> Value:
    if (known := ops.constant_of(b)) is None:
        result = ops.call(ufunc, a, b)
        return ufuncs.greater_equal((a ^ result) & (b ^ (result if ufunc is np.add else a)), 0)
    # One comparison, which a check of an index nearby makes needless.
    step, limits = int(known) if ufunc is np.add else -int(known), np.iinfo(a.dtype)
    return a <= limits.max - step if step > 0 else a >= limits.min - step


def dispatch_ufunc(ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    outs = [out for out in options.get("out", ()) if out is not None]
    operands = (*inputs, *outs, options.get("where"))
    if not all(is_understood(type(x)) or not hasattr(type(x), "__array_ufunc__") for x in operands):
        return NotImplemented
    if (
        method == "__call__"
        and (lazy := registry.HOOKS["lazy_ufunc"](ufunc, inputs, options)) is not NotImplemented
    ):
        return lazy
    for target in inputs[:1] if method == "at" else outs:
        if isinstance(target, Tracer):
            active_trace().memory.check_unsealed(target.storage)
    if method != "__call__":
        hook = registry.HOOKS.get(method)
        name = f"{registry.name_of(ufunc)}.{method}"
        if is_concrete((*inputs, *options.values())) or hook is None:
            return registry.call_implementation(None, getattr(ufunc, method), name, inputs, options)
        return registry.call_implementation(hook, ufunc, name, (ufunc, *inputs), options)
    if is_concrete(operands, numbers=False):
        return run_concrete(ufunc, inputs, options)
    return _call_any_ufunc(ufunc, inputs, options)


def _call_any_ufunc(ufunc: np.ufunc, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    implementation = registry.FUNCTIONS.get(ufunc)
    if implementation is None and ufunc.signature is None:
        return call_ufunc(ufunc, *inputs, **options)
    if "out" in options and ufunc.nout == 1:
        options = {**options, "out": options["out"][0]}
    return registry.call_implementation(implementation, ufunc, registry.name_of(ufunc), inputs, options)


def call_ufunc(
    ufunc: np.ufunc,
    *inputs: Any,
    out: Any = None,
    where: Any = True,
    dtype: Any = None,
    casting: str = "same_kind",
    order: str | None = "K",
    subok: bool = True,
    signature: Any = None,
) -> Any:
    """An elementwise ufunc, with all of its keywords."""
    operands = [x if isinstance(x, Tracer) or is_python_number(x) else _strong(x) for x in inputs]
    outs = [_checked_out(each) for each in (out if type(out) is tuple else (out,) * ufunc.nout)]
    masks = [] if where is True else [asarray(where)]
    if masks and masks[0].dtype != bool and isinstance(where, np.ndarray):
        masks[0].example().astype(bool, casting="safe")
    everything = [*operands, *masks, *[each for each in outs if each is not None]]
    shape = _common_shape(everything, outs)

    if dtype is not None:
        signature = (None,) * ufunc.nin + (np.dtype(dtype),) * ufunc.nout
    if ufunc in COMPARISONS:
        operands = _comparable(list(map(_as_data, operands)))
    kinds = (*map(_promotion_kind, operands), *[None if each is None else each.dtype for each in outs])
    loop = _resolve(ufunc, kinds, signature, casting)
    if ufunc is np.power:
        operands[1] = _exponent(operands[1], loop[1])

    memory_order = _memory_order(order, everything, len(shape))
    values = [_laid_out(value_of(x, t), shape, memory_order) for x, t in zip(operands, loop, strict=False)]
    computed = ops.call(ufunc, *values)
    mask = _laid_out(value_of(masks[0], bool), shape, memory_order) if masks else None
    if ufunc is np.power and loop[1].kind == "i" and 0 not in shape:
        allowed = values[1] >= 0 if mask is None else (values[1] >= 0) | ~mask
        active_trace().require(allowed, partial(ValueError, _NEGATIVE_POWER))
    results = [
        _deliver(ops.cast(value, result_dtype), target, mask, memory_order)
        for value, result_dtype, target in zip(
            computed if ufunc.nout > 1 else [computed], loop[ufunc.nin :], outs, strict=True
        )
    ]
    return tuple(results) if ufunc.nout > 1 else results[0]


_NEGATIVE_POWER = "Integers to negative integer powers are not allowed."


def _strong(item: Any) -> Any:
    """NumPy scalars stay as they are: wrapping each would only slow tracing down."""
    return item if isinstance(item, np.generic) and type(item) is item.dtype.type else asarray(item)


def _checked_out(out: Any) -> Tracer | None:
    if out is None:
        return None
    if not isinstance(out, Tracer):
        if not isinstance(out, np.ndarray):
            raise TypeError("return arrays must be of ArrayType")
        raise refuse(
            "a traced value is written to an array that untraced code made.",
            "Write to a copy made with np.array, or use the result in place of `out=` or `+=`.",
        )
    if out.kind is not Kind.ARRAY:
        raise TypeError("return arrays must be of ArrayType")
    out.check_writeable("output array")
    return out


def _common_shape(operands: Sequence[Any], outs: Sequence[Tracer | None]) -> Shape:
    shapes = [operand.shape if isinstance(operand, Tracer) else () for operand in operands]
    distinct = {shape for shape in shapes if shape}
    try:
        shape = distinct.pop() if len(distinct) == 1 else np.broadcast_shapes(*distinct)
    except ValueError:
        listed = " ".join(map(_compact, shapes))
        raise ValueError(f"operands could not be broadcast together with shapes {listed} ") from None
    for out in outs:
        if out is not None and out.shape != shape:
            raise ValueError(
                f"non-broadcastable output operand with shape {_compact(out.shape)} "
                f"doesn't match the broadcast shape {_compact(shape)}"
            )
    return shape


def _compact(shape: Shape) -> str:
    return str(shape).replace(" ", "")


def _promotion_kind(operand: Any) -> Any:
    if not is_python_number(operand):
        return operand.dtype
    kind = operand.__class__
    return np.dtype(bool) if kind is bool else kind


@lru_cache(maxsize=4096)
def _loop(ufunc: np.ufunc, kinds: tuple[tuple[type, Any], ...], signature: Any, casting: Any) -> Any:
    chosen = {} if signature is None else {"signature": signature}
    return ufunc.resolve_dtypes(tuple(kind for _, kind in kinds), casting=casting, **chosen)


def _resolve(ufunc: np.ufunc, kinds: Sequence[Any], signature: Any, casting: str) -> list[DType]:
    # Keyed on types too, because a dtype compares equal to the Python type that it defaults to.
    key: Any = tuple([(type(kind), kind) for kind in kinds])
    loop = _loop(ufunc, key, signature, casting)
    return [checked_dtype(dtype) for dtype in loop]


def _as_data(operand: object) -> object:
    """A gradient must be able to tell a float from outside, which may be a cache's key, from a literal."""
    trace = active_trace()
    if not trace.scopes.order or id(operand) not in trace.identities.outside_floats:
        return operand
    value = trace.recording.bind(trace.recording.call(np.asarray, operand), None)
    return wrap(value, Kind.PYTHON if type(operand) is float else Kind.SCALAR)


def _comparable(operands: list[Any]) -> list[Any]:
    """NumPy compares integers with a Python int of any size, even one that their dtype cannot hold."""
    if all(map(is_python_number, operands)):
        return [asarray(operands[0]), operands[1]]
    for position, number in enumerate(operands):
        other = operands[1 - position]
        if (
            isinstance(number, Tracer)
            and number.kind is Kind.PYTHON
            and {number.dtype.kind, other.dtype.kind} <= {"i", "u"}
        ):
            operands[position] = wrap(number.value, Kind.SCALAR)
        elif type(number) in (Number, int) and number.__class__ is int and other.dtype.kind in "iu":
            limits = np.iinfo(other.dtype)
            if side := pinned(on_host(_side_of_range, number, int(limits.min), int(limits.max))):
                # Every element compares as zero does with a number on that side.
                pair = [wrap(ops.const(0, np.int8, shape_of(other))), side]
                return pair if position else pair[::-1]
    return operands


def _side_of_range(number: int, least: int, greatest: int) -> int:
    return (number > greatest) - (number < least)


def _exponent(exponent: Any, dtype: DType) -> Any:
    """An input that is one of NumPy's shortcut exponents becomes a constant, under a guard."""
    recording = active_trace().recording
    if dtype.kind in "iub":
        return exponent
    if type(exponent) is Number and not exponent.is_pinned:
        slot = exponent.slot
    elif isinstance(exponent, Tracer) and exponent.kind is Kind.SCALAR and exponent.storage.input is not None:
        slot = exponent.storage.input.original
    else:
        return exponent
    shortcut = recording.guard(_as_shortcut, slot)
    return exponent if shortcut is None else shortcut


def _as_shortcut(exponent: Any) -> float | None:
    return float(exponent.real) if exponent in SHORTCUT_EXPONENTS else None


def _memory_order(order: str | None, operands: Sequence[Any], ndim: int) -> Order | None:
    letter = (order or "K").upper()
    if letter not in ("K", "A", "C", "F"):
        raise ValueError(f"order must be one of 'C', 'F', 'A', or 'K' (got {order!r})")
    if letter == "A":
        letter = "F" if all(x.flags.f_contiguous for x in operands if isinstance(x, Tracer)) else "C"
    if letter == "K":
        chosen = result_order(*operands) if ndim > 1 else None
        return None if chosen is None or is_identity(chosen) else chosen
    return tuple(reversed(range(ndim))) if letter == "F" else None


def _laid_out(value: Value, shape: Shape, order: Order | None) -> Value:
    if order is None:
        return ops.broadcast(value, shape)
    padded = ops.reshape(value, (1,) * (len(shape) - value.ndim) + value.shape)
    return ops.broadcast(ops.transpose(padded, order), permuted(shape, order))


def _deliver(value: Value, out: Tracer | None, mask: Value | None, order: Order | None) -> Tracer:
    if mask is not None:
        # Without `out`, NumPy leaves the other elements uninitialised.
        kept = ops.full_like(value, 0) if out is None else _laid_out(out.value, out.shape, order)
        value = ops.where(mask, ops.cast(value, kept.dtype), kept)
    if order is not None:
        value = ops.transpose(value, inverse(order))
    if out is None:
        return wrap(value, order=order)
    out.write(value)
    return out
