"""pandas and xarray arguments. The oracle is the plain function."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.special
import xarray as xr

import fusejit

NAN = np.nan


def series(name="a", dtype=float, index="wxyz"):
    made = pd.Series(
        np.array([1.5, -2, 0, 4]).astype(dtype), index=pd.Index(list(index), name="k"), name=name
    )
    made.attrs["unit"] = "m"
    return made


def gappy():
    return pd.Series([1.0, NAN, 3.0, 7.0], index=pd.date_range("2020-01-01", periods=4))


def frame():
    return pd.DataFrame({"a": [1.0, 2, NAN], "b": [-3.0, 4, 5]}, index=[7, 5, 6])


def mixed_frame():
    return frame().assign(town=["p", "q", "r"], n=[1, 2, 3])


def field():
    coords = {"t": ("t", [10, 20], {"unit": "s"}), "x": [1, 2, 3], "depth": ("x", [5.0, 6, 7]), "run": 3}
    values = np.array([[1.0, NAN, 3], [-4, 5, 6]])
    return xr.DataArray(values, coords, ("t", "x"), name="heat", attrs={"unit": "K"})


def profile(x=(1, 2, 3)):
    return xr.DataArray([0.5, 1.5, 2.5], {"x": list(x)}, "x", name="mean")


def assert_same(found, expected):
    assert type(found) is type(expected)
    if isinstance(expected, tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.Series | pd.DataFrame):
        check = pd.testing.assert_series_equal if expected.ndim == 1 else pd.testing.assert_frame_equal
        check(found, expected, rtol=1e-6, check_index_type=True)
        assert found.attrs == expected.attrs
    elif isinstance(expected, xr.DataArray):
        np.testing.assert_allclose(found.values, expected.values, rtol=1e-12, strict=True)
        xr.testing.assert_identical(found.copy(data=expected.values), expected)
    else:
        np.testing.assert_allclose(found, expected, rtol=1e-12, strict=True)


def standardised(x):
    return (x - x.mean()) / x.std()


def by_type(x):
    return x * (2 if isinstance(x, pd.Series) and not isinstance(x, np.ndarray) else 3)


def clipped_by_branch(x):
    return x / x.max() if x.max() > 1 else x


COMPILED = {
    "ufuncs": (lambda a: np.tanh(a) * 2 + scipy.special.erf(-a), series),
    "one name": (lambda a, b: a * b + 1, series, series),
    "two names": (lambda a, b: np.maximum(a, b) - b, series, lambda: series("b")),
    "float32 and a number": (lambda a, k: k * a - 0.1, lambda: series(dtype="f4"), lambda: 0.3),
    "integers": (lambda a: (a * 3 - 1) / 2, lambda: series(dtype=int)),
    "masks": (lambda a: (a > 0) & ~(a > 2), series),
    "plain array": (lambda a, w: w * a + w, series, lambda: np.arange(4.0)),
    "where drops labels": (lambda a: np.where(a > 0, a, 0), series),
    "values": (lambda a: a.values[::-1] * len(a) + np.asarray(a), series),
    "reductions skip NaN": (lambda a: (a.sum(), a.min(), a.var(), np.std(a), np.mean(a)), gappy),
    "standardised": (standardised, gappy),
    "isinstance": (by_type, series),
    "branch": (clipped_by_branch, gappy),
    "frame": (lambda a, b: np.exp(a) / (1 + b**2), frame, frame),
    "columns": (lambda table: table["a"] * table.b + table.n, mixed_frame),
    "field": (lambda a: np.sqrt(abs(a)) + 1, field),
    "broadcast by name": (lambda a, b: (b - a, a * b), field, profile),
    "transposed": (lambda a, b: a + b, field, lambda: field().T),
    "anomaly": (lambda a: (a - a.mean("t")) / a.std(dim=["t", "x"], ddof=1), field),
    "stacked": (lambda a: (a * 2, a.values + a.sum().data), lambda: field().stack(z=["t", "x"])),
    "total": (lambda a: (a.sum(), np.max(a)), field),
}
DIFFERENT = {
    "shuffled index": (lambda a, b: a - b, series, lambda: series(index="zyxw")),
    "partly shared index": (lambda a, b: a + b, series, lambda: series(index="uvwx")),
    "slices align": (lambda a: a[1:] - a[:-1], series),
    "label lookup": (lambda a: a["x"] * 2, series),
    "integer division by zero": (lambda a: 1 // a, lambda: series(dtype=int)),
    "NumPy scalar": (lambda a: a > np.float64(1.5) - 1e-12, lambda: series(dtype="f4")),
    "nullable": (lambda a: a + 1, lambda: pd.Series([1, None], dtype="Int64")),
    "method": (lambda a: a.cumsum() + a.shift(1), gappy),
    "hasattr": (lambda a: a * (2 if hasattr(a, "iloc") else 3), series),
    "other columns": (lambda a, b: a + b, frame, lambda: frame()[["b", "a"]]),
    "frame and series": (lambda a, b: a * b, frame, lambda: frame()["a"]),
    "frame reduction": (standardised, frame),
    "mixed frame": (lambda a: a * 2, mixed_frame),
    "other coordinates": (lambda a, b: a - b, field, lambda: profile((3, 2, 9))),
    "selection": (lambda a: a.sel(t=10) * 2, field),
}


@pytest.mark.parametrize("case", COMPILED)
def test_compiled_calls_give_what_the_library_gives(case):
    function, *makers = COMPILED[case]
    compiled = fusejit.jit(function, strict=True)
    for _ in range(3):  # traced, confirmed, cached
        assert_same(compiled(*[make() for make in makers]), function(*[make() for make in makers]))


@pytest.mark.parametrize("case", DIFFERENT)
def test_other_meanings_fall_back(case):
    function, *makers = DIFFERENT[case]
    with pytest.warns(fusejit.FallbackWarning):
        found = fusejit.jit(function)(*[make() for make in makers])
    assert_same(found, function(*[make() for make in makers]))
    with pytest.raises(fusejit.TraceError):
        fusejit.jit(function, strict=True)(*[make() for make in makers])


def test_a_warm_call_takes_its_own_labels_without_tracing():
    compiled = fusejit.jit(lambda a, b: a * b, strict=True)
    for _ in range(2):
        compiled(series(), series())
    other, before = series("depth", index="pqrs"), fusejit.stats().traces
    other.attrs["unit"] = "ft"

    assert_same(compiled(other, other * 2), other * (other * 2))
    assert fusejit.stats().traces == before


@pytest.mark.parametrize(
    ("a", "same", "other"),
    [(series(), series(), series(index="zyxw")), (field(), profile(), profile((3, 2, 1)))],
)
def test_labels_are_compared_on_every_call(a, same, other):
    compiled = fusejit.jit(lambda a, b: a - b)
    with pytest.warns(fusejit.FallbackWarning, match="labels of argument 1 differ"):
        compiled(a, other)
    before = fusejit.stats().fallbacks
    for b in (same, same, same, other, same):
        assert_same(compiled(a, b), a - b)
    assert fusejit.stats().fallbacks == before + 1


@pytest.mark.filterwarnings("ignore::fusejit.FallbackWarning")
def test_a_long_series_gets_the_dtype_that_pandas_gives_with_or_without_numexpr():
    long, compiled = pd.Series(np.ones(1_000_001, np.float32)), fusejit.jit(lambda a: a * 0.1)
    for setting in (False, False, False, True):
        with pd.option_context("compute.use_numexpr", setting):
            assert_same(compiled(long), long * 0.1)


def test_a_write_to_a_series_happens_once():
    def bump(a):
        a += 1

    given = series()
    with warnings.catch_warnings(action="ignore", category=fusejit.FallbackWarning):
        fusejit.jit(bump)(given)
    assert_same(given, series() + 1)


def test_labelled_results_reach_containers_and_attributes():
    class Log:
        last = None

    log = Log()

    @fusejit.jit(strict=True)
    def record(given):
        log.last = given["a"] * 2
        return {"same": given["a"], "more": log.last + 1}

    for name in "abc":
        given = series(name)
        result = record({"a": given})
        assert result["same"] is given
        assert_same((log.last, result["more"]), (given * 2, given * 2 + 1))


def test_a_gradient_reads_its_data_from_a_frame():
    table = mixed_frame().dropna()
    slope = fusejit.grad(lambda w, table: ((w * table.a - table.b) ** 2).mean())(0.5, table)

    np.testing.assert_allclose(slope, (2 * (0.5 * table.a - table.b) * table.a).mean())


def test_a_gradient_with_respect_to_a_series_is_refused():
    with pytest.raises(fusejit.TraceError, match="pandas's own rules for a Series"):
        fusejit.grad(lambda a: (a * a).sum())(series())


def test_arithmetic_on_series_is_one_kernel():
    (kernel,) = fusejit.explain(lambda a, b: np.exp(a) * b, series(), series()).kernels
    assert kernel.ops == ["exp", "multiply"]


GAPPY = np.array([-2.0, np.nan, 0.5, 3.0])
BY_ELEMENT = {
    "clip": lambda x: x.clip(0, 1),
    "clip below": lambda x: x.clip(0.25),
    "where": lambda x: x.where(x > 0),
    "where else": lambda x: x.where(x > 0, other=-x),
    "fillna": lambda x: x.fillna(7) + x.fillna(value=x * 0),
}


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", BY_ELEMENT)
def test_methods_that_work_by_element(name, dtype):
    function, values = BY_ELEMENT[name], GAPPY.astype(dtype)
    compiled = fusejit.jit(function, strict=True)
    series, named = pd.Series(values, list("abcd"), name="s"), xr.DataArray(values, {"t": [1, 2, 3, 4]})

    pd.testing.assert_series_equal(compiled(series), function(series))
    pd.testing.assert_frame_equal(compiled(series.to_frame()), function(series.to_frame()))
    xr.testing.assert_identical(compiled(named), function(named))


@pytest.mark.parametrize("bounds", [(2.0, 1.0), (np.nan, 1.0), (None, 1.0)])
def test_pandas_has_its_own_clip(bounds):
    function = lambda s, lower, upper: s.abs().clip(lower=lower, upper=upper)
    series = pd.Series(GAPPY)

    pd.testing.assert_series_equal(
        fusejit.jit(function, strict=True)(series, *bounds), function(series, *bounds)
    )


def test_a_coordinate():
    function = lambda a: (a * np.cos(a.lat)).sum("lat") + a["lon"]
    heat = xr.DataArray(np.arange(6.0).reshape(2, 3), {"lat": [0.1, 0.2], "lon": [1, 2, 3]})

    xr.testing.assert_allclose(fusejit.jit(function, strict=True)(heat), function(heat))


def test_a_loss_reads_an_outside_frame_with_no_trace_on_each_call():
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "b": [3, 1, 2], "town": list("xyz")})
    gradient = fusejit.grad(lambda w: (frame[["a", "b"]].to_numpy() @ w).sum() + (frame.a * w[0]).mean())
    gradient(np.ones(2)), gradient(np.ones(2))
    traces = fusejit.stats().traces
    frame["a"] = [2.0, 3.0, 4.0]

    np.testing.assert_allclose(gradient(np.ones(2)), [12, 6])
    assert fusejit.stats().traces == traces


def test_an_outside_frame_may_be_used_in_any_way():
    frame = pd.DataFrame({"a": [1.0, 2.0, 4.0], "town": list("xxy")})
    gradient = fusejit.grad(lambda w: frame.groupby("town").sum().to_numpy()[:, 0] @ w)

    np.testing.assert_allclose(gradient(np.ones(2)), [3, 4])
