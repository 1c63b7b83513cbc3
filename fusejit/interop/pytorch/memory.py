"""PyTorch's allocator as CuPy's, so that `record_stream` and `torch.cuda.graph` know a result's memory."""

from __future__ import annotations

import weakref
from typing import Any

import torch

# By address. CuPy's arrays keep their blocks alive.
_blocks: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()


def allocate(device: torch.device, size: int) -> object:
    from cupy.cuda import MemoryPointer, UnownedMemory

    block = torch.empty(max(size, 1), dtype=torch.uint8, device=device)
    _blocks[block.data_ptr()] = block
    return MemoryPointer(UnownedMemory(block.data_ptr(), size, block, device.index), 0)


def over_own_block(array: Any, dtype: torch.dtype) -> torch.Tensor | None:
    """A CuPy array from `allocate` as a tensor. One made through DLPack would ignore `record_stream`."""
    block = _blocks.get(array.data.mem.ptr)
    if block is None:
        return None
    offset, *strides = [n // array.itemsize for n in (array.data.ptr - block.data_ptr(), *array.strides)]
    return block.new_empty(0, dtype=dtype).set_(block.untyped_storage(), offset, array.shape, strides)
