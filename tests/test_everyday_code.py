"""Habits of notebooks and training scripts: counters, redefined helpers, scipy.stats."""

import numpy as np
import pytest
from twin_worlds import Twins

import fusejit
from fusejit.runtime import program


def test_a_step_counter_stops_tracing():
    twins = Twins("""
        class Momentum:
            def __init__(self):
                self.t, self.mean, self.rate = 0, np.zeros(3), 0.1

            def step(self, g):
                self.t += 1
                self.mean = 0.9 * self.mean + 0.1 * g
                if self.t % 3 == 0:
                    self.rate *= 0.5
                return self.rate * self.mean / (1 - 0.9**self.t), self.t

        optimiser = Momentum()
        f = optimiser.step
    """)
    twins.traces(calls=12)
    assert twins.traces(calls=6) == 0
    twins.agree("optimiser")


def test_modes_that_alternate_stop_tracing():
    twins = Twins("mode = None\ndef f(x): return x * len(mode)")
    traces = []
    for mode in ("train", "validate", "test") * 3:
        twins.run(f"mode = {mode!r}")
        traces.append(twins.traces())
    assert traces[-3:] == [0, 0, 0]


@pytest.mark.parametrize(
    "expression",
    [
        "x[:n] * n",
        "x[n % 3] ** n",
        "list(collections.deque(x, maxlen=n)), pow(n, 2, 5)",
        "np.zeros((n, 2)) + x[0], type(n) is int, f'{n}'",
        "sum(x * k for k in range(n)), [1, 2, 3][n % 3], {n: x}",
        "np.unique(np.arange(3) * n) * x, np.eye(n), np.roll(x, n), np.round(x / 7, n)",
        "x.astype(np.float32) * n, math.factorial(n), np.random.default_rng(n).normal(size=3) * x",
    ],
)
def test_a_changing_integer_still_serves_as_a_size_or_a_key(expression):
    twins = Twins(f"n = 0\ndef f(x): return {expression}")
    for n in (1, 2, 3, 4, 3, 4, 1):
        twins.run(f"n = {n}")
        twins.agree()


@pytest.mark.parametrize(
    ("source", "redefinition"),
    [
        ("def helper(x): return np.unique(x)\ndef f(x): return helper(x)", "def helper(x): return 2 * x"),
        (
            "class Model:\n def helper(self, x): return np.unique(x)\ndef f(x): return Model().helper(x)",
            "Model.helper = lambda self, x: 2 * x",
        ),
    ],
)
def test_a_fallback_ends_when_the_helper_is_redefined(source, redefinition):
    twins = Twins(source, strict=False)
    with pytest.warns(fusejit.FallbackWarning):
        twins.agree()
    assert twins.traces(calls=2) == 0
    twins.run(redefinition)
    fallbacks = fusejit.stats().fallbacks
    twins.warm()
    assert fusejit.stats().fallbacks == fallbacks


def test_a_fault_of_the_compiler_is_not_blamed_on_the_function(monkeypatch):
    monkeypatch.setattr(program, "simplify", None)
    with pytest.raises(fusejit.TraceError, match=r"internal error in fusejit, at .*program\.py"):
        fusejit.jit(lambda x: np.cosh(x) * 1.2345, strict=True)(np.ones(17))


@pytest.mark.parametrize(
    ("expression", "name"),
    [("np.vectorize(abs)(x)", "np.vectorize"), ("np.poly1d([1, 2])(x)", "np.poly1d")],
)
def test_a_refused_callable_object_is_named(expression, name):
    with pytest.raises(fusejit.TraceError, match=f"{name} cannot be compiled"):
        Twins(f"def f(x): return {expression}").agree()


def test_a_moving_average_over_a_deque():
    twins = Twins("""
        window = collections.deque(maxlen=3)

        def f(x):
            window.append(x + len(window))
            return np.mean(window, axis=0), np.array(window)
    """)
    twins.traces(calls=6)
    assert twins.traces() == 0


def test_pow_with_a_modulus():
    assert fusejit.jit(lambda n: pow(n, 3, 5), strict=True)(2) == 3


def test_a_failed_factorisation_can_be_caught():
    def half_log_determinant(diagonal):
        try:
            factor = np.linalg.cholesky(np.diag(diagonal))
        except np.linalg.LinAlgError:
            factor = np.linalg.cholesky(np.diag(diagonal + 2))
        return np.log(np.diag(factor)).sum()

    value, slope = fusejit.jit(half_log_determinant, strict=True), fusejit.grad(half_log_determinant)
    for first, jitter in [(1.0, 0), (1.5, 0), (2.0, 0), (-1.0, 2), (3.0, 0), (-0.5, 2), (4.0, 0)]:
        diagonal = np.array([first, 3.0])
        np.testing.assert_allclose(value(diagonal), half_log_determinant(diagonal))
        np.testing.assert_allclose(slope(diagonal), 0.5 / (diagonal + jitter))
    for function in (value, slope):
        with pytest.raises(np.linalg.LinAlgError):
            function(np.array([-9.0, 3.0]))


def test_ndenumerate():
    Twins("def f(x): return list(np.ndenumerate(np.outer(x, x[:2])))").agree()


@pytest.mark.parametrize(
    "density",
    [
        lambda stats, x: stats.multivariate_normal.pdf(x, x[0], x.T @ x),
        lambda stats, x: stats.multivariate_normal.logpdf(x[1], cov=x.T @ x),
        lambda stats, x: stats.multivariate_normal.logpdf(x, mean=[0, 1], cov=x[0] ** 2),
        lambda stats, x: stats.multivariate_normal.logpdf(x[None], x[1], x[0, 0] ** 2),
        lambda stats, x: stats.multivariate_normal.pdf(x[:, 0], x[0, 1]),
        lambda stats, x: stats.poisson.logpmf([[0], [3], [7]], x**2),
    ],
)
def test_densities_and_their_gradients(density):
    stats = pytest.importorskip("scipy.stats")
    x = np.array([[0.5, -1.0], [1.5, 0.25], [-0.75, 2.0]])
    got = fusejit.jit(lambda x: density(stats, x), strict=True, backend="numpy")(x)
    want = density(stats, x)
    assert type(got) is type(want)
    np.testing.assert_allclose(got, want, rtol=1e-13, strict=True)

    slope = fusejit.grad(lambda x: density(stats, x).sum(), backend="numpy")(x)
    step = 1e-6 * np.cos(np.arange(6.0)).reshape(x.shape)
    change = (density(stats, x + step) - density(stats, x - step)).sum() / 2
    np.testing.assert_allclose((slope * step).sum(), change, rtol=1e-6)


def test_densities_outside_their_domains():
    stats = pytest.importorskip("scipy.stats")
    counts, rates = np.array([[-1], [0], [0.5], [2], [np.nan]]), np.array([-1, 0, 2, np.nan])
    logpmf = fusejit.jit(lambda k, mu: stats.poisson.logpmf(k, mu), strict=True)
    np.testing.assert_allclose(logpmf(counts, rates), stats.poisson.logpmf(counts, rates), rtol=1e-14)

    pdf = fusejit.jit(lambda cov: stats.multivariate_normal.pdf([0, 0], cov=cov), strict=True)
    for _ in range(3):
        np.testing.assert_allclose(pdf(np.eye(2)), 0.5 / np.pi)
    with pytest.raises(np.linalg.LinAlgError):
        pdf(np.diag([1, 1e-12]))
