"""The loop whose length is known only at run time. Its gradient is that of a scan of the length found."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.autodiff.saving import RECOMPUTED
from fusejit.ir import Array, Cotangent, Graph, Host, Node, Terms, Type, Value, apply_many, inline
from fusejit.ir.verifier import require
from fusejit.lru import RecentlyUsed
from fusejit.regions.fused import values_of
from fusejit.regions.loop import Loop
from fusejit.regions.region import Pruned, Region, contiguous, spelled_out
from fusejit.regions.scan import Scan

RUNNING, STEPS = 0, 1
SHORTEST_REPLAY = 8


@dataclass(frozen=True, kw_only=True)
class While(Loop):
    """Steps for as long as carry 0, a bool, is true. Carry 1, an int64, counts the steps from zero.

    The body computes both, so a step and the test after it are one graph. Nothing is sliced or stacked.
    """

    controls: ClassVar[int] = 2
    always_runs: ClassVar[bool] = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        types = [(value.shape, value.dtype) for value in inputs]
        require(types == [(v.shape, v.dtype) for v in self.body.inputs], "a loop's inputs fit its body")
        require(
            types[: self.carries] == [(v.shape, v.dtype) for v in self.body.outputs], "a carry keeps its type"
        )
        return types[: self.carries]

    def bind(self, host: Host) -> Callable[..., Any]:
        step = host.compile(self.body)

        def run(*arrays: Array) -> tuple[Array, ...]:
            inputs = contiguous(host, arrays)
            state: Sequence[Array] = inputs[: self.carries]
            captures = inputs[self.carries :]
            while state[RUNNING]:
                state = step(*state, *captures)
            return tuple(state)

        return run

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return pull_back(self, [node.outputs[STEPS], *node.inputs], cotangents, [False, *wanted])[1:]

    @property
    def can_idle(self) -> bool:
        """Whether a step too many is harmless: a library call might raise, an inner loop might not end."""
        return all(isinstance(node.op, (*RECOMPUTED, ops.Reduce)) for node in self.body.nodes)

    def replay_length(self, steps: int) -> int:
        """Rounding up by at most a quarter lets a few programs serve every count."""
        if not self.can_idle:
            return steps
        unit = 1 << max(steps.bit_length() - 3, 0)
        return max(-(-steps // unit) * unit, SHORTEST_REPLAY)

    def replay(self, length: int) -> Graph:
        """The loop as a scan: a graph from `(steps, *inputs)` to the outputs."""
        steps = self.body.inputs[STEPS].placeholder()
        inputs = [value.placeholder() for value in self.body.inputs]
        results = inline(self.body, inputs)
        if self.can_idle:
            is_real = inputs[STEPS] < steps
            for k in range(self.controls, self.carries):
                results[k] = ops.where(is_real, results[k], inputs[k])
        scan = Scan(body=Graph([*inputs, steps], results), carries=self.carries, length=length)
        return Graph([steps, *inputs], scan.applied([*inputs, steps]))


class Seed(NamedTuple):
    """Which output of the forward op has a cotangent, and whether a mask follows it."""

    output: int
    has_mask: bool


class GradientPart(NamedTuple):
    """The gradient of an input of the forward op, or that gradient's mask."""

    input: int
    is_mask: bool


@dataclass(frozen=True)
class WhileGradient(Region):
    """The gradient of a `While`, or of another `WhileGradient`.

    Inputs: those of `forward.replay`, which start with the number of steps, then the cotangents.
    """

    forward: While | WhileGradient
    seeds: tuple[Seed, ...]
    results: tuple[GradientPart, ...]

    @property
    def name(self) -> str:
        return "while_gradient"

    @property
    def graphs(self) -> Sequence[Graph]:
        return self.forward.graphs

    def infer(self, *inputs: Value) -> Sequence[Type]:
        return [
            (inputs[k].shape, ops.pointwise.BOOL if is_mask else inputs[k].dtype)
            for k, is_mask in self.results
        ]

    def pruned(self, used: Sequence[bool]) -> Pruned:
        outputs = [k for k, is_used in enumerate(used) if is_used]
        op = replace(self, results=tuple(self.results[k] for k in outputs))
        return Pruned(op, list(range(self.input_count)), outputs)

    @property
    def input_count(self) -> int:
        forward = self.forward
        before = 1 + len(forward.body.inputs) if isinstance(forward, While) else forward.input_count
        return before + sum(1 + seed.has_mask for seed in self.seeds)

    def replay_length(self, steps: int) -> int:
        return self.forward.replay_length(steps)

    def replay(self, length: int) -> Graph:
        forward = self.forward.replay(length)
        seeds, gradients = gradients_of(forward, self.seeds, {result.input for result in self.results})
        results = [spelled_out(gradients[k], forward.inputs[k])[is_mask] for k, is_mask in self.results]
        return Graph([*forward.inputs, *seeds], results)

    def bind(self, host: Host) -> Callable[..., Any]:
        programs: RecentlyUsed[Callable[..., Sequence[Array]]] = RecentlyUsed(64)

        def run(*arrays: Array) -> tuple[Array, ...]:
            length = self.replay_length(int(arrays[0]))
            program = programs.get(length, lambda: host.compile(self.replay(length)))
            return tuple(program(*contiguous(host, arrays)))

        return run

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        return pull_back(self, node.inputs, cotangents, wanted)


def gradients_of(
    graph: Graph, seeds: Sequence[Seed], wanted: set[int]
) -> tuple[list[Value], list[Cotangent | None]]:
    """Placeholders for the seeds, and the cotangents of the inputs."""
    cotangents: list[Cotangent | None] = [None] * len(graph.outputs)
    for k, has_mask in seeds:
        like = graph.outputs[k]
        mask = Value(like.shape, ops.pointwise.BOOL) if has_mask else None
        cotangents[k] = Cotangent(like.placeholder(), mask)
    flags = [k in wanted for k in range(len(graph.inputs))]
    return values_of(cotangents), backpropagate(graph, cotangents, flags)


def pull_back(
    forward: While | WhileGradient,
    inputs: Sequence[Value],
    cotangents: Sequence[Cotangent | None],
    wanted: Sequence[bool],
) -> list[Cotangent | None]:
    seeds = tuple(Seed(k, c.selected is not None) for k, c in enumerate(cotangents) if c is not None)
    asked = {k for k, is_wanted in enumerate(wanted) if is_wanted}
    # A scan's gradient reaches the same inputs at every length but zero.
    trials = [gradients_of(forward.replay(length), seeds, asked)[1] for length in (0, SHORTEST_REPLAY)]
    reached = [k for k in sorted(asked) if any(trial[k] is not None for trial in trials)]
    gradients: list[Cotangent | None] = [None] * len(inputs)
    if reached:
        op = WhileGradient(
            forward, seeds, tuple(GradientPart(k, mask) for k in reached for mask in (False, True))
        )
        parts = iter(apply_many(op, *inputs, *values_of([c and ops.zeroed(c) for c in cotangents])))
        for k in reached:
            gradients[k] = Cotangent(next(parts), next(parts))
    return gradients
