"""Steps that draw from a generator, and a fit through `solve_ivp`."""

import numpy as np
from scipy.integrate import solve_ivp


def energy(x):
    return np.sum(0.25 * (x * x - 1) ** 2 + np.log1p(x * x))


def force(x):
    return -(x * (x * x - 1) + 2 * x / (1 + x * x))


def langevin(x, generator):
    return x + 0.01 * force(x) + np.sqrt(0.02) * generator.standard_normal(x.shape)


def hamiltonian(x, generator):
    q, p = x, generator.standard_normal(x.shape)
    before = energy(q) + 0.5 * p @ p
    for _ in range(10):
        p = p + 0.005 * force(q)
        q = q + 0.01 * p
        p = p + 0.005 * force(q)
    return q if np.log(generator.random()) < before - energy(q) - 0.5 * p @ p else x


def dropout_training(first, second, x, y, generator):
    inner = x @ first
    gate = 1 / (1 + np.exp(-inner))
    kept = (generator.random(inner.shape) > 0.2) / 0.8
    hidden = inner * gate * kept
    error = (hidden @ second - y) / len(x)
    back = (error @ second.T) * kept * gate * (1 + inner * (1 - gate))
    return first - 0.1 * x.T @ back, second - 0.1 * hidden.T @ error


def normal(*shape):
    return np.random.default_rng(0).normal(size=shape)


STEPS = {
    "langevin": (langevin, [normal(100_000)]),
    "hamiltonian": (hamiltonian, [normal(10_000)]),
    "dropout_training": (
        dropout_training,
        [normal(32, 256) / 6, normal(256, 10) / 16, normal(256, 32), normal(256, 10)],
    ),
}
TIMES = np.linspace(0, 10, 21)


def reaction_chain(t, amounts, rates):
    flows = rates * amounts / (1 + amounts)
    return np.roll(flows, 1) - flows


def chain_misfit(rates):
    start = np.r_[2.0, np.zeros(len(rates) - 1)]
    solution = solve_ivp(reaction_chain, (0, 10), start, t_eval=TIMES, args=(rates,), rtol=1e-6, atol=1e-9)
    return np.sum((solution.y - 0.3) ** 2)


BINS, LOW, HIGH = 64, -3.0, 3.0


def histogram_loop(x, weights):
    totals = np.zeros(BINS)
    for i in range(len(x)):
        place = int((x[i] - LOW) * (BINS / (HIGH - LOW)))
        if 0 <= place < BINS:
            totals[place] += weights[i]
    return totals


def counted(x, weights):
    return np.bincount(((x - LOW) * (BINS / (HIGH - LOW))).astype(np.int64), weights, BINS)


HISTOGRAMS = {
    "np.histogram": lambda x, weights: np.histogram(x, BINS, (LOW, HIGH), weights=weights)[0],
    "np.bincount": counted,
    "histogram_loop": histogram_loop,
}
