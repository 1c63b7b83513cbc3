"""Habits of notebooks and training scripts: counters, redefined helpers, caught errors."""

import numpy as np
import pytest
from twin_worlds import Twins

import fusejit
from fusejit.compiler import program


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
        (
            "def helper(x): return np.frombuffer(x.data)\ndef f(x): return helper(x)",
            "def helper(x): return 2 * x",
        ),
        (
            "class Model:\n def helper(self, x): return np.array(x.data)\ndef f(x): return Model().helper(x)",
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
    [
        ("np.vectorize(abs)(x)", "np.vectorize"),
        ("np.polynomial.Laguerre([1, 2])(np.vectorize(abs)(x))", "np.vectorize"),
    ],
)
def test_a_callable_object_runs_on_the_host_and_is_named_if_its_gradient_is_needed(expression, name):
    twins = Twins(f"def f(x): return {expression} * 2")
    twins.warm()
    assert twins.traces() == 0
    with pytest.raises(fusejit.TraceError, match=f"is given to {name}, which has no gradient"):
        fusejit.grad(lambda x: twins.plain["f"](x).sum())(np.ones(3))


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


def test_a_polynomial_object_takes_traced_points():
    Twins("def f(x): return np.poly1d([1, -2, 0.5])(x), np.poly1d([3, 1])(x[0])").agree()
