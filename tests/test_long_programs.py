"""Long chains of views and writes: right results, from work that grows in step with the chain."""

import cProfile
import pstats

import numpy as np
import pytest

import fusejit

SIZE = 120
ORDER = np.random.default_rng(0).permutation(SIZE)
MATRIX = np.random.default_rng(0).standard_normal((40, 40)) / 6


def riffle(u, k):
    return u.reshape(2, -1).T.ravel()


def spread_out(u, k):
    result = np.zeros_like(u)
    result[k % 2 :: 2] = u[: len(u) // 2]
    return result


STEPS = {
    "riffle": riffle,
    "three_axes": lambda u, k: u.reshape(4, 5, -1).transpose(2, 0, 1).ravel(),
    "roll": lambda u, k: np.roll(u, 7 * k + 1),
    "roll_and_turn": lambda u, k: np.roll(u.reshape(10, -1), (k + 1, 3), (0, 1)).T.ravel(),
    "flip_rows": lambda u, k: u.reshape((10, 15, 8)[k % 3], -1)[:, ::-1].ravel(),
    "tile": lambda u, k: np.tile(u, 3)[5::3][: len(u) - 2].take(ORDER % (len(u) - 2)),
    "tile_half": lambda u, k: np.tile(u[k % 2 :: 2], 2),
    "repeat": lambda u, k: np.repeat(u[3:63], 2),
    "deal": lambda u, k: np.concatenate([u[::2], u[1::2]]),
    "thin_and_pad": lambda u, k: np.pad(u[::2], (0, len(u) // 2)),
    "spread_out": spread_out,
    "gather": lambda u, k: u.reshape(10, -1)[ORDER // 12, ORDER % 12],
}


def chain(steps, between=lambda u: u):
    def run(u):
        for k, step in enumerate(steps):
            u = between(step(u, k))
        return u

    return run


def agrees_with_numpy(function, backend, rng):
    """In its values, and in its gradient along one direction, which a complex step gives."""
    x, weights, direction = rng.standard_normal((3, SIZE))
    gradient = fusejit.grad(lambda x: np.sum(function(x) * weights), backend=backend)(x)

    np.testing.assert_allclose(fusejit.jit(function, backend=backend, strict=True)(x), function(x), 1e-12)
    slope = np.sum(function(x + 1e-30j * direction) * weights).imag * 1e30
    np.testing.assert_allclose(gradient @ direction, slope, 1e-10)


def calls_to_plan(function, *args):
    with cProfile.Profile() as profile:
        fusejit.explain(function, *args)
    return pstats.Stats(profile).total_calls


def grows_linearly(make, count, *args):
    calls_to_plan(make(2), *args)
    return calls_to_plan(make(3 * count), *args) < 3.6 * calls_to_plan(make(count), *args)


@pytest.mark.parametrize("count", [12, 40])
def test_riffle_shuffles_compile(count, backend):
    shuffle, x = chain([riffle] * count), np.arange(1000.0)

    np.testing.assert_array_equal(fusejit.jit(shuffle, backend=backend, strict=True)(x), shuffle(x))


def test_riffle_shuffles_of_a_large_array_keep_their_indices_within_64_bits():
    shuffle, x = chain([riffle] * 6), np.arange(2_000_002, dtype=np.int32)

    np.testing.assert_array_equal(fusejit.jit(shuffle, strict=True)(x), shuffle(x))


def test_strides_that_double_at_each_step_stay_within_64_bits(rng):
    thinned, x = chain([STEPS["thin_and_pad"]] * 70), rng.standard_normal(SIZE)

    np.testing.assert_array_equal(fusejit.jit(thinned, strict=True)(x), thinned(x))


@pytest.mark.parametrize("between", [lambda u: u, lambda u: u * (0.5 + 0.1 * u)], ids=["alone", "arithmetic"])
@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda-emulator", marks=pytest.mark.slow)])
def test_a_mixed_chain_of_views_and_its_gradient_are_right(between, backend, rng):
    steps = rng.permutation([*STEPS.values(), *[riffle] * 6])

    agrees_with_numpy(chain(steps, between), backend, rng)


@pytest.mark.parametrize("name", ["riffle", pytest.param("deal", marks=pytest.mark.slow), "gather"])
def test_planning_a_chain_of_views_and_its_gradient_takes_linear_work(name):
    def make(count):
        return fusejit.value_and_grad(lambda x: np.sum(chain([STEPS[name]] * count)(x) ** 2))

    assert grows_linearly(make, 24, np.ones(SIZE))


@pytest.mark.parametrize("shuffled", ["carry", "sequence", "capture"])
def test_a_loop_body_may_hold_a_long_chain_of_views(shuffled, rng):
    shuffle = chain([riffle] * 20 + [STEPS["deal"], STEPS["roll"]] * 2)

    def run(u):
        def step(carry, x):
            terms = {"carry": carry, "sequence": x, "capture": u}
            terms[shuffled] = shuffle(terms[shuffled])
            return terms["carry"] * terms["sequence"] + terms["capture"], None

        return fusejit.scan(step, u, np.stack([u, 2 * u, -u]))[0]

    agrees_with_numpy(run, "cpu", rng)


@pytest.mark.parametrize("read", [lambda a: a @ MATRIX, np.cumsum], ids=["library", "kernel"])
def test_reading_every_view_of_a_chain_takes_linear_work(read):
    def make(count):
        def total(a):
            result = 0
            for _ in range(count):
                a = np.rot90(a).reshape(20, 80).T.reshape(40, 40)
                result = result + read(a)
            return result

        return total

    assert grows_linearly(make, 25, MATRIX)


def test_a_slice_does_not_follow_a_long_chain_of_writes_to_its_start():
    def first(u):
        for k in range(400):
            u = np.append(u, u[-1] + k)
        return u[:2]

    x = np.arange(5.0)

    np.testing.assert_array_equal(fusejit.jit(first, backend="numpy", strict=True)(x), first(x))
