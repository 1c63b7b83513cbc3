"""SciPy's sparse matrices, as arguments, as outside objects and built from traced values."""

import dataclasses

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as sla
from differences import assert_close, assert_compiles, assert_composes, assert_gradient, differences

import fusejit

N = 6
X = np.linspace(0.4, 1.9, N)
DENSE = np.random.default_rng(0).normal(size=(N, N)) * (np.add.outer(X, X**2) * 7 % 2 < 1) + 5 * np.eye(N)
A, M = sp.csr_array(DENSE), sp.csc_matrix(DENSE.T)
BANDS = sp.diags([1.0, 4.0, 2.0], [-1, 0, 2], (N, N))
LU, SOLVE = sla.splu(M), sla.factorized(M)
ROWS, COLUMNS = np.array([0, 0, 1, 2, 2, 5]), np.array([0, 0, 3, 2, 1, 4])
FORMATS = ["csr", "csc", "coo", "dia", "bsr", "lil", "dok"]


def with_new_data(x):
    b = A.copy()
    b.data = b.data * x[b.indices]
    b.data[0] += x[1]
    b *= x[2]
    return sla.spsolve(b, X)


def boundary_rows(x):
    b = (A + sp.diags_array(x)).tolil()
    b[0, :] = 0
    b[0, 0] = x[1]
    b[2, 3] += x[0]
    b.setdiag(x[:2], 4)
    return sla.spsolve(b.tocsr(), X)


def finite_elements(x):
    nodes = np.stack([np.arange(N), np.arange(1, N + 1)], 1)
    local = x[:, None, None] * np.array([[1.0, -1], [-1, 1]])
    places = np.repeat(nodes, 2, 1).ravel(), np.tile(nodes, 2).ravel()
    stiffness = sp.coo_matrix((local.ravel(), places), shape=(N + 1, N + 1)).tocsr()
    free = np.arange(1, N + 1)
    return sla.spsolve(stiffness[free][:, free], X)


def implicit_steps(x):
    lu = sla.splu((sp.eye(N) + 0.1 * x[0] * BANDS).tocsc())
    return fusejit.scan(lambda u, _: (lu.solve(np.sin(u)), None), x, length=5)[0]


def complex_system(x):
    b = (A * (x[0] + 1j * x[1]) + M).tocsc()
    z = sla.spsolve(b, b.T @ (x * 1j)) + sla.splu(b).solve(x + 1j, "H") + sla.splu(b).solve(x, "T")
    return z.real + 2 * z.imag


CASES = {
    "product": lambda x: A @ np.sin(x),
    "transposed": lambda x: A.T @ x + M.transpose().dot(x**2),
    "from the left": lambda x: x @ A + np.outer(x, x) @ M,
    "matrix operand": lambda x: A @ np.outer(x, x[:2]),
    "star of a matrix": lambda x: M * x + x * M,
    "stencil": lambda x: BANDS @ x**2 + BANDS.T @ x + (BANDS @ np.outer(x, x))[1],
    "scaled": lambda x: (x[0] * A / x[1]) @ x - (-M) @ x,
    "sums": lambda x: (x[0] * A - M + BANDS * x[1]) @ x,
    "a zero that has a gradient": lambda x: (M + (x[0] - X[0]) * BANDS) @ x,
    "products": lambda x: (A.T @ sp.diags_array(x) @ A) @ x,
    "multiply": lambda x: A.multiply(x) @ x + (A * (A * x[0])) @ x,
    "triplets": lambda x: sp.csr_array((x, (ROWS, COLUMNS)), shape=(N, N)) @ x,
    "compressed": lambda x: sp.csr_matrix((x[A.indices] * A.data, A.indices, A.indptr), shape=A.shape) @ x,
    "diagonals": lambda x: sp.diags([x[1:], -2.0, x[:-2]], [-1, 0, 2], shape=(N, N)) @ x,
    "made inside": lambda x: sp.eye(N, k=1, format="csr") @ x + x @ sp.diags([2.0], [1], (N, N)),
    "made inside and scaled": lambda x: (x[0] * sp.eye(N) + sp.eye(N, k=1) * x[1]).dot(x),
    "kron": lambda x: sp.kron(sp.diags(x[:2]), sp.eye(3, k=1) * x[3] + sp.eye(3)) @ x,
    "blocks": lambda x: sp.bmat([[A * x[0], None], [sp.diags(x), M]]) @ np.tile(x, 2),
    "pieces": lambda x: (
        sp.tril(A * x[0])[1:, ::2].toarray().sum(1) + (A * x[1]).diagonal(1) + (A * x[2])[1, 1]
    ),
    "totals": lambda x: A.multiply(x).sum(axis=0) * (M * x[0]).sum(),
    "spsolve": lambda x: sla.spsolve(A, x) + sla.spsolve(M * x[0], np.outer(x, x[:2]))[:, 1],
    "splu": lambda x: sla.splu(M + sp.diags(x)).solve(x, trans="T"),
    "constant factors": lambda x: sla.splu(sp.eye(N, format="csc") * 2).solve(x) + sla.factorized(M)(x),
    "outside factors": lambda x: LU.solve(x**2) + LU.solve(x, "T") + SOLVE(x),
    **{
        f.__name__: f for f in (with_new_data, boundary_rows, finite_elements, implicit_steps, complex_system)
    },
}
QUICK = ("product", "stencil", "splu", "outside factors", "finite_elements", "a zero that has a gradient")


@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.slow) for x in CASES]
)
def test_values_and_gradients_with_no_trace_on_each_call(name):
    assert_compiles(CASES[name], X)
    assert_gradient(CASES[name], X)
    loss = lambda x: np.sum(CASES[name](x) ** 2)
    assert_close(fusejit.grad(loss)(X), differences(loss, X), 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["transposed", "splu", "outside factors"])
def test_composes_with_every_transformation(name):
    assert_composes(CASES[name], X)


@pytest.mark.parametrize("flavour", ["array", "matrix"])
@pytest.mark.parametrize("layout", FORMATS)
def test_other_matrices_of_one_size_cost_no_trace(layout, flavour):
    plain = lambda a, x: a @ x + a.T @ x
    compiled, kind = fusejit.jit(plain, strict=True), getattr(sp, f"{layout}_{flavour}")
    for k in range(4):
        a, traces = kind(np.roll(DENSE, 0 if layout == "dia" else k, 1) * (k + 1)), fusejit.stats().traces
        assert_close(compiled(a, X), plain(a, X), 1e-14)
    assert fusejit.stats().traces == traces


def test_an_outside_matrix_may_be_edited_or_replaced():
    held = [A.copy()]
    plain = lambda x: (held[0] + M) @ x + sla.spsolve(held[0], x)
    compiled = fusejit.jit(plain, strict=True)
    edits = [lambda a: a.data.__imul__(2), lambda a: a.setdiag(9), lambda a: held.insert(0, a[::-1])]
    for edit in edits * 2:
        for _ in range(3):
            assert_close(compiled(X), plain(X), 1e-12)
        edit(held[0])


def test_gradient_with_respect_to_the_matrix_has_its_pattern():
    loss = lambda a, b: np.sum(sla.spsolve(a, a.T @ b) ** 2)
    got = fusejit.grad(loss)(A, X)
    assert type(got) is type(A) and (got.indices == A.indices).all()
    like = lambda data: sp.csr_array((data, A.indices, A.indptr))
    assert_close(got.data, differences(lambda data: loss(like(data), X), A.data), 1e-7)


def test_a_matrix_in_a_model_is_a_setting():
    model = dataclasses.make_dataclass("Model", ["w", "a"])(X, A)
    assert_close(fusejit.grad(lambda m: (m.a @ m.w).sum())(model).w, DENSE.sum(0), 1e-12)


@pytest.mark.parametrize(
    "plain",
    [
        lambda x: A * x[0] - A * 0.4 + sp.diags(x),
        lambda x: (M * x[0]).T,
        lambda x: sp.coo_array((x, (ROWS, COLUMNS))),
        lambda x: sp.diags(x).tolil(),
        lambda x: (A * x[0]).maximum(-1.0),
    ],
)
def test_a_returned_matrix_is_the_one_that_scipy_builds(plain):
    compiled = fusejit.jit(plain, strict=True)
    for x in (X, X + 1, X):
        got, want = compiled(x), plain(x)
        assert (type(got), got.nnz, got.dtype) == (type(want), want.nnz, want.dtype)
        np.testing.assert_array_equal(got.toarray(), want.toarray())


def test_what_has_no_rule_is_a_host_call_with_no_gradient():
    f = lambda x: sla.cg(A.T @ A * x[0], X, rtol=1e-12)[0] * (A * x[1]).max() * sla.norm(M)
    assert_compiles(f, X)
    with pytest.raises(fusejit.TraceError, match="has no gradient"):
        fusejit.grad(lambda x: f(x).sum())(X)


@pytest.mark.parametrize(
    "change", [lambda a, x: a.setdiag(x), lambda a, x: a.data.__imul__(x[0]), lambda a, x: a.__imul__(2)]
)
def test_a_change_to_an_argument_reaches_it(change):
    def plain(a, x):
        before = a @ x
        change(a, x)
        return before + a @ x

    compiled, ours, theirs = fusejit.jit(plain, strict=True), A.copy(), A.copy()
    for _ in range(3):
        assert_close(compiled(ours, X), plain(theirs, X), 1e-14)
        assert_close(ours.toarray(), theirs.toarray(), 1e-14)


def test_a_singular_matrix_is_reported_as_scipy_does():
    solve = fusejit.jit(lambda x: sla.spsolve(sp.diags(x).tocsr(), x), strict=True)
    factor = fusejit.jit(lambda x: sla.splu(sp.diags(x).tocsc()).solve(x), strict=True)
    for _ in range(2):
        assert_close(solve(X) + factor(X), np.full(N, 2), 1e-14)
    with pytest.warns(sla.MatrixRankWarning):
        assert np.isnan(solve(X - X[0])).all()
    with pytest.raises(RuntimeError, match="singular"):
        factor(X - X[0])


def test_a_vector_of_the_wrong_length_is_an_error():
    with pytest.raises(ValueError, match="dimension mismatch"):
        fusejit.jit(lambda x: A @ x)(X[1:])


def test_a_custom_rule_may_take_and_use_sparse_objects():
    solve = fusejit.custom_vjp(lambda a, b: sla.gmres(a, b, rtol=1e-13)[0])
    solve.defvjp(lambda a, b: (solve(a, b), a), lambda a, g: (None, sla.gmres(a.T, g, rtol=1e-13)[0]))
    loss = lambda x: np.sum(solve(A, x**2) ** 2)
    gradient = fusejit.grad(loss)
    for _ in range(3):
        assert_close(gradient(X), differences(loss, X), 1e-6)
