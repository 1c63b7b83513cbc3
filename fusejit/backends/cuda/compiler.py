"""numba.cuda source to PTX, and PTX to a cubin. Neither needs a GPU, and a cache hit imports no Numba."""

from __future__ import annotations

import functools
import importlib.metadata
import re
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from fusejit.backends import cache
from fusejit.compile_thread import on_compile_thread
from fusejit.ir import DType

ENTRY = "kernel"
BLOCK_REGISTERS, THREAD_REGISTERS, REGISTER_STEP = 1 << 16, 255, 8
TOOLS = (
    "numba-cuda",
    "numba",
    "nvidia-nvvm",
    "nvidia-cuda-nvcc-cu12",
    "nvidia-cuda-nvcc",
)

Capability = tuple[int, int]
# start(threads in all, arguments, bytes of dynamic shared memory, threads in a block)
Start = Callable[[int, tuple[object, ...], int, int], object]


class KernelParameter(NamedTuple):
    name: str
    dtype: DType
    is_pointer: bool = False


class CudaSource(NamedTuple):
    text: str
    parameters: Sequence[KernelParameter]
    threads: int


@functools.cache
@on_compile_thread
def toolchain() -> str:
    """All that decides the code beside the source: the tools' versions, and what the intrinsics expand to."""
    parts = [
        Path(__file__).with_name(f"{name}.py").read_text("utf-8")
        for name in ("intrinsics", "accesses", "compiler")
    ]
    for tool in TOOLS:
        try:
            parts.append(importlib.metadata.version(tool))
        except importlib.metadata.PackageNotFoundError:
            parts.append("")
    return "\0".join(parts)


def key(kind: str, source: CudaSource, capability: Capability) -> list[str]:
    return [kind, repr(source), repr(capability), toolchain()]


def ptx(source: CudaSource, capability: Capability, cause: str | None = None) -> str:
    return cache.fetch(
        key("ptx", source, capability), lambda: compile_ptx(source, capability).encode(), cause
    ).decode()


def cubin(source: CudaSource, capability: Capability, cause: str | None = None) -> bytes:
    """A driver rejects PTX that is newer than itself, but loads machine code."""
    return cache.fetch(
        key("cubin", source, capability), lambda: assemble(ptx(source, capability), capability)[0], cause
    )


def compile_ptx(source: CudaSource, capability: Capability) -> str:
    import fusejit.backends.cuda.accesses  # noqa: F401  (adds to the namespace)
    from fusejit.backends.cuda.intrinsics import NAMESPACE
    from fusejit.backends.cuda.numba_cuda import cuda, types

    namespace = dict(NAMESPACE, __name__="fusejit_kernels")
    exec(compile(source.text, "<fusejit kernel>", "exec"), namespace)
    scalars = [getattr(types, parameter.dtype.name) for parameter in source.parameters]
    signature = tuple(
        types.CPointer(t) if p.is_pointer else t for t, p in zip(scalars, source.parameters, strict=True)
    )
    text: str = cuda.compile_ptx(namespace[ENTRY], signature, cc=capability, launch_bounds=source.threads)[0]
    (mangled,) = re.findall(r"\.entry (\w+)", text)
    return text.replace(mangled, ENTRY)


def assemble(text: str, capability: Capability) -> tuple[bytes, str]:
    """The cubin, and the assembler's report of registers and spills."""
    code, report = run_ptxas(text, capability)
    if not re.search(r"[1-9]\d* bytes spill", report):
        return code, report
    # It aims at a number of resident blocks, and would rather spill a few words than miss that.
    (used,) = re.findall(r"Used (\d+) registers", report)
    (threads,) = re.findall(r"\.maxntid (\d+)", text)
    allowed = min(int(used) + REGISTER_STEP, BLOCK_REGISTERS // int(threads), THREAD_REGISTERS)
    if allowed <= int(used):
        return code, report
    return run_ptxas(text.replace(".maxntid", f".maxnreg {allowed}\n.maxntid"), capability)


def run_ptxas(text: str, capability: Capability) -> tuple[bytes, str]:
    """nvJitLink would make relocatable code, in which one division costs a kernel up to 40 registers."""
    from fusejit.backends.cuda.numba_cuda import assembler

    with tempfile.TemporaryDirectory(prefix="fusejit-") as folder:
        source, code = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(text, "utf-8")
        command = [assembler(), "-v", f"-arch=sm_{capability[0]}{capability[1]}", f"-o={code}", str(source)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"{command[0]} rejected a kernel:\n{done.stderr}")
        return code.read_bytes(), done.stderr + done.stdout
