"""`x[mask]` without a size that depends on the data.

A selection keeps the whole array beside the mask. Elementwise work runs on all of it, and a reduction or an
assignment applies the mask. Any other use settles it into an ordinary array, under a guard on the count.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeGuard, TypeVar

import numpy as np

from fusejit import ops
from fusejit.ir import Value
from fusejit.ops.cumulative import cumulative
from fusejit.ops.sorting import indices_along
from fusejit.ops.sources import INDEX
from fusejit.surface import registry, subscripts
from fusejit.surface.functions.support import new_array, require, some_axes, static
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing import conversion
from fusejit.tracing.layout import copy_order
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer

ELEMENTWISE = {np.where, np.clip, np.round, np.around, np.isclose, np.sinc, np.angle, np.astype, np.copy}
ELEMENTWISE |= {np.zeros_like, np.ones_like, np.full_like}
EXTREMES = {np.max: "maximum", np.amax: "maximum", np.min: "minimum", np.amin: "minimum"}
EXTREMES |= {np.nanmax: "fmax", np.nanmin: "fmin"}
REDUCTIONS = {np.sum, np.prod, np.mean, np.var, np.std, np.any, np.all, *EXTREMES}
REDUCTIONS |= {np.nansum, np.nanprod, np.nanmean, np.nanvar, np.nanstd}
# An element that is left out counts for as much as a zero.
ZERO_BLIND = {np.linalg.norm, np.count_nonzero}
METHODS = {
    function.__name__
    for function in (*REDUCTIONS, np.clip, np.round)
    if hasattr(np.ndarray, function.__name__)
}


T = TypeVar("T")


def count_of(mask: Value) -> Value:
    return ops.reduce(np.add, ops.cast(mask, INDEX))


def rank_of(mask: Value) -> Value:
    """For each true element of a vector, the number of true ones before it."""
    return ops.ufuncs.maximum(cumulative(np.add, ops.cast(mask, INDEX), 0) - 1, 0)


def true_positions(mask: Value) -> Value:
    """Of a vector. The plan is guarded on how many there are."""
    count = int(active_trace().force(count_of(mask)))
    if not count:
        return ops.const(0, INDEX, (0,))
    found = ops.const(0, INDEX, (count,))
    return ops.scatter(
        "set", found, [ops.clamp_index(rank_of(mask), count)], ops.positions(mask.shape, 0), mask
    )


def lying_along(vector: Value, axis: int, ndim: int) -> Value:
    return ops.reshape(vector, [vector.size if k == axis else 1 for k in range(ndim)])


def _making_of(value: Value) -> tuple[object, Sequence[Value]]:
    if value.node is not None:
        return (value.op, value.node.outputs.index(value)), value.operands
    nest = active_trace().memory.nest
    return (nest and nest.reading_of(value)) or (value.serial, ())


def same_value(first: Value, second: Value) -> bool:
    """Whether they are computed alike from the same values, as the two masks in `y[x > 0] = x[x > 0]` are."""
    pending, seen = [(first, second)], set()
    while pending:
        a, b = pair = pending.pop()
        if a is b or pair in seen:
            continue
        seen.add(pair)
        (a_key, a_operands), (b_key, b_operands) = map(_making_of, pair)
        if a_key != b_key or len(a_operands) != len(b_operands):
            return False
        pending.extend(zip(a_operands, b_operands, strict=True))
    return True


class Selection(Tracer):
    """The elements of `whole` along `axis` at which the vector `mask` is true.

    Until it settles, the slots that describe a tracer's memory are empty, and reading one settles it.
    """

    __slots__ = ("axis", "base", "is_settled", "mask", "whole")

    def __init__(
        self, whole: Tracer, mask: Value, axis: int, base: tuple[Selection, object] | None = None
    ) -> None:
        self.whole, self.mask, self.axis = whole, mask, axis
        self.base = base  # for a view: the selection that it is of, and the key
        self._dtype, self.kind, self.is_settled = whole.dtype, Kind.ARRAY, False
        self._trace, self.origin, self.is_swapped = whole._trace, None, False

    @property
    def ndim(self) -> int:
        return len(self.shape) if self.is_settled else int(self.whole.ndim)

    @property
    def concrete(self) -> None:
        return None

    @property
    def is_lazy(self) -> bool:
        is_open = not (self.is_settled or self._trace.is_eager)
        return is_open and (self.base is None or self.base[0].is_lazy)

    @property
    def elements(self) -> Value:
        return self.whole.elements if self.is_lazy else self.value

    @property
    def spread_mask(self) -> Tracer:
        return new_array(lying_along(self.mask, self.axis, self.ndim))

    def _settle(self) -> None:
        if self.base is not None:
            result = subscripts.get_item(*self.base)
        else:
            whole, index = self.whole, true_positions(self.mask)
            shape = (*whole.shape[: self.axis], index.size, *whole.shape[self.axis + 1 :])
            spread = ops.broadcast(lying_along(index, self.axis, self.ndim), shape)
            order = (self.axis, *[k for k in copy_order(whole.shape, whole.strides) if k != self.axis])
            result = new_array(ops.gather(whole.value, indices_along(spread, self.axis)), order)
        Tracer.__init__(self, result.storage, result.lenses, result.shape, result.strides, result.dtype)
        self.is_settled = True

    def __getattr__(self, name: str) -> Any:
        if name in Tracer.__slots__ and not self.is_settled:
            self._settle()
            return getattr(self, name)
        if self.is_lazy and name in METHODS:
            return partial(getattr(np, name), self)
        if self.is_lazy and name in ("astype", "copy"):
            return lambda *args, **options: self._after(getattr(self.whole, name)(*args, **options))
        return super().__getattr__(name)

    def _after(self, result: Tracer) -> Tracer:
        """The selection that is `result`, made by elementwise work on the whole."""
        return (
            self
            if result is self.whole
            else Selection(result, self.mask, result.ndim - self.ndim + self.axis)
        )

    def __getitem__(self, key: object) -> Tracer:
        entries = key if type(key) is tuple else (key,)
        first = entries[0] if entries else None
        keeps_rows = type(first) is slice and all(
            end is None for end in (first.start, first.stop, first.step)
        )
        is_basic = all(entry is None or type(entry) in (int, slice) for entry in entries)
        if self.is_lazy and self.axis == 0 and keeps_rows and is_basic:
            return Selection(self.whole[key], self.mask, 0, (self, key))
        return super().__getitem__(key)

    def lines_up_with(self, other: object) -> bool:
        """Whether `other` broadcasts against the whole as it would against the selection."""
        from_end = self.ndim - self.axis
        if is_lazy(other):
            return other.ndim - other.axis == from_end and same_value(other.mask, self.mask)
        shape = () if other is None else conversion.shape_of(other)
        return len(shape) < from_end or shape[-from_end] == 1


def is_lazy(x: object) -> TypeGuard[Selection]:
    return type(x) is Selection and x.is_lazy


def whole_of(x: T) -> T | Tracer:
    return x.whole if is_lazy(x) else x


def _product(a: object, b: object) -> object:
    """`a @ b`, of vectors and matrices."""
    if not is_lazy(a) or a.axis or a.ndim > 2:
        return NotImplemented
    if a.ndim == 2 and not is_lazy(b) and len(conversion.shape_of(b)) in (1, 2):
        return Selection(a.whole @ b, a.mask, 0)
    if a.ndim == 1 and is_lazy(b) and b.ndim == 1 and a.lines_up_with(b):
        return tnp.sum(terms := a * b, dtype=terms.dtype)
    return NotImplemented


@registry.hook("lazy_ufunc")
def _call_ufunc(ufunc: np.ufunc, inputs: Sequence[object], options: dict[str, Any]) -> object:
    """A ufunc's plain call. NotImplemented if no operand is a lazy selection, or if they must settle."""
    if Selection not in map(type, inputs):
        return NotImplemented
    if ufunc is np.matmul and not options:
        return _product(*inputs)
    outs, chosen = options.get("out", ()), next(filter(is_lazy, inputs), None)
    if chosen is None or ufunc.signature or "where" in options or not all(map(is_lazy, outs)):
        return NotImplemented
    if not all(map(chosen.lines_up_with, (*inputs, *outs))):
        return NotImplemented
    operands = list(map(whole_of, inputs))
    if ufunc is np.power and is_lazy(inputs[1]) and inputs[1].dtype.kind == "i":
        operands[1] = tnp.where(inputs[1].spread_mask, operands[1], 0)  # a negative one would raise
    if outs:
        ufunc(*operands, **options | {"out": tuple(map(whole_of, outs))})
        return outs if len(outs) > 1 else outs[0]
    results = ufunc(*operands, **options)
    return tuple(map(chosen._after, results)) if ufunc.nout > 1 else chosen._after(results)


@registry.hook("lazy_function")
def _call_function(
    function: Callable[..., Tracer], args: Sequence[object], options: dict[str, object]
) -> object:
    """As `_call_ufunc`, for a NumPy function."""
    operands = (*args, *options.values())
    chosen = next(filter(is_lazy, operands), None)
    if chosen is None:
        return NotImplemented
    if function is np.dot and len(operands) == 2:
        return _product(*operands)
    if function not in ELEMENTWISE | REDUCTIONS | ZERO_BLIND or len(args) < (
        3 if function is tnp.where else 1
    ):
        return NotImplemented
    try:
        given = inspect.signature(registry.FUNCTIONS[function]).bind(*args, **options).arguments
    except TypeError:
        return NotImplemented
    if any(given.get(option) is not None for option in ("out", "shape", "where", "mean")):
        return NotImplemented
    if function not in ELEMENTWISE:
        return _reduced(function, chosen, given) if args[0] is chosen else NotImplemented
    if not all(chosen.lines_up_with(x) for x in operands if isinstance(x, np.ndarray | list | tuple)):
        return NotImplemented
    return chosen._after(function(*map(whole_of, args), **{k: whole_of(x) for k, x in options.items()}))


def _reduced(function: Callable[..., Tracer], chosen: Selection, given: dict[str, Any]) -> object:
    options = dict(list(given.items())[1:])
    axes, whole = some_axes(options.get("axis"), chosen.ndim), chosen.whole
    if chosen.axis not in axes:
        dropped = 0 if static(options.get("keepdims")) else sum(axis < chosen.axis for axis in axes)
        if options.get("ord") is not None and len(axes) > 1:
            return NotImplemented
        return Selection(function(whole, **options), chosen.mask, chosen.axis - dropped)
    if function in ZERO_BLIND:
        if options.get("ord") is not None:
            return NotImplemented
        return function(np.where(chosen.spread_mask, whole, np.zeros((), whole.dtype)), **options)
    if function in EXTREMES and options.get("initial") is None:
        kind = EXTREMES[function]
        if whole.dtype.kind == "c" or not whole.size:
            return NotImplemented
        message = f"zero-size array to reduction operation {kind} which has no identity"
        require(ops.reduce(np.maximum, chosen.mask), ValueError, message)
        options["initial"] = ops.neutral_element(kind, whole.dtype)
    return function(whole, **options, where=chosen.spread_mask)
