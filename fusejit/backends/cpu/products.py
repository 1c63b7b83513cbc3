"""NumPy's own matrix product, called from native code."""

from __future__ import annotations

import ctypes

import numpy as np

from fusejit.ir import Graph
from fusejit.ops.matmul import Matmul

PRODUCT_CODES = "fd"


class UfuncHead(ctypes.Structure):
    """The start of `PyUFuncObject`, which is part of NumPy's C API."""

    _fields_ = (
        ("object", ctypes.c_char * object.__basicsize__),
        ("counts", ctypes.c_int * 4),
        ("functions", ctypes.POINTER(ctypes.c_void_p)),
    )


def product_address(code: str) -> int:
    """Of `matmul`'s inner loop for this type, which takes the buffers, their extents and their strides."""
    address: int = UfuncHead.from_address(id(np.matmul)).functions[
        np.matmul.types.index(f"{code}{code}->{code}")
    ]
    return address


def product_layout(graph: Graph) -> tuple[list[int], list[int]] | None:
    """Those extents and strides, if the graph is one product of two matrices."""
    op, y = graph.outputs[0].op, graph.outputs[0]
    is_alone = len(graph.outputs) == 1 and len(graph.inputs) == 2 and y.operands == tuple(graph.inputs)
    if not (isinstance(op, Matmul) and is_alone and y.ndim == 2 and y.dtype.char in PRODUCT_CODES):
        return None
    strides, size = [0, 0, 0], y.dtype.itemsize
    for x, is_turned in zip((*graph.inputs, y), (*op.turned, False), strict=True):
        strides += [x.shape[1] * size, size][:: -1 if is_turned else 1]
    return [1, y.shape[0], graph.inputs[0].shape[not op.turned[0]], y.shape[1]], strides
