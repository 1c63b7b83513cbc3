"""Python's loops as numba.cuda kernels: in the emulator, which also finds races, and on CuPy's arrays."""

import loop_programs
import numpy as np
import pytest
import stencils
from like_python import assert_same, complex_step, loops_in, outcome

import fusejit
from fusejit.backends.cuda import loop_launch
from fusejit.compiler.program import choose_device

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


def driven(u, steps):
    time = 0.0
    for k in range(steps):
        time += 0.1
        u[1:-1, 1:-1] += 0.1 * np.sin(u[2:, 1:-1] - u[1:-1, :-2]) + time
        if k % 3 == 1:
            u[:, 1:] = u[:, 1:] * 0.5
    return u


def until_warm(u, limit):
    while u[9, 9].real < limit:
        u[1:-1, 1:-1] = 0.01 + 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
    return u


class Hundredth(float):
    """A scale that leaves a program's counts whole, and long enough for native loops."""

    def __rmul__(self, count):
        return max(count // 100, 40)


TIME_LOOPS = [(stencils.jacobi_2d, 61), (stencils.advection_2d, 41), (driven, 41), (until_warm, 0.9)]


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize(("function", "end"), TIME_LOOPS)
def test_the_host_launches_the_steps_of_a_loop_over_large_arrays(function, end, backend):
    compiled = fusejit.jit(function, backend=backend, strict=True)

    assert_same(outcome(compiled, [IMAGE, end]), outcome(function, [IMAGE, end]))
    (schedule,) = schedules(compiled, IMAGE, end)
    assert "the host launches" in schedule


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize(("function", "end"), TIME_LOOPS[::2])
def test_the_gradient_of_a_loop_over_large_arrays(function, end, backend):
    def loss(u):
        return np.sum(function(u.copy(), end) ** 2)

    direction = RNG.normal(size=IMAGE.shape)

    slope = np.sum(fusejit.grad(loss, backend=backend)(IMAGE) * direction)

    assert slope == pytest.approx(complex_step(loss, [IMAGE], 0, direction))


def test_a_stencils_step_is_one_launch_and_one_pass_whatever_their_number():
    compiled, machine = (
        fusejit.jit(stencils.jacobi_2d, backend="cuda-emulator"),
        choose_device("cuda-emulator", 0).machine,
    )

    def stored(steps):
        machine.reset_traffic()
        compiled(IMAGE.copy(), steps)
        return machine.traffic.bytes_stored, fusejit.stats().compiles

    (few, compiles), (many, later) = stored(61), stored(71)

    assert (many - few, later) == (10 * IMAGE.nbytes, compiles)


def test_a_step_that_sums_a_large_array_is_unrolled_into_kernels():
    def normalised(u):
        for _ in range(100):
            u = u / np.sqrt(np.sum(u * u)) + 1
        return u

    report = fusejit.explain(normalised, RNG.random((64, 64)), backend="cuda")

    assert "each step launches kernels of its own" in report.unrolled[0]
    assert not any("native loop" in kernel.schedule for kernel in report.kernels)


@pytest.mark.slow
@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize("name", loop_programs.LOOPS)
def test_every_loop_program_and_its_gradient(name, backend):
    function, make, argnum = loop_programs.LOOPS[name]
    arguments = make(Hundredth(0.01))

    def loss(*args):
        return np.sum(function(*args) ** 2)

    assert_same(
        outcome(fusejit.jit(function, backend=backend, strict=True), arguments),
        outcome(function, arguments),
        1e-8,
    )
    if argnum is not None:
        assert_same(
            *[outcome(fusejit.grad(loss, argnum, backend=each), arguments)[0] for each in (backend, "cpu")],
            1e-7,
        )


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


@pytest.mark.gpu
def test_a_long_time_loop_is_replayed_as_a_graph(monkeypatch):
    import cupy

    from fusejit.backends.cuda import loop_run

    compiled, launches, run = fusejit.jit(stencils.jacobi_2d, strict=True), [], loop_run.NestRun.run
    monkeypatch.setattr(loop_run.NestRun, "run", lambda self, steps: launches.append(1) or run(self, steps))

    found = compiled(cupy.asarray(IMAGE), 125)

    np.testing.assert_array_equal(found.get(), stencils.jacobi_2d(IMAGE.copy(), 125))
    assert len(launches) == 1 + 1 + 125 % 12
