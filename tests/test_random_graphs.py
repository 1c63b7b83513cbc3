import random

import numpy as np
import pytest
from agreement import assert_same, leaves
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from random_programs import random_loop, random_program

import fusejit

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SEEDS = st.integers(0, 2**32 - 1)


def examples(count):
    return settings(
        max_examples=count,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


def draw(kind, seed, **options):
    rng = random.Random(seed)
    return random_loop(rng) if kind == "loop" else random_program(rng, large=kind == "large", **options)


def check_values(seed, backend, kind):
    function, make_args, source = draw(kind, seed, most_steps=16)
    ours, theirs = make_args(), make_args()
    try:
        assert_same(
            (fusejit.jit(function, backend=backend, strict=True)(*ours), ours), (function(*theirs), theirs)
        )
    except Exception as error:
        error.add_note(f"{source}\n{[(x.dtype, x.shape, x.strides) for x in ours]}")
        raise


def check_gradient(seed, backend, kind):
    function, make_args, source = draw(kind, seed, smooth=True)
    directions = [np.random.default_rng(k).standard_normal(x.shape) for k, x in enumerate(make_args())]

    def loss(*args):
        """Analytic, so a complex step gives its slope. Differences drown in the rounding of large sums."""
        weights = lambda y: np.cos(np.arange(y.size) + 0.3).reshape(y.shape)
        return sum(np.sum(np.sin(0.3 * y) * weights(y)) for y in leaves(function(*args)))

    def reaching_all(*args):
        return sum(np.sum(x) for x in args) + loss(*args)

    try:
        gradients = fusejit.grad(reaching_all, (0, 1, 2), backend=backend)(*make_args())
        slope = sum(np.sum((g - 1) * d) for g, d in zip(gradients, directions, strict=True))
        scale = 1 + np.sqrt(sum(np.sum(g * g) for g in gradients))
        stepped = [np.array(x, complex) for x in make_args()]
        for z, direction in zip(stepped, directions, strict=True):
            z += 1e-40j * direction
        assert abs(slope - loss(*stepped).imag / 1e-40) < 1e-6 * scale
    except Exception as error:
        error.add_note(f"{source}\n{[(x.shape, x.strides) for x in make_args()]}")
        raise


def cases(cpu, emulator, gpu):
    return [
        pytest.param("cpu", cpu // 4),
        pytest.param("cpu", 4 * cpu, marks=pytest.mark.slow),
        pytest.param("cuda-emulator", max(emulator // 4, 1)),
        pytest.param("cuda-emulator", 4 * emulator, marks=pytest.mark.slow),
        pytest.param("cuda", gpu, marks=pytest.mark.gpu),
    ]


@pytest.mark.parametrize("kind", ["small", "large"])
@pytest.mark.parametrize(("backend", "count"), cases(100, 12, 40))
def test_random_programs_give_numpys_results(backend, count, kind):
    examples(count)(given(SEEDS)(lambda seed: check_values(seed, backend, kind)))()


@pytest.mark.parametrize("kind", ["small", "large"])
@pytest.mark.parametrize(("backend", "count"), cases(30, 4, 15))
def test_gradients_of_random_programs_match_a_complex_step(backend, count, kind):
    examples(count)(given(SEEDS)(lambda seed: check_gradient(seed, backend, kind)))()


@pytest.mark.parametrize("check", [check_values, check_gradient])
@pytest.mark.parametrize(("backend", "count"), cases(15, 1, 3))
def test_random_loops_of_small_writes(backend, count, check):
    examples(count)(given(SEEDS)(lambda seed: check(seed, backend, "loop")))()
