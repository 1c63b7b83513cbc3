"""Derivatives of Python's loops: every order and mode, and what they cost in memory."""

import copy
from pathlib import Path

import loop_programs
import numpy as np
import pytest
from child_process import run_script
from like_python import complex_step, loops_in

import fusejit
from fusejit.nests import checkpoints

X = np.random.default_rng(0).uniform(0.5, 1.5, 6)


def recurrence(x):
    y, total = x.copy(), 0
    for t in range(300):
        k = t % len(y)
        y[k] = 0.3 * np.sin(y[k - 1] * y[k]) + x[k]
        if y[k].real > 1.1:
            total += y[:k] @ x[:k] / 300
    return total + y.sum()


def newton_root(x):
    root, target = x[0], x @ x
    while abs((root * root - target).real) > 1e-14:
        root = (root + target / root) / 2
    return root


def diffusion(x):
    now = np.outer(np.resize(x, 20), np.resize(x[::-1], 20))
    before = now.copy()
    for _ in range(200):
        after = 0.5 * (now + before)
        after[1:-1] += 0.1 * x[0] * np.sin(now[2:] - 2 * now[1:-1] + now[:-2])
        before, now = now, after
    return (now**2).sum()


def with_a_library_call(x):
    a = np.outer(np.resize(x, 8), np.resize(x[::-1], 8)) / 10 + 2 * np.eye(8)
    v = np.resize(x, 8)
    for _ in range(150):
        v = np.linalg.solve(a + 0.1 * np.diag(v), np.cos(v))
    return v @ v


PROGRAMS = [recurrence, newton_root, diffusion, with_a_library_call]


def by_complex_steps(function, x):
    return np.array([complex_step(function, [x], 0, direction) for direction in np.eye(len(x))])


@pytest.mark.parametrize("function", PROGRAMS)
def test_both_modes(function):
    wanted, gradient = by_complex_steps(function, X), fusejit.grad(function)

    np.testing.assert_allclose(gradient(X), wanted, rtol=1e-9)
    np.testing.assert_allclose(fusejit.jvp(function, (X,), (X,))[1], wanted @ X, rtol=1e-9)
    assert loops_in(gradient, X)


@pytest.mark.parametrize("function", PROGRAMS)
def test_second_order(function):
    step = 1e-5 * np.cos(np.arange(6))
    wanted = (by_complex_steps(function, X + step) - by_complex_steps(function, X - step)) / 2
    twice_reversed = fusejit.grad(lambda x: fusejit.grad(function)(x) @ step)

    np.testing.assert_allclose(fusejit.hessian(function)(X) @ step, wanted, rtol=1e-5, atol=1e-12)
    np.testing.assert_allclose(twice_reversed(X), wanted, rtol=1e-5, atol=1e-12)


def test_third_order():
    def power(x):
        product = 1.0
        for _ in range(500):
            product = product * x
        return product

    third = fusejit.grad(fusejit.grad(fusejit.grad(power)))

    assert third(1.001) == pytest.approx(500 * 499 * 498 * 1.001**497, rel=1e-11)


@pytest.mark.parametrize("function", PROGRAMS)
def test_a_batch(function):
    batch = X * np.linspace(0.8, 1.2, 5)[:, None]
    wanted = [by_complex_steps(function, x) for x in batch]

    np.testing.assert_allclose(fusejit.vmap(function)(batch), [*map(function, batch)], rtol=1e-9)
    np.testing.assert_allclose(fusejit.vmap(fusejit.grad(function))(batch), wanted, rtol=1e-8)


def test_a_pullback_can_be_called_again():
    value, pullback = fusejit.vjp(recurrence, X)

    assert value == pytest.approx(recurrence(X))
    for scale in (1.0, -2.0):
        np.testing.assert_allclose(pullback(scale)[0], scale * by_complex_steps(recurrence, X), rtol=1e-9)


def test_a_branch_not_taken_gives_no_nan():
    def roots(x):
        total = 0.0
        for i in range(len(x)):
            unused, root = np.log(x[i]), np.sqrt(x[i])
            total += root if x[i] > 0 else 0 * i
        return total + 0 * (unused > 0)

    gradient = fusejit.grad(roots)(np.tile([4.0, 0.0, -1.0], 100))

    np.testing.assert_array_equal(gradient, np.tile([0.25, 0, 0], 100))


def test_draws_are_made_once_and_differentiated():
    def path(sigma, generator):
        level = 1.0
        for _ in range(500):
            level = level * (1 + generator.normal(0, sigma))
        return level

    ours = np.random.default_rng(0)
    theirs = copy.deepcopy(ours)
    noise = theirs.normal(size=500)

    wanted = np.prod(1 + 0.01 * noise) * np.sum(noise / (1 + 0.01 * noise))
    assert fusejit.grad(path)(0.01, ours) == pytest.approx(wanted)
    assert ours.random() == theirs.random()


@pytest.mark.parametrize("function", PROGRAMS)
def test_checkpoints_change_no_gradient(function, monkeypatch):
    def shifted(x):
        return function(x) + 1

    monkeypatch.setattr(checkpoints.Stretches, "pays", lambda self: True)
    monkeypatch.setattr(checkpoints, "STRETCH_BYTES", 0)

    np.testing.assert_allclose(
        fusejit.grad(shifted)(X * 1.01), by_complex_steps(function, X * 1.01), rtol=1e-9
    )


@pytest.mark.slow
def test_a_long_stencil_differentiates_in_little_memory(tmp_path):
    script = f"""
        import re, sys
        sys.path.append({str(Path(loop_programs.__file__).parent)!r})
        from loop_programs import wave

        speed = np.random.default_rng(0).uniform(0.1, 0.2, (512, 512))
        loss = lambda speed: (wave(speed, 2000) ** 2).sum()
        slope = (fusejit.grad(loss)(speed) * speed).sum()
        print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
        compiled = fusejit.jit(loss, strict=True)
        print(slope / ((compiled(speed * (1 + 1e-7)) - compiled(speed * (1 - 1e-7))) / 2e-7))
    """
    kilobytes, ratio = map(float, run_script(script, tmp_path))

    assert kilobytes < 1e6
    assert ratio == pytest.approx(1, rel=1e-4)


def test_gradients_through_lists_varying_steps_and_medians(rng):
    def f(x):
        table, above = [[0.0] * 8 for _ in range(40)], [1.0] * 8
        for i in range(1, 40):
            row = [0] * 8
            for j in range(8):
                table[i][j] = table[i - 1][j - 1] * x[i] + np.sin(above[j])
                row[j] = above[j - 1] * x[j] + table[i][j]
            above = row
        x = x.copy()
        for i in range(1, 30):
            x[i::i] *= 1 + x[0] / 9
            above[i % 8] += np.median(x[:i]) + np.full(i, x[i]).sum()
        return table[-1][3] + sum(above) + x.sum()

    x, direction = rng.normal(size=(2, 120)) / 2
    wanted = (f(x + 1e-7 * direction) - f(x - 1e-7 * direction)) / 2e-7

    found = fusejit.grad(f)(x) @ direction, fusejit.jvp(f, (x,), (direction,))[1]

    assert loops_in(fusejit.grad(f), x)
    np.testing.assert_allclose(found, wanted, rtol=1e-6)
