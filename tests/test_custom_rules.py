"""`custom_vjp`, `stop_gradient`, `barrier` and `checkpoint`."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusejit
from fusejit import barrier, checkpoint, custom_vjp, grad, stop_gradient

X = np.linspace(0.5, 2, 12)


def with_rule(function, fwd, bwd):
    custom = custom_vjp(function)
    custom.defvjp(fwd, bwd)
    return custom


@custom_vjp
def rounded(x):
    """Passes ten times the gradient straight through, which its own code never would."""
    return np.round(x)


rounded.defvjp(lambda x: (rounded(x), None), lambda _, g: (10 * g,))


@custom_vjp
def sine(x):
    return stop_gradient(np.sin(x))


@custom_vjp
def cosine(x):
    return stop_gradient(np.cos(x))


sine.defvjp(lambda x: (sine(x), x), lambda x, g: (g * cosine(x),))
cosine.defvjp(lambda x: (cosine(x), sine(x)), lambda s, g: (-g * s,))


def test_the_rule_survives_jit_and_is_fused(backend):
    inner = fusejit.jit(lambda x: rounded(x * x), strict=True)
    gradient = grad(lambda x: np.sum(inner(x) * np.exp(x)), backend=backend)

    for _ in range(3):
        assert_allclose(gradient(X), (20 * X + np.round(X * X)) * np.exp(X), rtol=1e-14)
    assert len(fusejit.explain(gradient, X).kernels) == 1


def test_the_rule_holds_in_loops_and_branches(backend):
    def loss(x):
        x, _ = fusejit.scan(lambda h, _: (rounded(h), None), x, length=2)
        x = fusejit.while_loop(lambda s: s[0] < 3, lambda s: (s[0] + 1, rounded(s[1])), (0, x))[1]
        return fusejit.cond(x[0] >= 0, rounded, np.sin, x).sum()

    assert_array_equal(grad(loss, backend=backend)(X), np.full(12, 1e6))


def test_a_warm_call_with_a_rule_in_a_loop_traces_nothing():
    gradient = grad(lambda x: fusejit.scan(lambda h, _: (sine(h), None), x, length=3)[0].sum())
    gradient(X), gradient(X)
    before = fusejit.stats()

    gradient(X)

    assert fusejit.stats() == before


def test_rules_that_call_one_another_hold_at_every_order():
    derivative = sine
    for expected in (np.cos(0.7), -np.sin(0.7), -np.cos(0.7), np.sin(0.7)):
        derivative = grad(derivative, backend="numpy")
        assert_allclose(derivative(0.7), expected)


def test_several_inputs_and_outputs_and_one_call_of_the_rule(backend):
    calls = []

    def backward(saved, cotangents):
        calls.append(1)
        (a, b), (of_product, named) = saved, cotangents
        return of_product * b, None, {"c": of_product * a + named["sum"]}

    def plain(a, b, rest):
        return a * b, {"sum": a + rest["c"], "sign": a > 1}

    f = with_rule(plain, lambda a, b, rest: (plain(a, b, rest), (a, b)), backward)

    def loss(a, b, c):
        product, named = f(a, b=b, rest={"c": c})
        return np.sum(2 * product + 3 * named["sum"] * named["sign"] + 5 * b)

    da, db, dc = grad(loss, (0, 1, 2), backend=backend)(X, X + 1, X + 2)

    assert_allclose([da, db, dc], [2 * (X + 1), np.full(12, 5), 2 * X + 3 * (X > 1)])
    assert calls == [1]


def test_an_unused_output_gets_a_cotangent_of_zeros():
    pair = with_rule(lambda x: (x, x), lambda x: ((x, x), None), lambda _, g: (g[0] + 7 * g[1],))

    assert grad(lambda x: pair(x)[1])(1.0) == 7


def test_arguments_without_gradients_defaults_and_methods():
    class Scaler:
        factor = 4.0

        @custom_vjp
        def apply(self, x, mode, count=2):
            return x

        apply.defvjp(
            lambda self, x, mode, count: (x, (self, len(mode) * count)),
            lambda saved, g: (None, g * saved[0].factor * saved[1], None, None),
        )

    assert grad(lambda x: Scaler().apply(x, "abc"))(1.0) == 24


def test_a_call_without_gradients_never_touches_the_rule():
    def never(*args):
        raise AssertionError

    f = with_rule(np.square, never, never)

    assert_array_equal(fusejit.jit(f, strict=True)(X), f(X))


def test_a_rule_reads_outside_values_afresh_and_can_be_replaced():
    scale = np.ones(12)
    f = with_rule(lambda x: x, lambda x: (x, None), lambda _, g: (g * scale,))
    gradient = grad(lambda x: f(x).sum())

    for value in (1, 2, 3):
        scale[:] = value
        assert_array_equal(gradient(X), scale)
    f.defvjp(f.fwd, lambda _, g: (-g,))
    assert_array_equal(gradient(X), -np.ones(12))


def test_a_pullback_saves_the_rules_reductions():
    def forward(x):
        return x / x.sum(), x.sum()

    _, pullback = fusejit.vjp(with_rule(lambda x: x / x.sum(), forward, lambda total, g: (g / total,)), X)

    assert [array.nbytes for array in fusejit.explain(pullback, X).saved] == [8]
    assert_allclose(pullback(X)[0], X / X.sum())


@pytest.mark.parametrize(
    ("returned", "error", "message"),
    [
        (lambda g: (g,), TypeError, "returns 1 gradients for 2 arguments"),
        (lambda g: g, TypeError, "returns no tuple for 2 arguments"),
        (lambda g: (g[1:], [g]), ValueError, r"shape \(11,\) for argument 0, which has shape \(12,\)"),
        (lambda g: (g, [g.sum()]), ValueError, r"shape \(\) for argument 1\[0\]"),
        (lambda g: (g, [g, g]), TypeError, r"returns \[\*, \*\] for argument 1, which is \[\*\]"),
    ],
)
def test_a_wrong_rule_is_named(returned, error, message):
    def product(a, b):
        return a * b[0]

    def product_backward(_, g):
        return returned(g)

    f = with_rule(product, lambda a, b: (product(a, b), None), product_backward)

    with pytest.raises(error, match=f"product_backward, the backward rule of product, .*{message}"):
        grad(lambda x: f(x, [x]).sum())(X)


def test_a_missing_rule_and_a_forward_rule_without_a_pair():
    with pytest.raises(fusejit.TraceError, match="square has no gradient rule"):
        grad(custom_vjp(np.square))(1.0)
    with pytest.raises(TypeError, match="forward rule of square, must return a pair"):
        grad(with_rule(np.square, np.square, np.square))(1.0)


@pytest.mark.parametrize("in_a_loop", [False, True])
def test_closing_over_a_differentiated_value_is_an_error_unless_its_gradient_is_stopped(in_a_loop):
    def loss(x, prepare):
        scale = prepare(2 * x)
        f = with_rule(lambda v: v * scale, lambda v: (v * scale, None), lambda _, g: (g * scale,))
        return fusejit.scan(lambda h, _: (f(h), None), x, length=1)[0] if in_a_loop else f(x)

    assert grad(loss)(3.0, stop_gradient) == 6
    with pytest.raises(fusejit.TraceError, match="from an enclosing scope"):
        grad(loss)(3.0, np.positive)


def test_a_decorated_function_keeps_its_name_and_pickles():
    assert rounded.__name__ == "rounded" and "straight through" in rounded.__doc__
    assert pickle.loads(pickle.dumps(rounded)) is rounded
    assert pickle.loads(pickle.dumps(checkpoint(np.square)))(3) == 9


def test_stop_gradient_makes_constants_of_a_nest(backend):
    def loss(x):
        fixed = stop_gradient({"root": np.sqrt(x - 0.5), "number": 2})
        return np.sum(x * fixed["root"] * fixed["number"])

    value, gradient = fusejit.value_and_grad(loss, backend=backend)(X)

    assert_allclose(value, loss(X))
    assert_allclose(gradient, 2 * np.sqrt(X - 0.5))


def test_stop_gradient_holds_at_second_order_and_in_a_loop():
    assert grad(grad(lambda x: x * x * stop_gradient(x)))(3.0) == 6
    assert grad(lambda x: fusejit.scan(lambda h, _: (h * stop_gradient(h), None), x, length=2)[0])(2.0) == 8


def test_the_gradient_of_a_barrier_is_a_barrier(backend):
    def kernels(function, *args):
        return len(fusejit.explain(function, *args, backend=backend).kernels)

    whole, split = (lambda x: np.sin(2 * x)), (lambda x: np.sin(barrier(2 * x)))
    pullbacks = [fusejit.vjp(f, X, backend=backend)[1] for f in (whole, split)]

    assert [kernels(whole, X), kernels(split, X)] == [1, 2]
    assert [kernels(pullback, X) for pullback in pullbacks] == [1, 2]
    assert_allclose(pullbacks[1](X)[0], 2 * X * np.cos(2 * X))


def test_a_barrier_gives_a_new_array():
    for function in (barrier, fusejit.jit(barrier, strict=True)):
        assert_array_equal(function(X), X)
        assert not np.shares_memory(function(X), X)


def layers(x, w):
    for _ in range(3):
        x = np.tanh(x @ w)
    return x


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda-emulator", marks=pytest.mark.slow)])
def test_checkpoint_saves_only_its_inputs(rng, backend):
    x, w = rng.normal(size=(20, 6)), rng.normal(size=(6, 6))
    results = [
        fusejit.vjp(lambda x, w, f=f: f(x, w).sum(), x, w, backend=backend)
        for f in (layers, checkpoint(layers))
    ]
    (value, plain), (same_value, lean) = results

    assert (
        fusejit.explain(lean, 1.0).saved_bytes
        == x.nbytes + w.nbytes
        < fusejit.explain(plain, 1.0).saved_bytes
    )
    assert_allclose(same_value, value)
    step = 1e-30j * np.ones_like(w)
    assert_allclose(lean(1.0)[1].sum(), layers(x, w + step).sum().imag * 1e30)


def test_checkpoint_computes_again_within_one_program(rng):
    x, w = rng.normal(size=(2, 100, 100))

    def products(f):
        report = fusejit.explain(fusejit.value_and_grad(lambda w: f(x, w).sum()), w)
        return [kernel.ops for kernel in report.kernels].count(["matmul"])

    assert products(checkpoint(layers)) == products(layers) + 3


def test_checkpoint_with_closures_keywords_and_second_order():
    def loss(x):
        inner = checkpoint(lambda y, *, power: (np.sin(y) * x**power, "label"))
        return inner(2 * x, power=1)[0]

    assert_allclose(grad(grad(loss))(0.3), 4 * np.cos(0.6) - 1.2 * np.sin(0.6))


@pytest.mark.slow
def test_two_thousand_contributions_to_one_gradient_make_small_kernels():
    weights = np.linspace(0, 1, 2000).tolist()
    gradient = grad(lambda x: sum((x - w) ** 2 for w in weights).sum())

    assert_allclose(gradient(X), 4000 * (X - 0.5), rtol=1e-12, atol=1e-9)
    assert max(len(kernel.ops) for kernel in fusejit.explain(gradient, X).kernels) <= 1000
