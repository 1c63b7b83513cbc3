"""The univariate families of `scipy.stats`, in standard form: with location 0 and scale 1."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
from scipy import special

from fusejit.surface.traced_numpy import tnp
from fusejit.tracing.tracer import Tracer

Formula = Callable[..., Tracer]

LOG_ROOT_TWO_PI = math.log(math.sqrt(2 * math.pi))
# From here on, Stirling's series is exact to double precision, and a difference of `gammaln` is not.
LARGE_HALF_FREEDOM = 30


@dataclass(frozen=True)
class Family:
    """Each formula takes the value and then the shape parameters; `allows` takes only those."""

    shapes: tuple[str, ...]
    log_density: Formula
    support: Callable[..., Tracer | bool] = lambda x, *shapes: True
    allows: Callable[..., Tracer | bool] = lambda *shapes: functools.reduce(
        operator.and_, [shape > 0 for shape in shapes], True
    )
    is_discrete: bool = False
    # The places of the arguments with which the terms of the logarithm grow, and cancel.
    cancels_with: tuple[int, ...] = ()
    density: Formula | None = None  # where SciPy's is not the exponential of the logarithm
    # Further methods, of families whose support is the whole line.
    others: Mapping[str, Formula] = field(default_factory=dict)


_betaln: Formula = special.betaln
_gammaln: Formula = special.gammaln
_xlogy: Formula = special.xlogy
_xlog1py: Formula = special.xlog1py


def _student(x: Tracer, df: Tracer) -> Tracer:
    is_large, is_normal = df / 2 > LARGE_HALF_FREEDOM, tnp.isinf(df)
    half = df / 2
    exact = _gammaln(half + 0.5) - _gammaln(half) - 0.5 * tnp.log(half)
    inverse = 1 / half
    series = inverse * tnp.polyval(np.array([17 / 14336, -1 / 640, 1 / 192, -1 / 8]), inverse * inverse)
    tail = tnp.where(is_normal, x * x / 2, (df + 1) / 2 * tnp.log1p(x * x / df))
    return tnp.where(is_large, series, exact) - LOG_ROOT_TWO_PI - tail


def _cauchy(x: Tracer) -> Tracer:
    size = abs(x)
    spread = tnp.where(size < 1, tnp.log1p(size**2), 2 * tnp.log(size) + tnp.log1p((1 / size) ** 2))
    return -math.log(math.pi) - spread


def _gamma(x: Tracer, a: Tracer) -> Tracer:
    return _xlogy(a - 1.0, x) - x - _gammaln(a)


def _beta(x: Tracer, a: Tracer, b: Tracer) -> Tracer:
    return _xlog1py(b - 1.0, -x) + _xlogy(a - 1.0, x) - _betaln(a, b)


def _binomial(k: Tracer, n: Tracer | int, p: Tracer) -> Tracer:
    ways = _gammaln(n + 1) - (_gammaln(k + 1) + _gammaln(n - k + 1))
    return ways + _xlogy(k, p) + _xlog1py(n - k, -p)


def _negative_binomial(k: Tracer, n: Tracer, p: Tracer) -> Tracer:
    ways = _gammaln(n + k) - _gammaln(k + 1) - _gammaln(n)
    return ways + n * tnp.log(p) + _xlog1py(k, -p)


def _from_zero(x: Tracer, *shapes: Tracer) -> Tracer:
    return x >= 0


def _above_zero(x: Tracer, *shapes: Tracer) -> Tracer:
    return (x > 0) & (x < math.inf)


def _zero_to_one(x: Tracer, *shapes: Tracer) -> Tracer:
    return (x >= 0) & (x <= 1)


FAMILIES = {
    "norm": Family(
        (),
        lambda x: -(x**2) / 2.0 - LOG_ROOT_TWO_PI,
        density=lambda x: tnp.exp(-(x**2) / 2.0) / math.sqrt(2 * math.pi),
        others={
            "cdf": special.ndtr,
            "sf": lambda x: special.ndtr(-x),
            "logcdf": special.log_ndtr,
            "logsf": lambda x: special.log_ndtr(-x),
        },
    ),
    "logistic": Family(
        (),
        lambda x: -abs(x) - 2 * tnp.log1p(tnp.exp(-abs(x))),
        others={
            "cdf": special.expit,
            "sf": lambda x: special.expit(-x),
            "logcdf": special.log_expit,
            "logsf": lambda x: special.log_expit(-x),
        },
    ),
    "t": Family(("df",), _student),
    "cauchy": Family((), _cauchy, density=lambda x: 1 / math.pi / (1 + x * x)),
    # SciPy takes the logarithm of the density, so the far tails are minus infinity.
    "laplace": Family((), lambda x: tnp.log(0.5 * tnp.exp(-abs(x)))),
    "gumbel_r": Family((), lambda x: -x - tnp.exp(-x)),
    "uniform": Family((), lambda x: tnp.zeros_like(x), _zero_to_one),
    "beta": Family(("a", "b"), _beta, _zero_to_one, cancels_with=(1, 2)),
    "expon": Family((), operator.neg, _from_zero),
    "halfnorm": Family((), lambda x: 0.5 * math.log(2 / math.pi) - x * x / 2, _from_zero),
    "gamma": Family(("a",), _gamma, _from_zero, cancels_with=(1,)),
    "chi2": Family(("df",), lambda x, df: _gamma(x / 2, df / 2) - math.log(2), _from_zero, cancels_with=(1,)),
    "weibull_min": Family(
        ("c",),
        lambda x, c: tnp.log(c) + _xlogy(c - 1, x) - x**c,
        _from_zero,
        density=lambda x, c: c * x ** (c - 1) * tnp.exp(-(x**c)),
    ),
    "invgamma": Family(
        ("a",), lambda x, a: -(a + 1) * tnp.log(x) - _gammaln(a) - 1 / x, _above_zero, cancels_with=(1,)
    ),
    "lognorm": Family(
        ("s",), lambda x, s: -(tnp.log(x) ** 2) / (2 * s**2) - tnp.log(s * x) - LOG_ROOT_TWO_PI, _above_zero
    ),
    "poisson": Family(
        ("mu",),
        lambda k, mu: _xlogy(k, mu) - _gammaln(k + 1) - mu,
        _from_zero,
        lambda mu: mu >= 0,
        is_discrete=True,
        cancels_with=(1,),
    ),
    "bernoulli": Family(
        ("p",),
        lambda k, p: _binomial(k, 1, p),
        _zero_to_one,
        _zero_to_one,
        is_discrete=True,
        density=lambda k, p: tnp.where(k == 1, p, 1 - p),
    ),
    "binom": Family(
        ("n", "p"),
        _binomial,
        lambda k, n, p: (k >= 0) & (k <= n),
        lambda n, p: (n >= 0) & (tnp.floor(n) == n) & _zero_to_one(p),
        is_discrete=True,
        cancels_with=(1,),
    ),
    "nbinom": Family(
        ("n", "p"),
        _negative_binomial,
        _from_zero,
        lambda n, p: (n > 0) & (p > 0) & (p <= 1),
        is_discrete=True,
        cancels_with=(0, 1),
    ),
    "geom": Family(
        ("p",),
        lambda k, p: _xlog1py(k - 1, -p) + tnp.log(p),
        lambda k, p: k >= 1,
        lambda p: (p > 0) & (p <= 1),
        is_discrete=True,
        density=lambda k, p: (1 - p) ** (k - 1) * p,
    ),
}
