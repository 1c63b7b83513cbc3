"""A plan as one Python function, so that a warm call interprets nothing.

The text holds only slot numbers and fixed words. Every object reaches it as a bound constant.
"""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from fusejit.compile_thread import imported
from fusejit.generated import code_of, function_of
from fusejit.plans.interrupts import is_interrupt
from fusejit.plans.journal import Diverged, Journal
from fusejit.plans.signature import ArrayType, Identical, OfType, describe
from fusejit.plans.steps import (
    Admit,
    Argument,
    Call,
    Commit,
    Expect,
    Fetch,
    Holds,
    HostCall,
    Return,
    Run,
    Step,
    as_scalar,
)
from fusejit.tree import MAPPINGS, Structure

MISS = object()
DEEPEST_DISPLAY = 32  # Python compiles only so many nested brackets

Generated = Callable[[Sequence[object]], object]

_INLINE: dict[Callable[..., object], str] = {
    operator.add: "{} + {}",
    operator.sub: "{} - {}",
    operator.mul: "{} * {}",
    operator.truediv: "{} / {}",
    operator.is_: "{} is {}",
    operator.getitem: "{}[{}]",
    as_scalar: "{}[()]",
}


@dataclass
class Branch:
    """Steps to the end of a call. Where the guard at a position fails, the forks there may go on."""

    steps: Sequence[Step]
    holds: Holds
    forks: dict[int, list[Branch]] = field(default_factory=dict)

    def all_steps(self) -> Iterator[Step]:
        yield from self.steps
        for forks in tuple(self.forks.values()):
            for fork in tuple(forks):
                yield from fork.all_steps()


def generate(root: Branch, input_count: int) -> Generated:
    """A function from the arguments' leaves to the result, or to `MISS` with nothing changed.

    Once it has made an effect, it raises `Diverged` in place of returning `MISS`.
    """
    has_effects = any(map(_is_effect, root.all_steps()))
    writer = _Writer("return missed(journal)" if has_effects else "return MISS")
    writer.is_native = any(type(step) is Run and step.segment.options.backend == "cpu" for step in root.steps)
    leaves = "".join(f"s{number}, " for number in range(input_count))
    lines = [
        "def generated(leaves):",
        f" try: ({leaves}) = leaves",
        " except ValueError: return MISS",
        " committed = False",
        *[" journal = Journal()"] * has_effects,
        " try:",
        *writer.branch(root, "  "),
        # Tracing again raises the error in its place, where the user's code may catch it.
        " except Exception as error:",
        "  if committed or is_interrupt(error): raise",
        f" {writer.miss}",
    ]
    return writer.function(lines)


def _is_effect(step: Step) -> bool:
    return (
        step.segment.has_effects if isinstance(step, Run) else isinstance(step, HostCall) and step.is_effect
    )


def _is_guarded_identity(branch: Branch, position: int) -> bool:
    match branch.steps[position : position + 2]:
        case [Call(function=operator.is_, result=result), Expect(slot=slot)]:
            return slot == result
    return False


def _missed(journal: Journal) -> object:
    if journal.outcomes:
        journal.position = 0
        raise Diverged(journal)
    return MISS


def generate_flattening(structure: Structure) -> Callable[[Sequence[object]], Sequence[object]]:
    """A function from `(args, kwargs)` to a plan's inputs. It gives () unless they have this structure."""
    writer, numbers = _Writer(""), itertools.count(1)
    lines, leaves, pending = ["def generated(n0):"], [], [("n0", structure)]
    while pending:
        node, shape = pending.pop()
        if shape.kind is None:
            leaves.append(node)
            continue
        keys = writer.bind(shape.keys)
        if issubclass(shape.kind, tuple | list) and not shape.keys:
            test, parts = f"len({node}) == {len(shape.children)}", node
            test += f" and not {node}.__dict__" if shape.kind.__dictoffset__ else ""
        elif shape.kind is dict and all(type(key) is str for key in shape.keys):
            test, parts = f"tuple({node}) == {keys}", f"{node}.values()"
        elif not issubclass(shape.kind, (tuple, *MAPPINGS)) and shape.kind.__dictoffset__:
            test, parts = f"tuple(vars({node})) == {keys}", f"[getattr({node}, key) for key in {keys}]"
        else:
            return lambda arguments: ()
        children = [(f"n{next(numbers)}", child) for child in shape.children]
        lines.append(f" if not (type({node}) is {writer.bind(shape.kind)} and {test}): return ()")
        lines.append(f" ({''.join(f'{name}, ' for name, _ in children)}) = {parts}")
        pending.extend(reversed(children))
    return writer.function([*lines, f" return ({''.join(f'{name}, ' for name in leaves)}n0,)"])


class _Writer:
    def __init__(self, miss: str) -> None:
        self.miss, self.is_native = miss, False
        self.identities: dict[int, str] = {}  # slots that only a guard reads, with the test in their place
        self.constants: dict[str, object] = {"MISS": MISS, "Journal": Journal, "missed": _missed}
        self.constants["is_interrupt"] = is_interrupt

    def bind(self, item: object) -> str:
        name = f"c{len(self.constants)}"
        self.constants[name] = item
        return name

    def function(self, lines: Sequence[str]) -> Callable[[Sequence[object]], Any]:
        return function_of(code_of(lines, "<fusejit plan>"), self.constants)

    def name(self, argument: Argument) -> str:
        return f"s{argument}" if isinstance(argument, int) else self.bind(argument.value)

    def branch(self, branch: Branch, indent: str) -> Iterator[str]:
        # After the first guards, which a call with other arguments fails sooner, but before any fetch.
        start = next(k for k, step in enumerate(branch.steps) if not isinstance(step, Expect))
        dead, readers = _arrays_dead_after(branch), Counter(slot for slot, _ in _slots_read(branch))
        for position, step in enumerate(branch.steps):
            if position == start:
                yield f"{indent}if (outside := {self.bind(branch.holds)}(leaves)) is None: {self.miss}"
            if isinstance(step, Expect):
                yield f"{indent}if not ({self.test(step)}):"
                for fork in tuple(branch.forks.get(position, ())):
                    yield f"{indent} if {self.test(fork.steps[0])}:"  # type: ignore[arg-type]
                    known = dict(self.identities)  # a fork numbers its slots as this branch does
                    yield from self.branch(fork, indent + "  ")
                    self.identities = known
                yield f"{indent} {self.miss}"
            elif (
                type(step) is Call
                and _is_guarded_identity(branch, position)
                and readers[step.result] == 1
                and position not in dead
            ):
                self.identities[step.result] = " is ".join(map(self.name, step.arguments))
            else:
                yield indent + self.statement(step)
            if held := [slot for slot in dead.get(position, ()) if slot not in self.identities]:
                yield f"{indent}del {', '.join(map(self.name, held))}"

    def test(self, guard: Expect) -> str:
        slot, outcome, bind = f"s{guard.slot}", guard.outcome, self.bind
        if not isinstance(guard, Admit):
            if guard.slot in self.identities and isinstance(outcome, bool):
                return f"{'' if outcome else 'not '}{self.identities[guard.slot]}"
            return f"{slot} == {bind(outcome)}"
        if isinstance(outcome, OfType):
            return f"type({slot}) is {bind(outcome.kind)}"
        if isinstance(outcome, Identical) and outcome.reference is not None:
            return f"{slot} is {bind(outcome.reference)}() and {slot} is not None"
        if not isinstance(outcome, ArrayType) or not outcome.aligned:
            return f"{bind(describe)}({slot}) == {bind(outcome)}"
        place = "flags.aligned" if outcome.device is None else f"data.device_id == {bind(outcome.device)}"
        dtype = bind(outcome.dtype)
        test = (
            f"type({slot}) is {bind(outcome.kind)} and {slot}.shape == {bind(outcome.shape)}"
            f" and ({slot}.dtype is {dtype} or {slot}.dtype == {dtype})"
            f" and {slot}.strides == {bind(outcome.strides)} and {slot}.{place}"
        )
        if outcome.device is not None or not self.is_native:
            return test
        # The native test is five times as quick, but knows a dtype only by its identity.
        fits = imported("fusejit.backends.cpu.native").runtime().array_test
        return f"{bind(fits(outcome.dtype, outcome.shape, outcome.strides))}({slot}) or {test}"

    def statement(self, step: Call | Fetch | Run | Commit | Return) -> str:
        if isinstance(step, Commit):
            return "committed = True"
        if isinstance(step, Fetch):
            return f"s{step.result} = outside[{step.position}]"
        names = [self.name(argument) for argument in step.arguments]
        if isinstance(step, Return):
            tree = self.tree(step.structure, iter(names))
            if step.deliver is None:
                return f"return {tree}"
            return f"committed = True; return {self.bind(step.deliver)}({tree})"
        if isinstance(step, Run):
            results = "".join(f"s{number}, " for number in step.results)
            run, listed = f"{self.bind(step.segment.program)}.run", ", ".join(names)
            return f"{results}= " + (
                f"journal.running({run}, {listed})" if _is_effect(step) else f"{run}({listed})"
            )
        if _is_effect(step):
            return f"s{step.result} = journal.perform({self.bind(step.function)}, {', '.join(names)})"
        if type(step) is Call and step.function in _INLINE:
            return f"s{step.result} = {_INLINE[step.function].format(*names)}"
        return f"s{step.result} = {self.bind(step.function)}({', '.join(names)})"

    def tree(self, structure: Structure, names: Iterator[str], depth: int = 0) -> str:
        if structure.is_leaf:
            return next(names)
        if structure.kind is type(None):
            return "None"
        if structure.kind not in (tuple, list, dict) or depth == DEEPEST_DISPLAY:
            leaves = "".join(f"{next(names)}, " for _ in range(structure.leaf_count))
            return f"{self.bind(structure.unflatten)}(({leaves}))"
        parts = [self.tree(child, names, depth + 1) for child in structure.children]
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
    runs = [position for position, step in enumerate(branch.steps) if isinstance(step, Run | HostCall)]
    has_host_calls = any(isinstance(step, HostCall) for step in branch.steps)
    last_read = dict(_slots_read(branch))
    dead: dict[int, list[int]] = {}
    for position, step in enumerate(branch.steps):
        # A host call's arrays pass through several slots.
        made = step.results if isinstance(step, Run) else ()
        for slot in (step.result,) if isinstance(step, Call) and has_host_calls else made:
            if (last := last_read.get(slot, position)) < runs[-1]:
                dead.setdefault(last, []).append(slot)
    return dead
