"""`scipy.stats` on traced arrays. Its methods convert their arguments, so dispatch never sees them."""

from __future__ import annotations

import functools
import inspect
import math
import sys
from collections.abc import Callable
from inspect import Parameter
from typing import Any

import numpy as np

from fusejit.surface.families import FAMILIES, LOG_ROOT_TWO_PI, Family
from fusejit.tracing.conversion import asarray
from fusejit.tracing.trace import active_trace, operation

# SciPy takes a covariance as singular once its eigenvalues are this far apart.
SINGULAR_RATIO = 1e6 * np.finfo(np.float64).eps

Method = Callable[..., Any]


class Frozen:
    """A distribution with traced parameters. For a method that is not compiled, `make_real` forces them."""

    def __init__(
        self, distribution: Any, args: tuple[Any, ...], kwargs: dict[str, Any], make_real: Method
    ) -> None:
        self._distribution, self._args, self._kwargs = distribution, args, kwargs
        self._make_real = make_real

    def __getattr__(self, name: str) -> Any:
        method = _method(self._distribution, name)
        if method is None:
            return getattr(self._make_real(), name)
        return operation(lambda x: method(x, *self._args, **self._kwargs))


def compiled_distribution(function: Any, make_real: Method) -> Method | None:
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


def _family_of(distribution: Any) -> Family | None:
    stats = sys.modules["scipy.stats"]
    return next((family for name, family in FAMILIES.items() if distribution is getattr(stats, name)), None)


def _method(distribution: Any, name: str) -> Method | None:
    if distribution is sys.modules["scipy.stats"].multivariate_normal:
        return functools.partial(_multivariate_normal, name) if name in ("pdf", "logpdf") else None
    if (family := _family_of(distribution)) is None:
        return None
    densities = ("pmf", "logpmf") if family.is_discrete else ("pdf", "logpdf")
    return functools.partial(_univariate, family, name) if name in (*densities, *family.others) else None


def _univariate(family: Family, name: str, /, *args: Any, **kwargs: Any) -> Any:
    defaults = {"loc": 0} if family.is_discrete else {"loc": 0, "scale": 1}
    given = inspect.Signature(
        [
            Parameter(each, Parameter.POSITIONAL_OR_KEYWORD, default=defaults.get(each, Parameter.empty))
            for each in ("k" if family.is_discrete else "x", *family.shapes, *defaults)
        ]
    ).bind(*args, **kwargs)
    given.apply_defaults()
    values: list[Any] = [*map(asarray, given.args), *[asarray(1)] * family.is_discrete]
    x, *shapes, loc, scale = values
    x, shapes = _doubles((x - loc) / scale), [*map(_doubles, shapes)]
    inside = family.support(x, *shapes) & (np.floor(x) == x if family.is_discrete else True)
    if name in ("logpdf", "logpmf"):
        result = np.where(inside, family.log_density(x, *shapes) - np.log(scale), -math.inf)
    elif name in ("pdf", "pmf"):
        density = family.density(x, *shapes) if family.density else np.exp(family.log_density(x, *shapes))
        result = np.where(inside, density / scale, 0)
    else:
        result = family.others[name](x)
    return np.where(family.allows(*shapes) & (scale > 0) & ~np.isnan(x), result, math.nan)[()]


def _multivariate_normal(name: str, /, x: Any, mean: Any = None, cov: Any = 1) -> Any:
    x, cov = _doubles(x), _doubles(cov)
    mean = np.zeros(len(cov) if cov.ndim == 2 else 1) if mean is None else np.atleast_1d(_doubles(mean))
    size = mean.size
    if size == 1:
        mean, cov = mean.reshape(1), cov.reshape(1, 1)
    elif cov.ndim < 2:
        cov = np.diag(cov) if cov.ndim else cov * np.eye(size)
    if mean.ndim != 1 or cov.shape != (size, size):
        raise ValueError(f"a mean of shape {mean.shape} does not fit a covariance of shape {cov.shape}")
    if x.ndim < 2:
        x = x.reshape((-1, 1) if size == 1 else (1, -1))

    spectrum: Any = asarray(np.linalg.eigvalsh(cov))
    noise, require = SINGULAR_RATIO * abs(spectrum).max(), active_trace().require
    message = "the covariance must be symmetric positive definite."
    require(asarray(spectrum[0] >= -noise).value, lambda: ValueError(message))
    require(asarray(spectrum[0] > noise).value, lambda: np.linalg.LinAlgError(message))
    # Through the factor, because eigenvectors have no derivative where eigenvalues are equal.
    factor = np.linalg.cholesky(cov)
    distances = np.square((x - mean) @ np.linalg.inv(factor).T).sum(axis=-1)
    logs = -0.5 * distances - np.log(np.diagonal(factor)).sum() - size * LOG_ROOT_TWO_PI
    return np.squeeze(logs if name == "logpdf" else np.exp(logs))[()]


def _doubles(values: Any) -> Any:
    return asarray(values, np.dtype(np.float64))
