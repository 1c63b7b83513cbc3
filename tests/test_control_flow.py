"""Python's own control flow on traced values, and the plans that it makes."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from like_numpy import assert_same, check, check_calls, grid

import fusejit
from fusejit.plans.plan import MAX_PATHS


def traces_of(action):
    before = fusejit.stats().traces
    action()
    return fusejit.stats().traces - before


def clipped(x):
    y = x * 2
    if y.sum() > 0:
        return y - 1
    return -y if x[0] < -5 else y.T


def test_each_branch_is_traced_once(backend):
    makers = [lambda shift=shift: (grid(4) + shift,) for shift in (5, 0, -9)]
    compiled = check_calls(clipped, makers, backend)

    def again():
        for make in makers * 2:
            assert_same(compiled(make()[0] * 1.01), clipped(make()[0] * 1.01))

    assert traces_of(again) == 0


def halve_until_small(x):
    steps = 0
    while np.abs(x).max() > 1:
        x /= 2
        steps += 1
        if steps == 5:
            break
    return steps


def test_writes_wait_for_the_guards_after_them():
    scales = [4, 4, 4, 16, 1000, 0.1, 4, 16, 2]
    check_calls(halve_until_small, [lambda k=k: (grid(3) * k,) for k in scales], "cpu")


def test_traced_numbers_as_sizes_ranges_and_keys():
    def f(x, n, counts):
        total = np.zeros(n)
        for k in range(counts[0]):
            total += x[:n] * k
        names = {2: "two", 3: "three"}
        return (
            total,
            x[: counts[1]],
            x.reshape(n, -1),
            [1.5] * n,
            names[n],
            f"{n:03d}",
            int(x[5]),
            math.ceil(x[0]),
        )

    cases = [(2, [3, 1]), (2, [3, 1]), (3, [3, 1]), (2, [0, 4]), (2, [3, 1]), (3, [2, -1])]
    check_calls(f, [lambda n=n, c=c: (grid(6), n, np.array(c)) for n, c in cases])


def test_a_comparison_of_arguments_guards_the_outcome_and_not_the_value():
    compiled = check(lambda x, t: x * t if t > 0.5 else x, lambda: (grid(3), 0.7))
    assert traces_of(lambda: assert_same(compiled(grid(3), 0.9), grid(3) * 0.9)) == 0
    assert_same(compiled(grid(3), 0.1), grid(3))


def test_a_plan_with_too_many_paths_recovers_when_the_calls_settle():
    compiled = fusejit.jit(lambda x, n: x[:n] * 2, backend="numpy", strict=True)
    x = grid(200)
    for n in [*range(120), 7, 7]:
        assert_same(compiled(x, n), x[:n] * 2)
    assert traces_of(lambda: assert_same(compiled(x, 7), x[:7] * 2)) == 0


def test_a_plan_holds_as_many_nested_paths_as_it_promises():
    def steps_to_zero(n):
        return 0 if n <= 0 else 1 + steps_to_zero(n - 1)

    compiled = check_calls(steps_to_zero, [lambda n=n: (n,) for n in range(MAX_PATHS)])
    assert traces_of(lambda: assert_same([compiled(n) for n in range(MAX_PATHS)], [*range(MAX_PATHS)])) == 0


def test_a_caught_error_of_python_arithmetic_leaves_the_plan_intact():
    def f(x, s):
        try:
            return x * (1 / s)
        except ZeroDivisionError:
            return x

    compiled = check_calls(f, [lambda s=s: (grid(3), s) for s in (1.0, 2.0, 0.0, 0.0, 0.0)])
    assert traces_of(lambda: assert_same(compiled(grid(3), 4.0), grid(3) / 4)) == 0


def test_a_function_that_traces_differently_each_time_is_always_traced():
    ticks = itertools.count()
    compiled = fusejit.jit(lambda x: x + next(ticks), strict=True)
    for tick in range(5):
        assert_same(compiled(grid(3)), grid(3) + tick)


def test_comparing_traces_catches_a_change_that_no_guard_sees(monkeypatch):
    monkeypatch.setattr("fusejit.tracing.trace.Trace.retrace_always", lambda trace, reason: None)
    ticks = itertools.count()
    compiled = fusejit.jit(lambda x: x + next(ticks), strict=True)
    for tick in range(7):
        assert_same(compiled(grid(3)), grid(3) + tick)
    assert "traced differently" in fusejit.explain(compiled, grid(3)).retrace_reason


def test_an_error_on_one_branch_is_raised_only_there():
    def checked_root(x):
        if (x < 0).any():
            raise ValueError(f"the least is {x.min()}")
        return np.sqrt(x)

    compiled = check(checked_root, lambda: (grid(3) + 2,))
    with pytest.raises(ValueError, match=r"the least is -2\.0$"):
        compiled(grid(3))
    assert traces_of(lambda: compiled(grid(3) + 3)) == 0


def test_an_earlier_error_is_not_caught_by_a_later_except():
    def f(x, k):
        picked = x[k[0]]
        try:
            return 1.0 if picked > 0 else 2.0
        except IndexError:
            return 3.0

    with pytest.raises(IndexError):
        fusejit.jit(f, strict=True)(grid(3), np.array([5]))


def test_a_guarded_loop_compiles_its_body_once_and_frees_its_arrays():
    @fusejit.jit(strict=True)
    def shrink(x):
        while x.max() > 1:
            x = x * 0.90625 - 0.001
        return x

    x = np.linspace(0, 1000, 100_003)
    compiles = fusejit.stats().compiles
    shrink(x), shrink(x)
    assert fusejit.stats().compiles - compiles <= 6
    tracemalloc.start()
    result = shrink(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert_same(result, shrink.__wrapped__(x))
    assert peak < 8 * x.nbytes  # it takes 70 steps


def test_gradients_follow_the_branch_and_the_trip_count():
    def loss(x):
        while x.sum() < 100:
            x = x * x
        return x.sum() if x[0] > x[1] else -x[0]

    gradient = fusejit.grad(loss)
    for _ in range(2):
        np.testing.assert_allclose(gradient(np.array([3.0, 2.0])), [8 * 3.0**7, 8 * 2.0**7])
        np.testing.assert_allclose(gradient(np.array([11.0, 2.0])), [22, 4])
        np.testing.assert_allclose(gradient(np.array([2.0, 4.0])), [-4 * 2.0**3, 0])


def test_tracing_stops_at_the_limit_and_points_to_scan(monkeypatch):
    monkeypatch.setattr("fusejit.tracing.trace.MAX_OPERATIONS", 500)

    def forever(x):
        for _ in itertools.count():
            x = x + 1

    with pytest.raises(fusejit.TraceError, match=r"(?s)over 500 array operations.*fusejit\.scan"):
        fusejit.jit(forever, strict=True)(grid(3))
