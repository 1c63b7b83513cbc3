"""The values and gradients of PyTorch's reductions, sorts and products, written in NumPy's."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from fusejit import ops
from fusejit.errors import TraceError
from fusejit.interop.pytorch.pointwise import Rule, call, converted, stopped, widened
from fusejit.interop.pytorch.probes import Probe
from fusejit.ops.sorting import indices_along
from fusejit.plans.interrupts import is_interrupt
from fusejit.surface.functions.selection import is_lazy
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Kind, Tracer, wrap

Dims: TypeAlias = int | Sequence[int] | None


def axis_of(x: Tracer, dim: int) -> int:
    """A tensor with no dimensions takes 0 and -1."""
    return int(normalize_axis_index(operator.index(dim), max(x.ndim, 1)))


def axes_of(x: Tracer, dims: Dims) -> tuple[int, ...] | None:
    """To PyTorch, no dimensions means all of them."""
    listed = () if dims is None else dims if isinstance(dims, Sequence) else (dims,)
    return tuple(axis_of(x, dim) for dim in listed) if listed and x.ndim else None


def along(x: Tracer, function: Callable[[Tracer], Tracer]) -> Tracer:
    """`function`, which keeps the shape and needs an axis."""
    return function(x) if x.ndim else function(x.reshape(1)).reshape(())


def picked(x: Tracer, index: Tracer, axis: int) -> Tracer:
    """At positions that are known to be in bounds."""
    return wrap(ops.gather(x.value, indices_along(index.value, axis)), Kind.ARRAY)


def _accumulating(function: Callable[..., object]) -> Rule:
    def rule(
        probe: Probe, x: Tracer, dim: Dims = None, keepdim: bool = False, *, dtype: object = None
    ) -> Tracer:
        return call(function, widened(x, probe.dtype), axes_of(x, dim), keepdims=keepdim)

    return rule


def _testing(function: Callable[..., object]) -> Rule:
    def rule(probe: Probe, x: Tracer, dim: Dims = None, keepdim: bool = False) -> Tracer:
        axes = () if isinstance(dim, Sequence) and not dim else axes_of(x, dim)
        return call(function, x, axes, keepdims=keepdim)

    return rule


def _selecting(function: Callable[..., object]) -> Rule:
    return lambda probe, x, dim=None, keepdim=False: call(function, x, axes_of(x, dim), keepdims=keepdim)


def _locating(function: Callable[..., object]) -> Rule:
    def rule(probe: Probe, x: Tracer, dim: int | None = None, keepdim: bool = False) -> Tracer:
        return call(function, x, None if dim is None or not x.ndim else axis_of(x, dim), keepdims=keepdim)

    return rule


def _extreme(reduce: Callable[..., object], locate: Callable[..., object], pairwise: np.ufunc) -> Rule:
    """Along a dimension the first of equal elements takes the whole gradient. Otherwise they share it."""

    def rule(probe: Probe, x: Tracer, dim: Tracer | int | None = None, keepdim: bool = False) -> object:
        if dim is None:
            return call(reduce, x)
        if isinstance(dim, Tracer) and not isinstance(probe.result, tuple):
            return call(pairwise, converted(x, probe.dtype), converted(dim, probe.dtype))
        axis, rows = axis_of(x, operator.index(dim)), x if x.ndim else x.reshape(1)
        index = call(locate, rows, axis, keepdims=True)
        pair = picked(rows, index, axis), index
        return pair if keepdim and x.ndim else tuple(call(np.squeeze, each, axis) for each in pair)

    return rule


def _root(x: Tracer) -> Tracer:
    """Its gradient at zero is zero."""
    return call(np.where, x == 0, 0, call(np.sqrt, x))


class Spread(NamedTuple):
    """The arguments of `var`, as NumPy's."""

    axes: tuple[int, ...] | None
    ddof: float
    keepdims: bool

    @staticmethod
    def of(
        x: Tracer,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Spread:
        dim, unbiased = (None, dim) if type(dim) is bool else (dim, unbiased)
        return Spread(axes_of(x, dim), int(unbiased) if correction is None else float(correction), keepdim)


def check_freedom(x: Tracer, *args: Any, **options: Any) -> None:
    """PyTorch warns of a variance of too few elements, and a small example has few."""
    try:
        axes, ddof, _ = Spread.of(x, *args, **options)
    except (TypeError, IndexError) as error:
        if is_interrupt(error):
            raise
        return  # the call is NumPy's, or nobody's
    count = 2 if is_lazy(x) else x.size if axes is None else math.prod(x.shape[axis] for axis in axes)
    if ddof >= min(count, 2):
        raise TraceError("this variance of a tensor, with so few degrees of freedom, is not compiled.")


def _variance(probe: Probe, x: Tracer, *args: Any, **options: Any) -> Tracer:
    axes, ddof, keepdims = Spread.of(x, *args, **options)
    return call(np.var, widened(x, x.dtype), axes, ddof=ddof, keepdims=keepdims)


def _norm(probe: Probe, x: Tracer, p: object = "fro", dim: Dims = None, keepdim: bool = False) -> Tracer:
    size, axes = abs(widened(x, x.dtype)), axes_of(x, dim)
    if p in ("fro", 2):
        return _root(call(np.sum, size * size, axes, keepdims=keepdim))
    if p in (1, math.inf):
        return call(np.sum if p == 1 else np.max, size, axes, keepdims=keepdim)
    raise TraceError("this norm of a tensor is not compiled.")


def _shifted(x: Tracer, axes: tuple[int, ...] | None) -> tuple[Tracer, Tracer]:
    peak = stopped(call(np.max, x, axes, keepdims=True, initial=-np.inf))
    return x - peak, peak


def _softmax(probe: Probe, x: Tracer, dim: int, dtype: object = None) -> Tracer:
    axes = axes_of(x, dim)
    weights = call(np.exp, _shifted(widened(x, probe.dtype), axes)[0])
    return weights / call(np.sum, weights, axes, keepdims=True)


def _log_softmax(probe: Probe, x: Tracer, dim: int, dtype: object = None) -> Tracer:
    axes = axes_of(x, dim)
    shifted = _shifted(widened(x, probe.dtype), axes)[0]
    return shifted - call(np.log, call(np.sum, call(np.exp, shifted), axes, keepdims=True))


def _logsumexp(probe: Probe, x: Tracer, dim: Dims, keepdim: bool = False) -> Tracer:
    x, axes = widened(x, probe.dtype), axes_of(x, dim)
    peak = _shifted(x, axes)[1]
    peak = call(np.where, call(np.isinf, peak), 0, peak)
    total = call(np.log, call(np.sum, call(np.exp, x - peak), axes, keepdims=True)) + peak
    return total if keepdim else call(np.squeeze, total, axes)


def _running(function: Callable[..., object]) -> Rule:
    def rule(probe: Probe, x: Tracer, dim: int, *, dtype: object = None) -> Tracer:
        terms, axis = widened(x, probe.dtype), axis_of(x, dim)
        if probe.dtype == np.float32 and probe.first.is_cpu:
            terms = converted(terms, np.dtype(np.float64))  # as PyTorch's own running total is
        return along(terms, lambda rows: call(function, rows, axis))

    return rule


def _argsort(
    probe: Probe, x: Tracer, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> Tracer:
    """Equal elements keep their order, whichever way the rest run."""
    axis = axis_of(x, dim)

    def backwards(rows: Tracer) -> Tracer:
        order = call(np.argsort, call(np.flip, rows, axis), axis, kind="stable")
        return rows.shape[axis] - 1 - call(np.flip, order, axis)

    keys = widened(x, x.dtype)
    return along(keys, backwards if descending else lambda rows: call(np.argsort, rows, axis, kind="stable"))


def _sort(
    probe: Probe, x: Tracer, dim: int = -1, descending: bool = False, *, stable: bool = False
) -> object:
    index = _argsort(probe, x, dim, descending)
    return picked(x, index, axis_of(x, dim)) if x.ndim else x.copy(), index


def _product(function: Callable[..., object]) -> Rule:
    return lambda probe, x, other: call(function, widened(x, probe.dtype), widened(other, probe.dtype))


def _in_bounds(index: Tracer, extent: int, error: type[Exception]) -> Tracer:
    """A negative index does not count from the end."""
    ok = ((index >= 0) & (index < extent)).value
    active_trace().require(ok, lambda: error(f"an index is out of bounds for a dimension of size {extent}"))
    return wrap(ops.clamp_index(ops.cast(index.value, np.int64), extent), Kind.ARRAY)


def _gather(probe: Probe, x: Tracer, dim: int, index: Tracer) -> Tracer:
    if not (x.ndim and x.size and index.ndim == x.ndim):
        raise TraceError("this gather from a tensor is not compiled.")
    axis = axis_of(x, dim)
    return picked(x, _in_bounds(index, x.shape[axis], RuntimeError), axis)


def _nonzero(probe: Probe, x: Tracer, *, as_tuple: bool = False) -> object:
    return tuple(np.nonzero(call(np.atleast_1d, x))) if as_tuple else call(np.argwhere, x)


REDUCTIONS: dict[str, Rule] = {
    **{name: _accumulating(getattr(np, name)) for name in ("sum", "mean", "prod")},
    **{name: _testing(getattr(np, name)) for name in ("all", "any")},
    **{name: _selecting(getattr(np, name)) for name in ("amax", "amin")},
    **{name: _locating(getattr(np, name)) for name in ("argmax", "argmin")},
    **{name: _running(getattr(np, name)) for name in ("cumsum", "cumprod")},
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _product(np.matmul)),
    "outer": _product(np.outer),
    "max": _extreme(np.max, np.argmax, np.maximum),
    "min": _extreme(np.min, np.argmin, np.minimum),
    "var": _variance,
    "std": lambda probe, x, *args, **options: _root(_variance(probe, x, *args, **options)),
    "norm": _norm,
    "trace": lambda probe, x: call(np.trace, widened(x, probe.dtype)),
    "softmax": _softmax,
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "sort": _sort,
    "argsort": _argsort,
    "gather": _gather,
    "take": lambda probe, x, index: call(np.take, x, index),
    "nonzero": _nonzero,
}
