"""Recursive filters, convolutions, cosine transforms and resampling, which SciPy computes between kernels."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from fusejit.ir import apply, apply_many
from fusejit.ops import routines
from fusejit.ops.fourier import OPPOSITE_NORM
from fusejit.surface.functions.support import (
    along,
    converted,
    inexact,
    new_array,
    one_axis,
    only_defaults,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Ints
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached, with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Tracer

LONGEST_PREFILTER = 4096  # its derivative is a dense matrix
PADDING = 12  # SciPy's, for the modes whose prefilter has no exact boundary condition


def _floats(name: str, *given: ArrayLike) -> list[Tracer]:
    arrays = list(map(traced, given))
    dtype = np.result_type(*[x.dtype for x in arrays])
    if dtype.char not in "fdFD" or not all(x.size for x in arrays):
        raise refuse(f"{name} is compiled only for floats of 32 bits or more, and arrays that are not empty.")
    return [converted(x, dtype) for x in arrays]


def _fitted(x: Tracer, axis: int, length: int) -> Tracer:
    """Cropped, or padded with zeros."""
    widths = [(0, max(length - n, 0) if k == axis else 0) for k, n in enumerate(x.shape)]
    return tnp.pad(x[along(axis, slice(length))], widths)


def _with_values(
    op: routines.PlainRoutine, inputs: Sequence[Tracer], surrogates: Sequence[Tracer]
) -> list[Tracer]:
    values = apply_many(op, *[detached(x.value) for x in inputs])
    return [new_array(with_derivative_of(x.value, y)) for x, y in zip(surrogates, values, strict=True)]


def _filtered(b: Tracer, a: Tracer, x: Tracer) -> Tracer:
    """Along the last axis."""
    rows = x.reshape(-1, x.shape[-1]).value
    return new_array(apply(routines.LinearFilter(), b.value, a.value, rows)).reshape(x.shape)


def _with_state(b: Tracer, a: Tracer, x: Tracer, state: Tracer) -> tuple[Tracer, Tracer]:
    length, order = x.shape[-1], state.shape[-1]
    y = _filtered(b, a, x) + _filtered(a[:1], a, _fitted(state, x.ndim - 1, length))
    final = _fitted(state[..., length:], x.ndim - 1, order)
    lags = np.add.outer(np.arange(1, order + 1), np.arange(order))
    for weights, signal in ((b, x), (-a, y)):
        latest = _fitted(signal[..., ::-1], x.ndim - 1, order)
        final = final + latest @ (_fitted(weights, 0, 2 * order) / a[0])[lags]
    return y, final


@implements("scipy.signal.lfilter")
def lfilter(b: ArrayLike, a: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> object:
    top, bottom, signal, *state = _floats("lfilter", b, a, x, *([] if zi is None else [zi]))
    top, bottom = tnp.atleast_1d(top), tnp.atleast_1d(bottom)
    only_defaults("lfilter", b=top.ndim > 1, a=bottom.ndim > 1, x=not signal.ndim)
    axis = one_axis(axis, signal.ndim)
    if not state:
        return tnp.moveaxis(_filtered(top, bottom, tnp.moveaxis(signal, axis, -1)), -1, axis).copy()
    shape = (*signal.shape[:axis], max(top.size, bottom.size) - 1, *signal.shape[axis + 1 :])
    only_defaults("lfilter", zi=state[0].ndim != signal.ndim or state[0].shape[axis] != shape[axis])
    start = tnp.broadcast_to(state[0], shape)
    results = _with_state(top, bottom, tnp.moveaxis(signal, axis, -1), tnp.moveaxis(start, axis, -1))
    types = ((signal.shape, signal.dtype), (shape, signal.dtype))
    op = routines.PlainRoutine("signal.lfilter", types, (("axis", axis),), ("zi",))
    return tuple(_with_values(op, [top, bottom, signal, start], [tnp.moveaxis(y, -1, axis) for y in results]))


@implements("scipy.signal.sosfilt")
def sosfilt(sos: ArrayLike, x: ArrayLike, axis: int = -1, zi: ArrayLike | None = None) -> object:
    sections, signal, *state = _floats("sosfilt", sos, x, *([] if zi is None else [zi]))
    only_defaults("sosfilt", sos=sections.ndim != 2 or sections.shape[1] != 6, x=not signal.ndim)
    axis = one_axis(axis, signal.ndim)
    shape = (len(sections), *signal.shape[:axis], 2, *signal.shape[axis + 1 :])
    only_defaults("sosfilt", zi=bool(state) and state[0].shape != shape)
    y, finals = tnp.moveaxis(signal, axis, -1), []
    for k, section in enumerate(sections):
        if state:
            y, final = _with_state(section[:3], section[3:], y, tnp.moveaxis(state[0][k], axis, -1))
            finals.append(tnp.moveaxis(final, -1, axis))
        else:
            y = _filtered(section[:3], section[3:], y)
    results = [tnp.moveaxis(y, -1, axis), *([tnp.stack(finals)] if state else [])]
    types = tuple((result.shape, result.dtype) for result in results)
    op = routines.PlainRoutine("signal.sosfilt", types, (("axis", axis),), ("zi",) * len(state))
    results = _with_values(op, [sections, signal, *state], results)
    return tuple(results) if state else results[0]


@implements("scipy.signal.convolve")
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Tracer:
    a, b = _floats("convolve", in1, in2)
    is_valid = mode == "valid"
    if is_valid and all(np.less_equal(a.shape, b.shape)):
        a, b = b, a
    only_defaults(
        "convolve",
        in2=a.ndim != b.ndim or not a.ndim or (is_valid and any(np.less(a.shape, b.shape))),
        mode=mode not in ("full", "same", "valid"),
        method=method not in ("auto", "direct", "fft"),
    )
    if method == "auto":
        method = routines.routine("signal.choose_conv_method")(a.example(), b.example(), mode)
    if a.ndim == 1 and method == "direct":  # this one fuses
        result = tnp.convolve(a, b, "valid" if is_valid else "full")
    else:
        result = new_array(apply(routines.Convolution(not is_valid, method), a.value, b.value))
    centre = tuple(slice((n - 1) // 2, (n - 1) // 2 + m) for m, n in zip(a.shape, b.shape, strict=True))
    return result[centre].copy() if mode == "same" else result


@implements("scipy.signal.correlate")
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> Tracer:
    return convolve(in1, tnp.flip(_floats("correlate", in1, in2)[1]).conj(), mode, method)


def _register_transform(function: str, is_inverse: bool) -> None:
    def several(
        x: ArrayLike,
        type: int = 2,
        s: Ints | None = None,
        axes: Ints | None = None,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Tracer:
        (y,), kind, norm = _floats(function, inexact(x)), static(type), norm or "backward"
        lengths = None if s is None else np.atleast_1d(static(s)).tolist()
        chosen = some_axes(tuple(range(-len(lengths), 0)) if axes is None and lengths else axes, y.ndim)
        lengths = lengths or [y.shape[axis] for axis in chosen]
        is_short = len(lengths) != len(chosen) or min(lengths, default=0) < 1 + (
            (function, kind) == ("dct", 1)
        )
        only_defaults(function, type=kind not in (1, 2, 3, 4), norm=norm not in OPPOSITE_NORM, n=is_short)
        if is_inverse:
            kind, norm = routines.TRANSPOSED_TYPE[kind], OPPOSITE_NORM[norm]
        for axis, length in zip(chosen, lengths, strict=True):
            y = new_array(
                apply(routines.TrigTransform(function, kind, axis, norm), _fitted(y, axis, length).value)
            )
        return y

    def single(
        x: ArrayLike,
        type: int = 2,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Tracer:
        return several(x, type, n, axis, norm)

    name = f"scipy.fft.{'i' * is_inverse}{function}"
    implements(name)(single)
    implements(f"{name}n")(several)


for _function, _is_inverse in itertools.product(("dct", "dst"), (False, True)):
    _register_transform(_function, _is_inverse)


def _spline_weights(fraction: Tracer, order: int) -> list[Tracer]:
    """Of the `order + 1` uniform B-splines that cover a point."""
    weights = [tnp.ones_like(fraction)]
    for degree in range(1, order + 1):
        padded = [0, *weights, 0]
        weights = [
            traced((fraction + (degree - k)) * padded[k] + (k + 1 - fraction) * padded[k + 1]) / degree
            for k in range(degree + 1)
        ]
    return weights


def _folded(index: Tracer, extent: int, mode: str) -> Tracer:
    if mode in ("nearest", "grid-constant") or extent == 1:
        return tnp.clip(index, 0, extent - 1)
    if mode == "grid-wrap":
        return index % extent
    period = 2 * extent if mode in ("reflect", "grid-mirror") else 2 * extent - 2
    return tnp.minimum(index % period, period - (period == 2 * extent) - index % period)


def _resampled(image: Tracer, points: Tracer, order: int, mode: str, cval: Tracer, prefilter: bool) -> Tracer:
    if prefilter and order > 1:
        only_defaults("map_coordinates", input=max(image.shape) > LONGEST_PREFILTER)
        if mode in ("nearest", "grid-constant"):
            padded = (
                tnp.pad(image, PADDING, "edge")
                if mode == "nearest"
                else tnp.pad(image - cval, PADDING) + cval
            )
            image, points = padded, points + PADDING
        for extent in image.shape:
            matrix = routines.routine("ndimage.spline_filter1d")(np.eye(extent), order, 0, mode=mode)
            image = tnp.tensordot(image, matrix, (0, 1))
    taps, is_inside = [], traced(True)
    for point, extent in zip(points, image.shape, strict=True):
        if mode == "constant":
            is_inside = is_inside & (point >= 0) & (point <= extent - 1)
        point = point + (0 if order % 2 else 0.5)
        # On the last sample the slope is the one inside the image.
        floor = tnp.floor(point) - ((point == extent - 1) & (order == 1) & (extent > 1))
        first = floor.astype(np.intp) - order // 2
        taps.append([(first + k, weight) for k, weight in enumerate(_spline_weights(point - floor, order))])
    total = traced(0.0)
    for corner in itertools.product(*taps):
        places = [(index, extent) for (index, _), extent in zip(corner, image.shape, strict=True)]
        sample = image[tuple(_folded(index, extent, mode) for index, extent in places)]
        if mode == "grid-constant":
            inside = functools.reduce(tnp.logical_and, [(index >= 0) & (index < n) for index, n in places])
            sample = tnp.where(inside, sample, cval)
        total = total + sample * math.prod(weight for _, weight in corner)
    return tnp.where(is_inside, total, cval)


@implements("scipy.ndimage.map_coordinates")
def map_coordinates(
    input: ArrayLike,
    coordinates: ArrayLike,
    output: None = None,
    order: int = 3,
    mode: str = "constant",
    cval: float = 0.0,
    prefilter: bool = True,
) -> Tracer:
    (image,), points, fill = _floats("map_coordinates", input), traced(coordinates), traced(cval, np.float64)
    order, prefilter = static(order), bool(static(prefilter))
    only_defaults(
        "map_coordinates",
        input=image.dtype.kind == "c",
        coordinates=points.ndim < 2 or len(points) != image.ndim,
        output=output is not None,
        order=order not in range(6) or (order + 1) ** image.ndim > 64,
        mode=mode
        not in ("constant", "nearest", "mirror", "reflect", "grid-mirror", "grid-wrap", "grid-constant"),
    )
    surrogate = _resampled(
        converted(image, np.float64), converted(points, np.float64), order, mode, fill, prefilter
    )
    options = ("order", order), ("mode", mode), ("prefilter", prefilter)
    op = routines.PlainRoutine(
        "ndimage.map_coordinates", ((points.shape[1:], image.dtype),), options, ("cval",)
    )
    return _with_values(op, [image, points, fill], [converted(surrogate, image.dtype)])[0]
