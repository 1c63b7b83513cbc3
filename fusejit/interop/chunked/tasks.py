"""What runs in every call: Dask's graph for a list of calls, and the compiled task for each chunk.

Workers get that list, not the function: whatever else it reads or draws is settled when it is called, as it
is without `jit`.
"""

from __future__ import annotations

import contextvars
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np

from fusejit import ops
from fusejit.interop.chunked.calls import AxisMap, reduced
from fusejit.ir import Array, DType, Shape
from fusejit.plans.steps import Constant
from fusejit.tracing.conversion import asarray
from fusejit.tracing.trace import Function, current
from fusejit.tracing.tracer import Kind, wrap
from fusejit.transforms.dispatch import Compiled
from fusejit.transforms.jacobians import Jacobian

FLOAT64 = np.dtype(np.float64)


@dataclass(frozen=True)
class Recipe:
    """Calls in order. An operand is a constant, or a position among the inputs and the results so far.

    An axis has one label wherever it appears: its place in the result, a negative number if the result is a
    sum over its chunks, or None if each task takes all of it.
    """

    calls: tuple[tuple[Function, tuple[int | Constant, ...]], ...]
    labels: tuple[AxisMap, ...]  # of the inputs
    backend: str | None
    fastmath: bool

    @property
    def summed(self) -> list[int]:
        return sorted({k for labels in self.labels for k in labels if k is not None and k < 0})

    def last_operands(self, inputs: Sequence[object]) -> list[Any]:
        known = list(inputs)
        for k, (function, operands) in enumerate(self.calls, 1):
            given = [known[x] if isinstance(x, int) else x.value for x in operands]
            known += [function(*given)] if k < len(self.calls) else []
        return given

    def replay(self, *inputs: object) -> Any:
        return self.calls[-1][0](*self.last_operands(inputs))

    def term(self, *chunks: object) -> Any:
        """A mean is left as a sum."""
        if self.calls[-1][0] is not reduced:
            return self.replay(*chunks)
        x, name, axes, keepdims = self.last_operands(chunks)
        return asarray(np.sum(x, axes, _summed_dtype(x.dtype, name), keepdims=keepdims))

    def on_chunks(self, *chunks: object) -> object:
        term = self.term(*chunks)
        return term[(..., *[None] * len(self.summed))] if self.summed else term

    def divisor(self, inputs: Sequence[object]) -> float:
        if self.calls[-1][0] is not reduced:
            return 1
        x, name, axes, _ = self.last_operands(inputs)
        count: float = math.prod(x.shape[axis] for axis in axes) if name == "mean" else 1
        return count

    def __call__(self, *chunks: object) -> object:
        return _compiled(self)(*chunks)


def _summed_dtype(dtype: DType, name: str) -> DType | None:
    return None if name == "sum" else np.result_type(dtype, np.float32) if dtype.kind in "fc" else FLOAT64


@dataclass(frozen=True)
class SlopeRecipe:
    """A recipe's term and its Jacobian, side by side along a last axis.

    A task gets all the parameters as one vector, and for each of them the places of its elements there.
    """

    recipe: Recipe
    parameters: tuple[tuple[int, DType, Kind], ...]  # each with its position among the inputs

    def on_chunks(self, vector: Any, *chunks: object) -> object:
        def term(vector: Any) -> tuple[object, object]:
            inputs = list(chunks)
            for position, dtype, kind in self.parameters:
                inputs[position] = wrap(ops.cast(vector[chunks[position]].value, dtype), kind)
            return (self.recipe.term(*inputs).astype(FLOAT64),) * 2

        slopes, value = Jacobian(term, 0, True, 1, None).evaluate(term, vector)  # type: ignore[misc]
        return np.concatenate([value[..., None], slopes], axis=-1)[(..., *[None] * len(self.recipe.summed))]  # type: ignore[has-type]

    def __call__(self, *chunks: object) -> object:
        return _compiled(self)(*chunks)


@functools.lru_cache(maxsize=128)
def _compiled(task: Recipe | SlopeRecipe) -> Compiled:
    recipe = task if isinstance(task, Recipe) else task.recipe
    on_chunks: Function = type(task).on_chunks
    return Compiled(functools.partial(on_chunks, task), recipe.backend, fastmath=recipe.fastmath)


def _over_chunks(
    task: Function,
    inputs: Sequence[tuple[object, AxisMap]],
    shape: Shape,
    summed: Sequence[int],
    dtype: DType,
    name: str,
) -> da.Array:
    """One task a chunk, and then Dask's own sum of their terms."""
    operands: list[object] = []
    for position, (x, labels) in enumerate(inputs):
        x = da.asarray(x) if type(x) is np.ndarray else x
        index = tuple(f"{position}.{axis}" if k is None else str(k) for axis, k in enumerate(labels))
        operands += [x, index if isinstance(x, da.Array) else None]
    given = {label for _, labels in inputs for label in labels}
    terms = da.blockwise(
        task,
        tuple(map(str, [*range(len(shape)), *summed])),
        *operands,
        new_axes={str(axis): extent for axis, extent in enumerate(shape) if axis not in given},
        adjust_chunks=dict.fromkeys(map(str, summed), 1),
        concatenate=True,
        meta=np.empty((0,) * (len(shape) + len(summed)), dtype),
        token=name,
    )
    return terms.sum(tuple(range(len(shape), terms.ndim))) if summed else terms


def fused_array(recipe: Recipe, *inputs: object) -> da.Array:
    """Dask's own answer, which costs nothing until it is computed, gives the dtype and any error."""
    own: da.Array = recipe.replay(*inputs)
    count = recipe.divisor(inputs)
    if not count > 0:  # or unknown
        return own
    name = own.name.rpartition("-")[0].removesuffix("-aggregate")  # so that it prints as that one would
    dtype = own.dtype if count == 1 else np.result_type(own.dtype, np.float32)
    total = _over_chunks(
        recipe, list(zip(inputs, recipe.labels, strict=True)), own.shape, recipe.summed, dtype, name
    )
    result = (total if count == 1 else total / count).astype(own.dtype)
    return result if math.isnan(own.size) else result.rechunk(own.chunks)


def computed(array: da.Array) -> Array:
    """The tasks are calls of their own, though the call that waits for them may be being traced."""
    context = contextvars.copy_context()
    context.run(current.set, None)
    result: Array = context.run(array.compute)
    return result


def value_and_slopes(task: SlopeRecipe, *inputs: Any) -> tuple[Array, Array]:
    """In one pass over the data."""
    recipe, given, start = task.recipe, list(inputs), 0
    own, count = recipe.replay(*inputs), recipe.divisor(inputs)
    if math.isnan(count * own.size):
        raise ValueError("a gradient needs the sizes of the chunks. Call compute_chunk_sizes() first.")
    for position, _, _ in task.parameters:
        shape = np.shape(inputs[position])
        given[position] = np.arange(start, start := start + math.prod(shape)).reshape(shape)
    vector = np.concatenate([np.ravel(inputs[position]) for position, _, _ in task.parameters], dtype=FLOAT64)
    pairs = [(vector, (None,)), *zip(given, recipe.labels, strict=True)]
    both = (
        computed(_over_chunks(task, pairs, (*own.shape, 1 + start), recipe.summed, FLOAT64, "slopes")) / count
    )
    return both[..., 0].astype(own.dtype), both[..., 1:].copy()
