"""Random draws: NumPy's stream and final state, no trace on each call, and gradients in the parameters."""

import numpy as np
import pytest
from differences import assert_close, differences

import fusejit

P = np.array([0.4, 1.3, 2.1])
DIFFERENTIABLE = {
    "normal": lambda rng, p: rng.normal(p[0], p[1], (2, 3)),
    "arrays": lambda rng, p: rng.normal(p[:, None], p),
    "keywords": lambda rng, p: rng.normal(size=4, scale=p[1]),
    "list": lambda rng, p: rng.normal([p[0], 2.0]),
    "number": lambda rng, p: rng.normal(p[0], p[2]),
    "uniform": lambda rng, p: rng.uniform(p[0], p[1:]),
    "exponential": lambda rng, p: rng.exponential(p, size=(2, 3)),
    "lognormal": lambda rng, p: rng.lognormal(p[0], p[1], 5),
    "laplace": lambda rng, p: rng.laplace(p, p[0]),
    "logistic": lambda rng, p: rng.logistic(p, p[0]),
    "gumbel": lambda rng, p: rng.gumbel(p, p[0]),
    "rayleigh": lambda rng, p: rng.rayleigh(p),
    "gamma": lambda rng, p: rng.gamma([0.5, 1.0, 3.0], p),
}
OTHERS = {
    "standard_normal": lambda rng, p: p * rng.standard_normal(p.shape),
    "random": lambda rng, p: p * rng.random() + rng.random((2, 1)),
    "poisson": lambda rng, p: rng.poisson(p),
    "permutation": lambda rng, p: p[rng.permutation(3)],
    "choice": lambda rng, p: rng.choice(p, 4, p=p / p.sum()),
    "beta": lambda rng, p: p + rng.beta(2, 3, size=()),
}
MAKERS = [np.random.default_rng, np.random.RandomState]


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *OTHERS])
def test_a_draw_is_numpys_and_is_not_traced_again(name, make):
    plain = (DIFFERENTIABLE | OTHERS)[name]
    compiled = fusejit.jit(plain, strict=True)
    for seed in range(4):
        ours, theirs, traces = make(seed), make(seed), fusejit.stats().traces
        got, want = compiled(ours, P), plain(theirs, P)
        assert type(got) is type(want)
        np.testing.assert_array_equal(got, want, strict=True)
        assert ours.random() == theirs.random()
    assert fusejit.stats().traces == traces


@pytest.mark.parametrize("make", MAKERS)
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradient_in_the_parameters(name, make):
    def loss(p, rng):
        drawn = DIFFERENTIABLE[name](rng, p)
        return np.sum(np.sin(drawn)), drawn

    compiled = fusejit.value_and_grad(loss, has_aux=True)
    for seed in range(3):
        ours, theirs, traces = make(seed), make(seed), fusejit.stats().traces
        (_, got), gradient = compiled(P, ours)
        want = loss(P, theirs)[1]
        assert type(got) is type(want)
        np.testing.assert_allclose(got, want, rtol=1e-14, strict=True)
        assert ours.random() == theirs.random()
    assert fusejit.stats().traces == traces
    assert_close(gradient, differences(lambda p: loss(p, make(seed))[0], P, 1e-6), 1e-6)


def test_gradient_through_the_global_generator():
    def loss(p):
        return np.sum(np.random.normal(p[0], p[1], 4) ** 2 * np.random.uniform(high=p[2]))

    def seeded(f):
        return lambda p: (np.random.seed(3), f(p))[1]

    gradient = seeded(fusejit.grad(loss))
    for _ in range(2):
        assert_close(gradient(P), differences(seeded(loss), P), 1e-7)


def test_gradient_through_a_generator_that_the_function_seeds():
    def loss(p):
        return np.sum(np.random.default_rng(1).normal(p[0], p[1], 4) ** 2)

    assert_close(fusejit.grad(loss)(P), differences(loss, P), 1e-7)


def test_a_scale_of_zero_has_its_gradient():
    got = fusejit.grad(lambda s, rng: rng.normal(1.0, s))(0.0, np.random.default_rng(0))
    assert got == np.random.default_rng(0).standard_normal()


@pytest.mark.parametrize(
    ("draw", "error"),
    [
        (lambda rng, p: rng.normal(0, p), ValueError),
        (lambda rng, p: rng.lognormal(0, p), ValueError),
        (lambda rng, p: rng.uniform(0, p), ValueError),
        (lambda rng, p: rng.uniform(0, np.exp(-800 * p)), OverflowError),
    ],
)
def test_a_bad_parameter_raises_before_any_bits_are_taken(draw, error):
    gradient = fusejit.grad(lambda p, rng: draw(rng, p).sum())
    gradient(P, np.random.default_rng(0))
    rng = np.random.default_rng(0)
    with pytest.raises(error):
        gradient(-P, rng)
    assert rng.random() == np.random.default_rng(0).random()


def test_a_size_that_the_parameters_do_not_fit_is_an_error():
    with pytest.raises(ValueError, match="size"):
        fusejit.grad(lambda p, rng: rng.normal(p, size=1).sum())(P, np.random.default_rng(0))


@pytest.mark.parametrize("name", ["gamma", "chisquare"])
def test_a_shape_parameter_has_no_gradient(name):
    with pytest.raises(fusejit.TraceError, match=f"Generator.{name}, which has no gradient"):
        fusejit.grad(lambda p, rng: getattr(rng, name)(p).sum())(P, np.random.default_rng(0))
