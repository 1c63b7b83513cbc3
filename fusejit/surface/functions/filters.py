"""Linear filters of `scipy.ndimage` and `scipy.signal`, as sums of shifted slices."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusejit.ops import is_float, positions
from fusejit.surface.functions.support import (
    along,
    converted,
    deliver,
    new_array,
    one_axis,
    only_defaults,
    some_axes,
    static,
    traced,
)
from fusejit.surface.option_types import Ints, PlainArray
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.trace import refuse
from fusejit.tracing.tracer import Tracer

# A filter with more weights than this is a reduction over windows.
UNROLLED_WEIGHTS = 32
# `scipy.ndimage` takes a weight, or a difference of two, up to this size for zero.
NEGLIGIBLE = float(np.finfo(np.float64).eps)
NDIMAGE_MODES = {
    "reflect": "symmetric",
    "mirror": "reflect",
    "nearest": "edge",
    "wrap": "wrap",
    "constant": "constant",
}
SIGNAL_BOUNDARIES = {"fill": "constant", "wrap": "wrap", "symm": "symmetric"}


def _padded(x: Tracer, widths: Sequence[Sequence[int]], mode: str, fill: ArrayLike) -> Tracer:
    return tnp.pad(x, widths, mode, **({"constant_values": fill} if mode == "constant" else {}))


def _correlated(padded: Tracer, weights: Tracer, skips_zeros: bool) -> Tracer:
    """Wherever the weights fit. With `skips_zeros`, a weight of zero ignores even a NaN."""
    windows = traced(np.lib.stride_tricks.sliding_window_view(padded, weights.shape))
    shape, known = windows.shape[: weights.ndim], weights.concrete
    if weights.size > UNROLLED_WEIGHTS or known is None:
        if skips_zeros:
            windows = tnp.where((weights == 0) & ~tnp.isfinite(windows), 0, windows)
        return tnp.sum(windows * weights, tuple(range(-weights.ndim, 0)), padded.dtype).copy()
    total = np.zeros(shape, padded.dtype)
    for start, weight in np.ndenumerate(known):
        if weight or not skips_zeros:
            total = total + weight * padded[tuple(slice(k, k + n) for k, n in zip(start, shape, strict=True))]
    return traced(total).copy()


def _image(image: ArrayLike, mode: str, output: Tracer | None) -> Tracer:
    x = traced(image)
    only_defaults(
        "scipy.ndimage",
        mode=not isinstance(mode, str) or mode not in NDIMAGE_MODES,
        output=output is not None,
    )
    if not is_float(x.dtype) or x.dtype.itemsize < 4 or not x.size:
        raise refuse("scipy.ndimage is compiled only for float32 and float64 images that are not empty.")
    return x


def _unless_like(output: Tracer | None, image: ArrayLike) -> Tracer | None:
    """None for an array that takes the result as it is, or for the image's own dtype."""
    x = traced(image)
    if isinstance(output, np.dtype) and output == x.dtype:
        return None
    return (
        None if isinstance(output, Tracer) and (output.shape, output.dtype) == (x.shape, x.dtype) else output
    )


def _weights(given: ArrayLike, flip: bool) -> Tracer:
    if traced(given).dtype.kind == "c":
        raise refuse("scipy.ndimage is compiled only for real weights.")
    return traced(tnp.flip(traced(given)) if flip else given, np.float64)


def _surrounded(x: Tracer, window: Sequence[int], mode: str, cval: float, flip: bool) -> Tracer:
    """In float64, as SciPy does."""
    widths = [(n // 2, (n - 1) // 2)[:: -1 if flip else 1] for n in window]
    return _padded(converted(x, np.float64), widths, NDIMAGE_MODES[mode], cval)


def _as_scipy_takes(weights: Tracer, taken: Tracer) -> Tracer:
    """SciPy's tests of the weights move no derivative."""
    if weights.concrete is not None:
        return traced(taken)
    return new_array(with_derivative_of(weights.value, taken.value))


def _filtered(x: Tracer, given: ArrayLike, mode: str, cval: float, flip: bool) -> Tracer:
    weights = _weights(given, flip)
    if weights.ndim != x.ndim or not weights.size:
        raise RuntimeError("filter weights array has incorrect shape.")
    weights = _as_scipy_takes(weights, tnp.where(abs(weights) > NEGLIGIBLE, weights, 0))
    padded = _surrounded(x, weights.shape, mode, cval, flip)
    return converted(_correlated(padded, weights, skips_zeros=True), x.dtype)


def _filtered_along(
    x: Tracer, given: ArrayLike, axis: int, mode: str, cval: float, flip: bool = False
) -> Tracer:
    line, axis = _weights(given, flip), one_axis(axis, x.ndim)
    if line.ndim != 1 or not line.size:
        raise RuntimeError("no filter weights given")
    window, half = [line.size if k == axis else 1 for k in range(x.ndim)], line.size // 2
    padded = _surrounded(x, window, mode, cval, flip)
    if half and line.size % 2:
        # SciPy reads only the first half of a line that is even or odd about its centre.
        mirrored, rest = line[:half][::-1], line[half + 1 :]
        is_even, is_odd = (~tnp.any(abs(rest - sign * mirrored) > NEGLIGIBLE) for sign in (1, -1))
        if (known := line.concrete) is not None and line.size <= UNROLLED_WEIGHTS and (is_even or is_odd):
            return converted(_paired(padded, known, axis, bool(is_even)), x.dtype)
        rest = tnp.where(is_even, mirrored, tnp.where(is_odd, -mirrored, rest))
        line = _as_scipy_takes(line, tnp.concatenate([line[: half + 1], rest]))
    return converted(_correlated(padded, line.reshape(window), skips_zeros=False), x.dtype)


def _paired(padded: Tracer, line: PlainArray, axis: int, is_even: bool) -> Tracer:
    """Opposite samples meet before their weight, so that an offset cancels exactly from a difference."""
    length, half = padded.shape[axis] - line.size + 1, line.size // 2
    samples = [padded[along(axis, slice(k, k + length))] for k in range(line.size)]
    total: Tracer = samples[half] * line[half]
    for k in range(half):
        total = total + (samples[k] + samples[-1 - k] if is_even else samples[k] - samples[-1 - k]) * line[k]
    return total.copy()


def _register_ndimage(name: str, flip: bool) -> None:
    @implements(f"scipy.ndimage.{name}")
    def everywhere(
        input: ArrayLike,
        weights: ArrayLike,
        output: Tracer | None = None,
        mode: str = "reflect",
        cval: float = 0.0,
    ) -> Tracer:
        return _filtered(_image(input, mode, output), weights, mode, cval, flip)

    @implements(f"scipy.ndimage.{name}1d")
    def along_one_axis(
        input: ArrayLike,
        weights: ArrayLike,
        axis: int = -1,
        output: Tracer | None = None,
        mode: str = "reflect",
        cval: float = 0.0,
        origin: int = 0,
    ) -> Tracer:
        only_defaults(f"scipy.ndimage.{name}1d", origin=static(origin) != 0)
        x = _image(input, mode, _unless_like(output, input))
        return deliver(
            _filtered_along(x, weights, axis, mode, cval, flip),
            output if isinstance(output, Tracer) else None,
        )


_register_ndimage("correlate", flip=False)
_register_ndimage("convolve", flip=True)


@implements("scipy.ndimage.laplace")
def laplace(
    input: ArrayLike, output: Tracer | None = None, mode: str = "reflect", cval: float = 0.0
) -> Tracer:
    x = _image(input, mode, output)
    first, *others = (_filtered_along(x, [1, -2, 1], axis, mode, cval) for axis in range(x.ndim))
    return sum(others, first)


@implements("scipy.ndimage.sobel")
def sobel(
    input: ArrayLike, axis: int = -1, output: Tracer | None = None, mode: str = "reflect", cval: float = 0.0
) -> Tracer:
    x = _filtered_along(_image(input, mode, output), [-1, 0, 1], axis, mode, cval)
    for other in range(x.ndim):
        if (other,) != some_axes(axis, x.ndim):
            x = _filtered_along(x, [1, 2, 1], other, mode, cval)
    return x


def _for_each_axis(x: Tracer, sizes: ArrayLike) -> Iterator[tuple[int, Any]]:
    sizes = static(sizes)
    if np.ndim(sizes) and np.size(sizes) != x.ndim:
        raise RuntimeError("sequence argument must have length equal to input rank")
    return enumerate(np.broadcast_to(sizes, x.ndim).tolist())


def _running_mean(x: Tracer, size: int, axis: int, mode: str, cval: float) -> Tracer:
    """SciPy keeps a running sum, which is NaN for good once a NaN or an infinity has left the window."""
    axis = one_axis(axis, x.ndim)
    padded = _surrounded(x, [size if k == axis else 1 for k in range(x.ndim)], mode, cval, flip=False)
    places = new_array(positions(padded.shape, axis))
    first = tnp.where(tnp.isfinite(padded), padded.shape[axis], places).min(axis, keepdims=True)
    factor = tnp.where(new_array(positions(x.shape, axis)) > first, np.nan, 1).astype(x.dtype)
    means = _filtered_along(x, np.full(size, 1 / size), axis, mode, cval)
    return new_array(means.value * factor.value)


@implements("scipy.ndimage.uniform_filter")
def uniform_filter(
    input: ArrayLike, size: Ints = 3, output: Tracer | None = None, mode: str = "reflect", cval: float = 0.0
) -> Tracer:
    x = _image(input, mode, output).copy()
    for axis, width in _for_each_axis(x, size):
        x = _running_mean(x, width, axis, mode, cval) if width > 1 else x
    return x


@implements("scipy.ndimage.gaussian_filter")
def gaussian_filter(
    input: ArrayLike,
    sigma: float | Sequence[float],
    order: Ints = 0,
    output: Tracer | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
) -> Tracer:
    x = _image(input, mode, _unless_like(output, input))
    for (axis, width), (_, k) in zip(_for_each_axis(x, sigma), _for_each_axis(x, order), strict=True):
        x = _filtered_along(x, _bell(width, k if width > 1e-15 else 0, truncate), axis, mode, cval)
    return deliver(x, output if isinstance(output, Tracer) else None)


@implements("scipy.ndimage.gaussian_filter1d")
def gaussian_filter1d(
    input: ArrayLike,
    sigma: float,
    axis: int = -1,
    order: int = 0,
    output: Tracer | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
    truncate: float = 4.0,
) -> Tracer:
    only_defaults("gaussian_filter1d", sigma=not static(sigma) > 0)
    return _filtered_along(
        _image(input, mode, output), _bell(static(sigma), static(order), truncate), axis, mode, cval
    )


def _bell(width: float, order: int, truncate: float) -> ArrayLike:
    """The weights whose correlation is that derivative of the smoothed image."""
    if order < 0:
        raise ValueError("order must be non-negative")
    radius = int(static(truncate) * width + 0.5) if width > 0 else 0
    weights = np.exp(-0.5 / (width * width or 1) * np.arange(-radius, radius + 1) ** 2)
    if not order:
        return np.asarray(weights / weights.sum())
    hermite = np.polynomial.hermite_e.hermeval(np.arange(-radius, radius + 1) / width, [0] * order + [1])
    return np.asarray(weights / weights.sum() * hermite / width**order)


@implements("scipy.ndimage.uniform_filter1d")
def uniform_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Tracer | None = None,
    mode: str = "reflect",
    cval: float = 0.0,
) -> Tracer:
    if (size := static(size)) < 1:
        raise RuntimeError("incorrect filter size")
    return _running_mean(_image(input, mode, output), size, axis, mode, cval)


@implements("scipy.signal.convolve2d")
def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: float = 0
) -> Tracer:
    x, weights = traced(in1), traced(in2)
    if x.ndim != 2 or weights.ndim != 2:
        raise ValueError("convolve2d inputs must both be 2-D arrays")
    dtype = np.result_type(x.dtype, weights.dtype)
    only_defaults(
        "convolve2d", mode=mode not in ("full", "same", "valid"), boundary=boundary not in SIGNAL_BOUNDARIES
    )
    if (
        dtype.kind == "b"
        or dtype == np.float16
        or np.any(np.greater(weights.shape, x.shape))
        or not weights.size
    ):
        raise refuse("convolve2d is compiled only for numbers, with a kernel no larger than the image.")
    widths = [
        {"full": (n - 1, n - 1), "same": (n // 2, (n - 1) // 2), "valid": (0, 0)}[mode] for n in weights.shape
    ]
    padded = _padded(converted(x, dtype), widths, SIGNAL_BOUNDARIES[boundary], fillvalue)
    return _correlated(padded, traced(tnp.flip(weights), dtype), skips_zeros=False)


@implements("scipy.signal.correlate2d")
def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: float = 0
) -> Tracer:
    weights = traced(in2)
    weights = tnp.flip(weights.conj() if weights.dtype.kind == "c" else weights)
    if mode != "same":
        return convolve2d(in1, weights, mode, boundary, fillvalue)
    # An even kernel has its centre on the other side than in a convolution.
    full = convolve2d(in1, weights, "full", boundary, fillvalue)
    spans = [slice(k // 2, k // 2 + n) for k, n in zip(weights.shape, traced(in1).shape, strict=True)]
    return full[tuple(spans)].copy()
