"""`stop_gradient`, `barrier` and `checkpoint`: the same values, with another gradient or other kernels."""

from __future__ import annotations

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from fusejit import ops, tree
from fusejit.ir import Op, Value, apply_many
from fusejit.plans.signature import is_foreign_array
from fusejit.regions.rules import Barrier, Checkpoint, Renamed, StopGradient
from fusejit.tracing.guests import Guest, as_array
from fusejit.tracing.layout import copy_order
from fusejit.tracing.operand import Operand
from fusejit.tracing.trace import current_trace, operation
from fusejit.tracing.tracer import Tracer, wrap

T = TypeVar("T")


def is_computed(leaf: Any) -> bool:
    return isinstance(array := as_array(leaf), Tracer) and array.concrete is None


def has_gradient(leaf: Any) -> bool:
    return is_computed(leaf) and ops.is_differentiable(as_array(leaf).dtype)


def is_on_tape(leaf: Any) -> bool:
    """Whether this is a tensor that PyTorch differentiates."""
    return is_foreign_array(leaf) and not isinstance(leaf, Operand) and getattr(leaf, "requires_grad", False)


def like(leaf: object, value: Value) -> object:
    tracer = as_array(leaf)
    new = wrap(value, tracer.kind, copy_order(tracer.shape, tracer.strides))
    return leaf._around(new) if isinstance(leaf, Guest) else new


def replaced(nest: T, chosen: Callable[[Any], bool], change: Callable[[list[Value]], Sequence[Value]]) -> T:
    """`nest` with new values for the chosen tracers, all changed at once."""
    leaves, structure = tree.flatten(nest)
    places = [k for k, leaf in enumerate(leaves) if chosen(leaf)]
    if places:
        for k, value in zip(places, change([as_array(leaves[k]).value for k in places]), strict=True):
            leaves[k] = like(leaves[k], value)
    result: T = structure.unflatten(leaves)
    return result


def each(op: Op) -> Callable[[list[Value]], list[Value]]:
    return lambda values: [apply_many(op, value)[0] for value in values]


def through(op: Op, nest: T) -> T:
    """New arrays, traced or not, so that a write to one never shows in the other."""
    if current_trace() is not None:
        nest = replaced(nest, is_computed, each(op))
    copies: T = tree.map_leaves(lambda x: x.copy(order="K") if is_plain_array(x) else x, nest)
    return copies


def is_plain_array(leaf: Any) -> bool:
    return not isinstance(leaf, Guest) and hasattr(leaf, "flags") and not is_computed(leaf)


@operation
def stop_gradient(x: T) -> T:
    """`x`, an array or a nest of them, as a constant: no gradient flows back through the result."""
    detached: T = tree.map_leaves(lambda leaf: leaf.detach() if is_on_tape(leaf) else leaf, x)
    return through(StopGradient(), detached)


@operation
def barrier(x: T) -> T:
    """`x`, stored in memory: one kernel ends here and another begins, forward and backward."""
    return through(Barrier(), x)


class Wrapper:
    """A function that behaves otherwise under differentiation. It works as a method too."""

    rules: ClassVar[tuple[str, ...]] = ()

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise TypeError(f"{type(self).__name__} takes a function, not {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function = function

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # A decorated function is found under its own name, and the function inside it is not.
        name, module = str(vars(self).get("__qualname__")), sys.modules.get(self.__module__)
        found: Any = functools.reduce(lambda owner, part: getattr(owner, part, None), name.split("."), module)
        if found is self:
            return name
        return type(self), (self.function,), {key: vars(self)[key] for key in self.rules}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def _stand_in(self, read: Callable[[Any, str], Any]) -> Wrapper:
        return type(self)(read(self, "function"))


class checkpoint(Wrapper):
    """`f`, with nothing from inside it kept for the gradient: the backward pass computes it again."""

    @operation
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        trace = current_trace()
        if trace is None or not trace.scopes.order:
            return self.function(*args, **kwargs)
        # Renaming keeps the function's first ops from merging with whatever made its arguments.
        args, kwargs = replaced((args, kwargs), is_computed, each(Renamed()))
        with trace.region("a checkpointed function") as region:
            result = self.function(*args, **kwargs)

        def closed(outputs: list[Value]) -> Sequence[Value]:
            graph, captures = region.enclose([], outputs)
            return apply_many(Checkpoint(graph), *captures) if captures else outputs

        return replaced(result, is_computed, closed)
