"""Functions that return views: adding, removing, moving and splitting axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import Array, Shape, Value
from fusejit.surface.functions.support import (
    along,
    dummy_like,
    one_axis,
    only_defaults,
    reject,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Axes, Ints, PlainArray
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.lenses import Indexed
from fusejit.tracing.trace import active_trace
from fusejit.tracing.tracer import Tracer


@implements(np.squeeze, method="squeeze")
def squeeze(a: ArrayLike, axis: Axes = None) -> Tracer | np.generic:
    x = traced(a)
    shape = np.squeeze(dummy_like(x), static(axis)).shape
    if shape != x.shape:
        return x.reshape(shape)
    return a if isinstance(a, np.generic) else x


@implements(np.expand_dims)
def expand_dims(a: ArrayLike, axis: Ints) -> Tracer:
    x = traced(a)
    return x.reshape(np.expand_dims(dummy_like(x), static(axis)).shape)


@implements(np.swapaxes, method="swapaxes")
def swapaxes(a: ArrayLike, axis1: int, axis2: int) -> Tracer:
    x = traced(a)
    first, second = one_axis(axis1, x.ndim), one_axis(axis2, x.ndim)
    return x.transpose([{first: second, second: first}.get(k, k) for k in range(x.ndim)])


def _permuted_by(function: Callable[..., PlainArray], a: ArrayLike, *options: object) -> Tracer:
    """NumPy permutes an empty array whose extents are the numbers of its axes."""
    x = traced(a)
    return x.transpose(function(np.empty(range(x.ndim)), *static(options)).shape)


@implements(np.moveaxis)
def moveaxis(a: ArrayLike, source: Ints, destination: Ints) -> Tracer:
    return _permuted_by(np.moveaxis, a, source, destination)


@implements(np.rollaxis)
def rollaxis(a: ArrayLike, axis: int, start: int = 0) -> Tracer:
    return _permuted_by(np.rollaxis, a, axis, start)


@implements(np.matrix_transpose, np.linalg.matrix_transpose)
def matrix_transpose(x: ArrayLike, /) -> Tracer:
    return _permuted_by(np.matrix_transpose, x)


@implements(np.flip)
def flip(m: ArrayLike, axis: Axes = None) -> Tracer:
    x = traced(m)
    axes = some_axes(axis, x.ndim)
    return x[tuple(slice(None, None, -1 if k in axes else 1) for k in range(x.ndim))]


@implements(np.flipud)
def flipud(m: ArrayLike) -> Tracer:
    return flip(m, 0)


@implements(np.fliplr)
def fliplr(m: ArrayLike) -> Tracer:
    return flip(m, 1)


@implements(np.rot90)
def rot90(m: ArrayLike, k: int = 1, axes: tuple[int, int] = (0, 1)) -> Tracer:
    x, turns = traced(m), static(k) % 4
    np.rot90(dummy_like(x), turns, static(axes))
    first, second = some_axes(axes, x.ndim)
    flipped = flip(x, [(), (second,), (first, second), (first,)][turns])
    return swapaxes(flipped, first, second) if turns % 2 else flipped


def _at_least(function: Callable[..., PlainArray]) -> Callable[..., object]:
    def at_least(*arys: Tracer) -> Tracer | tuple[Tracer, ...]:
        shaped = [(x, function(dummy_like(x)).shape) for x in map(traced, arys)]
        results = tuple(x if shape == x.shape else x.reshape(shape) for x, shape in shaped)
        return results[0] if len(results) == 1 else results

    return at_least


implements(np.atleast_1d)(_at_least(np.atleast_1d))
implements(np.atleast_2d)(_at_least(np.atleast_2d))
implements(np.atleast_3d)(_at_least(np.atleast_3d))


@implements(np.array_split)
def array_split(ary: ArrayLike, indices_or_sections: Ints, axis: int = 0) -> list[Tracer]:
    x, cuts = traced(ary), static(indices_or_sections)
    lengths = [part.shape[axis] for part in np.array_split(dummy_like(x), cuts, static(axis))]
    edges = [0, *np.ravel(cuts if np.ndim(cuts) else np.cumsum(lengths[:-1])).tolist(), None]
    return [x[along(one_axis(axis, x.ndim), slice(*span))] for span in pairwise(edges)]


@implements(np.split)
def split(ary: ArrayLike, indices_or_sections: Ints, axis: int = 0) -> list[Tracer]:
    np.split(dummy_like(traced(ary)), static(indices_or_sections), static(axis))
    return array_split(ary, indices_or_sections, axis)


def _splitting(function: Callable[..., object], axis: int) -> Callable[..., list[Tracer]]:
    def split_along(ary: ArrayLike, indices_or_sections: Ints) -> list[Tracer]:
        x = traced(ary)
        function(dummy_like(x), static(indices_or_sections))
        return array_split(x, indices_or_sections, min(axis, x.ndim - 1))

    return split_along


implements(np.vsplit)(_splitting(np.vsplit, 0))
implements(np.hsplit)(_splitting(np.hsplit, 1))
implements(np.dsplit)(_splitting(np.dsplit, 2))


def unstack(x: Tracer, /, *, axis: int = 0) -> tuple[Tracer, ...]:
    return tuple(moveaxis(x, axis, 0))


if hasattr(np, "unstack"):  # since NumPy 2.1
    implements(vars(np)["unstack"])(unstack)


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: ArrayLike, subok: bool = False) -> tuple[Tracer, ...]:
    arrays = [traced(x) for x in args]
    shape = np.broadcast_shapes(*[x.shape for x in arrays])
    return tuple(x if x.shape == shape else tnp.broadcast_to(x, shape) for x in arrays)


@implements(np.meshgrid)
def meshgrid(
    *xi: ArrayLike, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> Sequence[Tracer]:
    vectors = [traced(x) for x in xi]
    if indexing not in ("xy", "ij"):
        reject(np.meshgrid, *vectors, indexing=indexing)
    places = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    grids = [
        x.reshape([x.size if k == place else 1 for k in range(len(xi))])
        for x, place in zip(vectors, places, strict=True)
    ]
    grids = grids if static(sparse) else list(broadcast_arrays(*grids))
    container: Callable[[Iterable[Any]], Sequence[Any]] = type(
        np.meshgrid([0], copy=bool(copy), sparse=bool(sparse))
    )
    return container(x.copy() if static(copy) else x for x in grids)


@implements(np.lib.stride_tricks.sliding_window_view)
def sliding_window_view(
    x: ArrayLike, window_shape: Ints, axis: Axes = None, *, subok: bool = False, writeable: bool = False
) -> Tracer:
    # SciPy asks for windows that it never writes to. If it did, its source would be given up.
    only_defaults("sliding_window_view", writeable=static(writeable) and active_trace().visit is None)
    x, window_shape, axis = traced(x), static(window_shape), static(axis)
    shape = np.lib.stride_tricks.sliding_window_view(dummy_like(x), window_shape, axis).shape
    axes = tuple(range(x.ndim) if axis is None else [k % x.ndim for k in np.atleast_1d(axis).tolist()])
    return x.through(Windows(axes, shape), shape, (*x.strides, *[x.strides[k] for k in axes]), frozen=True)


@dataclass(frozen=True)
class Windows(Indexed):
    """Sliding windows: the view has one more axis for each of `axes`."""

    axes: tuple[int, ...]
    shape: Shape

    def indices(self, parent: Shape) -> list[Value]:
        indices = [ops.positions(self.shape, k) for k in range(len(parent))]
        for offset, axis in enumerate(self.axes, len(parent)):
            indices[axis] += ops.positions(self.shape, offset)
        return indices

    def on_array(self, parent: Array) -> Array:
        strides = (*parent.strides, *[parent.strides[k] for k in self.axes])
        return np.lib.stride_tricks.as_strided(parent, self.shape, strides, writeable=False)
