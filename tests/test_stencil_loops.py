"""Stencils in time loops, whose grids change places and whose steps run a strip at a time."""

import copy
import sys
from pathlib import Path

import numpy as np
import pytest
from like_python import loops_in
from numpy.testing import assert_allclose, assert_array_equal
from random_loops import defined

import fusejit
from fusejit.lru import RecentlyUsed
from fusejit.nests import time_blocks

sys.path.insert(0, str(Path(__file__).parents[1] / "kernels"))
import stencils


@pytest.fixture(autouse=True)
def narrow_strips(monkeypatch):
    monkeypatch.setattr(time_blocks, "SMALLEST_GRID_BYTES", 0)
    monkeypatch.setattr(time_blocks, "STRIP_BYTES", 4096)
    monkeypatch.setattr("fusejit.backends.cpu.loop_text.THREADED_WORK", 2000)
    monkeypatch.setattr("fusejit.plans.steps._programs", RecentlyUsed(8))


def is_blocked_and_exact(function, grids, steps):
    compiled = fusejit.jit(function, strict=True)
    for count in steps:
        ours, theirs = copy.deepcopy(grids), copy.deepcopy(grids)
        assert_array_equal(compiled(*ours, count), function(*theirs, count))
        for pair in zip(ours, theirs, strict=True):
            assert_array_equal(*pair)
    (loop,) = loops_in(compiled, *grids, steps[0])
    return "each strip" in loop.schedule


@pytest.mark.parametrize("name", stencils.STENCILS)
def test_the_benchmarks_stencils_are_blocked_and_exact(name, rng):
    function, _, arrays, dimensions = stencils.STENCILS[name]
    grids = [
        rng.random((3001, 7, 5)[:1] if dimensions == 1 else (211, 9, 6)[:dimensions]) for _ in range(arrays)
    ]

    assert is_blocked_and_exact(function, grids, [67, 64, 101])


def lopsided(u, steps):
    for _ in range(steps):
        u[3:-1, :-2] = 0.5 * u[:-4, 2:] + 0.4 * u[4:, 1:-1]
    return u


def driven(u, steps):
    time = 0.0
    for k in range(steps):
        time += 0.25
        u[0] = time * time
        u[1:-1] += 0.1 * (u[2:] - u[:-2]) + 0.01 * k - time / 100
        u[-1] = u[-2]
        u[70, 3] = 0.5 * u[71, 2]
    return u + time


def three_levels(u, steps):
    before, spare = u.copy(), np.zeros_like(u)
    for _ in range(steps):
        spare[1:-1] = 0.4 * (u[2:] + u[:-2]) - 0.1 * before[1:-1]
        before, u, spare = u, spare, before
    return u - before


def with_a_flux(u, steps):
    for _ in range(steps):
        flux = np.sqrt(1 + (u[1:] - u[:-1]) ** 2)
        u[1:-1] += 0.1 * (flux[1:] - flux[:-1])
    return u


def red_and_black(u, steps):
    for _ in range(steps):
        u[1:-1:2] = 0.5 * (u[:-2:2] + u[2::2])
        u[2:-1:2] = 0.5 * (u[1:-2:2] + u[3::2])
    return u


def periodic(u, steps):
    for _ in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2])
        u[0], u[-1] = u[-2], u[1]
    return u


def mirrored(u, steps):
    for _ in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:1:-1])
    return u


def probed(u, steps):
    level = 0.0
    for _ in range(steps):
        u[1:-1] = 0.5 * (u[2:] + u[:-2]) - 0.01 * level
        level = u[100, 1]
    return u


def in_order(u, steps):
    for _ in range(steps):
        for i in range(1, len(u) - 1):
            u[i] = 0.5 * (u[i - 1] + u[i + 1])
    return u


def keeps_the_old_grid(u, steps):
    old = u.copy()
    for _ in range(steps):
        old = u.copy()
        u[1:-1, 1:] = 0.5 * (old[2:, 1:] + old[:-2, :-1])
    return u - old


@pytest.mark.parametrize("function", [lopsided, driven, three_levels, with_a_flux, red_and_black])
def test_steps_that_stay_near_their_rows_are_blocked(function, rng):
    assert is_blocked_and_exact(function, [rng.random((311, 6))], [67, 100])


@pytest.mark.parametrize("function", [periodic, mirrored, probed, in_order])
def test_steps_that_reach_far_are_not(function, rng):
    assert not is_blocked_and_exact(function, [rng.random((311, 6))], [67, 100])


@pytest.mark.parametrize("layout", [np.asfortranarray, lambda u: u.astype("f4"), lambda u: u[::-1, ::2]])
@pytest.mark.parametrize("function", [stencils.jacobi_2d, stencils.advection_2d, keeps_the_old_grid])
def test_any_layout_gives_numpys_bits(function, layout, rng):
    is_blocked_and_exact(function, [layout(rng.random((150, 14)))], [67, 100])


def test_the_gradient_of_a_blocked_stencil_is_its_adjoint(rng):
    u, weights = rng.random((2, 211, 9))

    gradient = fusejit.grad(lambda u: np.sum(stencils.jacobi_2d(u.copy(), 70) * weights))(u)

    assert_allclose(np.sum(gradient * u), np.sum(stencils.jacobi_2d(u.copy(), 70) * weights), rtol=1e-12)


def random_stencil(rng):
    def box(size):
        starts = [rng.integers(extent - n + 1) for extent, n in zip((311, 20), size, strict=True)]
        return ", ".join(f"{start}:{start + n}" for start, n in zip(starts, size, strict=True))

    lines = []
    for _ in range(rng.integers(1, 5)):
        (a, b, c), size = rng.choice(list("uv"), 3), (311 - rng.integers(3), 20 - rng.integers(3))
        row = rng.choice([0, 1, 77, 155, -2, -1])
        kinds = [
            f"{a}[{box(size)}] = 0.6 * {b}[{box(size)}] - 0.3 * {c}[{box(size)}] + 0.01 * k",
            f"{a}[{row}] = 0.9 * {b}[{row + (1 if row >= 0 else -1)}]",
            f"{a}[:, 0] = {b}[:, 2]",
            "u, v = v, u",
        ]
        lines.append(kinds[rng.choice(4, p=[0.5, 0.2, 0.15, 0.15]) if lines else 0])
    body = "".join(f"        {line}\n" for line in rng.permutation(lines))
    text = f"def program(u, v, steps):\n    for k in range(steps):\n{body}    return u - v\n"
    return defined(text, f"stencil {rng.integers(1 << 30)}")


@pytest.mark.parametrize("seed", [0, *[pytest.param(k, marks=pytest.mark.slow) for k in (1, 2, 3)]])
def test_random_stencils_are_exact(seed):
    rng = np.random.default_rng(seed)

    blocked = [
        is_blocked_and_exact(random_stencil(rng), [*rng.random((2, 311, 20))], [67]) for _ in range(10)
    ]

    assert sum(blocked) >= 5
