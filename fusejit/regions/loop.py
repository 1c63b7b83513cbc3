"""What `Scan` and `While` share: a body that maps each step's state to the next."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Self

from fusejit import ops
from fusejit.autodiff.saving import RECOMPUTED
from fusejit.ir import Graph, Node, Op, Value, apply_many, inline, rewrite
from fusejit.ir.graph import nodes_behind
from fusejit.ops.views import ends_long_chain
from fusejit.regions.region import Pruned, Region, values_read


@dataclass(frozen=True, kw_only=True)
class Loop(Region):
    """Inputs: `(initial carries, sequences, captures)`. Outputs: `(final carries, stacked values)`.

    The body takes `(carries, one slice of each sequence, captures)` and gives `(carries, values to stack)`.
    """

    body: Graph
    carries: int
    sequences: int = 0

    # How many leading carries steer the loop itself.
    controls: ClassVar[int] = 0
    always_runs: ClassVar[bool] = True

    @property
    def graphs(self) -> Sequence[Graph]:
        return (self.body,)

    @property
    def first_capture(self) -> int:
        return self.carries + self.sequences

    def computed_from(
        self, sources: Iterable[Value], follows: Callable[[Value], bool] = lambda value: True
    ) -> set[Value]:
        """The values of the body that depend on `sources`, in any step, through values that it `follows`."""
        readers: dict[Value, list[Node]] = defaultdict(list)
        for node in self.body.nodes:
            for value in node.inputs:
                readers[value].append(node)
        carried: dict[Value, list[Value]] = defaultdict(list)
        for old, new in zip(self.body.inputs[: self.carries], self.body.outputs, strict=False):
            carried[new].append(old)
        found: set[Value] = set()
        seen: set[Node] = set()
        pending = list(sources)
        while pending:
            if (value := pending.pop()) not in found:
                found.add(value)
                fresh = set(readers[value]) - seen
                seen |= fresh
                pending += [*carried[value], *filter(follows, (y for node in fresh for y in node.outputs))]
        return found

    def pruned(self, used: Sequence[bool]) -> Pruned:
        body = self.body
        outputs = {k for k, is_used in enumerate(used) if is_used or k < self.controls}
        following = dict(zip(body.inputs[: self.carries], body.outputs, strict=False))
        read: set[Value] = set()
        pending = [body.outputs[k] for k in outputs]
        while pending:
            if (value := pending.pop()) not in read:
                read.add(value)
                pending += [following[value]] if value in following else value.operands
        outputs |= {k for k in range(self.carries) if body.inputs[k] in read}
        inputs = [
            k for k, value in enumerate(body.inputs) if (k in outputs if k < self.carries else value in read)
        ]
        op = replace(
            self,
            body=Graph([body.inputs[k] for k in inputs], [body.outputs[k] for k in sorted(outputs)]),
            carries=sum(k < self.carries for k in inputs),
            sequences=sum(self.carries <= k < self.first_capture for k in inputs),
        )
        return Pruned(op, inputs, sorted(outputs))

    def hoisted(self, inputs: Sequence[Value], inside: tuple[type[Op], ...] = ()) -> tuple[Self, list[Value]]:
        """The loop and its inputs, with the work that is the same at every step done before it.

        Constants, and ops of the types `inside`, go the other way: into the body.
        """
        moving = [value.placeholder() for value in self.body.inputs[: self.first_capture]]
        varying = set(moving)
        results = inline(self.body, [*moving, *inputs[self.first_capture :]])
        captured = set(inputs[self.first_capture :])
        for node in nodes_behind(results, captured.__contains__):
            # A library call may raise, and a nested loop may not end: they wait until a step is taken.
            is_safe = self.always_runs or isinstance(node.op, (*RECOMPUTED, ops.Reduce))
            if not is_safe or not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        largest = max((value.size for value in (*self.body.inputs, *self.body.outputs)), default=0)

        def is_outside(value: Value) -> bool:
            if value in varying or (
                isinstance(value.op, (ops.Const, *inside)) and not ends_long_chain(value)
            ):
                return False
            # A kernel never stores a large broadcast; hoisting it would.
            return value.size <= largest or not isinstance(value.op, RECOMPUTED)

        captures = [value for value in values_read(results, is_outside) if is_outside(value)]
        body = rewrite(Graph([*moving, *captures], results))
        return replace(self, body=body), [*inputs[: self.first_capture], *captures]

    def is_settled(self, carry: int, initial: Value) -> bool:
        """Whether a carry keeps its initial value at every step."""
        old, new = self.body.inputs[carry], self.body.outputs[carry]
        same_constant = isinstance(new.op, ops.Const) and new.op == initial.op
        return carry >= self.controls and (new is old or same_constant)

    def applied(self, inputs: Sequence[Value], inside: tuple[type[Op], ...] = ()) -> list[Value]:
        """Run the loop, with all that does not change taken out of it.

        A hoisted broadcast has its gradient summed after the backward loop, which keeps that elementwise.
        """
        body = self.body
        settled = {k: inputs[k] for k in range(self.carries) if self.is_settled(k, inputs[k])}
        order = [*[k for k in range(len(inputs)) if k not in settled], *settled]
        outputs = [value for k, value in enumerate(body.outputs) if k not in settled]
        if not outputs:
            return list(settled.values())
        op = replace(
            self, body=Graph([body.inputs[k] for k in order], outputs), carries=self.carries - len(settled)
        )
        op, operands = op.hoisted([inputs[k] for k in order], inside)
        lean = op.pruned([True] * len(outputs))
        results = iter(apply_many(lean.op, *[operands[k] for k in lean.inputs]))
        return [settled[k] if k in settled else next(results) for k in range(len(body.outputs))]
