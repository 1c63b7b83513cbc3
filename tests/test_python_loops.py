"""Python's loops as native loops: what they capture, and that they mean what Python means."""

import io
import math
import operator
import threading

import numpy as np
import pytest
from like_python import assert_same, like_python, loops_in
from random_loops import defined
from rolled_programs import GRID, ROLLED, SQUARES, X, none_until_found

import fusejit


@pytest.mark.parametrize(("function", "argument_lists"), ROLLED)
def test_a_rolled_loop_does_what_python_does(function, argument_lists):
    compiled = like_python(function, *argument_lists)

    assert loops_in(compiled, *argument_lists[0])


def out_of_bounds(x, k):
    for i in range(len(x)):
        x[i + k] += 1


def divides(x, k):
    for i in range(len(x)):
        x[i] = 1 / (i - k)


def unbound(x, k):
    for i in range(len(x)):
        if i == -k:
            found = i
        x[i] = 2
    return found


def unbound_in_a_step(x, k):
    for i in range(len(x)):
        if i >= k:
            found = i
        x[i] = 2
        copied = found
    return copied


def asserts(x, k):
    for i in range(len(x)):
        x[i] = 3
        assert i != k, f"at {i}"


def raises(x, k):
    for i in range(len(x)):
        if i == k:
            raise KeyError(i)
        x[i] = 4


def leaves_the_domain(x, k):
    for i in range(len(x)):
        x[i] = math.log(abs(k - i))


def past_a_list(x, k):
    for i in range(len(x)):
        x[i] = SQUARES[i + k]


def overflows_an_element(x, k):
    small = np.zeros(len(x), np.int8)
    for i in range(len(x)):
        small[i] = i // 4 + k
        x[i] = small[i]


def overflows_beside_a_byte(x, k):
    for i in range(len(x)):
        x[i] = (np.uint8(1) < i) + (np.uint8(x[i] > 0) * (i // 2 + abs(k)))


def stores_nan_as_an_integer(x, k):
    whole = np.zeros(len(x), int)
    for i in range(len(x)):
        whole[i] = x[i] if i != k else x[i] * np.nan
        x[i] = whole[i]


def catches(x, k):
    for i in range(len(x)):
        try:
            x[i] = 1 // (i - k)
        except ZeroDivisionError:
            x[i] = 7


@pytest.mark.parametrize(
    "function",
    [
        out_of_bounds,
        divides,
        unbound,
        unbound_in_a_step,
        asserts,
        raises,
        leaves_the_domain,
        past_a_list,
        catches,
        overflows_an_element,
        overflows_beside_a_byte,
        stores_nan_as_an_integer,
    ],
)
def test_an_error_comes_after_the_earlier_writes_and_before_the_later(function):
    like_python(function, [X, -3], [X, 250], rounds=2)


@pytest.mark.parametrize("start", [2**63 - 1 - 900, 2**63 - 900, -(2**63) + 900, -(2**63) + 899])
@pytest.mark.parametrize("step", [lambda k: k + 3, lambda k: k - 3, lambda k: k + -3, lambda k: k - -3])
def test_a_counter_may_reach_the_ends_of_64_bits_and_pass_them(start, step):
    def count(x, k):
        for each in x:
            if each > 0:
                k = step(k)
        return k

    like_python(count, (np.ones(300), start), rounds=1)


def test_integers_never_wrap():
    def factorial(n):
        product = 1
        for k in range(1, n + 1):
            product *= k
        return product

    compiled = fusejit.jit(factorial, strict=True)

    assert [compiled(n) for n in (20, 500, 21, 400)] == [*map(math.factorial, (20, 500, 21, 400))]


@pytest.mark.parametrize("bits", [np.random.PCG64, np.random.MT19937])
def test_normal_draws_are_numpys_to_the_bit(bits):
    def sample(generator):
        return np.array([generator.standard_normal() for _ in range(300_000)])

    ours, theirs = np.random.Generator(bits(1)), np.random.Generator(bits(1))

    np.testing.assert_array_equal(fusejit.jit(sample, strict=True)(ours), theirs.standard_normal(300_000))
    assert ours.random() == theirs.random()


def test_a_failed_loop_draws_once():
    def walk(x, k, generator):
        for i in range(len(x)):
            x[i + k] += generator.normal()

    like_python(walk, [X, 0, np.random.default_rng(0)], [X, 100, np.random.default_rng(0)])


def test_threads_that_share_a_generator_share_no_draw():
    def sample(generator):
        out = np.empty(200_000)
        for i in range(len(out)):
            out[i] = generator.random()
        return out

    compiled, generator, found = fusejit.jit(sample, strict=True), np.random.default_rng(0), []
    found += [compiled(generator) for _ in range(2)]
    threads = [threading.Thread(target=lambda: found.append(compiled(generator))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    np.testing.assert_array_equal(np.sort(found, None), np.sort(np.random.default_rng(0).random(1_200_000)))


def test_the_global_generator_keeps_its_stream():
    def noisy(n):
        total = 0.0
        for _ in range(n):
            total += np.random.randn() + np.random.randint(5) * np.random.rand()
        return total

    def run(function):
        np.random.seed(4)
        return [function(301) for _ in range(3)], np.random.randn()

    assert run(fusejit.jit(noisy, strict=True)) == run(noisy)
    assert loops_in(noisy, 301)


def test_a_new_count_compiles_nothing():
    def decay(rate, steps):
        level = 1.0
        for _ in range(steps):
            level = level * rate + 1
        return level

    compiled = fusejit.jit(decay, strict=True)
    compiled(0.5, 1000), compiled(0.5, 1001)
    before = fusejit.stats()

    assert [compiled(0.5, steps) for steps in (5000, 10**6)] == [2.0, 2.0]
    assert fusejit.stats() == before


def test_a_new_length_compiles_nothing():
    compiled = fusejit.jit(none_until_found, strict=True)
    compiled(X)
    before = fusejit.stats().compiles

    assert compiled(np.tile(X, 5)) == none_until_found(np.tile(X, 5))
    assert fusejit.stats().compiles == before


def test_a_returned_list_costs_no_trace_for_a_new_length():
    def peaks(x, least):
        places, values = [], []
        for i in range(len(x)):
            if x[i] > least:
                places.append(i)
                values.append(x[i])
        return np.array(places), values

    compiled = like_python(peaks, [X, 0.0])
    traces = fusejit.stats().traces
    for least in (1.0, 2.0, 9.0):
        assert_same(compiled(X, least), peaks(X, least))

    assert fusejit.stats().traces == traces


def test_a_loop_runs_once_whatever_python_then_needs():
    def counted(x):
        count, is_armed, least = 0, False, 0
        for v in x:
            count, is_armed, least = count + is_armed, v > 1, min(least, v)
        return x[:count] * least

    assert len(loops_in(like_python(counted, [X]), X)) == 1


def test_a_total_is_added_in_order():
    def total_of(x):
        total = 0.0
        for v in x:
            total += np.sqrt(abs(v)) * v
        return total

    x = np.tile(X, 1000) * np.geomspace(1e-8, 1e8, 400_000)

    assert fusejit.jit(total_of, strict=True)(x) == total_of(x)


def test_a_print_now_and_then_leaves_the_body_compiled(capsys):
    def chatty(x):
        total = 0
        for i, v in enumerate(x):
            if i % 100 == 0:
                print(f"step {i}: {total:.3f} {x[i]:.2f}", total, x[i])
            total += v
        return total

    chatty(X)
    wanted, compiled = capsys.readouterr().out, fusejit.jit(chatty, strict=True)
    for call in (compiled, compiled, compiled, fusejit.grad(chatty)):
        call(X)
        assert capsys.readouterr().out == wanted
    assert loops_in(compiled, X)


def test_a_progress_bar_leaves_the_body_compiled(capsys):
    from tqdm import tqdm, trange

    def shown(x):
        total = 0.0
        for v in tqdm(x, desc="sweep"):
            total += v
        for i in trange(len(x)):
            total += x[i]
        return total

    compiled = fusejit.jit(shown, strict=True)
    for _ in range(3):
        assert compiled(X) == pytest.approx(2 * X.sum())
        assert capsys.readouterr().err.count("400/400") >= 2
    assert len(loops_in(compiled, X)) == 2
    assert capsys.readouterr().err == ""


def test_a_function_from_a_notebook_cell():
    text = "def program(x):\n    t = 0\n    for v in x:\n        t = t * 0.5 + v\n    return t\n"

    assert loops_in(like_python(defined(text, "cell"), [X]), X)


def test_source_that_has_been_edited_is_not_believed():
    text = "def program(x):\n    t = 0\n    for v in x:\n        t = t * 0.5 + v\n    return t\n"
    old = defined(text, "edited cell")
    defined(text.replace("0.5", "0.7"), "edited cell")

    report = fusejit.explain(like_python(old, [X]), X)

    assert "the source of program is not to be found" in report.unrolled[0]


def test_explain_names_the_line_that_keeps_a_loop_from_rolling():
    def distinct(g):
        total = 0
        for row in g:
            total += len(np.unique(row > 0))
        return total

    report = fusejit.explain(like_python(distinct, [GRID]), GRID)

    assert f"test_python_loops.py:{distinct.__code__.co_firstlineno + 3}" in report.unrolled[0]
    assert "A loop is unrolled" in repr(report)


def test_a_loop_too_long_to_unroll_is_refused_after_a_few_steps():
    def labelled(x):
        names = {}
        for i in range(10**6):
            names[i] = x[i % 400] * 2
        return names[5]

    with pytest.raises(fusejit.TraceError, match="would be unrolled"):
        fusejit.jit(labelled, strict=True)(X)


def test_a_list_that_others_hold_gets_its_items():
    def record(x, log):
        for v in x:
            log.append(v * 2)

    like_python(record, [X, [1]])


def test_a_list_that_others_hold_loses_what_is_popped():
    def f(x):
        stack = [1.0] * 500
        other = stack
        for v in x:
            stack.append(stack.pop() + stack.pop() + v)
        return other

    like_python(f, [X])


def test_rows_that_are_one_list_stay_one():
    def f(x):
        table = [[0.0] * 9] * 9
        for i in range(200):
            table[i % 9][i % 7] += x[i]
        return table

    like_python(f, [X])


def test_an_error_that_only_a_stand_in_for_a_letter_would_raise_is_not_caught():
    def f(text, x):
        total = 0.0
        for i in range(len(text)):
            try:
                total += "ACGT".index(text[i]) * x[i]
            except TypeError:
                total = -1.0
        return total

    like_python(f, ["GATTACA" * 20, X])


def test_a_branch_does_not_see_what_the_other_has_put_in_a_list():
    def f(x):
        for i in range(len(x)):
            pair = [0.0, 1.0]
            if x[i] > 0:
                pair[0] = 5.0
                x[i] = pair[0]
            else:
                x[i] = pair[0]

    like_python(f, [X])


def test_a_write_in_a_branch_is_seen_through_another_name():
    def f(x):
        for i in range(len(x)):
            box = other = {"level": 0.0}
            if x[i] > 0:
                box["level"] = 5.0
            x[i] = other["level"]

    assert loops_in(like_python(f, [X]), X.copy())


def test_a_mask_that_a_later_line_changes_is_counted_again():
    def f(x):
        mask, total = x > 0, 0.0
        for i in range(20):
            total += x[mask][::2].sum()
            mask[i] = True
        return total

    like_python(f, [X[:30]])


def test_a_file_gets_each_line_once():
    def dump(x, file):
        for v in x:
            file.write(f"{v * 2}\n")

    files = io.StringIO(), io.StringIO()
    dump(X[:50], files[0]), fusejit.jit(dump)(X[:50], files[1])

    assert files[0].getvalue() == files[1].getvalue()


def test_an_argument_that_no_step_replaces_keeps_its_identity():
    def doubled(x, least):
        y = x
        for i in range(len(x)):
            if x[i] > least:
                y = y * 2
        return y, y is x

    compiled = like_python(doubled, [X, 2.0], rounds=2)

    assert loops_in(compiled, X, 2.0)
    assert compiled(X, 9.0)[0] is X and compiled(X, 9.0)[1]


def test_a_row_that_a_loop_has_chosen_is_a_view():
    def largest(g):
        best = g[0]
        for row in g:
            if row.sum() > best.sum():
                best = row
        return best

    assert np.shares_memory(like_python(largest, [GRID])(GRID), GRID)


def test_a_result_that_began_as_an_argument_may_be_written_to():
    def relaxed(x):
        for _ in range(500):
            x = 0.5 * x + 1
        x[0] = 7
        return x

    assert loops_in(like_python(relaxed, [X]), X)


def test_arguments_that_share_memory():
    def shift(a, b):
        for i in range(len(a)):
            a[i] += b[i]

    ours, theirs = X.copy(), X.copy()
    fusejit.jit(shift)(ours[1:], ours[:-1]), shift(theirs[1:], theirs[:-1])

    np.testing.assert_array_equal(ours, theirs)


def test_independent_steps_go_to_threads():
    def norms(g):
        out = np.empty(len(g))
        for i in range(len(g)):
            out[i] = math.sqrt(sum(map(operator.mul, g[i, :3], g[i, :3]))) + g[i].sum()
        return out

    def running(g):
        for i in range(1, len(g)):
            g[i, 0] = g[i - 1, 0] + g[i].sum()

    g = np.tile(GRID, (300, 5))
    schedules = [loops_in(like_python(f, [g], rounds=1), g)[0].schedule for f in (norms, running)]

    assert ["the steps of line" in schedule for schedule in schedules] == [True, False]


def test_a_loop_takes_over_a_temporary_only_if_nothing_else_reads_it():
    def running(x, keeps):
        start = np.sin(x)
        total = start.copy()
        for i in range(1, len(x)):
            total[i] += total[i - 1]
        return (total, start[::2] * 2) if keeps else total

    like_python(running, [X, True], [X, False])
