"""Second derivatives at ties, kinks and singular matrices: the true value or NaN, never a wrong number."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special
from scipy.spatial.distance import cdist

import fusejit
from fusejit import grad, hessian, jacobian

norm, eigvalsh = np.linalg.norm, np.linalg.eigvalsh


def reverse_twice(f):
    product = grad(lambda x, v: np.sum(grad(f)(x) * v), backend="numpy")

    def matrix(x):
        return np.reshape([product(x, v.reshape(x.shape)) for v in np.eye(x.size)], x.shape * 2)

    return matrix


each_way = pytest.mark.parametrize("second", [lambda f: hessian(f, backend="numpy"), reverse_twice])


def by_differences(f, x, h=1e-3):
    """Of the plain function, extrapolated."""
    steps = np.eye(x.size).reshape(-1, *x.shape)

    def estimate(h):
        corners = [(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)]
        rows = [[sum(s * f(x + h * (i * a + j * b)) for i, j, s in corners) for a in steps] for b in steps]
        return np.reshape(rows, x.shape * 2) / (4 * h * h)

    return (4 * estimate(h) - estimate(2 * h)) / 3


def log_sum_exp(x):
    peak = x.max(keepdims=True)
    return peak[0] + np.log(np.exp(x - peak).sum())


def log_add_exp(x):
    peak = np.maximum(x[0], x[1])
    return peak + np.log(np.exp(x[0] - peak) + np.exp(x[1] - peak))


TRUE_AT_ZERO = [
    lambda x: np.exp(-0.5 * norm(x) ** 2),
    lambda x: np.exp(-((norm(x) / 3) ** 2)) + norm(x) ** 4,
    lambda x: (lambda r: np.exp(-0.5 * r * r))(norm(x)),
    lambda x: np.square(np.std(x)),
    lambda x: np.exp(-(cdist(x[:, None], x[:2, None]) ** 2)).sum(),
    lambda x: np.sum(abs(x) ** 2) + np.hypot(x[0], x[1]) ** 2 + abs(x[1] + 1j * x[2]) ** 2,
    lambda x: fusejit.scan(lambda s, v: (s + abs(v) ** 2, None), 0.0, x)[0],
    lambda x: np.sum(np.sort(x) ** 2),
    lambda x: np.prod(x + np.array([0, 0, 2])) + np.cumprod(x).sum(),
    lambda x: np.sum(np.sinc(x) + x**0),
    special.logsumexp,
    log_sum_exp,
    log_add_exp,
]
# Each is smooth, but made of pieces that are not.
TRUE_OR_NAN_AT_ZERO = [
    lambda x: np.cos(norm(x)),
    lambda x: np.cos(norm(x[:1], 3)) + x[1],
    lambda x: np.cos(np.std(x)),
    lambda x: np.cos(np.hypot(x[0], x[1])),
    lambda x: np.sum(np.cosh(np.copysign(x, -1))),
    lambda x: np.sum(abs(x**2)),
    lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))),
    lambda x: np.maximum(x[0], x[1]) * np.minimum(x[0], x[1]),
    lambda x: np.sum(np.clip(x, 0, 1) ** 2 + np.clip(x, -1, 0) ** 2),
    lambda x: np.ptp(x[:2]) ** 2,
    lambda x: np.sum(np.cos(x * np.sign(x))),
    lambda x: np.sum(x * x * (np.heaviside(x, 0) + np.heaviside(-x, 0))),
    lambda x: log_sum_exp(x[:2]) + (x[:2].max(keepdims=True)[0] - x[:2].mean()) ** 2,
    lambda x: np.ptp(x[0] * np.array([2.0, 3.0])) ** 2,
    lambda x: np.sum(np.maximum(x[[0, 0]] ** 2, 0)),
    lambda x: (np.maximum.accumulate(x)[1] - np.minimum.accumulate(x)[1]) ** 2,
]


@each_way
@pytest.mark.parametrize("f", TRUE_AT_ZERO)
def test_the_true_value_at_a_kink_that_cancels(f, second):
    assert_allclose(second(f)(np.zeros(3)), by_differences(f, np.zeros(3)), atol=1e-6, equal_nan=False)


@each_way
@pytest.mark.parametrize("f", TRUE_OR_NAN_AT_ZERO)
def test_no_wrong_number_at_a_kink_and_no_nan_beside_it(f, second):
    curvature, beside = second(f), np.array([0.3, -0.2, 0.5])
    found = curvature(np.zeros(3))

    known = ~np.isnan(found)
    assert_allclose(found[known], by_differences(f, np.zeros(3))[known], atol=1e-6)
    assert_allclose(curvature(beside), by_differences(f, beside), atol=1e-6, equal_nan=False)


def raised_at(x):
    y = x.copy()
    np.maximum.at(y, [0, 0], x[1] * x[2:] + 1)
    return np.sum(y**3)


LASTING_TIES = [
    raised_at,
    lambda x: np.sum(np.maximum(x, x[::-1]) ** 3),
    lambda x: np.sin(x[[2, 0, 2]] * x[1]).min() ** 2,
    lambda x: np.sum(np.exp(-abs(x[:, None] - x))),
    lambda x: np.sum(np.exp(-norm(np.stack([x, x**2], 1)[:, None] - np.stack([x, x**2], 1), axis=2))),
    lambda x: np.sum(np.cos(np.maximum(np.maximum(x, 0) * x[0], 0))),
    lambda x: np.sum(np.exp(abs(x * (x > 0)))),
    lambda x: np.sum(np.exp(abs(np.pad(x, 1)))),
]


@each_way
@pytest.mark.parametrize("f", LASTING_TIES)
def test_a_tie_that_lasts_is_no_kink(f, second):
    x = np.array([0.3, -0.2, 0.5])
    assert_allclose(second(f)(x), by_differences(f, x), atol=1e-6, equal_nan=False)


def test_a_kink_keeps_its_first_derivative_and_spoils_only_its_own_entry(backend):
    x = np.array([0.0, 2.0])
    slopes = grad(lambda x: np.sum(np.maximum(x, 0) * (1 + x)))

    found, aux = jacobian(lambda x: (slopes(x), slopes(x)), has_aux=True, backend=backend)(x)

    assert_allclose(found, [[np.nan, 0], [0, 2]])
    assert aux.tolist() == [0.5, 5]


@each_way
@pytest.mark.parametrize("n", [2, 3, 4])
@pytest.mark.parametrize("rank", [0, 1, 2])
def test_the_hessian_of_a_singular_determinant(n, rank, second, rng):
    a = rng.random((n, rank)) @ rng.random((rank, n))
    assert_allclose(
        second(np.linalg.det)(a), by_differences(np.linalg.det, a, 0.5), atol=1e-12, equal_nan=False
    )


def test_the_third_derivative_of_a_determinant(rng):
    a, e = rng.random((2, 4, 4)) + 1j * rng.random((2, 4, 4))
    third = grad(grad(grad(lambda t, a: np.linalg.det(a + t * e).real)))
    want = 6 * np.linalg.det(e) * np.trace(np.linalg.solve(e, a))

    assert_allclose(third(0.0, a), want.real)
    assert np.isnan(third(0.0, np.outer(a[0], a[1])))
    fusejit.check_grad(np.linalg.det, a.real[:3, :3] + np.eye(3), order=3)


def rotated(values, rng):
    q = np.linalg.qr(rng.normal(size=(len(values),) * 2)).Q
    return (q * values) @ q.T


SPECTRAL = [
    lambda a: np.sum(eigvalsh(a) ** 2),
    lambda a: np.log(np.sum(np.exp(np.linalg.eigh(a, "U").eigenvalues))),
    lambda a: np.sum(np.log(eigvalsh(a))) * a[0, 0],
    lambda a: np.sum(np.linalg.svdvals(a) ** 3),
    lambda a: norm(np.concatenate([a, a[::-1]]), "nuc") + norm(np.concatenate([a, 2j * a], 1), "nuc"),
]


@each_way
@pytest.mark.parametrize("f", SPECTRAL)
def test_symmetric_functions_of_tied_values(f, second, rng):
    curvature = second(f)
    spectra = [[2.0, 2, 2], [1.0, 3, 3], [1, 1 + 1e-12, 3], [1.0, 2, 3]]
    for a in [*map(np.diag, spectra), *[rotated(values, rng) for values in spectra]]:
        assert_allclose(curvature(a), by_differences(f, a), atol=1e-6, equal_nan=False)


def test_one_of_two_tied_eigenvalues_has_no_second_derivative():
    assert not np.isfinite(hessian(lambda a: eigvalsh(a)[-1])(np.eye(2))[1, 0, 1, 0])


def slopes_by_differences(f, a):
    steps = 1e-6 * np.eye(a.size).reshape(-1, *a.shape)
    return np.reshape([(f(a + step) - f(a - step)) / 2e-6 for step in steps], a.shape)


@pytest.mark.parametrize(
    "top",
    [
        lambda a: np.linalg.eigh(a)[1][:, -1],
        lambda a: np.linalg.svd(a)[0][:, 0],
        lambda a: np.linalg.svd(a)[2][0],
        lambda a: (lambda w, v: v[:, np.argmax(w.real)].real)(*np.linalg.eig(a)),
    ],
)
@pytest.mark.parametrize("rest", [2.0, 0.0])
def test_a_simple_vector_beside_tied_ones(top, rest):
    a, weights = np.diag([rest, 7, rest]), np.array([1.0, 2, -1])
    f = lambda a: (top(a) @ weights) ** 2
    want = slopes_by_differences(f, a)

    assert_allclose(grad(f, backend="numpy")(a), want, atol=1e-8, equal_nan=False)
    assert_allclose(fusejit.jvp(f, (a,), (a[::-1],), backend="numpy")[1], np.sum(want * a[::-1]), atol=1e-8)


def test_tied_vectors_give_nan_though_rounding_splits_them(rng):
    def root(a):
        w, v = np.linalg.eigh(a)
        return ((v * np.sqrt(w)) @ v.T)[0, 1]

    assert np.isnan(grad(root)(rotated([1, 2, 2], rng))).any()


def test_the_spectral_radius_whether_real_or_complex():
    f = lambda a: np.abs(np.linalg.eigvals(a)).max()
    gradient = grad(f)
    for a in [np.array([[0.5, 2], [0.3, 0.2]]), np.array([[0.5, -2], [0.3, 0.2]])] * 2:
        assert_allclose(gradient(a), slopes_by_differences(f, a), atol=1e-8)
    assert np.isnan(gradient(np.array([[1.0, 1], [0, 1]]))).all()
    with pytest.raises(np.linalg.LinAlgError, match="infs or NaNs"):
        gradient(np.full((2, 2), np.nan))
