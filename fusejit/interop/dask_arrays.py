"""Dask arrays. The elementwise calls on them are written down, and run as one compiled task a chunk.

Workers get that list of calls, not the function: whatever else it reads or draws is settled when it is
called, as it is without `jit`.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from numpy.typing import DTypeLike, NDArray

from fusejit.interop.elementwise import is_elementwise, is_plain, name_of
from fusejit.ir import mark
from fusejit.plans.recording import Slot
from fusejit.plans.steps import Constant, constant
from fusejit.tracing.conversion import value_of
from fusejit.tracing.guests import Guest
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Trace
from fusejit.tracing.tracer import Tracer, wrap
from fusejit.transforms.dispatch import Compiled


def admit(trace: Trace, slot: Slot, name: str) -> Chunked | None:
    if type(slot.content) is not da.Array or not trace.recording.guard(has_numpy_chunks, slot):
        return None
    return Chunked(trace, slot=slot)


def has_numpy_chunks(array: da.Array) -> bool:
    return type(da.utils.meta_from_array(array)) is np.ndarray and array.dtype.kind in "biufc"


def as_type(array: da.Array | NDArray[np.generic], dtype: np.dtype[np.generic]) -> object:
    return array.astype(dtype)


@dataclass(frozen=True)
class Recipe:
    """Calls in order. An operand is a constant, or a position among the inputs and the results so far."""

    calls: tuple[tuple[Callable[..., object], tuple[int | Constant, ...]], ...]
    backend: str | None
    fastmath: bool

    def replay(self, *inputs: object) -> object:
        known = list(inputs)
        for function, operands in self.calls:
            known.append(function(*[known[x] if isinstance(x, int) else x.value for x in operands]))
        return known[-1]

    def __call__(self, *chunks: object) -> object:
        return compiled(self)(*chunks)


@functools.lru_cache(maxsize=128)
def compiled(recipe: Recipe) -> Compiled:
    return Compiled(functools.partial(Recipe.replay, recipe), recipe.backend, fastmath=recipe.fastmath)


def fused_array(recipe: Recipe, *inputs: object) -> da.Array:
    """Dask's own answer, which costs nothing until it is computed, gives the dtype and any error."""
    own: da.Array = recipe.replay(*inputs)
    operands = [da.asarray(x) if type(x) is np.ndarray else x for x in inputs]
    # Axes are numbered from the last, which is how they broadcast.
    pairs = [(x, tuple(range(x.ndim))[::-1] if isinstance(x, da.Array) else None) for x in operands]
    flat = [item for pair in pairs for item in pair]
    meta = da.utils.meta_from_array(own)
    token = own.name.rpartition("-")[0]  # so that it prints as Dask's own array would
    return da.blockwise(recipe, tuple(range(own.ndim))[::-1], *flat, meta=meta, token=token)


class Chunked(Guest):
    """An argument in `slot`, or else `function(*operands)`."""

    def __init__(
        self,
        trace: Trace,
        function: Callable[..., object] | None = None,
        operands: Sequence[object] = (),
        slot: Slot | None = None,
    ) -> None:
        super().__init__(trace, da.Array)
        vars(self).update(_function=function, _operands=tuple(operands), _slot=slot, _serial=mark())

    @property
    def is_mutable(self) -> bool:
        return False

    def _apply(
        self, function: Callable[..., object], args: Sequence[object], kwargs: Mapping[str, object]
    ) -> Chunked:
        if function is operator.pos:  # in Dask, the array itself
            return self
        is_known = is_elementwise(function) or (function in (np.where, np.clip) and len(args) == 3)
        if not is_known or kwargs or not all(x is None or type(x) is Chunked or is_plain(x) for x in args):
            raise self._refusal(name_of(function))
        if function in (np.where, np.clip) and type(args[0]) is not Chunked:
            raise self._refusal(f"{name_of(function)} of a plain array")
        return Chunked(self._trace, function, [frozen(x) for x in args])

    def _as_type(self, dtype: DTypeLike) -> Chunked:
        return Chunked(self._trace, as_type, [self, constant(np.dtype(dtype))])

    def _attribute(self, name: str) -> object:
        if name == "astype":
            return self._method(name, self._as_type)
        if name in ("shape", "ndim", "size", "dtype") and self._slot is not None:
            return self._trace.recording.guard(getattr, self._slot, name)
        return super()._attribute(name)

    def _history(self) -> tuple[list[Any], list[Chunked]]:
        """The inputs behind this, and the calls, each in an order that is the same in every trace."""
        seen, pending = {id(self): self}, [self]
        while pending:
            for operand in pending.pop()._operands:
                if type(operand) is Chunked and id(operand) not in seen:
                    seen[id(operand)] = operand
                    pending.append(operand)
        calls = sorted((each for each in seen.values() if each._slot is None), key=lambda each: each._serial)
        made = set(map(id, calls))
        operands = {id(x): x for call in calls for x in call._operands if type(x) is not Constant}
        return [x for key, x in operands.items() if key not in made], calls

    def _parts(self) -> Sequence[Tracer]:
        return [x for x in self._history()[0] if type(x) is Tracer]

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        if self._slot is not None:
            given: Slot = self._slot
            return given
        (inputs, calls), computed, trace = self._history(), iter(parts), self._trace
        positions = {id(x): k for k, x in enumerate([*inputs, *calls])}
        listed = [(c._function, tuple(positions.get(id(x), x) for x in c._operands)) for c in calls]
        slots = [
            next(computed) if type(x) is Tracer else x.slot if type(x) is Number else x._slot for x in inputs
        ]
        result: Slot = trace.recording.call(
            fused_array, Recipe(tuple(listed), trace.evaluator.backend, trace.evaluator.fastmath), *slots
        )
        return result


def frozen(operand: object) -> object:
    """An operand as it is now: the function may yet write to an array."""
    if type(operand) is Tracer or type(operand) is np.ndarray:
        return wrap(value_of(operand), getattr(operand, "kind", None))
    return operand if type(operand) in (Chunked, Number) else constant(operand)
