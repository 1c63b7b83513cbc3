"""`scipy.stats` on traced arrays. Its methods convert their arguments, so dispatch never sees them."""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from fusejit.frontend.conversion import asarray
from fusejit.frontend.trace import active_trace

ROOT_TWO_PI = math.sqrt(2 * math.pi)

# Each from scipy.special, the standardised value and the scale.
NORMAL: dict[str, Callable[[Any, Any, Any], Any]] = {
    "pdf": lambda special, z, scale: np.exp(-(z**2) / 2.0) / ROOT_TWO_PI / scale,
    "logpdf": lambda special, z, scale: -(z**2) / 2.0 - math.log(ROOT_TWO_PI) - np.log(scale),
    "cdf": lambda special, z, scale: special.ndtr(z),
    "sf": lambda special, z, scale: special.ndtr(-z),
    "logcdf": lambda special, z, scale: special.log_ndtr(z),
    "logsf": lambda special, z, scale: special.log_ndtr(-z),
}
# SciPy takes a covariance as singular once its eigenvalues are this far apart.
SINGULAR_RATIO = 1e6 * np.finfo(np.float64).eps


def distribution_method(function: Any) -> Callable[..., Any] | None:
    stats, owner = sys.modules.get("scipy.stats"), getattr(function, "__self__", None)
    if stats is None or owner is None:
        return None
    name = function.__name__
    if owner is stats.norm and name in NORMAL:
        return functools.partial(_normal, name)
    if owner is stats.multivariate_normal and name in ("pdf", "logpdf"):
        return functools.partial(_multivariate_normal, name)
    return _poisson_logpmf if owner is stats.poisson and name == "logpmf" else None


def _normal(name: str, /, x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    x, loc, scale = asarray(x), asarray(loc), asarray(scale)
    z = ((x - loc) / scale).astype(np.float64)
    values = NORMAL[name](sys.modules["scipy.special"], z, scale)
    return np.where(scale > 0, values, np.nan)[()]


def _poisson_logpmf(k: Any, mu: Any, loc: Any = 0) -> Any:
    special = sys.modules["scipy.special"]
    k, mu = asarray(k) - asarray(loc), asarray(mu)
    values = (special.xlogy(k, mu) - special.gammaln(k + 1) - mu).astype(np.float64)
    values = np.where((k >= 0) & (np.floor(k) == k), values, -np.inf)
    return np.where((mu >= 0) & ~np.isnan(k), values, np.nan)[()]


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
    logs = -0.5 * distances - np.log(np.diagonal(factor)).sum() - size * math.log(ROOT_TWO_PI)
    return np.squeeze(logs if name == "logpdf" else np.exp(logs))[()]


def _doubles(values: Any) -> Any:
    return asarray(values, np.dtype(np.float64))
