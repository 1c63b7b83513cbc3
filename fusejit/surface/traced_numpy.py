"""NumPy's functions, typed for tracers: `tnp.where(...)` is `np.where(...)`.

NumPy dispatches a call with a tracer among its operands, but its stubs say that the result is an ndarray.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from fusejit.tracing.tracer import Tracer


class TracedNumPy:
    def __getattr__(self, name: str) -> Callable[..., Tracer]:
        function: Callable[..., Tracer] = getattr(np, name)
        return function


tnp = TracedNumPy()
