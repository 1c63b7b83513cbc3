"""Loads `runtime.ll` and gives its functions to Python as built-ins, far cheaper to call than ctypes'."""

from __future__ import annotations

import ctypes
import mmap
import os
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_int64, c_void_p, py_object
from pathlib import Path
from typing import Any

import numpy as np

from fusejit.backends import cache
from fusejit.backends.cpu.target import Loaded, compile_object, host_target, load_object, toolchain_version

RUNTIME = Path(__file__).with_name("runtime.ll")
MOST_THREADS = 256
SPARE_BYTES = 256 << 20
HUGE_BYTES = SPARE_BYTES // 2
LENT_SHARE = 1 / 16  # of the machine's memory, for huge blocks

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


def machine_code(identity: str, text: Callable[[], str], cause: str | None) -> Loaded:
    target = host_target()
    key = (identity, toolchain_version(), repr(target))
    return load_object(cache.fetch(key, lambda: compile_object(text(), target), cause))


class Runtime:
    def __init__(self) -> None:
        self.code = machine_code(RUNTIME.read_text(), RUNTIME.read_text, None)
        self.definitions = {
            name: MethodDef(name.encode(), self.code.address(name), METH_FASTCALL, None)
            for name in ("launch", "allocate")
        }
        self.new_builtin = python_function("PyCFunction_NewEx", py_object, c_void_p, py_object, c_void_p)
        self.variable("none").value = id(None)
        self.variable("data_offset").value = object.__basicsize__
        self.variable("spare_limit").value = SPARE_BYTES
        if hasattr(mmap, "MADV_FREE"):
            memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
            self.variable("huge_discount").value = max(round(memory * LENT_SHARE / SPARE_BYTES), 1)
            self.variable("lending_advice").value = mmap.MADV_FREE
            self.variable("huge_size").value = HUGE_BYTES
        self.install_allocator()
        self.allocate = self.builtin("allocate", np.empty)
        os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(self.code.address("forget_workers")))
        # Workers and pooled arrays may outlive the interpreter's last collection, so this is never freed.
        python_function("Py_IncRef", None, py_object)(self)

    def variable(self, name: str) -> c_int64:
        return c_int64.from_address(self.code.address(name))

    def builtin(self, name: str, bound: object) -> Callable[..., Any]:
        function: Callable[..., Any] = self.new_builtin(ctypes.addressof(self.definitions[name]), bound, None)
        return function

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


_loaded: list[Runtime] = []


def runtime() -> Runtime:
    if not _loaded:
        _loaded.append(Runtime())  # threads that race here all go on to use the first
    return _loaded[0]
