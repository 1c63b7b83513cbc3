"""`vmap`: a function of one example, traced once and run over a batch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fusejit import ops, tree
from fusejit.counters import count
from fusejit.errors import TraceError
from fusejit.ir import Value
from fusejit.lru import RecentlyUsed
from fusejit.passes import small
from fusejit.passes.batch import FEWEST_LANES, Batch, Batched, move_axis
from fusejit.passes.simplify import simplify
from fusejit.tracing.conversion import shape_of, value_of
from fusejit.tracing.scopes import Stretch
from fusejit.tracing.trace import active_trace, current_trace, lifted, refuse
from fusejit.tracing.tracer import Tracer, wrap
from fusejit.transforms.differentiation import Floats, Function, argument_name, is_numeric, named_like
from fusejit.transforms.dispatch import Compiled
from fusejit.transforms.jacobians import wrap_as_stored
from fusejit.transforms.paths import Paths, merged, rewinding


def _is_none(item: object) -> bool:
    return item is None


def _is_axis(item: object) -> bool:
    return item is None or (isinstance(item, int | np.integer) and not isinstance(item, bool))


def axes_of(axes: object, structure: tree.Structure, name: str) -> list[int | None]:
    """An axis for each leaf. One entry of `axes` may stand for a whole container."""
    if axes is None or isinstance(axes, int | np.integer):
        return [None if axes is None else int(axes)] * structure.leaf_count
    level = structure._replace(children=(tree.LEAF,) * len(structure.children))
    parts = None if structure.is_leaf else tree.aligned(axes, level)
    if parts is None:
        raise ValueError(f"{name} holds {axes!r} in the place of {structure}")
    return [axis for pair in zip(parts, structure.children, strict=True) for axis in axes_of(*pair, name)]


def _within(axis: int, ndim: int, what: str) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {what}")
    return axis % ndim


class Examples(NamedTuple):
    """The arguments of a call, as `(args, kwargs)`, and the batch axis of each leaf that has one."""

    structure: tree.Structure
    leaves: list[Any]
    axes: dict[int, int]
    names: list[str]
    size: int

    @staticmethod
    def of(
        function: Function, in_axes: object, args: Sequence[object], kwargs: dict[str, object]
    ) -> Examples:
        leaves, structure = tree.flatten((tuple(args), kwargs))
        positional, named = structure.children
        if isinstance(in_axes, tuple | list) and len(in_axes) != len(args):
            raise ValueError(f"in_axes has {len(in_axes)} entries, but the call has {len(args)} arguments")
        given = [*axes_of(in_axes, positional, "in_axes"), *[0] * named.leaf_count]
        roots = [*[argument_name(function, k) for k in range(len(args))], *[f"argument {k}" for k in kwargs]]
        children = zip(roots, (*positional.children, *named.children), strict=True)
        names = [path for root, child in children for path in child.paths(root)]
        axes, sizes = {}, {}
        for k, (leaf, axis, is_named) in enumerate(zip(leaves, given, structure.named(), strict=True)):
            is_setting = not is_numeric(leaf) or (is_named and isinstance(leaf, int))
            if axis is not None and not is_setting:
                shape = shape_of(leaf)
                advice = "" if shape else ". Give it None in in_axes to share it between the examples"
                axes[k] = _within(axis, len(shape), f"{names[k]}, of shape {shape}{advice}")
                sizes[names[k]] = shape[axes[k]]
        if not sizes:
            raise ValueError("vmap needs at least one array to map over, but in_axes leaves it none")
        if len(set(sizes.values())) > 1:
            listed = ", ".join(f"{size} for {name}" for name, size in sizes.items())
            raise ValueError(f"vmap is given different batch sizes: {listed}")
        return Examples(structure, leaves, axes, names, next(iter(sizes.values())))

    def call(self, function: Function, example: Sequence[object]) -> object:
        leaves = dict(enumerate(self.leaves)) | dict(zip(self.axes, example, strict=True))
        args, kwargs = self.structure.unflatten(leaves.values())
        return function(*args, **kwargs)


class BatchTrace:
    """The function traced on placeholders for one example."""

    def __init__(self, function: Function, examples: Examples, region: Stretch) -> None:
        self.function, self.examples, self.region = function, examples, region
        self.stacks = [move_axis(value_of(examples.leaves[k]), axis, 0) for k, axis in examples.axes.items()]
        self.parameters = [Value(x.shape[1:], x.dtype) for x in self.stacks]
        self.written: set[int] = set()

    def run(self) -> Floats:
        """The result, and then the example as the function left it."""
        example = [wrap(parameter) for parameter in self.parameters]
        result = self.examples.call(self.function, example)
        self.written.update(k for k, x in enumerate(example) if x.value is not self.parameters[k])
        return Floats.of_result((result, example))

    def batched(self, outputs: Sequence[Value]) -> list[Batched]:
        """With the batch axis first."""
        graph, captures = self.region.enclose(self.parameters, outputs)
        graph = simplify(graph, keep_rules=True)
        in_lanes = self.examples.size >= FEWEST_LANES and small.is_small(graph)
        batch = Batch(self.examples.size, last=in_lanes)
        arguments = [Batched(move_axis(x, 0, batch.axis)) for x in self.stacks]
        results = batch.apply(
            small.written_out(graph) if in_lanes else graph,
            [*arguments, *[Batched(x, False) for x in captures]],
        )
        return [Batched(move_axis(y.value, batch.axis, 0)) if y.varies else y for y in results]

    def are_taken(self, conditions: list[Value]) -> list[bool]:
        trace, batch = active_trace(), Batch(self.examples.size)
        flags = [ops.reduce(np.maximum, batch.spread(y), keepdims=True) for y in self.batched(conditions)]
        if any(region.decide for region in trace.scopes.open if region is not self.region):
            return [bool(trace.force(flag)) for flag in flags]
        return [bool(flag) for flag in trace.force(ops.concatenate(flags, 0))]


class Mapped(Compiled):
    __slots__ = ("_looped", "in_axes", "out_axes")

    has_plain_form = False

    def __init__(self, function: Function, in_axes: object, out_axes: object, backend: str | None) -> None:
        super().__init__(
            function, backend, strict=True, fastmath=getattr(function, "fastmath", False) is True
        )
        for name, axes in (("in_axes", in_axes), ("out_axes", out_axes)):
            if not all(map(_is_axis, tree.flatten(axes, _is_none)[0])):
                raise TypeError(f"{name} must be an int, None or containers of those, not {axes!r}")
        self.in_axes, self.out_axes = (tree.map_leaves(int, axes) for axes in (in_axes, out_axes))
        # By the shapes of a call, why its examples had to run one by one.
        self._looped: RecentlyUsed[str] = RecentlyUsed(32)

    def settings(self) -> tuple[object, ...]:
        return self.in_axes, self.out_axes, self.backend

    def transform(self, function: Function) -> Function:
        return named_like(function, functools.partial(lifted, self._evaluate, function))

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if (trace := current_trace()) is not None:
            with rewinding(trace):
                return super().__call__(*args, **kwargs)
            return self._one_by_one(self.stand_in(trace), args, kwargs)
        if self._looped.entries and (known := self._looped.entries.get(_shapes(args))):
            cause = known.value
        else:
            try:
                return super().__call__(*args, **kwargs)
            except TraceError as error:
                cause = str(error).partition("\n")[0]
        count("fallback", f"{self.label}: {cause}")
        result = self._one_by_one(self.function, args, kwargs)
        self._looped.get(_shapes(args), lambda: cause)
        return result

    def _evaluate(self, function: Function, /, *args: object, **kwargs: object) -> object:
        trace, examples = active_trace(), Examples.of(function, self.in_axes, args, kwargs)
        with trace.region("a function under vmap", conditional=True) as region, trace.rolling.in_batch():
            traced = BatchTrace(function, examples, region)
            ways = Paths(trace, region, traced.parameters, traced.run).explore(traced.are_taken)
        values = merged(ways)
        nest, written = ways[0].outcome.rebuilt(values), sorted(traced.written)
        assert isinstance(nest, tuple)
        leaves, structure = tree.flatten(nest[0])
        places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, Value)]
        outputs = [
            *[leaves[k] for k in places],
            *[nest[1][k] for k in written],
            *[c.ok for c in region.checks],
        ]
        results, batch = iter(traced.batched(outputs)), Batch(examples.size)
        axes, names = axes_of(self.out_axes, structure, "out_axes"), structure.paths("result")
        for k, y in zip(places, results, strict=False):
            if (axis := axes[k]) is not None:
                stack = batch.spread(y)
                leaves[k] = wrap_as_stored(
                    move_axis(stack, 0, _within(axis, stack.ndim, f"{names[k]} in out_axes"))
                )
            elif y.varies:
                raise ValueError(f"out_axes is None for {names[k]}, but it differs between the examples")
            else:
                leaves[k] = wrap(y.value)
        for k, y in zip(written, results, strict=False):
            _write_back(examples, list(examples.axes)[k], batch.spread(y))
        trace.pass_on([region], [batch.spread(y) for y in results], ())
        return structure.unflatten(leaves)

    def _one_by_one(self, function: Function, args: Sequence[object], kwargs: dict[str, object]) -> object:
        examples = Examples.of(function, self.in_axes, args, kwargs)
        if not examples.size:
            raise ValueError(f"{self.label} runs example by example, so an empty batch has no result shape")
        stacks = [np.moveaxis(examples.leaves[k], axis, 0) for k, axis in examples.axes.items()]
        results = [examples.call(function, example) for example in zip(*stacks, strict=True)]
        structure = tree.flatten(results[0])[1]
        rows = [row for result in results if (row := tree.aligned(result, structure)) is not None]
        if len(rows) < len(results):
            raise ValueError(f"the examples' results must all have the structure {structure}")
        leaves = []
        for axis, alike in zip(
            axes_of(self.out_axes, structure, "out_axes"), zip(*rows, strict=True), strict=True
        ):
            if axis is None or not is_numeric(alike[0]):
                if not all(np.array_equal(leaf, alike[0]) for leaf in alike[1:]):
                    raise ValueError("a result that is not stacked differs between the examples")
                leaves.append(alike[0])
            else:
                leaves.append(np.stack(alike, axis, dtype=np.result_type(*alike), casting="unsafe"))
        return structure.unflatten(leaves)


def _shapes(args: Sequence[object]) -> tuple[object, ...]:
    return tuple(getattr(leaf, "shape", None) for leaf in tree.leaves_of(args))


def _write_back(examples: Examples, k: int, stack: Value) -> None:
    """What the function wrote to its example reaches the caller's array, as in a loop."""
    leaf, trace = examples.leaves[k], active_trace()
    if not isinstance(leaf, Tracer):
        raise refuse(f"the function writes to {examples.names[k]}, an array that untraced code made.")
    leaf.write(move_axis(stack, 0, examples.axes[k]))
    source = leaf.storage.input
    sharers = sum(isinstance(other, Tracer) and other.storage is leaf.storage for other in examples.leaves)
    if sharers > 1 or not (source is None or trace.memory.is_alone(leaf.storage)):
        raise refuse(
            f"{examples.names[k]} is mapped over, and is written to while another array shares its memory.",
            "Pass a copy.",
        )
