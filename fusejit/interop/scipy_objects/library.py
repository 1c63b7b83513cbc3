"""Where SciPy's objects meet the tracer. SciPy is imported only once one of them has turned up."""

from __future__ import annotations

import functools
import importlib
import types
from collections.abc import Mapping, Sequence
from typing import Any

from fusejit.capture.environment import Environment
from fusejit.capture.foreign import Trust, is_foreign, subject_of
from fusejit.interop.scipy_objects.base import NoRule, by_rule
from fusejit.introspection import module_name
from fusejit.plans.recording import Slot
from fusejit.plans.signature import is_scipy_object
from fusejit.surface.registry import SOLVERS
from fusejit.tracing.conversion import objects_in, varies
from fusejit.tracing.libraries import ArrayLibrary
from fusejit.tracing.trace import Function, Trace, operation

FORMATS = ("csr", "csc", "coo", "dia", "bsr", "lil", "dok")
MATRICES = [f"{layout}_{flavour}" for layout in FORMATS for flavour in ("matrix", "array")]
MOVING = (
    "diags",
    "diags_array",
    "spdiags",
    "hstack",
    "vstack",
    "bmat",
    "block_array",
    "block_diag",
    "tril",
    "triu",
)
FITS = ("CubicSpline", "interp1d", "make_interp_spline", "InterpolatedUnivariateSpline")
TABULATED = ("BSpline", "PPoly", "RegularGridInterpolator")
INTERPOLANTS = (
    *FITS,
    *TABULATED,
    "CubicHermiteSpline",
    "PchipInterpolator",
    "Akima1DInterpolator",
    "UnivariateSpline",
    "LSQUnivariateSpline",
)
# The module and the rule for each function, which is the rule's first argument.
RULES = {
    **{f"scipy.sparse.{name}": ("sparse_functions", "construct") for name in MATRICES},
    **{f"scipy.sparse.{name}": ("sparse_functions", "moving") for name in MOVING},
    **{f"scipy.interpolate.{name}": ("interpolants", "fit") for name in FITS},
    **{f"scipy.interpolate.{name}": ("interpolants", "from_coefficients") for name in TABULATED},
    "scipy.interpolate.splev": ("interpolants", "splev"),
    "scipy.sparse.kron": ("sparse_functions", "kron"),
    **{
        f"scipy.sparse.linalg.{name}": ("sparse_functions", name)
        for name in ("spsolve", "splu", "factorized")
    },
}


def _module(name: str) -> types.ModuleType:
    return importlib.import_module(f"{__package__}.{name}")


def _adapter(item: Any) -> tuple[str, str] | None:
    kind = type(item)
    if not is_scipy_object(kind):
        return None
    if module_name(kind).startswith("cupyx."):
        return (
            ("device_matrices", "DeviceMatrix") if kind.__name__ in MATRICES[:6] and item.ndim == 2 else None
        )
    if kind.__name__ in MATRICES and item.ndim == 2:
        return "matrices", "TracedMatrix"
    if kind.__name__ in INTERPOLANTS:
        return "interpolants", "Interpolant"
    return ("sparse_functions", "Factorisation") if kind.__name__ == "SuperLU" else None


class ScipyObjects(ArrayLibrary):
    is_captured = True

    def owns(self, item: object) -> bool:
        return _adapter(item) is not None

    def admit(self, trace: Trace, slot: Slot, name: str) -> object | None:
        if (adapter := _adapter(slot.content)) is None:
            return None
        stand_in: object = getattr(_module(adapter[0]), adapter[1]).given(trace, slot)
        return stand_in

    def call_method(
        self,
        trace: Trace,
        owner: object,
        slot: Slot | None,
        name: str,
        args: Sequence[object],
        kwargs: Mapping[str, object],
    ) -> object:
        adapter = _adapter(owner)
        if adapter is None or adapter[1] in ("Factorisation", "DeviceMatrix"):
            return NotImplemented

        def rule() -> object:
            stand_in = _module(adapter[0]).lifted(trace, owner, slot)
            if name in stand_in._changing or name == "__setattr__":
                raise NoRule
            return stand_in._rule(name, args, kwargs)

        return operation(by_rule)(trace, rule)


@operation
def _call(
    place: tuple[str, str],
    environment: Environment,
    function: Function,
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> object:
    trace, parts = environment.trace, list(objects_in([args, kwargs]))
    is_hosted = any(is_foreign(part) and subject_of(part).trust is Trust.HOSTED for part in parts)
    # The factors of a constant matrix are for traced right-hand sides.
    if trace.on_device or not (is_hosted or any(map(varies, parts)) or place[1] in ("splu", "factorized")):
        return NotImplemented
    return by_rule(trace, functools.partial(getattr(_module(place[0]), place[1]), function, *args, **kwargs))


SOLVERS.update({name: functools.partial(_call, place) for name, place in RULES.items()})
