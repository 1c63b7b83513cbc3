"""`np.fft` and `scipy.fft`."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import Value, apply
from fusejit.ops import boxes
from fusejit.ops.fourier import OPPOSITE_NORM, Fft, Irfft, Rfft
from fusejit.surface.functions.support import (
    deliver,
    new_array,
    one_axis,
    only_defaults,
    order_of,
    reject,
    small_like,
    some_axes,
    static,
    traced,
)
from fusejit.surface.registry import implements
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.tracer import Tracer


def _fitted(x: Value, axis: int, length: int) -> Value:
    """Cropped, or padded with zeros."""
    kept = ops.take_span(x, axis, range(min(length, x.shape[axis])))
    return ops.pad(kept, boxes.whole(kept.shape), (*x.shape[:axis], length, *x.shape[axis + 1 :]))


def _transform(
    kind: str,
    a: ArrayLike,
    lengths: Sequence[int] | None,
    axes: Sequence[int] | None,
    norm: str | None,
    keeps_order: bool,
) -> Tracer:
    x, lengths, norm = traced(a), static(lengths), norm or "backward"
    if axes is None:
        axes = range(-(x.ndim if lengths is None else len(lengths)), 0)
    axes = tuple(one_axis(axis, x.ndim) for axis in axes)
    only_defaults(kind, axes=not axes or len(set(axes)) < len(axes))
    function = getattr(np.fft, kind + "n")
    if lengths is None:
        lengths = [x.shape[axis] for axis in axes]
        lengths[-1] = 2 * (lengths[-1] - 1) if kind == "irfft" else lengths[-1]
    if len(lengths) != len(axes):
        reject(function, x, lengths, axes)
    lengths = [x.shape[axis] if n == -1 else n for axis, n in zip(axes, lengths, strict=True)]
    sample = function(small_like(x), [min(n, 2) for n in lengths], axes, norm)

    real = np.finfo(np.promote_types(sample.dtype, np.float32)).dtype
    value = ops.cast(x.value, real if kind == "rfft" else np.result_type(real, np.complex64))
    for axis, length in zip(axes, lengths, strict=True):
        value = _fitted(value, axis, length // 2 + 1 if kind == "irfft" and axis == axes[-1] else length)
    if kind == "irfft":
        value = apply(Irfft(axes, norm, lengths[-1]), value)
    else:
        value = apply(Rfft(axes, norm) if kind == "rfft" else Fft(axes, norm, kind == "ifft"), value)
    return new_array(ops.cast(value, sample.dtype), order_of(sample) if keeps_order else None)


def _register(kind: str) -> None:
    def numpy_1d(
        a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None, out: Tracer | None = None
    ) -> Tracer:
        return deliver(_transform(kind, a, None if n is None else [n], [axis], norm, True), out, "same_kind")

    # `overwrite_x` and `workers` permit what they do not require.
    def scipy_1d(
        x: ArrayLike,
        n: int | None = None,
        axis: int = -1,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Tracer:
        return _transform(kind, x, None if n is None else [n], [axis], norm, False)

    implements(getattr(np.fft, kind))(numpy_1d)
    implements(f"scipy.fft.{kind}")(scipy_1d)
    _register_several(kind, "2", (-2, -1))
    _register_several(kind, "n", None)


def _register_several(kind: str, suffix: str, default_axes: Sequence[int] | None) -> None:
    def numpy_nd(
        a: ArrayLike,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default_axes,
        norm: str | None = None,
        out: Tracer | None = None,
    ) -> Tracer:
        return deliver(_transform(kind, a, s, axes, norm, True), out, "same_kind")

    def scipy_nd(
        x: ArrayLike,
        s: Sequence[int] | None = None,
        axes: Sequence[int] | None = default_axes,
        norm: str | None = None,
        overwrite_x: bool = False,
        workers: int | None = None,
    ) -> Tracer:
        return _transform(kind, x, s, axes, norm, False)

    implements(getattr(np.fft, kind + suffix))(numpy_nd)
    implements(f"scipy.fft.{kind}{suffix}")(scipy_nd)


for _kind in ("fft", "ifft", "rfft", "irfft"):
    _register(_kind)


@implements(np.fft.hfft)
def hfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tracer:
    spectrum, norm = tnp.conjugate(traced(a)), OPPOSITE_NORM.get(norm or "backward", norm)
    return _transform("irfft", spectrum, None if n is None else [n], [axis], norm, True)


@implements(np.fft.ihfft)
def ihfft(a: ArrayLike, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tracer:
    norm = OPPOSITE_NORM.get(norm or "backward", norm)
    return tnp.conjugate(_transform("rfft", a, None if n is None else [n], [axis], norm, True))


def _shifting(direction: int) -> Callable[..., Tracer]:
    def shift(x: ArrayLike, axes: Sequence[int] | None = None) -> Tracer:
        x = traced(x)
        axes = some_axes(axes, x.ndim)
        return tnp.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)

    return shift


implements(np.fft.fftshift, "scipy.fft.fftshift")(_shifting(1))
implements(np.fft.ifftshift, "scipy.fft.ifftshift")(_shifting(-1))
