"""The benchmark's functions, written once over a namespace `xp` (numpy, cupy, jax.numpy or torch).

An argument maker takes the element count: 2**8 (tiny), 2**16 (mid) or 2**22 (large).
A gradient row differentiates sum(f(*args) * weight), with a random weight as one more argument.
"""

import math

import numpy as np

F32, F64 = np.float32, np.float64


class Draws:
    """Random arguments on the host. A GPU benchmark passes its own, to make them on the device."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def normal(self, shape, dtype):
        return self.rng.standard_normal(shape).astype(dtype)

    def between(self, low, high, shape, dtype):
        return self.rng.uniform(low, high, shape).astype(dtype)


def rows(n):
    """The shape of a matrix of `n` elements: square, until its rows are 1,024 long."""
    length = min(1024, math.isqrt(n))
    return n // length, length


def weighted_sum(xp, function):
    """The loss that a gradient row differentiates. The weight is its last argument."""

    def loss(*args):
        return xp.sum(function(*args[:-1]) * args[-1])

    return loss


def workloads(xp, erf, draws=None):
    """name -> (function, argument maker, argnums to differentiate or None)."""
    draws = draws or Draws()
    normal, between = draws.normal, draws.between
    sigmoid = lambda v: 1 / (1 + xp.exp(-v))

    def triad(a, b, c):
        return 2 * a + 3 * b * c

    def gelu(x):
        return 0.5 * x * (1 + xp.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))

    def black_scholes(s, k, t):
        cdf = lambda d: 0.5 * (1 + erf(d * 0.7071067811865476))
        d1 = (xp.log(s / k) + 0.065 * t) / (0.3 * xp.sqrt(t))
        return s * cdf(d1) - k * xp.exp(-0.02 * t) * cdf(d1 - 0.3 * xp.sqrt(t))

    def haversine(lat, lon):
        a = xp.sin((lat - 0.7) / 2) ** 2 + 0.7648 * xp.cos(lat) * xp.sin((lon + 1.2) / 2) ** 2
        return 12742 * xp.arcsin(xp.sqrt(a))

    def adam(p, g, m, v):
        m = 0.9 * m + 0.1 * g
        v = 0.999 * v + 0.001 * g * g
        return p - 1e-3 * m / (xp.sqrt(v) + 1e-8), m, v

    def lstm_cell(gates, c):
        h = c.shape[1]
        i, f, g, o = (gates[:, k * h : (k + 1) * h] for k in range(4))
        return sigmoid(o) * xp.tanh(sigmoid(f) * c + sigmoid(i) * xp.tanh(g))

    def softmax(x):
        e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
        return e / xp.sum(e, axis=-1, keepdims=True)

    def layernorm(x, w, b):
        d = x - xp.mean(x, axis=-1, keepdims=True)
        return d / xp.sqrt(xp.mean(d * d, axis=-1, keepdims=True) + 1e-5) * w + b

    def logistic_nll(z, y):
        return xp.sum(xp.log1p(xp.exp(z)) - y * z)

    def pair_energy(p):
        d = p[:, None, :] - p[None, :, :]
        r6 = (xp.sum(d * d, axis=-1) + 0.5) ** -3
        return xp.sum(r6 * r6 - r6)

    def total_variation(u):
        dx, dy = u[1:, :-1] - u[:-1, :-1], u[:-1, 1:] - u[:-1, :-1]
        return xp.sum(xp.sqrt(dx * dx + dy * dy + 1e-4))

    return {
        "triad": (triad, lambda n: [normal(n, F64) for _ in "abc"], None),
        "gelu": (gelu, lambda n: [normal(n, F32)], (0,)),
        "black_scholes": (
            black_scholes,
            lambda n: [between(10, 50, n, F64), between(10, 50, n, F64), between(1, 2, n, F64)],
            (0, 1, 2),
        ),
        "haversine": (haversine, lambda n: [between(-1.5, 1.5, n, F64), between(-3, 3, n, F64)], None),
        "adam": (adam, lambda n: [between(0.1, 1, n, F32) for _ in "pgmv"], None),
        "lstm_cell": (
            lstm_cell,
            lambda n: [normal(rows(n), F32), normal((rows(n)[0], rows(n)[1] // 4), F32)],
            (0, 1),
        ),
        "softmax": (softmax, lambda n: [normal(rows(n), F32)], (0,)),
        "layernorm": (
            layernorm,
            lambda n: [normal(rows(n), F32), normal(rows(n)[1], F32), normal(rows(n)[1], F32)],
            (0, 1, 2),
        ),
        "logistic_nll": (logistic_nll, lambda n: [normal(n, F64), between(0, 1, n, F64)], (0,)),
        "pair_energy": (pair_energy, lambda n: [between(0, 9, (math.isqrt(n), 3), F64)], (0,)),
        "total_variation": (total_variation, lambda n: [normal(rows(n), F32)], (0,)),
    }


def other_workloads(xp, draws=None):
    """As `workloads`, with awkward shapes: odd sizes, short rows, columns, transposes, real powers."""
    draws = draws or Draws()
    normal, between = draws.normal, draws.between
    odd = lambda n: (rows(n)[0] - 1, rows(n)[1] - 3)
    square = lambda n: (math.isqrt(n), math.isqrt(n))

    def swish(x):
        return x / (1 + xp.exp(-x))

    def log_softmax(x):
        shifted = x - xp.amax(x, axis=-1, keepdims=True)
        return shifted - xp.log(xp.sum(xp.exp(shifted), axis=-1, keepdims=True))

    def unit_vectors(v):
        return v / xp.sqrt(xp.sum(v * v, axis=-1, keepdims=True) + 1e-6)

    def standardise_columns(x):
        d = x - xp.mean(x, axis=0, keepdims=True)
        return d / xp.sqrt(xp.mean(d * d, axis=0, keepdims=True) + 1e-5)

    def column_norms(x):
        return xp.sqrt(xp.sum(x * x, axis=0))

    def transposed_product(a, b):
        return a * b.T + 0.5 * a.T

    def real_powers(x, exponent):
        return x**1.7 + (1 + x) ** exponent

    return {
        "odd_swish": (swish, lambda n: [normal(n - 5, F32)], (0,)),
        "odd_log_softmax": (log_softmax, lambda n: [normal(odd(n), F32)], (0,)),
        "unit_vectors_3": (unit_vectors, lambda n: [normal((n // 3, 3), F64)], (0,)),
        "log_softmax_13": (log_softmax, lambda n: [normal((n // 13, 13), F32)], (0,)),
        "standardise_columns": (standardise_columns, lambda n: [normal(rows(n), F32)], (0,)),
        "column_norms": (column_norms, lambda n: [normal(odd(n), F64)], None),
        "transposed_product": (transposed_product, lambda n: [normal(square(n), F32) for _ in "ab"], (0, 1)),
        "real_powers": (real_powers, lambda n: [between(0.1, 4, n, F64), between(-2, 2, n, F64)], (0, 1)),
    }
