"""Inputs, true values and errors in ulp for the approximated functions."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import mpmath as mp
import numpy as np
from lane_kernels import run_lanes
from scipy import special

from fusejit.lanes import apply_function

BOUND = 4


def any_floats(rng, dtype, count):
    """Every exponent equally often, subnormals included."""
    values = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    return np.where(np.isfinite(values), values, 1)


def spread(*intervals):
    """One operand: uniform in each interval, clustered at its ends, and over the whole range."""

    def draw(rng, dtype, count):
        parts = [any_floats(rng, dtype, count)]
        for low, high in intervals:
            hair = (high - low) * 2.0 ** rng.uniform(-np.finfo(dtype).nmant - 8, 0, count // 4)
            parts += [rng.uniform(low, high, count), low + hair, high - hair]
        return [np.concatenate(parts).astype(dtype)]

    return draw


def pairs(first, second):
    def draw(rng, dtype, count):
        (a,), (b,) = first(rng, dtype, count), second(rng, dtype, count)
        return [np.concatenate([a, a]), np.concatenate([np.resize(b, len(a)), rng.choice(b, len(a))])]

    return draw


def angles(rng, dtype, count):
    (x,) = spread((0, 1), (-8, 8), (-2e5, 2e5), (-1e12, 1e12))(rng, dtype, count)
    quarter_turns = np.rint(2.0 ** rng.uniform(0, 42, count)) * np.arccos(np.longdouble(0))
    return [np.concatenate([x, quarter_turns.astype(dtype)])]


def powers(rng, dtype, count):
    """Bases of every kind, with exponents that spread the results over the whole range."""
    (x,) = spread((0.5, 1), (1, 2), (-20, 20))(rng, dtype, count)
    info = np.finfo(dtype)
    y = rng.uniform(info.minexp - info.nmant - 2, info.maxexp + 2, len(x)) / np.log2(abs(x))
    y = np.concatenate([y, rng.uniform(-5, 5, len(x))])
    x = np.concatenate([x, x])
    return [x, np.where(x < 0, np.rint(y), y).astype(dtype)]


def orders_and_points(rng, dtype, count):
    (x,) = spread((0, 12), (-6, 0))(rng, dtype, count // 4)
    x = x[(x > -100) & (abs(x) > 1e-3) & (x < 1e20)]
    return [rng.choice([1, 2, 3, 4, 7, 20], len(x)).astype(dtype), x]


def normal_tail(x):
    return mp.erfc(x / mp.sqrt(2)) / 2 if abs(x) < 1e8 else mp.npdf(x) / x + (x < 0)


def larger_operand(a, b):
    return abs(np.maximum(a, b))


def reflection_terms(x):
    return np.where(x < 0, np.maximum(1, abs(special.gammaln(1 - x))), x < 3)


@dataclass
class Case:
    """`exact` is over mpmath numbers; without it the NumPy ufunc is run in a wider type.

    Near a root, the error is counted in ulps of `floor(*operands)` where that exceeds the result.
    """

    draw: Callable
    exact: Callable | None = None
    floor: Callable | None = None


EXPONENTS = spread((-1, 0), (0, 1), (-20, 20), (-105, 90), (-750, 712))
POSITIVES = spread((0.5, 1), (1, 2), (0, 100))
UNIT = spread((-1, 0), (0, 0.5), (0.5, 1))
MODERATE = spread((0, 0.5), (-2, 2), (-30, 30))
TAILS = spread((0, 1), (-7, 7), (-15, 15), (-40, 40))
GAMMAS = spread((0, 1), (1, 2), (2, 10), (8, 200), (-1, 0), (-20, -1))

CASES = {
    **dict.fromkeys(["exp", "expm1", "sinh", "cosh"], Case(EXPONENTS)),
    "exp2": Case(spread((-1, 1), (-152, 130), (-1080, 1030))),
    **dict.fromkeys(["log", "log2", "log10", "cbrt", "arccosh"], Case(POSITIVES)),
    "log1p": Case(spread((-1, 0), (0, 1), (0, 100))),
    **dict.fromkeys(["tanh", "arctan", "arcsinh"], Case(MODERATE)),
    **dict.fromkeys(["sin", "cos", "tan"], Case(angles)),
    **dict.fromkeys(["arcsin", "arccos", "arctanh"], Case(UNIT)),
    **dict.fromkeys(["arctan2", "hypot"], Case(pairs(MODERATE, MODERATE))),
    **dict.fromkeys(["logaddexp", "logaddexp2"], Case(pairs(MODERATE, MODERATE), floor=larger_operand)),
    "power": Case(powers),
    "erf": Case(spread((0, 0.5), (-2, 2), (-7, 7)), mp.erf),
    "erfc": Case(TAILS, lambda x: 2 * normal_tail(x * mp.sqrt(2))),
    "ndtr": Case(TAILS, lambda x: normal_tail(-x)),
    "log_ndtr": Case(TAILS, lambda x: mp.log1p(-normal_tail(x)) if x > 0 else mp.log(normal_tail(-x))),
    "expit": Case(EXPONENTS, lambda x: 1 / (1 + mp.exp(-x))),
    "log_expit": Case(EXPONENTS, lambda x: -mp.log1p(mp.exp(-x))),
    "logit": Case(spread((0, 0.5), (0.5, 1)), lambda x: mp.log(x / (1 - x))),
    "entr": Case(POSITIVES, lambda x: -x * mp.log(x)),
    "xlogy": Case(pairs(MODERATE, POSITIVES), lambda x, y: x * mp.log(y)),
    "xlog1py": Case(pairs(MODERATE, MODERATE), lambda x, y: x * mp.log1p(y)),
    "gammaln": Case(GAMMAS, lambda x: mp.loggamma(x).real, reflection_terms),
    "psi": Case(GAMMAS, mp.digamma, lambda x: np.where(x < 0, np.log(3 - x), x < 3)),
    "polygamma": Case(
        orders_and_points,
        lambda n, x: mp.psi(int(n), x),
        lambda n, x: np.where(x < 0, abs(special.polygamma(n, 0.5)), 0),
    ),
}


def library_function(name):
    return getattr(np if CASES[name].exact is None else special, name)


def true_values(name, operands):
    """As long doubles, which have eleven more bits than float64 on x86."""
    exact = CASES[name].exact
    if exact is None:
        return library_function(name)(*(operand.astype(np.longdouble) for operand in operands))
    values = library_function(name)(*(operand.astype(np.float64) for operand in operands))
    values = values.astype(np.longdouble)
    if operands[0].dtype == np.float64:
        # SciPy marks the poles and the domain, but its gammaln overflows by mistake on subnormals.
        subnormal = (operands[0] != 0) & (abs(operands[0]) < np.finfo(np.float64).tiny)
        with mp.workprec(140):
            for i in np.flatnonzero(np.isfinite(values) | (subnormal & (name == "gammaln"))):
                mantissa, exponent = mp.frexp(exact(*(mp.mpf(float(operand[i])) for operand in operands)))
                wide = np.longdouble(float(mantissa)) + float(mantissa - float(mantissa))
                values[i] = np.ldexp(wide, max(-20000, exponent))
    return values


def ulp_errors(actual, truth, floor=0):
    info = np.finfo(actual.dtype)
    size = np.clip(np.maximum(abs(truth), floor), info.tiny, info.max)
    ulp = np.ldexp(np.longdouble(1), np.frexp(size)[1] - info.nmant - 1)
    # Infinity counts as the float after the largest, and stands for everything beyond.
    beyond = np.longdouble(2) ** info.maxexp
    errors = (
        abs(np.clip(actual.astype(np.longdouble), -beyond, beyond) - np.clip(truth, -beyond, beyond)) / ulp
    )
    return np.where(np.isnan(actual) & np.isnan(truth), 0, np.where(np.isnan(errors), np.inf, errors))


@functools.lru_cache(maxsize=1)
def sample(name, dtype, count):
    case = CASES[name]
    if case.exact is not None and dtype == np.float64:
        count //= 100  # mpmath is that much slower.
    operands = case.draw(np.random.default_rng(0), dtype, count)
    floor = case.floor(*(operand.astype(np.float64) for operand in operands)) if case.floor else 0
    return operands, true_values(name, operands), floor


def worst_error(name, dtype, target, count, fastmath=False):
    """The largest error over about `count` points for each interval, and the operands that gave it."""
    with np.errstate(all="ignore"):
        operands, truth, floor = sample(name, dtype, count)
        (actual,) = run_lanes(lambda *lanes: [apply_function(name, lanes)], operands, target, None, fastmath)
        errors = ulp_errors(actual, truth, floor)
    worst = errors.argmax()
    return float(errors[worst]), [operand[worst] for operand in operands]
