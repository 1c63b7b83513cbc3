"""The gradients that docs/numpy.md promises where finite differences say nothing."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import fusejit

nan, inf = np.nan, np.inf


def gradient(function, x, *args):
    return fusejit.grad(function)(np.array(x, float), *args)


@pytest.mark.parametrize("columns", [3, 40])  # fused, and a library call
def test_rows_with_missing_data_drop_out_of_a_product(columns, rng):
    X, y, w = rng.standard_normal((60, columns)), rng.standard_normal(60), rng.standard_normal(columns)
    X[3, 1] = y[7] = nan
    known = ~np.isnan(X @ w - y)

    of_w, of_X = fusejit.grad(lambda w, X: np.nansum((X @ w - y) ** 2), (0, 1))(w, X)

    residual = np.where(known, X @ w - y, 0)
    assert_allclose(of_w, 2 * residual[known] @ X[known], equal_nan=False)
    assert_allclose(of_X, 2 * np.outer(residual, w), equal_nan=False)


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: (x @ np.ones((20, 20)))[1:],
        lambda x: np.cumsum(x[::-1], axis=0)[:-1],
        lambda x: np.cumprod(x[::-1], axis=0)[:-1],
        lambda x: np.sort(x, axis=0)[1:],
        lambda x: abs(np.fft.fft(x)[1:] + 1),
        lambda x: np.linalg.inv(x[:, :4].reshape(6, 2, 2) + np.eye(2) * 9)[1:],
    ],
)
def test_a_row_dropped_after_a_library_call_has_no_gradient(mix, rng):
    x = rng.uniform(1, 2, (6, 20))
    broken = np.concatenate([np.zeros((1, 20)), x[1:]])
    x[0] = 0.5

    def loss(x):
        return mix(np.sqrt(x)).sum()

    assert not gradient(loss, broken)[0].any()
    assert_allclose(gradient(loss, broken)[1:], gradient(loss, x)[1:], equal_nan=False)


@pytest.mark.parametrize(
    ("function", "x", "want"),
    [
        (lambda x: np.log(x)[np.array([1, 1])].sum(), [0, 2], [0, 1]),
        (lambda x: np.log(x)[x > 0].sum(), [0, 2], [0, 0.5]),
        (lambda x: np.log(x[x > 0]).mean(), [0, -1, 2], [0, 0, 0.5]),
        (lambda x: np.nanmax(np.sqrt(x)), [-1, 4], [0, 0.25]),
        (lambda x: np.nanmean(np.sqrt(x)), [-1, 4], [0, 0.25]),
        (lambda x: np.sum(np.log(x), where=x > 0), [0, 2], [0, 0.5]),
        (lambda x: np.hypot(x[0], x[1]), [0, 0], [0, 0]),
        (lambda x: np.linalg.norm(x, 3), [0, 0], [0, 0]),
        (lambda x: (x**0 + 0.0 ** x[1]).sum(), [0, 2], [0, 0]),
        (np.linalg.det, [[1, 2], [2, 4]], [[4, -2], [-2, 1]]),
        (lambda x: np.linalg.eigvalsh(x).sum(), [[2, 0], [0, 2]], [[1, 0], [0, 1]]),
        (lambda x: np.linalg.cholesky(x)[1, 0], [[4, 2], [2, 5]], [[-1 / 8, 0], [1 / 2, 0]]),
        (lambda x: np.sort(x) @ np.array([1, 10, 100]), [3, 1, 1], [100, 1, 10]),
        (lambda x: np.interp(x, [0, 1, 2], [0, 1, 5]).sum(), [0, 1, 2, 3], [1, 4, 4, 0]),
        (lambda x: np.sinc(x).sum(), [0, 1e-9], [0, -(np.pi**2) / 3 * 1e-9]),
        (special.logsumexp, [3, 3, -inf], [0.5, 0.5, 0]),
    ],
)
def test_gradient_at_a_singular_point(function, x, want):
    assert_allclose(gradient(function, x), want, atol=1e-14, equal_nan=False)


def test_a_complex_gradient_points_uphill():
    z = np.array([3 - 4j])
    assert_allclose(fusejit.grad(lambda z: np.sum(np.abs(z) ** 2))(z), 2 * z)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: special.gammainc(x, 1.0).sum(), "gammainc"),
        (lambda x: np.linalg.qr(x).R.sum(), "qr"),
        (lambda x: np.linalg.svd(x).Vh.sum(), "singular vectors"),
    ],
)
def test_a_missing_rule_is_named(function, name, rng):
    x = rng.uniform(1, 2, (2, 3))
    assert_allclose(fusejit.jit(function, strict=True)(x), function(x))
    with pytest.raises(fusejit.TraceError, match=name):
        gradient(function, x)
