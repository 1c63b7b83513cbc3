"""CuPy arrays on a real GPU. The rest of the matrix reaches one through the `backend` fixture."""

import os
import subprocess
import sys

import numpy as np
import pytest
from agreement import assert_same, leaves
from schedule_cases import CASES, arguments, expected, softmax

import fusejit

pytestmark = pytest.mark.gpu


@pytest.fixture
def cp():
    import cupy

    return cupy


@pytest.mark.parametrize("shift", [0, 1], ids=["aligned", "misaligned"])
@pytest.mark.parametrize("name", CASES)
def test_each_schedule_on_device_arrays(name, shift, cp):
    args = [
        cp.asarray(np.concatenate([x.flat[:shift], x.ravel()]))[shift:].reshape(x.shape)
        for x in arguments(name)
    ]

    results = fusejit.jit(CASES[name][0], strict=True)(*args)

    got = [x for x in leaves((results, args)) if x is not None]
    assert all(type(x) is cp.ndarray for x in got)
    assert_same([x.get() for x in got], [np.asarray(x) for x in leaves(expected(name)) if x is not None])


def test_functions_may_be_written_with_cupy_itself(cp):
    import cupyx.scipy.special

    def f(x, k):
        xp = cp.get_array_module(x)
        return cp.tanh(x) * cupyx.scipy.special.erf(x) + xp.sum(x * k, axis=0) + cp.arange(5, dtype=x.dtype)

    x = cp.random.default_rng(0).standard_normal((7, 5))

    cp.testing.assert_allclose(fusejit.jit(f, strict=True)(x, 0.5), f(x, 0.5), rtol=1e-12)


def test_cupys_generators_draw_once_a_call_with_no_new_trace(cp):
    def f(x, generator):
        noise = generator.standard_normal(x.shape) + cp.random.rand(5) + cp.random.default_rng(1).random(5)
        return (cp.tanh(x + noise) ** 2).sum()

    def outcomes(function):
        cp.random.seed(2)
        generator = cp.random.default_rng(3)
        return [function(x, generator).get() for _ in range(4)]

    x, compiled, gradient = cp.linspace(0, 1, 5), fusejit.jit(f, strict=True), fusejit.grad(f)
    np.testing.assert_allclose(outcomes(compiled), outcomes(f), rtol=1e-12)
    steps = [outcomes(lambda x, generator, h=h: f(x + h, generator)) for h in (1e-6, -1e-6)]
    np.testing.assert_allclose(np.sum(outcomes(gradient), 1), np.subtract(*steps) / 2e-6, rtol=1e-6)
    traces = fusejit.stats().traces
    outcomes(compiled), outcomes(gradient)
    assert fusejit.stats().traces == traces


@pytest.mark.parametrize("layout", ["csr", "csc", "coo"])
def test_cupys_sparse_matrices_multiply_in_kernels(layout, cp, rng):
    import cupyx.scipy.sparse

    dense = rng.normal(size=(6, 5)) * (rng.random((6, 5)) < 0.5) * [[1], [0], [1], [1], [1], [0]]
    matrix = getattr(cupyx.scipy.sparse, f"{layout}_matrix")(cp.asarray(dense))
    x, y = rng.normal(size=5), rng.normal(size=(3, 6))

    def f(x, y, a):
        return (a.T @ cp.tanh(a.dot(x))).sum() + ((y @ a) ** 2).sum() * a.shape[0] + a.diagonal().sum()

    given = cp.asarray(x), cp.asarray(y), matrix
    compiled, gradient = fusejit.jit(f, strict=True), fusejit.grad(f, (0, 1))
    for _ in range(3):
        traces = fusejit.stats().traces
        value, (dx, dy) = compiled(*given), gradient(*given)

    assert fusejit.stats().traces == traces
    wanted = (dense.T @ np.tanh(dense @ x)).sum() + 6 * ((y @ dense) ** 2).sum() + dense.trace()
    np.testing.assert_allclose(value.get(), wanted)
    np.testing.assert_allclose(dx.get(), dense.T @ (dense.sum(1) / np.cosh(dense @ x) ** 2))
    np.testing.assert_allclose(dy.get(), 12 * y @ dense @ dense.T)


def test_a_sparse_matrix_that_changes_between_two_products(cp):
    import cupyx.scipy.sparse

    def f(x, a):
        before = a @ x
        a.setdiag(x)
        return before, a @ x

    compiled, x = fusejit.jit(f, strict=True), cp.arange(3.0)
    for _ in range(3):
        before, after = compiled(x, cupyx.scipy.sparse.csr_matrix(cp.ones((3, 3))))
        assert (before.get().tolist(), after.get().tolist()) == ([3, 3, 3], [3, 3, 5])


def test_a_function_that_two_of_cupys_modules_share_keeps_numpys_meaning(cp):
    import cupyx.scipy.special

    def f(x):
        return cp.round(x, 1) + cupyx.scipy.special.round(x) + cp.sinc(x)

    x = cp.linspace(0.01, 3, 10)

    cp.testing.assert_allclose(fusejit.jit(f, strict=True)(x), f(x), rtol=1e-12)
    cp.testing.assert_allclose(fusejit.grad(lambda x: (x * cp.round(x)).sum())(x), cp.round(x))


def test_gradients_and_library_calls_stay_on_the_device(cp, rng):
    def loss(w, x):
        return np.sum(softmax(np.tanh(x @ w)) ** 2) + np.cumsum(w, axis=0).mean()

    w, x = rng.standard_normal((6, 5)), rng.standard_normal((40, 6))

    value, gradient = fusejit.value_and_grad(loss)(cp.asarray(w), cp.asarray(x))

    assert (type(value), value.shape, type(gradient)) == (cp.ndarray, (), cp.ndarray)
    np.testing.assert_allclose(value.get(), loss(w, x), rtol=1e-12)
    np.testing.assert_allclose(gradient.get(), fusejit.grad(loss, backend="numpy")(w, x), rtol=1e-9)


@pytest.mark.parametrize(
    "f", [lambda a: np.linalg.solve(a, a[0]), lambda a: np.linalg.inv(a), lambda a: np.linalg.cholesky(a)]
)
def test_linear_algebra_on_numpy_arrays_fails_as_numpys_does(f):
    compiled, a = fusejit.jit(f, strict=True, backend="cuda"), np.eye(40) * 4
    np.testing.assert_allclose(compiled(a), f(a))

    a[7, 7] = 0

    with pytest.raises(np.linalg.LinAlgError):
        compiled(a)


def test_a_partition_of_a_long_numpy_array_puts_nan_last(rng):
    x = rng.random(100_000)
    x[::7] = np.nan

    def fifth(x):
        return np.partition(x, 5)[5], x[np.argpartition(x, 5)[5]]

    assert fusejit.jit(fifth, strict=True, backend="cuda")(x) == fifth(x)


def test_a_running_product_of_a_numpy_array_stays_in_range():
    x = np.tile([1e-200, 1e200, 1e200, 1e-200], 500)

    np.testing.assert_allclose(
        fusejit.jit(np.cumprod, strict=True, backend="cuda")(x), np.cumprod(x), rtol=1e-12
    )


def test_kernels_run_on_the_current_stream(cp):
    double = fusejit.jit(lambda x: x * 2, strict=True)
    x = cp.zeros(1000)
    double(x)
    spin = cp.RawKernel(
        'extern "C" __global__ void spin() { long long t = clock64(); while (clock64() - t < 200000000); }',
        "spin",
    )
    cp.cuda.Device().synchronize()

    with cp.cuda.Stream(non_blocking=True) as stream:
        spin((1,), (1,), ())
        x.fill(3)
        y = double(x)
        stream.synchronize()

    assert (y.get() == 6).all()


def test_a_warm_call_can_be_captured_in_a_graph(cp):
    """Capture fails on any synchronisation or copy from the host, so this also shows that there is none."""

    def f(x, k, index):
        return softmax(x * k).sum(axis=0) + x.sum() + x[index].max() + np.linspace(0, 1, 300)

    compiled = fusejit.jit(f, strict=True)
    x, index = cp.ones((400, 300)), cp.asarray([3, 5])
    cp.cuda.Device().synchronize()
    with cp.cuda.Stream(non_blocking=True) as stream:
        compiled(x, 0.5, index)
        stream.begin_capture()
        y = compiled(x, 0.25, index)
        graph = stream.end_capture()
        x[...] = cp.random.default_rng(0).random(x.shape)
        graph.launch()
        stream.synchronize()

    np.testing.assert_allclose(y.get(), f(x.get(), 0.25, index.get()), rtol=1e-12)


def rescaled_in_turn(a, b, c):
    for _ in range(4):
        a = a / a.sum(axis=0) + b
        a = a / a.sum(axis=1, keepdims=True) + c
    return a


@pytest.mark.parametrize("function", [lambda a, b, c: 2 * a + 3 * b * c, rescaled_in_turn])
def test_a_warm_call_runs_few_python_functions_however_many_kernels_it_has(function, cp):
    compiled, args, frames = fusejit.jit(function, strict=True), [cp.ones((5, 6)) for _ in "abc"], []
    for _ in range(40):
        compiled(*args)

    def note(frame, event, _):
        code, folders = frame.f_code, ("<fusejit", os.path.dirname(fusejit.__file__))
        is_emulating = "emulator" in code.co_filename + frame.f_back.f_code.co_filename
        if event == "call" and code.co_filename.startswith(folders) and not is_emulating:
            frames.append(code.co_name)

    sys.setprofile(note)
    compiled(*args)
    sys.setprofile(None)

    names = [name for name in frames if name != "<listcomp>"]
    assert len(names) == 6 + (function is rescaled_in_turn), " ".join(names)


def test_a_branch_on_a_device_value_is_guarded(cp):
    f = fusejit.jit(lambda x: x + 1 if x.sum() > 0 else x - 1, strict=True)

    assert [float(f(cp.full(3, v))[0]) for v in (1.0, -1.0, 2.0)] == [2, -2, 3]


def test_sums_repeat_bit_for_bit(cp):
    x = cp.random.default_rng(0).standard_normal((5000, 1000), dtype=cp.float32)
    sums = fusejit.jit(lambda x: (x.sum(), x.sum(axis=0), x.sum(axis=1)), strict=True)

    runs = [[total.get().tobytes() for total in sums(x)] for _ in range(5)]

    assert all(run == runs[0] for run in runs)


def test_arrays_beyond_32_bit_indices(cp):
    n = 2**32 + 5
    if cp.cuda.Device().mem_info[0] < 3 * n:
        pytest.skip("needs 13 GB of GPU memory")
    x = cp.ones(n, cp.int8)
    x[-1] = 9

    y, total = fusejit.jit(lambda x: (x[::-1] + x, x.sum()), strict=True)(x)

    assert (int(total), int(y[0]), int(y[n // 2]), int(y[-1])) == (n + 8, 10, 2, 10)


def test_mixed_arrays_are_refused_by_name(cp):
    with pytest.raises(TypeError, match="NumPy array"):
        fusejit.jit(lambda x, y: x + y)(cp.ones(3), np.ones(3))


def test_an_output_too_large_for_the_gpu_is_a_memory_error(cp):
    with pytest.raises(MemoryError, match="Out of memory"):
        fusejit.jit(lambda x: x[:, None] + x, strict=True)(cp.ones(2**20))


def test_a_cached_cubin_needs_no_numba(tmp_path):
    script = (
        "import sys, cupy, fusejit; assert fusejit.jit(lambda x: x * 2 + 1)(cupy.ones(9)).sum() == 27;"
        "print('numba' in sys.modules, fusejit.stats().compiles)"
    )
    env = os.environ | {"FUSEJIT_CACHE_DIR": str(tmp_path), "PYTHONPATH": os.pathsep.join(sys.path)}

    runs = [
        subprocess.check_output([sys.executable, "-c", script], env=env, text=True).split() for _ in range(2)
    ]

    assert runs == [["True", "1"], ["False", "0"]]
