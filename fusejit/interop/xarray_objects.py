"""DataArrays. Compiled where the coordinates that two arguments share are the same."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable

import numpy as np
import xarray as xr
from numpy.typing import NDArray

from fusejit.interop.labelled import REDUCTIONS, Labelled, require_agreement
from fusejit.plans.recording import Slot
from fusejit.tracing.conversion import asarray
from fusejit.tracing.trace import Trace
from fusejit.tracing.tracer import Tracer


def admit(trace: Trace, slot: Slot, name: str) -> Named | None:
    if type(slot.content) is not xr.DataArray:
        return None
    require_agreement(trace, slot, name, [xr.DataArray], same_coordinates)
    trace.recording.guard(getattr, slot, "dims")
    return Named(trace, trace.recording.call(first_element, slot), [slot])


def same_coordinates(a: xr.DataArray, b: xr.DataArray) -> bool:
    return all(a.sizes[dim] == b.sizes[dim] for dim in set(a.dims) & set(b.dims)) and all(
        a[name].variable.identical(b[name].variable)
        and a[name].dtype == b[name].dtype
        and type(a.xindexes.get(name)) is type(b.xindexes.get(name))
        for name in set(a.coords) & set(b.coords)
    )


def has_coordinate(original: xr.DataArray, name: str) -> bool:
    return name in original.coords


def first_element(original: xr.DataArray) -> xr.DataArray:
    """With a one in it, since a reduction of nothing, or of NaN alone, would warn."""
    corner = original.isel(dict.fromkeys(original.dims, slice(1)))
    return corner.copy(deep=False, data=np.ones(corner.shape, corner.dtype))


def reduced(sample: xr.DataArray, name: str, dims: tuple[Hashable, ...]) -> xr.DataArray:
    return getattr(sample, name)(list(dims))


class Named(Labelled):
    """A DataArray, whose axes broadcast by name."""

    @staticmethod
    def _numbers(original: xr.DataArray) -> NDArray[np.generic] | None:
        return original.data if type(original.data) is np.ndarray and original.dtype.kind in "biufc" else None

    @staticmethod
    def _relabel(values: NDArray[np.generic], sample: xr.DataArray, *sources: xr.DataArray) -> xr.DataArray:
        variables, indexes = {}, {}
        for name, like in sample.coords.items():
            source = next(source for source in sources if name in source.coords)
            variables[name] = source.coords.variables[name].copy(deep=False)
            variables[name].attrs = like.attrs
            if name in source.xindexes:
                indexes[name] = source.xindexes[name]
        coordinates = xr.Coordinates(variables, indexes)
        result = xr.DataArray(values, coordinates, sample.dims, sample.name, sample.attrs)
        result.encoding = sample.encoding
        return result

    def _arranged(self, result: xr.DataArray) -> Tracer:
        own = self.dims
        ordered = self._values.transpose([own.index(dim) for dim in result.dims if dim in own])
        arranged: Tracer = ordered[(*[slice(None) if dim in own else None for dim in result.dims], ...)]
        return arranged

    def _reduce(self, name: str, dim: object = None, *args: object, **options: object) -> Labelled:
        """Like xarray, these skip NaN."""
        dims = self.dims if dim is None else tuple(dim) if isinstance(dim, list | tuple) else (dim,)
        allowed = {"ddof"} if name in ("std", "var") else set()
        if (
            args
            or not options.keys() <= allowed
            or not set(dims) <= set(self.dims)
            or not self.size
            or not dims
        ):
            raise self._refusal(f"this .{name}")
        axes = tuple(map(self.dims.index, dims))
        values = REDUCTIONS[name](self._values, axis=axes, **options)
        sample = self._trace.recording.call(reduced, self._sample, name, dims)
        return self._derived(sample, [self], values, name)

    def _attribute(self, name: str) -> object:
        if name in ("values", "data"):
            return asarray(self._values)
        if name == "dims":
            return self._sample.content.dims
        if not name.startswith("_") and not hasattr(self._kind, name) and self._has_coordinate(name):
            return self._coordinate(name)
        return self._values.dtype if name == "dtype" else super()._attribute(name)

    def _special(self, function: Callable[..., object], *args: object) -> object:
        if function is operator.getitem and self._has_coordinate(args[0]):
            return self._coordinate(args[0])
        return super()._special(function, *args)

    def _has_coordinate(self, name: object) -> bool:
        is_given = self._original is not None and type(name) is str
        return is_given and self._trace.recording.guard(has_coordinate, self._original, name)

    def _coordinate(self, name: object) -> Named:
        recording = self._trace.recording
        coordinate = recording.call(operator.getitem, self._original, name)
        recording.guard(getattr, coordinate, "dims")
        return Named(self._trace, recording.call(first_element, coordinate), [coordinate])
