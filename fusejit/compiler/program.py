"""A graph made ready to run."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from fusejit.backends.cuda import staging
from fusejit.backends.device import Chain, Device, Function, MultiplyingDevice
from fusejit.backends.reference import Reference
from fusejit.compile_thread import on_compile_thread
from fusejit.compiler.clocks import timed_programs
from fusejit.compiler.cpu_planner import CpuPlanner
from fusejit.compiler.footprint import graph_bytes
from fusejit.compiler.gpu_planner import GpuPlanner
from fusejit.compiler.info import Planned
from fusejit.expansion.scans import with_nests
from fusejit.fusion.products import scale_products
from fusejit.ir import Array, Graph, Op
from fusejit.ir.affine import row_major_strides
from fusejit.lowering.recurrence import recurrence_loops
from fusejit.ops.linalg import Fallible
from fusejit.passes.loops import optimise_loops
from fusejit.passes.simplify import simplify

BACKENDS = ("cpu", "cuda", "cuda-emulator", "numpy")

Strides: TypeAlias = tuple[int, ...] | None


@dataclass(frozen=True)
class Options:
    """`backend` is one of `BACKENDS`. `on_device`: the arrays are CuPy's, on the GPU numbered `gpu`."""

    backend: str
    on_device: bool = False
    fastmath: bool = False
    gpu: int = 0
    from_host: bool = False  # they are copies of the caller's NumPy arrays


@dataclass
class Program(Planned):
    """`run(*inputs)` returns a tuple of new C-contiguous arrays that share no memory, 0-d ones included."""

    run: Function = field(kw_only=True)

    @property
    def nbytes(self) -> int:
        """About how much memory it keeps alive."""
        return graph_bytes(self.fused)


def prepare(
    graph: Graph, strides: Sequence[Strides], options: Options, overwrite: Mapping[int, int] | None = None
) -> Program:
    """Simplify, fuse and plan `graph`. Kernels compile on the first run, which then replaces `run`.

    `strides` has, for each input, its strides in elements; the array is aligned and in native byte order.
    None marks a host scalar, which is passed as a 0-d NumPy array even beside CuPy arrays.
    `overwrite` maps an output's position to that of an input which receives it and is returned in its
    place, in place where that is safe. No other input may overlap that one.
    """
    overwrite = overwrite or {}
    simplified = optimise_loops(simplify(graph))
    if options.backend == "numpy":
        return Program(
            simplified, run=writing_back(Reference(namespace(options)).compile(simplified), overwrite)
        )
    device = choose_device(options.backend, options.gpu)
    nested = with_nests(simplified, lambda node: recurrence_loops(node) is not None, options.backend != "cpu")
    is_staged = options.backend == "cuda" and not options.on_device
    if is_staged:
        on_host = [given is None for given in strides]
        copied = [
            None if stays else row_major_strides(v.shape)
            for v, stays in zip(graph.inputs, on_host, strict=True)
        ]
    host = Nested(device, replace(options, on_device=True, from_host=True) if is_staged else options)
    planner = planner_for(host, is_timed=timed_programs.get() is not None)
    fused = planner.fused(scale_products(nested))
    script = planner.plan(fused, copied if is_staged else strides, {} if is_staged else overwrite)

    build = functools.partial(script.build, device)

    @functools.cache
    def load() -> Function:
        if not is_staged:
            return device.load(build)
        if staging.gpu_is_usable():
            return writing_back(staging.staged(device.load(build), on_host), overwrite)
        on_cpu = prepare(graph, strides, Options("cpu", False, options.fastmath), overwrite)
        return lambda *arrays: on_cpu.run(*arrays)

    def first_run(*arrays: Array) -> Sequence[Array]:
        run = load()
        if (owner := reference()) is not None:
            owner.run = run
        return run(*arrays)

    inner = [*host.finish_planning(), *planner.blocks]
    program = Program(fused, planner.kernels, inner, planner.clocks, run=first_run)
    reference = weakref.ref(program)  # a strong one would be a cycle
    return program


def planner_for(host: Nested, is_timed: bool) -> CpuPlanner | GpuPlanner:
    device, settings = host.device, (host, host.options.fastmath, is_timed)
    return (
        CpuPlanner(device, *settings)
        if isinstance(device, MultiplyingDevice)
        else GpuPlanner(device, *settings)
    )


def namespace(options: Options) -> Any:
    if not options.on_device:
        return np
    import cupy

    return cupy


def writing_back(run: Function, overwrite: Mapping[int, int]) -> Function:
    def run_and_write(*arrays: Array) -> Sequence[Array]:
        results = list(run(*arrays))
        for output, target in overwrite.items():
            arrays[target][...] = results[output]
            results[output] = arrays[target]
        return tuple(results)

    return run_and_write if overwrite else run


@functools.cache
@on_compile_thread
def choose_device(backend: str, gpu: int) -> Device:
    """Back ends are imported when first used, which keeps `import fusejit` light."""
    if backend == "cpu":
        from fusejit.backends.cpu.device import Cpu

        return Cpu()
    if backend == "cuda-emulator":
        from fusejit.backends.cuda.emulated import EmulatedGpu

        return EmulatedGpu()
    from fusejit.backends.cuda.gpu import Gpu

    return Gpu(gpu)


class Nested:
    """The `Host` that ops with inner graphs compile them through."""

    def __init__(self, device: Device, options: Options) -> None:
        self.device, self.options = device, options
        self.programs: list[tuple[Graph, Program]] = []
        self.is_planning = True

    def finish_planning(self) -> list[tuple[Graph, Program]]:
        """What ops compile later, as they run, is theirs to keep or drop."""
        self.is_planning = False
        return self.programs

    @property
    def xp(self) -> Any:
        return self.device.xp

    @property
    def oracle(self) -> Any:
        return np if self.options.from_host else self.xp

    def bind(self, op: Op) -> Callable[..., Any]:
        run = op.bind(self)
        if isinstance(op, Fallible) and self.options.from_host:
            return staging.reporting_failure(run)
        return run

    def chain(self, graph: Graph) -> Chain | None:
        return planner_for(self, is_timed=False).whole_chain(graph)

    def compile(self, graph: Graph) -> Function:
        program = prepare(graph, [row_major_strides(value.shape) for value in graph.inputs], self.options)
        if self.is_planning:
            self.programs.append((graph, program))
        return lambda *arrays: program.run(*arrays)
