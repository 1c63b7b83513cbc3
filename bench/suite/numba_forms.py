"""The forward rows as loops for `numba.njit`. Float32 rows wrap their literals, which would widen them."""

import math

import numpy as np
from numba import float32, prange


def triad(a, b, c):
    out = np.empty_like(a)
    for i in prange(a.size):
        out[i] = 2 * a[i] + 3 * b[i] * c[i]
    return out


def gelu(x):
    out = np.empty_like(x)
    for i in prange(x.size):
        v = x[i]
        inner = float32(0.7978845608) * (v + float32(0.044715) * v * v * v)
        out[i] = float32(0.5) * v * (float32(1) + math.tanh(inner))
    return out


def black_scholes(s, k, t):
    out = np.empty_like(s)
    for i in prange(s.size):
        spread = 0.3 * math.sqrt(t[i])
        d1 = (math.log(s[i] / k[i]) + 0.065 * t[i]) / spread
        first = 0.5 * (1 + math.erf(d1 * 0.7071067811865476))
        second = 0.5 * (1 + math.erf((d1 - spread) * 0.7071067811865476))
        out[i] = s[i] * first - k[i] * math.exp(-0.02 * t[i]) * second
    return out


def haversine(lat, lon):
    out = np.empty_like(lat)
    for i in prange(lat.size):
        a = math.sin((lat[i] - 0.7) / 2) ** 2 + 0.7648 * math.cos(lat[i]) * math.sin((lon[i] + 1.2) / 2) ** 2
        out[i] = 12742 * math.asin(math.sqrt(a))
    return out


def adam(p, g, m, v):
    new_p, new_m, new_v = np.empty_like(p), np.empty_like(p), np.empty_like(p)
    for i in prange(p.size):
        mean = float32(0.9) * m[i] + float32(0.1) * g[i]
        square = float32(0.999) * v[i] + float32(0.001) * g[i] * g[i]
        new_p[i] = p[i] - float32(1e-3) * mean / (math.sqrt(square) + float32(1e-8))
        new_m[i], new_v[i] = mean, square
    return new_p, new_m, new_v


def lstm_cell(gates, c):
    out, h, one = np.empty_like(c), c.shape[1], float32(1)
    for row in prange(c.shape[0]):
        for j in range(h):
            kept = c[row, j] / (one + math.exp(-gates[row, h + j]))
            added = math.tanh(gates[row, 2 * h + j]) / (one + math.exp(-gates[row, j]))
            out[row, j] = math.tanh(kept + added) / (one + math.exp(-gates[row, 3 * h + j]))
    return out


def softmax(x):
    out, length = np.empty_like(x), x.shape[1]
    for row in prange(x.shape[0]):
        top, total = x[row, 0], float32(0)
        for j in range(length):
            top = max(top, x[row, j])
        for j in range(length):
            out[row, j] = math.exp(x[row, j] - top)
            total += out[row, j]
        for j in range(length):
            out[row, j] /= total
    return out


def layernorm(x, w, b):
    out, length = np.empty_like(x), x.shape[1]
    for row in prange(x.shape[0]):
        total, squares = float32(0), float32(0)
        for j in range(length):
            total += x[row, j]
        mean = total / float32(length)
        for j in range(length):
            squares += (x[row, j] - mean) * (x[row, j] - mean)
        scale = float32(1) / math.sqrt(squares / float32(length) + float32(1e-5))
        for j in range(length):
            out[row, j] = (x[row, j] - mean) * scale * w[j] + b[j]
    return out


def logistic_nll(z, y):
    total = 0.0
    for i in prange(z.size):
        total += math.log1p(math.exp(z[i])) - y[i] * z[i]
    return total


def pair_energy(p):
    x, y, z = p[:, 0].copy(), p[:, 1].copy(), p[:, 2].copy()
    total = 0.0
    for i in prange(x.size):
        row_total = 0.0
        for j in range(x.size):
            r2 = (x[i] - x[j]) ** 2 + (y[i] - y[j]) ** 2 + (z[i] - z[j]) ** 2 + 0.5
            r6 = 1 / (r2 * r2 * r2)
            row_total += r6 * r6 - r6
        total += row_total
    return total


def total_variation(u):
    total = 0.0
    for i in prange(u.shape[0] - 1):
        here, below, right, row_total = u[i, :-1], u[i + 1, :-1], u[i, 1:], float32(0)
        for j in range(here.size):
            dx, dy = below[j] - here[j], right[j] - here[j]
            row_total += math.sqrt(dx * dx + dy * dy + float32(1e-4))
        total += row_total
    return float32(total)
