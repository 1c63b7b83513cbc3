"""The interpolants of `scipy.interpolate`: called on traced points, or fitted to traced values."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from fusejit.interop.scipy_objects import curves
from fusejit.interop.scipy_objects.base import NoRule, ScipyObject
from fusejit.interop.scipy_objects.entries import known
from fusejit.interop.scipy_objects.recipes import Construction
from fusejit.plans.recording import Slot
from fusejit.surface.functions.support import needs_rule, require, static
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import FLOAT64, asarray
from fusejit.tracing.trace import Trace, active_trace
from fusejit.tracing.tracer import Tracer

MOST_FITTED_POINTS = 2048  # a fit is a dense matrix
Evaluate: TypeAlias = Callable[..., Tracer]


@functools.cache
def _reader(path: str, *items: int) -> Callable[[Any], Any]:
    """One object for each path, so that two traces make the same plan."""
    return lambda real: functools.reduce(operator.getitem, items, operator.attrgetter(path)(real))


@functools.cache
def _array_reader(path: str, *items: int) -> Callable[[Any], Any]:
    return lambda real: np.asarray(_reader(path, *items)(real))


def _reals(x: object) -> Tracer:
    if asarray(x).dtype.kind not in "fiu":
        raise NoRule
    return asarray(x, FLOAT64)


def _order(nu: Any) -> int:
    if type(order := static(nu)) is not int or order < 0:
        raise NoRule
    return order


class Interpolant(ScipyObject):
    """Its arrays are those of the real object, of a `_sample` that is always the same, or `_replaced`."""

    _changing = frozenset({"extend", "set_smoothing_factor"})
    _sample: object
    _replaced: Mapping[str, Tracer]

    def __init__(
        self, trace: Trace, sample: object, replaced: Mapping[str, Tracer], recipe: Construction | None
    ) -> None:
        super().__init__(trace, type(sample))
        vars(self).update(_sample=sample, _replaced=replaced, _recipe=recipe, _read={})

    @staticmethod
    def given(trace: Trace, slot: Slot) -> Interpolant:
        made = Interpolant(trace, slot.content, {}, None)
        vars(made).update(_origin=slot, _sample=None)
        return made

    def _construction(self) -> Construction:
        return self._recipe  # type: ignore[no-any-return]

    def _numbers(self, path: str, *items: int) -> Tracer:
        read = _array_reader(path, *items)
        if self._origin is None:
            found = self._replaced.get(".".join([path, *map(str, items)]))
            return asarray(np.array(read(self._sample))) if found is None else found
        if read not in self._read or self._trace.is_committed:
            self._read[read] = self._array(read)
        return self._read[read]  # type: ignore[no-any-return]

    def _option(self, path: str, *items: int, test: Callable[[Any], object] | None = None) -> Any:
        read, recording = _reader(path, *items), self._trace.recording
        if self._origin is None:
            return test(read(self._sample)) if test else read(self._sample)
        return (
            recording.guard(test, recording.call(read, self._origin))
            if test
            else recording.guard(read, self._origin)
        )

    def _field(self, name: str) -> object:
        if name in ("x", "y", "t", "c", "values") and self._may_have(name) and self._origin is not None:
            return self._numbers(name)
        if name in ("k", "axis", "extrapolate") and hasattr(self._sample or self._origin.content, name):  # type: ignore[union-attr]
            return self._option(name)
        raise NoRule

    def _rule(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> object:
        if name != "__call__":
            raise NoRule
        names = {base.__name__ for base in self._kind.__mro__}
        family = next(key for key in EVALUATORS if key in names)
        return asarray(EVALUATORS[family](self, *args, **kwargs)).copy()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._call("__call__", *args, **kwargs)

    def _piecewise(self, x: object, nu: int = 0, extrapolate: object = None) -> Tracer:
        knots, points = self._numbers("x"), _reals(x)
        if not self._option("x", test=_ascends):
            raise NoRule
        extrapolate = self._option("extrapolate") if extrapolate is None else static(extrapolate)
        values = curves.piecewise(knots, self._numbers("c"), points, _order(nu), extrapolate)
        return curves.placed(values, points.ndim, self._option("axis"))

    def _b_spline(self, x: object, nu: int = 0, extrapolate: object = None) -> Tracer:
        points = _reals(x)
        extrapolate = self._option("extrapolate") if extrapolate is None else static(extrapolate)
        t, c, k = self._numbers("t"), self._numbers("c"), self._option("k")
        return curves.placed(
            curves.b_spline(t, c, k, points, _order(nu), extrapolate), points.ndim, self._option("axis")
        )

    def _fitpack(self, x: object, nu: int = 0, ext: object = None) -> Tracer:
        spline = self._numbers("_eval_args", 0), self._numbers("_eval_args", 1), self._option("_eval_args", 2)
        return splev(None, x, spline, nu, self._option("ext") if ext is None else ext)

    def _interp1d(self, x: object) -> Tracer:
        knots, points, kind = self._numbers("x"), _reals(x), self._option("_call.__name__")
        y, axis = self._numbers("y"), self._option("axis")
        if kind == "_call_spline":
            t, c, k = self._numbers("_spline.t"), self._numbers("_spline.c"), self._option("_spline.k")
            rest = [n for position, n in enumerate(y.shape) if position != axis]
            values = curves.b_spline(t, c.reshape(len(c), *rest), k, points, 0, True)
        elif kind == "_call_linear_np":
            values = asarray(tnp.interp(points, knots, y))
        elif kind == "_call_linear" and y.dtype.itemsize >= 8 and len(knots) > 1:
            values = curves.linear(knots, tnp.moveaxis(y, axis, 0), points)
        else:
            raise NoRule
        if not self._option("_extrapolate"):
            fills = [self._numbers(f"_fill_value_{side}") for side in ("below", "above")]
            if any(fill.size != 1 for fill in fills):
                raise NoRule
            is_error = self._option("bounds_error")
            values = curves.filled(
                values, points, knots, None if is_error else [x.reshape(()) for x in fills]
            )
        return curves.placed(values, points.ndim, axis)

    def _regular_grid(self, xi: Any, method: str | None = None) -> Tracer:
        grid = [self._numbers("grid", k) for k in range(self._option("grid", test=len))]
        values = self._numbers("values")
        if (
            (method or self._option("method")) != "linear"
            or values.dtype.itemsize < 8
            or min(map(len, grid)) < 2
        ):
            raise NoRule
        is_apart = type(xi) is tuple and (len(xi) > 1 or len(grid) == 1)
        points = _reals(tnp.stack(tnp.broadcast_arrays(*map(asarray, xi)), -1) if is_apart else xi)
        points = points.reshape(-1, len(grid)) if points.ndim == 1 and not is_apart else points
        if not points.ndim or points.shape[-1] != len(grid):
            raise NoRule
        fill = None if self._option("fill_value", test=type) is type(None) else self._numbers("fill_value")
        return curves.on_grid(grid, values, points, self._option("bounds_error"), fill)


EVALUATORS: dict[str, Evaluate] = {
    "PPoly": Interpolant._piecewise,
    "BSpline": Interpolant._b_spline,
    "UnivariateSpline": Interpolant._fitpack,
    "interp1d": Interpolant._interp1d,
    "RegularGridInterpolator": Interpolant._regular_grid,
}


def _ascends(knots: np.ndarray) -> bool:
    return bool(knots[-1] > knots[0])


def lifted(trace: Trace, real: object, slot: Slot | None) -> Interpolant:
    return Interpolant(trace, real, {}, None) if slot is None else Interpolant.given(trace, slot)


def splev(function: object, x: object, tck: Any, der: int = 0, ext: object = 0) -> Tracer:
    if type(tck) not in (tuple, list) or type(tck[1]) is list:
        raise NoRule
    (t, c), degree, points, ext = map(_reals, tck[:2]), static(tck[2]), _reals(x), static(ext)
    if (
        ext not in (0, 1, 2, 3)
        or c.ndim != 1
        or _order(der) > degree
        or (ext == 3 and der)
        or not points.size
    ):
        raise NoRule
    ends = t[degree : len(t) - degree]
    inside = tnp.clip(points, ends[0], ends[-1]) if ext == 3 else points
    values = curves.b_spline(t, c, degree, asarray(inside), _order(der), True)
    return (
        curves.filled(values, points, ends, [asarray(0.0)] * 2 if ext == 1 else None)
        if ext in (1, 2)
        else values
    )


def fit(function: Any, *args: Any, **kwargs: Any) -> Interpolant:
    """A fit that is linear in its values. SciPy fits each unit vector, with the knots as they are now."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    name, x, y = function.__name__, _reals(given.pop("x")), _reals(given.pop("y"))
    options = {key: static(option) for key, option in given.items()}
    if not needs_rule(x.value, y.value) or x.ndim != 1 or not y.ndim:
        raise NoRule
    recipe, trace = Construction(function, x, y, **options), active_trace()
    axis = options.get("axis", -1 if name == "interp1d" else 0)
    if name == "interp1d" and options.get("kind", "linear") == "linear":
        sample = function(np.arange(float(len(x))), np.zeros(y.shape), **options)
        order = slice(None) if options.get("assume_sorted") else tnp.argsort(x, kind="stable")
        ordered = tnp.moveaxis(tnp.moveaxis(y, axis, 0)[order], 0, axis)
        return Interpolant(trace, sample, {"x": x[order].copy(), "y": ordered.copy()}, recipe)
    is_linear = (
        options.get("bc_type") in (None, "not-a-knot", "natural", "clamped") and options.get("w") is None
    )
    if not is_linear or len(x) > MOST_FITTED_POINTS or options.get("kind", "cubic") not in SPLINE_KINDS:
        raise NoRule
    knots, units = known(x), np.eye(len(x))
    sample, columns = function(knots, np.zeros(y.shape), **options), tnp.moveaxis(y, axis, 0)
    if name in ("CubicSpline", "make_interp_spline") and options.get("check_finite", True):
        require(tnp.isfinite(y), ValueError, "`y` must contain only finite values.")
    if name == "InterpolatedUnivariateSpline":
        path, basis = (
            "_eval_args.1",
            np.stack([function(knots, unit, **options)._eval_args[1] for unit in units], -1),
        )
    else:
        path = "_spline.c" if name == "interp1d" else "c"
        basis = _reader(path)(function(knots, units, **(options | {"axis": 0})))
    return Interpolant(trace, sample, {path: tnp.tensordot(basis, columns, 1)}, recipe)


SPLINE_KINDS = ("zero", "slinear", "quadratic", "cubic", 2, 3, 4, 5)


def from_coefficients(function: Any, *args: Any, **kwargs: Any) -> Interpolant:
    """`BSpline`, `PPoly` or `RegularGridInterpolator`, which keep their arrays as they are given."""
    given = inspect.signature(function).bind(*args, **kwargs).arguments
    path = "values" if "values" in given else "c"
    values = _reals(given.pop(path))
    if not needs_rule(values.value) or given.get("axis", 0) != 0 or given.get("method", "linear") != "linear":
        raise NoRule
    options = {key: static(option) for key, option in given.items()}
    if path == "values" and not all(_ascends(np.asarray(knots)) for knots in options["points"]):
        raise NoRule
    sample = function(**options, **{path: np.zeros(values.shape)})
    return Interpolant(
        active_trace(), sample, {path: values}, Construction(function, **options, **{path: values})
    )
