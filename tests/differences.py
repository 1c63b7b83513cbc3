"""Every kind of derivative of a function of one vector, against differences of the plain function."""

import numpy as np

import fusejit


def differences(f, x, step=1e-5):
    columns = [(np.asarray(f(x + step * e)) - f(x - step * e)) / (2 * step) for e in np.eye(x.size)]
    return np.stack(columns, -1)


def assert_close(got, want, rtol):
    assert np.abs(want).max() > 0
    np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * np.abs(want).max(), equal_nan=False)


def as_scalar(f):
    return lambda x: np.sum(np.sin(0.3 * f(x) + 0.2))


def assert_gradient(f, x, rtol=1e-6):
    """Also the value, at other points, with no more traces once the plan is warm."""
    loss = as_scalar(f)
    compiled = fusejit.value_and_grad(loss)
    for call in range(4):
        point, traces = x * (1 + 0.01 * call), fusejit.stats().traces
        value, gradient = compiled(point)
    assert fusejit.stats().traces == traces
    assert_close(value, loss(point), rtol)
    assert_close(gradient, differences(loss, point), rtol)


def assert_compiles(f, x, rtol=1e-9):
    compiled = fusejit.jit(f, strict=True)
    for call in range(4):
        point, traces = x * (1 + 1e-6 * call), fusejit.stats().traces
        got, want = compiled(point), f(point)
        assert (type(got), np.shape(got), np.result_type(got)) == (
            type(want),
            np.shape(want),
            np.result_type(want),
        )
        assert_close(got, want, rtol)
    assert fusejit.stats().traces == traces


def assert_composes(f, x, rtol=1e-6, second_order=True):
    jacobian, direction = differences(f, x), np.cos(np.arange(x.size) + 0.5)
    assert_close(fusejit.jacobian(f)(x), jacobian, rtol)
    assert_close(fusejit.jvp(f, (x,), (direction,))[1], jacobian @ direction, rtol)
    loss, points = as_scalar(f), np.stack([x, 1.02 * x])
    assert_close(fusejit.vmap(f)(points), np.stack([f(point) for point in points]), rtol)
    gradients = np.stack([differences(loss, point) for point in points])
    assert_close(fusejit.vmap(fusejit.grad(loss))(points), gradients, rtol)
    assert_close(fusejit.grad(lambda xs: fusejit.vmap(loss)(xs).sum())(points), gradients, rtol)
    if second_order:
        assert_close(fusejit.hessian(loss)(x), differences(fusejit.grad(loss), x), 10 * rtol)
