"""`grad` and `value_and_grad`, as functions that run inside a trace."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fusejit import ops
from fusejit.compiler.differentiate import differentiate
from fusejit.ir import Cotangent, Graph, Value
from fusejit.ops.views import inverse
from fusejit.tracing.conversion import is_python_number, value_of
from fusejit.tracing.layout import Order, copy_order
from fusejit.tracing.operand import Operand
from fusejit.tracing.scopes import Region
from fusejit.tracing.storage import Storage
from fusejit.tracing.trace import Trace, active_trace, refuse
from fusejit.tracing.tracer import Kind, Tracer, wrap
from fusejit.transforms.dispatch import Compiled
from fusejit.tree import Structure, flatten


def is_numeric(item: Any) -> bool:
    return isinstance(item, Operand | np.ndarray | np.generic | int | float | complex)


class GradientLayout(NamedTuple):
    """A gradient is computed and returned in the memory order of its argument."""

    kind: Kind
    order: Order

    def wrap(self, in_memory_order: Value) -> Tracer:
        return wrap(ops.transpose(in_memory_order, inverse(self.order)), self.kind, self.order)


class DifferentiatedLeaf:
    """One leaf that a gradient is taken with respect to, and its stand-in inside the function."""

    def __init__(self, leaf: Any, name: str, region: Region) -> None:
        outer = value_of(leaf) if is_numeric(leaf) else None
        if outer is None or not ops.is_differentiable(outer.dtype):
            found = f"has type {leaf.__class__.__name__}" if outer is None else f"has dtype {outer.dtype}"
            raise TypeError(f"a gradient needs float or complex values, but {name} {found}.")
        self.leaf = leaf
        self.name = name
        is_array = isinstance(leaf, np.ndarray)
        self.order = copy_order(leaf.shape, leaf.strides) if is_array else ()
        self.outer = ops.transpose(outer, self.order)
        self.parameter = region.parameter(self.outer)
        kind = Kind.ARRAY if is_array else Kind.PYTHON if is_python_number(leaf) else Kind.SCALAR
        storage = Storage(active_trace(), self.parameter)
        self.inner = Tracer.over(storage, self.order, kind, leaf.strides if is_array else None)
        self.outer_version = leaf.storage.version if isinstance(leaf, Tracer) else 0
        self.layout = GradientLayout(Kind.ARRAY if is_array else Kind.SCALAR, self.order)

    def pass_writes_on(self, trace: Trace, all_leaves: Sequence[Any]) -> None:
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
            is_aliased |= sharers > 1 or not (storage.input is None or trace.inputs.is_alone(storage.input))
        if is_aliased:
            raise refuse(
                f"{self.name} is differentiated, and is written to while another array shares its memory.",
                "Pass a copy.",
            )


class Linearisation:
    """A function traced with some of its arguments as the parameters of a nested graph."""

    def __init__(
        self, function: Any, positions: Sequence[int], args: Sequence[Any], kwargs: dict[str, Any]
    ) -> None:
        trace, inner_args = active_trace(), list(args)
        self.targets: list[DifferentiatedLeaf] = []
        self.structures: dict[int, Structure] = {}
        with trace.region("a differentiated function", differentiated=True) as self.region:
            for position in dict.fromkeys(positions):
                leaves, structure = flatten(args[position])
                names = structure.paths(_argument_name(function, position))
                targets = [DifferentiatedLeaf(*pair, self.region) for pair in zip(leaves, names, strict=True)]
                inner_args[position] = structure.unflatten([target.inner for target in targets])
                self.targets += targets
                self.structures[position] = structure
            self.result = function(*inner_args, **kwargs)
        all_leaves = flatten((args, kwargs))[0]
        for target in self.targets:
            target.pass_writes_on(trace, all_leaves)

    def enclose(self, outputs: Sequence[Value]) -> tuple[Graph, list[Value], list[bool]]:
        """The nested graph, its arguments, and which of those are differentiated."""
        graph, captures = self.region.enclose([target.parameter for target in self.targets], outputs)
        wanted = [True] * len(self.targets) + [False] * len(captures)
        return graph, [*(target.outer for target in self.targets), *captures], wanted

    def report_unreached(self, reached: Sequence[bool]) -> None:
        trace = active_trace()
        pairs = zip(self.targets, reached, strict=True)
        names = [target.name for target, found in pairs if not found and target.outer.size]
        if names:
            trace.unreached.append(
                f"the result does not depend on {', '.join(names)}, so its gradient is zero."
            )


def _argument_name(function: Any, position: int) -> str:
    try:
        parameter = list(inspect.signature(function).parameters.values())[position]
    except (IndexError, TypeError, ValueError):
        return f"argument {position}"
    is_named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
    return f"argument {position} ({parameter.name})" if is_named else f"argument {position}"


class Gradient(Compiled):
    __slots__ = ("argnums", "has_aux", "with_value")

    has_plain_form = False

    def __init__(
        self,
        function: Any,
        argnums: int | Sequence[int],
        has_aux: bool,
        with_value: bool,
        backend: str | None,
    ) -> None:
        super().__init__(
            function, backend, strict=True, fastmath=getattr(function, "fastmath", False) is True
        )
        several = isinstance(argnums, tuple | list | range)
        if not all(isinstance(k, int | np.integer) for k in (argnums if several else [argnums])):  # type: ignore[union-attr]
            raise TypeError(f"argnums must be an int or a sequence of ints, not {argnums!r}")
        self.argnums: Any = tuple(map(int, argnums)) if several else int(argnums)  # type: ignore[arg-type]
        self.has_aux = has_aux
        self.with_value = with_value

    def settings(self) -> tuple[Any, ...]:
        return self.argnums, self.has_aux, self.with_value, self.backend

    def transform(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return functools.partial(self._evaluate, function)

    def _evaluate(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        several = isinstance(self.argnums, tuple)
        positions = self.argnums if several else (self.argnums,)
        if not all(-len(args) <= position < len(args) for position in positions):
            raise TypeError(f"argnums is {self.argnums}, but the call has {len(args)} positional arguments")
        positions = [position % len(args) for position in positions]
        traced = Linearisation(function, positions, args, kwargs)
        loss, aux = self._split(traced.result)
        value = self._checked_loss(loss)
        graph, arguments, wanted = traced.enclose([value])
        (value,), found = differentiate(graph, arguments, [Cotangent(ops.full_like(value, 1))], wanted)
        found = found[: len(traced.targets)]
        traced.report_unreached([gradient is not None for gradient in found])
        leaves = (
            target.layout.wrap(ops.full_like(target.outer, 0) if gradient is None else ops.dense(gradient))
            for target, gradient in zip(traced.targets, found, strict=True)
        )
        trees = {
            position: structure.unflatten([next(leaves) for _ in range(structure.leaf_count)])
            for position, structure in traced.structures.items()
        }
        gradients = tuple(trees[position] for position in positions) if several else trees[positions[0]]
        if not self.with_value:
            return (gradients, aux) if self.has_aux else gradients
        if isinstance(loss, Tracer):
            loss = wrap(value, loss.kind)
        return ((loss, aux) if self.has_aux else loss), gradients

    def _split(self, result: Any) -> tuple[Any, Any]:
        if not self.has_aux:
            return result, None
        if not issubclass(type(result), tuple | list) or len(result) != 2:
            raise TypeError(f"with has_aux=True, {self.label} must return a pair (loss, aux)")
        return result[0], result[1]

    def _checked_loss(self, loss: Any) -> Value:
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
