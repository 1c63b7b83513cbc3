"""`jvp`, `jacobian` and `hessian`, dense and sparse, against closed forms and a complex step."""

import pickle
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, special

import fusejit
from fusejit import grad, hessian, jacobian, jit, jvp, vmap
from fusejit.passes import colouring, jacobians
from fusejit.passes.sparsity import Pattern


def by_complex_step(f, x):
    columns = [np.imag(f(x + 1e-30j * step.reshape(x.shape))) * 1e30 for step in np.eye(x.size)]
    return np.moveaxis(columns, 0, -1).reshape(np.shape(columns[0]) + x.shape)


def valley(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@pytest.mark.parametrize(
    ("inputs", "outputs"), [((2, 2), (3, 9)), ((4, 5), (3, 9)), ((4, 5), (2,)), ((6, 5), (3, 6))]
)
@pytest.mark.parametrize(
    ("order", "backend"),
    [("C", "cpu"), ("F", "numpy"), pytest.param("F", "cuda-emulator", marks=pytest.mark.slow)],
)
def test_either_mode_with_few_or_many_seeds(inputs, outputs, order, backend, rng):
    x, w = np.asarray(rng.random(inputs), order=order), rng.random((*outputs, *inputs))

    def f(x):
        return np.sin(np.tensordot(w, x * x[::-1]))

    assert_allclose(jacobian(f, backend=backend)(x), by_complex_step(f, x), atol=1e-13)


def test_containers_settings_and_aux():
    def f(p, x):
        return {"y": p["w"] * x ** p["n"], "count": 3}, "aux"

    found, aux = jacobian(f, (0, 1), has_aux=True)({"w": np.ones(2, np.float32), "n": 2}, 3.0)

    (of_p, of_x), (zeros, _) = found["y"], found["count"]
    assert (of_p["w"].tolist(), of_p["n"], of_x.tolist(), aux) == ([[9, 0], [0, 9]], 2, [6, 6], "aux")
    assert (of_p["w"].dtype, zeros["w"].tolist()) == (np.float32, [0, 0])


def test_a_hessian_has_a_block_for_each_pair_of_arguments():
    (xx, xy), (yx, yy) = hessian(lambda x, y: (x**2).sum() * y**3, (0, 1))(np.array([1.0, 2]), 2.0)
    assert (xx.tolist(), xy.tolist(), yx.tolist(), yy) == ([[16, 0], [0, 16]], [24, 48], [24, 48], 60)


@pytest.mark.parametrize("n", [2, 40])
@pytest.mark.parametrize("cut", [0, 1])  # forward, and reverse
@pytest.mark.parametrize("is_sparse", [False, True])
def test_a_nan_stays_in_its_own_entry(n, cut, is_sparse):
    x = np.append([0, -1], np.full(n, 4.0))

    found = jacobian(lambda x: np.sqrt(x)[: len(x) - cut], sparse=is_sparse)(x)

    assert_array_equal(
        found.toarray() if is_sparse else found, np.diag([np.inf, np.nan, *[0.25] * n])[: n + 2 - cut]
    )


@pytest.mark.parametrize("shape", [(3, 3), (200, 150), (150, 200)])
def test_a_nan_in_a_matrix_stays_in_its_own_entry(shape, rng):
    a = rng.random(shape)
    a[1, 2] = np.nan
    assert_array_equal(jacobian(lambda x, a: a @ x, backend="numpy")(np.ones(shape[1]), a), a)


def test_a_column_computes_only_what_it_reaches():
    def peaks(p, x):
        return p[0] + p[1] * x + np.exp(p[2] * x) + np.sin(x)

    (kernel,) = fusejit.explain(jacobian(peaks), np.ones(3), np.ones(1000)).kernels

    assert "sin" not in kernel.ops and "cos" not in kernel.ops and "where" not in kernel.ops


@pytest.mark.parametrize("cut", [0, 1])
def test_blocks_give_the_same_matrix_and_compose(cut, backend, monkeypatch, rng):
    monkeypatch.setattr(jacobians, "LARGEST_WHOLE_BATCH", 2000)
    monkeypatch.setattr(jacobians, "BLOCK_BYTES", 100)
    x = rng.random(23)

    def f(x):
        return (x**2 * np.roll(x, 1))[cut:]

    def diagonal_and_rest(x):
        return np.sum((2 * x * np.roll(x, 1) + x**2)[cut:])

    assert_allclose(jacobian(f, backend=backend)(x), by_complex_step(f, x))
    if backend != "cpu":
        return
    total = lambda x: jacobian(f)(x).sum()
    assert_allclose(grad(total, backend="numpy")(x), by_complex_step(diagonal_and_rest, x))
    assert_allclose(jvp(total, (x,), (x,), backend="numpy")[1], 2 * diagonal_and_rest(x))


def peak_bytes(f, *args):
    for _ in range(3):  # two traces, and then the plan is compiled
        f(*args)
    tracemalloc.start()
    try:
        f(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.slow
def test_memory_is_the_result_and_one_block(rng):
    n, data = 401, rng.random((20_000, 401))
    curvature = hessian(lambda w, data: np.log1p(np.exp(data @ w)).sum())
    assert peak_bytes(curvature, np.zeros(n), data) < 8 * n * n + 8_000_000  # all seeds at once take 64 MB


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_forward_mode_stores_no_states(loop):
    def f(x):
        if loop == "scan":
            return fusejit.scan(lambda x, _: (np.sin(x), None), x, length=2000)[0]
        return fusejit.while_loop(lambda s: s[0] < 2000, lambda s: (s[0] + 1, np.sin(s[1])), (0, x))[1]

    x = np.ones(1000)
    assert peak_bytes(lambda: jvp(f, (x,), (x,))) < 20 * x.nbytes


def test_third_derivatives_in_any_order(rng):
    x, v = rng.random(3), rng.random(3)
    f = lambda x: np.exp(x @ x / 2)
    eye = np.eye(3)
    want = f(x) * (np.outer(x, v) + np.outer(v, x) + (x @ v) * (eye + np.outer(x, x)))

    assert_allclose(jvp(hessian(f), (x,), (v,))[1], want)
    assert_allclose(hessian(lambda x: jvp(f, (x,), (v,))[1])(x), want)
    assert_allclose(fusejit.vjp(jacobian(grad(f)), x)[1](np.outer(v, eye[0]))[0], want[0])
    assert_allclose(vmap(jit(jacobian(hessian(f))))(x[None])[0] @ v, want)


def test_jvp_has_the_results_types_and_traces_nothing_when_warm():
    def f(p, z):
        return p["w"] * p["n"], z * np.conj(z), p["w"].argmax()

    primals, tangents = ({"w": np.ones(2, np.float32), "n": 3}, 1 + 2j), [{"n": None, "w": np.arange(2)}, 1j]
    for _ in range(3):
        traces = fusejit.stats().traces
        _, (first, second, third) = jvp(f, primals, tangents)

    assert (first.dtype, first.tolist(), second, third) == (np.float32, [0, 3], 4, 0)
    assert fusejit.stats().traces == traces


def test_a_tangent_of_none_is_never_multiplied():
    assert jvp(lambda x, y: np.sqrt(x) + y, (0.0, 1.0), (None, 2.0)) == (1, 2)


def solver_with_rule():
    solve = fusejit.custom_vjp(lambda a, b: np.linalg.inv(a) @ b)

    def backward(saved, g):
        of_b = solve(saved[0].T, g)
        return -np.outer(of_b, saved[1]), of_b

    solve.defvjp(lambda a, b: (solve(a, b), (a, solve(a, b))), backward)
    return solve


def test_a_custom_rule_is_transposed(rng):
    solve, b = solver_with_rule(), rng.random(3)
    system = lambda x: np.diag(2 + x) + np.outer(x, x[::-1])
    x, halved = rng.random(3), fusejit.custom_vjp(np.sin)
    halved.defvjp(lambda x: (np.sin(x), None), lambda _, g: (g / 2,))

    assert_allclose(
        jacobian(lambda x: solve(system(x), b))(x),
        by_complex_step(lambda x: np.linalg.solve(system(x), b), x),
    )
    assert jvp(halved, (1.0,), (3.0,))[1] == 1.5


@pytest.mark.parametrize(
    "rule", [lambda g: np.clip(g, -0.5, 0.5), lambda g: np.sign(g) / 2, lambda g: g * g / 2]
)
def test_a_rule_that_is_not_linear_has_only_reverse_mode(rule):
    f = fusejit.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (rule(g),))
    x = np.ones(2)

    assert_allclose(jacobian(f)(x), np.eye(2) / 2)
    with pytest.raises(fusejit.TraceError, match="not linear in its cotangent"):
        jvp(f, (x,), (x,))
    with pytest.raises(fusejit.TraceError, match="not linear in its cotangent"):
        jacobian(f, sparse=True)(x)


def test_a_missing_rule_matters_only_if_the_tangent_is_needed():
    assert jvp(lambda a: a * (special.gammainc(a, 1.0) > 0), (2.0,), (1.0,))[1] == 1
    with pytest.raises(fusejit.TraceError, match="gammainc has no gradient rule"):
        jvp(lambda a: special.gammainc(a, 1.0), (2.0,), (1.0,))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: jvp(np.sin, np.ones(2), np.ones(2)), TypeError, "must be tuples"),
        (lambda: jvp(np.add, (1.0, 2.0), (1.0,)), ValueError, r"structure \(\*, \*\), not \(\*,\)"),
        (
            lambda: jvp(np.add, (1.0, np.ones(2)), (1.0, 1.0)),
            ValueError,
            r"tangents\[1\] .* \(2,\), not \(\)",
        ),
        (lambda: jvp(np.sin, (1.0,), (1j,)), TypeError, r"tangents\[0\] must be real"),
        (lambda: jvp(np.sin, (1,), (1.0,)), TypeError, "argument 0.* has dtype int64"),
        (lambda: jacobian(lambda z: z)(1j), TypeError, r"argument 0 \(z\) is complex"),
        (lambda: jacobian(lambda x: "x")(1.0), TypeError, "numeric result"),
        (lambda: jacobian(np.sin, 1)(1.0), TypeError, "argnums is 1"),
        (
            lambda: hessian(valley)(np.ones(3_000_000)),
            MemoryError,
            r"argument 0 \(x\).*72,000 GB.*sparse=True",
        ),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def smoothed(x):
    return fusejit.scan(lambda last, now: (now, now * last), x[0], x)[1]


def relaxed(x):
    return fusejit.scan(lambda u, _: (u + np.sin(np.roll(u, 1)), None), x, length=3)[0]


def scattered(x):
    y = x**2
    y[np.array([0, 5, 0])] = x[7:10]
    np.add.at(y, np.array([1, 1, 2]), x[20:23])
    return y


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.diff(np.pad(x, 1) ** 2, 2),
        lambda x: np.append(x[0] * x[1:] ** 2, np.sum(x**2)),
        lambda x: (x.reshape(-1, 10) ** 2).sum(axis=0),
        lambda x: np.cumsum(x.reshape(-1, 4), axis=1),
        lambda x: np.linalg.inv(x.reshape(-1, 2, 2) + np.eye(2)),
        lambda x: (np.eye(len(x), k=2) + np.eye(len(x))) @ x,
        lambda x: np.triu(x.reshape(-1, 10)),
        lambda x: np.floor(x) + np.exp(1j * x[::-1]),
        smoothed,
        relaxed,
        lambda x: fusejit.scan(lambda s, row: (np.sin(s) + row, None), x[:4], x.reshape(-1, 4))[0],
        scattered,
    ],
)
def test_a_sparse_jacobian_stores_exactly_the_entries(f, rng):
    x = rng.uniform(0.1, 0.9, 200)
    found, want = (
        jacobian(f, sparse=True, backend="numpy")(x),
        jacobian(f, backend="numpy")(x).reshape(-1, 200),
    )

    assert type(found) is sparse.csr_array and found.has_canonical_format
    assert_allclose(found.toarray(), want, atol=1e-12)
    assert found.nnz == np.count_nonzero(want)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.where(x > 0, np.roll(x, 1), x**2),
        lambda x: np.maximum(x, np.roll(x, 2)),
        lambda x: fusejit.cond(x[0] > 0, lambda: x**2, lambda: x[::-1]),
        lambda x: x**2 if x[0] > 0 else x[::-1] * 2,
        lambda x: np.sort(x.reshape(-1, 3)),
        lambda x: x[np.argmax(x)] * x,
    ],
)
def test_one_pattern_holds_for_every_input(f, rng):
    derivative, dense, patterns = jacobian(f, sparse=True), jacobian(f, backend="numpy"), set()
    for call, sign in enumerate([1, 1, -1, 1]):
        x = np.append(sign, rng.normal(size=11))
        traces = fusejit.stats().traces
        found = derivative(x)
        assert call < 2 or fusejit.stats().traces == traces
        assert_allclose(found.toarray(), dense(x).reshape(12, 12))
        patterns.add((found.indptr.tobytes(), found.indices.tobytes()))
        found.eliminate_zeros()  # the caller owns all of it
    assert len(patterns) == 1


def test_the_pattern_follows_index_arrays_that_are_data(rng):
    def energy(x, edges):
        return np.sum((x[edges[0]] - x[edges[1]]) ** 2) / 2

    x, curvature = rng.random(500), hessian(energy, sparse=True)
    for _ in range(2):
        edges = rng.integers(0, 500, (2, 1000))
        incidence = np.eye(500)[edges[0]] - np.eye(500)[edges[1]]
        for _ in range(3):
            traces, found = fusejit.stats().traces, curvature(x, edges)
            assert_allclose(found.toarray(), incidence.T @ incidence)
        assert found.nnz <= 2500 and fusejit.stats().traces == traces


@pytest.mark.parametrize(
    ("transform", "f"),
    [(jacobian, lambda x: np.append(x[0] * x[1:] ** 2, np.sum(x**2))), (hessian, lambda x: x[0] * valley(x))],
)
def test_a_dense_row_and_column_cost_a_few_passes(transform, f, backend, rng):
    x, derivative = rng.random(400), transform(f, sparse=True, backend=backend)

    assert_allclose(derivative(x).toarray(), transform(f, backend="numpy")(x), atol=1e-9)
    assert fusejit.explain(derivative, x).bytes_moved < 300 * x.nbytes  # the dense matrix alone has 400


def test_symmetry_is_not_assumed_of_a_custom_rule():
    f = fusejit.custom_vjp(lambda x: np.sum(x))
    f.defvjp(lambda x: (np.sum(x), x), lambda x, g: (g * np.roll(x, 1),))
    assert_allclose(hessian(f, sparse=True)(np.ones(5)).toarray(), np.roll(np.eye(5), 1, axis=0))


def test_star_colours_are_fewer_and_leave_every_entry_readable(rng):
    adjacent = np.eye(300, dtype=bool) | (rng.random((300, 300)) < 0.01)
    adjacent |= adjacent.T
    pattern = Pattern.of(*np.nonzero(adjacent), 300, 300)

    colours = colouring.star_colours(pattern)

    is_alone = ((adjacent @ np.eye(300, dtype=int)[colours]) == 1)[:, colours]
    assert (is_alone | is_alone.T)[adjacent].all()
    assert colours.max() < colouring.column_colours(pattern).max()


def test_a_sparse_matrix_inside_a_compiled_function(rng):
    derivative = jacobian(lambda x: x.ravel() * np.roll(x.ravel(), 1), sparse=True)
    x, v = np.asfortranarray(rng.random((2, 3))), rng.random(6)
    want = np.diag(np.roll(x.ravel(), 1)) + x.reshape(6, 1) * np.roll(np.eye(6), 1, axis=0)

    def uses(x):
        matrix = derivative(x)
        return matrix, matrix @ v, v @ matrix, matrix.toarray()

    for compiled in [jit(uses, strict=True)] * 3:
        matrix, right, left, dense = compiled(x)
        assert_allclose([matrix.toarray(), dense], [want, want])
        assert_allclose([right, left], [want @ v, v @ want])
    assert pickle.loads(pickle.dumps(hessian(valley, sparse=True)))(v).nnz == 16


def test_the_entries_of_a_sparse_matrix_have_derivatives(rng):
    x, v = rng.random((2, 5))
    total = lambda x: np.sum(jacobian(lambda x: x**3, sparse=True)(x) @ v)

    assert_allclose(grad(total)(x), 6 * x * v)
    assert_allclose(jvp(total, (x,), (v,))[1], 6 * x @ v**2)
    assert_allclose(vmap(total)(np.stack([x, v])), [3 * x**2 @ v, 3 * v**2 @ v])


def with_a_running_total(x):
    (_, total), products = fusejit.scan(
        lambda s, now: ((now, s[1] + now**2), now * s[0]), (x[0], 0 * x[0]), x
    )
    return np.append(products, total)


@pytest.mark.parametrize("f", [lambda x: (x - x.mean())[:3], with_a_running_total])
def test_a_long_sum_on_the_way_does_not_make_the_pattern_dense(f, rng):
    x, v = rng.random((2, 30_000))
    found = jacobian(f, sparse=True)(x)

    assert found.nnz <= 3 * x.size
    assert_allclose(found @ v, np.imag(f(x + 1e-30j * v)) * 1e30)


def test_a_matrix_that_is_not_sparse_is_named():
    with pytest.raises(MemoryError, match=r"argument 0 \(x\) is not sparse"):
        jacobian(lambda x: x - x.mean(), sparse=True)(np.ones(30_000))


def test_a_check_of_the_argument_leaves_one_pattern_for_both_branches():
    def f(x):
        if x[0] < 0:
            raise ValueError(f"{x[0]} is negative")
        return x**2 if x[1] > 0 else x[::-1]

    jacobian = fusejit.jacobian(f, sparse=True)
    for sign, want in [(1, [[6, 0], [0, 2]]), (-1, [[0, 1], [1, 0]])] * 2:
        matrix = jacobian(np.array([3.0, sign]))
        assert (matrix.nnz, matrix.toarray().tolist()) == (4, want)
    with pytest.raises(ValueError, match=r"-3\.0 is negative"):
        jacobian(np.array([-3.0, 1]))
