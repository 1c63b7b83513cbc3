"""Asking PyTorch what a call gives, on tensors that cost nothing.

Dtypes, memory order and errors follow rules that change with its version, its default dtype and autocast.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from fusejit.interop.pytorch.arrays import numpy_dtype, torch_dtype
from fusejit.ir import DType, Shape
from fusejit.surface.functions.selection import is_lazy, whole_of
from fusejit.tracing.layout import Order, copy_order, dense_strides
from fusejit.tracing.trace import Function
from fusejit.tracing.tracer import Tracer


class Probe(NamedTuple):
    """A call that PyTorch has made on small examples, or on meta tensors."""

    function: Function
    args: Sequence[object]
    kwargs: Mapping[str, object]
    result: object

    @property
    def first(self) -> torch.Tensor:
        found = self.result[0] if isinstance(self.result, tuple | list) else self.result
        assert isinstance(found, torch.Tensor)
        return found

    @property
    def dtype(self) -> DType:
        return numpy_dtype(self.first.dtype)

    @property
    def shape(self) -> Shape:
        """True to size only for meta tensors."""
        return tuple(self.first.shape)

    @property
    def promoted(self) -> DType:
        """The dtype in which the first two arguments meet."""
        return numpy_dtype(torch.result_type(*self.args[:2]))  # type: ignore[call-overload]


def order_of(tensor: torch.Tensor) -> Order:
    return copy_order(tuple(tensor.shape), tensor.stride())


def on_meta(x: Tracer) -> torch.Tensor:
    steps = [abs(stride) // x.itemsize for stride in x.strides]
    return torch.empty_strided(x.shape, steps, dtype=torch_dtype(x.dtype), device="meta")


def small_examples(arrays: Sequence[Tracer], device: torch.device, fill: int) -> list[torch.Tensor]:
    """The extents keep their order, so shapes that do not fit together still do not."""
    lazy = next(filter(is_lazy, arrays), None)
    if lazy is not None and all(map(lazy.lines_up_with, arrays)):
        arrays = list(map(whole_of, arrays))
    extents = sorted({0, 1, *[extent for x in arrays for extent in x.shape]})
    return [_small_example(x, tuple(map(extents.index, x.shape)), device, fill) for x in arrays]


def _small_example(x: Tracer, shape: Shape, device: torch.device, fill: int) -> torch.Tensor:
    stored = tuple(n if stride else min(n, 1) for n, stride in zip(shape, x.strides, strict=True))
    steps = dense_strides(stored, 1, copy_order(x.shape, x.strides))
    memory = torch.full((int(np.prod(stored)),), fill, dtype=torch_dtype(x.dtype), device=device)
    tensor = memory.as_strided(stored, steps)
    return tensor if stored == shape else tensor.expand(shape)
