"""Libraries' own Python is traced like the user's, with their checks, objects and messages."""

import inspect
import math
import threading
import types

import numpy as np
import pytest
import scipy.optimize
import scipy.signal
import scipy.sparse
import scipy.spatial.distance
import scipy.special
from scipy import stats

import fusejit

X = np.linspace(0.15, 0.85, 8) ** 2


def agree(f, *args, calls=4):
    """Gives the compiled function, whose last call was warm."""
    compiled = fusejit.jit(f, strict=True, backend="numpy")
    for _ in range(calls):
        before = fusejit.stats().traces
        np.testing.assert_allclose(compiled(*args), f(*args), rtol=1e-10, strict=True)
    assert fusejit.stats().traces == before
    return compiled


def assert_slope_is_right(f, x=X):
    loss, step = lambda x: np.sum(f(x) ** 2), 1e-6 * np.cos(np.arange(x.size))
    got = fusejit.grad(loss, backend="numpy")(x) @ step
    np.testing.assert_allclose(got, (loss(x + step) - loss(x - step)) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: scipy.optimize.rosen(x),
        lambda x: stats.zscore(x) * x,
        lambda x: stats.skew(x),
        lambda x: scipy.signal.hilbert(x).imag,
        lambda x: scipy.spatial.distance.cosine(x, X[::-1]),
        lambda x: stats.t.cdf(x, 3) + stats.chi2.ppf(x, 4) + stats.boxcox(x, 0.3),
    ],
)
def test_a_library_function_becomes_kernels_with_a_gradient(f):
    assert not fusejit.explain(agree(f, X), X).python_calls
    assert_slope_is_right(f)


def test_a_librarys_checks_of_the_data_are_made_in_every_call():
    compiled, holed = agree(lambda x: stats.skew(x, nan_policy="raise"), X), np.where(X > 0.5, np.nan, X)

    with pytest.raises(ValueError, match="contains nan"):
        compiled(holed)
    omitting = agree(lambda x: stats.skew(x, nan_policy="omit"), X)
    np.testing.assert_allclose(omitting(holed), stats.skew(holed, nan_policy="omit"))


def test_a_source_that_is_given_up_repeats_no_effect(capsys):
    def f(x):
        print("before")
        return scipy.signal.medfilt(x * 2, 3)

    compiled = fusejit.jit(f, strict=True)
    results = [compiled(X) for _ in range(3)]

    assert capsys.readouterr().out == "before\n" * 3
    np.testing.assert_array_equal(results, [f(X)] * 3)


def scaled(x, by=2.0):
    return x * by


def quietly(x):
    old = np.seterr(divide="ignore")
    y = 1 / x
    np.seterr(**old)
    return y


@pytest.mark.parametrize(
    "f",
    [
        lambda x: -x if scipy.sparse.issparse(x) or np.ma.isMaskedArray(x) else 2 * x,
        lambda x: scaled(*inspect.signature(scaled).bind(x).args),
        lambda x: np.require(x[::2], np.float32, "C"),
        lambda x: np.array(x, copy=np._CopyMode.IF_NEEDED) * 2,
        lambda x: x.__array_namespace__().sin(x.__array__()),
        lambda x: x + np.may_share_memory(x, x),
        quietly,
    ],
)
def test_the_checks_that_libraries_make_pass_through(f):
    assert not fusejit.explain(agree(f, X), X).python_calls


def test_thread_local_settings_are_guarded_in_each_thread():
    settings, found = threading.local(), []
    settings.scale = 2
    compiled = agree(lambda x: x * getattr(settings, "scale", 5), X)

    thread = threading.Thread(target=lambda: found.append(compiled(X)))
    thread.start()
    thread.join()
    settings.scale = 3

    np.testing.assert_array_equal([*found, compiled(X)], [5 * X, 3 * X])


def test_a_class_attribute_behind_a_property_of_the_metaclass():
    class Meta(type):
        factor = property(lambda cls: 3)

    class Shape(metaclass=Meta):
        factor = 2

        def evaluate(self, x):
            return self.factor * x + type(self).factor

    agree(Shape().evaluate, X)


@pytest.mark.parametrize("method", ["logpdf", "cdf", "sf", "ppf"])
@pytest.mark.parametrize("frozen", [stats.norm(0, 2), stats.gamma(2.5, scale=2), stats.t(4)])
def test_a_distribution_frozen_outside(frozen, method):
    f = lambda x: getattr(frozen, method)(x)

    assert not fusejit.explain(agree(f, X), X).python_calls
    assert_slope_is_right(f)


@pytest.mark.parametrize(
    ("make", "use", "change"),
    [
        (lambda: stats.norm(0, scale=2), lambda d, x: d.cdf(x), lambda d: d.kwds.update(scale=3)),
        (lambda: stats.gaussian_kde(X), lambda d, x: d(x), lambda d: d.set_bandwidth(0.1)),
        (lambda: np.poly1d([1.0, 2, 3]), lambda p, x: p(x), lambda p: p.__setitem__(0, 7)),
        (lambda: np.polynomial.Chebyshev([1, 2]), lambda p, x: p(x) * p.coef[0], lambda p: p.coef.fill(4)),
        (lambda: stats.dirichlet(X + 1), lambda d, x: d.logpdf(x / x.sum()), lambda d: d.alpha.fill(2)),
    ],
)
def test_a_change_to_a_librarys_object_is_seen(make, use, change):
    held = make()
    compiled, before = agree(lambda x: use(held, x), X), use(held, X)

    change(held)

    assert not np.allclose(before, use(held, X))
    np.testing.assert_allclose(compiled(X), use(held, X), rtol=1e-10)


def test_an_object_whose_class_depends_on_its_arguments_keeps_that_class():
    outside = stats.Normal(mu=1.0, sigma=2.0)

    agree(lambda x: outside.icdf(x) + stats.Normal(mu=3.0, sigma=0.5).cdf(x - 0.1, x + 3), X)


def test_compiled_code_that_takes_no_read_only_array_is_a_host_call():
    sections = scipy.signal.butter(2, 0.3, output="sos")

    agree(lambda x: scipy.signal.sosfilt(sections, 2 * x), X)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::fusejit.FallbackWarning")
@pytest.mark.parametrize("name", ["scale", "power_transform"])
def test_a_library_that_is_told_not_to_copy_writes_to_the_argument(name):
    from sklearn import preprocessing

    f = lambda rows: getattr(preprocessing, name)(rows, copy=False)
    compiled = fusejit.jit(f)
    for _ in range(3):
        ours, theirs = X.reshape(4, 2).copy(), X.reshape(4, 2).copy()
        np.testing.assert_allclose(compiled(ours), f(theirs))
        np.testing.assert_allclose(ours, theirs)


@pytest.mark.slow
def test_models_made_outside_are_differentiated_in_their_inputs():
    import statsmodels.api as sm
    from sklearn.linear_model import LogisticRegression

    design, labels = np.random.default_rng(0).normal(size=(30, 8)), np.arange(30) % 2
    model, classifier = sm.Logit(labels, design), LogisticRegression().fit(design, labels)

    for f in (model.loglike, lambda x: classifier.predict_proba(x[None])):
        agree(f, X)
        assert_slope_is_right(f)


def test_a_host_call_bars_only_the_gradient_that_needs_it():
    def loss(x):
        spread = scipy.special.zeta(x + 1)
        return (x**3).sum() * fusejit.stop_gradient(spread[0]), spread

    gradient, spread = fusejit.grad(loss, has_aux=True)(X)

    np.testing.assert_allclose(gradient, 3 * X**2 * spread[0])
    assert_slope_is_right(lambda x: stats.pearsonr(x, X[::-1]).statistic)


ROUGH = lambda x: x * scipy.special.zeta(x + 1)


@pytest.mark.parametrize(
    "derivative",
    [
        lambda x: fusejit.jvp(ROUGH, (x,), (x,)),
        lambda x: fusejit.vjp(ROUGH, x),
        fusejit.jacobian(ROUGH),
        fusejit.jacobian(ROUGH, sparse=True),
        fusejit.vmap(fusejit.grad(ROUGH)),
        # The inner gradient does not need the call's derivative, and the outer one does.
        fusejit.grad(lambda x: fusejit.grad(lambda w: (w * ROUGH(x)).sum())(1.0)),
        fusejit.grad(lambda x: float(str(ROUGH(x)[0])) * x[0]),
    ],
)
def test_no_kind_of_derivative_passes_a_host_call(derivative):
    with pytest.raises(fusejit.TraceError, match="no gradient"):
        derivative(X)


@pytest.mark.parametrize(
    ("f", "name"),
    [
        (lambda x: math.gamma(x[0]), "math.gamma"),
        (lambda x: scipy.special.airy(float(x[0]))[0], "scipy.special.airy"),
        (lambda x: stats.mstats.winsorize(x, 0.2).sum(), "scipy.stats.mstats.winsorize"),
        (lambda x: np.ma.masked_less(x, 0.3).sum(), "np.ma.masked_less"),
        (lambda x: scipy.optimize.minimize_scalar(lambda t: (t - x[0]) ** 2).x, "optimize.minimize_scalar"),
    ],
)
def test_a_refusal_names_the_users_call_and_does_not_advise_dropping_its_term(f, name):
    with pytest.raises(fusejit.TraceError, match=r"test_library_sources\.py:\d+") as caught:
        fusejit.grad(f)(X)

    cause, _, advice = str(caught.value).splitlines()
    assert name in cause and "custom_vjp" in advice and "stop_gradient" not in advice


def test_an_error_from_code_that_meets_a_stand_in_names_no_private_class():
    with pytest.raises(fusejit.TraceError, match="takes only real numbers") as caught:
        fusejit.grad(lambda x: x[0] * len(types.CodeType.replace(scaled.__code__, co_name=x).co_name))(X)
    assert "Tracer" not in str(caught.value)


@pytest.mark.filterwarnings("error")
def test_an_early_return_does_not_warn_of_an_unused_argument():
    by_data = fusejit.value_and_grad(lambda q: 1e9 if q[0] <= 0 else -np.log(q[0]))
    by_setting = fusejit.value_and_grad(lambda q, s: -np.inf if s <= 0 else q[0] / s)

    assert by_data(-X)[0] == 1e9 and by_setting(X, -1.0)[0] == -np.inf
    with pytest.warns(UserWarning, match="does not depend on argument 0"):
        fusejit.grad(lambda q, y: y.sum())(X, X)
