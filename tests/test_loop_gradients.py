"""Values and gradients of loops, against the complex step through plain Python loops."""

import functools

import loop_cases
import numpy as np
import pytest
from loop_cases import CASES, PYTHON, arguments, complex_step
from numpy.testing import assert_allclose

import fusejit

pytestmark = pytest.mark.filterwarnings("ignore:the result does not depend")

ALWAYS_EMULATED = (loop_cases.all_values, loop_cases.while_with_a_scalar_state, loop_cases.branch_in_the_body)
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.__name__)


def check_first_order(case, backend):
    loss, oracle = functools.partial(case, fusejit), functools.partial(case, PYTHON)

    value, gradients = fusejit.value_and_grad(loss, (0, 1, 2), backend=backend)(*arguments())

    assert_allclose(value, oracle(*arguments()), rtol=1e-12)
    for gradient, expected in zip(gradients, complex_step(oracle, arguments()), strict=True):
        assert_allclose(gradient, expected, rtol=1e-10, atol=1e-13)


def check_second_order(case, backend):
    """The derivative of the gradient along one direction, against a difference of exact gradients."""
    directions = [np.cos(np.arange(arg.size)).reshape(arg.shape) for arg in arguments()]
    gradient = fusejit.grad(functools.partial(case, fusejit), (0, 1, 2))

    def slope(*args):
        return sum(np.sum(g * d) for g, d in zip(gradient(*args), directions, strict=True))

    def exact_gradients(step):
        moved = [arg + step * d for arg, d in zip(arguments(), directions, strict=True)]
        return complex_step(functools.partial(case, PYTHON), moved)

    found = fusejit.grad(slope, (0, 1, 2), backend=backend)(*arguments())

    for part, above, below in zip(found, exact_gradients(1e-6), exact_gradients(-1e-6), strict=True):
        assert_allclose(part, (above - below) / 2e-6, rtol=1e-6, atol=1e-7)


@each_case
def test_plain_arrays_outside_a_trace(case):
    assert_allclose(case(fusejit, *arguments()), case(PYTHON, *arguments()), rtol=1e-14)


@each_case
@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_value_and_gradient(case, backend):
    check_first_order(case, backend)


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=() if case in ALWAYS_EMULATED else pytest.mark.slow) for case in CASES],
    ids=lambda case: case.__name__,
)
@pytest.mark.parametrize("backend", ["cuda-emulator", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_value_and_gradient_in_cuda_kernels(case, backend):
    check_first_order(case, backend)


@each_case
@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
def test_second_order(case, backend):
    check_second_order(case, backend)


@pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda-emulator", marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", [loop_cases.all_values, loop_cases.while_with_a_scalar_state])
def test_second_order_in_kernels(case, backend):
    check_second_order(case, backend)


@each_case
def test_pullback(case):
    _, pullback = fusejit.vjp(functools.partial(case, fusejit), *arguments(), backend="numpy")

    expected = complex_step(functools.partial(case, PYTHON), arguments())
    for gradient, exact in zip(pullback(2.0), expected, strict=True):
        assert_allclose(gradient, 2 * exact, rtol=1e-10, atol=1e-13)
