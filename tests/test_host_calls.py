"""Messages and library calls with no rule are steps of a plan, made on real values in every call."""

import contextlib
import functools
import io
import logging
import warnings

import numpy as np
import pytest
from scenarios import assert_alike, calls_agree, outcome, strict_jit, traces_of, twin

import fusejit


def test_print_acts_in_every_call():
    def scenario(jit):
        @jit
        def f(x):
            print("step")
            return x * 2

        with contextlib.redirect_stdout(io.StringIO()) as out:
            for _ in range(5):
                f(np.ones(3))
        return out.getvalue()

    twin(scenario)


def test_print_to_a_file_shows_the_data():
    def scenario(jit):
        file = io.StringIO()

        @jit
        def f(x):
            print(x * 2, file=file)

        for _ in range(3):
            f(np.arange(3.0))
        return file.getvalue()

    twin(scenario)


def test_text_of_an_array_is_real():
    calls_agree(lambda x: str(x * 2)[1:-1], np.arange(3))


def test_a_record_is_logged_whenever_its_branch_is_taken():
    def scenario(jit):
        log, stream = logging.Logger("case"), io.StringIO()
        log.addHandler(logging.StreamHandler(stream))

        @jit
        def f(x):
            if np.isnan(x).any():
                log.error("bad batch")
            return np.nansum(x)

        for k in range(8):
            f(np.array([1.0, np.nan if k % 2 else 2.0]))
        return stream.getvalue().count("bad batch")

    twin(scenario)


def test_the_level_of_a_logger_is_followed():
    def scenario(jit):
        log = logging.getLogger("fusejit_case_level")
        log.setLevel(logging.WARNING)

        @jit
        def f(x):
            if log.isEnabledFor(logging.DEBUG):
                assert np.isfinite(x).all()
            return x * 2

        x = np.array([1.0, np.nan])
        results = [outcome(f, x) for _ in range(3)]
        log.setLevel(logging.DEBUG)
        return results + [outcome(f, x)]

    twin(scenario)


def printed(action):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        action()
    return out.getvalue()


def in_a_scan(x, step):
    def body(total, v):
        print(f"{step}: {total:.2f}", v)
        return total + v * v, None

    return fusejit.scan(body, x[0], x)[0]


def in_a_while_loop(x, step):
    def goes_on(total):
        print("test", total)
        return total < 9

    return fusejit.while_loop(goes_on, lambda total: print("body", step) or total + (x * x).sum(), x[0])


def in_a_branch_in_a_scan(x, step):
    def body(total, v):
        return fusejit.cond(v > 1, lambda: print("large", v) or total * v, lambda: total + v), None

    return fusejit.scan(body, x[0], x, checkpoint=True)[0]


def in_a_checkpoint(x, step):
    return fusejit.checkpoint(lambda y: print(y) or (y * y).sum())(x * step)


def in_an_f_string(x, step):
    loss = (x * x).sum()
    print(f"step {step:>3}: {loss:.3f} of {x}", {"mean": x.mean()}, sep="|")
    return loss * 2


PRINTING = [in_an_f_string, in_a_scan, in_a_while_loop, in_a_branch_in_a_scan, in_a_checkpoint]


@pytest.mark.parametrize("f", PRINTING)
@pytest.mark.parametrize("transform", [strict_jit, fusejit.grad, fusejit.hessian])
def test_each_call_prints_its_own_values_once_with_no_new_trace(f, transform):
    compiled, traces = transform(f), []
    for step in range(1, 6):
        x = np.array([0.5, 2.0, 1.5]) + step / 8
        before = fusejit.stats().traces
        assert printed(functools.partial(compiled, x, step)) == printed(functools.partial(f, x, step))
        traces.append(fusejit.stats().traces - before)
    assert traces[2:] == [0, 0, 0]


def test_a_loop_with_a_print_runs_on_every_back_end(backend):
    x = np.array([0.5, 2.0, 1.5])
    compiled = fusejit.jit(in_a_branch_in_a_scan, backend=backend, strict=True)
    assert printed(lambda: compiled(x, 1)) == "large 2.0\nlarge 1.5\n"


def test_a_loop_prints_nothing_after_the_step_that_fails():
    def f(table, positions):
        def body(total, k):
            print("before", k)
            total = total + table[k]
            print("after", k)
            return total, None

        return fusejit.scan(body, table[0], positions)[0]

    def scenario(jit):
        g, found = jit(f), []
        rows = [np.array([1, middle, 2]) for middle in (0, 0, 0, 7, 0)]
        return printed(lambda: found.extend(outcome(g, np.arange(3.0), row) for row in rows)), found

    twin(scenario)


def test_a_backward_rule_prints_its_cotangent():
    identity = fusejit.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda saved, g: (print("cotangent", g) or g,))
    gradient = fusejit.grad(lambda x: (identity(x) ** 2).sum())
    assert printed(lambda: [gradient(np.array([k])) for k in (1.0, 2.0, 3.0)]).split() == [
        word for k in (2, 4, 6) for word in ("cotangent", f"[{k}.]")
    ]


def test_vmap_prints_for_each_example_in_turn():
    def f(v):
        print("a", v)
        print("b", v)
        return v

    assert printed(lambda: fusejit.vmap(f)(np.arange(2.0))) == "a 0.0\nb 0.0\na 1.0\nb 1.0\n"


def test_a_new_branch_after_a_print_does_not_print_again():
    def f(x):
        print("checking", x)
        return x if x.sum() > 0 else -x

    def scenario(jit):
        g = jit(f)
        return printed(lambda: [print(g(np.array([k]))) for k in (1.0, 2.0, 3.0, -1.0, -2.0)])

    twin(scenario)


def test_records_and_warnings_name_the_users_lines(caplog):
    def f(x):
        logging.getLogger("lines").warning("sum %.1f of %s", x.sum(), x)
        warnings.warn(f"largest {x.max()}", UserWarning, stacklevel=1)
        warnings.warn("for the caller", FutureWarning, stacklevel=2)
        x += 1

    def scenario(jit):
        caplog.clear()
        g = jit(f)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for k in range(4):
                g(np.full(2, float(k)))
        records = [(r.message, r.pathname, r.lineno, r.funcName) for r in caplog.records]
        return records, [(str(w.message), w.category, w.filename, w.lineno) for w in caught]

    twin(scenario)


def test_a_warning_that_has_become_an_error_can_be_caught():
    def f(x):
        print("once")
        try:
            warnings.warn("odd", UserWarning, stacklevel=1)
        except UserWarning:
            return -x
        return x

    def scenario(jit):
        g, found = jit(f), []
        for action in ("ignore", "ignore", "ignore", "error", "ignore"):
            with warnings.catch_warnings(action=action):
                found.append(printed(lambda: found.append(g(np.ones(1)))))
        return found

    twin(scenario)


def test_a_scope_that_silences_warnings_keeps_its_plan():
    @strict_jit
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return np.log(x)

    assert traces_of(lambda: [f(np.zeros(2)) for _ in range(5)]) == 2


WITHOUT_RULES = """
np.unique(x * 2) + 1
np.unique_counts(np.round(x)).counts * 2
np.trim_zeros(x) * 2
np.busday_count("2020-01-01", "2020-02-01") * np.setdiff1d(x, [9.0])
scipy.stats.rankdata(x) * x
scipy.stats.linregress(x, x * x).slope * x
sum(value for value in scipy.stats.kendalltau(x, x % 1.7)) * x
scipy.special.jv(0.5, abs(x)) + x
scipy.signal.medfilt(x * 2, 3) - x
scipy.interpolate.PchipInterpolator([0, 1, 2, 3], [1, 3, 2, 5])(x) * x
scipy.interpolate.Akima1DInterpolator(np.arange(4), x)(1.5) * x
scipy.stats.skewnorm(x[0]).ppf(0.3) + x
np.packbits(x > 1).view(np.int8) + x.astype(np.float32).view(np.int16).sum()
""".strip().splitlines()


@pytest.mark.parametrize("expression", WITHOUT_RULES)
def test_a_call_with_no_rule_runs_between_the_kernels(expression):
    import scipy.interpolate
    import scipy.signal
    import scipy.stats

    f = eval(f"lambda x: {expression}", {"np": np, "scipy": scipy})
    compiled, traces = strict_jit(f), []
    for k in range(4):
        x = np.array([0.1, 2.2, 1.1, 3.1]) + k / 64
        traces.append(traces_of(lambda x=x: assert_alike(compiled(x), f(x))))
    assert traces == [1, 1, 0, 0]


def test_a_host_call_writes_to_its_output_and_its_errors_are_the_librarys():
    import scipy.special

    def f(x, order):
        y = np.zeros(4)
        scipy.special.jv(0.5, x, out=y[1:3])
        return y, np.unique(x, axis=order)

    calls_agree(f, np.array([1.0, 2.0]), 0)
    calls_agree(f, np.array([1.0, 2.0]), 3)


def test_a_result_of_another_size_takes_another_path():
    def scenario(jit):
        f = jit(lambda x: np.unique(x) * 2)
        return [f(np.array([1.0, 2.0, last])) for last in (1.0, 1.0, 1.0, 3.0, 2.0, 4.0)]

    twin(scenario)
