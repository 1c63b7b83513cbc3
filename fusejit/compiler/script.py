"""A program as straight-line Python, so that a warm call walks no graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any


class Role(Enum):
    """What a line does, for a loop that replays its body without Python."""

    ALLOCATE = auto()
    TABLE = auto()
    RESHAPE = auto()
    COPY = auto()
    LAUNCH = auto()
    CALL = auto()  # anything else


@dataclass(frozen=True)
class Line:
    """`results = function(*arguments)`. `function` is made when the script is built: it may compile."""

    results: Sequence[str]
    make_function: Callable[[], Callable[..., Any]]
    arguments: Sequence[str]
    role: Role = Role.CALL


class Script:
    """Its text holds only names that it made up, so nothing of the user's ever becomes code."""

    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.constants: dict[str, Any] = {}
        self.variables = 0
        self.parameters: Sequence[str] = ()
        self.results: Sequence[str] = ()

    def variable(self) -> str:
        self.variables += 1
        return f"v{self.variables}"

    def constant(self, value: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = value
        return name

    def call(self, function: Callable[..., Any], *arguments: str, role: Role = Role.CALL) -> str:
        result = self.variable()
        self.lines.append(Line([result], lambda: function, arguments, role))
        return result

    def build(self) -> Callable[..., Any]:
        parameters, results, namespace = self.parameters, self.results, dict(self.constants)
        last_use = {name: k for k, line in enumerate(self.lines) for name in (*line.results, *line.arguments)}
        kept = {*parameters, *results, *self.constants}
        text = [f"def run({', '.join(parameters)}):"]
        for k, line in enumerate(self.lines):
            namespace[f"f{k}"] = line.make_function()
            assignment = f"{', '.join(line.results)} = " if line.results else ""
            text.append(f"    {assignment}f{k}({', '.join(line.arguments)})")
            # Freed at once, an array's memory serves the next one while it is still in the cache.
            dead = [
                n
                for n in dict.fromkeys((*line.results, *line.arguments))
                if last_use[n] == k and n not in kept
            ]
            if dead and k + 1 < len(self.lines):
                text.append(f"    del {', '.join(dead)}")
        text.append(f"    return ({''.join(f'{name}, ' for name in results)})")
        exec(compile("\n".join(text), "<fusejit program>", "exec"), namespace)
        run: Callable[..., Any] = namespace.pop("run")  # or it and its globals would be a cycle
        return run
