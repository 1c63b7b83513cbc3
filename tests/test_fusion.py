"""Which ops share a kernel, and which kernels share machine code."""

import cProfile
import pstats
import tracemalloc

import gallery
import numpy as np
import pytest
import scipy.special
from schedule_cases import relax, softmax

import fusejit
from fusejit.compiler.planner import Planner
from fusejit.ir import verify
from fusejit.regions import fused
from fusejit.transforms.inspection import inspect_call

GALLERY = gallery.workloads(np, scipy.special.erf)


def kernels(function, *args):
    return fusejit.explain(function, *args).kernels


def compiles_of(call):
    before = fusejit.stats().compiles
    call()
    return fusejit.stats().compiles - before


def peak_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.fixture
def cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSEJIT_CACHE_DIR", str(tmp_path))


@pytest.mark.parametrize("name", GALLERY)
def test_each_gallery_function_is_one_kernel(name):
    function, make, _ = GALLERY[name]

    assert len(kernels(function, *make(2**16))) == 1


@pytest.mark.parametrize("name", [name for name, (_, _, argnums) in GALLERY.items() if argnums])
def test_each_gallery_gradient_makes_one_pass_over_its_data(name):
    function, make, argnums = GALLERY[name]
    args = make(2**16)
    gradient = fusejit.grad(gallery.weighted_sum(np, function), argnums)

    first, *rest = kernels(gradient, *args, np.array(function(*args)))

    # The weights' gradients are summed in blocks of rows; a second, tiny kernel adds the blocks.
    assert [kernel.ops for kernel in rest] == ([["sum", "sum"]] if name == "layernorm" else [])
    assert all(kernel.bytes_moved < first.bytes_moved / 10 for kernel in rest)


@pytest.mark.parametrize("name", GALLERY)
def test_fused_graphs_are_well_formed(name):
    function, make, _ = GALLERY[name]

    (segment,) = inspect_call(function, tuple(make(256)), {}, "cpu").segments

    verify(segment.graph)
    verify(segment.program.fused)
    assert [node.op.name for node in segment.program.fused.nodes if node.op.name != "reshape"] == ["fused"]


def test_adding_a_transpose_copies_nothing(rng):
    x = rng.standard_normal((300, 300))

    (kernel,) = kernels(lambda x: x + x.T, x)

    assert (kernel.ops, kernel.bytes_moved) == (["add"], 2 * x.nbytes)


def test_the_gradient_is_derived_on_the_inner_graph_of_the_fused_op(monkeypatch, rng):
    inner_graphs, derive = [], fused.inner_gradient
    monkeypatch.setattr(
        fused, "inner_gradient", lambda graph, *rest: inner_graphs.append(graph) or derive(graph, *rest)
    )
    x = rng.standard_normal(7)

    gradient = fusejit.grad(lambda x: np.sum(np.sin(x) * x))(x)

    assert [[node.op.name for node in graph.nodes] for graph in inner_graphs] == [["sin", "multiply", "sum"]]
    np.testing.assert_allclose(gradient, np.sin(x) + x * np.cos(x))


def test_a_library_call_splits_kernels_and_the_report_says_so(rng):
    x = rng.standard_normal((20, 20))

    before, after = kernels(lambda x: np.tanh(np.sort(np.exp(x))) + np.exp(x), x)

    assert (before.ops, after.ops) == (["exp"], ["tanh", "add"])
    assert any("library call" in reason for reason in after.reasons)


def test_reductions_along_different_axes_do_not_share_a_sweep(rng):
    x = rng.standard_normal((50, 50))

    found = kernels(lambda x: softmax(x) - softmax(x).max(axis=0), x)

    assert len(found) > 1
    assert any("other axes" in reason for kernel in found for reason in kernel.reasons)


def test_a_shared_subexpression_is_planned_once():
    def rounds(count):
        def f(y):
            for _ in range(count):
                y = y * y + y
            return y

        return f

    def calls_made(count):
        with cProfile.Profile() as profile:
            assert len(kernels(rounds(count), np.zeros(100))) == 1
        return pstats.Stats(profile).total_calls

    calls_made(1)
    assert calls_made(32) < 2.2 * calls_made(16)


def test_a_deep_stencil_is_cut_before_its_loads_multiply(rng):
    def smooth(x):
        for _ in range(20):
            x = 0.5 * x + 0.25 * (np.roll(x, 1) + np.roll(x, -1))
        return x

    found = kernels(smooth, rng.standard_normal(1000))

    assert 2 <= len(found) <= 20
    assert max(kernel.source.count("masked.load.") + kernel.source.count(" load <") for kernel in found) < 200


def test_equal_work_on_other_arrays_shares_machine_code(backend, cold_cache, rng):
    a, c = rng.standard_normal(50), rng.standard_normal((6, 30))
    first, second = (
        fusejit.jit(f, backend=backend, strict=True)
        for f in (lambda a: np.sin(a + 1), lambda c: np.sin(c + 1))
    )
    first(a)

    assert compiles_of(lambda: second(c)) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: np.cosh(x * k) - k,
        lambda x, k: np.sum(np.sinh(x) * k),
        lambda x, k: softmax(x[:, None] * x * k),
    ],
    ids=["elementwise", "sum", "rows"],
)
def test_new_lengths_and_floats_compile_at_most_four_kernels(function, backend, cold_cache, rng):
    compiled = fusejit.jit(function, backend=backend, strict=True)

    def calls():
        for length in range(5, 205, 1 if backend != "cuda-emulator" else 7):
            x, k = rng.standard_normal(length), rng.random()
            np.testing.assert_allclose(compiled(x, k), function(x, k), rtol=1e-10)

    assert 1 <= compiles_of(calls) <= 4


def test_iterations_of_a_long_python_loop_share_kernels(cold_cache, rng):
    def recurrence(x):
        y = np.zeros_like(x)
        for t in range(1, len(x)):
            y[t] = 0.875 * y[t - 1] + np.tanh(x[t]) * 0.375
        return y

    x, compiled = rng.standard_normal(2000), fusejit.jit(recurrence, strict=True)

    assert compiles_of(lambda: np.testing.assert_allclose(compiled(x), recurrence(x))) <= 8


def test_the_pair_energy_and_its_gradient_need_no_square_temporary():
    function, make, _ = GALLERY["pair_energy"]
    (points,) = make(2**20)
    both = fusejit.value_and_grad(function)

    assert peak_bytes(lambda: both(points)) < len(points) ** 2 / 8


def test_updating_a_slice_of_a_dead_array_copies_nothing():
    def f(x):
        for row in range(1, 40):
            x[row] = np.sqrt(x[row - 1, ::-1] + x[row])

    compiled, x, want = fusejit.jit(f, strict=True), np.ones((2000, 500)), np.ones((2000, 500))

    assert peak_bytes(lambda: compiled(x)) < x.nbytes / 10
    f(want)
    f(want)
    np.testing.assert_array_equal(x, want)


def test_a_dead_temporary_is_written_over(rng):
    x = rng.standard_normal(200_000)
    compiled = fusejit.jit(lambda x: np.cumsum(x) * 2 + 1, strict=True)

    assert peak_bytes(lambda: compiled(x)) < 1.5 * x.nbytes


@pytest.mark.parametrize(
    "forces",
    [
        lambda d, w, m: np.hstack([(d[..., k] * w) @ m[:, None] for k in range(3)]),
        lambda d, w, m: np.einsum("ijk,ij,j->ik", d, w, m),
    ],
    ids=["matmul", "einsum"],
)
def test_a_narrow_product_of_all_pairs_needs_no_square_temporary(forces, rng):
    def loss(points, masses):
        d = points[None] - points[:, None]
        return np.sum(forces(d, ((d * d).sum(axis=-1) + 1) ** -1.5, masses) ** 2)

    points, masses, both = rng.standard_normal((600, 3)), rng.random(600), fusejit.value_and_grad(loss)

    assert peak_bytes(lambda: both(points, masses)) < len(points) ** 2
    np.testing.assert_allclose(both(points, masses)[0], loss(points, masses))
    fusejit.check_grad(loss, points[:70], masses[:70])


def test_dropped_rows_of_a_matrix_vector_product_leak_no_nan_into_its_fused_gradient(rng):
    def loss(matrix, vector):
        return np.sum((matrix @ vector)[1:] ** 2)

    matrix, vector = rng.standard_normal((50, 50)), rng.standard_normal(50)
    matrix[0] = np.nan

    of_matrix, of_vector = fusejit.grad(loss, (0, 1))(matrix, vector)

    residual = 2 * matrix[1:] @ vector
    np.testing.assert_allclose(of_matrix, np.outer([0, *residual], vector))
    np.testing.assert_allclose(of_vector, residual @ matrix[1:])


def test_each_step_of_a_stencil_is_one_pass(rng):
    u = rng.standard_normal((200, 200))

    steps = kernels(relax, u)

    assert len(steps) <= 5
    assert all(kernel.bytes_moved <= 3 * u.nbytes for kernel in steps)
    assert all(kernel.ops.count("subtract") <= 1 for kernel in steps)


def test_a_gradient_factorises_a_matrix_once(rng):
    def loss(noise, covariance):
        return np.log(np.diag(np.linalg.cholesky(covariance + noise * np.eye(60)))).sum()

    report = fusejit.explain(fusejit.grad(loss), 0.5, np.cov(rng.standard_normal((60, 99))))

    assert report.library_calls.count("cholesky") == 1


def history(x):
    y = np.zeros_like(x)
    for t in range(1, len(x)):
        y[t] = np.tanh(y[t - 1] + x[t])
    return y


def wave(x):
    u = np.zeros_like(x)
    u[:2] = x[:2]
    for t in range(2, len(x)):
        u[t, 1:-1] = u[t - 1, 2:] + u[t - 1, :-2] - u[t - 2, 1:-1] * np.tanh(x[t, 1:-1])
    return u


def windows(x):
    total = np.zeros_like(x)
    for t in range(0, len(x) - 3, 4):
        for column in range(0, 1000, 400):
            total[t : t + 3, column : column + 50] += np.sin(x[t, column : column + 50])
    return total


def sums_added_in_place(x):
    y = x * 2
    for t in range(len(x)):
        y[t, :30] += np.sin(x[t].reshape(30, -1)).sum(axis=1)
        y[t, 1:] = y[t, :-1]
    return y


def lookups(x):
    rows, state = np.argsort(x[:, 0]), x[0]
    for row in rows:
        state = np.tanh(state + x[row])
    return state


def writes_by_index(x):
    rows, y = np.argsort(x[:, 0]), x * 2
    for t in range(1, len(x)):
        y[rows[t]] += np.tanh(y[rows[t - 1]])
    return y


@pytest.mark.parametrize("loop", [history, wave, windows, sums_added_in_place, lookups, writes_by_index])
def test_a_loop_over_slices_and_its_gradient_cost_no_whole_array_a_step(loop, monkeypatch, rng):
    def loss(x):
        return np.sum(loop(x) ** 2)

    copies, copied = [], Planner.copied
    monkeypatch.setattr(
        Planner, "copied", lambda self, value: copies.append(value.nbytes) or copied(self, value)
    )
    x, direction = rng.standard_normal((2, 70, 1200))
    both = fusejit.value_and_grad(loss)

    value, gradient = both(x)

    assert sum(copies) <= 3 * x.nbytes
    assert sum(kernel.bytes_moved > x.nbytes for kernel in kernels(both, x)) <= 5
    np.testing.assert_allclose(value, loss(x))
    change = (loss(x + 1e-7 * direction) - loss(x - 1e-7 * direction)) / 2e-7
    np.testing.assert_allclose(np.sum(gradient * direction), change, rtol=1e-5)


def test_the_gradient_of_a_periodic_stencil_is_one_kernel(rng):
    def loss(u, weights):
        return np.sum(weights * (np.roll(u, 1, 0) + np.roll(u, -2, 1) - 2 * u))

    u, w = rng.standard_normal((2, 300, 300))

    assert len(kernels(fusejit.grad(loss), u, w)) == 1
    np.testing.assert_allclose(fusejit.grad(loss)(u, w), np.roll(w, -1, 0) + np.roll(w, 2, 1) - 2 * w)
