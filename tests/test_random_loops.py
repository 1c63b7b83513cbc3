"""Random programs with loops against plain Python, with every loop rolled however short it is."""

import copy

import numpy as np
import pytest
import random_lists
from like_python import complex_step, like_python
from random_loops import SIZE, arguments, defined, source

import fusejit
from fusejit.capture.loops.driver import Limits


@pytest.fixture(autouse=True)
def rolling_all(monkeypatch):
    for limit in ("steps", "operations"):
        monkeypatch.setattr(Limits, limit, 0)


def seeds(quick, in_all):
    return [*range(quick), *[pytest.param(seed, marks=pytest.mark.slow) for seed in range(quick, in_all)]]


@pytest.mark.parametrize("seed", seeds(12, 60))
def test_values_types_errors_and_writes(seed):
    like_python(defined(source(seed), f"loops {seed}"), arguments(seed), arguments(seed + 1), rounds=2)


@pytest.mark.parametrize("seed", seeds(8, 40))
def test_lists(seed):
    given = [[x, s, n] for x, _, _, s, _ in map(arguments, (seed, seed + 1)) for n in [seed % 5 + 1]]
    like_python(defined(random_lists.source(seed), f"lists {seed}"), *given, rounds=2)


def loss_of(program):
    def loss(*given):
        number, vector, log = program(*given)
        return number + np.cos(np.arange(SIZE)) @ vector + sum(log) + np.sum(given[0] ** 2) + given[1][2, 3]

    return loss


@pytest.mark.parametrize("seed", seeds(6, 40))
def test_gradients_and_tangents(seed):
    loss, given = loss_of(defined(source(seed, smooth=True), f"smooth loops {seed}")), arguments(seed)
    direction = np.random.default_rng(seed).normal(size=SIZE)
    wanted = complex_step(loss, given, 0, direction)

    gradient = fusejit.grad(loss)(*copy.deepcopy(given))
    _, tangent = fusejit.jvp(lambda x: loss(x * 1, given[1].copy(), *given[2:]), (given[0],), (direction,))

    np.testing.assert_allclose([gradient @ direction, tangent], wanted, rtol=1e-7, atol=1e-9)
