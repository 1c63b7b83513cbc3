"""`grad`, `value_and_grad` and `vjp` as their callers see them, against closed forms."""

import collections
import gc
import math
import operator
import warnings
import weakref

import numpy as np
import pytest
from like_numpy import assert_same, grid
from numpy.testing import assert_allclose

import fusejit

Pair = collections.namedtuple("Pair", "first second")


def test_gradients_have_their_arguments_shape_dtype_and_order(backend):
    gradient = fusejit.grad(lambda w, b, s: np.sum(w * w * b * s), (0, 1, 2), backend=backend)
    w, b = np.asfortranarray(grid(2, 3)), grid(3, dtype=np.float32)
    for s in (0.5, 2.0, 4.0):
        want = (2 * w * b * s, (w * w * s).sum(axis=0).astype(np.float32), np.sum(w * w * b))
        assert_same(gradient(w, b, s), want)


def test_containers_argnums_and_keywords():
    def loss(tree, unused, last, *, scale):
        return scale * (tree["a"][0] * tree["p"].first).sum() * tree["p"].second + last**2

    tree = {"a": [grid(2), None], "p": Pair(grid(2) + 1, np.float32(2))}
    gradient = fusejit.grad(loss, [-1, 0])
    for scale in (1.0, 2.0, 3.0):
        total = np.float32(scale * (grid(2) * (grid(2) + 1)).sum())
        want = {"a": [2 * scale * (grid(2) + 1), None], "p": Pair(2 * scale * grid(2), total)}
        assert_same(gradient(tree, "text", 1.5, scale=scale), (np.float64(3), want))


def test_value_and_aux():
    def loss(x):
        return (x * x).sum(), {"double": 2 * x, "count": len(x)}

    x = grid(3)
    aux = {"double": 2 * x, "count": 3}
    assert_same(fusejit.grad(loss, has_aux=True)(x), (2 * x, aux))
    assert_same(fusejit.value_and_grad(loss, has_aux=True)(x), (((x * x).sum(), aux), 2 * x))


def test_third_derivative_of_a_python_float():
    third = fusejit.grad(fusejit.grad(fusejit.grad(lambda x: np.sin(x) * x**2 + 1 / x)))
    for x in (0.3, 1.1, -2.0):
        assert_allclose(third(x), (6 - x * x) * math.cos(x) - 6 * x * math.sin(x) - 6 / x**4, rtol=1e-12)


def test_a_differentiated_python_float_is_weak_and_raises_as_python_does():
    value, gradient = fusejit.value_and_grad(lambda s, x: (x * (s * 2)).sum())(0.5, grid(3, dtype=np.float32))
    assert_same((value, gradient), (np.float32(-3.75), np.float64(-7.5)))
    assert_same(fusejit.value_and_grad(lambda s: s * s)(3.0), (9.0, np.float64(6)))
    reciprocal = fusejit.grad(lambda s: 1 / s)
    assert [reciprocal(2.0) for _ in range(3)] == [-0.25] * 3
    with pytest.raises(ZeroDivisionError):
        reciprocal(0.0)


def test_nested_gradients_keep_their_variables_apart():
    outer = fusejit.grad(lambda x: x * fusejit.grad(lambda y: x + y)(x))
    assert outer(5.0) == 1
    assert_same(fusejit.grad(lambda a, b: (a * b * b).sum())(*[grid(3)] * 2), grid(3) ** 2)


def test_gradients_inside_and_around_jit():
    square = fusejit.jit(lambda x: (x * x).sum())
    descend = fusejit.jit(lambda x: x - 0.25 * fusejit.grad(square)(x), strict=True)
    for _ in range(3):
        assert_same(descend(grid(4)), grid(4) / 2)


def test_writes_are_differentiated_and_reach_the_caller():
    def loss(x, log):
        x[1:] *= x[:-1]
        log[0] = x.sum()
        return log.sum()

    gradient = fusejit.grad(loss)
    for _ in range(3):
        x, log = np.array([2.0, 3.0, 5.0]), np.ones(2)
        assert gradient(x, log).tolist() == [4, 7, 3]
        assert (x.tolist(), log.tolist()) == ([2, 6, 15], [23, 1])
    with pytest.raises(fusejit.TraceError, match="shares its memory"):
        gradient(x, x[:2])


def test_an_unreached_argument_gets_zeros_and_one_warning():
    gradient = fusejit.grad(lambda x, params: (x * params["w"]).sum(), 1)
    params = {"w": grid(3), "bias": grid(2, dtype=np.float32)}
    with pytest.warns(UserWarning, match=r"params.*\['bias'\]") as caught:
        results = [gradient(grid(3), params) for _ in range(3)]
    assert [warning.filename for warning in caught] == [__file__]
    assert_same(results[-1], {"w": grid(3), "bias": np.zeros(2, np.float32)})


@pytest.mark.parametrize(
    ("loss", "argument", "options", "message"),
    [
        (lambda x: x, grid(3), {}, r"scalar loss.*shape \(3,\)"),
        (lambda x: (x.sum(), x), grid(3), {}, "has_aux=True"),
        (lambda x: None, grid(3), {}, "returns a NoneType"),
        (lambda x: (x > 0).sum(), grid(3), {}, "real float loss.*int64"),
        (lambda x: (x * 1j).sum(), grid(3), {}, "real float loss.*complex128"),
        (lambda x: x.sum() * 1.0, np.arange(3), {}, r"argument 0 \(x\) has dtype int64"),
        (lambda x: x * 1.0, 2, {}, "has dtype int64"),
        (lambda x: 1.0, {"name": "a"}, {}, r"\['name'\] has type str"),
        (lambda x: x.sum(), grid(3), {"argnums": 1}, "1 positional"),
        (lambda x: x.sum(), grid(3), {"has_aux": True}, "pair"),
    ],
)
def test_bad_gradient_calls_name_the_cause(loss, argument, options, message):
    with pytest.raises(TypeError, match=message):
        fusejit.grad(loss, **options)(argument)


def test_a_float_never_loses_its_gradient_silently():
    assert fusejit.grad(lambda x: float(x[0]) * x[1].item())(np.array([2.0, 3.0])).tolist() == [3, 2]
    with pytest.raises(fusejit.TraceError, match="no gradient"):
        fusejit.grad(lambda x: operator.methodcaller("__float__")(x[0]) * x[1])(np.array([2.0, 3.0]))
    assert fusejit.grad(lambda x: int(x[0]) * x[1])(np.array([2.5, 3.0])).tolist() == [0, 2]


def test_pullbacks_are_independent_and_own_what_they_save(backend):
    def f(x, y):
        return np.exp(x) * y

    pullbacks = []
    for shift in (0, 1, 2):
        x, y = grid(3) + shift, grid(2, 3)
        out, pullback = fusejit.vjp(f, x, y, backend=backend)
        assert_allclose(out, f(x, y), rtol=1e-14)
        x[:] = y[:] = out[:] = np.nan
        pullbacks.append(pullback)
    for shift, pullback in [*enumerate(pullbacks)] * 2:
        g, e = grid(2, 3) + 5, np.exp(grid(3) + shift)
        dx, dy = pullback(g)
        assert_allclose(dx, (g * grid(2, 3) * e).sum(axis=0), rtol=1e-13)
        assert_allclose(dy, g * e, rtol=1e-14)


def test_a_warm_vjp_traces_nothing():
    def run():
        return fusejit.vjp(np.square, grid(3))[1](np.ones(3))

    run(), run(), run()
    traces = fusejit.stats().traces
    assert_same(run(), (2 * grid(3),))
    assert fusejit.stats().traces == traces


def test_a_linear_pullback_keeps_no_array_alive():
    gc.disable()
    try:
        x = grid(2, 6)
        out, pullback = fusejit.vjp(lambda x: (x + 1).reshape(3, 4)[1:].sum(axis=0), x)
        references = [weakref.ref(x), weakref.ref(out)]
        del x, out
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert pullback.saved == ()
    assert pullback(np.ones(4))[0].ravel().tolist() == [0] * 4 + [1] * 8


def test_a_pullback_takes_the_outputs_structure():
    out, pullback = fusejit.vjp(lambda x, s: {"y": x * s, "rest": (x > 0, s * s)}, grid(3), 3.0)
    assert_same(out, {"y": grid(3) * 3, "rest": (grid(3) > 0, 9.0)})
    got = pullback({"rest": (None, 1.0), "y": np.ones(3, np.float32)})
    assert_same(got, (np.full(3, 3.0), np.float64(grid(3).sum() + 6)))
    with pytest.raises(TypeError, match="must be real"):
        pullback({"y": np.ones(3) * 1j, "rest": (None, 1.0)})
    with pytest.raises(ValueError, match="structure"):
        pullback(np.ones(3))
    with pytest.raises(ValueError, match=r"cotangent\['y'\] must have the output's shape \(3,\), not \(2,\)"):
        pullback({"y": np.ones(2), "rest": (None, 1.0)})


def test_vjp_under_a_gradient_gives_a_hessian_vector_product():
    def directional(x, v):
        _, pullback = fusejit.vjp(lambda x: x**3, x)
        return pullback(v)[0].sum()

    with warnings.catch_warnings(action="error"):
        assert_allclose(fusejit.grad(directional)(grid(3), grid(3) + 1), 6 * grid(3) * (grid(3) + 1))
