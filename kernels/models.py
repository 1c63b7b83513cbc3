"""Whole models, in which matrix products and elementwise work alternate. They have the gallery's form.

Their sizes are fixed, so a maker ignores its argument.
"""

import gallery
from gallery import F32, F64


def _softmax(xp, x):
    e = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return e / xp.sum(e, axis=-1, keepdims=True)


def _makers(draws):
    normal = (draws or gallery.Draws()).normal
    return lambda dtype, *shapes: lambda n: [normal(shape, dtype) / shape[0] ** 0.25 for shape in shapes]


def workloads(xp, draws=None):
    maker = _makers(draws)

    def perceptron(x, w1, b1, w2, b2, w3):
        return _softmax(xp, xp.tanh(xp.tanh(x @ w1 + b1) @ w2 + b2) @ w3)

    def attention(q, k, v):
        return _softmax(xp, q @ xp.swapaxes(k, -1, -2) / 8) @ v

    def logistic_regression(w, x, y):
        z = x @ w
        return xp.sum(xp.log1p(xp.exp(-xp.abs(z))) + z * (xp.where(z > 0, 1.0, 0.0) - y))

    def full_mixture(x, means, factors):
        z = (x - means[:, None]) @ factors
        return xp.sum(xp.log(xp.sum(xp.exp(-0.5 * xp.sum(z * z, axis=-1)), axis=0)))

    def kernel_regression(a, b, weights):
        squares = xp.sum(a * a, axis=1)[:, None] + xp.sum(b * b, axis=1) - 2 * a @ b.T
        return xp.exp(-squares) @ weights

    def convolution(images, w):
        taps = [images[:, i : i + 30, j : j + 30] @ w[i, j] for i in range(3) for j in range(3)]
        return xp.tanh(sum(taps))

    def layers(batch, first, hidden, last):
        return maker(
            F32, (batch, first), (first, hidden), (hidden,), (hidden, hidden), (hidden,), (hidden, last)
        )

    return {
        "small_perceptron": (perceptron, layers(32, 16, 32, 4), (1, 2, 3, 4, 5)),
        "perceptron": (perceptron, layers(512, 256, 256, 10), (1, 2, 3, 4, 5)),
        "attention": (attention, maker(F32, *[(16, 512, 64)] * 3), (0, 1, 2)),
        "logistic_regression": (logistic_regression, maker(F64, (50,), (200_000, 50), (200_000,)), (0,)),
        "full_mixture": (full_mixture, maker(F64, (20_000, 10), (25, 10), (25, 10, 10)), (1, 2)),
        "kernel_regression": (kernel_regression, maker(F64, (2000, 16), (2000, 16), (2000,)), (0, 2)),
        "convolution": (convolution, maker(F32, (64, 32, 32, 16), (3, 3, 16, 32)), (0, 1)),
    }


def other_workloads(xp, draws=None):
    """More of the same kinds, with sizes that divide badly."""
    maker = _makers(draws)

    def gated_layer(x, gate, up, down):
        g = x @ gate
        return x + (g / (1 + xp.exp(-g)) * (x @ up)) @ down

    def factorisation(u, v, ratings):
        errors = xp.where(ratings > 0, u @ v.T - ratings, 0.0)
        return xp.sum(errors * errors) + 0.1 * (xp.sum(u * u) + xp.sum(v * v))

    def clustering(centres, x):
        squares = xp.sum(x * x, axis=1)[:, None] - 2 * (x @ centres.T) + xp.sum(centres * centres, axis=1)
        return xp.sum(_softmax(xp, -squares) * squares)

    def poisson_regression(w, x, counts):
        z = x @ w
        return xp.mean(xp.exp(z) - counts * z)

    def rectified_classifier(w1, w2, x, targets):
        hidden = x @ w1
        return -xp.mean(targets * xp.log(_softmax(xp, xp.where(hidden > 0, hidden, 0.0) @ w2)))

    return {
        "gated_layer": (gated_layer, maker(F32, (3001, 96), (96, 250), (96, 250), (250, 96)), (1, 2, 3)),
        "factorisation": (factorisation, maker(F32, (2500, 20), (1700, 20), (2500, 1700)), (0, 1)),
        "clustering": (clustering, maker(F64, (30, 24), (50_021, 24)), (0,)),
        "poisson_regression": (poisson_regression, maker(F64, (120, 6), (40_000, 120), (40_000, 6)), (0,)),
        "rectified_classifier": (
            rectified_classifier,
            maker(F32, (784, 100), (100, 10), (2000, 784), (2000, 10)),
            (0, 1),
        ),
    }
