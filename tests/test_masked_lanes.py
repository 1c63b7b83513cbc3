"""Independent steps with loops and branches of their own, which run side by side in vector lanes."""

import math

import numpy as np
import pytest
from like_python import like_python, loops_in

import fusejit


def escape_times(points, limit):
    counts = np.zeros(len(points), np.int64)
    for i in range(len(points)):
        z, n = 0.0, 0
        while n < limit and abs(z) < 2:
            z, n = z * z + points[i], n + 1
        counts[i] = n
    return counts


def roots(points, limit):
    found = np.full(len(points), np.nan)
    for i in range(len(points)):
        if points[i] <= 0:
            continue
        guess = 1.0
        for _ in range(limit):
            better = 0.5 * (guess + points[i] / guess)
            if abs(better - guess) < 1e-9:
                found[i] = better
                break
            guess = better
    return found


def by_cases(points, limit):
    found = np.empty(len(points))
    for i in range(len(points)):
        if points[i] > 0:
            found[i] = math.log(points[i]) * limit
        else:
            found[i] = math.exp(points[i])
    return found


def halvings(points, limit):
    """It divides by zero, in one lane, if the limit is small."""
    for i in range(len(points)):
        x, n = float(points[i]), 0
        while abs(x) > 0.01:
            x, n = x / 2, n + 1
            x += 1e-9 / (n - limit)
        points[i] = n
    return points


@pytest.mark.parametrize("function", [escape_times, roots, by_cases, halvings])
def test_each_lane_does_what_python_does(function, rng):
    points = rng.uniform(-2.2, 0.7, 203)

    compiled = like_python(function, (points, 40), (points[:67], 8), (points, 3), rtol=1e-15)

    assert any(
        "the steps of line" in k.schedule and "lanes" in k.schedule for k in loops_in(compiled, points, 40)
    )


def test_the_gradient_follows_each_lanes_own_steps(rng):
    points = rng.uniform(0.5, 9, 203)

    gradient = fusejit.grad(lambda x: roots(x, 40).sum())(points)

    np.testing.assert_allclose(gradient, 0.5 / np.sqrt(points), rtol=1e-9)
