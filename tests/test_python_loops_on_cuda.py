"""Python's loops as numba.cuda kernels: in the emulator, which also finds races, and on CuPy's arrays."""

import loop_programs
import numpy as np
import pytest
import stencils
from like_python import assert_same, complex_step, loops_in, outcome

import fusejit
from fusejit.backends.cuda import loop_launch
from fusejit.capture.loops.driver import Limits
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


SIGNAL = RNG.normal(size=300)
SYSTEM = np.eye(300) + np.outer(SIGNAL, SIGNAL) / 300 + np.diag(RNG.random(300) / 50)
PLACES = RNG.integers(0, 300, 400)


def normalised(u, steps):
    for _ in range(steps):
        u = u / np.sqrt(np.sum(u * u)) * 20 + 0.01
    return u


def conjugate_gradients(b, steps):
    x, residual, direction, size = np.zeros_like(b), b.copy(), b.copy(), b @ b
    while size > 10.0**-steps:
        moved = SYSTEM @ direction
        length = size / (direction @ moved)
        x += length * direction
        residual -= length * moved
        size, old = residual @ residual, size
        direction = residual + size / old * direction
    return x


def until_level(u, steps):
    u = u.copy()
    for _ in range(steps * 100):
        old = u.copy()
        u[1:-1, 1:-1] = 0.25 * (old[2:, 1:-1] + old[:-2, 1:-1] + old[1:-1, 2:] + old[1:-1, :-2])
        if np.abs(u - old).max() < 0.03:
            break
    return u


def roughness(u, steps):
    u, history = u.copy(), np.zeros(99)
    for k in range(steps):
        history[k] = ((u[1:] - u[:-1]) ** 2).sum()
        u[1:] += 0.1 * (u[:-1] - u[1:])
    return history


def balanced(u, steps):
    for _ in range(steps):
        u = u / u.sum(axis=0) + 0.01 * u
        u = u / u.sum(axis=1, keepdims=True)
    return u


def filtered(x, steps):
    for _ in range(steps):
        z = np.fft.fft(x) * np.exp(0.1j * SIGNAL)
        x = np.fft.ifft(z / abs(z).mean()).real + np.sin(np.cumsum(x) / 99)
    return x


def scattered(x, steps):
    x = x.copy()
    for _ in range(steps):
        np.add.at(x, PLACES, -0.01 * x[PLACES[::-1]])
        x[np.argmax(x)] *= 0.5
    return x


def with_independent_steps(x, steps):
    x, near = x.copy(), np.zeros(len(x))
    for _ in range(steps):
        for i in range(len(x)):
            near[i] = (SYSTEM[i] * x).sum()
        x += near / abs(x).sum()
    return x


WITH_CALLS = [(f, IMAGE) for f in (normalised, until_level, roughness, balanced)]
WITH_CALLS += [(f, SIGNAL) for f in (conjugate_gradients, filtered, scattered, with_independent_steps)]


@pytest.fixture
def always_native(monkeypatch):
    monkeypatch.setattr(Limits, "operations", 0)
    monkeypatch.setattr(Limits, "launched_operations", 0)


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize(("function", "x"), WITH_CALLS)
def test_a_step_may_have_large_sums_and_library_calls(function, x, backend, always_native):
    compiled = fusejit.jit(function, backend=backend, strict=True)

    assert_same(outcome(compiled, [x, 6]), outcome(function, [x, 6]))
    (schedule,) = schedules(compiled, x, 6)
    assert "the host launches" in schedule and fusejit.explain(compiled, x, 6).unrolled == []
    assert ("Python" in schedule) == (function in (conjugate_gradients, filtered, scattered))


@pytest.mark.slow
@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize(("function", "x"), WITH_CALLS)
def test_the_gradient_of_a_loop_with_large_sums_and_library_calls(function, x, backend, always_native):
    def loss(x):
        return np.sum(np.sin(function(x, 6)))

    got, wanted = (fusejit.grad(loss, backend=each)(x) for each in (backend, "numpy"))

    assert_same(got, wanted)


def test_a_steps_sum_reads_its_array_in_place_and_with_the_work_before_it():
    compiled, machine = (
        fusejit.jit(normalised, backend="cuda-emulator"),
        choose_device("cuda-emulator", 0).machine,
    )

    def moved(steps):
        machine.reset_traffic()
        compiled(IMAGE, steps)
        return machine.traffic.distinct_bytes_moved

    assert 3 * IMAGE.nbytes < (moved(70) - moved(60)) / 10 < 3.1 * IMAGE.nbytes


def test_a_short_loop_around_a_large_sum_is_fused_and_a_long_one_is_native():
    short, long = (
        fusejit.explain(f, IMAGE, backend="cuda")
        for f in (lambda u: normalised(u, 100), lambda u: normalised(u, 1000))
    )

    assert not any("native loop" in kernel.schedule for kernel in short.kernels)
    assert any("native loop" in kernel.schedule for kernel in long.kernels)


@pytest.mark.parametrize("backend", CUDA)
def test_an_error_ends_a_loop_with_calls_after_its_earlier_writes(backend, always_native):
    def f(x, history, steps):
        for k in range(steps):
            history[k] = np.sort(x).sum()
            x *= 0.5

    compiled = fusejit.jit(f, backend=backend, strict=True)

    for steps in (5, 9):
        assert_same(*[outcome(each, [SIGNAL, np.zeros(7), steps]) for each in (compiled, f)])


def gathered_sums(x, shift):
    total = 0.0
    for k in range(6):
        total += x[PLACES // 2 + k * shift].sum()
    return total


def moving_scatter(x, shift):
    places, out = PLACES // 2, np.zeros(len(x))
    for _ in range(6):
        places = places + shift
        np.add.at(out, places, 1.0)
    return out


@pytest.mark.parametrize("backend", CUDA)
@pytest.mark.parametrize("function", [gathered_sums, moving_scatter])
def test_an_index_out_of_range_reaches_no_memory_in_a_steps_kernel(function, backend, always_native):
    compiled = fusejit.jit(function, backend=backend, strict=True)

    for shift in (9, -9, 10**6, -(10**6)):
        assert_same(outcome(compiled, [SIGNAL, shift]), outcome(function, [SIGNAL, shift]))


def test_examples_stay_threads_where_one_alone_would_launch_its_products(always_native):
    def settled(x):
        for _ in range(6):
            x = np.tanh(IMAGE @ x / 9)
        return x

    starts, mapped = RNG.normal(size=(500, 20)), fusejit.vmap(settled, backend="cuda-emulator")

    assert_same(mapped(starts), np.array([settled(x) for x in starts]))
    assert "the host launches" in schedules(fusejit.jit(settled, backend="cuda-emulator"), starts[0])[0]
    assert not any("the host launches" in each for each in schedules(mapped, starts))


@pytest.mark.slow
@pytest.mark.parametrize("function", [normalised, filtered])
def test_tangents_and_jacobians_of_a_loop_with_calls(function, always_native):
    def f(x):
        return function(x[0] * SIGNAL + x[1] ** 2, 6)[:3]

    def derivatives(backend):
        return fusejit.jvp(f, (X[:2],), (X[2:4],), backend=backend), fusejit.jacobian(f, backend=backend)(
            X[:2]
        )

    assert_same(derivatives("cuda-emulator"), derivatives("numpy"))


def test_a_sum_of_a_large_slice_whose_size_changes_is_unrolled():
    def f(u):
        for k in range(1, 20):
            u = u - u[:k].sum() / 1000
        return u

    report = fusejit.explain(f, RNG.random((64, 64)), backend="cuda")

    assert "each step has kernels of its own" in report.unrolled[0]


def test_independent_steps_over_long_rows_stay_threads_in_the_gradient():
    def loss(x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            out[i] = np.sin(SYSTEM[i] * x).sum()
        return out @ out

    gradient = fusejit.grad(loss, backend="cuda-emulator")

    assert_same(gradient(SIGNAL), fusejit.grad(loss)(SIGNAL))
    assert all("a thread a step of line" in each for each in schedules(gradient, SIGNAL))


def test_the_numbers_that_launches_hand_on_take_one_argument():
    def f(u, steps):
        weights = np.arange(16.0)
        for _ in range(steps):
            weights = np.sin(weights + u[0, :16])
            u = np.tanh(np.polyval(weights / 9, u))
        return u

    compiled = fusejit.jit(f, backend="cuda-emulator", strict=True)

    assert_same(compiled(IMAGE, 7), f(IMAGE, 7))
    (loop,) = loops_in(compiled, IMAGE, 7)
    assert "the host launches" in loop.schedule and "buffer8" not in loop.source


def test_a_loop_with_too_many_arguments_for_a_kernel_is_unrolled(always_native):
    def f(x):
        terms, total = {k: x[k % 120] * k for k in range(210)}, 0.0
        for _ in range(5):
            for term in terms.values():
                total = total * 0.5 + term
        return total

    compiled = fusejit.jit(f, backend="cuda-emulator", strict=True)

    assert compiled(X) == f(X)
    assert "too many for a GPU kernel's arguments" in fusejit.explain(compiled, X).unrolled[0]


def test_what_all_threads_add_to_one_number_is_an_atomic_a_warp():
    def loss(rate, x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            out[i] = np.sin(rate * x[i])
        return out.sum()

    x, gradient = RNG.normal(size=1000), fusejit.grad(loss, backend="cuda-emulator")

    assert gradient(0.5, x) == pytest.approx(np.sum(x * np.cos(0.5 * x)))
    assert "shfl.sync" in loops_in(gradient, 0.5, x)[-1].assembly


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
    assert len(launches) == 1 + 2 + 125 % 12


@pytest.mark.gpu
def test_a_long_loop_with_sums_is_replayed_as_a_graph(monkeypatch):
    import cupy

    from fusejit.backends.cuda import loop_run

    compiled, launches, run = fusejit.jit(balanced, strict=True), [], loop_run.NestRun.run
    monkeypatch.setattr(loop_run.NestRun, "run", lambda self, steps: launches.append(1) or run(self, steps))
    monkeypatch.setattr(Limits, "launched_operations", 0)

    found = compiled(cupy.asarray(IMAGE), 110)

    np.testing.assert_allclose(found.get(), balanced(IMAGE, 110), rtol=1e-12)
    assert len(launches) == 1 + 2 + 110 % 12
