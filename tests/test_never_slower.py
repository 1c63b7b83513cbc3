"""Where tracing cannot pay, `jit` runs the plain function and says why."""

import itertools
import warnings

import numpy as np
import pytest

import fusejit
from fusejit.tracing.trace import Trace

pytestmark = pytest.mark.filterwarnings("error")
SMALL = np.linspace(0.0, 1.0, 8)


def observed(calls):
    """The results, the traces and the messages of the warnings."""
    before = fusejit.stats().traces
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        results = calls()
    assert all(each.category is fusejit.FallbackWarning and each.filename == __file__ for each in caught)
    return results, fusejit.stats().traces - before, [str(each.message) for each in caught]


def stamping():
    tickets = itertools.count()
    return lambda x: np.sum(x * x) + next(tickets)


def spread(t):
    return ((t - t.mean()) ** 2).sum()


def test_unknown_state_on_small_arrays_runs_plain_with_each_effect_once():
    compiled = fusejit.jit(stamping(), backend="numpy")

    results, traces, (message,) = observed(lambda: [compiled(SMALL) for _ in range(300)])

    np.testing.assert_allclose(results, SMALL @ SMALL + np.arange(300))
    assert traces <= 20
    assert "test_never_slower.py:" in message and "it uses tickets" in message
    assert "pass the values in" in message and "runs as plain NumPy" in message


def test_unknown_state_on_large_arrays_goes_on_in_kernels():
    tickets, x = itertools.count(), np.ones(1_000_000, np.float32)
    compiled = fusejit.jit(lambda x: ((x * x + 1) * x - 2 * x + x).sum() + next(tickets))

    _, traces, messages = observed(lambda: [compiled(x) for _ in range(40)])

    assert (traces, messages) == (40, [])


@pytest.mark.parametrize(
    "transform", [fusejit.grad, lambda f, **options: fusejit.jit(f, strict=True, **options)]
)
def test_strict_functions_and_gradients_warn_and_go_on(transform):
    compiled = transform(stamping(), backend="numpy")

    _, traces, (message,) = observed(lambda: [compiled(SMALL) for _ in range(30)])

    assert traces == 30 and "goes on being traced" in message


def test_ever_new_shapes_run_plain_but_a_large_or_recurring_one_compiles():
    compiled, groups = fusejit.jit(spread, backend="numpy"), [np.arange(float(n)) for n in range(5, 205)]

    results, traces, (message,) = observed(lambda: [compiled(group) for group in groups * 2])

    np.testing.assert_allclose(results, [spread(group) for group in groups * 2])
    assert traces == 32 and "new types or shapes" in message and "Pad" in message
    observed(lambda: [compiled(groups[7]) for _ in range(400)])
    before = fusejit.stats()
    compiled(groups[7])
    assert fusejit.stats() == before
    assert observed(lambda: compiled(np.ones(4_000_000, np.float32)))[1:] == (1, [])


def test_ever_new_paths_after_an_effect_run_plain_and_print_once(capsys):
    def f(x):
        print("called")
        return x[: int(x[0])].sum()

    compiled, inputs = fusejit.jit(f, backend="numpy"), [np.full(200, float(k)) for k in range(200)]

    results, traces, (message,) = observed(lambda: [compiled(x) for x in inputs])

    assert results == [k * k for k in range(200)]
    assert capsys.readouterr().out == "called\n" * 200
    assert traces < 40 and "np.where" in message


def test_many_shapes_that_are_each_called_often_stay_compiled():
    compiled = fusejit.jit(spread, backend="numpy")

    _, traces, messages = observed(lambda: [compiled(np.ones(n)) for n in range(2, 32) for _ in range(10)])

    assert (traces, messages) == (60, [])


def test_a_long_compiled_loop_pays_for_its_trace():
    tickets = itertools.count()

    @fusejit.jit
    def f(x):
        return fusejit.scan(lambda c, _: (0.5 * c + 1, None), x + next(tickets), length=50_000)[0]

    assert observed(lambda: [f(SMALL) for _ in range(20)])[1:] == (20, [])


def test_a_fallback_is_not_found_again_for_every_shape():
    compiled = fusejit.jit(lambda x: x.astype(object) * 2)

    _, traces, messages = observed(lambda: [compiled(np.ones(n)) for n in range(1, 100)])

    assert traces <= 32 and len(messages) == 1


def test_a_long_loop_that_needs_each_value_runs_plain_before_it_is_traced_whole():
    def most_common(codes):
        counts = {}
        for code in codes:
            counts[code] = counts.get(code, 0) + 1
        return max(counts.values())

    codes = np.arange(20_000) % 7
    with pytest.warns(fusejit.FallbackWarning, match="needed 256 values"):
        assert fusejit.jit(most_common)(codes) == 2858


def outgrown(codes):
    digest = k = 0
    while k < len(codes):
        digest, k = (digest * 1_000_003 + int(codes[k])) % (2**61 - 1), k + 1
    return digest


def counted_after_a_native_loop(codes):
    total, counts = 0, {}
    for code in codes:
        total += code
    for code in iter(codes):
        counts[code] = counts.get(code, 0) + 1
    return total, max(counts.values())


@pytest.mark.parametrize("function", [outgrown, counted_after_a_native_loop])
def test_what_a_native_loop_saves_does_not_pay_for_tracing_another_value_by_value(function, monkeypatch):
    codes, forced, force = np.arange(200_000) % 7, [], Trace.force
    monkeypatch.setattr(Trace, "force", lambda *args, **options: forced.append(1) or force(*args, **options))

    with pytest.warns(fusejit.FallbackWarning, match="needed 256 values"):
        assert fusejit.jit(function)(codes) == function(codes)
    assert len(forced) < 1000


def test_a_recursion_does_not_compile_its_loop_thousands_of_times():
    def quicksort(a, low, high):
        place = low
        for k in range(low, high):
            if a[k] < a[high]:
                a[place], a[k] = a[k], a[place]
                place += 1
        a[place], a[high] = a[high], a[place]
        for ends in ((low, place - 1), (place + 1, high)):
            if ends[0] < ends[1]:
                quicksort(a, *ends)

    x = np.random.default_rng(0).normal(size=5000)
    want = np.sort(x)
    with pytest.warns(fusejit.FallbackWarning, match="begun this loop 64 times"):
        fusejit.jit(quicksort)(x, 0, len(x) - 1)
    np.testing.assert_array_equal(x, want)


def test_a_host_call_in_each_of_many_small_steps_runs_plain():
    def sample(p, generator):
        for _ in range(3000):
            p = (p + generator.multinomial(1, p)) / 2
        return p, generator.random()

    with pytest.warns(fusejit.FallbackWarning, match="needed 256 values"):
        got = fusejit.jit(sample)(np.full(4, 0.25), np.random.default_rng(0))
    np.testing.assert_equal(got, sample(np.full(4, 0.25), np.random.default_rng(0)))


def test_a_function_whose_integers_always_outgrow_its_loop_is_not_traced_for_ever():
    def doubled(x):
        total = 0
        for each in x:
            total += each > 0
        power = int(total)
        for _ in range(200):
            power += power
        return power

    compiled = fusejit.jit(doubled)
    results, traces, _ = observed(lambda: [compiled(np.ones(500)) for _ in range(60)])

    assert results == [500 << 200] * 60 and traces <= 40


def test_giving_up_is_not_undone_by_the_index_that_needs_the_value(monkeypatch):
    def by_rows(x, starts):
        return [np.sort(x[starts[i] : starts[i + 1]]) for i in range(len(starts) - 1)][-1]

    forced, force = [], Trace.force
    monkeypatch.setattr(Trace, "force", lambda *args, **options: forced.append(1) or force(*args, **options))
    with pytest.warns(fusejit.FallbackWarning, match="needed 256 values"):
        assert fusejit.jit(by_rows)(-np.arange(2000), np.arange(0, 2001, 2)).tolist() == [-1999, -1998]
    assert len(forced) < 300


def test_a_long_loop_on_small_arrays_that_cannot_roll_runs_plain():
    def sorted_prefixes(x):
        total = 0.0
        for k in range(6000):
            total += np.sort(x[: k % 9 + 1])[0] * 2 + 1
        return total

    with pytest.warns(fusejit.FallbackWarning, match="unrolled, to over 20,000 operations"):
        assert fusejit.jit(sorted_prefixes)(np.ones(9)) == 18_000
