"""The stand-in for a Dask array. Calls on it are written down, and run as one compiled task a chunk."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from fusejit import ops
from fusejit.interop.chunked import calls, tasks
from fusejit.interop.chunked.calls import AxisMap
from fusejit.interop.elementwise import is_elementwise, is_plain, name_of
from fusejit.ir import apply, mark
from fusejit.plans.recording import Slot
from fusejit.plans.steps import Constant, constant
from fusejit.surface.functions.support import static
from fusejit.surface.surrogates import Linearised
from fusejit.tracing.conversion import value_of
from fusejit.tracing.guests import Guest
from fusejit.tracing.inputs import admit as admit_input
from fusejit.tracing.locations import describe_problem, user_line
from fusejit.tracing.reals import to_read
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Function, Trace
from fusejit.tracing.tracer import Tracer, wrap

SUMS = {np.sum: "sum", np.mean: "mean"}
PRODUCTS = (operator.matmul, np.matmul, np.dot)


def admit(trace: Trace, slot: Slot, name: str) -> Chunked | None:
    if type(slot.content) is not da.Array or not trace.recording.guard(has_numpy_chunks, slot):
        return None
    return Chunked(trace, trace.recording.guard(getattr, slot, "ndim"), slot=slot)


def has_numpy_chunks(array: da.Array) -> bool:
    return type(da.utils.meta_from_array(array)) is np.ndarray and array.dtype.kind in "biufc"


class Chunked(Guest):
    """An argument in `slot`, or else `function(*operands)`. `axes` maps those of the first operands."""

    def __init__(
        self,
        trace: Trace,
        ndim: int,
        function: Function | None = None,
        operands: Sequence[object] = (),
        axes: Sequence[AxisMap] = (),
        slot: Slot | None = None,
    ) -> None:
        super().__init__(trace, da.Array)
        # Arrays are mostly chunked along their first axis, so a sum over it is more than one task's work.
        is_total = function is calls.reduced and -1 in axes[0]
        is_small = is_total or (slot is None and all(x._is_small for x in operands if type(x) is Chunked))
        vars(self).update(_ndim=ndim, _function=function, _operands=tuple(operands), _axes=axes, _slot=slot)
        vars(self).update(_serial=mark(), _is_input=is_total or slot is not None, _is_small=is_small)

    @property
    def is_mutable(self) -> bool:
        return False

    def _apply(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Chunked:
        if function is operator.pos:  # in Dask, the array itself
            return self
        if function in SUMS and args[0] is self:
            return Chunked._reduce(self, SUMS[function], *args[1:], **kwargs)
        is_choice = function in (np.where, np.clip) and len(args) == 3
        is_known = is_elementwise(function) or is_choice or function in PRODUCTS
        if not is_known or kwargs or not all(x is None or type(x) is Chunked or is_plain(x) for x in args):
            raise self._refusal(name_of(function))
        ndims = [x._ndim if type(x) is Chunked else np.ndim(x) for x in args]
        if not is_elementwise(function) and type(args[0]) is not Chunked:
            raise self._refusal(f"{name_of(function)} of a plain array")
        if function not in PRODUCTS:
            return Chunked(
                self._trace, max(ndims), function, [*map(frozen, args)], calls.broadcast_axes(ndims)
            )
        if type(args[1]) is Chunked or ndims[0] != 2 or ndims[1] not in (1, 2):
            raise self._refusal("this product")
        return Chunked(
            self._trace, ndims[1], operator.matmul, [*map(frozen, args)], calls.product_axes(*ndims)
        )

    def _reduce(
        self, name: str, axis: Any = None, *args: object, keepdims: bool = False, **options: object
    ) -> Chunked:
        if args or options:
            raise self._refusal(f"this {name}")
        ndim, axis, keepdims = self._ndim, static(axis), bool(static(keepdims))
        axes = tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)
        operands = [self, *[Constant(x, x) for x in (name, axes, keepdims)]]
        left = ndim - len(axes) * (not keepdims)
        return Chunked(
            self._trace, left, calls.reduced, operands, [calls.reduction_axes(ndim, axes, keepdims)]
        )

    def _as_type(self, dtype: DTypeLike) -> Chunked:
        operands = [self, constant(np.dtype(dtype))]
        return Chunked(self._trace, self._ndim, calls.as_type, operands, [tuple(range(self._ndim))])

    def _special(self, function: Function, *args: Any) -> object:
        if function is len and self._slot is not None:
            return self._trace.recording.guard(len, self._slot)
        if function is not operator.getitem:
            return super()._special(function, *args)
        key = static(args[0]) if type(args[0]) is tuple else (static(args[0]),)
        if not all(x is None or x is ... or type(x) in (int, slice) for x in key):
            raise self._refusal("this indexing")
        axes, ndim = calls.index_axes(key, self._ndim)
        if len(axes) != self._ndim or axes[:1] == (None,):
            raise self._refusal("indexing the first axis")
        return Chunked(self._trace, ndim, operator.getitem, [self, Constant(key, repr(key))], [axes])

    def _attribute(self, name: str) -> object:
        methods: dict[str, Function] = {x: functools.partial(self._reduce, x) for x in SUMS.values()}
        methods |= {"astype": self._as_type, "dot": lambda other: self @ other, "compute": self._compute}
        if name in methods:
            return self._method(name, methods[name])
        if name in ("shape", "size", "dtype") and self._slot is not None:
            return self._trace.recording.guard(getattr, self._slot, name)
        return self._ndim if name == "ndim" else super()._attribute(name)

    def _history(self) -> tuple[list[Any], list[Chunked]]:
        """The inputs of the task that ends with this, and its calls, in the same order in every trace."""
        seen, pending = {id(self): self}, [self]
        while pending:
            for operand in pending.pop()._operands:
                if type(operand) is Chunked and not operand._is_input and id(operand) not in seen:
                    seen[id(operand)] = operand
                    pending.append(operand)
        made = sorted(seen.values(), key=lambda each: each._serial)
        operands = {id(x): x for call in made for x in call._operands if type(x) is not Constant}
        return [x for key, x in operands.items() if key not in seen], made

    def _labels(self, made: Sequence[Chunked], whole: set[int]) -> dict[int, AxisMap]:
        """For each operand, by its id. An axis that would have two labels joins those taken `whole`."""
        found: dict[int, AxisMap] = {id(self): tuple(range(self._ndim))}
        for call in reversed(made):
            own = found[id(call)]
            for operand, axes in zip(call._operands, call._axes, strict=False):
                new = [None if k is None else own[k] if k >= 0 else k if call is self else None for k in axes]
                labels = tuple(None if k in whole else k for k in new)
                pairs = zip(labels, found.setdefault(id(operand), labels), strict=True)
                if clashing := {k for a, b in pairs if a != b for k in (a, b) if k is not None}:
                    return self._labels(made, whole | clashing)
        return found

    def _recipe(self, *, is_whole: bool = False) -> tuple[tasks.Recipe, list[Any]]:
        (inputs, made), evaluator = self._history(), self._trace.evaluator
        positions = {id(x): k for k, x in enumerate([*inputs, *made])}
        listed = tuple((c._function, tuple(positions.get(id(x), x) for x in c._operands)) for c in made)
        labels = self._labels(made, set(range(self._ndim * is_whole)))
        return tasks.Recipe(
            listed, tuple(labels[id(x)] for x in inputs), evaluator.backend, evaluator.fastmath
        ), inputs

    def _parts(self) -> Sequence[Tracer]:
        if "_tracers" not in vars(self):
            inputs = [] if self._slot is not None else self._history()[0]
            found = [part for x in inputs for part in (x._parts() if type(x) is Chunked else [x])]
            vars(self)["_tracers"] = list({id(x): x for x in found if type(x) is Tracer}.values())
        tracers: list[Tracer] = self._tracers
        return tracers

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        slots = dict(zip(map(id, self._parts()), parts, strict=True))

        def slot_of(x: Any) -> Slot:
            if id(x) not in slots and type(x) is Chunked and x._slot is None:
                recipe, inputs = x._recipe()
                slots[id(x)] = self._trace.recording.call(tasks.fused_array, recipe, *map(slot_of, inputs))
            found: Slot = slots.get(id(x)) or (x.slot if type(x) is Number else x._slot)
            return found

        return slot_of(self)

    def _for_derivative(self) -> object:
        return self._compute() if self._is_small else self

    def _on_host(self, function: Function, *items: object) -> Slot:
        given = [x if type(x) is Constant else to_read(self._trace, [x])[0] for x in items]  # type: ignore[list-item]
        return self._trace.recording.host_call(function, given, "dask.compute", user_line(), False)

    def _compute(self, *args: object, **options: object) -> Any:
        trace = self._trace
        if args or options or not trace.scopes.can_force:
            raise self._refusal("this .compute")
        varies: Callable[[Any], bool] = lambda x: (
            type(x) is Tracer and trace.scopes.is_differentiated(x.value)
        )
        if not any(map(varies, self._parts())):
            return admit_input(trace, self._on_host(tasks.computed, self), "the result of .compute()")
        if not self._is_small:
            raise self._refusal("a gradient of more than a sum or a mean")
        recipe, inputs = self._recipe(is_whole=True)
        inputs = [x._compute() if type(x) is Chunked and x._is_small else x for x in inputs]
        if not any(type(x) is Chunked for x in inputs):
            return recipe.replay(*inputs)
        if not self._is_input:
            raise self._refusal("this gradient")
        return self._with_slopes(recipe, inputs, [k for k, x in enumerate(inputs) if varies(x)])

    def _with_slopes(self, recipe: tasks.Recipe, inputs: Sequence[Any], varying: Sequence[int]) -> Tracer:
        trace = self._trace
        if any(inputs[k].dtype.kind != "f" for k in varying):
            raise self._refusal("a gradient in complex numbers")
        task = tasks.SlopeRecipe(recipe, tuple((k, inputs[k].dtype, inputs[k].kind) for k in varying))
        both = self._on_host(tasks.value_and_slopes, Constant(task, task), *inputs)
        value, slopes = (
            value_of(admit_input(trace, trace.recording.call(operator.getitem, both, k), "a sum"))
            for k in (0, 1)
        )
        if not ops.is_float(value.dtype):
            raise self._refusal(f"a gradient of a sum of {value.dtype}")
        flat = [ops.reshape(ops.cast(inputs[k].value, np.float64), (inputs[k].size,)) for k in varying]
        vector = ops.concatenate(flat, 0)
        message = describe_problem(
            user_line(), "a sum over the chunks of Dask arrays has no second derivative."
        )
        return wrap(apply(Linearised(message), value, slopes, vector))


def frozen(operand: object) -> object:
    """An operand as it is now: the function may yet write to an array."""
    if type(operand) is Tracer or type(operand) is np.ndarray:
        return wrap(value_of(operand), getattr(operand, "kind", None))
    return operand if type(operand) in (Chunked, Number) else constant(operand)
