"""Functions of SciPy, scikit-learn, scikit-image and statsmodels, as they are, against themselves."""

import numpy as np
import pytest
from library_sweep import CASES, MAY_LACK_GRADIENT, build

import fusejit

pytestmark = pytest.mark.slow


def test_the_sweep_is_wide():
    assert len(set(CASES)) >= 100
    assert {module.partition(".")[0] for module, _ in CASES} == {"scipy", "sklearn", "skimage", "statsmodels"}


@pytest.mark.parametrize(("module", "call"), CASES)
def test_it_compiles_and_matches_and_keeps_its_plan(module, call):
    f, argument = build(module, call)
    compiled, traces = fusejit.jit(f, strict=True), []

    for seed in range(6):
        before = fusejit.stats().traces
        got, want = compiled(argument(seed)), f(argument(seed))
        traces.append(fusejit.stats().traces - before)
        assert type(got) is type(want)
        np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-12, strict=True)

    assert sum(traces[3:]) <= 1  # new data may take a branch of its own


@pytest.mark.parametrize(("module", "call"), CASES)
def test_its_gradient_is_right_or_refused_by_name(module, call):
    f, argument = build(module, call)
    x, name = argument(1), call.partition("(")[0]
    weights = np.cos(np.arange(np.size(f(x)))).reshape(np.shape(f(x)))
    loss = lambda x: np.sum(np.real(f(x)) * weights)
    step = 1e-7 * np.random.default_rng(5).normal(size=x.shape)

    try:
        gradient = fusejit.grad(loss, backend="numpy")(x)
    except fusejit.TraceError as error:
        assert name in MAY_LACK_GRADIENT and f"{module}.{name}" in str(error) and "custom_vjp" in str(error)
    else:
        change = (loss(x + step) - loss(x - step)) / 2
        np.testing.assert_allclose((gradient * step).sum(), change, rtol=1e-4, atol=1e-13)
