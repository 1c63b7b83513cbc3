"""Python's loops as numba.cuda kernels: in the emulator, which also finds races, and on CuPy's arrays."""

import loop_programs
import numpy as np
import pytest
from like_python import assert_same, complex_step, loops_in, outcome

import fusejit
from fusejit.backends.cuda import loop_launch

RNG = np.random.default_rng(0)
X, IMAGE, WEIGHTS = RNG.normal(size=120), RNG.random((20, 20)), RNG.random((3, 3))
CUDA = ["cuda-emulator", pytest.param("cuda", marks=pytest.mark.gpu)]


def decayed(x, rate):
    level = 0.0
    for i in range(len(x)):
        if x[i].real > -1:
            level = rate * level + x[i]
    return level


def settled(x):
    root = x[0] * x[0] + 50
    while (root * root).real > 2.001:
        root = 0.9 * root + 0.2 / root
    return root


def blurred(image, weights):
    return np.sum(np.sin(loop_programs.blur_by_hand(image, weights)))


def schedules(function, *arguments):
    return [kernel.schedule for kernel in loops_in(function, *arguments)]


@pytest.mark.parametrize("backend", CUDA)
def test_independent_steps_are_threads_forward_and_backward(backend):
    compiled, gradient = (
        fusejit.jit(blurred, backend=backend, strict=True),
        fusejit.grad(blurred, (0, 1), backend=backend),
    )

    assert compiled(IMAGE, WEIGHTS) == pytest.approx(blurred(IMAGE, WEIGHTS))
    for k, found in enumerate(gradient(IMAGE, WEIGHTS)):
        direction = RNG.normal(size=found.shape)
        assert np.sum(found * direction) == pytest.approx(
            complex_step(blurred, [IMAGE, WEIGHTS], k, direction)
        )
    assert [each.count("a thread a step of line") for each in schedules(gradient, IMAGE, WEIGHTS)] == [1, 1]


@pytest.mark.parametrize("backend", CUDA)
def test_a_serial_loop_is_one_launch(backend):
    both = fusejit.value_and_grad(decayed, 1, backend=backend)

    assert both(X, 0.9) == pytest.approx((decayed(X, 0.9), complex_step(decayed, [X, 0.9], 1, 1)))
    assert set(schedules(both, X, 0.9)) == {"native loop, one thread"}


@pytest.mark.parametrize("backend", CUDA)
def test_a_tape_of_unknown_length_grows(backend, monkeypatch):
    monkeypatch.setattr(loop_launch, "LONGEST_SURE_TAPE", 4)

    gradient = fusejit.grad(settled, backend=backend)(X[:1])

    assert gradient == pytest.approx(complex_step(settled, [X[:1]], 0, 1))


@pytest.mark.parametrize("backend", CUDA)
def test_an_index_error_in_one_thread(backend):
    def shifted(x, k):
        out = np.zeros(len(x))
        for i in range(len(x)):
            if x[i] > 0:
                out[i] = np.exp(np.sin(x[i + k]))
        return out

    compiled = fusejit.jit(shifted, backend=backend, strict=True)

    for k in (-5, 30):
        assert_same(outcome(compiled, [X, k]), outcome(shifted, [X, k]))


def test_a_loop_over_large_arrays_launches_kernels():
    report = fusejit.explain(loop_programs.wave, RNG.random((64, 64)), 40, backend="cuda")

    assert "each step launches kernels of its own" in report.unrolled[0]
    assert not any("native loop" in kernel.schedule for kernel in report.kernels)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["fractal", "segment_scores", "rolling_score", "upward_crossings", "factorise"]
)
def test_programs_in_the_emulator(name):
    function, make, _ = loop_programs.LOOPS[name]
    smaller = {
        "rolling_score": [X, 5],
        "upward_crossings": [X, -1.0, 1.0],
        "factorise": [IMAGE[:8, :8] + 9 * np.eye(8)],
    }
    arguments = smaller.get(name) or make(1)
    compiled = fusejit.jit(function, backend="cuda-emulator", strict=True)

    assert_same(compiled(*arguments), function(*arguments))
    assert schedules(compiled, *arguments)


@pytest.mark.gpu
def test_device_arrays():
    import cupy

    def swept(x, k):
        for i in range(1, len(x)):
            x[i] = 0.5 * x[i - k] + abs(x[i])
        return x[-1]

    ours, theirs = cupy.asarray(X), X.copy()
    compiled = fusejit.jit(swept, strict=True)

    assert float(compiled(ours, 1)) == pytest.approx(swept(theirs, 1))
    assert schedules(compiled, ours, 1) == ["native loop, one thread"]
    with pytest.raises(IndexError):
        compiled(ours, -30)
    with pytest.raises(IndexError):
        swept(theirs, -30)
    np.testing.assert_allclose(ours.get(), theirs)
    gradient = fusejit.grad(decayed)
    np.testing.assert_allclose(gradient(cupy.asarray(X), 0.9).get(), fusejit.grad(decayed)(X, 0.9))
    assert schedules(gradient, cupy.asarray(X), 0.9)
    found = fusejit.jit(loop_programs.blur_by_hand, strict=True)(cupy.asarray(IMAGE), cupy.asarray(WEIGHTS))
    np.testing.assert_allclose(found.get(), loop_programs.blur_by_hand(IMAGE, WEIGHTS))
