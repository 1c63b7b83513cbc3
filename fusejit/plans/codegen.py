"""A plan as one Python function, so that a warm call interprets nothing.

The text holds only slot numbers and fixed words. Every object reaches it as a bound constant.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusejit.plans.signature import ArrayType, Identical, OfType, describe
from fusejit.plans.steps import Admit, Argument, Call, Commit, Expect, Fetch, Return, Run, Step
from fusejit.tracing.results import as_scalar
from fusejit.tree import MAPPINGS, Structure

MISS: Any = object()

_INLINE: dict[Callable[..., Any], str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.is_: "{} is {}",
    as_scalar: "{}[()]",
}


@dataclass
class Branch:
    """Steps to the end of a call. Where the guard at a position fails, the forks there may go on."""

    steps: Sequence[Step]
    holds: Callable[[], bool]  # whether all that the function read from outside is unchanged
    forks: dict[int, list[Branch]] = field(default_factory=dict)


def generate(root: Branch, input_count: int) -> Callable[[Sequence[Any]], Any]:
    """A function from the arguments' leaves to the result, or to `MISS` with nothing changed."""
    writer = _Writer()
    leaves = "".join(f"s{number}, " for number in range(input_count))
    lines = [
        "def generated(leaves):",
        f" if len(leaves) != {input_count}: return MISS",
        f" ({leaves}) = leaves",
        " committed = False",
        " try:",
        *writer.branch(root, "  "),
        # Tracing again raises the error in its place, where the user's code may catch it.
        " except Exception:",
        "  if committed: raise",
        "  return MISS",
    ]
    return writer.function(lines)


def generate_flattening(structure: Structure) -> Callable[[Any], Any]:
    """A function from `(args, kwargs)` to a plan's inputs. It gives () unless they have this structure."""
    writer, numbers = _Writer(), itertools.count(1)
    lines, leaves, pending = ["def generated(n0):"], [], [("n0", structure)]
    while pending:
        node, shape = pending.pop()
        if shape.kind is None:
            leaves.append(node)
            continue
        keys = writer.bind(shape.keys)
        if issubclass(shape.kind, tuple | list):
            test, parts = f"len({node}) == {len(shape.children)}", node
        elif shape.kind is dict and all(type(key) is str for key in shape.keys):
            test, parts = f"tuple({node}) == {keys}", f"{node}.values()"
        elif shape.kind not in MAPPINGS and shape.kind.__dictoffset__:
            test, parts = f"tuple(vars({node})) == {keys}", f"[getattr({node}, key) for key in {keys}]"
        else:
            return lambda arguments: ()
        children = [(f"n{next(numbers)}", child) for child in shape.children]
        lines.append(f" if not (type({node}) is {writer.bind(shape.kind)} and {test}): return ()")
        lines.append(f" ({''.join(f'{name}, ' for name, _ in children)}) = {parts}")
        pending.extend(reversed(children))
    return writer.function([*lines, f" return ({''.join(f'{name}, ' for name in leaves)}n0,)"])


class _Writer:
    def __init__(self) -> None:
        self.constants: dict[str, Any] = {"MISS": MISS}

    def bind(self, item: Any) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = item
        return name

    def function(self, lines: Sequence[str]) -> Callable[[Any], Any]:
        exec(compile("\n".join(lines), "<fusejit plan>", "exec"), self.constants)
        generated: Callable[[Any], Any] = self.constants.pop("generated")
        return generated

    def name(self, argument: Argument) -> str:
        return f"s{argument}" if isinstance(argument, int) else self.bind(argument.value)

    def branch(self, branch: Branch, indent: str) -> Iterator[str]:
        # After the first guards, which a call with other arguments fails sooner, but before any fetch.
        start = next(k for k, step in enumerate(branch.steps) if not isinstance(step, Expect))
        dead = _arrays_dead_after(branch)
        for position, step in enumerate(branch.steps):
            if position == start:
                yield f"{indent}if not {self.bind(branch.holds)}(): return MISS"
            if isinstance(step, Expect):
                yield f"{indent}if not ({self.test(step)}):"
                for fork in tuple(branch.forks.get(position, ())):
                    yield f"{indent} if {self.test(fork.steps[0])}:"  # type: ignore[arg-type]
                    yield from self.branch(fork, indent + "  ")
                yield f"{indent} return MISS"
            else:
                yield indent + self.statement(step)
            if position in dead:
                yield f"{indent}del {', '.join(map(self.name, dead[position]))}"

    def test(self, guard: Expect) -> str:
        slot, outcome, bind = f"s{guard.slot}", guard.outcome, self.bind
        if not isinstance(guard, Admit):
            return f"{slot} == {bind(outcome)}"
        if isinstance(outcome, OfType):
            return f"type({slot}) is {bind(outcome.kind)}"
        if isinstance(outcome, Identical):
            return f"{slot} is {bind(outcome.value)}"
        if not isinstance(outcome, ArrayType) or not outcome.aligned:
            return f"{bind(describe)}({slot}) == {bind(outcome)}"
        place = "flags.aligned" if outcome.device is None else f"device.id == {bind(outcome.device)}"
        dtype = bind(outcome.dtype)
        return (
            f"type({slot}) is {bind(outcome.kind)} and {slot}.shape == {bind(outcome.shape)}"
            f" and ({slot}.dtype is {dtype} or {slot}.dtype == {dtype})"
            f" and {slot}.strides == {bind(outcome.strides)} and {slot}.{place}"
        )

    def statement(self, step: Call | Fetch | Run | Commit | Return) -> str:
        if isinstance(step, Commit):
            return "committed = True"
        if isinstance(step, Fetch):
            return f"s{step.result} = {self.bind(step.fetch)}()"
        names = [self.name(argument) for argument in step.arguments]
        if isinstance(step, Return):
            tree = self.tree(step.structure, iter(names))
            if step.deliver is None:
                return f"return {tree}"
            return f"committed = True; return {self.bind(step.deliver)}({tree})"
        if isinstance(step, Run):
            results = "".join(f"s{number}, " for number in step.results)
            return f"{results}= {self.bind(step.segment.program)}.run({', '.join(names)})"
        if step.function in _INLINE:
            return f"s{step.result} = {_INLINE[step.function].format(*names)}"
        return f"s{step.result} = {self.bind(step.function)}({', '.join(names)})"

    def tree(self, structure: Structure, names: Iterator[str]) -> str:
        if structure.is_leaf:
            return next(names)
        if structure.kind is type(None):
            return "None"
        if structure.kind not in (tuple, list, dict):
            leaves = "".join(f"{next(names)}, " for _ in range(structure.leaf_count))
            return f"{self.bind(structure.unflatten)}(({leaves}))"
        parts = [self.tree(child, names) for child in structure.children]
        if structure.kind is dict:
            pairs = zip(structure.keys, parts, strict=True)
            return "{" + ", ".join(f"{self.bind(key)}: {part}" for key, part in pairs) + "}"
        listed = "".join(f"{part}, " for part in parts)
        return f"({listed})" if structure.kind is tuple else f"[{listed}]"


def _slots_read(branch: Branch) -> Iterator[tuple[int, int]]:
    """Each slot that is read, with the position of the step or the fork that reads it, in order."""
    for position, step in enumerate(branch.steps):
        arguments = (step.slot,) if isinstance(step, Expect) else getattr(step, "arguments", ())
        yield from ((slot, position) for slot in arguments if isinstance(slot, int))
        for fork in tuple(branch.forks.get(position, ())):
            yield from ((slot, position) for slot, _ in _slots_read(fork))


def _arrays_dead_after(branch: Branch) -> dict[int, list[int]]:
    """Without this, a loop with a guard in it would hold every iteration's arrays until the call ends."""
    runs = [(position, step) for position, step in enumerate(branch.steps) if isinstance(step, Run)]
    last_read = dict(_slots_read(branch))
    dead: dict[int, list[int]] = {}
    for position, run in runs:
        for slot in run.results:
            if (last := last_read.get(slot, position)) < runs[-1][0]:
                dead.setdefault(last, []).append(slot)
    return dead
