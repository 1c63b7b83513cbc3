"""Compositions on ill-conditioned and extreme inputs keep the digits that the plain call keeps."""

import math
import warnings

import numpy as np
import pytest
import scipy.linalg
from agreement import as_loss, assert_gradients_match_differences, leaves
from scipy import ndimage, special
from scipy.spatial import distance

import fusejit
from fusejit.ops.least_squares import Lstsq

RANDOM = np.random.default_rng(0)
NOISE, SQUARE = RANDOM.standard_normal(12), RANDOM.standard_normal((4, 4))
GRID, OFFSET = 3.0 * np.arange(12), 1e14 + NOISE
TIMES = np.linspace(0, 1, 200)
PEAKED = np.array([0.0, -40.0, -45.0])
TOP = np.iinfo(np.int64).max - np.arange(40)
STEEP = np.tril(RANDOM.standard_normal((40, 40))) * np.where(np.eye(40), 0.05, 1)

# NumPy 2.0 makes bins of no width.
IS_MENDED = np.lib.NumpyVersion(np.__version__) >= "2.1.0"
CASES = {
    "lstsq of an ill-conditioned fit": (np.linalg.lstsq, np.vander(TIMES, 18), np.exp(TIMES)),
    "lstsq of a tiny matrix": (np.linalg.lstsq, 1e-200 * SQUARE[:, :2], 1e100 * SQUARE[:, 2:]),
    "lstsq with a cutoff of zero": (lambda a, b: np.linalg.lstsq(a, b, 0), np.diag([1, 1e-20]), np.ones(2)),
    "lstsq of no rows": (np.linalg.lstsq, np.ones((0, 2)), np.ones(0)),
    "multi_dot across scales": (lambda a, b: np.linalg.multi_dot([a, a, b]), 1e200 * SQUARE, 1e-200 * SQUARE),
    "multi_dot between vectors": (lambda a, v: np.linalg.multi_dot([v, a, a, v]), SQUARE, NOISE[:4]),
    "det of float32 beyond its range": (scipy.linalg.det, np.diag(np.float32([1e30, 1e30]))),
    "det of integers": (lambda a: scipy.linalg.det(a) == -2, np.array([[1, 2], [3, 4]])),
    "solve of a triangle": (scipy.linalg.solve, STEEP, np.ones(40)),
    "inv of a triangle": (scipy.linalg.inv, STEEP),
    "norm of small float16": (np.linalg.norm, np.full(4096, 2.0**-13, np.float16)),
    "nanmedian near overflow": (np.nanmedian, np.array([1.5e308, np.nan, 1.6e308, 1.7e308])),
    "quantile at whole levels": (lambda x: np.quantile(x, [0, 1]), TOP),
    "quantile at an infinite end": (lambda x: np.quantile(x, 1), np.array([0, np.inf])),
    "logsumexp with weights": (lambda a, b: special.logsumexp(a, b=b), PEAKED, np.array([1.0, 2, -3])),
    "logsumexp with a sign": (lambda a: special.logsumexp(a, return_sign=True), PEAKED),
    "gradient on even coordinates": (np.gradient, OFFSET, GRID),
    "gradient on known coordinates": (lambda f: np.gradient(f, 3 * np.arange(12), edge_order=2), OFFSET),
    "gradient around a gap": (np.gradient, np.where(GRID == 9, np.nan, NOISE), GRID),
    "gradient with a tiny step": (lambda f: np.gradient(f, 1e-200, edge_order=2), NOISE),
    "interp beside a complex infinity": (np.interp, GRID[:2] + 1, GRID[:3], np.array([1j, np.inf, 2j])),
    "round to many places": (lambda x: np.round(x, 42) == np.round(1.2345e-40, 42), np.array([1.2345e-40])),
    "round past the range": (lambda x: np.round(x, 310), NOISE),
    "isin of signed in unsigned": (np.isin, np.append(TOP, -1), TOP[::2].astype(np.uint64)),
    "isin of unsigned in signed": (np.isin, TOP.astype(np.uint64), TOP[::2]),
    "lcm that wraps": (np.lcm.reduce, TOP),
    "difference filter on an offset": (lambda x: ndimage.correlate1d(x, [-0.1, 0, 0.1]), OFFSET),
    "laplace on an offset": (ndimage.laplace, OFFSET),
    "filter with negligible weights": (ndimage.correlate, GRID, np.array([1e-17, 1e-15, 2e-15])),
    "filter that is nearly even": (ndimage.correlate1d, GRID, np.array([1e-17, 1e-17, 3e-17])),
    "chebyshev with a gap": (lambda x: distance.pdist(x, "chebyshev"), np.array([[1, np.nan], [3, 0]])),
    "fsum that cancels": (math.fsum, np.array([1e100, 1, -1e100, 1e-100, 1e50, -1, -1e50])),
    "fsum of a generator": (lambda x: math.fsum(2 * y for y in x), np.array([1e100, 1, -1e100, 1e-99, -1])),
    "fsum of a reversed view": (lambda x: math.fsum(x[::-2]), np.array([1e100, 0, 1, 0, -1e100])),
    "lgamma of minus infinity": (lambda x: math.lgamma(x[0]), np.array([-np.inf])),
    "bool selection squared": (lambda x: (x[x > 0] > 1) ** 2, np.arange(4.0)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_element_is_the_plain_calls(name):
    function, *args = CASES[name]
    with warnings.catch_warnings(action="ignore"):
        want = function(*args)
        got = fusejit.jit(lambda *args: function(*args), strict=True)(*args)

    for ours, theirs in zip(leaves(got), leaves(want), strict=True):
        assert type(ours) is type(theirs)
        if np.asarray(theirs).dtype.kind in "fc":
            np.testing.assert_allclose(ours, theirs, rtol=1e-14, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize(
    ("function", "values", "error"),
    [
        (math.fsum, [1e308, 1e308, -1e308], OverflowError),
        (math.fsum, [np.inf, -np.inf], ValueError),
        (lambda x: math.lgamma(x[0]), [1e308], OverflowError),
        (lambda x: math.lgamma(x[0]), [-1.0], ValueError),
        (lambda x: math.pow(*x), [0.0, -1.0], ValueError),
        (lambda x: math.pow(*x), [1e-300, -2.0], OverflowError),
        *[(lambda x: np.histogram(x, 4), [1e17, 1e17 + 16], ValueError)] * IS_MENDED,
        (lambda x: np.linalg.lstsq(x[:, None], x), [np.nan, 1], np.linalg.LinAlgError),
    ],
)
def test_errors_at_the_ends_of_the_range_are_the_plain_calls(function, values, error):
    for each in (function, fusejit.jit(lambda x: function(x), strict=True)):
        with pytest.raises(error) as caught:
            each(np.array(values))
        assert caught.type is error


@pytest.mark.parametrize("bins", [(2, (0, 1)), ([0, 0.5, 1],)])
def test_a_histogram_adds_float32_weights_in_double_precision(bins):
    x, weights = np.zeros(500_000), np.full(500_000, 0.1, np.float32)

    totals = fusejit.jit(lambda x, w: np.histogram(x, *bins, weights=w)[0], strict=True)(x, weights)

    np.testing.assert_array_equal(totals, np.float32([50_000, 0]), strict=True)


def test_hypot_of_many_coordinates_counts_the_small_ones():
    x = np.append(1.0, np.full(255, 1e-8))

    got = fusejit.jit(lambda x: math.hypot(*x), strict=True, backend="numpy")(x)

    assert abs(got - math.hypot(*x)) <= 4 * math.ulp(1)


def test_a_stack_of_fits_leaves_numpys_residual():
    a, b = np.vander(TIMES, 18), np.exp(TIMES)

    x = Lstsq().compute(np, a[None], b[None, :, None], np.array([200 * np.finfo(float).eps]))[0]

    assert abs(a @ x[0, :, 0] - b).max() < 1e-13


# Their singular values are equal but for rounding, so those of the factors have no use.
ORTHOGONAL = np.linalg.qr(RANDOM.standard_normal((5, 3)))[0]
GRADED = ORTHOGONAL * [1, 0.5, 1e-3]

SLOPES = {
    "lstsq, orthogonal": (lambda a, b: np.linalg.lstsq(a, b)[:2], ORTHOGONAL, NOISE[:5]),
    "lstsq, wide": (lambda a, b: np.linalg.lstsq(a, b)[0], ORTHOGONAL.T, SQUARE[:3]),
    "lstsq, complex": (lambda a, b: np.linalg.lstsq(a + 1j * a[::-1], b * 1j + 1)[:2], ORTHOGONAL, NOISE[:5]),
    "lstsq, rank two": (lambda u, v: np.linalg.lstsq(u @ v, NOISE[:4], 1e-9)[0], SQUARE[:, :2], SQUARE[2:]),
    "lstsq, truncated": (lambda a, b: np.linalg.lstsq(a, b, 0.01)[0::3], GRADED, NOISE[:5]),
    "lstsq, an idle cutoff": (lambda a, b: np.linalg.lstsq(a, b, 0.01)[0], ORTHOGONAL, NOISE[:5]),
    "pinv, orthogonal": (np.linalg.pinv, ORTHOGONAL),
    "pinv, wide and complex": (lambda a: np.linalg.pinv(a + 1j * a[::-1]), ORTHOGONAL.T),
    "pinv, one of two truncated": (lambda a: np.linalg.pinv(a, 0.01), np.stack([GRADED, np.eye(5, 3)])),
    "gradient on even coordinates": (lambda f, x: np.gradient(f, x, edge_order=2), NOISE, GRID),
    "even filter": (ndimage.correlate1d, NOISE, np.array([1.0, 2, 1])),
    "filter with a zero": (ndimage.correlate, NOISE, np.array([1.0, 0, 3])),
    "fsum": (lambda x: np.float64(math.fsum(x * x)), NOISE),
    "logsumexp with weights": (lambda a, b: special.logsumexp(a, b=b), PEAKED / 10, np.array([1.0, 2, -3])),
}


@pytest.mark.parametrize("name", SLOPES)
def test_first_and_second_derivatives_match_differences(name):
    function, *args = SLOPES[name]
    assert_gradients_match_differences(as_loss(function), args, "numpy")


@pytest.mark.parametrize("scale", [1e-30, 1e12, 1e100])
def test_the_gradient_of_expm_is_linear_in_a_large_or_small_cotangent(scale):
    slope = fusejit.grad(lambda a: scale * np.sum(scipy.linalg.expm(a) * SQUARE), backend="numpy")(SQUARE)

    np.testing.assert_allclose(slope / scale, scipy.linalg.expm_frechet(SQUARE.T, SQUARE)[1], rtol=1e-12)


LENGTHS = {
    "norm": np.linalg.norm,
    "norm of rows": lambda x: np.linalg.norm(x.reshape(3, 4), axis=1).sum(),
    "norm of order three": lambda x: np.linalg.norm(x, 3),
    "complex norm": lambda x: np.linalg.norm(x[:6] + 1j * x[6:]),
    "norm of a selection": lambda x: np.linalg.norm(x[x > 0]),
    "std": np.std,
    "nanstd of columns": lambda x: np.nanstd(x.reshape(3, 4), axis=0, keepdims=True).sum(),
    "std of a selection": lambda x: x[x > 0].std(),
    "pdist": lambda x: distance.pdist(x.reshape(4, 3)).sum(),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_the_gradient_of_a_length_is_right_at_any_scale_or_not_finite(name):
    gradient = fusejit.grad(LENGTHS[name])
    want = gradient(NOISE)  # a length's slope does not depend on the scale

    for scale in (1e-200, 1e-161, 1e-107, 1e200):
        got = gradient(scale * NOISE)
        np.testing.assert_allclose(got[np.isfinite(got)], want[np.isfinite(got)], rtol=1e-7)
    for scale in (1e-90, 1e90):
        np.testing.assert_allclose(gradient(scale * NOISE), want, rtol=1e-12)
    np.testing.assert_array_equal(gradient(0 * NOISE), 0)


def test_a_length_that_is_lost_spoils_only_its_own_row():
    rows = np.float32([[3, 4], [3e-30, 4e-30], [0, 0], [3e30, 4e30]])
    want = [[0.6, 0.8], [np.nan] * 2, [0, 0], [np.nan] * 2]

    np.testing.assert_allclose(fusejit.grad(lambda x: np.linalg.norm(x, axis=1).sum())(rows), want, 1e-6)
    np.testing.assert_allclose(fusejit.vmap(fusejit.grad(np.linalg.norm))(rows), want, 1e-6)
    slopes = fusejit.jvp(lambda x: np.linalg.norm(x, axis=1), (rows,), (np.ones_like(rows),))[1]
    np.testing.assert_allclose(slopes, np.sum(want, axis=1), 1e-6)


@pytest.mark.parametrize("size", [3, 2_000_000])
def test_the_gradient_of_a_float32_lookup_adds_many_repeats_accurately(size):
    index, weights = np.ones(200_000, int), np.full(200_000, 0.1, np.float32)
    gradient = fusejit.grad(lambda x: (x[index] * weights).sum() + x[1])

    np.testing.assert_allclose(gradient(np.ones(size, np.float32))[:3], [0, 20_001, 0], rtol=1e-7)


def test_repeats_in_a_large_float32_table_have_second_derivatives():
    index, x = np.arange(300) % 2, np.ones(5000, np.float32)
    slope = fusejit.grad(lambda x: (x[index] ** 3).sum())

    np.testing.assert_array_equal(fusejit.grad(lambda x: slope(x).sum())(x)[:3], [900, 900, 0])


@pytest.mark.parametrize("size", [3, 40])
@pytest.mark.parametrize("scales", [(1e-200, 1e200, 1e200), (1e200, 1e-200, 1e-200), (1, 2, 3)])
@pytest.mark.parametrize("subscripts", ["ij,jk,k->i", "ij,kl,j", "ij,jk,k,k"])
def test_einsum_of_many_operands_stays_in_range_where_numpys_does(subscripts, scales, size):
    shapes = [(size,) * len(labels) for labels in subscripts.partition("->")[0].split(",")]
    arrays = [scale * (1 + RANDOM.random(shape)) for scale, shape in zip((*scales, 1), shapes, strict=False)]

    got = fusejit.jit(lambda *arrays: np.einsum(subscripts, *arrays), strict=True)(*arrays)

    np.testing.assert_allclose(got, np.einsum(subscripts, *arrays), rtol=1e-12)


def test_a_reordered_einsum_has_gradients_and_follows_a_given_path():
    a, b, v = RANDOM.random((30, 30)), RANDOM.random((30, 30)), RANDOM.random(30)
    slope = fusejit.grad(lambda a, b, v: np.einsum("ij,jk,k", a, b, v).sum(), 2)
    path = ["einsum_path", (1, 2), (0, 1)]
    from_the_right = fusejit.jit(lambda *arrays: np.einsum("ij,jk,k", *arrays, optimize=path), strict=True)

    for scale in (1, 1e200):
        np.testing.assert_allclose(slope(a / scale, b * scale, v * scale), (a @ b).sum(0), rtol=1e-12)
    np.testing.assert_allclose(from_the_right(a * 1e200, b * 1e200, v / 1e200), a @ b @ v * 1e200, rtol=1e-12)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize(
    "function",
    [
        lambda x: ndimage.uniform_filter1d(x, 3),
        lambda x: ndimage.uniform_filter1d(x, 1),
        lambda x: ndimage.uniform_filter1d(x, 4, mode="wrap"),
        lambda x: ndimage.uniform_filter(x.reshape(3, 4), (1, 2)),
        lambda x: ndimage.uniform_filter(x.reshape(4, 3), 2, mode="constant"),
        lambda x: np.histogram(GRID, [4, 10, 11, 20, 30], weights=x)[0],
        lambda x: np.histogram(GRID, 4, weights=x)[0],
    ],
)
def test_running_sums_spread_what_is_not_finite_as_the_libraries_do(function, bad):
    compiled = fusejit.jit(lambda x: function(x), strict=True)
    for place in range(12):
        x = np.where(np.arange(12) == place, bad, NOISE)
        with warnings.catch_warnings(action="ignore"):
            want = function(x)

        np.testing.assert_allclose(compiled(x), want, atol=1e-14)


def test_polyfit_warns_in_each_call_that_is_short_of_rank():
    def fit(x):
        return np.polyfit(x, NOISE, 2)

    def warned(function):
        with warnings.catch_warnings(record=True, action="always") as seen:
            counts = [(function(x), len(seen))[1] for x in [GRID, GRID % 2] * 3]
        return counts, [(each.category, each.filename, each.lineno) for each in seen]

    assert warned(fusejit.jit(fit, strict=True)) == warned(fit)
    assert warned(fit)[0] == [0, 1, 1, 2, 2, 3]


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("span", [None, (0.1, 0.7), (-1e6, 3.3)])
def test_a_histogram_puts_numbers_on_and_beside_its_edges_where_numpy_does(span, dtype, backend):
    edges = np.linspace(*(span or (0.1, 0.7)), 38).astype(dtype)
    x = np.concatenate([edges, np.nextafter(edges[1:], -np.inf), np.nextafter(edges[:-1], np.inf)])
    x = np.append(x, np.array([np.nan, np.inf, -np.inf], dtype)) if span else x

    counts = fusejit.jit(lambda x: np.histogram(x, 37, span)[0], strict=True, backend=backend)(x)

    np.testing.assert_array_equal(counts, np.histogram(x, 37, span)[0])
