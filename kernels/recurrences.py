"""Losses that run through a long recurrence.

Each is made from an array namespace and a scan, so the same code runs as `(numpy, fusejit.scan)` and as
`(jax.numpy, jax.lax.scan)`. The first argument of a loss is the one to differentiate.
"""

import math

import numpy as np

TIME_STEP = 0.02


def garch_likelihood(xp, scan):
    def negative_log_likelihood(parameters, returns):
        """GARCH(1, 1): each day's variance follows from the day before's variance and return."""
        omega, alpha, beta = parameters[0], parameters[1], parameters[2]

        def step(variance, observed):
            return omega + alpha * observed**2 + beta * variance, variance

        _, variances = scan(step, xp.mean(returns**2), returns)
        return 0.5 * xp.sum(math.log(2 * math.pi) + xp.log(variances) + returns**2 / variances)

    return negative_log_likelihood


def garch_inputs(steps=100_000, seed=0):
    """A first guess, and returns drawn from the model with `(0.05, 0.08, 0.9)`."""
    returns = np.random.default_rng(seed).standard_normal(steps)
    variance = 2.5
    for t in range(steps):
        returns[t] *= math.sqrt(variance)
        variance = 0.05 + 0.08 * returns[t] ** 2 + 0.9 * variance
    return np.array([0.1, 0.1, 0.8]), returns


def rk4_step(slope, state):
    k1 = slope(state)
    k2 = slope(state + TIME_STEP / 2 * k1)
    k3 = slope(state + TIME_STEP / 2 * k2)
    k4 = slope(state + TIME_STEP * k3)
    return state + TIME_STEP / 6 * (k1 + 2 * k2 + 2 * k3 + k4)


def predators_and_prey(xp, rates):
    """Lotka and Volterra's equations for a batch: `rates` is `(4, batch)`, a state `(2, batch)`."""

    def slope(state):
        prey, predators = state[0], state[1]
        return xp.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])

    return slope


def rk4_fit(xp, scan):
    def squared_error(rates, start, observed_prey):
        """How far each system's prey, integrated from `start`, strays from a `(steps, batch)` record."""
        slope = predators_and_prey(xp, rates)

        def step(carry, observed):
            state, error = carry
            state = rk4_step(slope, state)
            return (state, error + (state[0] - observed) ** 2), None

        (_, error), _ = scan(step, (start, xp.zeros_like(start[0])), observed_prey)
        return xp.sum(error) / observed_prey.size

    return squared_error


def rk4_inputs(steps=500, batch=1024, seed=0):
    """Rates that are about a tenth off, initial states, and noisy records made with the true rates."""
    rng = np.random.default_rng(seed)
    rates, start = rng.uniform(0.5, 1.5, (4, batch)), rng.uniform(0.5, 2.0, (2, batch))
    slope, state = predators_and_prey(np, rates), start
    observed = rng.normal(0, 0.05, (steps, batch))
    for t in range(steps):
        state = rk4_step(slope, state)
        observed[t] += state[0]
    return rates * rng.uniform(0.9, 1.1, rates.shape), start, observed


RECURRENCES = {"garch": (garch_likelihood, garch_inputs), "rk4_fit": (rk4_fit, rk4_inputs)}
