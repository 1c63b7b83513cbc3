"""Compiles a function of lanes into a loop over arrays, with nothing of the compiler above it."""

import ctypes

import numpy as np

from fusejit.backends.cpu.memory import Lanes
from fusejit.backends.cpu.target import compile_object, load_object
from fusejit.backends.cpu.text import FunctionText
from fusejit.lanes.language import BOOL, Lane

BYTE = np.dtype(np.uint8)


def kernel_text(function, dtypes, target, width, fastmath=False):
    """LLVM text for `function(*lanes) -> list of lanes`, and the dtypes of its results."""
    code = FunctionText()
    emitter = Lanes(code, target, width)
    emitter.fastmath = fastmath
    code.line("br label %loop")
    code.begin("loop")
    code.line("%index = phi i64 [0, %entry], [%next, %latch]")

    def address(position, dtype):
        base = code.emit(f"load ptr, ptr {code.emit(f'getelementptr ptr, ptr %arrays, i64 {position}')}")
        return code.emit(f"getelementptr i{8 * dtype.itemsize}, ptr {base}, i64 %index")

    lanes = []
    for position, dtype in enumerate(map(np.dtype, dtypes)):
        stored = BYTE if dtype == BOOL else dtype
        loaded = code.emit(f"load {emitter.type(stored)}, ptr {address(position, dtype)}, align 1")
        lane = Lane(emitter, stored, loaded)
        lanes.append(lane.differs(0) if dtype == BOOL else lane)
    results = function(*lanes)
    for position, lane in enumerate(results, len(lanes)):
        stored = lane.convert(BYTE) if lane.dtype == BOOL else lane
        code.line(f"store {emitter.typed(stored)}, ptr {address(position, lane.dtype)}, align 1")
    code.line("br label %latch")
    code.begin("latch")
    code.line(f"%next = add i64 %index, {width}")
    code.line(f"br i1 {code.emit('icmp ult i64 %next, %count')}, label %loop, label %done")
    code.begin("done")
    code.line("ret void")
    return code.module("define void @kernel(ptr noalias %arrays, i64 %count)"), [r.dtype for r in results]


def compile_lanes(function, dtypes, target, width=None, fastmath=False):
    """A callable from one-dimensional arrays of `dtypes` to the list of `function`'s results."""
    width = width or target.vector_bytes // np.dtype(dtypes[0]).itemsize
    text, result_dtypes = kernel_text(function, dtypes, target, width, fastmath)
    loaded = load_object(compile_object(text, target))

    def run(*arrays):
        count = len(arrays[0])
        padded = [np.pad(np.asarray(a, t), (0, -count % width)) for a, t in zip(arrays, dtypes, strict=True)]
        results = [np.empty(len(padded[0]), dtype) for dtype in result_dtypes]
        pointers = np.array([array.ctypes.data for array in padded + results], np.uintp)
        kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(loaded.address("kernel"))
        kernel(pointers.ctypes.data, count)
        return [result[:count] for result in results]

    return run


def run_lanes(function, arrays, target, width=None, fastmath=False):
    return compile_lanes(function, [array.dtype for array in arrays], target, width, fastmath)(*arrays)
