"""Noticing other libraries' arrays, without importing any of those libraries."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass

from fusejit.interop.device_arrays import DeviceArrays
from fusejit.interop.scipy_objects.library import ScipyObjects
from fusejit.introspection import module_name
from fusejit.plans.recording import Slot
from fusejit.tracing.libraries import LIBRARIES, ArrayLibrary, Claim
from fusejit.tracing.trace import Trace


@dataclass
class OptionalLibrary(ArrayLibrary):
    """`adapter` names the module that imports `package`, and has its `admit`."""

    package: str
    adapter: str
    tables: tuple[str, ...] = ()  # the names of its classes of arrays

    def may_capture(self, item: object) -> bool:
        return type(item).__name__ in self.tables

    def owns(self, item: object) -> bool:
        return module_name(type(item)).partition(".")[0] == self.package

    def admit(self, trace: Trace, slot: Slot, name: str) -> object | None:
        stand_in: object = importlib.import_module(f"fusejit.interop.{self.adapter}").admit(trace, slot, name)
        return stand_in


class PyTorch(OptionalLibrary):
    is_captured = True

    def owns(self, item: object) -> bool:
        """Other subclasses have rules of their own."""
        if type(item).__module__ not in ("torch", "torch.nn.parameter"):
            return False
        torch = sys.modules["torch"]
        return type(item) in (torch.Tensor, torch.nn.Parameter)

    def stand_in(self, trace: Trace, real: object) -> object | None:
        if trace.session is None:
            return None
        from fusejit.interop.pytorch.names import stand_in

        return stand_in(trace, real)

    def claim(self) -> Claim:
        from fusejit.interop.pytorch.calls import call_on_tensors

        return call_on_tensors


LIBRARIES += [
    PyTorch("torch", "pytorch.calls"),
    OptionalLibrary("pandas", "pandas_objects", ("Series", "DataFrame")),
    OptionalLibrary("xarray", "xarray_objects", ("DataArray",)),
    OptionalLibrary("dask", "chunked.arrays", ("Array",)),
    DeviceArrays(),
    ScipyObjects(),
]
