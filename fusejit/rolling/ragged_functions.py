"""NumPy's functions on arrays whose length changes from step to step. Any other makes the loop unroll."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from fusejit import ops
from fusejit.expansion.windows import Extent, RaggedReduce, capacity_of, count_of, shape_for
from fusejit.ir import Value, apply, apply_many
from fusejit.nests.scalars import integer
from fusejit.ops.sources import INDEX
from fusejit.regions.rules import StopGradient
from fusejit.rolling import ragged
from fusejit.rolling.builder import NestBuilder, open_nest
from fusejit.rolling.mixed import as_one_type, number_type
from fusejit.rolling.picking import Picking, running_sum, true_positions
from fusejit.rolling.ragged import METHODS, Ragged, common_extents, conformed, extents_of, new_ragged
from fusejit.rolling.ragged_makers import counting
from fusejit.tracing.conversion import asarray, parts_of, value_of
from fusejit.tracing.host import Request
from fusejit.tracing.trace import Function, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap

ELEMENTWISE_FUNCTIONS = (np.where, np.clip, np.real, np.imag, np.zeros_like, np.ones_like, np.full_like)
NONZERO = (np.nonzero, np.ndarray.nonzero, np.flatnonzero, np.where)
LONGEST_MEDIAN = 256
Axes = int | Sequence[int] | None


def elementwise(function: Function, *args: Any, out: Any = None, **options: Any) -> Any:
    (target,) = out if type(out) is tuple else (out,)
    if options.keys() - {"dtype"}:
        raise refuse("these options cannot be compiled for a slice whose length changes.")
    extents = common_extents([operand for operand in args if operand is not None])
    result = function(*[conformed(operand, extents) for operand in args], **options)
    if not isinstance(result, Tracer):
        raise refuse("this operation cannot be compiled for a slice whose length changes.")
    made = new_ragged(result.value, extents) if result.ndim else result
    if target is None:
        return made
    np.zeros((), result.dtype).astype(target.dtype, casting="same_kind")
    ragged.assign(target, made)
    return target


def _axes(x: Any, axis: Axes) -> tuple[int, ...]:
    return tuple(range(x.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))


def _folded(kind: str, value: Value, extents: Sequence[Extent], axes: Sequence[int], keepdims: bool) -> Any:
    counts = [integer(count_of(extents[axis])) for axis in axes]
    op = RaggedReduce(kind, tuple(axes), tuple(capacity_of(extents[axis]) for axis in axes))
    if kind in ("maximum", "minimum"):
        for count in counts:
            open_nest().require(
                count > 0, lambda: ValueError("zero-size array to a reduction with no identity")
            )
    if value.dtype.kind == "c" and kind != "add":
        raise refuse("this reduction of complex numbers cannot be compiled for a slice whose length changes.")
    kept = [1 if axis in axes else n for axis, n in enumerate(extents) if keepdims or axis not in axes]
    total = ops.reshape(ops.partwise(lambda part: apply(op, part, *counts), value), shape_for(kept))
    result = new_ragged(total, kept)
    if type(result) is Ragged:
        open_nest().home(result.storage)  # or each use would sum again
    return result


def _reduction(ufunc: np.ufunc, plain: Function) -> Callable[..., Any]:
    def reduced(x: Ragged, axis: Axes = None, *, keepdims: bool = False) -> Any:
        dtype = np.asarray(plain(np.zeros(1, x.dtype))).dtype
        return _folded(ufunc.__name__, ops.cast(x.value, dtype), x.extents, _axes(x, axis), keepdims)

    return reduced


total = _reduction(np.add, np.sum)


def _count(x: Ragged, axis: Axes) -> Any:
    return functools.reduce(operator.mul, [x.shape[k] for k in _axes(x, axis)])


def _as_float(x: Ragged) -> Any:
    return x if x.dtype.kind in "fc" else astype(x, np.float64)


def mean(x: Ragged, axis: Axes = None, *, keepdims: bool = False) -> Any:
    return np.divide(total(_as_float(x), axis, keepdims=keepdims), _count(x, axis))


def _squared_size(x: Any) -> Any:
    return x * x if x.dtype.kind != "c" else np.real(x) * np.real(x) + np.imag(x) * np.imag(x)


def var(x: Ragged, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    squares = total(_squared_size(x - mean(x, axis, keepdims=True)), axis, keepdims=keepdims)
    return np.divide(squares, wrap(ops.ufuncs.maximum(value_of(_count(x, axis) - ddof), 0), Kind.PYTHON))


def _root(squares: Any) -> Any:
    """Flat at zero, as the norm of a whole array is."""
    result = np.where(squares == 0, 0, np.sqrt(squares))
    return result if result.ndim else result[()]


def std(x: Ragged, axis: Axes = None, *, ddof: int = 0, keepdims: bool = False) -> Any:
    return _root(var(x, axis, ddof=ddof, keepdims=keepdims))


def norm(x: Ragged, ord: object = None, axis: Axes = None, keepdims: bool = False) -> Any:
    if ord is not None and not (ord == 2 and len(_axes(x, axis)) == 1):
        raise refuse("this norm cannot be compiled for a slice whose length changes.")
    return _root(total(_squared_size(_as_float(x)), axis, keepdims=keepdims))


def _position(ufunc: np.ufunc, plain: Function) -> Callable[..., Any]:
    def position(x: Ragged, axis: int | None = None) -> Any:
        axes = _axes(x, axis)
        (value,) = apply_many(StopGradient(), x.value)
        best = _folded(ufunc.__name__, value, x.extents, axes, x.ndim > 1).value
        found = ops.ufuncs.equal(value, best) | ops.ufuncs.not_equal(value, value)
        flat = ops.positions(value.shape, axes[0])
        for k in axes[1:]:
            flat = flat * integer(count_of(x.extents[k])) + ops.positions(value.shape, k)
        return _folded("minimum", ops.where(found, flat, np.iinfo(INDEX).max), x.extents, axes, False)

    return position


def median(x: Ragged) -> Any:
    """By counting the smaller elements, which beats a sort only while they are few."""
    if x.ndim != 1 or x.dtype.kind not in "iuf":
        raise refuse("this median cannot be compiled for a slice whose length changes.")
    x, count = _as_float(x), x.shape[0]
    size = value_of(count)
    open_nest().doubt((size > 0) & (size <= LONGEST_MEDIAN), "the median of this slice needs a sort.")
    places = counting(x.extents[0])
    others, own = _with_axes(x, [False, True]), _with_axes(x, [True, False])
    is_earlier = _with_axes(places, [False, True]) < _with_axes(places, [True, False])
    ranks = total((others < own) | ((others == own) & is_earlier), 1)
    low, high = (total(np.where(ranks == k, x, 0)) for k in ((count - 1) // 2, count // 2))
    middle = np.where(count % 2 == 1, low, (low + high) / 2)
    return np.where(np.any(np.isnan(x)), np.nan, middle)[()]


def astype(x: Ragged, dtype: Any) -> Any:
    return new_ragged(ops.cast(x.value, dtype), x.extents)


def copy(x: Ragged) -> Any:
    return new_ragged(x.value, x.extents)


def _with_axes(x: Any, pattern: Sequence[bool]) -> Any:
    """With a new axis wherever `pattern` is false."""
    own = iter(extents_of(x))
    extents = [next(own) if is_own else 1 for is_own in pattern]
    return new_ragged(ops.reshape(x.value, shape_for(extents)), extents)


def _array(x: Any) -> Any:
    return x if type(x) is Ragged else asarray(x)


def matmul(a: Any, b: Any) -> Any:
    a, b = _array(a), _array(b)
    if not (0 < a.ndim <= 2 and 0 < b.ndim <= 2):
        raise refuse("only vectors and matrices whose size changes can be multiplied.")
    if a.ndim == b.ndim == 2 and math.prod(shape_for([*extents_of(a), extents_of(b)[1]])) >= 2**63:
        raise refuse("a product of matrices whose sizes change needs a kernel for each size.")
    inner = [integer(count_of(extent)) for extent in (extents_of(a)[-1], extents_of(b)[0])]
    open_nest().require(ops.ufuncs.equal(*inner), lambda: ValueError("matmul: the inner lengths differ"))
    terms = (_with_axes(a, [True] * a.ndim + [False]) if b.ndim == 2 else a) * b
    if type(terms) is not Ragged:
        return terms.sum(a.ndim - 1, terms.dtype)
    return _folded("add", terms.value, terms.extents, [a.ndim - 1], False)


def outer(a: Any, b: Any) -> Any:
    a, b = _array(a), _array(b)
    if a.ndim != 1 or b.ndim != 1:
        raise refuse("np.outer takes only vectors if their length changes.")
    return _with_axes(a, [True, False]) * b


def gathered(x: Tracer, items: Sequence[Any]) -> Any:
    """`x[indices]`, or `x[i, indices]`, for indices whose number changes."""
    if any(np.result_type(getattr(item, "dtype", item.__class__)).kind not in "iu" for item in items):
        raise refuse("this index cannot be compiled for a slice whose length changes.")
    nest, common = open_nest(), common_extents(items)
    extents, rest = [*common, *x.shape[len(items) :]], x.ndim - len(items)
    shape, indices = shape_for(extents), []
    for item, extent in zip(items, x.shape, strict=False):
        index = ops.broadcast(value_of(conformed(item, common), INDEX), shape_for(common))
        inside = _folded(
            "bitwise_and", (index >= -extent) & (index < extent), common, range(len(common)), False
        )
        nest.require(inside.value, lambda: IndexError("an index is out of bounds"))
        index = ops.where(index < 0, index + extent, index)
        indices.append(ops.broadcast(ops.reshape(index, (*index.shape, *[1] * rest)), shape))
    indices += [ops.positions(shape, axis) for axis in range(len(common), len(shape))]
    return new_ragged(ops.gather(x.value, indices), extents)


FUNCTIONS: dict[object, Callable[..., Any]] = {
    np.sum: total,
    np.prod: _reduction(np.multiply, np.prod),
    **dict.fromkeys((np.max, np.amax), _reduction(np.maximum, np.max)),
    **dict.fromkeys((np.min, np.amin), _reduction(np.minimum, np.min)),
    np.any: _reduction(np.bitwise_or, np.any),
    np.all: _reduction(np.bitwise_and, np.all),
    np.argmax: _position(np.maximum, np.argmax),
    np.argmin: _position(np.minimum, np.argmin),
    np.matmul: matmul,
    operator.matmul: matmul,
    np.dot: matmul,
    np.mean: mean,
    np.median: median,
    np.var: var,
    np.std: std,
    np.linalg.norm: norm,
    np.outer: outer,
    np.copy: copy,
    np.array: copy,
    np.asarray: lambda x: x,
    np.transpose: lambda x: x.T,
    np.size: lambda x: x.size,
    np.shape: lambda x: x.shape,
    np.ndim: lambda x: x.ndim,
    np.flip: lambda x: x[(slice(None, None, -1),) * x.ndim],
    np.count_nonzero: lambda x: total(x != 0),
    np.cumsum: running_sum,
    np.diff: lambda x: x[..., 1:] - x[..., :-1],
}
for _name in (
    "sum",
    "prod",
    "max",
    "min",
    "any",
    "all",
    "argmax",
    "argmin",
    "mean",
    "var",
    "std",
    "dot",
    "copy",
    "cumsum",
):
    METHODS[_name] = FUNCTIONS[getattr(np, _name)]
METHODS |= {"astype": astype, "conj": functools.partial(elementwise, np.conjugate), "fill": ragged.assign}


def _is_position(item: Any) -> bool:
    return item.dtype.kind != "b" if type(item) is Ragged else bool(number_type(item))


def _subscript(x: Any, key: object, *value: object) -> object:
    items = as_one_type(key if type(key) is tuple else (key,))
    if all(map(ragged.is_basic, items)):
        return ragged.set_item(x, key, *value) if value else ragged.get_item(x, key)  # type: ignore[func-returns-value]
    if type(x) is not Ragged and not value and all(map(_is_position, items)):
        return gathered(x, items)
    return Picking(x, key).write(*value) if value else Picking(x, key).read()  # type: ignore[func-returns-value]


def _has_moving_count(nest: NestBuilder, mask: Any) -> bool:
    if type(mask) is not Tracer or mask.concrete is not None:
        return type(mask) is Ragged and mask.ndim == 1
    decide = nest.stretch.decide
    assert decide is not None
    return mask.ndim == 1 and nest.is_innermost and decide(value_of(np.count_nonzero(mask))) is None


def intercept(nest: NestBuilder, request: Request) -> object:
    function, args, kwargs = request.function, request.args, request.kwargs
    is_ragged = any(type(part) is Ragged for part in parts_of([*args, *kwargs.values()]))
    if function is operator.getitem or function is operator.setitem:
        x, key = args[:2]
        is_array = type(x) is Ragged or (isinstance(x, Tracer) and x.is_mutable)
        if is_array and (is_ragged or ragged.has_moving_slice(key)):
            return _subscript(x, key, *args[2:])
    if function in NONZERO and len(args) == 1 and _has_moving_count(nest, args[0]):
        positions = true_positions(cast(Ragged, args[0]))
        return positions if function is np.flatnonzero else (positions,)
    if not is_ragged:
        return NotImplemented
    if function == np.add.at:
        return Picking(cast(Ragged, args[0]), args[1]).add(args[2])  # type: ignore[func-returns-value]
    if function in FUNCTIONS:
        return FUNCTIONS[function](*args, **kwargs)
    is_operator = getattr(function, "__module__", None) == "_operator" or function is abs
    if (
        (isinstance(function, np.ufunc) and not function.signature)
        or is_operator
        or function in ELEMENTWISE_FUNCTIONS
    ):
        assert callable(function)
        return elementwise(function, *args, **kwargs)
    raise refuse(f"{request.name} cannot be compiled for a slice whose length changes.")
