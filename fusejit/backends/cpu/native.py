"""Loads the `.ll` files and gives their functions to Python as built-ins, cheaper to call than ctypes'."""

from __future__ import annotations

import ctypes
import functools
import mmap
import sys
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fusejit import system
from fusejit.backends import cache
from fusejit.backends.cpu.target import (
    CpuTarget,
    Loaded,
    compile_object,
    host_target,
    load_object,
    toolchain_version,
)
from fusejit.compile_thread import on_compile_thread
from fusejit.ir import DType, Shape

MOST_THREADS = 256
POOLED_BYTES = 1 << 14
SPARE_BYTES = 256 << 20
HUGE_BYTES = SPARE_BYTES // 2
LENT_SHARE = 1 / 16  # of the machine's memory, for huge blocks
LINUX_MADV_FREE = 8

# In the schedule's units of work, some of which take a nanosecond and most far less.
UNLOCKED_WORK = 1 << 19  # from here on a launch releases the GIL
POLLED_WORK = 1 << 26  # and from here on it polls for signals
SIGNAL_SECONDS = 0.05  # between looks at them, each of which may have to wait for the GIL

THREADS = 2  # its position in a launch record
METH_FASTCALL = 0x80
# Positions in NumPy's table of C functions, which is part of its stable ABI.
SET_HANDLER, DEFAULT_HANDLER = 304, 306


class MethodDef(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("function", c_void_p), ("flags", c_int), ("doc", c_char_p))


class MemoryHandler(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char * 127),
        ("version", ctypes.c_uint8),
        *[(name, c_void_p) for name in ("context", "malloc", "calloc", "realloc", "free")],
    )


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """A prototype of our own: `ctypes.pythonapi`'s are shared with other libraries."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


def machine_code(
    identity: str, text: Callable[[], str], cause: str | None, symbols: Sequence[str] = ()
) -> Loaded:
    target = host_target()
    key = (identity, toolchain_version(), repr(target))
    return load_object(cache.fetch(key, lambda: compile_object(text(), target), cause), symbols)


def runtime_text(target: CpuTarget) -> str:
    parts = "windows" if target.is_windows else "posix", "runtime", "threads", "buffers", "chains"
    return "\n".join(Path(__file__).with_name(f"{part}.ll").read_text("utf-8") for part in parts)


class LaunchRecord(np.ndarray):
    """`%Record` in runtime.ll. It keeps alive the code and the numbers that it points to."""

    keeps: list[object]
    work: int
    scratch_bytes: int

    def alone(self) -> LaunchRecord:
        """The same launch on one thread."""
        record = self.copy()
        record[THREADS], record.__dict__ = 1, self.__dict__
        return record


def record_of(launch: Callable[..., None]) -> LaunchRecord:
    record: LaunchRecord = launch.__self__  # type: ignore[attr-defined]
    return record


class Runtime:
    def __init__(self) -> None:
        text = runtime_text(host_target())
        self.code = machine_code(text, lambda: text, None, ["launch"])
        self.definitions = {
            name: MethodDef(name.encode(), self.code.address(name), METH_FASTCALL, None)
            for name in ("launch", "allocate", "fits")
        }
        self.new_builtin = python_function("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
        for name, constant in (("none", None), ("true", True), ("false", False)):
            self.variable(name).value = id(constant)
        self.variable("data_offset").value = object.__basicsize__
        self.variable("main_thread").value = threading.main_thread().ident or 0
        self.variable("signal_interval").value = round(SIGNAL_SECONDS * 1e9)
        self.variable("spare_limit").value = SPARE_BYTES
        if sys.platform != "win32":
            self.variable("monotonic_clock").value = time.CLOCK_MONOTONIC
            self.variable("huge_discount").value = max(
                round(system.memory_bytes() * LENT_SHARE / SPARE_BYTES), 1
            )
            # A Python built on old headers, as conda's is, lacks the name.
            self.variable("lending_advice").value = getattr(mmap, "MADV_FREE", LINUX_MADV_FREE)
            self.variable("huge_size").value = HUGE_BYTES
        self.install_allocator()
        self.allocate = self.builtin("allocate", np.empty)
        self.free = ctypes.PYFUNCTYPE(None, c_void_p)(self.code.address("release"))
        before, after = (
            ctypes.PYFUNCTYPE(None)(self.code.address(name)) for name in ("before_fork", "after_fork")
        )
        system.on_fork(before=before, after_in_child=after)
        # Workers and pooled arrays may outlive the interpreter's last collection, so this is never freed.
        python_function("Py_IncRef", None, py_object)(self)

    def variable(self, name: str) -> c_int64:
        return c_int64.from_address(self.code.address(name))

    def builtin(self, name: str, bound: object) -> Callable[..., Any]:
        function: Callable[..., Any] = self.new_builtin(ctypes.addressof(self.definitions[name]), bound, None)
        return function

    def launcher(
        self,
        code: Loaded,
        symbol: str,
        numbers: NDArray[np.int64],
        work: int,
        scratch_bytes: int,
        phases: Sequence[int] = (1,),
        threads: int = 1,
    ) -> Callable[..., None]:
        """A function of a kernel's buffers. `phases` are counts of tasks."""
        header = [code.address(symbol), numbers.ctypes.data, min(threads, MOST_THREADS)]
        header += [work >= UNLOCKED_WORK, work >= POLLED_WORK, scratch_bytes, len(phases)]
        record = np.array([*header, *phases], np.int64).view(LaunchRecord)
        record.keeps, record.work, record.scratch_bytes = [code, numbers], work, scratch_bytes
        return self.builtin("launch", record)

    def array_test(self, dtype: DType, shape: Shape, strides: Sequence[int]) -> Callable[[object], bool]:
        """Whether an object is an aligned `ndarray` with this very dtype, and these extents and strides."""
        record = np.array([id(np.ndarray), id(dtype), len(shape), *shape, *strides], np.int64).view(
            LaunchRecord
        )
        record.keeps = [dtype]
        return self.builtin("fits", record)

    def install_allocator(self) -> None:
        contents = python_function("PyCapsule_GetPointer", c_void_p, py_object, c_char_p)
        table = ctypes.cast(contents(np._core._multiarray_umath._ARRAY_API, None), ctypes.POINTER(c_void_p))  # type: ignore[attr-defined]
        self.capsule_name = b"mem_handler"
        usual = MemoryHandler.from_address(
            contents(py_object.from_address(table[DEFAULT_HANDLER]).value, self.capsule_name)
        )
        functions = [self.code.address(f"pool_{name}") for name in ("malloc", "calloc", "realloc", "free")]
        self.handler = MemoryHandler(b"fusejit", 1, None, *functions)
        new_capsule = python_function("PyCapsule_New", py_object, c_void_p, c_char_p, c_void_p)
        self.capsule = new_capsule(ctypes.addressof(self.handler), self.capsule_name, None)
        self.variable("set_handler").value = table[SET_HANDLER]
        self.variable("pool_handler").value = id(self.capsule)
        for name in ("malloc", "free", "context"):
            self.variable(f"numpy_{name}").value = getattr(usual, name) or 0


@functools.cache
def runtime() -> Runtime:
    return on_compile_thread(_only_runtime)()


def allocator(nbytes: int) -> Callable[..., Any]:
    """The `empty` to use for an array of this size."""
    return runtime().allocate if nbytes >= POOLED_BYTES else np.empty


_only_runtime = functools.cache(Runtime)  # jobs take turns, so threads that race all get the same one
