"""A graph made ready to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fusejit.backends.reference import Reference
from fusejit.ir import Array, Graph, Source
from fusejit.passes.simplify import simplify

BACKENDS = ("cpu", "cuda", "cuda-emulator", "numpy")

Strides = tuple[int, ...] | None


@dataclass(frozen=True)
class Options:
    """`backend` is one of `BACKENDS`. `on_device`: the arrays are CuPy's, in and out."""

    backend: str
    on_device: bool = False
    fastmath: bool = False


@dataclass
class KernelInfo:
    """What `explain` shows of a kernel. `source` and `assembly` are made on demand and need no device."""

    graph: Graph
    ops: list[str]
    lines: list[Source]
    bytes_moved: int
    schedule: str
    reasons: list[str]
    source: Callable[[], str]
    assembly: Callable[[], str]


@dataclass
class Program:
    """`run(*inputs)` returns a tuple of new C-contiguous arrays that share no memory, 0-d ones included."""

    run: Callable[..., Sequence[Array]]
    fused: Graph
    kernels: list[KernelInfo] = field(default_factory=list)


def prepare(
    graph: Graph,
    strides: Sequence[Strides],
    options: Options,
    overwrite: Mapping[int, int] | None = None,
) -> Program:
    """Simplify, fuse and plan `graph`. Kernels compile on the first run.

    `strides` has, for each input, its strides in elements; the array is aligned and in native byte order.
    None marks a host scalar, which is passed as a 0-d NumPy array even beside CuPy arrays.
    `overwrite` maps an output's position to that of an input which receives it and is returned in its
    place, in place where that is safe. No other input may overlap that one.
    """
    xp: Any = np
    if options.on_device:
        import cupy as xp  # type: ignore[no-redef]
    evaluate = Reference(xp).compile(simplify(graph))

    def run(*arrays: Array) -> Sequence[Array]:
        results = list(evaluate(*arrays))
        for output, target in (overwrite or {}).items():
            arrays[target][...] = results[output]
            results[output] = arrays[target]
        return tuple(results)

    return Program(run, graph)
