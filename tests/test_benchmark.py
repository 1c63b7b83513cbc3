"""`benchmark`, on a clock that the tests control."""

import dataclasses
import itertools

import numpy as np
import pytest

import fusejit
from fusejit.report import measuring

X = np.linspace(0, 1, 1 << 16)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Each reading is a second after the last, so every call takes one."""
    monkeypatch.setattr(measuring, "perf_counter", itertools.count().__next__)


def chain(x):
    return np.sqrt(x * x + 1) + (x - 2) * (x + 3)


@pytest.mark.parametrize("function", [chain, fusejit.jit(chain)])
def test_the_figures_of_an_elementwise_chain(function):
    result = fusejit.benchmark(function, X)

    assert (result.time, result.plain_time, result.compile_time, result.calls_to_break_even) == (
        1,
        1,
        0,
        None,
    )
    assert result.largest_error == 0
    assert result.bandwidth_share == 1  # it reads and writes what a copy does
    assert X.nbytes <= result.peak_bytes < 1.1 * X.nbytes
    assert result.plain_peak_bytes >= 2 * X.nbytes


def test_the_table_and_the_chart():
    measured = fusejit.benchmark(chain, X)
    result = dataclasses.replace(measured, name="<b>", time=0.001, plain_time=0.005, compile_time=0.041)

    assert result.calls_to_break_even == 11
    for text in (str(result), result._repr_html_()):
        assert all(
            part in text for part in ("5 times the speed", "41 ms", "after 11 calls", "100% of a copy")
        )
    assert f"1 ms  {'#' * 6}\n" in str(result)
    assert "width: 20.0%" in result._repr_html_() and "&lt;b&gt;" in result._repr_html_()


def test_every_call_starts_from_the_callers_values_and_leaves_them_alone():
    seen = []

    def shift(state, view):
        state["u"] += 1
        seen.append(view.sum())

    u = np.zeros((4, 6), order="F")
    result = fusejit.benchmark(shift, {"u": u}, u[::-2])

    assert not u.any()
    assert len(seen) > 6 and set(seen) == {12}
    assert result.largest_error == 0


def test_a_method_runs_on_a_copy_of_its_object():
    class Counter:
        def __init__(self):
            self.total = np.zeros(3)

        @fusejit.jit(strict=True)
        def add(self, x):
            self.total += x
            return self.total * 2

    counter = Counter()
    assert fusejit.benchmark(counter.add, np.ones(3)).largest_error == 0
    assert not counter.total.any()


def test_the_error_is_the_largest_difference():
    x = X.astype(np.float32)
    compiled = fusejit.jit(lambda x: np.exp(x) ** 3.3, strict=True)
    expected = abs(compiled(x).astype(float) - np.exp(x) ** 3.3).max()

    assert fusejit.benchmark(compiled, x).largest_error == expected > 0


@pytest.mark.parametrize(
    ("found", "expected", "errors"),
    [
        ([np.nan, np.inf, 3], [np.nan, np.inf, 4], (1, 0.25)),
        ([np.nan], [1], (np.inf,) * 2),
        ([1], [1, 1], (np.inf,) * 2),
    ],
)
def test_nan_and_shapes_count_as_errors_only_where_they_differ(found, expected, errors):
    assert measuring.largest_errors([np.array(found)], [np.array(expected)]) == errors


def test_gradients_and_pullbacks_are_compared_with_unfused_ops():
    for function in (fusejit.grad(lambda x: chain(x).sum()), fusejit.vjp(chain, X)[1]):
        result = fusejit.benchmark(function, X)
        assert result.baseline == "unfused NumPy"
        assert result.relative_error < 1e-15
        assert result.peak_bytes < result.plain_peak_bytes


def model(w, x):
    hidden = np.tanh(x @ w)
    ranks = np.sort(hidden, axis=1)  # <b>
    return (ranks * ranks).sum()


def test_time_is_measured_for_each_line_and_each_step_in_both_directions(rng):
    result = fusejit.benchmark(fusejit.grad(model), rng.random((40, 50)), rng.random((3000, 40)))
    lines = {each.line - model.__code__.co_firstlineno: each for each in result.lines}

    assert lines[1].forward > 0 and all(lines[k].backward > 0 for k in (1, 2, 3))
    assert {"forward", "backward"} <= {step.direction for step in result.steps}
    assert any("x 40 by 40 x 50" in step.work for step in result.steps)
    for times in ([each.seconds for each in listed] for listed in (result.lines, result.steps)):
        assert times == sorted(times, reverse=True) and 0 < sum(times) <= result.time
    assert "hidden = np.tanh(x @ w)" in str(result)
    assert 'class="bar backward"' in result._repr_html_() and "# &lt;b&gt;" in result._repr_html_()


def decayed(x):
    level = 0.0
    for each in x:
        level = np.tanh(0.5 * level + each)
    return level


def test_a_loops_gradient_is_timed_by_line_beside_the_plain_value():
    result = fusejit.benchmark(fusejit.grad(decayed), X[:3000])

    assert result.lines[0].line == decayed.__code__.co_firstlineno + 3
    assert result.lines[0].forward > 0 and result.lines[0].backward > 0
    assert result.baseline == "the plain value alone" and "largest error" not in str(result)


def test_a_step_is_charged_what_its_clock_counted(monkeypatch):
    readings = itertools.count(step=1000).__next__
    monkeypatch.setattr("fusejit.compiler.clocks.perf_counter_ns", readings)
    monkeypatch.setattr("fusejit.report.profile.perf_counter_ns", readings)

    result = fusejit.benchmark(lambda x: np.sort(x), X)

    # A call spans three readings, and its one step one of them.
    assert [(step.name, step.seconds) for step in result.steps] == [("sort", pytest.approx(1 / 3))]


def test_a_fallback_is_pointed_out():
    with pytest.warns(fusejit.FallbackWarning):
        result = fusejit.benchmark(lambda x: np.array(x.data), X)
    assert "attribute .data" in str(result)
    assert result.bandwidth_share is None


@pytest.mark.gpu
def test_on_a_gpu():
    import cupy

    x = cupy.asarray(X)
    result = fusejit.benchmark(chain, x)
    assert result.relative_error < 1e-15
    assert x.nbytes <= result.peak_bytes < result.plain_peak_bytes
