"""The univariate families of `scipy.stats`, in standard form: with location 0 and scale 1."""

from __future__ import annotations

import functools
import math
import operator
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

Formula = Callable[..., Any]

LOG_ROOT_TWO_PI = math.log(math.sqrt(2 * math.pi))
# From here on, Stirling's series is exact to double precision, and a difference of `gammaln` is not.
LARGE_HALF_FREEDOM = 30


@dataclass(frozen=True)
class Family:
    """Each formula takes the value and then the shape parameters; `allows` takes only those."""

    shapes: tuple[str, ...]
    log_density: Formula
    support: Formula = lambda x, *shapes: True
    allows: Formula = lambda *shapes: functools.reduce(operator.and_, [shape > 0 for shape in shapes], True)
    is_discrete: bool = False
    density: Formula | None = None  # where SciPy's is not the exponential of the logarithm
    # Further methods, of families whose support is the whole line.
    others: Mapping[str, Formula] = field(default_factory=dict)


class _Special:
    """`scipy.special`, which the caller has imported along with `scipy.stats`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.modules["scipy.special"], name)


special = _Special()


def _student(x: Any, df: Any) -> Any:
    is_large, is_normal = df / 2 > LARGE_HALF_FREEDOM, np.isinf(df)
    half = df / 2
    exact = special.gammaln(half + 0.5) - special.gammaln(half) - 0.5 * np.log(half)
    inverse = 1 / half
    series = inverse * np.polyval(np.array([17 / 14336, -1 / 640, 1 / 192, -1 / 8]), inverse * inverse)
    tail = np.where(is_normal, x * x / 2, (df + 1) / 2 * np.log1p(x * x / df))
    return np.where(is_large, series, exact) - LOG_ROOT_TWO_PI - tail


def _cauchy(x: Any) -> Any:
    size = abs(x)
    spread = np.where(size < 1, np.log1p(size**2), 2 * np.log(size) + np.log1p((1 / size) ** 2))
    return -math.log(math.pi) - spread


def _gamma(x: Any, a: Any) -> Any:
    return special.xlogy(a - 1.0, x) - x - special.gammaln(a)


def _beta(x: Any, a: Any, b: Any) -> Any:
    return special.xlog1py(b - 1.0, -x) + special.xlogy(a - 1.0, x) - special.betaln(a, b)


def _binomial(k: Any, n: Any, p: Any) -> Any:
    ways = special.gammaln(n + 1) - (special.gammaln(k + 1) + special.gammaln(n - k + 1))
    return ways + special.xlogy(k, p) + special.xlog1py(n - k, -p)


def _negative_binomial(k: Any, n: Any, p: Any) -> Any:
    ways = special.gammaln(n + k) - special.gammaln(k + 1) - special.gammaln(n)
    return ways + n * np.log(p) + special.xlog1py(k, -p)


def _from_zero(x: Any, *shapes: Any) -> Any:
    return x >= 0


def _above_zero(x: Any, *shapes: Any) -> Any:
    return (x > 0) & (x < math.inf)


def _zero_to_one(x: Any, *shapes: Any) -> Any:
    return (x >= 0) & (x <= 1)


FAMILIES = {
    "norm": Family(
        (),
        lambda x: -(x**2) / 2.0 - LOG_ROOT_TWO_PI,
        density=lambda x: np.exp(-(x**2) / 2.0) / math.sqrt(2 * math.pi),
        others={
            "cdf": lambda x: special.ndtr(x),
            "sf": lambda x: special.ndtr(-x),
            "logcdf": lambda x: special.log_ndtr(x),
            "logsf": lambda x: special.log_ndtr(-x),
        },
    ),
    "logistic": Family(
        (),
        lambda x: -abs(x) - 2 * np.log1p(np.exp(-abs(x))),
        others={
            "cdf": lambda x: special.expit(x),
            "sf": lambda x: special.expit(-x),
            "logcdf": lambda x: special.log_expit(x),
            "logsf": lambda x: special.log_expit(-x),
        },
    ),
    "t": Family(("df",), _student),
    "cauchy": Family((), _cauchy),
    # SciPy takes the logarithm of the density, so the far tails are minus infinity.
    "laplace": Family((), lambda x: np.log(0.5 * np.exp(-abs(x)))),
    "gumbel_r": Family((), lambda x: -x - np.exp(-x)),
    "uniform": Family((), np.zeros_like, _zero_to_one),
    "beta": Family(("a", "b"), _beta, _zero_to_one),
    "expon": Family((), np.negative, _from_zero),
    "halfnorm": Family((), lambda x: 0.5 * math.log(2 / math.pi) - x * x / 2, _from_zero),
    "gamma": Family(("a",), _gamma, _from_zero),
    "chi2": Family(("df",), lambda x, df: _gamma(x / 2, df / 2) - math.log(2), _from_zero),
    "weibull_min": Family(
        ("c",),
        lambda x, c: np.log(c) + special.xlogy(c - 1, x) - x**c,
        _from_zero,
        density=lambda x, c: c * x ** (c - 1) * np.exp(-(x**c)),
    ),
    "invgamma": Family(("a",), lambda x, a: -(a + 1) * np.log(x) - special.gammaln(a) - 1 / x, _above_zero),
    "lognorm": Family(
        ("s",), lambda x, s: -(np.log(x) ** 2) / (2 * s**2) - np.log(s * x) - LOG_ROOT_TWO_PI, _above_zero
    ),
    "poisson": Family(
        ("mu",),
        lambda k, mu: special.xlogy(k, mu) - special.gammaln(k + 1) - mu,
        _from_zero,
        lambda mu: mu >= 0,
        is_discrete=True,
    ),
    "bernoulli": Family(
        ("p",), lambda k, p: _binomial(k, 1, p), _zero_to_one, _zero_to_one, is_discrete=True
    ),
    "binom": Family(
        ("n", "p"),
        _binomial,
        lambda k, n, p: (k >= 0) & (k <= n),
        lambda n, p: (n >= 0) & (np.floor(n) == n) & _zero_to_one(p),
        is_discrete=True,
    ),
    "nbinom": Family(
        ("n", "p"),
        _negative_binomial,
        _from_zero,
        lambda n, p: (n > 0) & (p > 0) & (p <= 1),
        is_discrete=True,
    ),
    "geom": Family(
        ("p",),
        lambda k, p: special.xlog1py(k - 1, -p) + np.log(p),
        lambda k, p: k >= 1,
        lambda p: (p > 0) & (p <= 1),
        is_discrete=True,
    ),
}
