"""What pandas and xarray arguments share.

The numbers are traced. The library itself works out each result's name, attributes and dtype, by
repeating the operation on small samples of the operands in every call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fusejit.interop.elementwise import is_elementwise, is_plain, name_of
from fusejit.plans.recording import Slot
from fusejit.tracing.conversion import asarray, is_python_number
from fusejit.tracing.guests import Guest
from fusejit.tracing.inputs import admit as admit_input
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import Trace, refuse
from fusejit.tracing.tracer import Tracer

if TYPE_CHECKING:
    import pandas as pd
    import xarray as xr

    LabelledArray: TypeAlias = pd.Series | pd.DataFrame | xr.DataArray

REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": np.nansum,
    "mean": np.nanmean,
    "min": np.nanmin,
    "max": np.nanmax,
    "std": np.nanstd,
    "var": np.nanvar,
}
# NumPy hands these to the method of the same name, with its own default for `ddof`.
AS_METHODS = {getattr(np, name): name for name in REDUCTIONS}


def _where(x: Tracer, cond: Any, other: Any = np.nan) -> object:
    if cond.dtype != bool or other is None:
        raise TypeError
    return np.where(cond, x, other)


BY_ELEMENT: dict[str, Callable[..., Any]] = {
    "where": _where,
    "fillna": lambda x, value: np.where(np.isnan(x), value, x),
    "clip": lambda x, min=None, max=None: np.clip(x, min, max),
}


class Labelled(Guest):
    """`original` is the slot of the real object, if it came from outside; otherwise `values` are given."""

    _by_elements: ClassVar[Mapping[str, Callable[..., Any]]] = BY_ELEMENT
    _sample: Slot
    _original: Slot | None
    _sources: tuple[Slot, ...]  # the arguments whose labels it has

    def __init__(
        self, trace: Trace, sample: Slot, sources: Sequence[Slot], values: Tracer | None = None
    ) -> None:
        super().__init__(trace, type(sample.content))
        original = sources[0] if values is None else None
        vars(self).update(_sample=sample, _sources=tuple(sources), _original=original, _loaded=values)

    @property
    def _values(self) -> Tracer:
        """Admitted on first use: a table may have columns that the function never reads."""
        if self._loaded is None:
            recording = self._trace.recording
            vars(self)["_loaded"] = admit_input(
                self._trace, recording.call(self._numbers, self._original), f"a {self._kind.__name__}"
            )
            if not isinstance(self._loaded, Tracer):
                raise self._refusal("data that is not in a NumPy array of one dtype")
        loaded: Tracer = self._loaded
        return loaded

    @staticmethod
    def _numbers(original: LabelledArray) -> NDArray[np.generic] | None:
        """The data of a real object as a NumPy array, or None."""
        raise NotImplementedError

    @staticmethod
    def _relabel(
        values: NDArray[np.generic], sample: LabelledArray, *sources: LabelledArray
    ) -> LabelledArray:
        raise NotImplementedError

    def _check_meaning(self, function: Callable[..., object], operands: Sequence[object]) -> None:
        """Refuse an operation that the library does otherwise than NumPy."""

    def _arranged(self, result: LabelledArray) -> Tracer:
        """The values, ready to broadcast by position into the sample `result`."""
        return self._values

    def _reduce(self, name: str, *args: object, **options: object) -> object:
        raise NotImplementedError

    def _apply(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, object]
    ) -> object:
        if function in (np.where, np.asarray) and not kwargs:  # these drop the labels
            plain = [arg.values if isinstance(arg, Labelled) else arg for arg in args]
            return np.where(*plain) if function is np.where else asarray(*plain)
        if function in AS_METHODS and len(args) == 1 and not kwargs:
            name = AS_METHODS[function]
            return self._reduce(name, **({"ddof": 0} if name in ("std", "var") else {}))
        labelled = [arg for arg in args if isinstance(arg, Labelled) and arg._kind is self._kind]
        if not is_elementwise(function) or kwargs or len(labelled) + sum(map(is_plain, args)) != len(args):
            raise self._refusal(f"{name_of(function)} with these operands")
        if any(np.shape(arg) not in ((), self.shape) for arg in args if is_plain(arg)):
            raise self._refusal("broadcasting a plain array")
        self._check_meaning(function, args)
        sample = self._trace.recording.call(quietly, function, *map(self._sample_of, args))
        values = function(*[a._arranged(sample.content) if isinstance(a, Labelled) else a for a in args])
        return self._derived(sample, labelled, values, name_of(function))

    def _sample_of(self, operand: Any) -> object:
        if isinstance(operand, Labelled):
            return operand._sample
        if type(operand) is Number:
            return operand.slot
        if is_python_number(operand):
            return operand.__class__(1) if isinstance(operand, Tracer) else operand
        if operand.ndim == 0:
            return operand.dtype.type(1)
        return self._trace.recording.call(ones_like, self._sample, operand.dtype)

    def _derived(self, sample: Slot, operands: Sequence[Labelled], values: Tracer, what: str) -> Labelled:
        if type(sample.content) is not self._kind or np.asarray(sample.content).dtype != values.dtype:
            raise self._refusal(f"the dtype of {what}")
        sources = dict.fromkeys(source for operand in operands for source in operand._sources)
        return type(self)(self._trace, sample, list(sources), values)

    def _parts(self) -> Sequence[Tracer]:
        return [] if self._original else [self._values]

    def _rebuild(self, parts: Sequence[Slot]) -> Slot:
        call = self._trace.recording.call
        return self._original or call(self._relabel, *parts, self._sample, *self._sources)

    def _attribute(self, name: str) -> object:
        if name in REDUCTIONS:
            return self._method(name, functools.partial(self._reduce, name))
        if name in self._by_elements:
            return self._method(name, functools.partial(self._by_element, name))
        if name in ("shape", "ndim", "size"):
            if self._loaded is None:
                return self._trace.recording.guard(getattr, self._original, name)
            return getattr(self._values, name)
        return self._method(name, self._to_numpy) if name == "to_numpy" else super()._attribute(name)

    def _to_numpy(self, dtype: Any = None, *args: object, **options: object) -> object:
        if args or options or (dtype is not None and np.dtype(dtype).kind != "f"):
            raise self._refusal("this .to_numpy")
        return self.values if dtype is None else self.values.astype(dtype, copy=False)

    def _by_element(self, name: str, *args: Any, **options: Any) -> Labelled:
        """The library's own method, on the samples, checks the arguments and names the result."""
        given = [*args, *options.values()]
        labelled = [self, *[x for x in given if isinstance(x, Labelled) and x._kind is self._kind]]
        others = [x for x in given if x is not None and not any(x is each for each in labelled)]
        if self._values.dtype.kind != "f" or not all(is_plain(x) and np.ndim(x) == 0 for x in others):
            raise self._refusal(f"this .{name}")
        self._check_meaning(self._by_elements[name], [*labelled, *others])
        samples = [x if x is None else self._sample_of(x) for x in given]
        sample = self._trace.recording.call(call_method, self._sample, name, tuple(options), *samples)
        own, *rest = [x._arranged(sample.content) if isinstance(x, Labelled) else x for x in (self, *given)]
        try:
            values = self._by_elements[name](
                own, *rest[: len(args)], **dict(zip(options, rest[len(args) :], strict=True))
            )
        except TypeError:
            raise self._refusal(f"this .{name}") from None
        return self._derived(sample, labelled, values, f".{name}")

    def _special(self, function: Callable[..., object], *args: object) -> object:
        return self.shape[0] if function is len else super()._special(function, *args)


def require_agreement(
    trace: Trace,
    slot: Slot,
    name: str,
    kinds: Sequence[type],
    agree: Callable[[LabelledArray, LabelledArray], bool],
) -> None:
    """Guard that an argument's labels agree with those of the earlier arguments of these types."""
    earlier = [other for other in trace.identities.guests if type(other.content) in kinds]
    if not all(trace.recording.guard(agree, slot, other) for other in earlier):
        # The next call's labels may agree, so this one must not rule out compiling it.
        trace.evaluator.failed_check = refuse(
            f"the labels of {name} differ from those of an earlier argument.",
            "Align the arguments first to have them compiled.",
        )
        raise trace.evaluator.failed_check


def call_method(sample: LabelledArray, name: str, keywords: Sequence[str], *given: object) -> object:
    count = len(given) - len(keywords)
    return getattr(sample, name)(*given[:count], **dict(zip(keywords, given[count:], strict=True)))


def quietly(function: Callable[..., object], *operands: object) -> object:
    with np.errstate(all="ignore"):
        return function(*operands)


def ones_like(sample: LabelledArray, dtype: np.dtype[np.generic]) -> NDArray[np.generic]:
    return np.ones(sample.shape, dtype)
