"""`scipy.stats` on traced arrays, against SciPy itself."""

import numpy as np
import pytest
from scipy import stats

import fusejit

POINTS = np.array([-np.inf, -800, -2, -0.0, 1e-9, 0.3, 0.5, 1, 2, 3, 7, 40, 800, np.inf, np.nan])
PARAMETERS = np.array([-1, 0, 0.25, 1, 2, 7, 70, 1e3, np.nan])
FAMILIES = (
    *("norm", "t", "cauchy", "laplace", "logistic", "gumbel_r", "uniform", "beta", "expon", "halfnorm"),
    *(
        "gamma",
        "chi2",
        "invgamma",
        "lognorm",
        "weibull_min",
        "poisson",
        "bernoulli",
        "binom",
        "nbinom",
        "geom",
    ),
)


def is_discrete(name):
    return isinstance(getattr(stats, name), stats.rv_discrete)


def shapes_of(name):
    return (getattr(stats, name).shapes or "").replace(",", " ").split()


def methods_of(name):
    tails = ("cdf", "sf", "logcdf", "logsf") if name in ("norm", "logistic") else ()
    return {*(("pmf", "logpmf") if is_discrete(name) else ("pdf", "logpdf")), *tails}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_inside_and_outside_its_domain(name):
    distribution = getattr(stats, name)
    placings = [{}, {"loc": 1}] if is_discrete(name) else [{}, {"loc": 0.5, "scale": 2.5}, {"scale": -1}]

    def f(x, *shapes):
        return {m: [getattr(distribution, m)(x, *shapes, **p) for p in placings] for m in methods_of(name)}

    args = np.ix_(POINTS, *[PARAMETERS] * len(shapes_of(name)))

    got = fusejit.jit(f, strict=True)(*args)

    assert not fusejit.explain(f, *args).python_calls
    for method, want in f(*args).items():
        near_zero = 1e-12 if method.startswith("log") else 1e-300
        np.testing.assert_allclose(got[method], want, rtol=1e-11, atol=near_zero, strict=True)


@pytest.mark.parametrize("df", [59.0, 61.0, 1e9, np.inf])
def test_students_t_keeps_its_digits_as_it_nears_the_normal(df):
    x = np.array([0.0, 0.7, -3.0])

    got = fusejit.jit(lambda x, df: stats.t.logpdf(x, df), strict=True)(x, df)

    np.testing.assert_allclose(got, stats.t.logpdf(x, df), rtol=1e-13)


@pytest.mark.parametrize("name", FAMILIES)
def test_the_gradient_of_each_frozen_familys_likelihood(name):
    def likelihood(theta):
        shapes = [
            5 if (name, shape) == ("binom", "n") else theta[k] for k, shape in enumerate(shapes_of(name))
        ]
        if is_discrete(name):
            return getattr(stats, name)(*shapes).logpmf([1, 1]).sum()
        return getattr(stats, name)(*shapes, theta[2], scale=theta[3]).logpdf([0.4, 0.9]).sum()

    theta = np.array([0.6, 0.35, 0.1, 1.5])
    steps = 1e-6 * np.eye(4)

    value, gradient = fusejit.value_and_grad(likelihood, backend="numpy")(theta)

    np.testing.assert_allclose(value, likelihood(theta), rtol=1e-13)
    differences = [(likelihood(theta + step) - likelihood(theta - step)) / 2e-6 for step in steps]
    np.testing.assert_allclose(gradient, differences, rtol=1e-6, atol=1e-8)


def test_frozen_distributions_with_constant_or_forced_parameters():
    def f(x, width):
        return stats.gamma(2, scale=3).pdf(x), stats.norm(1, width).ppf(0.9) * x

    compiled, x = fusejit.jit(f, strict=True), np.array([0.5, 2.0])

    for width in (1.0, 1.0, 1.0, 2.0):
        np.testing.assert_allclose(compiled(x, width), f(x, width), rtol=1e-14)


def test_a_returned_frozen_distribution_is_scipys_own():
    with pytest.warns(fusejit.FallbackWarning, match="outlive"):
        frozen = fusejit.jit(lambda x: stats.norm(x * 2))(np.ones(2))

    np.testing.assert_array_equal(frozen.mean(), [2, 2])


@pytest.mark.parametrize(
    "density",
    [
        lambda x: stats.multivariate_normal.pdf(x, x[0], x.T @ x),
        lambda x: stats.multivariate_normal.logpdf(x[1], cov=x.T @ x),
        lambda x: stats.multivariate_normal.logpdf(x, mean=[0, 1], cov=x[0] ** 2),
        lambda x: stats.multivariate_normal.logpdf(x[None], x[1], x[0, 0] ** 2),
        lambda x: stats.multivariate_normal.pdf(x[:, 0], x[0, 1]),
        lambda x: stats.multivariate_normal(x[0], x.T @ x).logpdf(x),
        lambda x: stats.poisson.logpmf([[0], [3], [7]], x**2),
    ],
)
def test_densities_and_their_gradients(density):
    x = np.array([[0.5, -1.0], [1.5, 0.25], [-0.75, 2.0]])
    got = fusejit.jit(lambda x: density(x), strict=True, backend="numpy")(x)
    want = density(x)
    assert type(got) is type(want)
    np.testing.assert_allclose(got, want, rtol=1e-13, strict=True)

    slope = fusejit.grad(lambda x: density(x).sum(), backend="numpy")(x)
    step = 1e-6 * np.cos(np.arange(6.0)).reshape(x.shape)
    change = (density(x + step) - density(x - step)).sum() / 2
    np.testing.assert_allclose((slope * step).sum(), change, rtol=1e-6)


def test_densities_outside_their_domains():
    counts, rates = np.array([[-1], [0], [0.5], [2], [np.nan]]), np.array([-1, 0, 2, np.nan])
    logpmf = fusejit.jit(lambda k, mu: stats.poisson.logpmf(k, mu), strict=True)
    np.testing.assert_allclose(logpmf(counts, rates), stats.poisson.logpmf(counts, rates), rtol=1e-14)

    pdf = fusejit.jit(lambda cov: stats.multivariate_normal.pdf([0, 0], cov=cov), strict=True)
    for _ in range(3):
        np.testing.assert_allclose(pdf(np.eye(2)), 0.5 / np.pi)
    with pytest.raises(np.linalg.LinAlgError):
        pdf(np.diag([1, 1e-12]))


def bulk_of(name, size):
    """Shape parameters of about this size, and points where the mass lies."""
    shapes = {
        "beta": (0.3 * size, 0.7 * size),
        "binom": (round(size), 0.25),
        "nbinom": (size, 0.4),
        "bernoulli": (1 / size,),
        "geom": (1 / size,),
        "lognorm": (1 / size,),
    }.get(name, (size,))
    distribution = getattr(stats, name)(*shapes)
    if name == "weibull_min":
        return distribution.ppf([0.1, 0.5, 0.9]), shapes
    points = distribution.mean() + distribution.std() * np.array([-0.9, 0, 1, 4])
    return np.floor(points) if is_discrete(name) else points, shapes


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", [name for name in FAMILIES if shapes_of(name)])
def test_each_family_has_scipys_digits_at_any_size_of_its_parameters(name):
    def f(x, *shapes):
        return [getattr(getattr(stats, name), method)(x, *shapes) for method in sorted(methods_of(name))]

    compiled = fusejit.jit(f, strict=True)
    for size in (10.0, 9e3, 1e5, 1e9, 1e13):
        x, shapes = bulk_of(name, size)
        for args in ((x, *shapes), (x, *[np.full(x.shape, shape) for shape in shapes])):
            np.testing.assert_allclose(compiled(*args), f(*args), rtol=2e-10)


@pytest.mark.parametrize(
    ("density", "x"),
    [
        (lambda k: stats.binom.pmf(k, 10**13, 1e-13), np.arange(4)),
        (lambda k: stats.nbinom(2.5, 1e-12).pmf(k), np.array([1, 10**12])),
        (lambda a: stats.beta.pdf(0.3, a, 7e11), np.array([3, 3e11])),
        (lambda x: stats.gamma.logpdf(x, 1e12, 5, 2), np.float64(2e12)),
    ],
)
def test_huge_constants_and_counts(density, x, backend):
    got = fusejit.jit(density, strict=True, backend=backend)(x)

    np.testing.assert_allclose(got, density(x), rtol=1e-11, strict=True)


def test_the_slope_of_a_density_with_huge_parameters_is_in_scale_with_its_value():
    a, b, x = 3e11, 7e11, np.float64(0.3000005)

    slope = fusejit.grad(lambda x: stats.beta.pdf(x, a, b), backend="numpy")(x)

    np.testing.assert_allclose(slope, stats.beta.pdf(x, a, b) * ((a - 1) / x - (b - 1) / (1 - x)), rtol=1e-8)


def test_scipy_is_left_out_of_the_plan_while_a_number_keeps_the_parameter_small():
    likelihood = fusejit.jit(lambda x, a: stats.gamma(a).logpdf(x).sum(), strict=True)

    assert "gamma.logpdf" not in str(fusejit.explain(likelihood, np.ones(100), 2.5))
    assert "gamma.logpdf" in str(fusejit.explain(likelihood, np.ones(100), 2.5e9))
