"""`check_grad` accepts right gradients and finds planted errors."""

import numpy as np
import pytest

import fusejit
from fusejit import check_grad
from fusejit.passes import forward


def square_with_rule(rule):
    f = fusejit.custom_vjp(lambda x: x * x)
    f.defvjp(lambda x: (x * x, x), lambda x, g: (g * rule(x),))
    return f


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda x, y: np.tanh(x @ y).sum(), (np.eye(3) + 0.2, np.arange(3.0))),
        (lambda p, n, name: {name: p["w"] ** n, "best": p["w"].argmax()}, ({"w": np.arange(1.0, 4)}, 3, "y")),
        (lambda x: np.exp(np.sin(x)), (np.linspace(-1, 1, 5, dtype=np.float32),)),
        (lambda x: np.log(x), (np.array([1e-9, 1.0, 1e9]),)),
        (lambda x, y: 3 * x + y, (0.0, np.float64(2))),
        (
            lambda x, table: np.array([x[0] * x[1], x[0], x[0]]) * table[x.argmax()],
            (np.arange(3.0), np.arange(3)),
        ),
        (lambda z: z * z * np.abs(z), (np.array([1 + 2j, -0.5j]),)),
        (lambda x: (x**3).sum(), (np.asfortranarray(np.arange(6.0).reshape(2, 3)),)),
    ],
)
@pytest.mark.filterwarnings("error")
def test_right_gradients_pass(function, args):
    assert check_grad(function, *args, order=2) is None


@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-4), (np.float32, 1e-2)])
@pytest.mark.parametrize("shape", [(3, 4), (40, 50)])
def test_the_worst_element_is_named(shape, dtype, error):
    x, off = np.linspace(1, 2, np.prod(shape), dtype=dtype).reshape(shape), np.ones(shape, dtype)
    off[2, 1] += 10 * error
    off[0, 0] += error
    f = square_with_rule(lambda x: 2 * x * off)

    with pytest.raises(AssertionError, match=r"order 1 is wrong at args\[1\]\['x'\]\[2, 1\]: computed"):
        check_grad(lambda scale, p: scale * f(p["x"]).sum(), 1.0, {"x": x})


def test_a_rule_that_is_right_only_to_first_order():
    f = square_with_rule(lambda x: 2 * fusejit.stop_gradient(x))

    check_grad(f, 1.5)
    with pytest.raises(AssertionError, match="order 2"):
        check_grad(f, 1.5, order=2)


@pytest.mark.parametrize("wrong", [np.nan, np.inf, 0.0])
def test_a_gradient_that_is_missing_or_not_finite_fails(wrong):
    with pytest.raises(AssertionError, match="finite differences give 3"):
        check_grad(square_with_rule(lambda x: wrong * x), 1.5)


def test_the_arguments_stay_as_they_are():
    def doubling(x):
        x *= 2
        return np.sin(x)

    x = np.ones(2)
    check_grad(doubling, x)

    assert x.tolist() == [1, 1]


def test_nothing_to_check_is_an_error():
    with pytest.raises(TypeError, match="floating-point argument"):
        check_grad(np.sin, np.arange(3))
    with pytest.raises(TypeError, match="floating-point result"):
        check_grad(np.argmax, np.ones(3))
    with pytest.raises(ValueError, match="at least 1"):
        check_grad(np.sin, 1.0, order=0)


def test_forward_mode_is_checked(monkeypatch):
    right = forward._fusible

    def doubling_sines(node, inputs, y, tangents):
        tangent = right(node, inputs, y, tangents)
        return tangent._replace(value=2 * tangent.value) if node.op.name == "sin" else tangent

    monkeypatch.setattr(forward, "_fusible", doubling_sines)
    with pytest.raises(AssertionError, match=r"order 1 is wrong in forward mode, along args\[1\]"):
        check_grad(lambda x, y: x + np.sin(y), 1.0, np.ones(2))


def test_a_rule_without_a_forward_mode_is_checked_in_reverse():
    f = fusejit.custom_vjp(lambda x: x)
    f.defvjp(lambda x: (x, None), lambda _, g: (np.clip(g, -9, 9),))
    assert check_grad(f, np.ones(3)) is None
