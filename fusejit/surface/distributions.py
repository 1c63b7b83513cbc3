"""The distributions of `scipy.stats` on traced arrays.

SciPy's public methods pick out the points in the support, whose number depends on the data. These mask them
instead, and leave each formula to SciPy's own source.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.ir import apply, mark
from fusejit.ir.graph import nodes_behind
from fusejit.ops.densities import LARGE, ScipyDensity
from fusejit.ops.pointwise import Pointwise
from fusejit.ops.ufunc_calls import UfuncCall
from fusejit.regions.rules import Identity
from fusejit.surface.registry import implements
from fusejit.surface.surrogates import detached, with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import asarray, value_of
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import active_trace, refuse
from fusejit.tracing.tracer import Tracer, wrap

Method = Callable[..., Any]

# SciPy takes a covariance as singular once its eigenvalues are this far apart.
SINGULAR_RATIO = 1e6 * np.finfo(np.float64).eps
# From here on, Stirling's series is exact to double precision, and a difference of `gammaln` is not.
LARGE_HALF_FREEDOM = 30

DENSITIES = ("pdf", "logpdf", "pmf", "logpmf")
# With their values below and above the support.
TAILS = {"cdf": (0.0, 1.0), "sf": (1.0, 0.0), "logcdf": (-math.inf, 0.0), "logsf": (0.0, -math.inf)}
QUANTILES = ("ppf", "isf")
SUMMARIES = ("mean", "median", "var", "std", "moment", "entropy", "interval", "support")
# A frozen distribution passes these on, with its parameters last.
PASSED_ON = (*DENSITIES, *TAILS, *QUANTILES, *SUMMARIES)
# SciPy's densities of these are compiled code, or need a function that kernels lack.
FROM_LOGARITHM = ("beta", "binom", "nbinom", "t")
# The places of the arguments with which the terms of a logarithm grow and cancel, unless that is every shape.
CANCELS_WITH = {"binom": (1,), "nbinom": (0, 1), "bernoulli": (), "t": ()}
ELEMENTWISE = (Pointwise, UfuncCall, Identity, ops.Broadcast, ops.Reshape, ops.Const, ops.Table)


class Frozen:
    """A distribution with traced parameters. For a method that is not passed on, `make_real` is called."""

    def __init__(
        self, distribution: object, args: Sequence[object], kwargs: dict[str, object], make_real: Method
    ) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs
        self._make_real = make_real

    def __getattr__(self, name: str) -> object:
        is_multivariate = self._distribution is sys.modules["scipy.stats"].multivariate_normal
        if name not in (("pdf", "logpdf") if is_multivariate else PASSED_ON):
            return getattr(self._make_real(), name)
        return passed_on(self._distribution, name, self._args, self._kwargs)


def passed_on(distribution: object, name: str, args: Sequence[object], kwargs: dict[str, object]) -> Method:
    method = getattr(active_trace().substitute(distribution), name)
    return lambda *given, **named: method(*given, *named.values(), *args, **kwargs)


def standard_of(distribution: Any) -> object:
    """The univariate distribution of `scipy.stats` that this is, or that freezing has copied. Else None."""
    stats: Any = sys.modules.get("scipy.stats")
    if stats is None or not issubclass(type(distribution), stats.rv_continuous | stats.rv_discrete):
        return None
    standard = getattr(stats, str(distribution.name), None)
    return standard if type(standard) is type(distribution) else None


def is_frozen(thing: object) -> bool:
    stats = sys.modules.get("scipy.stats")
    return stats is not None and issubclass(type(thing), stats.distributions.rv_frozen)


def compiled_distribution(function: object, make_real: Method) -> Method | None:
    """What to call in place of a distribution, or of a method of one. `make_real` calls `function` itself."""
    stats = sys.modules.get("scipy.stats")
    if stats is None:
        return None
    if function is stats.multivariate_normal:
        # SciPy reads the covariance now, and would not see a later write to it.
        return lambda mean=None, cov=1, allow_singular=False, *args, **kwargs: (
            make_real()
            if args or kwargs or allow_singular
            else Frozen(function, (mean, _doubles(cov).copy()), {}, make_real)
        )
    if standard_of(function) is function:
        return lambda *args, **kwargs: Frozen(function, args, kwargs, make_real)
    owner: Any = getattr(function, "__self__", None)
    name = getattr(function, "__name__", "")
    if owner is stats.multivariate_normal:
        return functools.partial(_multivariate_normal, name) if name in ("pdf", "logpdf") else None
    if name not in (*DENSITIES, *TAILS, *QUANTILES):
        return None
    if is_frozen(owner) and (standard := standard_of(owner.dist)) is not None:
        return lambda x: _univariate(standard, name, x, *owner.args, **owner.kwds)
    is_standard = owner is not None and standard_of(owner) is owner
    return functools.partial(_univariate, owner, name) if is_standard else None


def _univariate(real: Any, name: str, /, *args: ArrayLike, **kwargs: ArrayLike) -> Tracer:
    stats = sys.modules["scipy.stats"]
    is_discrete = isinstance(real, stats.rv_discrete)
    base = stats.rv_discrete if is_discrete else stats.rv_continuous
    if getattr(type(real), name) is not getattr(base, name) or (is_discrete and name not in DENSITIES):
        raise refuse(f"scipy.stats.{real.name}.{name} cannot be compiled.")
    point, *args = args or [kwargs.pop("k" if is_discrete else "q" if name in QUANTILES else "x")]  # type: ignore[assignment]
    given, *placing = real._parse_args(*args, **kwargs)
    x, loc, scale = map(asarray, (point, *placing))
    shapes, source = [*map(_doubles, given)], active_trace().substitute(real)
    with np.errstate(all="ignore"):  # the formulas also see the points that SciPy would leave out
        is_valid = (asarray(source._argcheck(*shapes)) != 0) & (scale > 0)
        if name in QUANTILES:
            low, high = (end * scale + loc for end in source._get_support(*shapes))
            first, last = (low, high) if name == "ppf" else (high, low)
            inner = _formula(source, name, x, shapes) * scale + loc
            ends = tnp.where(x == 0, first, tnp.where(x == 1, last, math.nan))
            return _doubles(tnp.where(is_valid, tnp.where((x > 0) & (x < 1), inner, ends), math.nan))[()]
        x = _doubles((x - loc) / scale)
        if name in TAILS:
            (low, high), (below, above) = source._get_support(*shapes), TAILS[name]
            result = tnp.where(
                x <= low, below, tnp.where(x >= high, above, _formula(source, name, x, shapes))
            )
        else:
            inside = source._support_mask(x, *shapes)
            inside = inside & source._nonzero(x, *shapes) if is_discrete else inside
            density = _density(real, name, x, shapes, given)
            if name.startswith("log"):
                result = tnp.where(inside, density - tnp.log(scale), -math.inf)
            else:
                result = tnp.where(inside, density / scale, 0)
    return tnp.where(is_valid & ~tnp.isnan(x), result, math.nan)[()]


def _formula(source: object, name: str, x: Tracer, shapes: Sequence[Tracer]) -> Tracer:
    """SciPy gives its formulas vectors, so only an elementwise one is right for any shape."""
    operands = {each.value for each in (x, *shapes)}
    since = mark()
    result = asarray(getattr(source, f"_{name}")(x.copy(), *[shape.copy() for shape in shapes]))
    nodes = nodes_behind([result.value], lambda value: value in operands or value.serial < since)
    if not all(isinstance(node.op, ELEMENTWISE) for node in nodes):
        raise refuse(f"this {name} cannot be compiled.")
    return tnp.broadcast_to(result, np.broadcast_shapes(x.shape, *[shape.shape for shape in shapes]))


def _density(real: Any, name: str, x: Tracer, shapes: Sequence[Tracer], given: Sequence[ArrayLike]) -> Tracer:
    source, is_log = active_trace().substitute(real), name.startswith("log")
    if (real.name, name) == ("bernoulli", "pmf"):
        return tnp.where(x == 1, shapes[0], 1 - shapes[0])
    if real.name == "t":
        return _student(x, *shapes) if is_log else tnp.exp(_student(x, *shapes))
    since, is_direct = mark(), is_log or real.name not in FROM_LOGARITHM
    logarithm = functools.partial(_formula, source, name if is_log else f"log{name}", x, shapes)
    direct = _formula(source, name, x, shapes) if is_direct else tnp.exp(logarithm())
    nodes = nodes_behind([direct.value], lambda value: value.serial < since)
    may_cancel = any(node.op.name in ("xlogy", "gammaln", "betaln") for node in nodes)
    places = CANCELS_WITH.get(real.name, tuple(range(1, len(shapes) + 1))) if may_cancel else ()
    if not any(_may_be_large(given[k - 1] if k else x) for k in places):
        return direct
    logs = _mended(ScipyDensity(real.name, name, places), logarithm(), x, *map(asarray, given))
    return logs if is_log else tnp.exp(logs)


def _student(x: Tracer, df: Tracer) -> Tracer:
    gammaln: Method = sys.modules["scipy.special"].gammaln
    half = df / 2
    exact = gammaln(half + 0.5) - gammaln(half) - 0.5 * tnp.log(half)
    inverse = 1 / half
    series = inverse * tnp.polyval(np.array([17 / 14336, -1 / 640, 1 / 192, -1 / 8]), inverse * inverse)
    tail = tnp.where(tnp.isinf(df), x * x / 2, (df + 1) / 2 * tnp.log1p(x * x / df))
    return tnp.where(half > LARGE_HALF_FREEDOM, series, exact) - math.log(math.sqrt(2 * math.pi)) - tail


@implements(*[f"scipy.{home}.array_api_extra.apply_where" for home in ("_lib", "_external")])
def apply_where(
    cond: ArrayLike,
    args: object,
    f1: Method,
    f2: Method | None = None,
    /,
    *,
    fill_value: ArrayLike | None = None,
    xp: object = None,
) -> Tracer:
    """SciPy's way to choose between two elementwise formulas."""
    operands = [*map(asarray, args if type(args) is tuple else (args,))]
    with np.errstate(all="ignore"):
        chosen = tnp.where(cond, f1(*operands), fill_value if f2 is None else f2(*operands))
    return tnp.broadcast_to(
        chosen, np.broadcast_shapes(chosen.shape, *[each.shape for each in operands])
    ).copy()


def _may_be_large(parameter: ArrayLike) -> bool:
    """For a Python number, the plan is guarded on the answer. CuPy has no SciPy to agree with."""
    if active_trace().on_device:
        return False
    if isinstance(parameter, Number):
        return bool(parameter > LARGE)
    known = asarray(parameter).concrete
    return known is None or bool((known > LARGE).any())


def _mended(op: ScipyDensity, logs: Tracer, *arguments: Tracer) -> Tracer:
    formula = value_of(logs)
    operands = [ops.reshape(x.value, (1,) * (formula.ndim - x.ndim) + x.shape) for x in arguments]
    return wrap(with_derivative_of(formula, apply(op, *map(detached, [formula, *operands]))))


def _multivariate_normal(
    name: str,
    /,
    x: ArrayLike,
    mean: ArrayLike | None = None,
    cov: ArrayLike = 1,
    allow_singular: bool = False,
) -> Tracer:
    if allow_singular:
        raise refuse("a density with allow_singular=True cannot be compiled.")
    cov = _doubles(cov)
    mean = (
        asarray(np.zeros(len(cov) if cov.ndim == 2 else 1))
        if mean is None
        else tnp.atleast_1d(_doubles(mean))
    )
    size = mean.size
    if size == 1:
        mean, cov = mean.reshape(1), cov.reshape(1, 1)
    elif cov.ndim < 2:
        cov = tnp.diag(cov) if cov.ndim else cov * np.eye(size)
    if mean.ndim != 1 or cov.shape != (size, size):
        raise ValueError(f"a mean of shape {mean.shape} does not fit a covariance of shape {cov.shape}")

    spectrum = asarray(np.linalg.eigvalsh(cov))
    noise, require = SINGULAR_RATIO * abs(spectrum).max(), active_trace().require
    message = "the covariance must be symmetric positive definite."
    require(asarray(spectrum[0] >= -noise).value, lambda: ValueError(message))
    require(asarray(spectrum[0] > noise).value, lambda: np.linalg.LinAlgError(message))
    # Through the factor, because eigenvectors have no derivative where eigenvalues are equal.
    factor = np.linalg.cholesky(cov)
    return whitened_normal(name, mean, np.linalg.inv(factor).T, 2 * tnp.log(tnp.diagonal(factor)).sum(), x)


def whitened_normal(name: str, mean: Any, whitener: Any, log_determinant: Any, x: ArrayLike) -> Tracer:
    x, size = _doubles(x), mean.size
    if x.ndim < 2:
        x = x.reshape((-1, 1) if size == 1 else (1, -1))
    distances = tnp.square((x - mean) @ whitener).sum(axis=-1)
    logs = -0.5 * (size * math.log(2 * math.pi) + log_determinant + distances)
    return tnp.squeeze(logs if name == "logpdf" else tnp.exp(logs))[()]


def _doubles(values: ArrayLike) -> Tracer:
    return asarray(values, np.dtype(np.float64))
