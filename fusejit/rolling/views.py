"""A view of an array in a nest, as a window on the same variable."""

from __future__ import annotations

from fusejit.expansion.windows import Window
from fusejit.ir.affine import row_major_strides
from fusejit.nests.scalars import plus, times
from fusejit.tracing.lenses import Lens, Picked, Reshaped, Sliced, Stretched, Strided


def seen_through(window: Window, lens: Lens) -> Window | None:
    """None if no strides describe that view."""
    shape, strides = window.shape, window.strides
    if isinstance(lens, Sliced):
        steps = tuple(0 if axis is None else times(strides[axis], lens.box[axis].step) for axis in lens.axes)
        start = window.position([span.start for span in lens.box])
        return window._replace(extents=lens.shape, strides=steps, offset=start)
    if isinstance(lens, Picked):
        start = plus(window.offset, times(lens.position, strides[lens.axis]))
        return window._replace(extents=(*shape[: lens.axis], 1, *shape[lens.axis + 1 :]), offset=start)
    if isinstance(lens, Stretched):
        own = [stride if extent != 1 else 0 for extent, stride in zip(shape, strides, strict=True)]
        return window._replace(extents=lens.shape, strides=(*[0] * (len(lens.shape) - len(own)), *own))
    dense = row_major_strides(shape)
    if any(extent > 1 and a != b for extent, a, b in zip(shape, strides, dense, strict=True)):
        return None
    if isinstance(lens, Strided):
        return window._replace(
            extents=lens.shape, strides=lens.strides, offset=plus(window.offset, lens.offset)
        )
    if isinstance(lens, Reshaped):
        return window._replace(extents=lens.shape, strides=row_major_strides(lens.shape))
    return None
