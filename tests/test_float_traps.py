"""Where NumPy would raise for a floating-point error, the compiled call does."""

import re
import warnings

import numpy as np
import pytest
from scenarios import calls_agree, outcome, strict_jit, traces_of, twin

import fusejit


def test_errstate_around_the_call_raises():
    def scenario(jit):
        f = jit(lambda x: 1 / x)
        with np.errstate(all="raise"):
            return [outcome(f, np.array([0.0, 1.0])) for _ in range(3)]

    twin(scenario)


def test_seterr_inside_the_function_raises():
    def f(x):
        old = np.seterr(invalid="raise")
        try:
            return np.sqrt(x)
        except FloatingPointError:
            return np.zeros_like(x)
        finally:
            np.seterr(**old)

    calls_agree(f, np.array([-1.0, 4.0]))


def test_a_runtime_warning_can_be_caught_as_an_error():
    def f(x):
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            try:
                return np.log(x)
            except RuntimeWarning:
                return np.log(np.maximum(x, 1e-9))

    calls_agree(f, np.array([0.0, 4.0]))


def test_scipys_errstate_raises():
    from scipy import special

    def f(x):
        with special.errstate(all="raise"):
            return special.gammaln(x)

    calls_agree(f, np.array([0.0, 4.0]))


SIGNALLING = {
    "divide": (lambda x: 1 / x, 0.0),
    "hidden by where": (lambda x: np.where(x > 0, np.log(x), 0), -1.0),
    "overflow": (np.exp, 1e3),
    "underflow": (lambda x: x * 1e-300, 1e-300),
    "in a sum": (lambda x: np.sum([x, x]), 1e308),
    "in a composition": (lambda x: x.std(), np.inf),
    "cast": (lambda x: x.astype(np.int32), np.nan),
    "narrowing": (lambda x: x.astype(np.float32), 1e300),
    "integer division": (lambda x: 7 // x.astype(int), 0.0),
    "scalar overflow": (lambda x: x.astype(np.int8)[1] * np.int8(3), 100.0),
    "in place": (lambda x: np.sqrt(x, out=x), -1.0),
    "in a loop": (lambda x: fusejit.scan(lambda s, v: (s / v, None), x[0], x)[0], 0.0),
}


@pytest.mark.parametrize(("f", "bad"), SIGNALLING.values(), ids=SIGNALLING)
def test_a_trap_keeps_the_plan_and_raises_only_where_numpy_does(f, bad):
    def scenario(jit):
        g, found = jit(f), []
        for mode, last in [("ignore", bad)] * 3 + [("raise", 2.0)] * 3 + [("raise", bad), ("raise", np.nan)]:
            x = np.array([1.0, last])
            with np.errstate(all=mode):
                found.append((outcome(g, x), x))
        return found

    twin(scenario)
    g = strict_jit(f)
    with np.errstate(all="raise"):
        assert traces_of(lambda: [g(np.array([1.0, 2.0])) for _ in range(5)]) == 2


def test_a_handler_is_called_once():
    def scenario(jit):
        f, seen = jit(lambda x: np.log(x) + 1), []
        with np.errstate(divide="call", call=lambda kind, flag: seen.append(kind)):
            return [f(np.array([last])) for last in (1.0, 1.0, 1.0, 0.0, 0.0)], seen

    twin(scenario)


def test_scipys_errstate_around_a_warm_call_raises():
    from scipy import special

    def scenario(jit):
        f = jit(lambda x: special.gammaln(x) * 2)
        found = [f(np.zeros(1)) for _ in range(3)]
        with special.errstate(singular="raise"):
            return found, outcome(f, np.zeros(1))

    twin(scenario)


def test_a_differentiated_function_can_catch_the_error():
    def loss(x):
        try:
            with np.errstate(invalid="raise"):
                return np.sqrt(x).sum()
        except FloatingPointError:
            return (x * x).sum()

    gradient = fusejit.grad(loss)
    found = [gradient(np.array([v])).item() for v in (4.0, 4.0, 4.0, -3.0, 4.0)]
    assert found == [0.25, 0.25, 0.25, -6.0, 0.25]


def distance(x):
    harmless = np.where(x > 5, np.sqrt(np.maximum(x, 0)), 0).sum()
    length = np.sqrt((x * x).sum())
    return harmless + 2 * length


def test_a_gradient_names_the_line_whose_derivative_made_a_nan():
    gradient, line = fusejit.grad(distance), f"{re.escape(__file__)}:{distance.__code__.co_firstlineno + 2}: "
    assert np.isnan(gradient(np.zeros(2))).all()
    with np.errstate(invalid="raise"):
        for _ in range(3):
            assert gradient(np.array([3.0, 4.0])).tolist() == pytest.approx([1.2, 1.6])
        with pytest.raises(FloatingPointError, match=line + ".*derivative of this line"):
            gradient(np.zeros(2))
        with pytest.raises(FloatingPointError, match=line):
            fusejit.vjp(distance, np.zeros(2))[1](1.0)
        assert np.isnan(gradient(np.array([np.nan, 1.0]))).all()
