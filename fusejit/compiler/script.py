"""A program as straight-line Python, so that a warm call walks no graph."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from fusejit.backends.device import Device
from fusejit.compiler.clocks import timed
from fusejit.generated import code_of, function_of
from fusejit.ir import Array, DType, Shape


@dataclass(frozen=True)
class Line:
    """`results = function(*arguments)`. `function` is made when the script is built: it may compile."""

    results: Sequence[str]
    make_function: Callable[[], Callable[..., Any]]
    arguments: Sequence[str]
    clock: Array | None = None


@dataclass(frozen=True)
class LaunchLine(Line):
    """A kernel, which may take each of its buffers from an offset, in bytes."""

    offsets: Sequence[int] = ()


class Allocation(NamedTuple):
    name: str
    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


Entry: TypeAlias = Line | Allocation


class Script:
    """Its text holds only names that it made up, so nothing of the user's ever becomes code."""

    def __init__(self, outer: Script | None = None) -> None:
        """A script within another shares its names and its constants."""
        self.lines: list[Entry] = []
        self.constants: dict[str, Callable[[], Any]] = outer.constants if outer else {}
        self.numbers: Iterator[int] = outer.numbers if outer else itertools.count()
        self.parameters: Sequence[str] = ()
        self.results: Sequence[str] = ()

    def variable(self) -> str:
        return f"v{next(self.numbers)}"

    def constant(self, make: Callable[[], Any]) -> str:
        name = f"c{next(self.numbers)}"
        self.constants[name] = make
        return name

    def call(self, function: Callable[..., Any], *arguments: str) -> str:
        result = self.variable()
        self.lines.append(Line([result], lambda: function, arguments))
        return result

    def build(self, device: Device) -> Callable[..., Any]:
        parameters, results = self.parameters, self.results
        namespace = {name: make() for name, make in self.constants.items()}

        def as_line(entry: Entry) -> Line:
            if isinstance(entry, Line):
                return entry
            given = {f"{entry.name}_shape": entry.shape, f"{entry.name}_dtype": entry.dtype}
            namespace.update(given)
            return Line([entry.name], lambda: device.allocator(entry.nbytes), list(given))

        lines = list(map(as_line, self.lines))
        last_use = {name: k for k, line in enumerate(lines) for name in (*line.results, *line.arguments)}
        kept = {*parameters, *results, *namespace}
        text = [f"def run({', '.join(parameters)}):"]
        for k, line in enumerate(lines):
            function = line.make_function()
            namespace[f"f{k}"] = function if line.clock is None else timed(function, line.clock, device.wait)
            assignment = f"{', '.join(line.results)} = " if line.results else ""
            text.append(f"    {assignment}f{k}({', '.join(line.arguments)})")
            # Freed at once, an array's memory serves the next one while it is still in the cache.
            dead = [
                n
                for n in dict.fromkeys((*line.results, *line.arguments))
                if last_use[n] == k and n not in kept
            ]
            if dead and k + 1 < len(lines):
                text.append(f"    del {', '.join(dead)}")
        text.append(f"    return ({''.join(f'{name}, ' for name in results)})")
        return function_of(code_of(text, "<fusejit program>"), namespace)
