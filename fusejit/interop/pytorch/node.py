"""A graph as one node of PyTorch's autograd."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fusejit import ops
from fusejit.autodiff.reverse import active_values
from fusejit.autodiff.saving import values_to_save
from fusejit.compiler.differentiate import differentiate
from fusejit.compiler.program import Options
from fusejit.interop.pytorch.arrays import as_array, as_tensor, on_stream_of
from fusejit.ir import Cotangent, Graph, Value, inline, rewrite
from fusejit.lru import RecentlyUsed
from fusejit.ops.pointwise import BOOL
from fusejit.passes.loops import share_loops
from fusejit.passes.simplify import simplify
from fusejit.plans.steps import Segment
from fusejit.regions.region import values_read
from fusejit.regions.rules import StopGradient


class Launcher:
    """Runs a graph on tensors, whatever their strides."""

    def __init__(self, graph: Graph, options: Options) -> None:
        self.graph = graph
        self.options = options
        self.segments: RecentlyUsed[Segment] = RecentlyUsed(16)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        with on_stream_of(tensors):
            arrays = [as_array(tensor) for tensor in tensors]
            strides = tuple([tuple([step // array.itemsize for step in array.strides]) for array in arrays])
            segment = self.segments.get(strides, lambda: Segment(self.graph, strides, self.options, {}))
            return [as_tensor(array) for array in segment.program.run(*arrays)]


class TorchTape:
    """A graph's forward and backward passes, and what the one saves for the other.

    `forward` gives the graph's outputs, then the intermediate values to save. Inputs that are tensors, and
    outputs, are saved as they are, for PyTorch notices a write to them. Other inputs are saved as copies.
    With `connect_all`, every float output needs a gradient and every wanted input gets one, if only zeros.
    """

    def __init__(
        self,
        graph: Graph,
        wanted: Sequence[bool],
        is_tensor: Sequence[bool],
        options: Options,
        *,
        connect_all: bool = False,
    ) -> None:
        self.options = options
        self.output_count = len(graph.outputs)
        self.differentiable = differentiable_outputs(graph, wanted)
        if connect_all:
            self.differentiable = [value.dtype.kind not in "biu" for value in graph.outputs]
        joint, self.reached = joint_graph(graph, wanted, self.differentiable, connect_all)
        inputs, seeds = joint.inputs[: len(wanted)], joint.inputs[len(wanted) :]
        outputs, gradients = joint.outputs[: self.output_count], joint.outputs[self.output_count :]

        forward = Graph(inputs, outputs)
        saved = values_to_save(forward, gradients)
        # PyTorch knows nothing of how these came about, so a second gradient computes them again.
        varying = active_values(forward, wanted)
        inner = [value for value in saved if value in varying and value not in (*inputs, *outputs)]
        sources = [value for value in values_read(inner) if value in inputs]
        saved = list(dict.fromkeys([*saved, *sources]))

        tensors = [value for value, flag in zip(inputs, is_tensor, strict=True) if flag]
        extras = [value for value in saved if value not in (*tensors, *outputs)]
        self.saved = [[*tensors, *outputs, *extras].index(value) for value in saved]
        self.is_inner = [value in inner for value in saved]
        self.forward = Launcher(rewrite(Graph(inputs, [*outputs, *extras])), options)
        self.backward = rewrite(Graph([*saved, *seeds], gradients))
        self.recomputing = rewrite(
            Graph([*[value for value in saved if value not in inner], *seeds], gradients)
        )
        positions = [k for k, flag in enumerate(is_tensor) if flag]
        self.reached = [positions.index(k) for k in self.reached]
        self._launchers: dict[Hashable, Launcher] = {}
        self._higher: dict[Hashable, TorchTape] = {}

    def attach(self, inputs: Sequence[Tensor], results: Sequence[Tensor]) -> Sequence[Tensor]:
        """The outputs among the results of `forward`, with this node behind them."""
        outputs: Sequence[Tensor] = FusedFunction.apply((self, results), *inputs)  # type: ignore[no-untyped-call]
        return outputs

    def gradients(self, saved: Sequence[Tensor], cotangents: Sequence[Tensor | None]) -> Sequence[Tensor]:
        """Of the inputs that are reached. Under `create_graph` they are the outputs of another such node."""
        seeds = [c for c, flag in zip(cotangents, self.differentiable, strict=True) if flag]
        present = tuple([seed is not None for seed in seeds])
        given = [seed for seed in seeds if seed is not None]
        if torch.is_grad_enabled():
            inputs = [*[t for t, is_inner in zip(saved, self.is_inner, strict=True) if not is_inner], *given]
            wanted = tuple([tensor.requires_grad for tensor in inputs])
            if any(wanted):
                if (present, wanted) not in self._higher:
                    graph = with_seeds(self.recomputing, present)
                    self._higher[present, wanted] = TorchTape(
                        graph, wanted, [True] * len(inputs), self.options
                    )
                tape = self._higher[present, wanted]
                return tape.attach(inputs, tape.forward(inputs))
        if present not in self._launchers:
            self._launchers[present] = Launcher(with_seeds(self.backward, present), self.options)
        return self._launchers[present]([*saved, *given])


def differentiable_outputs(graph: Graph, wanted: Sequence[bool]) -> list[bool]:
    stopped = [node.output for node in graph.nodes if isinstance(node.op, StopGradient)]
    active = active_values(
        Graph([*graph.inputs, *stopped], graph.outputs), [*wanted, *[False] * len(stopped)]
    )
    return [value in active for value in graph.outputs]


def joint_graph(
    graph: Graph, wanted: Sequence[bool], differentiable: Sequence[bool], connect_all: bool
) -> tuple[Graph, list[int]]:
    """From the inputs and the seeds to the outputs and the gradients, and which inputs have one.

    A seed is a cotangent and whether it is present: an output that the loss never read must leak no NaN.
    """
    inputs = [value.placeholder() for value in graph.inputs]
    seeds = {k: (y.placeholder(), Value((), BOOL)) for k, y in enumerate(graph.outputs) if differentiable[k]}
    cotangents: list[Cotangent | None] = [None] * len(graph.outputs)
    for k, (value, is_present) in seeds.items():
        cotangents[k] = Cotangent(value, ops.broadcast(is_present, value.shape) if len(seeds) > 1 else None)
    outputs, found = differentiate(graph, inputs, cotangents, wanted)
    gradients = {k: ops.dense(c) for k, c in enumerate(found) if c is not None}
    if connect_all:
        gradients = {k: ops.full_like(x, 0) for k, x in enumerate(inputs) if wanted[k]} | gradients
    joint = Graph(
        [*inputs, *[part for seed in seeds.values() for part in seed]], [*outputs, *gradients.values()]
    )
    return share_loops(simplify(joint, keep_rules=True)), list(gradients)


def with_seeds(backward: Graph, present: Sequence[bool]) -> Graph:
    """The backward graph for one choice of cotangents."""
    count = len(backward.inputs) - 2 * len(present)
    arguments = [value.placeholder() for value in backward.inputs[:count]]
    for like, flag in zip(backward.inputs[count::2], present, strict=True):
        arguments += [like.placeholder() if flag else ops.full_like(like, 0), ops.const(flag, BOOL)]
    return Graph([value for value in arguments if value.node is None], inline(backward, arguments))


class FusedFunction(torch.autograd.Function):
    """The results are computed before the node is made, by the plan of the call."""

    @staticmethod
    def forward(ctx: Any, call: tuple[TorchTape, Sequence[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        tape, results = call
        ctx.tape = tape
        everything = [*inputs, *results]
        ctx.save_for_backward(*[everything[k] for k in tape.saved])
        ctx.mark_non_differentiable(
            *[y for y, flag in zip(results, tape.differentiable, strict=False) if not flag]
        )
        ctx.set_materialize_grads(False)
        return tuple(results[: tape.output_count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        if ctx.tape.reached and any(cotangent is not None for cotangent in cotangents):
            for k, gradient in zip(
                ctx.tape.reached, ctx.tape.gradients(ctx.saved_tensors, cotangents), strict=True
            ):
                gradients[1 + k] = gradient
        return tuple(gradients)
