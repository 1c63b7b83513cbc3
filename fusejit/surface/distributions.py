"""`scipy.stats` on traced arrays. Its methods convert their arguments, so dispatch never sees them."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from fusejit import ops
from fusejit.compile_thread import imported
from fusejit.ir import apply
from fusejit.ops.densities import LARGE, ScipyDensity
from fusejit.surface.surrogates import detached, with_derivative_of
from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.conversion import asarray, value_of
from fusejit.tracing.scalars import Number
from fusejit.tracing.trace import active_trace, operation
from fusejit.tracing.tracer import Tracer, wrap

if TYPE_CHECKING:
    from fusejit.surface.families import Family

# SciPy takes a covariance as singular once its eigenvalues are this far apart.
SINGULAR_RATIO = 1e6 * np.finfo(np.float64).eps

Method = Callable[..., object]


class Frozen:
    """A distribution with traced parameters. For a method that is not compiled, `make_real` forces them."""

    def __init__(
        self, distribution: object, args: Sequence[object], kwargs: dict[str, object], make_real: Method
    ) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs
        self._make_real = make_real

    def __getattr__(self, name: str) -> object:
        method = _method(self._distribution, name)
        if method is None:
            return getattr(self._make_real(), name)
        return operation(lambda x: method(x, *self._args, **self._kwargs))


def compiled_distribution(function: object, make_real: Method) -> Method | None:
    """What to call in place of a distribution, or of a method of one. `make_real` calls `function` itself."""
    stats = sys.modules.get("scipy.stats")
    if stats is None:
        return None
    if function is stats.multivariate_normal:
        # SciPy reads the covariance now, and would not see a later write to it.
        return lambda mean=None, cov=1, *args, **kwargs: (
            make_real() if args or kwargs else Frozen(function, (mean, _doubles(cov).copy()), {}, make_real)
        )
    if _family_of(function):
        return lambda *args, **kwargs: Frozen(function, args, kwargs, make_real)
    owner, name = getattr(function, "__self__", None), getattr(function, "__name__", "")
    if isinstance(owner, stats.distributions.rv_frozen):
        distribution = getattr(stats, str(owner.dist.name), None)
        # Freezing copies the distribution.
        method = _method(distribution, name) if type(owner.dist) is type(distribution) else None
        return method and (lambda x: method(x, *owner.args, **owner.kwds))
    return _method(owner, name)


def _family_of(distribution: object) -> tuple[str, Family] | None:
    imported("fusejit.surface.families")  # which imports SciPy
    from fusejit.surface.families import FAMILIES

    stats = sys.modules["scipy.stats"]
    return next((entry for entry in FAMILIES.items() if distribution is getattr(stats, entry[0])), None)


def _method(distribution: object, name: str) -> Method | None:
    if distribution is sys.modules["scipy.stats"].multivariate_normal:
        return functools.partial(_multivariate_normal, name) if name in ("pdf", "logpdf") else None
    if (entry := _family_of(distribution)) is None:
        return None
    family = entry[1]
    densities = ("pmf", "logpmf") if family.is_discrete else ("pdf", "logpdf")
    return functools.partial(_univariate, *entry, name) if name in (*densities, *family.others) else None


def _univariate(title: str, family: Family, name: str, /, *args: ArrayLike, **kwargs: ArrayLike) -> Tracer:
    defaults = {"loc": 0} if family.is_discrete else {"loc": 0, "scale": 1}
    given = inspect.Signature(
        [
            Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(each, Parameter.empty))
            for each in ("k" if family.is_discrete else "x", *family.shapes, *defaults)
        ]
    ).bind(*args, **kwargs)
    given.apply_defaults()
    x, *given_shapes, loc, scale = [*map(asarray, given.args), *[asarray(1)] * family.is_discrete]
    x, shapes = _doubles((x - loc) / scale), [*map(_doubles, given_shapes)]
    inside = family.support(x, *shapes) & (tnp.floor(x) == x if family.is_discrete else True)
    if name in family.others:
        result = family.others[name](x)
    else:
        logs = family.log_density(x, *shapes)
        if any(_may_be_large(given.args[k] if k else x) for k in family.cancels_with):
            logs = _mended(ScipyDensity(title, name, family.cancels_with), logs, x, *given_shapes)
        if name.startswith("log"):
            result = tnp.where(inside, logs - tnp.log(scale), -math.inf)
        else:
            density = family.density(x, *shapes) if family.density else tnp.exp(logs)
            result = tnp.where(inside, density / scale, 0)
    return tnp.where(family.allows(*shapes) & (scale > 0) & ~tnp.isnan(x), result, math.nan)[()]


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
    name: str, /, x: ArrayLike, mean: ArrayLike | None = None, cov: ArrayLike = 1
) -> Tracer:
    x, cov = _doubles(x), _doubles(cov)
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
    if x.ndim < 2:
        x = x.reshape((-1, 1) if size == 1 else (1, -1))

    spectrum = asarray(np.linalg.eigvalsh(cov))
    noise, require = SINGULAR_RATIO * abs(spectrum).max(), active_trace().require
    message = "the covariance must be symmetric positive definite."
    require(asarray(spectrum[0] >= -noise).value, lambda: ValueError(message))
    require(asarray(spectrum[0] > noise).value, lambda: np.linalg.LinAlgError(message))
    # Through the factor, because eigenvectors have no derivative where eigenvalues are equal.
    factor = np.linalg.cholesky(cov)
    distances = tnp.square((x - mean) @ np.linalg.inv(factor).T).sum(axis=-1)
    logs = -0.5 * distances - tnp.log(tnp.diagonal(factor)).sum() - size * math.log(2 * math.pi) / 2
    return tnp.squeeze(logs if name == "logpdf" else tnp.exp(logs))[()]


def _doubles(values: ArrayLike) -> Tracer:
    return asarray(values, np.dtype(np.float64))
