"""The forward rows for numexpr. NumPy does the reductions, which numexpr runs on one thread."""

import numexpr
import numpy as np


def evaluate(expression, **operands):
    return numexpr.evaluate(expression, local_dict=operands)


# A float literal would widen a float32 expression, so float32 constants are operands.
F32 = np.float32


def triad(a, b, c):
    return evaluate("2 * a + 3 * b * c", a=a, b=b, c=c)


def gelu(x):
    return evaluate(
        "h * x * (1 + tanh(s * (x + c * x * x * x)))", x=x, h=F32(0.5), s=F32(0.7978845608), c=F32(0.044715)
    )


def haversine(lat, lon):
    a = "sin((lat - 0.7) / 2) ** 2 + 0.7648 * cos(lat) * sin((lon + 1.2) / 2) ** 2"
    return evaluate(f"12742 * arcsin(sqrt({a}))", lat=lat, lon=lon)


def adam(p, g, m, v):
    m = evaluate("old * m + new * g", m=m, g=g, old=F32(0.9), new=F32(0.1))
    v = evaluate("old * v + new * g * g", v=v, g=g, old=F32(0.999), new=F32(0.001))
    return evaluate("p - rate * m / (sqrt(v) + eps)", p=p, m=m, v=v, rate=F32(1e-3), eps=F32(1e-8)), m, v


def lstm_cell(gates, c):
    h = c.shape[1]
    i, f, g, o = (gates[:, k * h : (k + 1) * h] for k in range(4))
    return evaluate(
        "tanh(c / (1 + exp(-f)) + tanh(g) / (1 + exp(-i))) / (1 + exp(-o))", i=i, f=f, g=g, o=o, c=c
    )


def softmax(x):
    e = evaluate("exp(x - top)", x=x, top=x.max(axis=-1, keepdims=True))
    return evaluate("e / total", e=e, total=e.sum(axis=-1, keepdims=True))


def layernorm(x, w, b):
    mean = x.mean(axis=-1, keepdims=True)
    deviation = np.sqrt(evaluate("(x - mean) ** 2", x=x, mean=mean).mean(axis=-1, keepdims=True) + 1e-5)
    return evaluate("(x - mean) / deviation * w + b", x=x, mean=mean, deviation=deviation, w=w, b=b)


def logistic_nll(z, y):
    return evaluate("log1p(exp(z)) - y * z", z=z, y=y).sum()


def pair_energy(p):
    x, y, z = p.T.copy()
    squared = "(x - u) ** 2 + (y - v) ** 2 + (z - w) ** 2"
    r6 = evaluate(f"({squared} + 0.5) ** -3", x=x, y=y, z=z, u=x[:, None], v=y[:, None], w=z[:, None])
    return evaluate("r6 * r6 - r6", r6=r6).sum()


def total_variation(u):
    slope = "sqrt((below - u) ** 2 + (right - u) ** 2 + eps)"
    return evaluate(slope, u=u[:-1, :-1], below=u[1:, :-1], right=u[:-1, 1:], eps=F32(1e-4)).sum()
