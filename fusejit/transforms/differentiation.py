"""`grad` and `value_and_grad`, as functions that run inside a trace."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias, TypeGuard, TypeVar

import numpy as np

from fusejit import ops
from fusejit.compiler.differentiate import differentiate
from fusejit.introspection import signature_of
from fusejit.ir import Cotangent, Graph, Value
from fusejit.ir.graph import nodes_behind
from fusejit.ops.views import inverse
from fusejit.passes.second_order import for_second_order, with_curvatures
from fusejit.tracing.conversion import is_python_number, result_type, value_of
from fusejit.tracing.guests import Guest
from fusejit.tracing.layout import Order, copy_order
from fusejit.tracing.operand import Operand
from fusejit.tracing.scopes import Stretch
from fusejit.tracing.trace import Trace, active_trace, lifted, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.dispatch import Compiled
from fusejit.transforms.nans import trap_nans
from fusejit.tree import Structure, flatten

T = TypeVar("T")
Function: TypeAlias = Callable[..., object]


def is_numeric(item: object) -> bool:
    return isinstance(item, Operand | np.ndarray | np.generic | int | float | complex) and not is_setting(
        item
    )


def is_setting(item: object) -> TypeGuard[Guest]:
    return isinstance(item, Guest) and item._is_setting


def is_inexact(item: object) -> bool:
    """Whether this is a float or complex number, or an array of them."""
    if isinstance(item, float | complex):
        return True
    return isinstance(item, np.ndarray | np.generic) and ops.is_differentiable(item.dtype)


class Floats(NamedTuple):
    """A nest, and where among its leaves the floats are. The other leaves are settings."""

    structure: Structure
    leaves: Sequence[object]
    places: tuple[int, ...]

    @staticmethod
    def of(nest: object) -> Floats:
        leaves, structure = flatten(nest)
        places = [
            k
            for k, leaf in enumerate(leaves)
            if is_inexact(leaf) or (isinstance(leaf, Guest) and not leaf._is_setting)
        ]
        return Floats(structure, leaves, tuple(places))

    @staticmethod
    def of_result(nest: object) -> Floats:
        """With the integers too: in a result they are numbers whose derivative is zero."""
        leaves, structure = flatten(nest)
        return Floats(structure, leaves, tuple(k for k, leaf in enumerate(leaves) if is_numeric(leaf)))

    @staticmethod
    def of_argument(nest: object, name: str) -> Floats:
        """An integer is a setting only under a name: in a bare list it is a float that lacks its point."""
        floats = Floats.of(nest)
        if is_setting(nest) and nest._differentiated() is not None:
            return floats._replace(places=(0,))
        chosen = set(floats.places)
        described = zip(floats.leaves, floats.structure.paths(name), floats.structure.named(), strict=True)
        for k, (leaf, path, is_named) in enumerate(described):
            if k not in chosen and (not chosen or (is_numeric(leaf) and not is_named)):
                dtype = result_type(leaf) if is_numeric(leaf) else None
                found = f"has type {leaf.__class__.__name__}" if dtype is None else f"has dtype {dtype}"
                raise TypeError(f"a gradient needs float or complex values, but {path} {found}.")
        return floats

    @property
    def floats(self) -> list[object]:
        return [x._differentiated() if is_setting(x := self.leaves[k]) else x for k in self.places]

    def names(self, root: str) -> list[str]:
        paths = self.structure.paths(root)
        return [paths[k] for k in self.places]

    def spread(self, items: Iterable[T]) -> list[T | None]:
        """For each leaf: the next of `items` if it is a float, or else None."""
        found = dict(zip(self.places, items, strict=False))
        return [found.get(k) for k in range(len(self.leaves))]

    def emptied(self) -> Floats:
        """Only the settings, so that keeping it keeps no float array alive."""
        places = set(self.places)
        return self._replace(leaves=[None if k in places else leaf for k, leaf in enumerate(self.leaves)])

    def rebuilt(self, floats: Iterable[object]) -> object:
        """The nest with other leaves for its floats. It takes no more of them than it needs."""
        leaves = list(self.leaves)
        for k, leaf in zip(self.places, floats, strict=False):
            leaves[k] = old._with_numbers(leaf) if is_setting(old := leaves[k]) else leaf
        nest: object = self.structure.unflatten(leaves)
        return nest

    def with_values(self, values: Iterable[Value]) -> object:
        """A function's result, its floats computed anew. Those that are not traced stay as they are."""
        pairs = zip(self.floats, values, strict=False)
        return self.rebuilt(wrap(v, leaf.kind) if isinstance(leaf, Tracer) else leaf for leaf, v in pairs)


class GradientLayout(NamedTuple):
    """A gradient is computed and returned in the memory order of its argument."""

    kind: Kind
    order: Order

    def wrap(self, in_memory_order: Value) -> Tracer:
        return wrap(ops.transpose(in_memory_order, inverse(self.order)), self.kind, self.order)


class DifferentiatedLeaf:
    """One leaf that a gradient is taken with respect to, and its stand-in inside the function."""

    def __init__(self, leaf: object, name: str, region: Stretch) -> None:
        outer = value_of(leaf)
        self.leaf = leaf
        self.name = name
        strides = leaf.strides if isinstance(leaf, np.ndarray) else None
        is_array = strides is not None
        self.shape = outer.shape
        self.order = () if strides is None else copy_order(outer.shape, strides)
        self.outer = ops.transpose(outer, self.order)
        self.parameter = region.parameter(self.outer)
        kind = Kind.ARRAY if is_array else Kind.PYTHON if is_python_number(leaf) else Kind.SCALAR
        storage = active_trace().memory.new(self.parameter)
        self.inner = Tracer.over(storage, self.order, kind, strides)
        self.outer_version = leaf.storage.version if isinstance(leaf, Tracer) else 0
        self.layout = GradientLayout(Kind.ARRAY if is_array else Kind.SCALAR, self.order)

    def pass_writes_on(self, trace: Trace, all_leaves: Sequence[object]) -> None:
        """What the function wrote to this argument reaches the caller's array, as in a plain call."""
        leaf, is_written = self.leaf, self.inner.storage.value is not self.parameter
        if not isinstance(leaf, Tracer):
            if is_written:
                raise refuse(f"the function writes to {self.name}, an array that untraced code made.")
            return
        storage = leaf.storage
        is_aliased = storage.version != self.outer_version and storage.concrete is None
        if is_written:
            leaf.write(self.inner.value)
            sharers = sum(isinstance(other, Tracer) and other.storage is storage for other in all_leaves)
            is_aliased |= sharers > 1 or not (storage.input is None or trace.memory.is_alone(storage))
        if is_aliased:
            raise refuse(
                f"{self.name} is differentiated, and is written to while another array shares its memory.",
                "Pass a copy.",
            )


class Linearisation:
    """A function traced with some of its arguments as the parameters of a nested graph."""

    def __init__(
        self, function: Function, positions: Sequence[int], args: Sequence[object], kwargs: dict[str, object]
    ) -> None:
        trace, inner_args = active_trace(), list(args)
        self.targets: list[DifferentiatedLeaf] = []
        self.arguments: dict[int, Floats] = {}
        with trace.region("a differentiated function", differentiated=True) as self.region:
            for position in dict.fromkeys(positions):
                name = argument_name(function, position)
                floats = self.arguments[position] = Floats.of_argument(args[position], name)
                pairs = zip(floats.floats, floats.names(name), strict=True)
                targets = [DifferentiatedLeaf(*pair, self.region) for pair in pairs]
                inner_args[position] = floats.rebuilt(target.inner for target in targets)
                self.targets += targets
            self.result = function(*inner_args, **kwargs)
            results, structure = flatten(self.result)
            settled = [x._for_derivative() if isinstance(x, Guest) else x for x in results]
            if any(new is not old for new, old in zip(settled, results, strict=True)):
                self.result = structure.unflatten(settled)
        all_leaves = flatten((args, kwargs))[0]
        for target in self.targets:
            target.pass_writes_on(trace, all_leaves)

    def enclose(self, outputs: Sequence[Value]) -> tuple[Graph, list[Value], list[bool]]:
        """The nested graph, its arguments, and which of those are differentiated."""
        graph, captures = self.region.enclose([target.parameter for target in self.targets], outputs)
        wanted = [True] * len(self.targets) + [False] * len(captures)
        graph = with_curvatures(graph)
        if active_trace().scopes.order:
            graph = for_second_order(graph, wanted)
        return graph, [*(target.outer for target in self.targets), *captures], wanted

    def by_argument(self, leaves: Iterable[object]) -> dict[int, object]:
        """One leaf for each target, in the containers of the arguments."""
        rest = iter(leaves)
        return {position: floats.rebuilt(rest) for position, floats in self.arguments.items()}

    def report_unreached(self, reached: Sequence[bool]) -> None:
        """After a branch on the arguments, another path may well use them all."""
        pairs = zip(self.targets, reached, strict=True)
        names = [target.name for target, found in pairs if not found and target.outer.size]
        if names and not self._has_branched():
            active_trace().unreached.append(
                f"the result does not depend on {', '.join(names)}, so its gradient is zero."
            )

    def _has_branched(self) -> bool:
        region = self.region
        nodes = nodes_behind(region.decisions, lambda value: value.serial < region.since)
        return any(value in region.parameters for node in nodes for value in node.outputs)


def argument_name(function: Function, position: int) -> str:
    try:
        parameter = list(signature_of(function).parameters.values())[position]
    except (IndexError, TypeError, ValueError):
        return f"argument {position}"
    is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return f"argument {position} ({parameter.name})" if is_named else f"argument {position}"


def named_like(function: Function, wrapper: Function) -> Function:
    """So that errors name the arguments of `wrapper` as `function` does."""
    return functools.update_wrapper(wrapper, function, assigned=(), updated=())


class Derivative(Compiled):
    """A derivative with respect to the arguments at `argnums`."""

    __slots__ = ("argnums", "has_aux")

    has_plain_form = False

    def __init__(
        self, function: Function, argnums: int | Sequence[int], has_aux: bool, backend: str | None
    ) -> None:
        super().__init__(
            function, backend, strict=True, fastmath=getattr(function, "fastmath", False) is True
        )
        several = isinstance(argnums, tuple | list | range)
        given = argnums if several and isinstance(argnums, Sequence) else [argnums]
        positions = tuple(int(k) for k in given if isinstance(k, int | np.integer))
        if len(positions) < len(given):
            raise TypeError(f"argnums must be an int or a sequence of ints, not {argnums!r}")
        self.argnums = positions if several else positions[0]
        self.has_aux = has_aux

    def transform(self, function: Function) -> Function:
        return named_like(function, functools.partial(lifted, self.evaluate, function))

    def evaluate(self, function: Function, /, *args: object, **kwargs: object) -> object:
        raise NotImplementedError

    def positions(self, count: int) -> list[int]:
        positions = self.argnums if isinstance(self.argnums, tuple) else (self.argnums,)
        if not all(-count <= position < count for position in positions):
            raise TypeError(f"argnums is {self.argnums}, but the call has {count} positional arguments")
        return [position % count for position in positions]

    def chosen(self, by_argument: dict[int, object], positions: Sequence[int]) -> object:
        """A tuple for a sequence of `argnums`."""
        nests = tuple(by_argument[position] for position in positions)
        return nests if isinstance(self.argnums, tuple) else nests[0]

    def split(self, result: object) -> tuple[object, object]:
        """What is differentiated, and the rest."""
        if not self.has_aux:
            return result, None
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError(f"with has_aux=True, {self.label} must return a pair (loss, aux)")
        return result[0], result[1]


class Gradient(Derivative):
    __slots__ = ("with_value",)

    def __init__(
        self,
        function: Function,
        argnums: int | Sequence[int],
        has_aux: bool,
        with_value: bool,
        backend: str | None,
    ) -> None:
        super().__init__(function, argnums, has_aux, backend)
        self.with_value = with_value

    def settings(self) -> tuple[object, ...]:
        return self.argnums, self.has_aux, self.with_value, self.backend

    def evaluate(self, function: Function, /, *args: object, **kwargs: object) -> object:
        positions = self.positions(len(args))
        traced = Linearisation(function, positions, args, kwargs)
        loss, aux = self.split(traced.result)
        value = self._checked_loss(loss)
        is_rejection = isinstance(value.op, ops.Const) and not np.isfinite(value.op.evaluate(np))
        graph, arguments, wanted = traced.enclose([value])
        (value,), found = differentiate(graph, arguments, [Cotangent(ops.full_like(value, 1))], wanted)
        found = found[: len(traced.targets)]
        if not is_rejection:
            traced.report_unreached([gradient is not None for gradient in found])
        dense = [
            ops.full_like(target.outer, 0) if gradient is None else ops.dense(gradient)
            for target, gradient in zip(traced.targets, found, strict=True)
        ]
        trap_nans(active_trace(), dense)
        leaves = (
            target.layout.wrap(gradient) for target, gradient in zip(traced.targets, dense, strict=True)
        )
        gradients = self.chosen(traced.by_argument(leaves), positions)
        if not self.with_value:
            return (gradients, aux) if self.has_aux else gradients
        if isinstance(loss, Tracer):
            loss = wrap(value, loss.kind)
        return ((loss, aux) if self.has_aux else loss), gradients

    def _checked_loss(self, loss: object) -> Value:
        if not is_numeric(loss):
            hint = " Pass has_aux=True to return more." if isinstance(loss, tuple) else ""
            found = loss.__class__.__name__
            raise TypeError(f"a gradient needs a scalar loss, but {self.label} returns a {found}.{hint}")
        value = value_of(loss)
        if value.shape:
            raise TypeError(
                f"a gradient needs a scalar loss, but {self.label} returns an array of shape {value.shape}. "
                "Sum it, or use fusejit.vjp."
            )
        if not ops.is_float(value.dtype):
            raise TypeError(f"a gradient needs a real float loss, but {self.label} returns {value.dtype}.")
        return value
