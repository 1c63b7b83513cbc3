"""A backward pass runs in its forward pass's dtype, and 16-bit floats are summed in float32."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import fusejit
from fusejit.ir import format_graph
from fusejit.transforms.inspection import inspect_call


@pytest.fixture(params=["float16", "bfloat16"])
def half(request):
    return np.dtype(pytest.importorskip("ml_dtypes").bfloat16 if request.param == "bfloat16" else np.float16)


def test_each_part_of_a_mixed_function_keeps_its_dtype(backend):
    narrow, wide = np.linspace(1, 2, 9, dtype=np.float32), np.linspace(0.1, 0.7, 9)
    gradient = fusejit.grad(lambda a, b: np.sum(a * a * a * b), (0, 1), backend=backend)

    of_narrow, of_wide = gradient(narrow, wide)

    g = wide.astype(np.float32)
    assert_array_equal(of_wide, (narrow * narrow * narrow).astype(np.float64), strict=True)
    assert_array_equal(
        of_narrow, g * (narrow * narrow) + g * narrow * narrow + g * narrow * narrow, strict=True
    )


def test_a_float32_backward_pass_holds_no_float64():
    def loss(x):
        h, _ = fusejit.scan(lambda h, v: (np.tanh(0.3 * h + v), None), 0.0, x)
        return h + np.sum(np.exp(x) ** 2 / 3) + np.sqrt(x @ x) / x.max()

    x = np.linspace(0, 1, 40, dtype=np.float32)

    (segment,) = inspect_call(fusejit.grad(loss), (x,), {}).segments

    assert set(re.findall(r"float\d+", format_graph(segment.graph))) == {"float32"}


def test_the_gradient_of_a_broadcast_is_summed_in_float32(half, backend):
    x, scale = np.ones(4096, half), np.ones((), half)

    value, gradient = fusejit.value_and_grad(lambda s: (x * s).sum(), backend=backend)(scale)

    assert (value.dtype, gradient.dtype) == (half, half)
    assert value == gradient == 4096


def test_the_gradient_of_a_capture_is_summed_over_steps_in_float32(half, backend):
    def loss(scale, xs):
        return fusejit.scan(lambda _, x: (None, x * scale), None, xs)[1].sum()

    gradient = fusejit.grad(loss, backend=backend)(np.ones((), half), np.ones(2560, half))

    assert gradient.dtype == half and gradient == 2560


def test_16_bit_gradients_are_close_to_the_exact_ones(half):
    x = np.linspace(-1, 1, 33).astype(half)

    gradient = fusejit.grad(lambda x: (np.sin(x) * x).sum())(x)

    exact = x.astype(np.float64)
    assert gradient.dtype == half
    assert_allclose(gradient.astype(np.float64), np.sin(exact) + exact * np.cos(exact), rtol=2**-6)


def test_the_gradient_of_a_saturated_softmax_keeps_its_largest_entry():
    def first_probability(x):
        e = np.exp(x - x.max())
        return (e / e.sum())[0]

    gradient = fusejit.grad(first_probability)(np.array([0.0, -50.0]))

    np.testing.assert_allclose(gradient, [np.exp(-50), -np.exp(-50)], rtol=1e-14)
