"""Tensors as NumPy or CuPy arrays over the same memory, and back."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.autograd import forward_ad

from fusejit.errors import TraceError
from fusejit.interop.pytorch.memory import allocate, over_own_block
from fusejit.ir import Array, DType
from fusejit.plans.interrupts import is_interrupt


class Unshareable(TraceError):
    """This tensor is no plain block of memory. The next one of its shape may be."""


def as_array(tensor: torch.Tensor) -> Array:
    try:
        return _shared(tensor)
    except (BufferError, RuntimeError, TypeError) as error:
        if is_interrupt(error):
            raise
        raise Unshareable(f"a tensor cannot be read as an array: {error}") from error


def _shared(tensor: torch.Tensor) -> Array:
    array: Array
    if forward_ad.unpack_dual(tensor).tangent is not None:  # type: ignore[no-untyped-call]
        raise Unshareable("forward-mode differentiation cannot pass through a compiled function.")
    if tensor.dtype is torch.bfloat16:
        import ml_dtypes

        # Not every version of the exchange protocols has this dtype, so its bits travel as integers.
        array = _shared(tensor.detach().view(torch.int16)).view(ml_dtypes.bfloat16)
    elif tensor.is_cpu:
        array = tensor.numpy(force=True)
    elif tensor.is_cuda:
        import cupy

        array = cupy.from_dlpack(tensor.detach().resolve_conj().resolve_neg())
    else:
        raise Unshareable(f"a tensor on the device {tensor.device} cannot be compiled.")
    return array


def as_tensor(array: Array) -> torch.Tensor:
    if array.dtype.kind not in "biufc":
        return as_tensor(array.view(np.int16)).view(torch.bfloat16)
    if isinstance(array, np.ndarray):
        return torch.from_numpy(array)
    tensor = over_own_block(array, torch_dtype(array.dtype))
    return torch.from_dlpack(array) if tensor is None else tensor


def torch_dtype(dtype: DType) -> torch.dtype:
    found: torch.dtype = getattr(torch, dtype.name)
    return found


def numpy_dtype(dtype: torch.dtype) -> DType:
    name = str(dtype).removeprefix("torch.")
    if dtype is torch.bfloat16:
        importlib.import_module("ml_dtypes")  # which teaches NumPy the name
    elif not hasattr(np, name):
        raise TraceError(f"a tensor of dtype {dtype} cannot be compiled.")
    return np.dtype(name)


def on_stream_of(tensors: Sequence[torch.Tensor]) -> contextlib.AbstractContextManager[None]:
    """Inside, CuPy uses PyTorch's allocator and current stream, so that neither waits for the other."""
    for tensor in tensors:
        if tensor.is_cuda:
            return _on_current_stream(tensor.device.index)
    return contextlib.nullcontext()


@contextlib.contextmanager
def _on_current_stream(device: int) -> Iterator[None]:
    import cupy

    stream = torch.cuda.current_stream(device)
    has_protocol = hasattr(cupy.cuda.Stream, "from_external") and hasattr(stream, "__cuda_stream__")
    with (
        cupy.cuda.Device(device),
        cupy.cuda.Stream.from_external(stream)
        if has_protocol
        else cupy.cuda.ExternalStream(stream.cuda_stream),
        cupy.cuda.using_allocator(functools.partial(allocate, torch.device("cuda", device))),
    ):
        yield
