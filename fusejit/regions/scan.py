"""The loop of known length. Its gradient is the same kind of loop, run the other way."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

from fusejit import ops
from fusejit.autodiff.reverse import backpropagate
from fusejit.autodiff.saving import values_to_save
from fusejit.ir import Array, Cotangent, Graph, Host, Node, Op, Terms, Type, Value, apply_many, rewrite
from fusejit.ir.verifier import require
from fusejit.ops.reductions import accumulator
from fusejit.regions.fused import values_of
from fusejit.regions.loop import Loop
from fusejit.regions.region import contiguous, spelled_out


@dataclass(frozen=True, kw_only=True)
class Scan(Loop):
    """`length` steps, at least one. `reverse` visits the slices, and fills the stacks, from the end."""

    length: int
    reverse: bool = False

    def infer(self, *inputs: Value) -> Sequence[Type]:
        expected = [
            (
                (self.length, *value.shape) if self.carries <= k < self.first_capture else value.shape,
                value.dtype,
            )
            for k, value in enumerate(self.body.inputs)
        ]
        require([(value.shape, value.dtype) for value in inputs] == expected, "a scan's inputs fit its body")
        types = [
            (value.shape if k < self.carries else (self.length, *value.shape), value.dtype)
            for k, value in enumerate(self.body.outputs)
        ]
        require(types[: self.carries] == expected[: self.carries], "a carry keeps its type")
        return types

    def applied(self, inputs: Sequence[Value], inside: tuple[type[Op], ...] = ()) -> list[Value]:
        if self.length:
            return super().applied(inputs, inside)
        empty = [ops.const(0, dtype, shape) for shape, dtype in self.infer(*inputs)[self.carries :]]
        return [*inputs[: self.carries], *empty]

    def bind(self, host: Host) -> Callable[..., Any]:
        step = host.compile(self.body)
        times = range(self.length)[:: -1 if self.reverse else 1]
        carries, first_capture = self.carries, self.first_capture

        def run(*arrays: Array) -> tuple[Array, ...]:
            inputs = contiguous(host, arrays)
            state: Sequence[Array] = inputs[:carries]
            sequences, captures = inputs[carries:first_capture], inputs[first_capture:]
            stacks = [host.xp.empty((self.length, *v.shape), v.dtype) for v in self.body.outputs[carries:]]
            for t in times:
                results = step(*state, *[sequence[t, ...] for sequence in sequences], *captures)
                state = results[:carries]
                for stack, result in zip(stacks, results[carries:], strict=True):
                    stack[t] = result
            return (*state, *stacks)

        return run

    def vjp(self, node: Node, cotangents: Sequence[Cotangent | None], wanted: Sequence[bool]) -> Terms:
        seeds, gradients = self.step_gradient(cotangents, self.varying_inputs(wanted))
        backward = BackwardLoop()
        for k, seed in enumerate(seeds[: self.carries]):
            if seed is not None:
                backward.pass_on(k, seed, cotangents[k], gradients[k])
        backward.slices.update(
            zip(values_of(seeds[self.carries :]), values_of(cotangents[self.carries :]), strict=True)
        )
        for k, gradient in enumerate(gradients):
            if gradient is not None and self.carries <= k < self.first_capture:
                backward.stack(k, gradient)
            elif gradient is not None and k >= self.first_capture:
                backward.add_up(k, gradient)
        self.supply_forward_values(node, backward)
        found = backward.run(self, node.inputs[self.first_capture :])
        return [found.get(k) if is_wanted else None for k, is_wanted in enumerate(wanted)]

    def varying_inputs(self, wanted: Sequence[bool]) -> list[bool]:
        """`wanted`, and the carries that come to depend on a wanted input after some steps."""
        inputs = self.body.inputs
        active = self.computed_from(
            compress(inputs, wanted), lambda value: ops.is_differentiable(value.dtype)
        )
        return [value in active for value in inputs]

    def step_gradient(
        self, cotangents: Sequence[Cotangent | None], varying: Sequence[bool]
    ) -> tuple[list[Cotangent | None], list[Cotangent | None]]:
        """Placeholders for the cotangents of one step's outputs, and the cotangents of its inputs.

        A carry needs a cotangent if any step gives it one, and a mask unless every step gives all of it one.
        """

        def seed(k: int, has_mask: bool, zeroed: bool = True) -> Cotangent:
            like = self.body.outputs[k]
            mask = ops.const(True, bool, like.shape).placeholder() if has_mask else None
            return Cotangent(like.placeholder(), mask, zeroed)

        def extent(cotangent: Cotangent | None) -> str:
            return (
                "nowhere" if cotangent is None else "everywhere" if cotangent.selected is None else "masked"
            )

        seeds = [
            None
            if c is None or (k < self.carries and not varying[k])
            else seed(k, c.selected is not None, c.zeroed or k < self.carries)
            for k, c in enumerate(cotangents)
        ]
        while True:
            gradients = backpropagate(self.body, seeds, varying)
            unsettled = [
                k for k in range(self.carries) if extent(seeds[k]) not in ("masked", extent(gradients[k]))
            ]
            if not unsettled:
                return seeds, gradients
            for k in unsettled:
                seeds[k] = seed(k, has_mask=True)

    def supply_forward_values(self, node: Node, backward: BackwardLoop) -> None:
        """Have the forward loop stack what the backward steps read, and no more."""
        body = self.body
        read = dict.fromkeys(values_to_save(body, backward.results()))
        sequences = slice(self.carries, self.first_capture)
        backward.slices.update(zip(body.inputs[sequences], node.inputs[sequences], strict=True))
        given, stacked = set(body.inputs[self.carries :]), set(body.outputs[self.carries :])
        # A step's new state is the old state of the step that the backward loop has just left.
        shifted = {
            new: k
            for k, (old, new) in enumerate(zip(body.inputs[: self.carries], body.outputs, strict=False))
            if old in read and new in read and new.node and new not in stacked
        }
        needed = [value for value in read if value not in given and value not in shifted]
        outputs = [*body.outputs, *[value for value in needed if value not in stacked]]
        # The pass over loops merges this loop with the original.
        storing = replace(self, body=Graph(body.inputs, outputs))
        results = apply_many(storing, *node.inputs)
        stacks = dict(zip(outputs[self.carries :], results[self.carries :], strict=True))
        backward.slices.update({value: stacks[value] for value in needed})
        backward.carries += [Carry(new, results[k], body.inputs[k]) for new, k in shifted.items()]


class Carry(NamedTuple):
    current: Value
    initial: Value
    following: Value


class BackwardLoop:
    """The backward loop of a scan, put together on the values of the forward body."""

    def __init__(self) -> None:
        self.carries: list[Carry] = []
        self.slices: dict[Value, Value] = {}
        self.stacked: list[Value] = []
        # For each input of the scan: one step's gradient, and its place above. Its mask comes next there.
        self.carried: dict[int, tuple[Cotangent, int]] = {}
        self.per_step: dict[int, tuple[Cotangent, int]] = {}

    def results(self) -> list[Value]:
        return [*[carry.following for carry in self.carries], *self.stacked]

    def pass_on(self, k: int, seed: Cotangent, last: Cotangent | None, gradient: Cotangent | None) -> None:
        """A carry: each step hands its gradient to the one before."""
        if gradient is not None:
            self.carried[k] = gradient, len(self.carries)
        parts = values_of([seed]), spelled_out(last, seed.value), spelled_out(gradient, seed.value)
        self.carries += map(Carry, *parts)

    def add_up(self, k: int, gradient: Cotangent) -> None:
        """A capture: the sum over all steps, and the union of their masks."""
        self.carried[k] = gradient, len(self.carries)
        for part in values_of([ops.zeroed(gradient)]):
            zero = ops.const(0, accumulator(part.dtype), part.shape)
            total = zero.placeholder()
            self.carries.append(Carry(total, zero, total + ops.cast(part, zero.dtype)))

    def stack(self, k: int, gradient: Cotangent) -> None:
        """A sequence: one slice a step."""
        self.per_step[k] = gradient, len(self.stacked)
        self.stacked += values_of([ops.zeroed(gradient)])

    def run(self, forward: Scan, captures: Sequence[Value]) -> dict[int, Cotangent]:
        current, initial = [c.current for c in self.carries], [c.initial for c in self.carries]
        body = Graph([*current, *self.slices, *forward.body.inputs[forward.first_capture :]], self.results())
        loop = Scan(
            body=rewrite(body),
            carries=len(current),
            sequences=len(self.slices),
            length=forward.length,
            reverse=not forward.reverse,
        )
        results = loop.applied([*initial, *self.slices.values(), *captures])
        found = {}
        for places, values in ((self.carried, results), (self.per_step, results[len(current) :])):
            for k, (gradient, place) in places.items():
                mask = None if gradient.selected is None else values[place + 1]
                found[k] = Cotangent(ops.cast(values[place], gradient.value.dtype), mask)
        return found


def in_chunks(
    scan: Scan,
    inputs: Sequence[Value],
    size: int,
    run: Callable[[Scan, Sequence[Value]], list[Value]] = Scan.applied,
) -> list[Value]:
    """Run `scan` as a loop of loops of `size` steps, each of which `run` applies.

    Its gradient then stores one state a chunk, and the states of one chunk at a time.
    """
    if size < 2:
        return run(scan, inputs)
    count, rest = divmod(scan.length, size)
    carries, first_capture = scan.carries, scan.first_capture
    sequences, captures = inputs[carries:first_capture], inputs[first_capture:]
    # The steps that fill no chunk are taken last.
    chunked = range(rest, scan.length) if scan.reverse else range(count * size)
    left_over = range(rest) if scan.reverse else range(count * size, scan.length)

    chunks = [ops.reshape(ops.take_span(x, 0, chunked), (count, size, *x.shape[1:])) for x in sequences]
    parameters = [
        *[value.placeholder() for value in inputs[:carries]],
        *[Value(x.shape[1:], x.dtype) for x in chunks],
        *[value.placeholder() for value in captures],
    ]
    body = Graph(parameters, run(replace(scan, length=size), parameters))
    results = replace(scan, body=body, length=count).applied([*inputs[:carries], *chunks, *captures])
    stacks = [ops.reshape(y, (count * size, *y.shape[2:])) for y in results[carries:]]
    if not rest:
        return [*results[:carries], *stacks]
    tails = [ops.take_span(x, 0, left_over) for x in sequences]
    results = run(replace(scan, length=rest), [*results[:carries], *tails, *captures])
    pairs = zip(stacks, results[carries:], strict=True)
    return [*results[:carries], *[ops.concatenate(pair[:: -1 if scan.reverse else 1], 0) for pair in pairs]]
