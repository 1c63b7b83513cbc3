"""`custom_vjp` around code that cannot be traced."""

import ctypes
import ctypes.util
import pickle
import sys
from typing import NamedTuple

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from differences import assert_close, assert_compiles, assert_gradient, differences

import fusejit

X = np.array([0.3, 0.9, 1.7])
A = np.array([[4.0, 1, 0], [2, 5, 1], [0, 1, 3]])
LIBM = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else ctypes.util.find_library("m"))
for each in (LIBM.sin, LIBM.cos):
    each.restype, each.argtypes = ctypes.c_double, [ctypes.c_double]


def hidden(x):
    """A copy that no trace can follow."""
    return pickle.loads(pickle.dumps(x))


def with_rules(function, forward, backward):
    wrapped = fusejit.custom_vjp(function)
    wrapped.defvjp(forward or (lambda *args: (wrapped(*args), args)), backward)
    return wrapped


def in_c(function, x):
    return np.array([function(float(number)) for number in x])


def c_library():
    return with_rules(lambda x: in_c(LIBM.sin, x), None, lambda saved, g: (g * in_c(LIBM.cos, saved[0]),))


def only_backward():
    return with_rules(np.sin, None, lambda saved, g: (hidden(g) * np.cos(saved[0]),))


def only_forward():
    forward = lambda x: (np.sin(hidden(x)), np.cos(hidden(x)))
    return with_rules(lambda x: np.sin(hidden(x)), forward, lambda slope, g: (g * slope,))


def no_rule_in_scipy():
    backward = lambda saved, g: (scipy.linalg.circulant(g)[:, 0] * scipy.special.airy(saved[0])[1],)
    return with_rules(lambda x: scipy.special.airy(x)[0], None, backward)


def branches_on_the_cotangent():
    return with_rules(np.exp, None, lambda saved, g: (g * np.exp(saved[0]) if g.any() else None,))


class Factors:
    def __init__(self, matrix):
        self.inverse = np.linalg.inv(hidden(matrix))


def saves_an_object():
    def forward(x):
        factors = Factors(A + np.diag(x))
        return factors.inverse @ x, (factors, x, "unused")

    def backward(saved, g):
        inverse = saved[0].inverse
        return ((g @ inverse) * (1 - inverse @ saved[1]),)

    return with_rules(lambda x: np.linalg.solve(A + np.diag(hidden(x)), x), forward, backward)


class Parameters(NamedTuple):
    x: np.ndarray
    power: int


def nested_arguments():
    def backward(saved, g):
        p, scale = hidden(saved)
        return Parameters(hidden(g)["y"] * scale * p.power * p.x ** (p.power - 1), None), g[
            "y"
        ] @ p.x**p.power

    f = with_rules(lambda p, scale: {"y": hidden(p.x) ** p.power * scale}, None, backward)
    return lambda x: f(Parameters(x, 2), x.mean() / 4)["y"]


def calls_itself_backward():
    solve = with_rules(lambda b: np.linalg.solve(A + A.T, hidden(b)), None, lambda _, g: (solve(g),))
    return solve


CASES = [
    *(c_library, only_backward, only_forward, no_rule_in_scipy, branches_on_the_cotangent, saves_an_object),
    *(nested_arguments, calls_itself_backward),
]


@pytest.mark.parametrize("make", CASES)
def test_values_and_gradients_with_no_trace_on_each_call(make):
    f = make()
    twice = lambda x: f(np.cos(f(x * x))) * x
    assert_gradient(twice, X)
    assert_compiles(twice, X)


@pytest.mark.parametrize("make", CASES)
def test_the_first_call_is_right_too(make):
    f = make()
    loss = lambda x: np.sum(f(np.cos(f(x * x))) * x)
    assert_close(fusejit.grad(loss)(X), differences(loss, X), 1e-7)


@pytest.mark.parametrize("make", [c_library, only_forward, saves_an_object])
def test_in_a_scan_a_batch_and_a_pullback(make):
    f = make()
    assert_gradient(lambda x: fusejit.scan(lambda y, _: (f(y) + x, None), x, length=4)[0], X)
    assert_gradient(lambda x: fusejit.vmap(f)(np.stack([x, 2 * x])), X)
    assert_close(fusejit.jacobian(f)(X), differences(f, X), 1e-7)
    pullbacks = [fusejit.vjp(f, X + k)[1] for k in range(3)]
    for k, pullback in enumerate(pullbacks):
        assert_close(pullback(X)[0], X @ differences(f, X + k), 1e-7)


def test_a_rule_defined_inside_the_loss():
    def loss(x, scale):
        f = with_rules(lambda x: hidden(x) * scale, None, lambda _, g: (hidden(g) * scale,))
        return np.sum(f(x) ** 2)

    gradient = fusejit.grad(loss)
    for scale in (X, 2 * X, 3 * X):
        assert_close(gradient(X, scale), 2 * X * scale**2, 1e-12)


def test_each_rule_runs_once_a_call():
    log = []

    def forward(x):
        log.append("forward")
        return hidden(x), None

    def backward(_, g):
        log.append("backward")
        return (hidden(g),)

    f = with_rules(hidden, forward, backward)
    gradient = fusejit.grad(lambda x: f(x).sum())
    for _ in range(4):
        gradient(X)
    assert log == ["forward", "backward"] * 4


def test_the_loss_sees_what_a_rule_writes_outside():
    state = {}

    def forward(x):
        state["scale"] = float(hidden(x)[0] > 1) + 1
        return hidden(x), None

    f = with_rules(hidden, forward, lambda _, g: (g,))
    gradient = fusejit.grad(lambda x: f(x).sum() * state["scale"])
    assert [gradient(X + k % 2)[0] for k in range(6)] == [1, 2] * 3


def test_a_write_to_an_argument_is_kept():
    @fusejit.custom_vjp
    def doubled_in_place(x):
        x += hidden(x)
        return x.sum()

    compiled, x = fusejit.jit(lambda x: doubled_in_place(x) + x, strict=True), X.copy()
    for k in range(1, 5):
        assert_close(compiled(x), 2**k * (X + X.sum()), 1e-12)
        assert_close(x, 2**k * X, 1e-12)


def test_second_derivatives_through_a_rule_that_calls_the_function():
    f = calls_itself_backward()
    loss = lambda x: np.sum(np.sin(f(x)))
    assert_close(fusejit.hessian(loss)(X), differences(fusejit.grad(loss), X), 1e-6)


@pytest.mark.parametrize("make", [c_library, only_backward, only_forward, saves_an_object])
def test_second_derivatives_through_untraced_rules_are_refused(make):
    f = make()
    for _ in range(2):
        with pytest.raises(fusejit.TraceError, match="cannot be traced"):
            fusejit.grad(lambda x: fusejit.grad(lambda y: f(y).sum())(x).sum())(X)


def test_a_differentiated_value_may_not_go_round_the_rule():
    def loss(x):
        return with_rules(lambda y: y * hidden(x), None, lambda _, g: (g,))(x).sum()

    with pytest.raises(fusejit.TraceError, match="being differentiated"):
        fusejit.grad(loss)(X)


def test_an_untraced_rule_of_the_wrong_shape_is_an_error():
    f = with_rules(np.sin, None, lambda _, g: (hidden(g)[:2],))
    with pytest.raises(ValueError, match=r"returns shape \(2,\) for argument 0, which has shape \(3,\)"):
        fusejit.grad(lambda x: f(x).sum())(X)
