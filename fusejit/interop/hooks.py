"""Noticing pandas, xarray, Dask and GPU arrays, without importing any of those libraries."""

from __future__ import annotations

import importlib
from typing import Any

from fusejit.plans.recording import Slot
from fusejit.tracing.guests import FOREIGN_INPUTS
from fusejit.tracing.trace import Trace

MODULES = {"pandas": "pandas_objects", "xarray": "xarray_objects", "dask": "dask_arrays"}


def admit(trace: Trace, slot: Slot, name: str) -> Any:
    library = type(slot.content).__module__.partition(".")[0]
    module = importlib.import_module(f"fusejit.interop.{MODULES.get(library, 'device_arrays')}")
    return module.admit(trace, slot, name)


FOREIGN_INPUTS.append(admit)
